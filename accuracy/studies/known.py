"""A TOML file of the failures that a gate lets pass."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import webencodings

from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name, parse_dtype
from accuracy.studies.atomic import StrPath, as_path
from accuracy.words import JUDGED, Verdict

_PATTERNS = ("op", "case", "dtype", "backend", "verdict", "cause")
_KEYS = (*_PATTERNS, "max_ulp", "reason")
_VERDICTS = (*Verdict, "vanished")
# What an entry covers unless it names verdicts. A sweep's rows have figures and "ran".
_NUMERICAL = (*JUDGED, "ran")
_MOST_BYTES = 2**24


@dataclass(frozen=True)
class Known:
    """One entry. It covers a row that fits one pattern of each column, within `max_ulp`."""

    patterns: Mapping[str, list[str]]
    max_ulp: float | None
    reason: str

    def covers(self, row: Mapping[str, Any]) -> bool:
        if "verdict" not in self.patterns and row["verdict"] not in _NUMERICAL:
            return False
        error = row.get("max_ulp")
        if self.max_ulp is not None and (error is None or error > self.max_ulp):
            return False
        return all(
            any(text == p or fnmatchcase(text, p) for p in patterns for text in _texts(row, name))
            for name, patterns in self.patterns.items()
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {'|'.join(each)}" for name, each in self.patterns.items())


def _texts(row: Mapping[str, Any], name: str) -> list[str]:
    """A row about a part of a case, such as one output, also answers to the whole case's name."""
    whole = [row["whole"]] if name == "case" and "whole" in row else []
    return [row.get(name) or "", *whole]


def excuse(entries: Sequence[Known], row: Mapping[str, Any]) -> str | None:
    """The reason of the first entry that covers a row."""
    return next((entry.reason for entry in entries if entry.covers(row)), None)


def unused(entries: Sequence[Known], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A note for each entry that covers none of the rows: it is misspelt, or its fault is fixed."""
    stale = (entry for entry in entries if not any(map(entry.covers, rows)))
    return [f"no failure fits the known entry with {entry}" for entry in stale]


def read_known(path: StrPath | None) -> list[Known]:
    if path is None:
        return []
    try:
        with as_path(path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise AccuracyError(f"{path} is over 16 MiB; give a TOML file of known failures")
        document = tomllib.loads(webencodings.decode(content, "utf-8", "strict")[0])
    except OSError as error:
        raise AccuracyError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeError as error:
        raise AccuracyError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise AccuracyError(f"{path} is nested too deeply; an entry is a flat table") from error
    except ValueError as error:
        raise AccuracyError(f"{path} is not valid TOML: {error}") from error
    entries = document.pop("known", [])
    entries = [entries] if isinstance(entries, dict) else entries
    if document or not (isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        stray = next(iter(document), "known")
        raise AccuracyError(f"{path} has a stray {stray!r}; start each entry with a [[known]] line")
    known = []
    for number, entry in enumerate(entries, 1):
        try:
            known.append(_entry(entry))
        except AccuracyError as error:
            raise AccuracyError(f"{path}, entry {number}: {error}") from None
        except RecursionError:  # dotted keys nest without limit, and are quoted in messages
            raise AccuracyError(f"{path}, entry {number} is nested too deeply") from None
    return known


def _entry(entry: dict[str, Any]) -> Known:
    for key in entry.keys() - _KEYS:
        close = difflib.get_close_matches(key.lower(), _KEYS, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else f"use {', '.join(_KEYS)}"
        raise AccuracyError(f"{key!r} is not a key; {remedy}")
    patterns = {name: _patterns(name, entry[name]) for name in _PATTERNS if name in entry}
    if not patterns:
        raise AccuracyError('it would cover every failure; add a line such as op = "exp"')
    limit = entry.get("max_ulp")
    if limit is not None and (type(limit) not in (int, float) or not limit >= 0):
        raise AccuracyError(f"max_ulp must be a number without quotes, 0 or more, not {limit!r}")
    return Known(patterns, limit, str(entry.get("reason") or "known"))


def _patterns(name: str, given: Any) -> list[str]:
    listed = given if isinstance(given, list) else [given]
    if not listed or not all(isinstance(pattern, str) for pattern in listed):
        raise AccuracyError(f"{name} must be text in quotes, or a list of such, not {given!r}")
    patterns = [pattern.strip() for pattern in listed]
    if name == "dtype":
        return [p if set(p) & set("*?[") else dtype_name(parse_dtype(p)) for p in patterns]
    for pattern in patterns if name == "verdict" else ():
        if not any(fnmatchcase(verdict, pattern) for verdict in _VERDICTS):
            raise AccuracyError(f"{pattern!r} is not a verdict; use {', '.join(_VERDICTS)}")
    return patterns
