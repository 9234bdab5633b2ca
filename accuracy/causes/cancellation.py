"""Nearly equal values are subtracted, which leaves their rounding errors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import Elements, noise_like, share
from accuracy.causes.emulation import describe_step
from accuracy.causes.tracing import KernelTrace
from accuracy.floats import Format, format_of
from accuracy.oracle.program import Ref, Step, substitute
from accuracy.oracle.rules import Trait, depths, has_trait
from accuracy.oracle.truth.rerun import run_wide

_MOST_STEPS = 400


def _times(factor: float) -> str:
    """A step's factor differs between elements, and `explain` gives that of their RMS."""
    return f"about {float(f'{factor:.2g}'):,.7g} times where the error is large"


def in_the_formula(case: CaseFile) -> str | None:
    """For a result within its budget: the step of `fn` that makes the budget so wide."""
    whole = case.whole
    if case.subject is None or case.format is None or case.subject.budget.is_calibrated:
        return None
    # Autocast's errors are those of its half format, whatever it returns.
    working = case.subject.budget.narrow or case.format
    ulps = whole.error.abs() / whole.gap * min(1.0, case.format.epsilon / working.epsilon)
    large = whole.bad & (ulps > (4 if min(working.bits, case.format.bits) <= 16 else 16))
    # Any sum has a few results near zero, whose error in ULP says nothing of its formula.
    lone = case.subject.program.is_elementwise and (ulps[large] > 64).any()
    if not (lone or share(large) >= 0.25):
        return None
    mask = large.view(-1, 2).any(1) if case.is_complex else large
    found = case.subject.budget.amplifier(case.place, mask.view(case.shape))
    if found is None or not _can_cancel(found.step):
        return None
    subtracts = has_trait(found.step, Trait.ACCUMULATES | Trait.REDUCTION)
    action = "subtracts nearly equal values, which magnifies" if subtracts else "magnifies"
    factor = _times(found.factor) if math.isfinite(found.factor) else "without bound"
    return (
        f"the formula is unstable: {describe_step(found.step)} {action} earlier roundings {factor}"
    )


def _can_cancel(step: Step) -> bool:
    """A decision that flips, or a square that underflows, loses as much without subtracting."""
    never = has_trait(step, Trait.DECIDES | Trait.STEPPED | Trait.NEVER_CANCELS)
    return not (never or step.kwargs.get("rounding_mode"))


@detector(Tier.TRACED, rank=50)
def in_a_step(case: CaseFile) -> str | None:
    """A step of the kernel at which one rounding of the operands makes the whole error."""
    trace = case.trace
    if case.format is None or trace is None or trace.wide is None:
        return None
    amplifies = Trait.ACCUMULATES | Trait.ZERO_AT_ONE
    suspects = [s for s in trace.steps if has_trait(s, amplifies) and _rounded(trace, s)]
    if len(trace.steps) > _MOST_STEPS:  # only the steps after its loops
        sums = depths(trace.steps, Trait.ACCUMULATES)
        suspects = sorted(suspects, key=lambda step: sums[step.outputs[0]])[-3:]
    if case.format.bits <= 16 and case.census.sums:
        # Any sum cancels in a few of its results, and those are the first to leave the budget.
        trace = replace(trace, sample=replace(trace.sample, bad=trace.sample.finite))
    reaches = {step: _reach(trace, step, before=True) for step in suspects[-16:]}
    for step in sorted(reaches, key=reaches.__getitem__, reverse=True):
        if reaches[step] < 0.2:
            break
        if reaches[step] > 4 * (after := _reach(trace, step, before=False)):
            factor = f" {_times(reaches[step] / after)}" if after else ""
            return (
                f"{describe_step(step)} cancels most digits of its operands, which magnifies "
                f"their rounding{factor}: enough to make this error"
            )
    return None


def _rounded(trace: KernelTrace, step: Step) -> list[Ref]:
    """The operands that carry a rounding. A lone row statistic is `narrow_accumulator`'s."""
    refs = [ref for ref in step.operands if ref in trace.makers and not ref.is_discrete]
    if len(refs) == 1 and len(step.operands) == 2 and refs[0].dtype.itemsize == 2:
        return [] if has_trait(trace.makers[refs[0]], Trait.REDUCTION) else refs
    return refs


def _reach(trace: KernelTrace, suspect: Step, *, before: bool) -> float:
    """The effect of one rounding just before the step, or just after it."""
    fmt, rounded = format_of(suspect.dtype), _rounded(trace, suspect)
    gain = 64 if fmt.bits == 64 else 1  # float64 would lose a nudge of its own ULP

    def nudge(x: Tensor, seed: int) -> Tensor:
        wide = x if x.is_complex() else x.double()
        return wide * (1 + gain * fmt.epsilon / 3 * noise_like(x, seed).sign() * (1 + seed / 4))

    def run(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step is not suspect:
            return run_wide(step, args, kwargs)
        if not before:
            return nudge(run_wide(step, args, kwargs), 0)
        refs = iter(enumerate(step.operands))

        def operand(x: Tensor) -> Tensor:
            seed, ref = next(refs)
            return nudge(x, 2 * seed) if ref in rounded else x

        return run_wide(step, *substitute((args, kwargs), Tensor, operand))

    nudged = trace.replay(run)
    return 0.0 if nudged is None else trace.sample.reach(nudged, trace.wide) / gain


@detector(Tier.PATTERN, rank=10)
def in_raw_moments(case: CaseFile) -> str | None:
    """The error that multiplying out a squared difference makes, as E[x²] − E[x]² does."""
    sample, fmt, (ratio, step) = case.sample, case.format, case.census.offset
    if fmt is None or step is None or ratio < 16 or not case.may_be_rounding():
        return None
    # A variance that comes out negative has no root, and one that comes out zero no inverse.
    errors = sample.relative.masked_fill(sample.mismatch, 1.0).clamp(max=1.0)
    error = float(errors.quantile(0.9) if share(sample.bad) > 0.2 else errors[sample.bad].median())
    losses = (ratio * eps for eps in (fmt.epsilon, min(fmt.epsilon, 2.0**-23)))
    if not any(min(loss, 1) / 30 <= error <= 30 * loss for loss in losses):
        return None
    if _is_a_shift(case) or _stays_when_centred(case, max(error / 4, fmt.epsilon)):
        return None
    return (
        f"the data's square is {ratio:.2g} times that of its differences, and the errors are the "
        f"size that E[x²] − E[x]² would make in {step.name}"
    )


def _is_a_shift(case: CaseFile) -> bool:
    """A wrong variance scales normalised values. A wrong mean moves the small ones as far."""
    sample = case.sample
    if sample.mismatch.any() or not any(x.shape == case.shape for x in case.leaves.values()):
        return False
    by_size = sample.error.abs()[sample.truth.abs().argsort()]
    count = len(by_size) // 4
    return count >= 16 and bool(by_size[:count].mean() > by_size[-count:].mean() / 2)


@detector(Tier.PATTERN, rank=20)
def before_a_cutoff(case: CaseFile) -> str | None:
    """Small outputs lose their digits one by one on the way to zero, far above any underflow."""
    if case.format is None or (cutoff := case.cutoff) is None or not cutoff.is_gradual:
        return None
    if cutoff.size < 64 * case.format.smallest_subnormal or not case.is_right(
        case.on_ordinary_values
    ):
        return None
    return (
        f"it gives zero for true values under {cutoff.size:.2g} and has no correct digit just "
        "above, yet is right for large ones, as a difference of nearly equal values is"
    )


def _stays_when_centred(case: CaseFile, error: float) -> bool:
    if not any(map(_is_offset, case.leaves.values())):
        return False
    centred = case.on_other_values(lambda x: x - x.mean() if _is_offset(x) else x)
    return centred is not None and not (centred.finite.all() and centred.usual_error <= error)


def _is_offset(x: Tensor) -> bool:
    return x.numel() >= 16 and bool(x.double().mean().abs() > 3 * x.double().std() > 0)


@detector(Tier.PATTERN, rank=50)
def on_a_coarse_grid(case: CaseFile) -> str | None:
    """Small outputs that are all multiples of the ULP of a much larger number."""
    sample, fmt = case.sample, case.format
    if fmt is None or case.census.quantizes:
        return None
    # A factor of x, as in x·(1 + erf), hides the grid until it is divided out.
    for divisor in (torch.ones_like(sample.truth), *case.arguments[:1]):
        usable = sample.bad & sample.finite & (divisor != 0)
        if spacing := _spacing(sample[usable], divisor[usable], fmt):
            what = "" if divisor.eq(1).all() else ", divided by the input,"
            return (
                f"the wrong outputs{what} are multiples of {spacing:.3g}, as a difference of "
                f"{fmt.name} values near {spacing / fmt.epsilon:.3g} would be"
            )
    return None


def _spacing(bad: Elements, divisor: Tensor, fmt: Format) -> float | None:
    values, errors = bad.actual / divisor, (bad.error / divisor).abs()
    if len(values.unique()) < 3:
        return None
    largest = float(errors.max())
    for exponent in range(math.frexp(largest)[1] + 2, math.frexp(largest)[1] - 2, -1):
        steps = values / 2.0**exponent
        coarse = steps.abs() * fmt.epsilon < 1 / 16
        on_grid = (steps - steps.round()).abs() <= 2 * fmt.epsilon * steps.abs()
        normal = 2.0**exponent > 4 * fmt.smallest_subnormal
        # A fixed-point format has such a grid too, but spoils the large values as well.
        if (
            normal
            and share(coarse) >= 0.5
            and on_grid[coarse].all()
            and _is_near_one(exponent, fmt)
        ):
            return 2.0**exponent
    return None


def _is_near_one(exponent: int, fmt: Format) -> bool:
    return 2.0**-4 <= 2.0**exponent / fmt.epsilon <= 2.0**4


@detector(Tier.PATTERN, rank=120)
def by_its_size(case: CaseFile) -> str | None:
    """An elementary function with the absolute error of a value near 1, where it is far smaller."""
    sample, fmt = case.sample, case.format
    if (
        fmt is None
        or not case.arguments
        or case.census.functions <= {"sqrt"}
        or case.census.quantizes
    ):
        return None
    bad = sample.bad & sample.finite
    if not bad.any() or not case.may_be_rounding():
        return None
    operand = torch.stack(case.arguments).abs().amax(0).clamp(min=1.0)
    worst = float((sample.error.abs() / operand)[bad].max())
    small = share(sample.truth[bad].abs() < operand[bad] / 4) == 1
    for eps in {fmt.epsilon, min(fmt.epsilon, format_of(torch.float32).epsilon)}:
        if small and eps / 32 <= worst <= 4 * eps:
            return (
                f"only small outputs are wrong, by up to {float(sample.error[bad].abs().max()):.2g}"
                ", which is the rounding of a value near 1 that they could be the difference of"
            )
    return None
