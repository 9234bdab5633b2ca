"""Sorting and selecting. Each operator runs on exact keys, so it breaks ties as eager does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import nan
from typing import Any, TypeGuard

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import along
from accuracy.oracle.rules.ranking import Ranking, Sortable, rank
from accuracy.oracle.rules.stages import in_stages
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Choice, Discrete, Value

#: Values and their indices, or 0 for indices that nothing reads.
Selection = tuple[Sortable, Any]

_by_rank = functools.partial(rule, traits=Trait.EXACT, integers=True, axes=along)


def _rows(x: Sortable, dim: int | None) -> Sortable:
    return x.move(lambda t: t.reshape(-1) if dim is None or t.ndim == 0 else t.movedim(dim, -1))


def _negated(x: Sortable) -> Sortable:
    """In reverse order, but for NaN. Unlike negation, `~` cannot overflow."""
    return ~x if isinstance(x, Discrete) else -x


def _only_values(x: Sortable) -> TypeGuard[Value]:
    """Whether nothing reads the indices. The values alone need no decision, and so never tie."""
    return isinstance(x, Value) and x.math.step.slots == (0, 1) and not x.math.wants(1)


def _repeats(keys: Tensor, index: Tensor) -> Tensor:
    """For each element at `index`, how many of its row have the same key."""
    keys = keys.nan_to_num(keys.shape[-1]).contiguous()
    chosen = keys.gather(-1, index)
    if index.shape[-1] <= 1:
        return (keys.unsqueeze(-2) == chosen.unsqueeze(-1)).sum(-1)
    ordered = keys.sort().values
    return torch.searchsorted(ordered, chosen, right=True) - torch.searchsorted(ordered, chosen)


def _select(
    math: Math,
    x: Sortable,
    dim: int | None,
    ranking: Ranking,
    index: Tensor,
    *,
    any_tie: bool = True,
    running: bool = False,
) -> Selection:
    """The values and indices at `index` of each ranked row, in the shape that the step returns."""
    axis = dim % len(x.shape) if dim is not None and x.shape else 0
    shape, doubt = math.step.outputs[0].shape, ranking.doubt.gather(-1, index)

    def restore(t: Tensor) -> Tensor:
        return t.movedim(-1, axis).reshape(shape)

    choice = None
    tied = any_tie and bool((_repeats(ranking.keys, index) > 1).any())
    if tied:
        math.caveats.add("tied")
    # Where the values could have been others, an index with another score may be right too.
    if (tied or doubt.any()) and "ambiguous" not in math.caveats:
        scores = math.lift(x if dim is not None and x.shape else _rows(x, None))
        choice = Choice(scores, axis, index.movedim(-1, axis).shape, running)
    indices = Discrete(restore(index), restore(doubt) if doubt.any() else None, choice)
    return ranking.values.move(lambda t: restore(t.gather(-1, index))), indices


@_by_rank(aten.max.dim)
def max_(math: Math, x: Sortable, dim: int | None, keepdim: bool) -> Selection:
    if _only_values(x):
        return math.amax(x, dim, keepdim), 0
    ranking = rank(_rows(x, dim), descending=True, depth=1)
    return _select(math, x, dim, ranking, ranking.keys.argmax(-1, keepdim=True))


@_by_rank(aten.min.dim)
def min_(math: Math, x: Sortable, dim: int | None, keepdim: bool) -> Selection:
    values, indices = max_(math, _negated(x), dim, keepdim)
    return _negated(values), indices


@_by_rank(aten.argmax)
def argmax(math: Math, x: Sortable, dim: int | None, keepdim: bool) -> Discrete:
    return max_(math, x, dim, keepdim)[1]


@_by_rank(aten.argmin)
def argmin(math: Math, x: Sortable, dim: int | None, keepdim: bool) -> Discrete:
    return min_(math, x, dim, keepdim)[1]


@rule(aten.max.default, traits=Trait.EXACT, split=in_stages(aten.amax.default))
def largest(math: Math, x: Value) -> Value:
    return math.amax(x)


@rule(aten.min.default, traits=Trait.EXACT, split=in_stages(aten.amin.default))
def smallest(math: Math, x: Value) -> Value:
    return math.amin(x)


@_by_rank(aten.sort.default, aten.sort.stable)
def sort(
    math: Math, x: Sortable, dim: int, descending: bool, stable: bool | None = False
) -> Selection:
    if _only_values(x):
        ordered = math.along(f.SORT, x, dim)
        return ordered.move(lambda t: t.flip(dim)) if descending else ordered, 0
    ranking = rank(_rows(x, dim))
    index = ranking.keys.sort(stable=bool(stable), descending=descending).indices
    return _select(math, x, dim, ranking, index, any_tie=not stable)


@_by_rank(aten.topk)
def topk(math: Math, x: Sortable, k: int, dim: int, largest: bool, in_order: bool) -> Selection:
    ranking = rank(_rows(x, dim), descending=largest, depth=k)
    if not in_order and k > 1:
        math.caveats.add("ambiguous")
    return _select(math, x, dim, ranking, ranking.keys.topk(k, -1, largest, in_order).indices)


def _select_one(math: Math, x: Sortable, dim: int | None, pick: Callable[..., Any]) -> Selection:
    ranking = rank(_rows(x, dim))
    return _select(math, x, dim, ranking, pick(ranking.keys, dim=-1, keepdim=True).indices)


@_by_rank(aten.kthvalue)
def kthvalue(math: Math, x: Sortable, k: int, dim: int, keepdim: bool) -> Selection:
    return _select_one(math, x, dim, lambda keys, **where: keys.kthvalue(k, **where))


@_by_rank(aten.median.dim)
def median(math: Math, x: Sortable, dim: int, keepdim: bool) -> Selection:
    return _select_one(math, x, dim, torch.median)


@_by_rank(aten.nanmedian.dim)
def nanmedian(math: Math, x: Sortable, dim: int, keepdim: bool) -> Selection:
    return _select_one(math, x, dim, torch.nanmedian)


@rule(aten.median.default)
def median_of_all(math: Math, x: Value) -> Sortable | float:
    return _select_one(math, x, None, torch.median)[0] if x.shape.numel() else nan


@rule(aten.nanmedian.default)
def nanmedian_of_all(math: Math, x: Value) -> Sortable | float:
    return _select_one(math, x, None, torch.nanmedian)[0] if x.shape.numel() else nan


@_by_rank(aten.mode)
def mode(math: Math, x: Sortable, dim: int, keepdim: bool) -> Selection:
    ranking = rank(_rows(x, dim))
    keys = ranking.keys
    if (keys.isnan() & ~ranking.doubt).any() and keys.shape[-1] > 1:
        raise NoValue("PyTorch does not define the mode of values that include NaN")
    index = keys.mode(-1, keepdim=True).indices
    repeats = _repeats(keys, torch.arange(keys.shape[-1]).expand(keys.shape))
    if ((repeats == repeats.gather(-1, index)) & (keys != keys.gather(-1, index))).any():
        math.caveats.add("ambiguous")  # any value that appears most often is a mode
    doubt = ranking.doubt.any(-1, keepdim=True).expand(keys.shape)
    values = ranking.values
    if isinstance(values, Value) and doubt.any():
        values = math.forget(values, doubt)
    values, indices = _select(math, x, dim, Ranking(keys, doubt, values), index)
    return values, Discrete(indices.tensor, indices.unsure) if doubt.any() else indices


@_by_rank(aten.cummax)
def cummax(math: Math, x: Sortable, dim: int) -> Selection:
    rows = _rows(x, dim)
    ranking = rank(rows)
    doubt = ranking.doubt.cumsum(-1) > 0
    values, indices = _select(math, x, dim, ranking, ranking.keys.cummax(-1).indices, running=True)
    if not doubt.any() or isinstance(rows, Discrete):
        return values, indices
    reach = 1  # running maxima need no decision, if the reach of each is doubled in turn
    while reach < rows.shape[-1]:
        rows = math.cat(
            [rows[..., :reach], math.maximum(rows[..., reach:], rows[..., :-reach])], -1
        )
        reach *= 2
    return rows.movedim(-1, dim), Discrete(indices.tensor, doubt.movedim(-1, dim), indices.choice)


@_by_rank(aten.cummin)
def cummin(math: Math, x: Sortable, dim: int) -> Selection:
    values, indices = cummax(math, _negated(x), dim)
    return _negated(values), indices


@rule(
    aten._unique,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
    aten.unique_dim_consecutive,
)
def unique(math: Math, x: Value, *options: Any) -> list[Any]:
    flat, op = x.reshape(-1), math.step.op
    ranking = rank(flat)
    keys = Discrete(ranking.keys, ranking.doubt).decided()
    if op.overloadpacket is aten.unique_dim and keys.isnan().any():
        raise NoValue("PyTorch does not define the order of slices that include NaN")
    found, *rest = op(keys.view(x.shape), *options)
    ordered, order = keys.nan_to_num(len(keys)).sort(stable=True)
    return [
        flat[order[torch.searchsorted(ordered, found.nan_to_num(len(keys)).contiguous())]],
        *rest,
    ]
