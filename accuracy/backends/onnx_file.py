"""A `.onnx` file, run by ONNX Runtime in the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accuracy.backends.builtin.onnxruntime import INSTALL, load
from accuracy.backends.model_files import (
    FileInput,
    damaged,
    fed,
    input_names,
    quantized,
    require_own_weights,
)
from accuracy.backends.prepared import Failed, Prepared, Skipped, require
from accuracy.backends.worker import Remote, RemoteFailure
from accuracy.errors import describe
from accuracy.floats.numerics import STANDARD, Numerics

_KIND = "ONNX model"
_FOUR_BITS = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_DYNAMIC = ("DynamicQuantize", "DequantizeLinear", "MatMulInteger", "ConvInteger", "QAttention")


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...], path: Path) -> Prepared:
    require("onnxruntime", "onnx", install=INSTALL)
    import onnx

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception as error:  # protobuf's own, of several kinds
        raise damaged(path, _KIND, describe(error)) from None
    if not graph.output:
        raise damaged(path, _KIND, "it has no outputs")
    stored = {x.name for x in graph.initializer}
    slots = [_slot(path, entry) for entry in graph.input if entry.name not in stored]
    outputs, names = [entry.name for entry in graph.output], input_names(fn, inputs)
    files = [path, *_weight_files(path, graph)]
    try:
        remote = Remote(load, str(path.absolute()), [slot.name for slot in slots])
    except RemoteFailure as error:
        raise damaged(path, f"{_KIND} that this ONNX Runtime reads", str(error)) from None

    def call(*inputs: Any) -> dict[str, Tensor]:
        tensors = (x.contiguous() for x in fed(path, slots, names, inputs))
        return dict(zip(outputs, remote(*tensors), strict=True))

    require_own_weights(files, fn, inputs, call(*inputs))
    return Prepared(call, _numerics(graph))


def _slot(path: Path, entry: Any) -> FileInput:
    import onnx

    tensor = entry.type.tensor_type
    name = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise Skipped(f"{path} takes {entry.name}, which is no tensor of a dtype that torch has")
    sizes = (x.dim_value if x.dim_value > 0 else None for x in tensor.shape.dim)
    return FileInput(entry.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _weight_files(path: Path, graph: Any) -> Iterator[Path]:
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    for name in sorted({entry.value for entry in entries if entry.key == "location"}):
        file = path.parent / name
        if not (file.is_file() and file.stat().st_size):
            raise Failed(f"{path} keeps its weights in {name}, which is not beside it; copy both")
        yield file


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _numerics(graph: Any) -> Numerics:
    import onnx

    kinds = {node.op_type for node in _nodes(graph)}
    types = {onnx.TensorProto.DataType.Name(x.data_type) for x in graph.initializer}
    static = any(kind == "QuantizeLinear" or kind.startswith("QLinear") for kind in kinds)
    if kinds & _FOUR_BITS or types & {"INT4", "UINT4"}:
        return quantized(static, 4)
    return (
        quantized(static, 8) if static or any(x.startswith(_DYNAMIC) for x in kinds) else STANDARD
    )
