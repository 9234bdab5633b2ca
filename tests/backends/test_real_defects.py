"""Defects of released runtimes. If one of these fails after an upgrade, it may have been fixed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accuracy


def images():
    return torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("dtype", "stall"), [(torch.bfloat16, 256), (torch.float16, 2048)], ids=str
)
def test_executorchs_linear_accumulates_in_the_half_format(dtype, stall):
    pytest.importorskip("executorch")
    layer = nn.Linear(4096, 1, dtype=dtype)
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    result = accuracy.compare(layer, torch.ones(1, 4096, dtype=dtype), backends=["executorch"])
    found = result["executorch"]
    assert (result.precise.value.item(), found.output.item()) == (4096, stall)
    assert found.verdict in ("inaccurate", "wrong")
    assert found.causes[0].name == "narrow_accumulator"


def test_onnx_runtime_takes_the_log_of_a_sigmoid_that_cancelled_to_zero():
    pytest.importorskip("onnxruntime")
    inputs = torch.tensor([-20.0]), torch.ones(1)
    result = accuracy.compare(F.binary_cross_entropy_with_logits, *inputs, backends=["onnxruntime"])
    found = result["onnxruntime"]
    assert result["eager"].ok
    assert (found.output.item(), found.verdict) == (float("inf"), "wrong")
    assert not found.causes  # nothing overflows at 20, and one infinity shows no cancellation


@pytest.mark.parametrize(
    "fn", [lambda x: x.flip(1), lambda x: F.layer_norm(x, (5,))], ids=["flip", "layer_norm"]
)
def test_executorch_misreads_channels_last_although_it_was_exported_for_it(fn):
    pytest.importorskip("executorch")
    x = images().contiguous(memory_format=torch.channels_last)
    found = accuracy.compare(fn, x, backends=["executorch"])["executorch"]
    assert (found.verdict, found.causes[0].name) == ("wrong", "layout")


def test_executorch_takes_channels_last_for_the_layout_that_it_was_exported_for():
    pytest.importorskip("executorch")
    result = accuracy.stress(
        torch.exp, images(), backends=["executorch"], cases=["given", "*channels_last"]
    )
    assert [(row.backend, row.case, row.verdict, row.cause) for row in result.failures] == [
        ("executorch", "prepared as given, called channels_last", "wrong", "stale_guard")
    ]


def test_executorchs_float16_layer_norm_is_located():
    pytest.importorskip("executorch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.LayerNorm(256), nn.Tanh()).half()
    model[0].weight.data /= 12
    model[0].bias.data /= 12
    result = accuracy.explain(model, torch.randn(4, 8).half(), backend="executorch")
    assert (result.culprit.module, result.culprit.op) == ("1", "aten.native_layer_norm")
    assert result.advice.layers == ("1",)
