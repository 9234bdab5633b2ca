"""Elementwise functions of float64 intervals.

Each primitive is monotone in each argument, or nearly so, and is evaluated at the corners of its
arguments' box. IEEE 754's rules for special values are written once, here: where an argument is
exactly zero, infinite or NaN and every corner gives the same whole or non-finite number, that is
the exact result.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from math import inf

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.interval import (
    LARGEST,
    TINY,
    Interval,
    above,
    all_finite,
    below,
    or_unknown,
)

_SUMS = (f.ADD, f.SUBTRACT)  # these never lose anything to underflow


def _any(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, masks)


def _all(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, masks)


def apply(function: Function, operands: Sequence[Interval], *, branching: bool = True) -> Interval:
    """Without `branching` no Python branch depends on the data, so the call can be traced."""
    if function.ulps is None:
        return _at_points(function, operands)
    if function is f.HULL:
        return _hull(*operands)
    if function.even:
        operands = [_magnitude(operands[0])]
        if function is f.ABS:
            return operands[0]
    corners = _corners(function, operands)
    points = all(x.is_point for x in operands)
    if function.ulps == 0 and points:
        bits = {f.SIGN: 1, f.NEGATE: operands[0].bits}.get(function, 53)
        stays_finite = function.monotone_on is None and all(x.tame for x in operands)
        return Interval(corners[0], corners[0], stays_finite, bits)
    low, high = _extremes(function, operands, corners)
    valid = _valid(function, operands)
    if branching and _is_ordinary(function, operands, low, high, valid):
        return _ordinary(function, operands, low, high)
    result = _extraordinary(function, operands, corners, low, high, valid)
    if branching and all_finite(result.high - result.low):
        exact = points and torch.equal(result.low, result.high)
        return Interval(result.low, result.low if exact else result.high, tame=True)
    return result


def _magnitude(x: Interval) -> Interval:
    if x.is_point:
        size = x.low.abs()
        return Interval(size, size, x.tame, x.bits)
    low, high = x.low.maximum(-x.high).clamp(min=0).abs(), x.high.maximum(-x.low).abs()
    return Interval(low, high, True) if x.tame else or_unknown(low, high, x.lost())


def _hull(a: Interval, b: Interval) -> Interval:
    low, high = a.low.minimum(b.low), a.high.maximum(b.high)
    if a.tame and b.tame:
        return Interval(low, high, tame=True)
    same = (a.low.isnan() & b.low.isnan()) | (low == high)
    nonfinite = _any(x.exact() & ~x.low.isfinite() for x in (a, b))
    return or_unknown(low, high, nonfinite & ~same)


def _at_points(function: Function, operands: Sequence[Interval]) -> Interval:
    """All that can be said of a function that only Arb computes."""
    known = _any(x.low.isnan() for x in operands)
    known = known.expand(torch.broadcast_shapes(*(x.low.shape for x in operands)))
    value = torch.full_like(known, torch.nan, dtype=torch.float64)
    x = operands[0]
    known = known | (x.high < function.domain[0]) | (x.low > function.domain[1])
    for point, result in function.points.items():
        there = (x.low == point) & (x.high == point)
        value, known = value.masked_fill(there, result), known | there
    return or_unknown(value, value, ~known)


def _corners(function: Function, operands: Sequence[Interval]) -> list[Tensor]:
    if all(x.is_point for x in operands):
        return [function.float64(*(x.low for x in operands))]
    if function.slopes:
        ends = [
            (x.low, x.high)[::slope] for x, slope in zip(operands, function.slopes, strict=True)
        ]
        return [function.float64(*corner) for corner in zip(*ends, strict=True)]
    choices = [(x.low,) if x.is_point else (x.low, x.high) for x in operands]
    return [function.float64(*corner) for corner in itertools.product(*choices)]


def _extremes(
    function: Function, operands: Sequence[Interval], corners: list[Tensor]
) -> tuple[Tensor, Tensor]:
    if function.slopes or len(corners) == 1:
        return corners[0], corners[-1]
    low, high = functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)
    if function.curvature:
        # A chord of width w is within w²·max|f″|/8 of the curve; /4 covers this line's roundings.
        x = operands[0]
        sag = (x.high - x.low).square() * (function.curvature / 4)
        low, high = (low - sag).clamp(min=-1), -(-high - sag).clamp(min=-1)
    return low, high


def _valid(function: Function, operands: Sequence[Interval]) -> Tensor | None:
    """Where the corners can be trusted, if that is not everywhere."""
    masks = []
    if function.monotone_on and not all(x.is_point for x in operands):
        masks.append(function.monotone_on(*((x.low, x.high) for x in operands)))
    x = operands[0]
    if function.reach < inf:
        masks.append(x.special() | (x.high.maximum(-x.low) <= function.reach))
    if function.domain[1] < inf and not x.is_point:  # NaN at both ends, and numbers between
        masks.append(~((x.low < function.domain[0]) & (x.high > function.domain[1])))
    return _all(masks) if masks else None


def _is_ordinary(
    function: Function,
    operands: Sequence[Interval],
    low: Tensor,
    high: Tensor,
    valid: Tensor | None,
) -> bool:
    """Whether everything is finite and far from overflow and underflow."""
    if not all(x.tame for x in operands) or not (valid is None or valid.all()):
        return False
    if low.numel() == 0:
        return True
    floor = 0.0 if function.ulps == 0 or function in _SUMS else TINY
    for end in (low,) if low is high else (low, high):
        least, most = torch.aminmax(end.abs() if floor else end)
        if not (floor or -LARGEST / 2) <= least.item() <= most.item() <= LARGEST / 2:
            return False
    return True


def _exact_results(
    function: Function, operands: Sequence[Interval], result: Tensor
) -> Tensor | int:
    """For exact operands: where a sum is exact, or the bits of a product that always is, or 0."""
    if not all(x.is_point for x in operands):
        return 0
    a, b = operands[0], operands[-1]
    if function in _SUMS:
        # Taking the larger operand from the rounded sum is exact, so the two tests suffice.
        other = b.low if function is f.ADD else -b.low
        return (result - a.low == other) & (result - other == a.low)
    if function in (f.MULTIPLY, f.SQUARE):
        bits = a.bits * b.bits if 1 in (a.bits, b.bits) else a.bits + b.bits
        return bits if bits <= 53 else 0
    return a.bits if function is f.DIVIDE and b.bits == 1 else 0


def _ordinary(
    function: Function, operands: Sequence[Interval], low: Tensor, high: Tensor
) -> Interval:
    if not function.ulps:
        return Interval(low, high, tame=True)
    exact = _exact_results(function, operands, low)
    if not isinstance(exact, Tensor):
        if exact:
            return Interval(low, low, tame=True, bits=exact)
        return Interval(below(low, function.ulps), above(high, function.ulps), tame=True)
    if exact.all():
        return Interval(low, low, tame=True)
    return Interval(low.where(exact, below(low)), low.where(exact, above(low)), tame=True)


def _extraordinary(
    function: Function,
    operands: Sequence[Interval],
    corners: list[Tensor],
    low: Tensor,
    high: Tensor,
    valid: Tensor | None,
) -> Interval:
    first = corners[0]
    exact = _all(corner.isnan() for corner in corners)
    doubtful = _any(corner.isnan() for corner in corners) & ~exact
    if function.ulps:
        decided = _any(x.special() for x in operands)
        for edge in function.domain:  # poles such as log1p(−1)
            if 0 < abs(edge) < inf:
                decided = decided | ((operands[0].low == edge) & (operands[0].high == edge))
        for corner in corners[1:]:
            decided = decided & (corner == first) & (corner.signbit() == first.signbit())
        exact = exact | (decided & (first == first.round()))
        proven = _exact_results(function, operands, first)
        if isinstance(proven, Tensor):
            exact = exact | proven
        elif proven:
            exact = exact | ((first.abs() >= TINY) & (first.abs() <= LARGEST))
        # An infinity that is not exact would read as "finite but unbounded".
        infinite = _any(x.exact() & x.low.isinf() for x in operands)
        if function in (f.DIVIDE, f.POW):
            infinite = infinite | _any(x.exact() & (x.low == 0) for x in operands)
        doubtful = doubtful | (infinite & ~exact & (low.isinf() | high.isinf()))
        for edge in function.domain:
            if abs(edge) < inf and not operands[0].is_point:  # the pole may be the true argument
                at_edge = (operands[0].low == edge) | (operands[0].high == edge)
                doubtful = doubtful | (at_edge & ~exact & (low.isinf() | high.isinf()))
        low, high = _outward(function, corners, low, high)
        low, high = first.where(exact, low), first.where(exact, high)
    elif function.monotone_on:  # a cast: one end that overflows leaves two possibilities
        doubtful = doubtful | ((low < high) & (low.isinf() | high.isinf()))
    for x in operands:
        if not (x.tame or x.is_point):
            doubtful = doubtful | x.lost()
    return or_unknown(low, high, doubtful if valid is None else doubtful | ~valid)


def _outward(
    function: Function, corners: list[Tensor], low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """Widen past rounding, overflow and underflow. An underflow keeps its sign."""
    ulps = function.ulps or 0.0
    wide_low, wide_high = below(low.clamp(max=LARGEST), ulps), above(high.clamp(min=-LARGEST), ulps)
    if function in _SUMS:
        return wide_low, wide_high
    ends = [low, high, *corners] if len(corners) > 1 else corners
    negative, positive = _any(end.signbit() for end in ends), ~_all(end.signbit() for end in ends)
    wide_low, wide_high = wide_low - TINY, wide_high + TINY
    return (
        wide_low.masked_fill(~negative & (wide_low < 0), 0.0),
        wide_high.masked_fill(~positive & (wide_high > 0), -0.0),
    )
