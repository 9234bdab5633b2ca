"""Small tiles of full-size kernels: a few outputs, each with all of its long sum."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.by_cause.formats import chop
from benchmarks.specimens.by_cause.formulas import raw_variance
from benchmarks.specimens.by_cause.operators import layer_norm, rms_norm, softmax
from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    HALVES,
    Family,
    Function,
    fused,
    normal,
    stepwise_product,
    tf32,
    truncating,
)

family = Family()
KERNELS, faulty = family.kernels, family.faulty
attention = F.scaled_dot_product_attention
FACTORS, RAGGED = ((normal(32, k), normal(k, 32)) for k in (4096, 4100))
HEAD = normal(1, 1, 32, 128), normal(1, 1, 2048, 128), normal(1, 1, 2048, 128)


def half_total(block: int) -> Function:
    """The total is rounded to the operands' dtype after each block of exact terms."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        kept = stepwise_product(a.float(), b.float(), block, lambda x: x.to(a.dtype).float())
        return kept.to(a.dtype)

    return kernel


def with_a_patch(fn: Function, change: Function) -> Function:
    def kernel(*inputs: Tensor) -> Tensor:
        out = fn(*inputs)
        out[..., 8:16, 16:32] = change(out[..., 8:16, 16:32])
        return out

    return kernel


def short_norm(x: Tensor) -> Tensor:
    seen = x[:, :4096]
    mean = seen.sum(-1, True) / x.shape[-1]
    return (x - mean) * (((seen - mean) ** 2).sum(-1, True) / x.shape[-1] + 1e-5).rsqrt()


cause = "narrow_accumulator"
for block in (16, 128):
    faulty(cause, f"tile: blocks of {block}", HALVES, torch.mm, half_total(block), *FACTORS)
faulty(
    cause,
    "tile: half blocks of 64",
    HALVES,
    torch.mm,
    partial(stepwise_product, step=64),
    *FACTORS,
)

cause = "tail"
faulty(
    cause,
    "tile: short K",
    (BF16, F32),
    torch.mm,
    fused(lambda a, b: a[:, :4096] @ b[:4096]),
    *RAGGED,
)
faulty(
    cause,
    "tile: no last block of K",
    F16,
    torch.mm,
    fused(lambda a, b: a[:, :-64] @ b[:-64]),
    *FACTORS,
)
faulty(
    cause,
    "tile: short softmax",
    (BF16, F32),
    softmax,
    fused(lambda x: x.exp() / x[:, :8192].exp().sum(-1, True)),
    normal(4, 8500),
)
faulty(cause, "tile: short layer norm", (F16, F32), layer_norm, fused(short_norm), normal(4, 4200))
faulty(
    cause,
    "tile: short RMS norm",
    BF16,
    rms_norm,
    fused(lambda x: x * (x[:, :4096].square().sum(-1, True) / 5120 + 1e-6).rsqrt()),
    normal(4, 5120),
)
faulty(
    cause,
    "tile: no last block of keys",
    BF16,
    attention,
    fused(lambda q, k, v: attention(q, k[..., :-64, :], v[..., :-64, :])),
    *HEAD,
)

cause = "precision_leak"
faulty(cause, "tile: rounded TF32", F32, torch.mm, lambda a, b: tf32(a) @ tf32(b), *FACTORS)
faulty(cause, "tile: chopped TF32", F32, torch.mm, lambda a, b: chop(a, 13) @ chop(b, 13), *FACTORS)
faulty(
    cause,
    "tile: TF32 attention",
    F32,
    attention,
    lambda q, k, v: chop(softmax(chop(q, 13) @ chop(k, 13).mT / 128**0.5), 13) @ chop(v, 13),
    *HEAD,
)

cause = "logic"
faulty(cause, "tile: all zero", BF16, torch.mm, lambda a, b: torch.zeros_like(a @ b), *FACTORS)
faulty(cause, "tile: a zeroed patch", F16, torch.mm, with_a_patch(torch.mm, lambda x: 0), *FACTORS)
faulty(
    cause,
    "tile: a patch added twice",
    BF16,
    attention,
    with_a_patch(fused(attention), lambda x: 2 * x),
    *HEAD,
)
faulty(
    cause,
    "tile: a scale 2% off",
    HALVES,
    attention,
    fused(partial(attention, scale=1.02 / 128**0.5)),
    *HEAD,
)

cause = "biased_rounding"
faulty(cause, "tile: truncated product", HALVES, torch.mm, truncating(torch.mm), *FACTORS)
faulty(cause, "tile: truncated norm", BF16, rms_norm, truncating(rms_norm), normal(4, 4096))

faulty(
    "cancellation",
    "tile: one-pass variance",
    F32,
    layer_norm,
    lambda x: (x - x.mean(-1, True)) * (raw_variance(x) + 1e-5).rsqrt(),
    normal(4, 4096, mean=1000),
)
