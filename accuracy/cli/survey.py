"""`accuracy survey`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy.backends.registry import DEFAULT_BACKENDS, Defaults, registered_backends
from accuracy.cli._backends import Declared, declared_numerics
from accuracy.cli._output import (
    Check,
    Json,
    check_targets,
    enforce,
    gate_fields,
    print_json,
    print_text,
    split_commas,
)
from accuracy.cli._session import continue_in_child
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
        Names, typer.Option("--backends", "--backend", help="Default: refs, and those of --cases.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the inputs are.")] = "cpu",
    out: Annotated[
        Path | None, typer.Option(help="A Parquet file or a folder. An unfinished one resumes.")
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
    numerics: Declared = None,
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
    if cases:
        continue_in_child()

    from accuracy.studies.export import (
        csv_text,
        junit_start,
        records,
        require_same_export,
        write_text,
    )
    from accuracy.studies.known import excuse, read_known, unused
    from accuracy.studies.survey.run import DTYPES, survey

    check_targets([csv, junit, summary], [out, cases, known])
    require_same_export(csv, "op,case,dtype,device,backend,")
    require_same_export(summary, "op,dtype,backend,verdict,")
    require_same_export(junit, junit_start("accuracy survey"))
    entries = read_known(known)
    selected = split_commas([*(patterns or ()), *(ops or ())], "--ops")
    own, registered = _run_file(cases) if cases else (None, [])
    result = survey(
        selected or None,
        split_commas(dtypes, "--dtype") or DTYPES,
        cases=own,
        backends=split_commas(backends, "--backend") or Defaults((*DEFAULT_BACKENDS, *registered)),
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
        numerics=declared_numerics(numerics),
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
    objections = result.objections(known)
    if json:
        header = {"environment": result.environment, "selection": result.selection}
        rows = {"summary": result.summary(), "rows": list(records(frame))}
        print_json({**gate_fields(objections), "notes": notes, **header, **rows})
    else:
        print_text(result)
        if known:
            print_text(f"\n{len(suspects) - unexcused} of {len(suspects)} rows not ok are known")
        for note in notes:
            print_text(note)
    enforce(objections, check)


def _run_file(path: Path) -> tuple[Any, list[str]]:
    """The file's CASES, if it has any, and the backends that it registers."""
    from accuracy.oracle.rules.custom import registered_rules
    from accuracy.studies.cluster.scripts import run_script

    try:
        defined = run_script(path).names
    except (Exception, SystemExit) as error:
        raise AccuracyError(f"{path} failed: {describe(error)}") from error
    registered = list(registered_backends())
    names = {name.lower() for name in defined if not name.startswith("__")}
    # Without this, a slip would quietly survey other things than the file's.
    if defined.get("CASES") is None and (
        "cases" in names or not (registered or registered_rules())
    ):
        raise AccuracyError(
            f"{path} defines no CASES and registers no backend; add CASES = {{name: (fn, inputs)}}"
        )
    return defined.get("CASES"), registered
