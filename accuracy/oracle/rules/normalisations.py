"""Layer, group, batch, RMS and weight normalisation."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.reductions import squared_size, vector_norm
from accuracy.oracle.rules.table import aten, existing, rule
from accuracy.oracle.rules.values import Value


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
    shaped = [
        statistic.reshape(*ref.shape) if ref.shape.numel() == statistic.shape.numel() else 0.0
        for ref, statistic in zip(math.step.outputs[1:], statistics, strict=False)
    ]
    return [result, *shaped, 0]  # the last is cuDNN's workspace


@rule(aten.native_layer_norm)
def layer_norm(
    math: Math, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> Any:
    mean, centred, variance = _moments(math, x, list(range(-len(shape), 0)))
    scale = 1 / math.sqrt(variance + eps)
    return _affine(math, math.stored(centred) * scale, weight, bias), mean, scale


@rule(aten.native_group_norm)
def group_norm(math: Math, x: Value, weight: Value | None, bias: Value | None, *sizes: Any) -> Any:
    batch, channels, area, groups, eps = sizes
    mean, centred, variance = _moments(
        math, x.reshape(batch, groups, channels // groups * area), [-1]
    )
    scale = 1 / math.sqrt(variance + eps)
    result = _affine(
        math, (math.stored(centred) * scale).reshape(batch, channels, area), weight, bias, 1
    )
    return _like_outputs(math, result.reshape(*x.shape), mean, scale)


def _batch_norm(
    math: Math, x: Value, parameters: list[Any], training: bool, momentum: float, eps: float
) -> list[Value]:
    """The result, the statistics that it used, and the new running ones."""
    weight, bias, running_mean, running_variance = parameters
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


@rule(
    aten.native_batch_norm,
    aten._native_batch_norm_legit.default,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
)
def batch_norm(math: Math, x: Value, *arguments: Any) -> list[Any]:
    return _like_outputs(math, *_batch_norm(math, x, list(arguments[:4]), *arguments[4:])[:3])


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    math: Math, x: Value, weight: Any, bias: Any, *settings: Any
) -> list[Any]:
    return batch_norm(math, x, weight, bias, None, None, *settings)


@rule(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def batch_norm_in_evaluation(math: Math, x: Value, *arguments: Any) -> list[Any]:
    return batch_norm(math, x, *arguments[:4], False, *arguments[4:])


@rule(aten._native_batch_norm_legit_functional)
def running_statistics(math: Math, x: Value, *arguments: Any) -> list[Value]:
    return _batch_norm(math, x, list(arguments[:4]), *arguments[4:])


@rule(*existing(aten, "_fused_rms_norm"))
def rms_norm(
    math: Math, x: Value, shape: list[int], weight: Value | None, eps: float | None
) -> Any:
    eps = (
        torch.finfo(torch.promote_types(math.step.dtype, torch.float32)).eps if eps is None else eps
    )
    scale = 1 / math.sqrt(math.mean(squared_size(math, x), list(range(-len(shape), 0)), True) + eps)
    return _like_outputs(math, _affine(math, x * scale, weight, None), scale)


@rule(aten._weight_norm_interface)
def weight_norm(math: Math, direction: Value, size: Value, dim: int) -> Any:
    others = [d for d in range(direction.ndim) if d != dim]
    norm = vector_norm(math, direction, 2, others, True) if others else abs(direction)
    return _like_outputs(math, direction * math.stored(size / norm), norm)
