"""What a failure's figures suggest. A log cannot prove a cause, so each is worded as a hint."""

from __future__ import annotations

import math
from collections.abc import Callable

from accuracy.logs.failure import Failure

HINTS = {
    "garbage": "A distance that is NaN, infinite or 10^7 times eager's looks like garbage and "
    "not rounding. Suspect uninitialised memory, a race or an overflow.",
    "far_from_eager": "A distance over 100 times eager's is hard to explain by rounding. It fits "
    "garbage, a logic fault or a formula that cancels.",
    "less_accurate": "A distance several times eager's fits extra roundings or a narrow "
    "accumulator.",
    "comparable": "The two distances are of one size, which fits another order of rounding. The "
    "pass rule may be too tight.",
    "eager_not_finite": "Eager's own distance is NaN or infinite, so the rule probably says "
    "nothing about the implementation under test.",
    "special_values": "A NaN or infinite difference looks like garbage, an overflow or another "
    "treatment of special values, and not rounding. No tolerance will help.",
    "float32_pass": "A relative error under 2^-24 in float64 fits a pass through float32.",
    "float64_noise": "A relative error this small fits float64's own rounding. The tolerance may "
    "be too tight.",
    "one_ulp": "The error is at most one ULP over the limit, which suggests that the tolerance "
    "is too tight.",
    "exact_match": "The test asks for equality. For integers a mismatch suggests a logic fault "
    "or a tie; for floats, a tolerance may be missing.",
    "unrelated": "Many elements are far off, which fits a logic or layout fault better than "
    "rounding.",
    "near_zero": "Few elements differ, by little, but by much of their size. That fits "
    "cancellation near zero, where atol may be too tight.",
    "just_over": "The error is within a few times the limit, which fits accumulated rounding. "
    "The tolerance may be too tight.",
    "mostly_noise": "The error is over a third of the signal, more than even four-bit rounding "
    "leaves. That fits a wrong layout, scale or formula.",
    "extra_noise": "The signal is there, with much more noise than the test allows. That fits a "
    "narrower format or accumulator, clipping, or a fault in a few elements.",
}

# accuracy.floats knows these too, but importing it loads torch.
_PRECISION = {
    **{"float8_e5m2": 3, "float8_e4m3fn": 4, "bfloat16": 8, "float16": 11, "complex32": 11},
    **{"float32": 24, "complex64": 24, "float64": 53, "complex128": 53},
}
# assert_close's default (rtol, atol) give the format away where the log does not name it.
_PRECISION_BY_DEFAULTS = {(0.016, 1e-5): 8, (1e-3, 1e-5): 11, (1.3e-6, 1e-5): 24, (1e-7, 1e-7): 53}
#: From each score to the error's power over the signal's. A cosine is blind to a wrong scale.
_NOISE: dict[str, Callable[[float], float]] = {
    "nmse": lambda nmse: nmse,
    "sqnr_db": lambda decibels: 10 ** (-max(decibels, -300) / 10),
    "cosine": lambda cosine: 2 * (1 - cosine),
}


def pattern_of(failure: Failure, evidence: str = "") -> str | None:
    """The key in HINTS that the figures fit, or None. `evidence` is a word of the message."""
    if failure.ref_distance is not None and failure.torch_distance is not None:
        return _from_distances(failure.ref_distance, failure.torch_distance)
    if evidence.endswith((" mismatch", "NaN at index")):
        return "special_values"
    for name, noise in _NOISE.items():
        if (score := getattr(failure, name)) is not None:
            return _from_noise(
                noise(score), None if failure.limit is None else noise(failure.limit)
            )
    if failure.max_abs is None:
        return None
    if not math.isfinite(failure.max_abs):
        return "special_values"
    fallback = "exact_match" if evidence == "equal" else _from_spread(failure, failure.max_abs)
    return _from_precision(failure) or fallback


def _from_distances(distance: float, eager: float) -> str | None:
    if not math.isfinite(eager):
        return "eager_not_finite"
    if not math.isfinite(distance):
        return "garbage"
    if eager <= 0:
        return None
    ratio = distance / eager
    if ratio >= 100:
        return "garbage" if ratio >= 1e7 else "far_from_eager"
    return "less_accurate" if ratio > 4 else "comparable"


def _from_noise(noise: float, allowed: float | None) -> str | None:
    if not math.isfinite(noise):
        return "special_values"
    if noise > 1 / 9:
        return "mostly_noise"
    if allowed is None:
        return None
    return "just_over" if noise <= 4 * allowed else "extra_noise"


def _from_precision(failure: Failure) -> str | None:
    precision = _PRECISION.get(failure.dtype or "")
    if failure.dtype is None and failure.dialect == "assert_close":
        precision = _PRECISION_BY_DEFAULTS.get((failure.rtol or 0, failure.atol or 0))
    if precision is None or not failure.max_rel:
        return None
    # The slack covers a figure that was itself rounded to the format, or printed short.
    if failure.max_rel <= (failure.rtol or 0) + 1.01 * 2.0 ** (1 - precision):
        return "one_ulp"
    if precision == 53 and failure.max_rel <= 2.0**-24:
        # A float32 rounding errs by less than 2^-34 only once in a thousand elements.
        return "float32_pass" if failure.max_rel > 2.0**-34 else "float64_noise"
    return None


def _from_spread(failure: Failure, max_abs: float) -> str | None:
    atol, rtol, max_rel = failure.atol, failure.rtol, failure.max_rel
    if atol is None or max_abs <= atol:  # Then these figures are not what failed.
        return None
    share = (failure.mismatched or 0) / failure.total if failure.total else None
    if max_rel is not None and share is not None:
        if share >= 0.5 and max_rel >= 0.5 and max_abs > max(1000 * atol, 0.1):
            return "unrelated"
        if share <= 0.05 and max_abs <= 100 * atol and max_rel > 100 * (rtol or math.inf):
            return "near_zero"
    if max_abs <= 4 * atol or (max_rel is not None and max_rel <= 4 * (rtol or 0)):
        return "just_over"
    return None
