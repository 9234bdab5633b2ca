"""`round` as one torch operator, so that a recorder or a compiler sees a single step."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats.formats import FLOAT32, Format, Specials
from accuracy.floats.names import element_format
from accuracy.floats.rounding import Mode, finite_range, keeping_subnormals, round_to_format
from accuracy.kernels import has_compiler

_LIBRARY = torch.library.Library("accuracy", "FRAGMENT")
_LIBRARY.define(
    "round(Tensor self, Tensor? scale, Tensor? offset, str name, int precision, int min_exponent, "
    "float largest, str specials, str mode, bool saturate, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ROUND = torch.ops.accuracy.round.default
_CODED = (torch.float4_e2m1fn_x2, torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
_MODES = tuple(mode.value for mode in Mode)
# Below this many elements a CPU takes a millisecond in plain torch, and a second to load numba.
_LEAST_TO_FUSE = 2**15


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
    offset: Tensor | None = None,
) -> Tensor:
    """`(x − offset) / scale` in float64, rounded to the format, in a `dtype` that holds it.

    `offset` has the shape of `scale`.
    The quotient of two float32 numbers is never so near a value or a midpoint of a format of up
    to 24 bits that float64 would move it there, so the result is that of exact division.
    """
    fields = fmt.name, fmt.precision, fmt.min_exponent, fmt.largest, fmt.specials.value
    return ROUND(x, scale, offset, *fields, str(mode), saturate, dtype)


def real_tensor(x: Any) -> Tensor:
    """A tensor of real numbers, from one or from Python's or NumPy's numbers."""
    if not isinstance(x, Tensor):
        try:
            x = torch.as_tensor(x, dtype=None if hasattr(x, "dtype") else torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise AccuracyError(f"x must be a tensor of real numbers: {error}") from error
    if x.is_complex():
        raise AccuracyError("x is complex; pass torch.view_as_real(x)")
    if x.layout != torch.strided or x.dtype in _CODED:
        raise AccuracyError("x is sparse, quantized or packed; pass its values as a dense tensor")
    return x


@functools.cache
def format_from(
    name: str, precision: int, min_exponent: int, largest: float, specials: str
) -> Format:
    """The format that the operator's arguments spell out."""
    return Format(name, precision, min_exponent, largest, Specials(specials))


def plain(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, fmt: Format, mode: Mode, saturate: bool
) -> Tensor:
    """The operator in plain torch, as float64."""
    wide = x.double() if offset is None else x.double() - offset.double()
    wide = wide if scale is None else wide / scale.double()
    return round_to_format(wide.clamp(*finite_range(fmt)) if saturate else wide, fmt, mode=mode)


def fused(
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    fmt: Format,
    saturate: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`plain` for rounding to nearest. A row is as many elements in a run as share a scale."""
    scale = x.new_ones((), dtype=torch.float64) if scale is None else scale
    sizes = [1] * (x.ndim - scale.ndim) + [*scale.shape]
    split = max((dim + 1 for dim, size in enumerate(sizes) if size > 1), default=0)
    scales, offsets = (
        part
        if part is None
        else part.reshape(sizes[:split]).expand(x.shape[:split]).flatten().detach().contiguous()
        for part in (scale, offset)
    )
    beyond = fmt.largest if saturate else fmt.overflow
    zero = 0.0 if fmt.specials == Specials.UNSIGNED_ZERO else -0.0
    shape = fmt.smallest_normal, fmt.epsilon * 2.0**52, fmt.largest, beyond, zero
    result = x.new_empty(x.shape, dtype=dtype)
    kernels = importlib.import_module(f"accuracy.floats.fused_{x.device.type}")
    rows = x.detach().contiguous().view(x.shape[:split].numel(), -1)
    kernels.round_rows(rows, scales, offsets, shape, result)
    return result


def _can_fuse(x: Tensor, scale: Tensor | None, fmt: Format) -> bool:
    has_kernel = (x.is_cuda or x.numel() >= _LEAST_TO_FUSE) and has_compiler(x.device.type)
    suits = x.is_floating_point() and x.numel() > 0 and _shape(x, scale) == x.shape
    return has_kernel and suits and fmt.has_sign and FLOAT32.holds(fmt)


def _shape(x: Tensor, scale: Tensor | None) -> torch.Size:
    return x.shape if scale is None else torch.broadcast_tensors(x, scale)[0].shape


@keeping_subnormals
def _round(x: Tensor, scale: Tensor | None, offset: Tensor | None, *options: Any) -> Tensor:
    *fields, mode, saturate, dtype = options
    fmt = format_from(*fields)
    if mode == Mode.NEAREST and _can_fuse(x, scale, fmt):
        return fused(x, scale, offset, fmt, saturate, dtype)
    result = plain(x, scale, offset, fmt, Mode(mode), saturate)
    return result.to(dtype, copy=result is x).contiguous()


def _shape_only(x: Tensor, scale: Tensor | None, *options: Any) -> Tensor:
    return x.new_empty(_shape(x, scale), dtype=options[-1])


def _keep_scale(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _straight_through(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (scale,) = ctx.saved_tensors
    return gradient if scale is None else gradient / scale, *[None] * 10


_LIBRARY.impl("round", _round, "CompositeExplicitAutograd")
torch.library.register_fake(ROUND, _shape_only, lib=_LIBRARY)
torch.library.register_autograd(ROUND, _straight_through, setup_context=_keep_scale, lib=_LIBRARY)
