"""Results are rounded in one direction, and not to the nearest value."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from accuracy.causes.case import Candidate, Case, Reproduction
from accuracy.causes.elements import share
from accuracy.causes.emulation import Change, EachStep, RunningSum, directed
from accuracy.floats import Format, format_of

_DIRECTIONS: dict[str, Change] = {
    "toward zero": torch.trunc,
    "down": torch.floor,
    "up": torch.ceil,
    "away from zero": lambda x: x.abs().ceil().copysign(x),
    "with ties away from zero": lambda x: (x.abs() + 0.5).floor().copysign(x),
}


def _of_the_output(case: Case, fmt: Format) -> Iterator[Candidate]:
    sample = case.sample
    for name, direction in _DIRECTIONS.items():
        rounded = directed(fmt, direction)(sample.truth)
        if fmt.bits == 64:  # only the residual knows on which side the truth lies
            side = sample.residual.sign()
            step = direction(sample.truth.sign() * 4 + side / 4) - sample.truth.sign() * 4
            rounded = torch.where(step == 0, sample.truth, sample.truth.nextafter(step * torch.inf))
        yield f"the precise result rounded {name}", rounded


def _on_the_way(case: Case, fmt: Format) -> Iterator[Candidate]:
    census = case.census
    for name, direction in list(_DIRECTIONS.items())[:3]:
        if len(case.steps) > 1:
            text = f"the result with every step rounded {name}"
            yield text, case.emulate(EachStep(directed(fmt, direction)))
    truncate = directed(fmt if fmt.bits > 16 else format_of(torch.float32))
    for block in (1, 4, 8, 16, 32):
        affordable = sum(n for n, _ in census.sums) <= 4096 * block and census.work < 1e7 * block
        if census.longest_sum >= 4 * block and affordable and fmt.bits == 32:
            text = "the result with running sums rounded toward zero"
            yield text, case.emulate(RunningSum(truncate, block, terms=False))


def reproduced(case: Case) -> Reproduction | None:
    if case.format is None:
        return None
    # Any small bias resembles directed rounding, so the bits themselves must match.
    for candidate in _of_the_output(case, case.format):
        assert candidate[1] is not None
        fit = case.sample.fit(candidate[1])
        if fit.holds and fit.left <= 0.12 and fit.bits >= 8:
            return case.best([candidate])
    return None


def on_the_way(case: Case) -> Reproduction | None:
    if case.format is None or case.subject is None or case.format.bits == 64:
        return None
    if not _is_small(case) or not case.may_be_rounding():
        return None
    return case.best(_on_the_way(case, case.format))


def _is_small(case: Case) -> bool:
    """Whether one ULP for each step and each addition could make such errors."""
    assert case.format is not None
    roundings = 3 + len(case.steps) + (case.census.longest_sum if case.format.bits > 16 else 0)
    return float(case.sample.relative.max()) <= roundings * case.format.epsilon


def by_its_sign(case: Case) -> str | None:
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
    return (
        f"{share(sides[name]):.0%} of the errors point {name}, and their median is "
        f"{float(ulps.median()):.2g} ULP"
    )
