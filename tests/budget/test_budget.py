"""The budget's deviations, against the errors that real roundings make."""

import math

import pytest
import torch
import torch.nn.functional as F

from accuracy import compare
from accuracy.budget import Budget
from accuracy.oracle.recording.recorder import record
from accuracy.verdict.evidence import independent_count
from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    fused,
    normal,
    sequential,
    stepwise_product,
    uniform,
)


def drawn(dtype, *draws):
    generator = torch.Generator().manual_seed(0)
    return [draw(generator, dtype) for draw in draws]


def deviation(fn, *inputs):
    return Budget(record(fn, inputs, None)).deviation(0)


def rms_score(fn, kernel, inputs):
    """The kernel's error in deviations. float64 is exact enough to measure narrower formats."""
    error = kernel(*inputs).to(torch.complex128) - fn(*(x.double() for x in inputs))
    scores = (error.abs() / deviation(fn, *inputs).abs()).where(error != 0, 0)
    return float(scores.square().mean().sqrt())


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_one_rounding_is_spread_evenly_over_a_gap(dtype):
    x, y = drawn(dtype, uniform(1, 2, 1000), uniform(1, 2, 1000))
    expected = (x.double() / y) * torch.finfo(dtype).eps / math.sqrt(12)
    ratio = (deviation(torch.div, x, y) / expected).median()
    assert 1 <= ratio <= (1.01 if dtype != F32 else 1.42)


@pytest.mark.parametrize("fn", [torch.neg, torch.relu, lambda x: x * 4, lambda x: x.amax(0)])
def test_an_exact_step_has_no_budget(fn):
    assert not deviation(fn, *drawn(BF16, normal(8, 8))).any()


def total(x):
    return x.sum(-1)


def chain(x, y):
    return (x * y + x).tanh() / (y * y + 1)


@pytest.mark.parametrize(
    ("fn", "kernel", "dtype", "draws"),
    [
        (total, sequential, F32, [normal(400, 1000)]),
        (total, sequential, F32, [uniform(0, 1, 400, 1000)]),
        (total, fused(sequential), BF16, [normal(400, 100)]),
        (torch.mm, stepwise_product, F32, [normal(20, 500), normal(500, 20)]),
        (chain, chain, F16, [normal(2000), normal(2000)]),
        (lambda x: x.exp() - 1, lambda x: x.exp() - 1, BF16, [normal(2000, std=0.1)]),
    ],
)
def test_a_kernel_that_takes_every_allowed_rounding_errs_by_about_one_deviation(
    fn, kernel, dtype, draws
):
    assert 0.4 < rms_score(fn, kernel, drawn(dtype, *draws)) < 1.1


@pytest.mark.parametrize(
    "fn",
    [
        torch.linalg.svdvals,
        torch.linalg.eigvalsh,
        torch.linalg.inv,
        torch.linalg.matrix_exp,
        torch.fft.fft,
    ],
)
@pytest.mark.parametrize("draw", [normal(8, 24, 24, std=0.2), uniform(0, 0.2, 8, 24, 24)])
def test_library_routines_fit_a_budget_that_is_not_idle(fn, draw):
    assert 0.02 < rms_score(fn, fn, drawn(F32, draw)) < 1.5


def test_a_half_sum_is_granted_no_half_accumulator():
    (x,) = drawn(F16, uniform(0, 1, 4, 4096))
    gap = 2.0  # of float16 just above 2048
    assert deviation(total, x).max() < gap / 2


def test_cancellation_carries_the_roundings_of_its_operands():
    x = torch.tensor([1e-3])
    gap = 2.0**-24  # of float32 just under 1
    assert gap / 4 < deviation(lambda x: 1 - x.cos(), x) < 2 * gap


def test_a_naive_formula_for_one_operator_earns_nothing():
    x = torch.tensor([-5.0])
    spelt_out = deviation(lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2, x)
    assert deviation(F.gelu, x) < spelt_out / 10_000


def test_the_amplifier_is_the_step_that_cancels():
    x = torch.linspace(0.001, 0.1, 100)
    found = Budget(record(lambda x: (1 - x.cos()) / x**2, [x], None)).amplifier(0)
    assert "sub" in found.step.name
    assert Budget(record(lambda x: (1 + x.cos()) / x**2, [x], None)).amplifier(0) is None


def test_equal_values_count_as_one_sample():
    assert independent_count(torch.ones(1000), 1000) == pytest.approx(1)
    assert independent_count(torch.arange(1000.0), 1000) == pytest.approx(1000)
    assert independent_count(torch.arange(1000.0) % 10, 1000) == pytest.approx(10)
    assert independent_count(torch.arange(1000.0) % 10, 10**6) == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_has_the_budget_of_its_own_steps(dtype):
    def fn(x, a, b):
        return (x @ a).relu() @ b

    def unannounced(*inputs):
        with torch.autocast("cpu", getattr(torch, dtype)):
            return fn(*inputs).float()

    inputs = drawn(F32, normal(16, 64), normal(64, 64), normal(64, 16))
    result = compare(fn, *inputs, backends={"named": f"autocast-{dtype}", "hidden": unannounced})
    assert torch.equal(result["named"].output.float(), result["hidden"].output)
    assert (result["named"].verdict, result["hidden"].verdict) == ("within_budget", "inaccurate")
