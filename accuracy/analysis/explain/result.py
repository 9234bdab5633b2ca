"""What `explain` returns: a row for each step, the culprit, and the layers to keep in float32."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING

from torch import nn

from accuracy.analysis.explain.keeping import with_float32
from accuracy.errors import AccuracyError
from accuracy.tables import Shown, Table
from accuracy.verdict.deferred import Deferred
from accuracy.verdict.modules import Modules

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = ("step", "module", "op", "source", "dtype", "inherited", "added", "total", "share")
_MOST_SHOWN = 12


@dataclass(frozen=True, eq=False)
class StepError:
    """The errors at one step.

    Each is the RMS error over the RMS of the step's true values, or for integers the share that
    differ. It is inf for a wrong NaN or infinity, and NaN where it could not be measured.
    """

    index: int
    #: Empty if the module at fault is known, but not which of its steps.
    op: str
    #: The path of its module, its file and line, and its result's dtype.
    module: str
    source: str
    dtype: str
    #: The error that the step would have if it were exact, on the operands that it really got.
    inherited: float
    #: Its result against the exact result on those operands.
    added: float
    #: Its result against the precise value.
    total: float
    #: Its part of the squared error of the outputs. The shares sum to about 1.
    share: float

    @property
    def place(self) -> str:
        """The operator, with its module and line."""
        module = f" in {self.module}" if self.module else ""
        source = f" ({os.path.basename(self.source)})" if self.source else ""
        return f"{self.op}{module}{source}" if self.op else self.module


@dataclass(frozen=True)
class Advice:
    """The `layers` to keep in float32, with the outputs' measured error before and after."""

    layers: tuple[str, ...]
    error_before: float
    error_after: float
    #: The error that `within` was asked for.
    target: float | None = None
    _unrounded: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    _search: Callable[[float], Advice] | None = field(default=None, repr=False, compare=False)

    def apply(self, model: nn.Module) -> nn.Module:
        """A copy of the model that keeps these layers in float32. It is called as the model is."""
        return with_float32(model, self.layers, self._unrounded)

    def within(self, error: float) -> Advice:
        """Other advice: few layers with which the outputs' relative RMS error is under this."""
        if isinstance(error, bool) or not isinstance(error, numbers.Real) or not error > 0:
            raise AccuracyError(f"error must be a number above 0, such as 0.01, not {error!r}")
        if self._search is None:
            raise AccuracyError("this advice no longer has its model; call explain again")
        return self._search(float(error))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_search": None}

    def __str__(self) -> str:
        if self.target is not None and self.error_before < self.target:
            return (
                f"The error is {self.error_before:.3g}, which is under {self.target:.3g} already."
            )
        if not self.layers:
            return "Keeping a few layers in float32 was tried, and did not lower the error."
        change = f"fell from {self.error_before:.3g} to {self.error_after:.3g}"
        if self.error_before == math.inf:
            change = f"was {self.error_after:.3g}, with no wrong NaN or infinity"
        if self.target is not None and self.error_after >= self.target:
            change += f". No choice that was tried reaches {self.target:.3g}"
        return f"Keep {', '.join(self.layers)} in float32: in a run that did, the error {change}."


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Shown):
    """Where a backend's error enters. `reason` says it in words, or why there is no culprit."""

    backend: str
    reason: Deferred[str] = Deferred(str)  # noqa: RUF009
    #: The RMS error of the outputs over the RMS of their true values.
    error: Deferred[float] = Deferred(lambda: math.nan)  # noqa: RUF009
    #: For a port, only those of the module at fault.
    steps: Deferred[tuple[StepError, ...]] = Deferred(tuple)  # noqa: RUF009
    #: The step to blame, or None. A sound program has one too: its most costly rounding.
    culprit: Deferred[StepError | None] = Deferred(lambda: None)  # noqa: RUF009
    #: A later step that magnifies the culprit's error, as a cancelling subtraction does.
    amplifier: Deferred[StepError | None] = Deferred(lambda: None)  # noqa: RUF009
    #: None unless fn has layers that work in less than float32.
    advice: Deferred[Advice | None] = Deferred(lambda: None)  # noqa: RUF009
    #: Empty unless fn is a module, and the backend's modules can be seen.
    modules: Deferred[Modules] = Deferred(Modules)  # noqa: RUF009

    def __iter__(self) -> Iterator[StepError]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def to_frame(self) -> pd.DataFrame:
        """A row for each step, in the order they run."""
        import pandas as pd

        rows = [asdict(step) | {"culprit": step is self.culprit} for step in self.steps]
        columns = [*(entry.name for entry in fields(StepError)), "culprit"]
        return pd.DataFrame(rows, columns=columns).rename(columns={"index": "step"})

    def _rows(self) -> list[list[object]]:
        def weight(step: StepError) -> tuple[bool, float, float]:
            named = step is self.culprit or step is self.amplifier
            return named, abs(_known(step.share) or 0.0), _known(step.added) or 0.0

        shown = sorted(self.steps, key=weight, reverse=True)[:_MOST_SHOWN]
        return [
            [
                f"{step.index}{' *' * (step is self.culprit)}",
                *(step.module, step.op, os.path.basename(step.source), step.dtype),
                *map(_known, (step.inherited, step.added, step.total, step.share)),
            ]
            for step in sorted(shown, key=lambda step: step.index)
        ]

    def _notes(self) -> list[str]:
        notes = [f"{self.backend}: {self.reason}"]
        if self._is_of_a_port:
            return notes
        notes += [str(self.advice)] if self.advice else []
        if len(self) > _MOST_SHOWN:
            notes.append(f"The {_MOST_SHOWN} steps of {len(self)} that matter most:")
        return notes

    @property
    def _is_of_a_port(self) -> bool:
        """It then shows its modules, and not what would take the whole model to compute."""
        return self.backend != "eager" and bool(self.modules)

    def __getstate__(self) -> dict[str, object]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def _blocks(self) -> Iterable[str | Table]:
        yield from self._notes()
        if self._is_of_a_port:
            yield from self.modules._blocks()
        elif self.steps:
            yield Table(_SHOWN, self._rows())


def _known(figure: float) -> float | None:
    return None if math.isnan(figure) else figure
