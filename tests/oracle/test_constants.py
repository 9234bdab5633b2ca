import math

import mpmath
import pytest
import torch
from torch.distributions import Cauchy, MultivariateNormal, Normal

import accuracy
from accuracy.oracle.enclosures.constants import Constant
from accuracy.oracle.recording.recorder import record_definition


@pytest.mark.parametrize("alpha", [0.7, 1.3])
def test_a_scalar_that_a_gradient_rounds_to_float32_is_made_exact(alpha):
    gradient = torch.func.grad(lambda x: torch.nn.functional.celu(x, alpha))
    (found,) = accuracy.precise(gradient, torch.tensor(-30.0)).to_mpmath(25)
    with mpmath.workdps(40):
        assert abs(found / mpmath.exp(-30 / mpmath.mpf(alpha)) - 1) < 1e-24


def assert_digits(fn, x, formula, dtype=torch.float32):
    found = accuracy.precise(fn, torch.tensor(x, dtype=dtype)).to_mpmath(28)[0]
    with mpmath.workdps(400):
        assert abs(found / formula(mpmath.mpf(x)) - 1) < 1e-27


def test_rms_norm_means_the_eps_that_it_was_given():
    assert_digits(
        lambda x: torch.nn.functional.rms_norm(x[None], [1], eps=1e-5),
        2.0**-10,
        lambda x: x / mpmath.sqrt(x * x + 1e-5),
    )


def test_a_scalar_that_the_user_rounded_stays_rounded():
    tenth = torch.tensor(0.1).item()
    assert_digits(lambda x: x * 0.1 - x * tenth, 1.0, lambda x: x * 0.1 - x * tenth)


def test_a_constant_keeps_its_formula_inside_a_decomposition():
    pi = Constant(math.pi, lambda m: m.pi)
    (step,) = record_definition(torch.mul, (torch.ones(2), pi), {}, trusted=False).steps
    assert step.args[1] is pi


def standard(law, x):
    return law(torch.zeros_like(x), torch.ones_like(x))


@pytest.mark.parametrize(
    ("fn", "formula"),
    [
        (lambda x: standard(Normal, x).cdf(x), mpmath.ncdf),
        (lambda x: standard(Normal, x).log_prob(x), lambda x: mpmath.log(mpmath.npdf(x))),
        (lambda x: standard(Cauchy, x).cdf(x), lambda x: mpmath.atan(x) / mpmath.pi + 0.5),
        (
            lambda x: MultivariateNormal(x.expand(3), torch.eye(3).double()).entropy(),
            lambda x: 1.5 * (1 + mpmath.log(2 * mpmath.pi)),
        ),
    ],
)
def test_the_constants_of_a_distribution_are_exact(fn, formula):
    assert_digits(fn, -30.0, formula, torch.float64)


def test_the_same_constant_in_the_users_code_is_a_float():
    root = math.sqrt(2)
    assert_digits(
        lambda x: standard(Normal, x).cdf(x) * root, -3.0, lambda x: mpmath.ncdf(x) * root
    )


@pytest.mark.parametrize("sym", [True, False])
def test_a_window_has_its_published_coefficients(sym):
    def formula(x):
        angle = 2 * mpmath.pi / (50 - sym)
        return x * (42 - 50 * mpmath.cos(angle) + 8 * mpmath.cos(2 * angle)) / 100

    assert_digits(lambda x: x * torch.signal.windows.blackman(50, sym=sym)[1], 1.0, formula)


def test_a_power_with_an_inexact_exponent_is_decided_at_zero_and_below():
    gradient = torch.func.grad(lambda x: (x**0.3).sum())
    found = accuracy.precise(gradient, torch.tensor([0.0, -2.0]))
    assert found.status == "bounded"
    assert found.value[0] == math.inf
    assert found.value[1].isnan()
