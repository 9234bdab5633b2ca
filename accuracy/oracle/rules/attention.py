"""Scaled dot-product attention: the function, and the fused kernels that modules reach."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

import torch
import torch.nn.functional as F

from accuracy.oracle.limits import current_limits
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Arguments, arguments_of, labelled
from accuracy.oracle.rules.reductions import logsumexp, safe_softmax
from accuracy.oracle.rules.table import aten, fusible, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Discrete, Value


def _blocks(
    math: Math, query: Value, key: Value, mask: Any, diagonal: int | None, scale: Value
) -> Iterator[tuple[slice, Value]]:
    """The scores of a few queries at a time. Query i sees the keys up to i + `diagonal`."""
    count, each = query.shape[-2], query.shape[:-2].numel() * key.shape[-2]
    height = max(current_limits().tile(math.arithmetic.device) // max(each, 1), 1)
    for start in range(0, max(count, 1), height):
        rows = slice(start, start + height)
        scores = math.stored(math.stored(query[..., rows, :] * scale) @ math.stored(key).mT)
        if diagonal is not None:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal + start)
            scores = math.where(seen, scores, -inf)
        if mask is not None:
            size = (*mask.shape[:-2], count, key.shape[-2])
            part = mask.move(lambda t, rows=rows, size=size: t.expand(size)[..., rows, :])
            is_boolean = isinstance(part, Discrete)
            scores = math.where(part, scores, -inf) if is_boolean else math.stored(scores + part)
        yield rows, scores


@fusible
def attended(math: Math, query: Value, key: Value, value: Value, *setting: Any) -> list[Value]:
    """`setting` is the mask, the causal diagonal and the scale."""
    blocks = _blocks(math, query, key, *setting)
    return [math.cat([math.stored(safe_softmax(math, s, -1)) @ value for _, s in blocks], -2)]


def _pulls(
    math: Math, gradient: Value, query: Value, key: Value, value: Value, *setting: Any
) -> Iterator[tuple[slice, Value, Value]]:
    """For each block of queries, the weights and the gradient of the scores."""
    for rows, scores in _blocks(math, query, key, *setting):
        weights = math.stored(safe_softmax(math, scores, -1))
        pull = math.stored(gradient[..., rows, :] @ value.mT)
        mean = math.stored(math.sum(weights * pull, -1, True))
        yield rows, weights, math.stored(weights * (pull - mean))


@fusible
def attention_gradients(
    math: Math, gradient: Value, query: Value, key: Value, value: Value, *setting: Any
) -> list[Value]:
    of_queries, of_keys, of_values = [], math.lift(0.0), math.lift(0.0)
    for rows, weights, of_scores in _pulls(math, gradient, query, key, value, *setting):
        of_queries.append(math.stored(of_scores @ key))
        of_keys += of_scores.mT @ query[..., rows, :]
        of_values += weights.mT @ gradient[..., rows, :]
    return [math.cat(of_queries, -2) * setting[-1], math.stored(of_keys) * setting[-1], of_values]


def _shared_heads(x: Value, query: Value) -> Value:
    """Grouped-query attention serves several query heads with each key and value head."""
    if min(x.ndim, query.ndim) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return x.move(lambda t: t.repeat_interleave(query.shape[-3] // x.shape[-3], -3))


def _operands(math: Math, given: Arguments, *, from_the_end: bool = False) -> list[Any]:
    """What `attended` takes. FlashAttention aligns its causal mask `from_the_end` of the keys."""
    query, step, diagonal = given["query"], math.step, None
    if given["is_causal"]:
        queries, keys = (arguments_of(step)[name].whole_shape[-2] for name in ("query", "key"))
        start = step.origin[query.ndim - 2] if query.shape[-2] < queries else 0
        diagonal = start + (keys - queries) * from_the_end
    scale = 1 / math.sqrt(query.shape[-1]) if given["scale"] is None else given["scale"]
    shared = (_shared_heads(given[name], query) for name in ("key", "value"))
    return [
        query,
        *shared,
        given.get("attn_mask", given.get("attn_bias")),
        diagonal,
        math.lift(scale),
    ]


def _scores_held(step: Step, shapes: Mapping[Ref, torch.Size]) -> int:
    query, key = (shapes[arguments_of(step)[name]] for name in ("query", "key"))
    return query[:-1].numel() * key[-2]


def _keys_held(step: Step, shapes: Mapping[Ref, torch.Size]) -> int:
    """Each query head has its own copy."""
    query, key = (shapes[arguments_of(step)[name]] for name in ("query", "key"))
    return query[:-2].numel() * key[-2:].numel()


def _forward_axes(step: Step, arguments: Arguments) -> str:
    read = "query: ... q _, key: ... _ _, value: ... _ _, attn_mask: ... q _, attn_bias: ... q _"
    logsumexps = len(step.outputs) > 1 and step.outputs[1].shape == step.outputs[0].shape[:-1]
    return f"{read} -> ... q _" + ", ... q" * logsumexps


def _backward_axes(step: Step, arguments: Arguments) -> str:
    """By batch and head: a key's gradient gathers from every query."""
    names = ("grad_out", "grad_out_", "query", "key", "value", "attn_mask", "attn_bias")
    return f"{', '.join(f'{name}: ... _ _' for name in names)} -> {', '.join(['... _ _'] * 4)}"


_attention = functools.partial(rule, holds=_scores_held, streams=_keys_held)
_BACKWARD = Trait.PRODUCT | Trait.ATTENTION
_FORWARD = _BACKWARD | Trait.NORMALISES
_FLASH = aten._scaled_dot_product_flash_attention.default
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default


@_attention(F.scaled_dot_product_attention, axes=labelled(_forward_axes), traits=_FORWARD)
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
    given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    return attended(math, *_operands(math, {**arguments_of(math.step), **given}))[0]


@_attention(
    _FLASH,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    axes=labelled(_forward_axes),
    traits=_FORWARD,
)
def fused(math: Math, **given: Any) -> list[Any]:
    """The result, then the kernel's own bookkeeping, which only its backward kernel reads."""
    operands = _operands(math, given, from_the_end=math.step.op is _FLASH)
    query, key, _, *setting = operands
    results: list[Any] = [
        math.no_value("returns bookkeeping for its backward kernel, which has no true value")
    ] * 9
    if math.wants(1) and math.step.outputs[1].shape == query.shape[:-1]:
        blocks = _blocks(math, query, key, *setting)
        results[1] = math.cat([logsumexp(math, scores, -1) for _, scores in blocks], -1)
    return [attended(math, *operands)[0], *results[1:]]


@_attention(
    _FLASH_BACKWARD,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention_backward,
    axes=labelled(_backward_axes),
    traits=_BACKWARD,
)
def fused_backward(math: Math, gradient: Value, **given: Any) -> list[Any]:
    operands = gradient, *_operands(math, given, from_the_end=math.step.op is _FLASH_BACKWARD)
    of_query, of_key, of_value = attention_gradients(math, *operands)

    def by_head(x: Value, like: Value) -> Value:
        if x.shape == like.shape:
            return x
        return math.sum(math.stored(x).reshape(*like.shape[:-2], -1, *like.shape[-2:]), -3)

    of_mask = math.cat([x for *_, x in _pulls(math, *operands)], -2) if math.wants(3) else 0.0
    return [of_query, by_head(of_key, given["key"]), by_head(of_value, given["value"]), of_mask]
