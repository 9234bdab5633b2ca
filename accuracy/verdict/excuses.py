"""A weakness that eager shares: excused where eager has it, and by about as much."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accuracy.budget.widths import upcasts
from accuracy.metrics import absolute_error
from accuracy.oracle.program import Program, Step, recast
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.tiles.tiling import at_home
from accuracy.oracle.truth.result import Precise

#: An element may err this many times as much as eager's does.
_AS_MUCH = 2.0
#: Eager is weak where its errors reach this many deviations. There they count as this many.
_WEAK, _GRANTED = 4.0, 3.0
#: Of values in one binade, this share must be weak for the binade to be.
_SHARE = 1 / 8
_BINADES, _LEVELS = 2**12, 128
_NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def eager_without_upcasts(program: Program) -> list[Tensor] | None:
    """Eager's outputs in float32 if `fn` upcasts to float64, which hides its weaknesses."""
    if not upcasts(program) or any(ref.dtype in _NARROWED for ref in program.inputs):
        return None

    def run(step: Step, args: Any, kwargs: Any) -> Any:
        args, kwargs = recast((args, kwargs), lambda dtype: _NARROWED.get(dtype, dtype))
        return step.op(*args, **kwargs)

    try:
        outputs = program.replay(run=run)
    except RuntimeError as error:  # an operator needs its float64
        raise_if_out_of_memory(error, "fn in float32")
        return None
    if any(x.shape != ref.shape for x, ref in zip(outputs, program.outputs, strict=True)):
        return None
    return [at_home(x.to(ref.dtype)) for x, ref in zip(outputs, program.outputs, strict=True)]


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
