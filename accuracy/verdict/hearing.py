"""Hearing one output: its errors against the truth, and then against the budget."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.budget import Allowance, Budget
from accuracy.budget.noisy import real_parts
from accuracy.budget.probes import root_mean_square
from accuracy.errors import AccuracyError
from accuracy.floats import Format, format_of, round_to_format, ulp
from accuracy.floats.dtypes import is_wider
from accuracy.internals import is_wrapper
from accuracy.metrics import Summary, absolute_error, summarize, ulp_error
from accuracy.metrics.summary import merge
from accuracy.oracle.program import Ref
from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.result import Precise
from accuracy.verdict import casts, excuses
from accuracy.verdict.evidence import BIAS_LIMIT, ELEMENT_LIMIT, Sample, independent_count
from accuracy.verdict.places import FailedElements
from accuracy.verdict.ruling import FLOATS, Ruling, mismatch
from accuracy.verdict.weighing import Weighing
from accuracy.words import FAULTY, Status, Verdict

_BY_VALUE = ("element", "spread", "bias")
_TOO_VAGUE = (
    "a true value that is not known finely enough to judge float64 by; use fewer elements, or "
    "allow more with accuracy.limits(effort=...)"
)
#: An error this many times its budget is one of a value that a sound kernel gets exactly.
_NO_BUDGET = 1e20
_REMEDY = "judge its layers or steps apart, as explain does, or in a wider dtype"


class Hearing:
    """Takes `actual` tile by tile: first a `look`, and then if need be it is `weigh`ed.

    Errors under `atol` are ignored, `max_ulp` replaces the budget, and the weaknesses of an
    `eager` result are excused.
    """

    def __init__(
        self,
        budget: Budget,
        ref: Ref,
        actual: Tensor,
        *,
        atol: float = 0.0,
        max_ulp: float | None = None,
        eager: Tensor | None = None,
    ) -> None:
        self.budget, self.ref, self.atol, self.max_ulp = budget, ref, atol, max_ulp
        self.actual, self.eager = actual.detach().to_dense(), eager
        self.mismatch = mismatch(actual, ref, budget.narrow)
        self.sample = Sample(ref.shape)
        #: For each tile, the figures of the output, and of what is left of it to judge.
        self._summaries: list[tuple[Summary, Summary]] = []
        self._true_sample: list[Tensor] = []
        self._weighed: set[Tile] = set()
        self._special, self._beyond = FailedElements(ref.shape), FailedElements(ref.shape)
        self._miscoded, self._skipping = FailedElements(ref.shape), casts.Skipping()
        self._example = self._unknown_reason = self._gap = ""
        self._tied = self._coarse = self._checked = self._rejects_zeros = False
        self._saturated = self._unknown = self._free = self._differing = self._flipped = 0

    @functools.cached_property
    def format(self) -> Format:
        own, wanted = self.actual.dtype, self.ref.dtype
        return format_of(own if is_wider(wanted, own) else wanted)

    @property
    def summary(self) -> Summary | None:
        """None if the output has another shape, or a dtype that is no known format."""
        return _merged([x for x, _ in self._summaries]) if self._summaries else None

    @functools.cached_property
    def _left(self) -> Summary:
        return _merged([x for _, x in self._summaries])

    # The errors

    def look(self, tile: Tile, truth: Precise) -> None:
        if truth.status == Status.UNKNOWN:
            self._unknown += int((~truth.known).sum())
            self._unknown_reason = self._unknown_reason or truth.reason
        self._tied |= truth.tied
        self._checked = truth.status != Status.UNCHECKED
        if self.actual.shape != self.ref.shape:
            return
        given = tile.of(self.actual)
        if self.mismatch:
            with contextlib.suppress(AccuracyError):  # a dtype that is no known format
                self._summaries.append((_summary(tile, given, truth),) * 2)
            return
        (actual, saturated), summary = self._to_judge(tile, truth), _summary(tile, given, truth)
        left = summary if self.eager is None and not saturated else _summary(tile, actual, truth)
        self._summaries.append((summary, left))
        self._saturated += saturated
        if self.ref.dtype.to_real() == torch.float64 and truth.status == Status.BOUNDED:
            self._coarse |= _is_coarse(truth, given)
        if left.special_mismatches:
            self._note_special_values(tile, actual, truth)
        if self.max_ulp is not None and left.max_ulp > self.max_ulp:
            self._beyond.add(tile, self._ulp_errors(actual, truth), self.max_ulp)
        if not self.ref.is_discrete and self.max_ulp is None and not self._is_large(left):
            self._true_sample.append(
                self.sample.of(tile, real_parts(truth.value, truth.value.device))[0]
            )

    def _to_judge(self, tile: Tile, truth: Precise) -> tuple[Tensor, int]:
        """A tile of the output, less what is excused, and how many elements are saturated.

        A format without infinities may overflow to its largest value just as well as to NaN.
        """
        actual = tile.of(self.actual)
        if self.eager is not None:
            actual = excuses.without_shared_errors(actual, tile.of(self.eager), truth)
        if self.ref.is_discrete or self.format.has_infinity or self.max_ulp is not None:
            return actual, 0
        true, largest = truth.value, self.format.largest
        wide = actual.to(true.device).double()
        extreme = wide.isnan() | (wide.abs() == largest)
        if not (extreme & (wide != true) & ~(wide.isnan() & true.isnan())).any():
            return actual, 0
        source = true if self._uncast is None else tile.of(self._uncast).to(true.device).double()
        overflows = round_to_format(source, self.format).isnan() & ~source.isnan()
        excused = overflows & extreme & ~(wide * source < 0)
        rounded = round_to_format(true, self.format)
        changed = excused & (wide.isnan() != rounded.isnan())
        return rounded.where(changed, wide).to(actual.dtype), int(changed.sum())

    @functools.cached_property
    def _uncast(self) -> Tensor | None:
        return casts.before_its_cast(self.budget.program, self.ref)

    def _ulp_errors(self, actual: Tensor, truth: Precise) -> Tensor:
        errors = ulp_error(actual, truth).nan_to_num(0, math.inf)
        if self.atol:
            errors = errors.masked_fill(absolute_error(actual, truth) <= self.atol, 0)
        return errors

    def _note_special_values(self, tile: Tile, actual: Tensor, truth: Precise) -> None:
        errors = self._ulp_errors(actual, truth)
        mine, true = (real_parts(x, errors.device) for x in (actual, truth.value))
        rounded = round_to_format(true, self.format)
        special = ~(mine.isfinite() & true.isfinite())
        special &= (mine != rounded) & ~(mine.isnan() & rounded.isnan())
        before = self._special.worst, self._special.index
        self._special.add(tile, (errors.isinf() & special.any(-1)).byte(), 0)
        if before != (self._special.worst, self._special.index):
            index = tile.local(self._special.index)
            got, wanted = (x[index].item() for x in (actual, truth.value))
            self._example = f"such as {got:.6g} for {wanted:.6g}"

    def _is_large(self, summary: Summary) -> bool:
        return summary.max_ulp > (0 if self.ref.is_discrete else 4 if self.format.bits >= 32 else 1)

    def _may_be_biased(self) -> bool:
        summary = self._left
        lean = max(abs(summary.bias_ulp), abs(summary.outward_bias_ulp)) - BIAS_LIMIT
        scatter = 1.5 * max(summary.max_ulp, 1)  # three standard errors, times √count
        if not lean > scatter / math.sqrt(max(summary.finite, 1)):
            return False
        count = independent_count(torch.cat(self._true_sample), self.ref.shape.numel())
        return lean > scatter / math.sqrt(count)

    def _may_be_truncated(self) -> bool:
        """Exact elements, such as a ReLU's zeros, hide a bias in the mean over all of them."""
        summary = self._left
        lean = max(abs(summary.bias_ulp), abs(summary.outward_bias_ulp)) * summary.finite
        misrounded = (1 - summary.correctly_rounded) * summary.count
        return 0.9 < summary.max_ulp < 1.1 and misrounded >= 16 and lean > 0.9 * misrounded

    @functools.cached_property
    def _is_pure_cast(self) -> bool:
        plain = self.actual.dtype == self.ref.dtype and not self.budget.numerics.intermediates
        return (
            plain
            and self.ref.dtype.itemsize <= 2
            and casts.is_pure_cast(self.budget.program, self.ref)
        )

    def _may_be_miscoded(self) -> bool:
        """One ULP is a whole code of a float8 result, and too much for a pure cast."""
        if self.ref.is_discrete or not self._left.correctly_rounded < 1:
            return False
        return self.ref.dtype.itemsize == 1 or self._is_pure_cast

    @functools.cached_property
    def _is_suspect(self) -> bool:
        """Once every tile has been seen: whether the output is not plainly accurate."""
        if self._coarse or self._is_large(self._left):
            return True
        return not self.ref.is_discrete and self._may_be_biased()

    def lacks(self, tile: Tile, *, so_far: bool = False) -> bool:
        """Whether it needs this tile's budget, judging by all the tiles or by those `so_far`."""
        if (
            self.mismatch
            or self.max_ulp is not None
            or self._special.count
            or tile in self._weighed
        ):
            return False
        if not self.ref.shape.numel():
            return False
        if so_far or self.ref.is_discrete:
            return bool(self._weighed) or self._is_large(self._summaries[-1][1])
        return self._is_suspect or self._may_be_truncated() or self._may_be_miscoded()

    # The budget

    def weigh(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor | None:
        """`budget` is the tile's own, among whose outputs this one has that `place`. Returns the
        errors of floats, in deviations."""
        self._weighed.add(tile)
        actual = self._to_judge(tile, truth)[0]
        if self.ref.is_discrete:
            self._differing += int(self._ulp_errors(actual, truth).count_nonzero())
        value, allowance = budget.following(place, actual, truth.value)
        self._gap = self._gap or allowance.gap
        if value is not truth.value:
            new, old = value.double(), truth.value.double()
            flipped = (new - old).abs() > truth.radius + new.abs() * 2.0**-40
            self._flipped += int(flipped.count_nonzero())
            truth = replace(
                truth, value=value.where(flipped, truth.value), residual=truth.residual * ~flipped
            )
        if self.ref.is_discrete:
            self._weigh_integers(tile, actual, truth, allowance)
            return None
        if self.ref.dtype.itemsize == 1 or self._is_pure_cast:
            self._check_codes(tile, actual, truth, allowance)

        def noise(mask: Tensor) -> float:
            found = budget.amplifier(place, mask)
            return found.noise if found else 0.0

        eager = None if self.eager is None else tile.of(self.eager)
        scores = self._weighing.add(tile, actual, truth, allowance, eager, noise)
        if (unquantized := budget.unquantized(place)) is not None:
            self._skipping.add(actual, truth.value, unquantized)
        self._free = self._weighing.free
        return scores

    def ratios(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor:
        """Looks and weighs, and gives each error over its limit. That is inf where a test fails
        that has no degrees, and NaN where a verdict would be `undecided`."""
        self.look(tile, truth)
        if (scores := self.weigh(tile, truth, budget, place)) is None:
            ratios = (self._ulp_errors(tile.of(self.actual), truth) > 0).double()
            outright = [self._beyond]
        else:
            ratios, outright = scores / ELEMENT_LIMIT, [self._miscoded]
        for failures in outright:
            ratios = failures.marked(tile, ratios)
        doubtful = truth.tied and scores is not None
        unmodelled = self._gap or (scores is not None and self._weighing.unmodelled)
        if doubtful or (unmodelled and not self._is_one_step()):
            ratios = ratios.masked_fill(ratios > 1, math.nan)
        ratios = self._special.marked(tile, ratios)
        return ratios.masked_fill(~truth.known.to(ratios.device), math.nan)

    def limits(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor | None:
        """The largest error that each float of a tile may have; NaN where there is no budget."""
        if self.ref.is_discrete:
            return None
        actual = tile.of(self.actual)
        allowance = budget.following(place, actual, truth.value)[1]
        limits = self._weighing.limits(actual, truth, allowance).clamp(min=self.atol)
        lacking = allowance.deviation.isnan().any(-1) | bool(allowance.gap)
        lacking &= not self._is_one_step()
        return limits.masked_fill(lacking | ~truth.value.isfinite().to(limits.device), math.nan)

    @functools.cached_property
    def _weighing(self) -> Weighing:
        return Weighing(self.budget, self.ref, self.format, self.atol, self._is_one_step())

    def _check_codes(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance
    ) -> None:
        right = round_to_format(truth.value, self.format)
        wrong = (actual.to(right.device).double() - right).abs() > self.atol
        if not self._is_pure_cast:
            wrong &= allowance.deviation[..., 0].to(right.device) == 0
        if self.budget.numerics.subnormals == "flush":
            wrong &= right.abs() >= self.format.smallest_normal
        self._miscoded.add(tile, (wrong & truth.known).byte(), 0)

    def _weigh_integers(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance
    ) -> None:
        device = allowance.deviation.device
        errors, true = self._ulp_errors(actual, truth).to(device), truth.value.to(device)
        self._beyond.add(tile, errors * ~allowance.reaches(actual.to(device), true), 0)
        self._free += 0 if allowance.choice else int(allowance.deviation.isinf().sum())
        zeros = torch.zeros_like(true)
        self._rejects_zeros |= bool(((true != zeros) & ~allowance.reaches(zeros, true)).any())

    def _is_one_step(self) -> bool:
        """A user's formula says that `fn` is one elementwise function, whatever it is made of."""
        program = self.budget.program
        shapes = [ref.shape for ref in program.inputs]
        outside = bool(program.undefined) and self._checked
        return outside and bool(shapes) and all(x in (self.ref.shape, ()) for x in shapes)

    # The verdict

    def ruling(self) -> Ruling:
        count = self.ref.shape.numel()
        ruling = self.mismatch or self._by_its_errors()
        if ruling.ok and self._unknown:
            reason = f"{self._share(self._unknown)} no precise value: {self._unknown_reason}"
            ruling = Ruling(Verdict.UNDECIDED, reason, "unknown")
        elif self._tied and not self.ref.is_discrete and ruling.test in _BY_VALUE:
            reason = "a tie was broken on the way, and this result may have broken it another way"
            ruling = replace(ruling, verdict=Verdict.UNDECIDED, reason=reason, test="unknown")
        elif ruling.ok and self._saturated:
            reason = (
                f"{self._share(self._saturated, 'is', 'are')} saturated, or NaN in place of that"
            )
            ruling = replace(ruling, verdict=Verdict.WITHIN_BUDGET, reason=reason)
        free = (
            0.0
            if ruling.verdict == Verdict.ACCURATE or self._special.count
            else self._free / max(count, 1)
        )
        return replace(ruling, unconstrained=free, count=count, excess=self._excess(ruling))

    def _excess(self, ruling: Ruling) -> float:
        if ruling.verdict in FAULTY and (ruling.test not in _BY_VALUE or self._miscoded.count):
            return math.inf
        if "_weighing" not in vars(self):
            return 0.0
        found = self._weighing
        return max(
            found.beyond.worst / ELEMENT_LIMIT, found.evidence.excess, ruling.test in _BY_VALUE
        )

    def _share(self, count: int, one: str = "has", several: str = "have") -> str:
        total = self.ref.shape.numel()
        return f"{count} of {total} element{'s' * (total != 1)} {one if count == 1 else several}"

    def _by_its_errors(self) -> Ruling:
        summary = self._left
        if not summary.count or (summary.max_ulp == 0 and not self._coarse):
            return Ruling(Verdict.ACCURATE)
        if summary.special_mismatches:
            share = self._share(summary.special_mismatches)
            reason = f"{share} a wrong or missing NaN or infinity, {self._example}"
            return _failure(Verdict.WRONG, reason, "special", self._special)
        if self.max_ulp is not None and self._coarse and not self._beyond.count:
            return Ruling(Verdict.UNDECIDED, f"some elements have {_TOO_VAGUE}", "unknown")
        if self.max_ulp is not None:
            return self._against(self.max_ulp)
        if self.ref.is_discrete:
            return self._of_integers()
        ruling = self._of_finite_values() if self._weighed else Ruling(Verdict.ACCURATE)
        return Ruling(Verdict.ACCURATE) if ruling.ok and not self._is_suspect else ruling

    def _against(self, max_ulp: float) -> Ruling:
        beyond = self._beyond
        if not self._left.max_ulp > max_ulp:
            return Ruling(Verdict.ACCURATE if self._left.max_ulp <= 1 else Verdict.WITHIN_BUDGET)
        if not beyond.count:
            return Ruling(Verdict.WITHIN_BUDGET, f"every error over {max_ulp:g} ULP is under atol")
        reason = f"{self._share(beyond.count, 'is', 'are')} off by more than "
        reason += f"{max_ulp:g} ULP, the worst by {beyond.worst:.3g}"
        return _failure(
            Verdict.WRONG if self.ref.is_discrete else Verdict.INACCURATE, reason, "max_ulp", beyond
        )

    def _of_integers(self) -> Ruling:
        if not self._differing:
            return Ruling(Verdict.WITHIN_BUDGET, "every error is under atol")
        flips = self._share(self._differing, "differs", "differ")
        if not self._beyond.count:
            if not self._rejects_zeros and self._differing > max(self.ref.shape.numel() / 4, 3):
                return _empty(flips)
            return Ruling(Verdict.WITHIN_BUDGET, f"{flips}, as rounding can flip the decision")
        if self._gap:
            return self._without_budget("the integers differ")
        reason = f"{self._share(self._beyond.count)} a wrong value that no rounding explains"
        return _failure(Verdict.WRONG, reason, "integer", self._beyond)

    def _of_finite_values(self) -> Ruling:
        ruling = self._by_tests()
        if ruling.ok:
            if vague := self._weighing.vague:
                return Ruling(Verdict.UNDECIDED, f"{self._share(vague)} {_TOO_VAGUE}", "unknown")
            return _empty(rows) if (rows := self._weighing.rows.unjudged()) else ruling
        if self._is_unrelated():
            reason = f"the values are unrelated to the truth: {ruling.reason}"
            return replace(ruling, verdict=Verdict.WRONG, reason=reason)
        if self._weighing.unmodelled or self._gap:
            return (
                ruling
                if self._is_one_step()
                else self._without_budget(f"errors reach {self._left.max_ulp:.3g} ULP")
            )
        return ruling

    def _by_tests(self) -> Ruling:
        if self._miscoded.count:
            reason = f"{self._share(self._miscoded.count)} the wrong code"
            return _failure(Verdict.INACCURATE, reason, "element", self._miscoded)
        beyond, found = self._weighing.beyond, self._weighing.evidence.finding()
        if beyond.count:
            excess = beyond.worst / ELEMENT_LIMIT
            # A fault in every element shows far more clearly in all of them than in the worst.
            reason = f"{found.reason}; " if found and excess < 2 else ""
            reason += f"{self._share(beyond.count, 'is', 'are')} beyond the budget, "
            reason += (
                f"the worst by a factor of {excess:.3g}" if excess < _NO_BUDGET else "which is 0"
            )
            return _failure(Verdict.INACCURATE, reason, "element", beyond)
        if found := found or self._skipping.finding():
            return _failure(Verdict.INACCURATE, found.reason, found.test, beyond)
        reason = f"errors of up to {self._left.max_ulp:.3g} ULP are what rounding explains"
        if self._flipped:
            reason = (
                f"{self._share(self._flipped, 'takes', 'take')} the other outcome of a decision "
                "that rounding can flip, and rounding explains the other errors"
            )
        return Ruling(Verdict.WITHIN_BUDGET, reason + (", or are under atol" if self.atol else ""))

    def _is_unrelated(self) -> bool:
        """Errors of half the signal or more, unless both are dust beside the inputs."""
        if not self._left.snr_db <= 20 * math.log10(2):
            return False
        program = self.budget.program
        given = (program.leaves[ref] for ref in program.inputs if ref.dtype in FLOATS)
        inputs = (x.to_dense() for x in given if not is_wrapper(x))
        samples = (x.flatten()[:: Sample(x.shape).step] for x in inputs)
        scale = max((float(root_mean_square(real_parts(x))) for x in samples), default=0.0)
        return self._left.rmse > min(scale, 1.0) * max(self.format.epsilon, 2.0**-23) / 2

    def _without_budget(self, what: str) -> Ruling:
        why = self._gap or "the computation leaves the range of float64"
        return Ruling(
            Verdict.UNDECIDED, f"{what}, and there is no budget to hold that to: {why}", "unknown"
        )


def _failure(verdict: Verdict, reason: str, test: str, failures: FailedElements) -> Ruling:
    return Ruling(
        verdict, reason + failures.where(), test, beyond=failures.mask, index=failures.index
    )


def _empty(what: str) -> Ruling:
    reason = (
        f"{what}, and rounding in fn could do as much, so that even zeros would pass; {_REMEDY}"
    )
    return Ruling(Verdict.UNDECIDED, reason, "unknown")


def _is_coarse(truth: Precise, actual: Tensor) -> bool:
    """Whether a radius is large beside both the last place and the error that it is to measure."""
    coarse = truth.radius > ulp(truth.value.abs(), torch.float64)
    return bool(
        coarse.any() and (coarse & (truth.radius > absolute_error(actual, truth) / 32)).any()
    )


def _summary(tile: Tile, actual: Tensor, truth: Precise) -> Summary:
    summary = summarize(actual, truth)
    index = summary.worst_index
    return summary if index is None else replace(summary, worst_index=tile.position(index))


def _merged(summaries: list[Summary]) -> Summary:
    """In the order of their worst elements, of which the first then stands."""
    return merge(sorted(summaries, key=lambda summary: summary.worst_index or ()))
