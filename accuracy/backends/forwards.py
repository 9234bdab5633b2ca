"""A hand-written backward is a kernel. The true gradient is the derivative of the forward.

So one run of `fn` records the forward of each `autograd.Function` that it applies, and later runs
replay those steps in the Function's place, where autograd can follow them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.oracle.program import Ref, Step, tensors_of, with_tensors
from accuracy.oracle.recording.arguments import held_tensors
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording, Written
from accuracy.oracle.rules import Trait, has_trait, is_decision


@dataclass(frozen=True)
class Forward:
    """One call of a Function's forward."""

    program: Recording
    #: The places of the results that it marks as having no gradient.
    constant: frozenset[int]

    def replay(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def run(step: Step, args: Any, kwargs: Any) -> Any:
            with torch.enable_grad():
                found = step.op(*args, **kwargs)
                return found.to(step.outputs[0].dtype) if isinstance(found, Tensor) else found

        given = tensors_of((args, kwargs))
        values = self.program.replay([x.clone() for x in given], run)
        made = (x.detach() if k in self.constant else x for k, x in enumerate(values))
        result = with_tensors(self.program.result, made)
        if not isinstance(result, Written):
            return result
        held = held_tensors(args, kwargs)
        for name, value in result.written.items():
            held[name].copy_(value)
        return result.returned


@contextmanager
def recording_forwards(casts: str) -> Iterator[list[Forward | None]]:
    """One entry for each Function that is applied; None where its backward stands as written."""
    found: list[Forward | None] = []

    def note(kind: type[Function], apply: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        found.append(_recorded(kind, args, kwargs, casts))
        return apply()

    with internals.functions_applied_by(note):
        yield found


def replaying_forwards(forwards: Sequence[Forward | None]) -> Any:
    remaining = iter(forwards)

    def replay(_: type[Function], apply: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        forward = next(remaining, None)
        shapes = [x.shape for x in tensors_of((args, kwargs))]
        if forward is None or shapes != [ref.shape for ref in forward.program.inputs]:
            return apply()
        return forward.replay(args, kwargs)

    return internals.functions_applied_by(replay)


def _recorded(kind: type[Function], args: Any, kwargs: Any, casts: str) -> Forward | None:
    wanted = [x.requires_grad for x in tensors_of((args, kwargs))]
    constant: set[int] = set()

    def forward(*args: Any, **kwargs: Any) -> Any:
        context: Any = FunctionCtx()
        context.needs_input_grad = tuple(getattr(x, "requires_grad", False) for x in args)
        takes_context = kind.setup_context is Function.setup_context
        with torch.no_grad():
            result = kind.forward(*[context] * takes_context, *args, **kwargs)
            if not takes_context:
                kind.setup_context(context, args, result)
        marked = set(map(id, getattr(context, "non_differentiable", ())))
        constant.update(k for k, x in enumerate(tensors_of(result)) if id(x) in marked)
        return result

    if not (any(wanted) and torch.is_grad_enabled()):
        return None
    try:
        program = record(forward, args, kwargs, casts)
    except AccuracyError:  # the real call will raise too
        return None
    sources = [ref for ref, needed in zip(program.inputs, wanted, strict=True) if needed]
    # An opaque forward has no true value either way, and the identity exists for its backward.
    if program.undefined or _is_identity(program) or any(_is_cut(program, x) for x in sources):
        return None
    return Forward(program, frozenset(constant))


def _is_identity(program: Recording) -> bool:
    shapes = {ref.shape for ref in program.inputs}
    keeps_order = all(has_trait(x, Trait.RESHAPES) for x in program.steps)
    return keeps_order and all(ref.shape in shapes for ref in program.outputs)


def _is_cut(program: Recording, source: Ref) -> bool:
    """Whether it reaches the result through decisions alone, as in a straight-through estimator."""
    reached, smoothly = {source}, {source}
    for step in program.steps:
        if not reached.isdisjoint(step.operands):
            reached.update(step.outputs)
        is_flat = is_decision(step) or has_trait(step, Trait.STEPPED)
        if not (is_flat or smoothly.isdisjoint(step.operands)):
            smoothly.update(ref for ref in step.outputs if not ref.is_discrete)
    return smoothly.isdisjoint(program.outputs) and not reached.isdisjoint(program.outputs)
