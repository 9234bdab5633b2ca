"""How much of the outputs' error each step is responsible for.

To first order the error is e = Σ Jᵢδᵢ, where δᵢ is what step i adds and Jᵢ the derivative of the
outputs by its result. So ⟨e, Jᵢδᵢ⟩ / ⟨e, e⟩ is its share, and one backward pass gives them all.
Where that sum misses 1, as past a NaN or a decision, bisection finds the step instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.gaps import Gap, dot, norm
from accuracy.analysis.explain.ledger import Ledger
from accuracy.analysis.explain.parts import Values
from accuracy.analysis.explain.subject import Inquiry
from accuracy.oracle.program import Ref, Step, substitute
from accuracy.oracle.truth.rerun import run_wide

_LARGEST_REMAINDER = 0.25


def linear_shares(subject: Inquiry, ledger: Ledger) -> dict[Step, float] | None:
    """Every step's share, or None if the program is not near enough to linear in its errors."""
    gaps = subject.gaps(ledger.seen)
    if any(gap.wrong.any() or not gap.known for gap in gaps):
        return None
    pulls: Values = {}
    for ref, weight in zip(subject.program.outputs, _weights(gaps), strict=True):
        pulls[ref] = pulls.get(ref, 0) + weight
    shares = dict.fromkeys(subject.program.steps, 0.0)
    for step in reversed(subject.live):
        pulled = {
            ref: pulls.pop(ref) for ref in step.outputs if ref in pulls and not ref.is_discrete
        }
        shares[step] = sum(
            (dot(pull, ledger.addition(ref)) for ref, pull in pulled.items() if ref in ledger.seen),
            0.0,
        )
        try:
            earlier = _pull_back(subject, ledger, step, pulled)
        except (RuntimeError, TypeError):  # it has no derivative, or no float64 kernel
            return None
        for ref, pull in earlier.items():
            pulls[ref] = pulls.get(ref, 0) + pull
    return shares if abs(sum(shares.values()) - 1) <= _LARGEST_REMAINDER else None


def _weights(gaps: list[Gap]) -> list[Tensor]:
    """Tensors whose products with the errors sum to 1, each output weighing as its own error."""
    sizes = [0.0 if gap.discrete or not math.isfinite(gap.size) else gap.size for gap in gaps]
    whole = math.hypot(*sizes)
    return [
        gap.difference / norm(gap.difference) * ((size / whole) ** 2 / norm(gap.difference))
        if size
        else torch.zeros_like(gap.difference)
        for gap, size in zip(gaps, sizes, strict=True)
    ]


def _pull_back(subject: Inquiry, ledger: Ledger, step: Step, pulled: Values) -> Values:
    """The derivative of one step, halfway between its true operands and those that it got."""
    varied = [ref for ref in dict.fromkeys(step.operands) if ref in ledger.local]
    varied = [ref for ref in varied if not ref.is_discrete]
    if not pulled or not varied:
        return {}

    def operand(ref: Ref) -> Tensor:
        if ref not in ledger.local:
            return subject.eager[ref].detach().cpu()
        held = (ledger.seen[ref] if ref in ledger.seen else ledger.local[ref].value).detach().cpu()
        if ref.is_discrete:
            return held.to(ref.dtype)
        true = subject.truth[ref].value.cpu()
        middle = held.to(true.dtype) / 2 + true / 2
        return middle.where(middle.isfinite(), true).requires_grad_()

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        operands = {ref: operand(ref) for ref in dict.fromkeys(step.operands)}
        arguments = substitute(
            (step.args, step.kwargs), torch.device, lambda _: torch.device("cpu")
        )
        args, kwargs = substitute(arguments, Ref, operands.__getitem__)
        results = dict(zip(step.outputs, step.select(run_wide(step, args, kwargs)), strict=True))
        refs = [ref for ref in pulled if results[ref].requires_grad]
        if not refs:
            return {}
        pulls = torch.autograd.grad(
            [results[ref] for ref in refs],
            [operands[ref] for ref in varied],
            [pulled[ref].clone() for ref in refs],
            allow_unused=True,
        )
    pairs = zip(varied, pulls, strict=True)
    return {ref: pull.nan_to_num(0, 0, 0) for ref, pull in pairs if pull is not None}


def bisect(
    subject: Inquiry, final: Values, first_steps: Callable[[int], Values | None]
) -> tuple[Step, float] | None:
    """The step at which most of the error in `final` appears, and its share.

    `first_steps(n)` gives what the backend makes of the first n steps. The rest run exactly.
    """
    program, target = subject.program, subject.gaps(final)
    places = [
        place
        for place, step in enumerate(program.steps)
        if step in subject.live
        and (not parts.is_exact(step) or any(ref in program.outputs for ref in step.outputs))
    ]
    low, high, reached = -1, len(places) - 1, {-1: 0.0, len(places) - 1: 1.0}
    while high - low > 1:
        middle = (low + high) // 2
        held = first_steps(places[middle] + 1)
        if held is None:
            return None
        rest = subject.exact(
            [ref for ref in dict.fromkeys(program.outputs) if ref not in held], held
        )
        values: dict[Ref, Any] = {**held, **rest}
        part = reached[middle] = _part_of(subject.gaps(values), target)
        if math.isnan(part):
            return None
        first_half = part - reached[low] >= reached[high] - part
        low, high = (low, middle) if first_half else (middle, high)
    return (program.steps[places[high]], reached[high] - reached[low]) if places else None


def _part_of(gaps: list[Gap], target: list[Gap]) -> float:
    """How much of the target's error these gaps have. Wrong NaNs and integers come first."""
    pairs = list(zip(gaps, target, strict=True))
    if any(goal.known and not gap.known and not gap.wrong.any() for gap, goal in pairs):
        return math.nan
    if wrong := sum(int(goal.wrong.sum()) for goal in target):
        return sum(int((gap.wrong & goal.wrong).sum()) for gap, goal in pairs) / wrong
    weights = zip(_weights(target), gaps, strict=True)
    return sum(dot(weight, gap.difference) for weight, gap in weights)
