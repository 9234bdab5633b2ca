"""A survey in progress: the rows so far, and the file that holds them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from accuracy.errors import AccuracyError
from accuracy.progress import progress
from accuracy.studies.atomic import StrPath, as_path, locked
from accuracy.studies.environment import differences
from accuracy.studies.store import SURVEY_FILE, load, require_replaceable, save
from accuracy.studies.survey.code import changed_files, digests
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import SCHEMA, Place, Row
from accuracy.tables import printable

# The file is written whole, so each write waits this many times as long as the last one took.
_PATIENCE = 50
_LONGEST_WAIT = 60.0
_ROWS_A_CHUNK = 1000
_REMEDY = "choose another file, or delete that one to start again"


@contextmanager
def claimed(out: StrPath | None) -> Iterator[Path | None]:
    """The file that `out` means, kept from other surveys. A name with no suffix is a folder."""
    if out is None:
        yield None
        return
    path = as_path(out).resolve()
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= SURVEY_FILE
    require_replaceable(path, "survey")
    with locked(path, "survey"):
        yield path


def earlier_run(
    path: Path | None, selection: Mapping[str, Any], code: Mapping[str, str]
) -> Survey | None:
    """The survey in the file, if it is one that a run with this selection and code may follow."""
    if not (path and path.exists() and path.stat().st_size):
        return None
    earlier = load(path)
    if not earlier.complete:
        require_same_code(path, earlier, code)
    require_same_selection(path, earlier, selection)
    return earlier


def resumed(path: Path | None, earlier: Survey | None, start: Survey) -> Survey:
    """`start`, with the rows of an unfinished earlier run."""
    if earlier is None:
        return start
    require_same_selection(path, earlier, start.selection)
    if earlier.complete:
        return start
    require_same(path, "environment", earlier.environment, start.environment)
    kept = f"{len(earlier):,} of {earlier.planned:,} rows"
    print(printable(f"Resuming {path}, which has {kept}."), file=sys.stderr)
    return replace(start, _table=earlier._table, _code=earlier._code)


def completed(
    start: Survey,
    path: Path | None,
    places: Sequence[Place],
    measure: Callable[[list[Place]], Iterable[tuple[list[Row], Sequence[str]]]],
) -> Survey:
    """Add the rows that `start` lacks. `measure` yields some, with the source files behind them."""
    width, done = len(start.selection["backends"]), set(start._keys())
    left = [place for place in places if place.key not in done]
    if len(left) + len(done) != len(places):
        raise AccuracyError(f"{path} holds cases that are no longer given; choose another file")
    collector = Collector(replace(start, planned=len(places) * width), path)
    try:
        with progress(total=len(places), description="survey", unit="case") as bar:
            bar.update(len(done))
            for rows, files in measure(left):
                collector.add(rows, files)
                bar.update(len(rows) // width)
        return collector.finish(places)
    finally:
        collector.write()


def require_same_selection(
    path: Path | None, earlier: Survey, selection: Mapping[str, Any]
) -> None:
    """A survey gives way only to one of the same things. Keys not yet in `selection` are left."""

    def compared(chosen: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in chosen.items() if name != "optional"}
        if earlier.complete:  # it is measured afresh, so the code may be new
            kept |= {"backends": [label for label, _ in kept["backends"]]}
            kept |= {"cases": bool(kept["cases"]), "limits": None, "casts": None}
        return kept

    old: dict[str, Any] = {"numerics": {}} | earlier.selection
    new = old | dict(selection)
    require_same(path, "selection", compared(old), compared(new))


def require_same(
    path: Path | None, what: str, old: Mapping[str, Any], new: Mapping[str, Any]
) -> None:
    if changes := differences(old, new):
        raise AccuracyError(
            f"{path} holds a survey with another {what} ({'; '.join(changes[:3])}); {_REMEDY}"
        )


def require_same_code(path: Path | None, earlier: Survey, sent: Mapping[str, str]) -> None:
    if changed := changed_files(earlier._code, sent):
        raise AccuracyError(
            f"{path} holds an unfinished survey, and {', '.join(changed[:3])} has changed since "
            f"it began; {_REMEDY}"
        )


class Collector:
    """Gathers rows in Arrow's compact form, and keeps the file nearly current."""

    def __init__(self, start: Survey, path: Path | None) -> None:
        self._survey, self._path = start, path
        self._rows: list[Row] = []
        self._due = 0.0

    def add(self, rows: Sequence[Row], files: Iterable[str]) -> None:
        """Take rows, and the source files that the workers loaded to measure them."""
        code = self._survey._code
        if self._path and (new := set(files) - code.keys()):
            self._survey = replace(self._survey, _code={**code, **digests(new)})
        self._rows += rows
        if len(self._rows) >= _ROWS_A_CHUNK:
            self._survey, self._rows = self._so_far(), []
        if time.monotonic() >= self._due:
            self.write()

    def _so_far(self) -> Survey:
        latest = pa.Table.from_pylist(self._rows, SCHEMA)
        return replace(self._survey, _table=pa.concat_tables([self._survey._table, latest]))

    def write(self) -> None:
        started = time.monotonic()
        if self._path:
            save(self._so_far(), self._path)
        ended = time.monotonic()
        self._due = ended + min(_PATIENCE * (ended - started), _LONGEST_WAIT)

    def finish(self, places: Sequence[Place]) -> Survey:
        """Put the rows in the order of the cases, which is not the order that they came in."""
        survey, position = self._so_far(), {place.key: k for k, place in enumerate(places)}
        ranks = [position[key] for key in survey._keys()]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        self._survey = replace(survey, _table=survey._table.take(pa.array(order, pa.int64())))
        self._rows = []
        return self._survey
