"""TorchScript: traced, then warmed up, since its executor optimizes only after profiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.backends.flat import Tensors, specialize
from accuracy.backends.prepared import Prepared, Skipped
from accuracy.backends.watching import watch
from accuracy.oracle.recording.isolation import copy_inputs, isolated

_WARM_UP_RUNS = 3


def trace(module: nn.Module, tensors: Tensors) -> torch.jit.ScriptModule:
    """The traced module, or Skipped if any part of it would run in Python."""
    read = watch(module, tensors).parameters
    # The tracer refuses a parameter that it reaches through a closure and not through the module.
    own = {id(tensor) for tensor in module.parameters()}
    module.captured = nn.ParameterList(p for key, p in read.items() if key not in own)
    try:
        with isolated(module):
            traced = torch.jit.trace(module, copy_inputs(tensors), check_trace=False)
    except RuntimeError as error:
        if "requires grad as a constant" not in str(error):
            raise
        raise Skipped("TorchScript cannot trace a captured tensor that requires grad") from error
    graph = traced.inlined_graph
    if python := graph.findAllNodes("prim::PythonOp"):
        raise Skipped(f"the trace falls back to Python for {python[0].pyname()}")
    if tensors and not any(value.uses() for value in list(graph.inputs())[1:]):
        raise Skipped("the trace reads no input: it holds eager's result as a constant")
    return traced


def warm_up(traced: torch.jit.ScriptModule, tensors: Tensors) -> Callable[..., Tensors]:
    def call(*tensors: Tensor) -> Tensors:
        with isolated(traced):
            return traced(*tensors)

    for _ in range(_WARM_UP_RUNS):
        call(*copy_inputs(tensors))
    return call


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return specialize(lambda module, tensors: warm_up(trace(module, tensors), tensors), fn, inputs)
