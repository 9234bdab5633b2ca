"""The far side of a sandbox: a keeper process, and the runners that it forks.

The keeper imports the heavy libraries once, so replacing a dead runner takes milliseconds. It runs
none of the work, so it is free to hold a runner to its limits, and to end it when the owner leaves.
"""

from __future__ import annotations

import functools
import gc
import os
import pickle
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from accuracy.child import Ended, Fork, requests
from accuracy.errors import AccuracyError, describe

# Finding a runner's descendants reads every process's entry, so it is done less often.
_CENSUS_SECONDS = 1.0
# Compilers keep what they build. A runner that has grown this much is replaced between calls.
_MOST_GROWTH = 600 * 2**20


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a call whose process crashed, hung or ran out of memory."""

    reason: str
    timed_out: bool = False


def keep(owner: Connection) -> None:
    """The first request does the imports. The others are calls, each with its limits."""
    import resource  # Windows lacks it, and imports this module too

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    asked = requests(owner)
    pickle.loads(next(asked))()
    gc.freeze()  # a runner's collections would walk, and so copy, all that was imported
    owner.send(None)
    runner, first_size = None, 0
    for request in asked:
        if runner is None or not runner.is_usable():
            runner, first_size = Fork(f"{__name__}:run"), 0
        outcome = _outcome(runner, owner, *request)
        if runner.is_usable():
            size = _size(runner.pid, family=False)
            first_size = first_size or size
            if size > first_size + _MOST_GROWTH:
                runner.close()
        with suppress(OSError):  # the owner has left
            owner.send(outcome)
    if runner:
        runner.close()
    os._exit(0)  # torch takes a second to shut down, and nothing here needs it


def _outcome(runner: Fork, owner: Connection, call: Any, timeout: float, limit: int) -> Any:
    census = time.monotonic() + _CENSUS_SECONDS

    def objection() -> str | None:
        nonlocal census
        if family := time.monotonic() > census:
            census = time.monotonic() + _CENSUS_SECONDS
        if _size(runner.pid, family) > limit:
            return f"ran out of memory (the limit is {limit / 2**30:.3g} GiB)"
        # The owner says nothing during a call, unless by hanging up.
        return "its owner has left" if owner.poll() else None

    try:
        return runner.ask(call, timeout, objection=objection)
    except Ended as ended:
        # An abort says why. Other last words are stray warnings, which would make rows vary.
        return Lost(
            str(ended) if ended.status == -signal.SIGABRT else ended.reason, ended.timed_out
        )


def _size(pid: int, family: bool) -> int:
    import psutil

    total = 0
    with suppress(psutil.Error):
        runner = psutil.Process(pid)
        for process in (runner, *(runner.children(recursive=True) if family else ())):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def run(pipe: Connection) -> None:
    """A runner's loop. It keeps the last function, which may hold what it has compiled."""
    loaded = functools.lru_cache(maxsize=1)(_unpack)
    for function, argument in requests(pipe):
        try:
            reply = ("returned", cloudpickle.dumps(loaded(function)(_unpack(argument))))
        except Exception as error:
            reply = ("raised", _portable(error))
        pipe.send(reply)


def _unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise AccuracyError(
            f"a worker cannot load what it was sent ({describe(error)}); define custom operators "
            "and kernels in a module that the workers can import"
        ) from error


def _portable(error: Exception) -> bytes:
    if not isinstance(error, AccuracyError):
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
    try:
        packed = cloudpickle.dumps(error)
        pickle.loads(packed)
    except Exception:
        packed = pickle.dumps(AccuracyError(describe(error)))
    return packed
