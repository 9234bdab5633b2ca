"""Errors over their budget, across a part of an output."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.palette import INK
from accuracy.display.plots.scales import number

# The upper end of each level, its name and its colour. Blue passes.
_LEVELS = (
    (0.1, "≤ 0.1", "#e3eff8"),
    (0.3, "≤ 0.3", "#b5d6ec"),
    (1, "≤ 1", "#74b2dc"),
    (3, "≤ 3", "#f9cb5c"),
    (10, "≤ 10", "#f09a2b"),
    (1000, "≤ 1,000", "#c24e00"),
    (float(np.finfo(np.float32).max), "more", "#662506"),
    (math.inf, "∞", "#000000"),
    (math.nan, "unknown", "#a9a4bd"),
)
_DARK = range(5, 8)
_MOST_LABELLED = 8


def budget_map(
    canvas: Canvas,
    ratios: np.ndarray,
    edges: tuple[Sequence[int], Sequence[int]],
    picked: tuple[int, int],
    dimensions: int,
) -> None:
    """`ratios` has a cell between each two of the `edges` of the rows and of the columns."""
    rows, columns = (np.subtract(each, 0.5) for each in edges)
    single = all(len(each) - 1 == each[-1] - each[0] for each in edges)
    title = "Error ÷ budget" + ", the worst in each cell" * (not single)
    ax = canvas.axes(title, width=4.7, height=4.7 if dimensions > 1 else 2.4)
    levels = np.searchsorted([end for end, _, _ in _LEVELS[:-1]], ratios)  # NaN sorts last
    colours = ListedColormap([colour for _, _, colour in _LEVELS])
    ax.pcolormesh(columns, rows, levels, cmap=colours, vmin=-0.5, vmax=len(_LEVELS) - 0.5)
    if single and max(ratios.shape) <= _MOST_LABELLED:
        for (y, x), ratio in np.ndenumerate(ratios):
            text = _label(float(ratio))
            ink = "white" if levels[y, x] in _DARK else INK
            ax.text(edges[1][x], edges[0][y], text, ha="center", va="center", size=8, color=ink)
    # The mark is around the element, and never too small to see.
    height, width = (max(1, (each[-1] - each[0]) / 32) for each in edges)
    corner = picked[1] - width / 2, picked[0] - height / 2
    for colour, line in (("white", 3.5), (INK, 1.5)):
        mark = Rectangle(corner, width, height, fill=False, ec=colour, lw=line, clip_on=False)
        ax.add_artist(mark).set_in_layout(False)
    ax.set(xlim=(columns[0], columns[-1]), ylim=(rows[-1], rows[0]))
    ax.spines[:].set_visible(False)
    for side in (ax.xaxis, ax.yaxis):
        side.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        side.set_major_formatter(StrMethodFormatter("{x:z.0f}"))
    ax.set_xlabel("index in the last dimension" if dimensions > 1 else "index")
    if dimensions > 1:
        ax.set_ylabel("row" + " (leading dimensions flattened)" * (dimensions > 2))
    else:
        ax.set_yticks([])
    shown = _LEVELS if np.isnan(ratios).any() else _LEVELS[:-1]
    handles = [Patch(color=colour, label=name) for _, name, colour in shown]
    canvas.legend(handles, title="an element fails above 1")


def _label(ratio: float) -> str:
    """Two digits, which is what the map keeps."""
    if math.isnan(ratio):
        return "?"
    if 1e20 < ratio < math.inf:  # the map keeps none over float32's range
        return f">{number(1e20)}"
    if 1 < ratio < 1.05:
        return ">1"
    return number(float(f"{ratio:.{1 if ratio >= 1e5 or ratio < 0.01 else 2}g}"))
