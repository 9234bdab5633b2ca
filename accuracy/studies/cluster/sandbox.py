"""A child process that runs calls under a time and a memory limit, and is replaced when it dies."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any

from accuracy.errors import AccuracyError
from accuracy.studies.cluster.child import NUMBER

if TYPE_CHECKING:
    import psutil

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from accuracy.studies.cluster.child import keep; keep(int(sys.argv[1]))"
)
# One thread each, so that the order of a sum depends on neither the machine nor the workers.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
_ONE_THREAD["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
_START_SECONDS = 600
_POLL_SECONDS = 0.1
# Finding a runner's descendants reads every process's entry, so it is done less often.
_CENSUS_SECONDS = 1.0
# Compilers keep what they build. A runner that has grown this much is replaced between calls.
_MOST_GROWTH = 600 * 2**20
_LEAST_SHARE = 4 * 2**30
# A shared cluster's worker frees a sandbox whose driver was killed after this long.
_IDLE_SECONDS = 120


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a call whose process crashed, hung or ran out of memory."""

    reason: str
    timed_out: bool = False


@dataclass(frozen=True)
class Terms:
    """What the sandboxes of one `Cluster` have in common."""

    session: str
    #: The driver's import path, and whether it replaces the worker's or follows it.
    path: tuple[str, ...]
    local: bool
    #: A pickled function that does the imports. It must start no threads and no GPU.
    preload: bytes
    #: By default, the machine's memory is split between this many sandboxes, or the cores.
    memory_limit: int | None
    neighbours: int


class Sandbox:
    """Calls functions in a process of its own, which starts on first use."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.timeout: float | None = None
        self._closed = False
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._keeper: subprocess.Popen[bytes] | None = None
        self._runner: psutil.Process | None = None
        self._function: bytes | None = None
        self._first_size = 0

    def call(self, function: bytes, argument: bytes) -> bytes | Lost:
        """`function(argument)`, all three pickled. What the function raises is raised here."""
        if self._closed:
            raise AccuracyError("the cluster has been closed")
        try:
            if self._runner is None:
                self._start_runner()
            self._log.truncate(0)
            self._calls.send((None if function == self._function else function, argument))
            if lost := self._watch():
                self._stop_runner()
                return lost
            status, answer = self._calls.recv()
        except (EOFError, OSError):
            return Lost(f"the process {self._stop_runner()}")
        self._function = function if status == "returned" else None
        size = self._size(family=False)
        self._first_size = self._first_size or size
        if size > self._first_size + _MOST_GROWTH:
            self._stop_runner()
        if status == "raised":
            raise pickle.loads(answer)
        return answer

    def _watch(self) -> Lost | None:
        timeout, limit = self.timeout, self.terms.memory_limit or _share(self.terms)
        started, census = time.monotonic(), _CENSUS_SECONDS
        while not self._calls.poll(_POLL_SECONDS):
            elapsed = time.monotonic() - started
            if self._closed or not (self._runner and self._runner.is_running()):
                raise EOFError  # a process that it forked holds the connection open
            if timeout and elapsed > timeout:
                return Lost(f"timed out after {timeout:g} s", timed_out=True)
            if family := elapsed > census:
                census = elapsed + _CENSUS_SECONDS
            if self._size(family) > limit:
                return Lost(f"ran out of memory (the limit is {limit / 2**30:.3g} GiB)")
        return None

    def _family(self) -> list[psutil.Process]:
        import psutil

        with suppress(psutil.Error):
            return [self._runner, *self._runner.children(recursive=True)] if self._runner else []
        return []

    def _size(self, family: bool) -> int:
        import psutil

        total = 0
        for process in self._family() if family else filter(None, [self._runner]):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def _start_keeper(self) -> None:
        self._control, theirs = socket.socketpair()
        terms = self.terms
        path = terms.path if terms.local else (*sys.path, *terms.path)
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | _ONE_THREAD,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # the driver decides what Ctrl-C stops
            )
        with Connection(os.dup(self._control.fileno())) as greeting:
            greeting.send_bytes(terms.preload)
            if not greeting.poll(_START_SECONDS):
                raise TimeoutError
            greeting.recv_bytes()

    def _start_runner(self) -> None:
        import psutil

        # The keeper may have been killed from outside, while it started or since.
        for _ in range(3):
            try:
                if self._keeper is None and not self._closed:
                    self._start_keeper()
                self._calls, theirs = Pipe()
                with theirs:
                    socket.send_fds(self._control, [b"!"], [theirs.fileno()])
                self._runner = psutil.Process(self._number())
            except (EOFError, OSError, psutil.Error):
                self._stop_keeper()
            else:
                self._function, self._first_size = None, 0
                return
        raise AccuracyError(
            f"a worker's process cannot start ({self._last_words() or 'it was killed'}); check "
            "that the workers have enough memory and this version of accuracy"
        )

    def _number(self) -> int:
        data = self._control.recv(NUMBER.size, socket.MSG_WAITALL)
        if len(data) < NUMBER.size:
            raise EOFError
        return NUMBER.unpack(data)[0]

    def _kill_family(self) -> None:
        import psutil

        for process in self._family():
            with suppress(psutil.Error):
                process.kill()

    def _stop_runner(self) -> str:
        """End the runner if it still lives, and say how it ended."""
        self._kill_family()
        self._runner = None
        self._calls.close()
        try:
            status = self._number()
        except (EOFError, OSError):
            self._stop_keeper()
            return "was killed"
        if status >= 0:
            return f"exited with status {status}"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        words = self._last_words() if status == -signal.SIGABRT else ""
        names = {int(number): number.name for number in signal.Signals}
        return f"crashed with {names.get(-status, f'signal {-status}')}{words and ': '}{words}"

    def _stop_keeper(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            keeper.kill()
            keeper.wait()
            self._control.close()

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()

    def interrupt(self) -> None:
        """End the call in progress, from another thread, and refuse any more."""
        self._closed = True
        self._kill_family()
        if self._runner is None and (keeper := self._keeper):
            keeper.kill()

    def close(self) -> None:
        self._closed = True
        if self._runner:
            self._stop_runner()
        self._stop_keeper()
        self._log.close()


def call_twice(sandbox: Sandbox, argument: bytes, function: bytes) -> bytes | Lost:
    """A call, made again if its process dies: something else may have killed it."""
    first = sandbox.call(function, argument)
    if not isinstance(first, Lost) or first.timed_out:
        return first
    second = sandbox.call(function, argument)
    if not isinstance(second, Lost):
        logging.getLogger("accuracy").warning("On a worker, %s; a second try worked.", first.reason)
    return second


def _share(terms: Terms) -> int:
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    share = 0.8 * MEMORY_LIMIT / (terms.neighbours if terms.local else CPU_COUNT)
    return int(max(share, min(_LEAST_SHARE, 0.8 * MEMORY_LIMIT)))


_lock = threading.Lock()
_idle: dict[Sandbox, threading.Timer] = {}
_busy: set[Sandbox] = set()


@contextmanager
def borrowed(terms: Terms) -> Iterator[Sandbox]:
    """One of this process's sandboxes for the session, or a new one if all are in use."""
    with _lock:
        sandbox = next((each for each in _idle if each.terms == terms), None) or Sandbox(terms)
        if sandbox in _idle:
            _idle.pop(sandbox).cancel()
        _busy.add(sandbox)
    try:
        yield sandbox
    finally:
        with _lock:
            _busy.remove(sandbox)
            if sandbox._closed:
                sandbox.close()
            else:
                timer = _idle[sandbox] = threading.Timer(_IDLE_SECONDS, _expire, [sandbox])
                timer.daemon = True
                timer.start()


def _expire(sandbox: Sandbox) -> None:
    with _lock:
        if _idle.pop(sandbox, None):
            sandbox.close()


def end_session(session: str) -> None:
    """Stop this process's sandboxes of a session, busy or not."""
    with _lock:
        for sandbox in [each for each in (*_idle, *_busy) if each.terms.session == session]:
            if sandbox in _busy:
                sandbox.interrupt()
            else:
                _idle.pop(sandbox).cancel()
                sandbox.close()


def supervised(terms: Terms, timeout: float | None, supervisor: bytes, item: bytes) -> Any:
    """The task that Dask runs."""
    with borrowed(terms) as sandbox:
        sandbox.timeout = timeout
        return pickle.loads(supervisor)(sandbox, pickle.loads(item))
