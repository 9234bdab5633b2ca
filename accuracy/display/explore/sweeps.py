"""A sweep's error plot, to zoom into and to pick points from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from accuracy.display.explore.clicks import Cells, Screen
from accuracy.display.explore.panel import Panel, labelled, line, note, show
from accuracy.display.explore.point import describe_point
from accuracy.display.plots import kinds_of, plot
from accuracy.display.plots.elements import as_array
from accuracy.display.plots.palette import INK
from accuracy.display.plots.scales import InputScale
from accuracy.errors import AccuracyError
from accuracy.words import Status

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep, SweepErrors

#: For each picture that takes clicks, in how many rows and columns.
_GRIDS = {"input": (1, 92), "binades": (1, 92), "map": (22, 46)}
_ZOOM = 5


class SweepExplorer(Panel):
    """Explores a finished sweep. `FunctionExplorer` extends it with the means to run new ones."""

    def __init__(self, result: Sweep | None = None) -> None:
        super().__init__()
        self.fn: Callable[..., Any] | None = None
        self.sweep = self._whole = result
        self.picked = 0
        #: The arguments that were last picked by hand. Zooming keeps as near to them as it can.
        self._anchor = np.empty(0)
        self._panels: list[Axes] = []
        self.low, self.high = (
            labelled(widgets.Text, name, 190, placeholder=end, continuous_update=False)
            for name, end in (("From", "the least value"), ("To", "the greatest value"))
        )
        self.kind = labelled(widgets.Dropdown, "Picture", 170)
        self.notes, self.point = widgets.HTML(), widgets.HTML()
        self.cells = Cells(self, self._click)
        self.screen = Screen(self.cells)
        self.range = line(
            self.low,
            self.high,
            self.button("Zoom in", partial(self._zoom, 1 / _ZOOM), "Drawing…", "About the point"),
            self.button("Zoom out", self._zoom_out, "Drawing…"),
            self.button("All", partial(self._set_range, "", ""), "Drawing…", "The whole range"),
        )
        self.range.layout.margin = "0 16px 0 0"
        self._earlier: list[tuple[str, str]] = []
        self._picker = line(
            self.button("Worst point", self._pick),
            self.button("Previous input", partial(self._step, -1)),
            self.button("Next input", partial(self._step, 1)),
            widgets.HTML(note("Click the plot to pick the worst point there.")),
        )
        self.body = widgets.VBox([self.screen, self.notes, self._picker, self.point])
        self.on_change([self.low, self.high], self.refresh, "Sweeping…")
        self.on_change([self.kind], self._redraw, "Drawing…")
        if result is not None:
            self.arrange(line(self.range, self.kind), self.status, self.body)
            show(self.range, result.inputs is not None)
            self.action(self.refresh)()

    def refresh(self, *, keep_point: bool = False) -> None:
        """Show what the controls ask for, with the worst point picked or else the same one.

        After a mistake no earlier picture stays in view.
        """
        try:
            low, high = _bound(self.low), _bound(self.high)
            if low is not None and high is not None and low > high:
                raise AccuracyError(f"the range from {low:g} to {high:g} is empty; swap its ends")
            self.sweep = self.sweep_between(low, high)
        except BaseException:
            self.sweep = None
            show(self.body, False)
            raise
        kinds = [
            k for k in kinds_of(self.sweep) if k != "distribution" or self.sweep is self._whole
        ]
        if tuple(kinds) != self.kind.options:
            kept, earlier = self.kind.value, self.kind.options or kinds
            self.kind.options = kinds
            self.kind.value = kept if kept in kinds and kinds[0] == earlier[0] else kinds[0]
        reasons = [
            f"{k}: {e.status}: {e.reason}" for k, e in self.sweep.backends.items() if e.reason
        ]
        if self.sweep.status != Status.BOUNDED:
            reasons.append(f"The true values are {self.sweep.status}. {self.sweep.reason}")
        self.notes.value = "".join(map(note, reasons))
        show(self.body, True)
        if keep_point and self._anchor.size:
            self._keep_point()
        else:
            self._pick()

    def _redraw(self) -> None:
        if self.sweep is None:
            self.refresh()  # which states the mistake again
        else:
            self._draw()

    def sweep_between(self, low: float | None, high: float | None) -> Sweep:
        assert self._whole is not None
        return _cropped(self._whole, low, high)

    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        """The first argument, and the worst error at each. Both are empty if none were kept."""
        if self.sweep is None or self.sweep.inputs is None:
            return np.empty(0), np.empty(0)
        x = _arguments(self.sweep)[:, 0]
        kept = [each.errors for each in self.sweep.backends.values() if each.errors is not None]
        errors = [np.nan_to_num(abs(as_array(each)), nan=-1, posinf=np.inf) for each in kept]
        return x, np.max([np.full(len(x), -1.0), *errors], axis=0)

    def _scale(self) -> InputScale:
        return InputScale.of(self._points()[0], binades=self.kind.value == "binades")

    def _pick(self, index: int | None = None) -> None:
        """By default the worst point."""
        x, errors = self._points()
        self.picked, self._anchor = 0, np.empty(0)
        if x.size:
            self.picked = int(errors.argmax()) if index is None else index
            self._anchor = _arguments(self.sweep)[self.picked]
        self._draw()

    def _keep_point(self) -> None:
        """A sample of another range may lack the point, and then the nearest stands for it."""
        arguments, gaps = _arguments(self.sweep), 0.0
        for values, wanted in zip(arguments.T, self._anchor, strict=True):
            scale = InputScale.of(values)
            differs = values.view(np.int64) != wanted.view(np.int64)
            stray = differs & ~np.isfinite(values)
            gaps += abs(scale.share(values) - scale.share(wanted)) + differs * 2.0**-60 + stray
        self.picked = int(np.argmin(gaps))
        self._draw()

    def _step(self, inputs: int) -> None:
        self._pick(int(np.clip(self.picked + inputs, 0, len(self._points()[0]) - 1)))

    def _click(self, row: int, column: int) -> None:
        rows, columns = self.cells.shape
        spot = (column + 0.5) / columns, 1 - (row + 0.5) / rows
        ax = min(self._panels, key=lambda ax: _distance(ax.get_position(), spot))
        to_figure = ax.transData + ax.figure.transFigure.inverted()
        places = to_figure.transform(self._places(_arguments(self.sweep)))
        gaps = np.maximum(abs(places - spot) * (columns, rows), 0.5)
        gaps = gaps.max(1) if rows > 1 else gaps[:, 0]
        self._pick(int(np.where(gaps == gaps.min(), self._points()[1], -2).argmax()))

    def _places(self, chosen: np.ndarray) -> np.ndarray:
        """Where these rows of arguments are drawn. Only a map has a second coordinate."""
        places = np.zeros((len(chosen), 2))
        for axis in range(2 if self.kind.value == "map" else 1):
            places[:, axis] = InputScale.of(_arguments(self.sweep)[:, axis]).place(chosen[:, axis])
        return places

    def _zoom(self, factor: float) -> None:
        x, _ = self._points()
        if len(np.unique(x)) > 2 * _ZOOM:
            scale = self._scale()
            start = float(np.clip(scale.share(self._anchor[0]) - factor / 2, 0, 1 - factor))
            low, high = scale.at(np.array([start, start + factor]))
            # Rounded outwards, so that the picked point stays inside and the ends read well.
            step = 10.0 ** (math.floor(math.log10(high / 2 - low / 2)) - 1)
            ends = _outwards(low, step, math.floor), _outwards(high, step, math.ceil)
            self._earlier.append((self.low.value, self.high.value))
            self._set_range(*ends, keep_point=True)

    def _zoom_out(self) -> None:
        ends = self._earlier.pop() if self._earlier else ("", "")
        self._set_range(*ends, keep_point=True)

    def _set_range(self, low: str, high: str, *, keep_point: bool = False) -> None:
        self.low.value, self.high.value = low, high
        if not (low or high):
            self._earlier.clear()
        self.refresh(keep_point=keep_point)

    def _draw(self) -> None:
        if self.sweep is None:
            return
        x, _ = self._points()
        show(self._picker, bool(x.size))
        self.point.value = describe_point(self.sweep, self.picked, self.fn) if x.size else ""
        try:
            figure = plot(self.sweep, self.kind.value)
        except AccuracyError:
            show(self.screen, False)
            raise
        grid = _GRIDS.get(self.kind.value) if x.size else None
        self._panels = [ax for ax in figure.axes if ax.axison and grid]
        for ax in self._panels:
            ((across, up),) = self._places(_arguments(self.sweep)[[self.picked]])
            ax.axvline(across, color=INK, linewidth=0.8, zorder=1.5)
            if self.kind.value == "map":
                ax.axhline(up, color=INK, linewidth=0.8)
        self.screen.put(figure)
        if grid and self._panels:
            self.screen.take_clicks(Bbox.unit(), *grid)


def _distance(area: Bbox, spot: tuple[float, float]) -> float:
    return math.dist(spot, np.clip(spot, area.min, area.max))


def _arguments(sweep: Sweep | None) -> np.ndarray:
    """A row for each input."""
    assert sweep is not None
    assert sweep.inputs is not None
    return as_array(sweep.inputs).reshape(-1, sweep.arity)


def _bound(box: widgets.Text) -> float | None:
    text = box.value.strip().replace("−", "-")
    try:
        value = float.fromhex(text) if "0x" in text.lower() else float(text or "0")
    except (ValueError, OverflowError):
        value = math.nan
    if math.isnan(value):
        raise AccuracyError(f"{box.description} takes a number such as -2.5 or 1e-3, not {text!r}")
    return value if text else None


def _outwards(value: float, step: float, rounding: Callable[[float], int]) -> str:
    if value:
        step = min(step, 10.0 ** (math.floor(math.log10(abs(value))) - 1)) or step
    return f"{rounding(value / step) * step:.15g}"


def _cropped(sweep: Sweep, low: float | None, high: float | None) -> Sweep:
    """The sweep's points in a range. Only the figures that a legend quotes are brought along."""
    if (low is None and high is None) or sweep.inputs is None or sweep.precise is None:
        return sweep
    x = _arguments(sweep)[:, 0]
    inside = (x >= (-math.inf if low is None else low)) & (
        x <= (math.inf if high is None else high)
    )
    if not inside.any():
        raise AccuracyError("no input lies in this range; widen it")
    kept = torch.from_numpy(np.flatnonzero(inside))

    def part(whole: SweepErrors) -> SweepErrors:
        if whole.errors is None or whole.outputs is None:
            return whole
        errors = whole.errors[kept]
        return replace(
            whole,
            errors=errors,
            outputs=whole.outputs[kept],
            count=int((~errors.isnan()).sum()),
            unknown=int(errors.isnan().sum()),
            special_mismatches=int(errors.isinf().sum()),
            max_finite_ulp=float(errors.nan_to_num(0, 0, 0).abs().max()),
        )

    backends = {label: part(each) for label, each in sweep.backends.items()}
    return replace(sweep, inputs=sweep.inputs[kept], precise=sweep.precise[kept], backends=backends)
