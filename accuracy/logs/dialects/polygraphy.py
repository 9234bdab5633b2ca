"""Polygraphy's comparison of two runners. It prints the same figures for outputs that pass."""

from accuracy.logs.dialects.base import Dialect, Fields, Role, phrase


def _finish(found: Fields) -> Fields | None:
    return found if "form" in found else None


DIALECT = Dialect(
    "polygraphy",
    (
        phrase(Role.OPENS, "dtype", r"Comparing Output: '[^']{1,300}' \(dtype=(?P<dtype>\w{1,30})"),
        # Under another statistic, these two figures are no maxima.
        phrase(
            Role.STATES,
            "Required",
            r"Minimum Required Tolerance: (?:(?:elemwise|max) error \| )?"
            r"\[abs={max_abs}\] OR \[rel={max_rel}\]",
        ),
        phrase(Role.ADDS, "Difference", r"Absolute Difference \| Stats: .{0,300}?max={max_abs}"),
        phrase(Role.ADDS, "Difference", r"Relative Difference \| Stats: .{0,300}?max={max_rel}"),
        phrase(
            Role.STATES,
            "tol",
            r"Difference (?P<form>exceeds) tolerance \(rel={rtol}, abs={atol}\)",
        ),
    ),
    _finish,
)
