"""`accuracy survey`."""

from __future__ import annotations

import contextlib
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy.cli._output import (
    Check,
    Json,
    check_targets,
    exit_if_not_ok,
    print_json,
    print_text,
    split_commas,
)
from accuracy.cli.diff import Csv, Junit, Known
from accuracy.errors import AccuracyError, describe

Names = list[str] | None


def command(
    patterns: Annotated[
        Names, typer.Argument(metavar="[OPS]...", help="Names or patterns such as 'log*'.")
    ] = None,
    ops: Annotated[Names, typer.Option("--ops", "--op", help="The same, as an option.")] = None,
    dtypes: Annotated[
        Names, typer.Option("--dtypes", "--dtype", help="Default: float16,bfloat16,float32.")
    ] = None,
    backends: Annotated[
        Names, typer.Option("--backends", "--backend", help="Default: eager,refs.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the inputs are.")] = "cpu",
    out: Annotated[
        Path | None, typer.Option(help="A Parquet file or a folder. The same command resumes it.")
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Run this, to register backends or define CASES."),
    ] = None,
    reference: Annotated[bool, typer.Option("--reference", help="Add reference inputs.")] = False,
    extreme: Annotated[bool, typer.Option("--extreme", help="Add extreme values.")] = False,
    max_samples: Annotated[
        int | None, typer.Option(help="At most this many for each operator and dtype.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Default: one for each core.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one case.")] = 300,
    memory_limit: Annotated[str | None, typer.Option(help="For one worker, such as 4GB.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds OpInfo's samples.")] = 1234,
    oracle: Annotated[str, typer.Option(help="auto, mpmath or float64.")] = "auto",
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each operator's verdicts as CSV.")
    ] = None,
    csv: Csv = None,
    junit: Junit = None,
    known: Known = None,
    json: Json = False,
    check: Check = False,
) -> None:
    """Measure backends on every operator's samples, or on those of OPS."""
    from accuracy.studies.export import csv_text, records, write_text
    from accuracy.studies.known import excuse, read_known, unused
    from accuracy.studies.survey.run import DTYPES, survey

    check_targets([csv, junit, summary], [out, cases, known])
    entries = read_known(known)
    selected = [*(patterns or ()), *(ops or ())]
    result = survey(
        split_commas(selected) if selected else None,
        split_commas(dtypes) if dtypes else DTYPES,
        cases=_run_file(cases) if cases else None,
        backends=split_commas(backends) or ("eager", "refs"),
        device=device,
        out=out,
        scheduler=scheduler,
        reference=reference,
        extreme=extreme,
        max_samples=max_samples,
        workers=workers,
        timeout=timeout,
        memory_limit=memory_limit,
        seed=seed,
        oracle=oracle,
    )
    if csv:
        result.to_csv(csv)
    if junit:
        result.to_junit(junit, known=known)
    if summary:
        write_text(csv_text(result.operators().round({"max_ulp": 3})), summary)
    frame = result.to_frame()
    suspects = list(records(frame[~frame.ok & (frame.verdict != "skipped")]))
    unexcused = sum(excuse(entries, row) is None for row in suspects)
    # One file may serve several selections, so its spare entries matter only if the gate fails.
    notes = unused(entries, suspects) if unexcused else []
    if json:
        header = {"environment": result.environment, "selection": result.selection}
        rows = {"summary": result.summary(), "rows": list(records(frame))}
        print_json({"ok": not unexcused, "notes": notes, **header, **rows})
    else:
        print_text(result)
        if known:
            print_text(f"\n{len(suspects) - unexcused} of {len(suspects)} rows not ok are known")
        for note in notes:
            print_text(note)
    exit_if_not_ok(not unexcused, check)


def _run_file(path: Path) -> Any:
    """The file's CASES, if it has any. It can import its neighbours, as a script can."""
    sys.path.append(str(path.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            defined = runpy.run_path(str(path))
    except Exception as error:
        raise AccuracyError(f"{path} failed: {describe(error)}") from error
    names = {name.lower() for name in defined if not name.startswith("__")}
    # Without this, a slip would quietly start a survey of every operator.
    if "CASES" not in defined and (not names or "cases" in names):
        raise AccuracyError(f"{path} defines no CASES; add CASES = {{name: (fn, inputs)}}")
    return defined.get("CASES")
