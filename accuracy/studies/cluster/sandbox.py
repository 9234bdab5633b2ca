"""A child process that runs calls under a time and a memory limit, and is replaced when it dies."""

from __future__ import annotations

import logging
import math
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accuracy.child import Child, Ended
from accuracy.errors import AccuracyError
from accuracy.studies.cluster.keeper import Lost

# One thread each, so that the order of a sum depends on neither the machine nor the workers.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
_ONE_THREAD["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
_START_SECONDS = 600
# The keeper's time to end its runner. Were both killed at once, the runner might stay a zombie.
_LEAVING_SECONDS = 2
_LEAST_SHARE = 4 * 2**30
# A shared cluster's worker frees a sandbox whose driver was killed after this long.
_IDLE_SECONDS = 120


@dataclass(frozen=True)
class SandboxTerms:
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

    def __init__(self, terms: SandboxTerms) -> None:
        self.terms = terms
        self.timeout: float | None = None
        #: Set from any thread, it ends the call in progress and refuses any more.
        self.is_closed = False
        self._keeper: Child | None = None

    def call(self, function: bytes, argument: bytes) -> bytes | Lost:
        """`function(argument)`, all three pickled. What the function raises is raised here."""
        limits = self.timeout or math.inf, self.terms.memory_limit or _share(self.terms)
        try:
            outcome = self._started().ask(((function, argument), *limits), objection=self._refusal)
        except Ended as ended:
            return Lost(ended.reason)
        if isinstance(outcome, Lost):
            return outcome
        status, answer = outcome
        if status == "raised":
            raise pickle.loads(answer)
        return answer

    def _refusal(self) -> str | None:
        return "the cluster has been closed" if self.is_closed else None

    def _started(self) -> Child:
        terms = self.terms
        # The keeper may have been killed from outside, while it started or since.
        for _ in range(3):
            if refusal := self._refusal():
                raise AccuracyError(refusal)
            if self._keeper and self._keeper.is_usable():
                return self._keeper
            self._keeper = Child(
                "accuracy.studies.cluster.keeper:keep",
                patience=_LEAVING_SECONDS,
                path=terms.path if terms.local else (*sys.path, *terms.path),
                env=os.environ | _ONE_THREAD,
            )
            try:
                self._keeper.ask(terms.preload, _START_SECONDS, objection=self._refusal)
                return self._keeper
            except Ended as ended:
                reason = str(ended)
        raise AccuracyError(
            f"a worker's process cannot start ({reason}); check that the workers have enough "
            "memory and this version of accuracy"
        )

    def close(self) -> None:
        self.is_closed = True
        if self._keeper:
            self._keeper.close()


def call_twice(sandbox: Sandbox, argument: bytes, function: bytes) -> bytes | Lost:
    """A call, made again if its process dies: something else may have killed it."""
    first = sandbox.call(function, argument)
    if not isinstance(first, Lost) or first.timed_out:
        return first
    second = sandbox.call(function, argument)
    if not isinstance(second, Lost):
        logging.getLogger("accuracy").warning("On a worker, %s; a second try worked.", first.reason)
    return second


def _share(terms: SandboxTerms) -> int:
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    share = 0.8 * MEMORY_LIMIT / (terms.neighbours if terms.local else CPU_COUNT)
    return int(max(share, min(_LEAST_SHARE, 0.8 * MEMORY_LIMIT)))


_lock = threading.Lock()
_idle: dict[Sandbox, threading.Timer] = {}
_busy: set[Sandbox] = set()


@contextmanager
def borrowed(terms: SandboxTerms) -> Iterator[Sandbox]:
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
            if sandbox.is_closed:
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
                sandbox.is_closed = True
            else:
                _idle.pop(sandbox).cancel()
                sandbox.close()


def supervised(terms: SandboxTerms, timeout: float | None, supervisor: bytes, item: bytes) -> Any:
    """The task that Dask runs."""
    with borrowed(terms) as sandbox:
        sandbox.timeout = timeout
        return pickle.loads(supervisor)(sandbox, pickle.loads(item))
