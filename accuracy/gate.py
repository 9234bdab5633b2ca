"""The one rule behind every result's `.ok` and every `--check`: a gate passes what it judged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from accuracy.words import JUDGED, OK, Verdict

_MOST_REASONS = 3


class Gated(ABC):
    """A result that passes or fails as a whole."""

    @abstractmethod
    def objections(self) -> list[str]:
        """Why it fails, a sentence each. There are none if it passes."""

    @property
    def ok(self) -> bool:
        """Whether there are no `objections()`."""
        return not self.objections()


@dataclass(frozen=True)
class Outcome:
    """What came of one backend on one case. `count` is the number of elements, if it is known."""

    backend: str
    verdict: str
    reason: str | None = None
    count: int | None = None
    case: str = ""
    #: The user lets this one pass, which does not make it judged.
    excused: bool = False

    @property
    def judged(self) -> bool:
        return self.verdict in JUDGED and not (self.verdict in OK and self.count == 0)

    @property
    def fails(self) -> bool:
        return self.verdict not in (*OK, Verdict.SKIPPED) and not self.excused


def objections_to(outcomes: Iterable[Outcome], optional: Collection[str] = ()) -> list[str]:
    """Each backend's failures, and each backend of which nothing was judged.

    `optional` are the backends that nobody asked for. Those may be skipped throughout.

    >>> skipped = [Outcome("eager", "accurate"), Outcome("refs", "skipped", "no reference")]
    >>> objections_to(skipped), objections_to(skipped, optional=["refs"])
    (['nothing of refs was judged: no reference'], [])
    """
    by_backend: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_backend.setdefault(outcome.backend, []).append(outcome)
    found = []
    for backend, own in by_backend.items():
        failing = [outcome for outcome in own if outcome.fails]
        for verdict in dict.fromkeys(outcome.verdict for outcome in failing):
            found.append(_failure([each for each in failing if each.verdict == verdict], len(own)))
        if not (failing or backend in optional or any(outcome.judged for outcome in own)):
            reasons = list(dict.fromkeys(map(_why_unjudged, own)))[:_MOST_REASONS]
            found.append(f"nothing of {backend} was judged: {'; '.join(reasons)}")
    if not found and not any(each.judged for own in by_backend.values() for each in own):
        found.append("nothing was judged")
    return found


def unjudged(outcomes: Iterable[Outcome], optional: Collection[str] = ()) -> list[str]:
    """The objections that would remain if every failure were excused."""
    return objections_to((replace(outcome, excused=True) for outcome in outcomes), optional)


def _why_unjudged(outcome: Outcome) -> str:
    if outcome.verdict in OK:
        return "the result has no elements"
    return outcome.reason or outcome.verdict


def _failure(alike: list[Outcome], total: int) -> str:
    first = alike[0]
    state = "gave an error" if first.verdict == Verdict.ERROR else f"is {first.verdict}"
    where = f" in {len(alike):,} of {total:,} cases, first in {first.case}" if first.case else ""
    return f"{first.backend} {state}{where}{f': {first.reason}' if first.reason else ''}"
