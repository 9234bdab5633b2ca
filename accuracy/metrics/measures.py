"""The public metrics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import Format
from accuracy.metrics import tally
from accuracy.metrics.pairs import Pairs, is_precise, outputs, pair, pick
from accuracy.metrics.passes import CUDA_FACTOR, PLAIN_BLOCK, tally_all
from accuracy.metrics.scores import Scores, score
from accuracy.metrics.summary import Summary, merge, read_row
from accuracy.processwide import gradual_underflow

DType = Format | torch.dtype | str | None


@gradual_underflow()
def ulp_error(actual: Any, precise: Any, *, dtype: DType = None) -> Tensor:
    """`|actual − true| / ulp(true)` for each element, as float64; NaN where the truth is unknown.

    The format is that of `actual`, or that of `fn` if it is narrower, unless `dtype` names one,
    which may be any element format, such as "tf32".
    An integer's ULP is 1, and a complex element scores as its worse component. NaN for a true
    NaN scores 0, and so does the infinity that the truth rounds to. Any other NaN or infinity,
    on either side, scores inf.

    >>> true = torch.tensor([1 + 2**-12, 7e4, 1.0], dtype=torch.float64)
    >>> ulp_error(torch.tensor([1, math.inf, math.nan], dtype=torch.float16), true).tolist()
    [0.25, 0.0, inf]
    """
    return signed_ulp_error(actual, precise, dtype=dtype).abs_()


@gradual_underflow()
def signed_ulp_error(actual: Any, precise: Any, *, dtype: DType = None) -> Tensor:
    """`ulp_error` with the sign of `actual − true`. A wrong NaN or infinity scores +inf.

    >>> signed_ulp_error(torch.ones(1), torch.tensor([1 + 2**-25], dtype=torch.float64)).item()
    -0.25
    """
    return _each(pair(actual, precise, dtype), lambda scores: scores.signed_ulp)


@gradual_underflow()
def absolute_error(actual: Any, precise: Any, *, dtype: DType = None) -> Tensor:
    """`|actual − true|` for each element. NaNs and infinities score as in `ulp_error`.

    >>> absolute_error([1.5, math.nan], [1.0, math.nan]).tolist()
    [0.5, 0.0]
    """
    return _each(pair(actual, precise, dtype), lambda s: s.absolute.where(~s.mismatch, math.inf))


@gradual_underflow()
def relative_error(actual: Any, precise: Any, *, dtype: DType = None) -> Tensor:
    """`|actual − true| / |true|` for each element. NaNs and infinities score as in `ulp_error`.

    >>> relative_error([3.0, 0.0, 1.0], [2.0, 0.0, 0.0]).tolist()
    [0.5, 0.0, inf]
    """
    return _each(pair(actual, precise, dtype), lambda s: s.relative.where(~s.mismatch, math.inf))


@gradual_underflow()
def distance(actual: Any, precise: Any, *, dtype: DType = None) -> float:
    """PyTorch's figure: `Σ |actual − true|`, where equal values and NaN pairs count 0.

    Like PyTorch's it can be inf or NaN. Unknown elements are left out; it is NaN if all are.

    >>> distance([1.0, 2.5, math.inf], [1.5, 2.0, math.inf])
    1.0
    """
    return summarize(actual, precise, dtype=dtype).distance


@gradual_underflow()
def snr(actual: Any, precise: Any, *, dtype: DType = None) -> float:
    """The signal-to-noise ratio of the finite pairs in dB, with the precise result as the signal.

    >>> round(snr([1.0, 2.0, 3.0, 4.0], [2.0, 2.0, 2.0, 5.0]), 3)
    10.911
    """
    return summarize(actual, precise, dtype=dtype).snr_db


@gradual_underflow()
def summarize(actual: Any, precise: Any, *, dtype: DType = None) -> Summary:
    """Every figure of `Summary`, in one pass whose memory does not grow with the tensors.

    The arguments may also be tuples, lists or dicts of outputs, which are taken together.

    >>> true = torch.tensor([1 + 2**-12, 3.0], dtype=torch.float64)
    >>> summary = summarize(torch.tensor([1.0, 3 + 2**-9], dtype=torch.float16), true)
    >>> summary.max_ulp, summary.worst_index, summary.correctly_rounded
    (1.0, (1,), 0.5)
    """
    return merge(_summarize(*output, dtype) for output in outputs(actual, precise))


def _summarize(actual: Any, precise: Any, dtype: DType) -> Summary:
    pairs = pair(actual, precise, dtype)
    row = tally_all(pairs)
    if row[tally.WRONG_ZEROS] and is_precise(precise):
        row[tally.WRONG_ZEROS] = len(certain_wrong_zeros(pairs, precise.radius))
    worst = None
    if row[tally.COUNT]:
        worst = tuple(map(int, np.unravel_index(int(row[tally.WORST]), pairs.actual.shape)))
    return Summary(**read_row(row.tolist(), worst))


def certain_wrong_zeros(pairs: Pairs, radius: Tensor) -> np.ndarray:
    """Where zeros have the wrong sign, flat. A ball around zero says nothing of the sign."""
    found, done = [], 0
    size = PLAIN_BLOCK * 4 * (CUDA_FACTOR if pairs.actual.is_cuda else 1)
    # The radius rides in the place of the residual, which has no say in the sign.
    for block in replace(pairs, residual=radius).blocks(size):
        places = torch.arange(len(block.actual), device=block.actual.device)
        if not block.is_complex:
            places = places[block.actual.double() == 0]
        zeros = block.map(functools.partial(pick, at=places))
        value, reach = zeros.value, zeros.residual
        assert reach is not None
        least = value.real.abs().minimum(value.imag.abs()) if value.is_complex() else value.abs()
        wrong = score(replace(zeros, residual=None)).wrong_zero & ((reach == 0) | (least > reach))
        found.append(places[wrong].cpu().numpy() + done)
        done += len(block.actual)
    return np.concatenate(found)


def _each(pairs: Pairs, choose: Callable[[Scores], Tensor]) -> Tensor:
    device = pairs.actual.device if pairs.actual.is_cuda else "cpu"
    errors = torch.empty(pairs.actual.numel(), dtype=torch.float64, device=device)
    done = 0
    for block in pairs.blocks(PLAIN_BLOCK * (CUDA_FACTOR if pairs.actual.is_cuda else 1)):
        part = choose(score(block))
        if block.unknown is not None:
            part = part.masked_fill(block.unknown, math.nan)
        errors[done : done + len(part)] = part
        done += len(part)
    return errors.view(pairs.actual.shape)
