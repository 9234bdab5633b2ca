"""Writes through indices, with and without a reduction, and reductions of segments.

Each operator only works out the flat position that each source element goes to.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf, nan

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import indexed
from accuracy.oracle.rules.ranking import certain
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Discrete, Value

_DUPLICATES = (
    "several different values are written to one element, and PyTorch may keep any of them"
)
_ALIASES = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}
_EMPTY_SEGMENT = {"sum": 0.0, "mean": nan, "prod": 1.0, "max": -inf, "min": inf}


def _positions(x: Value) -> Tensor:
    """The flat position of each element, with at least one dimension."""
    return torch.arange(x.shape.numel(), device=x.math.arithmetic.device).view(x.shape or (1,))


def _with(x: Value, targets: Tensor, values: Value) -> Value:
    """`x` with new values at distinct flat positions."""
    return x.math.move(
        lambda t, new: t.reshape(-1).index_put((targets,), new).view(t.shape), x, values
    )


def _fold(combine: Callable[[Value, Value], Value], x: Value, groups: Tensor) -> Value:
    """Combine the members of each group in pairs, until one is left of each."""
    groups, order = groups.sort(stable=True)
    x = x[order]
    while True:
        places = torch.arange(len(groups), device=groups.device)
        second = (places - torch.searchsorted(groups, groups)) % 2 == 1
        if not second.any():
            return x
        paired = places[second]
        x, groups = (
            _with(x, paired - 1, combine(x[paired - 1], x[paired]))[~second],
            groups[~second],
        )


def _overwrite(math: Math, x: Value, targets: Tensor, source: Value) -> Value:
    touched, groups = targets.unique(return_inverse=True)
    places = torch.arange(len(targets), device=targets.device)
    last = torch.zeros_like(touched).scatter_reduce(0, groups, places, "amax")
    values, lost = source[last], places != last[groups]
    if lost.any():
        a, b = source[lost], values[groups[lost]]
        same = math.equal(a, b) | (math.isnan(a) & math.isnan(b))
        clashes = groups[lost][~certain(same)]
        if len(clashes):
            mask = torch.zeros_like(touched, dtype=torch.bool).index_fill(0, clashes, True)
            values = math.forget(values, mask, _DUPLICATES if certain(~same).any() else "")
    return _with(x, touched, values)


def _write(
    math: Math,
    x: Value,
    targets: Tensor,
    source: Value,
    reduce: str | None,
    include_self: bool = True,
) -> Value:
    """Send each element of `source`, which broadcasts, to the flat position in `targets`."""
    if targets.numel() == 0:
        return x
    source, targets = source.expand(*targets.shape).reshape(-1), targets.reshape(-1)
    if reduce is None:
        return _overwrite(math, x, targets, source)
    touched, groups = targets.unique(return_inverse=True)
    if include_self:
        source = math.cat([x.reshape(-1)[touched], source])
        groups = torch.cat([torch.arange(len(touched), device=groups.device), groups])
    reduce = _ALIASES.get(reduce, reduce)
    if reduce in ("sum", "mean"):
        total = math.index_sum(source, groups, len(touched))
        return _with(x, touched, total if reduce == "sum" else total / groups.bincount())
    combine = {"prod": operator.mul, "amax": math.maximum, "amin": math.minimum}[reduce]
    return _with(x, touched, _fold(combine, source, groups))


@rule(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_reduce.two,
)
def scatter(
    math: Math,
    x: Value,
    dim: int,
    index: Tensor,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if index.numel() == 0:
        return x
    index = torch.atleast_1d(index)
    if source.ndim:
        source = source[tuple(slice(size) for size in index.shape)]
    return _write(math, x, _positions(x).gather(dim, index.long()), source, reduce, include_self)


@rule(aten.scatter_add.default)
def scatter_add(math: Math, x: Value, dim: int, index: Tensor, source: Value) -> Value:
    return scatter(math, x, dim, index, source, "sum")


@rule(aten.index_reduce.default, aten.index_copy.default, axes=indexed)
def index_reduce(
    math: Math,
    x: Value,
    dim: int,
    index: Tensor,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    targets = _positions(x).index_select(dim, index.reshape(-1))
    return _write(math, x, targets, source, reduce, include_self)


@rule(aten.index_add.default, axes=indexed)
def index_add(
    math: Math, x: Value, dim: int, index: Tensor, source: Value, *, alpha: complex
) -> Value:
    return index_reduce(
        math, x, dim, index, source if alpha == 1 else math.stored(source * alpha), "sum"
    )


@rule(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    math: Math,
    x: Value,
    indices: list[Discrete | None],
    source: Value,
    accumulate: bool,
    unsafe: bool = False,
) -> Value:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.tensor.dtype == torch.bool and source.shape.numel() == 1:
        # An undecided element of a mask then spoils only itself.
        mask = mask.move(lambda t: t.reshape((*t.shape, *[1] * (x.ndim - t.ndim))))
        return math.where(mask, x + source.reshape() if accumulate else source.reshape(), x)
    plain = [None if index is None else index.decided() for index in indices]
    targets = aten.index(_positions(x).view(x.shape), plain)
    source = source.reshape(*source.shape[max(source.ndim - targets.ndim, 0) :])
    return _write(math, x, targets, source, "sum" if accumulate else None)


@rule(aten.put.default)
def put(math: Math, x: Value, index: Tensor, source: Value, accumulate: bool) -> Value:
    return _write(
        math,
        x,
        _positions(x).take(index),
        source.reshape(*index.shape),
        "sum" if accumulate else None,
    )


@rule(aten.segment_reduce.default)
def segment_reduce(
    math: Math,
    x: Value,
    reduce: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Value | None,
) -> Value:
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    shape, axis = math.step.outputs[0].shape, offsets.ndim - 1
    trailing = (..., *[None] * (x.ndim - 1 - axis))
    along = torch.arange(x.shape[axis], device=offsets.device).expand(x.shape[: axis + 1])
    segments = torch.searchsorted(offsets.long().contiguous(), along.contiguous(), right=True) - 1
    segments = segments[trailing].expand(x.shape)
    inside = (segments >= 0) & (segments < shape[axis])
    start = math.full(shape, _EMPTY_SEGMENT[reduce] if initial is None else initial)
    if start.shape.numel() == 0:
        return start
    targets = _positions(start).gather(axis, segments.clamp(0, shape[axis] - 1))[inside]
    result = _write(
        math, start, targets, x[inside], "sum" if reduce == "mean" else reduce, initial is not None
    )
    return result / offsets.diff().clamp(min=1)[trailing] if reduce == "mean" else result
