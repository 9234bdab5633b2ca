"""The figure that a picture is drawn on. No global matplotlib state is read or changed."""

from __future__ import annotations

import io
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from accuracy.display.plots.palette import FAINT, INK, LINE
from accuracy.tables import printable

WIDTH = 9.2  # inches, shown at 100 pixels each


class Picture(Figure):
    """A Figure that a notebook can show although pyplot does not know of it."""

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        about = {"width": round(100 * self.get_figwidth()), "alt": self.get_suptitle()}
        return {"image/png": png(self)}, {"image/png": about}


def png(figure: Figure, dpi: int = 160) -> bytes:
    """The whole figure as an image."""
    # Not savefig, which draws twice and follows the user's settings for saved files.
    stream, own = io.BytesIO(), figure.dpi
    figure.set_dpi(dpi)
    try:
        FigureCanvasAgg(figure).print_png(stream)
    finally:
        figure.set_dpi(own)
    return stream.getvalue()


def plain(text: object, most: int = 200) -> str:
    """Someone's text as matplotlib will print it: on one line, cut short, and not as a formula."""
    line = printable(re.sub(r"\s", " ", str(text)))
    if len(line) > most:
        line = f"{line[: most // 2]}…{line[-(most // 2) + 1 :]}"
    return line.replace("$", r"\$")


class Canvas:
    """A new figure, or the caller's axes, divided into panels."""

    def __init__(self, ax: Axes | None, title: str | None) -> None:
        self._given, self._title = ax, title
        self._panels: list[Axes] = []
        if ax is None:
            self.figure: Figure = Picture(layout="constrained", facecolor="white")
            FigureCanvasAgg(self.figure)
        else:
            self.figure = ax.figure.figure  # the whole figure, if `ax` is in a subfigure

    def axes(self, title: str, *, height: float = 4.2, width: float = WIDTH) -> Axes:
        """One panel under a title."""
        return self.panels(title, 1, height=height, width=width)[0]

    def panels(
        self, title: str, count: int, *, height: float, columns: int = 3, width: float = WIDTH
    ) -> list[Axes]:
        """`count` panels in rows, each row `height` inches high."""
        columns = 2 if count == 4 and columns == 3 else min(columns, count)
        rows = math.ceil(count / columns)
        heading = textwrap.fill(
            plain(title if self._title is None else self._title), int(10 * width)
        )
        if self._given is None:
            self.figure.set_size_inches(width, height * rows)
            self.figure.suptitle(heading, x=0.008, ha="left", size=12, weight="bold", color=INK)
            self._panels = [self.figure.add_subplot(rows, columns, i + 1) for i in range(count)]
        else:
            self._given.set_title(heading, loc="left", size=10, weight="bold", color=INK, pad=20)
            self._panels = [self._given] if count == 1 else _insets(self._given, count, columns)
        for panel in self._panels:
            panel.spines[["top", "right"]].set_visible(False)
            panel.spines[:].set_color(LINE)
            panel.tick_params(color=LINE, labelcolor=INK, labelsize=9)
            panel.set_axisbelow(True)
        return self._panels

    def legend(self, handles: Sequence[Artist], *, title: str | None = None) -> None:
        """A key under the picture, in as many columns as fit."""
        labels = [str(handle.get_label()) for handle in handles]
        style: dict[str, Any] = {"frameon": False, "fontsize": 9, "title": title}
        style |= {"title_fontsize": 9, "columnspacing": 1.3, "handlelength": 1.2}
        if not handles:
            return
        if self._given is not None:
            self._given.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), **style)
            return
        room = 13.5 * self.figure.get_figwidth()  # in characters
        columns = len(labels)
        if sum(len(label) + 6 for label in labels) > room:
            columns = max(1, int(room // (max(map(len, labels)) + 6)))
        self.figure.legend(handles, labels, loc="outside lower center", ncols=columns, **style)
        rows = math.ceil(len(labels) / columns)
        self.figure.set_figheight(self.figure.get_figheight() + 0.2 * (rows - 1))

    def message(self, title: str, text: str) -> None:
        """Words in place of a picture that would be empty."""
        lines = [textwrap.fill(plain(line, 600), 110) for line in text.splitlines()]
        body = "\n".join(lines)
        ax = self.axes(title, height=0.9 + 0.2 * len(body.splitlines()))
        ax.set_axis_off()
        ax.text(0, 0.5, body, va="center", size=10, color=FAINT, transform=ax.transAxes)


def _insets(ax: Axes, count: int, columns: int) -> list[Axes]:
    ax.set_axis_off()
    width, height = 1 / columns, 1 / math.ceil(count / columns)
    corners = [(i % columns * width, 1 - (i // columns + 1) * height) for i in range(count)]
    return [
        ax.inset_axes((x + 0.2 * width, y + 0.2 * height, 0.78 * width, 0.7 * height))
        for x, y in corners
    ]
