"""The part of a program that a box of its outputs depends on, as an ordinary program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from accuracy.oracle.program import Program, Ref, Step, needed_steps, substitute
from accuracy.oracle.rules import Trait, find_rule, has_trait
from accuracy.oracle.rules.axes import (
    Box,
    StepPart,
    elementwise,
    index_of,
    restated,
    shape_of,
    uncut,
    whole,
)

aten = torch.ops.aten


def count(box: Box) -> int:
    return math.prod(map(len, box))


def halves(box: Box, parts: int = 2) -> Iterator[tuple[Box, Box]]:
    """Each way to cut a box in two, along its outermost dimension first, on the way to so many
    equal `parts`."""
    for dim, span in enumerate(box):
        if middle := max(len(span) * (parts // 2) // parts, len(span) > 1):
            first, second = (
                (*box[:dim], x, *box[dim + 1 :]) for x in (span[:middle], span[middle:])
            )
            yield first, second


def _held(step: Step, piece: StepPart, *, streamed: bool) -> int:
    """The elements of the largest tensor that a rule holds beside its operands and results."""
    rule = find_rule(step.op)
    if not (rule and rule.holds):
        return 0
    boxes = zip((*step.operands, *step.outputs), (*piece.operands, *piece.outputs), strict=True)
    shapes = {ref: shape_of(box) for ref, box in boxes if box is not None}
    return ((streamed and rule.streams) or rule.holds)(step, shapes)


def largest_tensor(program: Program, *, streamed: bool = True) -> int:
    refs = (
        *program.outputs,
        *(x for step in program.steps for x in (*step.operands, *step.outputs)),
    )
    held = (_held(step, uncut(step), streamed=streamed) for step in program.steps)
    return max(0, *(ref.shape.numel() for ref in refs), *held)


@dataclass
class Walk:
    """What a box of some refs needs, found from the shapes alone. Sizes count elements."""

    #: The pieces of steps, last first.
    pieces: list[tuple[Step, StepPart]] = field(default_factory=list)
    #: The boxes that it reads of leaves, and of values that are computed beforehand.
    sources: dict[Ref, list[Box]] = field(default_factory=dict)
    #: The largest tensor that it computes, and the step that does.
    computed: int = 0
    largest: Step | None = None
    #: The largest tensor that it only reads or rearranges.
    read: int = 0
    #: All its tensors together.
    work: int = 0

    def add(self, step: Step, piece: StepPart, streamed: bool) -> None:
        self.pieces.append((step, piece))
        size = max(count(box) for box in piece.outputs if box is not None)
        if step.moves:
            self.read = max(self.read, size)
            return
        size = max(size, _held(step, piece, streamed=streamed))
        if not has_trait(step, Trait.PRODUCT):  # a product only reads its factors
            size = max(size, 0, *(count(box) for box in piece.operands if box is not None))
        self.work += size
        if size > self.computed:
            self.computed, self.largest = size, step


def walk(
    steps: Sequence[Step],
    targets: Sequence[Ref],
    box: Box,
    kept: Container[Ref] = (),
    *,
    keep_whole: bool = False,
    streamed: bool = True,
) -> Walk:
    """Go back from `targets` as far as the leaves and the `kept` refs, and with `keep_whole` no
    farther than a computed value that is needed whole."""
    wanted: dict[Ref, dict[Box, None]] = defaultdict(dict, {ref: {box: None} for ref in targets})
    found = Walk()
    for step in reversed(steps):
        pieces: dict[object, StepPart] = {}
        for place, ref in enumerate(step.outputs):
            if ref not in wanted:
                continue
            stops = keep_whole and not step.moves and whole(ref.shape) in wanted[ref]
            if ref in targets or not (stops or ref in kept):
                for part in wanted.pop(ref):
                    piece = _piece(step, place, part)
                    pieces[piece.operands, piece.outputs] = piece
        for piece in pieces.values():
            found.add(step, piece, streamed)
            for ref, read in zip(step.operands, piece.operands, strict=True):
                if read is not None:
                    wanted[ref][read] = None
    found.sources = {ref: list(boxes) for ref, boxes in wanted.items()}
    sizes = [count(part) for boxes in wanted.values() for part in boxes]
    found.read, found.work = max(found.read, 0, *sizes), found.work + sum(sizes)
    return found


def _piece(step: Step, place: int, box: Box) -> StepPart:
    rule = find_rule(step.op)
    axes = elementwise if step.pointwise else rule.axes if rule and rule.axes else uncut
    piece = axes(step, place, box)
    return uncut(step) if piece.outputs[place] is None else piece


def cut(program: Program, targets: Sequence[Ref], box: Box, kept: Container[Ref] = ()) -> Program:
    """The program that gives this box of each target.

    It makes the `kept` refs whole, so that `evaluate` can be given them in place of their steps.
    """
    found = walk(program.steps, targets, box, kept)
    builder = _Builder(program)
    for step, piece in reversed(found.pieces):
        builder.add(step, piece)
    outputs = [builder.part(ref, box) for ref in targets]
    earlier = needed_steps(program.steps, found.sources)
    eager = dict(zip(program.outputs, program.eager, strict=False))
    part = program.part(
        outputs,
        steps=earlier + builder.steps,
        inputs=[],
        leaves=program.leaves | builder.leaves,
        undefined=builder.undefined,
        eager=[eager[ref][index_of(box)] for ref in targets if ref in eager],
        looks=None,
    )
    inputs = (x for ref in program.inputs for x in (ref, *builder.parts[ref].values()))
    return replace(part, inputs=[ref for ref in dict.fromkeys(inputs) if ref in part.leaves])


class _Builder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: list[Step] = []
        self.leaves: dict[Ref, Tensor] = {}
        self.undefined = dict(program.undefined)
        self.parts: dict[Ref, dict[Box, Ref]] = defaultdict(dict)

    def add(self, step: Step, piece: StepPart) -> None:
        read = iter(piece.operands)

        def operand(ref: Ref) -> Ref | None:
            box = next(read)
            return None if box is None else self.part(ref, box)

        args, kwargs = substitute((step.args, step.kwargs), Ref, operand)
        made = [
            (slot, ref, box)
            for slot, ref, box in zip(step.slots, step.outputs, piece.outputs, strict=True)
            if box is not None
        ]
        slots = (0,) if piece.op else tuple(slot for slot, _, _ in made)
        outputs = tuple(ref.part(shape_of(box)) for _, ref, box in made)
        origin = [span.start for span in made[0][2]]
        for dim, start in enumerate(step.origin[: len(origin)]):
            origin[dim] += start
        part = replace(
            step, args=args, kwargs=kwargs, outputs=outputs, slots=slots, origin=tuple(origin)
        )
        self.steps.append(restated(part, piece.changes, piece.op) if piece.changes else part)
        for (_, ref, box), output in zip(made, outputs, strict=True):
            self.parts[ref][box] = output

    def part(self, ref: Ref, box: Box) -> Ref:
        parts = self.parts[ref]
        if box in parts:
            return parts[box]
        if ref in self.program.leaves or ref in self.undefined:
            if box == whole(ref.shape):
                return ref
            new = parts[box] = ref.part(shape_of(box), index_of(box))
            if ref in self.program.leaves:
                self.leaves[new] = self.program.leaves[ref][index_of(box)]
            if ref in self.undefined:
                self.undefined[new] = self.undefined[ref]
            return new
        around = next((other for other in parts if _holds(other, box)), whole(ref.shape))
        new = parts.get(around, ref)
        for dim, taken in enumerate(index_of(box, around)):
            if len(box[dim]) < len(around[dim]):
                shape = torch.Size([*new.shape[:dim], len(box[dim]), *new.shape[dim + 1 :]])
                args, new = (new, dim, taken.start, taken.stop), new.part(shape)
                self.steps.append(Step(aten.slice.Tensor, args, {}, (new,), moves=True))
        parts[box] = new
        return new


def _holds(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))
