"""Writing a file so that a reader, or a crash, finds the old content or the new."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from accuracy.errors import AccuracyError

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise AccuracyError(f"a {type(path).__name__} is not a path; give a file's name")
    return Path(path).expanduser()


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A temporary file that takes the place of `path` if the block ends without an exception."""
    target = _regular(path)
    temporary = target.with_name(f"{_prefix(target)}.{secrets.token_hex(4)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def require_writable(path: Path) -> None:
    """Find out before the work, and not after it, whether a file can be put there."""
    try:
        folder = next(folder for folder in _regular(path).parents if folder.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def locked(path: Path, writer: str) -> Iterator[None]:
    """Keep other processes from writing `path`. `writer` says what such a process would be."""
    require_writable(path)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise AccuracyError(
            f"another {writer} is writing {path}; wait, or choose another"
        ) from None
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        _remove_leftovers(path)
        yield
    finally:
        lock.release()


def _regular(path: StrPath) -> Path:
    target = as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise AccuracyError(f"cannot write {path}: it is not a regular file; give a file's name")
    return target


def _unwritable(path: StrPath, error: OSError) -> AccuracyError:
    return AccuracyError(f"cannot write {path}: {error.strerror or error}; choose another place")


def _remove_leftovers(target: Path) -> None:
    """Delete the temporary files of writers that were killed. No live one may be at work."""
    for leftover in target.parent.glob(f"{_prefix(target)}.*.tmp"):
        leftover.unlink(missing_ok=True)


def _prefix(target: Path) -> str:
    # The dot hides it from readers of a folder of Parquet files.
    return f".accuracy-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}"
