"""Budgets for steps that their rule cannot give: it has none, it overflows, or it is in doubt."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accuracy.budget.arithmetic import BudgetMath, components
from accuracy.budget.elementwise import ELEMENTARY, flip
from accuracy.budget.noisy import Error, Noisy, finite, rounding
from accuracy.budget.probes import response
from accuracy.floats.dtypes import as_double
from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.program import Ref, Step, substitute
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.values import Discrete, Value

Operands = Mapping[Ref, Any]


def without_doubts(operands: Operands, stand_in: Callable[[Tensor], Any] | None = None) -> Operands:
    """With each doubtful integer taken as it is, or replaced."""

    def decided(x: Discrete) -> Discrete:
        if stand_in is None or x.unsure is None or not x.tensor.numel():
            return Discrete(x.tensor)
        return Discrete(x.tensor.where(~x.unsure, stand_in(x.tensor)))

    return {ref: substitute(x, Discrete, decided) for ref, x in operands.items()}


def despite_doubts(
    math: BudgetMath, step: Step, operands: Operands, run: Callable[[Operands], list[Any]]
) -> list[Any]:
    """The step with its true indices. What another index could change may be any value at hand."""
    results = run(without_doubts(operands))
    doubtful = [x for x in operands.values() if isinstance(x, Discrete) and x.doubt.any()]
    reals = [part for x in operands.values() if isinstance(x, Value) for part in components(x)]
    unsure = torch.tensor(bool(doubtful) or any(x.error for x in reals))
    results = [Discrete(x.tensor, unsure) if isinstance(x, Discrete) else x for x in results]
    if not doubtful:
        return results
    reach = torch.ones((), dtype=torch.bool)
    if has_trait(step, Trait.LOOKS_UP) and all(x.tensor.dtype != torch.bool for x in doubtful):
        others = (run(without_doubts(operands, pick))[0] for pick in (torch.amin, torch.amax))
        values = [math.approximate(x) for x in (results[0], *others) if isinstance(x, Value)]
        changed = sum((other != values[0] for other in values[1:]), ~reach)
        reach = changed if changed.any() and all(map(_varies, doubtful)) else reach

    def widened(x: Noisy) -> Noisy:
        sizes = [finite(y.value).abs().max() for y in (*reals, x) if y.value.numel()]
        return x.plus(flip(reach * max(sizes, default=0.0)))

    return [
        math.assemble(list(map(widened, components(x)))) if isinstance(x, Value) else x
        for x in results
    ]


def _varies(x: Discrete) -> bool:
    return bool(x.tensor.min() < x.tensor.max())


def by_running(budget_math: BudgetMath, step: Step, operands: Operands) -> list[Any]:
    """An operator without a rule, taken to be backward stable and probed in float64."""
    refs = [ref for ref, x in operands.items() if isinstance(x, Value)]
    parts = [part for ref in refs for part in components(operands[ref])]
    working = budget_math.arithmetic.setting.working

    def call(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        wide = {ref: x.tensor for ref, x in operands.items() if isinstance(x, Discrete)}
        for ref in refs:
            real = next(remaining).clone()
            wide[ref] = torch.complex(real, next(remaining)) if ref.dtype.is_complex else real
        args, kwargs = substitute((step.args, step.kwargs), Ref, wide.__getitem__)
        if "device" in kwargs:
            kwargs["device"] = budget_math.arithmetic.device
        with torch.no_grad():
            return [as_double(x) for x in step.select(step.op(*args, **kwargs))]

    try:
        values = call(*(x.value for x in parts))
    except (RuntimeError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error, step.name)
        raise NoValue(f"{step.name} has no rule and does not run in float64") from error
    growth = math.sqrt(ELEMENTARY**2 + _length_of_sums(step) / 3)
    disturbances = [x.deviation.hypot(rounding(x.value, working) * growth) for x in parts]
    changes = response(call, [x.value for x in parts], disturbances, values)

    def result(ref: Ref, value: Tensor, change: Tensor) -> Any:
        if ref.is_discrete:
            return Discrete(value.to(ref.dtype), (change > 0).expand(value.shape))
        halves = (value.real, value.imag) if value.is_complex() else (value,)
        size = change.hypot(rounding(value.abs(), working) * growth)
        return budget_math.assemble([Noisy.exact(x).plus(Error.systematic(size)) for x in halves])

    return list(map(result, step.outputs, values, changes))


def beyond_range(
    budget_math: BudgetMath, step: Step, operands: Operands, results: list[Value]
) -> list[Value]:
    """Where an elementwise rule's formula overflows float64 on the way, the operator is probed."""
    values = [part.value for x in results for part in components(x)]
    if all(value.sum().isfinite() for value in values):
        return results
    given = [p.value for x in operands.values() if isinstance(x, Value) for p in components(x)]
    if not (_all_finite(given) & ~_all_finite(values)).any():
        return results
    try:
        probed = by_running(budget_math, step, operands)
    except NoValue:
        return results

    def mended(own: Noisy, other: Noisy) -> Noisy:
        lost = ~own.value.isfinite() & other.value.isfinite()
        if not lost.any():
            return own
        return budget_math.arithmetic.move(lambda a, b: torch.where(lost, b, a), own, other)

    return [
        budget_math.assemble(list(map(mended, components(x), components(y))))
        if isinstance(y, Value) and x.shape == y.shape and type(x) is type(y)
        else x
        for x, y in zip(results, probed, strict=True)
    ]


def _all_finite(tensors: list[Tensor]) -> Tensor:
    masks = (x.isfinite() for x in tensors)
    return functools.reduce(torch.logical_and, masks, torch.tensor(True))


def _length_of_sums(step: Step) -> int:
    """The most terms that it may add up, as far as its shapes tell."""
    result = step.outputs[0].shape
    if all(ref.shape == result or not ref.shape for ref in step.operands):
        return 0
    ratios = (ref.shape.numel() // max(result.numel(), 1) for ref in step.operands)
    return max(*ratios, *(size for ref in step.operands for size in ref.shape), 0)
