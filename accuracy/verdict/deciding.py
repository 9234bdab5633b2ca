"""From what a hearing has gathered to its verdict, and the reason in words."""

from __future__ import annotations

import math
from dataclasses import replace

from accuracy.budget.noisy import real_parts
from accuracy.budget.probes import root_mean_square
from accuracy.internals import is_wrapper
from accuracy.verdict.evidence import ELEMENT_LIMIT, Subsample
from accuracy.verdict.hearing import Hearing
from accuracy.verdict.places import FailedElements
from accuracy.verdict.ruling import FLOATS, Ruling
from accuracy.words import FAULTY, Verdict

_BY_VALUE = ("element", "spread", "bias")
_TOO_VAGUE = (
    "a true value that is not known finely enough to judge float64 by; use fewer elements, or "
    "allow more with accuracy.limits(effort=...)"
)
#: An error this many times its budget is one of a value that a sound kernel gets exactly.
_NO_BUDGET = 1e20
_REMEDY = "judge its layers or steps apart, as explain does, or in a wider dtype"


def decide(heard: Hearing) -> Ruling:
    count = heard.ref.shape.numel()
    ruling = heard.mismatch or _by_its_errors(heard)
    if ruling.ok and heard.unknown:
        reason = f"{_share(heard, heard.unknown)} no precise value: {heard.unknown_reason}"
        ruling = Ruling(Verdict.UNDECIDED, reason, "unknown")
    elif heard.tied and not heard.ref.is_discrete and ruling.test in _BY_VALUE:
        reason = "a tie was broken on the way, and this result may have broken it another way"
        ruling = replace(ruling, verdict=Verdict.UNDECIDED, reason=reason, test="unknown")
    elif ruling.ok and heard.saturated:
        reason = f"{_share(heard, heard.saturated, 'is', 'are')} saturated, or NaN in place of that"
        ruling = replace(ruling, verdict=Verdict.WITHIN_BUDGET, reason=reason)
    free = (
        0.0
        if ruling.verdict == Verdict.ACCURATE or heard.special.count
        else heard.free / max(count, 1)
    )
    return replace(ruling, unconstrained=free, count=count, excess=_excess(heard, ruling))


def _excess(heard: Hearing, ruling: Ruling) -> float:
    if ruling.verdict in FAULTY and (ruling.test not in _BY_VALUE or heard.miscoded.count):
        return math.inf
    if not heard.weighed or heard.ref.is_discrete:
        return 0.0
    found = heard.weighing
    return max(found.beyond.worst / ELEMENT_LIMIT, found.evidence.excess, ruling.test in _BY_VALUE)


def _share(heard: Hearing, count: int, one: str = "has", several: str = "have") -> str:
    total = heard.ref.shape.numel()
    return f"{count} of {total} element{'s' * (total != 1)} {one if count == 1 else several}"


def _by_its_errors(heard: Hearing) -> Ruling:
    summary = heard.left
    if not summary.count or (summary.max_ulp == 0 and not heard.coarse):
        return Ruling(Verdict.ACCURATE)
    if summary.special_mismatches:
        share = _share(heard, summary.special_mismatches)
        reason = f"{share} a wrong or missing NaN or infinity, {heard.example}"
        return _failure(Verdict.WRONG, reason, "special", heard.special)
    if heard.max_ulp is not None and heard.coarse and not heard.beyond.count:
        return Ruling(Verdict.UNDECIDED, f"some elements have {_TOO_VAGUE}", "unknown")
    if heard.max_ulp is not None:
        return _against(heard, heard.max_ulp)
    if heard.ref.is_discrete:
        return _of_integers(heard)
    ruling = _of_finite_values(heard) if heard.weighed else Ruling(Verdict.ACCURATE)
    return Ruling(Verdict.ACCURATE) if ruling.ok and not heard.is_suspect else ruling


def _against(heard: Hearing, max_ulp: float) -> Ruling:
    beyond = heard.beyond
    if not heard.left.max_ulp > max_ulp:
        return Ruling(Verdict.ACCURATE if heard.left.max_ulp <= 1 else Verdict.WITHIN_BUDGET)
    if not beyond.count:
        return Ruling(Verdict.WITHIN_BUDGET, f"every error over {max_ulp:g} ULP is under atol")
    reason = f"{_share(heard, beyond.count, 'is', 'are')} off by more than "
    reason += f"{max_ulp:g} ULP, the worst by {beyond.worst:.3g}"
    return _failure(
        Verdict.WRONG if heard.ref.is_discrete else Verdict.INACCURATE, reason, "max_ulp", beyond
    )


def _of_integers(heard: Hearing) -> Ruling:
    if not heard.differing:
        return Ruling(Verdict.WITHIN_BUDGET, "every error is under atol")
    flips = _share(heard, heard.differing, "differs", "differ")
    if not heard.beyond.count:
        if not heard.rejects_zeros and heard.differing > max(heard.ref.shape.numel() / 4, 3):
            return _empty(flips)
        return Ruling(Verdict.WITHIN_BUDGET, f"{flips}, as rounding can flip the decision")
    if heard.gap:
        return _without_budget(heard, "the integers differ")
    reason = f"{_share(heard, heard.beyond.count)} a wrong value that no rounding explains"
    return _failure(Verdict.WRONG, reason, "integer", heard.beyond)


def _of_finite_values(heard: Hearing) -> Ruling:
    ruling = _by_tests(heard)
    if ruling.ok:
        if vague := heard.weighing.vague:
            return Ruling(Verdict.UNDECIDED, f"{_share(heard, vague)} {_TOO_VAGUE}", "unknown")
        return _empty(rows) if (rows := heard.weighing.rows.unjudged()) else ruling
    if _is_unrelated(heard):
        reason = f"the values are unrelated to the truth: {ruling.reason}"
        return replace(ruling, verdict=Verdict.WRONG, reason=reason)
    if heard.weighing.unmodelled or heard.gap:
        return (
            ruling
            if heard.is_one_step()
            else _without_budget(heard, f"errors reach {heard.left.max_ulp:.3g} ULP")
        )
    return ruling


def _by_tests(heard: Hearing) -> Ruling:
    if heard.miscoded.count:
        reason = f"{_share(heard, heard.miscoded.count)} the wrong code"
        return _failure(Verdict.INACCURATE, reason, "element", heard.miscoded)
    beyond, found = heard.weighing.beyond, heard.weighing.evidence.finding()
    if beyond.count:
        excess = beyond.worst / ELEMENT_LIMIT
        # A fault in every element shows far more clearly in all of them than in the worst.
        reason = f"{found.reason}; " if found and excess < 2 else ""
        reason += f"{_share(heard, beyond.count, 'is', 'are')} beyond the budget, "
        reason += f"the worst by a factor of {excess:.3g}" if excess < _NO_BUDGET else "which is 0"
        return _failure(Verdict.INACCURATE, reason, "element", beyond)
    if found := found or heard.skipping.finding():
        return _failure(Verdict.INACCURATE, found.reason, found.test, beyond)
    reason = f"errors of up to {heard.left.max_ulp:.3g} ULP are what rounding explains"
    if heard.flipped:
        reason = (
            f"{_share(heard, heard.flipped, 'takes', 'take')} the other outcome of a decision "
            "that rounding can flip, and rounding explains the other errors"
        )
    return Ruling(Verdict.WITHIN_BUDGET, reason + (", or are under atol" if heard.atol else ""))


def _is_unrelated(heard: Hearing) -> bool:
    """Errors of half the signal or more, unless both are dust beside the inputs."""
    if not heard.left.snr_db <= 20 * math.log10(2):
        return False
    program = heard.budget.program
    given = (program.leaves[ref] for ref in program.inputs if ref.dtype in FLOATS)
    inputs = (x.to_dense() for x in given if not is_wrapper(x))
    samples = (x.flatten()[:: Subsample(x.shape).step] for x in inputs)
    scale = max((float(root_mean_square(real_parts(x))) for x in samples), default=0.0)
    return heard.left.rmse > min(scale, 1.0) * max(heard.format.epsilon, 2.0**-23) / 2


def _without_budget(heard: Hearing, what: str) -> Ruling:
    why = heard.gap or "the computation leaves the range of float64"
    return Ruling(
        Verdict.UNDECIDED, f"{what}, and there is no budget to hold that to: {why}", "unknown"
    )


def _failure(verdict: Verdict, reason: str, test: str, failures: FailedElements) -> Ruling:
    return Ruling(
        verdict, reason + failures.where(), test, beyond=failures.mask, index=failures.index
    )


def _empty(what: str) -> Ruling:
    reason = (
        f"{what}, and rounding in fn could do as much, so that even zeros would pass; {_REMEDY}"
    )
    return Ruling(Verdict.UNDECIDED, reason, "unknown")
