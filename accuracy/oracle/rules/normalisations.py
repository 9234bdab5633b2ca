"""Layer, group, batch, RMS and weight normalisation."""

from __future__ import annotations

import functools
from dataclasses import replace
from math import prod
from typing import Any

import torch

from accuracy.oracle.program import Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Arguments, Box, StepPart, labelled, shape_of
from accuracy.oracle.rules.reductions import squared_size, vector_norm
from accuracy.oracle.rules.table import aten, existing, fusible, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Value

_normalising = functools.partial(rule, traits=Trait.NORMALISES)


def _moments(math: Math, x: Value, dims: list[int]) -> tuple[Value, Value, Value]:
    """The mean, what is left without it, and the biased variance."""
    mean = math.mean(x, dims, True)
    centred = x - mean
    return mean, centred, math.mean(centred * centred, dims, True)


def _affine(
    math: Math, x: Value, weight: Value | None, bias: Value | None, trailing: int = 0
) -> Value:
    def spread(parameter: Value) -> Value:
        return parameter.reshape(-1, *[1] * trailing) if trailing else parameter

    x = x if weight is None else math.stored(x) * spread(weight)
    return x if bias is None else math.stored(x) + spread(bias)


def _like_outputs(math: Math, result: Value, *statistics: Value) -> list[Any]:
    """Devices differ in the shapes of the statistics, and in whether they return any."""
    shapes = {slot: ref.shape for slot, ref in zip(math.step.slots, math.step.outputs, strict=True)}
    shaped = [
        x.reshape(*shapes[slot])
        if slot in shapes and shapes[slot].numel() == x.shape.numel()
        else 0.0
        for slot, x in enumerate(statistics, 1)
    ]
    return [result, *shaped, 0]  # the last is cuDNN's workspace


@fusible
def normalised_rows(
    math: Math, x: Value, weight: Value | None, bias: Value | None, eps: Value, centre: bool
) -> list[Any]:
    """The result, and each row's mean (if it is taken off) and scale."""
    mean = math.mean(x, -1, True) if centre else None
    centred = x if mean is None else x - mean
    scale = 1 / math.sqrt(math.mean(squared_size(math, centred), -1, True) + eps)
    return [_affine(math, math.stored(centred) * scale, weight, bias), mean, scale]


def _normalised(math: Math, x: Value, shape: list[int], *rest: Any, centre: bool) -> list[Any]:
    """Over the last dimensions, which have this `shape`."""
    (*parameters, eps), count = rest, prod(shape)
    rows = x.reshape(*x.shape[: x.ndim - len(shape)], count)
    weight, bias = (None if p is None else p.reshape(count) for p in parameters)
    result, *statistics = normalised_rows(math, rows, weight, bias, math.lift(eps), centre)
    return _like_outputs(math, result.reshape(*x.shape), *(s for s in statistics if s is not None))


def _row_axes(step: Step, arguments: Arguments) -> str:
    """Results are cut by rows, and the gradients of the parameters by columns."""
    count = len(arguments["normalized_shape"])
    rows, columns = "... " + "_ " * count, " ".join(f"c{dim}" for dim in range(count))
    full = f"... {columns}"
    read = f"grad_out: {full}, input: {full}, mean: {rows}, rstd: {rows}, weight: {columns}"
    if "grad_out" in arguments:
        return f"{read} -> {rows}, {columns}, {columns}"
    return f"{read}, bias: {columns} -> {rows}, {rows}, {rows}"


@_normalising(aten.native_layer_norm, axes=labelled(_row_axes))
def layer_norm(
    math: Math, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> Any:
    return _normalised(math, x, shape, weight, bias, eps, centre=True)


@rule(aten.native_layer_norm_backward, axes=labelled(_row_axes))
def layer_norm_backward(
    math: Math,
    gradient: Value,
    x: Value,
    shape: list[int],
    mean: Value | None,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> list[Any]:
    split = x.ndim - len(shape)
    inner, column = list(range(split, x.ndim)), (*x.shape[:split], *[1] * len(shape))
    scale = scale.reshape(*column)
    unit = (x if mean is None else x - mean.reshape(*column)) * scale

    def of_input() -> Value:
        pull = gradient if weight is None else gradient * weight
        rest = pull - unit * math.mean(pull * unit, inner, True)
        return (rest if mean is None else rest - math.mean(pull, inner, True)) * scale

    def over_rows(terms: Value) -> Value:
        return math.sum(terms, list(range(split))) if split else terms

    gradients = (of_input, lambda: over_rows(gradient * unit), lambda: over_rows(gradient))
    return [compute() if math.wants(slot) else 0.0 for slot, compute in enumerate(gradients)]


def _by_batch(step: Step, place: int, box: Box) -> StepPart:
    piece = labelled("input: b ..., weight: _, bias: _ -> b ..., b _, b _")(step, place, box)
    batch = shape_of(piece.operands[0] or ())[0]
    return replace(piece, changes={"N": batch})


@_normalising(aten.native_group_norm, axes=_by_batch)
def group_norm(math: Math, x: Value, weight: Value | None, bias: Value | None, *sizes: Any) -> Any:
    batch, channels, area, groups, eps = sizes
    rows = x.reshape(batch, groups, channels // groups * area)
    result, mean, scale = normalised_rows(math, rows, None, None, math.lift(eps), True)
    result = _affine(math, result.reshape(batch, channels, area), weight, bias, 1)
    return _like_outputs(math, result.reshape(*x.shape), mean, scale)


@_normalising(aten._native_batch_norm_legit_functional)
def _batch_norm(
    math: Math,
    x: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """The result, the statistics that it used, and the new running ones."""
    flat, running = x.reshape(*x.shape[:2], prod(x.shape[2:])), []
    if training:
        mean, centred, variance = _moments(math, flat, [0, 2])
        count, rest = flat.shape[0] * flat.shape[2], 1 - math.lift(momentum)
        if running_mean is not None:
            news = mean.reshape(-1), variance.reshape(-1) * count / (count - 1)
            olds = running_mean, running_variance
            running = [
                math.stored(rest * old) + math.stored(momentum * new)
                for old, new in zip(olds, news, strict=True)
            ]
    else:
        mean, variance = running_mean.reshape(-1, 1), running_variance.reshape(-1, 1)
        centred = flat - mean
    scale = 1 / math.sqrt(variance + eps)
    result = _affine(math, math.stored(centred) * scale, weight, bias, 1)
    return [result.reshape(*x.shape), mean, scale, *running]


def _batch_norm_axes(step: Step, arguments: Arguments) -> str:
    """By channel, and without training by batch too."""
    x = "_ c ..." if arguments.get("training") else "b c ..."
    vectors = (f"{name}: c" for name in ("weight", "bias", "running_mean", "running_var"))
    return f"input: {x}, {', '.join(vectors)} -> {x}, c, c"


@_normalising(
    aten.native_batch_norm,
    aten._native_batch_norm_legit.default,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
    axes=labelled(_batch_norm_axes),
)
def batch_norm(math: Math, x: Value, *arguments: Any) -> list[Any]:
    return _like_outputs(math, *_batch_norm(math, x, *arguments)[:3])


@_normalising(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    math: Math, x: Value, weight: Any, bias: Any, *settings: Any
) -> list[Any]:
    return batch_norm(math, x, weight, bias, None, None, *settings)


@_normalising(
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_no_update,
    axes=labelled(_batch_norm_axes),
)
def batch_norm_in_evaluation(math: Math, x: Value, *arguments: Any) -> list[Any]:
    *parameters, momentum, eps = arguments
    return batch_norm(math, x, *parameters, False, momentum, eps)


@_normalising(*existing(aten, "_fused_rms_norm"), axes=labelled(_row_axes))
def rms_norm(
    math: Math, x: Value, shape: list[int], weight: Value | None, eps: float | None
) -> Any:
    eps = (
        torch.finfo(torch.promote_types(math.step.dtype, torch.float32)).eps if eps is None else eps
    )
    return _normalised(math, x, shape, weight, None, eps, centre=False)


@rule(*existing(aten, "_fused_rms_norm_backward"), axes=labelled(_row_axes))
def rms_norm_backward(
    math: Math, gradient: Value, x: Value, shape: list[int], scale: Value, *rest: Any
) -> list[Any]:
    return layer_norm_backward(math, gradient, x, shape, None, scale, *rest)


@rule(aten._weight_norm_interface)
def weight_norm(math: Math, direction: Value, size: Value, dim: int) -> Any:
    others = [d for d in range(direction.ndim) if d != dim]
    norm = vector_norm(math, direction, 2, others, True) if others else abs(direction)
    return _like_outputs(math, direction * math.stored(size / norm), norm)
