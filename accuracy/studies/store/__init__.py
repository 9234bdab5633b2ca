"""Saving and loading results. A file is Parquet, and reading one runs none of its content."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from accuracy.errors import AccuracyError
from accuracy.studies.atomic import StrPath, as_path, require_writable
from accuracy.studies.environment import describe_environment
from accuracy.studies.store.container import damaged, read_file, stored_kind, write_file
from accuracy.studies.store.records import Decoder, Encoder
from accuracy.studies.stress.result import Stress
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import conform, storable
from accuracy.studies.sweep.result import Sweep
from accuracy.verdict.results import Comparison

#: What a survey's file is called in a folder.
SURVEY_FILE = "survey.parquet"

KINDS = {"survey": Survey, "stress": Stress, "sweep": Sweep, "comparison": Comparison}


def kind_of(result: Any) -> str:
    for kind, cls in KINDS.items():
        if isinstance(result, cls):
            return kind
    raise AccuracyError(
        f"a {type(result).__name__} is not a result that can be stored or diffed; pass what "
        "survey, stress, sweep or compare returns"
    )


def save(result: Survey | Stress | Sweep | Comparison, path: StrPath) -> None:
    """Write a survey, stress run, sweep or comparison to one Parquet file, atomically.

    It replaces only a result of the same kind.

    >>> import accuracy, pandas, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/abs.parquet"
    ...     save(accuracy.compare(torch.abs, torch.ones(3)), path)
    ...     load(path)["refs"].verdict, list(pandas.read_parquet(path).backend)
    ('accurate', ['eager', 'refs'])
    """
    header: dict[str, Any] = {"kind": kind_of(result)}
    require_replaceable(path, header["kind"])
    if isinstance(result, Survey):
        header |= {name: getattr(result, name) for name in ("environment", "selection", "planned")}
        if not result.complete:
            header["code"] = dict(result._code)
        write_file(_file(path), header, result._table)
        return
    encoder = Encoder()
    record = json.dumps(encoder.encode(result), allow_nan=False)
    frame = result.to_frame()
    table = pa.table({name: _column(frame[name].tolist()) for name in frame})
    if not len(table):
        raise AccuracyError(f"this {header['kind']} has no rows, so there is nothing to store")
    for name, content in (("_record", record.encode()), ("_tensors", bytes(encoder.data))):
        cells = [content, *[None] * (len(table) - 1)]
        table = table.append_column(name, pa.array(cells, pa.large_binary()))
    header["environment"] = describe_environment(gpu=torch.cuda.is_initialized())
    write_file(_file(path), header, table)


def require_replaceable(path: StrPath, kind: str) -> None:
    """Refuse a place that cannot be written, or that holds anything but a result of this kind."""
    if as_path(path).is_dir() and kind != "survey":
        raise AccuracyError(f"{path} is a folder; give the {kind} a file's name")
    file = _file(path)
    require_writable(file)
    if file.is_file() and file.stat().st_size and (found := stored_kind(file)) != kind:
        holds = f"a {found}" if found else "no result that this release can read"
        raise AccuracyError(
            f"the {kind} would overwrite {file}, which holds {holds}; choose another file, or "
            "delete that one"
        )


def _column(values: list[Any]) -> pa.Array:
    """Values in their own type, or as text where Arrow has none that fits them all."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([None if v is None or v != v else storable(str(v)) for v in values])


def load(path: StrPath) -> Any:
    """The survey, stress run, sweep or comparison that `save` or `survey(out=...)` wrote.

    >>> load("missing.parquet")
    Traceback (most recent call last):
    accuracy.errors.AccuracyError: cannot read missing.parquet: No such file or directory; ...
    """
    return load_with_environment(path)[0]


def load_with_environment(path: StrPath) -> tuple[Any, dict[str, Any]]:
    file = _file(path)
    header, table = read_file(file)
    if header.get("kind") not in KINDS:
        raise AccuracyError(
            f"{file} holds a {header.get('kind')!r}, from a newer release; upgrade torch-accuracy"
        )
    try:
        if header["kind"] == "survey":
            fields = (header[name] for name in ("environment", "selection", "planned"))
            result = Survey(conform(table), *fields)
            result = replace(result, _code=header.get("code", {}))
        else:
            record, data = (table[name][0].as_py() for name in ("_record", "_tensors"))
            result = Decoder(data).decode(json.loads(record))
        if not isinstance(result, KINDS[header["kind"]]):
            raise ValueError(f"it holds no {header['kind']}")
        return result, header["environment"]
    except (pa.ArrowException, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(file, error) from error


def _file(path: StrPath) -> Path:
    place = as_path(path)
    return place / SURVEY_FILE if place.is_dir() else place
