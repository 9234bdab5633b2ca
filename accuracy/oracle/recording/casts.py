"""Which of a program's casts between float types are part of its mathematics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accuracy.errors import AccuracyError
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of

CASTS = ("auto", "ignore", "keep")


def check_casts(casts: str) -> None:
    if casts not in CASTS:
        raise AccuracyError(f'casts must be "auto", "ignore" or "keep", not {casts!r}')


def with_casts(steps: Sequence[Step], casts: str) -> list[Step]:
    """The steps, each with its `casts`.

    "auto" keeps a cast to eight bits or fewer, since nobody writes one by accident, and one whose
    rounding error is what the program computes, as in `x - x.bfloat16().float()`.
    """
    if casts != "auto":
        return [replace(step, casts=casts) for step in steps]
    makers = {ref: step for step in steps for ref in step.outputs}
    kept = {step for step in steps if _ends_in_float8(step)}
    for step in steps:
        if _contrasts(step):
            (a, first), (b, second) = (_source(ref, makers) for ref in step.operands)
            if a == b:
                kept |= {*first, *second}
    return [replace(step, casts="keep") if step in kept else step for step in steps]


def _is_cast(step: Step) -> bool:
    return has_trait(step, Trait.CAST) and not step.outputs[0].is_discrete


def _ends_in_float8(step: Step) -> bool:
    result, rounds = step.outputs[0], has_trait(step, Trait.CAST | Trait.PRODUCT)
    return rounds and result.dtype.itemsize == 1 and not result.is_discrete


def _contrasts(step: Step) -> bool:
    subtracts = has_trait(step, Trait.ADDS) and step.kwargs.get("alpha") == -1
    return len(step.operands) == 2 and (subtracts or has_trait(step, Trait.CONTRASTS))


def _source(ref: Ref, makers: Mapping[Ref, Step]) -> tuple[Any, list[Step]]:
    """What a value is but for casts, views and scalings that undo each other; and those casts."""
    casts: list[Step] = []
    scalings: list[tuple[bool, Any]] = []
    while (step := makers.get(ref)) and step.operands and not ref.is_discrete:
        if has_trait(step, Trait.SCALES) and isinstance(arguments_of(step)["self"], Ref):
            factor, divides = arguments_of(step)["other"], has_trait(step, Trait.DIVIDES)
            factor = _source(factor, makers)[0] if isinstance(factor, Ref) else factor
            if scalings[-1:] == [(not divides, factor)]:
                scalings.pop()
            else:
                scalings.append((divides, factor))
        elif _is_cast(step):
            casts.append(step)
        elif not has_trait(step, Trait.RESHAPES):
            break
        ref = step.operands[0]
    return (ref, tuple(scalings)), casts
