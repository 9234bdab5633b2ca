"""Casts, fake quantization, and operators that read a float's bits."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.floats import Mode, finite_range, format_of, round_to
from accuracy.floats.operator import ROUND, format_from
from accuracy.oracle.enclosures.functions import rounding_to
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, pointwise, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Discrete, Value


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """Whether this torch's cast gives the largest value in place of NaN, as later releases do."""
    fmt = format_of(dtype)
    return not fmt.has_infinity and torch.tensor(4 * fmt.largest).to(dtype).item() == fmt.largest


def _changes_nothing(target: torch.dtype, source: torch.dtype) -> bool:
    inexact = source.is_floating_point or source.is_complex
    return inexact and format_of(target).holds(format_of(source))


def cast(math: Math, x: Value, dtype: torch.dtype | None) -> Value:
    """The step's first operand as `dtype`, for a cast or an operator's `dtype` argument."""
    if dtype is None:
        return x
    if not (dtype.is_floating_point or dtype.is_complex):
        return math.lift(math.integer(x, dtype))
    x = x if dtype.is_complex else x.real
    if math.step.casts != "keep" or _changes_nothing(dtype, math.step.operands[0].dtype):
        return x
    fmt = format_of(dtype)
    rounding = rounding_to(fmt)
    if isinstance(x, Complex):
        return Complex(math.apply(rounding, x.real), math.apply(rounding, x.imag))
    if not fmt.has_sign:  # torch drops the sign, and takes zero to the least value
        x = math.maximum(abs(x), fmt.smallest_subnormal)
    return math.apply(rounding, math.clamp(x, *finite_range(fmt)) if _saturates(dtype) else x)


@pointwise(ROUND, traits=Trait.DECIDES)
def round_quotient(
    math: Math, x: Value, scale: Value | None, offset: Value | None, *options: Any
) -> Value:
    """`floats.round`, and each rounding of `floats.quantize`. `casts` has no say in them."""
    *fields, mode, saturate = options
    fmt = format_from(*fields)
    x = x if offset is None else math.stored(x - offset)
    x = x if scale is None else math.stored(x / scale)
    x = math.clamp(x, *finite_range(fmt)) if saturate else x
    return math.apply(rounding_to(fmt, Mode(mode)), x)


@pointwise(aten._to_copy, traits=Trait.CAST)
def to_copy(math: Math, x: Value) -> Value:
    target = math.step.outputs[0]
    return x if target.is_discrete else cast(math, x, target.dtype)


def _as_stored(math: Math, x: Value, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The tensor of `dtype` that holds these values, and a mask of those that it cannot hold."""
    if isinstance(x, Complex):
        (real, a), (imag, b) = (
            _as_stored(math, part, dtype.to_real()) for part in (x.real, x.imag)
        )
        return torch.complex(real, imag), a | b
    found = math.resolve(x)
    tensor = round_to(found.tensor, dtype)
    return tensor, found.doubt | ((tensor.double() != found.tensor) & ~found.tensor.isnan())


@rule(aten.view.dtype, aten.view_copy.dtype, traits=Trait.READS_BITS)
def view_bits(math: Math, x: Any, dtype: torch.dtype) -> Any:
    own = math.step.operands[0].dtype
    if isinstance(x, Discrete):
        return x.decided().contiguous().view(dtype)
    tensor, inexact = _as_stored(math, x, own)
    if own.itemsize == dtype.itemsize == 1 and not dtype.is_floating_point:
        # A float8 value has no bits of rounding error: it is a code, and at worst a doubtful one.
        found = math.resolve(x)
        if not (inexact & ~found.doubt).any():
            return Discrete(tensor.contiguous().view(dtype), found.unsure)
    if inexact.any():
        raise math.no_value("reads the bits of a rounded result, which a true value does not have")
    return tensor.contiguous().view(dtype)


@pointwise(aten.nextafter, traits=Trait.READS_BITS)
def nextafter(math: Math, x: Value, towards: Value) -> Value:
    tensor, inexact = _as_stored(math, x, math.step.dtype)
    up, down = (tensor.nextafter(torch.full_like(tensor, side * torch.inf)) for side in (1, -1))
    result = math.where(x < towards, up, math.where(x > towards, down, towards))
    return math.forget(math.where(math.isnan(x), x, result), inexact)


def _fake_quantize(
    math: Math, x: Value, scale: Value, zero: Value, low: int, high: int
) -> tuple[Value, Discrete]:
    level = math.round(x / scale) + zero
    return (math.clamp(level, low, high) - zero) * scale, (level >= low) & (level <= high)


@pointwise(aten.fake_quantize_per_tensor_affine_cachemask, traits=Trait.DECIDES)
def fake_quantize(math: Math, x: Value, scale: Value, zero: Value, low: int, high: int) -> Any:
    return _fake_quantize(math, x, scale, zero, low, high)


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, traits=Trait.DECIDES)
def fake_quantize_if_enabled(
    math: Math, x: Value, scale: Value, zero: Value, enabled: Tensor, low: int, high: int
) -> Any:
    if not enabled:
        return x, True
    return _fake_quantize(math, x, scale.reshape(), zero.reshape(), low, high)


@rule(aten.fake_quantize_per_channel_affine_cachemask, traits=Trait.DECIDES)
def fake_quantize_channels(
    math: Math, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Any:
    shape = [-1] + [1] * (x.ndim - 1 - axis % x.ndim)
    return _fake_quantize(math, x, scale.reshape(*shape), zero.reshape(*shape), low, high)
