"""Parts of a program, as programs of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from accuracy.oracle.program import (
    Program,
    Ref,
    Step,
    needed_steps,
    rewired,
)

Values = dict[Ref, Tensor]


def cut(program: Program, targets: Sequence[Ref], given: Mapping[Ref, Tensor] = {}) -> Program:
    """What computes `targets`, with each operand that is `given` taken as an exact leaf.

    A ref can be both given and a target: its own step then runs, and later ones read the leaf.
    """
    fresh = {ref: Ref.like(value) for ref, value in given.items()}
    steps = [rewired(step, fresh) for step in program.steps]
    leaves = program.leaves | {fresh[ref]: given[ref] for ref in given}
    return program.part(targets, steps=steps, leaves=leaves)


def is_exact(step: Step) -> bool:
    """Whether it only moves elements, and so can add no error."""
    floats = {ref.dtype for ref in (*step.operands, *step.outputs) if not ref.is_discrete}
    return step.moves and floats <= {step.outputs[0].dtype}


def live_outputs(program: Program) -> dict[Step, list[Ref]]:
    """The outputs that something reads, of each step that can hold an error.

    That leaves out transposed weights and position indices, which are exact and may be large.
    """
    read = {*program.outputs, *(ref for step in program.steps for ref in step.operands)}
    inexact = set(program.undefined)
    live = {}
    for step in program.steps:
        on_integers = all(ref.is_discrete for ref in (*step.operands, *step.outputs))
        returned = any(ref in program.outputs for ref in step.outputs)
        if returned or not (is_exact(step) or on_integers) or inexact.intersection(step.operands):
            inexact.update(step.outputs)
            live[step] = [ref for ref in step.outputs if ref in read]
    return live


def frontier(program: Program, count: int) -> list[Ref]:
    """What the first `count` steps hand on to the others, or return."""
    wanted = {*program.outputs, *(ref for step in program.steps[count:] for ref in step.operands)}
    live = live_outputs(program)
    return [ref for step in program.steps[:count] for ref in live.get(step, ()) if ref in wanted]


def steps_behind(program: Program, step: Step, seen: Collection[Ref]) -> list[Step]:
    """The step, and those before it whose results are not among `seen`."""
    return [*needed_steps(program.steps, step.operands, seen), step]


def eager_values(program: Program) -> Values:
    """Every tensor of the program, as eager computes it."""
    refs = [ref for step in program.steps for ref in step.outputs]
    values = program.part(refs).replay()
    return program.leaves | dict(zip(refs, values, strict=True))
