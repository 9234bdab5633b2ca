"""Causes from two tensors alone."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch

from accuracy.causes import explain_case
from accuracy.causes.case import CaseFile
from accuracy.causes.elements import PLAIN, Elements, flat_real, same
from accuracy.floats import format_of
from accuracy.floats.dtypes import is_integer
from accuracy.metrics import summarize
from accuracy.metrics.pairs import Pairs, outputs, pair
from accuracy.processwide import gradual_underflow
from accuracy.verdict.results import Cause

#: The causes speak of a true value, which two results alone do not have.
_IMPARTIAL = {
    r"\ba true\b": "an expected",
    r"\b(?:true|precise)\b": "expected",
    r"\btruth\b": "expected result",
    r"\bit is wrong\b": "it differs",
}


@gradual_underflow()
def diagnose(actual: Any, expected: Any) -> tuple[Cause, ...]:
    """What the differences between two results show of their cause, best first.

    Both are tensors or arrays, or lists or dicts of them; `expected` may be a `Precise`. Either may
    be the wrong one. The result is empty when they agree, and when no cause has evidence.

    >>> expected = torch.tensor([1001.2, 13437.7, 1e20], dtype=torch.float64)
    >>> print(*diagnose(expected.float().double(), expected))
    precision_leak: all 3 outputs equal the expected result rounded to float32
    >>> diagnose(expected, expected)
    ()
    """
    found: dict[str, Cause] = {}
    parts = outputs(actual, expected)
    for place, (mine, theirs) in enumerate(parts):
        pairs = pair(mine, theirs)
        if not pairs.actual.numel():
            continue
        where = f"in output {place}, " if len(parts) > 1 else ""
        for cause in explain_case(CaseFile(_elements(pairs), pairs.actual.shape)):
            evidence = where + _impartial(cause.evidence)
            found.setdefault(cause.name, Cause(cause.name, evidence))
    return tuple(found.values())


def _impartial(evidence: str) -> str:
    for pattern, words in _IMPARTIAL.items():
        evidence = re.sub(pattern, words, evidence)
    return evidence


def differences(actual: Any, expected: Any) -> list[str]:
    """How far apart two results are and what that shows, as lines that take neither side."""
    summary, causes = summarize(actual, expected), diagnose(actual, expected)
    if not summary.max_ulp:
        return ["the values agree, counting NaN as equal to NaN"]
    return [
        f"against the expected values: up to {summary.max_ulp:.3g} ULP (at {summary.worst_index}), "
        f"{summary.mean_ulp:.3g} on average, SNR {summary.snr_db:.1f} dB",
        *([f"cause: {cause}" for cause in causes] or ["the two tensors alone show no cause"]),
    ]


def _elements(pairs: Pairs) -> Elements:
    def flat(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.expand(pairs.actual.shape)
        return flat_real(tensor.to(torch.complex128) if pairs.is_complex else tensor)

    actual, truth, fmt = flat(pairs.actual), flat(pairs.value), pairs.format
    if fmt is not None and not is_integer(pairs.value.dtype):
        theirs = format_of(pairs.value.dtype)
        fmt = theirs if fmt.holds(theirs) else fmt
    zeros = torch.zeros_like(truth)
    residual = zeros if pairs.residual is None else flat(pairs.residual)
    known = torch.ones_like(truth, dtype=torch.bool)
    if pairs.unknown is not None:
        known = ~pairs.unknown.cpu().flatten().repeat_interleave(1 + pairs.is_complex)
    found = Elements(actual, truth, residual, zeros.masked_fill(~known, torch.inf), known, fmt)
    differs = known & ~same(found.round(actual), found.rounded)
    # With no budget to go by, a few ULP are taken to be innocent, unless there is nothing worse.
    large = differs & (found.size > (PLAIN if fmt else 0))
    return replace(found, bad=large if large.any() else differs)
