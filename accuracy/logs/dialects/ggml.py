"""ggml's `test-backend-ops`, which names a case before its errors or, of late, after them."""

from accuracy.logs.dialects.base import Dialect, Fields, Role, phrase

_CASE = r"(?<!\w)(?!FAIL|OK)(?P<test>[A-Z][A-Z\d_]{1,40}\(\w{1,30}=\S{0,600}\)):"
_NODE = r"\[(?P<op>[A-Z][A-Z\d_]{1,40})\] "
# A case of several nodes may have an error for each, of which the first stands.
_MORE = r"(?:(?:\s{1,8}\[\w{1,40}\] (?:NMSE|ERR) = \S{1,40} > \S{1,40}){1,50})?"


def _finish(found: Fields) -> Fields | None:
    return found if "op" in found else None


DIALECT = Dialect(
    "ggml",
    (
        phrase(Role.OPENS, "): ", _CASE + r"\s(?!\s{0,8}(?:OK|FAIL|not supp|skip))"),
        phrase(Role.STATES, "NMSE", _NODE + "NMSE = {nmse} > {limit}" + _MORE),
        phrase(Role.STATES, "ERR ", _NODE + "ERR = {nmse} > {limit}" + _MORE),
        phrase(Role.STATES, "NaN at", _NODE + "(?P<evidence>NaN at index)"),
        phrase(Role.STATES, "match", _NODE + "(?P<evidence>inf (?:sign )?mismatch)"),
        phrase(Role.ADDS, "): ", _CASE + " FAIL"),
    ),
    _finish,
)
