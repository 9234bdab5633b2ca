"""Choosing the culprit, and saying what it does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import torch

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.gaps import gap, norm
from accuracy.analysis.explain.ledger import Ledger
from accuracy.analysis.explain.subject import Inquiry
from accuracy.budget import Budget
from accuracy.floats import dtype_name, format_of
from accuracy.oracle.program import Program, Ref, Step

#: A faulty step outranks a sound one whose share is up to this many times larger.
_HANDICAP = 30
#: An RMS error of this many times the budget's is no rounding.
_BEYOND = 3
#: A step that multiplies the relative error by this much is named beside the culprit.
_AMPLIFIES = 8


def culprit_of(subject: Inquiry, ledger: Ledger, shares: Mapping[Step, float]) -> tuple[Step, str]:
    """The faulty step with the largest share and its fault, or else the sound one."""
    ranked = sorted(shares, key=lambda step: -abs(shares[step]))
    usual = _usual_dtype(subject.program)
    for step in ranked:
        if abs(shares[step]) * _HANDICAP <= abs(shares[ranked[0]]):
            break
        if fault := _fault(subject, ledger, step, usual):
            return step, fault
    return ranked[0], ""


def _usual_dtype(program: Program) -> torch.dtype:
    steps = [step for step in program.steps if not step.moves]
    steps = [step for step in steps if step.outputs[0].shape] or steps  # lone numbers say little
    dtypes = Counter(step.dtype for step in steps)
    return dtypes.most_common(1)[0][0] if dtypes else program.outputs[0].dtype


def _fault(subject: Inquiry, ledger: Ledger, step: Step, usual: torch.dtype) -> str:
    added = ledger.entries[step].added
    if added == math.inf:
        return "gives a NaN or an infinity that an exact step would not"
    refs = [ref for ref in subject.live.get(step, ()) if ref in ledger.seen]
    if refs and all(ref.is_discrete for ref in refs):
        return "gives other integers than an exact step would" if added > 0 else ""
    if not (usual.is_floating_point or usual.is_complex) or not added > format_of(usual).epsilon:
        return ""
    refs = [ref for ref in refs if not ref.is_discrete]
    part = parts.cut(subject.program, refs, ledger.seen)
    run = subject.run
    budget = Budget(part, run.numerics, run.device, spelt_out=run.own_program is not None)
    for place, ref in enumerate(refs):
        deviation = budget.deviation(place)
        if deviation is None or budget.is_calibrated:
            continue
        error = gap(ledger.seen[ref], ledger.local[ref]).difference
        allowed = norm(deviation.cpu().masked_fill(deviation.cpu().isnan(), 0))
        if norm(error) > _BEYOND * allowed > 0:
            return f"errs {norm(error) / allowed:.3g} times as much as a sound kernel would"
    if format_of(step.dtype).precision < format_of(usual).precision:
        return f"rounds to {dtype_name(step.dtype)}, where most steps work in {dtype_name(usual)}"
    return ""


def amplifier_of(program: Program, ledger: Ledger, culprit: Step) -> tuple[Step, float] | None:
    """The later step that most raises the relative error above any it had on the way there."""
    peaks: dict[Ref, float] = dict.fromkeys(culprit.outputs, ledger.entries[culprit].total)
    totals = {ref: x.total for step, x in ledger.entries.items() for ref in step.outputs}
    gains = {}
    for step in program.steps:
        if before := [peaks[ref] for ref in step.operands if ref in peaks]:
            entry = ledger.entries[step]
            others = (totals.get(ref, 0.0) for ref in step.operands)
            peak = max(x for x in (0.0, *before, *others) if not math.isnan(x))
            if peak > 0 and math.isfinite(entry.inherited) and not step.moves:
                gains[step] = entry.inherited / peak
            peaks.update(dict.fromkeys(step.outputs, max(peak, entry.inherited)))
    best = max(gains, key=gains.__getitem__, default=None)
    return (best, gains[best]) if best and gains[best] >= _AMPLIFIES else None
