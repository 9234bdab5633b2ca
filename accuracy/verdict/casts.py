"""Outputs that are the result of a cast, which has one right answer."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from accuracy.floats import format_of
from accuracy.oracle.program import Program, Ref, Step


def _maker(program: Program, ref: Ref) -> Step | None:
    return next((step for step in reversed(program.steps) if ref in step.outputs), None)


def is_pure_cast(program: Program, ref: Ref) -> bool:
    """Whether it is given floats, moved about and rounded once. Not from float64, which even
    PyTorch takes through float32."""
    roundings, given = 0, ref
    while (step := _maker(program, given)) and len(step.operands) == 1:
        (given,), result = step.operands, step.outputs[0]
        if not (given.dtype.is_floating_point and (step.moves or step.name == "aten._to_copy")):
            return False
        roundings += not format_of(result.dtype).holds(format_of(given.dtype))
        if roundings and result.dtype != ref.dtype and result.dtype.itemsize < given.dtype.itemsize:
            return False
    return step is None and roundings == 1 and given.dtype.itemsize <= 4


def before_its_cast(program: Program, ref: Ref) -> Tensor | None:
    """Eager's values of what a kept cast turns into this output, if one does."""
    step = _maker(program, ref)
    if not (step and step.name == "aten._to_copy" and step.casts == "keep"):
        return None
    return replace(program, outputs=step.operands).pruned().replay()[0]
