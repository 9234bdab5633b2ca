"""The verdict on a result: its errors against the truth, and then against the budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy.budget import Allowance, Budget
from accuracy.budget.allowance import one_step
from accuracy.budget.noisy import finite, real_parts, rounding
from accuracy.budget.probes import root_mean_square
from accuracy.floats import FORMATS, Format, dtype_name, format_of, round_to_format
from accuracy.metrics import Summary, absolute_error, summarize, ulp_error
from accuracy.metrics.pairs import is_integer
from accuracy.oracle.truth.result import Precise
from accuracy.verdict.evidence import (
    BIAS_LIMIT,
    ELEMENT_LIMIT,
    Errors,
    independent_count,
)

_BY_SEVERITY = ("accurate", "within_budget", "undecided", "inaccurate", "wrong")
_KNOWN = {fmt.dtype for fmt in FORMATS} | {torch.complex32, torch.complex64, torch.complex128}


@dataclass(frozen=True, eq=False)
class Verdict:
    name: str
    reason: str = ""
    #: The test that failed: shape, dtype, special, integer, element, spread, bias, max_ulp or
    #: unknown.
    test: str = ""
    #: The share of elements whose budget exceeds their value.
    unconstrained: float = 0.0
    count: int = 0
    #: The elements that fail one by one, if any do.
    beyond: Tensor | None = None
    #: The element that is worst against the budget.
    index: tuple[int, ...] | None = None

    @property
    def ok(self) -> bool:
        return self.name in _BY_SEVERITY[:2]


def judge(
    budget: Budget,
    outputs: Sequence[Tensor],
    precise: Sequence[Precise],
    *,
    summaries: Sequence[Summary | None] | None = None,
    atol: float = 0.0,
    max_ulp: float | None = None,
) -> list[Verdict]:
    """A verdict for each output. Errors under `atol` are ignored; `max_ulp` replaces the budget."""
    verdicts = []
    for place, (actual, truth) in enumerate(zip(outputs, precise, strict=True)):
        verdict = _mismatch(actual, truth, budget.working_dtype)
        if verdict is None:
            summary = (summaries[place] if summaries else None) or summarize(actual, truth)
            case = _Case(budget, place, actual.detach(), truth, summary, atol)
            verdict = case.verdict() if max_ulp is None else case.against(max_ulp)
        if verdict.ok and truth.status == "unknown":
            unknown = int((~truth.known).sum())
            reason = f"{_share(unknown, truth)} no precise value: {truth.reason}"
            verdict = replace(verdict, name="undecided", reason=reason, test="unknown")
        elif truth.tied and not is_integer(truth.dtype) and verdict.test in _BY_VALUE:
            reason = "a tie was broken on the way, and this result may have broken it another way"
            verdict = replace(verdict, name="undecided", reason=reason, test="unknown")
        verdicts.append(replace(verdict, count=truth.shape.numel()))
    return verdicts


_BY_VALUE = ("element", "spread", "bias")


def overall(verdicts: Sequence[Verdict]) -> Verdict:
    """The worst of them, with `unconstrained` taken over all the elements."""
    count = sum(verdict.count for verdict in verdicts)
    free = sum(verdict.unconstrained * verdict.count for verdict in verdicts)
    worst = max(verdicts, key=lambda verdict: _BY_SEVERITY.index(verdict.name))
    return replace(worst, unconstrained=free / max(count, 1), count=count)


def _mismatch(actual: Tensor, truth: Precise, working_dtype: torch.dtype | None) -> Verdict | None:
    if actual.shape != truth.shape:
        reason = f"its shape is {tuple(actual.shape)} where fn's is {tuple(truth.shape)}"
        return Verdict("wrong", reason, "shape")
    own, wanted = actual.dtype, truth.dtype
    alike = {own, wanted} <= _KNOWN and own.is_complex == wanted.is_complex
    if own == wanted or (alike and (own == working_dtype or own.itemsize > wanted.itemsize)):
        return None
    reason = f"its dtype is {dtype_name(own)} where fn's is {dtype_name(wanted)}"
    return Verdict("wrong", reason, "dtype")


def _share(count: int, truth: Precise, one: str = "has", several: str = "have") -> str:
    total = truth.shape.numel()
    return f"{count} of {total} element{'s' * (total != 1)} {one if count == 1 else several}"


@dataclass(frozen=True, eq=False)
class _Case:
    """One output of the right shape and dtype."""

    budget: Budget
    place: int
    actual: Tensor
    truth: Precise
    summary: Summary
    atol: float

    @property
    def format(self) -> Format:
        own, wanted = format_of(self.actual.dtype), format_of(self.truth.dtype)
        return own if own.bits < wanted.bits else wanted

    def verdict(self) -> Verdict:
        summary = self.summary
        if not summary.count or summary.max_ulp == 0:
            return Verdict("accurate")
        if is_integer(self.truth.dtype):
            return self._of_integers()
        if not self.format.has_infinity and (verdict := self._with_saturation()):
            return verdict
        if summary.special_mismatches:
            return self._of_special_values()
        if summary.max_ulp > (4 if self.format.bits >= 32 else 1) or self._may_be_biased():
            return self._of_finite_values()
        if self._may_be_truncated() and not (verdict := self._of_finite_values()).ok:
            return verdict
        return Verdict("accurate")

    def _with_saturation(self) -> Verdict | None:
        """A format without infinities may overflow to its largest value just as well as to NaN."""
        actual, true = self.actual.double(), self.truth.value.to(self.actual.device)
        overflows = round_to_format(true, self.format).isnan() & (actual * true > 0)
        saturated = overflows & (actual.abs() == self.format.largest)
        if not saturated.any():
            return None
        as_nan = actual.masked_fill(saturated, math.nan).to(self.actual.dtype)
        verdict = replace(self, actual=as_nan, summary=summarize(as_nan, self.truth)).verdict()
        reason = f"{_share(int(saturated.sum()), self.truth, 'is', 'are')} saturated"
        return replace(verdict, name="within_budget", reason=reason) if verdict.ok else verdict

    def against(self, max_ulp: float) -> Verdict:
        if self.summary.special_mismatches:
            return self._of_special_values()
        if not self.summary.max_ulp > max_ulp:
            return Verdict("accurate" if self.summary.max_ulp <= 1 else "within_budget")
        errors = self._ulp_errors()
        beyond = errors > max_ulp
        if not beyond.any():
            return Verdict("within_budget", f"every error over {max_ulp:g} ULP is under atol")
        reason = f"{_share(int(beyond.sum()), self.truth, 'is', 'are')} off by more than "
        reason += f"{max_ulp:g} ULP, the worst by {float(errors.max()):.3g}"
        name = "wrong" if is_integer(self.truth.dtype) else "inaccurate"
        return self._failure(name, reason, "max_ulp", beyond, errors)

    def _ulp_errors(self) -> Tensor:
        errors = ulp_error(self.actual, self.truth).nan_to_num(0, math.inf)
        if self.atol:
            errors = errors.masked_fill(absolute_error(self.actual, self.truth) <= self.atol, 0)
        return errors.cpu()

    def _failure(self, name: str, reason: str, test: str, beyond: Tensor, size: Tensor) -> Verdict:
        worst = torch.unravel_index(size.masked_fill(~beyond, -1).argmax(), tuple(size.shape) or 1)
        index = tuple(map(int, worst))[: size.ndim]
        return Verdict(name, reason, test, beyond=beyond.to(self.actual.device), index=index)

    def _may_be_biased(self) -> bool:
        summary = self.summary
        lean = max(abs(summary.bias_ulp), abs(summary.outward_bias_ulp)) - BIAS_LIMIT
        scatter = 1.5 * max(summary.max_ulp, 1)  # three standard errors, times √count
        if lean <= scatter / math.sqrt(max(summary.finite, 1)):
            return False
        return lean > scatter / math.sqrt(independent_count(self.truth.value))

    def _may_be_truncated(self) -> bool:
        """Exact elements, such as a ReLU's zeros, hide a bias in the mean over all of them."""
        summary = self.summary
        lean = max(abs(summary.bias_ulp), abs(summary.outward_bias_ulp)) * summary.finite
        misrounded = (1 - summary.correctly_rounded) * summary.count
        return 0.9 < summary.max_ulp < 1.1 and misrounded >= 16 and lean > 0.9 * misrounded

    def _of_special_values(self) -> Verdict:
        actual, true = real_parts(self.actual), real_parts(self.truth.value)
        rounded = round_to_format(true, self.format)
        special = ~(actual.isfinite() & true.isfinite())
        special &= (actual != rounded) & ~(actual.isnan() & rounded.isnan())
        errors = self._ulp_errors()
        beyond = errors.isinf() & special.any(-1)
        verdict = self._failure("wrong", "", "special", beyond, errors)
        got, wanted = (x[verdict.index].item() for x in (self.actual, self.truth.value))
        reason = f"{_share(self.summary.special_mismatches, self.truth)} a wrong or missing NaN "
        return replace(verdict, reason=reason + f"or infinity, such as {got:.6g} for {wanted:.6g}")

    def _of_integers(self) -> Verdict:
        errors = self._ulp_errors()
        if not errors.any():
            return Verdict("within_budget", "every error is under atol")
        allowance = self.budget.allowance(self.place)
        beyond = (errors > 0) & ~allowance.reaches(self.actual.cpu(), self.truth.value.cpu())
        free = float(allowance.deviation.isinf().double().mean()) if not allowance.choice else 0.0
        if not beyond.any():
            flips = _share(int((errors > 0).sum()), self.truth, "differs", "differ")
            reason = f"{flips}, as rounding can flip the decision"
            return Verdict("within_budget", reason, unconstrained=free)
        if allowance.gap:
            return _unmodelled(allowance, "the integers differ")
        reason = f"{_share(int(beyond.sum()), self.truth)} a wrong value that no rounding explains"
        return replace(
            self._failure("wrong", reason, "integer", beyond, errors), unconstrained=free
        )

    def _of_finite_values(self) -> Verdict:
        actual, true, fmt = real_parts(self.actual), real_parts(self.truth.value), self.format
        counted = actual.isfinite() & true.isfinite()
        true = true.where(counted, 0)
        error = (actual - true - real_parts(self.truth.residual.to(self.truth.value.dtype))).where(
            counted, 0
        )
        if self.actual.dtype.itemsize > self.truth.dtype.itemsize:
            counted &= round_to_format(true, fmt).isfinite() | (error != 0)
        slack = finite(real_parts(self.truth.radius))
        error = (error.abs() - slack).clamp(min=0).copysign(error)
        error = error.masked_fill(error.abs() <= self.atol, 0)
        allowance = self._allowance(true)
        unmodelled = allowance.deviation.isnan() & counted
        least = one_step(true, fmt.dtype).deviation if unmodelled.any() else 0.0
        deviation = torch.where(unmodelled, least, allowance.deviation.nan_to_num(0, math.inf))
        deviation = deviation.maximum(rounding(true, fmt)).maximum(_underflow(true, fmt))
        free = (ELEMENT_LIMIT * allowance.deviation > true.abs().amax(-1, keepdim=True)) & counted
        # Exact zeros, such as a mask leaves, would only dilute the statistics.
        used = counted & ((true != 0) | (error != 0)) & deviation.isfinite()
        common, drift = allowance.common[used], allowance.drift[used]
        errors = Errors(true[used], error[used], deviation[used], common, drift, fmt)
        scores = torch.zeros_like(true).masked_scatter(used, errors.scores.abs()).amax(-1)
        verdict = self._by_tests(errors, scores)
        if not verdict.ok and self._unrelated(true, error):
            reason = f"the values are unrelated to the truth: {verdict.reason}"
            verdict = replace(verdict, name="wrong", reason=reason)
        elif not verdict.ok and (allowance.gap or unmodelled.any()) and not self._is_one_step():
            verdict = _unmodelled(allowance, f"errors reach {self.summary.max_ulp:.3g} ULP")
        return replace(verdict, unconstrained=float(free.any(-1).double().mean()))

    def _allowance(self, true: Tensor) -> Allowance:
        allowance = self.budget.allowance(self.place)
        if allowance.gap and self._is_one_step():
            step = one_step(true, self.truth.dtype)
            return Allowance(step.deviation, step.error.common.abs(), step.twin - true)
        return allowance

    def _is_one_step(self) -> bool:
        """A user's formula says that `fn` is one elementwise function, whatever it is made of."""
        program = self.budget.program
        shapes = [ref.shape for ref in program.inputs]
        outside = bool(program.undefined) and self.truth.status != "unchecked"
        return outside and bool(shapes) and all(x in (self.truth.shape, ()) for x in shapes)

    def _by_tests(self, errors: Errors, scores: Tensor) -> Verdict:
        beyond = scores > ELEMENT_LIMIT
        if beyond.any():
            excess = float(scores.max()) / ELEMENT_LIMIT
            reason = f"{_share(int(beyond.sum()), self.truth, 'is', 'are')} beyond the budget, "
            reason += (
                f"the worst by a factor of {excess:.3g}" if excess < math.inf else "which is 0"
            )
            return self._failure("inaccurate", reason, "element", beyond, scores)
        if len(errors.true) and (found := errors.spread() or errors.truncation() or errors.bias()):
            verdict = self._failure("inaccurate", found.reason, found.test, ~beyond, scores)
            return replace(verdict, beyond=None)
        reason = f"errors of up to {self.summary.max_ulp:.3g} ULP are what rounding explains"
        return Verdict("within_budget", reason + (", or are under atol" if self.atol else ""))

    def _unrelated(self, true: Tensor, error: Tensor) -> bool:
        """Errors of half the signal or more, unless both are dust beside the inputs."""
        noise, signal = (float(root_mean_square(x)) for x in (error, true))
        program = self.budget.program
        inputs = [program.leaves[ref] for ref in program.inputs if ref.dtype in _KNOWN]
        scale = max((float(root_mean_square(real_parts(x))) for x in inputs), default=0.0)
        dust = min(scale, 1.0) * max(self.format.epsilon, 2.0**-23) / 2
        return noise >= signal / 2 and noise > dust


def _underflow(true: Tensor, fmt: Format) -> Tensor:
    """Whatever the model says, one step of the smallest size is no fault."""
    return torch.full_like(true, max(fmt.smallest_subnormal / 4, 5e-324))


def _unmodelled(allowance: Allowance, what: str) -> Verdict:
    why = allowance.gap or "the computation leaves the range of float64"
    return Verdict("undecided", f"{what}, and there is no budget to hold that to: {why}", "unknown")
