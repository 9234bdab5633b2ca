"""Small values are replaced by zero."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import share
from accuracy.causes.emulation import Change, EachPrimitive, EachStep
from accuracy.floats import Format, format_of


def _flushing(fmt: Format) -> Change:
    return lambda x: torch.where(x.abs() < fmt.smallest_normal, x * 0, x)


def _emulations(case: CaseFile, fmt: Format) -> Iterator[Candidate]:
    flush, flushed = _flushing(fmt), f"subnormal {fmt.name}"
    yield f"the precise result with {flushed} values set to zero", flush(case.sample.truth)
    if case.subject is not None:
        leaves = case.changed(flush)
        yield f"the result with {flushed} inputs read as zero", case.emulate(leaves=leaves)
        text = f"the result with every {flushed} value set to zero"
        yield text, case.emulate(EachStep(flush))
        yield text, case.emulate(EachStep(flush), leaves)
        yield text, case.emulate(EachPrimitive(flush))
        yield text, case.emulate(EachPrimitive(flush), leaves)


def _fades(case: CaseFile) -> bool:
    """A few zeros may be the end of a cancellation, which loses its digits before it gets there."""
    return bool(case.sample.bad.sum() < 16) and case.cutoff is not None and case.cutoff.is_gradual


@detector(Tier.DIRECT, rank=100)
def of_subnormals(case: CaseFile) -> str | None:
    if case.format is None:
        return None
    whole = case.whole
    zeroed = whole.bad & (whole.actual == 0)
    tiny = (whole.rounded != 0) & (whole.truth.abs() < case.format.smallest_normal)
    # One subnormal that survives shows that something else made the zeros.
    survives = whole.actual[tiny & (whole.rounded.abs() < case.format.smallest_normal)].any()
    if torch.equal(zeroed, whole.bad) and not (zeroed & ~tiny).any() and not survives:
        if _fades(case):
            return None
        return (
            f"it gives zero for every true value that is subnormal in {case.format.name} "
            f"({int(tiny.sum()):,} of {len(whole):,}), and is right elsewhere"
        )
    return None


def _meets(case: CaseFile, fmt: Format) -> bool:
    """Values far below another format's normal range do not show where the zeros begin."""
    sizes = (
        x.double().abs() / fmt.smallest_normal for x in (case.sample.truth, *case.leaves.values())
    )
    near = any(((size >= 1 / 16) & (size < 1)).any() for size in sizes)
    return near and bool(case.sample.actual.any())


@detector(Tier.EMULATED, rank=20)
def reproduced(case: CaseFile) -> Reproduction | None:
    if case.format is None:
        return None
    if _fades(case):
        return None
    others = (format_of(torch.float32), format_of(torch.float16))
    formats = dict.fromkeys((case.format, *(fmt for fmt in others if _meets(case, fmt))))
    return case.best(candidate for fmt in formats for candidate in _emulations(case, fmt))


@detector(Tier.PATTERN, rank=60)
def below_a_threshold(case: CaseFile) -> str | None:
    """Every small output is zero, and nothing else is wrong."""
    whole = case.whole
    zeroed = whole.bad & (whole.actual == 0) & whole.finite
    if case.format is None or share(zeroed[whole.bad]) < 0.98:
        return None
    size = whole.truth.abs().nan_to_num(0.0, 0.0)
    threshold = float(size[zeroed].max())
    below = (size > 0) & (size <= threshold / 2) & whole.rounded.ne(0)
    if threshold > 1e-2 * max(1.0, float(size.max())) or share(whole.actual[below] != 0) > 0.02:
        return None
    if not whole.actual.any() and case.cutoff is None:  # nothing shows where the zeros end
        return None
    if case.cutoff is not None and not case.cutoff.is_sudden:
        return None
    return (
        f"it gives zero for true values of up to {threshold:.3g} "
        f"({int(zeroed.sum()):,} of {len(whole):,}), and is right elsewhere"
    )
