"""Keeping a second run from repeating what a test does outside its process.

Files that it writes through Python go to a scratch folder, from which it also reads them back. It
may open no connection or database, and start no program but a compiler. Compilers keep their
caches as usual.
"""

from __future__ import annotations

import builtins
import hashlib
import io
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from types import FrameType
from typing import Any

_COMPILERS = {"torch", "triton", "numba", "llvmlite", "filelock", "setuptools", "accuracy"}
#: These act for their callers.
_GO_BETWEENS = ("numpy", "torch.serialization", "_pytest.tmpdir", __name__)
_PACKAGES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork"}
#: Programs that build a kernel, or ask about the machine.
_TOOLS = re.compile(
    r"(?:cc|c\+\+|gcc|g\+\+|clang\+*|nvcc|hipcc)(?:-\d+)?|nvidia-smi|ldconfig|uname"
)
_NETWORK = {"socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"}
#: The events that change files, with the number of paths that their arguments begin with.
_FILES = {"os.rename": 2, "os.link": 2, "os.symlink": 2, "os.truncate": 1, "sqlite3.connect": 1}


class Refused(Exception):
    """What the test does cannot be kept from the world."""


class Shield:
    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch) + os.sep
        self.begin()

    def begin(self) -> None:
        """Each test sees the files as the first run has left them."""
        self._copies = tempfile.mkdtemp(dir=self._scratch)
        #: What the test was refused.
        self.refused: list[str] = []

    def install(self) -> None:
        """For the rest of the process."""
        import torch

        sys.dont_write_bytecode = True
        tempfile.tempdir = tempfile.mkdtemp(dir=self._scratch)
        usual_open, low_open, save = builtins.open, os.open, torch.save

        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            return usual_open(
                self._path(file, bool(set(mode) & set("wax+"))), mode, *args, **kwargs
            )

        def open_low(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
            if kwargs.get("dir_fd") is None:
                path = self._path(path, bool(flags & _WRITES))
            return low_open(path, flags, *args, **kwargs)

        def save_file(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            save(obj, self._path(f, True), *args, **kwargs)

        builtins.open = io.open = open_file  # type: ignore[assignment]
        os.open, torch.save = open_low, save_file  # type: ignore[assignment]
        for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            setattr(module, name, self._sparing(getattr(module, name)))
        sys.addaudithook(self._audit)

    def _is_outside(self, path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike) or path in (":memory:", ""):
            return False
        return not os.path.realpath(os.fsdecode(path)).startswith(
            (self._scratch, "/dev/", "/proc/")
        )

    def _path(self, path: Any, writes: bool) -> Any:
        if not self._is_outside(path):
            return path
        real = os.path.realpath(os.fsdecode(path))
        copy = os.path.join(self._copies, hashlib.sha256(os.fsencode(real)).hexdigest())
        if os.path.exists(copy):
            return copy
        if not writes or _is_compiler(_caller()):
            return path
        if os.path.isfile(real):
            with io.FileIO(real) as old, io.BufferedWriter(io.FileIO(copy, "w")) as new:
                shutil.copyfileobj(old, new)
        return copy

    def _sparing(self, remove: Callable[..., None]) -> Callable[..., None]:
        def spare(path: Any, *args: Any, **kwargs: Any) -> None:
            within = kwargs.get("dir_fd") is not None  # of a tree that may be removed
            if within or not self._is_outside(path) or _is_compiler(_caller()):
                remove(path, *args, **kwargs)

        spare.__dict__.update(getattr(remove, "__dict__", {}))
        return spare

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _PROGRAMS:
            program = os.fsdecode(args[0]) if event == "subprocess.Popen" else ""
            if _TOOLS.fullmatch(os.path.basename(program)):
                return
            caller = _caller()
            if caller is None or caller.f_code.co_filename.startswith(_PACKAGES):
                return  # libraries ask other programs about the machine
            what = "starts a program"
        elif event in _NETWORK:
            what = "uses the network"
        elif event in _FILES and any(map(self._is_outside, args[: _FILES[event]])):
            what = f"changes {args[0]} by {event}"
        else:
            return
        if not _is_compiler(_caller()):
            self.refused.append(what)
            raise Refused(f"the test {what}, which a second run must not repeat")


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith(
            _GO_BETWEENS
        ):
            break
        frame = frame.f_back
    return frame


def _is_compiler(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _COMPILERS
