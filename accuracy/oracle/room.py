"""How much memory a device has left, and the refusal of work that would not fit."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from accuracy.errors import AccuracyError, describe

_HOST = Path("/proc/meminfo")
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: By controller (none in version 2): the files of the limit and the use, and the droppable cache.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
#: Asking the system takes longer than making a tensor of this many bytes, which is not checked.
SMALL = 2**25
_BLOCK = 2**23
_REMEDY = "use smaller inputs, or a device with more free memory"


class NoRoom(AccuracyError):
    """The work does not fit in memory. It says nothing of whether a true value exists."""


def free_memory(device: torch.device | str) -> int:
    """The bytes that tensors could still take on a device. Any but CUDA shares the host's."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(min([_left_on_host(), *_left_in_groups()]), 0)


def _left_on_host() -> int:
    if sys.platform == "linux":  # so that a GPU container needs no psutil
        return int(_HOST.read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    import psutil

    return psutil.virtual_memory().available


def _left_in_groups() -> Iterator[int]:
    """What each control group over this process still allows, as in a container."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _ACCOUNTS:
            continue
        limit, use, cache = _ACCOUNTS[controller]
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / controller / x for x in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(counts.get(cache, 0))


def require_room(need: int, device: torch.device, work: str) -> None:
    """Refuse `work`, a phrase such as "copying the inputs", unless `need` bytes are free."""
    if need > SMALL and need > (free := free_memory(device)):
        raise NoRoom(
            f"{work} needs {need / 2**30:.3g} GiB of {device.type} memory, and "
            f"{free / 2**30:.3g} GiB is free; {_REMEDY}"
        )


@contextmanager
def held_heap(size: int) -> Iterator[None]:
    """Keep so many bytes of the host's heap for work that takes and frees them again and again.

    glibc hands a free top of its heap back to the system, and a tile then spends a third of its
    time on page faults. It cannot do so below a block that is in use. No page is touched here.
    """
    torch.empty(2 * _BLOCK, dtype=torch.uint8, device="cpu")  # so that blocks come from the heap
    blocks = [torch.empty(_BLOCK, dtype=torch.uint8, device="cpu") for _ in range(size // _BLOCK)]
    top = max(blocks, key=torch.Tensor.data_ptr, default=None)
    del blocks
    yield
    del top


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, NoRoom | MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def raise_if_out_of_memory(error: BaseException, work: str) -> None:
    """For a handler that would otherwise take the error for a fact about the program."""
    if isinstance(error, NoRoom):
        raise error
    if is_out_of_memory(error):
        raise NoRoom(f"{work} ran out of memory ({describe(error)}); {_REMEDY}") from error
