"""Sums, products, extremes, moments, vector norms, scans and softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import inf, prod
from typing import Any

import torch

from accuracy.oracle.rules.algebra import Dims, Math, reduced_dims
from accuracy.oracle.rules.axes import along
from accuracy.oracle.rules.casts import cast
from accuracy.oracle.rules.elementary import logaddexp
from accuracy.oracle.rules.stages import in_stages
from accuracy.oracle.rules.table import aten, existing, fusible, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Complex, Discrete, Value

DType = torch.dtype | None

_reduction = functools.partial(rule, traits=Trait.REDUCTION, axes=along)


@_reduction(aten.sum, split=in_stages(aten.sum.dim_IntList))
def total(
    math: Math, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Value:
    return math.sum(cast(math, x, dtype), dim, keepdim)


@_reduction(aten.nansum)
def nansum(math: Math, x: Value, dim: Dims, keepdim: bool, *, dtype: DType = None) -> Value:
    return total(math, math.where(math.isnan(x), 0.0, x), dim, keepdim, dtype=dtype)


@_reduction(aten.mean, split=in_stages(aten.mean.dim))
def mean(
    math: Math, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Value:
    return math.mean(cast(math, x, dtype), dim, keepdim)


@rule(aten.prod, traits=Trait.RUNNING_PRODUCT | Trait.NEVER_CANCELS, axes=along)
def product(
    math: Math, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Value:
    return math.prod(cast(math, x, dtype), dim, keepdim)


@rule(aten.trace)
def trace(math: Math, x: Value) -> Value:
    return math.sum(x.move(torch.diagonal))


@rule(aten.amax, traits=Trait.EXACT, axes=along, split=in_stages(aten.amax.default))
def amax(math: Math, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return math.amax(x, dim, keepdim)


@rule(aten.amin, traits=Trait.EXACT, axes=along, split=in_stages(aten.amin.default))
def amin(math: Math, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return math.amin(x, dim, keepdim)


@rule(aten.aminmax, traits=Trait.EXACT, axes=along)
def aminmax(math: Math, x: Value, dim: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    return math.amin(x, dim, keepdim), math.amax(x, dim, keepdim)


def _tested_dims(x: Discrete, dim: Dims) -> Any:
    """Unlike other reductions, `any` and `all` reduce nothing when given no dimensions."""
    return tuple(range(len(x.shape))) if dim is None else dim


@rule(aten.any, traits=Trait.EXACT, axes=along)
def any_of(math: Math, x: Discrete, dim: Dims = None, keepdim: bool = False) -> Discrete:
    return x.any(_tested_dims(x, dim), keepdim)


@rule(aten.all, traits=Trait.EXACT, axes=along)
def all_of(math: Math, x: Discrete, dim: Dims = None, keepdim: bool = False) -> Discrete:
    return x.all(_tested_dims(x, dim), keepdim)


def squared_size(math: Math, x: Value) -> Value:
    return math.square(x.real) + math.square(x.imag) if isinstance(x, Complex) else x * x


@_reduction(aten.var_mean.correction)
def var_mean(
    math: Math, x: Value, dim: Dims, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    centre = math.mean(x, dim, True)
    count = prod(x.shape[d] for d in reduced_dims(x.ndim, dim))
    freedom = math.maximum(count - math.lift(1 if correction is None else correction), 0.0)
    variance = math.sum(squared_size(math, x - centre), dim, keepdim) / (freedom if count else 0.0)
    return variance, centre.reshape(*variance.shape)


@_reduction(aten.std_mean.correction)
def std_mean(math: Math, x: Value, dim: Dims, **options: Any) -> tuple[Value, Value]:
    variance, centre = var_mean(math, x, dim, **options)
    return math.sqrt(variance), centre


@_reduction(aten.var.correction)
def var(math: Math, x: Value, dim: Dims, **options: Any) -> Value:
    return var_mean(math, x, dim, **options)[0]


@_reduction(aten.std.correction)
def std(math: Math, x: Value, dim: Dims, **options: Any) -> Value:
    return std_mean(math, x, dim, **options)[0]


@rule(
    aten.linalg_vector_norm,
    aten.norm,
    traits=Trait.REDUCTION | Trait.NEVER_CANCELS,
    axes=along,
    split=in_stages(aten.linalg_vector_norm.default),
)
def vector_norm(
    math: Math, x: Value, order: float | None = 2, dim: Dims = None, keepdim: bool = False
) -> Value:
    if order is None or order == 2:
        return math.sqrt(math.sum(squared_size(math, x), dim, keepdim))
    if order == 0:
        return math.sum(math.lift(~math.equal(x, 0)), dim, keepdim)
    if abs(order) == inf:
        return abs((math.amax if order > 0 else math.amin)(abs(x), dim, keepdim))
    powers = math.sum(abs(x) ** order, dim, keepdim)
    return powers if order == 1 else powers ** (1 / math.lift(order))


@rule(*existing(aten, "linalg__powsum"))
def power_sum(math: Math, x: Value, order: float, dim: Dims, keepdim: bool) -> Value:
    return math.sum(abs(x) ** order, dim, keepdim)


@rule(aten.dist, traits=Trait.CONTRASTS)
def dist(math: Math, a: Value, b: Value, order: float) -> Value:
    return vector_norm(math, math.stored(a - b), order)


@rule(aten.renorm)
def renorm(math: Math, x: Value, order: float, dim: int, largest: Value) -> Value:
    norm = math.stored(
        vector_norm(math, x, order, [d for d in range(x.ndim) if d != dim % x.ndim], True)
    )
    # PyTorch adds this to the norm, so that the scaled slices come out below `largest`.
    return math.where(norm > largest, x * math.stored(largest / (norm + 1e-7)), x)


@_reduction(aten.cumsum)
def cumsum(math: Math, x: Value, dim: int, *, dtype: DType = None) -> Value:
    return math.cumsum(cast(math, x, dtype), dim)


def scan(math: Math, combine: Callable[[Value, Value], Value], x: Value, dim: int) -> Value:
    """Running results of an associative operation, in log₂ n rounds."""
    if x.shape.numel() <= 1:
        return x
    x, reach = x.movedim(dim, -1), 1
    while reach < x.shape[-1]:
        x = math.cat([x[..., :reach], combine(x[..., :-reach], x[..., reach:])], -1)
        reach *= 2
    return x.movedim(-1, dim)


@rule(aten.cumprod, traits=Trait.RUNNING_PRODUCT | Trait.NEVER_CANCELS, axes=along)
def cumprod(math: Math, x: Value, dim: int, *, dtype: DType = None) -> Value:
    return scan(math, lambda a, b: a * b, cast(math, x, dtype), dim)


@rule(aten.logcumsumexp, aten._logcumsumexp, axes=along)
def logcumsumexp(math: Math, x: Value, dim: int) -> Value:
    if isinstance(x, Complex):
        math.caveats.add("ambiguous")  # as in logaddexp
        return math.log(math.cumsum(math.exp(x), dim))
    return scan(math, lambda a, b: logaddexp(math, a, b), x, dim)


@_reduction(aten.logsumexp, split=in_stages(aten.logsumexp.default))
def logsumexp(math: Math, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    peak = math.amax(x.real, dim, True)
    peak = math.where(math.isinf(peak), 0.0, peak)
    logarithm = math.log(math.sum(math.stored(math.exp(math.stored(x - peak))), dim, keepdim))
    return logarithm + peak.reshape(*logarithm.shape)


@fusible
def softmax_of_rows(math: Math, x: Value, safe: bool) -> list[Value]:
    """If `safe`, a row that is masked throughout gives zeros."""
    peak = math.amax(x, -1, True)
    weights = math.exp(x - peak)
    result = math.stored(weights) / math.sum(weights, -1, True)
    return [math.where(math.equal(peak, -inf), 0.0, result) if safe else result]


@fusible
def log_softmax_of_rows(math: Math, x: Value) -> list[Value]:
    shifted = x - math.amax(x, -1, True)
    return [math.stored(shifted) - math.log(math.sum(math.exp(shifted), -1, True))]


def _by_rows(x: Value, dim: int, of_rows: Callable[[Value], list[Value]]) -> Value:
    if not x.ndim:
        return of_rows(x.reshape(1))[0].reshape()
    return of_rows(x.movedim(dim, -1))[0].movedim(-1, dim)


@rule(aten._softmax, traits=Trait.SOFTMAX | Trait.NORMALISES, axes=along)
def softmax(math: Math, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return _by_rows(x, dim, lambda rows: softmax_of_rows(math, rows, False))


@rule(aten._safe_softmax, traits=Trait.SOFTMAX | Trait.NORMALISES, axes=along)
def safe_softmax(math: Math, x: Value, dim: int) -> Value:
    return _by_rows(x, dim, lambda rows: softmax_of_rows(math, rows, True))


@rule(aten._log_softmax, traits=Trait.NORMALISES, axes=along)
def log_softmax(math: Math, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return _by_rows(x, dim, lambda rows: log_softmax_of_rows(math, rows))


@rule(aten._softmax_backward_data, traits=Trait.SOFTMAX_GRADIENT, axes=along)
def softmax_backward(math: Math, gradient: Value, y: Value, dim: int, dtype_of_input: Any) -> Value:
    weighted = math.stored(gradient * y)
    return weighted - math.stored(y * math.sum(weighted, dim, True))


@rule(aten._log_softmax_backward_data, axes=along)
def log_softmax_backward(
    math: Math, gradient: Value, y: Value, dim: int, dtype_of_input: Any
) -> Value:
    return gradient - math.stored(math.exp(y)) * math.sum(gradient, dim, True)
