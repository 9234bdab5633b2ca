"""The sums of a `TensorCore`, compiled by numba. In float64 each step of them is exact."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.kernels import compiled, run_together

_COLUMNS = 64  # at a time, so that their strip of the right factor stays in the cache
_EXPONENT = 0x7FF << 52
_SMALLEST_NORMAL, _OVERFLOW = 2.0**-126, 2.0**128
#: No unit aligns to an exponent below this one.
_LOWEST_BINADE = 2.0**-133


def aligned_product(
    a: Tensor, a_binades: Tensor, b: Tensor, b_binades: Tensor, terms: int, bits: int, stretch: int
) -> Tensor:
    """Finite float64 matrices. The total starts anew with each `stretch` of terms."""
    totals = np.zeros((len(a), b.shape[1]), np.float32)
    shape = terms, stretch, 2.0**-bits, 2.0 ** -min(bits, 23)

    def strip(first: int) -> None:
        columns = slice(first, first + _COLUMNS)
        right = (np.ascontiguousarray(x[:, columns]) for x in rights)
        totals[:, columns] = _totals(*lefts, *right, *shape)

    lefts, rights = (a.numpy(), a_binades.numpy()), (b.numpy(), b_binades.numpy())
    strips, threads = range(0, b.shape[1], _COLUMNS), torch.get_num_threads()
    for start in range(0, len(strips), threads):
        run_together([partial(strip, first) for first in strips[start : start + threads]])
    return torch.from_numpy(totals)


@compiled
def _binade(x: float) -> float:
    binade = np.int64(np.float64(x).view(np.int64) & _EXPONENT).view(np.float64)
    return binade if binade > _SMALLEST_NORMAL else _SMALLEST_NORMAL


@compiled
def _totals(
    a: Any,
    a_binades: Any,
    b: Any,
    b_binades: Any,
    terms: int,
    stretch: int,
    cut: float,
    kept: float,
) -> Any:
    count, width = b.shape
    promoted = np.zeros((len(a), width), np.float32)
    total, top, per_gap, steps = np.zeros(width), np.zeros(width), np.zeros(width), np.zeros(width)
    for i in range(len(a)):
        for start in range(0, count, terms):
            stop = min(start + terms, count)
            for j in range(width):
                top[j] = _binade(total[j]) if total[j] != 0 else _LOWEST_BINADE
            for k in range(start, stop):
                left, rights = a_binades[i, k], b_binades[k]
                for j in range(width):
                    top[j] = top[j] if top[j] > left * rights[j] else left * rights[j]
            for j in range(width):
                per_gap[j] = 1 / (top[j] * cut)
                steps[j] = np.trunc(total[j] * per_gap[j])
            for k in range(start, stop):
                left, rights = a[i, k], b[k]
                for j in range(width):
                    steps[j] += np.trunc(left * rights[j] * per_gap[j])
            for j in range(width):
                exact = steps[j] * (top[j] * cut)
                gap = _binade(exact) * kept
                new = np.trunc(exact / gap) * gap if abs(exact) < _OVERFLOW else exact * np.inf
                total[j] = new if abs(total[j]) < _OVERFLOW else total[j]
            if stop % stretch == 0 or stop == count:
                for j in range(width):
                    promoted[i, j] += np.float32(total[j])
                    total[j] = 0
    return promoted
