"""The budgets of softmax and of the norms, each in one formula.

They grant what the rules' own steps would, less the errors that cancel in the division.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.budget import grants, sums
from accuracy.budget.elementwise import ELEMENTARY, of_exponent
from accuracy.budget.noisy import HARMLESS, NONE, UNIFORM, Error, Noisy, finite
from accuracy.budget.setting import Setting
from accuracy.oracle.enclosures.functions import LOG

#: Beyond this, the squares in these formulas leave the range of float64.
_LARGE = 2.0**200


def units(setting: Setting) -> tuple[float, float]:
    """The relative deviation of a rounding at the working precision, and of one to a half
    format, which is 0 if the step has none."""
    half = setting.storage.epsilon if setting.stores and setting.storage.bits < 32 else 0.0
    return setting.working.epsilon * UNIFORM, half * UNIFORM


def is_moderate(*tensors: Tensor) -> bool:
    sizes = torch.stack([torch.stack(x.aminmax()).abs().amax() for x in tensors])
    return bool(((sizes < _LARGE) & ((sizes > 1 / _LARGE) | (sizes == 0))).all())


class _Softmax:
    """The weights of rows, and the relative error of each and of their sum."""

    def __init__(self, setting: Setting, x: Noisy) -> None:
        self.x, (unit, half) = x, units(setting)
        self.peak = x.value.amax(-1, keepdim=True)
        self.shifted = x.value - self.peak.nan_to_num(math.nan, math.inf, 0.0)
        self.weights = self.shifted.exp()
        total = sums.summed(Noisy.exact(self.weights), setting)
        self.total = total.value.clamp(min=1)  # a row that is masked throughout sums to 0
        setting.longest_sum = max(setting.longest_sum, x.value.shape[-1])
        # x − peak is often computed as x·s − peak·s, and may be kept in the half format.
        squares = self.shifted.square().nan_to_num_(0, 0)
        self.variance = torch.add(
            self.peak.square().nan_to_num_(0, 0) * (4 * unit**2), squares, alpha=3 * unit**2
        )
        if half:
            self.variance += squares.mul_(half**2).clamp_(max=HARMLESS**2)
        self.own = math.hypot(ELEMENTARY * unit, half)
        self.of_total = total.error.scaled(1 / self.total)
        rows = self.of_total.deviation / math.sqrt(setting.rows(x.value))
        self.common = self.of_total.common.abs().maximum(rows).add_(3 * unit)

    def is_ordinary(self, masked_rows: bool) -> bool:
        peak = self.peak.nan_to_num(math.nan, math.inf, 0.0 if masked_rows else math.inf)
        return bool(peak.abs().amax() < _LARGE)

    def logarithms(self, shares: Tensor, carried: Tensor | None) -> Tensor:
        """The variance of the logarithm of each share. An error of its own weight cancels as far
        as that weight is the sum."""
        variance = (
            self.variance
            if carried is None
            else self.variance + carried.square().clamp_(max=_LARGE)
        )
        squares = shares.square()
        others = torch.linalg.vecdot(squares, variance) + squares.sum(-1) * self.own**2
        rows = others.unsqueeze(-1) + self.of_total.deviation.square() + self.own**2
        return torch.addcmul(variance, variance, shares, value=-2).add_(rows).clamp_(min=0)

    def signed(self, shares: Tensor) -> Error:
        """The parts of the logarithms' errors that add up in step."""

        def centred(part: Tensor) -> Tensor:
            return part - (shares * part).sum(-1, keepdim=True)

        carried = Error(NONE, self.x.error.shared, self.x.error.common).map(centred)
        rows = self.of_total.deviation
        return Error(rows, rows, self.common) + replace(carried, deviation=rows)


def softmax_of_rows(budgets: Any, x: Noisy, safe: bool) -> list[Noisy] | None:
    softmax, (_, half) = _Softmax(budgets.setting, x), units(budgets.setting)
    if not softmax.is_ordinary(safe):
        return None
    shares = softmax.weights.div_(softmax.total)
    relative = softmax.logarithms(shares, x.deviation if x.error else None).sqrt_()
    deviation = (of_exponent(relative) if x.error or half else relative).mul_(shares)
    if x.error:  # a share stays under 1, and a small one may become large
        reach = (softmax.shifted + 3 * relative).clamp_(max=0).exp_() / (3 * softmax.total)
        deviation = torch.where(relative > 1, reach, deviation)
    signed = softmax.signed(shares)
    twin = shares if x.twin is x.value else finite(x.twin.softmax(-1))
    return [Noisy(shares, twin, Error(deviation, signed.shared * shares, signed.common * shares))]


def log_softmax_of_rows(budgets: Any, x: Noisy) -> list[Noisy] | None:
    softmax, (unit, half) = _Softmax(budgets.setting, x), units(budgets.setting)
    if not softmax.is_ordinary(False):
        return None
    budgets.setting.subtracts = True
    shares, logarithm = softmax.weights.div_(softmax.total), softmax.total.log()
    variance = softmax.logarithms(shares, x.deviation if x.error else None)
    variance += (logarithm * ELEMENTARY * unit).square()
    fast = NONE
    if budgets.setting.numerics.functions == "fast":
        fast = grants.approximation(LOG, [softmax.total], logarithm).deviation
        variance += fast.square()
    value = softmax.shifted - logarithm
    if half:  # here a rounded x − peak is no more than a second rounding of the result
        variance += (finite(softmax.shifted) * half).square_().sub_(HARMLESS**2).clamp_(min=0)
    signed = softmax.signed(shares)
    twin = value if x.twin is x.value else x.twin.log_softmax(-1)
    common = signed.common.hypot(logarithm * ELEMENTARY * unit + fast)
    return [Noisy(value, twin, Error(variance.sqrt_(), signed.shared, common))]


def normalised_rows(
    budgets: Any, x: Noisy, weight: Noisy | None, bias: Noisy | None, eps: Noisy, centre: bool
) -> list[Noisy | None] | None:
    setting, (unit, half) = budgets.setting, units(budgets.setting)
    if not is_moderate(x.value, *(p.value for p in (weight, bias) if p)):
        return None
    count, rows = x.value.shape[-1], math.sqrt(setting.rows(x.value))
    setting.longest_sum, setting.subtracts = max(setting.longest_sum, count), centre
    mean = sums.averaged(x, setting) if centre else None
    centred = x.value - mean.value if mean else x.value
    squares = centred.square()
    # A square may be rounded, and so may the value before it.
    of_squares = Error(squares * (math.sqrt(5) * half)) if half else Error()
    of_squares += x.error.scaled(2 * centred) if x.error else Error()
    variance = sums.averaged(Noisy(squares, squares, of_squares), setting)
    squared = variance.value + eps.value
    if not squared.amin() > 1 / _LARGE:
        return None
    scale = squared.rsqrt()
    relative = (variance.error + eps.error).scaled(-0.5 / squared)
    relative += Error.systematic(torch.full_like(scale, math.hypot(ELEMENTARY, 1) * unit))
    shift = off = torch.zeros_like(scale)
    if mean:  # (x − mean)·s is often computed as x·s − mean·s, and a running variance errs alike
        offset = (mean.value * scale).abs()
        # The mean may be kept in the half format, as far as that is harmless beside the spread.
        off = torch.hypot(offset * (2 * unit), offset.clamp(max=4 * HARMLESS) * half)
        shift = mean.deviation * scale
        relative += Error(off.hypot(shift.square() / 2))
    result = centred * scale
    stores = centre + (weight is not None) + (bias is not None)
    each = relative.deviation.square() + (6 * unit**2 + stores * half**2)
    deviation = torch.addcmul(shift.square() + off.square(), squares, each * scale.square()).sqrt_()
    common = relative.common.abs().maximum(relative.deviation / rows)
    lean = (mean.error.common.abs() * scale).maximum(shift / rows) if mean else shift
    error = Error(
        deviation,
        torch.addcmul(shift, result, relative.deviation),
        torch.addcmul(lean.copysign(result), result, common),
    )
    if x.error:
        error += x.error.scaled(scale)
    twin = result
    if x.twin is not x.value:
        moved = x.twin - x.twin.mean(-1, keepdim=True) if centre else x.twin
        twin = moved * (moved.square().mean(-1, keepdim=True) + eps.twin).rsqrt()
    y = Noisy(result, twin, error)
    if weight:
        y = _affine(y, weight, torch.mul, y.error.times(weight.value), y.value)
    if bias:
        y = _affine(y, bias, torch.add, y.error, torch.ones_like(bias.value))
    return [y, mean, Noisy(scale, scale, relative.scaled(scale))]


def _affine(y: Noisy, parameter: Noisy, combine: Any, error: Error, slope: Tensor) -> Noisy:
    value = combine(y.value, parameter.value)
    exact = y.twin is y.value and parameter.twin is parameter.value
    error += parameter.broadcast(parameter.value.numel()).error.scaled(slope)
    return Noisy(value, value if exact else combine(y.twin, parameter.twin), error)
