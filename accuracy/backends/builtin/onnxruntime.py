"""ONNX Runtime on the CPU. The program is exported here and runs in the worker."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.backends.builtin.export import capture
from accuracy.backends.flat import Tensors, specialize
from accuracy.backends.prepared import Failed, Prepared, Skipped, require, root_cause
from accuracy.backends.quiet import quiet
from accuracy.backends.worker import Remote
from accuracy.errors import describe

DEVICE = "cpu"
INSTALL = "pip install 'torch-accuracy[onnx]'"
_BFLOAT16 = 16  # onnx.TensorProto.BFLOAT16
_NO_KERNEL = re.compile(r"NOT_IMPLEMENTED : (.*)|(Type '\S+' of input parameter .* is invalid)")


@quiet()
def _compile(module: nn.Module, tensors: Tensors) -> Callable[..., Sequence[Tensor]]:
    program = capture(module, tensors)
    signature = program.graph_signature
    values = (node.meta.get("val") for node in program.graph.output_node().all_input_nodes)
    if any(isinstance(t, Tensor) and t.is_complex() for t in (*tensors, *values)):
        raise Skipped("ONNX Runtime takes and returns no complex tensors")
    names = [f"input{place}" for place in range(len(tensors))]
    try:
        exported = torch.onnx.export(program, input_names=names, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        # The exporter wraps the real error in several layers of advice.
        cause = root_cause(error)
        if missing := re.search(r"No ONNX function found for .*?op='([^']+)'", str(cause)):
            raise Skipped(f"the ONNX exporter has no translation for {missing[1]}") from error
        if isinstance(cause, NotImplementedError):
            raise Skipped(f"the ONNX exporter refuses the program: {describe(cause)}") from error
        raise Failed(f"the ONNX export failed: {describe(cause)}") from error
    assert exported is not None
    remote = Remote(load, exported.model_proto.SerializeToString(), names)
    count = len(signature.user_outputs)
    return lambda *tensors: remote(*(t.detach().contiguous() for t in tensors))[-count:]


def load(model: bytes | str, names: list[str]) -> Callable[..., Sequence[Tensor]]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if lack := _NO_KERNEL.search(str(error)):
            raise Skipped(f"ONNX Runtime has no kernel: {lack[1] or lack[2]}") from error
        raise
    wanted = {entry.name for entry in session.get_inputs()}

    def to_value(tensor: Tensor) -> Any:
        if tensor.dtype != torch.bfloat16:
            return ort.OrtValue.ortvalue_from_numpy(tensor.numpy())
        # NumPy has no bfloat16, so the bits travel as integers.
        bits = tensor.view(torch.uint16).numpy()
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16)

    def to_tensor(value: Any) -> Tensor:
        if value.element_type() != _BFLOAT16:
            return torch.from_numpy(value.numpy().copy())
        tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
        return tensor

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        feed = {name: to_value(t) for name, t in zip(names, tensors, strict=True) if name in wanted}
        return [to_tensor(value) for value in session.run_with_ort_values(None, feed)]

    return call


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    require("onnxruntime", "onnx", "onnxscript", install=INSTALL)
    return specialize(_compile, fn, inputs)
