"""Moving a function and its inputs to another device, with their memory layouts kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.backends.prepared import Skipped
from accuracy.backends.snapshot import Snapshot
from accuracy.internals import tree_leaves, tree_map_only


def device_of(tree: Any, fn: Any = None) -> torch.device:
    """Where the work happens: the first device other than the CPU that holds a tensor."""
    leaves = [*tree_leaves(tree), *(fn.parameters() if isinstance(fn, nn.Module) else ())]
    devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def require_device(device: torch.device) -> None:
    """Skip unless this machine has the device."""
    if device.type == "cpu":
        return
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "is_available") or not module.is_available():
        raise Skipped(f"no {device.type.upper()} device is available")
    if (device.index or 0) >= module.device_count():
        raise Skipped(f"there is no {device}; this machine has {module.device_count()}")


def move_tensors(tree: Any, device: torch.device) -> Any:
    """The tree on `device`. `Tensor.to` would compact a view; this moves the storage under it."""
    storages: dict[int, torch.UntypedStorage] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            storages[storage.data_ptr()] = whole.to(device).untyped_storage()
        moved = torch.empty(0, dtype=tensor.dtype, device=device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        moved.set_(storages[storage.data_ptr()], *place)  # type: ignore[call-overload]
        return moved.requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, move, tree)


def move_function(fn: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """A copy of `fn` whose parameters, buffers and captured tensors are on `device`."""
    snapshot = Snapshot(fn)
    return snapshot.restore(lambda t: move_tensors(t, device)) if snapshot.tensors else fn


def gpu_allocations() -> int:
    """A count that grows whenever torch makes a tensor on a GPU."""
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)
