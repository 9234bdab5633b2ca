"""`accuracy diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from accuracy.cli._output import Json, check_targets, enforce, gate_fields, print_json, print_text

Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the rows as CSV.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write them as JUnit XML.")]
Known = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Failures that --check lets pass.")
]


def command(
    before: Annotated[Path, typer.Argument(help="The earlier stored result.")],
    after: Annotated[Path, typer.Argument(help="The later one.")],
    known: Known = None,
    max_growth: Annotated[
        float | None,
        typer.Option(metavar="FACTOR", help="An error that grew more is a regression, even if ok."),
    ] = None,
    csv: Csv = None,
    junit: Junit = None,
    json: Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with status 1 if anything got worse.")
    ] = False,
) -> None:
    """Show what got worse, got better or went missing between two stored results."""
    from accuracy.studies.diff import diff
    from accuracy.studies.export import junit_start, require_same_export

    check_targets([csv, junit], [before, after, known])
    require_same_export(csv, "change,op,case,")
    require_same_export(junit, junit_start("accuracy diff"))
    result = diff(before, after, known=known, max_growth=max_growth)
    if csv:
        result.to_csv(csv)
    if junit:
        result.to_junit(junit)
    if json:
        print_json(gate_fields(result.objections()) | vars(result))
    else:
        print_text(result)
    enforce(result.objections(), check)
