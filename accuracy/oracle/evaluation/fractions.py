"""Intervals that can prove a tie, as a quantizer needs for many of its elements.

No enclosure shows that x / (amax / 127) is exactly 63.5. But a fraction with a small denominator
cannot come very near a short binary number without being it. So sums, products and quotients
carry a bound on their denominators, and before a decision each tie is pinned to its value.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Decision, Function, Mover, Relation
from accuracy.oracle.enclosures.interval import TINY, Interval
from accuracy.oracle.evaluation.intervals import Intervals

#: Covers the roundings of the bounds' own arithmetic.
_SLACK = 1 + 2.0**-40
#: Holds every power of two, and every exponent.
_SHORT = Format("short", 12, min_exponent=-1022, largest=2.0**1023)
_MANTISSA = 2**52 - 1

#: The true value is a whole multiple of `unit / d`, for some whole d up to `denominator`. The unit
#: is a power of two, infinite for a zero, and 0 or NaN where nothing is known.
Grain = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class _Fraction(Interval):
    grain: Grain | None = None


class Fractions(Intervals):
    #: Whether a decision was left open, as a tie is that needs more than fractions to prove.
    wavered = False

    def apply(self, function: Function, *operands: Interval) -> Interval:
        if function.is_stepped:
            result = _as_point(super().apply(function, _pinned(operands[0])))
            self.wavered |= not result.is_point and bool((result.low < result.high).any())
            if result.is_point or function in f.FORMAT_ROUNDINGS:
                return result
            one = result.low.new_ones(())  # it is whole, so a clamp may yet settle it
            return _Fraction(result.low, result.high, result.tame, grain=(one, one))
        result = super().apply(function, *operands)
        if result.is_point:
            return result
        if function.is_short and all(x.is_point for x in operands):
            value = round_to_format(result.middle(), _SHORT)
            short = function.is_short(*(x.low for x in operands)) & value.isfinite()
            return _as_point(_with_values(result, short, value.where(value.abs() > TINY, 0.0)))
        if not function.rational or function is f.HULL:
            return result
        grains = [grain for x in operands if (grain := _grain(x))]
        if len(grains) < len(operands):
            return result
        grain = _combined(function, operands, grains[0], grains[-1])
        return _Fraction(result.low, result.high, result.tame, grain=grain)

    def move(self, mover: Mover, *operands: Interval) -> Interval:
        result, x = super().move(mover, *operands), operands[0]
        if len(operands) > 1 or not isinstance(x, _Fraction) or x.grain is None:
            return result
        unit, denominator = (mover(torch.empty_like(x.low).copy_(part)) for part in x.grain)
        return _Fraction(result.low, result.high, result.tame, grain=(unit, denominator))

    def compare(self, relation: Relation, a: Interval, b: Interval) -> Decision:
        decision = super().compare(relation, a, b)
        if decision.unsure is None:
            return decision
        return super().compare(relation, _pinned(a), _pinned(b))


def _grain(x: Interval) -> Grain | None:
    if isinstance(x, _Fraction):
        return x.grain
    exact = None if x.is_point else x.low == x.high
    if exact is not None and not exact.any():
        return None
    size = x.low.abs()
    bits = size.view(torch.int64)
    # Clearing the lowest bit of a mantissa takes away that bit's value.
    unit = size.where(bits & _MANTISSA == 0, size - (bits & (bits - 1)).view(torch.float64))
    unit = unit.masked_fill_(size == 0, inf).masked_fill_(size == inf, 0)
    return unit if exact is None else unit.where(exact, 0), size.new_ones(())


def _combined(function: Function, operands: tuple[Interval, ...], a: Grain, b: Grain) -> Grain:
    if function in (f.ADD, f.SUBTRACT):
        return a[0].minimum(b[0]), a[1] * b[1] * _SLACK
    if function in (f.MULTIPLY, f.SQUARE):
        return _in_range(a[0] * b[0]), a[1] * b[1] * _SLACK
    x, y = operands[0], operands[-1]
    if function is f.DIVIDE:  # the divisor's numerator joins the denominator
        numerator = y.high.maximum(-y.low) / b[0] * b[1]
        return _in_range(a[0] / b[0]), a[1] * numerator.clamp(min=1) * _SLACK
    if function in (f.MAXIMUM, f.MINIMUM):
        above, below = x.low > y.high, x.high < y.low
        first, second = (above, below) if function is f.MAXIMUM else (below, above)
        either = a[0].minimum(b[0]), a[1].maximum(b[1])
        unit, denominator = (
            p.where(first, q.where(second, both)) for p, q, both in zip(a, b, either, strict=True)
        )
        return unit, denominator
    assert function in (f.NEGATE, f.ABS)
    return a


def _in_range(unit: Tensor) -> Tensor:
    """A unit that has overflowed must not pass for that of a zero."""
    return unit.clamp(max=2.0**1000)


def _pinned(x: Interval) -> Interval:
    """A multiple of `step` differs from the true value by a multiple of `step / d`, so if the
    interval is narrower than that and holds it, it is the true value."""
    if not isinstance(x, _Fraction) or x.grain is None:
        return x
    unit, denominator = x.grain
    least = (x.high - x.low).mul_(denominator).mul_(4)
    step = (least.view(torch.int64) & ~_MANTISSA).view(torch.float64)
    value = (x.middle() / step).round_().mul_(step).add_(0.0)
    proved = (step > 0) & (step <= unit) & (x.low <= value) & (value <= x.high)
    return _with_values(x, proved, value)


def _with_values(x: Interval, mask: Tensor, value: Tensor) -> Interval:
    return Interval(value.where(mask, x.low), value.where(mask, x.high), x.tame)


def _as_point(x: Interval) -> Interval:
    """Later steps keep an interval exact only if all of it is."""
    return x if x.is_point or not torch.equal(x.low, x.high) else Interval(x.low, x.low, x.tame)
