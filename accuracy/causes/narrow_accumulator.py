"""A running sum or a row statistic is kept in too narrow a format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import correlation, rms, same, share
from accuracy.causes.emulation import (
    Change,
    EachStep,
    Emulator,
    Lanes,
    RunningSum,
    describe_step,
    directed,
    narrower_formats,
    nearest,
)
from accuracy.floats import TF32, Format, dtype_name, format_of
from accuracy.floats.tensor_cores import HOPPER, TensorCore
from accuracy.oracle.rules import Trait, depths, has_trait

# About what tensor cores keep of a float8 product's total, when they accumulate fast.
_FAST_TOTAL = replace(TF32, name="14 bits", precision=14)
_E4M3 = format_of(torch.float8_e4m3fn)
_SHORTEST = 8
# An emulated sum adds in a Python loop. One turn of it takes as long as this many elements do.
_TURN = 1000
# The elements that one emulation may add: for the usual sums, and for those in small blocks.
_WORK, _SIDE_WORK = 40_000_000, 4_000_000


def _formats(case: CaseFile) -> list[Format]:
    """The formats that are too narrow to accumulate this output in."""
    if case.format is None or case.census.longest_sum < _SHORTEST:
        return []
    if not case.sample.actual.any():
        return []
    if case.format.bits <= 16:
        return [case.format] if case.format.bits == 16 else []
    if not case.sample.finite[case.sample.bad].any():
        return []  # a sum that overflows does so in a narrower format too
    return [fmt for fmt in narrower_formats(case.format) if fmt != TF32]


def _cast(fmt: Format) -> Change:
    # Quicker than `nearest`, and a kernel's own additions round by way of float32 too.
    return lambda x: x.to(fmt.dtype).double()


def _affordable(case: CaseFile, block: int) -> bool:
    census = case.census
    work = (census.terms + _TURN * sum(length for length, _ in census.sums)) // block
    return work <= (_SIDE_WORK if 1 < block < 16 else _WORK)


class _OnFloat8Units(Emulator):
    """Multiplies codes on a tensor core. Each row and column may have been scaled before."""

    def __init__(self, unit: TensorCore) -> None:
        super().__init__()
        self.unit = unit

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        if a.ndim == 2 and (left := _as_codes(a)) and (right := _as_codes(b.mT)):
            totals = self.unit.product(left[0], right[0].mT).to(a.device).double()
            return totals * left[1] * right[1].mT
        return a @ b


def _as_codes(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """Codes and a scale for each row, up to a power of two, which changes no rounding."""
    top = rows.abs().amax(-1, keepdim=True)
    scales = torch.full_like(top, torch.nan)
    for code in (*range(448, 224, -32), 240):  # what the largest may be, but for its exponent
        codes = rows / (top / code)
        fits = ((nearest(_E4M3)(codes) - codes).abs() < 1e-6).all(-1, keepdim=True)
        scales = (top / code).where(fits & scales.isnan(), scales)
    return None if scales.isnan().any() else (nearest(_E4M3)(rows / scales), scales)


def _emulations(case: CaseFile) -> Iterator[Candidate]:
    if case.census.products and any(ref.dtype.itemsize == 1 for ref in case.leaves):
        for name, how in (("float8-fast", "with"), ("float8", "without")):
            text = f"the result of Hopper's float8 tensor cores {how} fast accumulation"
            yield text, case.emulate(_OnFloat8Units(HOPPER[name]))
    sums, longest = case.census.sums, case.census.longest_sum
    for fmt in _formats(case):
        if float(case.sample.relative.max()) < fmt.epsilon / 64 and not case.sample.mismatch.any():
            continue
        cast, kept = _cast(fmt), f"kept in {fmt.name}"
        if _affordable(case, 1):
            plain = case.emulate(RunningSum(cast))
            yield f"the result with left-to-right sums {kept}", plain
            if plain is not None and case.sample.reach(plain) < 0.1:
                continue  # no order of addition does much worse than that one
        for block in (2**k for k in range(10, 1, -1)):  # the quickest to emulate first
            if 4 * block <= longest and _affordable(case, block):
                text = f"the result with sums {kept} between blocks of {block} terms"
                yield text, case.emulate(RunningSum(cast, block, terms=False))
                yield text, case.emulate(RunningSum(cast, block))
                if not case.census.products:
                    text = f"the result with sums {kept} in {block} lanes"
                    yield text, case.emulate(Lanes(cast, block))
        if _affordable(case, 2):
            fused = case.emulate(RunningSum(cast, terms=False))
            yield f"the result with left-to-right sums {kept}", fused
            for place, (length, step) in enumerate(sums if 1 < len(sums) <= 3 else ()):
                text = f"the result with a sum of {length:,} terms in {step.name} {kept}"
                yield text, case.emulate(RunningSum(cast, only=place))
    if case.census.products and _formats(case) and longest >= 128 and _affordable(case, 16):
        for fmt, block in ((format_of(torch.float16), 16), (_FAST_TOTAL, 32)):
            text = f"the result with sums truncated to {fmt.name} between blocks of {block} terms"
            yield text, case.emulate(RunningSum(directed(fmt), block, terms=False))


@detector(Tier.EMULATED, rank=130)
def reproduced(case: CaseFile) -> Reproduction | None:
    def plausible() -> bool:
        if case.trace is not None:
            return bool(in_a_loop(case))
        # An error of a single narrow rounding needs no running sum to explain it.
        widest, largest = _formats(case)[0], float(case.sample.relative.max())
        return widest == case.format or largest > 2 * widest.epsilon

    return case.best(_emulations(case), plausible)


def may_have_stalled(case: CaseFile) -> bool:
    """A total that has outgrown its terms errs grossly, and alike on nearby inputs."""
    if not (formats := _formats(case)) or not _affordable(case, 1):
        return False
    running = case.emulate(RunningSum(_cast(formats[-1])))
    return running is not None and case.sample.fit(running).left < 0.5


@detector(Tier.TRACED, rank=20)
def in_a_loop(case: CaseFile) -> str | None:
    """The kernel's own chain of additions, or of multiplications where `fn` takes a product."""
    if case.format is None or case.is_elementwise:
        return None
    trace = case.trace
    if trace is None or not trace.formula_is_right:
        return None
    chained = Trait.ACCUMULATES | (
        Trait.MULTIPLIES if case.has(Trait.RUNNING_PRODUCT) else Trait.NONE
    )
    behind, enough = depths(trace.steps, chained), max(24, case.format.precision)
    narrow = [
        step
        for step in trace.steps
        if not step.outputs[0].is_discrete and format_of(step.outputs[0].dtype).precision < enough
    ]
    # A running sum is rounded again and again by one line of code; other steps run once.
    links = [s for s in narrow if behind[s.outputs[0]] > 1 and has_trait(s, chained | Trait.CAST)]
    levels: dict[str, set[int]] = {}
    for step in links:
        levels.setdefault(step.source, set()).add(behind[step.outputs[0]])
    links = [step for step in links if len(levels[step.source]) >= 3]
    if not links:
        return None
    reach = trace.reach_of(links)
    others = {s for s in narrow if not s.moves or has_trait(s, Trait.CAST)} - set(links)
    if reach < 0.2 or reach < 0.7 * trace.reach_of(others):
        return None
    step = next((s for s in links if has_trait(s, chained)), links[0])
    return (
        f"{describe_step(step)} rounds a running total to {dtype_name(step.outputs[0].dtype)} "
        f"{len(levels[step.source]):,} times over, and the error goes away in float64"
    )


@detector(Tier.TRACED, rank=60)
def in_a_statistic(case: CaseFile) -> str | None:
    """A sum that the kernel rounds to a half format and then goes on to use."""
    if case.format is None or case.format.bits > 16 or case.is_elementwise:
        return None
    trace = case.trace
    if trace is None or not trace.formula_is_right:
        return None
    last = trace.makers.get(trace.program.outputs[case.place])
    summed = last is not None and has_trait(last, Trait.REDUCTION | Trait.ACCUMULATES)
    steps = [
        step
        for step in trace.steps
        if (maker := trace.makers.get(step.outputs[0])) not in (None, last)
        and has_trait(maker, Trait.REDUCTION | Trait.PRODUCT if summed else Trait.REDUCTION)
        and step.outputs[0].dtype in (torch.float16, torch.bfloat16)
    ]
    if not steps or trace.reach_of(steps) < 0.4:
        return None
    step = trace.makers[trace.worst_of(steps).outputs[0]]
    return (
        f"the result of {describe_step(step)} is rounded to {case.format.name} before it is "
        "used, and the error goes away in float64"
    )


class _Partials(Emulator):
    """Adds to one sum's results the typical size of their `partial` sums, or of their terms."""

    def __init__(self, place: int, *, partial: bool) -> None:
        super().__init__()
        self.place, self.partial, self.results = place, partial, 0

    def _added(self, total: Tensor, parts: Tensor) -> Tensor:
        self.results = total.numel()
        sizes = parts.cumsum(0) if self.partial else parts
        return total + 1e-3 * sizes.square().mean(0).sqrt()

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        total = super().total(place, terms, running)
        if place != self.place or running:
            return total
        return self._added(total, terms.movedim(-1, 0)[..., None])

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        if place != self.place:
            return a @ b
        if not self.partial:
            return self._added(a @ b, (a.square() @ b.square()).sqrt()[None])
        parts = [x @ y for x, y in zip(a.chunk(16, -1), b.chunk(16, -2), strict=True)]
        return self._added(a @ b, torch.stack(parts))


def _follows_the_partial_sums(case: CaseFile) -> bool:
    """A rounded total errs most where it was large. A lost or narrow term errs anywhere alike."""
    sample, sums = case.sample, case.census.sums
    place = max(range(len(sums)), key=lambda place: (sums[place][0], place))
    spreads = [_Partials(place, partial=flag) for flag in (True, False)]
    partial, terms = map(case.emulate, spreads)
    if partial is None or terms is None:
        return False
    partial, terms = ((x - sample.truth).abs() for x in (partial, terms))
    usable = sample.finite & (terms > 0) & partial.isfinite()
    error, partial = ((x / terms)[usable] for x in (sample.error, partial))
    # An error that leans with the value, as a wrong factor's does, follows them too.
    outward = error * sample.truth[usable].sign()
    if len(error) < 16 or outward.mean().abs() > rms(error) / 3:
        return False
    if error.abs().median() < rms(error) / 3:  # a few outputs hold all of it
        return False
    return correlation(error.abs(), partial) * min(len(error), spreads[0].results) ** 0.5 > 4


@detector(Tier.PATTERN, rank=110)
def by_its_size(case: CaseFile) -> str | None:
    """Errors beyond what rounding the terms would make, and within those of a narrow sum."""
    sample = case.sample
    if case.format is None or not _formats(case) or not case.may_be_rounding():
        return None
    if case.trace is not None and case.trace.formula_is_right and case.format.bits > 16:
        return None  # its narrow steps are in plain sight
    if share((sample.blank | sample.mismatch)[sample.bad]) > 0.5:
        return None
    follows = _follows_the_partial_sums(case)
    if not follows and case.is_systematic is not False:
        return None
    block = next((size for size in (1, 16, 128) if _affordable(case, size)), None)
    for fmt in _formats(case) if block else ():
        if not (follows or same(_cast(fmt)(sample.actual), sample.actual).all()):
            continue
        running = case.emulate(RunningSum(_cast(fmt), block or 1))
        once = case.emulate(EachStep(nearest(fmt)), case.changed(nearest(fmt)))
        if running is None or once is None or not 0.3 <= sample.reach(running) <= 50:
            continue
        if fmt == case.format or sample.reach(once) < 0.4:
            how = "grow with the partial sums" if follows else "behave like rounding noise"
            return (
                f"the errors {how}, and are about the size that sums of "
                f"{case.census.longest_sum:,} terms make when they are kept in {fmt.name}"
            )
    return None
