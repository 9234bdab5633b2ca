"""The primitives that float64 intervals trust. Rules define rarer ones next to their use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mpmath
import torch
from flint import arb, fmpq
from torch import Tensor

from accuracy.floats import Format, Mode, round_to_format
from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.arithmetic import Function, RowFunction

_INF = math.inf
_RISES, _FALLS = (1,), (-1,)
Ends = tuple[Tensor, Tensor]


def _avoids_zero(x: Ends) -> Tensor:
    return (x[0] > 0) | (x[1] < 0) | ~(x[0] < x[1])


def is_power_of_two(x: Tensor) -> Tensor:
    """Of either sign, and a normal float64."""
    return (x.view(torch.int64) & (2**52 - 1) == 0) & (x != 0) & x.isfinite()


def _algebraic(name: str, float64: Any, exact: Any, ulps: float, **more: Any) -> Function:
    return Function(name, float64, exact, ulps=ulps, cost=1.0, rational=True, **more)


ADD = _algebraic("add", torch.add, numbers.add, 0.5, slopes=(1, 1))
SUBTRACT = _algebraic("subtract", torch.sub, numbers.subtract, 0.5, slopes=(1, -1))
MULTIPLY = _algebraic("multiply", torch.mul, numbers.multiply, 0.5)
DIVIDE = _algebraic(
    "divide", torch.div, numbers.divide, 0.5, monotone_on=lambda a, b: _avoids_zero(b)
)
SQUARE = _algebraic("square", torch.square, numbers.square, 0.5, slopes=_RISES, even=True)
NEGATE = _algebraic("negate", torch.neg, numbers.negate, 0, slopes=_FALLS, total=True)
ABS = _algebraic("abs", torch.abs, numbers.magnitude, 0, slopes=_RISES, even=True)
MAXIMUM = _algebraic("maximum", torch.maximum, numbers.maximum, 0, slopes=(1, 1), total=True)
MINIMUM = _algebraic("minimum", torch.minimum, numbers.minimum, 0, slopes=(1, 1), total=True)
#: ±1 by the sign bit.
SIGN = _algebraic(
    "sign",
    lambda x: torch.ones_like(x).copysign(x),
    numbers.sign_of,
    0,
    slopes=_RISES,
    total=True,
    is_stepped=True,
)
#: Either argument: what is left of a choice whose condition could not be decided.
HULL = _algebraic("hull", lambda a, b: a + 0 * b, numbers.hull, 0, total=True)


def _rounding(name: str, float64: Any, on_fraction: Any) -> Function:
    return _algebraic(
        name, float64, numbers.step_function(on_fraction), 0, slopes=_RISES, is_stepped=True
    )


FLOOR = _rounding("floor", torch.floor, fmpq.floor)
CEIL = _rounding("ceil", torch.ceil, fmpq.ceil)
TRUNC = _rounding("trunc", torch.trunc, lambda x: x.floor() if x > 0 else x.ceil())
ROUND = _rounding("round", torch.round, numbers.nearest_even)


#: The format and mode of each function that `rounding_to` has made.
FORMAT_ROUNDINGS: dict[Function, tuple[Format, Mode]] = {}


def rounding_to(fmt: Format, mode: Mode = Mode.NEAREST) -> Function:
    """A kept cast to a format, or `floats.round`. It does not saturate: clamp first for that."""
    return _rounding_to(fmt, mode)


@functools.cache
def _rounding_to(fmt: Format, mode: Mode) -> Function:

    def on_ball(x: numbers.Number) -> numbers.Number:
        if not numbers.is_known(x):
            return x
        return numbers.hull(*map(numbers.from_float, numbers.round_ends(x, fmt, mode)))

    def in_range(x: Ends) -> Tensor:  # where overflow gives NaN, two NaN ends prove nothing
        return (x[0] > (-fmt.largest if fmt.has_sign else 0)) | (x[1] < fmt.largest)

    float64 = functools.partial(round_to_format, dtype=fmt, mode=mode)
    function = _algebraic(
        f"round to {fmt.name}",
        float64,
        on_ball,
        0,
        slopes=_RISES,
        total=True,
        monotone_on=in_range,
        is_stepped=True,
    )
    FORMAT_ROUNDINGS[function] = fmt, mode
    return function


def is_to_nearest(function: Function) -> bool:
    return function is ROUND or FORMAT_ROUNDINGS.get(function, (0, None))[1] == Mode.NEAREST


def _erfc(x: arb) -> arb:
    """Far in the tail Arb loses the whole result to any radius, so take the two ends."""
    return x.lower().erfc().union(x.upper().erfc()) if x > 1000 and not x.is_exact() else x.erfc()


def _elementary(name: str, slopes: tuple[int, ...], ulps: float = 4, **more: Any) -> Function:
    """A function that has the same name in torch, Arb and mpmath."""
    float64, on_balls, by_mpmath = (getattr(library, name) for library in (torch, arb, mpmath))
    return Function(name, float64, on_balls, by_mpmath, ulps=ulps, slopes=slopes, **more)


def _within_a_branch_of_tan(x: Ends) -> Tensor:
    return ~(x[0] < x[1]) | ((x[1] - x[0] < 1) & (x[0].tan() <= x[1].tan()))


# The bounds are about twice the worst that SLEEF, MKL, glibc and CUDA document. `reach` stops
# short of the arguments at which SLEEF overflows early.
SQRT = Function("sqrt", torch.sqrt, arb.sqrt, ulps=1, slopes=_RISES, domain=(0, _INF))
EXP = _elementary("exp", _RISES)
EXPM1 = _elementary("expm1", _RISES)
LOG = _elementary("log", _RISES, domain=(0, _INF))
LOG1P = _elementary("log1p", _RISES, domain=(-1, _INF), reach=1e300)


def _logarithm(base: int, float64: Any) -> Function:
    """Exact at powers of the base, so that `floor(log2(x))` can be decided."""

    def on_ball(x: arb) -> arb:
        result = x.log() / arb(base).log()
        whole = result.unique_fmpz() if x.is_exact() and result.is_finite() else None
        return arb(whole) if whole is not None and arb(base) ** whole == x else result

    def by_mpmath(x: mpmath.mpf) -> mpmath.mpf:
        return mpmath.log(x, base)

    return Function(
        f"log{base}", float64, on_ball, by_mpmath, domain=(0, _INF), ulps=4, slopes=_RISES
    )


LOG2 = replace(_logarithm(2, torch.log2), is_short=is_power_of_two)
LOG10 = _logarithm(10, torch.log10)
SIN = _elementary("sin", (), curvature=1.0)
COS = _elementary("cos", (), curvature=1.0)
TAN = _elementary("tan", _RISES, monotone_on=_within_a_branch_of_tan)
ASIN = _elementary("asin", _RISES, domain=(-1, 1))
ACOS = _elementary("acos", _FALLS, domain=(-1, 1))
ATAN = _elementary("atan", _RISES)
TANH = _elementary("tanh", _RISES)
ASINH = _elementary("asinh", _RISES, 6, reach=1e150)
ACOSH = _elementary("acosh", _RISES, 6, domain=(1, _INF), reach=1e150)
ATANH = _elementary("atanh", _RISES, domain=(-1, 1))
ERF = _elementary("erf", _RISES, cost=6)
ERFC = replace(_elementary("erfc", _FALLS, 10, cost=6), arb=_erfc)


def _pow_is_monotone(base: Ends, exponent: Ends) -> Tensor:
    one_exponent = ~(exponent[0] < exponent[1])
    # An odd power keeps the sign of −0, which the corners would miss.
    holds_odd = ((exponent[0] - 1) / 2).ceil() <= ((exponent[1] - 1) / 2).floor()
    one_sign = (exponent[0] > 0) | (exponent[1] < 0)
    from_zero = (base[0] == 0) & one_sign & ~(base[0].signbit() & holds_odd)
    # A negative base gives NaN all the way between two whole exponents.
    fractional = (base[1] < 0) & (base[0] > -_INF) & (exponent[1].floor() < exponent[0])
    signs = _avoids_zero(base) & (one_exponent | (base[0] > 0) | from_zero | fractional)
    may_be_one = (base[0] < base[1]) & (base[0].abs().minimum(base[1].abs()) <= 1)
    return signs & (exponent[0].isfinite() | exponent[1].isfinite() | ~may_be_one)


def _pow(base: arb, exponent: arb) -> arb:
    if exponent > 0 and not base.is_exact() and base.contains(0) and base >= 0:
        return numbers.span(numbers.ZERO, (base.upper() ** exponent).upper())
    return base**exponent


def _c_pow(base: Tensor, exponent: Tensor) -> Tensor:
    # With a lone exponent torch may switch to square roots, whose special values differ.
    return torch.pow(*torch.broadcast_tensors(base, exponent))


def _is_whole_power_of_two(base: Tensor, exponent: Tensor) -> Tensor:
    in_range = (base.abs().log2() * exponent).abs() < 900
    return is_power_of_two(base) & (exponent == exponent.round()) & in_range


POW = Function(
    "pow",
    _c_pow,
    _pow,
    mpmath.power,
    ulps=4,
    monotone_on=_pow_is_monotone,
    cost=4,
    is_short=_is_whole_power_of_two,
)


def _maximum_of(row: list[numbers.Number]) -> list[numbers.Number]:
    return [functools.reduce(numbers.maximum, row)]


def _row(name: str, float64: Any, exact: Any, width: Callable[[int], int]) -> RowFunction:
    return RowFunction(name, float64, exact, width, total=True)


SUM = _row(
    "sum",
    lambda x: x.sum(-1, keepdim=True),
    lambda row: numbers.running_sums([0.0, *row])[-1:],
    lambda n: 1,
)
CUMSUM = _row("cumsum", lambda x: x.cumsum(-1), numbers.running_sums, lambda n: n)
MAX = _row("max", lambda x: x.amax(-1, keepdim=True), _maximum_of, lambda n: 1)
SORT = _row("sort", lambda x: x.sort(dim=-1, stable=True).values, numbers.sort, lambda n: n)
