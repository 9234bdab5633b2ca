"""The inputs of a sweep: in order, addressed by position, and cut into runs of neighbours."""

from __future__ import annotations

import functools
import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import Format, Specials, from_ordinal, round_to, to_ordinal
from accuracy.floats.grid import has_signed_codes

MOST_INPUTS = 2**32
DEFAULT_SAMPLES = 2**16


def ordinals_of(values: np.ndarray | float, fmt: Format) -> np.ndarray:
    """The places of numbers that the format holds exactly."""
    return to_ordinal(torch.tensor(values, dtype=torch.float64), fmt).numpy()


def values_of(ordinals: np.ndarray, fmt: Format, device: torch.device | str = "cpu") -> Tensor:
    return from_ordinal(torch.from_numpy(np.ascontiguousarray(ordinals)), fmt).to(device)


@dataclass(frozen=True)
class Axis:
    """The values of one argument: those whose ordinals go from `first` to `last`."""

    format: Format
    first: int
    last: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    @property
    def shift(self) -> int:
        """An ordinal shifted right by this is the number of its binade."""
        return self.format.precision - 1

    def cuts(self, longest: int) -> np.ndarray:
        """The first ordinal of each stretch. None crosses a binade, a zero or an infinity."""
        shift = min(self.shift, longest.bit_length() - 1)
        regular = np.arange((self.first >> shift) + 1, (self.last >> shift) + 1) << shift
        top = self.format.last_code
        specials = [
            x for k in (1, top + 1, top + 2) for x in (k, -k) if self.first < x <= self.last
        ]
        return np.unique(np.concatenate([[self.first, *specials], regular]).astype(np.int64))


@dataclass(frozen=True, eq=False)
class Grid(ABC):
    """Run k holds the positions from `bounds[k]` to `bounds[k + 1]`, about `longest` at most."""

    axis: Axis
    arity: int
    total: int
    longest: int

    @property
    def bounds(self) -> np.ndarray:
        return self._runs[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.axis.format.storage

    def runs(self, start: int, stop: int) -> slice:
        """The runs that hold any of these positions."""
        first, last = self.bounds.searchsorted([start, stop - 1], "right").tolist()
        return slice(first - 1, last)

    def corners(self, runs: slice) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest ordinals in each run, with a row for each argument."""
        return self._runs[1][:, runs], self._runs[2][:, runs]

    @functools.cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._cut()

    @abstractmethod
    def _cut(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...

    @abstractmethod
    def span(self, start: int, stop: int, device: torch.device) -> list[Tensor]:
        """The arguments at consecutive positions."""


class EveryValue(Grid):
    def _cut(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        firsts = self.axis.cuts(self.longest)
        bounds = np.append(firsts - self.axis.first, self.total)
        return bounds, firsts[None], (firsts + np.diff(bounds) - 1)[None]

    def span(self, start: int, stop: int, device: torch.device) -> list[Tensor]:
        first, last, fmt = self.axis.first + start, self.axis.first + stop - 1, self.axis.format
        if not has_signed_codes(fmt):
            return [values_of(np.arange(first, last + 1), fmt, device)]
        if first < 0 <= last:
            halves = self.span(start, start - first, device), self.span(start - first, stop, device)
            return [torch.cat([halves[0][0], halves[1][0]])]
        # On one side of zero the bit patterns count up or down, so one pass writes them.
        integer = getattr(torch, f"int{fmt.bits}")
        steps = _steps(stop - start, device, torch.int64 if fmt.bits == 64 else torch.int32)
        codes = steps + first if first >= 0 else (-(2 ** (fmt.bits - 1)) - 1 - first) - steps
        return [codes.to(integer).view(fmt.dtype)]


def _steps(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    # On a CPU, arange is not vectorised and costs as much as a fast kernel.
    return (
        torch.arange(count, dtype=dtype, device=device)
        if device.type != "cpu"
        else _kept(count, dtype)
    )


@functools.lru_cache(maxsize=1)
def _kept(count: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(count, dtype=dtype, device="cpu")


class EveryPair(Grid):
    """For each stretch of the first argument, each second argument with that whole stretch."""

    @functools.cached_property
    def _stretches(self) -> np.ndarray:
        return np.append(self.axis.cuts(self.longest) - self.axis.first, self.axis.size)

    def _cut(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        axis, xs = self.axis, self._stretches
        ys = np.append(axis.cuts(max(self.longest >> axis.shift, 1)) - axis.first, axis.size)
        starts = xs[:-1, None] * axis.size + np.diff(xs)[:, None] * ys[:-1]
        low, high = (
            np.stack(np.meshgrid(x, y, indexing="ij")).reshape(2, -1) + axis.first
            for x, y in ((xs[:-1], ys[:-1]), (xs[1:] - 1, ys[1:] - 1))
        )
        return np.append(starts, self.total), low, high

    def span(self, start: int, stop: int, device: torch.device) -> list[Tensor]:
        axis, pieces = self.axis, []
        values = values_of(np.arange(axis.size) + axis.first, axis.format, device)
        while start < stop:
            k = self._stretches.searchsorted(start // axis.size, "right")
            xs, begin = values[self._stretches[k - 1] : self._stretches[k]], self._stretches[k - 1]
            row, skipped = divmod(start - int(begin) * axis.size, len(xs))
            ys = values[row : row + -(-(stop - start + skipped) // len(xs))]
            table = torch.broadcast_tensors(xs, ys[:, None])
            pieces.append([x.reshape(-1)[skipped : skipped + stop - start] for x in table])
            start += len(pieces[-1][0])
        return [torch.cat(column) for column in zip(*pieces, strict=True)]


class WithOneZero(Grid):
    """Every value or pair of a small format that has no −0, whose place is passed over."""

    def _cut(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.arange(self.total + 1), self._ordinals, self._ordinals

    @functools.cached_property
    def _ordinals(self) -> np.ndarray:
        places = np.setdiff1d(np.arange(self.axis.first, self.axis.last + 1), [-1])
        return np.stack(np.meshgrid(*[places] * self.arity, indexing="ij")).reshape(self.arity, -1)

    def span(self, start: int, stop: int, device: torch.device) -> list[Tensor]:
        return list(values_of(self._ordinals[:, start:stop], self.axis.format, device))


@dataclass(frozen=True, eq=False)
class Samples(Grid):
    """One value at random from each of `total` equal strata of ordinals, with both ends.

    A second argument is drawn from the whole axis.
    """

    seed: int = 0

    def ordinals(self, positions: np.ndarray) -> np.ndarray:
        axis, index = self.axis, positions.astype(np.uint64)
        stride, extra = divmod(axis.size, self.total)
        # Unsigned arithmetic wraps around, which is right for ordinals of either sign.
        starts = [i * stride + i * extra // self.total for i in (index, index + 1)]
        offsets = starts[0] + self._random(index, 0) % np.maximum(starts[1] - starts[0], 1)
        if self.total > 1:
            offsets[positions == 0], offsets[positions == self.total - 1] = 0, axis.size - 1
        columns = np.stack([offsets, self._random(index, 1) % axis.size][: self.arity])
        return columns.view(np.int64) + axis.first

    def _random(self, index: np.ndarray, stream: int) -> np.ndarray:
        """SplitMix64 at any position, so that no sample depends on how the work is shared."""
        state = (2 * index + (stream + (self.seed << 34)) % 2**64 + 1) * 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        return state ^ (state >> 31)

    def _cut(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        edges = self.axis.cuts(1 << self.axis.shift)
        below = np.zeros(len(edges), np.int64)  # how many samples lie under each edge
        for bit in reversed(range(self.total.bit_length())):
            trial = np.minimum(below + (1 << bit), self.total)
            below = np.where(self.ordinals(trial - 1)[0] < edges, trial, below)
        bounds = np.union1d(below, np.append(np.arange(0, self.total, self.longest), self.total))
        low, high = self.ordinals(bounds[:-1]), self.ordinals(bounds[1:] - 1)
        low[1:], high[1:] = self.axis.first, self.axis.last
        return bounds, low, high

    def span(self, start: int, stop: int, device: torch.device) -> list[Tensor]:
        return list(values_of(self.ordinals(np.arange(start, stop)), self.axis.format, device))


def make_grid(
    fmt: Format,
    arity: int,
    low: float | None,
    high: float | None,
    samples: int | None,
    *,
    seed: int = 0,
    longest: int = 2**14,
) -> Grid:
    """Every input in the range, or samples of the finite ones if there are more than wanted."""
    axis = make_axis(fmt, low, high)
    skips = fmt.specials == Specials.UNSIGNED_ZERO and axis.first <= -1 < axis.last
    if skips and (axis.size - 1) ** arity <= min(samples or MOST_INPUTS, DEFAULT_SAMPLES):
        return WithOneZero(axis, arity, (axis.size - 1) ** arity, longest)
    if axis.size**arity <= (samples or MOST_INPUTS):
        return (EveryValue if arity == 1 else EveryPair)(axis, arity, axis.size**arity, longest)
    axis, samples = finite_part(axis), samples or DEFAULT_SAMPLES
    if axis.size**arity <= samples:
        return (EveryValue if arity == 1 else EveryPair)(axis, arity, axis.size**arity, longest)
    return Samples(axis, arity, samples, longest, seed)


def spread_out(grid: Grid, count: int, device: torch.device) -> list[Tensor]:
    """Some finite inputs from all over a grid."""
    count = min(grid.total, count)
    return Samples(finite_part(grid.axis), grid.arity, count, count).span(0, count, device)


def finite_part(axis: Axis) -> Axis:
    top = axis.format.last_code
    first, last = max(axis.first, -top - 1), min(axis.last, top)
    return Axis(axis.format, first, last) if first <= last else axis


def make_axis(fmt: Format, low: float | None, high: float | None) -> Axis:
    """The values with `low <= x <= high`. With no limit at all, the NaNs too."""
    if low is None and high is None:
        if fmt.specials in (Specials.IEEE, Specials.NAN):
            return Axis(fmt, -(2 ** (fmt.bits - 1)), 2 ** (fmt.bits - 1) - 1)
        first = -fmt.last_code - 1 if fmt.has_sign else 0
        return Axis(fmt, first, fmt.last_code + (fmt.specials != Specials.NONE))
    least, most = _limit(low, "low", -math.inf), _limit(high, "high", math.inf)
    signed = fmt if fmt.has_sign else replace(fmt, specials=Specials.NONE)
    first, last = _first_at_least(least, signed), -1 - _first_at_least(-most, signed)
    if not fmt.has_sign:  # its ordinals leave out the zero
        first, last = max(first - 1, 0), last - 1
    if first > last:
        raise AccuracyError(
            f"no {fmt.name} value lies from {least!r} to {most!r}; "
            + ("swap low and high" if least > most else "widen the range")
        )
    return Axis(fmt, first, last)


def _limit(given: object, name: str, default: float) -> float:
    if isinstance(given, Tensor) and given.numel() == 1:
        given = given.item()
    if given is not None and (not isinstance(given, numbers.Real) or given != given):
        raise AccuracyError(f"{name} must be a number or None, not {given!r}")
    try:
        return default if given is None else float(given)
    except OverflowError:
        raise AccuracyError(f"{name} is beyond float64; use an infinity or None") from None


def _first_at_least(limit: float, fmt: Format) -> int:
    if limit == 0:
        return -1  # −0.0 >= 0
    end = math.inf if fmt.has_infinity and math.isinf(limit) else fmt.largest
    nearest = round_to(torch.tensor(min(max(limit, -end), end), dtype=torch.float64), fmt)
    place, value = int(to_ordinal(nearest, fmt)), nearest.item()
    if value == 0:
        return 1 if limit > 0 else -1
    return place + (value < limit)
