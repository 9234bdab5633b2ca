"""The failures of a log, with their groups and what the log leaves out."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, overload

from accuracy.gate import Gated
from accuracy.logs.failure import Failure
from accuracy.tables import html_table, inert, text_table

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = (
    *("test", "dtype", "mismatched", "total", "max_abs", "max_rel"),
    *("ref_distance", "torch_distance", "nmse", "sqnr_db", "cosine", "limit", "pattern", "line"),
)
_SHOWN_ROWS = 200


@dataclass(frozen=True)
class Group:
    """Failures with one operator or one pattern. `name` is None for those that have none."""

    name: str | None
    failures: tuple[Failure, ...]

    @property
    def hint(self) -> str | None:
        """The hint, if all the failures share it."""
        hints = {failure.hint for failure in self.failures}
        return hints.pop() if len(hints) == 1 else None

    def __repr__(self) -> str:
        return f"Group({self.name!r}, {plural(len(self.failures), 'failure')})"


@dataclass(frozen=True, repr=False, eq=False)
class Failures(Sequence[Failure], Gated):
    """The distinct numerical failures of a log, in order of first appearance."""

    failures: tuple[Failure, ...] = ()
    #: The highest count of failed tests that the log itself gives.
    reported: int | None = None
    #: What a reader should know: failures that are missing, files that were cut off.
    notes: tuple[str, ...] = ()
    #: What keeps the log from showing that its tests ran to the end and passed.
    doubts: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Failure: ...
    @overload
    def __getitem__(self, index: slice) -> Failures: ...
    def __getitem__(self, index: int | slice) -> Failure | Failures:
        if isinstance(index, slice):
            return Failures(self.failures[index], doubts=tuple(self.objections()))
        return self.failures[index]

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Failures | list | tuple) and self.failures == tuple(other)

    def objections(self) -> list[str]:
        """Its numerical failures, and whatever else keeps it from showing a run that passed."""
        found = [f"the log holds {plural(len(self), 'numerical failure')}"] if self else []
        return [*found, *self.doubts]

    def by_operator(self) -> tuple[Group, ...]:
        """A group for each operator, largest first."""
        return self._grouped("op")

    def by_pattern(self) -> tuple[Group, ...]:
        """A group for each pattern of figures, largest first."""
        return self._grouped("pattern")

    def to_frame(self) -> pd.DataFrame:
        """A row for each failure. Text that a spreadsheet would run gets a leading apostrophe."""
        import pandas as pd

        rows = [[inert(value) for value in failure.to_dict().values()] for failure in self]
        frame = pd.DataFrame(rows, columns=[field.name for field in fields(Failure)])
        kinds = {"int | None": "Int64", "float | None": "float64"}
        return frame.astype(
            {f.name: kinds[str(f.type)] for f in fields(Failure) if f.type in kinds}
        )

    def _grouped(self, field: str) -> tuple[Group, ...]:
        members: dict[str | None, list[Failure]] = {}
        for failure in self:
            members.setdefault(getattr(failure, field), []).append(failure)
        groups = (Group(name, tuple(failures)) for name, failures in members.items())
        return tuple(sorted(groups, key=lambda group: (group.name is None, -len(group.failures))))

    def _tables(self) -> Iterator[tuple[str, list[str], list[list[object]]]]:
        room = _SHOWN_ROWS
        for group in self.by_operator():
            shown = group.failures[:room]
            room -= len(shown)
            if shown:
                used = [c for c in _COLUMNS if any(getattr(f, c) is not None for f in shown)]
                title = f"{group.name or 'Operator not stated'} ({len(group.failures)})"
                yield title, used, [[getattr(f, column) for column in used] for f in shown]

    def _summary(self) -> list[str]:
        count = [f"{plural(len(self), 'numerical failure')}."] if self or not self.notes else []
        if len(self) > _SHOWN_ROWS:
            count.append(f"{_SHOWN_ROWS} are shown; to_frame() and --json give them all.")
        return [*count, *self.notes]

    def _hints(self) -> list[tuple[str, int, str]]:
        return [(g.name, len(g.failures), g.hint) for g in self.by_pattern() if g.name and g.hint]

    def __repr__(self) -> str:
        parts = ["\n".join(textwrap.fill(line, 100) for line in self._summary())]
        for title, header, rows in self._tables():
            parts.append(f"{title}\n{textwrap.indent(text_table(header, rows), '  ')}")
        hints = [
            textwrap.fill(f"  {name} ({count}): {hint}", 100, subsequent_indent="    ")
            for name, count, hint in self._hints()
        ]
        if hints:
            parts.append("\n".join(["Hints, from the figures alone", *hints]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [html_table(("summary",), ([line] for line in self._summary()))]
        parts += [html_table(header, rows, title) for title, header, rows in self._tables()]
        if hints := self._hints():
            header = ("pattern", "failures", "hint")
            parts.append(html_table(header, hints, "Hints, from the figures alone"))
        return "".join(parts)


def plural(count: int, noun: str) -> str:
    """The count with its noun: "1 failure", "2 failures"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
