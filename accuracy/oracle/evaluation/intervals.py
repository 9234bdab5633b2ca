"""The arithmetic of float64 intervals, which bounds nearly every element at tensor speed."""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite

import torch
from torch import Tensor

from accuracy.floats import FORMATS
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures import interval_functions, interval_sums
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Decision,
    Function,
    Mover,
    Relation,
    RowFunction,
)
from accuracy.oracle.enclosures.constants import significant_bits
from accuracy.oracle.enclosures.interval import Interval, all_finite, or_unknown
from accuracy.oracle.evaluation.fused import FUSED

_BITS = {fmt.dtype: fmt.precision for fmt in FORMATS}


class Intervals(Arithmetic[Interval]):
    """`tight` pays more for products. Without `branching`, elementwise work can be traced."""

    fused = FUSED

    def __init__(
        self, device: torch.device | str = "cpu", *, tight: bool = True, branching: bool = True
    ) -> None:
        self.device, self.tight, self.branching = torch.device(device), tight, branching

    def exact(self, tensor: Tensor) -> Interval:
        values = tensor.resolve_neg().double()
        return Interval(
            values, values, self.branching and all_finite(values), _BITS.get(tensor.dtype, 53)
        )

    def number(self, value: float) -> Interval:
        values = torch.full((), value, dtype=torch.float64, device=self.device)
        return Interval(values, values, isfinite(value), significant_bits(value))

    def unknown(self, shape: Sequence[int]) -> Interval:
        return Interval.unknown(tuple(shape), self.device)

    def shape(self, x: Interval) -> torch.Size:
        return x.low.shape

    def approximate(self, x: Interval) -> Tensor:
        return x.middle()

    def apply(self, function: Function, *operands: Interval) -> Interval:
        return interval_functions.apply(function, operands, branching=self.branching)

    def move(self, mover: Mover, *operands: Interval) -> Interval:
        low = mover(*(x.low for x in operands))
        points = all(x.is_point for x in operands)
        high = low if points else mover(*(x.high for x in operands))
        tame = all(x.tame for x in operands) or (self.branching and all_finite(high - low))
        return Interval(low, high, tame, max(x.bits for x in operands) if points else 53)

    def rows(self, function: RowFunction, x: Interval) -> Interval:
        if function in (f.SUM, f.CUMSUM):
            return interval_sums.summed(x, function.float64)
        if function.enclose:
            return function.enclose(x)
        if function not in (f.MAX, f.SORT):
            return self.unknown((*x.low.shape[:-1], function.width(x.low.shape[-1])))
        low = function.float64(x.low)  # order statistics rise with every element
        if x.is_point:
            return Interval(low, low, x.tame, x.bits)
        high = function.float64(x.high)
        return (
            Interval(low, high, True)
            if x.tame
            else or_unknown(low, high, x.lost().any(-1, keepdim=True))
        )

    def matmul(self, a: Interval, b: Interval) -> Interval:
        return interval_sums.matmul(a, b, self.tight)

    def compare(self, relation: Relation, a: Interval, b: Interval) -> Decision:
        if relation == "less":
            certain, possible = a.high < b.low, a.low < b.high
        elif relation == "less_equal":
            certain, possible = a.high <= b.low, a.low <= b.high
        elif relation == "equal":
            certain = (a.low == b.high) & (a.high == b.low)
            possible = (a.low <= b.high) & (b.low <= a.high)
        else:
            certain = possible = ~(a.low.isnan() | b.low.isnan())
        if a.is_point and b.is_point:
            return Decision(certain)
        unsure = possible & ~certain
        for x, other in ((a, b), (b, a)):
            if x.tame or x.is_point:
                continue
            # An unbounded end is never reached, so against a true infinity the other end decides.
            against_infinity = other.exact() & other.low.isinf() & ~x.exact()
            if relation != "ordered":
                rises = (other.low > 0) == (x is a)
                certain = torch.where(against_infinity, rises & (relation != "equal"), certain)
            unsure = (unsure & ~against_infinity) | (x.lost() & ~other.low.isnan())
        return self._decision(certain, unsure)

    def resolve(self, x: Interval) -> Decision:
        return Decision(x.low) if x.is_point else self._decision(x.low, ~x.exact())

    def _decision(self, tensor: Tensor, unsure: Tensor) -> Decision:
        return Decision(tensor, None if self.branching and not unsure.any() else unsure)
