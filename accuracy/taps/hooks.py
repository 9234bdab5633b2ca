"""Hooks that write a model's transcript as it runs, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.taps.shelf import Shelf
from accuracy.taps.transcript import Call, Role, Sighting, Transcript, weights_of

#: Takes a tensor as it is now, and returns its key, or None to leave it out.
Keep = Callable[[Tensor, Sighting], int | None]


def visible_modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Those that can be hooked. A hook in compiled code would change what is compiled."""
    if isinstance(model, torch.jit.ScriptModule) or internals.compiles_its_hooks(model):
        return
    yield path, model
    if not internals.is_compiled(model.forward):
        for name, child in model.named_children():
            yield from visible_modules(child, f"{path}.{name}" if path else name)


@contextmanager
def shelved(model: nn.Module, shelf: Shelf, *, gradients: bool) -> Iterator[Transcript[Tensor]]:
    """A transcript of the calls in the block, with copies of the tensors."""
    transcript = Transcript(shelf.read)
    with tapped(model, transcript, lambda x, _: shelf.put(x), gradients=gradients):
        yield transcript


@contextmanager
def tapped(
    model: nn.Module, transcript: Transcript[Any], keep: Keep, *, gradients: bool
) -> Iterator[None]:
    """Add each call of `model` in the block to the transcript.

    A module's own hooks count as its code, so these stand outside them.
    """
    transcript.weights.update(weights_of(model))
    with ExitStack() as stack:
        tap = _Tap(model, transcript, keep, gradients, stack)
        paths: dict[nn.Module, str] = {}
        for path, module in visible_modules(model):
            paths.setdefault(module, path)
        for module, path in paths.items():
            enter = partial(tap.enter, path)
            stack.enter_context(
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(tap.leave, always_call=True))
        yield


class _Tap:
    def __init__(
        self,
        model: nn.Module,
        transcript: Transcript[Any],
        keep: Keep,
        gradients: bool,
        stack: ExitStack,
    ) -> None:
        self.model, self.transcript, self.keep = model, transcript, keep
        self.gradients, self.stack = gradients, stack
        self.open: list[tuple[nn.Module, int]] = []
        self.followed: set[int] = set()

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A checkpointed module runs again in the backward pass.
        if torch.compiler.is_compiling() or internals.is_in_backward():
            return None
        if not self.open and module is not self.model:
            return None
        calls, call = self.transcript.calls, len(self.transcript.calls)
        calls.append(Call(path, type(module).__name__, self.open[-1][1] if self.open else None))
        self.open.append((module, call))
        if self.gradients and torch.is_grad_enabled():
            # Each call gets views of its own, or a gradient would be the sum over all readers.
            views: dict[int, Tensor] = {}
            args = _with_views(args, views)
            kwargs = {name: _with_views(x, views) for name, x in kwargs.items()}
            for name, weight in module.named_parameters(path, recurse=False):
                if id(weight) not in self.followed:
                    self.followed.add(id(weight))
                    self._follow(call, "parameter", name, weight)
        self._see_all(call, "operand", named_arguments(args, kwargs))
        return args, kwargs

    def leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        if torch.compiler.is_compiling() or not self.open or self.open[-1][0] is not module:
            return None
        call = self.open.pop()[1]
        if self.gradients and not self.open and torch.is_grad_enabled():
            # The logits' gradient from the caller is then apart from that through the loss.
            view = partial(_with_views, views={})
            result = internals.tree_map_only(Tensor, view, result)
        self._see_all(call, "result", named_tensors(result))
        return result

    def _see_all(self, call: int, role: Role, tensors: Iterable[tuple[str, Tensor]]) -> None:
        followed = set()
        for name, tensor in tensors:
            if self._see(call, role, name, tensor) and id(tensor) not in followed:
                followed.add(id(tensor))
                self._follow(call, role, name, tensor)

    def _follow(self, call: int, role: Role, name: str, tensor: Tensor) -> None:
        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._see(call, role, name, gradient, is_gradient=True)

        if self.gradients and not nn.parameter.is_lazy(tensor) and tensor.requires_grad:
            self.stack.enter_context(tensor.register_hook(hook))

    def _see(
        self, call: int, role: Role, name: str, x: Tensor, *, is_gradient: bool = False
    ) -> bool:
        with internals.no_torch_function():
            plain = internals.unwrap(x) is x and internals.has_plain_memory(x) and x.numel()
            if not plain or internals.is_symbolic_zero(x):
                return False
            sighting = Sighting(call, role, name, is_gradient, tuple(x.shape), x.dtype, -1)
            if (key := self.keep(x, sighting)) is not None:
                self.transcript.sightings.append(replace(sighting, key=key))
                self.transcript.devices.add(x.device.type)
        return key is not None


def named_tensors(tree: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in containers and dataclasses. Other objects, such as a cache, are state."""
    items: Any = ()
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = enumerate(tree)
    elif is_dataclass(tree) and not isinstance(tree, type):
        items = [(entry.name, getattr(tree, entry.name, None)) for entry in fields(tree)]
    for key, item in items:
        yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def named_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    return named_tensors({**dict(enumerate(args)), **kwargs})


def _with_views(tree: Any, views: dict[int, Tensor]) -> Any:
    """Lists and dicts are left alone, since a module may write to them."""
    if type(tree) is tuple:
        return tuple(_with_views(item, views) for item in tree)
    if type(tree) is not Tensor or not tree.requires_grad or not internals.has_plain_memory(tree):
        return tree
    if id(tree) not in views:
        views[id(tree)] = tree.view_as(tree)
        vars(views[id(tree)]).update(vars(tree))
    return views[id(tree)]
