"""Faults of programming: indices, bounds, constants, special values and state."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.by_cause.operators import (
    POSITIVE,
    QKV,
    ROWS,
    VECTOR,
    layer_norm,
    softmax,
    total,
    variance,
)
from benchmarks.specimens.parts import (
    F16,
    F32,
    NARROW,
    WIDE,
    Family,
    Function,
    fused,
    labels,
    normal,
    then,
    uniform,
    with_entry,
)

family = Family()
KERNELS, faulty = family.kernels, family.faulty

PACKED = normal(200, 4)(torch.Generator().manual_seed(1), F32)
WEIGHTS = PACKED - normal(200, 4, std=0.01)(torch.Generator().manual_seed(2), F32)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attend(q: Tensor, k: Tensor, v: Tensor, diagonal: int = 0, scale: float = 0.25) -> Tensor:
    allowed = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(diagonal)
    return (q @ k.mT * scale).masked_fill(~allowed, -math.inf).softmax(-1) @ v


def whole_vectors(fn: Function, width: int, rest: Function = torch.zeros_like) -> Function:
    def kernel(x: Tensor) -> Tensor:
        out, done = rest(x), x.shape[-1] // width * width
        out[..., :done] = fn(x)[..., :done]
        return out

    return kernel


def remembering(fn: Function, first: object) -> Function:
    """Keeps the last argument of its first call, which was `first`."""
    return lambda x, _: fn(x, first)


def last_vector_overlaps(x: Tensor) -> Tensor:
    """The last load is moved back to stay in bounds, and its first lanes are not masked."""
    starts = (min(start, x.shape[-1] - 16) for start in range(0, x.shape[-1], 16))
    return sum(x[:, start : start + 16] for start in starts).sum(-1)


def racing(x: Tensor) -> Tensor:
    return (x * (torch.rand(x.shape) > 0.01)).sum(-1)


cause = "layout"
faulty(
    cause,
    "transposed read",
    NARROW,
    torch.exp,
    lambda x: x.as_strided(x.shape, (20, 1)).exp(),
    then(normal(20, 30), torch.t),
)
faulty(
    cause,
    "step ignored",
    F32,
    total,
    lambda x: x.as_strided(x.shape, (1,)).sum(),
    then(VECTOR, lambda x: x[::2]),
)
faulty(
    cause,
    "offset ignored",
    F32,
    torch.sin,
    lambda x: x.as_strided(x.shape, (1,), 0).sin(),
    then(VECTOR, lambda x: x[3:]),
)
faulty(
    cause,
    "column-major output",
    F32,
    torch.mm,
    lambda a, b: (a @ b).T.reshape(8, 12),
    normal(8, 9),
    normal(9, 12),
)


cause = "tail"
faulty(cause, "unwritten tail", NARROW, torch.exp, whole_vectors(torch.exp, 8), VECTOR)
faulty(cause, "copied tail of rows", F32, F.silu, whole_vectors(F.silu, 16, torch.clone), ROWS)
faulty(cause, "short sum", (*WIDE, F16), total, lambda x: x[..., :192].sum(-1), ROWS)
faulty(cause, "short scalar mean", F32, torch.mean, lambda x: x[:992].sum() / 1003, POSITIVE)
faulty(
    cause,
    "short product",
    NARROW,
    torch.mm,
    lambda a, b: a[:, :64] @ b[:64],
    normal(16, 70),
    normal(70, 12),
)
faulty(
    cause,
    "short denominator",
    F32,
    softmax,
    lambda x: x.exp() / x[:, :192].exp().sum(-1, True),
    ROWS,
)
faulty(cause, "short variance", F32, variance, lambda x: x[:, :192].var(-1), ROWS)
faulty(
    cause, "short maximum", F32, lambda x: x.amax(-1), lambda x: x[:, :16].amax(-1), normal(64, 21)
)
faulty(
    cause,
    "last keys dropped",
    F32,
    F.scaled_dot_product_attention,
    lambda q, k, v: softmax(q @ k[..., :32, :].mT / 4) @ v[..., :32, :],
    *QKV,
)
faulty(
    cause,
    "last channel dropped",
    F32,
    F.conv1d,
    lambda x, w: F.conv1d(x[:, :8], w[:, :8]),
    normal(2, 9, 20),
    normal(4, 9, 3),
)
faulty(cause, "last vector counted twice", F32, total, last_vector_overlaps, ROWS)


cause = "logic"
faulty(
    cause, "biased variance", (*WIDE, F16), variance, lambda x: x.var(-1, False), normal(64, 200)
)
faulty(cause, "biased scalar deviation", F32, torch.std, lambda x: x.std(correction=0), VECTOR)
faulty(
    cause,
    "unbiased norm",
    NARROW,
    layer_norm,
    fused(lambda x: (x - x.mean(-1, True)) / (x.var(-1, True, True) + 1e-5).sqrt()),
    normal(32, 48),
)
faulty(
    cause,
    "another epsilon",
    WIDE,
    layer_norm,
    lambda x: F.layer_norm(x, (200,), eps=1e-6),
    normal(16, 200, std=0.1),
)
faulty(
    cause,
    "epsilon outside",
    F32,
    layer_norm,
    lambda x: (x - x.mean(-1, True)) / (x.std(-1, False, True) + 1e-5),
    normal(16, 200, std=0.05),
)
faulty(cause, "mask one too wide", NARROW, causal, fused(lambda *qkv: attend(*qkv, 1)), *QKV)
faulty(cause, "mask one too narrow", F32, causal, lambda *qkv: attend(*qkv, -1), *QKV)
faulty(cause, "another scale", F32, causal, lambda *qkv: attend(*qkv, scale=1 / 16), *QKV)
faulty(cause, "exclusive scan", F32, lambda x: x.cumsum(-1), lambda x: x.cumsum(-1) - x, ROWS)
faulty(
    cause,
    "bias forgotten",
    NARROW,
    F.linear,
    lambda x, w, b: F.linear(x, w),
    ROWS,
    normal(8, 200),
    normal(8),
)
faulty(
    cause,
    "flipped filter",
    F32,
    F.conv1d,
    lambda x, w: F.conv1d(x, w.flip(-1)),
    normal(2, 3, 20),
    normal(4, 3, 3),
)
faulty(
    cause,
    "padding counted",
    F32,
    lambda x: F.avg_pool1d(x, 3, 1, 1, count_include_pad=False),
    lambda x: F.avg_pool1d(x, 3, 1, 1),
    ROWS,
)
faulty(cause, "another slope", F32, F.leaky_relu, lambda x: F.leaky_relu(x, 0.02), VECTOR)
faulty(
    cause,
    "ignored targets counted",
    F32,
    lambda x, t: F.cross_entropy(x, t, ignore_index=0),
    lambda x, t: F.cross_entropy(x, t, ignore_index=0, reduction="sum") / 64,
    normal(64, 5),
    labels(5, 64),
)
faulty(
    cause,
    "halves rounded up",
    F32,
    torch.round,
    lambda x: (x + 0.5).floor(),
    then(normal(200, std=9), lambda x: x.round() / 2),
)
faulty(cause, "remainder as fmod", F32, lambda x: x.remainder(0.7), lambda x: x.fmod(0.7), VECTOR)
faulty(
    cause,
    "a factor inside",
    F32,
    lambda a, b: (a + b).erf(),
    lambda a, b: ((a + b) * 1.04).erf(),
    VECTOR,
    VECTOR,
)


cause = "special_values"
faulty(
    cause,
    "argmax that skips NaN",
    F32,
    lambda x: x.argmax(-1),
    lambda x: x.nan_to_num(-9).argmax(-1),
    with_entry(ROWS, math.nan),
)
faulty(
    cause,
    "relu as a choice",
    NARROW,
    torch.relu,
    lambda x: x.where(x > 0, 0),
    with_entry(VECTOR, math.nan),
)
faulty(
    cause,
    "maximum that skips NaN",
    F32,
    lambda x: x.amax(-1),
    lambda x: x.nan_to_num(-math.inf).amax(-1),
    with_entry(ROWS, math.nan),
)
faulty(
    cause, "saturating exp", F16, torch.exp, lambda x: x.exp().clamp(max=65504), uniform(0, 14, 300)
)
faulty(
    cause,
    "mask by multiplying",
    F32,
    torch.relu,
    lambda x: x * (x > 0),
    with_entry(VECTOR, -math.inf),
)
faulty(
    cause,
    "zero times log zero",
    F32,
    lambda x: torch.xlogy(x, x).sum(),
    lambda x: (x * x.log()).sum(),
    with_entry(POSITIVE, 0.0),
)
faulty(
    cause,
    "infinity clamped",
    F32,
    torch.atan,
    lambda x: x.nan_to_num(0, 0, 0).atan(),
    with_entry(VECTOR, math.inf),
)


cause = "stale_guard"
faulty(
    cause,
    "remembered scale",
    NARROW,
    torch.mul,
    remembering(torch.mul, 2.0),
    VECTOR,
    lambda *_: 3.0,
)
faulty(
    cause,
    "remembered weights",
    F32,
    torch.mm,
    remembering(torch.mm, torch.linspace(-1, 1, 800).view(200, 4)),
    ROWS,
    normal(200, 4),
)
faulty(
    cause,
    "weights packed before an update",
    F32,
    lambda x: x @ WEIGHTS.to(x),
    lambda x: x @ PACKED,
    ROWS,
)


cause = "nondeterminism"
faulty(cause, "lost updates", NARROW, total, racing, ROWS)
faulty(
    cause,
    "noise from NumPy",
    F32,
    torch.exp,
    lambda x: x.exp() * torch.from_numpy(1 + 1e-4 * np.random.randn(1003)).float(),
    VECTOR,
)
