"""Embedding bags, renormalised tables and their gradients."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import labelled
from accuracy.oracle.rules.ranking import rank
from accuracy.oracle.rules.reductions import renorm
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Discrete, Value
from accuracy.oracle.rules.windows import Windows

_MEAN, _MAX = 1, 2


@rule(aten.embedding_dense_backward, axes=labelled("grad_output: d, indices: _ -> d"))
def embedding_backward(
    math: Math, gradient: Value, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Value:
    indices = indices.reshape(-1).long()
    used = (indices != padding).nonzero()[:, 0]
    sums = math.index_sum(
        gradient.reshape(len(indices), gradient.shape[-1])[used].mT, indices[used], rows
    )
    return (
        sums / torch.bincount(indices, minlength=rows).clamp(min=1) if by_frequency else sums
    ).mT


@rule(aten.embedding_renorm)
def embedding_renorm(
    math: Math, table: Value, indices: Tensor, largest: Value, order: float
) -> Value:
    looked_up = torch.zeros(table.shape[0], 1, dtype=torch.bool).index_fill(
        0, indices.flatten().long(), True
    )
    return math.where(looked_up, renorm(math, table, order, 0, largest), table)


def _bags(indices: Tensor, offsets: Tensor, bags: int, padding: int) -> tuple[Tensor, ...]:
    """The places in `indices` that count, the bag of each, and the size of each bag."""
    places = torch.arange(len(indices))
    bag_of = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    used = ((indices != padding) & (bag_of < bags)).nonzero()[:, 0]
    return used, bag_of[used], torch.bincount(bag_of[used], minlength=bags)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    math: Math, table: Value, indices: Tensor, offsets: Tensor, *settings: Any
) -> list[Any]:
    _, mode, _, weights, _, padding = settings
    bags = math.step.outputs[0].shape[0]
    used, bag_of, counts = _bags(indices, offsets, bags, padding)
    rows = table[indices[used]].mT
    bookkeeping: list[Any] = [math.no_value("returns bookkeeping that differs between devices")] * 3
    if mode == _MAX:
        slots = torch.arange(max(int(counts.max()), 1) if bags else 1)
        members = ((counts.cumsum(0) - counts)[:, None] + slots).where(slots < counts[:, None], -1)
        candidates = Windows.of([len(used)], [members]).gather(math, rows, -inf)
        result = math.where(counts > 0, math.amax(candidates, -1), 0.0)
        if math.wants(3):  # the rows that won, which the gradient reads
            ranking = rank(candidates, descending=True, depth=1)
            winners = members.gather(1, ranking.keys.argmax(-1).mT)
            names = torch.nn.functional.pad(indices[used], (0, 1))[winners]
            bookkeeping[2] = Discrete(names, ranking.doubt.any(-1).mT)
    else:
        result = math.index_sum(
            rows if weights is None else math.stored(rows * weights[used]), bag_of, bags
        )
        result = math.stored(result) / counts.clamp(min=1) if mode == _MEAN else result
    return [result.mT, *bookkeeping]


@rule(aten._embedding_bag_backward)
def embedding_bag_backward(
    math: Math, gradient: Value, indices: Tensor, offsets: Tensor, *settings: Any
) -> Value:
    _, _, winners, rows, by_frequency, mode, _, weights, padding = settings
    if by_frequency:
        raise math.no_value("scales by frequency differently on each device")
    (bags, width), indices = gradient.shape, indices.long()
    used, bag_of, counts = _bags(indices, offsets, bags, padding)
    if mode == _MAX:
        places = winners.decided()[counts > 0] * width + torch.arange(width)
        sums = math.index_sum(gradient[counts > 0].reshape(-1), places.flatten(), rows * width)
        return sums.reshape(rows, width)
    terms = gradient[bag_of].mT
    terms = terms if weights is None else math.stored(terms * weights[used])
    terms = math.stored(terms / counts[bag_of]) if mode == _MEAN else terms
    return math.index_sum(terms, indices[used], rows).mT


@rule(aten._embedding_bag_per_sample_weights_backward)
def embedding_bag_weights_backward(
    math: Math, gradient: Value, table: Value, indices: Tensor, offsets: Tensor, *settings: Any
) -> Value:
    used, bag_of, _ = _bags(indices, offsets, gradient.shape[0], settings[-1])
    products = math.sum(gradient[bag_of] * table[indices[used]], -1)
    return math.index_sum(products, used, len(indices))
