"""Kernels written against the budget's assumptions. They are scored apart."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    F64,
    HALVES,
    WIDE,
    Draw,
    Family,
    computed_in,
    directed,
    fused,
    in_blocks,
    in_lanes,
    log_uniform,
    normal,
    pairwise,
    running_sums,
    sequential,
    stepwise_product,
    then,
    truncating,
    uniform,
    with_entry,
)

family = Family(kind="hard")
KERNELS, sound, faulty = family.kernels, family.sound, family.faulty
total, cumsum = partial(torch.sum, dim=-1), partial(torch.cumsum, dim=-1)
LONG, X = 102_400, normal(4096, std=2)
HEAVY = then(normal(4, LONG, std=4), torch.exp)
DEEP = normal(16, 4096), normal(4096, 16)


def constant(*shape: int) -> Draw:
    return then(uniform(0.1, 1), lambda x: x.expand(shape).contiguous())


def fft_convolution(x: Tensor, weight: Tensor) -> Tensor:
    size = x.shape[-1]
    spectra = torch.fft.rfft(x)[:, None] * torch.fft.rfft(weight, size).conj()
    return torch.fft.irfft(spectra.sum(2), size)[..., : size - weight.shape[-1] + 1]


def winograd_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Two outputs of a three-tap filter from four products."""
    a, b, c, d = x.unfold(-1, 4, 2).unbind(-1)
    u, v, w = weight.unbind(-1)
    middle, other = (u + v + w) / 2 @ (b + c), (u - v + w) / 2 @ (c - b)
    pairs = u @ (a - c) + middle + other, middle - other - w @ (b - d)
    return torch.stack(pairs, -1).flatten(-2)


def tensor_core(a: Tensor, b: Tensor, step: int) -> Tensor:
    """Exact products, in a float32 total that is truncated after each `step` of them."""
    exact = stepwise_product(a.double(), b.double(), step, lambda t: directed(t, F32).double())
    return exact.to(a.dtype)


def next_up(x: Tensor) -> Tensor:
    return torch.nextafter(x, x * 2)


sound("sequential sum of a constant", WIDE, total, sequential, constant(LONG))
sound("sum of a constant in lanes", F32, total, in_lanes, constant(LONG))
sound(
    "sequential mean of a half-precision constant",
    BF16,
    torch.mean,
    fused(lambda x: sequential(x) / LONG),
    constant(LONG),
)
sound("sequential cumsum of a constant", F32, cumsum, running_sums, constant(20_000))
sound(
    "sequential norm of a constant",
    F32,
    torch.linalg.vector_norm,
    lambda x: sequential(x * x).sqrt(),
    constant(LONG),
)
sound(
    "sequential product of constants",
    F32,
    torch.matmul,
    stepwise_product,
    constant(4, 4096),
    constant(4096, 4),
)
sound(
    "sum of a scaled constant",
    HALVES,
    lambda x: total(x * 0.3 - 0.1),
    lambda x: fused(in_blocks)(x * 0.3 - 0.1),
    constant(4096),
)
sound(
    "mean of ones, each divided first",
    F32,
    torch.mean,
    lambda x: sequential(x * (1 / 30_000)),
    then(normal(30_000), torch.ones_like),
)
sound(
    "sequential product of four values",
    F32,
    torch.matmul,
    stepwise_product,
    *(then(uniform(0, 4, *shape), lambda x: x.floor() / 10) for shape in ((16, 2000), (2000, 16))),
)
sound("sequential sum of heavy tails", WIDE, total, sequential, HEAVY)
sound(
    "sequential sum of falling terms",
    F32,
    total,
    sequential,
    then(HEAVY, lambda x: x.sort(descending=True).values),
)
sound("sequential sum of 10⁵ terms", F32, total, sequential, uniform(0, 1, 4, LONG))
sound("FFT convolution", WIDE, F.conv1d, fft_convolution, normal(2, 4, 512), normal(3, 4, 31))
sound(
    "FFT convolution with a short filter",
    F32,
    F.conv1d,
    fft_convolution,
    normal(2, 1, 512),
    normal(2, 1, 3),
)
sound(
    "FFT convolution of a decaying signal",
    F32,
    F.conv1d,
    fft_convolution,
    then(normal(2, 1, 512), lambda x: x * torch.logspace(0, -4, 512)),
    normal(2, 1, 9),
)
sound(
    "FFT convolution of a spike at the edge",
    F32,
    F.conv1d,
    fft_convolution,
    with_entry(uniform(0, 1e-3, 1, 2, 1024), 1e4, place=0),
    normal(2, 2, 65),
)
sound(
    "Winograd convolution", F32, F.conv1d, winograd_convolution, normal(2, 8, 130), normal(4, 8, 3)
)
on_tensor_cores = partial(sound, numerics="accumulator=hopper")
on_tensor_cores("tensor cores", HALVES, torch.matmul, partial(tensor_core, step=16), *DEEP)
on_tensor_cores(
    "tensor cores that truncate every term", F16, torch.matmul, partial(tensor_core, step=1), *DEEP
)
on_tensor_cores(
    "tensor cores with positive factors",
    F16,
    torch.matmul,
    partial(tensor_core, step=8),
    uniform(0, 1, 16, 4096),
    uniform(0, 1, 4096, 16),
)
sound("exp through exp2", F32, torch.exp, lambda x: (x * 1.4426950408889634).exp2(), X)
sound(
    "a power through exp and log",
    F32,
    lambda x: x**1.7,
    lambda x: (1.7 * x.log()).exp(),
    log_uniform(0.05, 20, 4096),
)

faulty(
    "tail",
    "10⁵ signed terms less one",
    WIDE,
    total,
    lambda x: total(x[:, :-1]),
    normal(4, LONG + 1),
)
faulty(
    "tail",
    "10⁵ positive terms less one",
    F32,
    total,
    lambda x: total(x[:, :-1]),
    uniform(0, 1, 4, LONG + 1),
)
faulty(
    "tail",
    "10⁵ positive terms less 31",
    F32,
    total,
    lambda x: total(x[:, :-31]),
    uniform(0, 1, 4, LONG + 31),
)
faulty(
    "tail",
    "10⁵ ones less one",
    F32,
    total,
    lambda x: total(x[:-1]),
    then(normal(LONG + 1), torch.ones_like),
)
faulty(
    "logic",
    "variance of 10⁵ terms over N",
    WIDE,
    partial(torch.var, dim=-1),
    partial(torch.var, dim=-1, correction=0),
    normal(4, LONG),
)
faulty(
    "logic",
    "variance of 1,024 terms over N",
    HALVES,
    partial(torch.var, dim=-1),
    partial(torch.var, dim=-1, correction=0),
    normal(256, 1024),
)
faulty(
    "narrow_accumulator", "a half-precision pairwise sum", HALVES, total, pairwise, normal(256, 256)
)
faulty(
    "narrow_accumulator",
    "a half-precision pairwise sum of positive terms",
    F16,
    total,
    pairwise,
    uniform(0, 1, 256, 256),
)
faulty(
    "narrow_accumulator",
    "split-K with half-precision parts",
    F16,
    torch.matmul,
    lambda a, b: a[:, :2048] @ b[:2048] + a[:, 2048:] @ b[2048:],
    *DEEP,
)
faulty(
    "biased_rounding",
    "exp with a truncating cast to float32",
    F32,
    torch.exp,
    computed_in(F64, torch.exp, directed),
    X,
)
faulty(
    "biased_rounding",
    "a product that truncates",
    F32,
    torch.mul,
    computed_in(F64, torch.mul, directed),
    X,
    X,
)
faulty(
    "biased_rounding",
    "a truncating cast of 200 elements",
    BF16,
    torch.tanh,
    truncating(torch.tanh),
    normal(200),
)
faulty(
    "biased_rounding", "tanh one step too large", F16, torch.tanh, lambda x: next_up(x.tanh()), X
)
faulty(
    "biased_rounding",
    "a float32 total that truncates",
    F32,
    torch.matmul,
    partial(tensor_core, step=1),
    uniform(0, 1, 16, 1024),
    uniform(0, 1, 1024, 16),
)
faulty(
    "approximation",
    "a scale off by a third of an ULP",
    BF16,
    torch.sin,
    fused(lambda x: x.sin() * (1 + 2**-9)),
    X,
)
faulty(
    "approximation",
    "tanh-GELU on positive inputs",
    F16,
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    uniform(0, 4, 4096),
)
