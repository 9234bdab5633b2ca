"""A program with its inputs, evaluated whole or, if it is elementwise, at chosen positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import Arithmetic
from accuracy.oracle.enclosures.interval import Interval
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.evaluation.graph import Node
from accuracy.oracle.evaluation.intervals import Intervals
from accuracy.oracle.evaluation.refinement import Refinement
from accuracy.oracle.limits import BYTES_EACH, Limits, current_limits
from accuracy.oracle.program import Program
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import shape_of
from accuracy.oracle.rules.values import Discrete, Value
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.tiles.slicing import cut, largest_tensor, walk
from accuracy.oracle.truth.result import Judge

#: Elements of an elementwise program that go through Arb together, which bounds the memory.
BATCH = 2**15
#: The same for the elements in the graph of another program.
_GRAPH = 2**18
#: The effort of cutting a graph out, and of each element in it.
_CUT, _EACH = 2000, 0.05
_CPU = torch.device("cpu")


def component(value: Value, part: int) -> Any:
    return (value.imag if part else value.real).data


def flat(x: Any, shape: Sequence[int], places: Tensor | None = None) -> Any:
    """An `Interval` or `Discrete` that broadcasts to `shape`, flat, at `places` or everywhere."""

    def pick(tensor: Tensor) -> Tensor:
        whole = tensor.expand(shape)
        if places is None:
            return whole.reshape(-1)
        return whole.reshape(-1)[places] if isinstance(x, Discrete) else whole.take(places)

    if isinstance(x, Discrete):
        return x.move(pick)
    low = pick(x.low)
    return Interval(low, low if x.is_point else pick(x.high), x.tame)


@dataclass(frozen=True, eq=False)
class Solver:
    program: Program
    use_mpmath: bool
    #: In place of the recorded inputs. An elementwise program always has them, flat.
    inputs: Sequence[Tensor] | None = None
    #: Where float64 does its work. Arb's is on the CPU.
    device: torch.device = _CPU
    #: Stands in for `evaluate` in float64, for a tile that shares values with others.
    run: Callable[[Program, Arithmetic[Any]], list[Outcome]] | None = None

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether to cut out the few elements that need Arb, and not keep a graph of them all."""
        if self.inputs is not None or self.program.is_elementwise:
            return False
        strided = all(x.layout == torch.strided for x in self.program.leaves.values())
        size = largest_tensor(self.program, streamed=False)
        return strided and size > min(_GRAPH, current_limits().tile(_CPU))

    def evaluate(
        self, arithmetic: Arithmetic[Any], places: Tensor | slice | None = None
    ) -> list[Outcome]:
        if self.run and not isinstance(arithmetic, Refinement):
            return self.run(self.program, arithmetic)
        inputs = self.inputs
        if inputs is not None and places is not None:
            inputs = [x[places] for x in inputs]
        return evaluate(self.program, Math(arithmetic), inputs)

    def rounds(self, places: Tensor, limits: Limits, output: int) -> Iterator[Round]:
        """Graphs that between them can refine the sorted `places`, and share the effort.

        Those of a large program have only the one `output`, and those past the effort have none.
        """
        if self.is_large:
            parts = self._cut_out(places, output)
        elif self.program.is_elementwise:
            parts = (_Part(self, x, x.shape, torch.arange(len(x))) for x in places.split(BATCH))
        else:
            parts = iter([_Part(self)])
        for part in parts:
            refinement = Refinement(Intervals(), limits, use_mpmath=self.use_mpmath)
            refinement.effort_left -= part.cost
            if part.cost > limits.effort:
                refinement.ran_out_of_effort = True
                yield Round(refinement, {}, replace(part, subset=part.rest))
                return
            subset = part.subset if self.program.is_elementwise else None
            outcomes = part.solver.evaluate(refinement, subset)
            yield Round(refinement, dict(enumerate(outcomes, output * self.is_large)), part)
            limits = replace(
                limits, effort=0 if refinement.ran_out_of_effort else refinement.effort_left
            )

    def _cut_out(self, places: Tensor, output: int) -> Iterator[_Part]:
        """Small programs for boxes around the places."""
        program, ref = self.program, self.program.outputs[output]
        room = current_limits().room(_CPU) / BYTES_EACH
        pending = [places]
        while pending:
            subset = pending.pop()
            index = torch.unravel_index(subset, ref.shape) if ref.shape else ()
            box = tuple(range(int(x.min()), int(x.max()) + 1) for x in index)
            found = walk(program.steps, [ref], box, streamed=False)
            # What even one element needs, such as a whole row or every key, cannot be spared.
            least = walk(program.steps, [ref], tuple(x[:1] for x in box), streamed=False).work
            if found.work > max(_GRAPH, 2 * least):
                dim = next(dim for dim, span in enumerate(box) if len(span) > 1)
                first = index[dim] < box[dim][len(box[dim]) // 2]
                pending += [subset[~first], subset[first]]
                continue
            local = torch.zeros_like(subset)
            for x, span in zip(index, box, strict=True):
                local = local * len(span) + x - span.start
            cost = (
                _CUT + found.work * _EACH if max(found.computed, found.read) <= room else math.inf
            )
            solver = replace(self, program=cut(program, [ref], box), run=None)
            yield _Part(
                solver,
                subset,
                shape_of(box),
                local,
                cost,
                torch.cat([subset, *pending]).sort().values,
            )


@dataclass(frozen=True, eq=False)
class _Part:
    """A solver for a `subset` of sorted positions or for all, and where those lie in its output."""

    solver: Solver
    subset: Tensor | None = None
    shape: Any = None
    local: Any = None
    #: The effort of building its graph.
    cost: float = 0.0
    #: Its positions and those of all later parts.
    rest: Any = None


@dataclass(frozen=True, eq=False)
class Round:
    """One evaluation that can escalate to Arb. Without `outcomes`, there was no effort for it."""

    refinement: Refinement
    outcomes: Mapping[int, Outcome]
    part: _Part

    def covered(self, places: Tensor) -> Tensor:
        """Those of the sorted `places` that this round can refine."""
        subset = self.part.subset
        return places if subset is None else places[torch.isin(places, subset)]

    def _locate(self, output: int, places: Tensor) -> tuple[torch.Size, Tensor]:
        part = self.part
        if part.subset is None:
            return self.outcomes[output].value.shape, places
        return part.shape, part.local[torch.searchsorted(part.subset, places)]

    def enclose(self, output: int, part: int, places: Tensor) -> Any:
        if not self.outcomes:
            return Interval.unknown((len(places),), _CPU)
        value = self.outcomes[output].value
        found = value if isinstance(value, Discrete) else component(value, part).interval
        return flat(found, *self._locate(output, places))

    def refine(self, output: int, part: int, places: Tensor, judge: Judge) -> list[Any]:
        if not self.outcomes:
            return [None] * len(places)
        value = self.outcomes[output].value
        assert isinstance(value, Value)
        node: Node = component(value, part)
        shape, local = self._locate(output, places)
        original = dict(zip(local.tolist(), places.tolist(), strict=True))
        return self.refinement.refine(
            [node], shape, np.asarray(local), lambda place, x: judge(original[place], x)
        )


@dataclass(frozen=True, eq=False)
class Output:
    """The `Source` of one output of a program. It holds no graph between calls."""

    solver: Solver
    index: int

    def _gathered(self, places: Tensor, answer: Callable[[Round, Tensor], Any]) -> Any:
        """Each round's answers, and the order that puts them all in that of the places."""
        answers, covered = [], [places[:0]]
        with plain_settings():
            for found in self.solver.rounds(places, current_limits(), self.index):
                covered.append(found.covered(places))
                answers.append(answer(found, covered[-1]))
        return answers, torch.cat(covered).argsort()

    def enclose(self, part: int, places: Tensor) -> Interval:
        pieces, order = self._gathered(places, lambda x, at: x.enclose(self.index, part, at))
        low, high = (torch.cat([getattr(x, end) for x in pieces]) for end in ("low", "high"))
        return Interval(low[order], high[order])

    def refine(self, part: int, places: Tensor, judge: Judge) -> list[Any]:
        if not len(places):
            return []
        pieces, order = self._gathered(places, lambda x, at: x.refine(self.index, part, at, judge))
        answers = [answer for piece in pieces for answer in piece]
        return [answers[place] for place in order.tolist()]

    def accepts(self, actual: Tensor) -> Tensor | None:
        """Where indices point at a score equal to the best, and are not used twice."""
        device = self.solver.device
        with plain_settings():
            refinement = Refinement(Intervals(device), current_limits())
            found = self.solver.evaluate(refinement)[self.index].value
            if not isinstance(found, Discrete) or found.choice is None:
                return None
            scores, dim = found.choice.scores, found.choice.dim
            ours, theirs = (
                x.to(device).reshape(found.choice.shape).long() for x in (found.tensor, actual)
            )
            inside = (theirs >= 0) & (theirs < scores.shape[dim])
            a, b = (scores.gather(dim, x) for x in (ours, theirs.where(inside, 0)))
            rules = scores.math
            equal = rules.equal(a, b) | (rules.isnan(a) & rules.isnan(b))
        right = inside & equal.tensor & ~equal.doubt
        # Running extremes repeat an index. Then it may be another of the scores seen so far.
        position = torch.arange(ours.shape[dim], device=device).reshape(
            [-1] + [1] * (ours.ndim - 1 - dim % ours.ndim)
        )
        if found.choice.running:
            return (right & (theirs <= position)).reshape(actual.shape)
        ordered, order = theirs.sort(dim=dim, stable=True)
        repeated = (ordered == ordered.roll(1, dim)) & (position > 0)
        return (right & ~torch.empty_like(right).scatter(dim, order, repeated)).reshape(
            actual.shape
        )
