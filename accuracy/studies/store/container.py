"""The file: a Parquet table with a JSON header in its metadata. docs/formats.md specifies it."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from accuracy.errors import AccuracyError, describe
from accuracy.studies.atomic import replacing
from accuracy.version import __version__

FORMAT_VERSION = 1

_VERSION, _HEADER, _CHECKSUM = b"accuracy.format_version", b"accuracy.header", b"accuracy.sha256"
_MAGIC = b"PAR1"


def write_file(path: Path, header: dict[str, Any], table: pa.Table) -> None:
    whole = header | {"written_by": __version__} | _outline(table)
    text = json.dumps(whole, allow_nan=False).encode()
    metadata = {_VERSION: str(FORMAT_VERSION), _HEADER: text, _CHECKSUM: _digest(text)}
    with replacing(path) as temporary, temporary.open("wb") as file:
        table = table.replace_schema_metadata(metadata)
        pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_file(path: Path) -> tuple[dict[str, Any], pa.Table]:
    """The header and the table, both checked."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise AccuracyError(f"cannot read {path}: {error.strerror}; check the path") from error
    if not content.startswith(_MAGIC):
        if content.startswith(b"version https://git-lfs"):
            raise AccuracyError(f"{path} is a Git LFS pointer; fetch the data with `git lfs pull`")
        found = "is not a Parquet file, or is damaged" if content else "is empty"
        raise AccuracyError(f"{path} {found}; give a file from accuracy.save or a survey's --out")
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        header = _header(path, file.metadata.metadata or {})
        table = file.read(use_threads=False)
        table.validate(full=True)
        if any(header[key] != found for key, found in _outline(table).items()):
            raise ValueError("its table is not the one that was written")
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    return header, table.replace_schema_metadata()


def stored_kind(path: Path) -> str | None:
    """The kind of result in a file, by its header alone. None for any other file."""
    try:
        with path.open("rb") as file:
            return _header(path, pq.read_metadata(file).metadata or {})["kind"]
    except (AccuracyError, pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        return None


def _header(path: Path, metadata: dict[bytes, bytes]) -> dict[str, Any]:
    if not {_VERSION, _HEADER} & metadata.keys():
        raise AccuracyError(
            f"{path} is a Parquet file, but not one that accuracy wrote; open it with pandas"
        )
    # The version comes first: a later format may keep everything else elsewhere.
    version = int(metadata[_VERSION])
    if version > FORMAT_VERSION:
        raise AccuracyError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} that "
            f"accuracy {__version__} reads; upgrade torch-accuracy"
        )
    if version < 1 or _digest(metadata[_HEADER]) != metadata[_CHECKSUM]:
        raise ValueError("its header fails its checksum")
    return json.loads(metadata[_HEADER])


def _outline(table: pa.Table) -> dict[str, Any]:
    """What the header says of the table. Parquet's own checksums leave out its footer."""
    digest = hashlib.sha256()
    for column in table.columns:
        digest.update(column.is_null().to_numpy().tobytes())
        values, kind = column.drop_null(), column.type
        if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            _, offsets, data = values.cast(pa.large_binary()).combine_chunks().buffers()
            if len(values):
                ends = np.frombuffer(offsets, np.int64, len(values) + 1)
                digest.update(np.diff(ends).astype("<i8").tobytes())
                digest.update(memoryview(data or b"")[ends[0] : ends[-1]])
        elif kind in (pa.bool_(), pa.int64()):
            digest.update(values.to_numpy().astype("<i8").tobytes())
        elif kind == pa.float64():
            numbers = values.to_numpy()
            # A writer's dictionary may merge the zeros, or the NaNs.
            numbers = np.where(numbers == 0, 0, np.where(np.isnan(numbers), np.nan, numbers))
            digest.update(numbers.astype("<f8").tobytes())
    return {"rows": len(table), "columns": table.column_names, "table_sha256": digest.hexdigest()}


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


def damaged(path: Path, error: Exception) -> AccuracyError:
    return AccuracyError(
        f"{path} is damaged or cut short ({describe(error)}); copy it again, or run again to "
        "another file"
    )
