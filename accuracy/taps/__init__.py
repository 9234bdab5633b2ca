"""What passes into and out of a model's modules. It needs only torch, numpy and safetensors."""
