"""Runs that have no verdicts: a watched training loop, and a capture without its model."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import ipywidgets as widgets

from accuracy.display.explore.clicks import Cells, Screen
from accuracy.display.explore.panel import Panel, badge, line, note, wide
from accuracy.display.explore.trees import ROOT, Tree, TreeNode
from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.hazards import SEVERITY, drawn_hazards, hazards_by_step
from accuracy.tables import html_table

if TYPE_CHECKING:
    from accuracy.analysis.modules.contents import Content
    from accuracy.studies.watch.result import Hazard, Watch

_REMEDIES = {
    "nonfinite": "Keep the code that makes it in float32, or guard its formula.",
    "near_overflow": "Keep the code that makes it in float32, or use bfloat16.",
    "underflow": "Use a gradient scaler, or bfloat16.",
    "lost_update": "Keep the weights in float32, under autocast.",
}
_LARGEST = "the largest magnitude in the module's results"


class WatchExplorer(Panel):
    """Opens at the gravest hazard. It shows what had been seen when it was made or refreshed."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch, self.detail = watch, widgets.HTML()
        self.cells = Cells(self, lambda row, _: self.tree.choose(self._drawn[row].where))
        self.screen = Screen(self.cells)
        self._refresh = self.button("Refresh", self._fill, tip="After more steps have run")
        self.arrange(self.status)
        self.action(self._fill)()

    def _fill(self) -> None:
        watch, self._drawn = self.watch, drawn_hazards(self.watch)
        hazards: dict[str, list[Hazard]] = defaultdict(list)
        for hazard in watch.hazards:
            hazards[hazard.where].append(hazard)
        largest: dict[str, float] = {}
        for each in (x for x in watch.ranges if x.kind == "result"):
            largest[each.where] = max(each.largest, largest.get(each.where, 0.0))
        nodes = {}
        for path in (*(x.where for x in watch.ranges), *hazards):
            worst = min((x.name for x in hazards.get(path, ())), key=[*SEVERITY].index, default="")
            figure = f"{largest[path]:.3g}" if path in largest else ""
            nodes[path] = TreeNode(
                "", SEVERITY.get(worst, "accurate"), worst or "no hazard", figure
            )
        self.tree = Tree(self, nodes, _LARGEST, self._describe)
        headline = widgets.HTML(note(watch.headline(), "accuracy-title"))
        seen = [self.screen] * bool(hazards) + [self.tree, self.detail] * bool(nodes)
        self.arrange(line(self._refresh, headline), self.status, *seen)
        if hazards:
            canvas = Canvas(None, None)
            hazards_by_step(canvas, watch)
            self.screen.put(canvas.figure)
            self.screen.take_clicks(canvas.figure.axes[0].get_position(), len(self._drawn), 1)
        first = min(watch.hazards, key=lambda x: [*SEVERITY].index(x.name), default=None)
        self.tree.choose(first.where if first else "")

    def _describe(self, path: str) -> None:
        text = note(path or ROOT, "accuracy-title")
        for x in (x for x in self.watch.hazards if x.where == path):
            last = self.watch.last_step(x)
            when = f"In {x.count:,} watched steps from {x.step:,} to {last:,}. At the first,"
            when = when if x.count > 1 else f"At step {x.step:,},"
            text += badge(SEVERITY[x.name], x.name) + note(f"{when} {x.evidence}", "accuracy-text")
            text += note(f"A usual remedy: {_REMEDIES[x.name]}")
        ranges = [
            (f"{x.kind}s", x.dtype, x.smallest if x.smallest < math.inf else None, x.largest)
            for x in self.watch.ranges
            if x.where == path
        ]
        header = ("its", "dtype", "smallest", "largest")
        self.detail.value = text + (html_table(header, ranges) if ranges else "")


class CaptureExplorer(Panel):
    """Opens at the first module that made a NaN or an infinity."""

    def __init__(self, contents: list[Content], name: str) -> None:
        super().__init__()
        self._contents, self.detail = contents, widgets.HTML()
        modules: dict[str, list[Content]] = defaultdict(list)
        for each in contents:
            modules[each.path].append(each)
        nodes = {path: _captured(tensors) for path, tensors in modules.items()}
        self.tree = Tree(self, nodes, _LARGEST, self._describe)
        remedy = (
            "A capture has no verdicts without the reference model. For those, explore "
            f"accuracy.explain(model, *inputs, backend={name!r})."
        )
        self.arrange(
            widgets.HTML(note(remedy, "accuracy-text")), self.tree, self.status, self.detail
        )
        self.action(lambda: self.tree.choose(next((x.path for x in contents if x.spoilt), "")))()

    def _describe(self, path: str) -> None:
        header = ("tensor", "dtype", "shape", "smallest", "largest", "NaN or +∞")
        rows = [
            (x.name, x.dtype, list(x.shape), x.smallest, x.largest, x.spoilt)
            for x in self._contents
            if x.path == path
        ]
        table = wide(html_table(header, rows)) if rows else ""
        self.detail.value = note(path or ROOT, "accuracy-title") + table


def _captured(tensors: list[Content]) -> TreeNode:
    sizes = [x.largest for x in tensors if x.largest is not None and not x.is_gradient]
    state = ("error", "NaN or +∞") if any(x.spoilt for x in tensors) else ("", "")
    return TreeNode(tensors[0].kind, *state, f"{max(sizes):.3g}" if sizes else "")
