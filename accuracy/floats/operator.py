"""`round` as one torch operator, so that a recorder or a compiler sees a single step."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats.formats import Format, Specials
from accuracy.floats.names import element_format
from accuracy.floats.rounding import Mode, finite_range, round_to_format
from accuracy.processwide import gradual_underflow

_LIBRARY = torch.library.Library("accuracy", "FRAGMENT")
_LIBRARY.define(
    "round(Tensor self, Tensor? scale, str name, int precision, int min_exponent, float largest, "
    "str specials, str mode, bool saturate, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ROUND = torch.ops.accuracy.round.default
_MODES = tuple(mode.value for mode in Mode)


def round(
    x: Tensor, format: Format | torch.dtype | str, mode: str = "nearest", saturate: bool = False
) -> Tensor:
    """Each element rounded once to an element format, as float64.

    `mode` is "nearest" (ties to even), "nearest_away", "toward_zero", "up" or "down". Overflow
    gives an infinity, or else NaN, or else the largest value, whichever the format has. With
    `saturate` it always gives the largest value. NaN stays NaN. Gradients pass as through a cast.

    >>> round(torch.tensor([0.25, 0.75, 2.5, 100.0]), "float4_e2m1").tolist()
    [0.0, 1.0, 2.0, 6.0]
    """
    if mode not in _MODES:
        raise AccuracyError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return round_quotient(real_tensor(x), None, element_format(format), mode, bool(saturate))


def round_quotient(
    x: Tensor,
    scale: Tensor | None,
    fmt: Format,
    mode: str = "nearest",
    saturate: bool = True,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """`x / scale`, divided in float64 and rounded to the format, in a `dtype` that holds it.

    The quotient of two float32 numbers is never so near a value or a midpoint of a format of up
    to 24 bits that float64 would move it there, so the result is that of exact division.
    """
    fields = fmt.name, fmt.precision, fmt.min_exponent, fmt.largest, fmt.specials.value
    return ROUND(x, scale, *fields, str(mode), saturate, dtype)


def real_tensor(x: Any) -> Tensor:
    """A tensor of real numbers, from one or from Python's or NumPy's numbers."""
    if not isinstance(x, Tensor):
        try:
            x = torch.as_tensor(x, dtype=None if hasattr(x, "dtype") else torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise AccuracyError(f"x must be a tensor of real numbers: {error}") from error
    if x.is_complex():
        raise AccuracyError("x is complex; pass torch.view_as_real(x)")
    if x.layout != torch.strided or x.is_quantized or x.dtype == torch.float4_e2m1fn_x2:
        raise AccuracyError("x is sparse, quantized or packed; pass its values as a dense tensor")
    return x


@functools.cache
def format_from(
    name: str, precision: int, min_exponent: int, largest: float, specials: str
) -> Format:
    """The format that the operator's arguments spell out."""
    return Format(name, precision, min_exponent, largest, Specials(specials))


def plain(x: Tensor, scale: Tensor | None, fmt: Format, mode: Mode, saturate: bool) -> Tensor:
    """The operator in plain torch, as float64."""
    wide = x.double() if scale is None else x.double() / scale.double()
    return round_to_format(wide.clamp(*finite_range(fmt)) if saturate else wide, fmt, mode=mode)


@gradual_underflow()
def _round(x: Tensor, scale: Tensor | None, *options: Any) -> Tensor:
    *fields, mode, saturate, dtype = options
    result = plain(x, scale, format_from(*fields), Mode(mode), saturate)
    return result.to(dtype, memory_format=torch.contiguous_format, copy=result is x).contiguous()


def _shape_only(x: Tensor, scale: Tensor | None, *options: Any) -> Tensor:
    shape = x.shape if scale is None else torch.broadcast_shapes(x.shape, scale.shape)
    return x.new_empty(shape, dtype=options[-1])


def _keep_scale(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _straight_through(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (scale,) = ctx.saved_tensors
    return gradient if scale is None else gradient / scale, *[None] * 9


_LIBRARY.impl("round", _round, "CompositeExplicitAutograd")
torch.library.register_fake(ROUND, _shape_only, lib=_LIBRARY)
torch.library.register_autograd(ROUND, _straight_through, setup_context=_keep_scale, lib=_LIBRARY)
