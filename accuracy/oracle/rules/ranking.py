"""The true order of values, as exact keys on which torch's own ordering operators can run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import TypeAlias

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.rules.values import Discrete, Value

#: As a rule's annotation, this leaves integers as they are.
Sortable: TypeAlias = Value | Discrete
#: Whether the elements at some flat positions come strictly before those at others.
Precedes = Callable[[Tensor, Tensor], Discrete]


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each field has the shape of the ranked rows."""

    #: Exact numbers with the order, the ties and the NaNs of the true values.
    keys: Tensor
    #: The elements whose place in their row is not proven.
    doubt: Tensor
    #: The elements; for one in doubt, whichever value truly belongs in the place it was given.
    values: Sortable


def certain(decision: Discrete) -> Tensor:
    return decision.tensor & ~decision.doubt


def rank(x: Sortable, *, descending: bool = False, depth: int | None = None) -> Ranking:
    """Rank along the last dimension, with NaN as the largest value.

    With a `depth`, only that many leading places and their ties are worked out.
    """
    if isinstance(x, Discrete):
        doubt = x.doubt.any(-1, keepdim=True).expand(x.shape)
        keys = x.tensor.long() if x.tensor.dtype == torch.bool else x.tensor
        return Ranking(keys, doubt, Discrete(x.tensor, None if x.unsure is None else doubt))
    math, count = x.math, x.shape[-1]
    guess = math.approximate(x)
    if count <= 1 or guess.numel() == 0 or depth == 0:
        return Ranking(guess, torch.zeros_like(guess, dtype=torch.bool), x)
    depth, is_nan = depth or count, math.isnan(x)
    precedes = _precedes(x, is_nan, descending)
    places = torch.arange(count, device=guess.device)
    offsets = torch.arange(0, guess.numel(), count, device=guess.device).view(*x.shape[:-1], 1)
    order = guess.argsort(dim=-1, stable=True, descending=descending) + offsets
    # Each leading element is checked against the next, and the last of them against all the rest.
    anchors = places[:-1].clamp(max=depth - 1)
    falls = precedes(order[..., 1:], order[..., anchors])
    if certain(falls).any():
        order = _repaired(precedes, order, certain(falls).any(-1), depth)
        falls = precedes(order[..., 1:], order[..., anchors])
    rises = precedes(order[..., anchors], order[..., 1:])
    unproven = falls.tensor | falls.doubt | rises.doubt
    ties = torch.nn.functional.pad(~rises.tensor & ~unproven, (1, 0))
    leading = places[:depth].masked_fill(ties[..., :depth], 0).cummax(-1).values
    levels = torch.cat([leading, leading[..., -1:].where(ties[..., depth:], places[depth:])], -1)
    place_of = torch.empty_like(order).scatter_(-1, order - offsets, places.expand(x.shape))
    keys = (-levels if descending else levels).gather(-1, place_of).double()
    keys = keys.masked_fill(is_nan.tensor, nan)
    doubt = unproven.any(-1, keepdim=True).expand(x.shape)
    if not doubt.any():
        return Ranking(keys, doubt, x)
    ascending = count - 1 - place_of if descending else place_of
    return _in_doubt(x, keys, doubt, ascending, doubt & (place_of < depth))


def _precedes(x: Value, is_nan: Discrete, descending: bool) -> Precedes:
    flat, has_nan = x.reshape(-1), bool((is_nan.tensor | is_nan.doubt).any())

    def less(a: Tensor, b: Tensor) -> Discrete:
        decision = flat[a] < flat[b]
        if has_nan:
            return decision | (~is_nan.move(lambda t: t.take(a)) & is_nan.move(lambda t: t.take(b)))
        return decision

    return (lambda a, b: less(b, a)) if descending else less


def _repaired(precedes: Precedes, order: Tensor, rows: Tensor, depth: int) -> Tensor:
    """Quicksort the rows that float64 misordered, all partitions at once, by true comparisons."""
    count, elements = order.shape[-1], order.flatten()
    places = torch.arange(len(elements), device=order.device)
    partitions, unsorted = places // count, rows.flatten().repeat_interleave(count)
    while True:
        _, member_of, sizes = partitions.unique_consecutive(return_inverse=True, return_counts=True)
        starts = (sizes.cumsum(0) - sizes)[member_of]
        pivots = starts + sizes[member_of] // 2
        moving = unsorted & (starts % count < depth) & (places != pivots)
        if not moving.any():
            return elements.view(order.shape)
        own, pivot = elements[moving], elements[pivots[moving]]
        sides = torch.zeros_like(places)
        sides[moving] = certain(precedes(pivot, own)).long() - certain(precedes(own, pivot)).long()
        partitions, shuffle = (3 * starts + sides).sort(stable=True)
        elements, unsorted = elements[shuffle], sides[shuffle] != 0


def _in_doubt(x: Value, keys: Tensor, doubt: Tensor, ascending: Tensor, asked: Tensor) -> Ranking:
    """Order statistics need no decision, and an element between its neighbours' has its place."""
    math = x.math
    edge, ordered = math.full((*x.shape[:-1], 1), inf), math.rows(f.SORT, x)
    ladder = math.cat([-edge, ordered, edge], -1)
    lower, upper = ladder.gather(-1, ascending)[asked], ladder.gather(-1, ascending + 2)[asked]
    doubt = doubt.clone()
    doubt[asked] = ~certain((lower < x[asked]) & (x[asked] < upper))
    return Ranking(keys, doubt, math.where(doubt, ordered.gather(-1, ascending), x))
