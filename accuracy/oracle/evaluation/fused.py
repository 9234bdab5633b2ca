"""Softmax, normalisation and attention of intervals, at little more than their cost in float64.

Each computes once in float64, and bounds the error of that whole computation with a few figures
for each row. It returns None where its bound does not hold, and the rule then goes step by step.
The bounds use the same trusted primitives as the intervals. `EPSILON` is twice the error of one
rounding, which pays for the terms of second order and for the roundings of the bounds themselves.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from accuracy.oracle.enclosures.functions import EXP, LOG
from accuracy.oracle.enclosures.interval import EPSILON, TINY, Interval, all_finite
from accuracy.oracle.evaluation.scores import AttentionScores, QueryBlock
from accuracy.oracle.rules.values import Discrete

#: exp(x − peak) is under TINY from this far below the peak. Above, rounding x − peak costs it
#: at most half as many EPSILON.
_UNDERFLOW = 750
_WEIGHT = (_UNDERFLOW / 2 + (EXP.ulps or 0) + 1) * EPSILON
#: A relative error up to this is of first order.
_FIRST_ORDER = 2.0**-12
#: Operands up to this size overflow nothing here, and what underflows costs less than `_LOST`.
_LARGE, _LOST = 2.0**130, 2.0**-300
_BLOCK = 64


def _total(x: Tensor) -> tuple[Tensor, float]:
    """The sums of rows, and their error as a share of Σ|term|. Two levels keep that small."""
    count = x.shape[-1]
    if count <= 2 * _BLOCK:
        return x.sum(-1, keepdim=True), count * EPSILON
    head, tail = x.split([count - count % _BLOCK, count % _BLOCK], -1)
    blocks = head.unflatten(-1, (-1, _BLOCK)).sum(-1)
    total = blocks.sum(-1, keepdim=True) + tail.sum(-1, keepdim=True)
    return total, (_BLOCK + count // _BLOCK + 1) * EPSILON


def _shifted(x: Interval) -> tuple[list[Tensor], list[Tensor], list[Tensor], float] | None:
    """For the low and the high ends: x − peak, its exponential and their sum; the sums' error."""
    peak = x.high.amax(-1, keepdim=True)
    shifted = [end - peak for end in ((x.low,) if x.is_point else (x.low, x.high))]
    weights = [end.exp() for end in shifted]
    totals, errors = zip(*map(_total, weights), strict=True)
    if not totals[0].amin() >= 0.5:  # also for a NaN, an infinity, or a row that is all masked
        return None
    return shifted, weights, list(totals), errors[0]


def softmax_of_rows(_: Any, x: Interval, safe: bool) -> list[Interval] | None:
    if not (found := _shifted(x)):
        return None
    _, weights, totals, error = found
    error += 2 * _WEIGHT + 3 * EPSILON
    low, high = weights[0] * ((1 - error) / totals[-1]), weights[-1] * ((1 + error) / totals[0])
    if weights[0].amin() < TINY * 2.0**64:
        low.sub_(TINY).clamp_(min=0)
        high.add_(x.high > -math.inf, alpha=2 * TINY)
    return [Interval(low, high, tame=True)]


def log_softmax_of_rows(_: Any, x: Interval) -> list[Interval] | None:
    if not (found := _shifted(x)):
        return None
    shifted, _, totals, error = found
    # The weighted mean of peak − x is at most log n, and so is the logarithm of the sum.
    size = math.log(2 * x.low.shape[-1]) + 1
    error += ((EXP.ulps or 0) + ((LOG.ulps or 0) + 4) * size) * EPSILON
    low = shifted[0].mul(1 + 2 * EPSILON).sub_(totals[-1].log() + error)
    high = shifted[-1].mul_(1 - 2 * EPSILON).sub_(totals[0].log() - error)
    if x.tame:
        return [Interval(low, high, tame=True)] if all_finite(low) else None
    return [Interval(low, high)] if torch.equal(high.isinf(), x.high.isinf()) else None


def _ball(x: Interval) -> tuple[Tensor, Tensor | None]:
    return (x.low, None) if x.is_point else x.ball()


def _around(middle: Tensor, radius: Tensor) -> Interval:
    """The radius must cover the rounding of the two ends as well."""
    return Interval(middle - radius, middle + radius, tame=True)


def _moderate(*operands: Interval | None) -> bool:
    ends = (end for x in operands if x for end in ((x.low,) if x.is_point else (x.low, x.high)))
    extremes = torch.stack([extreme for end in ends for extreme in end.aminmax()])
    return bool(extremes.abs().amax() <= _LARGE)


def normalised_rows(
    _: Any, x: Interval, weight: Interval | None, bias: Interval | None, eps: Interval, centre: bool
) -> list[Interval | None] | None:
    if not (_moderate(x, weight, bias, eps) and eps.low >= 0):
        return None
    (values, radius), count, mean = _ball(x), x.low.shape[-1], None
    # How far each centred value can be off, beside its own rounding.
    off = values.new_zeros(()) if radius is None else radius.amax(-1, keepdim=True)
    if centre:
        total, error = _total(values)
        size = vector_norm(values, dim=-1, keepdim=True) / math.sqrt(count)  # at least mean |x|
        drift = off + size * (error + 3 * EPSILON) + _LOST**1.5
        mean, values, off = _around(total / count, drift), values - total / count, off + drift
    total, error = _total(values.square())
    squared = total / count + eps.low
    scale = squared.rsqrt()
    # A root mean square moves no more than the values do.
    relative = off * scale + (eps.high - eps.low) / squared + (error + 10 * EPSILON)
    if not (relative.amax() < _FIRST_ORDER and scale.amax() < _LARGE):
        return None
    result = values * scale
    radius = result.abs().mul_(relative * 1.01).add_(off * scale * 1.01)
    if weight:
        factor, doubt = _ball(weight)
        extra = None if doubt is None else (result.abs() + radius).mul_(doubt * 1.01)
        result.mul_(factor), radius.mul_(factor.abs())
        radius = radius if extra is None else radius.add_(extra)
    if bias:
        term, doubt = _ball(bias)
        result += term
        radius += term.abs() * 2 * EPSILON + (0 if doubt is None else doubt * 1.01)
    return [_around(result, radius.add_(2.0**-800)), mean, _around(scale, scale * relative * 1.01)]


class _Operand:
    """Rows of a ball, flat."""

    def __init__(self, scores: AttentionScores, middle: Tensor, radius: Tensor | None) -> None:
        self.middle = scores.flat(middle)
        self.radius = middle.new_zeros(()) if radius is None else scores.flat(radius)
        #: Bounds on the length of each true row, and of each row's error.
        self.off = self.radius if radius is None else vector_norm(self.radius, dim=-1, keepdim=True)
        self.length = vector_norm(self.middle, dim=-1, keepdim=True) + self.off + _LOST**1.5

    def dot_error(self, other: _Operand) -> tuple[Tensor, Tensor]:
        """For each row, bounds on its dot products with the other's rows, and on their error."""
        longest = other.length.amax(-2, keepdim=True)
        off = other.off.amax(-2, keepdim=True) if other.off.ndim else other.off
        size, terms = self.length * longest, self.middle.shape[-1]
        return size, size * (terms + 2) * EPSILON + (self.off * longest + self.length * off) * 1.01


class _Attention:
    def __init__(
        self, operands: list[Interval], mask: Any, diagonal: int | None, scale: Interval
    ) -> None:
        self.mask_error: Tensor | None = None
        if isinstance(mask, Interval) and not mask.is_point:
            self.mask_error = (mask.high - mask.low).masked_fill_(mask.exact(), 0)
        added = mask.tensor if isinstance(mask, Discrete) else mask and mask.high
        self.scores = AttentionScores(*(x.low for x in operands), mask=added, diagonal=diagonal)
        self.scale, self.off = scale.high, scale.high - scale.low + scale.high.abs() * EPSILON
        self.query, self.key, *self.rest = (_Operand(self.scores, *_ball(x)) for x in operands)
        size, error = self.query.dot_error(self.key)
        self.error = error * (self.scale.abs() + self.off) + size * self.off
        #: The relative error of each normalised weight, and of its roundings in a sum.
        self.relative = torch.zeros_like(self.error)

    def weights(self, block: QueryBlock) -> tuple[Tensor, Tensor]:
        """The weights and their sums, which are 1 for a query that sees nothing."""
        scores = (block.queries(self.query.middle) * self.scale) @ block.seen(self.key.middle).mT
        weights, peak = self.scores.weights(block, scores)
        error = block.queries(self.error) + peak.abs() * EPSILON + 2 * _WEIGHT
        if self.mask_error is not None:
            error += self.scores.part(block, self.mask_error).amax(-1, keepdim=True)
        block.queries(self.relative).copy_(2.01 * error + (block.keys + 8) * EPSILON)
        return weights, weights.sum(-1, keepdim=True).clamp_(min=1)

    @staticmethod
    def suits(operands: list[Interval], mask: Any, scale: Interval) -> bool:
        return _moderate(*operands, scale) and getattr(mask, "unsure", None) is None

    def enclosures(self, *balls: tuple[Tensor, Tensor]) -> list[Interval] | None:
        if not self.relative.amax() < _FIRST_ORDER:  # also for a NaN or an infinity in the mask
            return None
        return [_around(*map(self.scores.unflat, (x, radius + _LOST))) for x, radius in balls]


def attended(_: Any, query: Interval, key: Interval, value: Interval, *setting: Any) -> Any:
    if not _Attention.suits([query, key, value], setting[0], setting[-1]):
        return None
    attention = _Attention([query, key, value], *setting)
    (values,), count = attention.rest, attention.scores.queries
    result = values.middle.new_zeros(len(values.middle), count, values.middle.shape[-1])
    for block in attention.scores:
        weights, total = attention.weights(block)
        block.queries(result).copy_(weights @ block.seen(values.middle) / total)
    # The result is a mean of values, so their largest bounds what the weights' errors can do.
    largest = values.middle.abs().amax(-2, keepdim=True)
    off = values.radius.amax(-2, keepdim=True) * 1.01 if values.radius.ndim else 0.0
    return attention.enclosures((result, attention.relative * largest + off))


def attention_gradients(_: Any, gradient: Interval, *arguments: Any) -> Any:
    operands, setting = [*arguments[:3], gradient], arguments[3:]
    if not _Attention.suits(operands, setting[0], setting[-1]):
        return None
    attention = _Attention(operands, *setting)
    query, key, (value, upstream) = attention.query, attention.key, attention.rest
    size, error = upstream.dot_error(value)
    rounding = (attention.scores.queries + attention.scores.keys + 8) * EPSILON
    of_query, of_key = torch.zeros_like(query.middle), torch.zeros_like(key.middle)
    of_value, key_error, value_error = (torch.zeros_like(x.middle) for x in (value, key, value))
    # The error of a score's gradient, with its roundings in a sum, as a share of its weight.
    share = torch.zeros_like(size)
    for block in attention.scores:
        weights, total = attention.weights(block)
        weights /= total
        rows = block.queries(upstream.middle)
        pull = rows @ block.seen(value.middle).mT
        pull.sub_(torch.linalg.vecdot(weights, pull).unsqueeze(-1)).mul_(weights)
        block.queries(of_query).copy_(pull @ block.seen(key.middle))
        block.seen(of_key).add_(pull.mT @ block.queries(query.middle))
        block.seen(of_value).add_(weights.mT @ rows)
        relative = block.queries(attention.relative) + rounding
        own = 2.01 * block.queries(error) + 3.01 * block.queries(size) * relative
        block.queries(share).copy_(own)
        spreads = (
            _spread(block, query, own, 2 * block.queries(size)),
            _spread(block, upstream, relative, 1.0),
        )
        errors = (weights.mT @ torch.cat(spreads, -1)).split([x.shape[-1] for x in spreads], -1)
        block.seen(key_error).add_(errors[0]), block.seen(value_error).add_(errors[1])
    off = key.radius.amax(-2, keepdim=True) * 2.02 * size if key.radius.ndim else 0.0
    query_error = share * key.middle.abs().amax(-2, keepdim=True) + off
    scale, doubt = attention.scale, attention.off
    scaled = (
        (x * scale, radius * (scale.abs() + doubt) * 1.01 + x.abs() * 2 * doubt)
        for x, radius in ((of_query, query_error), (of_key, key_error))
    )
    return attention.enclosures(*scaled, (of_value, value_error * 1.01))


def _spread(block: QueryBlock, x: _Operand, error: Tensor, size: Tensor | float) -> Tensor:
    """The error of each term of a product with these rows, whose other factor has that `size`
    and that `error` for each unit of weight."""
    spread = block.queries(x.middle).abs() * error
    return spread + block.queries(x.radius) * size * 1.01 if x.radius.ndim else spread


FUSED = {
    function.__name__: function
    for function in (
        softmax_of_rows,
        log_softmax_of_rows,
        normalised_rows,
        attended,
        attention_gradients,
    )
}
