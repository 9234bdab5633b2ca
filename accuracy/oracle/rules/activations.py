"""Activation functions. Each is written in a form that does not cancel in its tails."""

from __future__ import annotations

from fractions import Fraction
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.algebraic import scaled
from accuracy.oracle.rules.axes import along
from accuracy.oracle.rules.comparisons import threshold
from accuracy.oracle.rules.table import aten, formulas, pointwise, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Operand, Value

_GELU_CUBIC = Fraction("0.044715")
_VANISHES = {-inf: -0.0}

formulas(
    {
        aten.relu: lambda math, x: math.maximum(x, 0.0),
        aten.hardtanh: Math.clamp,
        aten.hardsigmoid: lambda math, x: math.clamp(x + 3, 0.0, 6.0) / 6,
        aten.leaky_relu: lambda math, x, slope: math.where(x > 0, x, x * slope),
        aten._prelu_kernel: lambda math, x, slope: math.where(x > 0, x, x * slope),
        aten.sigmoid_backward: lambda math, gradient, y: gradient * (y * (1 - y)).conj(),
        aten.tanh_backward: lambda math, gradient, y: gradient * ((1 - y) * (1 + y)).conj(),
    }
)


@pointwise(torch.special.ndtr)
def ndtr(math: Math, input: Value) -> Value:
    return math.erfc(-input / math.sqrt(2.0)) / 2


def _gelu_argument(math: Math, x: Value) -> Value:
    """Twice what the tanh form takes the tanh of: (1 + tanh u) / 2 is the sigmoid of 2u."""
    return math.sqrt(8 / math.pi) * x * (1 + math.lift(_GELU_CUBIC) * (x * x))


@pointwise(aten.gelu, limits=_VANISHES)
def gelu(math: Math, x: Value, approximate: str = "none") -> Value:
    return x * (math.sigmoid(_gelu_argument(math, x)) if approximate == "tanh" else ndtr(math, x))


@pointwise(aten.gelu_backward)
def gelu_backward(math: Math, gradient: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        u = _gelu_argument(math, x)
        rate = math.sqrt(8 / math.pi) * (1 + math.lift(3 * _GELU_CUBIC) * (x * x))
        slope = math.sigmoid(u) * (1 + x * rate * math.sigmoid(-u))
    else:
        slope = ndtr(math, x) + x * math.exp(-(x * x) / 2) / math.sqrt(2 * math.pi)
    return gradient * math.with_limits(slope, x, {inf: 1.0, **_VANISHES})


@pointwise(aten.elu_backward)
def elu_backward(
    math: Math, gradient: Value, alpha: Value, scale: Value, rate: Value, is_result: bool, x: Value
) -> Value:
    curve = x + alpha * scale if is_result else alpha * scale * math.exp(x * rate)
    return gradient * math.where(x <= 0, rate * curve, scale)


@pointwise(aten.silu, limits=_VANISHES)
def silu(math: Math, x: Value) -> Value:
    return x / (1 + math.exp(-x))


@pointwise(aten.silu_backward)
def silu_backward(math: Math, gradient: Value, x: Value) -> Value:
    slope = math.sigmoid(x) * (1 + x * math.sigmoid(-x))
    return gradient * math.with_limits(slope, x, {inf: 1.0, **_VANISHES})


@pointwise(aten.mish, limits=_VANISHES)
def mish(math: Math, x: Value) -> Value:
    return x * math.tanh(math.softplus(x))


@pointwise(aten.mish_backward)
def mish_backward(math: Math, gradient: Value, x: Value) -> Value:
    soft = math.softplus(x)
    secant = 4 * math.sigmoid(2 * soft) * math.sigmoid(-2 * soft)  # 1 − tanh², which would cancel
    slope = math.tanh(soft) + x * math.sigmoid(x) * secant
    return gradient * math.with_limits(slope, x, {inf: 1.0, **_VANISHES})


@pointwise(aten.hardswish, limits=_VANISHES)
def hardswish(math: Math, x: Value) -> Value:
    return x * math.clamp(x + 3, 0.0, 6.0) / 6


@pointwise(aten.hardswish_backward)
def hardswish_backward(math: Math, gradient: Value, x: Value) -> Value:
    return math.where(x <= -3, 0.0, math.where(x < 3, gradient * (x + 1.5) / 3, gradient))


@pointwise(aten.softplus)
def softplus(math: Math, x: Value, beta: Operand, linear_from: Operand) -> Value:
    z = scaled(math, x, beta)
    return math.where(z > threshold(math, linear_from), x, math.softplus(z) / beta)


@pointwise(aten.softplus_backward)
def softplus_backward(
    math: Math, gradient: Value, x: Value, beta: Operand, linear_from: Operand
) -> Value:
    z = scaled(math, x, beta)
    return math.where(z > threshold(math, linear_from), gradient, gradient * math.sigmoid(z))


@pointwise(aten.log_sigmoid_forward)
def log_sigmoid(math: Math, x: Value) -> tuple[Value, Value]:
    result, buffer = math.step.outputs
    return -math.softplus(-x), math.exp(-abs(x)) if buffer.shape == result.shape else math.lift(0.0)


@pointwise(aten.log_sigmoid_backward)
def log_sigmoid_backward(math: Math, gradient: Value, x: Value, buffer: Any) -> Value:
    return gradient * math.sigmoid(-x)


@pointwise(aten.elu)
def elu(math: Math, x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    negative = scaled(math, math.expm1(scaled(math, x, input_scale)), alpha)
    return scaled(math, math.where(x > 0, x, negative), scale)


@pointwise(aten.celu)
def celu(math: Math, x: Value, alpha: Value) -> Value:
    return math.where(x > 0, x, alpha * math.expm1(x / alpha))


@pointwise(F.rrelu)
def rrelu(
    math: Math,
    input: Value,
    lower: Any = 1 / 8,
    upper: Any = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Value:
    """In training it draws nothing, and so comes here, only if no input is negative."""
    return math.where(input > 0, input, input * (math.lift(lower) + upper) / 2)


@pointwise(aten.threshold)
def threshold_forward(math: Math, x: Value, at: Operand, fill: Value) -> Value:
    return math.where(x <= threshold(math, at), fill, x)


@pointwise(aten.threshold_backward, traits=Trait.JUMPS)
def threshold_backward(math: Math, gradient: Value, x: Value, at: Operand) -> Value:
    return math.where(x <= threshold(math, at), 0.0, gradient)


@pointwise(aten.hardshrink)
def hardshrink(math: Math, x: Value, width: Operand) -> Value:
    return math.where(abs(x) <= threshold(math, width), 0.0, x)


@pointwise(aten.softshrink)
def softshrink(math: Math, x: Value, width: Operand) -> Value:
    return math.where(abs(x) <= threshold(math, width), 0.0, x - math.copysign(width, x))


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, traits=Trait.JUMPS)
def shrink_backward(math: Math, gradient: Value, x: Value, width: Operand) -> Value:
    return math.where(abs(x) <= threshold(math, width), 0.0, gradient)


@pointwise(F.tanhshrink)
def tanhshrink(math: Math, input: Value) -> Value:
    return input - math.tanh(input)


@pointwise(F.softsign, limits={inf: 1.0, -inf: -1.0})
def softsign(math: Math, input: Value) -> Value:
    return input / (1 + abs(input))


@rule(aten.glu, axes=along)
def glu(math: Math, x: Value, dim: int) -> Value:
    def half(t: Tensor, which: int) -> Tensor:
        return t.narrow(dim, which * (t.shape[dim] // 2), t.shape[dim] // 2)

    return x.move(lambda t: half(t, 0)) * math.stored(math.sigmoid(x.move(lambda t: half(t, 1))))
