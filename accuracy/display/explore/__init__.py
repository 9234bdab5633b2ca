"""Interactive explorers, in plain ipywidgets: they need no extension of their own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from accuracy.display.explore.functions import FunctionExplorer
from accuracy.display.explore.logs import LogExplorer
from accuracy.display.explore.panel import Sections
from accuracy.display.explore.results import ResultExplorer
from accuracy.display.explore.surveys import SurveyExplorer
from accuracy.display.explore.sweeps import SweepExplorer
from accuracy.display.plots import family_of
from accuracy.errors import AccuracyError
from accuracy.logs import Failure, Failures, read_log


def explore(result: Any = None) -> widgets.Widget:
    """An explorer for a notebook. Mistakes made in it are shown in it.

    - nothing: choose or type a function, or paste a log;
    - an elementwise function: sweep it, zoom, and pick a point;
    - a survey: filter its rows and open one as a full comparison;
    - a log's failures, or its text: replay one;
    - any other result: its table and its pictures;
    - a path: the stored result or the log that is there.

    >>> explore().titles
    ('Function', 'Log')
    """
    if result is None:
        return Sections({"Function": FunctionExplorer, "Log": LogExplorer})
    if isinstance(result, str) and "\n" in result:
        return LogExplorer(result)
    if isinstance(result, str | os.PathLike):
        result = _read(Path(result).expanduser())
    if isinstance(result, Failure):
        result = Failures((result,))
    if callable(result):
        return FunctionExplorer(result)
    if not (family := family_of(result)):
        raise AccuracyError(
            f"cannot explore a {type(result).__name__}; pass a function, a path, or what compare, "
            "sweep, stress, survey, explain, tolerance, diff or read_log returned"
        )
    if family == "Sweep":
        return SweepExplorer(result)
    if family == "Survey":
        return SurveyExplorer(result)
    return LogExplorer(result) if family == "Failures" else ResultExplorer(result)


def _read(path: Path) -> Any:
    if not os.path.exists(path):
        raise AccuracyError(
            f"there is no file {str(path)[:200]!r}; pass a stored result, a log, or a function "
            "itself, such as torch.exp"
        )
    if path.suffix == ".parquet" or any(path.glob("*.parquet")):
        from accuracy.studies.store import load

        return load(path)
    return read_log(path)
