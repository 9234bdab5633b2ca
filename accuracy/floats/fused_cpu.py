"""`operator.plain` for rounding to nearest, as one pass over memory, compiled by numba."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.kernels import compiled, run_together

_LEAST_PER_THREAD = 2**17
_EXPONENT = 0x7FF << 52


def round_rows(
    x: Tensor, scales: Tensor, offsets: Tensor | None, shape: tuple[float, ...], result: Tensor
) -> None:
    """Each row of `x`, less its offset and over its scale, rounded into `result`."""
    if x.dtype == torch.bfloat16:  # numba has no half formats, but these bits widen by a shift
        x = x.view(torch.uint16)
    elif x.itemsize < 4:
        x = x.float()
    shifts = np.zeros(len(x)) if offsets is None else offsets.double().numpy()
    arrays = x.numpy().ravel(), scales.double().numpy(), shifts, result.numpy().ravel()
    threads = max(min(torch.get_num_threads(), x.numel() // _LEAST_PER_THREAD), 1)
    cuts = np.linspace(0, x.numel(), threads + 1).astype(int).tolist()
    run = partial(_round_span, *arrays, x.shape[1], shape, x.dtype == torch.uint16)
    run_together([partial(run, *span) for span in itertools.pairwise(cuts)])


@compiled
def _round_span(
    x: Any,
    scales: Any,
    offsets: Any,
    result: Any,
    width: int,
    shape: Any,
    half: bool,
    start: int,
    stop: int,
) -> None:
    smallest_normal, lift, largest, beyond, zero = shape
    for row in range(start // width, -(-stop // width)):
        scale, offset = scales[row], offsets[row]
        for i in range(np.uint64(max(row * width, start)), np.uint64(min((row + 1) * width, stop))):
            number = np.uint32(np.uint32(x[i]) << 16).view(np.float32) if half else x[i]
            quotient = (np.float64(number) - offset) / scale
            size = np.float64(4 * largest if abs(quotient) > 4 * largest else abs(quotient))
            binade = np.int64(size.view(np.int64) & _EXPONENT).view(np.float64)
            # Beside this number, float64's gap is the format's.
            large = (binade if binade > smallest_normal else smallest_normal) * lift
            size = (size + large) - large
            result[i] = np.copysign(beyond if size > largest else size, quotient) + zero
