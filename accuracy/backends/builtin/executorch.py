"""ExecuTorch with its portable kernels. The program is lowered here and runs in the worker."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from accuracy.backends.builtin.export import capture
from accuracy.backends.flat import Compile, Tensors, specialize
from accuracy.backends.prepared import Failed, Prepared, Skipped, require
from accuracy.backends.quiet import quiet
from accuracy.backends.worker import Remote, RemoteFailure

DEVICE = "cpu"
INSTALL = "pip install 'torch-accuracy[executorch]'"
# The runtime raises only a number, and says what it lacks in its log.
_LACKS = re.compile(
    r"Missing operator: (?:\[\d+\] )?(?P<operator>\S+)"
    r"|(?P<refusal>(?:Unhandled|Unsupported) (?:\w+ )?dtype.*|.*not (?:supported|implemented).*"
    r"|.*Check failed \(\w+\.scalar_type\(\) == ScalarType::.*)"
    r"|(?P<layout>Check failed.*dim_order.*)"
)


def readable(tensor: Tensor) -> Tensor:
    """The tensor in one of the two layouts that the runtime accepts."""
    last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    tensor = tensor.detach()
    if last and not tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def lower(program: ExportedProgram, partitioners: Sequence[Any] = ()) -> Any:
    """The program in the Edge dialect, with the partitioners' parts delegated."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    # The check refuses operators that are outside Core ATen but have kernels, such as var_mean.
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(
        program, partitioner=list(partitioners) or None, compile_config=config
    )


def deploy(edge: Any) -> Callable[..., Sequence[Tensor]]:
    """Serialize the program and load it in the worker."""
    signature = edge.exported_program().graph_signature
    if signature.buffers_to_mutate:
        raise Skipped("ExecuTorch does not store the initial value of a buffer that fn changes")
    count = len(signature.user_outputs)
    try:
        buffer = bytes(edge.to_executorch().buffer)
    except RuntimeError as error:
        if missing := re.search(r"Missing out variants: \{(.*)\}", str(error)):
            raise Skipped(f"ExecuTorch has no kernel for {missing[1]}") from error
        raise
    with explained():
        remote = Remote(load, buffer)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        with explained():
            # Inputs that fn writes to are returned too, ahead of its own outputs.
            return remote(*map(readable, tensors))[-count:]

    return call


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except RemoteFailure as error:
        if lack := _LACKS.search(error.log):
            if lack["operator"]:
                raise Skipped(
                    f"ExecuTorch has no portable kernel for {lack['operator']}"
                ) from error
            if lack["layout"]:
                raise Skipped(f"a kernel refuses the memory layout: {lack['layout']}") from error
            raise Skipped(f"ExecuTorch refuses the program: {lack['refusal']}") from error
        if failed := re.search(r".*(?:Check failed|assert failed).*", error.log):
            raise Failed(f"{error}; {failed[0]}") from error
        raise


def load(buffer: bytes) -> Callable[..., Sequence[Tensor]]:
    import executorch.kernels.quantized  # noqa: F401 (registers the int8 kernels)
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(buffer)
    # The method reads the program's memory without owning it, so the closure holds the program.
    program.load_method("forward")
    return lambda *tensors: program.load_method("forward").execute(tensors)


def prepare_with(compile_: Compile, fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    """What the three ExecuTorch backends share."""
    require("executorch", install=INSTALL)

    @quiet()
    def build(module: nn.Module, tensors: Tensors) -> Callable[..., Sequence[Tensor]]:
        return compile_(module, tuple(map(readable, tensors)))

    return specialize(build, fn, inputs)


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    return prepare_with(lambda module, tensors: deploy(lower(capture(module, tensors))), fn, inputs)
