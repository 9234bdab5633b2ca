"""A weakness that eager shares: excused where eager has it, and by about as much."""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.metrics import absolute_error
from accuracy.oracle.truth.result import Precise

#: An element may err this many times as much as eager's does.
_AS_MUCH = 2.0
#: Eager is weak where its errors reach this many deviations. There they count as this many.
_WEAK, _GRANTED = 4.0, 3.0
#: Of values in one binade, this share must be weak for the binade to be.
_SHARE = 1 / 8
_BINADES, _LEVELS = 2**12, 128


def without_shared_errors(actual: Tensor, eager: Tensor, truth: Precise) -> Tensor:
    """The true value in place of each element that is no worse than eager's."""
    mine, theirs = (absolute_error(x, truth).to(actual.device) for x in (actual, eager))
    shared = (mine <= _AS_MUCH * theirs) & (mine.isinf() == theirs.isinf())
    return torch.where(shared, truth.value.to(actual.device).to(actual.dtype), actual)


def widening(scores: Tensor, true: Tensor, elementwise: bool) -> Tensor:
    """How many times wider the budget is where eager, with these scores, is weak.

    Two noisy results rarely err most in the same element, so the weakness is that of an
    element's neighbours: the values of its binade and sign, or else its row.
    """
    size = scores.abs().nan_to_num(0, 0)
    if elementwise:
        binades = (true.contiguous().view(torch.int64) >> 52) & (_BINADES - 1)
        levels = size.clamp(1, 2.0 ** (_LEVELS - 1)).log2().long()
        counts = torch.bincount(
            (binades * _LEVELS + levels).flatten(), minlength=_BINADES * _LEVELS
        )
        at_least = counts.view(_BINADES, _LEVELS).flip(1).cumsum(1).flip(1)
        reached = (at_least >= _SHARE * at_least[:, :1]).sum(1) - 1
        typical = reached.double().exp2()[binades] * 1.5
    elif size.ndim > 1:
        typical = 2 * size.median(-2, keepdim=True).values
    else:
        typical = size
    return torch.where(typical >= _WEAK, typical / _GRANTED, 1.0)
