"""The threads of OpenMP on which torch runs its operators.

Tuned kernels take 15 to 29% longer on a pool of their own (`python benchmarks/speed.py threads`,
on two cores). And only from these threads can their flush-to-zero flags be cleared.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PROCESS = os.getpid()  # OpenMP's threads do not survive a fork


@functools.cache
def _openmp() -> Any:
    """libgomp's entry point, which LLVM's and Intel's runtimes share, if torch is linked to one."""
    with suppress(OSError, AttributeError):
        signature = ctypes.CFUNCTYPE(None, _BODY, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        return signature(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    return None


def on_torch_threads(work: Callable[[], object], count: int) -> bool:
    """Run `work`, which must not raise, on each of `count` threads, if those can be reached."""
    parallel = _openmp() if count > 1 and os.getpid() == _PROCESS else None
    if parallel:
        parallel(_BODY(lambda _: work()), None, count, 0)
    return bool(parallel)
