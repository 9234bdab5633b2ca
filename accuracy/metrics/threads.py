"""Running compiled work on torch's own threads.

They spin for milliseconds after each operator, so other threads would find the cores taken.
numba's pool is no better, and it changes torch's thread count.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from accuracy.internals import on_torch_threads


def run_together(tasks: Sequence[Callable[[], object]]) -> None:
    """Run tasks that release the interpreter lock, on a thread each."""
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
