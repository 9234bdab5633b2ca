"""An output's errors in units of its budget, tile by tile, as evidence for the tests."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from accuracy.budget import Allowance, Budget
from accuracy.budget.allowance import one_step
from accuracy.budget.noisy import UNIFORM, finite, real_parts
from accuracy.floats import Format, round_to_format, ulp
from accuracy.floats.dtypes import is_wider
from accuracy.kernels import has_compiler
from accuracy.oracle.program import Ref
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.result import Precise
from accuracy.verdict import excuses
from accuracy.verdict.evidence import ELEMENT_LIMIT, Evidence, Subsample
from accuracy.verdict.places import FailedElements, LooseRows

_LARGEST = torch.finfo(torch.float64).max
#: Below this many elements the plain pass is over before a compiled one has loaded.
_LEAST_TO_FUSE = 2**16
#: A true value is vague if its radius exceeds this many deviations.
_VAGUE = 3.0

#: The size of each error and of each true value, over their deviation.
Ratios = tuple[Tensor, Tensor]


class Weighing:
    """For a float output. With `one_step`, one function's budget fills a gap in the program's."""

    def __init__(self, budget: Budget, ref: Ref, fmt: Format, atol: float, one_step: bool) -> None:
        self.ref, self.format, self.atol, self.one_step = ref, fmt, atol, one_step
        self.device, program = budget.device, budget.program
        self.is_elementwise = program.is_elementwise
        self.has_products = any(has_trait(step, Trait.PRODUCT) for step in program.steps)
        self.sample, self.evidence = Subsample(ref.shape), Evidence(fmt)
        self.beyond = FailedElements(ref.shape)
        self.rows = LooseRows(ref.shape, self.device, not self.is_elementwise)
        #: How many elements are unconstrained, and how many have only a vague true value.
        self.free = self.vague = 0
        #: The model had no deviation for some.
        self.unmodelled = False
        # Whatever the model says, one rounding, or one step of the smallest size, is no fault.
        self.rounding = fmt.epsilon * UNIFORM
        self.least = max(fmt.smallest_subnormal * UNIFORM, 5e-324)

    def add(
        self,
        tile: Tile,
        actual: Tensor,
        truth: Precise,
        allowance: Allowance,
        eager: Tensor | None,
        noise: Callable[[Tensor], float],
    ) -> Tensor:
        """Returns each error in deviations. The budget is widened where `eager` is weak. For
        `noise`, see `LooseRows.add`."""
        ordinary = eager is None and not allowance.gap and self._suits_one_pass(actual)
        found = self._fused(tile, actual, truth, allowance) if ordinary else None
        scores, signal = found or self._plain(tile, actual, truth, allowance, eager)
        self.beyond.add(tile, scores := _of_elements(scores), ELEMENT_LIMIT)

        def sizes() -> tuple[Tensor, Tensor]:
            true, error, _ = self._errors(actual, truth)
            return true.abs(), error.abs_() * (error > ulp(true, self.format))

        self.rows.add(tile, signal, sizes, noise)
        return scores

    def limits(self, actual: Tensor, truth: Precise, allowance: Allowance) -> Tensor:
        """The largest error that each element may have."""
        true, _, counted = self._errors(actual, truth)
        deviation = self._where_modelled(self._filled(allowance, true).deviation, true, counted)
        return _of_elements(deviation.maximum(self._floor(true.abs()))) * ELEMENT_LIMIT

    def _filled(self, allowance: Allowance, true: Tensor) -> Allowance:
        if not (allowance.gap and self.one_step):
            return allowance
        step = one_step(true, self.ref.dtype)
        return Allowance(step.deviation, step.error.common.abs().to(true.device), step.twin - true)

    def _floor(self, size: Tensor) -> Tensor:
        return size.mul(self.rounding).clamp_(min=self.least)

    def _plain(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance, eager: Tensor | None
    ) -> Ratios:
        true, error, counted = self._errors(actual, truth)
        allowance = self._filled(allowance, true)
        size, granted, common = true.abs(), allowance.deviation, allowance.common
        bounded = counted is None and bool(granted.sum().isfinite())
        deviation = granted if bounded else self._where_modelled(granted, true, counted)
        deviation = deviation.maximum(self._floor(size))
        if eager is not None:
            theirs = self._errors(eager, truth)[1] / deviation
            wider = excuses.widening(theirs, true, self.is_elementwise)
            deviation = deviation * wider
            common = common.where(wider == 1, deviation)
        # Exact zeros, such as a mask leaves, would only dilute the statistics.
        used, scores = error.abs().add_(size).sign_(), error / deviation
        scale = _of_elements(size).unsqueeze(-1).maximum(self._row_scales(size))
        free = granted > scale / ELEMENT_LIMIT
        if not bounded:
            used.masked_fill_(deviation.isinf(), 0)
            scores.nan_to_num_(0, math.inf, -math.inf)
            free = free if counted is None else free & counted
        self.free += int(_of_elements(free).count_nonzero())
        if self.format.bits == 64:
            radius = finite(truth.radius.to(self.device))
            self.vague += int((radius > _VAGUE * _of_elements(deviation)).count_nonzero())
        sample = self.sample.of(tile, true, error, used)
        sums = self.evidence.sums(used, true, scores, deviation, common, allowance.drift)
        self.evidence.add(sums, sample[:2, sample[2] > 0])
        return scores.abs_(), size / deviation

    def _row_scales(self, values: Tensor) -> Tensor:
        """An element is unconstrained if its budget exceeds its value and this. Among sums of
        terms of both signs some are near zero by chance, and are checked as well as the rest."""
        if values.ndim < 2 or not self.has_products:
            return values.new_zeros(())
        length = values.shape[-2] * values.shape[-1]
        return torch.linalg.vector_norm(values, 1, (-2, -1), keepdim=True) / length

    def _suits_one_pass(self, actual: Tensor) -> bool:
        return (
            self.device.type == "cpu"
            and actual.numel() >= _LEAST_TO_FUSE
            and has_compiler("cpu")
            and actual.dtype == self.ref.dtype
            and not actual.is_complex()
            and self.format.bits < 64
        )

    def _fused(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance
    ) -> Ratios | None:
        """The same as `_plain`, or None if a number is not finite. Beside such a format's
        roundings, a true value's residual is nothing."""
        true, mine, radius = (real_parts(x) for x in (truth.value, actual, truth.radius))
        operands = true, mine, radius, allowance.deviation, allowance.common, allowance.drift
        ratios, width = torch.empty(2, *true.shape, dtype=torch.float64), actual.shape[-1]
        scales = self._row_scales(true).expand(*actual.shape[:-1], 1, 1)
        fmt = self.format
        totals = importlib.import_module("accuracy.verdict.fused").weigh_rows(
            *(x.contiguous().view(-1, width).numpy() for x in (*operands, *ratios)),
            scales.contiguous().view(-1).numpy(),
            (fmt.epsilon, fmt.smallest_normal, self.rounding, self.least, float(self.atol)),
        )
        if not math.isfinite(totals.sum()):
            return None
        self.free += int(totals[-2])
        values, results, slack = self.sample.of(tile, true, mine, radius)
        errors = self._beyond_doubt(results - values, slack)
        sample = torch.stack([values, errors])[:, (values != 0) | (errors != 0)]
        self.evidence.add(torch.from_numpy(totals[:-2]), sample)
        return ratios[0], ratios[1]

    def _errors(self, actual: Tensor, truth: Precise) -> tuple[Tensor, Tensor, Tensor | None]:
        """The true values and the errors, both 0 outside the mask of those that count, if any."""
        device, counted = self.device, None
        true, slack = (real_parts(x, device) for x in (truth.value, truth.radius))
        error = real_parts(actual, device) - true
        if any(truth.residual.stride()) or truth.residual.numel() == 1:
            error -= real_parts(truth.residual.to(truth.value.dtype), device)
        wider = is_wider(actual.dtype, self.ref.dtype)
        if wider or not (error.sum() + slack.sum()).isfinite():
            counted = real_parts(actual, device).isfinite() & true.isfinite()
            if wider:
                counted &= round_to_format(true, self.format).isfinite() | (error != 0)
            true, slack = true.where(counted, 0), finite(slack)
            error = error.where(counted, 0).clamp_(-_LARGEST, _LARGEST)
        return true, self._beyond_doubt(error, slack), counted

    def _beyond_doubt(self, error: Tensor, radius: Tensor) -> Tensor:
        """In place: less what the true value's radius explains, and 0 if that is under atol."""
        error -= error.clamp(-radius, radius)
        return error.masked_fill_(error.abs() <= self.atol, 0) if self.atol else error

    def _where_modelled(self, deviation: Tensor, true: Tensor, counted: Tensor | None) -> Tensor:
        """Where the model has no deviation, that of one step stands in."""
        unmodelled = deviation.isnan() if counted is None else deviation.isnan() & counted
        if not unmodelled.any():
            return deviation.nan_to_num(0, math.inf)
        self.unmodelled = True
        least = one_step(true, self.format.dtype).deviation
        return torch.where(unmodelled, least, deviation.nan_to_num(0, math.inf))


def _of_elements(parts: Tensor) -> Tensor:
    """The larger of each element's components."""
    return parts[..., 0] if parts.shape[-1] == 1 else parts.amax(-1)
