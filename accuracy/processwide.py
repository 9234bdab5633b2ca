"""Settings that belong to a process or to torch's threads, changed for the length of a block."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from accuracy.internals.threads import on_torch_threads


def shared(context: Callable[[], AbstractContextManager[Any]]) -> Callable[[], Any]:
    """One context for blocks that overlap: the first to begin enters it, and the last leaves it.

    Otherwise a thread would save another's temporary setting, and put that back for good.
    """
    lock, stack, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def block() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(context())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return block


class _Underflow(threading.local):
    #: Inside `gradual_underflow`, the threads that flushed before it.
    suspended: set[int] | None = None


_underflow = _Underflow()


def _flush_on(threads: Collection[int]) -> set[int]:
    """Flush subnormals on just these of the threads that torch uses. Returns those that did."""
    before = set()

    def switch() -> None:
        me, flushes = threading.get_ident(), sys.float_info.min / 2 == 0
        if flushes:
            before.add(me)
        if flushes != (me in threads):
            torch.set_flush_denormal(not flushes)

    if not on_torch_threads(switch, torch.get_num_threads()):
        switch()
    return before


@contextmanager
def gradual_underflow() -> Iterator[None]:
    """Suspend `torch.set_flush_denormal(True)`. As a decorator, for a whole function.

    The flag belongs to each thread, and torch's workers keep the one that they were born with.
    """
    if _underflow.suspended is not None:
        yield
        return
    flushed = _underflow.suspended = _flush_on(())
    count = torch.get_num_threads()
    # Workers that cannot be reached must stay out of the work.
    alone = flushed and count > 1 and not on_torch_threads(lambda: None, count)
    try:
        if alone:
            torch.set_num_threads(1)
        yield
    finally:
        _underflow.suspended = None
        if alone:
            torch.set_num_threads(count)
        if flushed:
            _flush_on(flushed)


@contextmanager
def callers_underflow() -> Iterator[None]:
    """For the user's own code, which is measured under the setting that they chose."""
    flushed, _underflow.suspended = _underflow.suspended, None
    try:
        if flushed:
            _flush_on(flushed)
        yield
    finally:
        _underflow.suspended = flushed
        if flushed is not None:
            _flush_on(())
