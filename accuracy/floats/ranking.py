"""What each of several formats would cost a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats.blocks import BlockFormat
from accuracy.floats.formats import Format
from accuracy.floats.names import format_of
from accuracy.floats.operator import real_tensor
from accuracy.floats.quantizing import Quantized, quantize
from accuracy.processwide import gradual_underflow

if TYPE_CHECKING:
    import pandas as pd

_USUAL = ("bfloat16", "int8_row", "float8_row", "mxfp8", "mxfp6", "int4_group32", "nvfp4", "mxfp4")
#: Rounding a float32 scale may put its block's largest magnitude this far past the last value.
_SLACK = 1 + 2.0**-22


@gradual_underflow()
def rank(
    x: Tensor,
    formats: Iterable[Format | BlockFormat | torch.dtype | str] = _USUAL,
    dim: int = -1,
    scale_rounding: str = "floor",
) -> pd.DataFrame:
    """A row for each format that `x` might be quantized to, the most faithful first.

    - `snr_db`: the power of `x` over that of the error, in decibels.
    - `clipped`: the share of the elements that lie beyond their block's largest value.
    - `flushed`: the share that become zero, and were not.
    - `bits`: what an element takes to store, with its share of the scales.

    `dim` is that of `quantize`, and so is `scale_rounding`, for the formats that have a use for it.

    >>> rank(torch.tensor([0.1, 1.0, 7.0]), ["float4_e2m1", "float6_e2m3"]).round(2)
            format  snr_db  clipped  flushed  bits
    0  float6_e2m3   49.03     0.00     0.00   6.0
    1  float4_e2m1   16.95     0.33     0.33   4.0
    """
    import pandas as pd

    x = real_tensor(x).detach()
    single = isinstance(formats, str | Format | BlockFormat | torch.dtype)
    chosen = [format_of(name) for name in ([formats] if single else formats)]  # type: ignore[arg-type]
    wide = x.double()
    if not (x.numel() and wide.isfinite().all()):
        problem = "holds NaN or an infinity" if x.numel() else "is empty"
        raise AccuracyError(f"x {problem}, so it has no signal-to-noise ratio")
    rows = []
    for fmt in chosen:
        by_powers = isinstance(fmt, BlockFormat) and fmt.scale.precision == 1
        rows.append(_row(wide, quantize(x, fmt, dim, scale_rounding if by_powers else "floor")))
    frame = pd.DataFrame(rows, columns=["format", "snr_db", "clipped", "flushed", "bits"])
    return frame.sort_values("snr_db", ascending=False, kind="stable", ignore_index=True)


def _row(x: Tensor, q: Quantized) -> list[Any]:
    def values(elements: Tensor) -> Tensor:
        return replace(q, elements=elements.double(), dtype=torch.float64).dequantize()

    fmt, kept = q.format, values(q.elements)
    element = fmt if isinstance(fmt, Format) else fmt.element
    top = x.new_full((), element.largest * _SLACK).expand(x.shape)
    if q.offsets is None:
        clipped = x.abs() > values(top)
    else:  # the ends are each block's extremes, to within the rounding of its offset
        clipped = (x > values(top + 0.5)) | (x < values(-top - 1.5))
    unit = x.abs().amax().clamp(min=torch.finfo(torch.float64).tiny)
    signal, noise = (torch.linalg.vector_norm(part / unit).item() for part in (x, kept - x))
    snr_db = (
        20 * math.log10(signal / noise) if signal and noise else -math.inf if noise else math.inf
    )
    shares = (mask.count_nonzero().item() / x.numel() for mask in (clipped, (kept == 0) & (x != 0)))
    return [fmt.name, snr_db, *shares, q.bits]
