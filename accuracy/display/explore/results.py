"""Any result: its table, and a choice of its pictures."""

from __future__ import annotations

import html
from typing import Any

import ipywidgets as widgets

from accuracy.display.explore.clicks import Screen
from accuracy.display.explore.panel import Panel, labelled, show
from accuracy.display.plots import kinds_of, plot


class ResultExplorer(Panel):
    """Hidden until it is given a result."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.table = widgets.HTML()
        self.kind = labelled(widgets.Dropdown, "Picture", 220)
        self.screen = Screen()
        self.arrange(self.table, self.kind, self.status, self.screen)
        self.on_change([self.kind], self._draw, "Drawing…")
        self.present(result)

    def present(self, result: Any) -> None:
        """Show another result, or none."""
        self.result = result
        show(self, result is not None)
        if result is not None:
            self.action(self._fill)()

    def _fill(self) -> None:
        self.table.value = _as_html(self.result)
        self.kind.options = kinds_of(self.result)
        self.kind.index = 0
        self._draw()

    def _draw(self) -> None:
        show(self.screen, False)
        self.screen.put(plot(self.result, self.kind.value))


def _as_html(result: Any) -> str:
    if hasattr(result, "_repr_html_"):
        return result._repr_html_()
    return f"<pre>{html.escape(repr(result))}</pre>"
