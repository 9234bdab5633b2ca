"""The program that leads to one boundary from the nearest ones before it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.analysis.modules.boundaries import Boundary
from accuracy.analysis.modules.outline import Outline
from accuracy.floats.dtypes import is_wider
from accuracy.oracle.program import Program, Ref, Step, cast_step, rewired
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of


@dataclass(frozen=True, eq=False)
class Piece:
    """The steps behind a boundary, and for each the operands that the backend is known to have."""

    target: Boundary
    steps: dict[Step, dict[Ref, Boundary]]
    #: If there are no steps, an earlier boundary with the same ref.
    same: Boundary | None = None

    @property
    def given(self) -> list[Boundary]:
        found = [x for known in self.steps.values() for x in known.values()]
        return list(dict.fromkeys([self.same] if self.same else found))


class Cutter:
    def __init__(self, outline: Outline, boundaries: Sequence[Boundary]) -> None:
        self.outline = outline
        self._of_ref: dict[Ref, list[Boundary]] = defaultdict(list)
        for boundary in reversed(boundaries):
            self._of_ref[boundary.ref].append(boundary)
        sightings = enumerate(outline.transcript.sightings)
        self._ends = {x.call: order for order, x in sightings if not x.is_gradient}

    def piece(self, target: Boundary, hidden: Collection[Boundary] = ()) -> Piece:
        """A module's code knows its own operands and what other calls returned.

        It does not know what it handed to a child, of which it may keep a finer copy, nor in the
        backward pass its own results, which it may compute again.
        """
        around = set(self.outline.transcript.around(target.owner))
        end = self._ends.get(target.owner, target.order)

        def source(ref: Ref, time: int) -> Boundary | None:
            for x in self._of_ref.get(ref, ()):
                earlier = x.time <= time and x.order < target.order
                known = (x.ours.call in around) == x.ours.is_inward
                if earlier and known and (x.ours.is_gradient or x.order <= end) and x not in hidden:
                    return x
            return None

        if same := source(target.ref, target.time):
            return Piece(target, {}, same)
        makers, times = self.outline.program.makers, self.outline.times
        steps: dict[Step, dict[Ref, Boundary]] = {}
        wanted = [target.ref]
        while wanted:
            step = makers.get(wanted.pop())
            if step is not None and step not in steps:
                time = times[step.outputs[0]]
                steps[step] = {ref: x for ref in step.operands if (x := source(ref, time))}
                wanted += [ref for ref in step.operands if ref not in steps[step]]
        return Piece(target, dict(sorted(steps.items(), key=lambda x: times[x[0].outputs[0]])))

    def program(self, piece: Piece, read: Callable[[Boundary], Tensor]) -> Program:
        """With the backend's tensors as its inputs."""
        whole, target = self.outline.program, piece.target
        steps: list[Step] = []
        leaves: dict[Ref, Tensor] = {}

        def cast(ref: Ref, dtype: torch.dtype) -> Ref:
            steps.append(cast_step(ref, dtype))
            return steps[-1].outputs[0]

        def leaf(boundary: Boundary) -> Ref:
            tensor = read(boundary).to(boundary.ref.device)
            ref = Ref.like(tensor)
            leaves[ref] = tensor
            return ref if ref.dtype == boundary.ref.dtype else cast(ref, boundary.ref.dtype)

        refs = {boundary: leaf(boundary) for boundary in piece.given}
        for step, known in piece.steps.items():
            step = rewired(step, {ref: refs[x] for ref, x in known.items()})
            if (rows := _looked_up(step, whole, leaves)) is None:
                steps.append(step)
            else:
                leaves[step.outputs[0]] = rows
        output = refs[piece.same] if piece.same else target.ref
        if self._is_cast_next(target):
            output = cast(output, target.theirs.dtype)
        used = dict.fromkeys([output, *(ref for step in steps for ref in step.operands)])
        leaves = {ref: x for ref, x in leaves.items() if ref in used}
        inputs = [*leaves, *(ref for ref in dict.fromkeys(whole.inputs) if ref in used)]
        leaves |= {ref: whole.leaves[ref] for ref in used if ref in whole.leaves}
        held = set(map(id, leaves.values()))
        borrowed = [pair for pair in whole.borrowed if id(pair[0]) in held]
        undefined = {ref: whole.undefined[ref] for ref in leaves if ref in whole.undefined}
        return Program(
            steps, inputs, [output], leaves, undefined, borrowed=borrowed, restated=whole.restated
        )

    def _is_cast_next(self, target: Boundary) -> bool:
        """Whether the backend only makes early the cast with which `fn` goes on."""
        readers, dtype = self.outline.readers[target.ref], target.theirs.dtype
        early = is_wider(target.ref.dtype, dtype) and bool(readers)
        return early and all(has_trait(x, Trait.CAST) and x.dtype == dtype for x in readers)


def _looked_up(step: Step, whole: Program, given: Mapping[Ref, Tensor]) -> Tensor | None:
    """The rows of an embedding, which are exact. The oracle would widen the whole table first."""
    embeds = has_trait(step, Trait.LOOKS_UP) and "weight" in arguments_of(step)
    if not embeds or not whole.undefined.keys().isdisjoint(step.operands):
        return None
    table, indices = (given.get(ref, whole.leaves.get(ref)) for ref in step.operands)
    if table is None or indices is None or not ((indices >= 0) & (indices < len(table))).all():
        return None
    return table.detach()[indices]
