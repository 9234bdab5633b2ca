"""Four-bit floats, two to a byte."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.floats.names import dtype_name

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def with_values(tree: Any) -> Any:
    """A result with each packed tensor unpacked, since errors are those of values."""

    def is_packed(x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == torch.float4_e2m1fn_x2

    leaves, structure = internals.tree_flatten(tree)
    if not any(map(is_packed, leaves)):
        return tree
    return internals.tree_unflatten([unpack(x) if is_packed(x) else x for x in leaves], structure)


def unpack(x: Tensor, dim: int = -1) -> Tensor:
    """The E2M1 values in `float4_e2m1fn_x2` or `uint8`, as float32, so twice as many along `dim`.

    The low half of a byte comes first.

    >>> unpack(torch.tensor([0xF1], dtype=torch.uint8)).tolist()
    [0.5, -6.0]
    """
    if not (isinstance(x, Tensor) and x.dtype in (torch.float4_e2m1fn_x2, torch.uint8) and x.ndim):
        kind = (
            f"{dtype_name(x.dtype)}{list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        )
        raise AccuracyError(f"x must be a float4_e2m1fn_x2 or uint8 tensor of bytes, not {kind}")
    if not -x.ndim <= dim < x.ndim:
        raise AccuracyError(f"dim must be a dimension of x, which has {x.ndim}, not {dim!r}")
    pairs, dim = x.view(torch.uint8), dim % x.ndim
    codes = torch.stack([pairs & 15, pairs >> 4], dim + 1).flatten(dim, dim + 1)
    table = torch.tensor([*_E2M1, *(-v for v in _E2M1)], dtype=torch.float32, device=x.device)
    return table[codes.long()]
