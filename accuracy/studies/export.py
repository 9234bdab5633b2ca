"""Tables as CSV, JSON and JUnit XML, for spreadsheets, scripts and CI servers."""

from __future__ import annotations

import csv
import io
import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal
from xml.etree import ElementTree

from accuracy.errors import AccuracyError
from accuracy.studies.atomic import StrPath, as_path, replacing, require_writable
from accuracy.tables import inert, printable

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class JUnitCase:
    """One `testcase` of a JUnit file."""

    group: str
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str = ""


class Exportable(ABC):
    """A result with rows. Each method returns the text, and writes it to `path` if given."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def _checks(self) -> Iterable[JUnitCase]: ...

    def to_csv(self, path: StrPath | None = None) -> str:
        """The rows as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
        return write_text(csv_text(self.to_frame()), path)

    def to_json(self, path: StrPath | None = None) -> str:
        """The rows as a list of objects. A missing figure is null, an infinite one "inf"."""
        return write_text(json_text(self.to_frame()), path)

    def to_junit(self, path: StrPath | None = None) -> str:
        """The rows as JUnit XML."""
        return write_text(
            junit_text(f"accuracy {type(self).__name__.lower()}", self._checks()), path
        )


def write_text(text: str, path: StrPath | None) -> str:
    if path is not None:
        with replacing(path) as temporary:
            temporary.write_text(text, "utf-8", errors="backslashreplace", newline="")
    return text


def require_same_export(path: StrPath | None, start: str) -> None:
    """Refuse a place that cannot be written, or a file that does not begin as the export will."""
    if path is None:
        return
    file = as_path(path)
    require_writable(file)
    if file.is_file():
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            if text.read(len(start)) not in ("", start):
                raise AccuracyError(
                    f"the output would overwrite {path}, which is no export of this kind; choose "
                    "another file, or delete that one"
                )


def junit_start(name: str) -> str:
    """What every JUnit file of that name begins with."""
    return junit_text(name, ()).partition(" tests=")[0]


def records(frame: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The rows as Python values, with None for whatever is missing."""
    for row in _rows(frame):
        yield dict(zip(map(str, frame.columns), row, strict=True))


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def csv_text(frame: pd.DataFrame) -> str:
    """A frame as CSV, with its index only if that has names.

    >>> import pandas as pd
    >>> csv_text(pd.DataFrame({"op": ["=1+1"], "bias": [-0.5]})).split()
    ['op,bias', "'=1+1,-0.5"]
    """
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in (frame.columns, *_rows(frame)))
    return text.getvalue()


def json_text(frame: pd.DataFrame) -> str:
    """A frame as strict JSON, one row a line."""

    def strict(value: Any) -> Any:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    rows = ({key: strict(value) for key, value in row.items()} for row in records(frame))
    return "[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]\n"


def junit_text(name: str, checks: Iterable[JUnitCase]) -> str:
    """One test suite, in the dialect that pytest writes."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    counts: Counter[str] = Counter()
    for check in checks:
        counts[check.outcome] += 1
        names = {"classname": printable(check.group), "name": printable(check.name)}
        case = ElementTree.SubElement(suite, "testcase", names)
        if check.outcome != "passed":
            ElementTree.SubElement(case, check.outcome, message=printable(check.message))
    totals = {
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    for key, total in {"tests": counts.total(), **totals}.items():
        suite.set(key, str(total))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
