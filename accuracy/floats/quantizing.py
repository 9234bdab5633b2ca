"""Quantizing to a block format, from `round` and ordinary operators, so that it can be recorded."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.floats.blocks import BlockFormat
from accuracy.floats.formats import FLOAT32, Format, Specials
from accuracy.floats.names import dtype_name, format_of
from accuracy.floats.operator import real_tensor, round_quotient

_SCALE_ROUNDINGS = ("floor", "ceil", "even", "rceil")


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A tensor in a format. Its parts are values, not bit codes, in float32 if that holds them.

    - `elements` has the tensor's shape.
    - `scales` has as many dimensions, and one entry for each block. So has `offsets`.
    - `tensor_scale` is the second scale of a format such as NVFP4.
    - `block` is a block's size in each dimension, and `dtype` is the tensor's.
    """

    elements: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    offsets: Tensor | None
    format: Format | BlockFormat
    block: tuple[int, ...]
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        """`elements · scales · tensor_scale + offsets`, in the tensor's shape and dtype."""
        blocks = _Blocks(self.elements.shape, self.block)
        values = blocks.split(self.elements) * blocks.spread(self.scales)
        if self.tensor_scale is not None:
            values = values * self.tensor_scale
        if self.offsets is not None:
            values = values + blocks.spread(self.offsets)
        return blocks.join(values).to(self.dtype)

    @property
    def bits(self) -> float:
        """What an element takes to store, with its share of the scales."""
        fmt = self.format
        if isinstance(fmt, Format):
            return float(fmt.bits)
        shared = self.scales.numel() * fmt.scale.bits * (1 + fmt.affine)
        shared += fmt.tensor_scale.bits if fmt.tensor_scale else 0
        return fmt.element.bits + shared / max(self.elements.numel(), 1)

    def __repr__(self) -> str:
        tensor = f"{dtype_name(self.dtype)}{list(self.elements.shape)}"
        return f"Quantized({tensor} as {self.format.name}, scales {list(self.scales.shape)})"


internals.register_record(Quantized, constants=["format", "block", "dtype"])


def quantize(
    x: Tensor,
    format: Format | BlockFormat | torch.dtype | str,
    dim: int = -1,
    scale_rounding: str = "floor",
) -> Quantized:
    """`x` in a format, with the scales that its largest magnitudes give.

    Blocks run along `dim`, and a tile's end there. Where a block does not divide a size, the last
    one is shorter. Each element is divided exactly, rounded to nearest even, and saturated. An
    element format has the one scale 1.

    A scale that is a power of two follows `scale_rounding`. For a block's largest magnitude m,
    and the element's largest value L = f · 2ᵉ with 1 ≤ f < 2, it is:

    - "floor": m / 2ᵉ rounded down, as the MX specification has it. Elements may clip;
    - "even": the same, once m is rounded to the element's precision;
    - "rceil": m / L rounded up, the least scale with which nothing clips;
    - "ceil": m / 2ᵉ rounded up.

    Any other scale is m / L rounded to nearest. No scale is zero.

    >>> q = quantize(torch.tensor([0.1, -0.4, 0.9, 1.5]), "mxfp4")
    >>> q.scales.tolist(), q.elements.tolist(), q.dequantize().tolist()
    ([0.25], [0.5, -1.5, 4.0, 6.0], [0.125, -0.375, 1.0, 1.5])
    """
    fmt, x = format_of(format), real_tensor(x)
    _check(x, fmt, scale_rounding)
    parts = [fmt] if isinstance(fmt, Format) else [fmt.element, fmt.scale, fmt.tensor_scale]
    narrow = x.itemsize <= 4 and all(FLOAT32.holds(part) for part in parts if part)
    dtype, original = torch.float32 if narrow else torch.float64, x.dtype
    blocks = _Blocks(x.shape, _block_of(x.shape, fmt, dim))
    x = x.float() if x.itemsize == 1 else x
    if isinstance(fmt, Format):
        elements, one = round_quotient(x, None, fmt, dtype=dtype), x.new_ones([1] * x.ndim)
        return Quantized(elements, one.to(dtype), None, None, fmt, blocks.block, original)
    x, outer, offsets = blocks.split(x), None, None
    if fmt.affine:
        scales, offsets, elements = _affine(x, blocks, fmt, dtype)
        offsets = offsets.reshape(blocks.counts)
    else:
        sizes = blocks.reduce(torch.amax, x.detach().abs())
        if fmt.tensor_scale:
            reach = _number(fmt.element.largest * fmt.scale.largest, x)
            largest = sizes.amax() if x.numel() else sizes.new_zeros(())
            outer = _nearest_scale(largest, reach, fmt.tensor_scale, dtype)
        scales = _scales(sizes, outer, fmt, scale_rounding, dtype)
        divisors = scales if outer is None else scales.double() * outer  # exact
        elements = round_quotient(x, divisors, fmt.element, dtype=dtype)
    scales = scales.reshape(blocks.counts)
    return Quantized(blocks.join(elements), scales, outer, offsets, fmt, blocks.block, original)


def _check(x: Tensor, fmt: Format | BlockFormat, scale_rounding: str) -> None:
    if not x.is_floating_point():
        raise AccuracyError(f"x must hold floats, not {dtype_name(x.dtype)}; pass x.float()")
    if scale_rounding not in _SCALE_ROUNDINGS:
        raise AccuracyError(
            f"scale_rounding must be one of {', '.join(_SCALE_ROUNDINGS)}, not {scale_rounding!r}"
        )
    if scale_rounding != "floor" and (isinstance(fmt, Format) or fmt.scale.precision > 1):
        raise AccuracyError(
            f"scale_rounding is for scales that are powers of two, and {fmt.name} has none"
        )


def _block_of(shape: torch.Size, fmt: Format | BlockFormat, dim: int) -> tuple[int, ...]:
    ndim, sizes = len(shape), () if isinstance(fmt, Format) else fmt.block
    if not (isinstance(dim, int) and -max(ndim, 1) <= dim < max(ndim, 1)):
        raise AccuracyError(f"dim must be a dimension of x, which has {ndim}, not {dim!r}")
    end = dim % ndim + 1 if ndim else 0
    if len(sizes) > end:
        raise AccuracyError(
            f"{fmt.name} has blocks of {len(sizes)} dimensions, which cannot end at dim={dim} "
            f"of the shape {tuple(shape)}"
        )
    block = [1] * (end - len(sizes)) + [*sizes] + [1] * (ndim - end) if sizes else [-1] * ndim
    return tuple(max(n, 1) if b == -1 or b > n else b for b, n in zip(block, shape, strict=True))


def _number(value: float, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=torch.float64, device=like.device)


def _nearest_scale(sizes: Tensor, reach: Tensor, fmt: Format, dtype: torch.dtype) -> Tensor:
    # GPU kernels flush float32's subnormals, so those are no scales.
    least = max(fmt.smallest_subnormal, torch.finfo(dtype).tiny)
    return round_quotient(sizes, reach, fmt, dtype=dtype).clamp(min=least)


def _scales(
    sizes: Tensor, outer: Tensor | None, fmt: BlockFormat, rounding: str, dtype: torch.dtype
) -> Tensor:
    element, scale = fmt.element, fmt.scale
    by_exponent = scale.precision == 1 and rounding != "rceil"
    reach = _number(2.0**element.max_exponent if by_exponent else element.largest, sizes)
    reach = reach if outer is None else reach * outer
    if scale.precision > 1:
        return _nearest_scale(sizes, reach, scale, dtype)
    mode = "up" if rounding in ("ceil", "rceil") else "down"
    scale = replace(scale, specials=Specials.POSITIVE) if scale.has_sign else scale
    if rounding == "even":
        finer = replace(scale, precision=element.precision, specials=Specials.NONE)
        sizes = round_quotient(sizes, reach, finer, dtype=dtype)
        return round_quotient(sizes, None, scale, mode, dtype=dtype)
    return round_quotient(sizes, reach, scale, mode, dtype=dtype)


def _affine(
    x: Tensor, blocks: _Blocks, fmt: BlockFormat, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Scales, offsets and elements, which run from −half to half − 1."""
    element, half = fmt.element, fmt.element.largest + 1
    low, high = (blocks.reduce(end, x.detach()).double() for end in (torch.amin, torch.amax))
    scales = _nearest_scale(high - low, _number(2 * half - 1, x), fmt.scale, dtype)
    offsets = round_quotient(low + half * scales.double(), None, fmt.scale, dtype=dtype)
    wider = Format(element.name, element.precision + 1, element.precision, half, Specials.NONE)
    elements = round_quotient(x, scales, wider, dtype=dtype, offset=offsets)
    return scales, offsets, elements.clamp_(max=half - 1)


@dataclass(frozen=True)
class _Blocks:
    """A view in which each dimension is two: the blocks, and the place in one."""

    shape: torch.Size
    block: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        return [math.ceil(n / size) for n, size in zip(self.shape, self.block, strict=True)]

    def split(self, x: Tensor) -> Tensor:
        """A short block is filled with its last element, which changes neither of its extremes."""
        for dim, (n, size) in enumerate(zip(self.shape, self.block, strict=True)):
            if n % size:
                filling = [size - n % size if d == dim else -1 for d in range(x.ndim)]
                x = torch.cat([x, x.narrow(dim, n - 1, 1).expand(filling)], dim)
        return x.reshape([n for pair in zip(self.counts, self.block, strict=True) for n in pair])

    def join(self, x: Tensor) -> Tensor:
        x = x.reshape([n * size for n, size in zip(self.counts, self.block, strict=True)])
        return x if x.shape == self.shape else x[tuple(map(slice, self.shape))].contiguous()

    def spread(self, scales: Tensor) -> Tensor:
        return scales.reshape([n for count in self.counts for n in (count, 1)])

    def reduce(self, extreme: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Over each block. The last dimension goes first, since memory runs along it."""
        for dim in reversed(range(len(self.block))):
            x = extreme(x, 2 * dim + 1, keepdim=True) if self.block[dim] > 1 else x
        return x
