"""NaN, an infinity or a zero is mishandled."""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import counted, share


def _example(case: CaseFile) -> str:
    sample = case.sample
    index = int((sample.mismatch if sample.mismatch.any() else sample.bad).nonzero()[0])
    inputs = ", ".join(f"{float(x[index]):g}" for x in case.arguments)
    gives = f"it gives {float(sample.actual[index]):g} for a true {float(sample.rounded[index]):g}"
    return f"at {inputs}, {gives}" if inputs else gives


def _only(case: CaseFile) -> str:
    return "" if case.whole.unweighed.any() else "only "


@detector(Tier.DIRECT, rank=30)
def only_there(case: CaseFile) -> str | None:
    """Every wrong output has a special true value, or comes from a special input."""
    sample = case.sample
    special = ~sample.rounded.isfinite()
    for x in case.arguments:
        special = special | ~x.isfinite() | (x == 0)
    if not case.is_elementwise and any(not x.isfinite().all() for x in case.leaves.values()):
        # A NaN among the inputs makes no infinity.
        infinite = any(x.isinf().any() for x in case.leaves.values())
        special = special | (sample.mismatch & (sample.actual.isnan() | infinite))
    if not special[sample.bad].all():
        return None
    where = "an input is NaN, infinite or zero" if case.arguments else "NaN or infinity is involved"
    if not sample.rounded[sample.bad].isfinite().any():
        where = "the true value is NaN or infinite"
    outputs = counted(int(case.whole.bad.sum()), len(case.whole))
    return f"it is wrong {_only(case)}where {where} ({outputs}): {_example(case)}"


@detector(Tier.DIRECT, rank=40)
def probed(case: CaseFile) -> str | None:
    """It is right once the NaNs and infinities among its inputs are ordinary numbers."""
    if case.is_elementwise or all(x.isfinite().all() for x in case.leaves.values()):
        return None

    def ordinary(x: Tensor) -> Tensor:
        # Not zero, under which a kernel that forgets a mask of −inf would be right too.
        size = float(x.abs().nan_to_num(0.0, 0.0).max()) + 1
        return x.nan_to_num(size, size, -size)

    gross = case.sample.mismatch.any() or case.sample.relative.max() > 0.05
    overflowed = case.sample.actual[case.sample.bad].isinf().all()
    if not gross or overflowed or not case.is_right(case.on_other_values(ordinary)):
        return None
    return (
        "it is right when the NaNs and infinities among its inputs are made finite; as they are, "
        f"{_example(case)}"
    )


@detector(Tier.PATTERN, rank=70)
def unexplained(case: CaseFile) -> str | None:
    """NaNs or infinities out of place, when nothing else is wrong."""
    whole = case.whole
    if share(whole.mismatch[whole.bad]) < 1:
        return None
    lost = whole.mismatch & whole.rounded.isfinite()
    # From ordinary inputs, a NaN is the symptom of some other fault.
    inputs = case.subject.program.inputs if case.subject else ()
    floats = (case.leaves[ref] for ref in inputs if ref in case.leaves and not ref.is_discrete)
    singular = case.subject is None or any((x == 0).any() for x in floats)
    if torch.equal(lost, whole.mismatch) and not singular:
        return None
    outputs = counted(int(whole.bad.sum()), len(whole))
    return f"{_only(case)}NaN or infinity is out of place, in {outputs}: {_example(case)}"
