"""From names, parameters, grids and YAML files to the list of runs."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accuracy.display.reports.catalog import Notebook, find_notebooks, standard_set
from accuracy.display.reports.parameters import convert, read_yaml, split_items
from accuracy.errors import AccuracyError

MOST_RUNS = 1000
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Job:
    """One run of a notebook. `name` is unique in its batch and names its files."""

    notebook: Notebook
    name: str
    parameters: dict[str, Any]
    #: The working directory: a user's notebook runs in its own folder, as it does in Jupyter.
    folder: Path
    #: The parameters that set it apart from the batch's other runs of its notebook, as text.
    variant: str = ""

    @property
    def title(self) -> str:
        return f"{self.notebook.title} ({self.variant})" if self.variant else self.notebook.title


@dataclass(frozen=True)
class Settings:
    """Parameters that are fixed, and those of which every combination is run; all as text."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Any] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.parameters, *self.grid]

    def overridden_by(self, other: Settings) -> Settings:
        def kept(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name not in other.names}

        return Settings(
            {**kept(self.parameters), **other.parameters}, {**kept(self.grid), **other.grid}
        )


def plan(names: Sequence[str], given: Settings, file: Path | None = None) -> list[Job]:
    """The runs asked for. Every mistake that can be seen without running is raised here.

    `given` overrides a report's own settings in `file`, which override the file's common ones.
    A common setting goes to each notebook that has such a parameter.
    """
    common, listed = _read_batch(file) if file else (Settings(), None)
    entries = [(each, Settings()) for name in names for each in find_notebooks(name, Path())]
    if listed == [] and not entries:
        raise AccuracyError(f"reports in {file} is empty; list one, or drop the line to run all")
    entries = [*(listed or ()), *entries] or [(each, Settings()) for each in standard_set()]
    for settings in (common, given):
        _check_names(settings, [notebook for notebook, _ in entries])
    jobs: list[Job] = []
    for notebook, own in entries:
        _check_names(own, [notebook])
        settings = common.overridden_by(own).overridden_by(given)
        jobs += _expand(notebook, settings, room=MOST_RUNS - len(jobs))
    return list(_with_unique_names(_with_variants(jobs)))


def _read_batch(file: Path) -> tuple[Settings, list[tuple[Notebook, Settings]] | None]:
    content = read_yaml(file)
    if "reports" not in content:
        return _settings(content, file), None
    reports = content.pop("reports")
    if not isinstance(reports, list):
        raise AccuracyError(f"reports in {file} must be a list, each item starting with '- '")
    entries = []
    for report in reports:
        report = dict(report) if isinstance(report, dict) else {"notebook": report}
        name = report.pop("notebook", None)
        if not isinstance(name, str):
            raise AccuracyError(f"each report in {file} needs a line 'notebook: NAME or PATH'")
        entries += [(each, _settings(report, file)) for each in find_notebooks(name, file.parent)]
    return _settings(content, file), entries


def _settings(content: dict[str, Any], file: Path) -> Settings:
    loose = dict(content)
    parameters, grid = loose.pop("parameters", None) or {}, loose.pop("grid", None) or {}
    if not isinstance(parameters, dict) or not isinstance(grid, dict):
        raise AccuracyError(f"parameters and grid in {file} must hold lines 'name: value'")
    return Settings(loose | parameters, grid)


def _check_names(settings: Settings, notebooks: Sequence[Notebook]) -> None:
    known = {name for notebook in notebooks for name in notebook.defaults}
    for name in settings.names:
        if name in settings.parameters and name in settings.grid:
            raise AccuracyError(f"{name} is both a parameter and a grid; keep one")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            guess = f" (did you mean {close[0]}?)" if close else ""
            real = dict.fromkeys(
                f"{each.name} has {', '.join(each.defaults) or 'no cell tagged parameters'}"
                for each in notebooks
            )
            raise AccuracyError(f"there is no parameter {name!r}{guess}: {'; '.join(real)}")


def _expand(notebook: Notebook, settings: Settings, room: int) -> Iterator[Job]:
    defaults = notebook.defaults
    fixed = {
        name: convert(value, defaults[name], name)
        for name, value in settings.parameters.items()
        if name in defaults
    }
    axes = {}
    for name, values in settings.grid.items():
        items = split_items(values) if isinstance(values, str) else values
        if not items or not isinstance(items, list):
            raise AccuracyError(f"the grid of {name} needs a list of at least one value")
        if name in defaults:
            axes[name] = [convert(item, defaults[name], name) for item in items]
    if math.prod(map(len, axes.values())) > room:
        raise AccuracyError(f"that is more than {MOST_RUNS:,} runs; split the grid")
    folder = Path.cwd() if notebook.is_bundled else notebook.path.parent
    for point in itertools.product(*axes.values()):
        name = "-".join(map(_slug, (notebook.name, *point)))
        if len(name) > _LONGEST_NAME:  # Paths differ at their ends.
            name = f"{name[: _LONGEST_NAME // 2 - 1]}_{name[-_LONGEST_NAME // 2 :]}"
        yield Job(notebook, name, fixed | dict(zip(axes, point, strict=True)), folder)


def _slug(value: object) -> str:
    return re.sub(r"[^\w.-]+", "_", str(value)).strip("_.") or "_"


def as_typed(value: object) -> str:
    """A parameter's value as one would give it to `-p`."""
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _with_variants(jobs: Sequence[Job]) -> list[Job]:
    values = [job.notebook.defaults | job.parameters for job in jobs]
    seen = defaultdict(set)
    for job, own in zip(jobs, values, strict=True):
        for name, value in own.items():
            seen[job.notebook.path, name].add(repr(value))
    told = []
    for job, own in zip(jobs, values, strict=True):
        varied = [name for name in own if len(seen[job.notebook.path, name]) > 1]
        told.append(replace(job, variant="; ".join(f"{n} = {as_typed(own[n])}" for n in varied)))
    return told


def _with_unique_names(jobs: Sequence[Job]) -> Iterator[Job]:
    taken = {"index"}  # Case is ignored, as some file systems ignore it.
    for job in jobs:
        numbered = (f"{job.name}-{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([job.name], numbered) if n.lower() not in taken)
        taken.add(name.lower())
        yield replace(job, name=name)
