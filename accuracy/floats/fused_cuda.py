# mypy: disable-error-code="no-untyped-def"
"""`operator.plain` for rounding to nearest, as one Triton kernel."""

# Triton reads a kernel's annotations as types of its own.
# ruff: noqa: ANN001, ANN202

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_STRIP = tl.constexpr(1024)
_EXPONENT, _SIGN = tl.constexpr(0x7FF << 52), tl.constexpr(-(2**63))


def round_rows(
    x: Tensor, scales: Tensor, offsets: Tensor | None, shape: tuple[float, ...], result: Tensor
) -> None:
    """Each row of `x`, less its offset and over its scale, rounded into `result`."""
    x = x.float() if x.itemsize == 1 else x
    constants = _constants(tuple(map(float.hex, shape)), x.device)
    with torch.cuda.device_of(x):
        grid = (triton.cdiv(x.numel(), _STRIP.value),)
        _round[grid](
            x, scales, offsets, constants, result, x.numel(), x.shape[1], x.numel() >= 2**30
        )


@functools.cache
def _constants(shape: tuple[str, ...], device: torch.device) -> Tensor:
    """In memory, because Triton passes a Python float as float32. As text, 0 is not −0."""
    return torch.tensor([*map(float.fromhex, shape)], dtype=torch.float64, device=device)


@triton.jit
def _round(x, scales, offsets, constants, result, count, width, huge: tl.constexpr):
    smallest_normal, lift = tl.load(constants), tl.load(constants + 1)
    largest, beyond, zero = tl.load(constants + 2), tl.load(constants + 3), tl.load(constants + 4)
    strip = tl.program_id(0)
    if huge:
        strip = strip.to(tl.int64)
    i = strip * _STRIP + tl.arange(0, _STRIP)
    scale = tl.load(scales + i // width, i < count).to(tl.float64)
    number = tl.load(x + i, i < count).to(tl.float64)
    if offsets is not None:
        number -= tl.load(offsets + i // width, i < count).to(tl.float64)
    quotient = number / scale
    size = tl.where(tl.abs(quotient) > 4 * largest, 4 * largest, tl.abs(quotient))
    binade = (size.to(tl.int64, bitcast=True) & _EXPONENT).to(tl.float64, bitcast=True)
    large = tl.maximum(binade, smallest_normal) * lift
    size = (size + large) - large
    bits = tl.where(size > largest, beyond, size).to(tl.int64, bitcast=True)
    signed = bits | (quotient.to(tl.int64, bitcast=True) & _SIGN)
    tl.store(result + i, signed.to(tl.float64, bitcast=True) + zero, i < count)
