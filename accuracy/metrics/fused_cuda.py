# mypy: disable-error-code="no-untyped-def"
"""`tally_rows` and `doubts` as one Triton kernel, with a program for each run of elements."""

# Triton reads a kernel's annotations as types of its own.
# ruff: noqa: ANN001, ANN202

import functools
import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from accuracy.floats import Format
from accuracy.metrics import tally
from accuracy.metrics.doubts import SETTLED_SHARE, SETTLED_ULP, Radii, overflow_threshold
from accuracy.metrics.pairs import Pairs

_STRIP = tl.constexpr(256)
_EXPONENT = tl.constexpr(0x7FF << 52)
_WIDTH, _EDGES = tl.constexpr(tally.WIDTH), tl.constexpr(len(tally.EDGES))


def tally_runs(
    pairs: Pairs, fmt: Format, bounds: np.ndarray, radii: Radii | None
) -> tuple[np.ndarray, Tensor | None]:
    """The rows of `passes.tally_runs`."""
    device = pairs.actual.device
    actual = (pairs.actual if fmt.bits >= 32 else pairs.actual.float()).contiguous()
    doubtful = None if radii is None else torch.empty_like(actual, dtype=torch.bool)
    spread = None if radii is None else torch.stack([radii.relative, radii.absolute], 1)
    others = [
        None if x is None else x.contiguous().to(device)
        for x in (pairs.value.double(), pairs.residual, pairs.unknown, spread, doubtful)
    ]
    rows = torch.empty((len(bounds) - 1, tally.WIDTH), dtype=torch.float64, device=device)
    starts = torch.from_numpy(bounds).to(device)
    with torch.cuda.device_of(actual):
        _tally[(len(rows),)](actual, *others, _constants(fmt, device), starts, rows)
    return rows.cpu().numpy(), doubtful


@functools.cache
def _constants(fmt: Format, device: torch.device) -> Tensor:
    """In memory, because Triton passes a Python float as float32."""
    shape = (fmt.smallest_normal, fmt.epsilon, fmt.largest, fmt.overflow, overflow_threshold(fmt))
    scales = (tally.SMALL, tally.LARGE, tally.UP, tally.DOWN)
    values = (*tally.EDGES, *shape, *scales, SETTLED_ULP, SETTLED_SHARE, math.inf)
    return torch.tensor(values, dtype=torch.float64, device=device)


@triton.jit
def _tally(actual, value, residual, unknown, radii, doubtful, edges, bounds, rows):
    run, constants = tl.program_id(0).to(tl.int64), edges + _EDGES
    start, stop = tl.load(bounds + run), tl.load(bounds + run + 1)
    smallest_normal, epsilon = tl.load(constants), tl.load(constants + 1)
    largest, beyond_largest = tl.load(constants + 2), tl.load(constants + 3)
    inf, first, scale = tl.load(constants + 11), 1 / epsilon, 0.5 / epsilon

    # Each thread keeps totals of its own, which are added up once, at the end.
    zero, none = tl.zeros((_STRIP,), tl.float64), tl.zeros((_STRIP,), tl.int32)
    count, finites, mismatches, correct, wrong_zeros = none, none, none, none, none
    ulp_sum, bias_sum, outward_sum, distance_sum = zero, zero, zero, zero
    noise0, noise1, noise2, signal0, signal1, signal2 = zero, zero, zero, zero, zero, zero
    max_abs, max_rel, max_finite = zero, zero, zero - 1
    length = (stop - start).to(tl.int32)
    worst_finite, first_infinite = none, none + length
    above0, above1, above2, above3, above4, above5 = none, none, none, none, none, none
    above6, above7, above8, above9, above10, above11 = none, none, none, none, none, none

    for offset in range(0, length, _STRIP):
        i = offset + tl.arange(0, _STRIP)
        kept = i < length
        a = tl.load(actual + start + i, kept, 0.0).to(tl.float64)
        v = tl.load(value + start + i, kept, 0.0)
        bits, difference, size = v.to(tl.int64, bitcast=True), a - v, tl.abs(v)
        error, negative = difference, bits < 0
        if residual is not None:
            r = tl.load(residual + start + i, kept, 0.0)
            error -= r
            inward = ((v > 0) & (r < 0)) | ((v < 0) & (r > 0))
            bits -= inward.to(tl.int64)
        binade = tl.maximum((bits & _EXPONENT).to(tl.float64, bitcast=True), smallest_normal)
        # 2 / binade. The ULP's own reciprocal would overflow for the least float64 values.
        inverse = (binade.to(tl.int64, bitcast=True) ^ _EXPONENT).to(tl.float64, bitcast=True)
        steps = size * inverse * scale
        nearest = tl.where(steps < 2.0**52, (steps + 2.0**52) - 2.0**52, steps)
        if residual is not None:
            tied = (tl.abs(steps - nearest) == 0.5) & (r != 0)
            nearest = tl.where(tied, tl.where(inward, steps - 0.5, steps + 0.5), nearest)
        rounded = tl.where(size < inf, nearest * epsilon * binade, size)
        rounded = tl.where(rounded > largest, beyond_largest, rounded)
        rounded = tl.where(negative, -rounded, rounded)
        finite = (tl.abs(a) < inf) & (size < inf)
        same = (a == v) | ((a != a) & (v != v))
        matched = (a == rounded) | (a == v) | ((a != a) & (rounded != rounded))
        wrong_zero = (a == 0) & (rounded == 0) & ((a.to(tl.int64, bitcast=True) < 0) != negative)
        ulps = tl.abs(error) * inverse * scale

        if unknown is not None:
            kept = kept & (tl.load(unknown + start + i, kept, 0) == 0)
        if radii is not None:
            settled_ulp, settled_share = tl.load(constants + 9), tl.load(constants + 10)
            relative, absolute = tl.load(radii + 2 * run), tl.load(radii + 2 * run + 1)
            radius = tl.where(size < inf, size * relative, 0.0) + absolute
            reach = radius * inverse * scale
            at_edge = (tl.abs(steps - first) <= reach) | (2 * first - steps <= reach)
            doubt = (reach > settled_ulp) & (at_edge | (reach > settled_share * ulps))
            doubt |= (0.5 - tl.abs(steps - nearest) <= reach) & (ulps < 1)
            doubt |= (at_edge & (ulps > settled_ulp)) | (wrong_zero & (size <= radius))
            doubt = tl.where(finite, doubt, tl.abs(size - tl.load(constants + 4)) <= radius)
            doubt = (doubt & (radius > 0)) | ~(radius < inf)
            tl.store(doubtful + start + i, doubt, kept)
            kept = kept & ~doubt

        mismatch, scored = kept & ~finite & ~matched, kept & finite
        count += kept.to(tl.int32)
        finites += scored.to(tl.int32)
        mismatches += mismatch.to(tl.int32)
        correct += (kept & matched).to(tl.int32)
        wrong_zeros += (kept & wrong_zero).to(tl.int32)
        excess = a - rounded
        bias = tl.where(scored, tl.where(tl.abs(excess) < inf, excess, error) * inverse * scale, 0)
        bias_sum += bias
        outward_sum += tl.where(v == 0, 0.0, tl.where(negative, -bias, bias))
        apart = tl.where(finite, tl.abs(error), tl.where(same, 0.0, tl.abs(difference)))
        distance_sum += tl.where(kept, apart, 0.0)

        noise, signal = tl.where(scored, tl.abs(error), 0.0), tl.where(scored, size, 0.0)
        noise0, noise1, noise2 = _add_square(noise0, noise1, noise2, noise, constants)
        signal0, signal1, signal2 = _add_square(signal0, signal1, signal2, signal, constants)
        max_abs = tl.maximum(max_abs, noise)
        max_rel = tl.maximum(max_rel, noise / tl.where(noise == 0, 1.0, signal))

        ulps = tl.where(scored, ulps, 0.0)
        ulp_sum += ulps
        is_worst = kept & ~mismatch & (ulps > max_finite)
        max_finite = tl.where(is_worst, ulps, max_finite)
        worst_finite = tl.where(is_worst, i, worst_finite)
        ulps = tl.where(mismatch, inf, ulps)
        first_infinite = tl.minimum(first_infinite, tl.where(ulps == inf, i, length))
        above0, above1, above2 = _add_above(above0, above1, above2, ulps, edges)
        above3, above4, above5 = _add_above(above3, above4, above5, ulps, edges + 3)
        above6, above7, above8 = _add_above(above6, above7, above8, ulps, edges + 6)
        above9, above10, above11 = _add_above(above9, above10, above11, ulps, edges + 9)

    # In the order of the columns of `tally`.
    row = rows + run * _WIDTH
    tl.store(row, tl.sum(count).to(tl.float64))
    tl.store(row + 1, (length - tl.sum(count)).to(tl.float64))
    tl.store(row + 2, tl.sum(finites).to(tl.float64))
    _store_sums(row + 3, mismatches, correct, wrong_zeros)
    _store_sums(row + 6, ulp_sum, bias_sum, outward_sum)
    tl.store(row + 9, tl.sum(distance_sum))
    _store_sums(row + 10, noise0, noise1, noise2)
    _store_sums(row + 13, signal0, signal1, signal2)
    _store_sums(row + 16, above0, above1, above2)
    _store_sums(row + 19, above3, above4, above5)
    _store_sums(row + 22, above6, above7, above8)
    _store_sums(row + 25, above9, above10, above11)
    top, infinite_at = tl.max(max_finite), tl.min(first_infinite)
    top_at = tl.min(tl.where(max_finite == top, worst_finite, length))
    tl.store(row + 28, tl.max(max_abs))
    tl.store(row + 29, tl.max(max_rel))
    tl.store(row + 30, tl.where(infinite_at < length, inf, top))
    tl.store(row + 31, top)
    tl.store(row + 32, (start + tl.where(infinite_at < length, infinite_at, top_at)).to(tl.float64))
    tl.store(row + 33, (start + top_at).to(tl.float64))


@triton.jit
def _add_square(small, middling, large, x, constants):
    is_small, is_large = x < tl.load(constants + 5), x > tl.load(constants + 6)
    x *= tl.where(is_small, tl.load(constants + 7), tl.where(is_large, tl.load(constants + 8), 1))
    return (
        tl.where(is_small, small + x * x, small),
        tl.where(is_small | is_large, middling, middling + x * x),
        tl.where(is_large, large + x * x, large),
    )


@triton.jit
def _add_above(first, second, third, ulps, edges):
    return (
        first + (ulps > tl.load(edges)).to(tl.int32),
        second + (ulps > tl.load(edges + 1)).to(tl.int32),
        third + (ulps > tl.load(edges + 2)).to(tl.int32),
    )


@triton.jit
def _store_sums(columns, first, second, third):
    tl.store(columns, tl.sum(first).to(tl.float64))
    tl.store(columns + 1, tl.sum(second).to(tl.float64))
    tl.store(columns + 2, tl.sum(third).to(tl.float64))
