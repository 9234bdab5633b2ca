"""Files, folders, archives and encodings, opened as streams of text."""

from __future__ import annotations

import bz2
import gzip
import io
import itertools
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import webencodings

from accuracy.errors import AccuracyError, describe

MAX_UNPACKED = 2 * 2**30
_MAX_DEPTH = 4
_CHUNK = 2**18
_HEAD = 512

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_NOT_TEXT = {
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
    b"\x7fELF": "a program",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"7z\xbc\xaf": "a 7z archive",
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

#: A name, and the text in pieces of any length with "\n" for every line ending.
Document = tuple[str, Iterator[str]]


class Unpacker:
    """Opens paths as documents. What it cannot read, it names in `notes`."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._unpacked = 0

    def documents(self, path: str | os.PathLike[str]) -> Iterator[Document]:
        """Every text under `path`. Each must be used up before the next is asked for."""
        name = os.fsdecode(path)
        if name == "-":
            if hasattr(sys.stdin, "buffer"):
                yield from self._open("<stdin>", sys.stdin.buffer)
            else:
                yield "<stdin>", iter(lambda: sys.stdin.read(_CHUNK), "")
            return
        if "\n" in name or "\0" in name or not name:
            raise AccuracyError("read_log takes a path; for the text of a log use parse_log")
        place = Path(os.path.expanduser(name))
        try:
            if place.is_dir():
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
        self, name: str, stream: IO[bytes], depth: int = 0, named: bool = True
    ) -> Iterator[Document]:
        """`named` says that the user asked for this very file, so passing over it is an error."""
        if depth > _MAX_DEPTH:
            raise AccuracyError(f"{name} is packed over {_MAX_DEPTH} levels deep; unpack it first")
        rewinds = depth == 0 and stream.seekable() and stream.tell() == 0
        try:
            head = stream.read(_HEAD)
            whole: Any = _Rejoined(head, stream, self._count if depth else None, name)
            decompress = _by_prefix(_DECOMPRESSORS, head)
            if kind := _by_prefix(_NOT_TEXT, head):
                if named:
                    raise AccuracyError(f"{name} is {kind}; give the log as text, .gz or .zip")
            elif head.startswith(_ZIP):
                yield from self._zip(name, stream if rewinds else whole, rewinds, depth)
            elif decompress:
                if rewinds:
                    self._measure(name, stream, decompress)
                    stream.seek(len(head))
                yield from self._open(name, decompress(whole), depth + 1, named)
            elif head[257:263] in (b"ustar\0", b"ustar "):
                with tarfile.open(fileobj=whole, mode="r|") as archive:
                    for entry in archive:
                        if entry.isfile() and (member := archive.extractfile(entry)):
                            yield from self._open(f"{name}/{entry.name}", member, depth + 1, False)
            else:
                yield name, self._decode(name, whole)
        except _DAMAGE as error:
            if named and not isinstance(error, tarfile.TarError):
                raise AccuracyError(
                    f"cannot unpack {name} ({describe(error)}); download it again"
                ) from error
            self._skip(name, error)

    def _zip(self, name: str, stream: IO[bytes], rewinds: bool, depth: int) -> Iterator[Document]:
        if not rewinds:  # A zip's directory is at its end.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                yield from self._zip(name, copy, True, depth)
            return
        with zipfile.ZipFile(stream) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            _check_size(name, self._unpacked + sum(entry.file_size for entry in entries))
            for entry in entries:
                label = f"{name}/{entry.filename}"
                try:
                    member = archive.open(entry)
                except (RuntimeError, ValueError, *_DAMAGE) as error:  # Encrypted, for one.
                    self._skip(label, error)
                    continue
                with member:
                    yield from self._open(label, member, depth + 1, False)

    def _measure(self, name: str, stream: IO[bytes], decompress: Callable[[Any], Any]) -> None:
        """Unpacking is far quicker than reading, so a dry run makes the refusal quick."""
        stream.seek(0)
        size, unpacked = self._unpacked, decompress(stream)
        try:
            while block := unpacked.read(_CHUNK):
                size += len(block)
                _check_size(name, size)
        except _DAMAGE:
            return  # Reading meets the same damage and reports it.

    def _decode(self, name: str, stream: IO[bytes]) -> Iterator[str]:
        """UTF-8, or what a byte order mark says, as PowerShell's does."""
        text = webencodings.IncrementalDecoder("utf-8", errors="ignore")
        decoder = io.IncrementalNewlineDecoder(text, translate=True)
        try:
            while block := stream.read(_CHUNK):
                yield decoder.decode(block)
        except _DAMAGE as error:
            self._notes.append(f"{name} is damaged and was read only in part ({describe(error)}).")
        yield decoder.decode(b"", final=True)

    def _count(self, name: str, size: int) -> None:
        self._unpacked += size
        _check_size(name, self._unpacked)

    def _skip(self, name: str, error: Exception) -> None:
        self._notes.append(f"{name} could not be read ({describe(error)}).")


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back."""

    def __init__(
        self, head: bytes, rest: IO[bytes], count: Callable[[str, int], None] | None, name: str
    ) -> None:
        # read1 hands over what was unpacked before a damaged part, which read would drop.
        self._head, self._read = head, getattr(rest, "read1", rest.read)
        self._count, self._name = count, name

    def read(self, size: int = _CHUNK) -> bytes:
        block, self._head = self._head[:size], self._head[size:]
        block = block or self._read(size)
        if self._count:
            self._count(self._name, len(block))
        return block


def with_start(pieces: Iterator[str], length: int) -> tuple[str, Iterator[str]]:
    """At least `length` leading characters, and the whole text again."""
    start = ""
    while len(start) < length and (piece := next(pieces, None)) is not None:
        start += piece
    return start, itertools.chain([start], pieces)


def _by_prefix(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)


def _check_size(name: str, size: int) -> None:
    if size > MAX_UNPACKED:
        raise AccuracyError(
            f"{name} unpacks to over {MAX_UNPACKED / 2**30:g} GiB, the limit; "
            "unpack it yourself and give the plain files"
        )
