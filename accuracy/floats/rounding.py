"""The unit in the last place, and rounding to a format in a single step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from accuracy.floats.formats import Format, format_of
from accuracy.processwide import gradual_underflow

_EXPONENT_BITS = 0x7FF << 52


@gradual_underflow()
def ulp(value: Tensor, dtype: Format | torch.dtype | str) -> Tensor:
    """`2^(max(floor(log2 |value|), emin) − p + 1)` as float64; inf for NaN and infinities.

    >>> ulp(torch.tensor([1.0, 0.0]), torch.float16).log2().tolist()
    [-10.0, -24.0]
    """
    fmt = format_of(dtype)
    binade = (value.double().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp(min=fmt.smallest_normal) * fmt.epsilon


@gradual_underflow()
def round_to_format(
    value: Tensor, dtype: Format | torch.dtype | str, residual: Tensor | None = None
) -> Tensor:
    """`value + residual` rounded to nearest, ties to even, and returned as float64.

    `residual` is what float64 could not hold of the number, so only its sign matters: it
    breaks ties. Overflow gives an infinity, or NaN in a format that has none.
    """
    fmt = format_of(dtype)
    value = value.double()
    if fmt.bits == 64:
        return value
    gap = ulp(value, fmt)
    steps = value / gap  # exact, since the gap is a power of two
    nearest = steps.round()
    if residual is not None:
        tied = ((steps - nearest).abs() == 0.5) & (residual != 0)
        nearest = torch.where(tied, steps + residual.sign() / 2, nearest).copysign(value)
    rounded = torch.where(value.isfinite(), nearest * gap, value)
    beyond = math.inf if fmt.has_infinity else math.nan
    return torch.where(rounded.abs() > fmt.largest, rounded * beyond, rounded)


@gradual_underflow()
def round_to(
    value: Tensor, dtype: Format | torch.dtype | str, residual: Tensor | None = None
) -> Tensor:
    """Like `round_to_format`, in the format's own dtype.

    torch's cast from float64 to a half format goes through float32 and so rounds twice:

    >>> x = torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float64)
    >>> round_to(x, torch.float16).item()
    1.0009765625
    """
    return round_to_format(value, dtype, residual).to(format_of(dtype).dtype)
