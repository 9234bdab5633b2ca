"""The unit in the last place, and rounding to a format in a single step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from enum import StrEnum
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from accuracy.floats.formats import FLOAT64, Format, Specials
from accuracy.floats.names import element_format
from accuracy.processwide import gradual_underflow

_EXPONENT_BITS = 0x7FF << 52
F = TypeVar("F", bound=Callable[..., Any])


def keeping_subnormals(function: F) -> F:
    """`gradual_underflow`, unless the first argument is on a GPU: it costs as much as a kernel."""

    @functools.wraps(function)
    def run(value: Tensor, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if value.is_cuda else gradual_underflow():
            return function(value, *args, **kwargs)

    return cast(F, run)


class Mode(StrEnum):
    """Which neighbour a number goes to."""

    #: The nearer one, and from a tie the even one.
    NEAREST = "nearest"
    #: The nearer one, and from a tie the one farther from zero.
    NEAREST_AWAY = "nearest_away"
    TOWARD_ZERO = "toward_zero"
    UP = "up"
    DOWN = "down"


def _nearest_away(steps: Tensor) -> Tensor:
    whole = steps.trunc()
    return (whole + (2 * (steps - whole)).trunc()).copysign(steps)


_TO_WHOLE: dict[Mode, Callable[[Tensor], Tensor]] = {
    Mode.NEAREST: torch.round,
    Mode.NEAREST_AWAY: _nearest_away,
    Mode.TOWARD_ZERO: torch.trunc,
    Mode.UP: torch.ceil,
    Mode.DOWN: torch.floor,
}


@keeping_subnormals
def ulp(value: Tensor, dtype: Format | torch.dtype | str) -> Tensor:
    """`2^(max(floor(log2 |value|), emin) − p + 1)` as float64; inf for NaN and infinities.

    >>> ulp(torch.tensor([1.0, 0.0]), torch.float16).log2().tolist()
    [-10.0, -24.0]
    """
    fmt = element_format(dtype)
    binade = (value.double().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp(min=fmt.smallest_normal) * fmt.epsilon


@keeping_subnormals
def round_to_format(
    value: Tensor,
    dtype: Format | torch.dtype | str,
    residual: Tensor | None = None,
    *,
    mode: Mode = Mode.NEAREST,
) -> Tensor:
    """`value + residual` rounded once, and returned as float64.

    `residual` is what float64 could not hold of the number, so only its sign matters: it
    breaks the ties of rounding to nearest. Overflow gives `Format.overflow`, except that a
    finite number never overflows in a direction in which the mode does not round.
    """
    fmt = element_format(dtype)
    value = value.double()
    if fmt == FLOAT64:
        return value
    gap = ulp(value, fmt)
    steps = value / gap  # exact, since the gap is a power of two
    if fmt.smallest_subnormal > 1:  # unless it underflows
        steps = steps.where(steps != 0, value)
    whole = _TO_WHOLE[mode](steps)
    if residual is not None:
        tied = ((steps - whole).abs() == 0.5) & (residual != 0)
        whole = torch.where(tied, steps + residual.sign() / 2, whole).copysign(value)
    rounded = whole * gap
    if mode in (Mode.TOWARD_ZERO, Mode.DOWN):
        rounded = rounded.clamp(max=fmt.largest)
    if mode in (Mode.TOWARD_ZERO, Mode.UP):
        rounded = rounded.clamp(min=-fmt.largest)
    rounded = torch.where(value.isfinite(), rounded, value)
    rounded = torch.where(rounded.abs() > fmt.largest, rounded.sign() * fmt.overflow, rounded)
    if not fmt.has_sign:
        return rounded.clamp(min=fmt.smallest_subnormal).where(value > 0, math.nan)
    return rounded + 0.0 if fmt.specials == Specials.UNSIGNED_ZERO else rounded


@gradual_underflow()
def round_to(
    value: Tensor, dtype: Format | torch.dtype | str, residual: Tensor | None = None
) -> Tensor:
    """Like `round_to_format`, in the dtype that stores the format.

    torch's cast from float64 to a half format goes through float32 and so rounds twice:

    >>> x = torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float64)
    >>> round_to(x, torch.float16).item()
    1.0009765625
    """
    return round_to_format(value, dtype, residual).to(element_format(dtype).storage)


def finite_range(fmt: Format) -> tuple[float, float]:
    """The least and the greatest value, to which a saturating conversion clamps."""
    return -fmt.largest if fmt.has_sign else fmt.smallest_subnormal, fmt.largest
