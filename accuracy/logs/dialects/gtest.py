"""GoogleTest's `EXPECT_NEAR` and `ASSERT_NEAR`."""

from accuracy.logs.dialects.base import Dialect, Fields, Role, phrase


def _finish(found: Fields) -> Fields:
    """A tolerance finer than the spacing of doubles gets a sentence of its own, and the sentence
    before it then ends with the expected value."""
    name = "expected" if "form" in found else "atol"
    return found | ({name: found["last"]} if "last" in found else {})


DIALECT = Dialect(
    "gtest",
    (
        phrase(
            Role.OPENS,
            "diff",
            r"The difference between .{1,600}? is {max_abs}, (?:which exceeds|(?P<form>where))",
        ),
        phrase(Role.ADDS, "evaluates", r"evaluates to {expected}, and"),
        phrase(Role.ADDS, "evaluates", r"evaluates to {last}(?:\.|(?<=\.))(?!\S)"),
        phrase(Role.ADDS, "evaluates", r"evaluates to {atol} which is smaller"),
    ),
    _finish,
)
