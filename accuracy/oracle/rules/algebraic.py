"""Arithmetic, rounding to integers, remainders and signs."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from math import inf
from typing import Any

import torch

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, existing, formulas, pointwise
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Operand, Value


def scaled(math: Math, x: Operand, factor: Operand) -> Value:
    """`factor · x`, at no cost and with no rounding to budget when the factor is a plain 1."""
    return (
        math.lift(x)
        if type(factor) in (int, float, bool) and factor == 1
        else math.lift(x) * factor
    )


def by_parts(function: Callable[[Value], Value], x: Value) -> Value:
    return Complex(function(x.real), function(x.imag)) if isinstance(x, Complex) else function(x)


formulas(
    {
        aten.sqrt: Math.sqrt,
        aten.hypot: Math.hypot,
        aten.frac: lambda math, x: x - math.trunc(x),
        aten.copysign: Math.copysign,
        aten.fmax: lambda math, a, b: _skipping_nan(math, math.maximum, a, b),
        aten.fmin: lambda math, a, b: _skipping_nan(math, math.minimum, a, b),
        aten.complex: lambda math, x, y: Complex(x, y),
        aten._conj: lambda math, z: z.conj(),
        aten._conj_physical: lambda math, z: z.conj(),
        aten.conj_physical: lambda math, z: z.conj(),
    }
)
formulas({aten.floor: Math.floor, aten.ceil: Math.ceil, aten.trunc: Math.trunc}, Trait.DECIDES)
formulas({aten.mul: lambda math, a, b: a * b}, Trait.MULTIPLIES | Trait.NEVER_CANCELS)
formulas(dict.fromkeys((aten.neg, aten._neg_view), lambda math, x: -x), Trait.NEGATES | Trait.EXACT)
formulas({aten.abs: lambda math, x: abs(x)}, Trait.EXACT)
formulas({aten.maximum: Math.maximum, aten.minimum: Math.minimum}, Trait.EXACT)
formulas(
    {aten.reciprocal: lambda math, x: 1 / x, aten.rsqrt: lambda math, x: 1 / math.sqrt(x)},
    Trait.POLE,
)
formulas(
    {aten.clamp_min: Math.maximum, aten.clamp_max: Math.minimum, aten.clamp: Math.clamp},
    Trait.SELECTS,
)


def _skipping_nan(math: Math, choose: Callable[..., Value], a: Value, b: Value) -> Value:
    return math.where(math.isnan(a), b, math.where(math.isnan(b), a, choose(a, b)))


@pointwise(aten.add, traits=Trait.ADDS)
def add(math: Math, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a + scaled(math, b, alpha)


@pointwise(aten.sub, traits=Trait.ADDS | Trait.CONTRASTS)
def sub(math: Math, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a - scaled(math, b, alpha)


@pointwise(aten.rsub, traits=Trait.ADDS | Trait.CONTRASTS)
def rsub(math: Math, a: Value, b: Value, alpha: Operand = 1) -> Value:
    return b - scaled(math, a, alpha)


@pointwise(aten.addcmul, traits=Trait.UPDATES)
def addcmul(math: Math, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + scaled(math, a * b, value)


@pointwise(aten.addcdiv, traits=Trait.UPDATES)
def addcdiv(math: Math, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + scaled(math, a / b, value)


@pointwise(aten.lerp, traits=Trait.UPDATES)
def lerp(math: Math, a: Value, b: Value, weight: Value) -> Value:
    """From the nearer end, so that the other one does not have to cancel."""
    gap = b - a
    late = (math.approximate(weight).real > 0.5) & math.approximate(gap).isfinite()
    return math.where(late, b, a) + math.where(late, weight - 1, weight) * gap


@pointwise(aten.pow)
def power(math: Math, base: Operand, exponent: Operand) -> Value:
    return math.pow(base, exponent)


@pointwise(*existing(aten, "ldexp"))
def ldexp(math: Math, x: Value, exponent: Value) -> Value:
    return x * math.pow(2.0, exponent)


@pointwise(aten.div, aten.true_divide, traits=Trait.DIVIDES | Trait.POLE | Trait.CONTRASTS)
def divide(math: Math, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(math, a, b)
    return math.trunc(math.stored(a / b)) if rounding_mode else a / b


@pointwise(aten.floor_divide, traits=Trait.STEPPED)
def floor_divide(math: Math, a: Value, b: Value) -> Value:
    # A negative quotient stays negative as the divisor grows without bound.
    return math.where(math.isinf(b) & math.isfinite(a) & (a * b < 0), -1.0, math.floor(a / b))


@pointwise(aten.fmod, traits=Trait.ROUNDS_ONCE)
def fmod(math: Math, a: Value, b: Value) -> Value:
    rest = math.copysign(a - b * math.trunc(a / b), a)
    return math.where(math.isinf(b) & math.isfinite(a), a, rest)


@pointwise(aten.remainder, traits=Trait.ROUNDS_ONCE)
def remainder(math: Math, a: Value, b: Value) -> Value:
    rest = a - b * math.floor(a / b)
    rest = math.where(math.isinf(b) & math.isfinite(a), math.where(a * b < 0, b, a), rest)
    return math.copysign(rest, b)


@pointwise(aten.round, traits=Trait.DECIDES)
def round_to_decimals(math: Math, x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return math.round(x)
    scale = math.lift(Fraction(10 ** abs(decimals)))
    return math.round(x * scale) / scale if decimals > 0 else math.round(x / scale) * scale


@pointwise(aten.heaviside, traits=Trait.STEPPED)
def heaviside(math: Math, x: Value, at_zero: Value) -> Value:
    return math.where(math.equal(x, 0), at_zero, x > 0)


@pointwise(aten.sign, aten.sgn, traits=Trait.STEPPED)
def sign(math: Math, x: Value) -> Value:
    if isinstance(x, Complex):
        return math.where(math.equal(x, 0), 0.0, x / abs(x))
    return math.where(x > 0, 1.0, math.where(x < 0, -1.0, 0.0))


@pointwise(aten.nan_to_num)
def nan_to_num(math: Math, x: Value, nan: Any, high: Any, low: Any) -> Value:
    largest = torch.finfo(math.step.dtype).max

    def replace(part: Value) -> Value:
        part = math.where(math.equal(part, inf), largest if high is None else high, part)
        part = math.where(math.equal(part, -inf), -largest if low is None else low, part)
        return math.where(math.isnan(part), 0.0 if nan is None else nan, part)

    return by_parts(replace, x)
