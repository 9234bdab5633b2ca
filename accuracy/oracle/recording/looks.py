"""The values that Python saw, and which of them rounding may have changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from accuracy.oracle.program import Look, Ref, Step
from accuracy.oracle.rules import Trait, has_trait


def doubtful(
    looks: Sequence[Look], steps: Sequence[Step], undefined: Mapping[Ref, str]
) -> dict[int, Look]:
    """The looks at what was rounded or has no true value, by their places among all."""
    if not looks:
        return {}
    inexact = set(undefined)
    for step in steps:
        if not (_is_exact(step) and inexact.isdisjoint(step.operands)):
            inexact.update(step.outputs)
    return {index: look for index, look in enumerate(looks) if look.ref in inexact}


def _is_exact(step: Step) -> bool:
    if all(ref.is_discrete for ref in (*step.operands, *step.outputs)):
        return True
    if step.moves:  # padding brings a number of its own, which is rounded
        return not any(isinstance(x, float) and x for x in step.args)
    dtypes = {ref.dtype for ref in step.operands}
    return has_trait(step, Trait.EXACT) and len(dtypes) == 1 and not dtypes.pop().is_complex
