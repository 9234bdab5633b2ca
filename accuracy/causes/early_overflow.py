"""An intermediate value overflows, though the result would fit."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from accuracy.causes.case import Case, Reproduction
from accuracy.causes.elements import counted, share
from accuracy.causes.emulation import Change, EachPrimitive, EachStep, describe_step
from accuracy.causes.tracing import operator_of, run_wide
from accuracy.floats import Format, format_of
from accuracy.oracle.program import Step, collect

# These give an infinity at a pole, which is no overflow.
_POLES = {"div", "log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "masked_fill", "where"}


def _is_drastic(case: Case) -> bool:
    """An infinity on the way leaves an infinity, a NaN or a value unrelated to the truth."""
    sample = case.sample
    lost = ~sample.actual.isfinite() | (sample.error.abs() >= sample.truth.abs() / 2)
    return case.format is not None and share((lost & sample.rounded.isfinite())[sample.bad]) >= 0.3


def _overflowing(fmt: Format) -> Change:
    return lambda x: torch.where(x.abs() > fmt.largest, x * math.inf, x)


def reproduced(case: Case) -> Reproduction | None:
    if case.subject is None or case.format is None or not _is_drastic(case):
        return None
    peak, step = case.census.peak
    for fmt in dict.fromkeys((case.format, format_of(torch.float32), format_of(torch.float16))):
        # Where its own format overflows too, the result says nothing of a narrower one.
        if step is None or peak <= fmt.largest or fmt.largest < case.format.largest < peak:
            continue
        text = (
            f"the result when values beyond the range of {fmt.name} become infinite; "
            f"{describe_step(step)} reaches {peak:.3g}"
        )
        faults = (EachStep(_overflowing(fmt)), EachPrimitive(_overflowing(fmt)))
        if found := case.best((text, case.emulate(fault)) for fault in faults):
            return found
    return None


def of_both_signs(case: Case) -> str | None:
    """NaN in place of an overflow, as a sum of two opposite infinities gives."""
    sample, fmt = case.sample, case.format
    spoilt = sample.actual.isnan() & sample.truth.isfinite() & sample.rounded.isinf()
    if fmt is None or case.subject is None or not spoilt.any() or not case.census.sums:
        return None
    if not sample.mismatch[sample.bad].all() or not _are_finite(list(case.leaves.values())):
        return None
    return (
        f"{_described(case, spoilt, 'NaN')} where finite inputs give a sum beyond the range of "
        f"{fmt.name}, as happens when terms of both signs overflow"
    )


def behind_zeros(case: Case) -> str | None:
    """Zeros from dividing by an infinity, which flushing would give just as well."""
    sample = case.sample
    found = reproduced(case) if (sample.actual[sample.bad] == 0).all() else None
    return found.sentence if found and found.fit.exact else None


def in_a_step(case: Case) -> str | None:
    """A step of the kernel itself leaves the range of its dtype."""
    if not _is_drastic(case) or (trace := case.trace) is None:
        return None
    found: list[str] = []
    last = trace.makers.get(trace.program.outputs[case.place])
    overflows_anyway = bool(case.sample.rounded.isinf().any())

    def run(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, ref = run_wide(step, args, kwargs), step.outputs[0]
        if found or ref.is_discrete or not isinstance(result, Tensor) or not step.operands:
            return result
        if overflows_anyway and trace.makers.get(ref) is last:
            return result
        fmt, size = format_of(ref.dtype), result.abs()
        if (beyond := size.isfinite() & (size > fmt.largest)).any():
            found.append(f"reaches {float(size[beyond].max()):.3g}, beyond the range of {fmt.name}")
        elif size.isinf().any() and operator_of(step) not in _POLES and _are_finite((args, kwargs)):
            found.append(f"overflows {fmt.name}")
        if found:
            found[0] = f"{describe_step(step)} {found[0]}, though the true result is finite"
        return result

    trace.replay(run)
    return found[0] if found else None


def _are_finite(arguments: Any) -> bool:
    return all(torch.as_tensor(x).isfinite().all() for x in collect(arguments, Tensor | float))


def by_its_inputs(case: Case) -> str | None:
    """NaN, infinity or zero for a finite truth, from inputs that the usual formulas overflow on."""
    sample, fmt = case.sample, case.format
    if fmt is None or not _is_drastic(case):
        return None
    lost = sample.bad & sample.rounded.isfinite() & ~sample.actual.isfinite()
    zeroed = sample.bad & (sample.actual == 0)
    if case.subject is None:
        return _by_its_outputs(case, lost, fmt)
    if not (lost | zeroed).any():
        return None
    sources = [x[lost | zeroed] for x in case.arguments] or list(case.leaves.values())
    if case.is_complex:
        sources = [torch.view_as_real(x.resolve_conj()) for x in _complex_inputs(case)]
    sizes = [x.double().abs().nan_to_num(0.0, 0.0).max() for x in sources if x.numel()]
    largest, census = float(max(sizes, default=0.0)), case.census
    terms = max(census.longest_sum, 2)
    if census.peak[1] is not None and census.peak[0] > fmt.largest:
        route = f"{describe_step(census.peak[1])} reaches {census.peak[0]:.3g} on the way"
    elif largest * math.sqrt(terms) > math.sqrt(fmt.largest) and lost.any():
        route = f"the inputs reach {largest:.3g}, whose squares or sums leave its range"
    elif "exp" in census.functions and 2 * largest > math.log(fmt.largest) and lost.any():
        route = f"the inputs reach {largest:.3g}, whose exponentials leave its range"
    elif lost.any() and case.is_right_on_smaller_values:
        route = f"it is right on smaller inputs, so at {largest:.3g} a value leaves its range"
    else:
        return None
    what, mask = ("NaN or infinite", lost) if lost.any() else ("zero", zeroed)
    return f"{_described(case, mask, what)} where the truth fits {fmt.name}, and {route}"


def at_a_cutoff(case: Case) -> str | None:
    """Outputs turn to zero just where an exponential of the input overflows."""
    if case.format is None or "exp" not in case.census.functions:
        return None
    if (cutoff := case.cutoff) is None or not cutoff.is_sudden:
        return None
    for x in case.arguments:
        edge = float(x[cutoff.index]) * cutoff.scale
        for fmt in (case.format, format_of(torch.float32)):
            if math.isclose(abs(edge), math.log(fmt.largest), rel_tol=3e-3):
                return (
                    f"it gives zero beyond {edge:.4g}, where exp({abs(edge):.4g}) overflows "
                    f"{fmt.name}, though the true value there is {cutoff.size:.2g} in size"
                )
    return None


def _complex_inputs(case: Case) -> list[Tensor]:
    assert case.subject is not None
    return [x for x in case.subject.program.leaves.values() if x.is_complex()]


def _by_its_outputs(case: Case, lost: Tensor, fmt: Format) -> str | None:
    """With no inputs to go by: infinities of the right sign for just the largest values."""
    sample = case.sample
    if not lost.any() or not (sample.actual[lost] == sample.truth[lost].sign() * math.inf).all():
        return None
    smallest = float(sample.truth[lost].abs().min())
    if smallest < math.log(fmt.largest) / 2 or (sample.truth[sample.finite].abs() > smallest).any():
        return None
    return f"{_described(case, lost, 'infinite')}: those whose true value is {smallest:.3g} or more"


def _described(case: Case, mask: Tensor, what: str) -> str:
    count, sampled = int(mask.sum()), len(case.sample) < len(case.whole)
    outputs = counted(count, len(mask), "sampled outputs" if sampled else "outputs")
    return f"{outputs} {'is' if count == 1 else 'are'} {what}"
