"""One backend's totals for each binade, which parts of a sweep add to in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from accuracy.metrics import tally
from accuracy.metrics.pairs import pick

# After the columns of `tally` come two cases, the worst and the worst finite one. Each is two
# arguments and the real and imaginary parts of the result.
_CASE = 4
_LARGEST = (tally.MAX_ULP, tally.MAX_FINITE_ULP)
_POSITION = (tally.WORST, tally.WORST_FINITE)
_CASES = [slice(start, start + _CASE) for start in (tally.WIDTH, tally.WIDTH + _CASE)]


@dataclass(eq=False)
class SweepLedger:
    """`table` has a row for each binade of the first argument, from number `first` on."""

    first: int
    table: np.ndarray
    status: str = "ran"
    reason: str = ""
    close_calls: int = 0
    searched: int = 0
    #: The dtype that the results are scored in.
    dtype: torch.dtype | None = None

    @classmethod
    def empty(cls, first: int, last: int) -> SweepLedger:
        return cls(first, np.pad(tally.empty_rows(last - first + 1), ((0, 0), (0, 2 * _CASE))))

    def add(
        self, rows: np.ndarray, binades: np.ndarray, inputs: Sequence[Tensor], actual: Tensor
    ) -> None:
        """Take rows of totals over `inputs` and `actual`, in the order of their `binades`."""
        starts = np.flatnonzero(np.diff(binades, prepend=binades[0] - 1))
        rows = tally.combine(rows, starts) if len(starts) < len(rows) else rows
        places, new = binades[starts] - self.first, np.zeros((len(rows), self.table.shape[1]))
        new[:, : tally.WIDTH] = rows
        for largest, position, case in zip(_LARGEST, _POSITION, _CASES, strict=True):
            worse = np.flatnonzero(rows[:, largest] > self.table[places, largest])
            if len(worse):
                at = torch.from_numpy(rows[worse, position].astype(np.int64)).to(actual.device)
                result = pick(actual, at).to(torch.complex128)
                arguments = (pick(x, at).double() for x in (inputs[0], inputs[-1]))
                new[worse, case] = torch.stack([*arguments, result.real, result.imag], 1).cpu()
        self._absorb(places, new)

    def merge(self, other: SweepLedger) -> None:
        self._absorb(np.arange(len(self.table)), other.table)
        self.close_calls += other.close_calls
        self.dtype = self.dtype or other.dtype
        if self.status == "ran":
            self.status, self.reason = other.status, other.reason

    def take_maxima(self, other: SweepLedger) -> None:
        """Take the worst cases of inputs that were chosen for their errors, and nothing else."""
        maxima = other.table.copy()
        maxima[:, : tally.MAX_ABS] = 0
        self._absorb(np.arange(len(self.table)), maxima)
        self.searched += int(other.table[:, tally.COUNT].sum())

    def _absorb(self, places: np.ndarray, new: np.ndarray) -> None:
        rows = self.table[places]
        for largest, case in zip(_LARGEST, _CASES, strict=True):
            worse = new[:, largest] > rows[:, largest]
            rows[worse, case] = new[worse, case]
        sums, maxima = slice(tally.MAX_ABS), slice(tally.MAX_ABS, tally.WORST)
        with np.errstate(all="ignore"):
            rows[:, sums] += new[:, sums]
        rows[:, maxima] = np.maximum(rows[:, maxima], new[:, maxima])
        self.table[places] = rows  # in one step, so that Ctrl-C cannot leave half of it

    def errors(self, finite: bool) -> np.ndarray:
        """A view of each binade's largest error, which is −1 where there is none."""
        return self.table[:, _LARGEST[finite]]

    def cases(self, finite: bool) -> tuple[np.ndarray, np.ndarray]:
        """Where each binade has that error: two columns of arguments, and the results."""
        cases = self.table[:, _CASES[finite]]
        return cases[:, :2], cases[:, 2:].copy().view(complex)[:, 0]
