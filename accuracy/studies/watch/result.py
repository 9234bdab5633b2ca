"""What `watch` finds: the hazards, and the range of each module's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Literal

from accuracy.gate import Gated
from accuracy.tables import Shown, Table, printable

if TYPE_CHECKING:
    import pandas as pd

HazardName = Literal["nonfinite", "near_overflow", "underflow", "lost_update"]

_SHOWN = ("hazard", "where", "step", "count", "evidence")
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Hazard:
    """One kind of trouble at one place, as it was first seen."""

    name: HazardName
    #: A module's or a parameter's path. It is empty for the model itself, its input and its loss.
    where: str
    #: Counted from 0.
    step: int
    evidence: str
    #: The number of watched steps that showed it.
    count: int = 1

    def __str__(self) -> str:
        where = self.where or "the model"
        return printable(f"{self.name} in {where} at step {self.step}: {self.evidence}")


@dataclass(frozen=True)
class Range:
    """The magnitudes of a module's results, or of the gradients that it passed back."""

    where: str
    #: "result" or "gradient".
    kind: str
    dtype: str
    #: The least other than zero, among a sample of the elements. It is inf if there was none.
    smallest: float
    #: The greatest in any watched step. It is inf if there was a NaN or an infinity.
    largest: float


@dataclass(eq=False, repr=False)
class Watch(Gated, Shown):
    """What has been seen so far. It fills as the loop runs."""

    #: The steps that ran, and those of them that were watched.
    steps: int = 0
    watched: int = 0
    _hazards: dict[tuple[str, str], tuple[Hazard, int]] = field(default_factory=dict)
    _ranges: dict[tuple[str, str, str], Range] = field(default_factory=dict)

    @property
    def hazards(self) -> list[Hazard]:
        """In the order in which they were first seen."""
        return sorted((hazard for hazard, _ in self._hazards.values()), key=lambda x: x.step)

    @property
    def ranges(self) -> list[Range]:
        """In the order in which they were first seen."""
        return list(self._ranges.values())

    def last_step(self, hazard: Hazard) -> int:
        """The latest step that showed one of the hazards."""
        return self._hazards[hazard.name, hazard.where][1]

    def note(self, hazard: Hazard) -> None:
        """Add a hazard, or count it again."""
        key = hazard.name, hazard.where
        first, last = self._hazards.get(key, (hazard, hazard.step))
        self._hazards[key] = replace(first, count=first.count + (hazard.step > last)), hazard.step

    def withdraw(self, name: HazardName, where: str) -> None:
        self._hazards.pop((name, where), None)

    def cover(self, new: Range) -> None:
        """Widen a range to hold this one."""
        key = new.where, new.kind, new.dtype
        old = self._ranges.setdefault(key, new)
        ends = min(old.smallest, new.smallest), max(old.largest, new.largest)
        self._ranges[key] = Range(*key, *ends)

    def objections(self) -> list[str]:
        """Each hazard, or that nothing was seen."""
        return [*map(str, self.hazards)] or ([] if self._ranges else [self._headline()])

    def __iter__(self) -> Iterator[Hazard]:
        return iter(self.hazards)

    def to_frame(self) -> pd.DataFrame:
        """A row for each hazard."""
        import pandas as pd

        columns = [each.name for each in fields(Hazard)]
        return pd.DataFrame(list(map(asdict, self.hazards)), columns=columns)

    def headline(self) -> str:
        """How many hazards were seen, in how many steps."""
        if not (self._ranges or self._hazards):
            return "Nothing was seen: call the model, uncompiled, inside the `with` block."
        count = len(self._hazards)
        found = f"{count or 'No'} hazard{'s' * (count != 1)}"
        return f"{found} in the {self.watched:,} watched steps of {self.steps:,}."

    def _headline(self) -> str:
        more = f" These are the first {_MOST_SHOWN}." * (len(self._hazards) > _MOST_SHOWN)
        return self.headline() + more

    def _rows(self) -> list[list[object]]:
        shown = self.hazards[:_MOST_SHOWN]
        return [[x.name, x.where or "(model)", x.step, x.count, x.evidence] for x in shown]

    def _blocks(self) -> Iterable[str | Table]:
        yield self._headline()
        if self._hazards:
            yield Table(_SHOWN, self._rows())
