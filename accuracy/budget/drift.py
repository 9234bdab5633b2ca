"""Roundings of a running sum that lean one way: those of equal terms, and of terms that vanish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.budget.noisy import NONE, UNIFORM, Error, finite
from accuracy.floats import Format, ulp

#: A drift is computed, not guessed, so it counts as this many deviations.
KNOWN = 3
#: A factor of a product is looked at in this many places along its sums.
_SAMPLES = 64
#: A shorter sum drifts no more than it errs by chance.
_SHORT = 32


def of_terms(terms: Tensor, gap: Tensor, add: Callable[[Tensor], Tensor], count: Tensor) -> Tensor:
    """What the terms lose, beyond chance, by being rounded to the grid of the running sum.

    Equal terms all round the same way, and terms under half the gap vanish. Several such values
    may cancel on one grid and not on the next, so the finer grids of shorter sums are tried too.
    """
    chance, largest, steps = 3 * UNIFORM * count**0.5, NONE, terms / gap
    for fineness in (1, 2, 4):
        steps = steps.sub_(steps.round()) if fineness == 1 else _doubled(steps)
        largest = largest.maximum(finite(add(steps).abs() - chance) / fineness)
    return largest * gap


def _doubled(rests: Tensor) -> Tensor:
    return rests.add_(rests).sub_(rests.round())


def sample_step(count: int) -> int:
    """Odd, so that a pattern that repeats with a power of two does not look constant."""
    return max(count // _SAMPLES, 1) | 1


@dataclass(frozen=True)
class Factor:
    """What each row of a product's factor lends to the drift of its sums.

    To add up each sum's own terms would cost far more than the product. These figures depend on
    the one row alone, so a part of a product gets the same drift as the whole.
    """

    sample: Tensor
    #: The chance that two of its entries are equal in size, and not zero.
    alike: Tensor
    #: The share of its weight in entries that vanish beside the rest.
    lost: Tensor

    @classmethod
    def of(cls, rows: Tensor, fmt: Format) -> Factor:
        count = rows.shape[-1]
        norms = (torch.linalg.vector_norm(rows, p, -1, keepdim=True) for p in (1, 2))
        return cls.sampled(rows[..., :: sample_step(count)], count, fmt, *norms)

    @classmethod
    def sampled(cls, sample: Tensor, count: int, fmt: Format, *norms: Tensor) -> Factor:
        """`norms` are those of the whole rows, of order 1 and perhaps 2."""
        sample = sample.abs()
        present, pairs = sample > 0, NONE
        for shift in range(1, 5):
            pairs = pairs + ((sample == sample.roll(shift, -1)) & present).sum(-1, keepdim=True)
        # Chance makes a few pairs, and rounding up makes good for a few small terms.
        alike, lost = (pairs * (pairs > 4)) / (4 * sample.shape[-1]), NONE
        for order, (norm, least) in enumerate(zip(norms, (1 / 16, 1 / 2), strict=False), 1):
            shares = finite(sample / norm) ** order  # the other factor may be as uneven as this
            small = (shares < fmt.epsilon / 2) & present
            many = small.sum(-1, keepdim=True) >= least * sample.shape[-1]
            lost = lost.maximum((shares * small).mean(-1, keepdim=True) * count * many)
        return cls(sample, alike, lost)

    def grain(self) -> Tensor:
        """The largest power of two that divides each row."""
        fraction, exponent = self.sample.frexp()
        bits = (fraction * 2.0**53).long()
        lowest = torch.ldexp((bits & -bits).double() * 2.0**-53, exponent)
        return lowest.where(bits != 0, torch.inf).amin(-1, keepdim=True)


def of_product(left: Factor, right: Factor, count: int, size: Tensor, fmt: Format) -> Error:
    """For sums of `count` terms whose partial sums have this `size`. `right` holds the columns.

    Equal terms lose up to half a gap each, which is six of the deviations granted here.
    """
    error = Error()
    if count < _SHORT:
        return error
    if left.alike.any() and right.alike.any():
        gap = ulp(size, fmt)
        inexact = left.grain() * right.grain().mT < gap
        error += Error.systematic(
            (left.alike * right.alike.mT).sqrt() * gap * inexact * (count / 12)
        )
    if left.lost.any() or right.lost.any():
        error += Error.systematic((left.lost + right.lost.mT) * size / 2)
    return error
