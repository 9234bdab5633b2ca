"""What `stress` returns: a row for each case and backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from accuracy.gate import Gated, Outcome, objections_to
from accuracy.tables import Shown, Table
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
class Stress(Gated, Shown):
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

    def _blocks(self) -> Iterable[str | Table]:
        counts = Counter((row.backend, row.verdict) for row in self.rows)
        seen = [name for name in Verdict if any(verdict == name for _, verdict in counts)]
        backends = dict.fromkeys(row.backend for row in self.rows)
        yield Table(["backend", *seen], [[b, *(counts[b, x] for x in seen)] for b in backends])
        found = [row for row in self.rows if row.failed or row.cause == "nondeterminism"]
        if cells := [[getattr(row, name) for name in _SHOWN] for row in found[:_MOST_SHOWN]]:
            yield Table(_SHOWN, cells)
        if left := len(found) - len(cells):
            yield f"and {left} more in to_frame()"
