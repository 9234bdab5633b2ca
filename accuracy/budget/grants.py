"""The errors that a `Numerics` allows, beyond those of any sound kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.budget.noisy import UNIFORM, Error, Noisy, finite, stored, with_twin
from accuracy.floats import TF32, BlockFormat, Format, format_of, quantize, ulp
from accuracy.floats.calibrated import Quantization
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Function

_SINGLE = format_of(torch.float32)
#: A documented bound counts as this many deviations, all of which may lean one way.
_BOUND = 4.0


def _ulps(count: Tensor | float, value: Tensor) -> Tensor:
    """CUDA counts them from the correctly rounded result."""
    return ulp(value, _SINGLE) * (count + 0.5)


def _of_logarithm(near_one: float, elsewhere: float) -> Callable[..., Tensor]:
    return lambda y, x: torch.where((x >= 0.5) & (x <= 2), 2.0**near_one, _ulps(elsewhere, y))


def _of_sine(within_pi: float) -> Callable[..., Tensor]:
    """No bound is documented beyond ±π, where the error grows like the argument."""
    return lambda y, x: (
        2.0**within_pi * (x.abs() / math.pi).clamp(min=1) * (1 + (x.abs() > math.pi))
    )


def _of_power(y: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    """It is exp2(exponent · log2(base))."""
    logarithm = base.abs().log2()
    carried = FAST[f.LOG2](logarithm, base.abs()) * exponent.abs()
    return (carried + _ulps(0, logarithm * exponent)) * y.abs() * math.log(2) + _ulps(2, y)


#: From the result and the arguments, the largest error of the GPU's float32 approximations, as
#: CUDA's programming guide gives it for the intrinsics and PTX's for `tanh.approx`.
FAST: dict[Function, Callable[..., Tensor]] = {
    f.EXP: lambda y, x: _ulps(2 + (1.173 * x.abs()).floor(), y),
    f.LOG: _of_logarithm(-21.41, 3),
    f.LOG2: _of_logarithm(-22, 2),
    f.LOG10: _of_logarithm(-23.8, 3.5),  # documented as (-24, 3), which an H200 exceeds by 9%
    f.SIN: _of_sine(-21.41),
    f.COS: _of_sine(-21.19),
    f.TANH: lambda y, x: y.abs() * 2.0**-11,
    f.DIVIDE: lambda y, a, b: _ulps(2, y) * ~f.is_power_of_two(b),
    f.SQRT: lambda y, x: y.abs() * 2.0**-23,
    f.POW: _of_power,
}
#: Triton has no other exponential, so on a GPU this needs no declaration.
USUAL_ON_A_GPU = (f.EXP,)


def approximation(function: Function, operands: Sequence[Tensor], value: Tensor) -> Error:
    bound = finite(FAST[function](value, *operands)) * value.isfinite()
    if function is f.POW and function.is_short:  # the fast log2 of a power of two is not exact
        bound = bound.masked_fill(function.is_short(*operands), 0)
    return Error.systematic(bound.copysign(value) / _BOUND)


def coarsened(x: Noisy, target: Any, dim: int = -1) -> Noisy:
    """After it may have been rounded to a format, with any blocks along `dim`."""
    if isinstance(target, Quantization):
        grid = target.grid_of(x.value)
        return x if grid is None else _on_a_grid(x, grid.scale, grid.round(x.twin))
    fmt = format_of(target)
    if isinstance(fmt, BlockFormat):
        return _in_blocks(x, fmt, dim)
    if fmt != TF32 or fmt.holds(x.grid):
        return stored(x, fmt)
    # Tensor cores ignore the low bits of an operand that nobody has rounded, as Triton's are.
    cut = finite(x.value.fmod(ulp(x.value, fmt)))
    return stored(x, fmt).plus(Error.systematic(-cut / 2))


def _in_blocks(x: Noisy, fmt: BlockFormat, dim: int) -> Noisy:
    """With the scales that the values give. A power of two may be too low, so that some clip."""
    if x.value.ndim < max(len(fmt.block), 1) or not x.value.numel():
        return x
    found = quantize(finite(x.value), fmt, dim if len(fmt.block) == 1 else -1)
    steps = replace(found, elements=ulp(found.elements, fmt.element), offsets=None).dequantize()
    twin = x.twin + (found.dequantize() - finite(x.value))
    return _on_a_grid(x, steps, twin)


def _on_a_grid(x: Noisy, gap: Tensor, twin: Tensor) -> Noisy:
    size = (gap * UNIFORM).minimum(finite(x.value).abs() + x.deviation)
    return with_twin(x.plus(Error(size)), twin, None)


def flushed(x: Noisy, fmt: Format) -> Noisy:
    """After its subnormal values may have become zeros."""
    lost = x.value.where(x.value.abs() < fmt.smallest_normal, 0)
    if not lost.any():
        return x
    twin = x.twin.where(x.twin.abs() >= fmt.smallest_normal, 0)
    return replace(x.plus(Error.systematic(-lost / 3)), twin=twin)


def relative_rounding(target: Any) -> float:
    """The deviation of a value that `coarsened` rounds, over the value."""
    fmt = format_of(target)
    return getattr(fmt, "element", fmt).epsilon * UNIFORM * (2 if fmt == TF32 else 1)
