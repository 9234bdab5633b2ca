"""Kernels that take labels, indices, positions and masks."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.hidden.parts import Shelf, rand, randint, randn, softmax
from benchmarks.specimens.parts import BF16, F16, fused

SHELF = Shelf()
faulty, sound = SHELF.faulty, SHELF.sound
LOGITS, LABELS, N = randn(32, 128), randint(128, 32), randn(16, 64)


def row_losses(logits: Tensor, labels: Tensor) -> Tensor:
    picked = logits.gather(-1, labels.clamp(min=0)[:, None])[:, 0]
    top = logits.amax(-1)
    return (logits - top[:, None]).exp().sum(-1).log() - (picked - top)


def mean_over_all_rows(logits: Tensor, labels: Tensor) -> Tensor:
    return (row_losses(logits, labels) * (labels != -100)).mean()


def mean_over_kept_rows(logits: Tensor, labels: Tensor) -> Tensor:
    kept = labels != -100
    return torch.where(kept, row_losses(logits, labels), 0).sum() / kept.sum()


def scatter_sum(values: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(values).index_add(0, index, values)


def scatter_without_atomics(values: Tensor, index: Tensor) -> Tensor:
    out = torch.zeros_like(values)
    out[index] += values
    return out


def scatter_by_product(values: Tensor, index: Tensor) -> Tensor:
    return F.one_hot(index, len(values)).T.to(values.dtype) @ values


def rows_or_zeros(table: Tensor, index: Tensor) -> Tensor:
    return torch.where((index > 0)[:, None], table[index], 0)


def masked_softmax(x: Tensor, keep: Tensor) -> Tensor:
    return softmax(x.masked_fill(~keep, -math.inf))


def masked_after_the_maximum(x: Tensor, keep: Tensor) -> Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp() * keep
    return weights / weights.sum(-1, keepdim=True)


def masked_by_selects(x: Tensor, keep: Tensor) -> Tensor:
    top = torch.where(keep, x, -math.inf).amax(-1, keepdim=True)
    weights = torch.where(keep, (x - top).exp(), 0)
    return weights * weights.sum(-1, keepdim=True).reciprocal()


def masked_mean(x: Tensor, keep: Tensor) -> Tensor:
    return (x * keep).sum(-1) / keep.sum(-1).clamp(min=1)


def mean_of_a_prefix(x: Tensor, keep: Tensor) -> Tensor:
    return masked_mean(x, torch.arange(x.shape[-1]) < keep.sum(-1, keepdim=True))


def mostly_true() -> Tensor:
    return torch.rand(16, 64) < 0.8


def right_padded() -> Tensor:
    return torch.arange(64) < torch.randint(32, 65, (16, 1))


def rotary(x: Tensor, positions: Tensor | None = None) -> Tensor:
    length, half = x.shape[-2], x.shape[-1] // 2
    positions = torch.arange(length) if positions is None else positions
    angles = positions.float()[:, None] * 10000.0 ** (-torch.arange(half) / half)
    a, b = x.float().chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.cat(turned, -1).to(x.dtype)


def scaled_embedding(table: Tensor, index: Tensor) -> Tensor:
    return F.embedding(index, table) * math.sqrt(table.shape[-1])


faulty(
    "integers",
    "loss averaged over ignored rows too",
    F.cross_entropy,
    mean_over_all_rows,
    LOGITS,
    LABELS,
)
faulty(
    "integers",
    "loss without ignore_index",
    F.cross_entropy,
    fused(lambda x, y: row_losses(x, y).mean()),
    LOGITS,
    LABELS,
    dtype=BF16,
)
faulty(
    "integers",
    "loss that ignores -100 where padding is 0",
    lambda x, y: F.cross_entropy(x, y, ignore_index=0),
    mean_over_kept_rows,
    LOGITS,
    lambda: torch.randint(1, 128, (32,)),
)
faulty(
    "integers",
    "scatter without atomics",
    scatter_sum,
    scatter_without_atomics,
    N,
    lambda: torch.randperm(16),
)
faulty(
    "integers",
    "lookup that takes row 0 for padding",
    lambda table, index: F.embedding(index, table),
    rows_or_zeros,
    randn(1000, 16),
    lambda: torch.randint(1, 1000, (32,)),
)
faulty(
    "integers",
    "lookup whose bound leaves out the last row",
    lambda table, index: F.embedding(index, table),
    lambda table, index: table[index.clamp(0, max(len(table) - 2, 0))],
    randn(4096, 8),
    randint(4096, 16),
    dtype=F16,
)
faulty(
    "integers",
    "positions taken to count from 0",
    rotary,
    lambda x, _: rotary(x),
    N,
    lambda: torch.arange(16),
)
faulty(
    "integers",
    "division that truncates",
    lambda x: x // 8,
    lambda x: torch.div(x, 8, rounding_mode="trunc"),
    randint(1000, 256),
)
faulty(
    "masks",
    "mean that ignores its mask",
    masked_mean,
    lambda x, _: x.mean(-1),
    N,
    lambda: torch.ones(16, 64, dtype=torch.bool),
)
faulty("masks", "mask taken for a length", masked_mean, mean_of_a_prefix, N, right_padded)
faulty(
    "masks",
    "mean that divides an empty row by zero",
    masked_mean,
    lambda x, keep: (x * keep).sum(-1) / keep.sum(-1),
    N,
    mostly_true,
)
faulty(
    "masks",
    "mask as -10,000",
    masked_softmax,
    lambda x, keep: softmax(x.masked_fill(~keep, -1e4)),
    N,
    mostly_true,
)
faulty(
    "masks",
    "mask applied after the maximum",
    masked_softmax,
    fused(masked_after_the_maximum),
    N,
    mostly_true,
    dtype=BF16,
)
faulty(
    "sizes",
    "rotary positions in bfloat16",
    rotary,
    lambda x: rotary(x, torch.arange(x.shape[-2]).bfloat16()),
    randn(2, 128, 16),
    dtype=BF16,
)
faulty(
    "sizes",
    "embedding scale rounded to bfloat16",
    scaled_embedding,
    lambda table, index: table[index] * torch.tensor(table.shape[-1] ** 0.5).bfloat16().item(),
    randn(100, 64),
    randint(100, 32),
)

sound("cross entropy by hand", F.cross_entropy, mean_over_kept_rows, LOGITS, LABELS)
sound(
    "cross entropy by hand",
    F.cross_entropy,
    fused(mean_over_kept_rows),
    rand(32, 128),
    LABELS,
    dtype=F16,
)
sound("scatter as a product", scatter_sum, scatter_by_product, N, randint(16, 16))
sound("masked softmax by selects", masked_softmax, masked_by_selects, N, mostly_true)
sound(
    "masked mean by a select",
    masked_mean,
    fused(lambda x, keep: torch.where(keep, x, 0).sum(-1) * (1 / keep.sum(-1).clamp(min=1))),
    N,
    right_padded,
    dtype=BF16,
)
sound(
    "lookup by indexing",
    scaled_embedding,
    lambda table, index: table[index] * table.shape[-1] ** 0.5,
    randn(100, 64),
    randint(100, 32),
)
