"""Folders of solutions as a survey: spread over workers, stored, and resumed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accuracy.backends.worker import call_timeout
from accuracy.errors import AccuracyError, describe
from accuracy.floats import dtype_name
from accuracy.inputs.opinfo import describe_call
from accuracy.studies.atomic import StrPath
from accuracy.studies.check import Check
from accuracy.studies.cluster import Cluster, Lost
from accuracy.studies.environment import describe_environment
from accuracy.studies.solutions.one import Conditions, check_solution
from accuracy.studies.solutions.pairs import Pair
from accuracy.studies.survey.code import digests
from accuracy.studies.survey.file import claimed, completed, earlier_run, resumed
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import SCHEMA, Place, Row, rows_of, storable
from accuracy.studies.survey.worker import preload

#: What the column `backend` says in every row.
LABEL = "solution"
#: Beside the search, a row may take so many timeouts and seconds: for loading, and for the truth.
_SPARE_TIMEOUTS, _SPARE_SECONDS = 4, 600


def check_folders(
    pairs: Sequence[Pair],
    roots: tuple[Path, Path],
    conditions: Conditions,
    out: StrPath | None = None,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    memory_limit: str | None = None,
) -> Survey:
    """A row for each solution. Files are named from `roots`: the problems' and the solutions'."""
    building = conditions.building
    places = {_place(pair, roots, building.dtype or torch.float32): pair for pair in pairs}
    selection = {
        "backends": [[LABEL, ""]],
        "optional": [],
        "max_samples": None,
        "cases": [[place.op, place.case] for place in places],
        "device": building.device,
        "seed": building.seed,
        "dtypes": sorted({place.dtype for place in places}),
        "grad": building.grad,
        "eval": building.is_eval,
        "values": repr(dict(conditions.values)),
        **{name: str(value) for name, value in conditions.options.items()},
    }
    is_gpu = torch.device(building.device).type == "cuda"
    files = {str(x.resolve()) for pair in pairs for x in (pair.solution, *pair.problems)}
    spare = _SPARE_TIMEOUTS * call_timeout(conditions.timeout) + _SPARE_SECONDS
    cluster = Cluster(
        1 if is_gpu and workers is None and scheduler is None else workers,
        scheduler,
        timeout=conditions.options.get("seconds", 0) + spare,
        memory_limit=memory_limit,
        preload=partial(preload, False, False),
    )

    def measure(left: list[Place]) -> Iterator[tuple[list[Row], Sequence[str]]]:
        shared = {"device": building.device, "seed": building.seed}
        tasks = [_absolute(places[place]) for place in left]
        for index, row in cluster.map(partial(_row, conditions), tasks):
            row = _error(row.reason) if isinstance(row, Lost) else row
            yield rows_of(left[index], {LABEL: row}, shared), ()

    with claimed(out) as path:
        code = digests(files)
        earlier = earlier_run(path, selection, code)
        with cluster:
            with cluster.patient():
                ((_, environment),) = cluster.map(describe_environment, [is_gpu])
            if isinstance(environment, Lost):
                raise AccuracyError(f"a worker cannot start: {environment.reason}")
            start = Survey(SCHEMA.empty_table(), environment, selection, 0, _code=code)
            return completed(resumed(path, earlier, start), path, list(places), measure)


def _place(pair: Pair, roots: tuple[Path, Path], dtype: torch.dtype) -> Place:
    def named(file: Path, root: Path) -> str:
        return storable(file.relative_to(root).as_posix() if root.is_dir() else file.name)

    problem = named(pair.problems[0], roots[0])[:-3] if len(pair.problems) == 1 else ""
    return Place(problem, dtype_name(dtype), LABEL, variant=named(pair.solution, roots[1]))


def _absolute(pair: Pair) -> Pair:
    return replace(
        pair, solution=pair.solution.absolute(), problems=tuple(map(Path.absolute, pair.problems))
    )


def _error(reason: str) -> Row:
    return {"verdict": "error", "reason": reason}


def _row(conditions: Conditions, pair: Pair) -> Row:
    """On a worker, where the problem's code runs and the solution's does not."""
    if len(pair.problems) != 1:
        fits = " and ".join(map(str, pair.problems[:2])) or "no problem"
        return _error(f"its name fits {fits}; name it as its problem is named, folders and all")
    try:
        row = _summary(check_solution(pair.problems[0], pair.solution, conditions))
    except AccuracyError as error:
        row = _error(str(error))
    except (Exception, SystemExit) as error:
        row = {"verdict": "undecided", "reason": f"it could not be checked: {describe(error)}"}
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the next solution's process needs the memory
            return row
        os.abort()  # after a fault on the GPU, every later call in this process would fail
    return row


def _summary(result: Check) -> Row:
    row: Mapping[str, Any] = {"tried": result.tried, "unsupported": len(result.unsupported)}
    if result.ok:
        return {**row, "verdict": "within_budget", "evidence": "; ".join(result.notes)}
    if not result.failures:
        given = [each.verdict for each in result.rows if each.group == "given"]
        verdict = "undecided" if given and "unsupported" not in given else "error"
        return {**row, "verdict": verdict, "reason": "; ".join(result.objections())}
    failure = result.failures[0]
    found = failure.measurement
    return {
        **row,
        "verdict": found.verdict,
        "reason": f"on {failure.case}: {found.reason}",
        "cause": next((str(cause.name) for cause in found.causes), None),
        "evidence": next((cause.evidence for cause in found.causes), None),
        "max_ulp": found.max_ulp,
        "arguments": describe_call(failure.inputs, failure.kwargs),
        "script": storable(failure.script) or None,
    }
