"""nvFuser. The recorded program is lowered here, and its fusion runs in the worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.backends.builtin.nvfuser.lowering import Fusion, FusionValue, lower
from accuracy.backends.devices import device_of, move_tensors
from accuracy.backends.flat import Tensors, specialize
from accuracy.backends.prepared import Prepared, require
from accuracy.backends.worker import Remote
from accuracy.internals import tree_map
from accuracy.oracle.recording.recorder import record

DEVICE = "cuda"
_CPU = torch.device("cpu")


def _compile(module: nn.Module, tensors: Tensors) -> Callable[..., Sequence[Tensor]]:
    device = device_of(tensors, module)
    fusion, constants = lower(record(module, tensors, writes=False))
    remote = Remote(_load, fusion, move_tensors(constants, _CPU), str(device))

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        return [output.to(device) for output in remote(*move_tensors(tensors, _CPU))]

    return call


def _define(fusion: Fusion, tensors: Sequence[Tensor]) -> Any:
    from nvfuser_direct import FusionDefinition
    from nvfuser_direct.pytorch_utils import torch_dtype_to_nvfuser_dtype

    def translate(argument: Any) -> Any:
        if isinstance(argument, FusionValue):
            return values[argument.place]
        if isinstance(argument, torch.dtype):
            return torch_dtype_to_nvfuser_dtype(argument)
        return argument

    with FusionDefinition() as definition:
        values = [definition.from_pytorch(tensor) for tensor in tensors]
        for call in fusion.calls:
            owner = definition if call.name == "define_scalar" else definition.ops
            args, kwargs = tree_map(translate, (call.args, call.kwargs))
            values.append(getattr(owner, call.name)(*args, **kwargs))
        for output in fusion.outputs:
            definition.add_output(translate(output))
    return definition


def _load(fusion: Fusion, constants: list[Tensor], place: str) -> Callable[..., Sequence[Tensor]]:
    device = torch.device("cuda" if place == "cpu" else place)
    constants = move_tensors(constants, device)
    definitions: dict[object, Any] = {}

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        inputs = [tensor.detach() for tensor in (*move_tensors(tensors, device), *constants)]
        # A definition declares its inputs' layouts, and it is the caller who must keep to them.
        strides = tuple(tensor.stride() for tensor in inputs)
        if strides not in definitions:
            definitions[strides] = _define(fusion, inputs)
        outputs = definitions[strides].execute(inputs, device=device.index)
        return [output.cpu() for output in outputs]

    return call


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    require("nvfuser_direct", install="pip install the nvfuser-cuXXX-torchYY built for your torch")
    return specialize(_compile, fn, inputs)
