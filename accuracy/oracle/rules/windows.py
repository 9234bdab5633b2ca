"""The index tables of sliding windows, which convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.values import Operand, Value


def each(sizes: Sequence[int], count: int) -> list[int]:
    """ATen lets one size stand for all dimensions."""
    return list(sizes) * count if len(sizes) == 1 else list(sizes)


def sliding(outputs: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> Tensor:
    """Along one dimension, the positions in each window. They may lie outside the input."""
    return torch.arange(outputs)[:, None] * stride - padding + torch.arange(kernel) * dilation


def adaptive(size: int, outputs: int) -> Tensor:
    """Windows that cover the input evenly, filled up with −1."""
    places = torch.arange(outputs)[:, None]
    starts, stops = places * size // outputs, -(-(places + 1) * size // outputs)
    positions = starts + torch.arange(int((stops - starts).max()) if outputs else 1)
    return positions.where(positions < stops, -1)


@dataclass(frozen=True)
class Windows:
    """For each output, a row of flat input positions; `size` stands for outside the input."""

    table: Tensor
    spatial: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, spatial: Sequence[int], axes: Sequence[Tensor]) -> Windows:
        table, inside = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1, dtype=torch.bool)
        for size, axis in zip(spatial, axes, strict=True):
            shape = len(table) * len(axis), table.shape[1] * axis.shape[1]
            table = (table[:, None, :, None] * size + axis[:, None]).reshape(shape)
            inside = (inside[:, None, :, None] & ((axis >= 0) & (axis < size))[:, None]).reshape(
                shape
            )
        return cls(
            table.where(inside, torch.Size(spatial).numel()), tuple(spatial), tuple(map(len, axes))
        )

    @property
    def size(self) -> int:
        return torch.Size(self.spatial).numel()

    def gather(self, math: Math, x: Value, fill: Operand = 0.0) -> Value:
        """From (..., *spatial) to (..., output, position in the window)."""
        leading = x.shape[: x.ndim - len(self.spatial)]

        def read(t: Tensor, outside: Tensor) -> Tensor:
            return torch.cat([t.reshape(*leading, self.size), outside.expand(*leading, 1)], -1)[
                ..., self.table
            ]

        return math.move(read, x, fill)

    def scatter(self, math: Math, terms: Value) -> Value:
        """The adjoint of `gather`: each input position sums the terms of its windows."""
        leading, places = terms.shape[:-2], self.table.reshape(-1)
        inside = (places < self.size).nonzero()[:, 0]
        flat = terms.reshape(*leading, len(places))[..., inside]
        return math.index_sum(flat, places[inside], self.size).reshape(*leading, *self.spatial)
