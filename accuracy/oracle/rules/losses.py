"""Losses that ATen computes in one kernel. The others arrive as elementwise steps."""

from __future__ import annotations

import functools
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import (
    Arguments,
    Box,
    StepPart,
    arguments_of,
    elementwise,
    labelled,
    uncut,
)
from accuracy.oracle.rules.stages import MEAN, NONE, by_terms
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Value

# binary_cross_entropy documents this floor on its logarithms.
_LEAST_LOG = -100.0


def _unreduced(step: Step, place: int, box: Box) -> StepPart:
    return elementwise(step, place, box) if arguments_of(step)["reduction"] == NONE else uncut(step)


_of_terms = functools.partial(rule, axes=_unreduced, split=by_terms)


def _reduced(math: Math, terms: Value, reduction: int, weight: Value | None = None) -> Value:
    terms = terms if weight is None else math.stored(terms) * weight
    if reduction == NONE:
        return terms
    return (math.mean if reduction == MEAN else math.sum)(math.stored(terms))


def _weighted(math: Math, weight: Value, term: Value) -> Value:
    """A term with no weight is absent, even if it is infinite."""
    return math.stored(math.where(math.equal(weight, 0) & math.isinf(term), 0.0, weight * term))


@_of_terms(aten.mse_loss, traits=Trait.CONTRASTS)
def mse(math: Math, x: Value, target: Value, reduction: int) -> Value:
    return _reduced(math, math.square(math.stored(x - target)), reduction)


@_of_terms(aten.huber_loss)
def huber(math: Math, x: Value, target: Value, reduction: int, delta: Value) -> Value:
    gap = math.stored(abs(x - target))
    inner = math.minimum(gap, delta)
    return _reduced(math, inner * math.stored(gap - inner / 2), reduction)


@_of_terms(aten.smooth_l1_loss)
def smooth_l1(math: Math, x: Value, target: Value, reduction: int, beta: float) -> Value:
    gap = math.stored(abs(x - target))
    inner = math.minimum(gap, beta)
    return _reduced(math, math.stored(inner / beta) * (gap - inner / 2) if beta else gap, reduction)


@_of_terms(aten.soft_margin_loss)
def soft_margin(math: Math, x: Value, target: Value, reduction: int) -> Value:
    return _reduced(math, math.softplus(math.stored(-target * x)), reduction)


@_of_terms(aten.binary_cross_entropy)
def binary_cross_entropy(
    math: Math, p: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    hit, miss = (math.stored(math.maximum(x, _LEAST_LOG)) for x in (math.log(p), math.log1p(-p)))
    likelihood = math.stored(math.stored(1 - target) * miss) + math.stored(target * hit)
    return _reduced(math, -likelihood, reduction, weight)


@rule(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    math: Math, gradient: Value, p: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    """Autograd floors the divisor at 10⁻¹². That is kept only where a logarithm has its floor."""
    divisor = math.stored(p * math.stored(1 - p))
    divisor = math.where(math.log(divisor) > _LEAST_LOG, divisor, math.lift(Fraction(1, 10**12)))
    slope = math.stored(gradient * math.stored(p - target)) / divisor
    slope = slope if weight is None else math.stored(slope) * weight
    return math.stored(slope) / p.shape.numel() if reduction == MEAN else slope


@_of_terms(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    math: Math,
    x: Value,
    target: Value,
    weight: Value | None,
    positive: Value | None,
    reduction: int,
) -> Value:
    share = target if positive is None else math.stored(positive * target)
    hit = _weighted(math, share, math.stored(math.softplus(-x)))
    miss = _weighted(math, math.stored(1 - target), math.stored(math.softplus(x)))
    loss = hit + miss
    if math.isinf(target).tensor.any():  # the loss is linear in the target, so it has a limit
        slope = -x if positive is None else positive * math.softplus(-x) - math.softplus(x)
        loss = math.where(math.isinf(target), target * slope, loss)
    return _reduced(math, loss, reduction, weight)


def _nll_axes(step: Step, arguments: Arguments) -> str | None:
    """By row. The total weight, the second result, is the same for all."""
    gradient = "grad_output" in arguments
    if not arguments["target"].shape or not (gradient or arguments["reduction"] == NONE):
        return None
    rows = "target: b ..., weight: _"
    if not gradient:
        return f"self: b ..., {rows} -> b ..."
    upstream = "b ..." if arguments["reduction"] == NONE else "_"
    return f"grad_output: {upstream}, {rows}, total_weight: _ -> b ..."


def _nll_by_rows(step: Step) -> list[Step]:
    """Each row's loss, and then their total and their weight, which needs no scores."""
    names = ("self", "target", "weight", "reduction", "ignore_index")
    x, target, weight, reduction, ignored = map(arguments_of(step).__getitem__, names)
    if reduction == NONE or len(x.shape) < 2:
        return [step]
    total, mass = step.outputs
    losses = replace(target, dtype=x.dtype)
    rest = (target, weight, reduction, ignored)
    return [
        replace(step, args=(x, target, None, NONE, ignored), outputs=(losses,), slots=(0,)),
        replace(step, op=nll_of_rows, args=(losses, *rest), outputs=(total,), slots=(0,)),
        replace(step, op=nll_of_rows, args=(0.0, *rest), outputs=(mass,), slots=(1,)),
    ]


def _class_weights(math: Math, target: Tensor, weight: Value | None, ignored: int) -> Value:
    counted = target != ignored
    if weight is None:
        return math.lift(counted)
    return math.where(counted, weight[target.long().where(counted, 0)], 0.0)


def nll_of_rows(
    math: Math, losses: Value, target: Tensor, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    weights = _class_weights(math, target, weight, ignored)
    total = math.sum(losses if weight is None else math.stored(losses * weights))
    mass = math.sum(weights)
    return total / mass if reduction == MEAN else total, mass


rule(nll_of_rows)(nll_of_rows)  # no torch function does just this, so it stands for itself


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward, axes=labelled(_nll_axes), split=_nll_by_rows)
def nll(
    math: Math, x: Value, target: Tensor, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Any]:
    counted, dim = target != ignored, min(x.ndim - 1, 1)
    classes = target.long().where(counted, 0).reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :])
    losses = math.where(counted, -x.gather(dim, classes).reshape(*target.shape), 0.0)
    if reduction != NONE or x.ndim == 1:
        return nll_of_rows(math, losses, target, weight, reduction, ignored)
    return losses if weight is None else losses * _class_weights(math, target, weight, ignored), 0.0


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward, axes=labelled(_nll_axes))
def nll_backward(
    math: Math,
    gradient: Value,
    _: Any,
    target: Tensor,
    weight: Value | None,
    reduction: int,
    ignored: int,
    mass: Value,
) -> Value:
    shape = math.step.outputs[0].shape
    dim = min(len(shape) - 1, 1)
    slope = -(gradient / mass if reduction == MEAN else gradient)
    if weight is not None:
        slope = math.stored(slope) * _class_weights(math, target, weight, ignored)
    column = (*shape[:dim], 1, *shape[dim + 1 :])
    classes = torch.arange(shape[dim]).reshape(-1, *[1] * (len(shape) - dim - 1))
    hit = (classes == target.reshape(column)) & (classes != ignored)
    return math.where(hit, slope.expand(*target.shape).reshape(*column), 0.0)


@rule(aten.multi_margin_loss)
def multi_margin(
    math: Math,
    x: Value,
    target: Tensor,
    power: int,
    margin: Value,
    weight: Value | None,
    reduction: int,
) -> Value:
    scores, classes = x.reshape(target.numel(), -1), target.reshape(-1, 1)
    hinge = (
        math.maximum(math.stored(math.stored(margin - scores.gather(1, classes)) + scores), 0.0)
        ** power
    )
    hinge = hinge if weight is None else math.stored(hinge) * weight[classes]
    terms = math.mean(
        math.where(torch.arange(scores.shape[1]) == classes, 0.0, math.stored(hinge)), 1
    )
    return _reduced(math, terms, reduction).reshape(*math.step.outputs[0].shape)


def _spread(gradient: Value, slopes: Value, reduction: int) -> Value:
    """From the slopes of each row's summed hinges to the gradient of the loss."""
    rows, columns = slopes.shape
    return gradient.reshape(-1, 1) * slopes / (columns * (rows if reduction == MEAN else 1))


@rule(aten.multi_margin_loss_backward)
def multi_margin_backward(
    math: Math,
    gradient: Value,
    x: Value,
    target: Tensor,
    power: int,
    margin: Value,
    weight: Value | None,
    reduction: int,
) -> Value:
    scores, classes = x.reshape(target.numel(), -1), target.reshape(-1, 1)
    gap = math.stored(math.stored(margin - scores.gather(1, classes)) + scores)
    own = torch.arange(scores.shape[1]) == classes
    slopes = math.where(own, 0.0, math.lift(gap > 0) if power == 1 else 2 * math.maximum(gap, 0.0))
    slopes = slopes if weight is None else math.stored(slopes * weight[classes])
    slopes = math.where(own, -math.sum(slopes, 1, True), slopes)
    return _spread(gradient, math.stored(slopes), reduction).reshape(*x.shape)


def _label_gaps(math: Math, x: Value, target: Tensor) -> tuple[Value, Tensor, Tensor, Tensor]:
    """By row, label and class, the hinge's argument and whether it counts; then the labels, and
    which classes are among them."""
    labels = torch.atleast_2d(target)
    scores, listed = x.reshape(*labels.shape), (labels >= 0).cummin(1).values
    labels = labels.where(listed, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    gaps = math.stored(math.stored(1 - scores.gather(1, labels).unsqueeze(2)) + scores.unsqueeze(1))
    return gaps, listed[:, :, None] & ~is_target[:, None], labels, is_target


@rule(aten.multilabel_margin_loss_forward)
def multilabel_margin(math: Math, x: Value, target: Tensor, reduction: int) -> tuple[Value, Tensor]:
    gaps, counts, labels, is_target = _label_gaps(math, x, target)
    terms = math.sum(math.where(counts, math.maximum(gaps, 0.0), 0.0), [1, 2]) / labels.shape[1]
    loss = _reduced(math, terms, reduction).reshape(*math.step.outputs[0].shape)
    return loss, is_target.reshape(target.shape)


@rule(aten.multilabel_margin_loss_backward)
def multilabel_margin_backward(
    math: Math, gradient: Value, x: Value, target: Tensor, reduction: int, is_target: Any
) -> Value:
    gaps, counts, labels, _ = _label_gaps(math, x, target)
    active = math.where(counts, math.lift(gaps > 0), 0.0)
    names = labels[:, :, None] == torch.arange(labels.shape[1])
    slopes = math.sum(active - math.where(names, math.sum(active, 2, True), 0.0), 1)
    return _spread(gradient, slopes, reduction).reshape(*x.shape)
