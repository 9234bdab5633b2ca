"""A recording of a model, with the refs that cross its modules' boundaries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from accuracy import internals
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.recording.operators import Operators
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.recording.trace import Trace
from accuracy.taps.hooks import tapped
from accuracy.taps.transcript import Sighting, Transcript

#: Gives the values that a tensor is to have in place of its own, so that `fn` branches as they say.
Steer = Callable[[Transcript[Any], Sighting], Tensor | None]


@dataclass(frozen=True)
class Mark:
    ref: Ref
    #: The number of steps that had been recorded by then.
    time: int


@dataclass(frozen=True, eq=False)
class Outline:
    program: Recording
    transcript: Transcript[Mark]
    #: For each computed ref, the number of steps before its own.
    times: dict[Ref, int]

    @cached_property
    def readers(self) -> dict[Ref, list[Step]]:
        """Of every ref that the outputs depend on."""
        found: dict[Ref, list[Step]] = {ref: [] for ref in self.program.outputs}
        for step in self.program.steps:
            for ref in step.operands:
                found.setdefault(ref, []).append(step)
        return found


def outline_of(
    model: nn.Module,
    recording: Callable[[], Recording],
    *,
    gradients: bool,
    steer: Steer | None = None,
) -> Outline:
    """`recording` records a function that calls `model`. It may run that more than once."""
    marks: list[Mark] = []
    transcript = Transcript(marks.__getitem__)
    traces: list[Trace] = []
    marked: set[Ref] = set()

    def begin(module: nn.Module, args: object) -> None:
        if (trace := _active_trace()) and [trace] != traces:
            traces[:] = [trace]
            transcript.calls.clear()
            transcript.sightings.clear()

    def keep(tensor: Tensor, sighting: Sighting) -> int | None:
        if (trace := _active_trace()) is None:
            return None
        with trace.paused():
            marks.append(Mark(ref := trace.read(tensor), len(trace.steps)))
            marked.add(ref)
            # A later view must come from this ref, and not be taken for an earlier one like it.
            if not (contents := trace.memory.contents(tensor)).external:
                contents.current = {k: x for k, x in contents.current.items() if x in marked}
                other = steer(transcript, sighting) if steer else None
                if other is not None and 0 not in tensor.stride():
                    tensor.data.copy_(other)
        return len(marks) - 1

    with (
        tapped(model, transcript, keep, gradients=gradients),
        model.register_forward_pre_hook(begin, prepend=True),
    ):
        program = recording()
    steps = traces[0].steps if traces else []
    times = {ref: time for time, step in enumerate(steps) for ref in step.outputs}
    known = all(step.outputs[0] in times for step in program.steps)
    return Outline(program, transcript.by_call()[0] if traces and known else _NOTHING, times)


_NOTHING: Transcript[Mark] = Transcript(list[Mark]().__getitem__)


def _active_trace() -> Trace | None:
    modes = (mode for mode in internals.dispatch_modes() if isinstance(mode, Operators))
    return next((mode.trace for mode in modes), None)
