"""The budget of attention and of its gradients, a block of queries at a time.

An error in a score is a relative error of its weight, and moves the result by that weight times
the distance of its value from the result. All errors are held as variances, which add.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from accuracy.budget import drift, grants
from accuracy.budget.elementwise import of_exponent
from accuracy.budget.fused import is_moderate, units
from accuracy.budget.noisy import HARMLESS, NONE, UNIFORM, Error, Noisy, nearest
from accuracy.budget.sums import TRUNCATION
from accuracy.floats import TF32
from accuracy.oracle.evaluation.scores import AttentionScores, QueryBlock
from accuracy.oracle.rules.values import Discrete


class _Operand:
    def __init__(self, scores: AttentionScores, x: Noisy, scale: Any = 1.0) -> None:
        self.value = scores.flat(x.value) * scale
        self.squares = self.value.square()
        self.variance = (scores.flat(x.deviation) * scale).square() if x.error else None


def _product(block: QueryBlock, a: _Operand, b: _Operand) -> tuple[Tensor, Tensor, Tensor | None]:
    """Dot products of queries' rows with keys', their terms' squares, and the variance carried."""
    value = block.queries(a.value) @ block.seen(b.value).mT
    squares = block.queries(a.squares) @ block.seen(b.squares).mT
    carried = [
        block.queries(x) @ block.seen(y).mT
        for x, y in ((a.variance, b.squares), (a.squares, b.variance))
        if x is not None and y is not None
    ]
    return value, squares, sum(carried[1:], carried[0]) if carried else None


class _Attention:
    def __init__(
        self, budgets: Any, operands: list[Noisy], mask: Any, diagonal: Any, scale: Noisy
    ) -> None:
        self.setting, (self.unit, self.half) = budgets.setting, units(budgets.setting)
        #: TF32 may truncate the weights, and not the sum that they are divided by.
        self.lean = TF32.epsilon / 4 if self.setting.numerics.operands == TF32.name else 0.0
        if narrow := self.setting.numerics.operands:
            operands = [grants.coarsened(x, narrow) for x in operands]
            self.half = max(self.half, grants.relative_rounding(narrow))
        #: The unit of its running sums, and whether those are truncated.
        self.summing = self.setting.accumulator.epsilon * UNIFORM
        self.truncates = bool(self.half) and self.setting.has_tensor_cores
        self.operands = operands
        self.mask = mask if isinstance(mask, Noisy) else None
        added = mask.tensor if isinstance(mask, Discrete) else mask and mask.value
        self.scores = scores = AttentionScores(
            *(x.value for x in operands), mask=added, diagonal=diagonal
        )
        self.scale, self.of_scale = (
            scale.value,
            float((scale.deviation / scale.value).nan_to_num(0)),
        )
        self.query = _Operand(scores, operands[0], scale.value)
        self.key, *self.rest = (_Operand(scores, x) for x in operands[1:])
        self.setting.longest_sum = max(self.setting.longest_sum, scores.keys)
        seen = torch.arange(1, scores.queries + 1, dtype=torch.float64, device=scores.device)
        seen = seen + (scores.keys if diagonal is None else diagonal)
        #: For each query, the terms of its sums.
        self.terms = seen.clamp(1, scores.keys)[:, None]

    @staticmethod
    def suits(operands: list[Noisy], mask: Any) -> bool:
        tensors = [t for x in operands for t in (x.value, x.error.deviation) if t is not NONE]
        if isinstance(mask, Noisy) and not mask.value.amax() < math.inf:
            return False
        return is_moderate(*tensors) and getattr(mask, "unsure", None) is None

    def dot_variance(self, length: int) -> float:
        """Of a dot product at the working precision, over its square plus its terms' squares."""
        truncated = length * self.setting.working.epsilon * TRUNCATION if self.truncates else 0.0
        return self.summing**2 * (length / 3 + 4) + truncated**2

    def weights(self, block: QueryBlock) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, their sums, and the relative variance of each."""
        scores, size, carried = _product(block, self.query, self.key)
        size.addcmul_(scores, scores)
        weights, peak = self.scores.weights(block, scores)
        working = self.dot_variance(self.query.value.shape[-1]) + self.of_scale**2
        shift = peak.square().clamp_(max=2.0**100)
        if self.half:  # a kernel may round its scaled queries and its scores, if that is harmless
            rounded = size * (1.5 * self.half**2)
            if self.mask:
                rounded += shift * self.half**2
            variance = rounded.clamp_(max=HARMLESS**2).add_(size, alpha=working)
        else:
            variance = size.mul_(working)
        if self.mask and self.mask.error:
            own = self.scores.part(block, self.mask.deviation).square()
            carried = own if carried is None else carried + own
        if carried is not None:
            variance += of_exponent(carried.sqrt_()).square_()
        # The exponential, the shift before it, the rounded weight, and the partial sums it is in.
        rows = self.unit**2 * (3 * shift + 6) + self.summing**2 * self.terms[block.rows] / 6
        rows += 2 * self.half**2
        return weights, weights.sum(-1, keepdim=True).clamp_(min=1), variance.add_(rows)

    def underflow(self, weights: Tensor, total: Tensor | float) -> Tensor | float:
        """The variance of weights that are subnormal in the half format."""
        gap = self.setting.storage.smallest_subnormal * UNIFORM
        return weights.clamp(max=gap * total).square_() if self.half and gap > 2.0**-60 else 0.0

    def finished(self, value: Tensor, variance: Tensor, terms: Tensor | int) -> Noisy:
        """With the roundings of sums of that many terms, which may lean on tensor cores."""
        truncated = terms * self.setting.working.epsilon * TRUNCATION if self.truncates else 0.0
        lean = truncated + self.lean + 2 * self.unit + 2 * self.of_scale
        relative = self.summing**2 * (terms + 8) + self.half**2 + lean**2
        deviation = variance.clamp_(min=0).addcmul_(value, value * relative).sqrt_()
        value, deviation, common = map(self.scores.unflat, (value, deviation, value * lean))
        return Noisy(value, value, Error(deviation, common, common))


def attended(budgets: Any, query: Noisy, key: Noisy, value: Noisy, *setting: Any) -> Any:
    if not _Attention.suits([query, key, value], setting[0]):
        return None
    attention = _Attention(budgets, [query, key, value], *setting)
    scores, (values,), width = attention.scores, attention.rest, value.value.shape[-1]
    value = attention.operands[2]
    # What the values carry with a sign goes through the weights as they do.
    signed = [
        value.error.shared,
        value.error.common,
        NONE if value.twin is value.value else value.twin,
    ]
    extra = [scores.flat(x.expand(value.value.shape)) for x in signed if x is not NONE]
    linear = torch.cat([values.value, *extra], -1) if extra else values.value
    moments = torch.cat([values.squares, values.value], -1)
    means = linear.new_zeros(len(linear), scores.queries, linear.shape[-1])
    variance, step = torch.zeros_like(means[..., :width]), drift.sample_step(scores.keys)
    sample = linear.new_zeros(len(linear), scores.queries, len(range(0, scores.keys, step)))
    for block in scores:
        weights, total, relative = attention.weights(block)
        block.queries(means).copy_(weights @ block.seen(linear) / total)
        some = weights[..., ::step] / total
        block.queries(sample)[..., : some.shape[-1]] = some
        lost = attention.underflow(weights, total)
        spread = relative.mul_(weights.square_())
        spread = spread if isinstance(lost, float) else spread.add_(lost)
        mean = block.queries(means)[..., :width]
        second, first = (spread @ block.seen(moments)).chunk(2, -1)
        found = second + mean * (mean * spread.sum(-1, keepdim=True) - 2 * first)
        if values.variance is not None:
            found = found.clamp_(min=0) + weights @ block.seen(values.variance)
        block.queries(variance).copy_(found / total.square())
    mean, *rest = means.split(width, -1)
    result = attention.finished(mean, variance, attention.terms)
    result = result.plus(_leaning(attention, sample, mean).map(scores.unflat))
    shared, common, twin = (x if x is NONE else scores.unflat(rest.pop(0)) for x in signed)
    error = result.error
    if shared is not NONE:
        error += Error(shared.abs(), shared, common)
    return [Noisy(result.value, result.value if twin is NONE else twin, error)]


def _leaning(attention: _Attention, sample: Tensor, mean: Tensor) -> Error:
    """Equal weights round alike, and so do the equal terms of the two sums."""
    fmt, count = attention.setting.working, attention.scores.keys
    one = mean.new_ones(len(mean), 1, 1)
    if attention.half:  # weights that are nearly equal round alike too
        sample = nearest(sample, attention.setting.storage)
    weights = drift.Factor.sampled(sample, count, fmt, one)
    if attention.half:
        return (
            Error.systematic(mean * weights.alike.sqrt() * attention.half)
            if weights.alike.any()
            else Error()
        )
    if not (weights.alike.any() or weights.lost.any()):
        return Error()
    values, ones = (
        drift.Factor.of(x, fmt) for x in (attention.rest[0].value.mT, one.expand(-1, 1, count))
    )
    of_total = drift.of_product(weights, ones, count, one, fmt).scaled(mean)
    return drift.of_product(weights, values, count, mean.abs(), fmt) + of_total


def attention_gradients(budgets: Any, gradient: Noisy, *arguments: Any) -> Any:
    operands, setting = [*arguments[:3], gradient], arguments[3:]
    if not _Attention.suits(operands, setting[0]):
        return None
    attention = _Attention(budgets, operands, *setting)
    budgets.setting.subtracts = True
    query, key, (value, upstream) = attention.query, attention.key, attention.rest
    half, unit, scores = attention.half, attention.unit, attention.scores
    of_pull = attention.dot_variance(value.value.shape[-1])
    totals = [torch.zeros_like(x.value) for x in (query, key, value)]
    variances = [torch.zeros_like(x) for x in totals]
    for block in scores:
        weights, total, relative = attention.weights(block)
        weights /= total
        squares, rows = weights.square(), block.queries(upstream.value)
        pull, size, carried = _product(block, upstream, value)
        # A kernel takes each row's mean pull from its own rounded result.
        mean = torch.linalg.vecdot(weights, pull).unsqueeze(-1)
        result = weights @ block.seen(value.value)
        off = size.mul_(of_pull + half**2).addcmul_(pull, pull, value=of_pull + half**2)
        off = (off if carried is None else off.add_(carried)).mul_(squares)
        pull.sub_(mean).mul_(weights)
        # The logarithm of the sum, which it saved, is off for the whole row.
        relative += (relative * squares).sum(-1, keepdim=True) + unit**2 * (
            scores.queries + scores.keys
        ) / 3
        lost = attention.underflow(pull.abs(), 1.0) if half else 0.0
        off.addcmul_(pull.square(), relative + half**2).add_(lost)
        of_mean = off.sum(-1, keepdim=True) + mean.square() * (half**2 + unit**2 * scores.keys)
        of_mean += (result * rows).square().sum(-1, keepdim=True) * (
            half**2 + unit**2 * scores.keys
        )
        keys = block.seen(key.value)
        block.queries(totals[0]).copy_(pull @ keys)
        found = off @ block.seen(key.squares) + of_mean * (weights @ keys).square()
        block.seen(totals[1]).add_(pull.mT @ block.queries(query.value))
        block.seen(variances[1]).add_(
            off.addcmul_(squares, of_mean).mT @ block.queries(query.squares)
        )
        block.seen(totals[2]).add_(weights.mT @ rows)
        spread = relative.mul_(squares).add_(attention.underflow(weights, 1.0))
        block.seen(variances[2]).add_(spread.mT @ block.queries(upstream.squares))
        if key.variance is not None:
            found += pull.square() @ block.seen(key.variance)
        if query.variance is not None:
            block.seen(variances[1]).add_(pull.square().mT @ block.queries(query.variance))
        if upstream.variance is not None:
            block.seen(variances[2]).add_(squares.mT @ block.queries(upstream.variance))
        block.queries(variances[0]).copy_(found)
    totals[0] *= attention.scale
    variances[0] *= attention.scale.square()
    terms: list[Tensor | int] = [attention.terms, scores.queries, scores.queries]
    return list(map(attention.finished, totals, variances, terms))
