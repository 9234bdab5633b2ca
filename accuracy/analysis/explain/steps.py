"""What each step of a program inherits and adds on a backend, and the step to blame."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.advice import advise
from accuracy.analysis.explain.blame import amplifier_of, culprit_of
from accuracy.analysis.explain.ledger import Ledger, ledger_of
from accuracy.analysis.explain.result import Explanation, StepError
from accuracy.analysis.explain.shares import bisect, linear_shares
from accuracy.analysis.explain.subject import Inquiry
from accuracy.backends.registry import is_built_in
from accuracy.floats import dtype_name
from accuracy.oracle.program import Step
from accuracy.words import Status


def explain_steps(subject: Inquiry) -> Explanation:
    return _report(subject, _investigate(subject))


@dataclass(frozen=True)
class _Finding:
    ledger: Ledger
    shares: Mapping[Step, float]
    #: Whether the recorded steps, run on the backend, have the backend's error.
    repeatable: bool
    #: Why there are no shares.
    obstacle: str = ""


def _investigate(subject: Inquiry) -> _Finding:
    exposed = subject.exposed()
    seen = exposed if exposed and subject.is_reproduced(exposed) else subject.recorded()
    if seen is None and exposed and (subject.is_eager or subject.is_resembled(exposed)):
        seen = exposed
    ledger = ledger_of(subject, seen or subject.returned)
    if not subject.error > 0:
        return _Finding(ledger, {}, False)
    if seen is None:
        return _by_parts(subject, ledger)
    shares = linear_shares(subject, ledger)
    if shares and seen is exposed and _is_marred_by_returning(subject, shares):
        if (seen := subject.recorded()) is None:
            return _Finding(ledger, {}, False, "this backend seems to change whatever it returns")
        ledger = ledger_of(subject, seen)
        shares = linear_shares(subject, ledger)
    if shares is None:

        def first_steps(count: int) -> parts.Values:
            made = (ref for step in subject.program.steps[:count] for ref in step.outputs)
            return {ref: ledger.seen[ref] for ref in made if ref in ledger.seen}

        found = _only_birth(subject, ledger) or bisect(subject, ledger.seen, first_steps)
        shares = dict([found]) if found else {}
    return _Finding(ledger, shares, seen is exposed, "the steps after it have no precise value")


def _only_birth(subject: Inquiry, ledger: Ledger) -> tuple[Step, float] | None:
    """The step that makes a wrong NaN or infinity, if all the others that have one inherit it."""
    entries = ledger.entries.items()
    births = [step for step, x in entries if x.added == math.inf and x.inherited != math.inf]
    return (births[0], 1.0) if subject.error == math.inf and len(births) == 1 else None


def _is_marred_by_returning(subject: Inquiry, shares: Mapping[Step, float]) -> bool:
    """An error that was added on the way out, and never read, seems undone by the next step."""
    own = subject.is_eager or is_built_in(subject.backend.name)
    return not own and sum(share for share in shares.values() if share < 0) < -0.1


def _by_parts(subject: Inquiry, ledger: Ledger) -> _Finding:
    """For an error that goes when every result is returned: run ever longer parts instead."""
    program = subject.program
    working = [step for step in subject.live if not parts.is_exact(step)]
    if len(working) == 1:
        return _Finding(ledger, {working[0]: 1.0}, False)
    whole = subject.run_part(list(subject.returned))
    if whole is None:
        return _Finding(ledger, {}, False, "parts of the program cannot be run on this backend")
    if not subject.is_resembled(whole):
        return _Finding(ledger, {}, False, "the recorded steps do not have it on this backend")
    held = {len(program.steps): whole}

    def first_steps(count: int) -> parts.Values | None:
        values = subject.run_part(parts.frontier(program, count))
        held[count] = values or {}
        return values

    found = bisect(subject, whole, first_steps)
    if found is None:
        return _Finding(ledger, {}, False, "a part of the program could not be run or measured")
    step = found[0]
    count = min(count for count in held if count > program.steps.index(step))
    seen = {ref: held[count][ref] for ref in step.outputs if ref in held[count]}
    return _Finding(ledger_of(subject, whole | seen), dict([found]), True)


def _report(subject: Inquiry, finding: _Finding) -> Explanation:
    program, ledger, shares = subject.program, finding.ledger, finding.shares
    rows = {
        step: StepError(
            index,
            step.name,
            step.module,
            step.source,
            dtype_name(step.outputs[0].dtype),
            entry.inherited,
            entry.added,
            entry.total,
            shares.get(step, math.nan),
        )
        for index, (step, entry) in enumerate(ledger.entries.items())
    }
    label, error, steps = subject.backend.label, subject.error, tuple(rows.values())
    if not shares:
        return Explanation(label, _why_no_culprit(subject, finding), error, steps)

    culprit, fault = culprit_of(subject, ledger, shares)
    share = f"{min(abs(shares[culprit]), 1):.0%}"
    whole = "the squared error" if math.isfinite(error) else "it"
    reason = f"{_size(error)}, and {share} of {whole} enters at {rows[culprit].place}"
    behind = parts.steps_behind(program, culprit, ledger.seen)[:-1]
    hidden = [step for step in behind if step in subject.live and not parts.is_exact(step)]
    if hidden and not finding.repeatable:
        # No part was run to tell these steps apart, so the error may lie in any of them.
        span = f"from {rows[hidden[0]].place} to {rows[culprit].place}"
        if not culprit.module or any(step.module != culprit.module for step in hidden):
            reason = f"{_size(error)}, but its step cannot be told: it is one of those {span}"
            return Explanation(label, reason, error, steps)
    if hidden:
        before = "the step" if len(hidden) == 1 else f"the {len(hidden)} steps"
        reason += f", taken together with {before} before it that could not be seen apart"
    amplifier = amplifier_of(program, ledger, culprit)
    reason += f". It {fault}." if fault else "."
    if amplifier:
        times = f"{amplifier[1]:.3g} times, in RMS over all elements"
        reason += f" {rows[amplifier[0]].place} then magnifies the error {times}."
    advice = advise(subject, culprit, shares) if finding.repeatable else None
    magnifier = rows[amplifier[0]] if amplifier else None
    return Explanation(label, reason, error, steps, rows[culprit], magnifier, advice)


def _size(error: float) -> str:
    if error == math.inf:
        return "the result has a wrong NaN or infinity"
    return f"the result's relative error is {error:.3g}"


def _why_no_culprit(subject: Inquiry, finding: _Finding) -> str:
    if subject.error == 0:
        return "the result is exact, so no step is to blame"
    if math.isnan(subject.error):
        truths = (subject.truth[ref] for ref in subject.program.outputs)
        why = next((true.reason for true in truths if true.status == Status.UNKNOWN), "")
        return f"no step is named, because the precise result is unknown: {why}"
    return f"{_size(subject.error)}, but its step cannot be told: {finding.obstacle}"
