"""Tensor cores as data, and their products bit for bit."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import formats as f
from accuracy.floats.formats import Format
from accuracy.floats.rounding import round_to_format, ulp
from accuracy.processwide import gradual_underflow


@dataclass(frozen=True)
class TensorCore:
    """A unit takes `terms` exact products and the running total, and aligns them to the largest
    exponent. It truncates each to `fraction_bits`, adds them exactly, and truncates the sum."""

    operands: tuple[Format, ...]
    terms: int
    fraction_bits: int
    #: After this many terms the total is added to a float32 one, rounding to nearest, and cleared.
    promotion: int | None = None

    @gradual_underflow()
    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """The float32 totals of two matrices, summed in order, on the CPU.

        Operands of another format are first rounded to nearest even, as cuBLAS does for TF32.

        >>> a, b = torch.tensor([[256.0, 2**-6]]), torch.ones(2, 1)
        >>> HOPPER["float8"].product(a, b).item(), HOPPER["half"].product(a, b).item()
        (256.0, 256.015625)
        """
        from accuracy.floats.aligned_sums import aligned_product

        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            raise AccuracyError(
                f"{tuple(a.shape)} and {tuple(b.shape)} are no matrices to multiply"
            )
        (left, left_binades), (right, right_binades) = self._factor(a), self._factor(b)
        finite = left.nan_to_num(0, 0, 0), right.nan_to_num(0, 0, 0)
        shape = self.terms, self.fraction_bits, self.promotion or max(len(b), 1)
        totals = aligned_product(finite[0], left_binades, finite[1], right_binades, *shape)
        if left.isfinite().all() and right.isfinite().all():
            return totals
        special = left @ right
        return totals.where(special.isfinite(), special.float())

    def _factor(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Values, and the powers of two that their exponent fields stand for; 0 for a zero."""
        own = (fmt for fmt in self.operands if fmt.is_native and fmt.dtype == x.dtype)
        fmt = next(own, self.operands[0])
        values = round_to_format(x.detach().cpu(), fmt).contiguous()
        counts = values.isfinite() & (values != 0)
        return values, (ulp(values, fmt) / fmt.epsilon).where(counts, 0)


_FLOAT8 = f.FLOAT8_E4M3FN, f.FLOAT8_E5M2

#: An H100 or H200, as cuBLAS uses it. "float8-fast" is `use_fast_accum=True`.
HOPPER = {
    "half": TensorCore((f.BFLOAT16, f.FLOAT16), terms=16, fraction_bits=25),
    "tf32": TensorCore((f.TF32,), terms=8, fraction_bits=25),
    "float8": TensorCore(_FLOAT8, terms=32, fraction_bits=13, promotion=128),
    "float8-fast": TensorCore(_FLOAT8, terms=32, fraction_bits=13),
}


def hopper_core(dtype: torch.dtype, *, tf32: bool = False, fast: bool = False) -> TensorCore | None:
    """The unit that multiplies operands of this dtype, if one does."""
    if dtype == torch.float32:
        return HOPPER["tf32"] if tf32 else None
    cores = HOPPER["half"], HOPPER["float8-fast" if fast else "float8"]
    return next((core for core in cores if dtype in [x.dtype for x in core.operands]), None)
