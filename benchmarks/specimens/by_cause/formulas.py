"""Faults of formulas: they overflow, cancel or only approximate."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.by_cause.operators import (
    POSITIVE,
    ROWS,
    VECTOR,
    layer_norm,
    rms_norm,
    softmax,
    variance,
)
from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    F64,
    HALVES,
    NARROW,
    WIDE,
    Family,
    fused,
    log_uniform,
    normal,
    then,
    uniform,
)

family = Family()
KERNELS, faulty = family.kernels, family.faulty


def quick_rsqrt(x: Tensor) -> Tensor:
    y = (0x5F3759DF - (x.contiguous().view(torch.int32) >> 1)).view(F32)
    return y * (1.5 - 0.5 * x * y * y)


def quick_exp(x: Tensor) -> Tensor:
    power = torch.round(x / math.log(2))
    r = x - power * math.log(2)
    return torch.exp2(power) * (1 + r * (1 + r * (0.5 + r / 6)))


def raw_variance(x: Tensor) -> Tensor:
    return (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2


cause = "early_overflow"
faulty(
    cause,
    "unshifted softmax",
    F32,
    softmax,
    lambda x: x.exp() / x.exp().sum(-1, True),
    normal(8, 50, std=50),
)
faulty(
    cause,
    "unshifted logsumexp",
    F64,
    lambda x: x.logsumexp(-1),
    lambda x: x.exp().sum(-1).log(),
    normal(8, 50, std=500),
)
faulty(
    cause,
    "squared legs",
    (F16, F32),
    torch.hypot,
    lambda a, b: (a * a + b * b).sqrt(),
    *(then(uniform(0, 1, 99), lambda x: x * torch.finfo(x.dtype).max / 100),) * 2,
)
faulty(
    cause,
    "half squares",
    F16,
    rms_norm,
    lambda x: x * ((x * x).mean(-1, True) + 1e-6).rsqrt(),
    normal(8, 64, std=200),
)
faulty(
    cause,
    "tanh from exp",
    F32,
    torch.tanh,
    lambda x: (2 * x).expm1() / ((2 * x).exp() + 1),
    uniform(1, 60, 300),
)
faulty(
    cause,
    "sum before dividing",
    F16,
    lambda x: x.mean(-1),
    lambda x: x.sum(-1) / 500,
    uniform(100, 300, 4, 500),
)
faulty(
    cause,
    "scores before scaling",
    F16,
    F.scaled_dot_product_attention,
    lambda q, k, v: softmax(q @ k.mT / 4) @ v,
    *(normal(1, 2, 12, 16, std=90),) * 3,
)
faulty(
    cause,
    "terms that overflow both ways",
    F32,
    torch.mm,
    lambda a, b: (a[:, :, None] * b).sum(1),
    normal(8, 16, std=1e20),
    normal(16, 8, std=1e20),
)
faulty(
    cause, "silu by a division", F32, F.silu, lambda x: x / (1 + (-x).exp()), uniform(-92, -89, 4)
)


cause = "cancellation"
faulty(cause, "one minus erf", F32, torch.erfc, lambda x: 1 - x.erf(), uniform(5, 6, 4))
faulty(
    cause, "exp minus one", (*WIDE, BF16), torch.expm1, lambda x: x.exp() - 1, normal(500, std=1e-2)
)
faulty(
    cause, "log of one plus", WIDE, torch.log1p, lambda x: (1 + x).log(), log_uniform(1e-9, 1, 500)
)
faulty(
    cause,
    "sinh from exp",
    F32,
    torch.sinh,
    lambda x: (x.exp() - (-x).exp()) / 2,
    normal(500, std=1e-3),
)
faulty(
    cause,
    "one plus erf",
    WIDE,
    torch.special.ndtr,
    lambda x: (1 + (x * 0.5**0.5).erf()) / 2,
    uniform(-7, -1, 500),
)
faulty(
    cause,
    "raw moments",
    WIDE,
    variance,
    lambda x: raw_variance(x)[:, 0] * 200 / 199,
    normal(16, 200, mean=300),
)
faulty(
    cause,
    "half raw moments",
    HALVES,
    variance,
    lambda x: raw_variance(x)[:, 0] * 200 / 199,
    normal(16, 200, mean=10),
)
faulty(
    cause,
    "raw moments in a norm",
    F32,
    layer_norm,
    lambda x: (x - x.mean(-1, True)) * (raw_variance(x) + 1e-5).rsqrt(),
    normal(16, 200, mean=500),
)
faulty(
    cause,
    "expanded square",
    F32,
    lambda a, b: (a - b).square().sum(-1),
    lambda a, b: (a * a).sum(-1) + (b * b).sum(-1) - 2 * (a * b).sum(-1),
    *(normal(30, 16, mean=100),) * 2,
)


cause = "approximation"
faulty(cause, "tanh GELU", (F16, *WIDE), F.gelu, lambda x: F.gelu(x, approximate="tanh"), VECTOR)
faulty(
    cause,
    "sigmoid GELU in a layer",
    F32,
    lambda x, w: F.gelu(x @ w),
    lambda x, w: (y := x @ w) * (1.702 * y).sigmoid(),
    normal(20, 8),
    normal(8, 20),
)
faulty(cause, "quick rsqrt", F32, torch.rsqrt, quick_rsqrt, POSITIVE)
faulty(
    cause,
    "quick rsqrt in a norm",
    F32,
    rms_norm,
    lambda x: x * quick_rsqrt(x.square().mean(-1, True) + 1e-6),
    then(ROWS, lambda x: x * torch.arange(1, 17)[:, None]),
)
faulty(cause, "cubic exp", WIDE, torch.exp, quick_exp, VECTOR)
faulty(
    cause,
    "cubic exp in softmax",
    F32,
    softmax,
    lambda x: (e := quick_exp(x)) / e.sum(-1, True),
    ROWS,
)
faulty(
    cause,
    "Taylor sine",
    F32,
    torch.sin,
    lambda x: x - x**3 / 6 + x**5 / 120,
    uniform(-1.5, 1.5, 500),
)
faulty(
    cause,
    "Padé tanh",
    NARROW,
    torch.tanh,
    fused(lambda x: (x * (27 + x * x) / (27 + 9 * x * x)).clamp(-1, 1)),
    VECTOR,
)
faulty(
    cause, "table sigmoid", F32, torch.sigmoid, lambda x: ((x * 32).round() / 32).sigmoid(), VECTOR
)
faulty(cause, "hard sigmoid", F32, torch.sigmoid, F.hardsigmoid, VECTOR)
