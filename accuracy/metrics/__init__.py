"""Errors of a result against a precise one.

`actual` is a tensor or an array. `precise` is a `Precise`, a tensor or an array of the same shape.
"""

from accuracy.metrics.logits import kl_divergence, top_agreement
from accuracy.metrics.measures import (
    absolute_error,
    distance,
    relative_error,
    signed_ulp_error,
    snr,
    summarize,
    ulp_error,
)
from accuracy.metrics.summary import Summary

__all__ = [
    "Summary",
    "absolute_error",
    "distance",
    "kl_divergence",
    "relative_error",
    "signed_ulp_error",
    "snr",
    "summarize",
    "top_agreement",
    "ulp_error",
]
