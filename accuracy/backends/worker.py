"""A second process for runtimes that can crash or hang the interpreter.

One worker serves the whole session, and a new one starts after it dies. It is a plain subprocess
because the daemonic processes of a Dask cluster may not have `multiprocessing` children.
"""

from __future__ import annotations

import atexit
import faulthandler
import itertools
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import cloudpickle

from accuracy.backends.prepared import Failed, Skipped
from accuracy.errors import AccuracyError, describe, ending_of

_DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 300.0
_LOG_BYTES = 8192
# A call that prints without end must not fill the disk.
_MOST_LOG_BYTES = 2**20
_POLL_SECONDS = 0.1
# The caller's import path comes first on the command line, so that both find the same modules.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; from accuracy.backends.worker import serve; serve()"
)


class RemoteFailure(Failed):
    """A failure in the worker, with what the runtime wrote to its streams meanwhile."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


class Remote:
    """The callable that `load(*arguments)` returns, living in the worker process.

    >>> import functools, operator
    >>> Remote(functools.partial, operator.add, 2)(3)
    5
    """

    def __init__(
        self, load: Callable[..., Callable[..., Any]], *arguments: Any, timeout: float | None = None
    ) -> None:
        self._timeout = call_timeout(timeout)
        self._key = next(_keys)
        self._recipe = cloudpickle.dumps((load, arguments))
        weakref.finalize(self, _released.append, self._key)
        with _lock:
            self._loaded()

    def _loaded(self) -> _Worker:
        global _worker
        if _worker is None or not _worker.usable():
            _worker = _Worker()
        if self._key not in _worker.keys:
            _worker.ask("load", self._key, self._recipe, self._timeout)
            _worker.keys.add(self._key)
        return _worker

    def __call__(self, *inputs: Any) -> Any:
        with _lock:
            return self._loaded().ask("call", self._key, cloudpickle.dumps(inputs), self._timeout)


@contextmanager
def own_worker() -> Iterator[None]:
    """Within the block, a new process does the work, and it ends with the block. It is for code
    that may leave a process unfit for others, as by patching torch."""
    global _worker
    with _lock:
        usual, _worker = _worker, None
    try:
        yield
    finally:
        with _lock:
            if _worker:
                _worker.stop()
            _worker = usual


class _Worker:
    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.owner = os.getpid()
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(os.fspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        atexit.register(self.stop)
        # Importing torch can be slow, and is no fault of the backend whose clock would run.
        self.ask("start", 0, b"", _START_TIMEOUT)

    def usable(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner != os.getpid():
            return
        self._kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self.log):
            with suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    def _kill(self) -> None:
        """Its descendants too: a compiler would run on, and a fork would hold the pipe open."""
        import psutil

        if self.process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
        self.process.kill()

    def _clear_log(self) -> None:
        self.log.truncate(0)
        self.log.seek(0)  # the worker writes at this same offset

    def _watch(self, timeout: float, over: threading.Event, expired: threading.Event) -> None:
        deadline = time.monotonic() + timeout
        while not over.wait(_POLL_SECONDS):
            if time.monotonic() > deadline:
                expired.set()
                return self._kill()
            with suppress(ValueError):  # the worker has just been stopped
                if self.log.tell() > _MOST_LOG_BYTES:
                    self._clear_log()

    def ask(self, action: str, key: int, payload: bytes, timeout: float) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        released = [_released.pop() for _ in range(len(_released))]
        self.keys.difference_update(released)
        self._clear_log()
        over, expired = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, args=(timeout, over, expired)).start()
        try:
            _send(requests, (action, key, payload, timeout, released))
            status, answer = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            ending, log = ending_of(self.process.wait()), self._read_log()
            self.stop()
            if expired.is_set():
                raise RemoteFailure(f"timed out after {timeout:g} s", log) from None
            last = f"; it last wrote: {log.splitlines()[-1][:300]}" if log else ""
            raise RemoteFailure(f"the worker process {ending}{last}", log) from None
        except BaseException:
            # After Ctrl-C a reply may still come, and would be taken for the next one.
            self.stop()
            raise
        finally:
            over.set()
        if status == "spoilt":
            log = self._read_log()
            self.stop()
            raise RemoteFailure(f"the worker process lost its GPU: {answer}", log)
        if status == "skipped":
            raise Skipped(answer)
        if status == "not implemented":  # whether that is a refusal is the caller's to say
            raise NotImplementedError(answer)
        if status == "error":
            raise RemoteFailure(answer, self._read_log())
        return pickle.loads(answer)

    def _read_log(self) -> str:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self.log.read().decode(errors="replace").strip()


_worker: _Worker | None = None
_lock = threading.Lock()
_keys = itertools.count(1)
_released: list[int] = []


def call_timeout(asked: float | None) -> float:
    """The seconds that one call may take."""
    text = asked or os.environ.get("ACCURACY_TIMEOUT") or _DEFAULT_TIMEOUT
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise AccuracyError(f"ACCURACY_TIMEOUT is {text!r}; set it to a positive number of seconds")


def _send(stream: IO[bytes], message: tuple[Any, ...]) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _has_lost_its_gpu() -> bool:
    """After a kernel's stray access, every later call on the GPU fails in this process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve() -> None:
    """The worker's loop, which ends when the caller closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C stops
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Runtimes print, which must not land among the replies.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    loaded: dict[int, Callable[..., Any]] = {}
    while True:
        try:
            action, key, payload, timeout, released = pickle.load(requests)
        except EOFError:
            return
        # Ends a hung worker whose caller was itself killed. It needs no interpreter lock.
        faulthandler.dump_traceback_later(timeout + 10, exit=True)
        for stale in released:
            loaded.pop(stale, None)
        try:
            answer = None
            if action == "load":
                load, arguments = pickle.loads(payload)
                loaded[key] = load(*arguments)
            elif action == "call":
                answer = loaded[key](*pickle.loads(payload))
            reply: tuple[str, Any] = ("ran", cloudpickle.dumps(answer))
        except Skipped as error:
            reply = ("skipped", str(error))
        except NotImplementedError as error:
            reply = ("not implemented", str(error))
        except Exception as error:
            reply = ("spoilt" if _has_lost_its_gpu() else "error", describe(error))
        faulthandler.cancel_dump_traceback_later()
        _send(replies, reply)
