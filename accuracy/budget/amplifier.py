"""Finding the step of an unstable formula that blows up the roundings before it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.budget.arithmetic import components
from accuracy.budget.noisy import HARMLESS, NONE, UNIFORM, finite, rounding
from accuracy.budget.setting import Setting
from accuracy.budget.steps import Operands
from accuracy.floats import format_of
from accuracy.oracle.enclosures.functions import DIVIDE, POW, SQRT
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of
from accuracy.oracle.rules.values import Value

#: A step is unstable if it costs more than four bits.
UNSTABLE = 16.0
#: What is left of a cancellation is under this share of its operands.
_NOISE = 1 / UNSTABLE
#: Under this share it is a zero, as far as float64 can show one.
_NOTHING = 2.0**-30


@dataclass(frozen=True)
class Amplifier:
    step: Step
    #: How many times the relative error grows in it. At most 1/ε, which is every digit.
    factor: float
    #: If it does so by cancelling, and leaves little but the roundings of its operands: the size
    #: up to which a result is such noise. A larger one has been divided or solved for since.
    noise: float = 0.0


def roundings_lost(x: Value, ref: Ref, *, underflow: bool = False) -> Tensor:
    """Each element's deviation, in roundings of that element. The digits that a subnormal lacks
    count as lost only with `underflow`."""
    fmt, parts = format_of(ref.dtype), components(x)
    size, deviation = (
        torch.stack([getattr(part, name).abs().expand(ref.shape) for part in parts]).amax(0)
        for name in ("value", "deviation")
    )
    unit = size * (fmt.epsilon * UNIFORM) if underflow else rounding(size, fmt)
    return (deviation / unit).nan_to_num(0, math.inf).clamp(1, 1 / fmt.epsilon)


def typical(x: Tensor, mask: Tensor | None) -> float:
    """The median over the mask if it fits, and else the upper quartile."""
    chosen, share = (
        (x[mask.to(x.device)], 0.5) if mask is not None and mask.shape == x.shape else (x, 0.75)
    )
    count = chosen.numel()
    return float(chosen.flatten().kthvalue(int(count * share) + 1).values) if count else 1.0


class AmplifierSearch:
    """Watches the steps, and keeps the one that amplifies most."""

    def __init__(self, mask: Tensor | None) -> None:
        self.mask = mask
        self.found: Amplifier | None = None
        #: That of the terms that the step found has combined.
        self.size = 0.0

    def __call__(
        self, step: Step, operands: Operands, results: list[Any], setting: Setting
    ) -> None:
        ref, result = step.outputs[0], results[0]
        if step.moves or not isinstance(result, Value) or not ref.shape.numel():
            return
        if self.found and _bends(step, setting):  # after that, only a true zero is still noise
            noise = min(self.found.noise, self.size * _NOTHING)
            self.found = replace(self.found, noise=noise)
        before = NONE + 1
        for operand, x in operands.items():
            if isinstance(x, Value) and operand.shape.numel():
                # A wider result shows a narrow operand's roundings, and does not magnify them.
                widening = format_of(operand.dtype).epsilon / format_of(ref.dtype).epsilon
                lost = roundings_lost(x, operand, underflow=True) * max(widening, 1)
                before = before.maximum(lost if step.pointwise else lost.median())
        # A long sum gathers roundings without any cancellation.
        gathered = (
            math.sqrt(max(setting.longest_sum / 3, 1)) if format_of(ref.dtype).bits > 16 else 1
        )
        after = roundings_lost(result, ref)
        factor = typical(after / before / gathered, self.mask)
        if factor > (self.found.factor if self.found else UNSTABLE):
            relative = typical(after, self.mask) * format_of(ref.dtype).epsilon * UNIFORM
            cancels = setting.subtracts and relative >= HARMLESS
            # However large its operands, a sine or a normalised value is noise only if it is small.
            is_scaled = has_trait(step, Trait.NORMALISES) or any(
                f.curvature for f in setting.inexact
            )
            self.size = 1.0 if is_scaled else _largest(operands) * math.sqrt(setting.longest_sum)
            self.found = Amplifier(step, factor, self.size * _NOISE * cancels)


def _bends(step: Step, setting: Setting) -> bool:
    """Whether it may make ordinary numbers of noise, as the exponential of a shifted score does."""
    curves = (not f.rational and f not in (SQRT, POW) for f in setting.inexact)
    divides = DIVIDE in setting.inexact and step.pointwise and step.operands[-1].whole_shape
    by_number = divides and isinstance(arguments_of(step).get("other"), int | float)
    return has_trait(step, Trait.NORMALISES) or any(curves) or bool(divides and not by_number)


def _largest(operands: Operands) -> float:
    values = (x for x in operands.values() if isinstance(x, Value) and x.shape.numel())
    parts = (part.value for x in values for part in components(x))
    return max((float(finite(part).abs().amax()) for part in parts), default=0.0)
