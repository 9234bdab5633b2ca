"""The driver's side: a Dask cluster that is started or joined, and the tasks sent to it."""

from __future__ import annotations

import itertools
import math
import os
import pickle
import queue
import random
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, Self

from accuracy.errors import AccuracyError, describe
from accuracy.studies.cluster.keeper import Lost
from accuracy.studies.cluster.packing import Inheriting, pack
from accuracy.studies.cluster.sandbox import (
    Sandbox,
    SandboxTerms,
    call_twice,
    end_session,
    supervised,
)

_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60
_SETUP_SECONDS = 600
_MOST_WORKERS = 512
# What one worker needs with torch and a compiler loaded.
_WORKER_BYTES = 1.5 * 2**30


class Cluster:
    """Workers for the length of a `with` block: local ones, or those of `scheduler`.

    `scheduler` is an address, or a Dask client or cluster, and is left running. `timeout` (seconds)
    and `memory_limit` (bytes, or text such as "4GB") bound each call. With `inherit`, calls see the
    caller's torch flags, `limits` and registered rules. `preload` does a worker's slow imports.

    >>> with Cluster(workers=1, inherit=False) as cluster:
    ...     sorted(cluster.map(abs, [-1, -2]))
    [(0, 1), (1, 2)]
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: Any = None,
        *,
        inherit: bool = True,
        timeout: float | None = None,
        memory_limit: int | str | None = None,
        preload: Callable[[], object] | None = None,
    ) -> None:
        from dask.system import CPU_COUNT
        from distributed.system import MEMORY_LIMIT

        if scheduler is None and not hasattr(os, "fork"):
            raise AccuracyError(
                "local workers need Linux or macOS; give a Dask scheduler's address"
            )
        if workers is not None and scheduler is not None:
            raise AccuracyError("a scheduler has its own workers; give workers or scheduler")
        if workers is not None and not (isinstance(workers, int) and 0 < workers <= _MOST_WORKERS):
            raise AccuracyError(f"workers must be from 1 to {_MOST_WORKERS}, not {workers!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise AccuracyError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.size = workers or max(1, min(CPU_COUNT, int(MEMORY_LIMIT / _WORKER_BYTES)))
        self._scheduler, self._inherit, self._timeout = scheduler, inherit, timeout
        if preload is None:
            preload = partial(import_module, "torch" if inherit else "accuracy")
        self._terms = SandboxTerms(
            session=uuid.uuid4().hex,
            path=tuple(os.path.abspath(entry) for entry in sys.path),
            local=scheduler is None,
            preload=pack(preload),
            memory_limit=None if memory_limit is None else _bytes(memory_limit),
            neighbours=self.size,
        )
        self._keys = itertools.count()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())  # Dask draws from it
            if self._scheduler is None:
                self._client = self._start(stack)
            else:
                self._client = self._join(stack)
                self._await_workers()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start(self, stack: ExitStack) -> Any:
        import dask
        from distributed import Client

        from accuracy.studies.cluster.local import local_cluster

        quiet = {"worker.profile.enabled": False, "admin.tick.limit": "1 day"}
        stack.enter_context(dask.config.set({f"distributed.{k}": v for k, v in quiet.items()}))
        stack.callback(end_session, self._terms.session)
        cluster = stack.enter_context(local_cluster(self.size))
        stack.callback(end_session, self._terms.session)  # a worker waits for its task to end
        client = Client(cluster, set_as_default=False)
        stack.callback(client.close)
        return client

    def _join(self, stack: ExitStack) -> Any:
        from distributed import Client

        client = self._scheduler
        if not isinstance(client, Client):
            address = getattr(client, "scheduler_address", client)
            if not isinstance(address, str) or not address.strip():
                raise AccuracyError(
                    f"{address!r} is not a scheduler; give an address such as tcp://127.0.0.1:8786"
                )
            try:
                client = Client(self._scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, RuntimeError) as error:
                raise AccuracyError(
                    f"no Dask scheduler answers at {address} ({describe(error)}); start one with "
                    "`dask scheduler`, or leave the address out to run on this machine"
                ) from error
            stack.callback(client.close)

        @stack.callback
        def free_workers() -> None:
            if client.status == "running":
                with suppress(Exception):  # those that are not reached free themselves
                    client.run(end_session, self._terms.session, on_error="ignore")

        return client

    def _await_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            self.size = max(1, sum(self._client.nthreads().values()))
        except Exception as error:
            raise AccuracyError(
                f"the scheduler has no workers ({describe(error)}); start some with `dask worker`"
            ) from error

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Allow ten minutes a call, or the timeout if it is longer: for setting up."""
        timeout = self._timeout
        self._timeout = timeout and max(timeout, _SETUP_SECONDS)
        try:
            yield
        finally:
            self._timeout = timeout

    def pack(self, function: Callable[[Any], Any]) -> bytes:
        """A function as `Sandbox.call` takes it."""
        return pack(Inheriting(function) if self._inherit else function)

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Each item's index with `function(item)` or a `Lost`, in the order that they finish."""
        supervisor = partial(call_twice, function=self.pack(function))
        for index, outcome in self.supervise(supervisor, map(pack, items)):
            yield index, outcome if isinstance(outcome, Lost) else pickle.loads(outcome)

    def supervise(
        self, supervisor: Callable[[Sandbox, Any], Any], items: Iterable[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Like `map`, but `supervisor(sandbox, item)` runs on the worker and makes the calls."""
        packed, waiting = pack(supervisor), enumerate(items)
        running: dict[Any, int] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def fill() -> None:
            # One task a worker, so that none waits behind a slow one and items are made late.
            for index, item in itertools.islice(waiting, max(0, self.size - len(running))):
                future = self._submit(supervised, self._terms, self._timeout, packed, pack(item))
                running[future] = index
                future.add_done_callback(finished.put)

        fill()
        while running:
            try:
                future = finished.get(timeout=5)
            except queue.Empty:
                self._await_workers()
                fill()
            else:
                done = running.pop(future), _outcome(future)
                fill()
                yield done

    def _submit(self, *task: Any) -> Any:
        key = f"accuracy-{self._terms.session}-{next(self._keys)}"
        try:
            with warnings.catch_warnings():
                # Scattering, which it advises, would tie the data to workers that may die.
                warnings.filterwarnings("ignore", "Sending large graph")
                return self._client.submit(*task, key=key)
        except Exception as error:
            raise _broken(error) from error


def _outcome(future: Any) -> Any:
    from distributed import KilledWorker

    try:
        return future.result()
    except KilledWorker:
        return Lost("every Dask worker that took it died")
    except Exception as error:
        if future.status == "error":
            raise
        raise _broken(error) from error


def _broken(error: Exception) -> AccuracyError:
    return AccuracyError(
        f"the Dask scheduler was lost ({describe(error)}); run the same command when it is back"
    )


def _bytes(limit: int | str) -> int:
    from dask.utils import parse_bytes

    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if 2**26 <= (size := parse_bytes(limit)) < math.inf:
            return size
    raise AccuracyError(f"memory_limit must be 64 MiB or more, such as '4GB', not {limit!r}")
