"""An array of float64 enclosures, held by their two ends."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

LARGEST = sys.float_info.max
#: Covers any result that underflows, also in a library that flushes subnormals.
TINY = 2.0**-1000
EPSILON = 2.0**-52


@dataclass(frozen=True, eq=False)
class Interval:
    """`low ≤ true value ≤ high`, element by element.

    Equal ends are exact, infinities and signed zeros included, and two NaNs are truly NaN. One
    infinite end means finite but unbounded on that side. (−inf, inf) means anything, NaN too.
    """

    low: Tensor
    high: Tensor
    #: Every end is known to be finite.
    tame: bool = False
    #: For exact values, a bound on their significant bits, which shows when products are exact.
    bits: int = 53

    @classmethod
    def unknown(cls, shape: tuple[int, ...], device: torch.device) -> Interval:
        end = torch.full((), inf, dtype=torch.float64, device=device)
        return cls((-end).expand(shape), end.expand(shape))

    @property
    def is_point(self) -> bool:
        """Whether every element is exact by construction."""
        return self.low is self.high

    def exact(self) -> Tensor:
        return ~(self.low < self.high)

    def lost(self) -> Tensor:
        return (self.low == -inf) & (self.high == inf)

    def special(self) -> Tensor:
        """Exact zeros, infinities and NaNs."""
        return self.exact() & ((self.low == 0) | ~self.low.isfinite())

    def middle(self) -> Tensor:
        if self.is_point:
            return self.low
        return torch.where(self.exact(), self.low, self.low / 2 + self.high / 2)

    def ball(self) -> tuple[Tensor, Tensor]:
        """A midpoint and radius that enclose it. The radius is inf or NaN if an end is."""
        middle = torch.lerp(self.low, self.high, 0.5)
        return middle, (self.high - middle).clamp_(min=middle - self.low).mul_(1 + 2 * EPSILON)


def all_finite(x: Tensor) -> bool:
    """One pass and no mask: a sum is NaN or infinite if a term is. May say no near overflow."""
    return bool(x.sum().isfinite())


def below(x: Tensor, ulps: float = 0.5) -> Tensor:
    """Finite, normal `x`, lowered past an error of `ulps`."""
    return torch.add(x, x.abs(), alpha=-(ulps + 0.5) * EPSILON)


def above(x: Tensor, ulps: float = 0.5) -> Tensor:
    return torch.add(x, x.abs(), alpha=(ulps + 0.5) * EPSILON)


def or_unknown(low: Tensor, high: Tensor, lost: Tensor) -> Interval:
    return Interval(low.masked_fill(lost, -inf), high.masked_fill(lost, inf))
