"""Exponentials, logarithms, and the circular and hyperbolic functions."""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, formulas, pointwise
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Discrete, Value

_METHODS = """
    exp expm1 sin cos tan asin atan atan2 sinh cosh tanh asinh atanh sigmoid erf erfc xlogy
"""

formulas(
    {
        **{getattr(aten, name): getattr(Math, name) for name in _METHODS.split()},
        aten.exp2: lambda math, x: math.pow(2.0, x),
        aten.deg2rad: lambda math, x: x * math.pi / 180,
        aten.rad2deg: lambda math, x: x * 180 / math.pi,
        aten.polar: lambda math, size, angle: Complex(
            size * math.cos(angle), size * math.sin(angle)
        ),
    }
)
formulas(
    {
        aten.log: Math.log,
        aten.log2: lambda math, x: math.apply(f.LOG2, x),
        aten.log10: lambda math, x: math.apply(f.LOG10, x),
    },
    Trait.ZERO_AT_ONE | Trait.POLE,
)
formulas({aten.log1p: Math.log1p}, Trait.POLE)
formulas({aten.acos: Math.acos, aten.acosh: Math.acosh}, Trait.ZERO_AT_ONE)


@pointwise(aten.angle)
def angle(math: Math, x: Value) -> Value:
    if isinstance(x, Complex):
        return math.atan2(x.imag, x.real)
    return math.where(math.isnan(x), x, math.where(x < 0, math.pi, 0.0))


@pointwise(aten.logaddexp)
def logaddexp(math: Math, a: Value, b: Value) -> Value:
    if isinstance(a, Complex) or isinstance(b, Complex):
        math.caveats.add("ambiguous")  # PyTorch promises no branch of this logarithm
        return math.log(math.exp(a) + math.exp(b))
    larger = math.maximum(a, b)
    return math.where(math.isinf(larger), larger, larger + math.log1p(math.exp(-abs(a - b))))


@pointwise(aten.logaddexp2)
def logaddexp2(math: Math, a: Value, b: Value) -> Value:
    larger = math.maximum(a, b)
    rest = math.log1p(math.pow(2.0, -abs(a - b))) / math.log(2.0)
    return math.where(math.isinf(larger), larger, larger + rest)


@pointwise(aten.special_xlog1py)
def xlog1py(math: Math, x: Value, y: Value) -> Value:
    return math.where(math.equal(x, 0) & ~math.isnan(y), 0.0, x * math.log1p(y))


@pointwise(aten.special_entr)
def entr(math: Math, x: Value) -> Value:
    return math.where(x < 0, -inf, 0.0 - math.xlogy(x, x))


def is_central(math: Math, probability: Value) -> Tensor:
    """Where 2p − 1 is exact, and far from ±1."""
    return (math.approximate(probability) - 0.5).abs() < 0.25


@pointwise(aten.logit)
def logit(math: Math, x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        top = 1 - math.lift(eps)
        x = math.where(x < eps, eps, math.where(x > top, top, x))
    # Near ½ the quotient is near 1, and its logarithm would keep little but its rounding.
    return math.where(is_central(math, x), 2 * math.atanh(2 * x - 1), math.log(x / (1 - x)))


@pointwise(aten.sinc, limits={0.0: 1.0, inf: 0.0, -inf: 0.0})
def sinc(math: Math, x: Value) -> Value:
    # Taking off any even number changes no sine, and taking off the nearest integer leaves
    # the zeros exact.
    whole = math.approximate(x.real).nan_to_num(0, 0, 0).round()
    sign = 1 - 2 * (whole - 2 * (whole / 2).floor())
    return math.sin(math.pi * (x - whole)) * sign / (math.pi * x) + 0.0


@pointwise(aten.frexp.Tensor, traits=Trait.READS_BITS)
def frexp(math: Math, x: Value) -> tuple[Value, Discrete]:
    plain = math.isfinite(x) & ~math.equal(x, 0)
    exponent = math.where(plain, math.floor(math.apply(f.LOG2, abs(x))) + 1, 0.0)
    return x * math.pow(2.0, -exponent), math.integer(exponent, torch.int32)
