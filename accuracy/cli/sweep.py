"""`accuracy sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy.cli._backends import chosen_backends
from accuracy.cli._output import Json, enforce, gate_fields, print_json, print_text
from accuracy.cli._session import INTERRUPTED, current
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep

Limit = Annotated[str | None, typer.Option(metavar="NUMBER", help="Inclusive; 0x1p-3 also works.")]


def command(
    function: Annotated[
        str, typer.Argument(help="A name (gelu), an expression in x and y, or file.py:name.")
    ],
    dtype: Annotated[str, typer.Option(help="The format of the inputs.")] = "float16",
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend", "--backends", "-b", help="Names, or LABEL=FUNCTION for your own."
        ),
    ] = None,
    low: Limit = None,
    high: Limit = None,
    samples: Annotated[int | None, typer.Option(help="Default: every input, up to 2^32.")] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    oracle: Annotated[str, typer.Option(help="auto, mpmath or float64.")] = "auto",
    casts: Annotated[str, typer.Option(help="auto, ignore or keep.")] = "auto",
    seed: Annotated[int, typer.Option(help="Seeds the samples.")] = 0,
    workers: Annotated[int | None, typer.Option(help="Share the work among processes.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Store the result here, as Parquet.")] = None,
    max_ulp: Annotated[
        float | None, typer.Option(help="For --check. Default: 1, or 4 in float32 and float64.")
    ] = None,
    json: Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with status 1 unless all is within --max-ulp.")
    ] = False,
) -> None:
    """Measure an elementwise function at every value of a format."""
    chosen = chosen_backends(function, backends or [])

    from accuracy.inputs.expressions import parse_function
    from accuracy.studies.store import require_replaceable, save
    from accuracy.studies.sweep.run import sweep

    if max_ulp is not None and not max_ulp >= 0:
        raise AccuracyError(f"--max-ulp must be 0 or more, not {max_ulp}")
    if out:
        require_replaceable(out, "sweep")
    result = sweep(
        parse_function(function),
        dtype,
        chosen,
        _number(low, "--low"),
        _number(high, "--high"),
        samples,
        device,
        oracle=oracle,
        casts=casts,
        seed=seed,
        workers=workers,
        scheduler=scheduler,
    )
    objections, verdict = result.objections(max_ulp), result.verdict(max_ulp)
    if json:
        print_json({**gate_fields(objections), "verdict": verdict, **_described(result)})
    else:
        print_text(f"{result}\n{verdict}" if check else result)
    if out and not current().is_probe:
        save(result, out)
    if result.partial:
        raise typer.Exit(INTERRUPTED)
    enforce(objections, check)


def _number(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        return float.fromhex(text) if "x" in text.lower() else float(text)
    except (ValueError, OverflowError):
        raise AccuracyError(
            f"{option} must be a number such as -2.5 or 0x1p-3, not {text!r}"
        ) from None


def _described(result: Sweep) -> dict[str, Any]:
    """Everything but the tensors and the binades, which --out keeps."""
    facts = {name: x for name, x in vars(result).items() if name not in ("inputs", "precise")}
    return facts | {"backends": {label: result[label].details() for label in result}}
