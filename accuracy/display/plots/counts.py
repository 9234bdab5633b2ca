"""Counts as bars: a survey's verdicts and pass rules, a diff's changes, a log's failures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.elements import extent
from accuracy.display.plots.palette import INK, ORANGE, VERDICTS, WASH, backend_looks

if TYPE_CHECKING:
    from accuracy.logs import Failures
    from accuracy.studies.diff import Diff
    from accuracy.studies.survey.result import Survey

_MOST_BARS = 25


def verdict_counts(canvas: Canvas, result: Survey) -> None:
    """How each backend's cases were judged."""
    frame = result.to_frame()
    counts = Counter(zip(frame.backend, frame.verdict, strict=True))
    colours = {name: look.colour for name, look in VERDICTS.items()} | {"skipped": "#d0d4d9"}
    _stacked(canvas, f"Verdicts of each backend{extent(result)}", "cases", counts, colours)


def rule_disagreements(canvas: Canvas, result: Survey) -> None:
    """How often each project's pass rule contradicts the verdict."""
    totals = result.disagreements().groupby("rule", sort=False)[["false_alarms", "misses"]].sum()
    names = {"false_alarms": "fails a result that is ok", "misses": "passes one that is not"}
    counts = {(rule, names[k]): int(row[k]) for rule, row in totals.iterrows() for k in names}
    colours = dict(zip(names.values(), (ORANGE, "#882255"), strict=True))
    title = f"Where the usual pass rules disagree with the verdict{extent(result)}"
    _stacked(canvas, title, "cases", counts, colours)


def change_counts(canvas: Canvas, result: Diff) -> None:
    """What changed between two runs, on each backend."""
    frame = result.to_frame()
    counts = Counter(zip(frame.change, frame.backend, strict=True))
    colours = {label: look.colour for label, look in backend_looks(frame.backend).items()}
    _stacked(canvas, "Changes between the two runs", "cases", counts, colours)


def failure_counts(canvas: Canvas, result: Failures) -> None:
    """A log's failures by operator and dtype."""
    keys = [(each.op or "operator not given", each.dtype or "dtype not given") for each in result]
    order = [name for name, _ in Counter(op for op, _ in keys).most_common()]
    counts = Counter(sorted(keys, key=lambda key: order.index(key[0])))
    colours = {label: look.colour for label, look in backend_looks(d for _, d in keys).items()}
    _stacked(canvas, "Failures of each operator", "failures", counts, colours)


def _stacked(
    canvas: Canvas,
    title: str,
    unit: str,
    counts: Mapping[tuple[str, str], int],
    colours: Mapping[str, str],
) -> None:
    """A bar for each first key, divided by the second."""
    names: Sequence[str] = list(dict.fromkeys(name for name, _ in counts))
    if not names:
        canvas.message(title, "There are none.")
        return
    if len(names) > _MOST_BARS:
        title += f": the first {_MOST_BARS} of {len(names):,}"
        names = names[:_MOST_BARS]
    ax = canvas.axes(title, height=1.5 + 0.3 * len(names), width=8)
    totals, handles = np.zeros(len(names)), []
    for part, colour in colours.items():
        sizes = np.array([counts.get((name, part), 0) for name in names])
        if sizes.any():
            ax.barh(range(len(names)), sizes, 0.7, totals, color=colour, edgecolor="white", lw=0.5)
            handles.append(Patch(color=colour, label=plain(part, 40)))
            totals += sizes
    for y, total in enumerate(totals):
        ax.text(total, y, f" {total:,.0f}", va="center", size=9, color=INK)
    ax.set_yticks(range(len(names)), [plain(name, 44) for name in names])
    ax.set(xlabel=unit, xlim=(0, 1.08 * max(totals.max(), 1)), ylim=(len(names) - 0.4, -0.6))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(axis="x", color=WASH)
    canvas.legend(handles)
