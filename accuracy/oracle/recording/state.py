"""Finding the modules, optimizers and tensors that a function can reach, and putting them back."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accuracy import internals
from accuracy.oracle.recording.arguments import walk

_DEPTH, _LONGEST_COLLECTION = 5, 256
_LIBRARIES = {"torch", "numpy", "mpmath", "accuracy"}


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a function names, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _is_record(x: Any) -> bool:
    plain = dataclasses.is_dataclass(x) or isinstance(x, SimpleNamespace)
    return plain and not isinstance(x, type) and hasattr(x, "__dict__") and not _in_library(type(x))


def _in_library(x: Any) -> bool:
    return (x.__module__ or "").partition(".")[0] in _LIBRARIES


def _referents(x: Any) -> Iterator[Any]:
    if isinstance(x, FunctionType) and not _in_library(x):
        yield from (x.__globals__.get(name) for name in names_in(x.__code__))
        yield from x.__defaults__ or ()
        for cell in x.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents
    elif isinstance(x, MethodType):
        yield from (x.__func__, x.__self__, getattr(x.__self__, "__dict__", None))
    elif isinstance(x, functools.partial):
        yield from (x.func, *x.args, *x.keywords.values())
    elif type(x) in (list, tuple, dict) and len(x) <= _LONGEST_COLLECTION:
        yield from x.values() if isinstance(x, dict) else x
    elif isinstance(x, LRScheduler):
        yield x.optimizer
    elif _is_record(x):
        yield from vars(x).values()


def _reachable(roots: Iterable[Any]) -> Iterable[Any]:
    found: dict[int, Any] = {}
    for _ in range(_DEPTH):
        fresh = {id(x): x for x in roots if id(x) not in found}
        found.update(fresh)
        roots = [referent for x in fresh.values() for referent in _referents(x)]
    return found.values()


def _slots(x: Any) -> Iterator[dict[Any, Any]]:
    """The dictionaries in which an object keeps its state."""
    if isinstance(x, nn.Module):
        for part in x.modules():
            own = [vars(part), *internals.module_slots(part)]
            # A lazy module changes its class too, and cannot be put back.
            if not isinstance(part, nn.modules.lazy.LazyModuleMixin):
                yield from (slots for slots in own if isinstance(slots, dict))
    elif isinstance(x, Optimizer):
        yield from (x.state, *x.state.values(), *x.param_groups)
    elif isinstance(x, LRScheduler) or _is_record(x):
        yield vars(x)


def _tensors(x: Any) -> Iterable[Tensor]:
    if isinstance(x, nn.Module):
        return x.parameters()
    if isinstance(x, Optimizer):
        return (tensor for group in x.param_groups for tensor in group["params"])
    return [x] if isinstance(x, Tensor) else []


def _refill(slots: dict[Any, Any], before: dict[Any, Any]) -> None:
    if len(slots) != len(before) or not all(map(operator.is_, slots.values(), before.values())):
        slots.clear()
        slots.update(before)


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


def _rebind(saved: list[tuple[Tensor, Tensor, bool, Tensor | None]]) -> None:
    with internals.no_torch_function():
        for tensor, data, requires_grad, _ in saved:
            if _place(tensor) != _place(data):
                tensor.data = data
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for tensor, _, _, gradient in saved:
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


def _is_ordinary_leaf(x: Any) -> bool:
    return internals.is_ordinary(x) and x.is_leaf


def captured_tensors(fn: Any) -> list[Tensor]:
    """The tensors with plain memory that can be found from a function."""
    found = list(_reachable([fn]))
    found += [value for x in found for slots in _slots(x) for value in slots.values()]
    with internals.no_torch_function():
        return [x for x in found if _is_ordinary_leaf(x)]


def named_state(fn: Any) -> dict[str, Tensor]:
    """The parameters and buffers of the modules that a function is or can reach, and the other
    tensors that it captures and that require a gradient."""
    reached = list(_reachable([fn]))
    modules = [x for x in reached if isinstance(x, nn.Module)]
    found: dict[int, tuple[str, Tensor]] = {}
    for count, module in enumerate(modules):
        prefix = f"{type(module).__name__}{count}" * (len(modules) > 1)
        for name, x in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
            found.setdefault(id(x), (name, x))
    for x in reached:
        if isinstance(x, Tensor) and x.requires_grad and x.is_leaf:
            found.setdefault(id(x), (f"parameter {len(found)}", x))
    return dict(found.values())


def keep_contents(stack: ExitStack, objects: Iterable[Any]) -> None:
    """Undo assignments inside objects that are passed as they are, such as a cache of keys."""
    for x in {id(x): x for _, x, _ in walk(list(objects), {})}.values():
        if isinstance(x, list):
            stack.callback(x.__setitem__, slice(None), list(x))
        elif type(x) is dict:
            stack.callback(_refill, x, dict(x))
        elif hasattr(x, "__dict__") and not (callable(x) or isinstance(x, Tensor | ModuleType)):
            stack.callback(_refill, vars(x), dict(vars(x)))


def keep_state(stack: ExitStack, roots: Iterable[Any]) -> None:
    """Undo assignments to attributes, `.data`, `.grad` and optimizers' state when `stack` closes.

    Writes into a tensor's memory are the recorder's to find.
    """
    found = _reachable(roots)
    for slots in (slots for x in found for slots in _slots(x)):
        stack.callback(_refill, slots, dict(slots))
    with internals.no_torch_function():
        leaves = [t for x in found for t in _tensors(x) if _is_ordinary_leaf(t)]
        leaves += [t.grad for t in leaves if t.grad is not None and _is_ordinary_leaf(t.grad)]
        if leaves:
            with torch.inference_mode(False):
                stack.callback(_rebind, [(t, t.data, t.requires_grad, t.grad) for t in leaves])
