"""A `.pte` file, run by ExecuTorch in the worker."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accuracy.backends.builtin.executorch import INSTALL, explained, load, readable
from accuracy.backends.model_files import (
    FileInput,
    damaged,
    fed,
    input_names,
    quantized,
    require_own_weights,
)
from accuracy.backends.prepared import Failed, Prepared, Skipped, require
from accuracy.backends.worker import Remote
from accuracy.floats.numerics import STANDARD, Numerics

_KIND = "ExecuTorch program"
#: By the numbers of `c10::ScalarType`.
_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_DTYPES = {k: getattr(torch, name) for k, name in enumerate(_NAMES.split())} | {15: torch.bfloat16}
#: From XNNPACK's schema: the types with static scales, and those of four bits.
_STATIC, _FOUR_BITS = {3, 4}, {8, 10}


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...], path: Path) -> Prepared:
    require("executorch", install=INSTALL)
    data = path.read_bytes()
    if not re.fullmatch(rb"ET\d\d", data[4:8]):
        raise damaged(path, _KIND, "it lacks the header of one")
    try:
        with explained():
            takes = Remote(_inputs_of, data)()
            remote = Remote(load, data)
    except Failed as error:
        raise damaged(path, f"{_KIND} with a method forward", str(error)) from None
    if None in takes or any(code not in _DTYPES for code, _ in takes):
        raise Skipped(f"{path} takes an input that is no plain tensor")
    # Its sizes may be the bounds of dynamic ones, so the runtime is the judge of them.
    exact = [FileInput("", _DTYPES[code], sizes) for code, sizes in takes]
    free = [FileInput("", slot.dtype, (None,) * len(slot.shape or ())) for slot in exact]
    names = input_names(fn, inputs)

    def call(*inputs: Any) -> Sequence[Tensor]:
        try:
            with explained():
                return remote(*map(readable, fed(path, free, names, inputs)))
        except Failed:
            fed(path, exact, names, inputs)
            raise

    require_own_weights([path], fn, inputs, call(*inputs))
    return Prepared(call, _numerics(data))


def _inputs_of(data: bytes) -> Callable[[], list[Any]]:
    from executorch.runtime import Runtime, Verification

    program = Runtime.get().load_program(data, verification=Verification.InternalConsistency)
    meta, found = program.metadata("forward"), list[Any]()
    for place in range(meta.num_inputs()):
        found.append(None)
        with suppress(RuntimeError):
            info = meta.input_tensor_meta(place)
            found[-1] = info.dtype(), tuple(info.sizes())
    return lambda: found


def _numerics(data: bytes) -> Numerics:
    types = set()
    for found in re.finditer(rb"XN0\d", data):
        with suppress(struct.error, TypeError):  # the same bytes, by chance, in a weight
            types |= set(_quantized_types(data, found.start() - 4))
    delegated = bool(types)
    static = bool(types & _STATIC)
    if not delegated and b"quantized_decomposed::quantize_per_tensor" in data:
        static = b"quantized_decomposed::choose_qparams" not in data
    if not (delegated or b"quantized_decomposed::" in data):
        return STANDARD
    return quantized(static, 4 if types & _FOUR_BITS else 8)


def _quantized_types(data: bytes, start: int) -> Iterator[int]:
    """Of the values in an XNNPACK graph. ExecuTorch's own reader would need the program flatc."""
    from flatbuffers.number_types import Int16Flags, Uint8Flags
    from flatbuffers.table import Table

    def inner(table: Table, slot: int) -> Table:
        return Table(data, table.Indirect(table.Pos + table.Offset(slot)))

    graph = Table(data, start + struct.unpack_from("<I", data, start)[0])
    values = graph.Offset(8)  # a table's fields have the slots 4, 6, 8 and so on
    for k in range(graph.VectorLen(values) if values else 0):
        value = Table(data, graph.Indirect(graph.Vector(values) + 4 * k))
        if value.GetSlot(4, 0, Uint8Flags) == 2:  # XNNQuantizedTensorValue
            yield inner(inner(value, 6), 4).GetSlot(4, 0, Int16Flags)
