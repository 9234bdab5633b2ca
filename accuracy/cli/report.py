"""`accuracy report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from accuracy.cli._output import Json, enforce, gate_fields, print_json, print_text
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.display.reports.pages import Report

_SETTINGS = (".yaml", ".yml", ".json")


def command(
    notebooks: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME or PATH]...",
            help="Bundled notebooks by name or number, or your own. Default: all bundled ones.",
        ),
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("--parameter", "-p", metavar="NAME=VALUE", help="Set a parameter."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option("--grid", "-g", metavar="NAME=A,B", help="Run once for each value."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="YAML with parameters, grids or reports.")
    ] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")] = Path(
        "reports"
    ),
    show: Annotated[
        bool, typer.Option("--list", help="List the notebooks and their parameters; run nothing.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Notebooks to run at once. Default: one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    timeout: Annotated[
        int | None, typer.Option(min=1, help="Fail a notebook if a cell takes longer, in seconds.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with status 1 unless each notebook is ok.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run notebooks and write HTML reports with an index.

    The exit status is 1 if a notebook failed or stopped early. The others still run.
    """
    from accuracy.display.reports.plan import Settings, plan

    if show and check:
        raise AccuracyError("--list runs nothing, so --check has nothing to judge; drop one")
    names = notebooks or []
    files = [path for path in map(Path, names) if path.suffix.lower() in _SETTINGS]
    files += [file] if file else []
    if len(files) > 1:
        raise AccuracyError("give one YAML file; it can list many reports")
    jobs = plan(
        [name for name in names if Path(name) not in files],
        Settings(_assignments(parameter), _assignments(grid)),
        files[0] if files else None,
    )
    if show:
        listed = {job.name: job.notebook.defaults | job.parameters for job in jobs}
        if as_json:
            return print_json(listed)
        for job in jobs:
            print_text(f"{job.name}: {job.title}")
            for name, value in listed[job.name].items():
                print_text(f"    {name} = {value!r}")
        return

    from accuracy.display.reports.batch import run_batch
    from accuracy.progress import progress

    with progress(total=len(jobs), description="reports", unit="notebook") as bar:
        reports = run_batch(
            jobs,
            out,
            workers=workers,
            scheduler=scheduler,
            timeout=timeout,
            on_report=lambda report: bar.update(),
        )
    objections = [f"{report.name}: {each}" for report in reports for each in report.objections()]
    if as_json:
        print_json({**gate_fields(objections), "index": out / "index.html", "reports": reports})
    else:
        print_text("\n".join([*map(_summary, reports), f"Open {out / 'index.html'}"]))
    enforce(objections, check or any(report.error for report in reports))


def _assignments(texts: list[str] | None) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise AccuracyError(f"{text!r} is not of the form name=value")
        if name.strip() in found:
            raise AccuracyError(f"{name} is given twice; list its values once, with commas")
        found[name.strip()] = value
    return found


def _summary(report: Report) -> str:
    if report.error:
        return f"{report.name}: FAILED, {report.error}"
    return f"{report.name}: done in {report.seconds:.0f} s"
