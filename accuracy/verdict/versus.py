"""Whether a backend is closer to the truth than eager is."""

from __future__ import annotations

from collections.abc import Sequence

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
    outputs: Sequence[Tensor], eager: Sequence[Tensor], precise: Sequence[Precise], edge: int
) -> str | None:
    """ "closer", "same" or "farther"; None if no true value is known.

    `edge` is 1 if the backend is ok and eager is not, −1 for the reverse, and otherwise 0.
    """
    if all(p.status != "unknown" for p in precise) and all(map(_equal, outputs, eager)):
        return "same"
    mine, theirs = (_flat(list(map(absolute_error, x, precise))) for x in (outputs, eager))
    known = ~mine.isnan()
    if len(known) and not known.any():
        return None
    if more_mismatches := int(mine.isinf().sum() - theirs.isinf().sum()):
        return _word(more_mismatches)
    finite = mine.isfinite() & theirs.isfinite()
    mine, theirs = mine[finite], theirs[finite]
    gap = _flat([_gap(p) for p in precise])[finite].nan_to_num(posinf=0.0)
    differ = mine != theirs
    if not differ.any():
        return "same"
    unit = torch.maximum(mine, theirs).max()  # keeps the sums from overflowing
    total, eager_total, rounding = (float((x[differ] / unit).sum()) for x in (mine, theirs, gap))
    shared = float((mine[~differ] / unit).sum())
    if max(total, eager_total) > _CLEAR_RATIO * (min(total, eager_total) + rounding) + shared:
        return _word(total - eager_total)
    if edge:
        return _word(-edge)
    # Each element has one bounded vote, so that the largest values do not decide alone.
    votes = ((mine - theirs) / (mine + theirs + gap))[differ]
    lead = float(votes.sum())
    noise = max(_STANDARD_ERRORS * float(votes.norm()), _SMALLEST_LEAD * len(mine))
    return _word(lead) if abs(lead) > noise else "same"


def _equal(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.device) != (b.dtype, b.device):
        return False
    if a.dtype == torch.complex32:  # torch.equal has no kernel for it
        a, b = a.to(torch.complex64), b.to(torch.complex64)
    return a is b or torch.equal(a.to_dense(), b.to_dense())


def _word(excess: float) -> str:
    return "farther" if excess > 0 else "closer"


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu() for tensor in tensors])


def _gap(precise: Precise) -> Tensor:
    if precise.dtype.is_floating_point or precise.dtype.is_complex:
        return ulp(precise.value.abs(), precise.dtype)
    return torch.zeros(precise.shape, dtype=torch.float64)
