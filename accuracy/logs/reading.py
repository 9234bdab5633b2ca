"""`read_log` and `parse_log`."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Iterator

from accuracy.errors import AccuracyError
from accuracy.logs.containers import Unpacker
from accuracy.logs.jsontext import is_json, unfold
from accuracy.logs.junit import JUnitReader, is_junit
from accuracy.logs.merging import FIGURES, Sightings
from accuracy.logs.results import Failures, plural
from accuracy.logs.scanner import Scanner
from accuracy.tables import printable

_PIECE = 2**18
# So many characters show whether a text is XML or JSON.
_START = 8192
_MAX_NOTES = 20

_Document = tuple[str | None, Iterator[str]]


def read_log(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Failures:
    """The distinct numerical failures in logs: text, JUnit XML, archives, folders, or "-" for
    standard input. Files are streamed, and recognised by their content.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     log = pathlib.Path(folder, "ci.txt")
    ...     _ = log.write_text("RMSE (res-fp64): 0.25000, (ref-fp64): 0.00100", "utf-16")
    ...     read_log(log)[0].ref_distance
    0.25
    """
    paths = (path, *more)
    for each in paths:
        if not isinstance(each, str | os.PathLike):
            raise AccuracyError(
                f"read_log takes paths, not {type(each).__name__}; for text use parse_log"
            )
    notes: list[str] = []
    unpacker = Unpacker(notes)
    return _read(((os.fsdecode(each), unpacker.documents(each)) for each in paths), notes)


def parse_log(text: str) -> Failures:
    """The distinct numerical failures in the text of a log.

    >>> [failure] = parse_log('''
    ... FAILED test_ops.py::test_quick_exp_cuda_float16 - AssertionError: Scalars are not close!
    ... Absolute difference: nan (up to 1e-05 allowed)''')
    >>> failure.op, failure.dtype, failure.max_abs, failure.pattern
    ('exp', 'float16', nan, 'special_values')
    """
    if not isinstance(text, str):
        raise AccuracyError(
            f"parse_log takes a string, not {type(text).__name__}; for a file use read_log"
        )
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    starts = range(text.startswith("\ufeff"), len(text), _PIECE)
    pieces = (newlines.decode(text[i : i + _PIECE], i + _PIECE >= len(text)) for i in starts)
    return _read([("the log", [(None, pieces)])], [])


def _scan(
    path: str, documents: Iterable[_Document], sightings: Sightings, notes: list[str]
) -> list[str]:
    """Read what one path holds, and say what keeps it from showing that its tests passed."""
    doubts, passed = [], 0
    for name, pieces in documents:
        source = name and printable(name, one_line=True)
        start = ""
        while len(start) < _START and (piece := next(pieces, None)) is not None:
            start += piece
        pieces = itertools.chain([start], pieces)
        text: Iterator[str | int] = pieces
        if is_junit(start):
            text = JUnitReader(source or "the log", notes).read(pieces)
        elif is_json(start):
            text = unfold(pieces)
        scanner = Scanner(source, sightings)
        scanner.read(text)
        passed += scanner.runs.passed
        if scanner.runs.failed:
            doubts.append(f"{name or path} counts {plural(scanner.runs.failed, 'failed test')}")
        elif scanner.runs.unfinished:
            doubts.append(f"{name or path} is cut short, or its test run did not finish")
        elif scanner.runs.shows_failure:
            doubts.append(f"{name or path} shows a failed test that no closing line counts")
    if not (doubts or passed):
        doubts.append(f"{path} shows no finished run in which a test passed")
    return doubts


def _read(paths: Iterable[tuple[str, Iterable[_Document]]], notes: list[str]) -> Failures:
    sightings = Sightings()
    doubts = [doubt for path in paths for doubt in _scan(*path, sightings, notes)]
    if sightings.reported and not doubts:
        doubts.append(f"the log counts {plural(sightings.reported, 'failed test')}")
    doubts = [*notes, *doubts][:_MAX_NOTES]  # so far, the notes are of what could not be read
    failures, reported = sightings.failures(), sightings.reported
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES} more files were not read in full."]
    if reported > (tests := sightings.tests):
        notes.insert(
            0,
            f"The log counts {plural(reported, 'failed test')}, but shows a numerical failure for "
            f"{tests or 'none'}. The others are cut off, are repeats, failed for another reason or "
            "use a wording that is not known.",
        )
    bare = sum(all(getattr(f, name) is None for name in FIGURES) for f in failures if f.test)
    if bare and (unnamed := sum(f.test is None for f in failures)):
        notes.insert(
            0,
            f"{plural(unnamed, 'message')} without a test's name and {plural(bare, 'name')} "
            "without figures could not be paired, so some failures may count twice.",
        )
    if sightings.tangled:
        notes.insert(
            0,
            "Several processes printed at once without tags. Figures and names that could belong "
            "to either message are left out.",
        )
    if not failures:
        notes.insert(0, "The log holds no numerical failure in a known wording.")
    texts = (tuple(printable(x, one_line=True) for x in each) for each in (notes, doubts))
    return Failures(failures, reported or None, *texts)
