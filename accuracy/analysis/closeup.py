"""One backend's output against its budget, element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from accuracy.analysis.scripts import write_script
from accuracy.analysis.seeking import is_small, small_tile
from accuracy.analysis.trial import Trial
from accuracy.errors import AccuracyError
from accuracy.metrics import absolute_error, ulp_error
from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.result import Precise
from accuracy.oracle.truth.tiled import part_of
from accuracy.processwide import gradual_underflow
from accuracy.verdict.hearing import Hearing
from accuracy.verdict.results import Measurement
from accuracy.words import FAULTY

#: A script holds its tensors as text.
_MOST_SCRIPT_BYTES = 2**23
# A ratio is kept as twice the bits of a bfloat16, so codes sort as ratios do. That leaves room
# for an unknown one between 1, which passes, and the next, which fails.
_ONE = 2 * 0x3F80
_UNKNOWN = _ONE + 1
_PRECISION, _LARGEST = 2.0**-6, torch.finfo(torch.bfloat16).max


class Ratios:
    """Each error of an output over its budget, rounded up, in two bytes.

    The output lies in a plane whose rows are its leading dimensions. A ratio is inf for a wrong
    NaN, infinity, integer or code, and NaN where the true value or the budget is not known.
    """

    def __init__(self, shape: torch.Size) -> None:
        self.shape, self._codes = shape, np.zeros(shape, np.uint16)
        self.plane = shape[:-1].numel(), shape[-1:].numel()
        self.beyond = self.unknown = 0

    def add(self, tile: Tile, ratios: Tensor) -> None:
        sizes = ratios.abs().clamp(max=_LARGEST).where(~ratios.isinf(), math.inf).float()
        codes = ((sizes.nan_to_num(0, math.inf).view(torch.int32) + 0xFFFF) >> 16) * 2
        codes = codes.where(~(ratios > 1) | (codes > _ONE), _ONE + 2)
        codes = codes.masked_fill(ratios.isnan(), _UNKNOWN)
        tile.of(torch.from_numpy(self._codes.view(np.int16))).copy_(codes.short())
        self.beyond += int((ratios > 1).count_nonzero())
        self.unknown += int(ratios.isnan().count_nonzero())

    def pooled(self, rows: Sequence[int], columns: Sequence[int]) -> np.ndarray:
        """The worst ratio in each cell between these edges."""
        codes = self._codes.reshape(self.plane)[:, columns[0] : columns[-1]]
        starts = np.subtract(columns[:-1], columns[0])
        bands = (codes[start:stop] for start, stop in pairwise(rows))
        lines = (band[0] if len(band) == 1 else band.max(0) for band in bands)
        return _decoded(np.stack([np.maximum.reduceat(line, starts) for line in lines]))

    def worst(self, rows: range, columns: range) -> tuple[int, int]:
        part = self._codes.reshape(self.plane)[rows.start : rows.stop, columns.start : columns.stop]
        row, column = divmod(int(part.argmax()), len(columns))
        return rows[row], columns[column]

    def index_of(self, row: int, column: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(row * self.plane[1] + column, self.shape)))

    def spot_of(self, index: Sequence[int]) -> tuple[int, int]:
        """The reverse."""
        flat = int(np.ravel_multi_index(tuple(index), self.shape)) if self.shape else 0
        return divmod(flat, self.plane[1])

    def at(self, index: Sequence[int]) -> float:
        return float(_decoded(self._codes[tuple(index)].reshape(1))[0])


def _decoded(codes: np.ndarray) -> np.ndarray:
    ratios = (codes.astype(np.uint32) >> 1 << 16).view(np.float32)
    return np.where(codes == _UNKNOWN, np.nan, ratios)


@dataclass(frozen=True, eq=False)
class Reading:
    """One backend's result at one element."""

    value: Tensor
    error: float
    ulps: float
    #: The largest error that passes. None for integers, and NaN where it is not known.
    budget: float | None
    ratio: float


@dataclass(frozen=True, eq=False)
class Element:
    truth: Precise
    #: For each backend its reading, or why it has none.
    readings: dict[str, Reading | str]


class CloseUp:
    """The ratios take one pass over the tiles. After that an element takes only a small tile."""

    def __init__(self, trial: Trial, label: str, place: int) -> None:
        self.trial, self.label, self.place = trial, label, place

    @property
    def measurement(self) -> Measurement:
        whole = self.trial.comparison[self.label]
        return whole.parts[self.place] if whole.parts else whole

    def remarks(self) -> list[str]:
        """The causes and the remedy, unless they would take runs of a large program."""
        if self.measurement.ok or not is_small(self.trial.program):
            return []
        remedy = self.trial.comparison[self.label].remedy
        causes = (f"Cause: {cause}" for cause in self.measurement.causes)
        return [*causes, *filter(None, [remedy[:1].upper() + remedy[1:]])]

    def obstacle(self, label: str) -> str:
        """Why a backend has no elements to set against the true ones."""
        whole = self.trial.comparison[label]
        part = whole.parts[self.place] if whole.parts else whole
        if part.summary is None or self.trial.rulings[label][self.place].test == "dtype":
            return f"{part.verdict}: {part.reason}"
        return "" if part.output.numel() else "this output has no elements"

    @cached_property
    @gradual_underflow()
    def ratios(self) -> Ratios:
        if obstacle := self.obstacle(self.label):
            raise AccuracyError(f"{self.label} has no map: {obstacle}")
        truth, hearing = self.trial.truth, self._hearing(self.label)
        self.trial.program.check_unchanged()
        ratios = Ratios(hearing.ref.shape)
        for tile in truth.tiling.in_turn("mapping"):
            if self.place in tile.places:
                number = tile.places.index(self.place)
                precise, budget = truth.of(tile)[number], hearing.budget.of(tile)
                ratios.add(tile, hearing.ratios(tile, precise, budget, number))
        return ratios

    @gradual_underflow()
    def element(self, index: Sequence[int]) -> Element:
        truth, mapped = self.trial.truth, self.ratios.at(index)
        self.trial.program.check_unchanged()
        if not truth.tiling.is_whole:
            found = self._element(small_tile(truth, self.place, index), index)
            own = found.readings[self.label]
            # A budget may depend on the rest of its tile, as that of a block of codes does.
            if isinstance(own, Reading) and _agree(own.ratio, mapped):
                return found
        tiles = (x for x in truth.tiling.tiles if self.place in x.places)
        holding = (x for x in tiles if x.box is None or all(map(range.__contains__, x.box, index)))
        return self._element(next(holding), index)

    def _element(self, tile: Tile, index: Sequence[int]) -> Element:
        number, local = tile.places.index(self.place), tile.local(index)
        precise = self.trial.truth.of(tile)[number]
        spot = Tile(tile.places, tuple(range(at, at + 1) for at in local))
        truth, budgets = part_of(precise, spot), {}
        readings: dict[str, Reading | str] = {}
        for label in self.trial.runs:
            if obstacle := self.obstacle(label):
                readings[label] = obstacle
                continue
            hearing = self._hearing(label)
            if hearing.budget not in budgets:
                budgets[hearing.budget] = hearing.budget.of(tile)
            operands = tile, precise, budgets[hearing.budget], number
            value, limits = spot.of(tile.of(hearing.actual)), hearing.limits(*operands)
            readings[label] = Reading(
                value.reshape(()).cpu(),
                float(absolute_error(value, truth)),
                float(ulp_error(value, truth)),
                None if limits is None else float(limits[local]),
                float(hearing.ratios(*operands)[local]),
            )
        return Element(truth, readings)

    def _hearing(self, label: str) -> Hearing:
        trial, place = self.trial, self.place
        ref, output = trial.program.outputs[place], trial.outputs[label][place]
        return Hearing(trial.budget(label), ref, output, **trial.limits)

    @property
    def can_rerun(self) -> bool:
        return self.label in self.trial.access and self.trial.access[self.label].ready is not None

    def script(self) -> str:
        """Source that fails for as long as the backend has this fault."""
        trial, found = self.trial, self.measurement
        if found.verdict not in FAULTY:
            raise AccuracyError(f"there is no fault to reproduce: {self.label} is {found.verdict}")
        access = trial.access.get(self.label)
        if not (access and access.ready and trial.arguments):
            raise AccuracyError(
                f"{self.label} cannot be run again; compare a callable or a named backend"
            )
        size = sum(x.numel() * x.itemsize for x in trial.program.leaves.values())
        if size > _MOST_SCRIPT_BYTES:
            raise AccuracyError(
                f"a script would hold {size / 2**20:,.0f} MiB of tensors; "
                "accuracy.shrink(fn, *inputs, backend=...).script cuts them down first"
            )
        ready, whole = access.ready, trial.comparison[self.label]
        backend = replace(ready.backend, numerics=trial.runs[self.label].numerics)
        return write_script(ready.fn, *trial.arguments, backend, trial, whole, self.place)


def _agree(exact: float, kept: float) -> bool:
    if math.isnan(exact) or math.isnan(kept):
        return math.isnan(exact) and math.isnan(kept)
    close = math.isclose(exact, kept, rel_tol=_PRECISION, abs_tol=_PRECISION)
    return close and (exact > 1) == (kept > 1)
