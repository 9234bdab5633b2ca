"""Which of torch's dtypes is the wider, and the dtypes that values are widened to."""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.floats.names import format_of


def is_integer(dtype: torch.dtype) -> bool:
    """Booleans count too."""
    return not (dtype.is_floating_point or dtype.is_complex)


def _has_format(dtype: torch.dtype) -> bool:
    """Packed float4 has none: it is bytes, which cannot even be cast."""
    return not (is_integer(dtype) or dtype == torch.float4_e2m1fn_x2)


def narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast between real float dtypes may round or overflow, as it does both ways
    between float16 and bfloat16."""
    floats = source.is_floating_point and target.is_floating_point
    return floats and not format_of(target).holds(format_of(source))


def is_wider(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether one float dtype holds every value of another, and more. Integers, and dtypes of
    different kinds, go by their sizes.

    >>> is_wider(torch.float32, torch.bfloat16), is_wider(torch.float16, torch.bfloat16)
    (True, False)
    """
    if not (_has_format(dtype) and _has_format(other)) or dtype.is_complex != other.is_complex:
        return dtype.itemsize > other.itemsize
    return dtype != other and format_of(dtype).holds(format_of(other))


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is a real dtype that is computed with in float32."""
    return dtype.is_floating_point and is_wider(torch.float32, dtype)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if is_narrow(dtype) else dtype


def double_of(dtype: torch.dtype) -> torch.dtype:
    """float64 or complex128. Integers stay as they are."""
    if not _has_format(dtype):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


def as_double(x: Tensor) -> Tensor:
    """In float64 or complex128, integers too."""
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def is_finite(x: Tensor) -> bool:
    """Whether every element is, in any dtype and layout."""
    if not (_has_format(x.dtype) and x.numel()):
        return True
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    # float8 has no reductions. The extremes take no memory, and are NaN if any element is.
    ends = (x.float() if x.itemsize == 1 else x).aminmax()
    return bool(torch.stack(ends).isfinite().all())
