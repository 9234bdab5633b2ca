"""Where causes are sought: in the whole of a small program, and in one tile of a large one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from accuracy.causes import find_causes
from accuracy.causes.probes import Suspect, Window
from accuracy.oracle.program import Program
from accuracy.oracle.tiles.slicing import count, largest_tensor
from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.tiled import Truth
from accuracy.verdict.results import Cause
from accuracy.verdict.ruling import Ruling
from accuracy.words import FAULTY, Verdict

#: A search emulates many faults, so it keeps to programs with tensors of this size,
_SMALL = 2**20
#: or else to a tile with about this much work, and at least so many outputs.
_WORK, _LEAST = 2**19, 512
#: If those take this many times the work, it makes do with as many times fewer.
_DEAR = 8


def is_small(program: Program) -> bool:
    return largest_tensor(program, streamed=False) <= _SMALL


def small_tile(truth: Truth, place: int, index: Sequence[int]) -> Tile:
    tiles = (truth.tiling.around(place, index, _WORK * n, _LEAST // n) for n in (1, _DEAR))
    return min(tiles, key=lambda tile: count(tile.box or ()))


def causes_of(
    subject: Suspect,
    truth: Truth,
    place: int,
    output: Tensor,
    ruling: Ruling,
    worst: tuple[int, ...] | None,
) -> tuple[Cause, ...]:
    """`worst` is the element to look around, if the verdict names none."""
    if is_small(subject.program):
        return find_causes(subject, place, output, truth.whole()[place], ruling)
    index = worst if ruling.index is None else ruling.index
    if index is None or ruling.verdict not in (Verdict.WITHIN_BUDGET, *FAULTY):
        return ()
    # Failures that reach the last element may be a tail, which shows there.
    last = tuple(size - 1 for size in output.shape)
    if ruling.beyond is not None and ruling.beyond[last]:
        index = last
    tile = small_tile(truth, place, index)
    assert tile.box is not None
    budget, (precise,) = subject.budget.of(tile), truth.of(tile)
    own = subject.budget.tiling is truth.tiling
    program = budget.standing_alone() if own else truth.tiling.program_of(tile)
    from_inputs = truth.tiling.kept.keys().isdisjoint(program.leaves)
    window = Window(subject.program, place, tile, ruling.beyond, from_inputs)
    part = replace(subject, program=program, budget=budget, window=window)
    beyond = ruling.beyond if ruling.beyond is None else tile.of(ruling.beyond)
    found = find_causes(
        part, 0, tile.of(output.to_dense()), precise, replace(ruling, beyond=beyond)
    )
    subject.budget.release()
    truth.release()
    if precise.shape == output.shape:
        return found
    where = ", ".join(f"{span.start}:{span.stop}" for span in tile.box)
    return tuple(replace(cause, evidence=f"in [{where}], {cause.evidence}") for cause in found)
