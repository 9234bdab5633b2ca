"""The values of a format in order.

A value's ordinal is its place on the number line: +0 is 0, the smallest subnormal 1, and −0 is
−1, so that both zeros have a place and neighbours differ by one. Where there is no −0, that place
holds 0 again. A format with no sign starts at its least value.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats.formats import Format, Specials
from accuracy.floats.names import element_format
from accuracy.floats.rounding import ulp
from accuracy.processwide import gradual_underflow

_INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}
#: Enough for tf32, whose values take 4 MiB.
_MOST_BITS = 24


def has_signed_codes(fmt: Format) -> bool:
    """Whether a tensor's bits are a sign and a magnitude, and every pattern has a place."""
    return fmt.is_native and fmt.specials in (Specials.IEEE, Specials.NAN)


def _mirror_negatives(codes: Tensor, bits: int) -> Tensor:
    return codes ^ ((codes >> (bits - 1)) & (2 ** (bits - 1) - 1))


@gradual_underflow()
def to_ordinal(values: Tensor, dtype: Format | torch.dtype | str | None = None) -> Tensor:
    """Each value's place in a format, by default its own, as int64. NaNs lie beyond the rest."""
    fmt = element_format(dtype or values.dtype)
    if has_signed_codes(fmt):
        return _mirror_negatives(values.to(fmt.dtype).view(_INTEGERS[fmt.bits]), fmt.bits).long()
    values = values.double()
    size = values.abs().nan_to_num(0, 0)
    gap = ulp(size, fmt)
    binades = torch.frexp(gap / fmt.smallest_subnormal).exponent.long() - 1
    codes = (binades << (fmt.precision - 1)) + (size / gap).long() - int(not fmt.has_sign)
    codes = codes.masked_fill(values.isinf(), fmt.last_code + 1)
    codes = codes.masked_fill(values.isnan(), fmt.last_code + 1 + fmt.has_infinity)
    one_nan = fmt.specials in (Specials.UNSIGNED_ZERO, Specials.POSITIVE)
    return torch.where(values.signbit() & ~(values.isnan() & one_nan), ~codes, codes)


@gradual_underflow()
def from_ordinal(ordinals: Tensor, dtype: Format | torch.dtype | str) -> Tensor:
    """The inverse of `to_ordinal`, in the dtype that stores the format."""
    fmt = element_format(dtype)
    if has_signed_codes(fmt):
        return _mirror_negatives(ordinals.to(_INTEGERS[fmt.bits]), fmt.bits).view(fmt.dtype)
    codes = torch.where(ordinals < 0, ~ordinals, ordinals).long()
    counted = codes + int(not fmt.has_sign)
    binades = ((counted >> (fmt.precision - 1)) - 1).clamp(min=0)
    normal = ((binades + fmt.min_exponent + 1023).clamp(max=2046) << 52).view(torch.float64)
    size = (counted - (binades << (fmt.precision - 1))) * (normal * fmt.epsilon)
    size = size.masked_fill(codes > fmt.last_code, math.inf)
    size = size.masked_fill(codes > fmt.last_code + fmt.has_infinity, math.nan)
    return torch.where(ordinals < 0, -size, size).to(fmt.storage)


def all_values(dtype: Format | torch.dtype | str) -> Tensor:
    """Every finite value in increasing order, with both zeros if there are two.

    >>> len(all_values(torch.bfloat16))
    65280
    """
    fmt = element_format(dtype)
    if fmt.bits > _MOST_BITS:
        raise AccuracyError(f"{fmt.name} has too many values to hold at once; sweep it instead")
    ordinals = torch.arange(-fmt.last_code - 1 if fmt.has_sign else 0, fmt.last_code + 1)
    if fmt.specials == Specials.UNSIGNED_ZERO:
        ordinals = ordinals[ordinals != -1]
    return from_ordinal(ordinals, fmt)


@gradual_underflow()
def values(format: Format | torch.dtype | str) -> Tensor:
    """Every finite value of an element format, ascending, as float64. Zero is there once.

    >>> values("float4_e2m1")[7:].tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    """
    found = all_values(format).double()
    return found[(found != 0) | ~found.signbit()]
