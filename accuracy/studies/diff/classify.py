"""The name of the change between a case's earlier row and its later one."""

from __future__ import annotations

import math

from accuracy.studies.survey.rows import Row
from accuracy.words import FAILED, OK

# Where no verdict tells, an error has changed if it has doubled and moved by half a ULP.
_FACTOR, _ULP, _BIAS_ULP = 2.0, 0.5, 0.25
# Another order of summation moves a sound kernel's error by less than this factor.
_SEVERALFOLD = 3.0
# A larger ULP error in a sound result is that of an element near zero, which is a matter of luck.
_STEADY_ULP = 2.0


def classify(was: Row | None, now: Row | None, max_growth: float | None = None) -> str | None:
    """One of `CHANGES`, or None for noise."""
    old, new = (row["verdict"] if row else None for row in (was, now))
    if new == "undecided":
        return None if old == new else new
    if was is None or now is None:
        if new in FAILED:
            return "new_failure"
        return None if "skipped" in (old, new) else "new" if now else "vanished"
    if new == "skipped":
        return None if old == new else new
    if old in ("skipped", "undecided"):
        return "new_failure" if new in FAILED else "new"
    if (old in FAILED) != (new in FAILED):
        return "regression" if new in FAILED else "fix"
    if old != new and new in FAILED:
        # A crash that turns into a wrong answer is no better, nor is the reverse.
        return "improved" if new == "inaccurate" else "regression"
    factor = growth(was, now) or 0
    if max_growth is not None and factor > max_growth:
        return "regression"
    if new in OK:
        return "grew" if factor >= _SEVERALFOLD else None
    if _worse(was, now):
        return "regression"
    if (now.get("unknown") or 0) > (was.get("unknown") or 0):
        return "undecided"
    return "improved" if _worse(now, was) else None


def growth(was: Row, now: Row) -> float | None:
    """How many times larger the error is. Rounding is no growth, however exact the old result."""
    if not (ulps := _figures(was, now, "max_finite_ulp") or _figures(was, now, "max_ulp")):
        return None
    old_ulp, new_ulp = ulps
    largest = new_ulp / max(old_ulp, _ULP)
    totals = _figures(was, now, "rmse") or _figures(was, now, "distance")
    if not totals or not totals[0] or new_ulp <= _ULP:
        return largest
    typical = totals[1] / totals[0] * min(old_ulp / _ULP, 1)
    return max(typical, largest) if old_ulp <= _STEADY_ULP or was["verdict"] == "ran" else typical


def _figures(was: Row, now: Row, name: str) -> tuple[float, float] | None:
    old, new = was.get(name), now.get(name)
    usable = old is not None and new is not None and math.isfinite(old) and not math.isnan(new)
    return (was[name], now[name]) if usable else None


def _worse(was: Row, now: Row) -> bool:
    """Whether the figures have grown by more than a change of kernel or of order would explain."""
    if (now.get("special_mismatches") or 0) > (was.get("special_mismatches") or 0):
        return True
    steps = dict.fromkeys(("max_ulp", "max_finite_ulp", "mean_ulp", "mean_finite_ulp"), _ULP)
    if now["verdict"] == "ran":  # a sweep, where nothing else would show a turn to truncation
        steps |= dict.fromkeys(("bias_ulp", "outward_bias_ulp"), _BIAS_ULP)
    return any(
        abs(both[1]) > max(_FACTOR * abs(both[0]), abs(both[0]) + step)
        for name, step in steps.items()
        if (both := _figures(was, now, name))
    )
