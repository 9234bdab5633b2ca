"""`tally_rows` and `doubts` as one pass over memory, compiled by numba.

The loops have no branches, so LLVM vectorises them. Only their sums and maxima may be reordered:
numba's `fastmath` would also reorder the subtractions that make an error exact.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from accuracy.kernels import compiled
from accuracy.metrics import tally
from accuracy.metrics.doubts import SETTLED_SHARE, SETTLED_ULP

_STRIP = 4096  # long enough to hide the cost of starting one, and short enough for the cache
_GLANCE = 128
_EXPONENT, _SIGN = 0x7FF << 52, -(2**63)
# What stands in a strip of errors for an element that has no finite one.
_LEFT_OUT, _MISMATCH = -1.0, -2.0


def _reduction(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def step(context: Any, total: Any, term: Any) -> Any:
        signature = numba.float64(numba.float64, numba.float64)
        return signature, lambda context, builder, signature, values: emit(builder, *values)

    return step


def _extreme(relation: str) -> Any:
    flags = ("nnan", "nsz")
    return _reduction(
        lambda builder, a, b: builder.select(
            builder.fcmp_ordered(relation, a, b, flags=flags), a, b, flags=flags
        )
    )


_larger, _smaller = _extreme(">"), _extreme("<")
plus = _reduction(lambda builder, a, b: builder.fadd(a, b, flags=("reassoc", "contract")))
# A product that may be fused with the `plus` that takes it.
_times = _reduction(lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))


@compiled
def tally_strips(
    actual: Any,
    value: Any,
    residual: Any,
    unknown: Any,
    radii: Any,
    doubtful: Any,
    shape: Any,
    bounds: Any,
    first: int,
    last: int,
    rows: Any,
) -> None:
    """Fill `rows[first:last]`. numba compiles a version for each choice of arrays that are None."""
    # A stride that is no multiple of 4 KiB keeps the three from evicting one another.
    scratch = np.empty((3, _STRIP + 40))
    for run in range(first, last):
        row, begin, end = rows[run], bounds[run], bounds[run + 1]
        # Long stretches of a sweep repeat one pair: NaN, an overflow, a limit reached.
        repeats = residual is None and unknown is None
        repeats = repeats and _is_constant(actual[begin:end]) and _is_constant(value[begin:end])
        for start in range(begin, begin + 1 if repeats else end, _STRIP):
            n = 1 if repeats else min(_STRIP, end - start)
            sizes, noises, signals = scratch[0, :n], scratch[1, :n], scratch[2, :n]
            inputs = actual[start:], value[start:], start, residual, radii, run, shape, row, sizes
            mismatches, largest = 0, _score_ordinary(*inputs) if unknown is None else _LEFT_OUT
            if largest < 0:
                mismatches = _score(*inputs, unknown, doubtful, noises, signals)
                largest = _add_magnitudes(row, sizes, noises, signals)
            _add_sizes(row, sizes, largest, mismatches, start)
        if repeats:
            for column in range(tally.MAX_ABS):
                row[column] *= end - begin
            if doubtful is not None and doubtful[begin]:
                doubtful[begin:end] = True


@compiled
def _is_constant(values: Any) -> bool:
    bits = np.float64(values[0]).view(np.int64)
    if np.float64(values[-1]).view(np.int64) != bits:
        return False
    changes = np.int64(0)
    for i in range(len(values)):
        changes |= np.float64(values[i]).view(np.int64) ^ bits
    return changes == 0


@compiled
def _score_ordinary(
    actual: Any,
    value: Any,
    start: int,
    residual: Any,
    radii: Any,
    run: int,
    shape: Any,
    row: Any,
    sizes: Any,
) -> float:
    """`_score` and `_add_magnitudes` in a quarter of the time; negative if anything is unusual."""
    smallest_normal, epsilon, largest = shape[:3]
    if largest > tally.LARGE or not abs(actual[0] - value[0]) < math.inf:
        return _LEFT_OUT
    reciprocal = np.float64(2 / epsilon).view(np.int64) + np.float64(0.5).view(np.int64)
    bias_sum = outward_sum = distance_sum = noise_sum = signal_sum = ulp_sum = 0.0
    loudest = ratio = worst = unusual = off_grid = 0.0
    correct, weakest, on_grid = 0, tally.LARGE, 1.0
    for i in range(len(sizes)):
        a, v = np.float64(actual[i]), np.float64(value[i])
        bits, error = v.view(np.int64), a - v
        binade = np.int64(bits & _EXPONENT).view(np.float64)
        floored = np.float64(binade if binade > smallest_normal else smallest_normal)
        per_ulp = np.int64(reciprocal - floored.view(np.int64)).view(np.float64)
        nearest = np.rint(v * per_ulp)
        bias, fraction = np.float64(a * per_ulp - nearest), abs(v * per_ulp - nearest)
        if residual is not None:
            r = residual[np.uint64(start) + np.uint64(i)]
            error -= r
            unusual = _larger(unusual, abs(r) if (fraction == 0.5) | (abs(v) == binade) else 0.0)
        noise, signal = abs(error), abs(v)
        sizes[i] = ulps = noise * per_ulp
        if radii is not None:
            off_grid = _larger(off_grid, fraction)
            on_grid = _smaller(on_grid, fraction + (0.0 if ulps > SETTLED_ULP else 1.0))
        correct += bias == 0
        outward = np.int64(bias.view(np.int64) ^ (bits & _SIGN)).view(np.float64)
        bias_sum, outward_sum = plus(bias_sum, bias), plus(outward_sum, outward)
        distance_sum, ulp_sum = plus(distance_sum, noise), plus(ulp_sum, ulps)
        noise_sum = plus(noise_sum, _times(noise, noise))
        signal_sum = plus(signal_sum, _times(v, v))
        loudest, worst = _larger(loudest, noise), _larger(worst, ulps)
        ratio, weakest = _larger(ratio, noise / signal), _smaller(weakest, signal)
    if not distance_sum + signal_sum < math.inf:  # after a NaN, the maxima mean nothing
        return _LEFT_OUT
    if unusual > 0 or 0 < loudest < tally.SMALL:
        return _LEFT_OUT
    if radii is not None:
        least_ulp = max(weakest / 2, smallest_normal) * epsilon
        reach = 1.01 * (radii[run, 0] * 2 / epsilon + radii[run, 1] / least_ulp)
        if not reach <= min(0.5 - off_grid, on_grid, SETTLED_ULP):
            return _LEFT_OUT
    if weakest <= smallest_normal * epsilon or signal_sum >= largest * largest:
        ratio = _ratio_at_the_ends(actual[: len(sizes)], value, start, residual, largest)
        if ratio == math.inf:
            return _LEFT_OUT
    row[tally.COUNT] += len(sizes)
    row[tally.FINITE] += len(sizes)
    row[tally.CORRECT] += correct
    row[tally.ULP] += ulp_sum
    row[tally.BIAS] += bias_sum
    row[tally.OUTWARD] += outward_sum
    row[tally.DISTANCE] += distance_sum
    row[tally.NOISE + 1] += noise_sum
    row[tally.SIGNAL + 1] += signal_sum
    row[tally.MAX_ABS] = max(row[tally.MAX_ABS], loudest)
    row[tally.MAX_REL] = max(row[tally.MAX_REL], ratio)
    return worst


@compiled
def _ratio_at_the_ends(actual: Any, value: Any, start: int, residual: Any, largest: float) -> float:
    """The largest relative error among zeros or huge values; inf if they are not ordinary."""
    ratio, strongest, signs = 0.0, 0.0, np.int64(0)
    for i in range(len(actual)):
        a, v = np.float64(actual[i]), np.float64(value[i])
        error = a - v
        if residual is not None:
            error -= residual[np.uint64(start) + np.uint64(i)]
        signs |= (a.view(np.int64) ^ v.view(np.int64)) if a == 0 else 0
        strongest = _larger(strongest, abs(v))
        ratio = _larger(ratio, abs(error / (v if error else 1.0)))
    return math.inf if signs < 0 or strongest > largest or 0 < strongest < tally.SMALL else ratio


@compiled
def _score(
    actual: Any,
    value: Any,
    start: int,
    residual: Any,
    radii: Any,
    run: int,
    shape: Any,
    row: Any,
    sizes: Any,
    unknown: Any,
    doubtful: Any,
    noises: Any,
    signals: Any,
) -> int:
    """Add one strip's counts and signed sums to `row`, and leave its magnitudes in the arrays."""
    smallest_normal, epsilon, largest, beyond_largest, threshold = shape
    first, scale, offset = 1 / epsilon, 0.5 / epsilon, np.uint64(start)
    relative = absolute = 0.0
    if radii is not None:
        relative, absolute = radii[run, 0], radii[run, 1]
    count = mismatches = correct = wrong_zeros = 0
    finites: Any = 0
    bias_sum = outward_sum = distance_sum = 0.0
    for i in range(len(sizes)):
        a, v, at = np.float64(actual[i]), np.float64(value[i]), offset + np.uint64(i)
        bits, difference, size = v.view(np.int64), a - v, abs(v)
        error, negative = difference, bits < 0
        if residual is not None:
            r = residual[at]
            error -= r
            bits -= np.int64(((v > 0) & (r < 0)) | ((v < 0) & (r > 0)))
        binade = np.int64(bits & _EXPONENT).view(np.float64)
        binade = binade if binade > smallest_normal else smallest_normal
        # 2 / binade. The ULP's own reciprocal would overflow for the least float64 values.
        inverse = np.int64(_EXPONENT - np.float64(binade).view(np.int64)).view(np.float64)
        steps = v * inverse * scale
        nearest = np.rint(steps)
        if residual is not None:
            tied = (abs(steps - nearest) == 0.5) & (r != 0)
            nearest = steps + math.copysign(0.5, r) if tied else nearest
        rounded = nearest * epsilon * binade if size < math.inf else v
        rounded = rounded * beyond_largest if abs(rounded) > largest else rounded
        finite = (abs(a) < math.inf) & (size < math.inf)
        same = (a == v) | ((a != a) & (v != v))
        matched = (a == rounded) | (a == v) | ((a != a) & (rounded != rounded))
        wrong_zero = (a == 0) & (rounded == 0) & ((np.float64(a).view(np.int64) < 0) != negative)
        ulps = abs(error) * inverse * scale

        kept = True
        if unknown is not None:
            kept = not unknown[at]
        if radii is not None:
            radius = (size * relative if size < math.inf else 0.0) + absolute
            reach, place = radius * inverse * scale, abs(steps)
            at_edge = (abs(place - first) <= reach) | (2 * first - place <= reach)
            doubt = (reach > SETTLED_ULP) & (at_edge | (reach > SETTLED_SHARE * ulps))
            doubt |= (0.5 - abs(steps - nearest) <= reach) & (ulps < 1)
            doubt |= (at_edge & (ulps > SETTLED_ULP)) | (wrong_zero & (size <= radius))
            doubt = (finite & doubt) | ((not finite) & (abs(size - threshold) <= radius))
            doubt = (doubt & (radius > 0)) | (not radius < math.inf)
            doubtful[at] = doubt
            kept = not doubt

        mismatch, scored = kept & (not finite) & (not matched), kept & finite
        excess = a - rounded
        bias = (excess if abs(excess) < math.inf else error) * inverse * scale if scored else 0.0
        count += kept
        finites += scored
        mismatches += mismatch
        correct += kept & matched
        wrong_zeros += kept & wrong_zero
        bias_sum = plus(bias_sum, bias)
        outward_sum = plus(outward_sum, 0.0 if v == 0 else -bias if negative else bias)
        apart = abs(error) if finite else 0.0 if same else abs(difference)
        distance_sum = plus(distance_sum, apart if kept else 0.0)
        sizes[i] = ulps if scored else _MISMATCH if mismatch else 0.0 if kept else _LEFT_OUT
        noises[i] = abs(error) if scored else 0.0
        signals[i] = size if scored else 0.0
    row[tally.COUNT] += count
    row[tally.UNKNOWN] += len(sizes) - count
    row[tally.FINITE] += finites
    row[tally.MISMATCHES] += mismatches
    row[tally.CORRECT] += correct
    row[tally.WRONG_ZEROS] += wrong_zeros
    row[tally.BIAS] += bias_sum
    row[tally.OUTWARD] += outward_sum
    row[tally.DISTANCE] += distance_sum
    return mismatches


@compiled
def _add_magnitudes(row: Any, sizes: Any, noises: Any, signals: Any) -> float:
    """Returns the largest of `sizes`."""
    largest = _LEFT_OUT
    loudest = strongest = ratio = noise_sum = signal_sum = ulp_sum = 0.0
    for i in range(len(noises)):
        noise, signal = noises[i], signals[i]
        loudest, strongest = _larger(loudest, noise), _larger(strongest, signal)
        ratio = _larger(ratio, noise / (signal if noise else 1.0))
        noise_sum, signal_sum = plus(noise_sum, noise * noise), plus(signal_sum, signal * signal)
        largest, ulp_sum = _larger(largest, sizes[i]), plus(ulp_sum, _larger(sizes[i], 0.0))
    row[tally.ULP] += ulp_sum
    row[tally.MAX_ABS] = max(row[tally.MAX_ABS], loudest)
    row[tally.MAX_REL] = max(row[tally.MAX_REL], ratio)
    _add_squares(row[tally.NOISE :], noises, loudest, noise_sum)
    _add_squares(row[tally.SIGNAL :], signals, strongest, signal_sum)
    return largest


@compiled
def _add_squares(sums: Any, values: Any, largest: float, total: float) -> None:
    """One scale serves a strip: what underflows beside its largest square is negligible."""
    if largest == 0 or tally.SMALL <= largest <= tally.LARGE:
        sums[1] += total
        return
    column, scale, total = (0, tally.UP, 0.0) if largest < tally.SMALL else (2, tally.DOWN, 0.0)
    for i in range(len(values)):
        total = plus(total, (values[i] * scale) ** 2)
    sums[column] += total


@compiled
def _add_sizes(row: Any, sizes: Any, largest: float, mismatches: int, start: int) -> None:
    for k in range(len(tally.EDGES)):
        above, edge = mismatches, tally.EDGES[k]
        if largest > edge:
            for i in range(len(sizes)):
                above += sizes[i] > edge
        row[tally.ABOVE + k] += above
    if largest > row[tally.MAX_FINITE_ULP]:
        row[tally.MAX_FINITE_ULP] = largest
        row[tally.WORST_FINITE] = start + _first(sizes, largest, largest)
    if mismatches and row[tally.MAX_ULP] < math.inf:
        row[tally.MAX_ULP], row[tally.WORST] = math.inf, start + _first(sizes, math.inf, _MISMATCH)
    elif largest > row[tally.MAX_ULP]:
        row[tally.MAX_ULP], row[tally.WORST] = largest, row[tally.WORST_FINITE]


@compiled
def _first(values: Any, one: float, other: float) -> int:
    """The first place of either number, one of which is there."""
    for start in range(0, len(values), _GLANCE):
        part, found = values[start : start + _GLANCE], 0
        for i in range(len(part)):
            found += (part[i] == one) | (part[i] == other)
        if found:
            break
    while values[start] != one and values[start] != other:
        start += 1
    return start
