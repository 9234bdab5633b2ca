"""The tolerance of an assertion."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.floats.dtypes import as_double


@dataclass(frozen=True)
class Closeness:
    """What an assertion demands: `|actual − expected| ≤ atol + rtol·|expected|`."""

    rtol: float
    atol: float

    def fails(self, actual: Tensor, expected: Tensor) -> Tensor:
        a, e = (as_double(x) for x in (actual.to(expected.device), expected))
        a, e = (x.to(torch.promote_types(a.dtype, e.dtype)) for x in (a, e))
        return ~torch.isclose(a, e, self.rtol, self.atol)

    def is_beyond(self, dtype: torch.dtype) -> bool:
        """Whether it asks for far more than one rounding to a dtype leaves."""
        return max(self.rtol, self.atol) < torch.finfo(dtype).eps / 16
