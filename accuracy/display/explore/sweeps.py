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

from accuracy.display.explore.panel import Panel, labelled, line, note, show
from accuracy.display.explore.point import describe_point
from accuracy.display.explore.results import put
from accuracy.display.plots import kinds_of, plot
from accuracy.display.plots.elements import as_array
from accuracy.display.plots.palette import INK
from accuracy.display.plots.scales import InputScale
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep, SweepErrors

# An image cannot report a click, so transparent buttons lie over it, side by side.
_COLUMNS = 92
_ZOOM = 5


class SweepExplorer(Panel):
    """Explores a finished sweep. `FunctionExplorer` extends it with the means to run new ones."""

    def __init__(self, result: Sweep | None = None) -> None:
        super().__init__()
        self.fn: Callable[..., Any] | None = None
        self.sweep = self._whole = result
        self.picked = 0
        self._ends = np.array([0.0, 1.0])  # of the inputs, as shares of the picture's width
        self.low, self.high = (
            labelled(widgets.Text, name, 190, placeholder=end, continuous_update=False)
            for name, end in (("From", "the least value"), ("To", "the greatest value"))
        )
        self.kind = labelled(widgets.Dropdown, "Picture", 170)
        self.image, self.notes, self.point = widgets.Image(), widgets.HTML(), widgets.HTML()
        self._overlay = self._clickable_columns()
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
        stack = widgets.GridBox([self.image, self._overlay])
        stack.layout = {"grid_template_areas": '"all"', "width": "fit-content", "max_width": "100%"}
        self.image.layout.grid_area = "all"
        self.body = widgets.VBox([stack, self.notes, self._picker, self.point])
        self.on_change([self.low, self.high], self.refresh, "Sweeping…")
        self.on_change([self.kind], self._draw, "Drawing…")
        if result is not None:
            self.arrange(line(self.range, self.kind), self.status, self.body)
            show(self.range, result.inputs is not None)
            self.action(self.refresh)()

    def refresh(self, near: float | None = None) -> None:
        """Show what the controls ask for, with the worst point picked or the one `near` an input.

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
        if self.sweep.status != "bounded":
            reasons.append(f"The true values are {self.sweep.status}. {self.sweep.reason}")
        self.notes.value = "".join(map(note, reasons))
        show(self.body, True)
        self._pick(near)

    def sweep_between(self, low: float | None, high: float | None) -> Sweep:
        assert self._whole is not None
        return _cropped(self._whole, low, high)

    def _clickable_columns(self) -> widgets.HBox:
        layout = widgets.Layout(flex="1", width="0", height="auto", margin="0", padding="0")
        style = widgets.ButtonStyle()
        self.columns = [
            widgets.Button(layout=layout, style=style, tabbable=False) for _ in range(_COLUMNS)
        ]
        for place, column in enumerate(self.columns):
            column.add_class("accuracy-column")
            column.on_click(self.action(partial(self._click, place)))
        return widgets.HBox(self.columns, layout={"grid_area": "all"})

    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        """The first argument, and the worst error at each. Both are empty if none were kept."""
        if self.sweep is None or self.sweep.inputs is None:
            return np.empty(0), np.empty(0)
        x = _first_argument(self.sweep)
        kept = [each.errors for each in self.sweep.backends.values() if each.errors is not None]
        errors = [np.nan_to_num(abs(as_array(each)), nan=-1, posinf=np.inf) for each in kept]
        return x, np.max([np.full(len(x), -1.0), *errors], axis=0)

    def _scale(self) -> InputScale:
        return InputScale.of(self._points()[0], binades=self.kind.value == "binades")

    def _pick(self, near: float | None = None) -> None:
        x, errors = self._points()
        if near is not None and x.size:
            gaps = abs(x / 2 - near / 2)
            errors = np.where(gaps == gaps.min(), errors, -2)
        self.picked = int(errors.argmax()) if x.size else 0
        self._draw()

    def _step(self, inputs: int) -> None:
        self.picked = int(np.clip(self.picked + inputs, 0, len(self._points()[0]) - 1))
        self._draw()

    def _click(self, place: int) -> None:
        x, errors = self._points()
        start, end = self._ends
        columns = _COLUMNS * (start + (end - start) * self._scale().share(x))
        gaps = np.maximum(abs(columns - place - 0.5), 0.5)
        self.picked = int(np.where(gaps == gaps.min(), errors, -2).argmax())
        self._draw()

    def _zoom(self, factor: float) -> None:
        x, _ = self._points()
        if len(np.unique(x)) > 2 * _ZOOM:
            scale = self._scale()
            start = float(np.clip(scale.share(x[self.picked]) - factor / 2, 0, 1 - factor))
            low, high = scale.at(np.array([start, start + factor]))
            # Rounded outwards, so that the picked point stays inside and the ends read well.
            step = 10.0 ** (math.floor(math.log10(high / 2 - low / 2)) - 1)
            ends = _outwards(low, step, math.floor), _outwards(high, step, math.ceil)
            self._earlier.append((self.low.value, self.high.value))
            self._set_range(*ends, near=float(x[self.picked]))

    def _zoom_out(self) -> None:
        x, _ = self._points()
        ends = self._earlier.pop() if self._earlier else ("", "")
        self._set_range(*ends, near=float(x[self.picked]) if x.size else None)

    def _set_range(self, low: str, high: str, near: float | None = None) -> None:
        self.low.value, self.high.value = low, high
        if not (low or high):
            self._earlier.clear()
        self.refresh(near)

    def _draw(self) -> None:
        if self.sweep is None:
            return
        x, _ = self._points()
        show(self._picker, bool(x.size))
        self.point.value = describe_point(self.sweep, self.picked, self.fn) if x.size else ""
        try:
            figure = plot(self.sweep, self.kind.value)
        except AccuracyError:
            show(self.image, False)
            raise
        ax = figure.axes[0]
        clickable = bool(x.size) and self.kind.value in ("input", "binades") and ax.axison
        if clickable:
            scale = self._scale()
            ax.axvline(float(scale.place(x[self.picked])), color=INK, linewidth=0.8, zorder=1)
        put(figure, self.image)
        if clickable:
            to_figure = ax.get_xaxis_transform() + figure.transFigure.inverted()
            self._ends = to_figure.transform([(scale.low, 0), (scale.high, 0)])[:, 0]
        show(self._overlay, clickable)
        show(self.image, True)


def _first_argument(sweep: Sweep) -> np.ndarray:
    assert sweep.inputs is not None
    return as_array(sweep.inputs).reshape(-1, sweep.arity)[:, 0]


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
    x = _first_argument(sweep)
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
