"""An intermediate value overflows, though the result would fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import counted, share
from accuracy.causes.emulation import Change, EachPrimitive, EachStep, Emulator, describe_step
from accuracy.floats import Format, format_of
from accuracy.oracle.enclosures import functions
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.program import Step, collect
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.truth.rerun import run_wide

# An exponential may overflow for one sign alone.
_SIDES: tuple[Change, ...] = (torch.positive, torch.negative, torch.abs)
_FINER = (16, 4, 2, 1.4, 1.2, 1.1, 1.05, 1.02, 1.01)
#: In a longer program some large value reaches every output, so losing them all shows nothing.
_MOST_STEPS = 40


def _is_drastic(case: CaseFile) -> bool:
    """An infinity on the way leaves an infinity, a NaN or a value unrelated to the truth."""
    sample = case.sample
    lost = ~sample.actual.isfinite() | (sample.error.abs() >= sample.truth.abs() / 2)
    return case.format is not None and share((lost & sample.rounded.isfinite())[sample.bad]) >= 0.3


def _overflowing(fmt: Format) -> Change:
    return lambda x: torch.where(x.abs() > fmt.largest, x * math.inf, x)


@detector(Tier.EMULATED, rank=80)
def reproduced(case: CaseFile) -> Reproduction | None:
    if case.subject is None or case.format is None or not _is_drastic(case):
        return None
    peak, step = case.census.peak
    for fmt in dict.fromkeys((case.format, format_of(torch.float32), format_of(torch.float16))):
        # Where its own format overflows too, the result says nothing of a narrower one.
        if step is None or peak <= fmt.largest or fmt.largest < case.format.largest < peak:
            continue
        text = (
            f"the result when values beyond the range of {fmt.name} become infinite; "
            f"{describe_step(step)} reaches {peak:.3g}"
        )
        faults = (EachStep(_overflowing(fmt)), EachPrimitive(_overflowing(fmt)))
        # Any fault that makes NaNs matches roughly, so a format that is only a guess needs more.
        guess = fmt.largest < case.format.largest and fmt.bits == 16
        if guess and not case.sample.actual.nan_to_num(0.0, 0.0, 0.0).any():
            continue
        if found := case.best(
            ((text, case.emulate(fault)) for fault in faults), most_left=1e-5 if guess else 1.0
        ):
            return found
    return None


@detector(Tier.DIRECT, rank=20)
def of_both_signs(case: CaseFile) -> str | None:
    """NaN in place of an overflow, as a sum of two opposite infinities gives."""
    sample, fmt = case.sample, case.format
    spoilt = sample.actual.isnan() & sample.truth.isfinite() & sample.rounded.isinf()
    if fmt is None or case.subject is None or not spoilt.any() or not case.census.sums:
        return None
    if not sample.mismatch[sample.bad].all() or not _are_finite(list(case.leaves.values())):
        return None
    return (
        f"{_described(case, spoilt, 'NaN')} where finite inputs give a sum beyond the range of "
        f"{fmt.name}, as happens when terms of both signs overflow"
    )


@detector(Tier.DIRECT, rank=90)
def behind_zeros(case: CaseFile) -> str | None:
    """Zeros from dividing by an infinity, which flushing would give just as well."""
    sample = case.sample
    found = reproduced(case) if (sample.actual[sample.bad] == 0).all() else None
    return found.sentence if found and found.fit.exact else None


@detector(Tier.TRACED, rank=10)
def in_a_step(case: CaseFile) -> str | None:
    """A step of the kernel itself leaves the range of its dtype, on the way to a wrong output."""
    if not _is_drastic(case) or (trace := case.trace) is None:
        return None
    found: dict[Step, tuple[str, Tensor]] = {}
    last = trace.makers.get(trace.program.outputs[case.place])
    overflows_anyway = bool(case.sample.rounded.isinf().any())

    def run(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, ref = run_wide(step, args, kwargs), step.outputs[0]
        if len(found) == 8 or ref.is_discrete or not isinstance(result, Tensor):
            return result
        if not step.operands or (overflows_anyway and trace.makers.get(ref) is last):
            return result
        fmt, size = format_of(ref.dtype), result.abs()
        if (beyond := size.isfinite() & (size > fmt.largest)).any():
            peak = float(size[beyond].max())
            found[step] = f"reaches {peak:.3g}, beyond the range of {fmt.name}", beyond
        elif size.isinf().any() and not has_trait(step, Trait.POLE) and _are_finite((args, kwargs)):
            found[step] = f"overflows {fmt.name}", size.isinf()
        return result

    def marking(suspect: Step, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run_wide(step, args, kwargs)
        return result.masked_fill(found[step][1], math.nan) if step is suspect else result

    trace.replay(run)
    for step, (text, _) in found.items():
        marked = trace.replay(partial(marking, step))
        if marked is not None and share(marked.isnan()[case.sample.bad]) >= 0.3:
            return f"{describe_step(step)} {text}, though the true result is finite"
    return None


def _are_finite(arguments: Any) -> bool:
    return all(torch.as_tensor(x).isfinite().all() for x in collect(arguments, Tensor | float))


class _Marking(Emulator):
    """Turns the values of one kind that lie beyond a limit into NaN, to see what they reach."""

    def __init__(self, kind: str, side: Change, limit: float) -> None:
        super().__init__()
        self.kind, self.side, self.limit = kind, side, limit

    def mark(self, kind: str, x: Tensor) -> Tensor:
        if kind != self.kind:
            return x
        return x.masked_fill(x.isfinite() & (self.side(x) >= self.limit), math.nan)

    def exact(self, tensor: Tensor) -> Tensor:
        return self.mark("an input", tensor.double())

    def computed(self, x: Tensor) -> Tensor:
        return self.mark("a value on the way", x)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        return self.mark("a product", a @ b)

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if function is functions.TANH:  # which is built from exp(2x)
            return self.mark("an exponent", 2 * operands[0]).div(2).tanh()
        if function in (functions.EXP, functions.EXPM1):
            return super().apply(function, self.mark("an exponent", operands[0]))
        return super().apply(function, *operands)


def _routes(case: CaseFile, fmt: Format) -> Iterator[tuple[str, float, str]]:
    """The kinds of value that the usual formulas overflow on, from what size, and how."""
    yield "a value on the way", fmt.largest, "which is beyond that range"
    if "exp" in case.census.functions:
        for kind in ("an input", "a product", "an exponent"):
            yield kind, 0.9 * math.log(fmt.largest), "whose exponential leaves that range"
    yield "an input", math.sqrt(fmt.largest / 2), "whose square leaves that range"
    yield "a value on the way", fmt.largest / 16, "which leaves that range if it is scaled late"


@detector(Tier.PATTERN, rank=30)
def by_its_inputs(case: CaseFile) -> str | None:
    """The outputs are lost just where a value reaches them that the usual formulas overflow on."""
    sample, fmt = case.sample, case.format
    if fmt is None or not _is_drastic(case):
        return None
    lost = sample.bad & sample.rounded.isfinite() & ~sample.actual.isfinite()
    if case.subject is None:
        return _by_its_outputs(case, lost, math.log(fmt.largest) / 2)
    what, mask = ("NaN or infinite", lost) if lost.any() else ("zero", sample.bad & sample.blank)
    if not mask.any() or not (lost.any() or case.census.peak[0] > fmt.largest):
        return None
    if mask.all() and len(case.subject.whole.steps) > _MOST_STEPS:
        return None
    spoilt, known = sample.bad | (sample.actual == 0), sample.truth.isfinite()

    def reached(kind: str, side: Change, limit: float) -> Tensor | None:
        """The outputs that such values reach, if the lost ones are among them."""
        marked = case.run(_Marking(kind, side, limit))
        return None if marked is None or share(marked.isnan()[mask]) < 0.95 else marked.isnan()

    for (kind, least, how), side in product(_routes(case, fmt), _SIDES):
        limit, hit = least, reached(kind, side, least)
        if hit is None:
            continue
        for factor in _FINER:  # the kernel's own limit may be higher
            if (fewer := reached(kind, side, limit * factor)) is not None:
                limit, hit = limit * factor, fewer
        if share(spoilt[hit & known]) >= 0.7:
            return (
                f"{_described(case, mask, what)} where the truth fits {fmt.name}: those that "
                f"depend on {kind} of size {limit:.3g} or more, {how}"
            )
    # The logarithm of an exponential that has overflowed, or underflowed.
    logarithm = {"exp", "log"} <= case.census.functions
    return _by_its_outputs(case, lost, 0.9 * math.log(fmt.largest)) if logarithm else None


def _by_its_outputs(case: CaseFile, lost: Tensor, least: float) -> str | None:
    """Infinities of the right sign for just the largest values, which are `least` or more."""
    sample = case.sample
    if not lost.any() or not (sample.actual[lost] == sample.truth[lost].sign() * math.inf).all():
        return None
    smallest = float(sample.truth[lost].abs().min())
    if smallest < least or (sample.truth[sample.finite].abs() > 1.01 * smallest).any():
        return None
    return f"{_described(case, lost, 'infinite')}: those whose true value is {smallest:.3g} or more"


def _described(case: CaseFile, mask: Tensor, what: str) -> str:
    count, sampled = int(mask.sum()), len(case.sample) < len(case.whole)
    outputs = counted(count, len(mask), "sampled outputs" if sampled else "outputs")
    return f"{outputs} {'is' if count == 1 else 'are'} {what}"
