"""Faults of number formats: too narrow, flushed, or rounded one way."""

from __future__ import annotations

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
    rms_norm,
    softmax,
    total,
)
from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    F64,
    HALVES,
    NARROW,
    Family,
    labels,
    log_uniform,
    normal,
    uniform,
)

family = Family()
KERNELS, faulty = family.kernels, family.faulty


def chop(x: Tensor, bits: int) -> Tensor:
    return (x.float().contiguous().view(torch.int32) & -(1 << bits)).view(F32)


def looped(x: Tensor, dtype: torch.dtype | None = None, lanes: int = 1) -> Tensor:
    sums = torch.zeros(*x.shape[:-1], lanes, dtype=dtype or x.dtype)
    for start in range(0, x.shape[-1], lanes):
        sums += x[..., start : start + lanes].to(sums.dtype)
    return sums.to(x.dtype).sum(-1)


def tiled(a: Tensor, b: Tensor) -> Tensor:
    out = torch.zeros(len(a), b.shape[1])
    for k in range(0, len(b), 6):
        out = (out + a[:, k : k + 6].float() @ b[k : k + 6].float()).to(a.dtype).float()
    return out.to(a.dtype)


cause = "precision_leak"
faulty(cause, "exp by way of float32", F64, torch.exp, lambda x: x.float().exp().double(), VECTOR)
faulty(
    cause,
    "NumPy float32 tanh",
    F64,
    torch.tanh,
    lambda x: np.tanh(x.numpy().astype("f")).astype("d"),
    VECTOR,
)
faulty(cause, "float32 sigmoid in silu", F64, F.silu, lambda x: x * x.float().sigmoid(), VECTOR)
faulty(
    cause,
    "float32 tensor constant",
    F64,
    lambda x: x * 0.1,
    lambda x: x * torch.tensor([0.1]),
    VECTOR,
)
faulty(
    cause,
    "float32 root of two",
    F64,
    F.gelu,
    lambda x: x * torch.erfc(-x * float(np.float32(0.5**0.5))) / 2,
    VECTOR,
)
faulty(
    cause,
    "float32 rstd",
    F64,
    rms_norm,
    lambda x: x * (x.square().mean(-1, True) + 1e-6).float().rsqrt(),
    ROWS,
)
faulty(cause, "float32 softmax", F64, softmax, lambda x: x.float().softmax(-1).double(), ROWS)
faulty(
    cause,
    "chopped TF32 product",
    F32,
    torch.mm,
    lambda a, b: chop(a, 13) @ chop(b, 13),
    normal(24, 96),
    normal(96, 20),
)
faulty(
    cause,
    "chopped TF32 convolution",
    F32,
    F.conv2d,
    lambda x, w: F.conv2d(chop(x, 13), chop(w, 13)),
    normal(1, 4, 9, 9),
    normal(5, 4, 3, 3),
)
faulty(
    cause,
    "bfloat16 weights",
    (F16, F32),
    F.linear,
    lambda x, w: F.linear(x, w.bfloat16().to(x.dtype)),
    ROWS,
    normal(24, 200),
)
faulty(
    cause,
    "half probabilities",
    F32,
    F.scaled_dot_product_attention,
    lambda q, k, v: softmax(q @ k.mT / 4).half().float() @ v,
    *QKV,
)
faulty(
    cause,
    "half mean",
    F32,
    layer_norm,
    lambda x: (x - x.mean(-1, True).half()) * (x.var(-1, False, True) + 1e-5).rsqrt(),
    normal(16, 200, mean=1),
)
faulty(
    cause,
    "float32 loss",
    F64,
    F.cross_entropy,
    lambda x, t: F.cross_entropy(x.float(), t).double(),
    ROWS,
    labels(200, 16),
)
faulty(
    cause,
    "power by a half logarithm",
    F16,
    torch.pow,
    lambda x, y: (x.log() * y).exp(),
    uniform(4, 9, 500),
    uniform(3, 5, 500),
)


cause = "narrow_accumulator"
faulty(cause, "looped sum", HALVES, total, looped, uniform(0, 1, 8, 1500))
faulty(cause, "looped scalar sum", HALVES, total, looped, uniform(0, 1, 3000))
faulty(cause, "sum in four lanes", HALVES, total, lambda x: looped(x, lanes=4), normal(32, 2048))
faulty(cause, "bfloat16 total", F32, total, lambda x: looped(x, BF16), normal(16, 300))
faulty(cause, "float32 total", F64, total, lambda x: looped(x, F32), normal(16, 600))
faulty(cause, "tiles of six", HALVES, torch.mm, tiled, normal(16, 900), normal(900, 12))
faulty(
    cause,
    "NumPy scan",
    F16,
    lambda x: x.cumsum(-1),
    lambda x: np.add.accumulate(x.numpy(), -1),
    uniform(0, 1, 2, 2000),
)
faulty(
    cause,
    "looped denominator",
    HALVES,
    softmax,
    lambda x: (e := (x - x.amax(-1, True)).exp()) / looped(e)[:, None],
    normal(8, 2000),
)
faulty(
    cause,
    "looped squares",
    HALVES,
    rms_norm,
    lambda x: (x.float() * (looped(x * x).float()[:, None] / 1500 + 1e-6).rsqrt()).to(x.dtype),
    normal(8, 1500),
)


cause = "flush_to_zero"
faulty(
    cause,
    "flushed exp",
    F32,
    torch.exp,
    lambda x: (y := x.exp()) * (y >= 2**-126),
    uniform(-100, 0, 500),
)
faulty(
    cause,
    "flushed operands",
    F16,
    lambda x: x * 1024,
    lambda x: x * (x.abs() >= 2**-14) * 1024,
    log_uniform(1e-7, 1, 500),
)
faulty(
    cause,
    "sigmoid cut off",
    (BF16, F32),
    torch.sigmoid,
    lambda x: x.sigmoid() * (x > -15),
    uniform(-30, 5, 500),
)
faulty(
    cause,
    "small probabilities dropped",
    NARROW,
    softmax,
    lambda x: F.threshold(softmax(x), 1e-4, 0),
    normal(8, 200, std=3),
)
faulty(
    cause,
    "flushed product",
    F16,
    torch.mm,
    lambda a, b: a * (a.abs() >= 2**-14) @ b,
    normal(16, 32, std=1e-4),
    normal(32, 16, std=100),
)


def chopped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It rounds its weights, as a sound kernel may, so no emulation has its bits."""
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    weights = (scores - scores.amax(-1, True)).exp()
    return chop(weights.bfloat16().float() @ v.float() / weights.sum(-1, True), 16).bfloat16()


cause = "biased_rounding"
faulty(
    cause,
    "chopped attention",
    BF16,
    F.scaled_dot_product_attention,
    chopped_attention,
    *[normal(1, 2, 64, 64)] * 3,
)
faulty(
    cause, "chopped cast", BF16, torch.exp, lambda x: chop(x.float().exp(), 16).bfloat16(), VECTOR
)
faulty(
    cause,
    "chopped product",
    F16,
    torch.mm,
    lambda a, b: chop(a.float() @ b.float(), 13).half(),
    normal(40, 64),
    normal(64, 40),
)
faulty(
    cause,
    "chopped norm",
    BF16,
    layer_norm,
    lambda x: chop(layer_norm(x.float()), 16).bfloat16(),
    ROWS,
)
faulty(
    cause,
    "chopped chain",
    BF16,
    lambda a, b: a * b + a,
    lambda a, b: chop(chop(a.float() * b, 16) + a, 16).bfloat16(),
    POSITIVE,
    POSITIVE,
)
faulty(
    cause,
    "one step up",
    NARROW,
    torch.sin,
    lambda x: x.sin().nextafter(torch.full_like(x, 9)),
    VECTOR,
)
