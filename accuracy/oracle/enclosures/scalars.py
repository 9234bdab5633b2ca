"""A primitive applied to lists of numbers, by Arb or by mpmath."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import mpmath
import torch
from flint import arb, ctx

from accuracy.oracle.enclosures import interval_functions, numbers
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.interval import Interval
from accuracy.oracle.enclosures.numbers import UNKNOWN, Number

# mpmath reduces an argument by computing π or log 2 to as many bits as its exponent.
_LARGEST_EXPONENT_FOR_MPMATH = 20_000
MPMATH_FAILURES = (ArithmeticError, ValueError, mpmath.libmp.NoConvergence)


def to_mpf(x: arb) -> mpmath.mpf:
    """The midpoint, exactly."""
    mantissa, exponent = x.mid().man_exp()
    return mpmath.mp.make_mpf(mpmath.libmp.from_man_exp(int(mantissa), int(exponent)))


def from_mpf(x: mpmath.mpf) -> arb:
    negative, mantissa, exponent, _ = x._mpf_
    return arb((-int(mantissa) if negative else int(mantissa), int(exponent)))


def _estimate(function: Callable[..., mpmath.mpf], *balls: arb) -> arb:
    """mpmath's value at the midpoints, with its change towards each end as the radius."""

    def at(points: Sequence[arb]) -> arb:
        arguments = [to_mpf(x) for x in points]
        if any(x and mpmath.mag(x) > _LARGEST_EXPONENT_FOR_MPMATH for x in arguments):
            return UNKNOWN
        try:
            value = function(*arguments)
        except MPMATH_FAILURES:
            return UNKNOWN
        return (
            from_mpf(value) if isinstance(value, mpmath.mpf) and mpmath.isfinite(value) else UNKNOWN
        )

    with numbers.mpmath_precision(ctx.prec + 16):
        middle = at(balls)
        radius = abs(middle) * arb((1, -ctx.prec))
        for place, ball in enumerate(balls):
            if ball.is_exact():
                continue
            if ball.rad() > 2.0**-20 and not (
                abs(ball) > 2**40 and ball.rel_accuracy_bits() > 40 and function not in _PERIODIC
            ):
                return UNKNOWN  # too wide for two samples to stand for it
            for end in (ball.lower(), ball.upper()):
                radius += 2 * abs(at([*balls[:place], end, *balls[place + 1 :]]) - middle)
    return arb(middle, radius.upper()) if radius.is_finite() else UNKNOWN


_PERIODIC = (mpmath.sin, mpmath.cos, mpmath.tan)


def apply(
    function: Function, columns: Sequence[Sequence[Number]], use_mpmath: bool
) -> list[Number]:
    """One result for each row of `columns`, which holds a list for each argument."""
    by_mpmath = function.mpmath is not None and (use_mpmath or function.arb is None)

    def finite(*row: Number) -> Number:
        if function.rational:
            return function.arb(*(numbers.ZERO if type(x) is float else x for x in row))  # type: ignore[misc]
        balls = [numbers.to_ball(x) for x in row]
        if not all(x.is_finite() for x in balls):
            return UNKNOWN
        return _estimate(function.mpmath, *balls) if by_mpmath else function.arb(*balls)  # type: ignore[arg-type,misc]

    if function.total:
        return [normalised(function.arb(*row)) for row in zip(*columns, strict=True)]  # type: ignore[misc]
    # Nearly every row is of finite balls, and each test made of it costs as much as Arb's work.
    unusual = {
        place
        for column in columns
        for place, x in enumerate(column)
        if by_mpmath or type(x) is not arb or not x.is_finite()
    }
    results, odd = [], []
    for place, row in enumerate(zip(*columns, strict=True)):
        if place in unusual:
            result = UNKNOWN if any(map(numbers.is_nonfinite, row)) else finite(*row)
        else:
            result = function.arb(*row)  # type: ignore[misc]
        if type(result) is arb and (not result.is_finite() or result.is_zero()):
            odd.append(place)
        results.append(result)
    if odd:
        rows = [tuple(column[place] for column in columns) for place in odd]
        for place, row, decided in zip(odd, rows, _by_ieee(function, rows), strict=True):
            results[place] = _special(function, row, results[place]) if decided is None else decided
    return results


def normalised(x: Number) -> Number:
    return 0.0 if type(x) is arb and x.is_zero() else x


def _by_ieee(function: Function, rows: Sequence[Sequence[Number]]) -> list[Number | None]:
    """What the interval rules for special values decide, on stand-ins for the arguments."""
    ends = torch.tensor(
        [[numbers.float_ends(x) for x in row] for row in rows], dtype=torch.float64, device="cpu"
    )
    result = interval_functions.apply(
        function, [Interval(x[:, 0], x[:, 1]) for x in ends.unbind(1)]
    )
    # A stand-in for a number outside float64's range can only vouch for a special result.
    faithful = (
        (ends == 0) | ((ends.abs() > 1e-300) & (ends.abs() < 1e300)) | ~ends.isfinite()
    ).all((1, 2))
    decided = result.special() | (result.exact() & faithful)
    return [
        numbers.from_float(value) if sure else None
        for value, sure in zip(result.low.tolist(), decided.tolist(), strict=True)
    ]


def _special(function: Function, row: Sequence[Number], result: Number) -> Number:
    x = row[0]
    if result.is_zero():  # an odd function keeps the sign of its zero
        return x if len(row) == 1 and type(x) is float else 0.0
    if len(row) > 1 or not numbers.is_known(x):
        return result
    low, high = (numbers.from_float(float(edge)) for edge in function.domain)
    if numbers.holds("less", x, low) or numbers.holds("less", high, x):
        return math.nan
    if numbers.is_nonfinite(x) and function.ulps and function.arb:
        return function.arb(arb(x))  # atan(∞), which is no float
    return result
