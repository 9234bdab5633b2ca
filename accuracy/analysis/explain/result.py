"""What `explain` returns: a row for each step, the culprit, and the layers to keep in float32."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING

from accuracy.tables import html_table, printable, text_table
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
    op: str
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
        return f"{self.op}{module}{source}"


@dataclass(frozen=True)
class Advice:
    """Layers to keep in float32, with the outputs' error as measured without and with that."""

    layers: tuple[str, ...]
    error_before: float
    error_after: float

    def __str__(self) -> str:
        if not self.layers:
            return "Keeping a few layers in float32 was tried, and did not lower the error."
        return (
            f"Keep {', '.join(self.layers)} in float32: in a run that did, the error fell from "
            f"{self.error_before:.3g} to {self.error_after:.3g}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Where a backend's error enters. `reason` says it in words, or why there is no culprit."""

    backend: str
    reason: str
    #: The RMS error of the outputs over the RMS of their true values.
    error: float = math.nan
    steps: tuple[StepError, ...] = ()
    culprit: StepError | None = None
    #: A later step that magnifies the culprit's error, as a cancelling subtraction does.
    amplifier: StepError | None = None
    #: None unless fn has layers that work in less than float32.
    advice: Advice | None = None
    #: Empty unless fn is a module, and the backend's modules can be seen.
    modules: Modules = Modules()  # noqa: RUF009

    def __iter__(self) -> Iterator[StepError]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def to_frame(self) -> pd.DataFrame:
        """A row for each step, in the order they run."""
        import pandas as pd

        rows = [asdict(step) | {"culprit": step is self.culprit} for step in self.steps]
        columns = [*(field.name for field in fields(StepError)), "culprit"]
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
        notes = [f"{self.backend}: {self.reason}", *([str(self.advice)] if self.advice else [])]
        if len(self) > _MOST_SHOWN:
            notes.append(f"The {_MOST_SHOWN} steps of {len(self)} that matter most:")
        return notes

    def __repr__(self) -> str:
        table = [text_table(_SHOWN, self._rows())] if self.steps else []
        return printable("\n".join([*self._notes(), *table]))

    def _repr_html_(self) -> str:
        notes = html_table(("explanation",), [[note] for note in self._notes()])
        return notes + (html_table(_SHOWN, self._rows()) if self.steps else "")


def _known(figure: float) -> float | None:
    return None if math.isnan(figure) else figure
