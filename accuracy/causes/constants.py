"""Finding the one constant of a program that, given another value, reproduces an output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from accuracy.causes.case import CaseFile
from accuracy.causes.elements import Elements, Fit
from accuracy.causes.emulation import Emulator
from accuracy.oracle.program import Step

_ITERATIONS = 8


@dataclass(frozen=True)
class Misfit:
    """A constant of `step` that should be `value`, and acts as `found`."""

    step: Step
    value: float
    found: float
    fit: Fit

    @property
    def change(self) -> tuple[str, str]:
        """The two values, with enough digits to differ."""
        pairs = ((f"{self.value:.{d}g}", f"{self.found:.{d}g}") for d in range(4, 18))
        return next(pair for pair in pairs if pair[0] != pair[1])


class _Replacing(Emulator):
    def __init__(self, place: int, value: float) -> None:
        super().__init__()
        self.place, self.value = place, value

    def constant(self, place: int, value: float) -> float:
        return self.value if place == self.place else value


class _Scaling(Emulator):
    def __init__(self, scaled: Step, factor: float) -> None:
        super().__init__()
        self.scaled, self.factor = scaled, factor

    def finished(self, x: Tensor) -> Tensor:
        return x * self.factor if self.step is self.scaled else x


def least_squares(sample: Elements, base: Tensor, slope: Tensor) -> float:
    """The multiple of `slope` that brings `base` nearest to the actual values."""
    missing, slope = (sample.actual - base) / sample.unit, slope / sample.unit
    usable = missing.isfinite() & slope.isfinite()
    missing, slope = missing[usable], slope[usable]
    if not slope.any():
        return 0.0
    largest = slope.abs().max()
    return float(torch.dot(missing, slope / largest) / (slope / largest).square().sum() / largest)


def wrong_constants(case: CaseFile) -> list[Misfit]:
    """The changes to a single constant that leave only rounding, best first.

    There are several where the output cannot tell them apart.
    """
    constants = [
        (place, value, step)
        for place, (value, step) in enumerate(case.census.constants)
        if value and math.isfinite(value)
    ]
    misfits = []
    for place, value, step in constants[: min(24, max(1, case.runs_allowed // 6))]:
        fault, best = partial(_Replacing, place), None
        for found in _trial_values(case, place, value):
            fit = _singled_out(case, fault, value, found)
            if fit and (best is None or fit.left < best.fit.left / 2):
                best = Misfit(step, value, found, fit)
        misfits += [best] if best else []
    misfits.sort(key=lambda misfit: misfit.fit.left)
    return [misfit for misfit in misfits if misfit.fit.left <= 2 * misfits[0].fit.left]


def _singled_out(
    case: CaseFile, fault: Callable[[float], Emulator], value: float, found: float
) -> Fit | None:
    """The fit of `found`, unless it leaves an error or twice the change does as well."""
    emulated = case.emulate(fault(found))
    if emulated is None or not (fit := case.sample.fit(emulated)).holds or not fit.complete:
        return None
    further = case.emulate(fault(2 * found - value))
    return fit if further is not None and case.sample.fit(further).left > 2 * fit.left else None


def wrong_factor(case: CaseFile) -> Misfit | None:
    """The first inner step whose result, times some factor, leaves only rounding unexplained."""
    inner = [step for step in case.steps if not step.moves][:-1]
    for step in inner if len(inner) <= min(12, case.runs_allowed // 6) else ():
        factor = _solve(case, partial(_Scaling, step), 1.0)
        if not 1e-3 < abs(factor) < 1e3:
            continue
        if fit := _singled_out(case, partial(_Scaling, step), 1.0, factor):
            return Misfit(step, 1.0, factor, fit)
    return None


def _trial_values(case: CaseFile, place: int, value: float) -> list[float]:
    """Round values first, so that they win a tie."""
    neighbours = [value - 1, value + 1] if value == round(value) and value > 2 else []
    if len(case.sample.distinct) < 4:  # a free parameter would fit anything
        return neighbours
    found = _solve(case, partial(_Replacing, place), value)
    if found == value or not math.isfinite(found):
        return neighbours
    zero = [0.0] if abs(found) < abs(value) / 20 else []
    return [*neighbours, *zero, *(float(f"{found:.{digits}g}") for digits in (1, 3)), found]


def _solve(case: CaseFile, fault: Callable[[float], Emulator], value: float) -> float:
    """Gauss-Newton, which gives up when a step removes little of the error."""
    sample, current, left = case.sample, value, math.inf
    for _ in range(_ITERATIONS):
        nudge = 1e-4 * max(abs(current), abs(value))
        base, nudged = (case.emulate(fault(x)) for x in (current, current + nudge))
        if base is None or nudged is None:
            break
        before, left = left, sample.fit(base).left
        if left >= 0.95 * before:
            break
        current += least_squares(sample, base, (nudged - base) / nudge)
    return current
