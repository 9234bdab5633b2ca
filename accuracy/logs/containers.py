"""Files, folders, archives and encodings, opened as streams of text."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import webencodings

from accuracy.errors import AccuracyError, describe

MAX_UNPACKED = 2 * 2**30
_MAX_DEPTH = 4
_CHUNK = 2**18

# Files are known by their first bytes, since standard input and many downloads have no ending.
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
    b"\x7fELF": "a program",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"7z\xbc\xaf": "a 7z archive",
}
_DAMAGE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError),
    *(zipfile.BadZipFile, NotImplementedError),
)

#: A name, and the text in pieces of any length with "\n" for every line ending.
Document = tuple[str, Iterator[str]]


class Unpacker:
    """Opens paths as documents. What it cannot read, it names in `notes`."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._room = MAX_UNPACKED

    def documents(self, path: str | os.PathLike[str]) -> Iterator[Document]:
        """Every text under `path`. Each must be used up before the next is asked for."""
        name = os.fsdecode(path)
        if "\n" in name or "\0" in name or not name:
            raise AccuracyError("read_log takes a path; for the text of a log use parse_log")
        place = Path(os.path.expanduser(name))
        try:
            if name == "-":
                yield from self._open("<stdin>", _standard_input())
            elif place.is_dir():
                yield from self._folder(place)
            else:
                with place.open("rb") as stream:
                    yield from self._open(name, stream)
        except OSError as error:
            raise AccuracyError(
                f"cannot read {name[:200]} ({error.strerror}); give a log file, a folder or -"
            ) from error

    def _folder(self, root: Path) -> Iterator[Document]:
        for folder, subfolders, files in os.walk(root, onerror=lambda e: self._skip(e.filename, e)):
            subfolders[:] = sorted(name for name in subfolders if name != ".git")
            for path in (Path(folder, name) for name in sorted(files)):
                try:
                    if path.is_file():  # Opening a pipe would wait for ever.
                        with path.open("rb") as stream:
                            yield from self._open(str(path), stream, named=False)
                except OSError as error:
                    self._skip(str(path), error)

    def _open(
        self, name: str, stream: Any, depth: int = 0, named: bool = True
    ) -> Iterator[Document]:
        """`named` says that the user asked for this very file, so passing over it is an error."""
        if depth > _MAX_DEPTH:
            raise AccuracyError(f"{name} is packed over {_MAX_DEPTH} levels deep; unpack it first")
        try:
            head = stream.peek(tarfile.BLOCKSIZE)
            if kind := _by_prefix(_NOT_TEXT, head):
                if named:
                    raise AccuracyError(f"{name} is {kind}; give the log as text, .gz or .zip")
            elif decompress := _by_prefix(_COMPRESSED, head):
                with _rewindable(stream, depth) as file:
                    # Unpacking is far quicker than reading, so a dry run makes a refusal quick.
                    dry_run = decompress(file)
                    with suppress(*_DAMAGE):  # which reading meets again, and reports
                        dry_run.seek(self._room + 1)
                    self._charge(name, dry_run.tell())
                    file.seek(0)
                    yield from self._open(name, decompress(file), depth + 1, named)
            elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                with _rewindable(stream, depth) as file, zipfile.ZipFile(file) as zipped:
                    yield from self._zip(name, zipped, depth)
            elif head[257:263] in (b"ustar\0", b"ustar "):
                with tarfile.open(fileobj=stream, mode="r|") as archive:
                    for entry in filter(tarfile.TarInfo.isfile, archive):
                        self._charge(name, entry.size)
                        member = archive.extractfile(entry)
                        yield from self._open(f"{name}/{entry.name}", member, depth + 1, False)
            else:
                yield name, self._text(name, stream)
        except _DAMAGE as error:
            if named and not isinstance(error, tarfile.TarError):
                raise AccuracyError(
                    f"cannot unpack {name} ({describe(error)}); download it again"
                ) from error
            self._skip(name, error)

    def _zip(self, name: str, archive: zipfile.ZipFile, depth: int) -> Iterator[Document]:
        self._charge(name, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            label = f"{name}/{entry.filename}"
            try:
                member = archive.open(entry)
            except (RuntimeError, ValueError, *_DAMAGE) as error:  # Encrypted, for one.
                self._skip(label, error)
            else:
                yield from self._open(label, member, depth + 1, False)

    def _text(self, name: str, stream: Any) -> Iterator[str]:
        """UTF-8, or what a byte order mark says, as PowerShell's does."""
        text = webencodings.IncrementalDecoder("utf-8", errors="ignore")
        decoder = io.IncrementalNewlineDecoder(text, translate=True)
        try:
            # read1 hands over what was unpacked before a damaged part, which read would drop.
            yield from map(decoder.decode, iter(partial(stream.read1, _CHUNK), b""))
        except _DAMAGE as error:
            self._notes.append(f"{name} is damaged and was read only in part ({describe(error)}).")
        yield decoder.decode(b"", final=True)

    def _charge(self, name: str, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise AccuracyError(
                f"{name} unpacks to over {MAX_UNPACKED / 2**30:g} GiB, the limit; "
                "unpack it yourself and give the plain files"
            )

    def _skip(self, name: str, error: Exception) -> None:
        self._notes.append(f"{name} could not be read ({describe(error)}).")


def _standard_input() -> IO[bytes]:
    """A program may have put text or bytes that it holds in its place."""
    stream: Any = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
    return stream if hasattr(stream, "peek") else io.BufferedReader(io.BytesIO(stream.read()))


@contextmanager
def _rewindable(stream: IO[bytes], depth: int) -> Iterator[IO[bytes]]:
    """A file as it is; a copy of a pipe, or of an archive's member."""
    if depth == 0 and stream.seekable() and stream.tell() == 0:
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _by_prefix(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)
