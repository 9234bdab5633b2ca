"""Dynamo and fake tensors, for the backends that compile. Importing them takes seconds."""

from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

__all__ = ["CANNOT_CAPTURE", "BackendCompilerFailed", "dynamo_config", "lookup_backend"]

#: The errors by which a program is beyond graph capture.
CANNOT_CAPTURE = (
    GuardOnDataDependentSymNode,
    Unsupported,
    UserError,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
