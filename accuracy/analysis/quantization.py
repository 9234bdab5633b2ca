"""`quantization_error`: what quantizing costs, apart from what each kernel adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from accuracy import internals
from accuracy.analysis.compare import compare
from accuracy.errors import AccuracyError
from accuracy.metrics import summarize
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.truth.api import precise
from accuracy.oracle.truth.result import Precise
from accuracy.words import Status

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("snr_db", "rmse", "max_abs")


@takes_arrays
def quantization_error(
    original: Callable[..., Any],
    quantized: Callable[..., Any],
    *inputs: Any,
    backends: Any = ("eager",),
    kwargs: Mapping[str, Any] | None = None,
    numerics: Any = None,
) -> pd.DataFrame:
    """A row for the error of quantizing, and one for the error that each backend adds to it.

    "quantizing" measures the true value of `quantized` against that of `original`, so no kernel
    has a part in it. A backend runs `quantized`, and is judged against its true value.

    >>> import torch
    >>> from accuracy import floats
    >>> def quantized(x):
    ...     return -floats.quantize(x, "mxfp4").dequantize()
    >>> quantization_error(torch.neg, quantized, torch.tensor([3.0, 4.5])).max_abs
    source
    quantizing    0.5
    eager         0.0
    Name: max_abs, dtype: float64
    """
    import pandas as pd

    before, after = (_truths(fn, inputs, kwargs) for fn in (original, quantized))
    shapes = [[tuple(x.shape) for x in truths] for truths in (before, after)]
    if shapes[0] != shapes[1]:
        raise AccuracyError(
            f"original returns tensors of the shapes {shapes[0]}, and quantized of {shapes[1]}"
        )
    cost = summarize([x.value for x in after], before, dtype="float64")
    comparison = compare(quantized, *inputs, backends=backends, kwargs=kwargs, numerics=numerics)
    rows = [["quantizing", *(getattr(cost, name) for name in _FIGURES), ""]]
    for label in comparison:
        found = comparison[label]
        rows.append([label, *(getattr(found, name) for name in _FIGURES), found.verdict])
    return pd.DataFrame(rows, columns=["source", *_FIGURES, "verdict"]).set_index("source")


def _truths(fn: Callable[..., Any], inputs: Any, kwargs: Any) -> list[Precise]:
    leaves = internals.tree_leaves(precise(fn, *inputs, kwargs=kwargs))
    truths = [x for x in leaves if isinstance(x, Precise)]
    if unknown := next((x for x in truths if x.status == Status.UNKNOWN), None):
        name = getattr(fn, "__name__", type(fn).__name__)
        raise AccuracyError(
            f"{name} has no true value, so pass one layer at a time: {unknown.reason}"
        )
    return truths
