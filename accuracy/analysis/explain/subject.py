"""One run of a backend, and the ways to look inside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.gaps import Gap, combined, gap, is_known
from accuracy.analysis.explain.pairing import pair_by_value, pair_tensors
from accuracy.analysis.explain.parts import Values
from accuracy.backends.graph import as_module
from accuracy.backends.registry import is_built_in, is_model_file
from accuracy.backends.running import Backend, Run, run_backend
from accuracy.errors import AccuracyError
from accuracy.oracle.limits import current_limits, limits
from accuracy.oracle.program import Program, Ref, Step, tensors_of
from accuracy.oracle.recording.recorder import same_values
from accuracy.oracle.truth.api import Oracle, settle
from accuracy.oracle.truth.result import Precise

# An RMS error needs no proof for each element, so the oracle is first told to estimate early.
_FIRST_EFFORT = 0.01


@dataclass(frozen=True, eq=False)
class Inquiry:
    """A program, and what a backend made of it."""

    program: Program
    backend: Backend
    run: Run
    oracle: Oracle
    #: `fn` if it is a module, and its arguments and keywords.
    model: nn.Module | None = None
    arguments: Any = None

    @property
    def can_run_others(self) -> bool:
        """Whether the backend takes other programs, as a callable or a file does not."""
        return self.backend.name is not None and not is_model_file(self.backend.name)

    @property
    def is_eager(self) -> bool:
        """Whether replaying the program is the backend."""
        plain = self.backend.name == "eager" and self.backend.device is None
        return (plain or self.run.own_program is not None) and not self.program.restated

    @cached_property
    def live(self) -> dict[Step, list[Ref]]:
        return parts.live_outputs(self.program)

    @cached_property
    def eager(self) -> Values:
        return parts.eager_values(self.program)

    @cached_property
    def returned(self) -> Values:
        return dict(zip(self.program.outputs, tensors_of(self.run.output), strict=True))

    @cached_property
    def truth(self) -> dict[Ref, Precise]:
        refs = [ref for outputs in self.live.values() for ref in outputs]
        return self.exact(list(dict.fromkeys([*refs, *self.program.outputs])), {})

    @cached_property
    def error(self) -> float:
        return combined(self.gaps(self.returned))

    def exact(self, targets: Sequence[Ref], given: Values) -> dict[Ref, Precise]:
        """The precise value of each target, where the operands in `given` have those values."""
        if not targets:
            return {}
        measured = [given.get(ref, self.eager[ref]) for ref in targets]
        part = replace(parts.cut(self.program, targets, given), eager=measured)
        with limits(effort=current_limits().effort * _FIRST_EFFORT):
            found = settle(part, self.oracle, measured=[measured])
        lasting = set(part.undefined.values())
        if any(not is_known(x.known) and x.reason not in lasting for x in found):
            found = settle(part, self.oracle, measured=[measured])
        return dict(zip(targets, found, strict=True))

    def gaps(self, values: dict[Ref, Any]) -> list[Gap]:
        """The errors of the outputs among these values."""
        return [gap(values[ref], self.truth[ref], returned=True) for ref in self.program.outputs]

    def run_program(self, program: Program) -> list[Tensor] | None:
        """Another program's outputs on the backend, if it takes that program."""
        if not self.can_run_others:
            return None
        backend = Backend("eager", "eager") if self.is_eager else self.backend
        run = run_backend(backend, as_module(program, backend.device), program.given)
        outputs = tensors_of(run.output)
        fits = [x.shape for x in outputs] == [ref.shape for ref in program.outputs]
        return outputs if fits else None

    def run_part(self, targets: Sequence[Ref]) -> Values | None:
        """These tensors as the backend computes them when they are all that it must return."""
        if self.is_eager or not targets:
            return {ref: self.eager[ref] for ref in targets}
        outputs = self.run_program(parts.cut(self.program, targets))
        return None if outputs is None else dict(zip(targets, outputs, strict=True))

    def exposed(self) -> Values | None:
        """Every result, from one run that returns them all. That can undo a fusion."""
        steps = (step for step in self.live if self.is_eager or not parts.is_exact(step))
        refs = [ref for step in steps for ref in self.live[step]]
        if self.run.inner_tensors:
            values = {ref: self.eager[ref] for ref in (*refs, *self.program.outputs)}
            found = pair_by_value(values, self.run.inner_tensors())
            return {ref: self.returned[ref] for ref in self.program.outputs} | found
        return self.run_part(list(dict.fromkeys([*refs, *self.program.outputs])))

    def recorded(self) -> Values | None:
        """The results that can be found in a recording of a backend that is itself eager code."""
        if is_built_in(self.backend.name) or self.run.record_again is None:
            return None
        try:
            other = self.run.record_again()
        except AccuracyError:
            return None
        if other.undefined:  # what led up to an opaque kernel is missing from the recording
            return None
        values = parts.eager_values(other)
        pairs = pair_tensors(self.program, other)
        wanted = {*self.program.outputs, *(ref for refs in self.live.values() for ref in refs)}
        found = {ours: values[theirs] for ours, theirs in pairs.items() if ours in wanted}
        return found if self.is_reproduced(found) else None

    def is_reproduced(self, values: Values) -> bool:
        """Whether these values hold the backend's own outputs, bit for bit."""
        return all(
            ref in values and same_values(values[ref], x) for ref, x in self.returned.items()
        )

    def is_resembled(self, values: Values) -> bool:
        """Whether the outputs among these values are about as far off as the backend's own."""
        error = combined(self.gaps(values))
        return self.is_reproduced(values) or self.error / 2 <= error <= self.error * 2
