"""Interactive explorers, in plain ipywidgets: they need no extension of their own."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from accuracy.analysis.modules.contents import contents_of
from accuracy.display.explore.checks import CheckExplorer
from accuracy.display.explore.functions import FunctionExplorer
from accuracy.display.explore.kernels import KernelExplorer
from accuracy.display.explore.logs import LogExplorer
from accuracy.display.explore.models import AdviceExplorer, ModelExplorer
from accuracy.display.explore.panel import Sections
from accuracy.display.explore.results import ResultExplorer
from accuracy.display.explore.runs import CaptureExplorer, WatchExplorer
from accuracy.display.explore.surveys import SurveyExplorer
from accuracy.display.explore.sweeps import SweepExplorer
from accuracy.display.plots import family_of
from accuracy.errors import AccuracyError
from accuracy.logs import Failure, Failures, read_log
from accuracy.studies.check.result import Check
from accuracy.taps.files import is_capture
from accuracy.verdict.modules import Modules


def explore(result: Any = None) -> widgets.Widget:
    """An explorer for a notebook. Mistakes made in it are shown in it.

    - nothing: choose or type a function, or paste a log;
    - an elementwise function: sweep it, zoom, and pick a point;
    - a comparison, or what `check` found: zoom from the map of errors over budget to one element;
    - a model's explanation, a capture or a watched run: open a module of its tree;
    - a survey: filter its rows and open one as a full comparison;
    - a log's failures, or its text: replay one;
    - any other result: its table and its pictures;
    - a path: the stored result, the capture or the log that is there.

    >>> explore().titles
    ('Function', 'Log')
    """
    if result is None:
        return Sections({"Function": FunctionExplorer, "Log": LogExplorer})
    if isinstance(result, str) and "\n" in result:
        return LogExplorer(result)
    if isinstance(result, str | os.PathLike):
        if is_capture(path := os.path.expanduser(result)):
            return CaptureExplorer(contents_of(path), os.fspath(result))
        result = _read(Path(path))
    if isinstance(result, Check):
        return CheckExplorer(result)
    if isinstance(result, Modules):
        return ModelExplorer(result)
    if isinstance(result, Failure):
        result = Failures((result,))
    if callable(result):
        return FunctionExplorer(result)
    if not (family := family_of(result)):
        raise AccuracyError(
            f"cannot explore a {type(result).__name__}; pass a function, a path, or what compare, "
            "check, sweep, stress, survey, explain, watch, tolerance, diff or read_log returned"
        )
    if family == "Sweep":
        return SweepExplorer(result)
    if family == "Survey":
        return SurveyExplorer(result)
    if family == "Failures":
        return LogExplorer(result)
    if sections := _sections(result, family):
        return Sections(sections | {"Table and pictures": partial(ResultExplorer, result)})
    return ResultExplorer(result)


def _sections(result: Any, family: str) -> dict[str, Callable[[], widgets.Widget]]:
    """What it has beyond its table and pictures. A stored result has neither runs nor modules."""
    found: dict[str, Callable[[], widgets.Widget]] = {}
    if family == "Watch":
        found["Hazards"] = partial(WatchExplorer, result)
    if family in ("Explanation", "Measurement") and result.modules:
        found["Modules"] = partial(ModelExplorer, result.modules)
        if family == "Explanation":
            found["Advice"] = partial(AdviceExplorer, result)
    if family == "Comparison":
        for label, each in result.items():
            if each.modules:
                found[f"Modules of {label}"] = partial(ModelExplorer, each.modules)
        if result._trial is not None and result._trial.program.outputs:
            found["Finished output" if found else "Map"] = partial(KernelExplorer, result._trial)
    return found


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
