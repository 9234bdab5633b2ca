"""Operators that make a tensor from scalars."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.special import BESSEL_I0
from accuracy.oracle.rules.table import aten, pointwise, rule
from accuracy.oracle.rules.values import Value


@pointwise(aten.full)
def full(math: Math, size: list[int], fill: Any) -> Any:
    return (
        torch.full((), fill, dtype=math.step.outputs[0].dtype, device=math.arithmetic.device)
        if math.step.outputs[0].is_discrete
        else fill
    )


def _counting(math: Math) -> Value:
    return math.lift(torch.arange(math.step.outputs[0].shape.numel()))


@rule(aten.arange.default)
def arange(math: Math, end: Any) -> Value:
    return _counting(math)


@rule(aten.arange.start, aten.arange.start_step, aten.range)
def arange_from(math: Math, start: Value, end: Any, step: Value | None = None) -> Value:
    return start + (_counting(math) if step is None else _counting(math) * step)


@rule(aten.linspace)
def linspace(math: Math, start: Value, end: Value, steps: int) -> Value:
    if steps < 2:
        return start
    inner = start + (end - start) * _counting(math) / (steps - 1)
    return math.where(torch.arange(steps) == steps - 1, end, inner)


@rule(aten.logspace)
def logspace(math: Math, start: Value, end: Value, steps: int, base: Value) -> Value:
    return base ** linspace(math, start, end, steps)


@rule(aten.eye)
def eye(math: Math, *sizes: int) -> Tensor:
    return torch.eye(*sizes)


def _phase(math: Math, length: int, periodic: bool) -> Value:
    """From 0 at a window's start to 1 at its end. A window of one point is its middle."""
    return _counting(math) / (length - (not periodic)) if length > 1 else math.lift(0.5)


def _cosines(math: Math, length: int, periodic: bool, *weights: Any) -> Value:
    angle, total = 2 * math.pi * _phase(math, length, periodic), math.lift(weights[0])
    for order, weight in enumerate(weights[1:], 1):
        total = total + (-1) ** order * math.lift(weight) * math.cos(order * angle)
    return total if length > 1 else math.lift(1.0)


@rule(aten.hann_window)
def hann(math: Math, length: int, periodic: bool = True) -> Value:
    return _cosines(math, length, periodic, 0.5, 0.5)


@rule(aten.hamming_window)
def hamming(
    math: Math,
    length: int,
    periodic: bool = True,
    alpha: Any = Fraction("0.54"),
    beta: Any = Fraction("0.46"),
) -> Value:
    return _cosines(math, length, periodic, alpha, beta)


@rule(aten.blackman_window)
def blackman(math: Math, length: int, periodic: bool = True) -> Value:
    return _cosines(math, length, periodic, Fraction("0.42"), 0.5, Fraction("0.08"))


@rule(aten.bartlett_window)
def bartlett(math: Math, length: int, periodic: bool = True) -> Value:
    return 1 - abs(2 * _phase(math, length, periodic) - 1)


@rule(aten.kaiser_window)
def kaiser(math: Math, length: int, periodic: bool = True, beta: float = 12.0) -> Value:
    offset = 2 * _phase(math, length, periodic) - 1
    return math.apply(BESSEL_I0, beta * math.sqrt(1 - offset * offset)) / math.apply(
        BESSEL_I0, beta
    )
