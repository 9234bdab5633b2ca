"""The fused steps of optimizers and gradient scalers, as definitions in plain torch.

Their numbers are made tensors first. Python would round `1 - beta`, and a kernel may form that
difference in its own precision, which the budget can allow only if it sees the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from accuracy.oracle.rules.custom import define
from accuracy.oracle.rules.table import aten

Tensors = Sequence[Tensor]


def as_number(x: float | Tensor) -> Tensor:
    """A float64 tensor without dimensions, which promotes as a Python number does."""
    if isinstance(x, Tensor):
        return x.detach().reshape(()).to("cpu", torch.float64, copy=True)
    return torch.full((), x, dtype=torch.float64, device="cpu")


def _gradients(
    grads: Tensors, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Iterator[tuple[int, Tensor]]:
    """Each gradient to descend along, by its place. A scaler's overflow skips the step."""
    if found_inf is not None and found_inf == 1:
        return
    for place, grad in enumerate(grads):
        if grad_scale is not None:
            grad.div_(as_number(grad_scale))
        yield place, -grad if maximize else grad


def _adam(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    largest_squares: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    decoupled: bool,
) -> None:
    rate, first, second = map(as_number, (lr, beta1, beta2))
    for k, grad in _gradients(grads, maximize, grad_scale, found_inf):
        step = as_number(steps[k])
        if weight_decay and decoupled:
            params[k].mul_(1 - rate * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * params[k]
        means[k].add_((grad - means[k]) * (1 - first))
        square = squares[k].mul_(second).add_(grad * (1 - second) * grad)
        if amsgrad:
            square = largest_squares[k].clamp_min_(square)
        size = square.sqrt() / (1 - second**step).sqrt() + eps
        params[k].sub_(means[k] / size * (rate / (1 - first**step)))


define(aten._fused_adam_)(partial(_adam, decoupled=False))
define(aten._fused_adamw_)(partial(_adam, decoupled=True))


@define(aten._fused_sgd_)
def _sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    for k, grad in _gradients(grads, maximize, grad_scale, found_inf):
        if weight_decay:
            grad = grad + weight_decay * params[k]
        if momentum:
            if is_first_step:
                velocities[k].copy_(grad)
            else:
                velocities[k].mul_(momentum).add_(grad * (1 - as_number(dampening)))
            grad = grad + momentum * velocities[k] if nesterov else velocities[k]
        params[k].sub_(grad * as_number(lr))


@define(aten._fused_adagrad_)
def _adagrad(
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    for k, grad in _gradients(grads, maximize, grad_scale, found_inf):
        if weight_decay:
            grad = grad + weight_decay * params[k]
        rate = as_number(lr) / (1 + (as_number(steps[k]) - 1) * lr_decay)
        params[k].sub_(grad / (sums[k].addcmul_(grad, grad).sqrt() + eps) * rate)


@define(aten._amp_foreach_non_finite_check_and_unscale_)
def _unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1.0)
        grad.mul_(as_number(inverse_scale))


@define(aten._amp_update_scale_)
def _update_scale(
    scale: Tensor, calm: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    if found_inf != 0:
        calm.zero_()
        return scale.mul_(backoff)
    if calm.add_(1) == interval:
        calm.zero_()
        if scale * growth <= torch.finfo(scale.dtype).max:
            scale.mul_(growth)
    return scale
