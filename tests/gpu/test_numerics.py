"""What a GPU does by default passes, and what it does on request must be declared."""

import importlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy import Numerics
from accuracy.budget.grants import FAST
from accuracy.oracle.enclosures import functions as f
from benchmarks.specimens import quantizers

pytestmark = pytest.mark.gpu

E4M3, BRAIN = torch.float8_e4m3fn, torch.bfloat16


@pytest.fixture(scope="module")
def kernels():
    return importlib.import_module("tests.gpu.triton_kernels")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator("cuda").manual_seed(seed), device="cuda")


def judged(fn, kernel, *inputs, **options):
    return accuracy.compare(fn, *inputs, backends={"it": kernel}, **options)["it"]


def float8_operands(inner, change=torch.clone):
    a, b = (change(100 * normal(512, inner, seed=x)).clamp(-448, 448).to(E4M3) for x in (0, 1))
    return a, b, torch.tensor(0.013, device="cuda"), torch.tensor(0.021, device="cuda")


def dequantized(a, b, of_a, of_b, dtype):
    return ((a.float() * of_a) @ (b.float() * of_b).T).to(dtype)


def cublas(a, b, of_a, of_b, dtype, fast=False):
    return torch._scaled_mm(a, b.T, of_a, of_b, out_dtype=dtype, use_fast_accum=fast)


@pytest.mark.parametrize("dtype", [BRAIN, torch.float32], ids=str)
@pytest.mark.parametrize("change", [torch.clone, torch.abs, torch.relu])
@pytest.mark.parametrize("inner", [128, 2048, 16384])
def test_cublas_float8_passes_by_default(inner, change, dtype):
    inputs = *float8_operands(inner, change), dtype
    for fn in (dequantized, cublas):
        found = judged(fn, cublas, *inputs)
        assert found.ok, found


@pytest.mark.parametrize("dtype", [BRAIN, torch.float32], ids=str)
@pytest.mark.parametrize("change", [torch.clone, torch.abs])
def test_fast_accumulation_must_be_declared(change, dtype):
    inputs, fast = (*float8_operands(16384, change), dtype), partial(cublas, fast=True)
    found = judged(dequantized, fast, *inputs)
    assert (found.verdict, found.needs) == ("inaccurate", Numerics(accumulator="hopper-fast")), (
        found
    )
    assert 'numerics="fp8-fast-accum"' in found.remedy
    declared = judged(dequantized, fast, *inputs, numerics="fp8-fast-accum")
    assert declared.ok, declared
    by_its_argument = judged(fast, fast, *inputs)
    assert by_its_argument.ok, by_its_argument
    assert "use_fast_accum=True" in by_its_argument.reason


@pytest.mark.parametrize("change", [torch.clone, torch.abs])
def test_the_default_convolution_passes_and_says_why(change):
    x, w = change(normal(8, 64, 32, 32)), change(normal(64, 64, 3, 3, seed=1))
    found = accuracy.compare(F.conv2d, x, w, backends="eager")["eager"]
    assert (found.verdict, found.numerics) == ("within_budget", Numerics(operands="tf32")), found
    assert "cudnn.conv.fp32_precision = 'tf32'" in found.reason
    assert not judged(F.conv2d, lambda x, w: F.conv2d(x.to(BRAIN), w.to(BRAIN)).float(), x, w).ok
    moved = accuracy.compare(F.conv2d, x.cpu(), w.cpu(), backends="eager:cuda")
    assert [m.numerics for m in moved.values()] == [Numerics(), Numerics(operands="tf32")]
    assert moved.ok, moved


def test_the_gradients_of_the_default_convolution_pass():
    def gradients(x, w, upstream):
        x, w = x.requires_grad_(), w.requires_grad_()
        return torch.autograd.grad(F.conv2d(x, w), (x, w), upstream)

    inputs = normal(8, 64, 18, 18), normal(64, 64, 3, 3, seed=1), normal(8, 64, 16, 16, seed=2)
    accuracy.assert_accurate(gradients, *inputs)


@pytest.mark.parametrize("change", [torch.clone, torch.abs])
def test_tritons_default_product_needs_tf32(kernels, change):
    a, b = change(normal(512, 1024)), change(normal(1024, 512, seed=1))
    kernel = partial(kernels.product, precision="tf32")
    found = judged(torch.mm, kernel, a, b)
    assert (found.verdict, found.needs) == ("inaccurate", Numerics(operands="tf32")), found
    assert "TF32" in found.causes[0].evidence
    assert judged(torch.mm, kernel, a, b, numerics="tf32").ok


@pytest.mark.parametrize("scale", [1, 15])
@pytest.mark.parametrize("dtype", [BRAIN, torch.float32], ids=str)
def test_ordinary_triton_functions_pass_by_default(kernels, dtype, scale):
    x = (normal(1024, 1024) * scale).to(dtype)
    for name, fn in (("exp", torch.exp), ("sigmoid", torch.sigmoid), ("silu", F.silu)):
        found = judged(fn, partial(kernels.elementwise, name), x)
        assert found.ok, (name, found)
    found = judged(lambda x: x.softmax(-1), kernels.softmax, x)
    assert found.ok, found


SWEEPS = {
    "exp": (f.EXP, 1e-30, 87, True),
    "log": (f.LOG, 1e-37, 1e38, False),
    "log2": (f.LOG2, 1e-37, 1e38, False),
    "log10": (f.LOG10, 1e-37, 1e38, False),
    "sin": (f.SIN, 1e-30, 1000, True),
    "cos": (f.COS, 1e-30, 1000, True),
    "tanh": (f.TANH, 1e-30, 1000, True),
    "sqrt": (f.SQRT, 1e-37, 1e38, False),
}


def floats_between(low, high):
    first, last = torch.tensor([low, high]).view(torch.int32).tolist()
    for start in range(first, last, 2**25):
        stop = min(start + 2**25, last)
        yield torch.arange(start, stop, dtype=torch.int32, device="cuda").view(torch.float32)


def share_of_bound(function, result, *arguments):
    wide = [x.double() for x in arguments]
    true = function.float64(*wide)
    error, bound = (result - true).abs(), FAST[function](true, *wide)
    if function is f.POW:  # where the budget takes it to be exact
        assert (error < true * 2.0**-40)[function.is_short(*wide)].all()
    return float((error / bound).nan_to_num(0, math.inf).max())


@pytest.mark.parametrize("name", SWEEPS)
def test_every_float32_keeps_to_the_documented_bound(kernels, name):
    function, low, high, signed = SWEEPS[name]
    shares = [
        share_of_bound(function, kernels.elementwise(f"fast {name}", x), x)
        for part in floats_between(low, high)
        for x in (part, -part)[: 1 + signed]
    ]
    assert (0.01 if name == "tanh" else 0.25) < max(shares) <= 1  # older GPUs set the bound of tanh


@pytest.mark.parametrize(("name", "function"), [("divide", f.DIVIDE), ("pow", f.POW)])
def test_functions_of_two_keep_to_their_bounds(kernels, name, function):
    x, y = normal(2**24).exp(), 3 * normal(2**24, seed=1)
    x[:200], y[:200] = 2, torch.arange(-100, 100) + (name == "divide") / 2
    assert 0.25 < share_of_bound(function, kernels.elementwise(f"fast {name}", x, y), x, y) <= 1


@pytest.mark.parametrize("name", ["log", "sin", "tanh"])
def test_a_fast_function_must_be_declared(kernels, name):
    x, fn = normal(2**16), getattr(torch, name)
    x, kernel = x.exp() if name == "log" else x, partial(kernels.elementwise, f"fast {name}")
    found = judged(fn, kernel, x)
    assert (found.ok, found.needs) == (False, Numerics(functions="fast")), found
    assert judged(fn, kernel, x, numerics="fast-math").ok


def test_a_triton_quantizer_at_full_size(kernels):
    x = normal(8192, 4096).to(BRAIN)
    backends = {"sound": kernels.float8_groups, "inductor": "inductor"}
    backends["twice"] = partial(kernels.float8_groups, through_half=True)
    result = accuracy.compare(quantizers.codes_and_scales, x, backends=backends)
    assert [m.ok for m in result.values()] == [True, True, True, False], result
    assert "double rounding" in result["twice"].causes[0].evidence


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "float8_tensor", "int4_group128_affine"])
def test_a_compiled_quantizer_at_full_size(name):
    if name.endswith("affine") and torch.__version__ < "2.13":
        pytest.skip("this release cannot trace an affine format as one graph")

    def fn(x):
        return accuracy.floats.quantize(x, name).dequantize()

    x = normal(4096, 4096).to(BRAIN)
    result = accuracy.compare(fn, x, backends={"compiled": "inductor", "skips": torch.clone})
    assert [m.verdict for m in result.values() if not m.ok] == ["inaccurate"], str(result)
    assert result["compiled"].ok, result["compiled"].reason
