"""Average and maximum pooling, fixed and adaptive, with their gradients."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Arguments, arguments_of, labelled
from accuracy.oracle.rules.moves import adjoint, take_from
from accuracy.oracle.rules.ranking import rank
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Choice, Discrete, Value
from accuracy.oracle.rules.windows import Windows, adaptive, each, sliding


def _family(pattern: str) -> list[Any]:
    return [getattr(aten, pattern.format(n)) for n in (2, 3)]


def _by_plane(step: Step, arguments: Arguments) -> str:
    plane = "... _ _ _" if "3d" in step.name else "... _ _"
    read = ", ".join(f"{name}: {plane}" for name in ("grad_output", "self", "indices"))
    return f"{read} -> {plane}, {plane}"


def _windows_held(step: Step, shapes: Mapping[Ref, torch.Size]) -> int:
    kernel = each(arguments_of(step).get("kernel_size", [1]), 3 if "3d" in step.name else 2)
    return min(shape.numel() for shape in shapes.values()) * prod(kernel)


pooling = functools.partial(rule, axes=labelled(_by_plane), holds=_windows_held)


def _dimensions(math: Math) -> int:
    return 3 if "3d" in math.step.name else 2


def _axes(math: Math, pooled: Sequence[int], kernel: Any, stride: Any, *rest: Any) -> list[Tensor]:
    count = _dimensions(math)
    settings = (each(sizes, count) for sizes in (kernel, stride or kernel, *rest))
    return [sliding(*axis) for axis in zip(pooled[-count:], *settings, strict=True)]


def _fixed_average(
    math: Math, shape: Sequence[int], pooled: Sequence[int], *settings: Any
) -> tuple[Windows, Tensor | int]:
    kernel, stride, padding, _, count_padding, divisor = settings
    axes = _axes(math, pooled, kernel, stride, padding)
    spatial = shape[-len(axes) :]
    windows = Windows.of(spatial, axes)
    if divisor:
        return windows, divisor
    counted = windows
    if count_padding:  # but not the overhang that ceil_mode allows
        margins = each(padding, len(axes))
        padded = [size + 2 * margin for size, margin in zip(spatial, margins, strict=True)]
        counted = Windows.of(
            padded, [axis + margin for axis, margin in zip(axes, margins, strict=True)]
        )
    return windows, (counted.table < counted.size).sum(-1)


def _adaptive(math: Math, shape: Sequence[int], pooled: Sequence[int]) -> Windows:
    count = _dimensions(math)
    return Windows.of(shape[-count:], list(map(adaptive, shape[-count:], pooled[-count:])))


def _adaptive_average(
    math: Math, shape: Sequence[int], pooled: Sequence[int]
) -> tuple[Windows, Tensor]:
    windows = _adaptive(math, shape, pooled)
    return windows, (windows.table < windows.size).sum(-1)


def _average(math: Math, x: Value, windows: Windows, counts: Tensor | int) -> Value:
    return (math.sum(windows.gather(math, x), -1) / counts).reshape(*math.step.outputs[0].shape)


def _spread(math: Math, gradient: Value, windows: Windows, counts: Tensor | int) -> Value:
    leading = gradient.shape[: -len(windows.spatial)]
    shares = math.stored(gradient.reshape(*leading, len(windows.table)) / counts)
    return windows.scatter(math, shares.unsqueeze(-1).expand(*leading, *windows.table.shape))


@pooling(*_family("avg_pool{}d"))
def average_pool(math: Math, x: Value, *settings: Any) -> Value:
    return _average(math, x, *_fixed_average(math, x.shape, math.step.outputs[0].shape, *settings))


@pooling(*_family("avg_pool{}d_backward"))
def average_pool_backward(math: Math, gradient: Value, x: Value, *settings: Any) -> Value:
    return _spread(math, gradient, *_fixed_average(math, x.shape, gradient.shape, *settings))


@pooling(*_family("_adaptive_avg_pool{}d"))
def adaptive_average_pool(math: Math, x: Value, size: list[int]) -> Value:
    return _average(math, x, *_adaptive_average(math, x.shape, math.step.outputs[0].shape))


@pooling(*_family("_adaptive_avg_pool{}d_backward"))
def adaptive_average_pool_backward(math: Math, gradient: Value, x: Value) -> Value:
    return _spread(math, gradient, *_adaptive_average(math, x.shape, gradient.shape))


def _largest(math: Math, x: Value, windows: Windows) -> tuple[Value, Discrete | int]:
    shape, candidates = math.step.outputs[0].shape, windows.gather(math, x, -inf)
    values = math.amax(candidates, -1).reshape(*shape)
    if not math.wants(1):
        return values, 0
    ranking, inside = rank(candidates, descending=True, depth=1), windows.table < windows.size
    best = ranking.keys.amax(-1, keepdim=True)
    winners = ((ranking.keys == best) | ranking.keys.isnan()) & inside
    if (winners.sum(-1) > 1).any():
        math.caveats.add("tied")
    first = winners.int().argmax(-1, keepdim=True)
    indices = windows.table.expand(winners.shape).gather(-1, first)
    plane = x.reshape(*winners.shape[:-2], 1, windows.size).expand(*winners.shape[:-1], -1)
    unsure = (ranking.doubt & winners).any(-1).reshape(shape)
    choice = Choice(plane, -1, indices.shape)
    return values, Discrete(indices.reshape(shape), unsure if unsure.any() else None, choice)


@pooling(*_family("max_pool{}d_with_indices"))
def max_pool(
    math: Math, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, **_: Any
) -> Any:
    axes = _axes(math, math.step.outputs[0].shape, kernel, stride, padding, dilation)
    return _largest(math, x, Windows.of(x.shape[-len(axes) :], axes))


@pooling(*_family("adaptive_max_pool{}d"))
def adaptive_max_pool(math: Math, x: Value, size: list[int]) -> Any:
    return _largest(math, x, _adaptive(math, x.shape, math.step.outputs[0].shape))


def _flat_places(math: Math, indices: Tensor, shape: torch.Size) -> Tensor:
    """Indices into each plane of `shape`, as indices into all of it."""
    count = _dimensions(math)
    planes = torch.arange(shape[:-count].numel()).reshape(*shape[:-count], *[1] * count)
    return indices + planes * shape[-count:].numel()


@pooling(*_family("max_pool{}d_with_indices_backward"), *_family("adaptive_max_pool{}d_backward"))
def max_pool_backward(math: Math, gradient: Value, x: Value, *, indices: Tensor, **_: Any) -> Value:
    return adjoint(math, gradient, _flat_places(math, indices, x.shape) + 1, x.shape)


@rule(*_family("max_unpool{}d"))
def max_unpool(math: Math, x: Value, indices: Tensor, *settings: Any) -> Value:
    shape = math.step.outputs[0].shape
    places, labels = (
        _flat_places(math, indices, shape).flatten(),
        torch.arange(1, indices.numel() + 1),
    )
    origin = labels.new_zeros(shape.numel()).scatter_reduce(0, places, labels, "amax")
    agree = math.equal(take_from(x, origin[places]), x.reshape(-1)) | Discrete(
        origin[places] == labels
    )
    contested = torch.zeros(shape.numel(), dtype=torch.bool)
    contested[places[~agree.tensor | agree.doubt]] = True
    reason = f"{math.step.name} writes different values to one place, and any may win"
    return math.forget(take_from(x, origin), contested, reason).reshape(*shape)
