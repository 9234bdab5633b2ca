"""What the explorers share: a status line that shows their errors, and small controls."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from accuracy.backends.registry import backend_names
from accuracy.display.plots.palette import INK, VERDICTS
from accuracy.errors import AccuracyError, describe

# Colours are Jupyter's own variables where the theme may be dark.
_STYLE = """<style>
.accuracy { max-width: 940px }
.accuracy .widget-html-content { line-height: 1.45; overflow-x: auto; min-width: 0 }
.accuracy table { border-collapse: collapse; margin: 4px 0 8px }
.accuracy caption { font-weight: 600; text-align: left; padding: 2px 0 }
.accuracy th, .accuracy td { text-align: left; vertical-align: top; padding: 2px 16px 2px 0;
  border-bottom: 1px solid var(--jp-border-color2, #ddd) }
.accuracy th, .accuracy-note { color: var(--jp-ui-font-color2, #626b75) }
.accuracy-title { font-weight: 600; margin-top: 8px; overflow-wrap: anywhere }
.accuracy-text { overflow-wrap: anywhere }
.accuracy a { color: var(--jp-content-link-color, #0072b2); text-decoration: underline }
.accuracy-badge { padding: 0 7px; border-radius: 9px; white-space: nowrap; font-size: 12px;
  line-height: 18px; display: inline-block; outline: 1px solid #8884 }
.accuracy-node { display: flex; align-items: center; gap: 6px; height: 24px; white-space: nowrap }
.accuracy-node > * { overflow: hidden; text-overflow: ellipsis }
.accuracy-node > :first-child { flex: 1 0 96px }
.accuracy-node > :last-child { flex: 0 0 52px; text-align: right; padding-right: 4px }
.accuracy-node i { display: inline-block; width: 16px; font-style: normal }
.accuracy-chosen { background: #0072b228; font-weight: 600 }
.accuracy-element td { overflow-wrap: anywhere }
.accuracy td.accuracy-bits { white-space: nowrap }
.accuracy-wide { container-type: inline-size }
@container (max-width: 639px) {
  .accuracy-wide::before { content: "Scroll sideways for the rest →"; display: block;
    flex: 0 0 auto; width: 100%;
    font-size: 12px; color: var(--jp-ui-font-color2, #626b75) }
}
.accuracy-error { border-left: 4px solid #c24e00; background: #c24e0018; padding: 4px 10px }
.accuracy-bits { font-family: var(--jp-code-font-family, monospace); overflow-wrap: anywhere }
.accuracy-bits span { padding: 0 2px }
.accuracy-row { display: grid; gap: 10px; line-height: 26px;
  border-bottom: 1px solid var(--jp-border-color2, #ddd) }
.accuracy-row > * { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.accuracy .accuracy-choose { font-size: 12px; line-height: 23px }
.accuracy .accuracy-frame { position: relative; display: block; overflow: visible }
.accuracy-frame > img { display: block }
.accuracy .accuracy-cells { position: absolute; margin: 0; overflow: visible }
.accuracy .accuracy-cells > div { display: grid; grid-template-columns: inherit;
  grid-auto-rows: 1fr; width: 100%; height: 100% }
.accuracy .accuracy-cells > div > button { all: unset; font-size: 0; line-height: 0;
  cursor: crosshair; box-shadow: none !important; outline: none !important }
.accuracy .accuracy-cells > div > button:hover { background: #0072b240 }
.accuracy .accuracy-cells.accuracy-lines > div > button { cursor: pointer }
/* Hidden buttons are no stops for the Tab key. */
@media (hover: hover) { .accuracy-cells:not(:hover) > div { visibility: hidden } }
.accuracy .accuracy-sections button { width: auto; padding: 0 18px }
.accuracy .accuracy-sections button.mod-active { font-weight: 600;
  box-shadow: inset 0 -3px var(--jp-brand-color1, #0072b2) }
</style>"""


class Panel(widgets.VBox):
    """A column of widgets whose callbacks report to `status` and never raise."""

    def __init__(self) -> None:
        super().__init__()
        self.add_class("accuracy")
        self.status = widgets.HTML()
        self.status.add_class("accuracy-status")
        self._style = widgets.HTML(_STYLE, layout={"display": "none"})
        self._busy = False

    def arrange(self, *children: widgets.Widget) -> None:
        self.children = (self._style, *children)

    def action(self, work: Callable[[], object], doing: str = "") -> Callable[..., None]:
        """A callback. The controls that `work` itself sets start no further work."""

        def callback(_: object = None) -> None:
            if not self._busy:
                with self._working(doing):
                    work()

        return callback

    def button(
        self, text: str, work: Callable[[], object], doing: str = "", tip: str = ""
    ) -> widgets.Button:
        button = widgets.Button(description=text, tooltip=tip, layout={"width": "auto"})
        button.on_click(self.action(work, doing))
        return button

    def on_change(
        self, controls: Iterable[widgets.Widget], work: Callable[[], object], doing: str = ""
    ) -> None:
        for control in controls:
            control.observe(self.action(work, doing), "value")

    def on_enter(self, box: widgets.Text, work: Callable[[], object], doing: str = "") -> None:
        """Even if the text is unchanged. A change of it arrives after this event, not before."""
        callback = self.action(work, doing)
        box.on_msg(lambda _, content, __: content.get("event") == "submit" and callback())

    @contextmanager
    def _working(self, doing: str) -> Iterator[None]:
        self._busy, self.status.value = True, note(doing)
        problem = ""
        try:
            yield
        except AccuracyError as error:
            problem = str(error)
        except Exception as error:
            problem = describe(error)
        except KeyboardInterrupt:
            problem = "Interrupted."
        finally:
            self._busy, self.status.value = False, note(problem, "accuracy-error")


class Sections(Panel):
    """One of several widgets at a time, each made when it is first chosen.

    It stands in for `widgets.Tab`, which can stop answering once the page is reloaded.
    """

    def __init__(self, makers: Mapping[str, Callable[[], widgets.Widget]]) -> None:
        super().__init__()
        self.titles, self._makers = tuple(makers), makers
        self.made: dict[str, widgets.Widget] = {}
        self.choice = widgets.ToggleButtons(options=self.titles, layout={"margin": "0 0 6px"})
        self.choice.add_class("accuracy-sections")
        self.on_change([self.choice], self._switch, "Opening…")
        self.action(self._switch)()

    def _switch(self) -> None:
        title = self.choice.value
        for name, each in self.made.items():
            show(each, name == title)
        try:
            if title not in self.made:
                self.made[title] = self._makers[title]()
        finally:
            self.arrange(self.choice, self.status, *self.made.values())


class Holder(widgets.VBox):
    """Holds one widget at a time. A widget lives until it is closed, and so does its result."""

    children: Sequence[widgets.Widget]

    def hold(self, widget: widgets.Widget | None) -> None:
        earlier, self.children = self.children, [widget] if widget else []
        for each in earlier:
            _close(each)


def _close(widget: widgets.Widget) -> None:
    for each in getattr(widget, "children", ()):
        _close(each)
    for part in filter(None, (widget, widget.layout, getattr(widget, "style", None))):
        part.close()


class BackendBoxes(widgets.Box):
    """A tick box for each backend beside eager, which always runs."""

    def __init__(self, chosen: Iterable[str] = ()) -> None:
        ticked = {"eager", *chosen}
        self.boxes = [
            widgets.Checkbox(
                name in ticked,
                description=name,
                indent=False,
                disabled=name == "eager",
                layout={"width": "auto", "margin": "0 12px 0 2px", "height": "22px"},
            )
            for name in backend_names()
        ]
        super().__init__(self.boxes, layout={"flex_flow": "row wrap", "margin": "6px 0"})

    @property
    def chosen(self) -> list[str]:
        return [box.description for box in self.boxes if box.value]


def line(*children: widgets.Widget) -> widgets.Box:
    """Controls side by side, wrapped where the notebook is narrow."""
    return widgets.Box(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def labelled(kind: type, description: str, width: int, **options: Any) -> Any:
    """A control whose label is never cut short."""
    layout = {"width": f"{width}px", "max_width": "calc(100% - 14px)", "margin": "2px 12px 2px 2px"}
    style = {"description_width": "initial"}
    return kind(description=description, style=style, layout=layout, **options)


def note(text: str, kind: str = "accuracy-note") -> str:
    """Text as HTML that shows exactly that text."""
    return f'<div class="{kind} mathjax_ignore">{html.escape(text)}</div>' if text else ""


def badge(verdict: str, word: str = "") -> str:
    """HTML in a verdict's colour, with its sign and its name, or else with `word` alone."""
    look = VERDICTS[verdict]
    ink = "white" if verdict in ("wrong", "error") else INK
    style, text = f"background:{look.colour};color:{ink}", word or f"{look.marker} {verdict}"
    return f'<span class="accuracy-badge" style="{style}">{html.escape(text)}</span>'


def wide(table: str) -> str:
    """HTML that says on a narrow screen that it scrolls."""
    return f'<div class="accuracy-wide">{table}</div>'


def show(widget: widgets.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"
