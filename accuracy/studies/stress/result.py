"""What `stress` returns: a row for each case and backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from accuracy.gate import Gated, Outcome, objections_to
from accuracy.tables import html_table, text_table
from accuracy.words import FAILED, OK, Verdict

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = ("group", "case", "backend", "verdict", "cause", "max_ulp")
_COLUMNS = (*_SHOWN[:3], "dtype", *_SHOWN[3:], "distance", "ok", "reason", "evidence")
_MOST_SHOWN = 30


@dataclass(frozen=True)
class StressRow:
    """One backend on one case. A row that fails keeps the case's arguments, to run it again."""

    group: str
    case: str
    backend: str
    dtype: str
    verdict: Verdict
    cause: str | None = None
    max_ulp: float | None = None
    distance: float | None = None
    reason: str = ""
    evidence: str = ""
    inputs: Any = field(default=None, repr=False, compare=False, metadata={"stored": False})
    kwargs: Any = field(default=None, repr=False, compare=False, metadata={"stored": False})
    #: The number of elements judged.
    count: int | None = field(default=None, repr=False)
    #: If there are several outputs, the verdict and the figures of each, by its path.
    outputs: dict[str, dict[str, Any]] | None = field(default=None, repr=False, compare=False)
    #: The size of the true values, by which `diff` tells two functions apart.
    signal: tuple[int, float] | None = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.verdict in OK

    @property
    def failed(self) -> bool:
        return self.verdict in FAILED


@dataclass(frozen=True, repr=False)
class Stress(Gated):
    """Every case on every backend."""

    rows: tuple[StressRow, ...]
    #: The function's name.
    name: str = ""

    def __iter__(self) -> Iterator[StressRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def objections(self) -> list[str]:
        """The rows that are neither ok nor skipped, and the backends that no row judged."""
        return objections_to(Outcome(r.backend, r.verdict, r.reason, r.count, r.case) for r in self)

    @property
    def failures(self) -> tuple[StressRow, ...]:
        """The rows that are `inaccurate`, `wrong` or `error`."""
        return tuple(row for row in self.rows if row.failed)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        cells = [[getattr(row, name) for name in _COLUMNS] for row in self.rows]
        return pd.DataFrame(cells, columns=_COLUMNS).astype({"max_ulp": float, "distance": float})

    def _tally(self) -> tuple[list[str], list[list[object]]]:
        counts = Counter((row.backend, row.verdict) for row in self.rows)
        seen = [name for name in Verdict if any(verdict == name for _, verdict in counts)]
        backends = dict.fromkeys(row.backend for row in self.rows)
        return ["backend", *seen], [[b, *(counts[b, name] for name in seen)] for b in backends]

    def _findings(self) -> tuple[list[list[object]], str]:
        found = [row for row in self.rows if row.failed or row.cause == "nondeterminism"]
        cells = [[getattr(row, name) for name in _SHOWN] for row in found[:_MOST_SHOWN]]
        left = len(found) - len(cells)
        return cells, f"and {left} more in to_frame()" if left else ""

    def __repr__(self) -> str:
        cells, more = self._findings()
        findings = "\n" + text_table(_SHOWN, cells) if cells else ""
        return "\n".join(filter(None, (text_table(*self._tally()), findings, more)))

    def _repr_html_(self) -> str:
        cells, more = self._findings()
        caption = f"Findings ({more})" if more else "Findings"
        return html_table(*self._tally()) + (html_table(_SHOWN, cells, caption) if cells else "")
