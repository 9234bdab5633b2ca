"""Kernels for which the values matter: signs, scales, offsets, ties and switch points."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.specimens.hidden.parts import Shelf, layer_norm, rand, randn, row_sum, softmax
from benchmarks.specimens.parts import BF16, F16, fused, moments

SHELF = Shelf()
faulty, sound = SHELF.faulty, SHELF.sound
X, N = rand(16, 256), randn(16, 256)


def plain_softmax(x: Tensor) -> Tensor:
    return x.exp() / x.exp().sum(-1, keepdim=True)


def one_pass_layer_norm(x: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5)


def layer_norm_with(x: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def online_softmax(x: Tensor, start: float = -math.inf) -> Tensor:
    top, total = torch.full_like(x[..., :1], start), torch.zeros_like(x[..., :1])
    for block in x.split(64, -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        total = total * (top - new).exp() + (block - new).exp().sum(-1, keepdim=True)
        top = new
    return (x - top).exp() / total


def last_argmax(x: Tensor) -> Tensor:
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def argmax_by_matching(x: Tensor) -> Tensor:
    return ((x == x.amax(-1, keepdim=True)) * torch.arange(x.shape[-1])).sum(-1)


def attention_with_half_scores(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return softmax((q @ k.mT).float() / math.sqrt(q.shape[-1])).half() @ v


def rms_of_half_squares(x: Tensor) -> Tensor:
    return (x.float() * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def unweighted_rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def welford_layer_norm(x: Tensor) -> Tensor:
    mean, squares = moments(x)
    return (x - mean[..., None]) * torch.rsqrt(squares[..., None] / x.shape[-1] + 1e-5)


def two_pass_variance(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1)


def kahan_sum(x: Tensor) -> Tensor:
    total, lost = torch.zeros_like(x[..., 0]), torch.zeros_like(x[..., 0])
    for block in x.split(16, -1):
        term = block.sum(-1) - lost
        new = total + term
        total, lost = new, (new - total) - term
    return total


def stable_logsumexp(x: Tensor) -> Tensor:
    top = x.amax(-1)
    return top + (x - top[..., None]).exp().sum(-1).log()


def huber(x: Tensor, y: Tensor) -> Tensor:
    gap = (x - y).abs()
    return torch.where(gap < 1, 0.5 * gap * gap, gap - 0.5).mean()


def two_sided_sigmoid(x: Tensor) -> Tensor:
    small = (-x.abs()).exp()
    return torch.where(x >= 0, 1, small) / (1 + small)


def cosine(x: Tensor, y: Tensor) -> Tensor:
    return F.cosine_similarity(x, y, dim=-1)


def softcap(x: Tensor) -> Tensor:
    return 30 * torch.tanh(x / 30)


# Signs
faulty("values", "identity for ReLU", torch.relu, torch.clone, X)
faulty("values", "leaky ReLU with a slope of 0.1", F.leaky_relu, lambda x: F.leaky_relu(x, 0.1), X)
faulty("values", "ELU without its -1", F.elu, lambda x: torch.where(x >= 0, x, x.exp()), X)
faulty(
    "values",
    "L1 normalisation without abs",
    lambda x: x / x.abs().sum(-1, keepdim=True),
    lambda x: x / x.sum(-1, keepdim=True),
    X,
)
faulty(
    "values",
    "row maximum that starts from 0",
    lambda x: x.amax(-1),
    lambda x: x.amax(-1).clamp(min=0),
    N,
    dtype=F16,
)
faulty(
    "values",
    "max pooling padded with zeros",
    lambda x: F.max_pool2d(x, 3, 2, 1),
    lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2),
    rand(2, 4, 16, 16),
)
faulty("values", "fmod for remainder", lambda x: x % 0.25, lambda x: x.fmod(0.25), X)
faulty(
    "values",
    "product through logarithms",
    lambda x: x.cumprod(-1),
    lambda x: x.double().log().cumsum(-1).exp().float(),
    rand(16, 16),
)
faulty(
    "values",
    "tanh for erf in GELU",
    F.gelu,
    lambda x: F.gelu(x, approximate="tanh"),
    X,
    dtype=BF16,
)

# Scales and offsets
faulty("values", "softmax without its maximum", softmax, plain_softmax, X)
faulty("values", "online softmax that starts from 0", softmax, lambda x: online_softmax(x, 0.0), N)
faulty(
    "values",
    "softmax less the whole tensor's maximum",
    softmax,
    fused(lambda x: plain_softmax(x - x.max())),
    N,
    dtype=BF16,
)
faulty(
    "values",
    "softmax less each row's first element",
    softmax,
    fused(lambda x: plain_softmax(x - x[..., :1])),
    N,
    dtype=F16,
)
faulty(
    "values",
    "logsumexp without its maximum",
    lambda x: x.logsumexp(-1),
    lambda x: x.exp().sum(-1).log(),
    N,
)
faulty(
    "values",
    "log of softmax",
    lambda x: x.log_softmax(-1),
    fused(lambda x: softmax(x).log()),
    N,
    dtype=BF16,
)
faulty("values", "variance as E[x²] - E[x]²", layer_norm, one_pass_layer_norm, N)
faulty(
    "values",
    "layer norm with eps 1e-6",
    layer_norm,
    fused(lambda x: layer_norm_with(x, 1e-6)),
    N,
    dtype=F16,
)
faulty(
    "values",
    "eps outside the root",
    unweighted_rms_norm,
    fused(lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)),
    N,
    dtype=BF16,
)
faulty("values", "squares in float16", unweighted_rms_norm, rms_of_half_squares, N, dtype=F16)
faulty(
    "values",
    "attention scores that overflow float16",
    F.scaled_dot_product_attention,
    attention_with_half_scores,
    *[lambda: torch.randn(1, 2, 32, 64) / 4] * 3,
    dtype=F16,
)
faulty(
    "values",
    "tanh from one exponential",
    torch.tanh,
    fused(lambda x: torch.expm1(2 * x) / (torch.exp(2 * x) + 1)),
    N,
    dtype=F16,
)
faulty(
    "values",
    "exp(x) - 1 for expm1",
    torch.expm1,
    fused(lambda x: x.exp() - 1),
    lambda: torch.rand(16, 256) + 0.5,
    dtype=BF16,
)
faulty(
    "values",
    "cosine similarity with eps added",
    cosine,
    fused(lambda x, y: (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1) + 1e-6)),
    X,
    X,
    dtype=F16,
)
faulty(
    "values",
    "normalisation that divides a zero row by zero",
    lambda x: F.normalize(x, dim=-1),
    lambda x: x / x.norm(dim=-1, keepdim=True),
    N,
)

# Ties and switch points
faulty("switches", "argmax that takes the last of a tie", lambda x: x.argmax(-1), last_argmax, N)
faulty("switches", "argmax that adds up ties", lambda x: x.argmax(-1), argmax_by_matching, N)
faulty(
    "switches", "halves rounded up", torch.round, lambda x: (x.double() + 0.5).floor().float(), N
)
faulty("switches", "sign of zero is 1", torch.sign, lambda x: torch.where(x >= 0, 1.0, -1.0), N)
faulty(
    "switches",
    "threshold with >= for >",
    lambda x: F.threshold(x, 0.75, 0.0),
    lambda x: torch.where(x >= 0.75, x, 0),
    N,
)
faulty("switches", "ReLU6 without its ceiling", F.relu6, torch.relu, N, dtype=BF16)
faulty("switches", "softplus without its threshold", F.softplus, lambda x: x.exp().log1p(), N)
faulty(
    "switches",
    "hardswish without its clamp",
    F.hardswish,
    fused(lambda x: x * (x + 3) / 6),
    X,
    dtype=F16,
)
faulty(
    "switches",
    "hardsigmoid with 0.1667 for 1/6",
    F.hardsigmoid,
    fused(lambda x: (x * 0.1667 + 0.5).clamp(0, 1)),
    X,
    dtype=BF16,
)
faulty(
    "switches",
    "Huber loss that is always squared",
    F.smooth_l1_loss,
    lambda x, y: 0.5 * F.mse_loss(x, y),
    X,
    X,
)
faulty(
    "switches",
    "clamp at 448 left out",
    lambda x: (2 * x).clamp(-448, 448),
    lambda x: 2 * x,
    N,
    dtype=BF16,
)
faulty("switches", "soft cap left out", softcap, torch.clone, X, dtype=BF16)
faulty(
    "switches",
    "sigmoid clamped to ±10",
    torch.sigmoid,
    lambda x: torch.sigmoid(x.clamp(-10, 10)),
    N,
)
faulty(
    "switches",
    "hinge loss without its hinge",
    lambda x, y: (1 - x * y).clamp(min=0).mean(),
    lambda x, y: (1 - x * y).mean(),
    X,
    X,
)

sound("ReLU as a select", torch.relu, lambda x: torch.where(x > 0, x, 0), X)
sound("online softmax", softmax, online_softmax, X)
sound("online softmax", softmax, fused(online_softmax), N, dtype=BF16)
sound(
    "softmax in base 2",
    softmax,
    fused(lambda x: F.normalize(torch.exp2((x - x.amax(-1, True)) * math.log2(math.e)), 1, -1)),
    N,
    dtype=F16,
)
sound("logsumexp by hand", lambda x: x.logsumexp(-1), stable_logsumexp, N)
sound("Welford's layer norm", layer_norm, welford_layer_norm, randn(8, 64))
sound("variance in two passes", lambda x: x.var(-1), fused(two_pass_variance), X, dtype=BF16)
sound("Kahan's sum of blocks", row_sum, kahan_sum, X)
sound("GELU from erf", F.gelu, lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))), N)
sound(
    "GELU from erfc",
    F.gelu,
    fused(lambda x: 0.5 * x * torch.erfc(-x * math.sqrt(0.5))),
    N,
    dtype=F16,
)
sound("SiLU as x / (1 + exp(-x))", F.silu, fused(lambda x: x / (1 + (-x).exp())), N, dtype=BF16)
sound("two-sided sigmoid", torch.sigmoid, two_sided_sigmoid, N)
sound("softplus from log1p", F.softplus, lambda x: x.clamp(min=0) + (-x.abs()).exp().log1p(), N)
sound("hardswish times 1/6", F.hardswish, lambda x: x * (x + 3).clamp(0, 6) * (1 / 6), N)
sound("Huber loss by hand", F.smooth_l1_loss, huber, X, X)
sound("soft cap in float32", softcap, fused(softcap), N, dtype=BF16)
sound(
    "argmax in NumPy", lambda x: x.argmax(-1), lambda x: torch.tensor(np.argmax(x.numpy(), -1)), N
)
sound(
    "max pooling by unfolding",
    lambda x: F.max_pool1d(x, 3, 2, 1),
    lambda x: F.pad(x, (1, 1), value=-math.inf).unfold(-1, 3, 2).amax(-1),
    rand(2, 4, 64),
)
