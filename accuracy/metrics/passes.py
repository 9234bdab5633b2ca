"""Choosing the pass that totals a block of errors."""

from __future__ import annotations

import importlib
import itertools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import Format
from accuracy.floats.dtypes import is_integer
from accuracy.floats.grid import has_signed_codes
from accuracy.kernels import has_compiler
from accuracy.metrics import tally
from accuracy.metrics.doubts import Radii, doubts
from accuracy.metrics.pairs import Pairs

# The plain pass holds about 30 float64 temporaries of this length.
PLAIN_BLOCK = 2**15
# The fused passes copy a block only to widen it or to make it contiguous.
_FUSED_BLOCK = 2**20
# A GPU needs larger blocks to be kept busy, and so do threads where nothing is copied.
CUDA_FACTOR = 32
# Below this many elements the plain pass takes a millisecond, and loading a compiler a second.
_LEAST_TO_FUSE = 2**13
_WIDE = (torch.float32, torch.float64)
# Integers are the subnormals of a format whose ULP there is 1.
_INTEGERS = Format("integers", 53, min_exponent=52, largest=torch.finfo(torch.float64).max)


def tally_plain(
    pairs: Pairs, bounds: np.ndarray, radii: Radii | None = None
) -> tuple[np.ndarray, Tensor | None]:
    """`tally_runs` in plain torch, for every kind of number."""
    rows = tally.empty_rows(len(bounds) - 1)
    doubtful = None if radii is None else torch.empty_like(pairs.actual, dtype=torch.bool)
    for k, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
        run = pairs.map(lambda t, start=start, stop=stop: t[None, start:stop])
        if radii is not None and doubtful is not None and pairs.format is not None:
            unsettled, close = doubts(
                run.actual, run.value, radii.around(run.value, k), pairs.format
            )
            doubtful[None, start:stop] = unsettled | close
            run = replace(run, unknown=unsettled | close)
        rows[k] = tally.tally_rows(run)[0].cpu().numpy()
        rows[k, tally.WORST :] += start
    return rows, doubtful


def tally_runs(
    pairs: Pairs, bounds: np.ndarray, radii: Radii | None = None
) -> tuple[np.ndarray, Tensor | None]:
    """A row of totals for each run of flat pairs between consecutive `bounds`, none of them empty.

    With `radii`, the elements that they leave in doubt count as unknown, and come back as a mask.
    """
    few = len(pairs.actual) < _LEAST_TO_FUSE and len(bounds) <= 9
    if few or not _can_fuse(pairs):
        return tally_plain(pairs, bounds, radii)
    floats = pairs
    if pairs.format is None:
        floats = replace(pairs, actual=pairs.actual.double(), format=_INTEGERS)
    fused = importlib.import_module(f"accuracy.metrics.fused_{pairs.actual.device.type}")
    rows, doubtful = fused.tally_runs(floats, floats.format, bounds, radii)
    if rows[:, tally.MAX_ABS].max() == math.inf:  # two float64 numbers too far apart to subtract
        return tally_plain(pairs, bounds, radii)
    return rows, doubtful


def run_length(pairs: Pairs) -> int:
    """The longest run that suits `tally_runs`."""
    plain_cuda = pairs.actual.is_cuda and not _can_fuse(pairs)
    return PLAIN_BLOCK * (CUDA_FACTOR if plain_cuda else 1)


def tally_all(pairs: Pairs) -> np.ndarray:
    """One row of totals for pairs of any shape and size. Positions are row-major."""
    size = _FUSED_BLOCK * (CUDA_FACTOR if pairs.actual.is_cuda or _is_read_in_place(pairs) else 1)
    total, done, run = tally.empty_rows(1), 0, run_length(pairs)
    for block in pairs.blocks(size if _can_fuse(pairs) else run):
        length = len(block.actual)
        rows, _ = tally_runs(block, np.append(np.arange(0, length, run), length))
        rows[:, tally.WORST :] += done
        rows = np.concatenate([total, rows]) if done else rows
        total, done = tally.combine(rows) if len(rows) > 1 else rows, done + length
    return total[0]


def _is_read_in_place(pairs: Pairs) -> bool:
    given = (pairs.actual, pairs.value, pairs.residual, pairs.unknown)
    plain = all(x is None or (x.is_cpu and x.is_contiguous() and not x.is_neg()) for x in given)
    return plain and pairs.actual.dtype in _WIDE and pairs.value.dtype == torch.float64


def _can_fuse(pairs: Pairs) -> bool:
    """The fused passes take floats with two zeros in their own dtype, and short integers."""
    if pairs.actual_residual is not None or not has_compiler(pairs.actual.device.type):
        return False
    if pairs.format is None:
        return all(is_integer(x.dtype) and x.itemsize <= 4 for x in (pairs.actual, pairs.value))
    usual = pairs.is_in_format and has_signed_codes(pairs.format)
    return usual and pairs.value.is_floating_point()
