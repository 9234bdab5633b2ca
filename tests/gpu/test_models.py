"""Models on a GPU, with real fused kernels in their ports."""

import copy

import pytest
import torch

import accuracy
from benchmarks.models import with_liger
from benchmarks.specimens.models import spoilt

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu


def llama(depth):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    counts = {"num_hidden_layers": depth, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **counts))
    return model.to("cuda", torch.bfloat16).eval(), torch.randint(512, (2, 128), device="cuda")


def test_ligers_modules_pass_forward_and_backward():
    pytest.importorskip("liger_kernel")
    model, ids = llama(2)
    accuracy.assert_accurate(model, ids, backend=with_liger(model), grad=True)


def test_a_capture_from_the_gpu_is_judged_on_the_cpu(tmp_path):
    model, ids = llama(2)
    port, place = copy.deepcopy(model), "model.layers.1.mlp.down_proj"
    port.get_submodule(place).weight.data *= 1.02
    with accuracy.capture(port, tmp_path / "run.safetensors"):
        port(ids)
    result = accuracy.explain(model.cpu(), ids.cpu(), backend=tmp_path / "run.safetensors")
    assert [row.path for row in result.modules if not row.ok] == [place]


def test_spoilt_logits_of_twelve_layers_are_rejected():
    model, ids = llama(12)
    bad = spoilt(model(ids).logits.detach())
    result = accuracy.compare(lambda ids: model(ids).logits, ids, backends=bad)
    assert [name for name, measured in result.items() if measured.ok] == ["eager"]
