"""Which of two operands is at fault, read off their measurements against one true value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from accuracy.analysis.disputes.closeness import Closeness
from accuracy.analysis.disputes.sides import Side, is_exact, program_of
from accuracy.analysis.seeking import is_small
from accuracy.analysis.tolerance import limits_covering
from accuracy.analysis.trial import Trial
from accuracy.backends.running import Run
from accuracy.floats import dtype_name, format_of
from accuracy.floats.dtypes import as_double, narrows
from accuracy.metrics import absolute_error
from accuracy.oracle.program import Program, cast_step, rewired
from accuracy.oracle.truth.api import settle
from accuracy.verdict.results import Measurement
from accuracy.words import FAULTY, Status, Verdict

NAMES = ("actual", "expected")
UNDECIDED, NEITHER, BOTH = "undecided", "neither is at fault", "both are at fault"

#: A side's error matters if it is this share of a difference that failed the test.
_MATERIAL = 1 / 4
#: A formula is far from its true value beyond this root mean square, in units of epsilon times a
#: typical value: in a half format, and in a wider one, whose sums are longer. Its largest error may
#: be eight times that. Errors that stay within twice that are slight.
_FAR_HALF, _FAR_WIDE = 4, 64
#: The other side shows that one can do better if it is so many times nearer.
_NEARER = 8
#: The causes that a program can have when no rounding is to blame.
_OF_MEANING = ("logic", "approximation", "tail", "layout", "special_values")


class Dispute:
    """Both operands, measured against the true value of one's program: that of the `author`."""

    def __init__(self, sides: tuple[Side, Side], author: int, closeness: Closeness | None) -> None:
        self.sides, self.author, self.closeness = sides, author, closeness
        mine, other = sides[author], sides[1 - author]
        program = _as_reference(mine, other)
        (ref,) = program.outputs
        value = other.value.to(ref.device).expand(ref.shape)
        # The flow calls the run of the program itself eager.
        runs = {
            "eager": Run(
                "ran", mine.value.to(ref.dtype), numerics=mine.numerics, device=mine.device
            ),
            "other": Run("ran", value, numerics=other.numerics, device=other.device),
        }
        if mine.program and mine.program.outputs[0].dtype != ref.dtype:
            runs["eager"] = replace(runs["eager"], numerics=mine.numerics | other.numerics)
        self.trial = Trial(program, runs, "auto", (program.given, {}))

    def measurement(self, place: int) -> Measurement:
        return self.trial.comparison["eager" if place == self.author else "other"]

    @cached_property
    def truth(self) -> Tensor:
        return as_double(self.measurement(0).precise.value)

    @property
    def unknown(self) -> str:
        """Why there is no true value, if there is none."""
        precise = self.measurement(0).precise
        return precise.reason or "it is unknown" if precise.status == Status.UNKNOWN else ""

    @cached_property
    def _errors(self) -> list[Tensor]:
        found = map(self.measurement, (0, 1))
        errors = (absolute_error(m.output, m.precise).to(self.truth.device) for m in found)
        return [x.nan_to_num(math.inf, math.inf) for x in errors]

    @cached_property
    def _format(self) -> tuple[float, float]:
        """The epsilon of the coarser side, and what is far in it."""
        dtypes = [x.value.dtype for x in self.sides]
        dtypes += [dtype for x in self.sides for dtype in x.narrowed.values()]
        floats = [x for x in dtypes if x.is_floating_point or x.is_complex] or [torch.float64]
        fmt = max(map(format_of, floats), key=lambda fmt: fmt.epsilon)
        return fmt.epsilon, _FAR_HALF if fmt.bits <= 16 else _FAR_WIDE

    def _spread(self, place: int) -> Tensor:
        """The finite errors, in units that results near zero do not inflate."""
        sizes = self.truth.abs().nan_to_num(0, 0)
        units = sizes.clamp(min=float(sizes.mean())) * self._format[0]
        return (self._errors[place] / units).nan_to_num(0, 0)

    def _is_slight(self, place: int) -> bool:
        inaccurate = self.measurement(place).verdict == Verdict.INACCURATE
        return inaccurate and float(self._spread(place).max()) <= 2 * self._format[1]

    def _is_material(self, place: int) -> bool:
        actual, expected = (as_double(x.value).to(self.truth.device) for x in self.sides)
        gaps = (actual - expected).abs().nan_to_num(math.inf, math.inf).where(actual != expected, 0)
        if self.closeness:
            failing = self.closeness.fails(actual, expected)
        else:
            failing = gaps >= gaps.max() / 2
        errors = self._errors[place]
        return bool((failing & (errors > 0) & (errors >= _MATERIAL * gaps)).any())

    def _would_fail(self, place: int) -> bool:
        """Whether the test would fail this side even against the true value."""
        value = self.sides[place].value
        return bool(self.closeness and self.closeness.fails(value, self.truth).any())

    def _distances(self, place: int) -> Iterator[float]:
        """Measures of one side's errors, each of which is far from 1 on."""
        (epsilon, far), spread = self._format, self._spread(place)
        yield float(spread.square().mean().sqrt()) / far
        yield float(spread.max()) / (8 * far)
        # A function's small values count as much as its large ones, but any sum has a few
        # results near zero: an eighth of them must have lost their digits.
        if self.trial.program.is_elementwise:
            tiny = format_of(self.sides[place].value.dtype).smallest_normal
            lost = self._errors[place] > 4 * far * epsilon * self.truth.abs().clamp(min=tiny)
            yield 8 * float(lost.double().mean())

    def is_far(self, place: int) -> bool:
        special = self.measurement(place).verdict == Verdict.WRONG
        return special or bool(self.differ_in_meaning) or max(self._distances(place)) > 1

    def _is_named_unstable(self) -> bool:
        m = self.measurement(self.author)
        if self.trial.program.outputs[0].is_discrete or max(self._distances(self.author)) <= 1:
            return False
        return m.verdict == Verdict.UNDECIDED or any(x.name == "cancellation" for x in m.causes)

    def is_unstable(self, other_fails: bool) -> bool:
        """The author's budget allows what its formula loses, however much that is."""
        if self.trial.program.outputs[0].is_discrete:
            return False
        if other_fails:  # it shows nothing of what can be had, so the cause must
            return self._is_named_unstable()
        pairs = zip(self._distances(self.author), self._distances(1 - self.author), strict=True)
        return any(mine > max(1, _NEARER * theirs) for mine, theirs in pairs)

    def fails(self, place: int) -> bool:
        """Whether it is not ok, by more than a slight weakness that the other has too."""
        if self.measurement(place).verdict not in FAULTY:
            return False
        return not (self._is_slight(place) and self._is_excused)

    def is_eagers(self, place: int) -> bool:
        """Whether it is only a slight weakness of the operators that state the mathematics."""
        return place == self.author == 1 and self._is_slight(place)

    def can_blame(self, place: int) -> bool:
        """Stored values may be right where the program that they are held to is not."""
        return not (place == 1 and self.author == 0 and self.sides[1].kind == "data")

    @cached_property
    def _is_excused(self) -> bool:
        return self.trial.is_excused("other") and not self.measurement(1 - self.author).ok

    @cached_property
    def at_fault(self) -> tuple[bool, bool]:
        found = [self.fails(place) and not self._is_slight(place) for place in (0, 1)]
        if not any(found):  # a slight weakness counts if it is what failed the test
            found = [
                self.fails(place) and self._is_material(place) and not self.is_eagers(place)
                for place in (0, 1)
            ]
        author, other = self.author, 1 - self.author
        if not found[author] and (self._is_material(author) or self._would_fail(author)):
            found[author] = self.is_unstable(found[other])
            # The wide budget of an unstable formula must not hide other mathematics.
            if not found[other] and self._is_named_unstable() and max(self._distances(other)) > 1:
                found[other] = bool(self.differ_in_meaning)
                found[author] |= found[other]
        return found[0], found[1]

    @cached_property
    def differ_in_meaning(self) -> bool | None:
        """Whether the other's own true value explains its distance. None if it has none."""
        place = 1 - self.author
        program = self.sides[place].program
        if program is None or not is_small(program):
            return None
        (own,) = settle(program)
        if own.status == Status.UNKNOWN:
            return None
        value, errors = as_double(own.value).to(self.truth.device), self._errors[place]
        apart = (value - self.truth).abs().nan_to_num(0, 0)
        return bool(apart.sum() > errors.nan_to_num(0, 0).sum() / 2)

    def tolerance(self) -> Closeness | None:
        """One that sound implementations pass, these two among them."""
        limits = limits_covering(self.trial, "other")
        found = Closeness(limits[1], limits[0]) if limits else None
        return None if found is None or found.fails(*(x.value for x in self.sides)).any() else found

    def describe(self, place: int) -> str:
        m, value = self.measurement(place), self.sides[place].value
        rounded = f"rounded to {dtype_name(m.output.dtype)}, " * (m.output.dtype != value.dtype)
        figures = ""
        if m.summary and m.max_ulp and not m.special_mismatches:
            figures = f", off by up to {m.max_abs:.3g} ({m.max_ulp:.3g} ULP), SNR {m.snr_db:.1f} dB"
        elif m.summary and not m.max_ulp:
            figures = ", off by 0"
        reason = f": {m.reason}" if not m.ok else ""
        return f"{NAMES[place] + ':':<9} {rounded}{m.verdict}{figures}{reason}"


def _as_reference(mine: Side, other: Side) -> Program:
    """With the casts that the test gave the other side's inputs, and in the dtype of its result."""
    program = mine.program
    assert program is not None
    steps, (ref,), through = [], program.outputs, {}
    for given, dtype in other.narrowed.items():
        if given in program.leaves and given not in mine.narrowed:
            down = cast_step(given, dtype)
            steps += [down, cast_step(down.outputs[0], given.dtype)]
            through[given] = steps[-1].outputs[0]
    steps += [rewired(step, through) for step in program.steps]
    ref = through.get(ref, ref)
    for dtype in (mine.value.dtype, other.value.dtype):
        if narrows(ref.dtype, dtype) or (ref.dtype, dtype) == (torch.complex128, torch.complex64):
            steps.append(cast_step(ref, dtype))
            ref = steps[-1].outputs[0]
    return program_of(steps, [ref], program.leaves, program.undefined)


@dataclass(frozen=True, eq=False)
class Settlement:
    words: str
    #: Why, if it is undecided.
    reason: str = ""
    dispute: Dispute | None = None

    def details(self) -> Iterator[str]:
        """The lines under the words. The search for causes makes the later ones slow."""
        if (dispute := self.dispute) is None:
            return
        author, other = dispute.author, 1 - dispute.author
        why = dispute.sides[other].reason
        lacks = f", since {NAMES[other]} has none ({why})" if why and author == 0 else ""
        yield f"the true value is that of {NAMES[author]}'s program{lacks}"
        yield from map(dispute.describe, (0, 1))
        if self.words == UNDECIDED:
            if dispute.at_fault[other]:
                causes = (x for x in dispute.measurement(other).causes if x.name in _OF_MEANING)
                yield from (f"how {NAMES[other]} differs: {x.evidence}" for x in causes)
            return
        for place in (0, 1):
            m, guilty = dispute.measurement(place), dispute.at_fault[place]
            if guilty and place == author and not dispute.fails(place):
                yield f"{NAMES[place]}'s own formula loses that much, though it need not be lost"
            differs = guilty and place == other and dispute.differ_in_meaning
            if differs:
                yield (
                    f"{NAMES[other]}'s program computes something else; if that is what you mean, "
                    f"correct {NAMES[author]}'s"
                )
            if guilty or (self.words == NEITHER and place == author):
                causes = (x for x in m.causes if not differs or x.name in _OF_MEANING)
                yield from (f"cause in {NAMES[place]}: {cause}" for cause in causes)
            if guilty and not differs and m.needs:
                yield f"{NAMES[place]}: {m.remedy}"
        if author == 0 and why and dispute.at_fault[1]:
            yield "if expected is your reference, it is actual's program that needs correcting"
        if self.words == NEITHER and (found := dispute.tolerance()):
            yield f"a tolerance that holds: atol={found.atol:g}, rtol={found.rtol:g}"


def hear_both(sides: tuple[Side, Side], closeness: Closeness | None) -> Dispute | str:
    """Against expected's true value, or else against actual's. Or why neither has one."""
    values = [x.value for x in sides]
    if len({(x.is_floating_point(), x.is_complex()) for x in values}) > 1:
        return "the operands are different kinds of number"
    reasons = [x.reason for x in sides]
    for author in (1, 0):
        if sides[author].program is None:
            continue
        if values[author].shape != torch.broadcast_shapes(*(x.shape for x in values)):
            reasons[author] = "it is broadcast against the other"
        elif not (reason := (dispute := Dispute(sides, author, closeness)).unknown):
            # As in `q @ r` against `a`: a copy has no budget to hold a computation to.
            copies = author == 1 and _only_copies(sides[1]) and not _only_copies(sides[0])
            if copies and dispute.fails(0) and dispute.differ_in_meaning is False:
                return Dispute(sides, 0, closeness)
            return dispute
        else:
            reasons[author] = reason
        lacking = replace(sides[author], kind="data", program=None, reason=reasons[author])
        sides = (sides[0], lacking) if author else (lacking, sides[1])
    return f"neither operand has a true value (actual: {reasons[0]}; expected: {reasons[1]})"


def rule(sides: tuple[Side, Side], closeness: Closeness | None) -> Settlement:
    dispute = hear_both(sides, closeness)
    if isinstance(dispute, str):
        return Settlement(UNDECIDED, dispute)
    other = 1 - dispute.author
    m = dispute.measurement(other)
    if m.verdict == Verdict.UNDECIDED and not dispute.at_fault[other]:
        return Settlement(UNDECIDED, m.reason, dispute)
    if dispute.at_fault[1] and not dispute.can_blame(1):
        reason = (
            "expected is not what actual's program computes, and nothing shows which is meant. If "
            "expected is your reference, correct actual; if it is your kernel, put it first"
        )
        return Settlement(UNDECIDED, reason, dispute)
    copied = _only_copies(dispute.sides[dispute.author]) and not _only_copies(sides[other])
    if copied and dispute.at_fault[other] and not dispute.is_far(other):
        reason = "the errors are of the size of rounding, and a copy of an input has no budget"
        return Settlement(UNDECIDED, reason, dispute)
    guilty = [name for name, found in zip(NAMES, dispute.at_fault, strict=True) if found]
    if not guilty and (m := dispute.measurement(dispute.author)).verdict == Verdict.UNDECIDED:
        return Settlement(UNDECIDED, m.reason, dispute)
    words = NEITHER if not guilty else BOTH if len(guilty) == 2 else f"{guilty[0]} is at fault"
    return Settlement(words, "", dispute)


def _only_copies(side: Side) -> bool:
    return side.program is not None and all(map(is_exact, side.program.steps))
