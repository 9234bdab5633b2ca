"""Whether errors fit a budget: one by one, in their spread, and in their mean."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format, ulp

#: No element may err by more than this many deviations.
ELEMENT_LIMIT = 10.0
#: The root mean square error may be this many deviations, besides chance.
SPREAD_LIMIT = 2.0
#: The mean error may be this many ULP, besides chance.
BIAS_LIMIT = 0.1
#: At the working precision, one rounded constant can shift every element by half a ULP.
_WORKING_BIAS_LIMIT = 0.5
#: Chance is allowed this many standard errors.
CHANCE = 5.0
#: Equal values are looked for among this many elements.
_SAMPLE = 2**16
#: A result is truncated if this share of at least so many distinct elements say so.
_TRUNCATED_SHARE, _TRUNCATED_COUNT = 0.97, 32


@dataclass(frozen=True)
class Finding:
    test: str
    reason: str


def _sample(values: Tensor) -> Tensor:
    return values.flatten()[:: max(values.numel() // _SAMPLE, 1) | 1]


def independent_count(values: Tensor) -> float:
    """How many independent errors they amount to, given that equal values round alike."""
    count, sample = values.numel(), _sample(values).abs()
    if len(sample) < 2:
        return 1.0
    repeats = sample.unique(return_counts=True)[1].double()
    chance = float((repeats * (repeats - 1)).sum()) / (len(sample) * (len(sample) - 1))
    return count / (1 + (count - 1) * chance)


@dataclass(frozen=True, eq=False)
class Errors:
    """Flat tensors over the finite real components that have a budget."""

    true: Tensor
    error: Tensor
    deviation: Tensor
    common: Tensor
    drift: Tensor
    format: Format

    @functools.cached_property
    def scores(self) -> Tensor:
        return (self.error / self.deviation).nan_to_num(0, math.inf, -math.inf)

    @functools.cached_property
    def _count(self) -> float:
        return independent_count(self.true)

    def _share(self, part: Tensor) -> Tensor:
        return (part / self.deviation).nan_to_num(0, 0, 0)

    def spread(self) -> Finding | None:
        size = float(self.scores.square().mean().sqrt())
        common = float(self._share(self.common).clamp(max=1).square().mean())
        limit = SPREAD_LIMIT + CHANCE * math.sqrt(max(common, 1 / self._count))
        if size <= limit:
            return None
        return Finding(
            "spread",
            f"the errors are {size:.3g} times as large as a sound kernel's, in root mean square; "
            f"up to {limit:.2g} is allowed",
        )

    def bias(self) -> Finding | None:
        if self._count < 2:
            return None
        gaps = self._share(ulp(self.true, self.format))
        common = self._share(self.common).clamp(max=1)
        drift = self._share(self.drift)
        tolerated = BIAS_LIMIT if self.format.bits < 32 else _WORKING_BIAS_LIMIT
        # Elements whose budget is a few ULP say most about an error that grows with the value.
        for weights in (torch.ones_like(gaps), gaps.clamp(max=2 * math.sqrt(3))):
            if not weights.any():
                continue
            weights = weights / weights.mean()
            chance = math.sqrt(float(weights.square().mean()) / self._count)
            slack = tolerated * float((weights * gaps).mean())
            slack += CHANCE * max(chance, float((weights * common).mean()))
            for sides, signs in _directions(self.true):
                mean = float((weights * signs * self.scores).mean())
                leaning = float((weights * signs * drift).mean()) * math.copysign(1, mean)
                limit = slack + max(leaning, 0)
                if abs(mean) > limit:
                    return Finding(
                        "bias",
                        f"the errors lean {sides[mean > 0]}: their mean is {abs(mean):.2g} times "
                        f"a sound kernel's typical error, where up to {limit:.2g} is allowed",
                    )
        return None

    def truncation(self) -> Finding | None:
        """A last rounding that is not to nearest shows even where the budget is several ULP."""
        # Exact elements say nothing, and equal ones say the same thing.
        inexact = self.error != 0
        true, error = self.true[inexact], self.error[inexact]
        if len(true) < _TRUNCATED_COUNT or _one_sided(true, error, self.format) is None:
            return None
        true, error = torch.stack([_sample(true), _sample(error)]).unique(dim=1)
        nearest = true if self.format.bits == 64 else round_to_format(true, self.format)
        moved = (true - nearest + error).abs() > ulp(true, self.format) / 4
        if len(nearest[moved].abs().unique()) < _TRUNCATED_COUNT or moved.double().mean() < 1 / 3:
            return None
        reason = _one_sided(true, error, self.format)
        if reason is None or _is_rescaled(true, error, self.format):
            return None
        return Finding("bias", reason)


def _one_sided(true: Tensor, error: Tensor, fmt: Format) -> str | None:
    within = error.abs() < ulp(true, fmt)
    for sides, signs in _directions(true):
        for side, name in zip((-1, 1), sides, strict=True):
            share = float((within & (error * signs * side >= 0)).double().mean())
            if share >= _TRUNCATED_SHARE:
                elements = f"{share:.0%} of the inexact elements"
                return f"{elements} are the true value rounded {name}, not to nearest"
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


def _directions(true: Tensor) -> list[tuple[tuple[str, str], Tensor]]:
    return [
        (("toward zero", "away from zero"), true.sign()),
        (("down", "up"), torch.ones_like(true)),
    ]
