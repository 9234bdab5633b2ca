"""Models after torchao's `quantize_`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accuracy
from accuracy import floats

ao = pytest.importorskip("torchao.quantization")
mx = pytest.importorskip("torchao.prototype.mx_formats.inference_workflow")
KernelPreference = pytest.importorskip("torchao.quantization.quantize_.common").KernelPreference

BRAIN, FLOAT4 = torch.bfloat16, torch.float4_e2m1fn_x2
MXFP4 = mx.MXDynamicActivationMXWeightConfig(
    activation_dtype=FLOAT4, weight_dtype=FLOAT4, kernel_preference=KernelPreference.EMULATED
)
CONFIGS = {
    "int8 weights": ao.Int8WeightOnlyConfig(),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "float8 weights": ao.Float8WeightOnlyConfig(),
    "int4 weights": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "nvfp4 weights": mx.NVFP4WeightOnlyConfig(),
    "mxfp8": mx.MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED),
}
ON_A_GPU = {
    "float8": ao.Float8DynamicActivationFloat8WeightConfig(),
    "float8 by rows": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "packed int4": ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
}


def models(config, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64)).to(device, BRAIN)
    quantized = copy.deepcopy(model)
    ao.quantize_(quantized, config)
    return model, quantized, torch.randn(32, 256).to(device, BRAIN)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in CONFIGS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("int8", *ON_A_GPU)),
    ],
)
def test_a_quantized_model_is_judged(name, device):
    _, quantized, x = models((CONFIGS | ON_A_GPU)[name], device)
    result = accuracy.compare(quantized, x, backends={"off": lambda x: quantized(x) * 1.05})
    assert result["eager"].ok, result
    assert result["off"].verdict == "inaccurate"


def test_a_quantized_weight_may_be_an_input():
    model, quantized, x = models(CONFIGS["float8 weights"])
    backends = {"unquantized": lambda x, _: F.linear(x, model[0].weight)}
    result = accuracy.compare(F.linear, x, quantized[0].weight, backends=backends)
    assert (result["eager"].ok, result["unquantized"].verdict) == (True, "inaccurate")


def test_an_mx_layer_means_the_specification():
    model, quantized, x = models(MXFP4)
    left, right = (
        floats.quantize(t.double(), "mxfp4", scale_rounding=MXFP4.scaling_mode.name.lower())
        for t in (x, model[0].weight)
    )
    expected = F.linear(left.dequantize(), right.dequantize(), model[0].bias.double())
    assert torch.allclose(accuracy.precise(quantized[0], x).value, expected, rtol=0, atol=1e-12)
    result = accuracy.compare(quantized[0], x, backends={"unquantized": model[0]})
    assert (result["eager"].ok, result["unquantized"].ok) == (True, False)


def test_the_cost_of_quantizing_stands_apart_from_the_kernels_error():
    model, quantized, x = models(CONFIGS["int4 weights"])
    rows = accuracy.quantization_error(model[0], quantized[0], x, backends=["hopper"])
    weight, layer = quantized[0].weight, model[0]
    kept = weight.qdata.double() * weight.scale.double().repeat_interleave(32, 1)
    error = x.double() @ (kept - layer.weight.double()).T
    assert rows.rmse["quantizing"] == pytest.approx(error.square().mean().sqrt().item(), rel=1e-9)
    assert rows.snr_db["hopper"] > rows.snr_db["quantizing"] + 20
    assert set(rows.verdict[1:]) <= {"accurate", "within_budget"}


def test_programs_with_other_outputs_cannot_be_set_side_by_side():
    with pytest.raises(accuracy.AccuracyError, match=r"shapes \[\(3,\)\], and quantized of"):
        accuracy.quantization_error(torch.exp, torch.sum, torch.ones(3))
