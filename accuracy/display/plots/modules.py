"""A model's modules: the error of each by depth, and the range of its tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.palette import BLUE, FAINT, INK, RED, VERDICTS, WASH
from accuracy.display.plots.scales import LogScale, decades, number, set_ticks
from accuracy.floats import format_of
from accuracy.words import WORST_FIRST

if TYPE_CHECKING:
    from accuracy.studies.watch.result import Watch
    from accuracy.verdict.modules import ModuleCall

_NO_MODULES = "Modules are seen where fn is a model, and the backend is eager, a port or a capture."
_MOST_ROLES, _MOST_NAMED, _MOST_DEPTHS_NAMED = 60, 40, 32
#: The first number in a path, as in "layers.3.mlp" or "block3".
_DEPTH = re.compile(r"\d+(?=\.|$)")
_BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.12, 1, 128)))
_LOWEST = 2e-12
_BAND = "#dcecf6"


def error_by_module(canvas: Canvas, result: Any) -> None:
    """A row for each part of a block, and a column for each block. A cell holds its worst call."""
    title = f"Error that each module of {result.backend} adds, on its real operands"
    if not result.modules:
        canvas.message(title, _NO_MODULES)
        return
    cells: dict[str, dict[int, list[ModuleCall]]] = {}
    for row in result.modules:
        found = _DEPTH.search(row.path)
        role = _DEPTH.sub("*", row.path, count=1) or "(the model itself)"
        role += ", backward" * (row.direction == "backward")
        cells.setdefault(role, {}).setdefault(int(found[0]) if found else -1, []).append(row)
    roles = _telling(cells)
    depths = sorted({depth for role in roles for depth in cells[role]})
    errors = np.full((len(roles), len(depths)), np.nan)
    ax = canvas.axes(title, height=1.7 + 0.21 * len(roles))
    marks: dict[str, Artist] = {}
    for y, role in enumerate(roles):
        for depth, rows in cells[role].items():
            x = depths.index(depth)
            errors[y, x] = max((r.error for r in rows if not math.isnan(r.error)), default=0.0)
            verdict = min((r.verdict for r in rows), key=WORST_FIRST.index)
            if not all(r.ok for r in rows):
                marks[verdict] = _mark(ax, x, y, verdict)
    _paint(canvas, ax, errors)
    ax.set_yticks(range(len(roles)), [plain(role, 52) for role in roles], size=8)
    every = -(-len(depths) // _MOST_DEPTHS_NAMED)
    names = ["none" if depth < 0 else str(depth) for depth in depths]
    ax.set_xticks(range(0, len(depths), every), names[::every])
    left = "; the rows with the least error are left out"
    ax.set_xlabel("depth: the number at the * of the path" + left * (len(roles) < len(cells)))
    exact = [Patch(color=WASH, label="no error")] * bool((errors == 0).any())
    canvas.legend([*marks.values(), *exact])


def _telling(cells: dict[str, dict[int, list[ModuleCall]]]) -> list[str]:
    """The roles that fit, in order. Those that never err, as dropout in evaluation, give way."""

    def weight(role: str) -> tuple[bool, float]:
        rows = [row for calls in cells[role].values() for row in calls]
        return not all(row.ok for row in rows), max(np.nan_to_num(row.error) for row in rows)

    erring = [role for role in cells if any(weight(role))] or list(cells)
    kept = sorted(erring, key=weight, reverse=True)[:_MOST_ROLES]
    return [role for role in cells if role in kept]


def _mark(ax: Axes, x: int, y: int, verdict: str) -> Artist:
    look = VERDICTS[verdict]
    style: dict[str, Any] = {"ls": "", "ms": 8, "mfc": look.colour, "mec": INK, "mew": 0.7}
    marker = {"wrong": "X", "inaccurate": "D"}.get(verdict, "o")
    return ax.plot(x, y, marker=marker, label=verdict, zorder=3, **style)[0]


def _paint(canvas: Canvas, ax: Axes, errors: np.ndarray) -> None:
    usual = errors[np.isfinite(errors) & (errors > 0)]
    low, high = (usual.min(), usual.max()) if usual.size else (1e-3, 1e-2)
    low, high = 10.0 ** math.floor(math.log10(low)), 10.0 ** math.floor(math.log10(high) + 1)
    shown = np.where(errors == 0, low / 10, np.minimum(errors, high))
    edges = (np.arange(size + 1) - 0.5 for size in errors.shape[::-1])
    colours, norm = _BLUES.with_extremes(under=WASH), LogNorm(low, high)
    mesh = ax.pcolormesh(*edges, shown, cmap=colours, norm=norm, edgecolors="white", lw=0.5)
    bar = canvas.figure.colorbar(mesh, ax=ax, fraction=0.04, label="RMS error ÷ RMS true value")
    set_ticks(bar.ax, "y", decades(low, high, 7))
    bar.outline.set_visible(False)  # type: ignore[operator]
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


#: A module's path, the dtype of its tensor, and that one's least and greatest magnitude.
_Span = tuple[str, str, float, float]


def ranges_of_modules(canvas: Canvas, result: Any) -> None:
    title = f"Range of each module's result on {result.backend}, against its format's"
    spans: dict[str, list[_Span]] = {}
    for row in result.modules:
        kind = "gradients" if row.direction == "backward" else "results"
        if row.dtype and row.largest > 0:
            spans.setdefault(kind, []).append((row.path, row.dtype, row.smallest, row.largest))
    _draw_ranges(canvas, title, spans, _NO_MODULES)


def ranges_of_watch(canvas: Canvas, result: Watch) -> None:
    spans: dict[str, list[_Span]] = {}
    for x in result.ranges:
        span = x.where, x.dtype, min(x.smallest, x.largest), x.largest
        spans.setdefault(f"{x.kind}s", []).append(span)
    title = "Range of each module's tensors in the watched steps, against its format's"
    _draw_ranges(canvas, title, spans, "The model was not called.")


def _draw_ranges(canvas: Canvas, title: str, spans: dict[str, list[_Span]], why: str) -> None:
    if not spans:
        canvas.message(title, why)
        return
    named = max(map(len, spans.values())) <= _MOST_NAMED
    panels = canvas.panels(title, len(spans), height=3.4 + 0.7 * named, columns=1)
    for ax, (kind, rows) in zip(panels, spans.items(), strict=True):
        _draw_spans(ax, rows, named)
        ax.set_ylabel(f"magnitude of {kind}")
    dtypes = ", ".join(dict.fromkeys(row[1] for rows in spans.values() for row in rows))
    canvas.legend(
        [
            Line2D([], [], color=BLUE, lw=2, label="smallest to largest"),
            Line2D([], [], color=RED, marker="^", ls="", label="at the format's end, or beyond"),
            Patch(color=_BAND, label=f"normal in its format ({dtypes})"),
            Line2D([], [], color=FAINT, lw=0.9, ls="--", label="float16's normal range"),
        ]
    )


def _draw_spans(ax: Axes, rows: Sequence[_Span], named: bool) -> None:
    """The formats with float32's range reach far beyond the axis, so float16's gives a scale."""
    half, x = format_of("float16"), np.arange(len(rows))
    formats = [format_of(row[1]) for row in rows]
    floor, ceiling = np.array([(fmt.smallest_normal, fmt.largest) for fmt in formats]).T
    low, high = np.array([row[2:] for row in rows]).T
    end = min(_LOWEST, high[high > 0].min(initial=1.0) / 100)  # a stray tiny value hides the rest
    scale = LogScale([*np.maximum(low, end), *high, half.smallest_subnormal, half.largest])
    scale.apply(ax, "y")
    bottom, top = ax.get_ylim()
    band = np.maximum(floor, bottom), np.minimum(ceiling, top)
    ax.bar(x, band[1] - band[0], 1, band[0], color=_BAND, lw=0, zorder=0)
    for limit in (half.smallest_normal, half.largest):
        ax.axhline(limit, color=FAINT, lw=0.9, ls="--")
    width = min(4.0, 350 / len(rows))
    ax.vlines(
        x, np.where(low < end, bottom, scale.place(low)), scale.place(high), color=BLUE, lw=width
    )
    ax.plot(x, scale.place(high), "_", color=BLUE, ms=1.6 * width)
    risky = (high >= ceiling / 8) | ((high > 0) & (high < floor))
    ax.plot(x[risky], scale.place(high[risky]), "^", color=RED, ms=6)
    ax.set_xlim(-0.5, len(rows) - 0.5)
    if named:
        names = [plain(row[0] or "(model)", 30) for row in rows]
        ax.set_xticks(x, names, rotation=50, ha="right", rotation_mode="anchor", size=8)
        return
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    peak = int(high.argmax())
    where = f"{plain(rows[peak][0] or 'the model', 50)} (at {peak})"
    ax.set_xlabel(f"modules in the order they finish; {where} is largest, {number(high[peak])}")
