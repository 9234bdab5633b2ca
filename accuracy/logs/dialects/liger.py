"""Liger's `assert_verbose_allclose`. It lists the first mismatches, and not the largest."""

from accuracy.logs.dialects.base import Dialect, Role, phrase

DIALECT = Dialect(
    "liger",
    (
        phrase(
            Role.OPENS,
            "match",
            r"Number of mismatch(?:ed elements: {mismatched:int}|[a-z:\d\x20]{0,30}\.\.\.)",
        ),
    ),
)
