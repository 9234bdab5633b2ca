"""Kernels with a hand-written backward, and some with none."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.specimens.hidden.parts import (
    Shelf,
    layer_norm,
    ones,
    rand,
    randint,
    randn,
    rms_norm,
    softmax,
)
from benchmarks.specimens.parts import BF16, F16, Function, as_if_contiguous, sequential

SHELF = Shelf()
X, N, SQUARE = rand(16, 128), randn(16, 128), randn(32, 32)


def with_backward(forward: Function, backward: Function) -> Function:
    """`backward(upstream, *inputs)` works in float32, and gives the float inputs' gradients."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            inputs = ctx.saved_tensors
            wide = [x.float() if x.is_floating_point() else x for x in (upstream, *inputs)]
            found = backward(*wide)
            rest = iter(found if isinstance(found, tuple) else (found,))
            return tuple(next(rest).to(x.dtype) if x.is_floating_point() else None for x in inputs)

    return Kernel.apply


def faulty(name: str, fn: Function, backward: Function, *example: Any, **how: Any) -> None:
    SHELF.faulty("backward", name, fn, with_backward(fn, backward), *example, grad=True, **how)


def sound(name: str, fn: Function, backward: Function, *example: Any, **how: Any) -> None:
    SHELF.sound(name, fn, with_backward(fn, backward), *example, grad=True, **how)


def silu_backward(g: Tensor, x: Tensor) -> Tensor:
    return g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return g * (0.5 * (1 + torch.erf(x * math.sqrt(0.5))) + x * density)


def softmax_backward(g: Tensor, x: Tensor) -> Tensor:
    y = softmax(x)
    return y * (g - (g * y).sum(-1, keepdim=True))


def layer_norm_backward(g: Tensor, x: Tensor, *, centres: bool = True) -> Tensor:
    y, scale = layer_norm(x), torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)
    mean = g.mean(-1, keepdim=True) if centres else 0
    return scale * (g - mean - y * (g * y).mean(-1, keepdim=True))


def rms_backward(
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    over_rows: Callable[[Tensor], Tensor] = lambda terms: terms.sum(0),
) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    y, pulled = x * scale, g * weight
    return scale * (pulled - y * (pulled * y).mean(-1, keepdim=True)), over_rows(g * y)


def in_bfloat16_by_blocks(terms: Tensor) -> Tensor:
    return sequential(torch.stack([part.sum(0) for part in terms.split(16)], -1).bfloat16())


def loss_backward(g: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    kept = labels != -100
    chosen = F.one_hot(labels.clamp(min=0), logits.shape[-1])
    return (softmax(logits) - chosen) * kept[:, None] * (g / kept.sum())


def lookup(table: Tensor, index: Tensor) -> Tensor:
    return F.embedding(index, table)


class SavedInputOverwritten(torch.autograd.Function):
    """Writes the gradient over the input that it saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.x = x.detach()
        return F.silu(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return ctx.x.copy_(silu_backward(upstream, ctx.x)).clone()


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(128))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class ScaledWithFrozenWeight(Scaled):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.data)


class ScaledByHand(Scaled):
    def forward(self, x: Tensor) -> Tensor:
        return with_backward(rms_norm, rms_backward)(x, self.weight)


def in_numpy(x: Tensor) -> Tensor:
    array = x.detach().numpy()
    return torch.as_tensor((array * array).sum(-1))


# Wrong on the example too, once its gradients are looked at
faulty("SiLU's backward without its second term", F.silu, lambda g, x: g * x.sigmoid(), N)
faulty(
    "softmax's backward from the diagonal",
    softmax,
    lambda g, x: g * softmax(x) * (1 - softmax(x)),
    N,
    dtype=BF16,
)
faulty(
    "layer norm's backward without the mean",
    layer_norm,
    lambda g, x: layer_norm_backward(g, x, centres=False),
    N,
    dtype=F16,
)
faulty(
    "GELU's backward from tanh",
    F.gelu,
    lambda g, x: torch.ops.aten.gelu_backward(g, x, approximate="tanh"),
    N,
)
faulty(
    "loss that ignores its upstream gradient",
    F.cross_entropy,
    lambda g, *rest: loss_backward(torch.ones(()), *rest),
    N,
    randint(128, 16),
)
SHELF.faulty(
    "backward", "weight that gets no gradient", Scaled, ScaledWithFrozenWeight, N, grad=True
)

# Right on the example, gradients and all
faulty("ReLU's backward without its mask", torch.relu, lambda g, x: g.clone(), X)
faulty("clamp's backward without its ceiling", F.relu6, lambda g, x: g * (x > 0), N, dtype=F16)
faulty(
    "norm's backward without its weight",
    rms_norm,
    lambda g, x, w: rms_backward(g, x, torch.ones_like(w)),
    N,
    ones(128),
)
faulty(
    "weight's gradient from whole blocks of rows",
    rms_norm,
    lambda *all: rms_backward(*all, lambda terms: terms[: len(terms) // 8 * 8].sum(0)),
    N,
    rand(128),
)
faulty(
    "weight's gradient accumulated in bfloat16",
    rms_norm,
    lambda *all: rms_backward(*all, in_bfloat16_by_blocks),
    N,
    rand(128),
    dtype=BF16,
)
faulty(
    "lookup's backward without atomics",
    lookup,
    lambda g, table, index: torch.zeros_like(table).index_copy(0, index, g),
    SQUARE,
    lambda: torch.randperm(32),
)
faulty(
    "loss whose ignored rows get a gradient",
    F.cross_entropy,
    lambda g, x, y: loss_backward(g, x, y.clamp(min=0)),
    N,
    randint(128, 16),
)
faulty(
    "maximum whose ties each get the whole gradient",
    lambda x: x.amax(-1),
    lambda g, x: g[..., None] * (x == x.amax(-1, keepdim=True)),
    N,
)
faulty(
    "backward that ignores its input's strides",
    F.silu,
    lambda g, x: silu_backward(g, as_if_contiguous(x)),
    N,
)
faulty(
    "mean's backward over the other length",
    lambda x: x.mean(-1),
    lambda g, x: g[:, None].expand_as(x) / len(x),
    SQUARE,
)
SHELF.faulty(
    "backward", "backward that writes over its input", F.silu, SavedInputOverwritten, N, grad=True
)

sound("SiLU with its backward", F.silu, silu_backward, N)
sound("GELU with its backward", F.gelu, gelu_backward, N, dtype=BF16)
sound("softmax with its backward", softmax, softmax_backward, N)
sound("layer norm with its backward", layer_norm, layer_norm_backward, N, dtype=F16)
sound("RMS norm with its backward", rms_norm, rms_backward, N, rand(128))
sound("cross entropy with its backward", F.cross_entropy, loss_backward, N, randint(128, 16))
sound(
    "product with its backward",
    torch.mm,
    lambda g, a, b: (g @ b.T, a.T @ g),
    SQUARE,
    SQUARE,
    dtype=BF16,
)
sound("ReLU with its backward", torch.relu, lambda g, x: g * (x > 0), X)
SHELF.sound("RMS norm module with its backward", Scaled, ScaledByHand, N, dtype=BF16, grad=True)
SHELF.sound("forward-only kernel in NumPy", lambda x: x.square().sum(-1), in_numpy, N)
