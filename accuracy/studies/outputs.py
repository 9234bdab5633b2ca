"""What a study's row keeps of a measurement for `diff`, beyond its pooled figures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accuracy.metrics import Summary
    from accuracy.verdict.results import Measurement

_FIGURES = ("max_ulp", "max_finite_ulp", "mean_ulp", "rmse", "distance")
_COUNTS = ("count", "special_mismatches")


def by_output(measured: Measurement) -> dict[str, dict[str, Any]]:
    """Each output's verdict and figures under its path. They are stored, so names stay."""
    found = {}
    for part in measured.parts:
        row: dict[str, Any] = {"verdict": str(part.verdict), "reason": part.reason}
        row["cause"] = str(part.causes[0].name) if part.causes else None
        if summary := part.summary:
            row |= {name: float(getattr(summary, name)) for name in _FIGURES}
            row |= {name: int(getattr(summary, name)) for name in _COUNTS}
        found[part.path] = row
    return found


def signal_of(summary: Summary | None) -> tuple[int, float] | None:
    """The count of finite true values and their sum of squares in dB, unless some are left out."""
    if summary is None or summary.special_mismatches or summary.unknown:
        return None
    return summary.finite, summary.signal_db
