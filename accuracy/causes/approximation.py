"""An elementary function is replaced by a cheaper one that is close to it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import Elements, rms, share
from accuracy.causes.emulation import Census, Emulator
from accuracy.causes.tracing import KernelTrace
from accuracy.floats import format_of
from accuracy.oracle.enclosures import functions
from accuracy.oracle.enclosures.arithmetic import Function

# The usual stand-ins for the normal distribution function, as the argument of a sigmoid.
_GELUS = {
    "tanh": lambda x: 2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3),
    "sigmoid": lambda x: 1.702 * x,
}
# Beyond this share of a typical value, a function is another function.
_LARGEST = 0.15


class _CheapGelu(Emulator):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.logit = _GELUS[kind]

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if function is functions.ERF:
            return torch.tanh(self.logit(operands[0] * 2**0.5) / 2)
        if function is functions.ERFC:
            return 2 * torch.sigmoid(-self.logit(operands[0] * 2**0.5))
        return super().apply(function, *operands)


class _ExactGelu(Emulator):
    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in kwargs.items() if name != "approximate"}


@detector(Tier.EMULATED, rank=100)
def reproduced(case: CaseFile) -> Reproduction | None:
    sample = case.sample
    # Far out in the tail, every way of getting it wrong gives zero.
    if share(sample.actual[sample.bad] == 0) > 0.9:
        return None
    if any(step.kwargs.get("approximate") == "tanh" for step in case.steps):
        text = "the result with the erf form of GELU, where fn has the tanh form"
        return case.best([(text, case.emulate(_ExactGelu()))])
    if "erf" not in case.census.functions:
        return None
    return case.best(
        (f"the result with the {kind} approximation of GELU", case.emulate(_CheapGelu(kind)))
        for kind in _GELUS
    )


@detector(Tier.TRACED, rank=30)
def from_an_estimate(case: CaseFile) -> str | None:
    """A narrow first guess and too few Newton steps, which leave an error of one sign."""
    sample = case.sample
    if not (case.census.functions or case.census.divides) or case.format is None:
        return None
    outward = share((sample.error * sample.truth > 0)[sample.bad])
    if 0.03 < outward < 0.97 or len(sample.distinct) < 16:
        return None
    if (trace := case.trace) is None or not trace.formula_is_right:
        return None
    inexact = (step.outputs[0].dtype for step in trace.steps if not step.outputs[0].is_discrete)
    guess = min(map(format_of, inexact), key=lambda fmt: fmt.precision, default=case.format)
    largest = float(sample.relative.max())
    if guess.precision >= case.format.precision or largest > guess.epsilon / 16:
        return None
    return (
        f"the kernel refines an estimate in {guess.name}, and stops at an error of up to "
        f"{largest:.2g} of a typical value, always on the same side"
    )


def _functions_of(trace: KernelTrace) -> set[str]:
    census = Census()
    census.run(trace.program, trace.place, {}, free=False)
    return census.functions


@detector(Tier.PATTERN, rank=140)
def by_its_steps(case: CaseFile) -> str | None:
    """A kernel that stays close to the truth without calling the function that `fn` calls."""
    needed, relative = case.census.functions, case.sample.relative
    if case.subject is None or not (needed or case.census.divides) or (trace := case.trace) is None:
        return None
    if share(case.sample.finite[case.sample.bad]) < 0.1:  # a NaN is close to nothing
        return None
    if trace.formula_is_right or len(trace.steps) > 2000 or case.census.quantizes:
        return None
    used, largest = _functions_of(trace), float(relative.max())
    # A series is close where it converges, whatever it does further out.
    series = needed and not used and share(relative < 0.01) >= 0.5
    if largest > _LARGEST and not series:
        return None
    size = f"its error of up to {largest:.2g} of a typical value remains in float64"
    # A larger kernel that calls every function and also rounds by hand is narrowing its operands.
    if trace.works_on_bits and (case.is_elementwise or needed - used or not needed):
        return f"the kernel works on rounded values or on their bits, and {size}"
    if missing := sorted(needed - used):
        return f"the kernel never computes {' or '.join(missing)}, and {size}"
    return None


def _is_a_scaling(sample: Elements) -> bool:
    """A wrong count, epsilon or denominator makes a smooth error too, in step with the value."""
    error, truth = sample.error[sample.finite], sample.truth[sample.finite]
    return abs(float(torch.cosine_similarity(error / rms(error), truth / rms(truth), 0))) > 0.9


def _scales_each_row(case: CaseFile) -> bool:
    """A factor for each row is its sum's fault, and not that of a function of each element."""
    whole = case.whole
    if case.is_complex or len(case.shape) < 2 or case.shape[-1] < 8:
        return False
    ratios = (whole.error / whole.truth).nan_to_num(0, 0, 0).view(case.shape)
    return rms(ratios - ratios.mean(-1, keepdim=True)) < 0.1 * rms(ratios)


@detector(Tier.PATTERN, rank=160)
def by_its_shape(case: CaseFile) -> str | None:
    """A small error that varies smoothly, in a function that has no exact formula."""
    sample, census = case.sample, case.census
    if case.format is None or not case.may_be_formula():
        return None
    if case.subject is not None and not (census.functions or census.divides):
        return None
    # In a larger program, any term, count or mask that is slightly off errs as smoothly.
    if case.subject is not None and (not case.is_elementwise or census.quantizes):
        return None
    if census.functions <= {"sqrt"} and not case.is_one_operator:
        return None
    if not case.is_elementwise and (len(sample.distinct) < 16 or _is_a_scaling(sample)):
        return None
    if not case.is_elementwise and _scales_each_row(case):
        return None
    largest = float(sample.relative.max())
    if largest > (_LARGEST if case.is_elementwise else 0.03) or sample.mismatch.any():
        return None
    if not case.is_elementwise and largest < 4 * max(case.format.epsilon, 2.0**-23):
        return None  # a rounded constant or statistic makes a smooth error too
    if largest < case.format.epsilon:
        return None  # the rounding of a larger value, which small changes do not alter
    if not (case.is_systematic or not case.may_be_rounding()):
        return None
    return (
        f"the error is small (up to {largest:.2g} of a typical value) and nearly the same for "
        "neighbouring values, unlike rounding"
    )
