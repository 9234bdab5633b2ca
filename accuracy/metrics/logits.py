"""What an error in logits does to the distribution that they stand for."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.metrics.pairs import pair
from accuracy.processwide import gradual_underflow

#: Elements taken at a time, which bounds the memory.
_BLOCK = 2**20


@gradual_underflow()
def kl_divergence(logits: Any, precise: Any) -> float:
    """KL(true ‖ actual) in nats, of the softmaxes over the last dimension, as a mean over rows.

    It is inf if a row has a wrong NaN, or rules out what is possible. Rows without a true
    distribution are left out, and it is NaN if all are.

    >>> round(kl_divergence([[0.0, math.log(3)]], [[0.0, 0.0]]), 4)
    0.1438
    """
    return _mean(_divergences(*rows) for rows in _rows(logits, precise))


@gradual_underflow()
def top_agreement(logits: Any, precise: Any, k: int = 1) -> float:
    """The share of each row's `k` largest logits that are truly among its `k` largest.

    Ties in `logits` go to the first, as in `argmax`. Any of tied true values is right. A row with
    a NaN scores 0, and rows are left out as in `kl_divergence`.

    >>> top_agreement([[1.0, 2.0], [3.0, 1.0]], [[1.0, 2.0], [1.0, 3.0]])
    0.5
    """
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or k < 1:
        raise AccuracyError(f"k must be a whole number, 1 or more, not {k!r}")
    return _mean(_agreements(*rows, int(k)) for rows in _rows(logits, precise))


def _rows(logits: Any, precise: Any) -> Iterator[tuple[Tensor, Tensor]]:
    pairs = pair(logits, precise)
    if pairs.is_complex or not pairs.actual.ndim:
        raise AccuracyError("logits are real numbers, with the classes along the last dimension")
    width = pairs.actual.shape[-1]
    for block in pairs.blocks(max(_BLOCK, width)):
        actual, true = (x.double().view(-1, width) for x in (block.actual, block.value))
        kept = true.amax(-1).isfinite()
        if block.unknown is not None:
            kept &= ~block.unknown.view(-1, width).any(-1)
        yield actual[kept], true[kept]


def _divergences(actual: Tensor, true: Tensor) -> Tensor:
    """The sum of p·(r − 1 − log r) for r = q / p. No term is negative, so nothing cancels."""
    log_p, log_q = true.log_softmax(-1), actual.log_softmax(-1)
    p, q, gap = log_p.exp(), log_q.exp(), log_q - log_p
    terms = torch.where(gap.abs() < 1, p * (gap.expm1() - gap), q - p - p * gap)
    return terms.where(log_p > -math.inf, q).sum(-1).nan_to_num(math.inf, math.inf)


def _agreements(actual: Tensor, true: Tensor, k: int) -> Tensor:
    if k > actual.shape[-1]:
        raise AccuracyError(f"k is {k}, but there are only {actual.shape[-1]} classes")
    last = actual.topk(k).values[:, -1:]
    above, tied = actual > last, actual == last
    chosen = above | (tied & (tied.cumsum(-1) <= k - above.sum(-1, keepdim=True)))
    right = chosen & (true >= true.topk(k).values[:, -1:])
    return (right.sum(-1).double() / k).masked_fill(actual.isnan().any(-1), 0)


def _mean(blocks: Iterator[Tensor]) -> float:
    totals = [(float(x.sum()), len(x)) for x in blocks]
    count = sum(count for _, count in totals)
    return sum(total for total, _ in totals) / count if count else math.nan
