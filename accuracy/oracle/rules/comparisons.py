"""Comparisons and logic, which act on true values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf, isfinite

import torch

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, formulas, pointwise
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Discrete, Operand, Value


def threshold(math: Math, x: Operand) -> Value:
    """One side of a comparison. A Python scalar is first rounded as PyTorch rounds it."""
    if not isinstance(x, int | float | complex):
        return math.lift(x)
    dtype = math.step.dtype
    if isinstance(x, complex) or dtype.is_complex:
        wide = torch.tensor(x, dtype=torch.complex128)
        return math.lift(wide.to(torch.promote_types(dtype, torch.complex32)))
    return math.lift(_rounded(x, dtype))


def _rounded(x: float, dtype: torch.dtype) -> float:
    return torch.tensor(x, dtype=torch.float64).to(dtype).item()


def _side(math: Math, x: Operand, other: Operand) -> Value:
    """A value that is the other side's very scalar, as a fill leaves it, is rounded with it."""
    value, dtype = threshold(math, x), math.step.dtype
    if isinstance(other, int | float) and dtype.is_floating_point and isfinite(other):
        rounded = _rounded(other, dtype)
        if rounded != other:
            return math.where(math.equal(value, other), rounded, value)
    return value


def _comparison(op: object, relation: Callable[[Value, Value], Discrete]) -> None:
    @pointwise(op, traits=Trait.CONTRASTS | Trait.EXACT)
    def compare(math: Math, a: Operand, b: Operand) -> Discrete:
        return relation(_side(math, a, b), _side(math, b, a))


_comparison(aten.lt, operator.lt)
_comparison(aten.le, operator.le)
_comparison(aten.gt, operator.gt)
_comparison(aten.ge, operator.ge)
_comparison(aten.eq, lambda a, b: a.math.equal(a, b))
_comparison(aten.ne, lambda a, b: ~a.math.equal(a, b))

formulas(
    {
        aten.isnan: Math.isnan,
        aten.isinf: Math.isinf,
        aten.isposinf: lambda math, x: math.equal(x, inf),
        aten.isneginf: lambda math, x: math.equal(x, -inf),
    },
    Trait.TESTS_RANGE | Trait.EXACT,
)
formulas(
    {
        aten.signbit: Math.signbit,
        aten.logical_not: lambda math, x: math.equal(x, 0),
        aten.logical_and: lambda math, a, b: ~(math.equal(a, 0) | math.equal(b, 0)),
        aten.logical_or: lambda math, a, b: ~(math.equal(a, 0) & math.equal(b, 0)),
        aten.logical_xor: lambda math, a, b: math.equal(a, 0) ^ math.equal(b, 0),
    },
    Trait.EXACT,
)
