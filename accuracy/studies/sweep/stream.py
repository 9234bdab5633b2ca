"""Running the backends over a sweep's inputs, block by block, and totalling their errors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.backends.running import Backend, Ready, Run, prepare_backend
from accuracy.floats import Format, dtype_name, format_of, to_ordinal
from accuracy.floats.dtypes import is_integer, is_wider
from accuracy.metrics import tally
from accuracy.metrics.doubts import Radii
from accuracy.metrics.measures import certain_wrong_zeros
from accuracy.metrics.pairs import Pairs, pair, pick, scoring_dtype
from accuracy.metrics.passes import run_length, tally_runs
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.isolation import isolated
from accuracy.oracle.truth.api import Oracle
from accuracy.oracle.truth.elementwise import RunBalls
from accuracy.oracle.truth.result import Precise
from accuracy.processwide import gradual_underflow
from accuracy.studies.sweep.inputs import Grid, spread_out, values_of
from accuracy.studies.sweep.ledger import SweepLedger
from accuracy.studies.sweep.truth import SweepTruth
from accuracy.words import WEAKEST_FIRST, Status

#: Sweeps of up to this many inputs are settled in one piece, and keep every error.
MOST_KEPT = 2**16
_PROBES = 2**10


@dataclass(frozen=True)
class Sizes:
    """Elements that share a radius, go to a backend, are settled together, and share a plan."""

    run: int
    block: int
    settled: int
    batch: int


SIZES = {"cpu": Sizes(2**14, 2**20, 2**16, 2**28), "cuda": Sizes(2**16, 2**26, 2**24, 2**32)}


@dataclass(frozen=True, eq=False)
class SweepJob:
    """A sweep as it was asked for. It can be sent to another process."""

    fn: Callable[..., Any]
    kwargs: Mapping[str, Any] | None
    backends: dict[str, Backend]
    grid: Grid
    device: torch.device
    oracle: Oracle
    casts: str

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.device.type]


@dataclass(eq=False)
class Totals:
    """What a part of a sweep found. `status` and `reason` are those of its weakest true value."""

    ledgers: dict[str, SweepLedger]
    status: Status = Status.BOUNDED
    reason: str = ""

    @classmethod
    def empty(cls, job: SweepJob) -> Totals:
        axis = job.grid.axis
        ends = axis.first >> axis.shift, axis.last >> axis.shift
        return cls({label: SweepLedger.empty(*ends) for label in job.backends})

    def weaken(self, other: Totals | Precise) -> None:
        if WEAKEST_FIRST.index(other.status) < WEAKEST_FIRST.index(self.status):
            self.status, self.reason = other.status, other.reason

    def merge(self, other: Totals) -> None:
        self.weaken(other)
        for label, ledger in other.ledgers.items():
            self.ledgers[label].merge(ledger)


@dataclass(frozen=True, eq=False)
class Block:
    """Flat arguments, in the order of the first one's binades, and each backend's results.

    A backend that has a mask in `wanted` is scored only there.
    """

    inputs: Sequence[Tensor]
    results: dict[str, Tensor]
    wanted: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, at: Tensor | slice) -> Block:
        parts = ({k: pick(x, at) for k, x in part.items()} for part in (self.results, self.wanted))
        return Block([pick(x, at) for x in self.inputs], *parts)

    @staticmethod
    def joined(blocks: Sequence[Block]) -> Block:
        labels = blocks[-1].results  # a backend may have failed since the first
        return Block(
            [torch.cat(column) for column in zip(*(b.inputs for b in blocks), strict=True)],
            {label: torch.cat([b.results[label] for b in blocks]) for label in labels},
            {label: torch.cat([b.wanted[label] for b in blocks]) for label in labels},
        )


class Sweeper:
    """A job with its function recorded. Its backends are prepared once, for one block length."""

    def __init__(self, job: SweepJob) -> None:
        self.job, self.length = job, min(job.sizes.block, job.grid.total)
        self.probe = spread_out(job.grid, _PROBES, job.device)
        self.truth = SweepTruth.of(job.fn, self.probe, job.kwargs, job.oracle, job.casts)

    @functools.cached_property
    def _ready(self) -> dict[str, Ready]:
        job, examples = self.job, self._filled(self.probe)
        return {
            label: prepare_backend(backend, job.fn, examples, job.kwargs, self.truth.program)
            for label, backend in job.backends.items()
        }

    @functools.cached_property
    def _room(self) -> Tensor | None:
        on_cpu = self.job.device.type == "cpu"
        return torch.empty(self.length, dtype=torch.float64) if on_cpu else None

    def _filled(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(inputs[0]) == self.length:
            return inputs
        return [x.repeat(-(-self.length // len(x)))[: self.length] for x in inputs]

    def results(self, inputs: Sequence[Tensor], totals: Totals) -> Block:
        """Run every backend that has not failed yet, on at most `length` inputs."""
        results, filled = {}, self._filled(inputs)
        for label, ledger in totals.ledgers.items():
            if ledger.status != "ran":
                continue
            run = self._run(label, filled)
            outputs = tensors_of(run.output)
            if run.status != "ran":
                ledger.status, ledger.reason = run.status, run.reason
            elif fault := self._misfit(outputs, run.numerics.intermediates):
                ledger.status, ledger.reason = "error", fault
            else:
                ledger.dtype = scoring_dtype(outputs[0].dtype, self.truth.dtype)
                results[label] = outputs[0].detach()[: len(inputs[0])].to(self.job.device)
        return Block(inputs, results)

    def _run(self, label: str, inputs: Sequence[Tensor]) -> Run:
        """Eager needs no copies if it writes to nothing. An exception is met again, and told."""
        if label == "eager" and self.truth.pure:
            with suppress(Exception), isolated(self.job.fn):
                return Run("ran", self.job.fn(*inputs, **self.job.kwargs or {}))
        return self._ready[label].run(inputs, self.job.kwargs)

    def _misfit(self, outputs: list[Tensor], narrow: Any) -> str:
        shapes = [tuple(x.shape) for x in outputs]
        if shapes != [(self.length,)]:
            return f"it returned tensors of shapes {shapes} for {self.length} inputs"
        own, wanted = outputs[0].dtype, self.truth.dtype
        alike = own.is_complex == wanted.is_complex and is_integer(own) == is_integer(wanted)
        if alike and not is_integer(own) and own != wanted and dtype_name(own) != narrow:
            alike = is_wider(own, wanted)
        return "" if alike else f"it returned {own} where fn returns {wanted}"

    def stream(self, start: int, stop: int, totals: Totals, tick: Callable[[int], object]) -> None:
        """Add the inputs between two positions to `totals`."""
        grid, device, sizes = self.job.grid, self.job.device, self.job.sizes
        for first in range(start, stop, sizes.batch):
            last = min(first + sizes.batch, stop)
            batch = grid.runs(first, last)
            corners = (list(values_of(x, grid.axis.format, device)) for x in grid.corners(batch))
            balls = self.truth.bound(*corners)
            waiting: list[Block] = []
            for begin in range(first, last, self.length):
                end = min(begin + self.length, last)
                block = self.results(grid.span(begin, end, device), totals)
                if not block.results:
                    return
                if balls is None:
                    self._settle_in_pieces(block, totals)
                else:
                    waiting += self._score_runs(block, begin, balls, batch.start, totals)
                if waiting and (end == last or sum(map(len, waiting)) >= sizes.settled):
                    self._settle_in_pieces(Block.joined(waiting), totals)
                    waiting = []
                tick(end - begin)

    def _score_runs(
        self, block: Block, begin: int, balls: RunBalls, offset: int, totals: Totals
    ) -> list[Block]:
        """Score what the runs' balls settle, and return the rest."""
        grid = self.job.grid
        runs = grid.runs(begin, begin + len(block))
        bounds = (grid.bounds[runs.start : runs.stop + 1] - begin).clip(0, len(block))
        binades = grid.corners(runs)[0][0] >> grid.axis.shift
        own = slice(runs.start - offset, runs.stop - offset)
        value = functools.cache(
            lambda: balls.values(block.inputs, own, np.diff(bounds), self._room)
        )
        radii, wanted = Radii(balls.relative[own], balls.absolute[own]), {}
        constants = balls.constant[own] if balls.flat[own].all() else None
        for label, actual in block.results.items():
            fmt = format_of(scoring_dtype(actual.dtype, self.truth.dtype))
            rows = None if constants is None else _repeated(actual, constants, fmt, bounds, radii)
            if rows is None:
                rows, doubtful = tally_runs(Pairs(actual, value(), fmt), bounds, radii)
                if doubtful is not None and rows[:, tally.UNKNOWN].any():
                    wanted[label], rows[:, tally.UNKNOWN] = doubtful, 0
            totals.ledgers[label].add(rows, binades, block.inputs, actual)
        if not wanted:
            return []
        anywhere = functools.reduce(torch.logical_or, wanted.values())
        wanted = dict.fromkeys(block.results, torch.zeros_like(anywhere)) | wanted
        places = anywhere.nonzero()[:, 0]
        return [replace(block, wanted=wanted)[places]]

    def _settle_in_pieces(self, block: Block, totals: Totals) -> None:
        size = self.job.sizes.settled
        for start in range(0, len(block), size):
            self.settle(block[start : start + size], totals)

    @gradual_underflow()
    def settle(self, block: Block, totals: Totals, *, thorough: bool = False) -> Precise:
        """Score a block against the oracle's values, element by element."""
        results = list(block.results.values())
        precise, close = self.truth.decided(block.inputs, results, thorough=thorough)
        totals.weaken(precise)
        device = precise.value.device
        for k, (label, actual) in enumerate(block.results.items()):
            pairs, inputs = pair(actual.to(device), precise), [x.to(device) for x in block.inputs]
            radius = precise.radius
            if label in block.wanted and not block.wanted[label].all():
                at = block.wanted[label].nonzero()[:, 0].to(device)
                pairs = pairs.map(functools.partial(pick, at=at))
                inputs, radius = [pick(x, at) for x in inputs], radius[at]
            if len(radius):
                self._add(pairs, radius, inputs, totals.ledgers[label])
            if close:
                totals.ledgers[label].close_calls += int(close[k].sum())
        return precise

    def _add(
        self, pairs: Pairs, radius: Tensor, inputs: Sequence[Tensor], ledger: SweepLedger
    ) -> None:
        numbers = to_ordinal(inputs[0], self.job.grid.axis.format) >> self.job.grid.axis.shift
        binades, counts = (x.cpu().numpy() for x in numbers.unique_consecutive(return_counts=True))
        ends = counts.cumsum()
        bounds = np.union1d(ends, np.arange(0, len(numbers), run_length(pairs)))
        rows, _ = tally_runs(pairs, bounds)
        if rows[:, tally.WRONG_ZEROS].any() and any(radius.stride()):
            places = certain_wrong_zeros(pairs, radius)
            rows[:, tally.WRONG_ZEROS] = np.diff(places.searchsorted(bounds))
        ledger.add(rows, binades[ends.searchsorted(bounds[:-1], "right")], inputs, pairs.actual)


def _repeated(
    actual: Tensor, constants: Tensor, fmt: Format, bounds: np.ndarray, radii: Radii
) -> np.ndarray | None:
    """The rows of runs that each have one true value, if all results are one too, beyond doubt."""
    least, most = actual.view(getattr(torch, f"int{8 * actual.itemsize}")).aminmax()
    if least != most:
        return None
    count = len(constants)
    rows, _ = tally_runs(Pairs(actual[:count], constants, fmt), np.arange(count + 1), radii)
    if rows[:, tally.UNKNOWN].any():
        return None
    with np.errstate(over="ignore"):
        rows[:, : tally.MAX_ABS] *= np.diff(bounds)[:, None]
    rows[:, tally.WORST :] = bounds[:-1, None]
    return rows
