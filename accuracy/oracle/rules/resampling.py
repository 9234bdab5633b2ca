"""Interpolation, as weighted sums of neighbours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import labelled
from accuracy.oracle.rules.moves import adjoint, take_from
from accuracy.oracle.rules.table import aten, existing, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Value
from accuracy.oracle.rules.windows import Windows

_BY_PLANE = labelled("self: b c ... -> b c ...")
_NEAREST = [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)
]
Filter = Callable[[Math, Value], Value]


def _nearest_origins(math: Math, shape: Any, size: list[int], scales: Any) -> Tensor:
    """Which neighbour is nearest is ATen's choice, and it makes it in the working precision."""
    forward = getattr(aten, math.step.op.overloadpacket.__name__.removesuffix("_backward"))
    dtype = torch.promote_types(math.step.dtype, torch.float32)
    origin = torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape)
    for axis in range(2, len(shape)):
        line = [length if dim == axis else 1 for dim, length in enumerate(shape)]
        positions = torch.arange(shape[axis], dtype=dtype).reshape(line).expand(1, 1, *shape[2:])
        chosen = forward(positions.contiguous(), size, *scales)[0, 0].movedim(axis - 2, 0)
        origin = origin.index_select(axis, chosen.reshape(len(chosen), -1)[:, 0].long())
    return origin


@rule(*(getattr(aten, name).default for name in _NEAREST), traits=Trait.MOVES, axes=_BY_PLANE)
def nearest(math: Math, x: Value, size: list[int], *scales: Any) -> Value:
    return take_from(x, _nearest_origins(math, x.shape, size, scales))


@rule(*(getattr(aten, f"{name}_backward") for name in _NEAREST))
def nearest_backward(
    math: Math, gradient: Value, size: list[int], shape: list[int], *scales: Any
) -> Value:
    return adjoint(math, gradient, _nearest_origins(math, shape, size, scales), shape)


def tent(math: Math, offset: Value) -> Value:
    return math.maximum(1 - abs(offset), 0.0)


def cubic(a: float) -> Filter:
    """Keys' cubic convolution kernel."""

    def weight(math: Math, offset: Value) -> Value:
        t = abs(offset)
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a
        return math.where(t < 1, near, math.where(t < 2, far, 0.0))

    return weight


def _lanczos(math: Math, offset: Value) -> Value:
    angle = math.pi * offset
    return math.where(
        math.equal(offset, 0), 1.0, 3 * math.sin(angle) * math.sin(angle / 3) / (angle * angle)
    )


@dataclass(frozen=True)
class _Kernel:
    weight: Filter
    reach: int
    antialias: bool = False


_KERNELS = {
    **dict.fromkeys(
        ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _Kernel(tent, 1)
    ),
    "upsample_bicubic2d": _Kernel(cubic(-0.75), 2),
    "_upsample_bilinear2d_aa": _Kernel(tent, 1, antialias=True),
    "_upsample_bicubic2d_aa": _Kernel(cubic(-0.5), 2, antialias=True),
    "_upsample_lanczos2d_aa": _Kernel(_lanczos, 3, antialias=True),
}


def _taps(
    math: Math, size: int, outputs: int, align: bool, scale: float | None
) -> tuple[Windows, Value]:
    """Along one dimension, the neighbours of each output and their weights."""
    kernel = _KERNELS[math.step.op.overloadpacket.__name__.removesuffix("_backward")]
    if align:
        ratio = Fraction(size - 1, outputs - 1) if outputs > 1 else Fraction(0)
    else:
        ratio = 1 / Fraction(scale) if scale and scale > 0 else Fraction(size, outputs)
    if size == outputs and kernel.weight is tent:
        ratio = Fraction(1)
    shift = Fraction(0 if align and not kernel.antialias else 1, 2)
    stretch = max(ratio, Fraction(1)) if kernel.antialias else Fraction(1)
    centres, reach = [(i + shift) * ratio - shift for i in range(outputs)], kernel.reach * stretch
    # Neighbours strictly within reach, found in fractions, so that no decision is left to rounding.
    firsts = torch.tensor([floor(centre - reach) + 1 for centre in centres])[:, None]
    lasts = torch.tensor([ceil(centre + reach) - 1 for centre in centres])[:, None]
    positions = firsts + torch.arange(int((lasts - firsts).max()) + 1)
    used = positions <= lasts
    offsets = positions - (
        (math.lift(torch.arange(outputs)[:, None]) + float(shift)) * math.lift(ratio) - float(shift)
    )
    offsets = math.stored(offsets)
    if kernel.antialias:
        used &= (positions >= 0) & (positions < size)
        weights = math.where(used, kernel.weight(math, offsets / math.lift(stretch)), 0.0)
        weights = weights / math.sum(weights, -1, True)
    else:
        weights = math.where(used, kernel.weight(math, offsets), 0.0)
    return Windows.of([size], [positions.clamp(0, size - 1).where(used, -1)]), math.stored(weights)


@rule(*(op.default for op in existing(aten, *_KERNELS)), axes=_BY_PLANE)
def interpolate(math: Math, x: Value, size: list[int], align: bool, *scales: Any) -> Value:
    for axis in reversed(range(2, x.ndim)):
        windows, weights = _taps(math, x.shape[axis], size[axis - 2], align, scales[axis - 2])
        x = math.sum(windows.gather(math, x.movedim(axis, -1)) * weights, -1).movedim(-1, axis)
        x = math.stored(x) if axis > 2 else x
    return x


@rule(*existing(aten, *(f"{name}_backward" for name in _KERNELS)))
def interpolate_backward(
    math: Math, gradient: Value, size: list[int], shape: list[int], align: bool, *scales: Any
) -> Value:
    for axis in range(2, gradient.ndim):
        windows, weights = _taps(math, shape[axis], size[axis - 2], align, scales[axis - 2])
        terms = math.stored(gradient.movedim(axis, -1).unsqueeze(-1) * weights)
        gradient = windows.scatter(math, terms).movedim(-1, axis)
    return gradient
