"""The fused pass on the CPU, shared among threads."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import Format
from accuracy.kernels import run_together
from accuracy.metrics import tally
from accuracy.metrics.doubts import Radii, overflow_threshold
from accuracy.metrics.pairs import Pairs
from accuracy.metrics.strips import tally_strips

_LEAST_PER_THREAD = 2**17


def tally_runs(
    pairs: Pairs, fmt: Format, bounds: np.ndarray, radii: Radii | None
) -> tuple[np.ndarray, Tensor | None]:
    """The rows of `passes.tally_runs`, on as many threads as torch uses."""
    actual = pairs.actual if fmt.bits >= 32 else pairs.actual.float()
    arrays = [_array(x) for x in (actual, pairs.value.double(), pairs.residual, pairs.unknown)]
    doubtful = None if radii is None else torch.zeros_like(actual, dtype=torch.bool)
    spread = None if radii is None else torch.stack([radii.relative, radii.absolute], 1).numpy()
    shape = (fmt.smallest_normal, fmt.epsilon, fmt.largest, fmt.overflow, overflow_threshold(fmt))
    rows = tally.empty_rows(len(bounds) - 1)

    def run(first: int, last: int) -> None:
        tally_strips(*arrays, spread, _array(doubtful), shape, bounds, first, last, rows)

    threads = max(min(torch.get_num_threads(), len(actual) // _LEAST_PER_THREAD), 1)
    if threads == 1:
        run(0, len(rows))
        return rows, doubtful
    cuts = np.searchsorted(bounds, np.linspace(bounds[0], bounds[-1], threads + 1)).tolist()
    run_together([partial(run, *share) for share in itertools.pairwise(cuts)])
    return rows, doubtful


def _array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.contiguous().numpy()
