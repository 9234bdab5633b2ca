"""Extreme values in the shape of a given tensor.

>>> VALUES["signed zeros"](torch.ones(3)).tolist()
[0.0, -0.0, 0.0]
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from accuracy.floats import FORMATS, Format, format_of, round_to

#: Makes a tensor like its argument, or None where the dtype has no such values.
Variant = Callable[[Tensor], Tensor | None]

_DTYPES = {fmt.dtype for fmt in FORMATS if fmt.has_sign} | {torch.complex64, torch.complex128}
_RUNGS = (1e-20, 1e-4, 1e2, 1e4, 1e10, 1e20)


def _variant(make: Callable[[Tensor, Format], Tensor | None]) -> Variant:
    """Lifts a function of flat float64 values. Integers and booleans stay valid by staying put."""

    def vary(tensor: Tensor) -> Tensor | None:
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or not tensor.numel():
            return None
        fmt = format_of(tensor.dtype)
        parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        values = make(parts.detach().cpu().double().flatten().clone(), fmt)
        if values is None or (values.isinf().any() and not fmt.has_infinity):
            return None
        values = round_to(values, fmt).reshape(parts.shape)
        values = torch.view_as_complex(values) if tensor.is_complex() else values
        return torch.empty_like(tensor).copy_(values)

    return vary


def _filled(value: float) -> Variant:
    return _variant(lambda x, fmt: x.fill_(value))


def _poisoned(value: float, last: bool = False) -> Variant:
    # A third of the way in lies in a vectorised loop's body, and the last element in its tail.
    def make(x: Tensor, fmt: Format) -> Tensor:
        x[-1 if last else len(x) // 3] = value
        return x

    return _variant(make)


def _alternating(x: Tensor) -> Tensor:
    return 1.0 - 2.0 * (torch.arange(len(x), dtype=torch.float64) % 2)


def _unit(x: Tensor) -> Tensor:
    """The values scaled into [-1, 1], or ones if they have no scale."""
    x = x.nan_to_num(0.0, 0.0, 0.0)
    return x / x.abs().max() if x.any() else torch.ones_like(x)


def _subnormals(x: Tensor, fmt: Format) -> Tensor:
    top = 2.0 ** (fmt.precision - 1) - 1
    codes = torch.logspace(math.log2(top), 0, len(x), base=2, dtype=torch.float64)
    return (codes.round().clamp(1, top) * fmt.smallest_subnormal).copysign(x)


def _scaled(size: float) -> Variant:
    return _variant(
        lambda x, fmt: _unit(x) * size if fmt.smallest_normal <= size <= fmt.largest else None
    )


def _ladder(x: Tensor, fmt: Format) -> Tensor:
    top = math.log10(min(1e20, fmt.largest / 2))
    rungs = torch.logspace(top, 0, len(x), dtype=torch.float64).flip(0)
    return rungs * _alternating(x)


def _offset(x: Tensor, fmt: Format) -> Tensor:
    # Half the bits survive the offset, and none would survive its square.
    return _unit(x) + 2.0 ** (fmt.precision // 2 + 1)


#: Each makes sense for several inputs at once, as well as for one.
VALUES: dict[str, Variant] = {
    "all inf": _filled(math.inf),
    "all -inf": _filled(-math.inf),
    "all nan": _filled(math.nan),
    "signed zeros": _variant(lambda x, fmt: _alternating(x) * 0.0),
    "all -0": _filled(-0.0),
    "subnormals": _variant(_subnormals),
    "largest": _variant(lambda x, fmt: x.fill_(fmt.largest)),
    "largest of both signs": _variant(lambda x, fmt: _alternating(x) * fmt.largest),
    **{f"magnitude {size:.0e}": _scaled(size) for size in _RUNGS},
    "ladder of magnitudes": _variant(_ladder),
    "large offset": _variant(_offset),
}

#: Each changes one element, and goes into one input at a time.
POISONS: dict[str, Variant] = {
    "one nan": _poisoned(math.nan),
    "one inf": _poisoned(math.inf),
    "one -inf": _poisoned(-math.inf),
    "last nan": _poisoned(math.nan, last=True),
}
