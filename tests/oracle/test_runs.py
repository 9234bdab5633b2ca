"""Balls that share a radius along a run must hold the value that Arb computes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.floats import from_ordinal, to_ordinal
from accuracy.oracle.evaluation import runs
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.truth.api import settle
from accuracy.oracle.truth.elementwise import bound_runs, sharpen

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PRIMITIVES = """abs acos acosh asin asinh atan atanh cos erf erfc exp expm1 floor log log1p log2
log10 neg reciprocal relu sin sqrt square tan tanh"""


def noisy(x):
    """x, with an error far above float64's roundings that the next step must carry."""
    return (x / 3 + 2**20 - 2**20) * 3


PROGRAMS = {
    **{name: lambda x, name=name: getattr(torch, name)(noisy(x)) for name in PRIMITIVES.split()},
    "base": lambda x: noisy(x) ** 2.5,
    "exponent": lambda x: 1.7 ** noisy(x),
    "product": lambda x: noisy(x) * noisy(x + 1),
    "cube": lambda x: x * x * x,
    "choice": lambda x: torch.where(noisy(x) > 0.75, x, noisy(x).exp()),
    "overflow": lambda x: x + torch.sigmoid(x) + torch.exp(x) / 1e300,
    "cancellation": lambda x: (1 - torch.cos(x)) / x**2,
    "gelu": F.gelu,
    "cosh": torch.cosh,
    "mish": F.mish,
    "sinc": torch.sinc,
    "softplus": F.softplus,
}


def escapes(fn, device="cpu"):
    """How many true values lie outside their balls, and how many balls say something."""
    rng = np.random.default_rng(0)
    edges = [1e-3, 0.5, 0.7499, 0.999, 1.0, 1.57, 3.14, 19.99, 88.7, 709.5, 800]
    starts = np.concatenate(
        [edges, 2.0 ** rng.uniform(-6, 5, 12), 2.0 ** rng.uniform(-140, 126, 8)]
    )
    firsts = to_ordinal(torch.tensor(np.concatenate([starts, -starts])).float())
    x = from_ordinal(firsts[:, None] + torch.tensor([0, 1777, 4095]), torch.float32).to(device)
    program = record(fn, [x.flatten()])
    balls = bound_runs(program, [x[:, 0]], [x[:, -1]])
    value = balls.values([x.flatten()], slice(None), np.full(len(x), 3)).view(x.shape)
    radius = value.abs().nan_to_num(0, 0) * balls.relative[:, None] + balls.absolute[:, None]
    value, radius = value.flatten().cpu(), radius.flatten().cpu()
    with accuracy.limits(precision=512):
        true = settle(program, inputs=[x.flatten().cpu()], escalate=True)[0]
    claimed = true.known & radius.isfinite()
    inside = ((value - true.value) - true.residual).abs() <= radius + true.radius + 2.0**-800
    overflows = value.isinf() & (true.value * value.sign() > 2.0**512)
    inside |= overflows | (value.isnan() & true.value.isnan())
    return int((claimed & ~inside).sum()), int(claimed.sum())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_ball_of_a_run_holds_each_true_value(name, device):
    outside, claimed = escapes(PROGRAMS[name], device)
    assert outside == 0
    assert claimed > 100


def test_a_slope_that_is_too_small_is_noticed(monkeypatch):
    monkeypatch.setitem(runs._SLOPES, runs.f.EXP, lambda y, x: (y.most / 1000,))
    assert escapes(PROGRAMS["exp"])[0] > 0


def test_overflow_and_underflow_are_settled_without_any_element():
    x = torch.tensor([[-1e30, -9e29], [1e30, 1.1e30]])
    for fn, expected in ((torch.exp, [0, torch.inf]), (torch.sinh, [-torch.inf, torch.inf])):
        balls = bound_runs(record(fn, [x[:, 0]]), [x[:, 0]], [x[:, 1]])
        assert balls.flat.all()
        assert balls.constant.float().tolist() == expected


def test_sharpening_finds_the_side_of_a_tie_that_float64_cannot_see():
    # gelu(x) is x/2 + 0.4x², and half of the least subnormal is a tie.
    precise = accuracy.precise(F.gelu, torch.tensor([2.0**-149, -(2.0**-149)]))
    sharp, decided = sharpen(precise, torch.arange(2))
    assert decided.tolist() == [0, 1]
    assert sharp.value.tolist() == [2.0**-150, -(2.0**-150)]
    assert (sharp.residual / 2.0**-298).tolist() == pytest.approx([0.39894228] * 2)
