"""A recorded program as a list of calls on a `FusionDefinition`. This needs no GPU.

PyTorch's decompositions break each step into primitives whose casts and broadcasts are explicit,
as nvFuser wants them: half inputs are widened to float32 and the results narrowed again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from accuracy.backends.prepared import Skipped
from accuracy.floats.dtypes import is_narrow
from accuracy.internals import decomposition_table
from accuracy.oracle.program import Program


@dataclass(frozen=True)
class FusionValue:
    """An input of the fusion or the result of a call, numbered in that order."""

    place: int


@dataclass(frozen=True)
class FusionCall:
    """`fd.ops.<name>(*args, **kwargs)`, or `fd.define_scalar`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Fusion:
    calls: tuple[FusionCall, ...]
    outputs: tuple[FusionValue, ...]


@dataclass(frozen=True)
class _Operand:
    value: FusionValue
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Builder:
    """Collects calls. `result` is a tensor like the one that the current operator returns."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.calls: list[FusionCall] = []
        self.result = torch.empty(0)

    def emit(self, name: str, *args: Any, **kwargs: Any) -> FusionValue:
        plain = tuple(arg.value if isinstance(arg, _Operand) else arg for arg in args)
        self.calls.append(FusionCall(name, plain, kwargs))
        return FusionValue(self.inputs + len(self.calls) - 1)

    def scalar(self, number: Any) -> FusionValue:
        kinds = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}
        return self.emit("define_scalar", number, dtype=kinds[type(number)])

    def widened(self, operand: Any) -> FusionValue:
        if not isinstance(operand, _Operand):
            return self.scalar(operand)
        if is_narrow(operand.dtype):
            return self.emit("cast", operand, dtype=torch.float32)
        return operand.value

    def narrowed(self, value: FusionValue) -> FusionValue:
        return self.emit("cast", value, dtype=self.result.dtype)


Lowering = Callable[..., FusionValue]


def _elementwise(name: str) -> Lowering:
    return lambda b, *operands: b.narrowed(b.emit(name, *map(b.widened, operands)))


def _reduction(name: str) -> Lowering:
    def lower(b: _Builder, x: _Operand, dims: Sequence[int], **_: Any) -> FusionValue:
        # To nvFuser an empty list of dimensions means all of them.
        return b.narrowed(b.emit(name, b.widened(x), list(dims)) if dims else x.value)

    return lower


def _extreme(name: str) -> Lowering:
    def lower(b: _Builder, x: _Operand, *options: Any) -> FusionValue:
        if options:
            raise Skipped(f"there is no lowering to nvFuser for aten.{name} with indices")
        return _reduction(name)(b, x, range(len(x.shape)))

    return lower


def _variance(
    b: _Builder, x: _Operand, dims: Sequence[int], correction: Any = 1, **_: Any
) -> FusionValue:
    correction = 1 if correction is None else correction
    if correction != int(correction) or not dims:
        raise Skipped("nvFuser's variance needs a whole correction and a dimension to reduce")
    return b.narrowed(b.emit("var", b.widened(x), dims=list(dims), correction=int(correction)))


def _broadcast(b: _Builder, x: _Operand, shape: Sequence[int], dims: Sequence[int]) -> FusionValue:
    if not shape:
        return x.value
    return b.emit("broadcast_in_dim", x, shape=list(shape), broadcast_dims=list(dims))


def _reshape(b: _Builder, x: _Operand, *_: Any) -> FusionValue:
    shape = list(b.result.shape)
    if not x.shape:
        return _broadcast(b, x, shape, [])
    if not shape:
        return b.emit("squeeze", x, dims=list(range(len(x.shape))))
    return b.emit("reshape", x, new_shape=shape)


def _slice(
    b: _Builder, x: _Operand, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> FusionValue:
    if step != 1:
        raise Skipped("nvFuser has no aten.slice with a step")
    starts, ends = [0] * len(x.shape), list(x.shape)
    starts[dim], ends[dim], _ = slice(start, end).indices(x.shape[dim])
    return b.emit("slice", x, start_indices=starts, end_indices=ends, strides=[1] * len(starts))


def _select(b: _Builder, x: _Operand, dim: int, index: int) -> FusionValue:
    index %= x.shape[dim]
    return b.emit("squeeze", _slice(b, x, dim, index, index + 1), dims=[dim % len(x.shape)])


def _full(b: _Builder, number: Any) -> FusionValue:
    shape = list(b.result.shape)
    return b.emit("full", shape=shape, fill_value=b.scalar(number), dtype=b.result.dtype)


def _same(b: _Builder, x: _Operand, *_: Any, **__: Any) -> FusionValue:
    return x.value


def _cast(b: _Builder, x: _Operand, *_: Any, **__: Any) -> FusionValue:
    return b.narrowed(x.value)


def _table(prefix: str, names: str, lowering: Callable[[str], Lowering]) -> dict[str, Lowering]:
    return {f"{prefix}.{name}": lowering(name) for name in names.split()}


_PRIMITIVES = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isfinite lgamma
    log log10 log1p log2 neg reciprocal round rsqrt sign signbit sin sinh sqrt tan tanh trunc
    add sub mul div pow atan2 fmod remainder nextafter maximum minimum eq ne lt le gt ge where
    bitwise_and bitwise_or bitwise_xor bitwise_not
"""
_LOWERINGS: dict[str, Lowering] = {
    **_table("prims", _PRIMITIVES, _elementwise),
    # nvFuser's own versions of these are what a user of it would get.
    **_table("aten", "sigmoid silu relu isnan isinf", _elementwise),
    "prims.erf_inv": _elementwise("erfinv"),
    **_table("prims", "sum prod", _reduction),
    "prims.amax": _reduction("max"),
    "prims.amin": _reduction("min"),
    "aten.max": _extreme("max"),
    "aten.min": _extreme("min"),
    "prims.var": _variance,
    "prims.convert_element_type": _cast,
    "aten._to_copy": _cast,
    "prims.broadcast_in_dim": _broadcast,
    "prims.transpose": lambda b, x, dims: (
        b.emit("permute", x, dims=list(dims)) if dims else x.value
    ),
    **_table("aten", "view _unsafe_view squeeze unsqueeze", lambda _: _reshape),
    **_table("prims", "reshape squeeze split_dim collapse collapse_view", lambda _: _reshape),
    **_table("aten", "clone alias detach lift_fresh_copy", lambda _: _same),
    **_table("prims", "clone view_of", lambda _: _same),
    "aten.slice": _slice,
    "aten.select": _select,
    "aten.cat": lambda b, xs, dim=0: b.emit("cat", [x.value for x in xs], dim=dim % b.result.ndim),
    **_table("aten", "full full_like", lambda _: lambda b, like, number, **_: _full(b, number)),
    **_table("aten", "zeros zeros_like", lambda _: lambda b, like, **_: _full(b, 0)),
    **_table("aten", "empty empty_permuted", lambda _: lambda b, *_, **__: _full(b, 0)),
    **_table("aten", "ones ones_like", lambda _: lambda b, like, **_: _full(b, 1)),
    **dict.fromkeys(("aten.scalar_tensor", "prims.scalar_tensor"), lambda b, x, **_: _full(b, x)),
    "prims.iota": lambda b, length, start, step, **_: b.emit(
        "iota", b.scalar(length), b.scalar(start), b.scalar(step), dtype=b.result.dtype
    ),
}
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.int32, torch.int64, torch.bool),
}


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """PyTorch's own decomposition uses `as_strided`, which nvFuser lacks."""
    return [x.narrow(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


def _name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op))


def lower(program: Program) -> tuple[Fusion, list[Tensor]]:
    """The fusion, and the constants that follow the program's inputs as its arguments."""
    inputs = [program.leaves[ref].detach() for ref in program.inputs]
    table: dict[Any, Any] = {
        op: rule for op, rule in decomposition_table.items() if _name(op) not in _LOWERINGS
    }
    table[torch.ops.aten.split_with_sizes.default] = _split_with_sizes
    # A step that was recorded whole may work in place inside.
    pure = torch.func.functionalize(make_fx(lambda *tensors: program.replay(tensors))(*inputs))
    traced = make_fx(make_fx(pure)(*inputs), decomposition_table=table)(*inputs)
    graph = traced.graph
    graph.eliminate_dead_code()
    attributes = graph.find_nodes(op="get_attr")
    constants = [attrgetter(node.target)(traced).detach() for node in attributes]
    arguments = [*graph.find_nodes(op="placeholder"), *attributes]

    builder = _Builder(len(arguments))
    operands: dict[fx.Node, Any] = {}

    def define(node: fx.Node, value: FusionValue, like: Tensor) -> None:
        if like.dtype not in _DTYPES or not like.numel():
            raise Skipped(f"nvFuser is not given {like.dtype if like.numel() else 'empty'} tensors")
        operands[node] = _Operand(value, tuple(like.shape), like.dtype)

    for place, (node, tensor) in enumerate(zip(arguments, [*inputs, *constants], strict=True)):
        define(node, FusionValue(place), tensor)
    steps = [node for node in graph.nodes if node.op == "call_function"]
    missing = {_name(node.target) for node in steps if node.target is not getitem} - set(_LOWERINGS)
    if missing:
        raise Skipped(f"there is no lowering to nvFuser for {', '.join(sorted(missing))}")
    for node in steps:
        builder.result = node.meta["val"]
        args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
        define(node, _LOWERINGS[_name(node.target)](builder, *args, **kwargs), builder.result)
    if not builder.calls:
        raise Skipped("the function leaves nvFuser nothing to compute")
    # A copy makes each output a tensor of its own, even one that is an input or is returned twice.
    returned: Any = graph.output_node().args[0]
    outputs = tuple(builder.emit("set", operands[node]) for node in returned)
    return Fusion(tuple(builder.calls), outputs), constants
