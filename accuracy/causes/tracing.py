"""Looking inside a kernel that is written in torch.

Its recorded steps are run again in float64. If the error is gone, its formula is right and its
roundings are to blame; putting them back, a group at a time, shows which.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from accuracy.causes.elements import Elements, flat_real
from accuracy.internals import tree_map_only
from accuracy.oracle.program import Program, Ref, Runner, Step, needed_steps
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.recorder import record, same_values
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.truth.rerun import run_wide
from accuracy.verdict.matching import matched_outputs

#: A kernel of more torch calls than this is treated as a black box.
MOST_CALLS = 20_000


class _TooLong(Exception):
    pass


class _Counting(torch.overrides.TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        if self.calls > MOST_CALLS:
            raise _TooLong
        return func(*args, **(kwargs or {}))


def record_kernel(
    kernel: Callable[..., Any], inputs: Sequence[Any], kwargs: Mapping[str, Any], like: Any
) -> Program | None:
    """A kernel's own program, with outputs as in `like`; None unless torch does all its work."""
    try:
        with warnings.catch_warnings(action="ignore"):
            args, named = copy_inputs((tuple(inputs), dict(kwargs)))
            with isolated(kernel, is_kernel=True), _Counting():
                kernel(*args, **named)
            program = record(kernel, inputs, kwargs)
            if _works_unseen(program, kernel, (inputs, kwargs)):
                return None
        returned = [id(tensor) for tensor in program.eager]
        order = [returned.index(id(tensor)) for tensor in matched_outputs(program.result, like)]
    except Exception:  # it is too long, or does not run under observation
        return None
    if any("uninitialised" not in reason for reason in program.undefined.values()):
        return None
    return program.part(
        [program.outputs[k] for k in order], eager=[program.eager[k] for k in order]
    )


def _captured(program: Program) -> list[Tensor]:
    others = {*program.inputs, *program.undefined}
    return [x for ref, x in program.leaves.items() if ref not in others and not ref.is_discrete]


def _works_unseen(program: Program, kernel: Callable[..., Any], arguments: Any) -> bool:
    """Whether a tensor that passes for a constant follows the inputs, as another thread's would."""
    read = {*program.outputs, *(ref for step in program.steps for ref in step.operands)}
    if read.isdisjoint(program.inputs):
        return True
    if not (constants := _captured(program)):
        return False
    inputs, kwargs = tree_map_only(
        Tensor, lambda x: x * 0.75 if x.is_floating_point() or x.is_complex() else x, arguments
    )
    others = _captured(record(kernel, inputs, kwargs))
    return len(others) != len(constants) or not all(map(same_values, constants, others))


@dataclass(frozen=True, eq=False)
class KernelTrace:
    """The steps behind one output of a kernel, and a sample of that output."""

    program: Program
    place: int
    picked: Tensor
    sample: Elements
    #: Whether `fn` itself rounds to whole numbers.
    should_round: bool

    @cached_property
    def steps(self) -> list[Step]:
        return needed_steps(self.program.steps, [self.program.outputs[self.place]])

    def replay(self, run: Runner = run_wide) -> Tensor | None:
        try:
            return flat_real(self.program.replay(run=run)[self.place])[self.picked]
        except (RuntimeError, ValueError, TypeError, IndexError):
            return None

    @cached_property
    def wide(self) -> Tensor | None:
        """The output with every step in float64."""
        return self.replay()

    @cached_property
    def formula_is_right(self) -> bool:
        if self.wide is None:
            return False
        sample = self.sample
        left = sample.apart(sample.round(self.wide), sample.rounded)
        return bool((left[sample.bad] <= sample.size[sample.bad] / 10).double().mean() >= 0.9)

    @cached_property
    def works_on_bits(self) -> bool:
        """Whether it rounds by hand, which float64 does not undo."""
        by_hand = Trait.READS_BITS | (Trait.NONE if self.should_round else Trait.DECIDES)
        return any(has_trait(step, by_hand) for step in self.steps)

    @cached_property
    def formula_is_wrong(self) -> bool:
        if self.wide is None or self.works_on_bits or self.formula_is_right:
            return False
        return self.sample.reach(self.wide) > 0.5

    def reach_of(self, steps: Collection[Step]) -> float:
        """The error that the roundings of these steps make, as a multiple of the actual one."""
        chosen = set(steps)

        def run(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = run_wide(step, args, kwargs)
            if step in chosen and isinstance(result, Tensor):
                return result.to(step.outputs[0].dtype)
            return result

        rounded = self.replay(run) if chosen and self.wide is not None else None
        return 0.0 if rounded is None else self.sample.reach(rounded, self.wide)

    def worst_of(self, steps: Sequence[Step]) -> Step:
        """The step whose rounding matters most, by bisection."""
        while len(steps) > 1 and len(self.steps) <= 200:
            halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            steps = max(halves, key=self.reach_of)
        return steps[0]

    @cached_property
    def makers(self) -> dict[Ref, Step]:
        """The step that computed each tensor, looking through casts and views."""
        makers: dict[Ref, Step] = {}
        for step in self.steps:
            if not has_trait(step, Trait.COPIES):
                makers.update(dict.fromkeys(step.outputs if step.operands else (), step))
            elif source := next((makers[ref] for ref in step.operands if ref in makers), None):
                makers.update(dict.fromkeys(step.outputs, source))
        return makers
