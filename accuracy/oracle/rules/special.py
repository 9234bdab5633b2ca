"""`torch.special`: inverse error functions, the gamma and zeta families, Bessel and Airy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import factorial, inf, nan
from typing import Any

import mpmath
import torch
from flint import arb, ctx

from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.numbers import UNKNOWN, Number
from accuracy.oracle.rules.activations import ndtr
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.elementary import is_central
from accuracy.oracle.rules.table import aten, formulas, pointwise
from accuracy.oracle.rules.values import Value

# Near a pole or for huge parameters, one call of these series can take minutes past this precision.
CEILING_FOR_SERIES = 4096
# Past this, one call of Arb's zeta can run for hours, and cannot be interrupted.
_LARGE = 64


def _of(function: Function) -> Callable[..., Value]:
    return lambda math, *operands: math.apply(function, *operands)


def _is_pole(x: arb) -> bool:
    return x <= 0 and x.is_integer()


def _log_gamma(x: arb) -> Number:
    if x > 0:
        return x.lgamma()
    return inf if _is_pole(x) else (arb.pi() / abs(x.sin_pi())).log() - (1 - x).lgamma()


def _digamma(x: arb) -> Number:
    return nan if _is_pole(x) else x.digamma()


def _hurwitz(s: arb, q: arb) -> Number:
    """Σ (q + k)^−s for s > 1."""
    if ctx.prec > CEILING_FOR_SERIES:
        return UNKNOWN
    if _is_pole(q):
        return inf
    if q > 0:
        return s.zeta(q) if s < _LARGE and q < _LARGE else _hurwitz_of_large(s, q)
    if not s.is_integer():
        return nan if q < 0 and not s.contains_integer() else UNKNOWN
    # The sum over all integers k, less the terms below q.
    fraction, sign = q - q.mid().floor(), s.cos_pi()
    if not 0 < fraction < 1:
        return UNKNOWN
    return _hurwitz(s, fraction) + sign * (_hurwitz(s, 1 - fraction) - _hurwitz(s, 1 - q))


def _hurwitz_of_large(s: arb, q: arb) -> arb:
    """Terms one by one, until the rest is negligible or Euler–Maclaurin's series converges."""
    total, negligible = arb(0), q**-s * arb((1, -ctx.prec))
    for _ in range(2 * ctx.prec):
        term = q**-s
        integral = term * q / (s - 1)
        if 3 * q > s + ctx.prec:
            break
        if term + integral < negligible:
            return total + arb(0, (term + integral).abs_upper())
        total, q = total + term, q + 1
    total, factor = total + integral + term / 2, term * s / (2 * q)
    for k in range(2, 2 * ctx.prec, 2):
        term = arb.bernoulli(k) * factor
        if not abs(term) > negligible:
            break
        total, factor = total + term, factor * (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * q * q)
    # x^−s is completely monotone, so the series errs by less than the last term that it reached.
    return total + arb(0, term.abs_upper())


def _by_mpmath(function: Callable[..., Any]) -> Callable[..., Any]:
    """mpmath's real part, for functions that it continues into the complex plane."""
    return lambda *x: mpmath.re(function(*x))


ERFINV = Function("erfinv", torch.erfinv, arb.erfinv, mpmath.erfinv, {1: inf, -1: -inf}, (-1, 1), 8)
ERFCINV = Function(
    "erfcinv",
    lambda x: -torch.special.ndtri(x / 2) / 2**0.5,
    arb.erfcinv,
    None,
    {0: inf, 1: 0.0, 2: -inf},
    (0, 2),
    10,
)
LGAMMA = Function(
    "lgamma",
    torch.lgamma,
    _log_gamma,
    _by_mpmath(mpmath.loggamma),
    {0: inf, 1: 0.0, 2: 0.0, inf: inf, -inf: inf},
    cost=4,
)
DIGAMMA = Function(
    "digamma", torch.digamma, _digamma, mpmath.digamma, {inf: inf, -inf: nan}, cost=6
)
HURWITZ = Function("zeta", torch.special.zeta, _hurwitz, cost=40)

formulas({aten.erfinv: _of(ERFINV), aten.lgamma: _of(LGAMMA)})


@pointwise(aten.special_ndtri)
def ndtri(math: Math, p: Value) -> Value:
    central, tail = math.apply(ERFINV, 2 * p - 1), 0.0 - math.apply(ERFCINV, 2 * p)
    return math.sqrt(2.0) * math.where(is_central(math, p), central, tail)


@pointwise(aten.special_log_ndtr)
def log_ndtr(math: Math, x: Value) -> Value:
    tail = ndtr(math, -abs(x))
    return math.where(x < 0, math.log(tail), math.log1p(-tail))


@pointwise(aten.special_erfcx, limits={inf: 0.0})
def erfcx(math: Math, x: Value) -> Value:
    return math.exp(x * x) * math.erfc(x)


@pointwise(aten.mvlgamma)
def mvlgamma(math: Math, x: Value, order: int) -> Value:
    total = math.log(math.pi) * (order * (order - 1) / 4)
    for k in range(order):
        total = total + math.apply(LGAMMA, x - k / 2)
    return total


@pointwise(aten.digamma)
def digamma(math: Math, x: Value) -> Value:
    return math.where(math.equal(x, 0), -1 / x, math.apply(DIGAMMA, x))


@functools.cache
def _polygamma(order: int) -> Function:
    sign = 1 if order % 2 else -1

    def on_ball(x: arb) -> Number:
        if _is_pole(x):  # only at odd orders do the two sides agree
            return inf if order % 2 else nan
        return sign * factorial(order) * _hurwitz(arb(order + 1), x)

    points = {inf: sign * 0.0, -inf: nan}
    return Function(
        "polygamma", functools.partial(torch.polygamma, order), on_ball, None, points, cost=40
    )


@pointwise(aten.polygamma)
def polygamma(math: Math, order: int, x: Value) -> Value:
    if order == 0:
        return digamma(math, x)
    at_zero = inf if order % 2 else -1 / x
    return math.where(math.equal(x, 0), at_zero, math.apply(_polygamma(order), x))


@pointwise(aten.special_zeta)
def zeta(math: Math, s: Value, q: Value) -> Value:
    """The series of PyTorch's documentation, which diverges unless s > 1."""
    result = math.where(math.isinf(s), math.where(q >= 0, q**-s, nan), math.apply(HURWITZ, s, q))
    result = math.where(math.isinf(q), math.where(q > 0, 0.0, nan), result)
    result = math.where(s > 1, result, math.where(math.equal(s, 1), inf, nan))
    return math.where(math.isnan(q), nan, result)


def _bessel(
    kind: str, order: int, name: str, points: dict[float, float], *, scaled: bool = False
) -> Function:
    method, reference = getattr(arb, f"bessel_{kind}"), getattr(mpmath, f"bessel{kind}")

    def on_ball(x: arb) -> arb:
        value = method(abs(x), order, **({"scaled": True} if scaled else {}))
        if x >= 0 or order == 0:
            return value
        return -value if x < 0 else value.union(-value)

    def by_mpmath(x: mpmath.mpf) -> mpmath.mpf:
        return reference(order, x) * (mpmath.exp(x if kind == "k" else -abs(x)) if scaled else 1)

    domain = (0.0 if kind in "yk" else -inf, inf)

    def in_domain(x: arb) -> arb:
        return on_ball(x) if kind in "ji" or x > 0 else UNKNOWN

    return Function(name, getattr(torch.special, name), in_domain, by_mpmath, points, domain, 10)


_FADES = {inf: 0.0, -inf: 0.0}
BESSEL_I0 = _bessel("i", 0, "i0", {inf: inf, -inf: inf})
_BESSEL_I1 = _bessel("i", 1, "i1", {inf: inf, -inf: -inf})
_FUNCTIONS = [
    _BESSEL_I1,
    _bessel("i", 0, "i0e", _FADES, scaled=True),
    _bessel("i", 1, "i1e", {inf: 0.0, -inf: -0.0}, scaled=True),
    *(_bessel("j", n, f"bessel_j{n}", _FADES) for n in (0, 1)),
    *(_bessel("y", n, f"bessel_y{n}", {0: -inf, inf: 0.0}) for n in (0, 1)),
    *(_bessel("k", n, f"modified_bessel_k{n}", {0: inf, inf: 0.0}) for n in (0, 1)),
    *(
        _bessel("k", n, f"scaled_modified_bessel_k{n}", {0: inf, inf: 0.0}, scaled=True)
        for n in (0, 1)
    ),
    Function("airy_ai", torch.special.airy_ai, arb.airy_ai, mpmath.airyai, _FADES, cost=10),
]
formulas({getattr(aten, f"special_{function.name}"): _of(function) for function in _FUNCTIONS})
formulas(
    {
        aten.i0: _of(BESSEL_I0),
        aten.special_modified_bessel_i0: _of(BESSEL_I0),
        aten.special_modified_bessel_i1: _of(_BESSEL_I1),
    }
)


@pointwise(aten.special_spherical_bessel_j0, limits={0.0: 1.0, **_FADES})
def spherical_bessel_j0(math: Math, x: Value) -> Value:
    return math.sin(x) / x
