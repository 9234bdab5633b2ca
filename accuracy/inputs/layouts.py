"""The same values in other memory layouts and sizes, with NaN in the memory around them.

>>> view = LAYOUTS["sliced"](torch.ones(2, 3))
>>> view.stride(), view.as_strided([4], [1]).tolist()
((6, 2), [1.0, nan, 1.0, nan])
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy.inputs.values import Variant

#: Elements past the end of a view: more than an unrolled loop of the widest vectors reads.
_MARGIN = 512
#: One short of a vector, or one over, for widths from 4 to 64; and one that is neither.
SIZES = (7, 17, 63, 125)
_SHAPES_OF_125 = {1: (125,), 2: (5, 25), 3: (5, 5, 5)}
_SMALL = 2**16


def embedded(
    tensor: Tensor, strides: Sequence[int] | None = None, offset: int = 0, fill: float = math.nan
) -> Tensor:
    """A copy with these strides, contiguous by default, inside a larger buffer of `fill`.

    Integers and booleans are surrounded by their own first element: a stray index stays in range.
    """
    if strides is None:
        strides = torch.empty(tensor.shape, device="meta").stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    floating = tensor.is_floating_point() or tensor.is_complex()
    packed = tensor.dtype == torch.float4_e2m1fn_x2
    filler = torch.tensor(fill).to(tensor) if floating and not packed else tensor.flatten()[0]
    memory = filler.detach().expand(offset + span + _MARGIN).contiguous()
    return memory.as_strided(tensor.shape, tuple(strides), offset).copy_(tensor.detach())


def _in_order(tensor: Tensor, order: Sequence[int]) -> Tensor | None:
    """Dense, with the dimensions stored in this order, or None if that is contiguous anyway."""
    like = torch.empty_permuted(tensor.shape, list(order), device="meta")
    return None if like.is_contiguous() else embedded(tensor, like.stride())


def _transposed(tensor: Tensor) -> Tensor | None:
    return _in_order(tensor, range(tensor.ndim - 1, -1, -1))


def _channels_last(tensor: Tensor) -> Tensor | None:
    return _in_order(tensor, [0, *range(2, tensor.ndim), 1]) if tensor.ndim in (4, 5) else None


def _sliced(tensor: Tensor) -> Tensor | None:
    dense = torch.empty(tensor.shape, device="meta").stride()
    return embedded(tensor, [2 * stride for stride in dense]) if tensor.numel() > 1 else None


def _expanded(tensor: Tensor) -> Tensor | None:
    """The first slice repeated with a stride of 0. This alone changes the values."""
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
    return None if dim is None else embedded(tensor.narrow(dim, 0, 1)).expand(tensor.shape)


def can_lay_out(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel() > 0


def _guarded(variant: Variant) -> Variant:
    return lambda tensor: variant(tensor) if can_lay_out(tensor) else None


LAYOUTS: dict[str, Variant] = {
    "transposed": _guarded(_transposed),
    "sliced": _guarded(_sliced),
    "expanded": _guarded(_expanded),
    "channels_last": _guarded(_channels_last),
    "unaligned offset": _guarded(lambda tensor: embedded(tensor, offset=1)),
    "nan past the end": _guarded(embedded),
    "inf past the end": _guarded(lambda tensor: embedded(tensor, fill=math.inf)),  # for a maximum
}


def like(values: Tensor, model: Tensor) -> Tensor:
    """The values, with their dimensions stored in the order of another tensor's."""
    order = model.dim_order() if 0 not in model.stride() else range(model.ndim)
    options: dict[str, Any] = {"dtype": values.dtype, "device": values.device}
    return torch.empty_permuted(values.shape, list(order), **options).copy_(values.detach())


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The values cut or repeated along each dimension, so that indices and masks stay valid."""
    if not can_lay_out(tensor):
        return tensor
    # By copying alone, since each way of indexing lacks some dtype.
    times = [-(-new // old) for new, old in zip(shape, tensor.shape, strict=True)]
    start = tuple(map(slice, shape))
    return embedded(tensor.detach()[start].repeat(times)[start])


Shapes = tuple[tuple[int, ...], ...]


def with_dimension(shapes: Shapes, size: int) -> Iterator[Shapes]:
    """Ways to give one dimension of the largest input this size, the innermost first.

    Only the function knows which dimensions must agree, so the caller tries each until it runs.
    """
    for axis in reversed(range(len(_largest(shapes)))):
        yield from _matching(shapes, {axis: size})


def with_125_elements(shapes: Shapes) -> Iterator[Shapes]:
    """Ways to give the largest input 125 elements and keep its number of dimensions."""
    rank = len(_largest(shapes))
    if rank:
        shape = (1,) * (rank - 3) + _SHAPES_OF_125[min(rank, 3)]
        yield from _matching(shapes, dict(enumerate(shape)))


def _largest(shapes: Shapes) -> tuple[int, ...]:
    return max(shapes, key=math.prod, default=())


def _matching(shapes: Shapes, sizes: dict[int, int]) -> Iterator[Shapes]:
    """The largest input resized, with the others following it in each way that is usual."""
    lead = _largest(shapes)

    def aligned(shape: tuple[int, ...], shift: int) -> tuple[int, ...]:
        return tuple(
            sizes[axis] if axis in sizes and size == lead[axis] else size
            for axis, size in enumerate(shape, shift)
        )

    by_size = {lead[axis]: size for axis, size in sizes.items()}
    ways = (
        tuple(aligned(shape, len(lead) - len(shape)) for shape in shapes),  # as in broadcasting
        tuple(aligned(shape, 0) for shape in shapes),  # a shared batch
        tuple(tuple(by_size.get(size, size) for size in shape) for shape in shapes),  # a product
        tuple(aligned(shape, 0) if shape == lead else shape for shape in shapes),
    )
    limit = max(_SMALL, 4 * sum(map(math.prod, shapes)))
    yield from (way for way in dict.fromkeys(ways) if sum(map(math.prod, way)) <= limit)
