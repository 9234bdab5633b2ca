"""Single numbers at any precision, and the algebra that Arb lacks.

A number is an `arb` ball, an exact `fmpq` fraction, or a Python float that is NaN, an infinity
or a signed zero. A ball that is not finite stands for "not known at this precision".
"""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mpmath
import torch
from flint import arb, ctx, fmpq, fmpz

from accuracy.floats import Format, Mode, Specials, round_to_format

Number = Any
UNKNOWN = arb("nan")
ZERO = arb(0)

# From this precision on, quotients of exact numbers stay fractions, which decides x / 3 * 3.
_FRACTIONS_FROM = 512
_LOCK = threading.RLock()


@contextmanager
def working_precision(bits: int) -> Iterator[None]:
    """Set Arb's precision, which is global, for the length of a block."""
    with _LOCK:
        before, ctx.prec = ctx.prec, bits
        try:
            yield
        finally:
            ctx.prec = before


@contextmanager
def mpmath_precision(bits: int) -> Iterator[None]:
    """The same for mpmath's."""
    with _LOCK, mpmath.workprec(bits):
        yield


def from_float(value: float) -> Number:
    return arb(value) if value and math.isfinite(value) else value


def to_ball(x: Number) -> arb:
    return x if type(x) is arb else arb(x)


def is_known(x: Number) -> bool:
    return type(x) is not arb or x.is_finite()


def is_nan(x: Number) -> bool:
    return type(x) is float and math.isnan(x)


def is_nonfinite(x: Number) -> bool:
    """Whether it is truly NaN or infinite."""
    return type(x) is float and x != 0


def float_ends(x: Number) -> tuple[float, float]:
    """Finite floats around a finite number, nonzero if it is: stand-ins for IEEE's rules.

    They enclose the number unless it is outside float64's range.
    """
    if type(x) is float:
        return x, x
    x = to_ball(x)
    if not x.is_finite():
        return -math.inf, math.inf
    if x.is_exact() and x == (near := float(x)):
        return near, near
    largest, smallest = sys.float_info.max, math.ulp(0.0)
    low = max(math.nextafter(float(x.lower()), -math.inf), smallest if x > 0 else -largest)
    high = min(math.nextafter(float(x.upper()), math.inf), -smallest if x < 0 else largest)
    return low, high


def to_fraction(x: Number) -> fmpq | None:
    """The number as a fraction, if it is exact and of moderate size."""
    if type(x) is fmpq:
        return x
    if not (x.is_exact() and x.is_finite()):
        return None
    mantissa, exponent = x.man_exp()
    if abs(exponent) > 4 * ctx.prec:
        return None
    return fmpq(mantissa) * fmpq(2) ** int(exponent)


def _from_fraction(x: fmpq) -> Number:
    ball = arb(x)
    return ball if ball.is_exact() or x.height_bits() > 4 * ctx.prec else x


def _alike(a: Number, b: Number) -> tuple[Number, Number]:
    """Two fractions if both are exact, else two balls."""
    p, q = to_fraction(a), to_fraction(b)
    return (to_ball(a), to_ball(b)) if p is None or q is None else (p, q)


def _with_fractions(operation: Callable[[Any, Any], Any]) -> Callable[[Number, Number], Number]:
    def run(a: Number, b: Number) -> Number:
        if type(a) is arb and type(b) is arb:
            return operation(a, b)
        result = operation(*_alike(a, b))
        return _from_fraction(result) if type(result) is fmpq else result

    return run


add = _with_fractions(operator.add)
subtract = _with_fractions(operator.sub)
multiply = _with_fractions(operator.mul)


def divide(a: Number, b: Number) -> Number:
    if ctx.prec < _FRACTIONS_FROM or b == 0:
        return to_ball(a) / to_ball(b)
    a, b = _alike(a, b)
    return _from_fraction(a / b) if type(a) is fmpq else a / b


def magnitude(x: Number) -> Number:
    if type(x) is arb and x.contains(0):
        return span(ZERO, x.abs_upper())
    return negate(x) if x < 0 else x


def negate(x: Number) -> Number:
    return x.neg(exact=True) if type(x) is arb else -x


def span(low: arb, high: arb) -> arb:
    """A ball around two exact ends. It stays exact if they meet, and keeps clear of zero's far
    side if one of them is zero, so that a square root or a comparison can still decide."""
    if low == high:
        return low
    ball = low.union(high)
    if low.is_zero():
        return ball.nonnegative_part()
    return negate(negate(ball).nonnegative_part()) if high.is_zero() else ball


def square(x: Number) -> Number:
    if type(x) is arb and x.contains(0):
        return span(ZERO, (x.abs_upper() * x.abs_upper()).upper())
    return multiply(x, x)


def holds(relation: str, a: Number, b: Number) -> bool | None:
    """An IEEE comparison; None if the balls cannot tell."""
    if is_nan(a) or is_nan(b):
        return False
    if not (is_known(a) and is_known(b)):
        return None
    if relation == "ordered":
        return True
    if is_nonfinite(a) or is_nonfinite(b):
        a, b = (x if type(x) is float else 0.0 for x in (a, b))
    else:
        a, b = (ZERO if type(x) is float else x for x in (a, b))
        if type(a) is fmpq or type(b) is fmpq:
            a, b = _alike(a, b)
    # Arb's comparisons are true only when they hold for every point of both balls.
    if relation == "equal":
        return True if a == b else False if a < b or a > b else None
    if relation == "less":
        return True if a < b else False if a >= b else None
    return True if a <= b else False if a > b else None


def maximum(a: Number, b: Number) -> Number:
    if is_nan(a) or is_nan(b):
        return math.nan
    if not (is_known(a) and is_known(b)):
        return UNKNOWN
    if holds("less_equal", b, a):
        return a
    if holds("less_equal", a, b):
        return b
    a, b = to_ball(a), to_ball(b)
    return span(max(a.lower(), b.lower()), max(a.upper(), b.upper()))


def minimum(a: Number, b: Number) -> Number:
    return negate(maximum(negate(a), negate(b)))


def hull(a: Number, b: Number) -> Number:
    if is_nonfinite(a) or is_nonfinite(b):
        return a if repr(a) == repr(b) else UNKNOWN
    return a if holds("equal", a, b) else to_ball(a).union(to_ball(b))


def sign_of(x: Number) -> Number:
    """±1 by the sign bit."""
    if type(x) is float:
        return arb(math.copysign(1.0, x))
    return arb(1) if x > 0 else arb(-1) if x < 0 else arb(0, 1) if is_known(x) else UNKNOWN


def step_function(on_fraction: Callable[[fmpq], fmpz]) -> Callable[[Number], Number]:
    """A rounding to integers, from its definition on fractions. Zeros keep the argument's sign."""

    def at(x: Number) -> arb:
        if type(x) is arb and x.is_integer():
            return x
        exact = to_fraction(x)
        if exact is None:  # too small to write out, so any small fraction of that sign will do
            exact = fmpq(1 if x > 0 else -1, 4) if abs(x) < 0.25 else x.fmpq()
        return arb(on_fraction(exact))

    def run(x: Number) -> Number:
        inexact = type(x) is arb and not x.is_exact()
        result = span(at(x.lower()), at(x.upper())) if inexact else at(x)
        return -0.0 if result.is_zero() and x < 0 else result

    return run


def nearest_even(x: fmpq) -> fmpz:
    nearest = (x + fmpq(1, 2)).floor()
    return nearest - 1 if nearest - x == fmpq(1, 2) and nearest % 2 else nearest


def round_exact(x: arb | fmpq, fmt: Format, mode: Mode = Mode.NEAREST) -> float:
    """An exact ball or a fraction, rounded once to a format."""
    if x == 0 or (x < 0 and not fmt.has_sign):
        return 0.0 if fmt.has_sign else math.nan
    sign = 1.0 if x > 0 else -1.0
    if isinstance(x, fmpq):
        size, exponent = abs(x), 0
    else:
        mantissa, power = x.man_exp()
        size, exponent = fmpq(abs(mantissa)), int(power)
    binade = size.p.bit_length() - size.q.bit_length()
    binade += exponent - (size < fmpq(2) ** binade)
    gap = max(binade, fmt.min_exponent) - fmt.precision + 1
    outward = mode == (Mode.UP if sign > 0 else Mode.DOWN)
    inward = not outward and mode not in (Mode.NEAREST, Mode.NEAREST_AWAY)
    if binade <= fmt.max_exponent:
        steps = size * fmpq(2) ** (exponent - gap) if binade >= gap - 1 else fmpq(1, 4)
        if mode == Mode.NEAREST:
            whole = nearest_even(steps)
        else:
            whole = steps.ceil() if outward else (steps + fmpq(int(not inward), 2)).floor()
        rounded = max(int(whole), not fmt.has_sign) * 2.0**gap
        if rounded <= fmt.largest:
            return 0.0 if not rounded and fmt.specials == Specials.UNSIGNED_ZERO else sign * rounded
    return sign * (fmt.largest if inward else fmt.overflow)


def round_ends(x: Number, fmt: Format, mode: Mode = Mode.NEAREST) -> tuple[float, float]:
    """What the two ends of a known number round to."""
    if type(x) is float:
        rounded = round_to_format(torch.tensor(x, dtype=torch.float64), fmt, mode=mode).item()
        return rounded, rounded
    low, high = (x, x) if isinstance(x, fmpq) else (to_ball(x).lower(), to_ball(x).upper())
    return round_exact(low, fmt, mode), round_exact(high, fmt, mode)


def running_sums(row: Sequence[Number]) -> list[Number]:
    sums, finite, special = [], ZERO, 0.0
    for x in row:
        if type(x) is float:
            special += x
        else:
            finite = add(finite, x)
        sums.append(special if math.isnan(special) or (special and is_known(finite)) else finite)
    return sums


def sort(row: Sequence[Number]) -> list[Number]:
    """Ascending, NaNs last. Order statistics are monotone, so overlaps need no decision."""
    if not all(map(is_known, row)):
        return [UNKNOWN] * len(row)
    nans = [x for x in row if is_nan(x)]
    rest = sorted((x for x in row if not is_nan(x)), key=lambda x: to_ball(x).mid())
    if all(map(holds, ["less_equal"] * len(rest), rest, rest[1:])):
        return rest + nans
    balls = [to_ball(x) for x in rest]
    lows, highs = sorted(x.lower() for x in balls), sorted(x.upper() for x in balls)
    ends = zip(rest, lows, highs, strict=True)
    return [x if is_nonfinite(x) else span(low, high) for x, low, high in ends] + nans
