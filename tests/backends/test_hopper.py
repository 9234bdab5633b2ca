from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import accuracy
from accuracy.backends.choosing import resolve
from accuracy.backends.running import run_backend

E4M3, E5M2, BRAIN = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16


def on_hopper(fn, *inputs, numerics=None):
    run = run_backend(resolve("hopper", numerics)["hopper"], fn, inputs)
    assert run.status == "ran", run.reason
    return run.output


def normal(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def scaled(a, b, left, right, bias=None, **options):
    return torch._scaled_mm(a, b.T, left, right, bias, **{"out_dtype": torch.float32} | options)


def test_fast_accumulation_drops_the_terms_that_promotion_keeps():
    a, b = torch.zeros(16, 256), torch.ones(16, 256)
    a[:, 0], a[:, 128:] = 256, 2**-6
    inputs = a.to(E4M3), b.to(E4M3), torch.tensor(1.0), torch.tensor(0.5)
    assert on_hopper(scaled, *inputs).unique().tolist() == [129]
    assert on_hopper(partial(scaled, use_fast_accum=True), *inputs).unique().tolist() == [128]
    assert on_hopper(scaled, *inputs, numerics="fp8-fast-accum").unique().tolist() == [128]


@contextmanager
def tf32_allowed():
    switches = torch.backends.cuda.matmul
    before, switches.fp32_precision = switches.fp32_precision, "tf32"
    try:
        yield
    finally:
        switches.fp32_precision = before


def test_float32_needs_tf32_to_be_allowed():
    a, b = torch.tensor([[1 + 2**-11 + 2**-20]]), torch.ones(1, 1)
    found = accuracy.compare(torch.mm, a, b, backends=["hopper"])["hopper"]
    assert (found.verdict, 'numerics="tf32"' in found.reason) == ("skipped", True)
    assert on_hopper(torch.mm, a, b, numerics="tf32").item() == 1 + 2**-10
    with tf32_allowed():
        assert on_hopper(torch.mm, a, b).item() == 1 + 2**-10


@pytest.mark.parametrize("case", ["tensor", "tensor, fast", "rows", "blocks", "tf32", "bfloat16"])
def test_it_has_the_bits_that_an_h200_gave(case):
    saved = load_file(Path(__file__).with_name("h200.safetensors"))
    if case in ("tf32", "bfloat16"):
        inputs = (saved[name].to(saved[case].dtype) for name in ("bias", "x", "y"))
        found = on_hopper(torch.addmm, *inputs, numerics="tf32")
    else:
        kind = "scale" if "tensor" in case else case
        inputs = (saved[name] for name in ("a", "b", f"{kind}_a", f"{kind}_b"))
        found = on_hopper(partial(scaled, use_fast_accum="fast" in case), *inputs)
    assert torch.equal(found, saved[case])


def gradient(x, w):
    w = w.detach().requires_grad_()
    return torch.autograd.grad((x @ w).square().sum(), w)[0]


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (F.linear, [(2, 8, 512), (24, 512), (24,)]),
        (partial(torch.einsum, "bik,bkj->bij"), [(3, 8, 64), (3, 64, 8)]),
        (partial(torch.baddbmm, alpha=0.5, beta=2), [(8,), (3, 8, 64), (3, 64, 8)]),
        (lambda c, a, b: c.addmm_(a, b), [(8, 8), (8, 64), (64, 8)]),
        (lambda a, b: torch.mm(a, b, out=a.new_empty(0)), [(8, 64), (64, 8)]),
        (torch.mm, [(4, 0), (0, 4)]),
        (gradient, [(32, 16), (16, 8)]),
    ],
)
def test_each_spelling_of_a_product_is_sound(fn, shapes):
    found = accuracy.compare(fn, *normal(BRAIN, *shapes), backends=["hopper"])["hopper"]
    assert found.ok, found


def assert_same_bits(fn, *inputs):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    real = fn(*(x.cuda() for x in inputs)).cpu()
    torch.testing.assert_close(on_hopper(fn, *inputs).float(), real.float(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BRAIN, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.mm, [(1024, 1024), (1024, 1024)]),
        (torch.mm, [(512, 200), (200, 512)]),
        (F.linear, [(1024, 256), (512, 256), (512,)]),
        (torch.addmm, [(1024, 512), (1024, 128), (128, 512)]),
        (torch.addmm, [(256, 384), (256, 256), (256, 384)]),
        (torch.baddbmm, [(4, 256, 256), (4, 256, 128), (4, 128, 256)]),
        (torch.bmm, [(4, 256, 128), (4, 128, 256)]),
    ],
)
def test_it_has_the_bits_of_cublas(fn, shapes, dtype):
    with tf32_allowed():
        assert_same_bits(fn, *normal(dtype, *shapes))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BRAIN, torch.float16], ids=str)
def test_it_has_the_float32_totals_of_cublas(dtype):
    assert_same_bits(
        partial(torch.mm, out_dtype=torch.float32), *normal(dtype, *[(1024, 1024)] * 2)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("case", ["tensor", "tensor and bias", "rows", "rows and bias"])
def test_it_has_the_bits_of_float8_products(case, dtype, fast):
    (a,), (_, b) = normal(dtype, (512, 1024)), normal(E4M3, (1,), (512, 1024))
    shapes = [(512, 1), (1, 512)] if "rows" in case else [(), ()]
    inputs = [a, b, *(x.abs() for x in normal(torch.float32, *shapes))]
    inputs += normal(BRAIN, (512,)) * ("bias" in case)
    result = torch.float32 if case == "tensor" else BRAIN
    assert_same_bits(partial(scaled, use_fast_accum=fast, out_dtype=result), *inputs)
