"""A program with its inputs, evaluated whole or, if it is elementwise, at chosen positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
from accuracy.oracle.limits import Limits, current_limits
from accuracy.oracle.program import Program
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.values import Discrete, Value
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.truth.result import Judge

#: Elements of an elementwise program that go through Arb together, which bounds the memory.
BATCH = 2**15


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
    casts: str
    use_mpmath: bool
    #: In place of the recorded inputs. An elementwise program always has them, flat.
    inputs: Sequence[Tensor] | None

    def evaluate(
        self, arithmetic: Arithmetic[Any], places: Tensor | slice | None = None
    ) -> list[Outcome]:
        inputs = self.inputs
        if inputs is not None and places is not None:
            inputs = [x[places] for x in inputs]
        return evaluate(self.program, Math(arithmetic, self.casts), inputs)

    def rounds(self, places: Tensor, limits: Limits) -> Iterator[Round]:
        """Graphs that between them can refine `places`, and share the effort."""
        elementwise = self.program.is_elementwise
        for batch in places.split(BATCH) if elementwise else [places]:
            refinement = Refinement(Intervals(), limits, use_mpmath=self.use_mpmath)
            subset = batch if elementwise else None
            yield Round(refinement, self.evaluate(refinement, subset), subset)
            limits = replace(
                limits, effort=0 if refinement.ran_out_of_effort else refinement.effort_left
            )


@dataclass(frozen=True, eq=False)
class Round:
    """One evaluation that can escalate to Arb, of a `subset` of sorted positions or of all."""

    refinement: Refinement
    outcomes: list[Outcome]
    subset: Tensor | None

    def covered(self, places: Tensor) -> Tensor:
        """Those of the sorted `places` that this round can refine."""
        if self.subset is None:
            return places
        return places[(places >= self.subset[0]) & (places <= self.subset[-1])]

    def _locate(self, output: int, places: Tensor) -> tuple[torch.Size, Tensor]:
        if self.subset is None:
            return self.outcomes[output].value.shape, places
        return self.subset.shape, torch.searchsorted(self.subset, places)

    def enclose(self, output: int, part: int, places: Tensor) -> Any:
        value = self.outcomes[output].value
        found = value if isinstance(value, Discrete) else component(value, part).interval
        return flat(found, *self._locate(output, places))

    def refine(self, output: int, part: int, places: Tensor, judge: Judge) -> list[Any]:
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

    def _rounds(self, places: Tensor) -> Iterator[tuple[Round, Tensor]]:
        for found in self.solver.rounds(places, current_limits()) if len(places) else ():
            yield found, found.covered(places)

    def enclose(self, part: int, places: Tensor) -> Interval:
        with plain_settings():
            pieces = [found.enclose(self.index, part, at) for found, at in self._rounds(places)]
        return Interval(torch.cat([x.low for x in pieces]), torch.cat([x.high for x in pieces]))

    def refine(self, part: int, places: Tensor, judge: Judge) -> list[Any]:
        with plain_settings():
            return [
                answer
                for found, at in self._rounds(places)
                for answer in found.refine(self.index, part, at, judge)
            ]

    def accepts(self, actual: Tensor) -> Tensor | None:
        """Where indices point at a score equal to the best, and are not used twice."""
        with plain_settings():
            found = self.solver.evaluate(Refinement(Intervals(), current_limits()))[
                self.index
            ].value
            if not isinstance(found, Discrete) or found.choice is None:
                return None
            scores, dim = found.choice.scores, found.choice.dim
            ours, theirs = (
                x.cpu().reshape(found.choice.shape).long() for x in (found.tensor, actual)
            )
            inside = (theirs >= 0) & (theirs < scores.shape[dim])
            a, b = (scores.gather(dim, x) for x in (ours, theirs.where(inside, 0)))
            math = scores.math
            equal = math.equal(a, b) | (math.isnan(a) & math.isnan(b))
        right = inside & equal.tensor & ~equal.doubt
        # Running extremes repeat an index. Then it may be another of the scores seen so far.
        position = torch.arange(ours.shape[dim]).reshape(
            [-1] + [1] * (ours.ndim - 1 - dim % ours.ndim)
        )
        if found.choice.running:
            return (right & (theirs <= position)).reshape(actual.shape)
        ordered, order = theirs.sort(dim=dim, stable=True)
        repeated = (ordered == ordered.roll(1, dim)) & (position > 0)
        return (right & ~torch.empty_like(right).scatter(dim, order, repeated)).reshape(
            actual.shape
        )
