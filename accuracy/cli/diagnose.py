"""`accuracy diagnose`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy.cli._output import Json, enforce, gate_fields, print_json, print_text
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from torch import Tensor

_FIGURES = ("max_abs", "max_rel", "max_ulp", "mean_ulp", "snr_db", "special_mismatches")


def command(
    actual: Annotated[
        Path, typer.Argument(help="A .npy, .npz, .safetensors or .pt file, or FILE:NAME,NAME.")
    ],
    expected: Annotated[Path, typer.Argument(help="The file to compare it with.")],
    dtype: Annotated[
        str | None, typer.Option(help="The format of values that were saved as bits or widened.")
    ] = None,
    json: Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with status 1 unless all the values are equal.")
    ] = False,
) -> None:
    """Say how the tensors of two files differ, and what that shows of the cause."""
    from accuracy.analysis.diagnose import diagnose, differences
    from accuracy.metrics import summarize

    rows, texts = [], []
    pairs = _paired(actual, expected, dtype)
    for name, (mine, theirs) in pairs.items():
        summary = summarize(mine, theirs)
        row: dict[str, Any] = {"name": name, "count": summary.count}
        row |= {key: getattr(summary, key) for key in (*_FIGURES, "worst_index")}
        if json:
            row["causes"] = diagnose(mine, theirs)
        else:
            heading = f"{name}\n  " * (len(pairs) > 1)
            texts.append(heading + ("\n  " if heading else "\n").join(differences(mine, theirs)))
        rows.append(row)
    differing = [row["name"] for row in rows if row["max_ulp"] or row["special_mismatches"]]
    objections = [f"the files differ in {name}" for name in differing]
    objections += ["the files hold no values"] * (not any(row["count"] for row in rows))
    if json:
        print_json(gate_fields(objections) | {"tensors": rows})
    else:
        advice = "either file may be the wrong one; accuracy compare --outputs measures each"
        print_text("\n".join([*texts, *[advice] * bool(differing)]))
    enforce(objections, check)


def _paired(actual: Path, expected: Path, dtype: str | None) -> dict[str, tuple[Tensor, Tensor]]:
    """By name, unless each file holds one tensor or the user has listed them."""
    from accuracy.inputs.files import listing, read_tensors
    from accuracy.inputs.loading import named_tensors

    files = read_tensors(actual), read_tensors(expected)
    mine, theirs = (named_tensors(file, dtype) for file in files)
    if len(mine) == len(theirs) and (len(mine) == 1 or any(file.is_listed for file in files)):
        theirs = dict(zip(mine, theirs.values(), strict=True))
    if mine.keys() != theirs.keys():
        raise AccuracyError(
            f"{files[0].path} holds {listing(mine)}, and {files[1].path} holds {listing(theirs)}; "
            "list those to compare in the same order, as FILE:FIRST,SECOND"
        )
    for name, x in mine.items():
        if x.shape != theirs[name].shape:
            raise AccuracyError(
                f"{name} has shape {tuple(x.shape)} in {files[0].path} and "
                f"{tuple(theirs[name].shape)} in {files[1].path}; save them in one shape"
            )
    return {name: (x, theirs[name]) for name, x in mine.items()}
