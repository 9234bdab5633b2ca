"""The words in which results are given. Each is a string, so `m.verdict == "accurate"` holds."""

from __future__ import annotations

from enum import StrEnum


class Word(StrEnum):
    """An enum that also shows as its string, in a list or at the end of a notebook's cell."""

    __repr__ = str.__repr__


class Verdict(Word):
    """What a backend's result is, beside the true value."""

    #: Its errors are of a few last places at most.
    ACCURATE = "accurate"
    #: Its errors are larger, but rounding explains them.
    WITHIN_BUDGET = "within_budget"
    #: Its errors are more than rounding explains.
    INACCURATE = "inaccurate"
    #: Its shape, dtype, integers, NaNs or infinities are wrong, or its values are unrelated.
    WRONG = "wrong"
    #: There is no true value or no budget to hold it to.
    UNDECIDED = "undecided"
    #: The backend cannot run this function here.
    SKIPPED = "skipped"
    #: The backend raised or crashed.
    ERROR = "error"


OK = (Verdict.ACCURATE, Verdict.WITHIN_BUDGET)
FAULTY = (Verdict.WRONG, Verdict.INACCURATE)
JUDGED = (*OK, *FAULTY)
FAILED = (*FAULTY, Verdict.ERROR)
WORST_FIRST = (*FAILED, Verdict.UNDECIDED, *reversed(OK), Verdict.SKIPPED)


class Status(Word):
    """How well a true value is known. Each is weaker than the one before it."""

    #: It is proved to lie within its radius.
    BOUNDED = "bounded"
    #: Its radius is an estimate.
    ESTIMATED = "estimated"
    #: It is a rerun in float64, with no claim about its error.
    UNCHECKED = "unchecked"
    #: Some elements have no true value.
    UNKNOWN = "unknown"


WEAKEST_FIRST = tuple(reversed(Status))
