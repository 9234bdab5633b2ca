"""Hooks that see the forward and backward passes of a model, and change nothing in them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from accuracy import internals
from accuracy.oracle.recording.isolation import isolated
from accuracy.oracle.truth.rerun import wide_call
from accuracy.studies.watch.sightings import (
    Extent,
    Handover,
    WatchedCall,
    extent_of,
    is_watchable,
    read,
)

_CASTS = (Tensor.to, Tensor.type_as, Tensor.half, Tensor.bfloat16, Tensor.float)


class Passes:
    """Gathers sightings. `begun` and `ended` are told of each outermost call."""

    def __init__(
        self, model: nn.Module, begun: Callable[[nn.Module], None], ended: Callable[[], None]
    ) -> None:
        self.values: list[Handover] = []
        self.gradients: list[Handover] = []
        self.parameters = {id(x): name for name, x in model.named_parameters()}
        #: Whether the hooks are on, and whether they look for the small end of each range too.
        self.active, self.thorough = False, True
        #: A module for which someone else calls `enter`.
        self.announced: nn.Module | None = None
        self._begun, self._ended = begun, ended
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._calls: list[WatchedCall] = []
        self._outside = WatchedCall()
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Extent]] = {}
        #: The modules whose zeros a wider run has looked into, and what the others last gave.
        self._probed: set[str] = set()
        self._latest: dict[str, Extent] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """The hooks are global. A module's own would be copied and pickled with it, and would
        turn off the fast path of torch's transformer layers, which changes their bits."""
        with (
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        ):
            self.active = True
            try:
                yield
            finally:
                self.active = False
                self._calls.clear()

    def see_loss(self, loss: Any) -> None:
        for x in _tensors(loss):
            self._see(x, self._outside, self._outside, "loss")

    def enter(self, module: nn.Module, args: Any) -> None:
        if not self._calls:
            self._begun(module)
            self._outside = WatchedCall()
        caller = self._calls[-1] if self._calls else self._outside
        call = WatchedCall(self._paths[id(module)], module)
        for x in _tensors((*args, *internals.keywords_of_hooked_call().values())):
            self._see(x, caller, call, "operand" if self._calls else "input")
        self._calls.append(call)

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or module is self.announced:
            return
        if id(module) in self._paths:
            self.enter(module, args)

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not self._calls or self._calls[-1].module is not module:
            return
        call = self._calls.pop()
        caller = self._calls[-1] if self._calls else self._outside
        for x in _tensors(result):
            sighting = self._see(x, call, caller, "result")
            if not call.has_children and self._is_newly_zero(call.path, sighting.extent):
                sighting.flushed = _largest_in_float64(module, args)
            node: Any = x.grad_fn if torch.is_grad_enabled() and not self._calls else None
            if node is not None:
                x.register_hook(partial(self._see_from_loss, node.metadata[self], caller))
        caller.has_children = True
        if not self._calls:
            self._known.clear()
            self._ended()

    def _see(self, x: Tensor, maker: WatchedCall, receiver: WatchedCall, role: str) -> Handover:
        known, version = self._known.get(id(x)), internals.version(x)
        fresh = role == "result" and not maker.has_children  # inference tensors count no writes
        if known and known[0]() is x and known[1] == version and not fresh:
            extent = known[2]
        else:
            extent = extent_of(x, self.thorough and role == "result")
            self._known[id(x)] = weakref.ref(x), version, extent
        sighting = Handover(extent, maker, role)
        receiver.values.append(sighting)
        self.values.append(sighting)
        node: Any = x.grad_fn if torch.is_grad_enabled() else None
        if node is not None:
            if maker.module is None:
                node.metadata.setdefault(self, maker)
            else:
                self._claim(node, maker)
        return sighting

    def _claim(self, last: Any, call: WatchedCall) -> None:
        """The nodes of the backward graph that no call has yet are this one's. Those that pass a
        gradient to another call or to a parameter get a hook."""
        if self in last.metadata:
            return
        last.metadata[self], nodes = call, [last]
        while nodes:
            node, exits = nodes.pop(), []
            for slot, (earlier, _) in enumerate(node.next_functions):
                if earlier is None:
                    continue
                if (leaf := getattr(earlier, "variable", None)) is not None:
                    exits.append((slot, None, self.parameters.get(id(leaf), "")))
                elif (owner := earlier.metadata.get(self)) is None:
                    earlier.metadata[self] = call
                    nodes.append(earlier)
                elif owner is not call:
                    exits.append((slot, owner, ""))
            if exits:
                node.register_hook(partial(self._see_gradients, call, exits))

    def _see_gradients(self, call: WatchedCall, exits: list[Any], made: Any, _: Any) -> None:
        for slot, receiver, parameter in exits if self.active else ():
            self._see_gradient(made[slot], call, receiver, parameter)

    def _see_from_loss(self, receiver: WatchedCall, outside: WatchedCall, gradient: Tensor) -> None:
        if self.active:
            self._see_gradient(gradient, outside, receiver, "")

    def _see_gradient(
        self, x: Any, maker: WatchedCall, receiver: WatchedCall | None, parameter: str
    ) -> None:
        if is_watchable(x):
            extent = extent_of(x, self.thorough and not parameter)
            self.gradients.append(Handover(extent, maker, "gradient", parameter))
            if receiver:
                receiver.gradients.append(self.gradients[-1])

    def _is_newly_zero(self, path: str, extent: Extent) -> bool:
        """A GPU is not waited for, unless the module's last result was all zeros too."""
        if extent.pending and path not in self._probed:
            last, self._latest[path] = self._latest.get(path), extent
            if last is not None and not (last.pending or last.largest):
                read([extent])
        if extent.pending or extent.low or extent.high or path in self._probed:
            return False
        self._probed.add(path)
        return True


class _NoNarrowing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        casts = func in _CASTS and result.is_floating_point() and args[0].dtype == torch.float64
        return args[0] if casts else result


def _largest_in_float64(module: nn.Module, args: Any) -> float:
    """Whether a module's zeros are true ones shows in a wider run of a copy."""
    arguments = args, internals.keywords_of_hooked_call()
    try:
        with isolated(None, inputs=arguments), torch.no_grad():
            wide, args, kwargs = wide_call(module, arguments)
            with _NoNarrowing():
                result = wide.forward(*args, **kwargs)
            return max(float(x.abs().max()) for x in _tensors(result))
    except Exception:  # a module that cannot run so gives no evidence
        return 0.0


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree] if is_watchable(tree) else []
    if isinstance(tree, Mapping):
        tree = tuple(tree.values())
    elif hasattr(tree, "__dataclass_fields__") and not isinstance(tree, type):
        tree = tuple(getattr(tree, name, None) for name in tree.__dataclass_fields__)
    return [x for item in tree for x in _tensors(item)] if isinstance(tree, list | tuple) else []
