"""The arithmetic of intervals that escalate to Arb, element by element."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Decision,
    Function,
    Mover,
    Relation,
    RowFunction,
)
from accuracy.oracle.enclosures.numbers import Number
from accuracy.oracle.evaluation.fingerprints import fingerprints
from accuracy.oracle.evaluation.graph import (
    Applied,
    Indices,
    Moved,
    Node,
    Numbers,
    Plan,
    Product,
    Rows,
    broadcast_positions,
    objects,
)
from accuracy.oracle.evaluation.intervals import Intervals
from accuracy.oracle.limits import FIRST_PRECISION, Limits

# Where a program has undefined values, an element that is still wholly unknown at this precision
# is taken to depend on them, and is left.
_PRECISION_FOR_UNDEFINED = 2048
# A decision that is still open at this precision is probably an exact tie, and often one on which
# no result depends. All such decisions together get only a share of the effort.
_PRECISION_OF_TIES = 2048
_SHARE_FOR_TIES = 0.05


class OutOfEffort(Exception):
    """The requested elements would cost more than is left."""


class Refinement(Arithmetic[Node]):
    """Keeps how each interval was made, and makes each decision as precisely as it needs."""

    def __init__(self, intervals: Intervals, limits: Limits, *, use_mpmath: bool = False) -> None:
        self.intervals, self.limits, self.use_mpmath = intervals, limits, use_mpmath
        self.device = intervals.device
        self.effort_left = limits.effort
        self.ran_out_of_effort = False
        self.effort_for_ties = limits.effort * _SHARE_FOR_TIES
        self.has_undefined = False

    def exact(self, tensor: Tensor) -> Node:
        return Node(self.intervals.exact(tensor))

    def number(self, value: float) -> Node:
        return Node(self.intervals.number(value))

    def unknown(self, shape: Sequence[int]) -> Node:
        self.has_undefined = True
        return Node(self.intervals.unknown(shape))

    def shape(self, x: Node) -> torch.Size:
        return x.shape

    def apply(self, function: Function, *operands: Node) -> Node:
        return Applied(
            self.intervals.apply(function, *(x.interval for x in operands)), operands, function
        )

    def move(self, mover: Mover, *operands: Node) -> Node:
        return Moved(self.intervals.move(mover, *(x.interval for x in operands)), operands, mover)

    def rows(self, function: RowFunction, x: Node) -> Node:
        return Rows(self.intervals.rows(function, x.interval), [x], function)

    def matmul(self, a: Node, b: Node) -> Node:
        return Product(self.intervals.matmul(a.interval, b.interval), [a, b])

    def approximate(self, x: Node) -> Tensor:
        middle = x.interval.middle()
        if x.interval.is_point:
            return middle
        poor = ~x.interval.exact() & ~(
            x.interval.high - x.interval.low < middle.abs() * 2.0**-20 + 2.0**-900
        )

        def rough(number: Number) -> float | None:
            return float(number) if numbers.is_known(number) else None

        return self._decide([x], Decision(middle, poor), rough).tensor

    def compare(self, relation: Relation, a: Node, b: Node) -> Decision:
        decision = self.intervals.compare(relation, a.interval, b.interval)
        if decision.unsure is None:
            return decision
        if relation != "ordered":
            same = decision.unsure & (fingerprints(a) == fingerprints(b))
            if same.any():  # equal, unless they are NaN
                ordered = self.compare("ordered", a, a)
                tensor = torch.where(same, ordered.tensor & (relation != "less"), decision.tensor)
                proven = same if ordered.unsure is None else same & ~ordered.unsure
                decision = Decision(tensor, decision.unsure & ~proven)
        return self._decide([a, b], decision, lambda x, y: numbers.holds(relation, x, y))

    def resolve(self, x: Node) -> Decision:
        def as_float(number: Number) -> float | None:
            low, high = numbers.float_ends(number)
            return None if low < high or (type(number) is not float and number != low) else low

        return self._decide([x], self.intervals.resolve(x.interval), as_float)

    def _decide(self, nodes: list[Node], decision: Decision, judge: Callable[..., Any]) -> Decision:
        if decision.unsure is None or not decision.unsure.any():
            return Decision(decision.tensor)
        shape = decision.tensor.shape
        places = decision.unsure.expand(shape).reshape(-1).nonzero()[:, 0].cpu().numpy()
        answers = self.refine(nodes, shape, places, lambda _, *row: judge(*row), deciding=True)
        settled = np.array([answer is not None for answer in answers], dtype=bool)
        tensor = decision.tensor.clone(memory_format=torch.contiguous_format)
        known = [answer for answer in answers if answer is not None]
        tensor.view(-1)[places[settled]] = torch.tensor(
            known, dtype=tensor.dtype, device=tensor.device
        )
        if settled.all():
            return Decision(tensor)
        unsure = torch.zeros_like(tensor, dtype=torch.bool)
        unsure.view(-1)[places[~settled]] = True
        return Decision(tensor, unsure)

    def refine(
        self,
        nodes: list[Node],
        shape: torch.Size,
        places: Indices,
        judge: Callable[..., Any],
        *,
        deciding: bool = False,
    ) -> list[Any]:
        """For each place, the first answer of `judge(place, *numbers)` that is not None."""
        answers: list[Any] = [None] * len(places)
        pending = np.arange(len(places))
        for bits in self.limits.precisions():
            if not len(pending):
                break
            on_ties = deciding and bits > _PRECISION_OF_TIES
            allowed = min(self.effort_left, self.effort_for_ties) if on_ties else self.effort_left
            with numbers.working_precision(bits):
                try:
                    wanted = [
                        (x, broadcast_positions(places[pending], shape, x.shape)) for x in nodes
                    ]
                    columns, cost = self._compute(wanted, bits, allowed)
                except OutOfEffort:
                    self.ran_out_of_effort = self.ran_out_of_effort or not on_ties
                    break
                self.effort_left -= cost
                self.effort_for_ties -= cost * on_ties
                hopeless = self.has_undefined and bits >= _PRECISION_FOR_UNDEFINED
                remaining = []
                for index, place, *row in zip(
                    pending.tolist(), places[pending].tolist(), *columns, strict=True
                ):
                    answers[index] = judge(place, *row)
                    if answers[index] is None and (not hopeless or all(map(numbers.is_known, row))):
                        remaining.append(index)
            pending = np.array(remaining, dtype=np.int64)
        return answers

    def _compute(
        self, wanted: list[tuple[Node, Indices]], bits: int, allowed: float
    ) -> tuple[list[Numbers], float]:
        """Find every element needed and its cost, going backwards, then compute them forwards."""
        demands: dict[Node, list[Indices]] = {}
        queue: list[tuple[int, Node]] = []

        def demand(node: Node, indices: Indices) -> None:
            if node not in demands:
                heapq.heappush(queue, (-node.serial, node))
            demands.setdefault(node, []).append(indices)

        for node, indices in wanted:
            demand(node, indices)
        scale, cost = 0.65 + (bits / (2 * FIRST_PRECISION)) ** 1.5, 0.0
        work: list[tuple[Node, Indices, np.ndarray, np.ndarray, Plan | None]] = []
        while queue:
            node = heapq.heappop(queue)[1]
            indices = np.unique(np.concatenate(demands.pop(node)))
            if bits in node.computed:
                indices = np.setdiff1d(indices, node.computed[bits][0], assume_unique=True)
            exact, values = node.exact_at(indices)
            plan = None if exact.all() else node.plan(indices[~exact], self.use_mpmath)
            cost += exact.sum() * 0.5 + (plan.cost * scale if plan else 0)
            if cost > allowed:
                raise OutOfEffort
            work.append((node, indices, exact, values[exact], plan))
            for operand, sources in zip(node.operands, plan.sources if plan else (), strict=False):
                demand(operand, sources)
        for node, indices, exact, values, plan in reversed(work):
            results = np.empty(len(indices), dtype=object)
            results[exact] = objects([numbers.from_float(x) for x in values.tolist()])
            if plan:
                parts = (
                    _look_up(x, at, bits) for x, at in zip(node.operands, plan.sources, strict=True)
                )
                results[~exact] = objects(plan.compute(*parts))
            _remember(node, indices, results, bits)
        return [_look_up(node, indices, bits) for node, indices in wanted], cost


def _look_up(node: Node, indices: Indices, bits: int) -> Numbers:
    positions, results = node.computed[bits]
    return results[np.searchsorted(positions, indices)]


def _remember(node: Node, indices: Indices, results: Numbers, bits: int) -> None:
    if bits in node.computed:
        indices, results = (
            np.concatenate(pair)
            for pair in zip(node.computed[bits], (indices, results), strict=True)
        )
        order = indices.argsort(kind="stable")
        indices, results = indices[order], results[order]
    node.computed[bits] = indices, results
