"""The arithmetic in which the oracle's rules give a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from accuracy.budget import attention, elementwise, fused, grants, probes, sums
from accuracy.budget.noisy import (
    NONE,
    REACH,
    Error,
    Noisy,
    each,
    nearest,
    rounding,
    stored,
)
from accuracy.budget.setting import GRIDS, Setting
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Decision,
    Function,
    Mover,
    Relation,
    RowFunction,
)
from accuracy.oracle.rules.algebra import Dims, Math
from accuracy.oracle.rules.values import Complex, Discrete, Operand, Real, Value

_RELATIONS = {"less": torch.lt, "less_equal": torch.le, "equal": torch.eq}


#: These cannot bring ordinary operands near zero.
_SCALING = (f.MULTIPLY, f.DIVIDE, f.SQUARE, f.SQRT, f.POW, f.EXP)


class Budgets(Arithmetic[Noisy]):
    fused = MappingProxyType(
        {
            function.__name__: function
            for function in (
                fused.softmax_of_rows,
                fused.log_softmax_of_rows,
                fused.normalised_rows,
                attention.attended,
                attention.attention_gradients,
            )
        }
    )

    def __init__(self, device: torch.device) -> None:
        self.device, self.setting = device, Setting()

    def exact(self, tensor: Tensor) -> Noisy:
        return Noisy.exact(tensor.resolve_neg().double(), GRIDS.get(tensor.dtype))

    def number(self, value: float) -> Noisy:
        number = Noisy.exact(torch.full((), value, dtype=torch.float64, device=self.device))
        fmt = self.setting.storage
        if abs(value) not in self.setting.scalars or not fmt.smallest_normal <= abs(value):
            return number
        twin = nearest(number.value, fmt)
        if twin == value or not twin.isfinite():
            return number
        # The error is known, so it needs less room than a random one of its size.
        return Noisy(number.value, twin, Error.systematic((twin - value) / 3))

    def unknown(self, shape: Sequence[int]) -> Noisy:
        return Noisy.exact(torch.full_like(NONE, math.nan, device=self.device).expand(shape))

    def shape(self, x: Noisy) -> torch.Size:
        return x.value.shape

    def approximate(self, x: Noisy) -> Tensor:
        return x.value

    def stored(self, x: Noisy, dtype: torch.dtype) -> Noisy:
        setting = self.setting
        return stored(x, setting.storage, inner=setting.composite) if setting.stores else x

    def apply(self, function: Function, *operands: Noisy) -> Noisy:
        setting, count, (a, b) = self.setting, self.setting.count, (operands[0], operands[-1])
        if setting.skips and f.is_to_nearest(function):
            return a
        if function.is_stepped:
            way = setting.way if function is not f.SIGN else lambda: None
            return elementwise.decided(function, a if setting.flips else Noisy.exact(a.value), way)
        if elementwise.is_exact(function):
            return elementwise.carried(function, operands, count)
        shifts = setting.composite and function is f.SUBTRACT and count(a.value) > count(b.value)
        if shifts and b.pivot:
            operands = (a, replace(b, error=Error()))
        result = elementwise.carried(function, operands, count)
        setting.inexact.append(function)
        setting.subtracts |= function not in _SCALING
        if setting.inverts and function is f.DIVIDE and count(b.value) < count(result.value):
            result = elementwise.by_reciprocal(result, b, setting.storage)
        if function in (f.ADD, f.SUBTRACT) and (a.terms or b.terms):
            start, terms = (b, a.terms) if a.terms else (a, b.terms)
            result = result.plus(Error(rounding(start.value, setting.working) * math.sqrt(terms)))
        if setting.approximates and setting.working.bits == 32:
            usual = grants.USUAL_ON_A_GPU if setting.device == "cuda" else ()
            if function in (grants.FAST if setting.numerics.functions == "fast" else usual):
                values = [x.value for x in operands]
                result = result.plus(grants.approximation(function, values, result.value))
        if not setting.rounds:
            return result
        size = elementwise.added(function, operands, result.value, setting)
        if shifts:  # (x − m)·s is often computed as x·s − m·s
            size = torch.hypot(size, rounding(a.value, setting.working) * math.sqrt(2))
        if not size.any():
            return result
        # A factor that serves many elements may first be inverted, or merged with another.
        scales = function in (f.MULTIPLY, f.DIVIDE) and count(a.value) != count(b.value)
        if scales or function not in elementwise.ARITHMETIC:
            return result.plus(Error.systematic(size.copysign(result.value)))
        if setting.composite:  # a kernel's recurrences may hand a rounding on to every element
            return result.plus(Error.systematic(size.copysign(result.value), 1 / 2))
        return result.plus(Error(size))

    def move(self, mover: Mover, *operands: Noisy) -> Noisy:
        result = each(mover, *operands)
        result = replace(
            result,
            grid=elementwise.widest_grid(operands),
            pivot=any(x.pivot for x in operands),
            terms=max(x.terms for x in operands),
        )
        if not any(x.error for x in operands):
            return result
        if len(operands) == 1 and _repeats(result.value) > _repeats(operands[0].value):
            operands = (operands[0].broadcast(self.setting.count(operands[0].value)),)

        def moved(name: str) -> Tensor:
            parts = [getattr(x.error, name) for x in operands]
            if all(part is NONE for part in parts):
                return NONE
            # A mover may depend on strides, so each part is laid out like its values.
            return mover(*(_like(p, x.value) for p, x in zip(parts, operands, strict=True)))

        shared = moved("shared")
        alike = all(x.error.common is x.error.shared for x in operands)
        return replace(
            result, error=Error(moved("deviation"), shared, shared if alike else moved("common"))
        )

    def rows(self, function: RowFunction, x: Noisy) -> Noisy:
        setting = self.setting
        if function in (f.MAX, f.SORT):
            return _order_statistic(function, x)
        setting.longest_sum = max(setting.longest_sum, x.value.shape[-1])
        setting.subtracts = True
        if function in (f.SUM, f.CUMSUM):
            return sums.summed(x, setting, running=function is f.CUMSUM)
        return probes.backward_stable(function, x, setting)

    def matmul(self, a: Noisy, b: Noisy) -> Noisy:
        self.setting.longest_sum = max(self.setting.longest_sum, a.value.shape[-1])
        self.setting.multiplied = self.setting.subtracts = True
        if operands := self.setting.numerics.operands:
            a, b = grants.coarsened(a, operands), grants.coarsened(b, operands, -2)
        return sums.product(a, b, self.setting)

    def compare(self, relation: Relation, a: Noisy, b: Noisy) -> Decision:
        if relation == "ordered":
            return Decision(~(a.value.isnan() | b.value.isnan()))
        decided = _RELATIONS[relation](a.value, b.value)
        if not (self.setting.flips and (a.error or b.error)):
            return Decision(decided)
        gap, reach = (a.value - b.value).abs(), REACH * torch.hypot(a.deviation, b.deviation)
        copies = (gap == 0) & (a.twin == b.twin) & (a.deviation == b.deviation)
        unsure = (gap <= reach) & gap.isfinite() & ~copies
        return Decision(decided, unsure if unsure.any() else None)

    def resolve(self, x: Noisy) -> Decision:
        unsure = x.deviation > 0
        return Decision(x.value, unsure if self.setting.flips and unsure.any() else None)


def _repeats(x: Tensor) -> int:
    return math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if not stride)


def _like(part: Tensor, value: Tensor) -> Tensor:
    part = part.to(value.device)
    return part if part.shape == value.shape else part.expand(value.shape).contiguous()


def _order_statistic(function: RowFunction, x: Noisy) -> Noisy:
    result = replace(each(function.float64, x), grid=x.grid, pivot=function is f.MAX)
    if not x.error:
        return result
    deviation = x.deviation
    if function is f.MAX:  # a factor of 4 is exact, so a clear maximum keeps its own deviation
        lead = (x.value - result.value + 4 * deviation).nan_to_num(0, math.inf, -math.inf)
        own, order = lead.max(-1, keepdim=True)
        own = own / 4
    else:
        order = x.value.argsort(dim=-1, stable=True)
        shifts = (function.float64(x.value + side * deviation) - result.value for side in (-4, 4))
        rivals = torch.fmax(*(shift.abs() for shift in shifts)).nan_to_num(0, math.inf) / 4
        own = deviation.gather(-1, order)
        own = own.where(rivals <= 1.01 * own, rivals)
    signed = x.error.map(lambda part: part.expand(x.value.shape).gather(-1, order))
    return replace(result, error=replace(signed, deviation=own))


def components(x: Value) -> list[Noisy]:
    return [x.real.data, x.imag.data] if isinstance(x, Complex) else [x.real.data]


class BudgetMath(Math):
    """Where the oracle has to give up on a doubt, the budget keeps the truth and widens."""

    arithmetic: Budgets

    def __init__(self, device: torch.device) -> None:
        super().__init__(Budgets(device))
        #: The values of the last cast to integers, which say how far its doubts can go.
        self.truncated: Value | None = None

    def assemble(self, parts: Sequence[Noisy]) -> Value:
        reals = [Real(self, part) for part in parts]
        return Complex(*reals) if len(reals) == 2 else reals[0]

    def where(self, condition: Discrete | Tensor, a: Operand, b: Operand) -> Value:
        if isinstance(condition, Tensor):
            return super().where(condition, a, b)
        chosen = super().where(condition.tensor, a, b)
        if condition.unsure is None:
            return chosen
        others = components(super().where(condition.tensor, b, a))

        def widened(x: Noisy, other: Noisy) -> Noisy:
            error = elementwise.flip(other.value - x.value, other.deviation)
            unsure = condition.doubt & x.value.isfinite()
            return x.plus(error.map(lambda part: part.where(unsure, 0)))

        return self.assemble(list(map(widened, components(chosen), others)))

    def forget(self, x: Value, mask: Tensor | None, *_: Any, **__: Any) -> Value:
        if mask is None:
            return x
        error = Error(torch.zeros_like(mask, dtype=torch.float64).masked_fill_(mask, math.inf))
        return self.assemble([part.plus(error) for part in components(x)])

    def integer(self, x: Value, dtype: torch.dtype = torch.int64) -> Discrete:
        self.truncated = None if dtype == torch.bool else self.trunc(x.real)
        return super().integer(x, dtype)

    def apply(self, function: Function, *operands: Operand) -> Value:
        return self._intermediate(super().apply(function, *operands))

    def mean(self, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        def of_rows(rows: Value) -> Value:
            means = components(self.sum(rows, -1, True) / rows.shape[-1])
            working = self.arithmetic.setting.working
            drifts = (sums.drift_of_shares(part.value, working) for part in components(rows))
            return self.assemble(list(map(Noisy.plus, means, drifts)))

        return self.reduce(of_rows, x, dim, keepdim, math.nan)

    def matmul(self, a: Operand, b: Operand) -> Value:
        product = super().matmul(a, b)
        return self.stored(product) if self.depth else product

    def _intermediate(self, x: Value) -> Value:
        """A composite may keep any tensor as large as its operands in their half format."""
        setting = self.arithmetic.setting
        may_round = setting.composite and setting.storage.bits < 32
        return (
            self.stored(x)
            if may_round and setting.count(x.real.data.value) >= setting.full_size
            else x
        )
