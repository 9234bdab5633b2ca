"""Why a result is wrong. Each cause is one module of detectors; every module here is loaded.

docs/causes.md describes the kinds of evidence.
"""

from __future__ import annotations

import importlib
import pkgutil
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.causes import cancellation
from accuracy.causes.case import CaseFile
from accuracy.causes.detectors import DETECTORS, Tier
from accuracy.causes.elements import Elements, Fit, flat_real, same
from accuracy.causes.probes import Suspect
from accuracy.errors import AccuracyError, describe
from accuracy.floats import format_of
from accuracy.floats.dtypes import is_wider
from accuracy.oracle.truth.result import Precise
from accuracy.verdict.results import Cause
from accuracy.verdict.ruling import Ruling
from accuracy.words import FAULTY, Verdict, Word

__all__ = ["CauseName", "explain_case", "find_causes"]

#: A small error is under this share of a typical value.
_SMALL = 0.1
_OF_FINITE = "apart from its NaNs and infinities"

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

_NAMES = sorted({found.cause for tier in DETECTORS.values() for found in tier})
CauseName: Any = Word("CauseName", {x.upper(): x for x in _NAMES}, module=__name__)  # type: ignore[call-arg,arg-type]
CauseName.__doc__ = """The name of a `Cause`, such as `CauseName.TAIL`, which equals "tail"."""


def find_causes(
    subject: Suspect, place: int, output: Tensor, precise: Precise, ruling: Ruling
) -> tuple[Cause, ...]:
    """The causes of one output's verdict, best first."""
    judged = ruling.verdict in (Verdict.WITHIN_BUDGET, *FAULTY)
    if not judged or ruling.test in ("shape", "dtype") or not output.numel():
        return ()
    try:
        elements = _elements(subject, place, output, precise, ruling)
        case = CaseFile(elements, output.shape, subject, place)
        if not ruling.ok:
            return explain_case(case)
        evidence = cancellation.in_the_formula(case)
    except (AccuracyError, RuntimeError) as error:
        # The verdict stands, and must still be readable in a table or at the end of a survey.
        warnings.warn(f"the search for a cause stopped: {describe(error)}", stacklevel=2)
        return ()
    return (Cause(CauseName.CANCELLATION, evidence),) if evidence else ()


def explain_case(case: CaseFile) -> tuple[Cause, ...]:
    """Misplaced NaNs and infinities may have one cause, and the finite errors another."""
    whole = case.whole
    first = _first_cause(case)
    if (
        first
        and first.name == "layout"
        and not whole.mismatch.any()
        and whole.relative.max() < _SMALL
    ):
        # A layout may only select another kernel, as it does in cuDNN, with a fault of its own.
        deeper = _best_fit(Tier.EMULATED, case, None)
        return (deeper[1], first) if deeper and deeper[1].name != "layout" else (first,)
    found = [first]
    if whole.mismatch.any() and not torch.equal(whole.mismatch, whole.bad):
        if first is None or first.name == "early_overflow":
            found.append(_among(case, whole.finite, whole.bad, _OF_FINITE))
        if (whole.mismatch & ~whole.rounded.isfinite()).any() and first is None:
            found.append(_among(case, ~whole.finite, whole.bad, "apart from its finite errors"))
    # Gross errors may follow from whatever made a NaN. Small ones have a cause of their own.
    elif whole.unweighed.any() and whole.relative.max() < _SMALL:
        found.append(_among(case, whole.finite, whole.unweighed, _OF_FINITE))
    causes: dict[str, Cause] = {}
    for cause in filter(None, found):
        causes.setdefault(cause.name, cause)
    return tuple(causes.values())


def _first_cause(case: CaseFile) -> Cause | None:
    if not case.whole.bad.any():
        return None
    if cause := _first_found(Tier.DIRECT, case):
        return cause
    best = _best_fit(Tier.EMULATED, case, None)
    if best is None or not best[0].conclusive:
        if cause := _first_found(Tier.TRACED, case):
            return cause
        best = _best_fit(Tier.FITTED, case, best)
    return best[1] if best else _first_found(Tier.PATTERN, case)


def _first_found(tier: Tier, case: CaseFile) -> Cause | None:
    for detector in DETECTORS[tier]:
        if evidence := detector.find(case):
            return Cause(CauseName(detector.cause), evidence)
    return None


def _best_fit(
    tier: Tier, case: CaseFile, best: tuple[Fit, Cause] | None
) -> tuple[Fit, Cause] | None:
    for detector in DETECTORS[tier]:
        found = detector.find(case)
        if found and (best is None or found.fit.left < best[0].left / 2):
            best = found.fit, Cause(CauseName(detector.cause), found.sentence)
        if best and (best[0].conclusive or not best[0].left):
            break
    return best


def _among(case: CaseFile, kept: Tensor, bad: Tensor, scope: str) -> Cause | None:
    """The cause of some of the errors, with the other elements left out."""
    whole = case.whole
    deviation = whole.deviation.masked_fill(~kept, torch.inf)
    cause = _first_cause(replace(case, whole=replace(whole, deviation=deviation, bad=bad & kept)))
    return cause and replace(cause, evidence=f"{scope}, {cause.evidence}")


def _elements(
    subject: Suspect, place: int, output: Tensor, precise: Precise, ruling: Ruling
) -> Elements:
    def spread(mask: Tensor) -> Tensor:
        flat = mask.cpu().expand(output.shape).flatten()
        return flat.repeat_interleave(2) if output.is_complex() else flat

    actual, truth, known = flat_real(output), flat_real(precise.value), spread(precise.known)
    fmt, residual = None, torch.zeros_like(truth)
    if precise.dtype.is_floating_point or precise.dtype.is_complex:
        is_narrower = output.is_floating_point() and is_wider(precise.dtype, output.dtype)
        fmt = format_of(output.dtype if is_narrower else precise.dtype)
        residual = flat_real(precise.residual.to(precise.value.dtype).expand(output.shape))
    deviation = None if fmt is None else subject.budget.deviation(place)
    deviation = torch.zeros_like(truth) if deviation is None else flat_real(deviation)
    found = Elements(actual, truth, residual, deviation.masked_fill(~known, torch.inf), known, fmt)
    differs = known & ~same(found.round(actual), found.rounded)
    # A result can also fail as a whole, by a bias or a spread that no one element shows.
    beyond = differs if ruling.beyond is None else differs & spread(ruling.beyond)
    return replace(found, bad=beyond if beyond.any() else differs)
