"""Quantiles, recorded whole: ATen's steps jump at each whole rank, where a quantile does not."""

from __future__ import annotations

import functools
from math import nan

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import rule
from accuracy.oracle.rules.values import Value

_ROUNDINGS = {
    "lower": (f.FLOOR, f.FLOOR),
    "higher": (f.CEIL, f.CEIL),
    "nearest": (f.ROUND, f.ROUND),
    "midpoint": (f.FLOOR, f.CEIL),
}


def _at_ranks(math: Math, ordered: Value, ranks: Value, interpolation: str) -> Value:
    def at(index: Tensor) -> Value:
        return ordered.gather(-1, index.clamp(0, ordered.shape[-1] - 1))

    if interpolation != "linear":
        low, high = (math.integer(math.apply(way, ranks)) for way in _ROUNDINGS[interpolation])
        mean = (
            (at(low.tensor) + at(high.tensor)) / 2
            if interpolation == "midpoint"
            else at(low.tensor)
        )
        return math.forget(
            mean, None if low.unsure is None and high.unsure is None else low.doubt | high.doubt
        )
    nearest = math.approximate(ranks).round().long()
    past = ranks - nearest
    # A weighted mean, because a + t·(b − a) is NaN beside an infinity.
    above, below = (
        (1 - t) * at(nearest) + t * at(nearest + side) for side, t in ((1, past), (-1, -past))
    )
    return math.where(past > 0, above, math.where(past < 0, below, at(nearest)))


def _quantile(
    skip_nan: bool,
    math: Math,
    input: Value,
    q: Value,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Value:
    rows = input.reshape(-1) if dim is None or input.ndim == 0 else input.movedim(dim, -1)
    numbers = (~math.isnan(rows)).decided().sum(-1, keepdim=True)
    ranks = q.reshape(-1) * (numbers - 1)
    result = _at_ranks(math, math.rows(f.SORT, rows), ranks, interpolation)
    result = math.where(numbers < (1 if skip_nan else rows.shape[-1]), nan, result)
    return result.movedim(-1, 0).reshape(*math.step.outputs[0].shape)


rule(torch.quantile, Tensor.quantile)(functools.partial(_quantile, False))
rule(torch.nanquantile, Tensor.nanquantile)(functools.partial(_quantile, True))
