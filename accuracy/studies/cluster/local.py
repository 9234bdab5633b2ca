"""A Dask cluster inside this process, which listens on no socket.

A port would let any user of the machine run code as the caller.
"""

from __future__ import annotations

import logging
from typing import Any

from distributed import Scheduler, SpecCluster, Worker
from distributed.comm.inproc import global_manager


class _WithoutHttp:
    """Dask has no option for this: a node serves HTTP even without a dashboard."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class _QuietScheduler(_WithoutHttp, Scheduler):
    pass


class _QuietWorker(_WithoutHttp, Worker):
    pass


def local_cluster(size: int) -> SpecCluster:
    """Workers only wait for their sandboxes, so they can be threads."""
    # The address only names the queues. Dask would ask the network for one, and warn without it.
    global_manager._ip = getattr(global_manager, "_ip", None) or "127.0.0.1"
    options = {"protocol": "inproc://", "dashboard": False}
    worker = {"cls": _QuietWorker, "options": options | {"nthreads": 1, "memory_limit": 0}}
    return SpecCluster(
        workers=dict.fromkeys(range(size), worker),
        scheduler={"cls": _QuietScheduler, "options": options},
        silence_logs=logging.CRITICAL,
    )
