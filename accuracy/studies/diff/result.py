"""What `diff` returns: the changes between two runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

import pandas as pd

from accuracy.gate import Gated
from accuracy.studies.export import Exportable, JUnitCase
from accuracy.tables import Shown, Table

#: The changes that fail a gate. A case that is not measured can hide anything.
BLOCKING = ("regression", "new_failure", "vanished", "skipped", "undecided")
#: In the order shown.
CHANGES = (*BLOCKING, "grew", "fix", "improved", "new")

_MOST_SHOWN = 30
_SHOWN = (
    "change",
    "op",
    "case",
    "dtype",
    "backend",
    "before",
    "after",
    "max_ulp_before",
    "max_ulp_after",
    "growth",
    "known",
)


@dataclass(frozen=True)
class Change:
    """One case on one backend. `before` and `after` are its verdicts, None where it is absent.

    `known` is the reason that the file of known failures gives for it. `growth` is how many
    times larger the error has become.
    """

    change: str
    op: str
    case: str
    dtype: str
    backend: str
    before: str | None
    after: str | None
    max_ulp_before: float | None
    max_ulp_after: float | None
    cause: str | None
    reason: str | None
    known: str | None
    growth: float | None = None

    @property
    def blocks(self) -> bool:
        """Whether it fails a gate."""
        return self.change in BLOCKING and self.known is None


@dataclass(frozen=True, repr=False)
class Diff(Exportable, Gated, Shown):
    """The `changes`, the worst kind first. `notes` say how the runs differ otherwise."""

    changes: tuple[Change, ...]
    unchanged: int
    notes: tuple[str, ...] = ()
    #: False if the later run is an unfinished survey or an interrupted sweep.
    complete: bool = True
    #: A sentence for each backend of which the later run judged nothing.
    unjudged: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)

    def __len__(self) -> int:
        return len(self.changes)

    def objections(self) -> list[str]:
        """What got worse and is not known, and what the later run left unmeasured."""
        blocking = [change for change in self if change.blocks]
        found = [] if self.complete else ["the later run is unfinished"]
        for name, count in Counter(change.change for change in blocking).items():
            c = next(change for change in blocking if change.change == name)
            found.append(f"{count:,} {name}, first {c.backend} on {c.op}, {c.dtype}, {c.case}")
        return [*found, *self.unjudged]

    @property
    def regressions(self) -> tuple[Change, ...]:
        return tuple(change for change in self if change.change == "regression")

    @property
    def fixes(self) -> tuple[Change, ...]:
        return tuple(change for change in self if change.change == "fix")

    def to_frame(self) -> pd.DataFrame:
        """A row for each change."""
        frame = pd.DataFrame(map(asdict, self), columns=[field.name for field in fields(Change)])
        return frame.astype(dict.fromkeys(("max_ulp_before", "max_ulp_after", "growth"), float))

    def _checks(self) -> Iterator[JUnitCase]:
        yield JUnitCase("diff", "the later run is complete", "passed" if self.complete else "error")
        if self.unjudged:
            yield JUnitCase("diff", "judged each backend", "error", "; ".join(self.unjudged))
        for c in self:
            story = f"{c.change}: {c.before or 'absent'} to {c.after or 'absent'}"
            message = "; ".join(filter(None, (story, c.cause, c.reason, c.known)))
            outcome: Any = "failure" if c.blocks else "skipped" if c.known else "passed"
            yield JUnitCase(f"{c.backend}.{c.op}", f"{c.case} [{c.dtype}]", outcome, message)

    def _title(self) -> str:
        counts = Counter(change.change for change in self)
        counts["of them known"] = sum(change.known is not None for change in self)
        parts = [f"{count:,} {name}" for name, count in counts.items() if count]
        return f"{', '.join(parts) or 'No changes'}; {self.unchanged:,} unchanged"

    def _blocks(self) -> Iterable[str | Table]:
        first = sorted(self, key=lambda change: not change.blocks)[:_MOST_SHOWN]
        yield self._title()
        if first:
            yield Table(_SHOWN, [[getattr(change, name) for name in _SHOWN] for change in first])
        if more := len(self) - len(first):
            yield f"{more:,} more are in the frame and the exports"
        yield from (*self.unjudged, *self.notes)
