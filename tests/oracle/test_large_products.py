"""The quicker ways with large half-precision products give the same true values."""

from fractions import Fraction

import pytest
import torch

import accuracy
from accuracy.oracle.recording.recorder import record


def factors(rows, terms, columns, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(dtype)
        for shape in ((rows, terms), (terms, columns))
    ]


def one_sum_cancels(a, b):
    a[0, :3], a[0, 3:] = torch.tensor([2.0**40, 2.0**-40, -(2.0**40)]), 0
    b[2, 0] = b[0, 0]


def many_sums_are_zero(a, b):
    a[:, ::2], b[1::2, ::2] = 0, 0


@pytest.mark.parametrize("spoil", [one_sum_cancels, many_sums_are_zero])
def test_a_long_product_holds_the_exact_sums(spoil):
    a, b = factors(32, 64, 32)
    spoil(a, b)
    precise = accuracy.precise(torch.matmul, a, b)
    assert precise.status == "bounded"
    for i, j in [(0, 0), (0, 1), (5, 2), (31, 31)]:
        terms = zip(a[i].tolist(), b[:, j].tolist(), strict=True)
        true = sum(Fraction(x) * Fraction(y) for x, y in terms)
        value, rest, radius = (
            Fraction(x[i, j].item()) for x in (precise.value, precise.residual, precise.radius)
        )
        assert abs(value + rest - true) <= radius <= abs(true) / 2**15 + Fraction(1, 2**140)


def test_a_quick_recording_gives_the_true_product():
    a, b = factors(64, 1024, 64)
    precise = accuracy.precise(torch.matmul, a, b)
    assert precise.status == "bounded"
    assert (precise.value - a.double() @ b.double()).abs().max() < 1e-9


@pytest.mark.parametrize(
    "look",
    [lambda y: bool(y.sum() > 0), lambda y: y.argmax(1).tolist(), lambda y: y[y > 0]],
)
def test_python_only_ever_sees_eagers_own_values(look):
    a, b = factors(64, 1024, 64, torch.float16)
    seen = []

    def fn(a, b):
        seen.append(a @ b)
        look(seen[-1])
        return seen[-1]

    program = record(fn, (a, b), quick=True)
    assert len(seen) == 2
    assert torch.equal(program.result, a @ b)
