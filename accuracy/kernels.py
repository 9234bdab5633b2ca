"""What the tuned kernels share: their compilers, and torch's own threads to run on."""

from __future__ import annotations

import functools
import importlib.util
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from accuracy.internals.threads import on_torch_threads


def compiled(function: Callable[..., Any]) -> Any:
    """For a CPU, by numba, which takes a second to load."""
    import numba

    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # no folder is writable
        return numba.njit(nogil=True, error_model="numpy")(function)


@functools.cache
def has_compiler(device_type: str) -> bool:
    """Without one, each tuned kernel's twin in plain torch runs in its place."""
    package = {"cpu": "numba", "cuda": "triton"}.get(device_type)
    return package is not None and importlib.util.find_spec(package) is not None


def run_together(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks that release the interpreter lock, on a thread each.

    torch's threads spin for milliseconds after each operator, so others would find the cores
    taken. numba's pool is no better, and it changes torch's thread count.
    """
    waiting, errors = deque(tasks), []

    def work(_: object = None) -> None:
        try:
            while waiting:
                try:
                    task = waiting.popleft()
                except IndexError:  # another thread took the last
                    return
                task()
        except BaseException as error:  # Ctrl-C too, which cannot pass through C
            errors.append(error)

    if len(tasks) > 1 and not on_torch_threads(work, len(tasks)):
        with ThreadPoolExecutor(len(tasks)) as pool:
            list(pool.map(work, tasks))
    work()
    if errors:
        raise errors[0]
