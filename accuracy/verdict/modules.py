"""The verdicts on a model's module calls, each on the operands that it really got."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, overload

from accuracy.tables import Shown, Table
from accuracy.verdict.deferred import Deferred
from accuracy.verdict.results import Cause
from accuracy.words import OK, Verdict

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = ("path", "kind", "direction", "verdict", "cause", "error", "max_ulp")
_COLUMNS = (*_SHOWN, "ok", "depth", "dtype", "smallest", "largest", "reason")
_MOST_SHOWN = 12


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """The verdict on a module's own code in one call: on what it handed to its children and what
    it returned, with its operands and its children's results taken as they really were."""

    #: As in `fn.named_modules()`, so the model itself has "".
    path: str
    #: The name of its class in `fn`.
    kind: str
    #: "forward" or "backward".
    direction: str
    verdict: Verdict
    reason: str = ""
    #: The RMS error over the RMS of the true values, in its worst tensor. It is inf for a wrong
    #: NaN or infinity, and NaN where it could not be measured.
    error: float = 0.0
    max_ulp: float = 0.0
    #: That of its first float result, and the range of that result's finite nonzero magnitudes.
    dtype: str = ""
    smallest: float = math.nan
    largest: float = math.nan
    #: Whether it is beyond the budget only where eager is too, and by about as much. If that
    #: costs the tensor no more than a few roundings, it is `within_budget` all the same.
    shared: bool = False
    #: They are sought only where the verdict is not ok.
    causes: Deferred[tuple[Cause, ...]] = Deferred(tuple)  # noqa: RUF009
    #: For the explorer: words for each tensor that it made, the worst first, and its trial.
    _trials: Mapping[str, Callable[[], Any]] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict in OK

    @property
    def cause(self) -> str | None:
        """The name of the first cause."""
        return str(self.causes[0].name) if self.causes else None

    @property
    def depth(self) -> int:
        """How many modules it lies in."""
        return self.path.count(".") + bool(self.path)

    @property
    def place(self) -> str:
        """Words that name it in a sentence."""
        name = f"{self.path or 'the model itself'} ({self.kind})"
        return f"the backward pass of {name}" if self.direction == "backward" else name

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)} | {"_trials": {}}


@dataclass(frozen=True, eq=False, repr=False)
class Modules(Sequence[ModuleCall], Shown):
    """A row for each module call, in the order in which they finish."""

    rows: tuple[ModuleCall, ...] = ()

    @overload
    def __getitem__(self, index: int) -> ModuleCall: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[ModuleCall]: ...
    def __getitem__(self, index: int | slice) -> ModuleCall | Sequence[ModuleCall]:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        cells = [[getattr(row, name) for name in _COLUMNS] for row in self]
        return pd.DataFrame(cells, columns=list(_COLUMNS))

    def tally(self) -> str:
        """How many calls have each verdict, in words."""
        counts = Counter(row.verdict for row in self)
        verdicts = ", ".join(f"{n} {verdict}" for verdict, n in counts.items())
        return f"{len(self)} module calls" + f": {verdicts}" * bool(self)

    def _title(self) -> str:
        return self.tally() + f". The {_MOST_SHOWN} that matter most:" * (len(self) > _MOST_SHOWN)

    def _cells(self) -> list[list[object]]:
        ranked = sorted(self, key=lambda row: (row.ok, -row.error if row.ok else 0))
        shown = ranked[:_MOST_SHOWN]
        return [[getattr(row, name) for name in _SHOWN] for row in self if row in shown]

    def _blocks(self) -> Iterable[str | Table]:
        yield Table(_SHOWN, self._cells(), self._title())
