"""Filter a survey's rows, and open one as a full comparison."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ipywidgets as widgets

from accuracy.display.explore.panel import Panel, labelled, line, note
from accuracy.display.explore.results import ResultExplorer
from accuracy.display.explore.rows import PagedRows
from accuracy.words import WORST_FIRST

if TYPE_CHECKING:
    from accuracy.studies.survey.result import Survey

_COLUMNS = {
    **{"op": 2.6, "case": 1.1, "dtype": 1.0, "backend": 1.3},
    **{"verdict": 1.5, "cause": 1.9, "max_ulp": 1.1},
}
_ANY, _NOT_OK = "any", "not ok"


class SurveyExplorer(Panel):
    """The worst rows come first. Opening one runs its case again."""

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.survey = survey
        frame = survey.to_frame().reset_index(drop=True)
        rank = frame.verdict.astype(str).map(WORST_FIRST.index)
        order = frame.assign(rank=rank).sort_values(["rank", "max_ulp"], ascending=[True, False])
        self._frame = order
        self.op = labelled(widgets.Text, "Operator", 230, placeholder="part of its name")
        self.filters = {
            name: labelled(widgets.Dropdown, label, 190, options=[_ANY, *frame[name].unique()])
            for name, label in (("dtype", "dtype"), ("backend", "Backend"), ("verdict", "Verdict"))
        }
        self.filters["verdict"].options = [_ANY, _NOT_OK, *order.verdict.unique()]
        self.filters["verdict"].value = _ANY
        self.rows = PagedRows(self, _COLUMNS, "Open", self._open)
        self.detail, self.opened = widgets.HTML(), ResultExplorer()
        controls = [self.op, *self.filters.values()]
        self.arrange(line(*controls), self.rows, self.detail, self.status, self.opened)
        self.on_change(controls, self._filter)
        self._filter()

    def _filter(self) -> None:
        rows = self._frame
        name = self.op.value.strip()
        rows = rows[rows.op.astype(str).str.contains(name, case=False, regex=False)]
        for column, control in self.filters.items():
            if control.value == _NOT_OK:
                rows = rows[~rows.ok & (rows.verdict != "skipped")]
            elif control.value != _ANY:
                rows = rows[rows[column] == control.value]
        self.rows.fill(rows.index.tolist(), self._cells)

    def _cells(self, key: int) -> list[object]:
        row = self._frame.loc[key, list(_COLUMNS)]
        return row.where(row.notna(), None).tolist()

    def _open(self, key: int) -> None:
        row = self._frame.loc[key]
        self.opened.present(None)
        title = f"{row.op}({row.arguments}), case {row.case} in {row['dtype']}"
        found = f"In the survey, {row.backend} was {row.verdict}. {row.reason or ''}"
        self.detail.value = note(title, "accuracy-title") + note(found)
        self.opened.present(self.survey.rerun(key))
