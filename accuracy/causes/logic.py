"""The kernel computes something else: another constant, index, mask or formula."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from accuracy.causes import quantizers
from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.constants import least_squares, wrong_constants, wrong_factor
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import counted, rms, share
from accuracy.causes.emulation import DIRECTIONS, EachPrimitive, describe_step, nearest
from accuracy.causes.narrow_accumulator import may_have_stalled
from accuracy.floats import format_of


def _is_beyond_rounding(case: CaseFile) -> bool:
    """A free parameter also fits a bias of an ULP or two, which rounding can make."""
    if not case.may_be_rounding():
        return True
    if not case.may_be_formula():
        return False
    roundings = 4 + (case.census.longest_sum if case.format and case.format.bits > 16 else 0)
    largest = float(case.sample.relative.max())
    return case.format is None or largest > roundings * case.format.epsilon


@detector(Tier.FITTED, rank=20)
def in_a_constant(case: CaseFile) -> Reproduction | None:
    if case.subject is None or not case.sample.actual.any():
        return None
    if not (misfits := wrong_constants(case)):
        return None
    # A term that is left out is a simpler fault than any other value that has the same effect.
    misfits = [misfit for misfit in misfits if not misfit.found] or misfits
    best = misfits[0]
    # A count that is off by one is no free parameter, and needs less evidence.
    by_one = any(abs(x.found - x.value) == 1 and x.fit.bits >= 12 for x in misfits)
    if not (((best.fit.certain or by_one) and best.fit.left < 0.03) or _is_beyond_rounding(case)):
        return None
    changes = {misfit.change: describe_step(misfit.step) for misfit in reversed(misfits)}
    if len(changes) == 1:
        value, found = best.change
        text = f"the result with {found} in place of {value} in {describe_step(best.step)}"
    else:
        options = " or ".join(f"{value} to {found}" for value, found in [*changes][::-1][:3])
        steps = " or ".join(dict.fromkeys(changes.values()))
        text = f"the result with one constant of {steps} changed ({options}, which fit alike)"
    return case.reproduction(best.fit, text)


@detector(Tier.EMULATED, rank=60)
def in_a_quantizer(case: CaseFile) -> Reproduction | None:
    return quantizers.best(case, quantizers.of_logic, 0.05)


@detector(Tier.FITTED, rank=40)
def in_a_factor(case: CaseFile) -> Reproduction | None:
    if case.subject is None or len(case.sample.distinct) < 16 or not _is_beyond_rounding(case):
        return None
    if (misfit := wrong_factor(case)) is None:
        return None
    factor = f"{misfit.found:.{4 if abs(misfit.found - 1) > 0.01 else 12}g}"
    text = f"the result with a factor of {factor} after {describe_step(misfit.step)}"
    return case.reproduction(misfit.fit, text)


def _as_ratio(factor: float, error: float) -> str:
    """A remark on a factor that a count off by one would make."""
    for power, form in ((1, "{}/{}"), (2, "√({}/{})")):
        excess = abs(factor) ** power - 1
        count = round(1 / excess if excess > 0 else -1 / excess - 1) if abs(excess) > 1e-5 else 0
        pair = (count + 1, count) if excess > 0 else (count, count + 1)
        if count > 1 and abs((pair[0] / pair[1]) ** (1 / power) - factor) <= error:
            return f", which is {form.format(*pair)}"
    return ""


def _emulations(case: CaseFile) -> Iterator[Candidate]:
    sample = case.sample
    if not sample.actual.any():  # any number of faults leave nothing but zeros
        return
    yield "the precise result negated", -sample.truth
    # Its direction is all of its meaning, but one or two results would fit some direction by luck.
    if case.census.quantizes and case.is_one_operator and len(sample) > 2:
        for name, direction in DIRECTIONS.items():
            yield f"the result rounded {name}", case.emulate(quantizers.misrounding(direction))
    for ref, leaf in list(case.leaves.items())[:8] if len(case.leaves) > 1 else ():
        for value in (0.0, 1.0):
            leaves = {ref: torch.full_like(leaf, value)}
            text = f"the result with {case.name_of(ref)} taken as {value:g}"
            yield text, case.emulate(leaves=leaves)
    if case.is_complex:
        conjugate = case.whole.truth.view(-1, 2) * torch.tensor([1.0, -1.0])
        yield "the conjugate of the precise result", conjugate.flatten()[case.picked]
    else:
        truth = case.whole.truth.view(case.shape)
        for dim in (dim for dim in range(truth.ndim) if truth.shape[dim] >= 8):
            for shift in (1, -1):
                text = f"the precise result shifted by {shift} along dimension {dim}"
                yield text, truth.roll(shift, dim).flatten()[case.picked]
    # A sum that stalls gives one value for many true ones, which no factor does.
    if len(sample.distinct) >= 4 and len(sample.actual.unique()) >= 3:
        factor = 1 + least_squares(sample, sample.truth, sample.truth)
        noise = 4 * case.format.epsilon / len(sample) ** 0.5 if case.format else 0.0
        digits = 6 if abs(factor - 1) > 1e-4 else 12
        if abs(factor) > 1e-3:
            text = f"the precise result times {factor:.{digits}g}{_as_ratio(factor, noise)}"
            yield text, sample.truth * factor
        offset = least_squares(sample, sample.truth, torch.ones_like(sample.truth))
        yield f"the precise result plus {offset:.6g}", sample.truth + offset


@detector(Tier.FITTED, rank=30)
def reproduced(case: CaseFile) -> Reproduction | None:
    # A sum that stalls also scales a result, roughly. Only a program can rule that out.
    most_left = 1.0 if case.subject or _is_subtle(case) else 1e-3
    plausible = partial(_is_beyond_rounding, case)
    return case.best(_emulations(case), plausible, most_left, complete=case.subject is not None)


def _is_subtle(case: CaseFile) -> bool:
    return rms(case.sample.size) < 15


@detector(Tier.PATTERN, rank=130)
def left_at_zero(case: CaseFile) -> str | None:
    """Zeros for values that are too large to have been flushed or to have cancelled."""
    whole = case.whole
    if case.format is None or not whole.blank[whole.bad].all() or not whole.finite[whole.bad].all():
        return None
    least = 8 * case.format.epsilon if case.is_elementwise else 1e-6
    large = float(whole.truth[whole.bad].abs().max()) >= least
    if not whole.actual.any():
        if (ordinary := case.on_ordinary_values) is None or not ordinary.rounded.any():
            return "the output is all zeros" if large else None
        return None if ordinary.actual.any() else "the output is all zeros, on other inputs too"
    # Zeros that follow the values spare some sizes. Those that follow the position spare none.
    lost, kept = (whole.truth[mask].abs() for mask in (whole.blank, whole.actual != 0))
    if not large or len(lost) < 16 or not 1 / 4 < lost.median() / kept.median() < 4:
        return None
    if case.is_elementwise or case.census.quantizes or _ends_in_zeros(case):
        return None  # it may be a branch, a level or a tail
    return f"{counted(len(lost), len(whole))} are zero where the truth is of ordinary size"


@detector(Tier.PATTERN, rank=170)
def by_its_steps(case: CaseFile) -> str | None:
    """The kernel's own formula is wrong in exact arithmetic too."""
    if case.may_be_rounding():
        return None
    return f"{_extent(case)}, and stays so when the kernel's steps are run in float64"


@detector(Tier.PATTERN, rank=180)
def by_its_size(case: CaseFile) -> str | None:
    """Errors that no rounding could make, or that do not behave like rounding."""
    sample = case.sample
    if case.subject is None or not case.may_be_formula() or case.subject.rerun is None:
        return None
    if not sample.actual.any() or _ends_in_zeros(case):
        return None
    if case.format is None:
        return f"{_extent(case)}, in a result of integers" if not case.leaves else None
    # A narrow constant or a truncating sum errs as repeatably as a wrong formula does.
    narrowest = min(case.format, format_of(torch.bfloat16), key=lambda fmt: fmt.precision)
    rounded = case.emulate(EachPrimitive(nearest(narrowest)))
    if rounded is None or sample.reach(rounded) > 0.1 or share(sample.finite[sample.bad]) < 0.5:
        return None
    # A small error may be an approximation's, where there is a function to approximate.
    least = 0.15 if case.census.functions - {"sqrt"} else 0.02
    if sample.relative.max() <= least or not case.is_systematic:
        return None
    if _needs_large_values(case) or may_have_stalled(case):
        return None
    return f"{_extent(case)}, and nearby inputs give the same error, unlike rounding"


def _ends_in_zeros(case: CaseFile) -> bool:
    """A last block that is left unwritten is as likely a tail as a head or a tile."""
    whole = case.whole
    return case.at_the_corner and bool(whole.blank[-1]) and share(whole.blank[whole.bad]) == 1


def _needs_large_values(case: CaseFile) -> bool:
    """An exponential that leaves its range is as repeatable as a wrong formula."""
    return "exp" in case.census.functions and case.is_right_on_smaller_values


def _extent(case: CaseFile) -> str:
    """NaNs and infinities have no size, so they are counted apart from the finite errors."""
    whole, parts = case.whole, []
    if whole.mismatch.any():
        outputs = counted(int(whole.mismatch.sum()), len(whole))
        parts.append(f"has a wrong or missing NaN or infinity in {outputs}")
    if (off := whole.bad & whole.finite | whole.unweighed).any():
        outputs, largest = counted(int(off.sum()), len(whole)), float(whole.relative[off].max())
        has_size = case.format is not None and 0 < largest < 1e300
        size = f"is off in {outputs}, by up to {largest:.2g} of a typical value"
        parts.append(size if has_size else f"is wrong in {outputs}")
    return f"it {' and '.join(parts)}"
