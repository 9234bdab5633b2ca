"""Sampling at a grid of coordinates, and its gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.ranking import certain
from accuracy.oracle.rules.resampling import cubic, tent
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Value

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_KEYS = -0.75


def _folded(math: Math, position: Value, size: int, align: bool) -> Value:
    """The signed distance from the nearest image of the input's first edge."""
    low, span = (0.0, size - 1) if align else (-0.5, size)
    shifted = position - low
    return shifted - 2 * span * math.approximate(shifted / (2 * span)).nan_to_num(0, 0, 0).round()


def _into_range(math: Math, position: Value, size: int, padding: int, align: bool) -> Value:
    if padding == _ZEROS:
        return position
    low, span = (0.0, size - 1) if align else (-0.5, size)
    if padding == _REFLECTION and span:
        position = abs(_folded(math, position, size, align))
        position = math.minimum(position, 2 * span - position) + low
    return math.clamp(position, 0.0, size - 1.0)


def _tent_slope(math: Math, offset: Value) -> Value:
    """From the right, as autograd takes it at a whole position."""
    return math.where((offset >= -1) & (offset < 1), math.where(offset < 0, 1.0, -1.0), 0.0)


def _cubic_slope(math: Math, offset: Value) -> Value:
    t = abs(offset)
    near = (3 * (_KEYS + 2) * t - 2 * (_KEYS + 3)) * offset
    far = ((3 * t - 10) * t + 8) * math.copysign(1.0, offset) * _KEYS
    return math.where(t < 1, near, math.where(t < 2, far, 0.0))


@dataclass(frozen=True)
class _Sampler:
    math: Math
    mode: int
    padding: int
    align: bool
    #: Whether the weights' derivatives are wanted too.
    sloped: bool = False

    def neighbours(self, unit: Value, size: int) -> tuple[Value, Value, Value | None]:
        """For a column of coordinates in [−1, 1]: whole positions nearby, weights and slopes."""
        math, align, scale = self.math, self.align, size - 1 if self.align else size
        doubled = math.stored(math.stored(unit + 1) * scale)
        position = free = (doubled if align else math.stored(doubled - 1)) / 2
        if self.mode in (_BILINEAR, _NEAREST):
            position = _into_range(math, position, size, self.padding, align)
        if self.mode == _NEAREST:
            return math.round(position), math.full(position.shape, 1.0), None
        weight, reach = (tent, 1) if self.mode == _BILINEAR else (cubic(_KEYS), 2)
        near = math.approximate(position).nan_to_num(0, 0, 0)
        base, first = near.floor(), 1 - reach
        # Where the floor is in doubt, one more neighbour covers both cases: its weight may be zero.
        below = position < base + 1 if self.sloped else position <= base + 1
        if not certain((position >= base) & below).all():
            base, first = near.round(), -reach
        places = math.lift(base + torch.arange(first, reach + 1))
        offsets, slopes = position - places, None
        if self.sloped and reach > 1:
            slopes = math.stored(_cubic_slope(math, offsets)) * (scale / 2)
        elif self.sloped:
            slopes = _tent_slope(math, offsets) * self._heading(free, position, size) * (scale / 2)
        places = _into_range(math, places, size, self.padding if reach > 1 else _ZEROS, align)
        return places, math.stored(weight(math, offsets)), slopes

    def _heading(self, free: Value, position: Value, size: int) -> Value:
        """The derivative of `_into_range`."""
        math, forward = self.math, self.math.lift(1.0)
        if self.padding == _ZEROS:
            return forward
        if self.padding == _REFLECTION and size > 1:
            folded = _folded(math, free, size, self.align)
            forward = math.where((folded < 0) ^ (abs(folded) > size - self.align), -1.0, 1.0)
        return math.where((position > 0) & (position < size - 1), forward, 0.0)

    def taps(self, spatial: torch.Size, grid: Value) -> tuple[Tensor, Tensor, list[Value]]:
        """For each batch and point: flat places, whether those are in doubt, and their weights.

        The place `spatial.numel()` is outside. The weights' slopes along each axis follow them.
        """
        math, points = self.math, (grid.shape[0], grid.shape[1:-1].numel(), 1)
        index, inside = torch.zeros(points, dtype=torch.int64), torch.tensor(True)
        tables, doubt = [math.full(points, 1.0)], torch.zeros(points, dtype=torch.bool)
        for axis, size in enumerate(spatial):
            positions, shares, slopes = self.neighbours(grid[..., -1 - axis].reshape(*points), size)
            places = math.integer(math.clamp(positions, -1.0, float(size)))
            at, doubt = places.tensor.unsqueeze(-2), doubt | places.doubt.any(-1, keepdim=True)
            index = (index.unsqueeze(-1) * size + at).flatten(-2)
            inside = (inside.unsqueeze(-1) & (at >= 0) & (at < size)).flatten(-2)
            pairs = [(table, shares) for table in tables]
            pairs += [] if slopes is None else [(tables[0], slopes)]
            tables = [(a.unsqueeze(-1) * b.unsqueeze(-2)).reshape(*index.shape) for a, b in pairs]
        return index.where(inside, spatial.numel()), doubt, tables


def _weighted(math: Math, x: Value, index: Tensor, weights: Value) -> Value:
    """For each batch, point and channel, the sum over its neighbours."""

    def corners(t: Tensor) -> Tensor:
        rows = torch.nn.functional.pad(t.flatten(2).mT, (0, 0, 0, 1))
        return rows[torch.arange(len(t))[:, None, None], index]

    values = x.move(corners)
    if not math.isfinite(x).tensor.all():  # a neighbour with no weight does not count
        counts = ~math.equal(weights.unsqueeze(-1), 0)
        values = math.where(math.isfinite(values) | counts, values, 0.0)
    return (math.stored(weights).unsqueeze(-2) @ values).squeeze(-2)


@rule(
    aten.grid_sampler_2d,
    aten.grid_sampler_3d,
    aten._grid_sampler_2d_cpu_fallback,
    aten.cudnn_grid_sampler,
)
def grid_sample(
    math: Math,
    x: Value,
    grid: Value,
    mode: int = _BILINEAR,
    padding: int = _ZEROS,
    align: bool = True,
) -> Value:
    index, doubt, (weights,) = _Sampler(math, mode, padding, align).taps(x.shape[2:], grid)
    total = math.forget(_weighted(math, x, index, weights), doubt if doubt.any() else None)
    return total.mT.reshape(*math.step.outputs[0].shape)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    math: Math, gradient: Value, x: Value, grid: Value, *settings: Any
) -> tuple[Value, Value]:
    mode, padding, align, _ = settings
    sampler = _Sampler(math, mode, padding, align, sloped=math.wants(1))
    index, doubt, (weights, *slopes) = sampler.taps(x.shape[2:], grid)
    (batch, channels), size = x.shape[:2], x.shape[2:].numel()
    flat = gradient.reshape(batch, channels, index.shape[1])
    to_x = to_grid = math.lift(0.0)
    if math.wants(0):
        terms = math.stored(flat.movedim(1, 0).unsqueeze(-1) * math.stored(weights))
        inside = (index < size).flatten().nonzero()[:, 0]
        places = (index + size * torch.arange(batch)[:, None, None]).flatten()[inside]
        terms = terms.reshape(channels, index.numel())[:, inside]
        sums = math.index_sum(terms, places, batch * size).reshape(channels, batch, *x.shape[2:])
        to_x = math.forget(sums.movedim(0, 1), doubt.any() if doubt.any() else None)
    if slopes:
        rates = (math.stored(_weighted(math, x, index, table)) for table in reversed(slopes))
        to_grid = math.stack([math.sum(rate * flat.mT, -1) for rate in rates], -1)
        to_grid = math.forget(to_grid, doubt if doubt.any() else None).reshape(*grid.shape)
    return to_x, to_grid


@rule(aten.affine_grid_generator)
def affine_grid(math: Math, theta: Value, size: list[int], align: bool) -> Value:
    spatial, columns = size[2:], [math.lift(1.0)]
    for axis, length in enumerate(spatial):
        steps = math.lift(2 * torch.arange(length) - (length - 1)) / max(length - align, 1)
        columns.insert(0, math.stored(steps).reshape(-1, *[1] * (len(spatial) - 1 - axis)))
    base = math.stack(columns, -1).reshape(1, -1, len(spatial) + 1)
    return (base @ theta.mT).reshape(*math.step.outputs[0].shape)
