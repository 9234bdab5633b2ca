"""A recorded program as an FX module, which any backend can trace or compile."""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import fx, nn

from accuracy import internals
from accuracy.oracle.program import Program, Ref, Step, substitute


def as_module(program: Program, device: torch.device | None = None) -> fx.GraphModule:
    """A module from the program's input tensors to a tuple of its outputs.

    Steps that name a device, such as `arange`, name `device` instead if it is given.
    """
    root, graph = nn.Module(), fx.Graph()
    nodes = {ref: graph.placeholder(f"x{place}") for place, ref in enumerate(program.inputs)}

    def node_of(ref: Ref) -> fx.Node:
        if ref not in nodes:
            name, tensor = f"leaf{len(nodes)}", program.leaves[ref].detach()
            if ref.is_discrete:
                root.register_buffer(name, tensor)
            else:  # XNNPACK delegates only weights that are parameters
                root.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            nodes[ref] = graph.get_attr(name)
        return nodes[ref]

    for step in program.steps:
        arguments = substitute((step.args, step.kwargs), float, float)  # without subclasses
        arguments = substitute(arguments, torch.device, lambda recorded: device or recorded)
        call = graph.call_function(step.op, *substitute(arguments, Ref, node_of))
        for ref, slot in zip(step.outputs, step.slots, strict=True):
            node = call if _returns_a_tensor(step) else graph.call_function(getitem, (call, slot))
            if step.pointwise and _may_promote(step, ref):
                node = graph.call_method("to", (node, ref.dtype))
            nodes[ref] = node
    graph.output(tuple(map(node_of, program.outputs)))
    return fx.GraphModule(root, graph)


def _returns_a_tensor(step: Step) -> bool:
    if not isinstance(step.op, internals.OpOverload):
        return step.slots == (0,)
    returns: list[Any] = internals.schema(step.op).returns
    return len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)


def _may_promote(step: Step, ref: Ref) -> bool:
    """A step that worked in place kept its target's dtype, which its pure twin does not."""
    return not step.moves and any(x.dtype not in (ref.dtype, torch.bool) for x in step.operands)
