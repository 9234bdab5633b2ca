"""How a step can be cut: which part of each operand a part of its result depends on.

A rule declares its `axes` as an einsum does, with the names of its arguments:

    labelled("self: ... m _, mat2: ... _ n -> ... m n")

Dimensions with one letter are cut together, `...` stands for leading ones that broadcast, and `_`
stays whole. A tensor that is not named is not read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from accuracy import internals
from accuracy.oracle.program import Ref, Step, collect, substitute
from accuracy.oracle.rules.table import RULES, aten

#: A part of a tensor: the indices that it takes of each dimension.
Box = tuple[range, ...]
#: A name for each dimension, or None for one that stays whole.
Labels = Sequence[Hashable]
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class StepPart:
    """A part of one step."""

    #: What it reads of each of `Step.operands`, and makes of each output. None is nothing.
    operands: tuple[Box | None, ...]
    outputs: tuple[Box | None, ...]
    #: The arguments that change with the cut, by name, and the operator if that does too.
    changes: Arguments = field(default_factory=dict)
    op: Any = None


#: From a step, one of its outputs and a box of that, to a piece that makes at least that box.
Axes = Callable[[Step, int, Box], StepPart]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> torch.Size:
    return torch.Size(map(len, box))


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The slices that take a box from a tensor, or from the part of it `within` another box."""
    starts = [span.start for span in within] if within else [0] * len(box)
    return tuple(slice(x.start - at, x.stop - at) for x, at in zip(box, starts, strict=True))


def in_blocks(box: Box, units: Sequence[int], shape: Sequence[int]) -> Box:
    """The box, grown to whole blocks of these sizes."""
    return tuple(
        range(span.start // unit * unit, min(-(-span.stop // unit) * unit, size))
        for span, unit, size in zip(box, units, shape, strict=True)
    )


def uncut(step: Step, *_: Any) -> StepPart:
    operands, outputs = (tuple(whole(x.shape) for x in xs) for xs in (step.operands, step.outputs))
    return StepPart(operands, outputs)


@functools.lru_cache(256)
def arguments_of(step: Step) -> Arguments:
    """A step's arguments by name. Those that were given come first, in their order."""
    if isinstance(step.op, internals.OpOverload):
        defaults = {p.name: p.default_value for p in internals.schema(step.op).arguments}
    else:
        parameters = list(RULES[step.op].signature.parameters.values())[1:]
        defaults = {p.name: p.default for p in parameters}
    given = dict(zip(defaults, step.args, strict=False)) | step.kwargs
    return given | {name: value for name, value in defaults.items() if name not in given}


def restated(step: Step, changes: Arguments, op: Any = None) -> Step:
    """With some arguments changed, or as a call of another operator on those that it names."""
    given, parameters = {**arguments_of(step), **changes}, internals.schema(op or step.op).arguments
    args = tuple(given[p.name] for p in parameters if not p.kwarg_only)
    kwargs = {p.name: given[p.name] for p in parameters if p.kwarg_only and p.name in given}
    return replace(step, op=op or step.op, args=args, kwargs=kwargs)


def by_labels(
    step: Step, place: int, box: Box, operands: Sequence[Labels | None], outputs: Sequence[Labels]
) -> StepPart:
    """Dimensions with one label may differ in length, as query heads and the key heads that they
    share do. Each is then cut at the same fractions of its length."""
    cuts: dict[Hashable, tuple[range, int]] = {}
    for label, span, length in zip(outputs[place], box, step.outputs[place].shape, strict=True):
        if label is None or len(span) == length:
            continue
        sizes = (
            size
            for labels, ref in zip(operands, step.operands, strict=True)
            for other, size in zip(labels or (), ref.shape, strict=False)
            if other == label and size > 1
        )
        unit = length // math.gcd(length, *sizes)
        span = range(span.start // unit * unit, -(-span.stop // unit) * unit)
        if len(span) < length:
            cuts[label] = span, length

    def part(labels: Labels, ref: Ref) -> Box:
        spans = list(whole(ref.shape))
        for dim, (label, size) in enumerate(zip(labels, ref.shape, strict=True)):
            if label in cuts and size > 1:
                span, length = cuts[label]
                spans[dim] = range(span.start * size // length, span.stop * size // length)
        return tuple(spans)

    def made(labels: Labels, ref: Ref) -> Box | None:
        """An output that gathers along a cut dimension cannot be had from this piece."""
        sizes = dict(zip(labels, ref.shape, strict=True))
        for label, (span, length) in cuts.items():
            size = sizes.get(label, 0)
            if size <= 1 or span.start * size % length or span.stop * size % length:
                return None
        return part(labels, ref)

    read = (
        x if x is None else part(x, ref) for x, ref in zip(operands, step.operands, strict=True)
    )
    return StepPart(tuple(read), tuple(map(made, outputs, step.outputs)))


@functools.lru_cache(1024)
def _aligned(words: str, ndim: int) -> Labels:
    """One tensor's part of a declaration. Without a leading `...`, a trailing one stays whole."""
    labels: list[Hashable] = [None if word == "_" else word for word in words.split()]
    if labels[-1:] == ["..."] and len(labels) > 1:
        return (labels[:-1] + [None] * ndim)[:ndim]
    leading = list(range(-ndim, 0)) if labels[:1] == ["..."] else [None] * ndim
    labels = leading + [label for label in labels if label != "..."]
    return labels[len(labels) - ndim :]


def labelled(declaration: str | Callable[[Step, Arguments], str | None]) -> Axes:
    """Axes from a declaration, or from a function that gives one for a step, or None."""

    def cut(step: Step, place: int, box: Box) -> StepPart:
        arguments = arguments_of(step)
        text = declaration if isinstance(declaration, str) else declaration(step, arguments)
        if text is None:
            return uncut(step)
        left, right = (side.split(",") for side in text.split("->"))
        read = {name.strip(): words for name, words in (item.split(":") for item in left)}
        operands = [
            _aligned(read[name], len(ref.shape)) if name in read else None
            for name, value in arguments.items()
            for ref in collect(value, Ref)
        ]
        outputs = [
            _aligned(right[slot] if slot < len(right) else "", len(ref.shape))
            for slot, ref in zip(step.slots, step.outputs, strict=True)
        ]
        return by_labels(step, place, box, operands, outputs)

    return cut


def elementwise(step: Step, place: int, box: Box) -> StepPart:
    operands, outputs = (
        [_aligned("...", len(ref.shape)) for ref in refs] for refs in (step.operands, step.outputs)
    )
    return by_labels(step, place, box, operands, outputs)


def along(step: Step, place: int, box: Box) -> StepPart:
    """For an operator that works along its `dim`, which its results may keep, resize or drop."""
    arguments, refs = arguments_of(step), (*step.operands, *step.outputs)
    shape = max((ref.shape for ref in refs), key=len)
    dim = arguments.get("dim", arguments.get("dims"))
    if dim is None or dim in ([], ()) or not shape:
        return uncut(step)
    dims = {d % len(shape) for d in ([dim] if isinstance(dim, int) else dim)}
    kept = [None if d in dims else d for d in range(len(shape))]
    dropped = [d for d in kept if d is not None]
    labels = [kept if len(ref.shape) == len(shape) else dropped for ref in refs]
    for own, ref in zip(labels, refs, strict=True):
        sizes = zip(own, ref.shape, strict=False)
        if len(own) != len(ref.shape) or any(d is not None and shape[d] != n for d, n in sizes):
            return uncut(step)
    count = len(step.operands)
    return by_labels(step, place, box, labels[:count], labels[count:])


def indexed(step: Step, place: int, box: Box) -> StepPart:
    """For an operator that reads or writes at the positions in a vector, along its `dim`."""
    arguments, ndim = arguments_of(step), len(box)
    labels = [None if d == arguments["dim"] % ndim else d for d in range(ndim)]
    operands = [[None] * len(x.shape) if x is arguments["index"] else labels for x in step.operands]
    if any(len(own) != len(x.shape) for own, x in zip(operands, step.operands, strict=True)):
        return uncut(step)
    return by_labels(step, place, box, operands, [labels])


def _margins(step: Step, arguments: Arguments) -> str:
    kept = "..." + " _" * (len(arguments.get("pad", arguments.get("padding"))) // 2)
    return f"self: {kept} -> {kept}"


with_margins = labelled(_margins)


# Views


def permuted(step: Step, place: int, box: Box) -> StepPart:
    """The operator itself says where each dimension goes, on a tensor of unlike lengths."""
    sizes = range(2, len(box) + 2)
    moved = step.op(
        *substitute(step.args, Ref, lambda _: torch.empty([*sizes], device="meta")), **step.kwargs
    )
    return by_labels(step, place, box, [sizes], [moved.shape])


def expanded(step: Step, place: int, box: Box) -> StepPart:
    piece = elementwise(step, place, box)
    return replace(piece, changes={"size": [*shape_of(box)]})


def sliced(step: Step, place: int, box: Box) -> StepPart:
    arguments, (source,) = arguments_of(step), step.operands
    dim, stride = arguments["dim"] % len(box), arguments["step"]
    taken = range(source.shape[dim])[arguments["start"] : arguments["end"] : stride]
    taken = taken[box[dim].start : box[dim].stop]
    if not taken:
        return uncut(step)
    read = (*box[:dim], range(taken[0], taken[-1] + 1), *box[dim + 1 :])
    return StepPart((read,), (box,), {"start": None, "end": None})


def selected(step: Step, place: int, box: Box) -> StepPart:
    arguments, (source,) = arguments_of(step), step.operands
    dim = arguments["dim"] % len(source.shape)
    at = arguments.get("index", step.slots[place]) % source.shape[dim]  # `unbind` has no index
    outputs = tuple(box if other == place else None for other in range(len(step.outputs)))
    read = (*box[:dim], range(at, at + 1), *box[dim:])
    return StepPart((read,), outputs, {"index": 0}, aten.select.int)


def triangular(step: Step, place: int, box: Box) -> StepPart:
    diagonal = arguments_of(step)["diagonal"] + box[-2].start - box[-1].start
    return StepPart((box,), (box,), {"diagonal": diagonal})


def padded(step: Step, place: int, box: Box) -> StepPart:
    """For the gradients of `slice` and `select`, which name the shape of their result."""
    piece = along(step, place, box)
    return replace(piece, changes={"input_sizes": [*shape_of(piece.outputs[0] or ())]})


def reshaped(step: Step, place: int, box: Box) -> StepPart:
    """Runs of dimensions that hold the same elements are cut where both can be."""
    before, after = step.operands[0].shape, step.outputs[0].shape
    if not after.numel():
        return uncut(step)
    read: list[range] = []
    made: list[range] = []
    for old, new in _runs(before, after):
        spans = box[len(made) : len(made) + len(new)]
        if [n for n in old if n > 1] == [n for n in new if n > 1]:
            long = (span for span, n in zip(spans, new, strict=True) if n > 1)
            source = tuple(next(long) if n > 1 else range(1) for n in old)
        else:
            flat, source = _flat(spans, new), ()
            while not source or _flat(source, old) != flat:
                source = _covering(flat, old)
                spans = _covering(_flat(source, old), new)
                flat = _flat(spans, new)
        read += source
        made += spans
    return StepPart(
        (tuple(read),), (tuple(made),), {"shape": [*map(len, made)]}, aten.reshape.default
    )


def _runs(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    runs: list[tuple[list[int], list[int]]] = []
    old, new = list(before), list(after)
    while old or new:
        a, b = ([rest.pop(0)] if rest else [] for rest in (old, new))
        while math.prod(a) != math.prod(b):
            run, rest = (a, old) if math.prod(a) < math.prod(b) else (b, new)
            run.append(rest.pop(0))
        runs.append((a, b))
    return runs


def _flat(box: Box, shape: Sequence[int]) -> range:
    """From a box's first element to its last, in row-major order."""
    first = last = 0
    for span, size in zip(box, shape, strict=True):
        first, last = first * size + span[0], last * size + span[-1]
    return range(first, last + 1)


def _covering(flat: range, shape: Sequence[int]) -> Box:
    """The smallest box without gaps that holds these positions."""
    spans: list[range] = []
    for dim, size in enumerate(shape):
        stride = math.prod(shape[dim + 1 :])
        apart = any(len(span) > 1 for span in spans)
        first, last = (
            (0, size - 1) if apart else (at // stride % size for at in (flat[0], flat[-1]))
        )
        spans.append(range(first, last + 1))
    return tuple(spans)
