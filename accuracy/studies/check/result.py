"""What `check` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from accuracy.floats import dtype_name
from accuracy.gate import Gated
from accuracy.oracle.program import tensors_of
from accuracy.tables import Shown, Table, printable
from accuracy.verdict.results import Measurement

if TYPE_CHECKING:
    import pandas as pd

_VERDICTS = ("ok", "failed", "unconfirmed", "noted", "unsupported", "unjudged")
_MOST_SHOWN = 3


@dataclass(frozen=True)
class CheckRow:
    """One case that was tried."""

    group: str
    case: str
    #: ok, failed, unconfirmed (it did not recur), noted (it fails only on request), unsupported
    #: (the kernel raised) or unjudged (eager is not ok either, or `fn` raised).
    verdict: str
    #: The errors as a multiple of what is allowed; 0 if they are plainly small.
    excess: float = 0.0
    reason: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class CheckFailure:
    """An input on which the kernel fails."""

    case: str
    inputs: tuple[Any, ...]
    measurement: Measurement
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: Values for `fn`'s parameters and buffers, by name, if it needs others than their own.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    script: str = ""
    #: Whether the inputs are a part of the case's, on which the kernel still fails.
    is_cut: bool = False
    #: The runs, for the explorer to look at element by element.
    _trial: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trial": None}

    def lines(self) -> list[str]:
        found = self.measurement
        tensors = tensors_of((self.inputs, self.kwargs))
        shapes = ", ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in tensors)
        return [
            f"{found.verdict} on {self.case}: {found.reason}",
            *(f"cause: {cause}" for cause in found.causes),
            *filter(None, [found.remedy]),
            f"inputs{', cut down' * self.is_cut}: {shapes}",
        ]

    def __repr__(self) -> str:
        return printable("\n".join(self.lines()))


@dataclass(frozen=True, eq=False, repr=False)
class Check(Gated, Shown):
    """The result of a search for an input on which a kernel is wrong. It is true if it is ok."""

    rows: tuple[CheckRow, ...]
    #: The search ends at the first, and makes it as small as it can.
    failures: tuple[CheckFailure, ...] = ()
    #: NaN, infinite and near-overflow inputs on which the kernel fails and eager does not.
    extremes: tuple[CheckFailure, ...] = ()
    #: What else was seen, and what was left out.
    notes: tuple[str, ...] = ()
    #: Why it is not ok, if that is for no failure.
    obstacles: tuple[str, ...] = ()
    name: str = ""

    @property
    def tried(self) -> int:
        """The number of cases. `to_frame()` lists them."""
        return len(self.rows)

    @property
    def passed(self) -> int:
        """The number of cases that were judged and found ok."""
        return sum(row.verdict == "ok" for row in self.rows)

    @property
    def unsupported(self) -> tuple[CheckRow, ...]:
        """The cases for which the kernel raised."""
        return tuple(row for row in self.rows if row.verdict == "unsupported")

    @property
    def script(self) -> str | None:
        """Source that fails for as long as the kernel has the fault. None if it has none."""
        return self.failures[0].script or None if self.failures else None

    def objections(self) -> list[str]:
        """The failures; or that the given input was refused, or too little was judged."""
        return [*(f"it is {failure.lines()[0]}" for failure in self.failures), *self.obstacles]

    def __bool__(self) -> bool:
        return self.ok

    def to_frame(self) -> pd.DataFrame:
        """A row for each case, in the order in which they were tried."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.rows), columns=[*CheckRow.__annotations__])

    def _blocks(self) -> Iterable[str | Table]:
        lines = [line for failure in self.failures for line in failure.lines()]
        lines += ["`.script` reproduces it"] * bool(self.script) + [*self.obstacles]
        rest = f" of {self.tried} tried" * (self.passed < self.tried)
        yield from lines or [f"the backend passes {self.passed} cases{rest}, against {self.name}"]
        counts = Counter((row.group, row.verdict) for row in self.rows)
        seen = [name for name in _VERDICTS if any(verdict == name for _, verdict in counts)]
        groups = dict.fromkeys(row.group for row in self.rows)
        yield Table(["tried", *seen], [[x, *(counts[x, name] for name in seen)] for x in groups])
        for reason, count in Counter(x.reason for x in self.unsupported).most_common(_MOST_SHOWN):
            yield f"unsupported in {count} cases: {reason}"
        for x in self.extremes[:_MOST_SHOWN]:
            yield f"at the extremes, {x.measurement.verdict} on {x.case}"
        if self.extremes:
            yield "`.extremes` has those inputs, and with extreme=True they fail the check"
        yield from self.notes
