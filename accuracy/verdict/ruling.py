"""The verdict on one output, and on several together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy.floats import FORMATS, Format, dtype_name
from accuracy.floats.dtypes import is_wider
from accuracy.oracle.program import Ref
from accuracy.words import OK, WORST_FIRST, Verdict

FLOATS = {fmt.dtype for fmt in FORMATS} | {torch.complex32, torch.complex64, torch.complex128}


@dataclass(frozen=True, eq=False)
class Ruling:
    """A verdict, and what it rests on."""

    verdict: Verdict
    reason: str = ""
    #: The test that failed: shape, dtype, special, integer, element, spread, bias, max_ulp or
    #: unknown.
    test: str = ""
    #: The share of elements whose budget exceeds their value.
    unconstrained: float = 0.0
    count: int = 0
    #: The elements that fail one by one, if any do.
    beyond: Tensor | None = None
    #: The element that is worst against the budget.
    index: tuple[int, ...] | None = None
    #: How far the errors go, as a multiple of what the strictest test allows.
    excess: float = 0.0

    @property
    def ok(self) -> bool:
        return self.verdict in OK


def overall(rulings: Sequence[Ruling]) -> Ruling:
    """The worst of them, with `unconstrained` taken over all the elements."""
    count = sum(ruling.count for ruling in rulings)
    free = sum(ruling.unconstrained * ruling.count for ruling in rulings)
    worst = min(rulings, key=lambda ruling: WORST_FIRST.index(ruling.verdict))
    return replace(worst, unconstrained=free / max(count, 1), count=count)


def mismatch(actual: Tensor, ref: Ref, narrow: Format | None) -> Ruling | None:
    """The verdict on an output of another shape or dtype. It may be wider, or `narrow`."""
    if actual.shape != ref.shape:
        reason = f"its shape is {tuple(actual.shape)} where fn's is {tuple(ref.shape)}"
        return Ruling(Verdict.WRONG, reason, "shape")
    own, wanted = actual.dtype, ref.dtype
    alike = {own, wanted} <= FLOATS and own.is_complex == wanted.is_complex
    declared = narrow is not None and narrow.name == dtype_name(own)
    if own == wanted or (alike and (declared or is_wider(own, wanted))):
        return None
    reason = f"its dtype is {dtype_name(own)} where fn's is {dtype_name(wanted)}"
    if alike:
        reason += "; if fn upcasts only to be a reference, cast its result back"
    return Ruling(Verdict.WRONG, reason, "dtype")
