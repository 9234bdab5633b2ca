"""Verdicts as a grid: operators or stress cases against backends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.elements import extent
from accuracy.display.plots.palette import VERDICTS, ink_on
from accuracy.words import WORST_FIRST

if TYPE_CHECKING:
    import pandas as pd

    from accuracy.studies.stress.run import Stress
    from accuracy.studies.survey.result import Survey

_MOST_ROWS = 60


def operators_by_backend(canvas: Canvas, result: Survey) -> None:
    """Each operator's worst verdict on each backend and dtype, the worst operators first."""
    frame = result.to_frame()
    frame = frame.assign(row=frame.op.astype(str))
    title = f"Worst verdict of each operator{extent(result)}"
    _grid(canvas, frame, title, "operators", worst_first=True)


def stress_cases(canvas: Canvas, result: Stress) -> None:
    """Each case's verdict on each backend."""
    frame = result.to_frame()
    frame = frame.assign(row=frame.case.astype(str))
    _grid(canvas, frame, "Verdict of each stress case", "cases", worst_first=False)


def _grid(canvas: Canvas, frame: pd.DataFrame, title: str, noun: str, *, worst_first: bool) -> None:
    if frame.empty:
        canvas.message(title, "There are no rows.")
        return
    frame = frame.assign(rank=frame.verdict.astype(str).map(WORST_FIRST.index))
    column = frame.backend.astype(str)
    if noun == "operators" and frame.dtype.nunique() > 1:
        column = column + "\n" + frame.dtype.astype(str)
    backends = list(dict.fromkeys(frame.backend.astype(str)))
    columns = sorted(dict.fromkeys(column), key=lambda name: backends.index(name.split("\n")[0]))
    ranks = frame.assign(column=column).pivot_table("rank", "row", "column", "min", sort=False)
    ranks = ranks[columns]
    if worst_first or len(ranks) > _MOST_ROWS:
        order = ranks.assign(worst=ranks.min(axis=1), usual=ranks.clip(upper=5).mean(axis=1))
        ranks = ranks.loc[order.sort_values(["worst", "usual"], kind="stable").index]
    if len(ranks) > _MOST_ROWS:
        title += f": the worst {_MOST_ROWS} of {len(ranks):,} {noun}"
        ranks = ranks.head(_MOST_ROWS)
    blocks = 2 if len(ranks) > 16 and len(columns) <= 6 else 1
    length = math.ceil(len(ranks) / blocks)
    width = 9.2 if blocks > 1 else min(9.2, max(7.0, 2.6 + 0.9 * len(columns)))
    panels = canvas.panels(title, blocks, height=1.5 + 0.235 * length, width=width)
    for block, ax in enumerate(panels):
        part = ranks.iloc[block * length : (block + 1) * length]
        for y, row in enumerate(part.to_numpy(dtype=float)):
            cells = [(x, VERDICTS[WORST_FIRST[int(r)]]) for x, r in enumerate(row) if r == r]
            colours = [look.colour for _, look in cells]
            ax.broken_barh(
                [(x - 0.48, 0.96) for x, _ in cells], (y - 0.45, 0.9), color=colours, lw=0
            )
            for x, look in cells:
                ink = ink_on(look.colour)
                ax.text(x, y, look.marker, ha="center", va="center", size=8.5, color=ink)
        ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(length - 0.5, -0.5))
        ax.set_yticks(range(len(part)), [plain(_short(name), 42) for name in part.index])
        _name_columns(ax, columns, room=(width / blocks - 2) / len(columns))
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    seen = set(ranks.to_numpy().ravel())
    canvas.legend(
        [
            Patch(color=look.colour, label=f"{look.marker} {name}")
            for name, look in VERDICTS.items()
            if WORST_FIRST.index(name) in seen
        ]
    )


def _name_columns(ax: Axes, columns: Sequence[str], room: float) -> None:
    lines = [[plain(line, 24) for line in name.split("\n")] for name in columns]
    fits = 0.062 * max(len(line) for name in lines for line in name) < room
    slanted: dict[str, Any] = {"rotation": 40, "ha": "left", "rotation_mode": "anchor"}
    ax.xaxis.tick_top()
    ax.set_xticks(
        range(len(columns)),
        [("\n" if fits else " ").join(name) for name in lines],
        size=8,
        **({} if fits else slanted),
    )


def _short(name: str) -> str:
    return name.removeprefix("nn.functional.")
