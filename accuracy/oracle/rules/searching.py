"""Searches, membership tests and histograms, by comparisons of true values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.rules.algebra import Math, reduced_dims
from accuracy.oracle.rules.ranking import certain, rank
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Discrete, Operand, Value


def _compared(math: Math, x: Operand) -> Value:
    """A Python scalar is rounded as PyTorch rounds it for a comparison with the step's tensor."""
    if isinstance(x, int | float):
        dtype = torch.result_type(torch.empty(1, dtype=math.step.operands[0].dtype), x)
        return math.lift(
            torch.tensor(x, dtype=torch.float64).to(dtype) if dtype.is_floating_point else x
        )
    return math.lift(x)


def _insertion_points(edges: Value, x: Value, right: bool) -> tuple[Tensor, Tensor]:
    """The least and the greatest possible number of sorted `edges` before each of a row of `x`."""
    count, device = edges.shape[-1], x.math.arithmetic.device

    def bisect(if_unsure: bool) -> tuple[Tensor, bool]:
        start, hesitated = torch.zeros(x.shape, dtype=torch.int64, device=device), False
        for bit in reversed(range(count.bit_length())):
            probe = start + 2**bit
            edge = edges.gather(-1, probe.clamp(max=count) - 1)
            passed = ~(x < edge if right else x <= edge)
            hesitated = hesitated or passed.unsure is not None
            start = probe.where(
                passed.tensor.masked_fill(passed.doubt, if_unsure) & (probe <= count), start
            )
        return start, hesitated

    least, hesitated = bisect(False)
    return least, bisect(True)[0] if hesitated else least


@rule(aten.searchsorted)
def searchsorted(
    math: Math,
    edges: Value,
    x: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Discrete:
    x = _compared(math, x)
    edges = edges if sorter is None else edges.gather(-1, sorter)
    if certain(edges[..., 1:] < edges[..., :-1]).any() or certain(math.isnan(edges)).any():
        raise NoValue("a search has no one answer in a sequence that is not sorted, or holds NaN")
    least, most = _insertion_points(
        edges, x.reshape(-1) if edges.ndim == 1 else x, right or side == "right"
    )
    unsure = (least != most).view(x.shape)
    return Discrete(least.view(x.shape), unsure if unsure.any() else None)


@rule(aten.bucketize)
def bucketize(math: Math, x: Operand, edges: Value, *, out_int32: bool, right: bool) -> Discrete:
    return searchsorted(math, edges, x, out_int32=out_int32, right=right)


@rule(aten.isin)
def isin(
    math: Math, x: Operand, members: Operand, *, assume_unique: bool, invert: bool
) -> Discrete:
    x, members = _compared(math, x), _compared(math, members).reshape(-1)
    count = x.shape.numel()
    if count * members.shape[0] <= 2**16:
        found = math.equal(x.unsqueeze(-1), members).any(-1)
    else:
        ranking = rank(math.cat([x.reshape(-1), members]))
        inside, doubt = (
            torch.isin(ranking.keys[:count], ranking.keys[count:]),
            ranking.doubt[:count],
        )
        found = Discrete(inside.view(x.shape), doubt.view(x.shape) if doubt.any() else None)
    return ~found if invert else found


@rule(aten.nonzero, aten.nonzero_static, traits=Trait.EXACT)
def nonzero(math: Math, x: Discrete, **options: Any) -> Tensor:
    return math.step.op(x.decided(), **options)


@rule(aten.count_nonzero, traits=Trait.EXACT)
def count_nonzero(math: Math, x: Discrete, dim: int | list[int] | None) -> Discrete:
    dims = reduced_dims(len(x.shape), dim)
    return Discrete(
        x.tensor.count_nonzero(dims), None if x.unsure is None else x.doubt.count_nonzero(dims) > 0
    )


@rule(aten.bincount)
def bincount(math: Math, index: Tensor, weights: Value, minlength: int) -> Value:
    return math.index_sum(weights, index.long(), len(index.bincount(minlength=minlength)))


@dataclass(frozen=True, eq=False)
class _Axis:
    """One coordinate of a histogram."""

    edges: Value
    #: The range of bins that each point may be in, if it is `inside` any.
    first: Tensor
    last: Tensor
    inside: Discrete

    @property
    def size(self) -> int:
        return self.edges.shape[0] - 1

    @classmethod
    def between(cls, x: Value, edges: Value) -> _Axis:
        return cls(
            edges, *_insertion_points(edges[1:-1], x, True), (edges[0] <= x) & (x <= edges[-1])
        )

    @classmethod
    def even(cls, x: Value, size: int, ends: Sequence[float] | None, margin: float) -> _Axis:
        """Without `ends` the bins span the data. A span of no width grows by `margin` each way."""
        math = x.math
        spans_data = ends is None and x.shape[0] > 0
        low, high = (
            (math.amin(x), math.amax(x))
            if spans_data
            else (_compared(math, end) for end in ends or (0.0, 1.0))
        )
        if math.equal(low, high).decided():
            low, high = low - margin, high + margin
        steps = (high - low) * torch.arange(size + 1)
        inside = math.isfinite(x) if spans_data else (low <= x) & (x <= high)
        # Without a division, a point that lies on an edge is seen to do so.
        return cls(
            low + steps / size, *_insertion_points(steps[1:-1], (x - low) * size, True), inside
        )


def _histogram(math: Math, axes: list[_Axis], weight: Value | None, density: bool) -> Value:
    sizes, bins = [axis.size for axis in axes], torch.zeros_like(axes[0].first)
    inside, wavering = axes[0].inside, torch.zeros_like(bins, dtype=torch.bool)
    for axis in axes:
        bins, inside = bins * axis.size + axis.first, inside & axis.inside
        wavering |= axis.first != axis.last
    wavering = (wavering & inside.tensor) | inside.doubt
    counted = bins[inside.tensor]
    if weight is None:
        counts = math.lift(counted.bincount(minlength=prod(sizes))).reshape(*sizes)
    else:
        counts = math.index_sum(weight.reshape(-1)[inside.tensor], counted, prod(sizes)).reshape(
            *sizes
        )
    if wavering.any():
        reached = torch.zeros(sizes, dtype=torch.bool, device=bins.device)
        boxes = torch.stack([torch.stack([axis.first, axis.last + 1], -1) for axis in axes], 1)
        for box in boxes[wavering].unique(dim=0).tolist():
            reached[tuple(slice(*ends) for ends in box)] = True
        counts = math.forget(counts, reached)
    if density:
        counts = counts / math.sum(counts)
        for place, axis in enumerate(axes):
            counts = counts / (axis.edges[1:] - axis.edges[:-1]).reshape(
                -1, *[1] * (len(axes) - 1 - place)
            )
    return counts


def _axes(x: Value, bins: Sequence[int | Value], ends: Sequence[float] | None) -> list[_Axis]:
    points = x.reshape(x.shape.numel() // len(bins), len(bins))
    return [
        _Axis.even(points[:, place], edges, ends[2 * place : 2 * place + 2] if ends else None, 0.5)
        if isinstance(edges, int)
        else _Axis.between(points[:, place], edges)
        for place, edges in enumerate(bins)
    ]


@rule(aten.histc, traits=Trait.STEPPED)
def histc(math: Math, x: Value, bins: int, low: float, high: float) -> Value:
    axis = _Axis.even(x.reshape(-1), bins, None if low == high else (low, high), 1.0)
    return _histogram(math, [axis], None, False)


@rule(aten.histogram)
def histogram(
    math: Math,
    x: Value,
    bins: Operand,
    *,
    range: list[float] | None = None,
    weight: Value | None,
    density: bool,
) -> tuple[Value, Value]:
    axes = _axes(x, [bins if isinstance(bins, int) else math.lift(bins)], range)
    return _histogram(math, axes, weight, density), axes[0].edges


@rule(aten._histogramdd_from_bin_cts, aten._histogramdd_from_bin_tensors)
def histogramdd(
    math: Math,
    x: Value,
    bins: list[Any],
    *,
    range: list[float] | None = None,
    weight: Value | None,
    density: bool,
) -> Value:
    return _histogram(math, _axes(x, bins, range), weight, density)


@rule(aten._histogramdd_bin_edges)
def histogramdd_edges(
    math: Math, x: Value, bins: list[int], *, range: list[float] | None, **unused: Any
) -> list[Value]:
    return [axis.edges for axis in _axes(x, bins, range)]
