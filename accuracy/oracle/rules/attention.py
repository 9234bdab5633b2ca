"""Scaled dot-product attention: the function, and the fused kernels that modules reach."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
import torch.nn.functional as F

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.reductions import logsumexp, safe_softmax
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Discrete, Value


def _shared_heads(x: Value, query: Value) -> Value:
    """Grouped-query attention serves several query heads with each key and value head."""
    if min(x.ndim, query.ndim) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return x.move(lambda t: t.repeat_interleave(query.shape[-3] // x.shape[-3], -3))


def _scale(math: Math, query: Value, scale: float | None) -> Value:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else math.lift(scale)


def _scores(
    math: Math,
    query: Value,
    key: Value,
    mask: Any,
    causal: bool,
    scale: float | None,
    offset: int = 0,
) -> Value:
    scores = (
        math.stored(query * _scale(math, query, scale)) @ math.stored(_shared_heads(key, query)).mT
    )
    scores = math.stored(scores)
    if causal:
        scores = math.where(
            torch.ones(scores.shape[-2:], dtype=torch.bool).tril(offset), scores, -inf
        )
    if isinstance(mask, Discrete):
        return math.where(mask, scores, -inf)
    return scores if mask is None else math.stored(scores + mask)


def _attend(math: Math, scores: Value, query: Value, value: Value) -> Value:
    return math.stored(safe_softmax(math, scores, -1)) @ _shared_heads(value, query)


@rule(F.scaled_dot_product_attention)
def attention(
    math: Math,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    return _attend(math, _scores(math, query, key, attn_mask, is_causal, scale), query, value)


def _fused(math: Math, scores: Value, query: Value, value: Value) -> list[Any]:
    """The result, then the kernel's own bookkeeping, which only its backward kernel reads."""
    private = math.no_value("returns bookkeeping for its backward kernel, which has no true value")
    shape = math.step.outputs[1].shape if 1 in math.step.slots else None
    rows = logsumexp(math, scores, -1) if math.wants(1) and shape == scores.shape[:-1] else private
    return [_attend(math, scores, query, value), rows, *[private] * 7]


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_on_cpu(
    math: Math,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    attn_mask: Any,
    scale: Any,
) -> Any:
    return _fused(math, _scores(math, query, key, attn_mask, causal, scale), query, value)


@rule(aten._scaled_dot_product_flash_attention.default)
def flash(
    math: Math,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    debug: bool,
    scale: Any,
) -> Any:
    # This kernel aligns the causal mask with the last key, not the first.
    scores = _scores(math, query, key, None, causal, scale, key.shape[-2] - query.shape[-2])
    return _fused(math, scores, query, value)


@rule(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def efficient(
    math: Math, query: Value, key: Value, value: Value, mask: Any, *settings: Any, scale: Any
) -> Any:
    return _fused(math, _scores(math, query, key, mask, settings[2], scale), query, value)


def _backward(
    math: Math, gradient: Value, inputs: Any, scores: Value, scale: float | None
) -> list[Any]:
    query, key, value = inputs
    weights = math.stored(safe_softmax(math, scores, -1))
    pull = math.stored(gradient @ _shared_heads(value, query).mT)
    of_scores = math.stored(weights * (pull - math.stored(math.sum(weights * pull, -1, True))))
    factor = _scale(math, query, scale)

    def by_head(x: Value, like: Value) -> Value:
        if x.shape == like.shape:
            return x
        return math.sum(math.stored(x).reshape(*like.shape[:-2], -1, *like.shape[-2:]), -3)

    return [
        math.stored(of_scores @ _shared_heads(key, query)) * factor,
        by_head(math.stored(of_scores.mT @ query) * factor, key),
        by_head(weights.mT @ gradient, value),
        of_scores,
    ]


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_on_cpu_backward(
    math: Math, gradient: Value, *arguments: Any, attn_mask: Any, scale: Any
) -> Any:
    scores = _scores(math, arguments[0], arguments[1], attn_mask, arguments[6], scale)
    return _backward(math, gradient, arguments[:3], scores, scale)


@rule(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(math: Math, gradient: Value, *arguments: Any, scale: Any) -> Any:
    query, key = arguments[:2]
    scores = _scores(math, query, key, None, arguments[10], scale, key.shape[-2] - query.shape[-2])
    return _backward(math, gradient, arguments[:3], scores, scale)


@rule(aten._scaled_dot_product_efficient_attention_backward)
def efficient_backward(math: Math, gradient: Value, *arguments: Any, scale: Any) -> Any:
    scores = _scores(math, arguments[0], arguments[1], arguments[3], arguments[10], scale)
    return _backward(math, gradient, arguments[:3], scores, scale)


@rule(aten._scaled_dot_product_cudnn_attention_backward)
def cudnn_backward(math: Math, gradient: Value, *arguments: Any, scale: Any) -> Any:
    scores = _scores(math, arguments[0], arguments[1], arguments[7], arguments[13], scale)
    return _backward(math, gradient, arguments[:3], scores, scale)
