"""Choosing the tiles of a program, and the values that are computed once for all of them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.evaluation.evaluate import Outcome
from accuracy.oracle.limits import BYTES_EACH, current_limits
from accuracy.oracle.program import Program, Ref, Step, needed_steps
from accuracy.oracle.room import NoRoom, held_heap
from accuracy.oracle.rules import Trait, depths, find_rule, has_trait
from accuracy.oracle.rules.axes import Box, index_of, whole
from accuracy.oracle.rules.values import Discrete, Value
from accuracy.oracle.tiles.slicing import Walk, count, cut, halves, largest_tensor, walk
from accuracy.progress import progress

#: What is only read, such as a product's factor, costs less than what is computed.
_BYTES_READ, _BYTES_KEPT = 40, 56
#: A product's result is kept, if it is no larger than this many tiles and feeds another product.
_KEPT_TILES = 4
#: The most products in a row that one kernel or block of a model has.
_IN_ONE_BLOCK = 8
#: A smaller program is judged sooner on the CPU than a GPU can start its kernels.
_LEAST_FOR_A_GPU = 2**15
_WITH_FLOAT64 = {"cuda"}

#: Evaluates a program's outputs, given some of its refs.
Run = Callable[[Program, Mapping[Ref, Outcome]], list[Outcome]]


def with_float64(device: torch.device) -> torch.device:
    """Where work in float64 is done for tensors on `device`."""
    return device if device.type in _WITH_FLOAT64 else torch.device("cpu")


def at_home(x: Tensor) -> Tensor:
    """On a device that has float64, as Apple's `mps` does not."""
    return x.to(with_float64(x.device))


@dataclass(frozen=True)
class Tile:
    """One box of some outputs of one shape, or with no box the whole of them all."""

    places: tuple[int, ...]
    box: Box | None = None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.box is None else tensor[index_of(self.box)]

    def position(self, index: Sequence[int]) -> tuple[int, ...]:
        """From an index in the tile to one in the output."""
        spans = self.box or [range(1)] * len(index)
        return tuple(span.start + at for span, at in zip(spans, index, strict=True))

    def local(self, index: Sequence[int]) -> tuple[int, ...]:
        """The reverse."""
        spans = self.box or [range(1)] * len(index)
        return tuple(at - span.start for span, at in zip(spans, index, strict=True))


class Tiling:
    """Refuses a program that cannot be cut to fit in memory. One that is not `cut` is one tile."""

    def __init__(self, program: Program, *, cut: bool = True) -> None:
        self.program, self.limits = program, current_limits()
        size, devices = (
            largest_tensor(program, streamed=False),
            {ref.device for ref in program.outputs},
        )
        on_gpu = len(devices) == 1 and size >= _LEAST_FOR_A_GPU
        self.device = with_float64(devices.pop() if on_gpu else torch.device("cpu"))
        self.tiles = [Tile(tuple(range(len(program.outputs))))]
        #: The boxes of each value that is computed beforehand, in the order of the steps.
        self.kept: dict[Ref, list[Box]] = {}
        #: For each of them, the earlier ones that nothing reads after it.
        self._spent: dict[Ref, list[Ref]] = {}
        self.is_whole = True
        if size <= self.limits.tile(self.device):
            return
        if not cut or any(x.layout != torch.strided for x in program.leaves.values()):
            self._require(size * BYTES_EACH, None)
            return
        self.is_whole = False
        self.program = replace(program, steps=[x for step in program.steps for x in _split(step)])
        self._plan()

    def in_turn(self, description: str) -> Iterator[Tile]:
        """The tiles, with a progress bar if they take long."""
        if len(self.tiles) == 1:
            yield from self.tiles
            return
        size = self.limits.tile(self.device) * BYTES_EACH if self.device.type == "cpu" else 0
        with held_heap(size):
            yield from progress(self.tiles, description=description, unit="tile")

    def program_of(self, tile: Tile) -> Program:
        if tile.box is None:
            return self.program
        return cut(
            self.program, [self.program.outputs[i] for i in tile.places], tile.box, self.kept
        )

    def around(self, place: int, index: Sequence[int], work: int, least: int = 1) -> Tile:
        """A tile that holds one element of an output, and at `least` so many others, with
        about that much work if it can be cut so fine."""
        ref = self.program.outputs[place]

        def cost(box: Box) -> int:
            return walk(self.program.steps, [ref], box, self.kept, streamed=False).work

        box = whole(ref.shape)
        while count(box) >= 2 * least and (now := cost(box)) > work:
            inside = (
                x for pair in halves(box) for x in pair if all(map(range.__contains__, x, index))
            )
            half = min(inside, key=cost)
            if cost(half) == now:
                break
            box = half
        return Tile((place,), box)

    def _plan(self) -> None:
        program, size = self.program, self.limits.tile(self.device)
        planner = _Planner(program.steps, size, 4 if self.device.type == "cuda" else 16)
        planner.kept.update(_between_products(program.steps, size * _KEPT_TILES))
        by_shape: dict[torch.Size, list[int]] = defaultdict(list)
        for place, ref in enumerate(program.outputs):
            by_shape[ref.shape].append(place)
        self.tiles = [
            Tile(tuple(places), box)
            for places in by_shape.values()
            for box in planner.boxes([program.outputs[place] for place in places])
        ]
        order = [ref for step in program.steps for ref in step.outputs]
        boxes = {ref: planner.boxes([ref]) for ref in reversed(order) if ref in planner.read}
        self.kept = dict(reversed(boxes.items()))
        outputs = [([program.outputs[i] for i in tile.places], tile.box) for tile in self.tiles]
        live, most = self._read_by(outputs), 0
        for ref, parts in boxes.items():
            self._spent[ref] = [*self._read_by([([ref], box) for box in parts]) - live]
            live = (live | {*self._spent[ref]}) - {ref}
            most = max(most, sum(x.shape.numel() for x in live) + 2 * ref.shape.numel())
        self._require(planner.need + most * _BYTES_KEPT, planner.neediest)

    def _read_by(self, parts: Sequence[tuple[list[Ref], Any]]) -> set[Ref]:
        walks = (walk(self.program.steps, *part, self.kept) for part in parts if self.kept)
        return {ref for found in walks for ref in found.sources if ref in self.kept}

    def _require(self, need: int, step: Step | None) -> None:
        memory = self.limits.room(self.device)
        if need > memory:
            what = f", most for {step.name}, which cannot be cut any finer" if step else ""
            raise NoRoom(
                f"judging fn needs about {need / 2**30:.3g} GiB on {self.device}{what}, and "
                f"{memory / 2**30:.3g} GiB may be used; use smaller inputs, or allow more with "
                "accuracy.limits(memory=...)"
            )

    def evaluate_kept(self, run: Run) -> dict[Ref, Outcome]:
        """The kept values in one arithmetic, for `evaluate` to be given."""
        known: dict[Ref, Outcome] = {}
        for ref, boxes in self.kept.items():
            parts = [run(cut(self.program, [ref], box, known), known)[0] for box in boxes]
            known[ref] = parts[0] if len(parts) == 1 else _joined(ref, boxes, parts)
            for spent in self._spent[ref]:
                del known[spent]
        return known


def _split(step: Step) -> Sequence[Step]:
    rule = find_rule(step.op)
    return rule.split(step) if rule and rule.split else [step]


def _between_products(steps: Sequence[Step], most: int) -> Iterator[Ref]:
    """Each later product reads these again, so a deep model would repeat all its early layers.

    So it would the sums of its residual stream, which fork after several products.
    """
    behind = depths(steps)
    readers = Counter(ref for step in steps for ref in set(step.operands))
    feeding: set[Ref] = set()
    for step in reversed(steps):
        is_product, feeds = has_trait(step, Trait.PRODUCT), feeding.intersection(step.outputs)
        for ref in feeds:
            forks = has_trait(step, Trait.ADDS) and readers[ref] > 1 and behind[ref] > _IN_ONE_BLOCK
            if (is_product or forks) and ref.shape.numel() <= most:
                yield ref
        if is_product or feeds:
            feeding.update(step.operands)


class _Planner:
    """Halves boxes until their tensors are small, or until halving no longer helps."""

    def __init__(self, steps: Sequence[Step], size: int, read_factor: int) -> None:
        self.steps, self.size, self.read_factor = steps, size, read_factor
        self.makers = {ref: step for step in steps for ref in step.outputs}
        #: The values to compute beforehand, and those of them that some tile reads.
        self.kept: set[Ref] = set()
        self.read: set[Ref] = set()
        #: The bytes that the largest tile takes, and its largest step.
        self.need = 0
        self.neediest: Step | None = None

    def boxes(self, targets: Sequence[Ref]) -> list[Box]:
        root = whole(targets[0].shape)
        steps = needed_steps(self.steps, targets, self.kept - {*targets})

        @functools.cache
        def needs(box: Box, keep_whole: bool) -> Walk:
            return walk(steps, targets, box, self.kept, keep_whole=keep_whole)

        def work(pair: tuple[Box, Box]) -> int:
            return sum(needs(half, False).work for half in pair)

        def divided(box: Box) -> Iterator[tuple[Box, Walk]]:
            found = needs(box, box != root)
            parts = -(-max(found.computed, found.read // self.read_factor) // self.size)
            if parts > 1:
                # The halves that repeat least of each other's work come first.
                pairs = list(halves(box, parts))
                if not pairs or work(pairs[0]) > 1.02 * needs(box, False).work:
                    pairs.sort(key=work)
                for pair in pairs:
                    if any(needs(half, True).work < 0.9 * found.work for half in pair):
                        for half in pair:
                            yield from divided(half)
                        return
                if box == root:
                    found = needs(box, True)
            yield box, found

        chosen = list(divided(root))
        # A tile that is still too large may owe that to a statistic, which can be had beforehand.
        statistics = {
            ref
            for _, found in chosen
            if found.computed > self.size
            for step, _ in found.pieces
            for ref in step.outputs
            if not step.moves and ref not in targets and ref not in self.kept
            if ref.shape.numel() <= self.size < max(x.shape.numel() for x in step.operands or [ref])
        }
        if statistics:
            self.kept |= statistics
            return self.boxes(targets)
        for _, found in chosen:
            made = {ref for ref in found.sources if ref in self.makers}
            self.kept |= made
            self.read |= made
            need = found.computed * BYTES_EACH + found.read * _BYTES_READ
            if need > self.need:
                self.need, self.neediest = need, found.largest
        return [box for box, _ in chosen]


def _joined(ref: Ref, boxes: Sequence[Box], parts: Sequence[Outcome]) -> Outcome:
    def join(*tensors: Tensor) -> Tensor:
        joined = tensors[0].new_empty(ref.shape)
        for box, tensor in zip(boxes, tensors, strict=True):
            joined[index_of(box)] = tensor
        return joined

    values: list[Any] = [part.value for part in parts]
    value: Value | Discrete
    if ref.is_discrete:
        unsure = any(x.unsure is not None for x in values)
        doubt = join(*(x.doubt for x in values)) if unsure else None
        value = Discrete(join(*(x.tensor for x in values)), doubt)
    else:
        value = values[0].math.move(join, *values)
    reason = next((part.reason for part in parts if part.reason), "")
    caveats = frozenset[str]().union(*(part.caveats for part in parts))
    return Outcome(value, reason, caveats, all(part.void for part in parts))
