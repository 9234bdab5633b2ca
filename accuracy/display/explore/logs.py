"""Paste or upload a log, and replay one of its failures."""

from __future__ import annotations

import tempfile
from pathlib import Path

import ipywidgets as widgets

from accuracy.display.explore.panel import BackendBoxes, Panel, labelled, line, note, show
from accuracy.display.explore.results import ResultExplorer
from accuracy.display.explore.rows import PagedRows
from accuracy.errors import AccuracyError
from accuracy.logs import Failures, parse_log, read_log

_COLUMNS = {
    **{"test": 4.2, "op": 1.6, "dtype": 1.1, "max_abs": 1.3},
    **{"ref_distance": 1.6, "torch_distance": 1.9, "pattern": 2},
}
_LIMIT = (
    "Text, .gz, .zip or JUnit XML. Jupyter silently drops an upload over 10 MB, or over 500 MB "
    "under accuracy lab: give the path of such a log."
)


class LogExplorer(Panel):
    """The log's text is only ever parsed and shown."""

    def __init__(self, log: Failures | str | None = None) -> None:
        super().__init__()
        self.failures = Failures()
        self.text = widgets.Textarea(
            placeholder="Paste a failing test's log here", rows=4, layout={"width": "auto"}
        )
        self.upload = widgets.FileUpload(description="Upload a log", layout={"width": "170px"})
        self.path = labelled(widgets.Text, "or a path", 330, continuous_update=False)
        self.path.placeholder = "ci.log, then Enter"
        self.notes, self.detail = widgets.HTML(), widgets.HTML()
        self.backends = BackendBoxes(["refs"])
        self.rows = PagedRows(self, _COLUMNS, "Replay", self._replay, self._obstacle)
        self.opened = ResultExplorer()
        self._found = widgets.VBox([self.rows, widgets.HTML(note("Replay on:")), self.backends])
        self.arrange(
            self.text,
            line(self.button("Read", self._read_again, "Reading…"), self.upload, self.path),
            widgets.HTML(note(_LIMIT)),
            self.notes,
            self._found,
            self.detail,
            self.status,
            self.opened,
        )
        self.on_change([self.text], self._read_text, "Reading…")
        self.on_change([self.upload], self._read_upload, "Reading…")
        self.on_change([self.path], self._read_path, "Reading…")
        self.on_enter(self.path, self._read_path, "Reading…")
        self._list(log if isinstance(log, Failures) else Failures())
        if isinstance(log, str):
            self.action(lambda: self._list(parse_log(log)))()

    def _read_text(self) -> None:
        self._list(Failures())
        if self.text.value.strip():
            self._list(parse_log(self.text.value))

    def _read_again(self) -> None:
        if self.text.value.strip():
            self._read_text()
        elif self.path.value.strip():
            self._read_path()
        elif not self.failures:
            raise AccuracyError("there is nothing to read; paste a log, upload one or give a path")

    def _read_path(self) -> None:
        if path := self.path.value.strip():
            self._list(Failures())
            self._list(read_log(Path(path).expanduser().absolute()))  # "-" is no standard input

    def _read_upload(self) -> None:
        files, self.upload.value = self.upload.value, ()  # or the same file would be no change
        for file in files:
            self._list(Failures())
            with tempfile.TemporaryDirectory(prefix="accuracy-") as folder:
                path = Path(folder, Path(file["name"]).name or "log")
                path.write_bytes(file["content"])
                self._list(read_log(path))

    def _list(self, failures: Failures) -> None:
        self.failures, self.detail.value = failures, ""
        self.opened.present(None)
        self.notes.value = "".join(map(note, failures.notes))
        self.rows.fill(range(len(failures)), lambda k: [getattr(failures[k], c) for c in _COLUMNS])
        show(self._found, bool(failures))

    def _obstacle(self, key: int) -> str:
        from accuracy.studies.replay.inputs import Rebuilder

        try:
            Rebuilder(self.failures[key])
        except AccuracyError as error:
            return f"It cannot be replayed: {error}"
        return ""

    def _replay(self, key: int) -> None:
        from accuracy.studies.replay import replay

        failure = self.failures[key]
        self.opened.present(None)
        self.detail.value = note(failure.test or "", "accuracy-title") + note(failure.hint or "")
        self.opened.present(replay(failure, backends=self.backends.chosen))
