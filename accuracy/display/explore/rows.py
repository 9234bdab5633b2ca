"""A table in pages, with a button on each row."""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import ipywidgets as widgets

from accuracy.display.explore.panel import Panel, line, note, show
from accuracy.tables import format_cell

_PAGE = 10
_BUTTON_WIDTH, _LEAST_WIDTH = 68, 760


class PagedRows(widgets.VBox):
    """`columns` gives each column's share of the width. A button calls `choose(key)`, unless
    `obstacle(key)` gives a reason why it cannot."""

    def __init__(
        self,
        panel: Panel,
        columns: Mapping[str, float],
        verb: str,
        choose: Callable[[int], None],
        obstacle: Callable[[int], str] = lambda key: "",
    ) -> None:
        self._template = " ".join(f"minmax(0, {share}fr)" for share in columns.values())
        self._choose, self._obstacle = choose, obstacle
        self._keys: Sequence[int] = ()
        self._cells: Callable[[int], Sequence[object]] = lambda key: ()
        self._start, self._chosen = 0, -1
        self.buttons = [
            panel.button(verb, partial(self._press, place), "Running…") for place in range(_PAGE)
        ]
        for button in self.buttons:
            button.layout = {"flex": f"0 0 {_BUTTON_WIDTH}px", "height": "23px"}
            button.add_class("accuracy-choose")
        self._texts = [
            widgets.HTML(layout={"flex": "1", "margin": "0 0 0 8px"}) for _ in self.buttons
        ]
        self._lines = [widgets.HBox(pair) for pair in zip(self.buttons, self._texts, strict=True)]
        indent = {"margin": f"6px 0 0 {_BUTTON_WIDTH + 12}px"}
        header = widgets.HTML(self._row(list(columns), "b"), layout=indent)
        self.count = widgets.HTML(layout={"margin": "0 8px"})
        self.back = panel.button("Previous", partial(self._turn, -_PAGE))
        self.forth = panel.button("Next", partial(self._turn, _PAGE))
        table = widgets.VBox([header, *self._lines], layout={"min_width": f"{_LEAST_WIDTH}px"})
        scrolled = widgets.VBox([table], layout={"overflow": "auto"})
        scrolled.add_class("accuracy-wide")
        super().__init__([scrolled, line(self.back, self.forth, self.count)])

    def fill(self, keys: Sequence[int], cells: Callable[[int], Sequence[object]]) -> None:
        """Start again with these rows. Only those on the page are ever formatted."""
        self._keys, self._cells, self._start, self._chosen = keys, cells, 0, -1
        self._turn(0)

    def _turn(self, rows: int) -> None:
        # Clicks that waited for a busy kernel arrive although their button is now disabled.
        if 0 <= self._start + rows < len(self._keys):
            self._start += rows
        page = self._keys[self._start : self._start + _PAGE]
        for place, row in enumerate(self._lines):
            present = place < len(page)
            show(row, present)
            self._texts[place].value = self._row(self._cells(page[place])) if present else ""
            chosen = present and page[place] == self._chosen
            self.buttons[place].button_style = "primary" if chosen else ""
            obstacle = self._obstacle(page[place]) if present else ""
            self.buttons[place].disabled, self.buttons[place].tooltip = bool(obstacle), obstacle
        end, total = self._start + len(page), len(self._keys)
        self.back.disabled, self.forth.disabled = self._start == 0, end == total
        self.count.value = note(
            f"{self._start + 1:,} to {end:,} of {total:,}" if total else "No rows"
        )

    def _press(self, place: int) -> None:
        if self._start + place >= len(self._keys):
            return
        self._chosen = self._keys[self._start + place]
        self._turn(0)
        self._choose(self._chosen)

    def _row(self, cells: Sequence[object], tag: str = "span") -> str:
        texts = (html.escape(format_cell(cell)) for cell in cells)
        inner = "".join(f'<{tag} title="{text}">{text}</{tag}>' for text in texts)
        style = f"grid-template-columns: {self._template}"
        return f'<div class="accuracy-row mathjax_ignore" style="{style}">{inner}</div>'
