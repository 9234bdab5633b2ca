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
from accuracy.errors import AccuracyError
from accuracy.floats import Format, format_of, round_to_format, ulp
from accuracy.floats.dtypes import is_wider
from accuracy.metrics import Summary, absolute_error, summarize, ulp_error
from accuracy.metrics.summary import merge
from accuracy.oracle.program import Ref
from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.result import Precise
from accuracy.verdict import casts, excuses
from accuracy.verdict.evidence import BIAS_LIMIT, ELEMENT_LIMIT, Subsample, independent_count
from accuracy.verdict.places import FailedElements
from accuracy.verdict.ruling import mismatch
from accuracy.verdict.weighing import Weighing
from accuracy.words import Status


class Hearing:
    """Takes `actual` tile by tile: first a `look`, and then if need be it is `weigh`ed.
    `decide` gives the verdict.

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
        self.sample = Subsample(ref.shape)
        #: For each tile, the figures of the output, and of what is left of it to judge.
        self._summaries: list[tuple[Summary, Summary]] = []
        self._true_sample: list[Tensor] = []
        self.weighed: set[Tile] = set()
        #: Wrong NaNs and infinities; elements past `max_ulp`, or wrong integers; wrong codes.
        self.special, self.beyond, self.miscoded = (FailedElements(ref.shape) for _ in range(3))
        self.skipping = casts.Skipping()
        #: Words for a wrong special value, for why the truth is unknown, and for a budget's gap.
        self.example = self.unknown_reason = self.gap = ""
        #: Whether the truth broke a tie, is too coarse to judge by, or has an error bound.
        self.tied = self.coarse = self._checked = False
        #: Whether the budget of integers would reject a result of zeros.
        self.rejects_zeros = False
        #: Counts of elements: saturated, without a true value, and unconstrained; integers that
        #: differ; and those that take the other outcome of a doubtful decision.
        self.saturated = self.unknown = self.free = self.differing = self.flipped = 0

    @functools.cached_property
    def format(self) -> Format:
        own, wanted = self.actual.dtype, self.ref.dtype
        return format_of(own if is_wider(wanted, own) else wanted)

    @property
    def summary(self) -> Summary | None:
        """None if the output has another shape, or a dtype that is no known format."""
        return _merged([x for x, _ in self._summaries]) if self._summaries else None

    @functools.cached_property
    def left(self) -> Summary:
        return _merged([x for _, x in self._summaries])

    # The errors

    def look(self, tile: Tile, truth: Precise) -> None:
        if truth.status == Status.UNKNOWN:
            self.unknown += int((~truth.known).sum())
            self.unknown_reason = self.unknown_reason or truth.reason
        self.tied |= truth.tied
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
        self.saturated += saturated
        if self.ref.dtype.to_real() == torch.float64 and truth.status == Status.BOUNDED:
            self.coarse |= _is_coarse(truth, given)
        if left.special_mismatches:
            self._note_special_values(tile, actual, truth)
        if self.max_ulp is not None and left.max_ulp > self.max_ulp:
            self.beyond.add(tile, self._ulp_errors(actual, truth), self.max_ulp)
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
        before = self.special.worst, self.special.index
        self.special.add(tile, (errors.isinf() & special.any(-1)).byte(), 0)
        if before != (self.special.worst, self.special.index):
            index = tile.local(self.special.index)
            got, wanted = (x[index].item() for x in (actual, truth.value))
            self.example = f"such as {got:.6g} for {wanted:.6g}"

    def _is_large(self, summary: Summary) -> bool:
        return summary.max_ulp > (0 if self.ref.is_discrete else 4 if self.format.bits >= 32 else 1)

    def _may_be_biased(self) -> bool:
        summary = self.left
        lean = max(abs(summary.bias_ulp), abs(summary.outward_bias_ulp)) - BIAS_LIMIT
        scatter = 1.5 * max(summary.max_ulp, 1)  # three standard errors, times √count
        if not lean > scatter / math.sqrt(max(summary.finite, 1)):
            return False
        count = independent_count(torch.cat(self._true_sample), self.ref.shape.numel())
        return lean > scatter / math.sqrt(count)

    def _may_be_truncated(self) -> bool:
        """Exact elements, such as a ReLU's zeros, hide a bias in the mean over all of them."""
        summary = self.left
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
        if self.ref.is_discrete or not self.left.correctly_rounded < 1:
            return False
        return self.ref.dtype.itemsize == 1 or self._is_pure_cast

    @functools.cached_property
    def is_suspect(self) -> bool:
        """Once every tile has been seen: whether the output is not plainly accurate."""
        if self.coarse or self._is_large(self.left):
            return True
        return not self.ref.is_discrete and self._may_be_biased()

    def lacks(self, tile: Tile, *, so_far: bool = False) -> bool:
        """Whether it needs this tile's budget, judging by all the tiles or by those `so_far`."""
        if self.mismatch or self.max_ulp is not None or self.special.count or tile in self.weighed:
            return False
        if not self.ref.shape.numel():
            return False
        if so_far or self.ref.is_discrete:
            return bool(self.weighed) or self._is_large(self._summaries[-1][1])
        return self.is_suspect or self._may_be_truncated() or self._may_be_miscoded()

    # The budget

    def weigh(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor | None:
        """`budget` is the tile's own, among whose outputs this one has that `place`. Returns the
        errors of floats, in deviations."""
        self.weighed.add(tile)
        actual = self._to_judge(tile, truth)[0]
        if self.ref.is_discrete:
            self.differing += int(self._ulp_errors(actual, truth).count_nonzero())
        value, allowance = budget.following(place, actual, truth.value)
        self.gap = self.gap or allowance.gap
        if value is not truth.value:
            new, old = value.double(), truth.value.double()
            flipped = (new - old).abs() > truth.radius + new.abs() * 2.0**-40
            self.flipped += int(flipped.count_nonzero())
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
        scores = self.weighing.add(tile, actual, truth, allowance, eager, noise)
        if (unquantized := budget.unquantized(place)) is not None:
            self.skipping.add(actual, truth.value, unquantized)
        self.free = self.weighing.free
        return scores

    def ratios(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor:
        """Looks and weighs, and gives each error over its limit. That is inf where a test fails
        that has no degrees, and NaN where a verdict would be `undecided`."""
        self.look(tile, truth)
        if (scores := self.weigh(tile, truth, budget, place)) is None:
            ratios = (self._ulp_errors(tile.of(self.actual), truth) > 0).double()
            outright = [self.beyond]
        else:
            ratios, outright = scores / ELEMENT_LIMIT, [self.miscoded]
        for failures in outright:
            ratios = failures.marked(tile, ratios)
        doubtful = truth.tied and scores is not None
        unmodelled = self.gap or (scores is not None and self.weighing.unmodelled)
        if doubtful or (unmodelled and not self.is_one_step()):
            ratios = ratios.masked_fill(ratios > 1, math.nan)
        ratios = self.special.marked(tile, ratios)
        return ratios.masked_fill(~truth.known.to(ratios.device), math.nan)

    def limits(self, tile: Tile, truth: Precise, budget: Budget, place: int) -> Tensor | None:
        """The largest error that each float of a tile may have; NaN where there is no budget."""
        if self.ref.is_discrete:
            return None
        actual = tile.of(self.actual)
        allowance = budget.following(place, actual, truth.value)[1]
        limits = self.weighing.limits(actual, truth, allowance).clamp(min=self.atol)
        lacking = allowance.deviation.isnan().any(-1) | bool(allowance.gap)
        lacking &= not self.is_one_step()
        return limits.masked_fill(lacking | ~truth.value.isfinite().to(limits.device), math.nan)

    @functools.cached_property
    def weighing(self) -> Weighing:
        return Weighing(self.budget, self.ref, self.format, self.atol, self.is_one_step())

    def _check_codes(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance
    ) -> None:
        right = round_to_format(truth.value, self.format)
        wrong = (actual.to(right.device).double() - right).abs() > self.atol
        if not self._is_pure_cast:
            wrong &= allowance.deviation[..., 0].to(right.device) == 0
        if self.budget.numerics.subnormals == "flush":
            wrong &= right.abs() >= self.format.smallest_normal
        self.miscoded.add(tile, (wrong & truth.known).byte(), 0)

    def _weigh_integers(
        self, tile: Tile, actual: Tensor, truth: Precise, allowance: Allowance
    ) -> None:
        device = allowance.deviation.device
        errors, true = self._ulp_errors(actual, truth).to(device), truth.value.to(device)
        self.beyond.add(tile, errors * ~allowance.reaches(actual.to(device), true), 0)
        self.free += 0 if allowance.choice else int(allowance.deviation.isinf().sum())
        zeros = torch.zeros_like(true)
        self.rejects_zeros |= bool(((true != zeros) & ~allowance.reaches(zeros, true)).any())

    def is_one_step(self) -> bool:
        """A user's formula says that `fn` is one elementwise function, whatever it is made of."""
        program = self.budget.program
        shapes = [ref.shape for ref in program.inputs]
        outside = bool(program.undefined) and self._checked
        return outside and bool(shapes) and all(x in (self.ref.shape, ()) for x in shapes)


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
