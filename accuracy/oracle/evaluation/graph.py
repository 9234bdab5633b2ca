"""A graph of array primitives whose elements are computed at high precision only on demand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flint import arb, arb_mat
from torch import Tensor

from accuracy.oracle.enclosures import numbers, scalars
from accuracy.oracle.enclosures.arithmetic import Function, Mover, NoValue, RowFunction
from accuracy.oracle.enclosures.functions import MULTIPLY, SUM
from accuracy.oracle.enclosures.interval import Interval
from accuracy.oracle.enclosures.numbers import UNKNOWN, Number

Indices = np.ndarray  # flat positions
Numbers = np.ndarray  # of objects

# `arb_mat` multiplies and adds in this share of the time of one operation called from Python.
_MATRIX_TERM = 0.01


def objects(items: Sequence[Any]) -> Numbers:
    return np.fromiter(items, dtype=object, count=len(items))


@dataclass(frozen=True)
class Plan:
    """How to compute some elements of a node: what they read, at what cost, and how."""

    sources: Sequence[Indices]
    cost: float
    compute: Callable[..., Sequence[Number]]


class Node:
    """An interval, and the means to do better. This base class has no such means."""

    _serial = itertools.count()

    def __init__(self, interval: Interval, operands: Sequence[Node] = ()) -> None:
        self.interval = interval
        self.operands = () if interval.is_point else operands
        self.serial = next(self._serial)
        self.fingerprints: Tensor | None = None
        #: For each precision, sorted positions and their numbers.
        self.computed: dict[int, tuple[Indices, Numbers]] = {}

    @property
    def shape(self) -> torch.Size:
        return self.interval.low.shape

    def plan(self, indices: Indices, use_mpmath: bool) -> Plan:
        return Plan((), 0, lambda: [UNKNOWN] * len(indices))

    def exact_at(self, indices: Indices) -> tuple[np.ndarray, np.ndarray]:
        """Which of the elements the interval already pins down, and their values."""
        low, high = (_take(end, indices) for end in (self.interval.low, self.interval.high))
        return ~(low < high), low

    def ancestry(self, skip: Callable[[Node], bool]) -> Iterator[Node]:
        """This node and those it depends on, oldest first, not looking past those to `skip`."""
        found, pending = set(), [self]
        while pending:
            node = pending.pop()
            if node not in found and not skip(node):
                found.add(node)
                pending.extend(node.operands)
        return iter(sorted(found, key=lambda node: node.serial))


def _take(tensor: Tensor, indices: Indices) -> np.ndarray:
    return tensor.take(torch.from_numpy(indices).to(tensor.device)).cpu().numpy()


def broadcast_positions(indices: Indices, shape: torch.Size, source: torch.Size) -> Indices:
    """Where elements of a broadcast array of `shape` come from."""
    if shape == source:
        return indices
    if source.numel() == 1:
        return np.zeros_like(indices)
    places = np.unravel_index(indices, shape)[len(shape) - len(source) :]
    return np.ravel_multi_index(places, source, mode="clip")


class Applied(Node):
    def __init__(self, interval: Interval, operands: Sequence[Node], function: Function) -> None:
        super().__init__(interval, operands)
        self.function = function

    def plan(self, indices: Indices, use_mpmath: bool) -> Plan:
        slow = self.function.mpmath is not None and (use_mpmath or self.function.arb is None)
        return Plan(
            [broadcast_positions(indices, self.shape, x.shape) for x in self.operands],
            len(indices) * self.function.cost * (10 if slow else 1),
            lambda *columns: scalars.apply(self.function, columns, use_mpmath),
        )


class Moved(Node):
    def __init__(self, interval: Interval, operands: Sequence[Node], mover: Mover) -> None:
        super().__init__(interval, operands)
        self.mover = mover

    def plan(self, indices: Indices, use_mpmath: bool) -> Plan:
        # Moving the elements' serial numbers shows where each came from. Zero stays for fill.
        bounds = np.cumsum([1, *(x.shape.numel() for x in self.operands)]).tolist()
        spans = list(itertools.pairwise(bounds))
        device = self.interval.low.device
        labels = (
            torch.arange(*span, device=device).reshape(x.shape)
            for span, x in zip(spans, self.operands, strict=True)
        )
        origins = _take(self.mover(*labels), indices)
        masks = [(origins >= start) & (origins < stop) for start, stop in spans]

        def compute(*parts: Numbers) -> Any:
            result = np.full(len(indices), 0.0, dtype=object)
            for mask, part in zip(masks, parts, strict=True):
                result[mask] = part
            return result

        sources = [origins[mask] - start for mask, start in zip(masks, bounds, strict=False)]
        return Plan(sources, len(indices) * 0.1, compute)


class Rows(Node):
    def __init__(self, interval: Interval, operands: Sequence[Node], function: RowFunction) -> None:
        super().__init__(interval, operands)
        self.function = function

    def plan(self, indices: Indices, use_mpmath: bool) -> Plan:
        count, width = self.operands[0].shape[-1], self.shape[-1]
        rows, which = np.unique(indices // width, return_inverse=True)

        def compute(flat: Numbers) -> Any:
            results = [self._row(row) for row in flat.reshape(len(rows), count).tolist()]
            return [results[row][place] for row, place in zip(which, indices % width, strict=True)]

        sources = (rows[:, None] * count + np.arange(count)).ravel()
        return Plan([sources], len(rows) * self.function.cost(count), compute)

    def _row(self, row: list[Number]) -> Sequence[Number]:
        if not self.function.total:
            row = [numbers.to_ball(x) for x in row]
            if not all(x.is_finite() for x in row):
                return [UNKNOWN] * self.shape[-1]
        try:
            return [scalars.normalised(x) for x in self.function.arb(row)]
        except (NoValue, ZeroDivisionError):
            return [UNKNOWN] * self.shape[-1]


class Product(Node):
    def plan(self, indices: Indices, use_mpmath: bool) -> Plan:
        a, b = self.operands
        count, height, width = a.shape[-1], self.shape[-2], self.shape[-1]
        row = indices // width
        column = indices % width + (row // height * width if len(b.shape) > 2 else 0)
        rows, row_of = np.unique(row, return_inverse=True)
        columns, column_of = np.unique(column, return_inverse=True)
        inner = np.arange(count)
        sources = [
            (rows[:, None] * count + inner).ravel(),
            ((columns // width * count * width + columns % width)[:, None] + inner * width).ravel(),
        ]
        batch_of = column // width
        blocks = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(batch_of)) + 1)
        areas = [len(set(row_of[block])) * len(set(column_of[block])) for block in blocks]

        def compute(left: Numbers, right: Numbers) -> Any:
            left, right = left.reshape(-1, count), right.reshape(-1, count)
            result = np.empty(len(indices), dtype=object)
            for block, area in zip(blocks, areas, strict=True):
                dense = area * _MATRIX_TERM < len(block)
                result[block] = objects(_dots(left, right, row_of[block], column_of[block], dense))
            return result

        terms = sum(
            min(area * _MATRIX_TERM, len(block)) for block, area in zip(blocks, areas, strict=True)
        )
        return Plan(sources, count * (terms + len(rows) + len(columns)), compute)


def _dots(
    left: Numbers, right: Numbers, rows: Indices, columns: Indices, dense: bool
) -> list[Number]:
    """The dot product of `left[i]` and `right[j]` for each pair of `rows` and `columns`."""

    def careful(i: int, j: int) -> Number:
        return SUM.arb(scalars.apply(MULTIPLY, [left[i], right[j]], False))[0]

    pairs = list(zip(rows.tolist(), columns.tolist(), strict=True))
    if not dense or left.shape[1] < 4:
        return [scalars.normalised(careful(i, j)) for i, j in pairs]
    row_at = {i: place for place, i in enumerate(np.unique(rows).tolist())}
    column_at = {j: place for place, j in enumerate(np.unique(columns).tolist())}

    def matrix(block: Numbers) -> arb_mat:
        return arb_mat(len(block), block.shape[1], [numbers.to_ball(x) for x in block.ravel()])

    product = matrix(left[list(row_at)]) * matrix(right[list(column_at)].T)
    results: list[arb] = [product[row_at[i], column_at[j]] for i, j in pairs]
    return [
        scalars.normalised(x if x.is_finite() else careful(*pair))
        for x, pair in zip(results, pairs, strict=True)
    ]
