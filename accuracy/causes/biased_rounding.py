"""Results are rounded in one direction, and not to the nearest value."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from accuracy.causes import quantizers
from accuracy.causes.case import Candidate, CaseFile, Reproduction
from accuracy.causes.detectors import Tier, detector
from accuracy.causes.elements import Elements, share
from accuracy.causes.emulation import DIRECTIONS, EachStep, RunningSum, directed
from accuracy.floats import Format, format_of
from accuracy.oracle.enclosures.functions import ROUND


def _of_the_output(case: CaseFile, fmt: Format) -> Iterator[Candidate]:
    sample = case.sample
    for name, direction in DIRECTIONS.items():
        rounded = directed(fmt, direction)(sample.truth)
        if fmt.bits == 64:  # only the residual knows on which side the truth lies
            side = sample.residual.sign()
            step = direction(sample.truth.sign() * 4 + side / 4) - sample.truth.sign() * 4
            rounded = torch.where(step == 0, sample.truth, sample.truth.nextafter(step * torch.inf))
        yield f"the precise result rounded {name}", rounded


def _on_the_way(case: CaseFile, fmt: Format) -> Iterator[Candidate]:
    census = case.census
    for name, direction in list(DIRECTIONS.items())[:3]:
        if len(case.steps) > 1:
            text = f"the result with every step rounded {name}"
            yield text, case.emulate(EachStep(directed(fmt, direction)))
    truncate = directed(fmt if fmt.bits > 16 else format_of(torch.float32))
    for block in (1, 4, 8, 16, 32):
        affordable = sum(n for n, _ in census.sums) <= 4096 * block and census.work < 1e7 * block
        if census.longest_sum >= 4 * block and affordable and fmt.bits == 32:
            text = "the result with running sums rounded toward zero"
            yield text, case.emulate(RunningSum(truncate, block, terms=False))


@detector(Tier.EMULATED, rank=30)
def reproduced(case: CaseFile) -> Reproduction | None:
    if case.format is None:
        return None
    # Any small bias resembles directed rounding, so the bits themselves must match.
    for candidate in _of_the_output(case, case.format):
        assert candidate[1] is not None
        fit = case.sample.fit(candidate[1])
        if fit.holds and fit.left <= 0.12 and fit.bits >= 8:
            return case.best([candidate])
    return None


@detector(Tier.EMULATED, rank=40)
def in_a_quantizer(case: CaseFile) -> Reproduction | None:
    if not case.census.quantizes or _only_rounds_to_integers(case):
        return None
    return case.best(quantizers.of_direction(case), most_left=0.1)


def _only_rounds_to_integers(case: CaseFile) -> bool:
    """Then the direction is all of its meaning, and another one is `logic`."""
    return case.is_one_operator and any(x.function is ROUND for x in case.census.decisions)


@detector(Tier.FITTED, rank=10)
def on_the_way(case: CaseFile) -> Reproduction | None:
    if case.format is None or case.subject is None or case.format.bits == 64:
        return None
    if not _is_small(case) or not case.may_be_rounding():
        return None
    return case.best(_on_the_way(case, case.format))


def _is_small(case: CaseFile) -> bool:
    """Whether one ULP for each step and each addition could make such errors."""
    assert case.format is not None
    roundings = 3 + len(case.steps) + (case.census.longest_sum if case.format.bits > 16 else 0)
    return float(case.sample.relative.max()) <= roundings * case.format.epsilon


@detector(Tier.PATTERN, rank=80)
def by_its_sign(case: CaseFile) -> str | None:
    """Errors of about one rounding that nearly all point the same way."""
    sample = case.sample
    if case.format is None or not _is_small(case) or not case.may_be_rounding():
        return None
    differs = sample.finite & (sample.actual != sample.rounded) & (sample.actual != 0)
    error, truth = sample.error[differs], sample.truth[differs]
    ulps = (error / sample.gap[differs]).abs()
    if len(truth.unique()) < 12 or share(differs) < 0.25:
        return None
    accumulates = case.census.sums and case.format.bits > 16
    if not accumulates and float(ulps.quantile(0.9)) > 1.5 + len(case.steps):
        return None
    sides = {
        "toward zero": error * truth < 0,
        "away from zero": error * truth > 0,
        "down": error < 0,
        "up": error > 0,
    }
    name = max(sides, key=lambda name: share(sides[name]))
    if share(sides[name]) < (0.9 if len(error) >= 100 else 0.99):
        return None
    if "zero" in name and not accumulates and _lean(sample)[1] < 0:
        return None
    return (
        f"{share(sides[name]):.0%} of the errors point {name}, and their median is "
        f"{float(ulps.median()):.2g} ULP"
    )


@detector(Tier.PATTERN, rank=90)
def under_noise(case: CaseFile) -> str | None:
    """A last cast that truncates, after sound roundings that keep its bits from matching."""
    if case.format is None or case.subject is None or not _is_small(case):
        return None
    ulps, lead = _lean(case.sample)
    if not -0.6 < ulps < -0.4 or lead < 3 or not case.may_be_rounding():
        return None
    return (
        f"the outputs fall short by {-ulps:.2f} ULP on average, at both ends of a binade alike, "
        "as after a cast that truncates"
    )


def _lean(sample: Elements) -> tuple[float, float]:
    """The mean outward error in ULP, and by how many standard errors that beats a wrong factor.

    A factor's error doubles from one end of a binade to the other, and a rounding's does not.
    """
    usable = sample[sample.distinct]
    usable = usable[usable.finite & usable.unit.isfinite() & (usable.truth != 0)]
    error = usable.error * usable.truth.sign() / usable.unit
    steps, scaled = usable.gap / usable.unit, usable.truth.abs() / usable.unit
    slopes = [x.dot(error) / x.dot(x) for x in (steps, scaled)]
    by_steps, by_factor = slopes[0] * steps, slopes[1] * scaled
    apart = by_steps - by_factor
    lead = apart.dot(error - (by_steps + by_factor) / 2) / (apart * (error - by_steps)).norm()
    return float(slopes[0]), float(lead.nan_to_num(0.0))
