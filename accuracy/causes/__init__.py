"""Why a result is wrong. Each cause is one module, whose functions return their evidence or None.

docs/causes.md describes the kinds of evidence.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.causes import (
    approximation,
    biased_rounding,
    cancellation,
    early_overflow,
    flush_to_zero,
    layout,
    logic,
    narrow_accumulator,
    nondeterminism,
    precision_leak,
    special_values,
    stale_guard,
    tail,
)
from accuracy.causes.case import Case, Reproduction
from accuracy.causes.elements import Elements, Fit, flat_real, same
from accuracy.causes.probes import Subject
from accuracy.errors import AccuracyError, describe
from accuracy.floats import FORMATS, format_of
from accuracy.oracle.truth.result import Precise
from accuracy.verdict.results import Cause
from accuracy.verdict.ruling import Ruling
from accuracy.words import FAULTY, Verdict

__all__ = ["NAMES", "explain_case", "find_causes"]

Detector = Callable[[Case], str | None]
Emulation = Callable[[Case], Reproduction | None]

# Where the errors are, and what makes them come and go.
_DIRECT: tuple[Detector, ...] = (
    layout.probed,
    early_overflow.of_both_signs,
    special_values.only_there,
    special_values.probed,
    tail.at_the_end,
    stale_guard.until_repeated,
    nondeterminism.probed,
    stale_guard.ignores_an_argument,
    early_overflow.behind_zeros,
    flush_to_zero.of_subnormals,
)
# Faults that reproduce the output when they are emulated.
_EMULATED: tuple[Emulation, ...] = (
    layout.reproduced,
    flush_to_zero.reproduced,
    biased_rounding.reproduced,
    biased_rounding.in_a_quantizer,
    precision_leak.in_a_quantizer,
    logic.in_a_quantizer,
    precision_leak.reproduced,
    early_overflow.reproduced,
    special_values.replaced,
    approximation.reproduced,
    precision_leak.in_constants,
    tail.in_a_sum,
    narrow_accumulator.reproduced,
    stale_guard.in_a_copy,
)
# The steps of a kernel that is written in torch, and what it does on other sizes.
_TRACED: tuple[Detector, ...] = (
    early_overflow.in_a_step,
    narrow_accumulator.in_a_loop,
    approximation.from_an_estimate,
    precision_leak.in_a_step,
    cancellation.in_a_step,
    narrow_accumulator.in_a_statistic,
    precision_leak.in_a_half_step,
    tail.in_whole_blocks,
)
# Emulations that are loose or have a free parameter, and so could fit a fault above.
_FITTED: tuple[Emulation, ...] = (
    biased_rounding.on_the_way,
    logic.in_a_constant,
    logic.reproduced,
    logic.in_a_factor,
)
# Patterns in the errors, the more specific first.
_PATTERNS: tuple[Detector, ...] = (
    cancellation.in_raw_moments,
    cancellation.before_a_cutoff,
    early_overflow.by_its_inputs,
    tail.probed,
    cancellation.on_a_coarse_grid,
    flush_to_zero.below_a_threshold,
    special_values.unexplained,
    biased_rounding.by_its_sign,
    biased_rounding.under_noise,
    precision_leak.on_a_grid,
    narrow_accumulator.by_its_size,
    cancellation.by_its_size,
    logic.left_at_zero,
    approximation.by_its_steps,
    precision_leak.by_its_size,
    approximation.by_its_shape,
    logic.by_its_steps,
    logic.by_its_size,
)


def _name(detector: Detector | Emulation) -> str:
    return detector.__module__.rpartition(".")[2]


NAMES = tuple(sorted({_name(detector) for detector in (*_DIRECT, *_TRACED, *_PATTERNS)}))


def find_causes(
    subject: Subject, place: int, output: Tensor, precise: Precise, ruling: Ruling
) -> tuple[Cause, ...]:
    """The causes of one output's verdict, best first."""
    judged = ruling.verdict in (Verdict.WITHIN_BUDGET, *FAULTY)
    if not judged or ruling.test in ("shape", "dtype") or not output.numel():
        return ()
    try:
        elements = _elements(subject, place, output, precise, ruling)
        case = Case(elements, output.shape, subject, place)
        if not ruling.ok:
            return explain_case(case)
        evidence = cancellation.in_the_formula(case)
    except (AccuracyError, RuntimeError) as error:
        # The verdict stands, and must still be readable in a table or at the end of a survey.
        warnings.warn(f"the search for a cause stopped: {describe(error)}", stacklevel=2)
        return ()
    return (Cause("cancellation", evidence),) if evidence else ()


def explain_case(case: Case) -> tuple[Cause, ...]:
    """Misplaced NaNs and infinities may have one cause, and the finite errors another."""
    whole = case.whole
    first = _first_cause(case)
    if first and first.name == "layout" and not whole.mismatch.any() and whole.relative.max() < 0.1:
        # A layout may only select another kernel, as it does in cuDNN, with a fault of its own.
        deeper = _best_fit(_EMULATED, case, None)
        return (deeper[1], first) if deeper and deeper[1].name != "layout" else (first,)
    if not whole.mismatch.any() or torch.equal(whole.mismatch, whole.bad):
        return (first,) if first else ()
    found = [first]
    if first is None or first.name == "early_overflow":
        found.append(_first_cause(_only(case, whole.finite)))
    if (whole.mismatch & ~whole.rounded.isfinite()).any() and first is None:
        found.append(_first_cause(_only(case, ~whole.finite)))
    return tuple({cause.name: cause for cause in reversed(found) if cause}.values())[::-1]


def _first_cause(case: Case) -> Cause | None:
    if not case.whole.bad.any():
        return None
    if cause := _first_found(_DIRECT, case):
        return cause
    best = _best_fit(_EMULATED, case, None)
    if best is None or not best[0].conclusive:
        if cause := _first_found(_TRACED, case):
            return cause
        best = _best_fit(_FITTED, case, best)
    return best[1] if best else _first_found(_PATTERNS, case)


def _first_found(detectors: tuple[Detector, ...], case: Case) -> Cause | None:
    for detector in detectors:
        if evidence := detector(case):
            return Cause(_name(detector), evidence)
    return None


def _best_fit(
    emulations: tuple[Emulation, ...], case: Case, best: tuple[Fit, Cause] | None
) -> tuple[Fit, Cause] | None:
    for emulation in emulations:
        found = emulation(case)
        if found and (best is None or found.fit.left < best[0].left / 2):
            best = found.fit, Cause(_name(emulation), found.sentence)
        if best and (best[0].conclusive or not best[0].left):
            break
    return best


def _only(case: Case, kept: Tensor) -> Case:
    whole = case.whole
    deviation = whole.deviation.masked_fill(~kept, torch.inf)
    return replace(case, whole=replace(whole, deviation=deviation, bad=whole.bad & kept))


def _elements(
    subject: Subject, place: int, output: Tensor, precise: Precise, ruling: Ruling
) -> Elements:
    def spread(mask: Tensor) -> Tensor:
        flat = mask.cpu().expand(output.shape).flatten()
        return flat.repeat_interleave(2) if output.is_complex() else flat

    actual, truth, known = flat_real(output), flat_real(precise.value), spread(precise.known)
    fmt, residual = None, torch.zeros_like(truth)
    if precise.dtype.is_floating_point or precise.dtype.is_complex:
        formats = (precise.dtype, *(f.dtype for f in FORMATS if f.dtype == output.dtype))
        fmt = min(map(format_of, formats), key=lambda fmt: fmt.bits)
        residual = flat_real(precise.residual.to(precise.value.dtype).expand(output.shape))
    deviation = None if fmt is None else subject.budget.deviation(place)
    deviation = torch.zeros_like(truth) if deviation is None else flat_real(deviation)
    found = Elements(actual, truth, residual, deviation.masked_fill(~known, torch.inf), known, fmt)
    differs = known & ~same(found.round(actual), found.rounded)
    # A result can also fail as a whole, by a bias or a spread that no one element shows.
    beyond = differs if ruling.beyond is None else differs & spread(ruling.beyond)
    return replace(found, bad=beyond if beyond.any() else differs)
