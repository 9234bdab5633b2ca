"""What the subcommands share: the `--json` and `--check` options, and safe printing."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from accuracy.cli._session import current
from accuracy.errors import AccuracyError

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with status 1 unless all is ok.")]

NOT_OK = 1


def print_text(result: object) -> None:
    """Print a result for people, on a terminal of any encoding."""
    current().write("stdout", str(result))


def print_json(result: object) -> None:
    print_text(json_text(result))


def json_text(result: object) -> str:
    """Strict JSON, which has no NaN or infinity: those become "nan", "inf" and "-inf"."""
    return json.dumps(_plain(result), indent=2, allow_nan=False)


def complain(message: str) -> None:
    """One line on standard error."""
    current().write("stderr", " ".join(line.strip() for line in message.splitlines()))


def gate_fields(objections: Sequence[str]) -> dict[str, Any]:
    """What every command's JSON says of its gate."""
    return {"ok": not objections, "objections": objections}


def enforce(objections: Sequence[str], check: bool) -> None:
    """The meaning of `--check`."""
    if check and objections:
        for objection in objections:
            complain(f"check failed: {objection}")
        raise typer.Exit(NOT_OK)


def split_commas(values: Iterable[str] | None, option: str) -> list[str]:
    """The items of an option that may be repeated, comma-separated or both.

    >>> split_commas(["eager, refs", "inductor"], "--backend")
    ['eager', 'refs', 'inductor']
    """
    items = [item.strip() for value in values or () for item in value.split(",")]
    if "" in items:  # as an unset shell variable leaves, which would drop what was to be judged
        raise AccuracyError(f"{option} has an empty name; give one, or leave it out")
    return items


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, complex):
        return [_plain(value.real), _plain(value.imag)]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        public = (field.name for field in dataclasses.fields(value) if field.name[0] != "_")
        return {name: _plain(getattr(value, name)) for name in public}
    if pandas := sys.modules.get("pandas"):  # Only a command that loaded it can pass its types.
        if isinstance(value, pandas.DataFrame):
            return _plain(value.to_dict("records"))
        if value is pandas.NA:
            return None
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else str(value)


def check_targets(targets: Sequence[Path | None], sources: Sequence[Path | None]) -> None:
    """Refuse, before any work, an output that would overwrite another of the command's files."""
    from accuracy.studies.store import SURVEY_FILE

    given = (source.expanduser() for source in sources if source)
    taken = {place.resolve() for source in given for place in (source, source / SURVEY_FILE)}
    for target in (target.expanduser() for target in targets if target):
        if target.resolve() in taken or target.is_dir():
            raise AccuracyError(f"the output would overwrite {target}; give it a file of its own")
        taken.add(target.resolve())
