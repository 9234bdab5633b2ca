"""Casts, decisions, gradients, limits and the other oracles."""

import pickle
import signal
from fractions import Fraction

import mpmath
import pytest
import torch
import torch.nn.functional as F
from mpmath import mp

import accuracy
from accuracy import AccuracyError, UnknownValueError


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_a_cast_changes_nothing_unless_it_is_kept():
    x = double(1 + 2**-11 + 2**-40)
    assert accuracy.precise(lambda x: x.half().double(), x).value.item() == x.item()
    assert accuracy.precise(lambda x: x.half().double(), x, casts="keep").value.item() == 1 + 2**-10


def test_a_cast_to_an_integer_acts_on_the_true_value():
    x = torch.tensor([0.01], dtype=torch.float16)
    assert (x.cos().long().item(), accuracy.precise(lambda x: x.cos().long(), x).value.item()) == (
        1,
        0,
    )


def test_a_scalar_is_exact_in_arithmetic_and_rounded_in_a_comparison():
    x = torch.tensor([0.1], dtype=torch.float16)
    difference, equal = accuracy.precise(lambda x: (x - 0.1, x == 0.1), x)
    assert difference.rounded(torch.float64).item() == x.item() - 0.1
    assert equal.value.item() is True


@pytest.mark.parametrize(
    ("fn", "inputs", "expected"),
    [
        (lambda x: (x / 3 * 3).floor(), [1.0, 5.0], [1, 5]),
        (lambda x: x.log2().floor(), [8.0, 8 - 2**-50], [3, 2]),
        (lambda x: x.log10().ceil(), [1000.0], [3]),
        (lambda x: x.sqrt().floor(), [49.0, 49 - 2**-47], [7, 6]),
        (lambda x: x.tanh() < 1, [1000.0], [True]),
        (lambda x: x.exp() == x.flip(0).exp(), [0.3, 0.3], [True, True]),
        (lambda x: (1 + x).argmax(0, True), [1e-300, 2e-300, 0.0], [1]),
    ],
)
def test_decisions_are_refined_until_they_are_proved(fn, inputs, expected):
    precise = accuracy.precise(fn, double(*inputs))
    assert (precise.value.tolist(), precise.status) == (expected, "bounded")


def test_a_jump_that_no_precision_decides_is_unknown():
    precise = accuracy.precise(lambda x: (x.sin() ** 2 + x.cos() ** 2).floor(), double(1.0, 0.0))
    assert precise.known.tolist() == [False, True]
    assert "jump" in precise.reason


def test_a_tie_on_which_nothing_depends_does_no_harm():
    precise = accuracy.precise(lambda x: F.elu(x.exp().log() - x), torch.rand(100) + 1)
    assert (precise.status, precise.value.abs().max()) == ("bounded", 0)


def test_max_pooling_accepts_either_of_two_equal_maxima():
    x = torch.tensor([[[[1.0, 3.0], [3.0, 2.0]]]])
    _, indices = accuracy.precise(lambda x: F.max_pool2d(x, 2, return_indices=True), x)
    accepted = [indices.accepts(torch.full((1, 1, 1, 1), place)).item() for place in range(4)]
    assert accepted == [False, True, True, False]


def by_autograd(fn):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(x), x)[0]

    return gradient


@pytest.mark.parametrize(
    "derive",
    [
        torch.func.grad,
        by_autograd,
        lambda fn: lambda x: torch.func.vjp(fn, x)[1](torch.ones_like(x))[0],
        lambda fn: lambda x: torch.func.jvp(fn, (x,), (torch.ones_like(x),))[1],
    ],
    ids=["grad", "autograd", "vjp", "jvp"],
)
@pytest.mark.parametrize(
    ("fn", "slope", "at"),
    [
        (torch.special.ndtr, mp.npdf, -30.0),
        (torch.erf, lambda x: 2 / mp.sqrt(mp.pi) * mp.exp(-x * x), 5.0),
        (torch.log10, lambda x: 1 / (x * mp.log(10)), 0.7),
        (torch.exp2, lambda x: 2**x * mp.log(2), 0.7),
        (lambda x: x**0.3, lambda x: 0.3 * x ** (mp.mpf(0.3) - 1), 1e200),
        (torch.sinc, lambda x: (mp.cospi(x) - mp.sincpi(x)) / x, 1e-5),
        (F.gelu, lambda x: mp.ncdf(x) + x * mp.npdf(x), -20.0),
        (torch.tanh, lambda x: mp.sech(x) ** 2, 100.0),
    ],
    ids=["ndtr", "erf", "log10", "exp2", "pow", "sinc", "gelu", "tanh"],
)
def test_a_gradient_is_right_to_the_last_bit(derive, fn, slope, at):
    with mpmath.workprec(300):
        expected = float(slope(mp.mpf(at)))
    assert accuracy.precise(derive(fn), double(at)[0]).rounded().item() == expected


def test_autograds_guard_against_a_zero_divisor_is_no_part_of_the_gradient():
    def loss(p):
        return F.binary_cross_entropy(p, torch.ones_like(p))

    gradient = accuracy.precise(torch.func.grad(loss), double(2.0**-60))
    assert gradient.rounded().item() == -(2.0**60)


def test_a_tower_of_exponentials_is_unknown_at_the_precision_limit():
    precise = accuracy.precise(lambda x: x.exp().exp().sin(), double(700.0, 1.0))
    assert precise.known.tolist() == [False, True]
    assert "65536 bits" in precise.reason


def test_the_effort_limit_can_be_set_and_is_named():
    with accuracy.limits(effort=100):
        precise = accuracy.precise(torch.exp, torch.rand(1000, dtype=torch.float64))
    assert (precise.status, "effort limit of 100" in precise.reason) == ("unknown", True)
    with pytest.raises(AccuracyError, match="whole number of bits"), accuracy.limits(precision=3):
        pass


def test_an_interrupt_ends_a_long_refinement_and_restores_arb():
    import flint

    def interrupt(*_):
        raise KeyboardInterrupt

    before, handler = flint.ctx.prec, signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            accuracy.precise(torch.erf, torch.rand(2_000_000, dtype=torch.float64))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert flint.ctx.prec == before


def test_digits_come_from_refinement_where_two_precisions_would_agree_on_zero():
    precise = accuracy.precise(lambda x: 1 + torch.erf(x), torch.tensor([-30.0]))
    with mpmath.workdps(70):
        assert abs(precise.to_mpmath(60)[0] / mp.erfc(30) - 1) < mp.mpf(10) ** -60


def test_a_pickled_result_says_what_it_can_no_longer_refine():
    precise = pickle.loads(pickle.dumps(accuracy.precise(lambda x: x / 3, torch.tensor([1.0]))))
    assert precise.rounded(torch.float16).item() == 1365 / 4096
    with pytest.raises(UnknownValueError, match="that many digits"):
        precise.to_mpmath(30)


@pytest.mark.parametrize(
    ("oracle", "status"),
    [
        ("mpmath", "estimated"),
        (lambda x: (1 + mp.erf(x / mp.sqrt(2))) / 2, "estimated"),
        ("auto", "bounded"),
    ],
)
def test_each_oracle_finds_the_tail_of_ndtr(oracle, status):
    precise = accuracy.precise(torch.special.ndtr, double(-30.0), oracle=oracle)
    assert (precise.value.item(), precise.status) == (4.906713927148187e-198, status)


def test_a_formula_gives_meaning_to_a_kernel_that_leaves_torch():
    precise = accuracy.precise(
        lambda x, n: torch.from_numpy(x.numpy() / n),
        torch.tensor([1.0]),
        3,
        oracle=lambda x, n: x / n,
    )
    assert Fraction(precise.value.item()) + Fraction(precise.residual.item()) == pytest.approx(
        Fraction(1, 3), abs=1e-32
    )


def test_the_float64_oracle_is_an_unchecked_rerun_of_eager():
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    for fn in (layer, lambda x: layer(x)):
        precise = accuracy.precise(fn, x, oracle="float64")
        assert (precise.status, precise.dtype) == ("unchecked", torch.float32)
        assert torch.equal(precise.value, expected)
    assert layer.weight.dtype == torch.float32


def test_a_captured_number_may_have_dimensions():
    factor, x = torch.tensor([[3.0]]), torch.tensor([[0.5]])
    assert accuracy.precise(lambda x: x * factor, x).value.tolist() == [[1.5]]
    assert accuracy.precise(lambda x: x * factor, x.expand(2, 2)).value.tolist() == [[1.5] * 2] * 2
