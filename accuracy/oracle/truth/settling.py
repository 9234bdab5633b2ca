"""Settling each output in the cheapest arithmetic that suffices: intervals, Arb, then estimates."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from accuracy.floats import format_of
from accuracy.oracle.evaluation.estimates import Estimates
from accuracy.oracle.evaluation.evaluate import Outcome
from accuracy.oracle.evaluation.intervals import Intervals
from accuracy.oracle.limits import Limits, current_limits
from accuracy.oracle.program import Program, Ref, tensors_of
from accuracy.oracle.rules.values import Discrete
from accuracy.oracle.truth.bulk import settle_in_bulk
from accuracy.oracle.truth.draft import SHARE_OF_ERROR, Draft
from accuracy.oracle.truth.result import Precise
from accuracy.oracle.truth.solver import Output, Solver, component, flat

_CPU = torch.device("cpu")
#: Elements of an elementwise program in one interval pass: a CPU works within its cache.
_CHUNK = {"cpu": 2**16, "cuda": 2**24}
# Intervals widen by 3 to 5 bits at each matrix product, so after this many they settle nothing.
_DEEP = 8
# A deep program is estimated if Arb would need more than this share of the effort.
_SHARE_FOR_DEEP = 0.1
_PRODUCTS = ("mm", "matmul", "linear", "convolution", "attention")


def by_rules(
    program: Program,
    casts: str,
    measured: Sequence[Sequence[Tensor]],
    inputs: Sequence[Tensor] | None,
    *,
    use_mpmath: bool,
    escalate: bool,
) -> list[Precise]:
    """With `escalate`, intervals settle only the elements that they know exactly."""
    shapes, homes = [ref.shape for ref in program.outputs], [ref.device for ref in program.outputs]
    device, limits = _CPU, current_limits()
    # A sweep, which brings its own inputs, has tried runs already and needs each element's bound.
    in_bulk = inputs is None and program.is_elementwise and not (use_mpmath or escalate)
    if program.is_elementwise:
        inputs = torch.broadcast_tensors(
            *(inputs or [program.leaves[ref] for ref in program.inputs])
        )
        shapes, homes = [inputs[0].shape] * len(shapes), [inputs[0].device] * len(shapes)
        device, inputs = _with_float64(homes[0]), [x.detach().reshape(-1) for x in inputs]
    solver = Solver(program, casts, use_mpmath, inputs)
    drafts = [
        Draft(
            ref,
            shape,
            device,
            [results[index] for results in measured if len(results) == len(shapes)],
        )
        for index, (ref, shape) in enumerate(zip(program.outputs, shapes, strict=True))
    ]
    only_exact = use_mpmath or escalate
    deep = not only_exact and _is_too_deep(program, limits)
    if deep:
        for draft in drafts:
            for part in draft.parts:
                part.leave(torch.arange(draft.shape.numel()))
    else:
        left = settle_in_bulk(solver, drafts) if in_bulk else None
        _bound(solver, drafts, device, only_exact, left)
    out_of_effort = not deep and _refine(solver, drafts, limits, only_exact)
    if deep or (out_of_effort and not only_exact and not program.is_elementwise):
        _estimate(solver, drafts, limits)
    for draft in drafts if use_mpmath else ():
        draft.estimated = "mpmath gives no error bound"
    return [
        draft.finish(None if deep else Output(solver, index), _with_float64(home))
        for index, (draft, home) in enumerate(zip(drafts, homes, strict=True))
    ]


def _with_float64(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else _CPU


def _note(draft: Draft, outcome: Outcome) -> None:
    draft.reason = outcome.reason
    draft.tied = draft.tied or "tied" in outcome.caveats
    if "estimated" in outcome.caveats:
        draft.estimated = "one of its operators has no error bound in Arb"


def _bound(
    solver: Solver, drafts: list[Draft], device: torch.device, only_exact: bool, left: Tensor | None
) -> None:
    """The first pass, which keeps no graph. It covers the places `left`, or else all."""
    widths = [format_of(draft.ref.dtype).bits for draft in drafts if not draft.ref.is_discrete]
    intervals = Intervals(device, tight=max(widths, default=0) > 16)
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
    wanted = torch.cat([places for *_, places in work]).unique()
    out_of_effort = False
    for found in solver.rounds(wanted, limits):
        for index, draft, number, part, places in work:
            _note(draft, found.outcomes[index])
            # Decisions that only Arb could make may have narrowed the intervals.
            earlier, places = part.take_open(), found.covered(places)
            part.offer(places, found.enclose(index, number, places), only_exact=only_exact)
            places = part.take_open()
            part.leave(earlier)
            if draft.ref.is_discrete or found.outcomes[index].void:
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


def _estimate(solver: Solver, drafts: list[Draft], limits: Limits) -> None:
    """The last pass. An estimate is kept if its radius is small beside eager's mean error."""
    eager = tensors_of(solver.program.result)
    for draft, outcome, result in zip(drafts, solver.evaluate(Estimates()), eager, strict=True):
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
                    (result.imag if number else result.real).cpu() - found.low / 2 - found.high / 2
                ).abs()
                finite = error.isfinite()
                slack = SHARE_OF_ERROR * float(
                    error.where(finite, 0).sum() / finite.sum().clamp(min=1)
                )
            if len(places) == draft.shape.numel():
                part.offer(slice(0, None), flat(found, draft.shape), slack=slack)
            else:
                part.offer(places, flat(found, draft.shape, places), slack=slack)


def _is_too_deep(program: Program, limits: Limits) -> bool:
    """Whether intervals would be useless and Arb slow, judged from the shapes alone."""
    if any(not ref.is_discrete and format_of(ref.dtype).bits == 64 for ref in program.outputs):
        return False  # float64 estimates cannot measure float64
    depths: dict[Ref, int] = {}
    effort = 0
    for step in program.steps:
        is_product = any(word in step.name for word in _PRODUCTS)
        depth = max((depths.get(ref, 0) for ref in step.operands), default=0) + is_product
        depths.update(dict.fromkeys(step.outputs, depth))
        if not step.moves:
            effort += 4 * sum(ref.shape.numel() for ref in (*step.operands, *step.outputs))
    return max(depths.values(), default=0) > _DEEP and effort > limits.effort * _SHARE_FOR_DEEP
