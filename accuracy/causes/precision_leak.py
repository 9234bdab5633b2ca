"""Part of the work is done in a narrower format."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import combinations, product

import torch
from torch import Tensor

from accuracy.causes import quantizers
from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.constants import least_squares, wrong_constants
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import counted, same, share
from accuracy.causes.emulation import (
    Change,
    EachStep,
    Emulator,
    describe_step,
    directed,
    narrower_formats,
    nearest,
)
from accuracy.floats import TF32, Format, dtype_name, format_of, ulp
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.program import Step
from accuracy.oracle.rules import Trait, has_trait


class _Factors(Emulator):
    """Rounds the operands of matrix products, as tensor cores do, or `only` one left operand."""

    def __init__(self, change: Change, only: int | None = None) -> None:
        super().__init__()
        self.change, self.only = change, only

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        if self.only is None:
            return self.change(a) @ self.change(b)
        return self.change(a) @ b if place == self.only else a @ b


class _Constants(Emulator):
    """Rounds every constant, or else just the `decays`, each b with its 1 − bⁿ and √(1 − bⁿ)."""

    def __init__(self, change: Change, decays: Collection[float]) -> None:
        super().__init__()
        self.change, self.decays = change, decays

    def constant(self, place: int, value: float) -> float:
        if value % 1 == 0:  # a count, which a kernel keeps as an integer
            return value
        for decay, root in product(self.decays if 1e-6 < value < 1 else (), (1, 2)):
            power = math.log1p(-(value**root)) / math.log(decay)
            if math.isclose(power, round(power), rel_tol=1e-9):
                return (1 - self._round(decay) ** round(power)) ** (1 / root)
        return value if self.decays and value not in self.decays else self._round(value)

    def _round(self, value: float) -> float:
        return float(self.change(torch.tensor(value, dtype=torch.float64)))


class _Scalars(Emulator):
    """Rounds each number as it meets a tensor, and so one that is derived, such as 1/√d."""

    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if any(x.ndim for x in operands):
            operands = tuple(x if x.ndim or x % 1 == 0 else self.change(x) for x in operands)
        return super().apply(function, *operands)


def _formats(case: CaseFile) -> list[Format]:
    if case.format is None:
        return [format_of(torch.float32), format_of(torch.float16), format_of(torch.bfloat16)]
    # Rounding to a format cannot make errors far smaller than its ULP everywhere.
    largest = float((case.sample.error / case.sample.truth).abs().nan_to_num(0.0).max())
    formats = narrower_formats(case.format)
    # Where fn works in a wider format than it returns, that work can leak too.
    dtypes = {*(step.dtype for step in case.steps), *(ref.dtype for ref in case.leaves)}
    if case.format.bits <= 16 and dtypes & {torch.float32, torch.float64}:
        halves = (format_of(torch.bfloat16), format_of(torch.float16))
        formats = list(dict.fromkeys([*halves, *formats]))
    if case.format.bits == 32 and case.census.products:  # it fits as well as float16 does
        formats.sort(key=lambda fmt: fmt != TF32)
    # Rounding a mask of −10⁴ to float8 makes NaNs, and what is left of a result then fits anything.
    peak = case.census.peak[0] if case.subject else 0.0
    formats = [f for f in formats if f.has_infinity or peak <= f.largest]
    # Zeros and infinities alone show a format's range, and nothing of its precision.
    actual = case.sample.actual[case.sample.bad]
    if share(actual.isfinite() & (actual != 0)) < 0.1:
        overflows = case.census.peak[0] > case.format.largest
        in_range = not overflows and (case.subject is None or case.can_emulate)
        return [f for f in formats if f.bits == 32 and in_range]
    # A difference of float32 values near 1 has the spacing of float16's smallest ones.
    top = float(case.sample.truth.abs().nan_to_num(0.0).max())
    formats = [f for f in formats if f.bits > 16 or top > 4 * f.smallest_normal]
    return [f for f in formats if largest > f.epsilon / 4096 or case.sample.mismatch.any()]


def _name(fmt: Format) -> str:
    return "TF32" if fmt == TF32 else fmt.name


def _changes(fmt: Format) -> dict[str, Change]:
    return {f"rounded to {_name(fmt)}": nearest(fmt), f"truncated to {_name(fmt)}": directed(fmt)}


def _emulations(case: CaseFile) -> Iterator[Candidate]:
    formats = _formats(case)
    narrower = [f for f in formats if case.format is None or f.precision < case.format.precision]
    for fmt in sorted(narrower, key=lambda fmt: fmt == TF32):  # no result is stored as TF32
        for to, change in _changes(fmt).items():
            yield f"the precise result {to}", change(case.sample.truth)
    for fmt in narrower if case.subject else ():
        for to, change in _changes(fmt).items():
            if case.census.products:
                text = f"the result with the operands of matrix products {to}"
                yield text, case.emulate(_Factors(change))
            emulated = case.emulate(leaves=case.changed(change))
            yield f"the result for inputs {to}", emulated
            if emulated is not None:
                yield f"the result with inputs and output {to}", change(emulated)
    for fmt in formats if case.subject else ():
        for text, values in _in_one_place(case, fmt):
            # float8 also wipes out small values, and so resembles any fault that ignores them.
            loose = fmt.bits <= 8 and values is not None and not case.sample.fit(values).complete
            yield text, None if loose else values


def _in_one_place(case: CaseFile, fmt: Format) -> Iterator[Candidate]:
    change, to = nearest(fmt), f"rounded to {_name(fmt)}"
    leaves = {ref: x for ref, x in case.changed(change).items() if not _fits(case.leaves[ref], fmt)}
    if len(case.steps) > 1:
        yield f"the result with every step {to}", case.emulate(EachStep(change), leaves)
    if fmt != TF32:
        for size in (1, 2) if len(case.leaves) <= 3 else (1,):
            for refs in combinations(list(leaves)[:4], size):
                text = f"the result with {' and '.join(map(case.name_of, refs))} {to}"
                yield text, case.emulate(leaves={ref: leaves[ref] for ref in refs})
        for step in [step for step in case.steps[:-1] if not step.moves][:10]:
            text = f"the result with {describe_step(step)} {to}"
            yield text, case.emulate(EachStep(change, step))
    for place in case.census.products[1:3]:
        text = f"the result with an operand of a product in {case.census.sums[place][1].name} {to}"
        yield text, case.emulate(_Factors(change, place))


@detector(Tier.EMULATED, rank=70)
def reproduced(case: CaseFile) -> Reproduction | None:
    # A kernel that only loses its small values is also near to a rounded result.
    lost = share((case.sample.actual == 0)[case.sample.bad]) > 0.3
    most_left = 0.01 if lost or case.subject is None else 1.0
    found = case.best(_emulations(case), case.may_be_rounding, most_left)
    # Zeros, and a few values at a jump of the function, match by luck.
    doubtful = lost or len(case.sample.distinct) < 16
    return None if found and doubtful and case.is_right(case.on_ordinary_values) else found


@detector(Tier.EMULATED, rank=50)
def in_a_quantizer(case: CaseFile) -> Reproduction | None:
    return quantizers.best(case, quantizers.of_precision, 0.1)


@detector(Tier.EMULATED, rank=110)
def in_constants(case: CaseFile) -> Reproduction | None:
    """A constant that was written, or stored, in a narrower format."""
    if case.subject is None or case.format is None:
        return _in_a_factor(case)
    return case.best(_with_narrow_constants(case), complete=True) or _in_a_derived_constant(case)


def _with_narrow_constants(case: CaseFile) -> Iterator[Candidate]:
    values = {value for value, _ in case.census.constants}
    decays = [value for value in values if 0.5 < value < 1]
    for fmt in (f for f in _formats(case) if values and f.bits > 8 and f != TF32):
        for to, change in _changes(fmt).items():
            faults = [_Scalars(change), _Constants(change, ()), _Constants(change, decays)]
            # A decay that alone becomes 1 may just as well have been left out.
            kept = bool(decays) and change(torch.tensor(max(decays), dtype=torch.float64)) < 1
            for fault in faults[: 1 + any(value % 1 for value in values) + bool(kept)]:
                yield f"the result with its constants {to}", case.emulate(fault)


def _in_a_factor(case: CaseFile) -> Reproduction | None:
    sample = case.sample
    excess = least_squares(sample, sample.truth, sample.truth)
    if case.format != format_of(torch.float64) or not 2**-32 < abs(excess) <= 2**-24:
        return None
    text = f"the precise result times {1 + excess:.12g}, as a constant in float32 would make it"
    return case.best([(text, sample.truth * (1 + excess))]) if len(sample.distinct) >= 4 else None


def _in_a_derived_constant(case: CaseFile) -> Reproduction | None:
    single = format_of(torch.float32)
    if case.format != format_of(torch.float64) or case.sample.relative.max() > 64 * single.epsilon:
        return None
    misfit = next(iter(wrong_constants(case)), None)
    if misfit is None or not single.epsilon / 512 < abs(misfit.found / misfit.value - 1) <= 2**-23:
        return None
    return case.reproduction(
        misfit.fit,
        f"the result with a constant of {describe_step(misfit.step)} off by a float32 rounding",
    )


def _is_narrow(step: Step, than: int) -> bool:
    dtype = step.outputs[0].dtype
    return not step.outputs[0].is_discrete and format_of(dtype).precision < than


@detector(Tier.TRACED, rank=40)
def in_a_step(case: CaseFile) -> str | None:
    """The kernel's own steps in a format narrower than the output's."""
    return _rounding_in(case, case.format.precision if case.format else 54)


@detector(Tier.TRACED, rank=70)
def in_a_half_step(case: CaseFile) -> str | None:
    """Its steps in the output's own half format, where a sound kernel keeps float32."""
    return _rounding_in(case, format_of(torch.float32).precision)


def _rounding_in(case: CaseFile, precision: int) -> str | None:
    trace = case.trace
    if trace is None or not trace.formula_is_right:
        return None
    steps = [step for step in trace.steps if _is_narrow(step, precision)]
    if steps and has_trait(steps[-1], Trait.CAST) and steps[-1] is trace.steps[-1]:
        steps.pop()  # the cast to the output's dtype
    if not steps or (trace.reach_of(steps) < 0.2 and _has_exact_narrow_steps(case)):
        return None
    step = trace.worst_of(steps)
    return (
        f"{describe_step(step)} works in {dtype_name(step.outputs[0].dtype)}, and the error "
        "goes away when the kernel's steps are run in float64"
    )


def _has_exact_narrow_steps(case: CaseFile) -> bool:
    # In a float64 kernel, only the narrow steps can be what running in float64 repaired.
    return case.format != format_of(torch.float64)


@detector(Tier.PATTERN, rank=100)
def on_a_grid(case: CaseFile) -> str | None:
    """Every output is a value of a narrower format, though the true values are not."""
    sample = case.sample
    if case.format is None or case.census.quantizes:  # a few levels fit any format
        return None
    for fmt in reversed(narrower_formats(case.format)):
        round_ = nearest(fmt)
        telling = sample.finite & (sample.actual != 0) & (round_(sample.rounded) != sample.rounded)
        count = len(sample.actual[telling].unique())
        unlikely = count * (case.format.precision - fmt.precision) >= 12
        near = share(sample.relative[telling] <= 8 * fmt.epsilon) >= 0.9
        coarse = share(sample.relative[telling] >= fmt.epsilon / 1024) >= 0.25
        fits = unlikely and near and coarse and same(round_(sample.actual), sample.actual).all()
        if fits and not _is_fixed_point(sample.actual[telling], fmt):
            finer = format_of(torch.float16)
            name = finer.name if fmt == TF32 and _fits(sample.actual, finer) else _name(fmt)
            verb = "is a" if len(case.whole) == 1 else "are"
            return (
                f"{counted(len(sample), len(sample))} {verb} {name} value{'s' * (verb == 'are')}, "
                "with errors of the size that this format makes"
            )
    return None


def _is_fixed_point(values: Tensor, fmt: Format) -> bool:
    """Whether only the large values use the format's last bit, as after a cancellation."""
    sizes = values.abs().unique()
    odd, count = (sizes / ulp(sizes, fmt)) % 2 == 1, len(sizes) // 4
    return count >= 12 and not odd[:count].any()


def _fits(values: Tensor, fmt: Format) -> bool:
    return bool(same(nearest(fmt)(values), values).all())


@detector(Tier.PATTERN, rank=150)
def by_its_size(case: CaseFile) -> str | None:
    """Errors that are noise, and as large as a narrower format would make them."""
    sample = case.sample
    if case.format is None or case.subject is None or not case.may_be_rounding():
        return None
    # Noise in an output that cannot be made again could have come from anywhere.
    if share(sample.bad) < 0.3 or case.subject.rerun is None or case.is_systematic is not False:
        return None
    ordinary = case.on_ordinary_values
    if ordinary is None or case.is_right(ordinary):
        return None
    # A polynomial's error may wave quickly, and a table gives one value for many inputs.
    if case.error_is_smooth or 2 * len(sample.actual.unique()) < len(sample.distinct):
        return None
    if case.format.bits <= 16 and case.has(Trait.RUNNING_PRODUCT):
        return None  # a running product in its own format makes as much noise
    for fmt in narrower_formats(case.format):
        # Errors as large as float8's could come from anything.
        if fmt.bits == 8 or ordinary.usual_error < fmt.epsilon / 200:
            break
        emulated = case.emulate(EachStep(nearest(fmt)), case.changed(nearest(fmt)))
        if emulated is not None and 0.25 <= sample.reach(emulated) <= 40:
            name = "float16 or TF32" if fmt.precision == 11 and case.format.bits > 16 else fmt.name
            return f"the errors behave like rounding noise, and are the size that {name} makes"
    return None
