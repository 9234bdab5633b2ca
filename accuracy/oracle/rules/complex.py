"""The primitives for complex arguments, with C99's branch cuts and special values.

The inverse functions follow Kahan's "Branch Cuts for Complex Elementary Functions", whose
formulas let the sign of a zero choose the side of a cut.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import pi

import numpy as np
import torch

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.rules.algebra import COMPLEX, Math
from accuracy.oracle.rules.values import Complex, Value

Formula = Callable[[Math, Value], Value]


def _add(math: Math, a: Value, b: Value) -> Value:
    return Complex(a.real + b.real, a.imag + b.imag)


def _subtract(math: Math, a: Value, b: Value) -> Value:
    return Complex(a.real - b.real, a.imag - b.imag)


def _multiply(math: Math, a: Value, b: Value) -> Value:
    if not isinstance(a, Complex):
        return Complex(a * b.real, a * b.imag)
    if not isinstance(b, Complex):
        return _multiply(math, b, a)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _divide(math: Math, a: Value, b: Value) -> Value:
    if not isinstance(b, Complex):
        return Complex(a.real / b, a.imag / b)
    quotient = a * b.conj() / (math.square(b.real) + math.square(b.imag))
    quotient = math.where(math.equal(b, 0), Complex(a.real / b.real, a.imag / b.real), quotient)
    return math.where(math.isinf(b) & math.isfinite(a), 0j, quotient)


def _power(math: Math, base: Value, exponent: Value) -> Value:
    base = base if isinstance(base, Complex) or _is_positive(base) else Complex(base, base.imag)
    result = math.exp(exponent * math.log(base))
    result = math.where(math.equal(base, 0) & (exponent.real > 0), 0j, result)
    return math.where(math.equal(exponent, 0), 1 + 0j, result)


def _is_positive(x: Value) -> bool:
    positive = x > 0
    return bool((positive.tensor & ~positive.doubt).all())


COMPLEX.update(
    {
        f.ADD: _add,
        f.SUBTRACT: _subtract,
        f.MULTIPLY: _multiply,
        f.DIVIDE: _divide,
        f.POW: _power,
        f.SQUARE: lambda math, z: Complex(
            math.square(z.real) - math.square(z.imag), 2 * z.real * z.imag
        ),
        f.NEGATE: lambda math, z: Complex(-z.real, -z.imag),
        f.ABS: lambda math, z: math.hypot(z.real, z.imag),
        f.HULL: lambda math, a, b: Complex(math.hull(a.real, b.real), math.hull(a.imag, b.imag)),
        f.LOG2: lambda math, z: math.log(z) / math.log(2.0),
        f.LOG10: lambda math, z: math.log(z) / math.log(10.0),
        "sigmoid": lambda math, z: 1 / (1 + math.exp(-z)),
    }
)


def _with_c99(
    key: Function | str, table: Callable[[np.ndarray], np.ndarray]
) -> Callable[[Formula], Formula]:
    """Register a formula for finite arguments. For the rest, NumPy implements C99's tables."""

    def register(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def complete(math: Math, z: Value) -> Value:
            finite = math.isfinite(z)
            if (finite.tensor | finite.doubt).all():
                return formula(math, z)
            near = math.approximate(z)
            with np.errstate(all="ignore"):
                listed = torch.as_tensor(np.asarray(table(near.cpu().numpy())), device=near.device)
            special = Complex(_exact_entry(math, listed.real), _exact_entry(math, listed.imag))
            return math.where(finite.tensor | finite.doubt, formula(math, z), special)

        COMPLEX[key] = complete
        return complete

    return register


def _exact_entry(math: Math, entry: torch.Tensor) -> Value:
    """The tables hold 0, 1, infinities, NaNs, and multiples of π/4 that NumPy has rounded."""
    is_angle = entry.isfinite() & (entry != entry.round())
    return math.where(is_angle, math.pi * (entry * (4 / pi)).round() / 4, entry)


def _swapped(z: Value) -> Value:
    """i·conj(z), which turns each odd circular function into its hyperbolic twin."""
    return Complex(z.imag, z.real)


@_with_c99(f.EXP, np.exp)
def _exp(math: Math, z: Value) -> Value:
    return math.exp(z.real) * Complex(math.cos(z.imag), math.sin(z.imag))


@_with_c99(f.EXPM1, lambda z: np.exp(z) - 1)
def _expm1(math: Math, z: Value) -> Value:
    real = math.expm1(z.real) * math.cos(z.imag) - 2 * math.square(math.sin(z.imag / 2))
    return Complex(real, math.exp(z.real) * math.sin(z.imag))


@_with_c99(f.LOG, np.log)
def _log(math: Math, z: Value) -> Value:
    return Complex(
        math.log(math.square(z.real) + math.square(z.imag)) / 2, math.atan2(z.imag, z.real)
    )


@_with_c99(f.LOG1P, np.log)
def _log1p(math: Math, z: Value) -> Value:
    x, y = z.real, z.imag
    return Complex(math.log1p(x * (2 + x) + y * y) / 2, math.atan2(y, 1 + x))


@_with_c99(f.SQRT, np.sqrt)
def _sqrt(math: Math, z: Value) -> Value:
    larger = math.sqrt((abs(z.real) + abs(z)) / 2)
    smaller = math.where(math.equal(z, 0), 0.0, abs(z.imag) / (2 * larger))
    right = z.real >= 0
    return Complex(
        math.where(right, larger, smaller),
        math.copysign(math.where(right, smaller, larger), z.imag),
    )


@_with_c99("sinh", np.sinh)
def _sinh(math: Math, z: Value) -> Value:
    return Complex(math.sinh(z.real) * math.cos(z.imag), math.cosh(z.real) * math.sin(z.imag))


@_with_c99("cosh", np.cosh)
def _cosh(math: Math, z: Value) -> Value:
    return Complex(math.cosh(z.real) * math.cos(z.imag), math.sinh(z.real) * math.sin(z.imag))


@_with_c99(f.TANH, np.tanh)
def _tanh(math: Math, z: Value) -> Value:
    sinh, cos = math.sinh(z.real), math.cos(z.imag)
    return Complex(sinh * math.cosh(z.real), math.sin(z.imag) * cos) / (sinh * sinh + cos * cos)


def _roots(math: Math, z: Value) -> tuple[Value, Value]:
    return math.sqrt(Complex(1 - z.real, -z.imag)), math.sqrt(Complex(1 + z.real, z.imag))


@_with_c99(f.ASIN, np.arcsin)
def _asin(math: Math, z: Value) -> Value:
    a, b = _roots(math, z)
    return Complex(math.atan2(z.real, (a * b).real), math.asinh((a.conj() * b).imag))


@_with_c99(f.ACOS, np.arccos)
def _acos(math: Math, z: Value) -> Value:
    a, b = _roots(math, z)
    return Complex(2 * math.atan2(a.real, b.real), math.asinh((b.conj() * a).imag))


@_with_c99(f.ACOSH, np.arccosh)
def _acosh(math: Math, z: Value) -> Value:
    angle = _acos(math, z)
    return Complex(abs(angle.imag), math.copysign(angle.real, z.imag))


@_with_c99(f.ATANH, np.arctanh)
def _atanh(math: Math, z: Value) -> Value:
    x, y = abs(z.real), z.imag
    real = math.log1p(4 * x / (math.square(1 - x) + y * y)) / 4
    return Complex(math.copysign(real, z.real), math.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


COMPLEX.update(
    {
        f.SIN: lambda math, z: _swapped(math.sinh(_swapped(z))),
        f.COS: lambda math, z: math.cosh(Complex(-z.imag, z.real)),
        f.TAN: lambda math, z: _swapped(math.tanh(_swapped(z))),
        f.ASINH: lambda math, z: _swapped(math.asin(_swapped(z))),
        f.ATAN: lambda math, z: _swapped(math.atanh(_swapped(z))),
    }
)
