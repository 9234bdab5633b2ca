"""`accuracy triage`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from accuracy.cli._backends import any_advertised
from accuracy.cli._output import (
    Check,
    Json,
    enforce,
    gate_fields,
    print_json,
    print_text,
    split_commas,
)
from accuracy.cli._session import continue_in_child
from accuracy.errors import AccuracyError

if TYPE_CHECKING:
    from accuracy.logs import Failures
    from accuracy.studies.replay import Replays


def command(
    logs: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG...",
            help="Text logs, JUnit XML, archives, folders, or - for standard input.",
        ),
    ],
    replay: Annotated[
        bool,
        typer.Option("--replay", help="Rebuild the inputs of OpInfo tests and compare on them."),
    ] = False,
    backends: Annotated[
        list[str] | None,
        typer.Option("--backends", "--backend", "-b", help="Backends to replay on, beside eager."),
    ] = None,
    as_json: Json = False,
    check: Check = False,
) -> None:
    """List the numerical failures in test logs, with hints, and replay them."""
    from accuracy.logs import read_log

    if backends and not replay:
        raise AccuracyError("--backends applies to replays; add --replay")
    names = split_commas(backends, "--backend")
    if any_advertised(names):
        continue_in_child()
    failures = read_log(*logs)
    replays = None
    if replay:
        from accuracy.studies.replay import replay_all

        replays = replay_all(failures, names or None)
    if as_json:
        print_json(_report(failures, replays))
    else:
        print_text(failures if replays is None else f"{failures}\n\nReplays\n{replays}")
    enforce(failures.objections(), check)


def _report(failures: Failures, replays: Replays | None) -> dict[str, Any]:
    """Groups and replays name their failures by position in the list of failures."""
    position = {id(failure): index for index, failure in enumerate(failures)}
    report: dict[str, Any] = {
        **gate_fields(failures.objections()),
        "failures": [failure.to_dict() for failure in failures],
        "reported": failures.reported,
        "notes": failures.notes,
    }
    for key, groups in (("operators", failures.by_operator()), ("patterns", failures.by_pattern())):
        report[key] = [
            {"name": g.name, "hint": g.hint, "failures": [position[id(f)] for f in g.failures]}
            for g in groups
        ]
    if replays is not None:
        report["replays"] = [
            {
                "failure": position[id(each.failure)],
                "confirmed": each.confirmed,
                **each.to_dict(),
                "backends": [measurement.to_dict() for measurement in each.values()],
            }
            for each in replays
        ]
        report["not_replayed"] = [
            {"failure": position[id(failure)], "reason": why} for failure, why in replays.skipped
        ]
        report["conclusion"] = replays.conclusion
    return report
