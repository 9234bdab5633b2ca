"""Pairwise p-norm distances and their gradients."""

from __future__ import annotations

from math import inf

import torch

from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.reductions import vector_norm
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Value

# Each difference takes about a hundred bytes on its way to a distance.
_MOST_DIFFERENCES = 2**24


def _check_size(count: int) -> None:
    if count > _MOST_DIFFERENCES:
        raise NoValue(
            f"the distances need {count:,} differences and the limit is {_MOST_DIFFERENCES:,}; "
            "use fewer points"
        )


def _count(a: Value, b: Value) -> int:
    return (
        torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]).numel()
        * a.shape[-2]
        * b.shape[-2]
        * a.shape[-1]
    )


def _differences(a: Value, b: Value) -> Value:
    _check_size(_count(a, b))
    return a.unsqueeze(-2) - b.unsqueeze(-3)


def _length(math: Math, difference: Value, p: float) -> Value:
    if difference.shape[-1] == 0:
        return math.full(difference.shape[:-1], 0.0)
    return vector_norm(math, difference, p, -1)


def _slope(math: Math, difference: Value, distance: Value, p: float) -> Value:
    """The derivative of the distance by each difference, taken as 0 where that is 0."""
    size, distance = abs(difference), distance.unsqueeze(-1)
    if p in (0, 1):
        slope = math.full(size.shape, p)
    elif p == inf:
        slope = math.lift(math.equal(size, distance))
    elif p == 2:
        return math.where(math.equal(distance, 0), 0.0, difference / distance)
    else:
        slope = (size / distance) ** (math.lift(p) - 1)
    return math.where(math.equal(difference, 0), 0.0, math.copysign(slope, difference))


@rule(aten._cdist_forward, aten._euclidean_dist)
def cdist(math: Math, a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    if p == 2 and _count(a, b) > _MOST_DIFFERENCES:  # the same value, in less memory
        squares = math.sum(a * a, -1, keepdim=True) + math.sum(b * b, -1).unsqueeze(-2)
        return math.sqrt(math.maximum(squares - 2 * (a @ b.mT), 0))
    return _length(math, _differences(a, b), p)


@rule(aten._cdist_backward)
def cdist_backward(math: Math, grad: Value, a: Value, b: Value, p: float, distance: Value) -> Value:
    return math.sum(grad.unsqueeze(-1) * _slope(math, _differences(a, b), distance, p), -2)


def _pairs(x: Value) -> tuple[torch.Tensor, Value]:
    """The two rows of each pair, and their difference."""
    count, width = x.shape
    _check_size(count * (count - 1) // 2 * width)
    pairs = torch.triu_indices(count, count, 1)
    return pairs, x[pairs[0]] - x[pairs[1]]


@rule(aten._pdist_forward)
def pdist(math: Math, x: Value, p: float) -> Value:
    return _length(math, _pairs(x)[1], p)


@rule(aten._pdist_backward)
def pdist_backward(math: Math, grad: Value, x: Value, p: float, distance: Value) -> Value:
    pairs, difference = _pairs(x)
    pulls = (grad.unsqueeze(-1) * _slope(math, difference, distance, p)).mT
    return math.index_sum(math.cat([pulls, -pulls], -1), pairs.flatten(), x.shape[0]).mT
