"""The kernel's side of a check, which may be in another process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.backends.gradients import WithGradients
from accuracy.backends.worker import Remote
from accuracy.oracle.recording.checking import same_values
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.state import captured_tensors, named_state
from accuracy.oracle.recording.writes import with_writes
from accuracy.studies.check import conduct

#: From a function that writes values as source, to source that defines the module `kernel`.
Source = Callable[[Callable[[Any], str]], str]


@dataclass(frozen=True)
class Elsewhere:
    """A kernel that `load()` builds in a child process, where it can crash or patch torch."""

    load: Callable[[], Callable[..., Any]]
    #: Seconds for one call.
    timeout: float | None = None
    #: How the script of a failure does what `load` does.
    source: Source | None = None


@dataclass(frozen=True)
class Manner:
    """How the kernel is called: for its gradients too, or under a test of its conduct."""

    #: The arguments of `WithGradients`, with the weights by `fn`'s names for them.
    gradients: tuple[Mapping[str, Tensor | None], Sequence[str], Sequence[str]] | None = None
    conduct: str = ""
    others: Any = None
    #: The places and the names of the arguments' tensors that `fn` writes to.
    written: Sequence[int] = ()
    names: Sequence[str] = ()


class Stand:
    """A kernel, with its counterpart of each of `fn`'s parameters and buffers that it has."""

    def __init__(self, kernel: Callable[..., Any], state: Mapping[str, Tensor]) -> None:
        self.kernel, self.state = kernel, _counterparts(kernel, state)

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def followed(self) -> tuple[list[str], list[str], bool]:
        """The names with a counterpart, those with a gradient, and whether the kernel holds other
        floats, which may be copies that it made of them."""
        known = {_place(x) for x in self.state.values()}
        floats = (x for x in captured_tensors(self.kernel) if x.numel() > 1)
        has_others = any(_place(x) not in known for x in floats)
        return [*self.state], [k for k, x in self.state.items() if x.requires_grad], has_others

    def own_names(self) -> dict[str, str]:
        """A module's name for each counterpart."""
        module: Any = self.kernel
        names = {id(x): k for k, x in (*module.named_parameters(), *module.named_buffers())}
        return {name: names[id(x)] for name, x in self.state.items() if id(x) in names}

    def hold(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.state[name].data.copy_(value)

    def called(self, manner: Manner) -> Callable[..., Any]:
        if manner.gradients:
            upstream, inputs, weights = manner.gradients
            return WithGradients(self.kernel, upstream, inputs, {k: self.state[k] for k in weights})
        if not manner.conduct:
            return self.kernel
        test = conduct.TESTS[manner.conduct]
        return lambda *args, **kwargs: test(
            self.kernel, args, kwargs, copy_inputs(manner.others), manner.written
        )

    def perform(self, manner: Manner, args: Any, kwargs: Any) -> Any:
        """For another process, whose copies of the arguments the caller cannot see."""
        with isolated(self.kernel, is_kernel=True):
            result = with_writes(self.called(manner)(*args, **kwargs), args, kwargs, manner.names)
        return internals.tree_map_only(Tensor, lambda x: x.detach().clone(), result)


def stand_for(kernel: Any, state: Mapping[str, Tensor]) -> Stand | Remote:
    if isinstance(kernel, Elsewhere):
        return Remote(_load, kernel.load, dict(state), timeout=kernel.timeout)
    return Stand(kernel, state)


def _load(load: Callable[[], Callable[..., Any]], state: Mapping[str, Tensor]) -> Stand:
    return Stand(load(), state)


def _place(x: Tensor) -> tuple[torch.device, int]:
    return x.device, x.untyped_storage().data_ptr()


def _counterparts(kernel: Callable[..., Any], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The very tensor, or else an equal one that has the same name or is the only one."""
    own, found = named_state(kernel), {}
    places = {_place(x) for x in (*own.values(), *captured_tensors(kernel))}
    for name, x in state.items():
        if _place(x) in places:
            found[name] = x
        elif name in own and _is_equal(own[name], x):
            found[name] = own[name]
    taken = {_place(x) for x in found.values()}
    left = [(name, x) for name, x in own.items() if _place(x) not in taken]
    for name, x in state.items():
        rivals = [k for k, y in state.items() if k not in found and _is_equal(x, y)]
        equal = [(k, y) for k, y in left if _is_equal(x, y)]
        if len(rivals) > 1:  # such as a bias and a running mean, which both start as zeros
            ending = name.rpartition(".")[2]
            rivals = [k for k in rivals if k.endswith(ending)]
            equal = [(k, y) for k, y in equal if k.endswith(ending)]
        if name not in found and len(rivals) == len(equal) == 1:
            found[name] = equal[0][1]
    return found


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and same_values(a.detach().cpu(), b.detach().cpu())
