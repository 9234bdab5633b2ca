"""Errors as colour: over two arguments, over a tensor's positions, over special values.

A cell that covers several elements shows the worst of them.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from accuracy.display.plots.canvas import WIDTH, Canvas, plain
from accuracy.display.plots.curves import draw_points, key
from accuracy.display.plots.elements import (
    RING,
    Raster,
    backends_of,
    elements_of,
    extent,
    is_measured,
    measured_parts,
    state_of,
    subject,
)
from accuracy.display.plots.palette import BLUE, FAINT, INK, backend_looks, ink_on
from accuracy.display.plots.scales import InputScale, number, ulps
from accuracy.errors import AccuracyError
from accuracy.floats import format_of

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep
    from accuracy.verdict.results import Comparison, Measurement

# In order of precedence within a cell: one unknown element must not hide a measured error.
_LEVELS = (
    ("≤ 0.5", "#dcebf5"),
    ("≤ 1", "#a9cfe8"),
    ("unknown", "#a9a4bd"),
    ("≤ 4", "#fbeaa5"),
    ("≤ 16", "#f9cb5c"),
    ("≤ 256", "#f09a2b"),
    ("≤ 4,096", "#d5620b"),
    ("≤ 65,536", "#a03a05"),
    ("more", "#662506"),
    ("∞ or NaN", "#000000"),
)
_UNKNOWN, _EMPTY = 2, -1
#: A picture is no finer than its pixels, or a single wrong column could go unseen.
_CELLS, _POINTS = 160, 2**16
_EDGES = np.array([0.5, 1, 1, 4, 16, 256, 4096, 65536, np.finfo(np.float64).max])
_STYLE: dict[str, Any] = {
    "cmap": ListedColormap(["white", *(colour for _, colour in _LEVELS)]),
    "vmin": _EMPTY - 0.5,
    "vmax": len(_LEVELS) - 0.5,
}
_HALO: dict[str, Any] = {"path_effects": [withStroke(linewidth=3.2, foreground="white")]}
_CLASSES = (
    *("−∞", "−huge", "−normal", "−tiny", "−subnormal", "−0"),
    *("+0", "subnormal", "tiny", "normal", "huge", "+∞", "NaN"),
)


def two_argument_map(canvas: Canvas, result: Sweep | Comparison) -> None:
    """The error over the plane of the first two arguments."""
    elements = elements_of(result, 2)
    x, y = elements.arguments[:2]
    scales = [_subnormals_together(InputScale.of(v), elements.dtype) for v in (x, y)]
    sizes = [max(1, min(96, len(np.unique(v)) // 2, int(math.sqrt(len(v)) / 2))) for v in (x, y)]
    edges = [s.at(np.linspace(0, 1, n + 1)) for s, n in zip(scales, sizes, strict=True)]
    panels = _panels(canvas, result, f"Error of {subject(result)} over both arguments", 4.2)
    grids = []
    for label in elements.errors:
        ax, (arguments, errors) = panels[label], elements.of(label)
        cells = [
            np.minimum((scale.share(values) * size).astype(int), size - 1)
            for scale, values, size in zip(scales, arguments, sizes, strict=False)
        ]
        grids.append(_worst_levels(errors, (cells[1], cells[0]), (sizes[1], sizes[0])))
        ax.pcolormesh(*edges, grids[-1], rasterized=True, **_STYLE)
        if (found := elements.found.get(label)) is not None:
            ax.plot(scales[0].place(found[0]), scales[1].place(found[1]), **RING, **_HALO)
            ax.set_title(f"{plain(label, 22)}: ○ {' and '.join(map(ulps, found[-1]))} ULP", size=10)
        scales[0].apply(ax, "x", ticks=8, margin=0)
        scales[1].apply(ax, "y", ticks=8, margin=0)
        ax.tick_params("x", labelrotation=90 * (len(panels) > 1))
        spacing = [" (by binade)" * (scale.smallest is not None) for scale in scales]
        ax.set(xlabel=f"first argument{spacing[0]}", ylabel=f"second argument{spacing[1]}")
    _share_rows(panels, elements.errors)
    _key(canvas, grids, f" (○ {RING['label']})" * bool(elements.found))


def error_by_position(canvas: Canvas, result: Comparison | Measurement) -> None:
    """Where in the output the errors sit. Of several outputs, each backend shows its worst."""
    worst = {
        label: max(parts, key=lambda part: np.nan_to_num(part.max_ulp, nan=-1))
        for label, each in backends_of(result).items()
        if (parts := measured_parts(each))
    }
    if not worst:
        raise AccuracyError("this result was stored without its tensors; use kind='distribution'")
    title = f"Where the errors of {subject(result)} sit"
    shape, *others = {part.output.shape for part in worst.values()}
    if not others and sum(size > 1 for size in shape) < 2:
        cells = Raster(shape, _POINTS, _POINTS)
        errors = {label: cells.worst_errors(part).ravel() for label, part in worst.items()}
        _along_a_line(canvas, result, title, errors, math.prod(cells.steps))
        return
    panels, grids, outlined = _panels(canvas, result, title, 3.9), [], False
    for label, part in worst.items():
        ax, each = panels[label], part.output
        cells = Raster(each.shape, _CELLS, _CELLS)
        grids.append(_levels(cells.worst_errors(part)))
        height, width = (n * step - 0.5 for n, step in zip(cells.grid, cells.steps, strict=True))
        corners = (-0.5, width, height, -0.5)
        ax.imshow(grids[-1], aspect="auto", extent=corners, interpolation="nearest", **_STYLE)
        # Among many elements some are near zero, and so many ULP off, in every cell.
        if part.failing is not None and max(cells.steps) > 1:
            _outline(ax, cells.any(part.failing), cells.steps)
            outlined = True
        ax.spines[:].set_visible(False)
        ax.set_title(plain(f"{label}{part.path} {list(each.shape)}", 44), size=10)
        ax.set_xlabel("index in the last dimension")
        ax.set_ylabel("row" if each.ndim < 3 else "row (leading dimensions flattened)")
        for side in (ax.xaxis, ax.yaxis):
            side.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    _key(canvas, grids, " (cells with failing elements are outlined)" * outlined)


def _outline(ax: Axes, marked: np.ndarray, steps: list[int]) -> None:
    padded, (height, width) = np.pad(marked, 1), steps
    style: dict[str, Any] = {"color": BLUE, "linewidth": 1.5, "clip_on": False}
    rows, columns = np.nonzero(np.diff(padded[:, 1:-1], axis=0))
    ax.hlines(rows * height - 0.5, columns * width - 0.5, (columns + 1) * width - 0.5, **style)
    rows, columns = np.nonzero(np.diff(padded[1:-1], axis=1))
    ax.vlines(columns * width - 0.5, rows * height - 0.5, (rows + 1) * height - 0.5, **style)


def special_values(canvas: Canvas, result: Sweep | Comparison) -> None:
    """The worst error for each class of input, or each pair of classes."""
    elements = elements_of(result, 1)
    classified = {}
    for label in elements.errors:
        arguments, errors = elements.of(label)
        classified[label] = [_classify(x, elements.dtype) for x in arguments[:2]], errors
    title = f"Worst error of {subject(result)} for each class of input"
    size, grids = len(_CLASSES), []
    if len(elements.arguments) == 1:
        labels = list(backends_of(result))
        ax = canvas.axes(title, height=1.9 + 0.36 * len(labels))
        grids.append(np.full((len(labels), size), _EMPTY))
        for label, (classes, errors) in classified.items():
            row = labels.index(label)
            grids[0][row] = _worst_levels(errors, (classes[0],), (size,))
            for column in np.unique(classes[0]):
                worst = np.fmax.reduce(errors[classes[0] == column])
                text = "?" if np.isnan(worst) else number(worst, 2)
                colour = _ink(grids[0][row, column])
                ax.text(column, row, text, ha="center", va="center", size=8, color=colour)
        names = [
            plain(label, 30) + ("" if label in elements.errors else f" ({state_of(each)})")
            for label, each in backends_of(result).items()
        ]
        _class_grid(ax, grids[0], names, "input")
    else:
        panels = _panels(canvas, result, title, 4.4 if len(result) == 3 else 4.9)
        for label, (classes, errors) in classified.items():
            grids.append(_worst_levels(errors, (classes[1], classes[0]), (size, size)))
            _class_grid(panels[label], grids[-1], list(_CLASSES), "first argument")
            panels[label].set_ylabel("second argument")
            panels[label].tick_params(labelsize=8)
            panels[label].invert_yaxis()
        _share_rows(panels, elements.errors)
    _key(canvas, grids, " (the square of a tiny input underflows, that of a huge one overflows)")


def largest_errors(canvas: Canvas, result: Any) -> None:
    """The largest error of each sweep in a list or mapping, by function, dtype and backend."""
    pairs = result.items() if isinstance(result, Mapping) else ((s.name, s) for s in result)
    cells: dict[tuple[str, str], Any] = {}
    for name, sweep in pairs:
        where = sweep.format.name + extent(sweep)
        column = {label: f"{plain(label, 18)}\n{where}" for label in sweep}
        row = plain(name, 30)
        while any((row, each) in cells for each in column.values()):
            row += "′"  # another sweep of the same name
        cells |= {(row, column[label]): sweep[label] for label in sweep}
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    height, width = 1.7 + 0.32 * len(rows), max(WIDTH, 1.2 + 1.5 * len(columns))
    ax = canvas.axes("Largest error of each function, in ULP", height=height, width=width)
    grid = np.full((len(rows), len(columns)), _EMPTY)
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9 - 2 * (len(columns) > 4)}
    for (row, name), each in cells.items():
        y, x = rows.index(row), columns.index(name)
        text = state_of(each)
        if is_measured(each):
            # As in every cell, an unknown element outranks only the errors that are fine.
            finite = [each.max_finite_ulp] * (each.count > each.special_mismatches)
            worst = [*finite, *[math.nan] * bool(each.unknown)] or [math.inf]
            grid[y, x] = _levels(np.array(worst)).max()
            text = "; ".join([*map(ulps, finite), *["unknown"] * bool(each.unknown)])
        # Wrong special values take a part of the cell, so that one of them does not hide the rest.
        tab = 0.5 * bool(each.special_mismatches)
        if tab:
            corner = x + 0.495 - tab, y - 0.47
            ax.add_artist(Rectangle(corner, tab, 0.94, color="black", lw=0, zorder=2))
            count = f"{number(each.special_mismatches, 2)} wrong"
            ax.text(x + 0.495 - tab / 2, y, count, color="white", **style)
        ax.text(x - tab / 2, y, text, color=_ink(grid[y, x]), **style)
    _tiles(ax, grid, rows)
    ax.xaxis.tick_top()
    ax.set_xticks(range(len(columns)), columns)
    ax.tick_params(length=0, labelsize=9)
    wrong = any(each.special_mismatches for each in cells.values())
    _key(canvas, [grid], " (on black, how many inputs give a wrong NaN or infinity)" * wrong)


def _classify(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Each value's index in _CLASSES."""
    # Integers have no classes of their own, and fall into those of float32.
    fmt = format_of(dtype if dtype.is_floating_point or dtype.is_complex else torch.float32)
    bounds = [0, np.nextafter(fmt.smallest_normal, 0), fmt.smallest_normal**0.5, fmt.largest**0.5]
    rank = np.searchsorted([*bounds, fmt.largest], np.abs(values))
    return np.where(np.isnan(values), 12, np.where(np.signbit(values), 5 - rank, 6 + rank))


def _tiles(ax: Axes, grid: np.ndarray, rows: list[str]) -> None:
    edges = [np.arange(size + 1) - 0.5 for size in grid.shape[::-1]]
    ax.pcolormesh(*edges, grid, edgecolors="white", linewidth=1, **_STYLE)
    ax.invert_yaxis()
    ax.set_yticks(range(len(rows)), rows)
    ax.spines[:].set_visible(False)


def _class_grid(ax: Axes, grid: np.ndarray, rows: list[str], name: str) -> None:
    _tiles(ax, grid, rows)
    ax.set_xticks(range(len(_CLASSES)), _CLASSES, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_xlabel(name)


def _along_a_line(
    canvas: Canvas, result: Any, title: str, errors: dict[str, np.ndarray], step: int
) -> None:
    ax = canvas.axes(title)
    length = len(next(iter(errors.values()))) * step
    scale = InputScale(-0.5, length - 0.5, None)
    scale.apply(ax)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    ax.set_xlabel("index in the output")
    looks = backend_looks(backends_of(result))
    draw_points(ax, scale, np.arange(0, length, step, dtype=float), errors, looks)
    canvas.legend(key(result, looks))


def _subnormals_together(scale: InputScale, dtype: torch.dtype) -> InputScale:
    """Sweeps sample the subnormals as one binade, so more room for them would stay empty."""
    if scale.smallest is None or not dtype.is_floating_point:
        return scale
    return replace(scale, smallest=max(scale.smallest, format_of(dtype).smallest_normal))


def _share_rows(panels: dict[str, Axes], drawn: Container[str]) -> None:
    """Label the vertical axis once in each row of panels."""
    rows = set()
    for label, ax in panels.items():
        if label in drawn:
            if (row := round(ax.get_position().y0, 3)) in rows:
                ax.set_ylabel("")
                ax.tick_params(labelleft=False)
            rows.add(row)


def _panels(canvas: Canvas, result: Any, title: str, height: float) -> dict[str, Axes]:
    """A panel for each backend. One that has no errors to show says why."""
    backends = backends_of(result)
    axes = canvas.panels(title, len(backends), height=height)
    for ax, (label, each) in zip(axes, backends.items(), strict=True):
        ax.set_title(plain(label, 40), size=10)
        if not (each.count or each.unknown):
            ax.set_axis_off()
            ax.text(0.5, 0.5, state_of(each), ha="center", color=FAINT, transform=ax.transAxes)
    return dict(zip(backends, axes, strict=True))


def _ink(level: int) -> str:
    return INK if level == _EMPTY else ink_on(_LEVELS[level][1])


def _levels(errors: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(errors), _UNKNOWN, np.searchsorted(_EDGES, errors)).astype(np.int8)


def _worst_levels(
    errors: np.ndarray, cells: tuple[np.ndarray, ...], shape: tuple[int, ...]
) -> np.ndarray:
    grid = np.full(shape, _EMPTY, dtype=np.int8)
    np.maximum.at(grid, cells, _levels(errors))
    return grid


def _key(canvas: Canvas, grids: list[np.ndarray], note: str = "") -> None:
    seen = {int(level) for grid in grids for level in np.unique(grid)}
    shown = [level for level in range(len(_LEVELS)) if level != _UNKNOWN]
    shown += [_UNKNOWN] * (_UNKNOWN in seen)
    patches = [Patch(color=_LEVELS[level][1], label=_LEVELS[level][0]) for level in shown]
    if _EMPTY in seen:
        patches.append(
            Patch(facecolor="white", edgecolor=FAINT, linewidth=0.5, label="not measured")
        )
    canvas.legend(patches, title=f"error in ULP{note}")
