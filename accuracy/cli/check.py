"""`accuracy check`: a search for an input on which a kernel is wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy.cli._backends import Declared, chosen_backends, declared_numerics
from accuracy.cli._inputs import (
    Casts,
    Dtype,
    Grad,
    High,
    Keywords,
    Low,
    Oracle,
    Shapes,
    assignments,
    read_or_drawn,
)
from accuracy.cli._output import Json, enforce, gate_fields, print_json, print_text
from accuracy.cli._session import continue_in_child, current
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.studies.check import Check, CheckFailure
    from accuracy.studies.solutions.one import Conditions

Texts = list[str] | None

_REPORT = "index.html"
#: Every script begins with a comment, and this one is ours.
_SCRIPT_START = "# Written by `accuracy check`.\n"


def command(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="FUNCTION or PROBLEM",
            help="A function as compare takes it, a KernelBench problem, or a folder of them.",
        ),
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[INPUTS]... or SOLUTION",
            help="A function's input files, or a solution's file or a folder of them.",
        ),
    ] = None,
    backends: Annotated[
        Texts,
        typer.Option(
            "--backend",
            "--backends",
            "-b",
            help="What to hold to the function: a backend's name, or LABEL=FUNCTION for a kernel "
            "of your own. May be repeated.",
        ),
    ] = None,
    dtype: Dtype = None,
    shapes: Shapes = None,
    low: Low = None,
    high: High = None,
    keywords: Keywords = None,
    values: Annotated[
        Texts,
        typer.Option("--set", metavar="NAME=VALUE", help="Change a constant of a problem's file."),
    ] = None,
    is_eval: Annotated[
        bool, typer.Option("--eval", help="Put both models in eval mode, as dropout needs.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="Default: cpu; for solutions, cuda if there is one.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="For each search.")] = 30,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of inputs and weights.")] = 0,
    grad: Grad = False,
    pins: Annotated[
        Texts,
        typer.Option("--pin", metavar="INPUT=DIMS", help="Keep sizes, as in 0=-1 or 1=all."),
    ] = None,
    bounds: Annotated[
        Texts,
        typer.Option(metavar="INPUT=LOW,HIGH", help="Keep values in a range, or as in 1=given."),
    ] = None,
    extreme: Annotated[
        bool, typer.Option("--extreme", help="Fail on NaN, infinite and huge inputs too.")
    ] = False,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Fail if bits change between runs.")
    ] = False,
    oracle: Oracle = "auto",
    casts: Casts = "auto",
    numerics: Declared = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Write a failure's reproducer here.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds to load a solution, and for each call (120).")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="For folders: a folder for the rows and the report. It resumes."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="For folders. Default: one for each core, or one on a GPU.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="For folders: run on this Dask cluster.")
    ] = None,
    memory_limit: Annotated[str | None, typer.Option(help="For one worker, such as 4GB.")] = None,
    json: Json = False,
    check: Annotated[bool, typer.Option("--check", hidden=True)] = True,
) -> None:
    """Search for an input on which a kernel is wrong. The exit status is 1 if one is found."""
    options: dict[str, Any] = {
        "seconds": seconds,
        "extreme": extreme,
        "deterministic": deterministic,
    }
    options |= {"pin": _by_input(pins, "0=-1"), "bounds": _by_input(bounds, "0=0,1")}
    options |= {"oracle": oracle, "casts": casts, "numerics": declared_numerics(numerics)}
    spread = {"workers": workers, "scheduler": scheduler, "memory_limit": memory_limit}
    for name, limit in (("--seconds", seconds), ("--timeout", timeout)):
        if limit is not None and not 0 < limit < float("inf"):
            raise AccuracyError(f"{name} must be a positive number of seconds, not {limit:g}")
    paths = _problem_and_solution(subject, files or [], bool(backends))
    if paths and any(path.is_dir() for path in paths):
        _refuse("one kernel; the report of --out has each script", script=script)
    else:
        _refuse("folders of solutions", out=out, **spread)
    if paths is None:
        _refuse("KernelBench's files", set=values, eval=is_eval or None, timeout=timeout)
        if not backends:
            raise AccuracyError("there is nothing to check; give a kernel, as in -b mine=k.py:name")
        chosen = chosen_backends(subject, backends)
        _require_script_place(script)
        drawing = files, dtype, shapes, (low, high), seed
        options |= {"seed": seed, "grad": grad or None}
        results = _of_function(subject, chosen, assignments(keywords), drawing, device, options)
        return _show(results, {"function": subject}, script, json)

    _refuse("a function", backend=backends, shape=shapes, low=low, high=high, kwarg=keywords)
    if not any(path.is_dir() for path in paths):
        continue_in_child()  # the problem's own code may print, exit or crash

    from accuracy.floats import parse_dtype
    from accuracy.floats.numerics import numerics_of
    from accuracy.oracle.truth.api import check_options
    from accuracy.studies.solutions.files import Building
    from accuracy.studies.solutions.one import Conditions, check_solution

    place = _device(device, prefers_gpu=True, is_here=scheduler is None)
    building = Building(seed, place, parse_dtype(dtype) if dtype else None, grad, is_eval)
    conditions = Conditions(building, assignments(values, "batch_size=16"), timeout, options)
    _require_constants(paths[0], conditions.values)
    check_options(oracle, casts)  # here, so that a slip is one error and not one in each row
    if isinstance(options["numerics"], dict):
        raise AccuracyError("solutions have no labels; give --numerics without one")
    numerics_of(options["numerics"])
    if any(path.is_dir() for path in paths):
        return _of_folders(paths, conditions, out, spread, json)
    _require_script_place(script)
    results = {str(paths[1]): check_solution(*paths, conditions)}
    _show(results, {"problem": subject}, script, json)


def _problem_and_solution(
    subject: str, files: Sequence[Path], has_backend: bool
) -> tuple[Path, Path] | None:
    """None if the subject is a function. With a backend, a folder may happen to have its name."""
    paths = [Path(subject).expanduser(), *(file.expanduser() for file in files)]
    is_source = [str(path).lower().endswith(".py") for path in paths]
    if not is_source[0] and (has_backend or not (files or paths[0].is_dir())):
        return None
    if not any(is_source) and not any(path.is_dir() for path in paths):
        return None
    if len(paths) != 2:
        raise AccuracyError(
            "give a problem and its solution, or two folders; a function in a file is file.py:name"
        )
    for path in paths:
        if not path.exists():
            raise AccuracyError(f"there is no {path}; give its path from {Path.cwd()}")
    return paths[0], paths[1]


def _refuse(use: str, **options: Any) -> None:
    for name, value in options.items():
        if value not in (None, []):
            raise AccuracyError(f"--{name.replace('_', '-')} is for {use}; leave it out")


def _by_input(options: Texts, example: str) -> dict[int | str, Any]:
    """An input is named by its position or its keyword."""
    named = assignments(options, example, or_numbers=True)
    return {int(key) if key.isdecimal() else key: value for key, value in named.items()}


def _device(name: str | None, prefers_gpu: bool = False, is_here: bool = True) -> str:
    import torch

    from accuracy.backends.devices import require_device
    from accuracy.backends.prepared import Skipped

    try:
        device = torch.device(
            name or ("cuda" if prefers_gpu and torch.cuda.is_available() else "cpu")
        )
        if is_here:
            require_device(device)
    except (RuntimeError, Skipped) as error:
        raise AccuracyError(f"cannot use the device {name!r}: {error}; try cpu") from None
    return str(device)


def _require_constants(problems: Path, values: Mapping[str, Any]) -> None:
    """A slip in a name would quietly check other sizes than were meant."""
    from contextlib import suppress

    from accuracy.studies.solutions.files import constants, parsed
    from accuracy.studies.solutions.pairs import python_files

    names: dict[str, None] = {}
    for file in python_files(problems) if values else ():
        with suppress(*[AccuracyError] * problems.is_dir()):  # which is then that file's row
            names |= dict.fromkeys(name for name, *_ in constants(parsed(file)))
    for name in values.keys() - names.keys():
        known = ", ".join([*names][:20]) or "none"
        raise AccuracyError(f"--set names {name}, which no problem assigns; there are: {known}")


def _require_script_place(script: Path | None) -> None:
    from accuracy.studies.export import require_same_export

    require_same_export(script, _SCRIPT_START)


def _of_function(
    function: str,
    chosen: Mapping[str, Any],
    kwargs: dict[str, Any],
    drawing: tuple[Any, ...],
    device: str | None,
    options: Mapping[str, Any],
) -> dict[str, Check]:
    import torch

    from accuracy.backends.choosing import resolve
    from accuracy.backends.devices import move_function, move_tensors
    from accuracy.inputs.expressions import parse_function
    from accuracy.studies.check import check

    fn = parse_function(function)
    call = read_or_drawn(fn, kwargs, *drawing)
    inputs, kwargs = [x for _, x in call.inputs], call.keywords | kwargs
    if device:
        place = torch.device(_device(device))
        fn, (inputs, kwargs) = move_function(fn, place), move_tensors((inputs, kwargs), place)
    rest = dict(options)
    resolved = resolve(chosen, rest.pop("numerics"))
    return {
        label: check(fn, *inputs, backend=resolved[label], kwargs=kwargs, **rest)
        for label in chosen
    }


def _show(
    results: Mapping[str, Check], about: Mapping[str, str], script: Path | None, json: bool
) -> None:
    from accuracy.studies.export import write_text

    objections = [f"{label}: {x}" for label, each in results.items() for x in each.objections()]
    source = next((each.script for each in results.values() if each.script), None)
    if script and source and not current().is_probe:
        write_text(_SCRIPT_START + source, script)
    if json:
        checks = [{"backend": label, **_plain(each)} for label, each in results.items()]
        print_json({**about, **gate_fields(objections), "checks": checks})
    else:
        print_text("\n\n".join(_text(label, each) for label, each in results.items()))
        if source:
            print_text(
                f"{script} reproduces it" if script else "--script FILE.py writes a reproducer"
            )
    enforce(objections, True)


def _text(label: str, result: Check) -> str:
    """The result's own text, less its advice for Python."""
    lines = repr(replace(result, name=label)).splitlines()
    heading = [] if result.ok else [f"{label} fails"]
    return "\n".join(heading + [x for x in lines if not x.startswith("`.script`") and x != "tried"])


def _plain(result: Check) -> dict[str, Any]:
    return {
        **gate_fields(result.objections()),
        "tried": result.tried,
        "passed": result.passed,
        "unsupported": result.unsupported,
        "failures": list(map(_plain_failure, result.failures)),
        "extremes": list(map(_plain_failure, result.extremes)),
        "notes": result.notes,
        "script": result.script,
    }


def _plain_failure(failure: CheckFailure) -> dict[str, Any]:
    from accuracy.oracle.program import tensors_of

    found, tensors = failure.measurement, tensors_of((failure.inputs, failure.kwargs))
    return {
        "case": failure.case,
        "verdict": found.verdict,
        "reason": found.reason,
        "causes": found.causes,
        "inputs": [{"dtype": x.dtype, "shape": tuple(x.shape)} for x in tensors],
    }


def _of_folders(
    roots: tuple[Path, Path],
    conditions: Conditions,
    out: Path | None,
    spread: Mapping[str, Any],
    json: bool,
) -> None:
    from accuracy.studies.export import records, require_same_export, write_text
    from accuracy.studies.solutions.folders import check_folders
    from accuracy.studies.solutions.pairs import pairs_in
    from accuracy.studies.store import SURVEY_FILE
    from accuracy.tables import text_table

    pairs, notes = pairs_in(*roots)
    report = None
    if out:
        from accuracy.display.reports.pages import render_solutions, solutions_start

        is_file = out.suffix == ".parquet"
        report = out.with_suffix(".html") if is_file else out / _REPORT
        out = out if is_file else out / SURVEY_FILE
        require_same_export(report, solutions_start())
    result = check_folders(pairs, roots, conditions, out, **spread)
    rows = list(records(result.to_frame()))
    if report:
        write_text(render_solutions(result, notes), report)
    objections = [
        f"{row['case']}: {row['verdict']}: {row['reason']}" for row in rows if not row["ok"]
    ]
    if json:
        kept = "ok", "verdict", "cause", "reason", "evidence", "arguments", "tried", "unsupported"
        listed = [
            {"solution": row["case"], "problem": row["op"]} | {k: row[k] for k in (*kept, "script")}
            for row in rows
        ]
        print_json({**gate_fields(objections), "notes": notes, "report": report, "rows": listed})
    else:
        cells = [
            (x["case"], x["op"], "ok" if x["ok"] else x["verdict"], x["cause"], x["tried"])
            for x in rows
        ]
        print_text(text_table(("solution", "problem", "verdict", "cause", "tried"), cells))
        passes = f"{len(rows) - len(objections):,} of {len(rows):,} solutions pass"
        print_text("\n".join([passes, *notes, *[f"Open {report}"] * bool(report)]))
    enforce(objections, True)
