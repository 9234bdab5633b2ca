"""Running a batch of notebooks, and writing its folder as the runs end."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import nbformat

from accuracy.display.reports.execution import Execution, execute, without_outputs
from accuracy.display.reports.pages import GENERATOR, Report, data_files, render_index, render_page
from accuracy.display.reports.plan import Job
from accuracy.errors import AccuracyError
from accuracy.studies.atomic import locked, replacing, require_writable
from accuracy.studies.cluster import Cluster, Lost

_MARK = "accuracy_report"


def run_batch(
    jobs: Sequence[Job],
    out: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    timeout: int | None = None,
    on_report: Callable[[Report], object] = lambda report: None,
) -> list[Report]:
    """Run every job, whichever of them fail. The index is current after each."""
    _check_folder(jobs, out)
    done: dict[str, Report] = {}
    reports: list[Report] = []
    with locked(out / "index.html", "report"):
        for job, execution in _execute_all(jobs, workers, scheduler, timeout):
            done[job.name] = _write(job, execution, out)
            reports = [done[each.name] for each in jobs if each.name in done]
            _save(out / "index.html", render_index(reports, planned=len(jobs)))
            on_report(done[job.name])
    return reports


def _execute_all(
    jobs: Sequence[Job], workers: int | None, scheduler: str | None, timeout: int | None
) -> Iterator[tuple[Job, Execution]]:
    if scheduler is None and (len(jobs) == 1 or workers == 1 or not hasattr(os, "fork")):
        yield from ((job, execute(job, timeout)) for job in jobs)
        return
    with Cluster(workers=workers, scheduler=scheduler, inherit=False) as cluster:
        for index, outcome in cluster.map(partial(execute, timeout=timeout), jobs):
            job = jobs[index]
            if isinstance(outcome, Lost):
                outcome = Execution(without_outputs(job.notebook.text), outcome.reason)
            yield job, outcome


def _check_folder(jobs: Sequence[Job], out: Path) -> None:
    """Refuse to overwrite anything but an earlier report."""
    if out.exists() and not out.is_dir():
        raise AccuracyError(f"{out} is a file; give a folder as --out")
    marks = {out / "index.html": GENERATOR}
    for job in jobs:
        marks[out / f"{job.name}.html"] = GENERATOR
        marks[out / f"{job.name}.ipynb"] = f'"{_MARK}"'
        data = out / f"{job.name}-data"
        if data.exists() and not (out / f"{job.name}.html").exists():
            raise AccuracyError(f"{data} is not from an earlier report; choose another --out")
        require_writable(data / ".probe")
    sources = {job.notebook.path for job in jobs}
    for path, mark in marks.items():
        if path.resolve() in sources or (path.exists() and mark.encode() not in path.read_bytes()):
            raise AccuracyError(f"the report would overwrite {path}; choose another --out")


def _write(job: Job, execution: Execution, out: Path) -> Report:
    node = nbformat.v4.reads(execution.notebook)
    node.metadata[_MARK] = job.name
    outputs = [output for cell in node.cells for output in cell.get("outputs", ())]
    pictures = (output.get("data", {}).get("image/png") for output in outputs)
    data = _replace_data(out / f"{job.name}-data", out / f"{job.name}.html", execution.files)
    report = Report(
        name=job.name,
        title=job.title,
        parameters=job.parameters,
        error=execution.error,
        findings=execution.findings,
        page=f"{job.name}.html",
        notebook=f"{job.name}.ipynb",
        data=data,
        seconds=execution.seconds,
        environment=execution.environment,
        _picture=next(filter(None, pictures), None),
    )
    _save(out / report.notebook, nbformat.v4.writes(node))
    _save(out / report.page, render_page(report, node, job))
    return report


def _replace_data(folder: Path, page: Path, files: dict[str, bytes]) -> tuple[str, ...]:
    """Delete the files that the earlier page lists, and write new ones beside any others."""
    ours = data_files(page) if page.exists() else set()
    for path in list(folder.iterdir()) if folder.exists() else ():
        if f"{folder.name}/{path.name}" in ours:
            path.unlink()
    with suppress(OSError):
        folder.rmdir()  # if it is empty
    written = []
    for name, content in files.items():
        folder.mkdir(exist_ok=True)
        first = folder / name
        others = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
        path = next(each for each in itertools.chain([first], others) if not os.path.lexists(each))
        path.write_bytes(content)
        written.append(f"{folder.name}/{path.name}")
    return tuple(written)


def _save(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")
