"""What a function touches when it runs, which tracers must know beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.isolation import copy_inputs, isolated

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Usage(TorchFunctionMode):
    """The parameters that a function reads, and whether it takes a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[int, nn.Parameter] = {}
        self.differentiates = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.differentiates |= any(func is entry for entry in _AUTOGRAD)
        for tensor in tensors_of((args, kwargs)):
            if isinstance(tensor, nn.Parameter):
                self.parameters[id(tensor)] = tensor
        return func(*args, **(kwargs or {}))


def watch(fn: Callable[..., Any], inputs: tuple[Any, ...], protect: Iterable[Tensor] = ()) -> Usage:
    """Run `fn` once, on copies of its inputs."""
    copies, seen = copy_inputs(inputs), Usage()
    with isolated(fn, protect, inputs=inputs), seen:
        fn(*copies)
    return seen
