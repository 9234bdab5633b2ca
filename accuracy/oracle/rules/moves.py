"""Operators that only move data, which mean whatever they do to a tensor of labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import collect, substitute
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import (
    along,
    expanded,
    indexed,
    labelled,
    padded,
    permuted,
    reshaped,
    selected,
    sliced,
    triangular,
    with_margins,
)
from accuracy.oracle.rules.table import aten, existing, pointwise, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Discrete, Value

#: Operators that move their first argument, by how they can be cut.
_OF_FIRST = {
    permuted: "permute permute_copy transpose transpose_copy t t_copy",
    expanded: "expand expand_copy",
    sliced: "slice slice_copy",
    selected: "select select_copy",
    triangular: "tril triu",
    padded: "slice_backward select_backward",
    along: "flip roll cat stack slice_scatter select_scatter",
    with_margins: """
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d
    """,
    None: """
        narrow_copy diagonal diagonal_copy unfold unfold_copy rot90 repeat diag_embed block_diag
        _chunk_cat pixel_shuffle pixel_unshuffle channel_shuffle masked_select diagonal_backward
        masked_scatter_backward diagonal_scatter masked_scatter
    """,
}
_RESHAPES = {
    reshaped: "reshape view _unsafe_view view_copy squeeze squeeze_copy unsqueeze unsqueeze_copy"
}
_LOOKUPS = {
    along: "gather",
    labelled("weight: _ d, indices: ... -> ... d"): "embedding",
    indexed: "index_select",
    None: "index _unsafe_index take",
}
_SPLITS = {
    along: """
        split split_copy unsafe_split split_with_sizes split_with_sizes_copy
        unsafe_split_with_sizes
    """,
    selected: "unbind unbind_copy",
}
#: Operators that write a second tensor into a first, and the position of the second.
_WRITES = {
    aten.slice_scatter: 1,
    aten.select_scatter: 1,
    aten.diagonal_scatter: 1,
    aten.masked_scatter: 2,
}


def _mover(math: Math, args: Any, kwargs: Any, data: Sequence[int]) -> tuple[Any, list[Value]]:
    """The step's operator as a function of its data alone, and that data."""
    op = math.step.op
    lifted = [
        substitute(x, Discrete, math.lift) if place in data else x for place, x in enumerate(args)
    ]
    fixed = substitute((lifted, kwargs), Discrete, Discrete.decided)

    def run(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        plain_args, plain_kwargs = substitute(fixed, Value, lambda _: next(remaining))
        return op(*plain_args, **plain_kwargs)

    return run, collect(fixed, Value)


def move(math: Math, *args: Any, **kwargs: Any) -> Value:
    mover, data = _mover(math, args, kwargs, (0, _WRITES.get(math.step.op.overloadpacket, 0)))
    return math.move(mover, *data)


def split(math: Math, *args: Any, **kwargs: Any) -> list[Value]:
    mover, (x,) = _mover(math, args, kwargs, (0,))
    return [x.move(lambda t, piece=piece: mover(t)[piece]) for piece in math.step.slots]  # type: ignore[misc]


def _register(table: Mapping[Any, str], meaning: Callable[..., Any], traits: Trait) -> None:
    for axes, names in table.items():
        rule(*existing(aten, *names.split()), traits=traits, verbatim=True, axes=axes)(meaning)


_register(_OF_FIRST, move, Trait.MOVES)
_register(_RESHAPES, move, Trait.MOVES | Trait.RESHAPES)
_register(_LOOKUPS, move, Trait.MOVES | Trait.LOOKS_UP)
_register(_SPLITS, split, Trait.MOVES)


@pointwise(
    aten.clone,
    aten.detach,
    aten.detach_copy,
    aten.alias,
    aten.alias_copy,
    aten.lift_fresh_copy,
    traits=Trait.MOVES | Trait.RESHAPES,
)
def identity(math: Math, x: Value) -> Value:
    return x


def origins(forward: Callable[[Tensor], Tensor], shape: Sequence[int]) -> Tensor:
    """Where each result of a move comes from, counting from 1; 0 for fill. For float-only ones."""
    labels = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64)
    return forward(labels.reshape(tuple(shape))).long()


def take_from(x: Value, origin: Tensor) -> Value:
    return x.move(lambda t: torch.nn.functional.pad(t.reshape(-1), (1, 0))[origin])


def adjoint(math: Math, gradient: Value, origin: Tensor, shape: Sequence[int]) -> Value:
    """The gradient of a move: each element sums the gradients of its copies."""
    used = origin.reshape(-1).nonzero()[:, 0]
    sums = math.index_sum(
        gradient.reshape(-1)[used], origin.reshape(-1)[used] - 1, torch.Size(shape).numel()
    )
    return sums.reshape(*shape)


@rule(aten.im2col, traits=Trait.MOVES)
def im2col(math: Math, x: Value, *geometry: Any) -> Value:
    return take_from(x, origins(lambda t: aten.im2col(t, *geometry), x.shape))


@rule(aten.col2im)
def col2im(math: Math, columns: Value, size: list[int], *geometry: Any) -> Value:
    shape = math.step.outputs[0].shape
    return adjoint(math, columns, origins(lambda t: aten.im2col(t, *geometry), shape), shape)


@rule(aten.unfold_backward)
def unfold_backward(math: Math, gradient: Value, shape: list[int], *window: int) -> Value:
    return adjoint(math, gradient, origins(lambda t: t.unfold(*window), shape), shape)


@rule(
    *(
        getattr(aten, f"{kind}_pad{n}d_backward")
        for kind in ("reflection", "replication")
        for n in (1, 2, 3)
    )
)
def pad_backward(math: Math, gradient: Value, x: Value, padding: list[int]) -> Value:
    forward = getattr(aten, math.step.op.overloadpacket.__name__.removesuffix("_backward"))
    return adjoint(math, gradient, origins(lambda t: forward(t, padding), x.shape), x.shape)


def _strided(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


@rule(aten.as_strided_copy, traits=Trait.MOVES)
def as_strided_copy(
    math: Math, x: Value, size: list[int], stride: list[int], offset: int | None
) -> Value:
    if not torch.empty_strided(
        x.shape, math.step.operands[0].strides, device="meta"
    ).is_contiguous():
        raise math.no_value(
            "reads memory by strides, which is defined here for contiguous tensors only"
        )
    return x.move(
        lambda t: t.clone(memory_format=torch.contiguous_format).as_strided(size, stride, offset)
    )


@rule(aten.as_strided_scatter, traits=Trait.MOVES)
def as_strided_scatter(math: Math, x: Value, source: Value, *view: Any) -> Value:
    strides = math.step.outputs[0].strides
    return math.move(
        lambda t, s: aten.as_strided_scatter(_strided(t, strides), s, *view), x, source
    )


@rule(aten.constant_pad_nd, traits=Trait.MOVES, axes=with_margins)
def constant_pad(math: Math, x: Value, padding: list[int], fill: Value) -> Value:
    def pad(t: Tensor, value: Tensor) -> Tensor:
        inside = aten.constant_pad_nd(torch.ones_like(t, dtype=torch.bool), padding)
        return aten.constant_pad_nd(t, padding).where(inside, value)

    return math.move(pad, x, fill)


@rule(aten.index_fill, traits=Trait.MOVES)
def index_fill(math: Math, x: Value, dim: int, index: Tensor, fill: Value) -> Value:
    return math.where(torch.zeros(x.shape, dtype=torch.bool).index_fill(dim, index, True), fill, x)


@pointwise(aten.where.self, traits=Trait.SELECTS, integers=True)
def where(math: Math, condition: Discrete, a: Any, b: Any) -> Value | Discrete:
    """A doubt about an integer that is not chosen is no doubt about the result."""
    if not (isinstance(a, Discrete) and isinstance(b, Discrete)):
        return math.where(condition, math.lift(a), math.lift(b))
    chosen = torch.where(condition.tensor, a.tensor, b.tensor)
    if all(x.unsure is None for x in (condition, a, b)):
        return Discrete(chosen)
    return Discrete(chosen, condition.doubt | torch.where(condition.tensor, a.doubt, b.doubt))


@pointwise(aten.masked_fill, traits=Trait.SELECTS)
def masked_fill(math: Math, x: Value, mask: Discrete, fill: Value) -> Value:
    return math.where(mask, fill, x)


@rule(aten.view_as_real, aten.view_as_real_copy, traits=Trait.MOVES)
def view_as_real(math: Math, z: Value) -> Value:
    return math.stack([z.real, z.imag], -1)


@rule(aten.view_as_complex, aten.view_as_complex_copy, traits=Trait.MOVES)
def view_as_complex(math: Math, x: Value) -> Value:
    return Complex(x[..., 0], x[..., 1])
