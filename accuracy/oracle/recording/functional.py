"""ATen's operators with side effects, and the pure ones that stand for them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.internals import OpOverload, schema
from accuracy.oracle.program import collect

aten = torch.ops.aten

UNINITIALISED = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
}
#: Operators that fill a tensor without reading one, and the value or the argument that holds it.
FILLS: dict[Any, float | str] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_, aten.zero), 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), "fill_value"),
    **dict.fromkeys((aten.fill, aten.fill_), "value"),
    **dict.fromkeys((aten.copy, aten.copy_), "src"),
    aten.scalar_tensor: "s",
}
#: In training mode these update their running statistics, though most schemas do not say so.
BATCH_NORMS = {
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._batch_norm_with_update,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
}
BATCH_NORM_UPDATE = aten._native_batch_norm_legit_functional.default
#: A view needs its operand's strides, which a pure program does not promise.
VIEWS = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}


def named_arguments(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return (
        dict(zip((parameter.name for parameter in schema(op).arguments), args, strict=False))
        | kwargs
    )


@functools.cache
def written_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(p.name for p in schema(op).arguments if p.alias_info and p.alias_info.is_write)


def written_tensors(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not written_names(op):
        return []
    named = named_arguments(op, args, kwargs)
    return collect([named.get(name) for name in written_names(op)], Tensor)


@functools.cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes to its first or its `out` arguments."""
    parameters = schema(op).arguments
    name = op.overloadpacket.__name__
    if not all(p.is_out for p in parameters if p.name in written_names(op)):
        if written_names(op) != (parameters[0].name,):
            return None
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [(str(p.type), p.kwarg_only) for p in parameters if not p.is_out]
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        offered = schema(twin).arguments
        same = [(str(p.type), p.kwarg_only) for p in offered[: len(wanted)]] == wanted
        if (
            same
            and all(p.kwarg_only for p in offered[len(wanted) :])
            and not schema(twin).is_mutable
        ):
            return twin
    return None
