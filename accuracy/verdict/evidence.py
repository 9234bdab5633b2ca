"""Whether errors fit a budget: one by one, in their spread, and in their mean.

The evidence is a few sums and a sample, so that of an output's tiles adds up to its own.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format, ulp
from accuracy.oracle.tiles.tiling import Tile

#: No element may err by more than this many deviations.
ELEMENT_LIMIT = 10.0
#: The root mean square error may be this many deviations, besides chance.
SPREAD_LIMIT = 2.0
#: The mean error may be this many ULP, besides chance.
BIAS_LIMIT = 0.1
#: At the working precision, one rounded constant can shift every element by half a ULP.
_WORKING_BIAS_LIMIT = 0.5
#: ...or this many deviations, if that is more. Among 10⁸ elements chance hides nothing, not even
#: the slight lean that sound kernels have, such as that of tensor cores under a float32 product.
_LEAN, _WORKING_LEAN = 0.1, 0.5
#: Elements whose budget is a few ULP say most about an error that grows with the value. So one
#: bias test weights each by its ULP over its deviation, up to that of a single rounding.
WIDEST_GAP = 2 * math.sqrt(3)
#: Chance is allowed this many standard errors.
CHANCE = 5.0
#: Equal values, and a last rounding that is not to nearest, are sought among this many elements.
_SAMPLE = 2**16
#: A result is truncated if this share of at least so many distinct elements say so.
_TRUNCATED_SHARE, _TRUNCATED_COUNT = 0.97, 32
_SIDES = (("toward zero", "away from zero"), ("down", "up"))


@dataclass(frozen=True)
class FailedTest:
    test: str
    reason: str


class Subsample:
    """Evenly spaced elements of an output, the same however it is cut."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape, self.step = shape, max(shape.numel() // _SAMPLE, 1) | 1

    def of(self, tile: Tile, *tensors: Tensor) -> Tensor:
        """A row of those in a tile for each tensor, whose last dimension holds components."""
        if tile.box is None:
            return torch.stack(
                [x.reshape(-1, x.shape[-1])[:: self.step].flatten() for x in tensors]
            ).cpu()
        index = _inside(self.shape, self.step, tile.box, tensors[0].device)
        return torch.stack([x[index].flatten() for x in tensors]).cpu()


@functools.lru_cache(1)
def _inside(
    shape: torch.Size, step: int, box: tuple[range, ...], device: torch.device
) -> tuple[Tensor, ...]:
    first = last = 0
    for span, size in zip(box, shape, strict=True):
        first, last = first * size + span.start, last * size + span.stop - 1
    flat = torch.arange(
        -(-first // step) * step, max(last + 1, -(-first // step) * step), step, device=device
    )
    index: list[Tensor] = []
    inside = torch.ones_like(flat, dtype=torch.bool)
    for span, size in zip(reversed(box), reversed(shape), strict=True):
        at, flat = flat % size - span.start, flat // size
        index.insert(0, at)
        inside &= (at >= 0) & (at < len(span))
    chosen = inside.nonzero()[:, 0]
    return tuple(at[chosen] for at in index)


def independent_count(sample: Tensor, count: float) -> float:
    """How many independent errors `count` values amount to, given that equal ones round alike."""
    if len(sample) < 2:
        return 1.0
    repeats = np.unique(sample.abs().numpy(), return_counts=True, equal_nan=False)[1].astype(float)
    chance = float((repeats * (repeats - 1)).sum()) / (len(sample) * (len(sample) - 1))
    return count / (1 + (count - 1) * chance)


class Evidence:
    """Of one output's finite real components that have a budget."""

    def __init__(self, fmt: Format) -> None:
        self.format = fmt
        #: Of the squared scores and of the squared common shares; then for each of the bias
        #: test's two weightings, the eight sums that `_bias` names.
        self._sums = torch.zeros(18, dtype=torch.float64)
        self._samples: list[Tensor] = []
        #: The largest share of its limit that a test has found.
        self.excess = 0.0

    def add(self, sums: Tensor, sample: Tensor) -> None:
        """`sample` holds the true values and the errors of some of the used components."""
        self._sums += sums
        self._samples.append(sample)

    def sums(
        self,
        used: Tensor,
        true: Tensor,
        scores: Tensor,
        deviation: Tensor,
        common: Tensor,
        drift: Tensor,
    ) -> Tensor:
        """`used` is 1 or 0, and `scores` are the errors over their deviation, 0 where not used."""
        gaps = ulp(true, self.format).div_(deviation)
        common, drift = (common / deviation).clamp_(max=1), drift / deviation
        used, scores, gaps, common, drift, signs = (
            x.reshape(-1) for x in (used, scores, gaps, common, drift, true.sign())
        )
        if not (gaps.sum() + common.sum() + drift.sum()).isfinite():
            gaps, common, drift = (x.nan_to_num_(0, 0, 0) for x in (gaps, common, drift))
        sums = [scores @ scores, common.mul_(used) @ common]
        for weights in (used, gaps.clamp(max=WIDEST_GAP).mul_(used)):
            outward = weights * signs
            sums += [weights.sum(), weights @ weights, weights @ gaps, weights @ common]
            sums += [outward @ scores, outward @ drift, weights @ scores, weights @ drift]
        return torch.stack(sums).cpu()

    def finding(self) -> FailedTest | None:
        sums, (true, error) = self._sums.tolist(), torch.cat(self._samples, 1)
        if not (count := sums[2]):
            return None
        independent = independent_count(true, count)
        return (
            self._spread(sums[0] / count, sums[1] / count, independent)
            or self._truncation(true, error)
            or self._bias(sums[2:10], count, independent)
            or self._bias(sums[10:], count, independent)
        )

    def _spread(self, squared: float, common: float, independent: float) -> FailedTest | None:
        size, limit = (
            math.sqrt(squared),
            SPREAD_LIMIT + CHANCE * math.sqrt(max(common, 1 / independent)),
        )
        self.excess = max(self.excess, size / limit)
        if size <= limit:
            return None
        return FailedTest(
            "spread",
            f"the errors are {size:.3g} times as large as a sound kernel's, in root mean square; "
            f"up to {limit:.2g} is allowed",
        )

    def _bias(self, sums: list[float], count: float, independent: float) -> FailedTest | None:
        weight, squares, gaps, common, *directions = sums
        if independent < 2 or not weight:
            return None
        in_ulp, least = (
            (BIAS_LIMIT, _LEAN) if self.format.bits < 32 else (_WORKING_BIAS_LIMIT, _WORKING_LEAN)
        )
        chance = math.sqrt(squares * count / independent) / weight
        slack = max(in_ulp * gaps / weight + CHANCE * max(chance, common / weight), least)
        for sides, total, drift in zip(_SIDES, directions[::2], directions[1::2], strict=True):
            mean = total / weight
            limit = slack + max(drift / weight * math.copysign(1, mean), 0)
            self.excess = max(self.excess, abs(mean) / limit)
            if abs(mean) > limit:
                return FailedTest(
                    "bias",
                    f"the errors lean {sides[mean > 0]}: their mean is {abs(mean):.2g} times "
                    f"a sound kernel's typical error, where up to {limit:.2g} is allowed",
                )
        return None

    def _truncation(self, true: Tensor, error: Tensor) -> FailedTest | None:
        """A last rounding that is not to nearest shows even where the budget is several ULP."""
        # Exact elements say nothing, and equal ones say the same thing.
        true, error = true[error != 0], error[error != 0]
        if len(true) < _TRUNCATED_COUNT or _one_sided(true, error, self.format) is None:
            return None
        true, error = torch.from_numpy(np.unique(torch.stack([true, error]).numpy(), axis=1))
        nearest = true if self.format.bits == 64 else round_to_format(true, self.format)
        moved = (true - nearest + error).abs() > ulp(true, self.format) / 4
        if len(nearest[moved].abs().unique()) < _TRUNCATED_COUNT or moved.double().mean() < 1 / 3:
            return None
        reason = _one_sided(true, error, self.format)
        if reason is None or _is_rescaled(true, error, self.format):
            return None
        return FailedTest("bias", reason)


def _one_sided(true: Tensor, error: Tensor, fmt: Format) -> str | None:
    within = error.abs() < ulp(true, fmt)
    for sides, signs in zip(_SIDES, (true.sign(), true.new_ones(())), strict=True):
        for side, name in zip((-1, 1), sides, strict=True):
            share = float((within & (error * signs * side >= 0)).double().mean())
            if share >= _TRUNCATED_SHARE:
                elements = f"{share:.0%} of the inexact elements"
                return f"{elements} are the true value rounded {name}, not to nearest"
    # A rounded constant can move every value outward by a step, but not both signs one way.
    if 1 / 4 < (true > 0).double().mean() < 3 / 4:
        near = error.abs() < 2 * ulp(true, fmt)
        for side, name in ((-1, "below"), (1, "above")):
            if (share := float((near & (error * side > 0)).double().mean())) >= _TRUNCATED_SHARE:
                return f"{share:.0%} of the inexact elements lie a step {name} the true value"
    return None


def _is_rescaled(true: Tensor, error: Tensor, fmt: Format) -> bool:
    """Whether one rounded factor and a correct last rounding give every element.

    x·(1/3) has the bits of a truncated x/3, because thirds lie in few places between floats.
    """
    normal = true.abs() >= fmt.smallest_normal
    if not normal.any():
        return False
    true, unit = true[normal], fmt.epsilon / 2
    relative, play = error[normal] / true, 0.51 * ulp(true, fmt) / true.abs()
    return max(float((relative - play).max()), -unit) <= min(float((relative + play).min()), unit)
