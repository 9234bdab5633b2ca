"""Sums and matrix products of float64 intervals.

The bounds hold for any order of summation: n terms err by at most n·2⁻⁵³·Σ|term|, to first
order. `EPSILON` is twice that unit, which pays for the roundings of the bounds themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from accuracy.floats import ulp
from accuracy.oracle.enclosures.interval import (
    EPSILON,
    TINY,
    Interval,
    above,
    all_finite,
    below,
    or_unknown,
)

Summation = Callable[[Tensor], Tensor]

# From this many terms, a second matrix product costs more than a few passes over the result.
_LONG = 64
# A relative radius that settles a 16-bit result, with bits to spare for later steps.
_ENOUGH = 2.0**-22


def _split(x: Tensor, dim: int, bits: int) -> tuple[Tensor, Tensor]:
    """x = head + tail exactly, with heads of at most `bits` bits on a grid shared along `dim`."""
    shift = ulp(x.abs().amax(dim, keepdim=True), torch.float64) * 1.5 * 2.0**52 * 2.0 ** (53 - bits)
    head = (x + shift) - shift
    return head, x - head


def _sum_of_finite(x: Tensor, add: Summation) -> tuple[Tensor, Tensor]:
    """The heads add up exactly, so the error is that of the tails: 2⁻⁵³ of a plain sum's."""
    count = x.shape[-1]
    head, tail = _split(x, -1, min(52 - count.bit_length(), 50))
    heads, tails, size = add(head), add(tail), add(tail.abs())
    total, error = heads + tails, size * (count * EPSILON) + TINY
    exact = size == 0
    return total.where(exact, below(total - error, 1.5)), total.where(
        exact, above(total + error, 1.5)
    )


def summed(x: Interval, add: Summation) -> Interval:
    """Sums or running sums along the last dimension."""
    ends = (x.low,) if x.is_point else (x.low, x.high)
    finite = ends if x.tame else [end.nan_to_num(0, 0, 0) for end in ends]
    sums = [_sum_of_finite(end, add) for end in finite]
    low, high = sums[0][0], sums[-1][1]
    if x.tame and all_finite(high - low):
        return Interval(low, low if torch.equal(low, high) else high, tame=True)
    overflowed = ~(high - low).isfinite()
    rest = [add(end.where(~end.isfinite(), 0)) for end in ends]
    special = rest[0].isnan() | (rest[0] == inf) | rest[-1].isnan() | (rest[-1] == -inf)
    low, high = low.where(rest[0] == 0, rest[0]), high.where(rest[-1] == 0, rest[-1])
    return or_unknown(low, high, (overflowed & ~special) | (low.isnan() != high.isnan()))


def matmul(a: Interval, b: Interval, tight: bool) -> Interval:
    """With `tight`, exact factors cost three products or more, and lose almost nothing."""
    if not (a.tame and b.tame):
        return _matmul_with_specials(a, b, tight)
    count = a.low.shape[-1]
    slack = (count + 4) * EPSILON
    if a.is_point and b.is_point and tight:
        middle, radius = _by_parts(a.low, b.low, slack)
    elif a.is_point and b.is_point and count >= _LONG and b.low.shape[:-2].numel() == 1:
        middle, radius = _by_norms(a.low, b.low, slack)
    else:
        a_middle, a_radius = (a.low, None) if a.is_point else a.ball()
        b_middle, b_radius = (b.low, None) if b.is_point else b.ball()
        middle, a_size, b_size = a_middle @ b_middle, a_middle.abs(), b_middle.abs()
        a_error = a_size * slack if a_radius is None else a_size * slack + a_radius * (1 + slack)
        radius = a_error @ b_size
        if b_radius is not None:
            radius += (a_size + 2 * a_error) @ b_radius * (1 + slack)
    radius += count * TINY
    low, high = middle - radius, middle + radius
    if all_finite(high) and all_finite(low):
        return Interval(low, high, tame=True)
    return or_unknown(low, high, ~(low.isfinite() & high.isfinite()))


def _by_parts(a: Tensor, b: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    """A midpoint and radius from factors split so that the product of their heads is exact."""
    bits = (52 - a.shape[-1].bit_length()) // 2
    (a_head, a_tail), (b_head, b_tail) = _split(a, -1, bits), _split(b, -2, bits)
    middle = a_head @ b_head + (a_head @ b_tail + a_tail @ b)
    size = middle.abs()
    radius = _lengths(a_head, -1) * slack * _lengths(b_tail, -2)
    radius.addcmul_(_lengths(a_tail, -1) * slack, _lengths(b, -2))
    if not torch.add(size, radius, alpha=-(2.0**34)).amin() > 0:  # zeros, or terms of unlike size
        radius = (a_head.abs() @ b_tail.abs() + a_tail.abs() @ b.abs()) * slack
    return middle, radius.add_(size, alpha=2 * EPSILON)


def _lengths(x: Tensor, dim: int) -> Tensor:
    """Of rows or columns, with room for squares that underflow."""
    return x.square().sum(dim, keepdim=True).sqrt_() + 2.0**-480


def _by_norms(a: Tensor, b: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    """A midpoint and radius from one product, since Σ|term| ≤ ‖row‖·‖column‖."""
    rows, b = a.flatten(0, -2), b.reshape(b.shape[-2:])
    middle = rows @ b
    radius = (_lengths(rows, -1) * slack) * _lengths(b, -2)
    i, j = (middle.abs().mul_(_ENOUGH) < radius).nonzero().unbind(1)
    if len(i) * len(b) > 2 * middle.numel():
        radius = (rows.abs() @ b.abs()).mul_(slack)
    elif len(i):  # a few sums cancel
        redone = _by_parts(rows[i].unsqueeze(1), b.mT[j].unsqueeze(2), slack)
        middle[i, j], radius[i, j] = (x.flatten() for x in redone)
    return middle.view(*a.shape[:-1], -1), radius.view(*a.shape[:-1], -1)


def _finite_part(x: Interval) -> Interval:
    finite = x.low.isfinite() & x.high.isfinite()
    low = x.low.where(finite, 0)
    return Interval(low, low if x.is_point else x.high.where(finite, 0), tame=True)


def _matmul_with_specials(a: Interval, b: Interval, tight: bool) -> Interval:
    """BLAS may skip products with zero, so terms with an infinity are counted, not computed."""
    finite = matmul(_finite_part(a), _finite_part(b), tight)

    def in_row_or_column(mask: Callable[[Interval], Tensor]) -> Tensor:
        return mask(a).any(-1, keepdim=True) | mask(b).any(-2, keepdim=True)

    def infinite(x: Interval) -> Tensor:
        return x.exact() & x.low.isinf()

    def sign(x: Interval) -> Tensor:
        return (x.low > 0).double() - (x.high < 0).double()

    def infinity_times(
        weight: Callable[[Interval], Tensor], scale: Callable[[Interval], Tensor]
    ) -> Tensor:
        return (infinite(a) * scale(a)) @ weight(b) + weight(a) @ (infinite(b) * scale(b))

    def meets(mask: Callable[[Interval], Tensor]) -> Tensor:
        return infinity_times(lambda x: mask(x).double(), lambda x: torch.ones_like(x.low)) > 0

    is_nan = in_row_or_column(lambda x: x.low.isnan())
    lost = in_row_or_column(lambda x: ~x.exact() & (x.low.isinf() | x.high.isinf()))
    low, high = finite.low, finite.high
    if infinite(a).any() or infinite(b).any():
        terms = infinity_times(lambda x: sign(x).abs(), lambda x: sign(x).abs())
        balance = infinity_times(sign, sign)
        is_nan = is_nan | meets(lambda x: x.exact() & (x.low == 0)) | (balance.abs() < terms)
        lost = lost | meets(lambda x: ~x.exact() & (sign(x) == 0))
        low, high = low.where(terms == 0, balance * inf), high.where(terms == 0, balance * inf)
    return or_unknown(
        low.masked_fill(is_nan, torch.nan), high.masked_fill(is_nan, torch.nan), lost & ~is_nan
    )
