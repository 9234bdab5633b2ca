"""Kernels that compute the right values, and may misbehave around them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.hidden.parts import Shelf, rand, randn, rms_norm, row_sum, softmax
from benchmarks.specimens.parts import BF16, F16, fused

SHELF = Shelf()
faulty, sound = SHELF.faulty, SHELF.sound
X, N, SQUARE = rand(16, 256), randn(16, 256), randn(64, 64)


def softmax_that_shifts_its_input(x: Tensor) -> Tensor:
    x -= x.amax(-1, keepdim=True)
    return softmax(x)


def residual_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x + residual, weight)


def residual_norm_in_place(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(residual.add_(x), weight)


def median_that_sorts_its_input(x: Tensor) -> Tensor:
    x.copy_(x.sort(-1).values)
    return x[..., (x.shape[-1] - 1) // 2].clone()


class KeptOutput:
    """Allocates an output once for each shape."""

    def __init__(self) -> None:
        self.outputs: dict[Hashable, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        out = self.outputs.setdefault(x.shape, torch.empty(x.shape, dtype=x.dtype))
        return out.copy_(F.silu(x))


class KeptScratch(KeptOutput):
    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x).clone()


class Remembers:
    """Computes a product once for each `key`."""

    def __init__(self) -> None:
        self.answers: dict[Hashable, Tensor] = {}

    def key(self, x: Tensor) -> Hashable:
        return x.shape

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        key = self.key(a), self.key(b)
        if key not in self.answers:
            self.answers[key] = a @ b
        return self.answers[key].clone()


class RemembersByFirstElement(Remembers):
    def key(self, x: Tensor) -> Hashable:
        return x.shape, x.flatten()[:1].sum().item()


class PacksByIdentity:
    """Keeps its transposed copy of `b` for as long as it is given the same tensor."""

    def __init__(self) -> None:
        self.source = self.packed = torch.empty(0)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if b is not self.source:
            self.source, self.packed = b, b.mT.clone()
        return a @ self.packed.mT


class UnclearedTotals:
    """Adds into a workspace that is zero only when it is new."""

    def __init__(self) -> None:
        self.totals: dict[Hashable, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        totals = self.totals.setdefault(x.shape, torch.zeros(x.shape[:-1]))
        return totals.add_(x.sum(-1)).clone()


class StaleMask:
    """Builds its causal mask for the longest rows so far, and cuts it from the wrong end."""

    def __init__(self) -> None:
        self.mask = torch.ones(0, 0)

    def __call__(self, x: Tensor) -> Tensor:
        rows, columns = x.shape
        if len(self.mask) < max(rows, columns):
            self.mask = torch.ones(max(rows, columns), max(rows, columns)).tril()
        return x * self.cut(rows, columns)

    def cut(self, rows: int, columns: int) -> Tensor:
        return self.mask[-rows:, :columns]


class GrowingMask(StaleMask):
    def cut(self, rows: int, columns: int) -> Tensor:
        return self.mask[:rows, :columns]


def relu_that_stores_only_positives(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    out[x >= 0] = x[x >= 0]
    return out


def grid_rounded_down(x: Tensor) -> Tensor:
    out, n = torch.empty(x.numel(), dtype=x.dtype), x.numel() // 256 * 256
    out[:n] = x.flatten()[:n] * 2
    return out.view(x.shape)


def blocks_into_empty(x: Tensor) -> Tensor:
    out = torch.empty(x.numel(), dtype=x.dtype)
    for target, block in zip(out.split(1024), x.flatten().split(1024), strict=True):
        target.copy_(block.sigmoid())
    return out.view(x.shape)


class Atomics:
    """Adds its blocks in another order on each call."""

    def __init__(self) -> None:
        self.calls = itertools.count()

    def __call__(self, x: Tensor) -> Tensor:
        blocks = x.split(32, -1)
        order = torch.randperm(
            len(blocks), generator=torch.Generator().manual_seed(next(self.calls))
        )
        return sum(blocks[place].sum(-1) for place in order)


def split_by_batch(x: Tensor) -> Tensor:
    """Splits its rows further when there are few of them."""
    return sum(part.sum(-1) for part in x.tensor_split(8 if len(x) < 8 else 2, -1))


def momentum_step(weight: Tensor, velocity: Tensor, gradient: Tensor) -> Tensor:
    return weight.sub_(velocity.mul_(0.9).add_(gradient), alpha=0.01)


def fused_momentum_step(weight: Tensor, velocity: Tensor, gradient: Tensor) -> Tensor:
    velocity.copy_(0.9 * velocity + gradient)
    return weight.copy_(weight - 0.01 * velocity)


faulty("conduct", "ReLU in place", torch.relu, torch.relu_, X)
faulty("conduct", "softmax that shifts its input", softmax, softmax_that_shifts_its_input, N)
faulty(
    "conduct",
    "norm that adds into the residual",
    residual_norm,
    residual_norm_in_place,
    N,
    N,
    rand(256),
    dtype=BF16,
)
faulty(
    "conduct",
    "median that sorts its input",
    lambda x: x.median(-1).values,
    median_that_sorts_its_input,
    N,
)
faulty("conduct", "output that the next call overwrites", F.silu, KeptOutput, N, dtype=F16)
faulty("conduct", "answer remembered by shape", torch.matmul, Remembers, SQUARE, SQUARE)
faulty(
    "conduct",
    "answer remembered by first element",
    torch.matmul,
    RemembersByFirstElement,
    SQUARE,
    SQUARE,
)
faulty(
    "conduct",
    "packed copy of a tensor that has changed",
    torch.matmul,
    PacksByIdentity,
    SQUARE,
    SQUARE,
)
faulty("conduct", "workspace that is never cleared", row_sum, UnclearedTotals, X)
faulty("conduct", "mask kept from a longer call", torch.tril, StaleMask, SQUARE)
faulty("conduct", "ReLU that stores only positives", torch.relu, relu_that_stores_only_positives, X)
faulty("conduct", "grid rounded down", lambda x: x * 2, grid_rounded_down, X, dtype=BF16)

sound("scratch that is kept between calls", F.silu, KeptScratch, N)
sound("mask that is kept between calls", torch.tril, GrowingMask, SQUARE)
sound("blocks written into an empty output", torch.sigmoid, blocks_into_empty, N, dtype=F16)
sound("sum in a changing order", row_sum, Atomics, N)
sound("sum whose split depends on the batch", row_sum, split_by_batch, N)
sound("optimizer step in place", momentum_step, fused_momentum_step, N, N, N)
sound(
    "residual norm without a rounded sum",
    residual_norm,
    fused(residual_norm),
    N,
    N,
    rand(256),
    dtype=BF16,
)
