"""A second process for runtimes that can crash or hang the interpreter.

One worker serves the whole session, and a new one starts after it dies.
"""

from __future__ import annotations

import itertools
import math
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from accuracy.backends.prepared import Failed, Skipped
from accuracy.child import Child, Ended, requests
from accuracy.errors import AccuracyError, describe

_DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 300.0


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
        if _worker is None or not _worker.child.is_usable():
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
                _worker.child.close()
            _worker = usual


class _Worker:
    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.child = Child(f"{__name__}:serve", "the worker process")
        # Importing torch can be slow, and is no fault of the backend whose clock would run.
        self.ask("start", 0, b"", _START_TIMEOUT)

    def ask(self, action: str, key: int, payload: bytes, timeout: float) -> Any:
        released = [_released.pop() for _ in range(len(_released))]
        self.keys.difference_update(released)
        try:
            status, answer = self.child.ask((action, key, payload, released), timeout)
        except Ended as ended:
            raise RemoteFailure(str(ended), ended.log) from None
        if status == "spoilt":
            log = self.child.log()
            self.child.close()
            raise RemoteFailure(f"the worker process lost its GPU: {answer}", log)
        if status == "skipped":
            raise Skipped(answer)
        if status == "not implemented":  # whether that is a refusal is the caller's to say
            raise NotImplementedError(answer)
        if status == "error":
            raise RemoteFailure(answer, self.child.log())
        return pickle.loads(answer)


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


def _has_lost_its_gpu() -> bool:
    """After a kernel's stray access, every later call on the GPU fails in this process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve(pipe: Connection) -> None:
    """The worker's loop."""
    loaded: dict[int, Callable[..., Any]] = {}
    for action, key, payload, released in requests(pipe):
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
        pipe.send(reply)
