"""Whether a backend is closer to the truth than eager is."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from accuracy.floats import ulp
from accuracy.metrics import absolute_error
from accuracy.oracle.truth.result import Precise

# One summed error this many times the other is no luck, however few the elements.
_CLEAR_RATIO = 8
# Otherwise the elements must agree: by this many standard errors, and by this much on average.
_STANDARD_ERRORS, _SMALLEST_LEAD = 4, 0.02


def versus_eager(
    parts: Iterable[tuple[Tensor, Tensor, Precise]], unit: float, edge: int
) -> str | None:
    """ "closer", "same" or "farther"; None if no true value is known.

    `parts` are those of the backend's outputs, eager's and the truth, and `unit` is their largest
    finite error. `edge` is 1 if the backend is ok and eager is not, −1 for the reverse, else 0.
    """
    sums = torch.zeros(9, dtype=torch.float64)
    for output, eager, precise in parts:
        mine, theirs = (
            absolute_error(x, precise).to(precise.value.device) for x in (output, eager)
        )
        finite = mine.isfinite() & theirs.isfinite()
        counts = [
            mine.new_tensor(mine.numel()),
            (~mine.isnan()).sum(),
            mine.isinf().sum() - theirs.isinf().sum(),
        ]
        mine, theirs = mine.where(finite, 0), theirs.where(finite, 0)
        differ, gap = mine != theirs, _gap(precise).nan_to_num(0, 0)
        # Each element has one bounded vote, so that the largest values do not decide alone.
        votes = ((mine - theirs) / (mine + theirs + gap)).where(differ, 0)
        totals = [(x / unit).where(differ, 0).sum() for x in (mine, theirs, gap)]
        totals += [(mine / unit).where(~differ, 0).sum(), votes.sum(), votes.square().sum()]
        sums += torch.stack([x.double() for x in (*counts, *totals)]).cpu()
    count, known, more_mismatches, total, eager_total, rounding, shared, lead, squares = (
        sums.tolist()
    )
    if count and not known:
        return None
    if more_mismatches:
        return _word(more_mismatches)
    if not (total or eager_total):
        return "same"
    if max(total, eager_total) > _CLEAR_RATIO * (min(total, eager_total) + rounding) + shared:
        return _word(total - eager_total)
    if edge:
        return _word(-edge)
    noise = max(_STANDARD_ERRORS * squares**0.5, _SMALLEST_LEAD * known)
    return _word(lead) if abs(lead) > noise else "same"


def _word(excess: float) -> str:
    return "farther" if excess > 0 else "closer"


def _gap(precise: Precise) -> Tensor:
    if precise.dtype.is_floating_point or precise.dtype.is_complex:
        return ulp(precise.value.abs(), precise.dtype)
    return torch.zeros_like(precise.value, dtype=torch.float64)
