"""Pictures that report where they were clicked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from accuracy.display.explore.panel import Panel, show
from accuracy.display.plots.canvas import png

_DPI = 125
#: On a narrow screen a wide picture shrinks to this many pixels, and then scrolls.
_LEAST_WIDTH = 640


class Cells(widgets.ToggleButtons):
    """A grid of transparent buttons, to lie over something that cannot report a click.

    It is one widget however many cells it has. A click calls `choose(row, column)`.
    """

    index: Any

    def __init__(self, panel: Panel, choose: Callable[[int, int], object], doing: str = "") -> None:
        super().__init__()
        self.add_class("accuracy-cells")
        self.shape = (0, 0)
        self._work = panel.action(lambda: choose(*divmod(self.index, self.shape[1])), doing)
        self.observe(self._clicked, "index")
        self._is_laying = False

    def lay(self, rows: int, columns: int) -> None:
        if (rows, columns) != self.shape:
            self.shape, self._is_laying = (rows, columns), True
            # The browser draws the buttons anew only if their labels differ from their numbers.
            self.options = [f"#{place}" for place in range(rows * columns)]
            self.index, self._is_laying = None, False
            self.layout.grid_template_columns = f"repeat({columns}, 1fr)"

    def click(self, row: int, column: int) -> None:
        self.index = row * self.shape[1] + column

    def _clicked(self, _: object) -> None:
        if self.index is not None and not self._is_laying:
            self._work()
            self.index = None  # so that the same cell can be clicked again


class Screen(widgets.Box):
    """Shows a figure at its own size, or smaller where there is no room."""

    def __init__(self, cells: Cells | None = None) -> None:
        self.image, self._cells = widgets.Image(layout={"width": "100%", "margin": "0"}), cells
        self._frame = widgets.Box([self.image, *filter(None, [cells])])
        self._frame.add_class("accuracy-frame")
        super().__init__([self._frame], layout={"overflow": "auto", "display": "none"})
        self.layout.flex_flow = "row wrap"

    def put(self, figure: Figure) -> None:
        width = 100 * figure.get_figwidth()
        self._frame.layout.flex = f"0 1 {width:.0f}px"
        self._frame.layout.min_width = f"{_LEAST_WIDTH * (width > _LEAST_WIDTH)}px"
        (self.add_class if width > _LEAST_WIDTH else self.remove_class)("accuracy-wide")
        self.image.value = png(figure, _DPI)
        if self._cells:
            show(self._cells, False)
        show(self, True)

    def take_clicks(self, area: Bbox, rows: int, columns: int) -> None:
        """In a part of the figure, given in shares of its size from the lower left."""
        assert self._cells is not None
        self._cells.lay(rows, columns)
        edges = {"left": area.x0, "top": 1 - area.y1, "width": area.width, "height": area.height}
        for name, share in edges.items():
            setattr(self._cells.layout, name, f"{share:.3%}")
        show(self._cells, True)
