"""Kernels for which sizes and memory layouts matter."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.hidden.parts import (
    Shelf,
    layer_norm,
    next_power_of_2,
    padded,
    rand,
    randn,
    row_sum,
    softmax,
)
from benchmarks.specimens.parts import (
    BF16,
    F16,
    as_if_contiguous,
    fused,
    pairwise,
    stepwise_product,
)

SHELF = Shelf()
faulty, sound = SHELF.faulty, SHELF.sound
X, N, SQUARE = rand(16, 256), randn(16, 256), randn(64, 64)
QKV = [randn(2, 2, 64, 32)] * 3


def whole_blocks(n: int, block: int) -> int:
    return n // block * block


def product_without_tail(a: Tensor, b: Tensor) -> Tensor:
    k = whole_blocks(a.shape[-1], 32)
    return a[..., :k] @ b[:k]


def vectorised_without_tail(x: Tensor) -> Tensor:
    out, n = torch.zeros(x.numel(), dtype=x.dtype), whole_blocks(x.numel(), 4)
    out[:n] = F.silu(x.flatten()[:n])
    return out.view(x.shape)


def softmax_of_one_block(x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    out[..., :1024] = softmax(x[..., :1024])
    return out


def softmax_padded_with(x: Tensor, other: float) -> Tensor:
    return softmax(padded(x, next_power_of_2(x.shape[-1]), other))[..., : x.shape[-1]]


def layer_norm_counting_padding(x: Tensor) -> Tensor:
    n = x.shape[-1]
    centred = padded(x, next_power_of_2(n)) - x.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().sum(-1, keepdim=True) / n + 1e-5))[..., :n]


def halving_sum(x: Tensor) -> Tensor:
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half : 2 * half]
    return x[..., 0].clone()


def blocked_scan(x: Tensor, block: int = 256, *, carries_all: bool = True) -> Tensor:
    carry, parts = torch.zeros_like(x[..., :1]), []
    for part in x.split(block, -1):
        sums = part.cumsum(-1)
        parts.append(sums + carry)
        carry = sums[..., -1:] + (carry if carries_all else 0)
    return torch.cat(parts, -1)


def doubling_scan(x: Tensor) -> Tensor:
    x, step = x.clone(), 1
    while step < x.shape[-1]:
        x, step = x + F.pad(x[..., :-step], (step, 0)), 2 * step
    return x


def capped_grid(x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    out[:128] = layer_norm(x[:128])
    return out


def flat_read(x: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    """Loads with this row stride, wrapped so that none leaves the tensor."""
    offsets = torch.arange(rows)[:, None] * stride + torch.arange(columns)
    return x.flatten()[offsets % x.numel()]


def product_with_the_wrong_stride(a: Tensor, b: Tensor) -> Tensor:
    return a @ flat_read(b, *b.shape, stride=b.shape[0])


def pooling_that_swaps_height_and_width(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return F.avg_pool2d(x.reshape(n, c, w, h), 2).reshape(n, c, h // 2, w // 2)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_from_the_corner(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, columns = q.shape[-2], k.shape[-2]
    keep = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
    return F.scaled_dot_product_attention(q, k, v, keep)


def flash(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False) -> Tensor:
    """Online softmax over blocks of keys, with the weights rounded to the inputs' dtype."""
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), torch.zeros(*q.shape[:-1], v.shape[-1])
    for start in range(0, k.shape[-2], 32):
        keys, values = (x[..., start : start + 32, :].float() for x in (k, v))
        scores = q.float() @ keys.mT * q.shape[-1] ** -0.5
        if is_causal:
            later = start + torch.arange(keys.shape[-2]) > torch.arange(q.shape[-2])[:, None]
            scores = scores.masked_fill(later, -math.inf)
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, fade = (scores - new).exp(), (top - new).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        out, top = out * fade + weights.to(q.dtype).float() @ values, new
    return (out / total).to(q.dtype)


def flash_with_unmasked_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return flash(q, padded(k.mT, 32).mT, padded(v.mT, 32).mT)


def split_k(a: Tensor, b: Tensor) -> Tensor:
    parts = zip(a.tensor_split(4, -1), b.tensor_split(4, -2), strict=True)
    return torch.stack([left @ right for left, right in parts]).sum(0)


def product_of_whole_tiles(a: Tensor, b: Tensor) -> Tensor:
    assert all(size % 16 == 0 for size in (*a.shape, *b.shape)), "sizes must be multiples of 16"
    return stepwise_product(a, b, 16)


def contiguous_only(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        raise RuntimeError("x must be contiguous")
    return softmax(as_if_contiguous(x))


def one_block_only(x: Tensor) -> Tensor:
    if x.shape[-1] > 512:
        raise ValueError("a row must fit in one block of 512")
    return softmax_padded_with(x, -math.inf)


def convolution(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1)


def im2col(x: Tensor, w: Tensor) -> Tensor:
    size = [n + 3 - k for n, k in zip(x.shape[2:], w.shape[2:], strict=True)]
    return (w.flatten(1) @ F.unfold(x, w.shape[2:], padding=1)).unflatten(-1, size)


def unit_last_stride(x: Tensor) -> Tensor:
    """Takes the row stride, as a Triton kernel does, and assumes the other to be 1."""
    room = x.untyped_storage().nbytes() // x.itemsize
    offsets = x.storage_offset() + torch.arange(len(x))[:, None] * x.stride(0)
    return x.as_strided((room,), (1,), 0)[(offsets + torch.arange(x.shape[1])) % room]


def sum_with_the_first_strides(x: Tensor, y: Tensor) -> Tensor:
    x, y = (
        t.contiguous() if not t.mT.is_contiguous() else t for t in torch.broadcast_tensors(x, y)
    )
    return x + y.as_strided(x.shape, x.stride())


def into_empty_like(x: Tensor) -> Tensor:
    out = torch.empty_like(x)  # which keeps a transposed input's strides
    as_if_contiguous(out).copy_(x.contiguous().tanh())
    return out


faulty(
    "sizes", "product that drops the tail of K", torch.matmul, product_without_tail, SQUARE, SQUARE
)
faulty("sizes", "four-wide loop without a tail", F.silu, vectorised_without_tail, N, dtype=F16)
faulty("sizes", "softmax of at most 1,024 columns", softmax, softmax_of_one_block, randn(8, 512))
faulty(
    "sizes",
    "softmax padded with zeros",
    softmax,
    lambda x: softmax_padded_with(x, 0),
    N,
    dtype=BF16,
)
faulty("sizes", "variance that counts its padding", layer_norm, layer_norm_counting_padding, N)
faulty("sizes", "tree sum for powers of two", row_sum, halving_sum, X)
faulty(
    "sizes",
    "mean of the blocks' means",
    lambda x: x.mean(-1),
    lambda x: torch.stack([part.mean(-1) for part in x.split(64, -1)]).mean(0),
    X,
)
faulty(
    "sizes",
    "scan that carries only the last block",
    lambda x: x.cumsum(-1),
    lambda x: blocked_scan(x, carries_all=False),
    rand(8, 512),
)
faulty("sizes", "grid of at most 128 rows", layer_norm, capped_grid, randn(64, 64))
faulty(
    "sizes",
    "variance with the wrong correction",
    lambda x: x.var(-1),
    lambda x: x.var(-1, correction=0),
    randn(8, 4096),
    dtype=BF16,
)
faulty(
    "sizes",
    "squeeze that drops a batch of one",
    row_sum,
    lambda x: x.sum(-1, keepdim=True).squeeze(),
    X,
)
faulty(
    "sizes", "mean with its length written in", lambda x: x.mean(-1), lambda x: x.sum(-1) / 256, X
)
faulty(
    "sizes",
    "attention with its scale written in",
    F.scaled_dot_product_attention,
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=32**-0.5),
    *QKV,
    dtype=F16,
)
faulty(
    "sizes",
    "attention that sees its padded keys",
    F.scaled_dot_product_attention,
    flash_with_unmasked_keys,
    *QKV,
    dtype=BF16,
)
faulty(
    "sizes",
    "partial sums kept in float16",
    torch.matmul,
    lambda a, b: sum(x @ y for x, y in zip(a.split(64, -1), b.split(64), strict=True)),
    rand(16, 64),
    rand(64, 16),
    dtype=F16,
)
faulty(
    "shapes",
    "product with K for N as a stride",
    torch.matmul,
    product_with_the_wrong_stride,
    SQUARE,
    SQUARE,
)
faulty(
    "shapes",
    "transpose for square matrices",
    lambda x: x.T.contiguous(),
    lambda x: flat_read(x, *x.shape, stride=len(x)).T.contiguous(),
    SQUARE,
)
faulty(
    "shapes",
    "pooling that swaps height and width",
    lambda x: F.avg_pool2d(x, 2),
    pooling_that_swaps_height_and_width,
    rand(2, 4, 16, 16),
)
faulty(
    "shapes",
    "mean over the other dimension's length",
    lambda x: x.mean(0),
    fused(lambda x: x.sum(0) / x.shape[1]),
    SQUARE,
    dtype=BF16,
)
faulty("shapes", "causal mask from the other corner", causal, causal_from_the_corner, *QKV)
faulty(
    "shapes",
    "batched product that reads one B",
    torch.bmm,
    lambda a, b: a @ b[0],
    randn(1, 32, 32),
    randn(1, 32, 32),
)
faulty("layouts", "strides ignored", F.gelu, lambda x: F.gelu(as_if_contiguous(x)), N)
faulty(
    "layouts",
    "last stride taken as 1",
    softmax,
    lambda x: softmax(unit_last_stride(x)),
    N,
    dtype=BF16,
)
faulty(
    "layouts",
    "one input's strides used for both",
    torch.add,
    sum_with_the_first_strides,
    SQUARE,
    SQUARE,
)
faulty(
    "layouts",
    "output from empty_like written as contiguous",
    torch.tanh,
    into_empty_like,
    N,
    dtype=F16,
)
faulty(
    "layouts",
    "storage offset ignored",
    torch.exp,
    lambda x: x.as_strided(x.shape, x.stride(), 0).exp(),
    X,
)
faulty(
    "layouts",
    "channels-last read as contiguous",
    convolution,
    lambda x, w: convolution(as_if_contiguous(x), w),
    rand(2, 4, 8, 8),
    randn(4, 4, 3, 3),
)

sound("blocked product", torch.matmul, lambda a, b: stepwise_product(a, b, 32), SQUARE, SQUARE)
sound(
    "blocked product",
    torch.matmul,
    fused(lambda a, b: stepwise_product(a, b, 16)),
    rand(32, 128),
    rand(128, 32),
    dtype=BF16,
)
sound("split-K product", torch.matmul, split_k, rand(16, 256), rand(256, 16))
sound("split-K product", torch.matmul, fused(split_k), randn(16, 256), randn(256, 16), dtype=F16)
sound("product that refuses odd sizes", torch.matmul, product_of_whole_tiles, SQUARE, SQUARE)
sound("softmax that refuses other layouts", softmax, contiguous_only, N)
sound("softmax that refuses long rows", softmax, one_block_only, N, dtype=F16)
sound("pairwise sum", row_sum, lambda x: pairwise(x).clone(), N)
sound(
    "sum in 32 lanes",
    row_sum,
    fused(lambda x: padded(x, 32).unflatten(-1, (-1, 32)).cumsum(-2)[..., -1, :].sum(-1)),
    X,
    dtype=BF16,
)
sound("blocked scan", lambda x: x.cumsum(-1), lambda x: blocked_scan(x, 64), X)
sound("doubling scan", lambda x: x.cumsum(-1), doubling_scan, N)
sound("flash attention", F.scaled_dot_product_attention, flash, *QKV)
sound(
    "causal flash attention",
    causal,
    lambda q, k, v: flash(q, k, v, is_causal=True),
    *QKV,
    dtype=BF16,
)
sound("convolution as im2col", convolution, im2col, rand(2, 4, 8, 8), randn(4, 4, 3, 3))
sound("output in another layout", torch.tanh, lambda x: x.mT.contiguous().tanh().mT, N)
