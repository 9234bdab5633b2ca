"""Finding the one constant of a program that, given another value, reproduces an output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from accuracy.causes.case import Case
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


def wrong_constant(case: Case) -> Misfit | None:
    """The best single change to a constant, if it reproduces the output."""
    constants = [
        (place, value, step)
        for place, (value, step) in enumerate(case.census.constants)
        if value and math.isfinite(value)
    ]
    best: Misfit | None = None
    for place, value, step in constants[: min(24, max(1, case.runs_allowed // 6))]:
        for found in _trial_values(case, place, value):
            emulated = case.emulate(_Replacing(place, found))
            if emulated is None or not (fit := case.sample.fit(emulated)).holds:
                continue
            if best is None or fit.left < best.fit.left / 2:
                best = Misfit(step, value, found, fit)
    return best


def wrong_factor(case: Case) -> Misfit | None:
    """The first inner step whose result, times some factor, leaves only rounding unexplained."""
    inner = [step for step in case.steps if not step.moves][:-1]
    for step in inner if len(inner) <= min(12, case.runs_allowed // 6) else ():
        factor = _solve(case, partial(_Scaling, step), 1.0)
        emulated = case.emulate(_Scaling(step, factor)) if 1e-3 < abs(factor) < 1e3 else None
        fit = None if emulated is None else case.sample.fit(emulated)
        if fit and fit.holds and fit.complete:
            return Misfit(step, 1.0, factor, fit)
    return None


def _trial_values(case: Case, place: int, value: float) -> list[float]:
    """Round values first, so that they win a tie."""
    neighbours = [value - 1, value + 1] if value == round(value) and value > 2 else []
    if len(case.sample.distinct) < 4:  # a free parameter would fit anything
        return neighbours
    found = _solve(case, partial(_Replacing, place), value)
    if found == value or not math.isfinite(found):
        return neighbours
    zero = [0.0] if abs(found) < abs(value) / 20 else []
    return [*neighbours, *zero, *(float(f"{found:.{digits}g}") for digits in (1, 3)), found]


def _solve(case: Case, fault: Callable[[float], Emulator], value: float) -> float:
    """Gauss-Newton, which gives up when a step removes little of the error."""
    sample, current, left = case.sample, value, math.inf
    for _ in range(_ITERATIONS):
        nudge = 1e-4 * max(abs(current), abs(value))
        base, nudged = (case.emulate(fault(x)) for x in (current, current + nudge))
        if base is None or nudged is None:
            break
        before, left = left, sample.fit(base).left
        if left > 0.95 * before or left < 1e-6:
            break
        current += least_squares(sample, base, (nudged - base) / nudge)
    return current
