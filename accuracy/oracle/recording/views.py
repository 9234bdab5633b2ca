"""Where a tensor lies in its storage, and the ordinary moves that lead from one view to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import Ref

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie in its storage, and how they are read."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, x: Tensor) -> View:
        return cls(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())

    def like(self, device: torch.device) -> Ref:
        return Ref(self.shape, self.dtype, device, self.strides)

    def positions(self, size: int, device: torch.device) -> Tensor:
        """The storage index of each element, or of both parts of a complex one."""
        if not self.dtype.is_complex:
            return torch.arange(size, device=device).as_strided(
                self.shape, self.strides, self.offset
            )
        strides = (*(2 * stride for stride in self.strides), 1)
        return torch.arange(size, device=device).as_strided(
            (*self.shape, 2), strides, 2 * self.offset
        )

    @property
    def axes(self) -> list[int]:
        """The dimensions longer than one, from the largest stride to the smallest."""
        long = (dim for dim, size in enumerate(self.shape) if size > 1)
        return sorted(long, key=lambda dim: -self.strides[dim])

    def reach(self, dims: Sequence[int]) -> int:
        """How far the last element along these dimensions lies from the first."""
        return sum((self.shape[dim] - 1) * self.strides[dim] for dim in dims)

    def laid_out(self, pairs: Sequence[tuple[int, int]]) -> View:
        """The same start, with these sizes and strides."""
        shape, strides = zip(*pairs, strict=True) if pairs else ((), ())
        return replace(self, shape=torch.Size(shape), strides=tuple(strides))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Move:
    """A `permute`, `reshape`, `slice` or `expand`: its other arguments, and the view it gives."""

    op: Any
    args: tuple[Any, ...]
    result: View


def are_apart(a: View, b: View) -> bool:
    """Whether two views provably share no byte, as two heads of one packed tensor do."""
    if not (a.shape.numel() and b.shape.numel()):
        return True

    def band(view: View, period: int) -> tuple[int, int]:
        """The bytes that it may touch in each period, or in all the storage for a period of 0."""
        size = view.dtype.itemsize
        inner = [dim for dim in view.axes if not period or view.strides[dim] * size % period]
        start = view.offset * size % period if period else view.offset * size
        return start, start + (view.reach(inner) + 1) * size

    for period in {0, *(x.strides[dim] * x.dtype.itemsize for x in (a, b) for dim in x.axes)}:
        first, second = sorted((band(a, period), band(b, period)))
        if first[1] <= second[0] and (not period or second[1] <= first[0] + period):
            return True
    return False


def route(whole: View, part: View) -> list[Move] | None:
    """The moves that give `part` from `whole`; None if no such moves are found."""
    if whole == part:
        return []
    axes = whole.axes
    repeats = any(whole.strides[dim] <= whole.reach(axes[k + 1 :]) for k, dim in enumerate(axes))
    alike = replace(whole, shape=part.shape, strides=part.strides, offset=part.offset) == part
    if repeats or not (alike and whole.shape.numel() and part.shape.numel()):
        return None
    single = part.laid_out([(size if stride else 1, stride) for size, stride in part.pairs])
    for path in (_Path(whole), _Path(whole).merged()):
        if path.narrow(single):
            if single != part:
                path.add(aten.expand.default, part, list(part.shape))
            return path.moves
    return None


class _Path:
    """Moves so far, and the view that they have led to."""

    def __init__(self, start: View) -> None:
        self.start = start
        self.moves: list[Move] = []

    @property
    def view(self) -> View:
        return self.moves[-1].result if self.moves else self.start

    def add(self, op: Any, result: View, *args: Any) -> None:
        self.moves.append(Move(op, args, result))

    def reshape(self, result: View) -> None:
        if self.moves and self.moves[-1].op is aten.reshape.default:
            self.moves.pop()
        if result.shape != self.view.shape:
            self.add(aten.reshape.default, result, list(result.shape))

    def order(self, dims: list[int]) -> None:
        """Put these dimensions in this order, in the places that they take now."""
        if dims != sorted(dims):
            view, remaining = self.view, iter(dims)
            order = [next(remaining) if dim in dims else dim for dim in range(len(view.shape))]
            self.add(aten.permute.default, view.laid_out([view.pairs[k] for k in order]), order)

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> None:
        view, pairs = self.view, self.view.pairs
        if count != view.shape[dim]:
            pairs[dim] = count, view.strides[dim] * step
            result = replace(view.laid_out(pairs), offset=view.offset + start * view.strides[dim])
            self.add(aten.slice.Tensor, result, dim, start, start + (count - 1) * step + 1, step)

    def merged(self) -> _Path:
        """In memory's order, with as few dimensions as can be."""
        self.order(self.view.axes)
        pairs: list[tuple[int, int]] = []
        for size, stride in (self.view.pairs[dim] for dim in self.view.axes):
            if pairs and pairs[-1][1] == size * stride:
                size *= pairs.pop()[0]
            pairs.append((size, stride))
        self.reshape(self.view.laid_out(pairs))
        return self

    def narrow(self, part: View) -> bool:
        """Go on to `part`, splitting each dimension along which several of its own run."""
        view, rest, waiting = self.view, part.offset - self.view.offset, part.axes
        cuts: list[tuple[int, int, int, int]] = []
        sources = {}
        for axis in view.axes:
            size, stride = view.pairs[axis]
            start, rest = divmod(rest, stride)
            dims = [dim for dim in waiting if part.strides[dim] >= stride]
            waiting = waiting[len(dims) :]
            fits = 0 <= start < size - part.reach(dims) // stride
            if not fits or any(part.strides[dim] % stride for dim in dims):
                return False
            count, step = (part.shape[dims[0]], part.strides[dims[0]] // stride) if dims else (1, 1)
            if len(dims) > 1:
                inner = part.reach(dims[1:]) // stride
                return self._split(axis, start, count, step, inner) and self.narrow(part)
            cuts.append((axis, start, count, step))
            sources.update(dict.fromkeys(dims, axis))
        if rest or waiting:
            return False
        for cut in cuts:
            self.slice(*cut)
        self.order([sources[dim] for dim in sorted(sources)])
        self.reshape(part)
        return True

    def _split(self, axis: int, start: int, count: int, step: int, inner: int) -> bool:
        """Make rows of `step` elements, so that no run of `inner` further ones crosses a row."""
        size = self.view.shape[axis]
        if inner >= step:
            return False
        if size % step or start % step + inner >= step:
            if size < count * step:
                return False
            self.slice(axis, min(start, size - count * step), count * step)
        pairs = self.view.pairs
        size, stride = pairs[axis]
        pairs[axis : axis + 1] = (size // step, stride * step), (step, stride)
        self.reshape(self.view.laid_out(pairs))
        return True
