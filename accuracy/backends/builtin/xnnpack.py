"""ExecuTorch with XNNPACK taking what it can, and portable kernels the rest."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from accuracy.backends.builtin.executorch import deploy, lower, prepare_with
from accuracy.backends.builtin.export import capture
from accuracy.backends.prepared import Prepared, Skipped

DEVICE = "cpu"


def delegate(program: ExportedProgram) -> Any:
    """The lowered program, or Skipped if XNNPACK took none of it."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    operators = operators_of(program.graph)
    edge = lower(program, [XnnpackPartitioner()])
    if "executorch_call_delegate" not in operators_of(edge.exported_program().graph):
        raise Skipped(
            f"XNNPACK delegated nothing of {', '.join(operators)}; it needs operators and dtypes "
            "that it supports, and weights that are parameters and not inputs"
        )
    return edge


def operators_of(graph: Any) -> list[str]:
    """The distinct operators of an FX graph, in order."""
    targets = (node.target for node in graph.nodes if node.op == "call_function")
    names = (str(getattr(target, "overloadpacket", target.__name__)) for target in targets)
    return list(dict.fromkeys(name for name in names if name != "getitem"))


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return prepare_with(
        lambda module, tensors: deploy(delegate(capture(module, tensors))), fn, inputs
    )
