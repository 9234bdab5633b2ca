"""Running a user's function without changing anything that the user holds."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy import internals
from accuracy.oracle.recording.state import keep_contents, keep_state
from accuracy.oracle.room import require_room
from accuracy.processwide import callers_underflow, shared

# Memory kept on each side of a view, so that a kernel that reads past it finds the same bytes.
# It is a multiple of every vector width, so the copy keeps its alignment too.
_MARGIN_BYTES = 512


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return start * tensor.element_size(), (start + last + 1) * tensor.element_size()


def as_bytes(tensor: Tensor) -> Tensor:
    """The whole memory that a tensor lives in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _copy_sharing(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Copies of tensors that share one storage, sharing another."""
    starts, stops = zip(*map(_extent, tensors), strict=True)
    start = max(min(starts) // _MARGIN_BYTES - 1, 0) * _MARGIN_BYTES
    memory = as_bytes(tensors[0])[start : max(stops) + _MARGIN_BYTES]
    require_room(len(memory), memory.device, "a copy of an input")
    storage = memory.clone().untyped_storage()
    for tensor in tensors:
        offset = int(tensor.storage_offset()) - start // tensor.element_size()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        yield empty.set_(storage, offset, tensor.shape, tensor.stride())


def copy_inputs(tree: Any) -> Any:
    """Copy the tensors of a nested structure, with their layout, aliasing and autograd state."""
    leaves, spec = internals.tree_flatten(tree)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    copies: dict[int, Tensor] = {}
    groups: dict[Any, list[Tensor]] = {}
    with torch.inference_mode(False), torch.no_grad():
        for key, tensor in tensors.items():
            lazy = tensor.is_conj() or tensor.is_neg()
            if internals.has_plain_memory(tensor) and tensor.numel() and not lazy:
                groups.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), []).append(
                    tensor
                )
            else:
                copies[key] = tensor.detach().clone()
        for group in groups.values():
            copies.update(zip(map(id, group), _copy_sharing(group), strict=True))
        for key, tensor in tensors.items():
            if tensor.requires_grad:
                copies[key].requires_grad_()
            if tensor.requires_grad and tensor.is_leaf:
                _copy_autograd_state(tensor, copies[key])
            vars(copies[key]).update(vars(tensor) if internals.has_plain_memory(tensor) else {})
    return internals.tree_unflatten([copies.get(id(leaf), leaf) for leaf in leaves], spec)


def _copy_autograd_state(leaf: Tensor, copy: Tensor) -> None:
    if leaf.grad is not None:
        copy.grad = leaf.grad.clone()
    for hook in internals.gradient_hooks(leaf):
        copy.register_hook(hook)


def keep_memory(stack: ExitStack, tensor: Tensor) -> None:
    """Put a tensor's bytes back when `stack` closes."""
    if internals.has_plain_memory(tensor):
        memory = as_bytes(tensor)
        stack.callback(_restore, memory, memory.clone())


def _restore(memory: Tensor, saved: Tensor) -> None:
    storage = memory.untyped_storage()  # which `resize_` or `share_memory_` may have emptied
    if not storage.data_ptr() or storage.nbytes() < len(saved):
        return
    word = torch.uint8 if len(saved) % 8 else torch.int64
    if not torch.equal(memory.view(word), saved.view(word)):  # it may be mapped read-only
        memory.copy_(saved)


def keep_buffers(stack: ExitStack, module: torch.nn.Module) -> None:
    """Undo assignments to a module's buffers when `stack` closes."""
    for part in module.modules():
        slots = internals.buffer_slots(part)
        if isinstance(slots, dict) and slots:
            stack.callback(slots.update, dict(slots))


def keep_gradient(stack: ExitStack, tensor: Tensor) -> None:
    if tensor.requires_grad and tensor.is_leaf:
        stack.callback(setattr, tensor, "grad", tensor.grad)


@contextmanager
def isolated(
    fn: Any, extra_tensors: Iterable[Tensor] = (), *, inputs: Any = (), is_kernel: bool = False
) -> Iterator[ExitStack]:
    """Restore on exit the random states, `extra_tensors`, and what `fn` and `inputs` can reach.

    Of a kernel only the buffers are restored: what else it remembers may be its fault.
    """
    with ExitStack() as stack:
        stack.enter_context(callers_underflow())
        if not is_kernel:
            objects = [x for x in internals.tree_leaves(inputs) if not isinstance(x, Tensor)]
            keep_contents(stack, objects)
            keep_state(stack, [fn, *objects])
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        tensors = list(extra_tensors)
        module = getattr(fn, "__self__", fn)
        if isinstance(module, torch.nn.Module):
            keep_buffers(stack, module)
            tensors.extend(module.buffers())
        with torch.inference_mode(False):
            for tensor in tensors:
                keep_memory(stack, tensor)
                keep_gradient(stack, tensor)
        yield stack


_watching = threading.local()
_mode_flags_kept = shared(internals.mode_flags_kept)
_compiler_off = shared(lambda: internals.compiler_off_if(lambda: getattr(_watching, "on", False)))


@contextmanager
def uncompiled() -> Iterator[None]:
    """Dynamo cannot compile under a mode, and would skip for good a frame that it met there.

    Other threads go on compiling: one may be measuring a compiled kernel.
    """
    # Loading it takes seconds, so only where it is in use. flex_attention loads it when called.
    in_use = sys.modules.keys() & {"torch._dynamo", "torch.nn.attention.flex_attention"}
    before, _watching.on = getattr(_watching, "on", False), True
    try:
        with _mode_flags_kept(), _compiler_off() if in_use else nullcontext():
            yield
    finally:
        _watching.on = before
