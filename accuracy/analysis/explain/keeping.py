"""A copy of a model that keeps some of its modules in float32."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.floats.dtypes import is_narrow

#: On a rounded result: the float32 tensor behind it, and the count of writes that it had then.
_BEHIND = "_before_rounding"


def with_float32(
    model: nn.Module, layers: Collection[str], unrounded: Collection[str], *, share: bool = False
) -> nn.Module:
    """The `unrounded` modules return float32. To `share` is to copy no weight."""
    if not isinstance(model, nn.Module):
        raise AccuracyError(f"advice applies to a torch.nn.Module, not {type(model).__name__}")
    known = dict(model.named_modules(remove_duplicate=False))
    if missing := [path for path in layers if path not in known]:
        raise AccuracyError(
            f"this {type(model).__name__} has no module {missing[0]!r}; apply the advice to the "
            "model that was explained"
        )
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())} if share else {}
    model = copy.deepcopy(model, shared)
    wide: dict[Tensor, Tensor] = {}
    for layer in layers:
        for path, module in _callable_parts(layer, model.get_submodule(layer)):
            hooks = _InFloat32(_own_dtype(known[path], known[""]), rounds=path not in unrounded)
            module.register_forward_pre_hook(hooks.before, prepend=True, with_kwargs=True)
            module.register_forward_hook(hooks.after, always_call=True)
        for part in model.get_submodule(layer).modules():
            _widen(part, wide)
    return model


def _callable_parts(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A list of modules is never called itself."""
    if type(module).forward is not nn.Module.forward:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _callable_parts(f"{path}.{name}", child)


def _own_dtype(*modules: nn.Module) -> torch.dtype | None:
    tensors = (x for module in modules for x in chain(module.parameters(), module.buffers()))
    return next((x.dtype for x in tensors if is_narrow(x.dtype)), None)


def _widen(module: nn.Module, wide: dict[Tensor, Tensor]) -> None:
    """With new tensors, as `.float()` would also change a weight that is tied to one outside."""
    own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
    for name, x in (*own, *vars(module).items()):
        if isinstance(x, Tensor) and is_narrow(x.dtype):
            if x not in wide:
                data = x.detach().float()
                wide[x] = (
                    nn.Parameter(data, x.requires_grad) if isinstance(x, nn.Parameter) else data
                )
            setattr(module, name, wide[x])


class _InFloat32:
    """Widens a module's operands and rounds its results, so that the code around it sees no change.

    A result that goes straight to another such module arrives as it was before the rounding.
    """

    def __init__(self, dtype: torch.dtype | None, rounds: bool) -> None:
        self.dtype, self.rounds = dtype, rounds
        self.calls: list[tuple[torch.dtype | None, ExitStack]] = []

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        dtype, stack = (
            next((x.dtype for x in tensors if is_narrow(x.dtype)), self.dtype),
            ExitStack(),
        )
        for device in {x.device.type for x in tensors if x.is_cpu or x.is_cuda}:
            if torch.is_autocast_enabled(device):
                dtype = dtype or torch.get_autocast_dtype(device)
                stack.enter_context(torch.autocast(device, enabled=False))
        self.calls.append((dtype, stack))
        return _changed((args, kwargs), _widened)

    def after(self, module: nn.Module, args: Any, result: Any) -> Any:
        dtype, stack = self.calls.pop()
        stack.close()

        def rounded(x: Tensor) -> Tensor:
            if x.dtype != torch.float32 or dtype is None or not self.rounds:
                return x
            narrow = x.to(dtype)
            setattr(narrow, _BEHIND, (x, internals.version(narrow)))
            return narrow

        return _changed(result, rounded)


def _widened(x: Tensor) -> Tensor:
    if not is_narrow(x.dtype):
        return x
    behind, version = getattr(x, _BEHIND, (None, None))
    if behind is None or version != internals.version(x):
        return x.float()
    if x.is_inference():  # which counts no writes
        return behind.where(behind.to(x.dtype) == x, x)
    return behind


def _changed(tree: Any, change: Any) -> Any:
    """A container in which nothing changes stays the same object, since a module may fill it."""
    if isinstance(tree, Tensor):
        return change(tree)
    items, spec = internals.tree_flatten(tree, is_leaf=lambda x: x is not tree)
    if len(items) == 1 and items[0] is tree:
        return tree
    new = [_changed(item, change) for item in items]
    same = all(a is b for a, b in zip(items, new, strict=True))
    return tree if same else internals.tree_unflatten(new, spec)
