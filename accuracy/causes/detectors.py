"""The table of detectors, which the modules of the causes fill."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from accuracy.causes.case import CaseFile

F = TypeVar("F", bound=Callable[[CaseFile], Any])


class Tier(Enum):
    """The kinds of evidence, strongest first. A detector returns its evidence as a sentence, or as
    a `Reproduction` where it emulates a fault, and None if it has none."""

    #: Where the errors are, and what makes them come and go.
    DIRECT = auto()
    #: Faults that reproduce the output when they are emulated.
    EMULATED = auto()
    #: The steps of a kernel that is written in torch, and what it does on other sizes.
    TRACED = auto()
    #: Emulations that are loose or have a free parameter, and so could fit a fault above.
    FITTED = auto()
    #: Patterns in the errors.
    PATTERN = auto()


@dataclass(frozen=True)
class Detector:
    cause: str
    rank: int
    find: Callable[[CaseFile], Any]


DETECTORS: dict[Tier, list[Detector]] = {tier: [] for tier in Tier}


def detector(tier: Tier, *, rank: int) -> Callable[[F], F]:
    """Make a function evidence for the cause that its module is named after.

    Within a tier, the more specific detectors have the lower ranks and are asked first.
    """

    def register(find: F) -> F:
        found = Detector(find.__module__.rpartition(".")[2], rank, find)
        insort(DETECTORS[tier], found, key=lambda x: x.rank)
        return find

    return register
