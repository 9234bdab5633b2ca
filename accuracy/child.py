"""A child process: start it, send it work, wait for answers, and say how it ended.

The backends' worker, the cluster's sandboxes, the pytest plugin and the command line all use it.

No process pool serves here. `loky` and `pebble`, like `multiprocessing` beneath them, refuse to
start in the daemonic processes of a Dask cluster, and would be one more package for the light core.
Nor do they hand back what a process wrote before it died, which is how ExecuTorch gives a reason.
"""

from __future__ import annotations

import atexit
import faulthandler
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

# The import path comes first, so that both processes find the same modules.
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from accuracy.child import _boot; _boot()"
_POLL_SECONDS = 0.1
# A process with torch loaded takes a while to exit once it has hung up.
_EXIT_SECONDS = 30
_QUOTED_LOG_BYTES = 8192
# A child that prints without end must not fill the disk.
_MOST_LOG_BYTES = 2**20


class Ended(Exception):
    """The child died or was stopped before it answered. `log` is the end of what it wrote."""

    def __init__(
        self, reason: str, log: str, status: int | None = None, timed_out: bool = False
    ) -> None:
        last = log and status is not None and f"; it last wrote: {log.splitlines()[-1][:300]}"
        super().__init__(reason + (last or ""))
        self.reason, self.log, self.status, self.timed_out = reason, log, status, timed_out


class Child:
    """A new Python that runs `main(pipe)`, where `main` is written "module:function".

    `main` takes messages from `requests(pipe)` and answers with `pipe.send`. The child and what it
    has started end when it is closed, or when this process does. `name` stands for it in messages,
    and `patience` is the seconds that it gets to leave by itself. An `attached` child shares the
    terminal: standard input, standard error and Ctrl-C. `path` is its import path, by default this
    process's. Other options go to `Popen`.
    """

    def __init__(
        self,
        main: str,
        name: str = "the process",
        *,
        patience: float = 0,
        attached: bool = False,
        **options: Any,
    ) -> None:
        self._name, self._patience, self._owner = name, patience, os.getpid()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._pipe, theirs = connection.Pipe()
        if attached:
            options["stdout"] = 2
        else:
            options |= {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        with theirs:
            self.pid = self._start(main, theirs, start_new_session=not attached, **options)
        atexit.register(self.close)

    def _start(self, main: str, theirs: Any, path: Sequence[str] = (), **options: Any) -> int:
        if sys.platform == "win32":
            os.set_handle_inheritable(theirs.fileno(), True)
            options["close_fds"] = False
        else:
            options["pass_fds"] = [theirs.fileno()]
        arguments = [main, str(theirs.fileno()), *map(str, path or sys.path)]
        self._process = subprocess.Popen([sys.executable, "-c", _BOOT, *arguments], **options)
        return self._process.pid

    def _status(self) -> int | None:
        return self._process.poll()

    def is_usable(self) -> bool:
        """Not if it has died, which closes it, nor in a fork of the process that started it."""
        if self._owner == os.getpid() and not self._pipe.closed and self._status() is None:
            return True
        self.close()
        return False

    def ask(self, request: Any, timeout: float = math.inf, **options: Any) -> Any:
        """Send a request and receive its one answer."""
        try:
            self.send(request, timeout)
            return self.receive(timeout, **options)
        except BaseException:
            self.close()  # after Ctrl-C an answer may still come, and pass for the next one
            raise

    def send(self, request: Any, timeout: float = math.inf) -> None:
        self._clear_log()
        with suppress(OSError):  # it has died, and `receive` will say how
            # Not `send`, whose pickler would move tensors into shared memory.
            self._pipe.send_bytes(pickle.dumps((request, timeout)))

    def receive(
        self, timeout: float = math.inf, objection: Callable[[], str | None] = lambda: None
    ) -> Any:
        """The next answer, or `Ended`. It is stopped as soon as `objection` gives a reason."""
        deadline = time.monotonic() + timeout
        with suppress(EOFError, OSError):
            # The status is read too, since a process that it forked may hold the pipe open.
            while not self._pipe.poll(_POLL_SECONDS) and self._status() is None:
                if time.monotonic() > deadline:
                    raise self._ended(f"timed out after {timeout:g} s", timed_out=True)
                if reason := objection():
                    raise self._ended(reason)
                if self._log.tell() > _MOST_LOG_BYTES:
                    self._clear_log()
            if self._pipe.poll():
                return self._pipe.recv()
        status = self._wait(_EXIT_SECONDS)
        raise self._ended(f"{self._name} {_ending_of(status)}", status)

    def log(self) -> str:
        """The end of what it has written since the last request."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _QUOTED_LOG_BYTES))
        return self._log.read().decode(errors="replace").strip()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._owner != os.getpid() or self._log.closed:
            return
        self._pipe.close()
        try:
            self._wait(self._patience)
        finally:
            _kill_family(self.pid, is_running=self._status() is None)
            self._wait(_EXIT_SECONDS)
            self._log.close()

    def _ended(self, reason: str, status: int | None = None, timed_out: bool = False) -> Ended:
        ended = Ended(reason, self.log(), status, timed_out)
        self.close()
        return ended

    def _wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self._status()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 20)
        return status

    def _clear_log(self) -> None:
        self._log.truncate(0)
        self._log.seek(0)  # the child writes at this same offset


class Fork(Child):
    """A child that is a copy of this process, and so starts in milliseconds with its imports."""

    _code: int | None = None

    def _start(self, main: str, theirs: Any, *_: Any, **__: Any) -> int:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            self._pipe.close()
            for stream in (1, 2):
                os.dup2(self._log.fileno(), stream)
            _run(main, theirs)
        finally:
            os._exit(0)

    def _status(self) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code


def requests(pipe: Connection) -> Iterator[Any]:
    """In the child: what the parent sends, until it hangs up."""
    while True:
        try:
            request, timeout = pipe.recv()
        except (EOFError, OSError):
            return
        # Ends a child whose parent was killed, if it hangs with the interpreter lock held.
        if timeout + _EXIT_SECONDS < threading.TIMEOUT_MAX:
            faulthandler.dump_traceback_later(timeout + _EXIT_SECONDS, exit=True, file=2)
        yield request
        faulthandler.cancel_dump_traceback_later()


def _boot() -> None:
    main, handle = sys.argv[1], int(sys.argv[2])
    del sys.argv[1:]
    if sys.platform == "win32":
        _run(main, connection.PipeConnection(handle))
    else:
        os.set_inheritable(handle, False)
        _run(main, Connection(handle))


def _run(main: str, pipe: Any) -> None:
    def follow(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        _kill_family(os.getpid(), is_running=True)

    threading.Thread(target=follow, args=[os.getppid()], daemon=True).start()
    resolve_name(main)(pipe)


def _kill_family(pid: int, is_running: bool) -> None:
    """A process and its group, in which a compiler would run on. Where psutil is installed, also
    the descendants that have left the group, as a notebook's kernel does."""
    kills = [(os.killpg, pid)] if hasattr(os, "killpg") else []
    if is_running:  # else its number may be another's by now
        with suppress(ImportError):
            import psutil

            with suppress(psutil.Error):
                kills[:0] = [(os.kill, x.pid) for x in psutil.Process(pid).children(recursive=True)]
        kills.append((os.kill, pid))
    for kill, target in kills:
        with suppress(OSError):
            kill(target, getattr(signal, "SIGKILL", signal.SIGTERM))


def _ending_of(status: int | None) -> str:
    """How a process ended, from its return code.

    >>> _ending_of(0), _ending_of(-signal.SIGSEGV)
    ('exited with status 0', 'crashed with SIGSEGV')
    """
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    names = {-number: number.name for number in signal.Signals}
    return f"crashed with {names.get(status, f'signal {-status}')}"
