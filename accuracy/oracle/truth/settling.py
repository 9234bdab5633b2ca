"""Settling each output in the cheapest arithmetic that suffices: intervals, Arb, then estimates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.floats import format_of, ulp
from accuracy.oracle.evaluation.estimates import Estimates
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.evaluation.fractions import Fractions
from accuracy.oracle.evaluation.intervals import Intervals
from accuracy.oracle.limits import Limits, current_limits
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.rules import depths, is_decision
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.values import Discrete
from accuracy.oracle.tiles.tiling import with_float64
from accuracy.oracle.truth.bulk import settle_in_bulk
from accuracy.oracle.truth.draft import SHARE_OF_ERROR, SHARE_OF_ULP, Draft, Part
from accuracy.oracle.truth.result import Precise
from accuracy.oracle.truth.solver import Output, Solver, component, flat

#: Elements of an elementwise program in one interval pass: a CPU works within its cache.
_CHUNK = {"cpu": 2**16, "cuda": 2**24}
# Intervals widen by 3 to 5 bits at each matrix product, so after this many they settle nothing.
_DEEP = 8
# A deep program is estimated if Arb would need more than this share of the effort.
_SHARE_FOR_DEEP = 0.1
# In a large program, this share of the effort goes to elements that are nearly settled.
_SHARE_FOR_NEAR_ZEROS = 0.01
# Arb spends at least this much effort on an element.
_LEAST_EFFORT = 20
# A value that is still undecided at this precision is taken for a tie.
_BITS_FOR_TIES = 1024


def by_rules(
    solver: Solver,
    measured: Sequence[Sequence[Tensor]],
    *,
    escalate: bool,
    deep: bool = False,
    part: bool = False,
    coarse: bool = False,
) -> list[Precise]:
    """With `escalate`, intervals settle only the elements that they know exactly.

    A `deep` program is only estimated. A `part` is one tile of a larger program. With `coarse`,
    products are first tried with their cheapest bound.
    """
    program, inputs, limits = solver.program, solver.inputs, current_limits()
    shapes, homes = [ref.shape for ref in program.outputs], [ref.device for ref in program.outputs]
    only_exact = solver.use_mpmath or escalate
    # A sweep, which brings its own inputs, has tried runs already and needs each element's bound.
    in_bulk = inputs is None and program.is_elementwise and not only_exact
    if program.is_elementwise:
        inputs = torch.broadcast_tensors(*(inputs or program.given))
        shapes, homes = [inputs[0].shape] * len(shapes), [inputs[0].device] * len(shapes)
        flat_inputs = [x.detach().reshape(-1) for x in inputs]
        solver = replace(solver, inputs=flat_inputs, device=with_float64(homes[0]), run=None)
    drafts = [
        Draft(
            ref,
            shape,
            solver.device,
            [results[index] for results in measured if len(results) == len(shapes)],
        )
        for index, (ref, shape) in enumerate(zip(program.outputs, shapes, strict=True))
    ]
    if deep:
        for draft in drafts:
            for each in draft.parts:
                each.leave(torch.arange(draft.shape.numel()))
        _estimate(solver, drafts, limits, deep=True)
    else:
        left = settle_in_bulk(solver, drafts) if in_bulk else None
        wavered = _bound(solver, drafts, only_exact, left, coarse)
        slacks = _slacks(drafts) if (part or solver.is_large) and not only_exact else {}
        nearly = bool(slacks) and all(x.within(slack).all() for x, slack in slacks.items())
        nearly &= not any(x.is_float64 for x in slacks)
        if coarse and not nearly:
            return by_rules(solver, measured, escalate=escalate, part=part)
        if wavered and not only_exact and _may_assume_ties(drafts):
            _settle_ties(solver, drafts, limits, part)
        if any(draft.is_open for draft in drafts):
            _settle_the_rest(solver, drafts, limits, only_exact, slacks, nearly)
    doubt = "mpmath gives no error bound" if solver.use_mpmath else program.estimated
    for draft in drafts:
        draft.estimated = doubt or draft.estimated
    return [
        draft.finish(None if deep else Output(replace(solver, run=None), index), with_float64(home))
        for index, (draft, home) in enumerate(zip(drafts, homes, strict=True))
    ]


def _may_assume_ties(drafts: list[Draft]) -> bool:
    """Where results are measured, since their budget allows either way from so near a jump."""
    parts = [part for draft in drafts for part in draft.parts]
    return all(x.measured and not x.is_float64 for x in parts) and any(len(x.open) for x in parts)


def _settle_ties(solver: Solver, drafts: list[Draft], limits: Limits, part: bool) -> None:
    """After a norm, a quantizer's ties have a square root that cancels, which no precision proves.
    So Arb gets a short try, and what it leaves is estimated."""
    if not (part or solver.is_large):
        effort, precision = limits.effort * _SHARE_FOR_DEEP, min(limits.precision, _BITS_FOR_TIES)
        _refine(solver, drafts, replace(limits, effort=effort, precision=precision), False)
    if any(draft.is_open for draft in drafts):
        _estimate(solver, drafts, limits)


def _settle_the_rest(
    solver: Solver,
    drafts: list[Draft],
    limits: Limits,
    only_exact: bool,
    slacks: Mapping[Part, float],
    nearly: bool,
) -> None:
    """Among 10⁸ sums a few come so near zero that no float64 bound resolves their last place,
    and Arb would take seconds over each. Their proved bounds stand, if those are negligible."""
    if only_exact or solver.program.is_elementwise:
        _refine(solver, drafts, limits, only_exact)
        return
    earlier = []
    for x, slack in slacks.items():
        if len(places := x.open[x.within(slack)]):
            value, radius = x.value[places], x.radius[places]
            # To measure an error, it is enough to know the size of the value as well.
            sized = (radius < value.abs() * SHARE_OF_ULP).cpu() & bool(x.measured)
            sized &= not x.is_float64
            x.fall_back(places[sized], value[sized], radius[sized])
            earlier.append((x, places, value, radius))
    allowed = replace(limits, effort=limits.effort * _SHARE_FOR_NEAR_ZEROS) if nearly else limits
    if sum(len(x.open) for x in slacks if x.is_float64) * _LEAST_EFFORT > limits.effort:
        allowed = replace(limits, effort=0)  # it could not finish
    out_of_effort = _refine(solver, drafts, allowed, only_exact)
    for x, *balls in earlier:
        x.fall_back(*balls)
    if out_of_effort and any(draft.is_open for draft in drafts):
        _estimate(solver, drafts, limits)


def _note(draft: Draft, outcome: Outcome) -> None:
    draft.reason = outcome.reason
    draft.tied = draft.tied or "tied" in outcome.caveats
    if "estimated" in outcome.caveats:
        draft.estimated = "one of its operators has no error bound in Arb"


def _bound(
    solver: Solver, drafts: list[Draft], only_exact: bool, left: Tensor | None, coarse: bool
) -> bool:
    """The first pass, which keeps no graph. It covers the places `left`, or else all.

    Returns whether it left a decision open.
    """
    widths = [format_of(draft.ref.dtype).bits for draft in drafts if not draft.ref.is_discrete]
    device = solver.device
    kind = Fractions if any(map(is_decision, solver.program.steps)) else Intervals
    intervals = kind(device, tight=max(widths, default=0) > 16 and not coarse)
    chunks: list[tuple[Tensor | slice | None, int]] = [(None, 0)]
    if solver.program.is_elementwise:
        count, size = drafts[0].shape.numel() if left is None else len(left), _CHUNK[device.type]
        spans = (slice(start, min(start + size, count)) for start in range(0, count, size))
        chunks = [(span if left is None else left[span], span.stop - span.start) for span in spans]
    for chunk, length in chunks:
        for draft, outcome in zip(drafts, solver.evaluate(intervals, chunk), strict=True):
            _note(draft, outcome)
            shape, places = (draft.shape, slice(0, None)) if chunk is None else ([length], chunk)
            for number, part in enumerate(draft.parts):
                value = outcome.value
                found = value if isinstance(value, Discrete) else component(value, number)
                part.offer(places, flat(found, shape), only_exact=only_exact)
    return isinstance(intervals, Fractions) and intervals.wavered


def _refine(solver: Solver, drafts: list[Draft], limits: Limits, only_exact: bool) -> bool:
    """The second pass, through Arb. Returns whether it ran out of effort."""
    undefined = set(solver.program.undefined.values())
    work = [
        (index, draft, number, part, part.take_open())
        for index, draft in enumerate(drafts)
        for number, part in enumerate(draft.parts)
        if len(part.open) and draft.reason not in undefined
    ]
    if not work:
        return False
    out_of_effort = False
    # The outputs of a large program are cut apart, each around its own elements.
    for group in [[x] for x in work] if solver.is_large else [work]:
        wanted = torch.cat([places for *_, places in group]).unique()
        for found in solver.rounds(wanted, limits, group[0][0]):
            for index, draft, number, part, places in group:
                places = found.covered(places)
                if found.outcomes:
                    _note(draft, found.outcomes[index])
                    # Decisions that only Arb could make may have narrowed the intervals.
                    earlier = part.take_open()
                    part.offer(places, found.enclose(index, number, places), only_exact=only_exact)
                    places = part.take_open()
                    part.leave(earlier)
                if draft.ref.is_discrete or not found.outcomes or found.outcomes[index].void:
                    part.leave(places)
                else:
                    part.accept(places, found.refine(index, number, places, part.judge))
            out_of_effort = out_of_effort or found.refinement.ran_out_of_effort
    for draft in drafts:
        draft.reason = draft.reason or (
            _past_effort(limits) if out_of_effort else _past_precision(limits)
        )
    return out_of_effort


def _past_effort(limits: Limits) -> str:
    return (
        f"it needs more than the effort limit of {limits.effort:g}; "
        "use fewer elements, or raise it with accuracy.limits(effort=...)"
    )


def _past_precision(limits: Limits) -> str:
    return (
        f"it is not settled within {limits.precision} bits and the effort limit: it may lie "
        "exactly on a jump or a pole, be out of an integer's range, or need more, which "
        "accuracy.limits allows"
    )


def _slacks(drafts: list[Draft]) -> dict[Part, float]:
    """For each part, a radius that is small beside the roundings of its typical element.

    Where Arb cannot afford a float64 result, such a bound still shows most faults in it.
    """

    def slack(x: Part) -> float:
        if x.format is None or not len(x.open) or (x.is_float64 and not x.measured):
            return 0.0
        fmt = torch.float32 if x.is_float64 else x.format
        return SHARE_OF_ULP * float(ulp(x.value.nan_to_num(0, 0, 0).abs().mean(), fmt))

    return {x: slack(x) for draft in drafts for x in draft.parts}


def _estimate(solver: Solver, drafts: list[Draft], limits: Limits, *, deep: bool = False) -> None:
    """The last pass. An estimate is kept if its radius is small beside eager's mean error, or
    beside the mean value where eager has not run."""
    eager = solver.program.eager or [ref.blank() for ref in solver.program.outputs]
    estimates = Estimates(solver.device, ties=bool(drafts[0].parts[0].measured))
    if decided := _early_decisions(solver) if deep else {}:
        outcomes = evaluate(solver.program, Math(estimates), given=decided)
    else:
        outcomes = solver.evaluate(estimates)
    for draft, outcome, result in zip(drafts, outcomes, eager, strict=True):
        if not draft.is_open:
            continue
        _note(draft, outcome)
        draft.reason = draft.reason or _past_effort(limits)
        draft.estimated = (
            "too deep or too large for a proof; the radius comes from perturbed float64 runs"
        )
        for number, part in enumerate(draft.parts):
            value, places, slack = outcome.value, part.take_open(), 0.0
            found = value if isinstance(value, Discrete) else component(value, number).interval()
            if not isinstance(found, Discrete) and solver.inputs is None:
                error = (
                    (result.imag if number else result.real).to(solver.device, torch.float64)
                    - found.low / 2
                    - found.high / 2
                ).abs()
                finite = error.isfinite()
                slack = SHARE_OF_ERROR * float(
                    error.where(finite, 0).sum() / finite.sum().clamp(min=1)
                )
            if len(places) == draft.shape.numel():
                part.offer(slice(0, None), flat(found, draft.shape), slack=slack)
            else:
                part.offer(places, flat(found, draft.shape, places.to(solver.device)), slack=slack)


def _early_decisions(solver: Solver) -> dict[Ref, Outcome]:
    """The integers that come from floats before any product, where Arb can prove them.

    An estimate cannot decide one that lies next to a jump, as T5's buckets of positions do.
    """
    program, device, products = solver.program, solver.device, depths(solver.program.steps)
    refs = [
        ref
        for step in program.steps
        for ref in step.outputs
        if ref.is_discrete and not products[ref] and not all(x.is_discrete for x in step.operands)
    ]
    if not refs or solver.run or solver.inputs is not None:
        return {}
    early = program.part(refs)
    early = replace(early, eager=early.replay())
    found = zip(refs, by_rules(replace(solver, program=early), (), escalate=False), strict=True)
    return {
        ref: Outcome(Discrete(x.value.to(device), None if x.known.all() else ~x.known.to(device)))
        for ref, x in found
        if x.known.any() and not x.tied
    }


def is_too_deep(program: Program, limits: Limits) -> bool:
    """Whether intervals would be useless and Arb slow, judged from the shapes alone."""
    if any(not ref.is_discrete and format_of(ref.dtype).bits == 64 for ref in program.outputs):
        return False  # float64 estimates cannot measure float64
    computing = (step for step in program.steps if not step.moves)
    effort = 4 * sum(ref.shape.numel() for x in computing for ref in (*x.operands, *x.outputs))
    deepest = max(depths(program.steps).values(), default=0)
    return deepest > _DEEP and effort > limits.effort * _SHARE_FOR_DEEP
