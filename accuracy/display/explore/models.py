"""A model's modules, each of which opens as a kernel; and the advice on them."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import ipywidgets as widgets

from accuracy.analysis.modules.findings import LABEL
from accuracy.display.explore.kernels import KernelExplorer
from accuracy.display.explore.panel import Holder, Panel, badge, labelled, line, note, show
from accuracy.display.explore.trees import ROOT, Tree, TreeNode
from accuracy.errors import AccuracyError
from accuracy.tables import html_table
from accuracy.words import WORST_FIRST, Verdict

if TYPE_CHECKING:
    from accuracy.analysis.explain.result import Advice, Explanation
    from accuracy.verdict.modules import ModuleCall, Modules


class ModelExplorer(Panel):
    """Opens at the first module that fails by a fault of its own, or else that is not ok."""

    def __init__(self, modules: Modules) -> None:
        super().__init__()
        self._calls: dict[str, list[ModuleCall]] = defaultdict(list)
        for row in modules:
            self._calls[row.path].append(row)
        nodes = {path: _node(calls) for path, calls in self._calls.items()}
        figure = "the RMS error that the module's own code adds, over its RMS value"
        self.tree = Tree(self, nodes, figure, self._describe)
        self.detail, self.caveat, self.opened = widgets.HTML(), widgets.HTML(), Holder()
        self.tensor = labelled(widgets.Dropdown, "Tensor", 460)
        self._tensors: list[tuple[ModuleCall, str]] = []
        self.arrange(
            widgets.HTML(note(modules.tally(), "accuracy-title")),
            *(self.tree, self.detail, self.tensor, self.caveat, self.status, self.opened),
        )
        self.on_change([self.tensor], self._open, "Mapping…")
        failing = (row for row in modules if not row.ok)
        first = min(
            failing, key=lambda row: (row.shared, row.verdict == Verdict.UNDECIDED), default=None
        )
        self.action(lambda: self.tree.choose(first.path if first else ""))()

    def _describe(self, path: str) -> None:
        self.opened.hold(None)
        calls = sorted(self._calls.get(path, ()), key=_rank)
        self.detail.value = note(path or ROOT, "accuracy-title")
        self.caveat.value = "" if calls else note("It has no call of its own that was judged.")
        self._tensors = [(call, words) for call in calls for words in call._trials]
        self.tensor.options = [
            (self._name(call, words), place) for place, (call, words) in enumerate(self._tensors)
        ]
        show(self.tensor, len(self._tensors) > 1)
        if self._tensors:
            self.tensor.index = 0
            self._open()
        elif calls:
            self.detail.value = _words(calls[0])
            self.caveat.value = note("Its tensors were not kept; run the call again to see them.")

    def _name(self, call: ModuleCall, words: str) -> str:
        alike = [x for x in self._calls[call.path] if x.direction == call.direction]
        return f"call {alike.index(call) + 1}: " * (len(alike) > 1) + words

    def _open(self) -> None:
        call, words = self._tensors[self.tensor.index]
        self.opened.hold(None)
        self.detail.value, self.caveat.value = _words(call), ""
        trial = call._trials[words]()
        measured = trial.comparison[LABEL]
        if measured.reason and measured.reason in call.reason and measured.verdict == call.verdict:
            self.detail.value = note(call.place, "accuracy-title")  # the map says the rest
        caveat = f"Below, {words} is judged as a kernel's output, on the operands that it got."
        if measured.ok != call.ok:
            caveat += " The module's verdict also weighs its other tensors, and rules of its own."
        self.caveat.value = note(caveat)
        self.opened.hold(KernelExplorer(trial, LABEL))


def _rank(call: ModuleCall) -> tuple[int, float]:
    return WORST_FIRST.index(call.verdict), 0 if math.isnan(call.error) else -call.error


def _node(calls: list[ModuleCall]) -> TreeNode:
    worst = min(calls, key=_rank)
    word = f"{worst.verdict} backward" * (worst.direction == "backward" and not worst.ok)
    return TreeNode(worst.kind, worst.verdict, word, _figure(worst.error))


def _figure(error: float) -> str:
    return "" if math.isnan(error) else f"{error:.2g}"


def _words(call: ModuleCall) -> str:
    reason = note(call.reason, "accuracy-text")
    return note(call.place, "accuracy-title") + badge(call.verdict) + reason


class AdviceExplorer(Panel):
    """The layers to keep in float32, with the error that was measured for each choice."""

    def __init__(self, explanation: Explanation) -> None:
        super().__init__()
        self._advice, self.text = explanation.advice, widgets.HTML()
        self._found: list[Advice] = []
        if self._advice is None:
            words = "There is no advice: it names layers that work in half precision."
            self.arrange(widgets.HTML(note(words, "accuracy-text")))
            return
        self.target = labelled(widgets.Text, "Seek an error under", 280, continuous_update=False)
        self.target.placeholder = "0.01, then Enter"
        self.arrange(self.text, line(self.target), self.status)
        self.on_change([self.target], self._seek, "Running choices of layers…")
        self._add(self._advice)

    def _seek(self) -> None:
        if text := self.target.value.strip():
            try:
                error = float(text)
            except ValueError:
                raise AccuracyError(f"give an error such as 0.01, not {text!r}") from None
            assert self._advice is not None
            self._add(self._advice.within(error))

    def _add(self, advice: Advice) -> None:
        self._found.append(advice)
        runs = {"nothing": advice.error_before}
        runs |= {", ".join(x.layers): x.error_after for x in self._found if x.layers}
        table = html_table(("kept in float32", "measured RMS error ÷ RMS value"), runs.items())
        within = "" if advice.target is None else f".within({advice.target:g})"
        usage = f"result.advice{within}.apply(model) gives a copy of the model that follows it."
        usage = note(usage) if advice.layers else ""
        self.text.value = note(str(advice), "accuracy-title") + table + usage
