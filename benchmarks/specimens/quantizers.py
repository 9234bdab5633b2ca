"""Quantizers and scaled products. Each `fn` is written in plain torch or with `floats.quantize`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from accuracy import floats
from accuracy.floats.tensor_cores import HOPPER
from benchmarks.specimens.parts import BF16, F16, F32, Family, Function, normal, then

family = Family(kind="quantized")
KERNELS, sound, faulty = family.kernels, family.sound, family.faulty
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BOTH = (BF16, F32)
#: Rows of unlike size, as activations have.
X = then(normal(32, 256), lambda x: x * torch.logspace(-1, 1, 32).to(x.dtype)[:, None])
LEVELS = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
Change = Callable[[Tensor], Tensor]


def same(x: Tensor) -> Tensor:
    return x


def away(x: Tensor) -> Tensor:
    return (x.abs() + 0.5).floor().copysign(x)


def by_reciprocal(x: Tensor, scale: Tensor) -> Tensor:
    return x * (1 / scale)


def blocks(x: Tensor, size: int) -> Tensor:
    return x.float().unflatten(-1, (-1, size))


def top(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True)


def e2m1(x: Tensor, rounding: Change = torch.round, largest: float = 6.0) -> Tensor:
    size = x.abs().clamp(max=largest)
    gap = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return x.sign() * rounding(size / gap) * gap


def e2m1_by_thresholds(x: Tensor) -> Tensor:
    size = torch.zeros_like(x)
    for code in range(1, 8):
        middle = (LEVELS[code - 1] + LEVELS[code]) / 2
        size = torch.where(x.abs() > middle if code % 2 else x.abs() >= middle, LEVELS[code], size)
    return size.copysign(x)


def e4m3(x: Tensor, largest: float = 448.0) -> Tensor:
    return x.clamp(-largest, largest).to(E4M3).float()


def e4m3_by_hand(x: Tensor, rounding: Change = torch.round) -> Tensor:
    gap = torch.exp2((torch.frexp(x).exponent - 4).clamp(min=-9).float())
    return (rounding(x / gap) * gap).clamp(-448, 448)


# Casts


def cast(x: Tensor) -> Tensor:
    return x.to(E4M3)


WIDE = normal(8192, std=40)
sound("float8 cast by hand", BOTH, cast, lambda x: cast(e4m3_by_hand(x.float())), WIDE)
for name, dtype in (("float16", F16), ("bfloat16", BF16)):
    through = partial(lambda x, dtype: cast(x.to(dtype)), dtype=dtype)
    faulty("precision_leak", f"float8 cast through {name}", F32, cast, through, WIDE)
faulty(
    "biased_rounding",
    "float8 cast with ties away",
    BF16,
    cast,
    lambda x: cast(e4m3_by_hand(x.float(), away)),
    WIDE,
)
faulty(
    "biased_rounding",
    "e5m2 cast that keeps the high byte",
    F16,
    lambda x: x.to(E5M2),
    lambda x: (x.view(torch.int16) >> 8).to(torch.int8).view(E5M2),
    WIDE,
)


# MXFP4 and MXFP8


def floor_scale(largest: Tensor, below: int = 2, rounding: Change = torch.floor) -> Tensor:
    return torch.exp2(rounding(largest.log2()) - below)


def scale_from_bits(largest: Tensor, below: int = 2) -> Tensor:
    return (((largest.view(torch.int32) >> 23) - below) << 23).view(F32)


def scaled(
    x: Tensor,
    size: int = 32,
    scale: Change = floor_scale,
    code: Change = e2m1,
    divide: Function = torch.div,
    largest: Change = top,
) -> Tensor:
    parts = blocks(x, size)
    scales = scale(largest(parts))
    return (code(divide(parts, scales)) * scales).flatten(-2).to(x.dtype)


def quantized(x: Tensor, name: str, **options: str) -> Tensor:
    return floats.quantize(x, name, **options).dequantize()


mxfp4 = partial(quantized, name="mxfp4")
from_bits = partial(scaled, scale=scale_from_bits, code=e2m1_by_thresholds)
sound("mxfp4 from bits and thresholds", BOTH, scaled, from_bits, X)
sound("mxfp4 by reciprocal", BOTH, scaled, partial(scaled, divide=by_reciprocal), X)
sound("mxfp4 against floats.quantize", BOTH, mxfp4, from_bits, X)
ties_away = partial(scaled, code=partial(e2m1, rounding=away))
faulty("biased_rounding", "mxfp4 with ties away", BF16, scaled, ties_away, X)
faulty("biased_rounding", "mxfp4 with ties away, against floats.quantize", F16, mxfp4, ties_away, X)
truncating = partial(scaled, code=partial(e2m1, rounding=torch.trunc))
faulty("biased_rounding", "mxfp4 that truncates", BF16, scaled, truncating, X)
for name, rounding in (("up", torch.ceil), ("to nearest", torch.round)):
    other = partial(scaled, scale=partial(floor_scale, rounding=rounding))
    faulty("logic", f"mxfp4 with its exponent rounded {name}", BF16, scaled, other, X)
rceil = partial(scaled, scale=lambda largest: floor_scale(largest / 6, 0, torch.ceil))
faulty("logic", "mxfp4 by rceil for floor", BF16, mxfp4, rceil, X)
sound("mxfp4 by rceil", BOTH, partial(mxfp4, scale_rounding="rceil"), rceil, X)
too_high = partial(scaled, scale=partial(floor_scale, below=1))
faulty("logic", "mxfp4 with its scale one binade high", BF16, scaled, too_high, X)
for size in (16, 64):
    faulty("logic", f"mxfp4 in blocks of {size}", BF16, mxfp4, partial(scaled, size=size), X)
signed = partial(scaled, largest=lambda x: x.amax(-1, keepdim=True).abs())
faulty("logic", "mxfp4 scaled by the signed maximum", BF16, scaled, signed, X)
unclamped = partial(scaled, code=partial(e2m1, largest=8))
faulty("logic", "mxfp4 that does not saturate", BF16, scaled, unclamped, X)
late = partial(scaled, code=lambda x: e2m1(x.bfloat16().float()))
faulty("precision_leak", "mxfp4 through bfloat16", F32, scaled, late, X)

mxfp8 = partial(scaled, scale=partial(floor_scale, below=8), code=e4m3)
by_hand = partial(scaled, scale=partial(scale_from_bits, below=8), code=e4m3_by_hand)
sound("mxfp8 by hand", BOTH, mxfp8, by_hand, X)
faulty(
    "logic",
    "mxfp8 saturated at 240",
    BF16,
    mxfp8,
    partial(mxfp8, code=partial(e4m3, largest=240)),
    X,
)


# NVFP4


def nvfp4(
    x: Tensor, size: int = 16, scale: Change = e4m3, code: Change = e2m1, inverted: bool = False
) -> Tensor:
    parts = blocks(x, size)
    if inverted:
        inverse = 448 * 6 / parts.abs().amax()
        scales = scale(top(parts) * (1 / 6) * inverse)
        return (code(parts * (inverse / scales)) * (scales / inverse)).flatten(-2).to(x.dtype)
    outer = parts.abs().amax() / (448 * 6)
    scales = scale(top(parts) / 6 / outer) * outer
    return (code(parts / scales) * scales).flatten(-2).to(x.dtype)


sound("nvfp4 with an inverted tensor scale", BOTH, nvfp4, partial(nvfp4, inverted=True), X)
sound(
    "nvfp4 against floats.quantize",
    BOTH,
    partial(quantized, name="nvfp4"),
    partial(nvfp4, inverted=True),
    X,
)
faulty(
    "precision_leak",
    "nvfp4 with e5m2 scales",
    BOTH,
    nvfp4,
    partial(nvfp4, scale=lambda s: s.to(E5M2).float()),
    X,
)
faulty("logic", "nvfp4 with unrounded scales", BF16, nvfp4, partial(nvfp4, scale=same), X)
faulty(
    "biased_rounding",
    "nvfp4 with truncated scales",
    BF16,
    nvfp4,
    partial(nvfp4, scale=partial(e4m3_by_hand, rounding=torch.trunc)),
    X,
)
faulty("logic", "nvfp4 in blocks of 32", BF16, nvfp4, partial(nvfp4, size=32), X)


# Float8 and int8 with a scale for each group or row


def float8_scale(largest: Tensor, reach: float = 448) -> Tensor:
    return largest.clamp(min=1e-4) / reach


grouped = partial(scaled, size=128, scale=float8_scale, code=e4m3)
sound("float8 groups by reciprocal", BOTH, grouped, partial(grouped, divide=by_reciprocal), X)
times = partial(grouped, scale=lambda largest: largest * (1 / 448), code=e4m3_by_hand)
sound(
    "float8 groups against floats.quantize",
    BOTH,
    partial(quantized, name="float8_group128"),
    times,
    X,
)
faulty("logic", "float8 groups not quantized at all", BOTH, grouped, torch.clone, X)
faulty(
    "logic",
    "float8 groups scaled to 240",
    BF16,
    grouped,
    partial(grouped, scale=partial(float8_scale, reach=240)),
    X,
)
narrow = partial(grouped, scale=lambda largest: float8_scale(largest).bfloat16().float())
faulty("precision_leak", "float8 groups with bfloat16 scales", F32, grouped, narrow, X)
faulty(
    "precision_leak",
    "float8 groups through float16",
    F32,
    grouped,
    partial(grouped, code=lambda x: e4m3(x.half().float())),
    X,
)


def codes_and_scales(
    x: Tensor, divide: Function = torch.div, step: Change = same
) -> tuple[Tensor, Tensor]:
    parts = blocks(x, 128)
    scales = float8_scale(top(parts))
    return step(divide(parts, scales)).clamp(-448, 448).to(E4M3).flatten(-2), scales.squeeze(-1)


sound(
    "float8 codes by reciprocal",
    BOTH,
    codes_and_scales,
    partial(codes_and_scales, divide=by_reciprocal),
    X,
)
faulty(
    "precision_leak",
    "float8 codes through bfloat16",
    F32,
    codes_and_scales,
    partial(codes_and_scales, step=Tensor.bfloat16),
    X,
)


def int8(
    x: Tensor, divide: Function = torch.div, rounding: Change = torch.round, reach: float = 127
) -> Tensor:
    scales = top(x.float()) / reach
    return rounding(divide(x.float(), scales)).clamp(-128, 127).to(torch.int8)


sound("int8 rows by reciprocal", BOTH, int8, partial(int8, divide=by_reciprocal), X)
faulty(
    "biased_rounding", "int8 rows that truncate", BF16, int8, partial(int8, rounding=torch.trunc), X
)
faulty("logic", "int8 rows scaled to 127.5", BF16, int8, partial(int8, reach=127.5), X)


# Int4 with a zero point, and packed weights


def affine(
    x: Tensor, divide: Function = torch.div, zero: Change = torch.round, size: int = 32
) -> Tensor:
    parts = blocks(x, size)
    low, high = parts.amin(-1, keepdim=True), parts.amax(-1, keepdim=True)
    scales = (high - low) / 15
    zeros = zero(divide(-low, scales))
    codes = (divide(parts, scales).round() + zeros).clamp(0, 15)
    return ((codes - zeros) * scales).flatten(-2).to(x.dtype)


sound("int4 groups by reciprocal", BOTH, affine, partial(affine, divide=by_reciprocal), X)
faulty(
    "biased_rounding",
    "int4 with its zero point rounded down",
    BF16,
    affine,
    partial(affine, zero=torch.floor),
    X,
)
faulty("logic", "int4 in groups of 64", BF16, affine, partial(affine, size=64), X)


def packed(x: Tensor, order: tuple[int, int] = (0, 1), divide: Function = torch.div) -> Tensor:
    codes = (divide(x.float(), top(x.float()) / 7).round() + 8).to(torch.uint8)
    return codes[:, order[0] :: 2] | codes[:, order[1] :: 2] << 4


sound("packed int4 by reciprocal", BOTH, packed, partial(packed, divide=by_reciprocal), X)
faulty("logic", "int4 packed high nibble first", BF16, packed, partial(packed, order=(1, 0)), X)


def unpacked(weights: Tensor, swap: bool = False) -> Tensor:
    nibbles = [weights & 15, weights >> 4]
    return torch.stack(nibbles[:: -1 if swap else 1], -1).flatten(-2).float()


def int4_linear(
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    swap: bool = False,
    zero: int = 8,
    shift: int = 0,
    dtype: torch.dtype = F32,
) -> Tensor:
    codes = blocks(unpacked(weights, swap) - zero, 32)
    w = (codes * scales.float().roll(shift, -1)[..., None]).flatten(-2).to(dtype).float()
    return (x.float() @ w.T).to(x.dtype)


def int4_reference(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    w = (blocks(unpacked(weights) - 8, 32) * scales.float()[..., None]).flatten(-2)
    return (x.float() @ w.T).to(x.dtype)


def nibbles(generator: torch.Generator, _: torch.dtype) -> Tensor:
    return torch.randint(256, (48, 128), generator=generator, dtype=torch.uint8)


INT4 = normal(16, 256), nibbles, normal(48, 8, mean=0.02, std=0.004)
sound(
    "int4 product with weights in bfloat16",
    BF16,
    int4_reference,
    partial(int4_linear, dtype=BF16),
    *INT4,
)
faulty(
    "logic",
    "int4 product with its nibbles swapped",
    BF16,
    int4_reference,
    partial(int4_linear, swap=True),
    *INT4,
)
faulty(
    "logic",
    "int4 product with a zero point of 7",
    BF16,
    int4_reference,
    partial(int4_linear, zero=7),
    *INT4,
)
faulty(
    "logic",
    "int4 product with the next group's scale",
    BF16,
    int4_reference,
    partial(int4_linear, shift=1),
    *INT4,
)


# Products of float8 data


def codes(*shape: int) -> Function:
    return then(normal(*shape, std=100), lambda x: e4m3(x.float()).to(E4M3))


def scales(*shape: int) -> Function:
    return lambda generator, _: 0.01 + 0.01 * torch.rand(shape, generator=generator)


ROWWISE = codes(32, 512), codes(48, 512), scales(32, 1), scales(48, 1)


def dequantized(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    return ((a.float() * of_a) @ (b.float() * of_b).T).bfloat16()


def scaled_after(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, product: Function = torch.mm
) -> Tensor:
    return (product(a.float(), b.float().T) * of_a * of_b.T).bfloat16()


def scaled_mm(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b.T, of_a, of_b.T.contiguous(), out_dtype=BF16)


def in_bfloat16(a: Tensor, b: Tensor) -> Tensor:
    total = torch.zeros((), dtype=BF16)
    for left, right in zip(a.split(32, 1), b.split(32), strict=True):
        total = (total + left @ right).bfloat16()
    return total.float()


sound("float8 product scaled afterwards", BF16, dequantized, scaled_after, *ROWWISE)
sound("torch._scaled_mm against a dequantized product", BF16, dequantized, scaled_mm, *ROWWISE)
sound("float8 product against torch._scaled_mm", BF16, scaled_mm, scaled_after, *ROWWISE)
faulty(
    "narrow_accumulator",
    "float8 product summed in bfloat16",
    BF16,
    scaled_mm,
    partial(scaled_after, product=in_bfloat16),
    *ROWWISE,
)
faulty(
    "narrow_accumulator",
    "float8 product with fast accumulation",
    BF16,
    dequantized,
    lambda a, b, s, t: (HOPPER["float8-fast"].product(a, b.T) * s * t.T).bfloat16(),
    codes(16, 8192),
    codes(16, 8192),
    scales(16, 1),
    scales(16, 1),
)
faulty(
    "logic",
    "float8 product with a scale 3% off",
    BF16,
    scaled_mm,
    lambda a, b, s, t: scaled_after(a, b, s * 1.03, t),
    *ROWWISE,
)
faulty(
    "logic",
    "float8 product with the first row's scale for all",
    BF16,
    dequantized,
    lambda a, b, s, t: scaled_after(a, b, s[:1], t),
    *ROWWISE,
)
faulty(
    "tail",
    "float8 product without its last 32 terms",
    BF16,
    scaled_mm,
    lambda a, b, s, t: scaled_after(a[:, :-32], b[:, :-32], s, t),
    *ROWWISE,
)


def block_scaled(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    left, right = ((blocks(x, 128) * s[..., None]).flatten(-2) for x, s in ((a, of_a), (b, of_b)))
    return (left @ right.T).bfloat16()


def block_by_block(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, change: Change = same
) -> Tensor:
    parts = zip(a.split(128, 1), b.split(128, 1), change(of_a).T, of_b.T, strict=True)
    return sum(x.float() @ y.float().T * s[:, None] * t for x, y, s, t in parts).bfloat16()


BLOCKWISE = codes(32, 512), codes(48, 512), scales(32, 4), scales(48, 4)
sound("block-scaled product, block by block", BF16, block_scaled, block_by_block, *BLOCKWISE)
faulty(
    "logic",
    "block scales read in column-major order",
    BF16,
    block_scaled,
    partial(block_by_block, change=lambda s: s.T.reshape(s.shape)),
    *BLOCKWISE,
)
faulty(
    "logic",
    "block scales raised to powers of two",
    BF16,
    block_scaled,
    partial(block_by_block, change=lambda s: s.log2().ceil().exp2()),
    *BLOCKWISE,
)


def quantized_linear(
    x: Tensor, w: Tensor, of_x: Change = grouped, of_w: Change = grouped
) -> Tensor:
    return (of_x(x.float()) @ of_w(w.float()).T).to(x.dtype)


def on_codes(x: Tensor, w: Tensor) -> Tensor:
    (a, of_a), (b, of_b) = (codes_and_scales(t, by_reciprocal) for t in (x, w))
    parts = zip(a.split(128, 1), b.split(128, 1), of_a.T, of_b.T, strict=True)
    return sum(p.float() @ q.float().T * s[:, None] * t for p, q, s, t in parts).to(x.dtype)


LINEAR = X, normal(48, 256, std=0.05)
sound("float8 linear layer on its codes", BOTH, quantized_linear, on_codes, *LINEAR)
faulty(
    "logic",
    "float8 linear layer with unquantized activations",
    BOTH,
    quantized_linear,
    partial(quantized_linear, of_x=same),
    *LINEAR,
)
fp4_linear = partial(quantized_linear, of_x=scaled, of_w=scaled)
sound(
    "mxfp4 linear layer",
    BOTH,
    fp4_linear,
    partial(quantized_linear, of_x=from_bits, of_w=from_bits),
    *LINEAR,
)
faulty(
    "biased_rounding",
    "mxfp4 linear layer with ties away",
    BF16,
    fp4_linear,
    partial(quantized_linear, of_x=ties_away, of_w=ties_away),
    *LINEAR,
)


def runs_row_scales() -> bool:
    """Some CPUs and releases of torch take only one scale for a tensor."""
    ones = torch.ones(16, 16)
    try:
        scaled_mm(ones.to(E4M3), ones.to(E4M3), *torch.ones(2, 16, 1))
    except RuntimeError:
        return False
    return True


if not runs_row_scales():
    KERNELS[:] = [kernel for kernel in KERNELS if scaled_mm not in (kernel.fn, kernel.kernel)]
