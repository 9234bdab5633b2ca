"""The elements of an output that a tolerance is fitted to.

A small output gives them all. A large one gives an even sample, and from every tile and binade the
elements with the widest budget and the largest errors, which are those that decide a tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy.analysis.seeking import is_small, small_tile
from accuracy.analysis.trial import Trial
from accuracy.budget import Budget
from accuracy.budget.noisy import real_parts, rounding
from accuracy.budget.probes import root_mean_square
from accuracy.errors import UnknownValueError
from accuracy.floats import Format, format_of, round_to_format
from accuracy.oracle.program import Program
from accuracy.oracle.tiles.tiling import Tile
from accuracy.words import Status

_SAMPLE, _BINADES = 2**18, 2**11


@dataclass(frozen=True, eq=False)
class Gathered:
    """Elements of a float output whose true values are finite in its format, one in each row.
    The columns are their real components."""

    format: Format
    true: Tensor
    deviation: Tensor
    drift: Tensor
    #: Those of each backend.
    results: dict[str, Tensor]
    #: How many of the output's elements each stands for.
    weights: Tensor
    #: Where faults can be planted in the steps. Its elements are the last of these.
    block: Seedbed | None = None

    def __getitem__(self, index: Tensor | slice) -> Gathered:
        true, deviation, drift, weights = (
            x[index].cpu() for x in (self.true, self.deviation, self.drift, self.weights)
        )
        results = {label: x[index].cpu() for label, x in self.results.items()}
        return Gathered(self.format, true, deviation, drift, results, weights)

    def rounded(self, values: Tensor) -> Tensor:
        return round_to_format(values, self.format)

    def errors(self, values: Tensor) -> Tensor:
        return sizes(values - self.true).nan_to_num(math.inf, math.inf)

    def norm(self, x: Tensor) -> float:
        """Of the whole output, given a size for each of these elements."""
        if not x.isfinite().all():
            return math.inf
        return float(root_mean_square(x * self.weights.sqrt())) * math.sqrt(len(x))

    def bounded_deviations(self) -> Tensor:
        return sizes(self.deviation).nan_to_num(0, 0)


@dataclass(frozen=True, eq=False)
class Seedbed:
    """A small program, and the elements of one of its outputs that count."""

    program: Program
    place: int
    used: Tensor


def sizes(values: Tensor) -> Tensor:
    return values[:, 0].abs() if values.shape[1] == 1 else torch.hypot(*values.unbind(1))


def gather(trial: Trial, budget: Budget, labels: Sequence[str]) -> Iterator[Gathered]:
    """Each float output that has a finite element, with the results of these backends."""
    truth, small = trial.truth, is_small(trial.program)
    for place, ref in enumerate(trial.program.outputs):
        if ref.is_discrete or not ref.shape.numel():
            continue
        if small:
            last, program, number = Tile((place,)), budget.program, place
            parts = []
        else:
            last, number = small_tile(truth, place, [size - 1 for size in ref.shape]), 0
            program, step = budget.of(last).standing_alone(), ref.shape.numel() // _SAMPLE | 1
            tiles = (Tile((place,), x.box) for x in truth.tiling.tiles if place in x.places)
            parts = [_thinned(_of_tile(trial, budget, labels, x, place)[0], step) for x in tiles]
        block, used = _of_tile(trial, budget, labels, last, place)
        whole = _joined([*parts, block[:]])
        if len(whole.true):
            yield replace(whole, block=Seedbed(program, number, used.cpu()))
        elif (precise := trial.comparison["eager"].parts[place].precise).status == Status.UNKNOWN:
            raise UnknownValueError(f"a tolerance needs the precise result: {precise.reason}")
    truth.release()
    budget.release()


def _of_tile(
    trial: Trial, budget: Budget, labels: Sequence[str], tile: Tile, place: int
) -> tuple[Gathered, Tensor]:
    """The elements that count, and a mask of them."""
    if tile.box is None:
        precise, allowance = trial.truth.whole()[place], budget.allowance(place)
    else:
        (precise,), allowance = trial.truth.of(tile), budget.of(tile).allowance(0)
    fmt, device = format_of(budget.program.outputs[place].dtype), budget.device
    true = real_parts(precise.value, device)
    used = round_to_format(true, fmt).isfinite().all(-1)
    true, deviation, drift = (x[used] for x in (true, allowance.deviation, allowance.drift))
    results = {
        label: real_parts(tile.of(trial.outputs[label][place].to_dense()), device)[used]
        for label in labels
    }
    deviation = deviation.maximum(rounding(true, fmt))
    return Gathered(fmt, true, deviation, drift, results, true.new_ones(len(true))), used


def _thinned(x: Gathered, step: int) -> Gathered:
    binades, weights = sizes(x.true).view(torch.int64) >> 52, torch.zeros_like(x.weights)
    errors = (x.errors(values) for values in (x.true + x.drift, *x.results.values()))
    places = torch.arange(len(binades), device=binades.device)
    for size in (x.bounded_deviations(), *errors):
        largest = size.new_zeros(_BINADES).scatter_reduce_(0, binades, size, "amax")
        tied = size == largest[binades]
        first = places.new_full([_BINADES], len(places))
        first.scatter_reduce_(0, binades[tied], places[tied], "amin")
        weights[first[first < len(places)]] = 1
    weights[::step] = step
    return replace(x, weights=weights)[weights > 0]


def _joined(parts: Sequence[Gathered]) -> Gathered:
    true, deviation, drift, weights = (
        torch.cat([getattr(x, name) for x in parts])
        for name in ("true", "deviation", "drift", "weights")
    )
    results = {label: torch.cat([x.results[label] for x in parts]) for label in parts[0].results}
    return Gathered(parts[0].format, true, deviation, drift, results, weights)
