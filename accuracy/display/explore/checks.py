"""What `check` found, with each failing case as a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ipywidgets as widgets

from accuracy.display.explore.kernels import KernelExplorer, download_link
from accuracy.display.explore.panel import Holder, Panel, badge, labelled, note, show

if TYPE_CHECKING:
    from accuracy.studies.check.result import Check


class CheckExplorer(Panel):
    def __init__(self, check: Check) -> None:
        super().__init__()
        self._failures = [*check.failures, *check.extremes]
        names = [x.case for x in check.failures] + [f"extreme: {x.case}" for x in check.extremes]
        options = [(name, place) for place, name in enumerate(names)]
        self.case = labelled(widgets.Dropdown, "Case", 560, options=options)
        show(self.case, bool(options))
        self.opened = Holder()
        self.arrange(widgets.HTML(check._repr_html_()), self.case, self.status, self.opened)
        self.on_change([self.case], self._open, "Mapping…")
        if options:
            self.action(self._open)()

    def _open(self) -> None:
        failure = self._failures[self.case.value]
        found = failure.measurement
        self.opened.hold(None)
        if failure._trial is not None:
            self.opened.hold(KernelExplorer(failure._trial, found.backend, failure.script))
            return
        link = download_link(failure.script) if failure.script else ""
        words = note(found.reason, "accuracy-text") + note("This case has no map of its errors.")
        self.opened.hold(widgets.HTML(badge(found.verdict) + words + link))
