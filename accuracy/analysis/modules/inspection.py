"""Judging every boundary in turn, with one module's tensors in memory at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from torch import Tensor

from accuracy.analysis.modules.boundaries import Boundary
from accuracy.analysis.modules.findings import (
    LABEL,
    BoundaryFinding,
    finding_of,
    overflow_of,
    trial_of,
)
from accuracy.analysis.modules.outline import Outline
from accuracy.analysis.modules.pieces import Cutter
from accuracy.analysis.trial import Trial
from accuracy.backends.running import Run
from accuracy.causes import CauseName
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name
from accuracy.floats.dtypes import is_finite, is_wider
from accuracy.floats.numerics import Numerics
from accuracy.oracle.limits import current_limits, using
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.room import NoRoom
from accuracy.oracle.truth.api import Oracle
from accuracy.processwide import gradual_underflow
from accuracy.progress import progress
from accuracy.taps.shelf import same_bits
from accuracy.taps.transcript import Sighting, Transcript
from accuracy.verdict.modules import ModuleCall, Modules
from accuracy.verdict.results import Cause
from accuracy.words import WORST_FIRST, Verdict

#: Two failures undo each other if the second's error falls this many times without the first.
_UNDONE = 4.0
#: They are sought this many boundaries apart, as a scale moved across an activation is.
_APART = 4


class Inspection:
    """`outputs` holds the backend's tensor for each of the program's outputs that it shows, by
    place and with a name. They count too, since some never pass a module: a cache's new keys."""

    def __init__(
        self,
        outline: Outline,
        boundaries: Sequence[Boundary],
        theirs: Transcript[Tensor],
        run: Run,
        outputs: dict[int, tuple[str, Tensor]],
        oracle: Oracle,
    ) -> None:
        self.outline, self.theirs, self.run, self.oracle = outline, theirs, run, oracle
        self.cutter, self.limits = Cutter(outline, boundaries), current_limits()
        #: Boundaries at which the backend's tensor means something else than `fn`'s.
        self.hidden: set[Boundary] = set()
        self._outputs: dict[Boundary, Tensor] = {}
        self._is_finite = all(is_finite(x) for _, x in outputs.values())
        for place, (name, tensor) in outputs.items():
            ref = outline.program.outputs[place]
            seen = (
                x for x in boundaries if x.ref is ref and not is_wider(ref.dtype, x.theirs.dtype)
            )
            if tensor.numel() and not any(same_bits(self.read(x), tensor) for x in seen):
                self._outputs[self._of_output(boundaries, ref, name, tensor)] = tensor
        self.boundaries = [*boundaries, *self._outputs]

    def _of_output(
        self, boundaries: Sequence[Boundary], ref: Ref, name: str, x: Tensor
    ) -> Boundary:
        """It belongs to the innermost call that made it, unless it was handed on from there."""
        time = self.outline.times.get(ref, -1)
        starts: dict[int, int] = {}
        for boundary in boundaries:
            starts.setdefault(boundary.ours.call, boundary.time)
        makers = (
            b.owner
            for b in boundaries
            if b.ours.role == "result" and not b.ours.is_gradient
            if starts[b.ours.call] <= time < b.time
        )
        owner = 0 if any(b.ref is ref for b in boundaries) else next(makers, 0)
        sighting = Sighting(owner, "result", name, False, tuple(x.shape), x.dtype, -1)
        order = len(self.outline.transcript.sightings) + len(self._outputs)
        return Boundary(ref, len(self.outline.times), order, sighting, sighting, owner)

    def read(self, boundary: Boundary) -> Tensor:
        if boundary in self._outputs:
            return self._outputs[boundary]
        return self.theirs.read(boundary.theirs.key).to(boundary.ref.device)

    def case(self, target: Boundary, hidden: set[Boundary] | None = None) -> tuple[Program, Run]:
        """The piece that leads to a boundary, and the backend's result of it."""
        piece = self.cutter.piece(target, self.hidden if hidden is None else hidden)
        program, output = self.cutter.program(piece, self.read), self.read(target)
        wanted = program.outputs[0]
        # Inside a model a narrower tensor is judged by its values, which say whether it matters.
        if target not in self._outputs and (
            wanted.is_discrete or not is_wider(output.dtype, wanted.dtype)
        ):
            output = output.to(wanted.dtype)
        return program, Run("ran", output, numerics=self.run.numerics, device=self.run.device)

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Those of the call, for work that is done when a result is first read."""
        with using(self.limits), gradual_underflow():
            yield

    def trial(self, target: Boundary, numerics: Numerics | None = None) -> Trial:
        with self.settings():
            program, run = self.case(target)
            run = replace(run, numerics=numerics or run.numerics)
            return trial_of(program, run, self.oracle, with_eager=True)

    # The findings

    @cached_property
    def findings(self) -> dict[Boundary, BoundaryFinding]:
        found: dict[Boundary, BoundaryFinding] = {}
        with self.settings():
            for target in progress(self.boundaries, description="modules", unit="tensor"):
                if target in self.hidden:
                    continue
                found[target] = self._judge(target, self.hidden)
                if found[target].is_mask and target not in self._outputs:
                    self.hidden.add(target)
                elif found[target].fails:
                    self._look_for_undoing(target, found)
        return {x: finding for x, finding in found.items() if x not in self.hidden}

    def _judge(self, target: Boundary, hidden: set[Boundary]) -> BoundaryFinding:
        same = self.cutter.piece(target, hidden).same
        if same and target not in self._outputs and self._is_copy(target, same):
            return BoundaryFinding(Verdict.ACCURATE)
        try:
            case = self.case(target, hidden)
            if _is_leaf_itself(*case):
                return BoundaryFinding(Verdict.ACCURATE)
            finding = finding_of(*case, self.oracle, is_gradient=target.ours.is_gradient)
            if (
                finding.fails
                or target.ref in self.outline.program.outputs
                or is_finite(case[1].output)
            ):
                return finding
            return overflow_of(*case, self.oracle, masks=self._is_finite) or finding
        except NoRoom:
            raise
        except AccuracyError as error:  # a rule may refuse the backend's integers
            self.outline.program.check_unchanged()
            return BoundaryFinding(Verdict.UNDECIDED, str(error), math.nan, math.nan)

    def _is_copy(self, a: Boundary, b: Boundary) -> bool:
        return a.theirs.key == b.theirs.key or same_bits(self.read(a), self.read(b))

    def _look_for_undoing(self, target: Boundary, found: dict[Boundary, BoundaryFinding]) -> None:
        """A backend may divide the work otherwise, as when it folds a norm's weight into the next
        projection. Both then fail apart, and the second undoes the error of the first."""
        between = self._after_failures(target, found, _APART)
        failed = [found[x].error for x in (*between, target) if found[x].fails]
        if not between or not max(failed) < math.inf:
            return
        joint = self._judge(target, self.hidden | between)
        if not joint.error * _UNDONE < min(found[target].error, max(failed[:-1])):
            return
        readers = [
            x for x in found if between.intersection(self.cutter.piece(x, self.hidden).given)
        ]
        self.hidden |= between
        for reader in readers:
            if reader not in self.hidden:
                found[reader] = joint if reader is target else self._judge(reader, self.hidden)

    def _after_failures(
        self, target: Boundary, found: dict[Boundary, BoundaryFinding], reach: int
    ) -> set[Boundary]:
        """The failing boundaries shortly before a target, and those between them and it."""
        between: set[Boundary] = set()
        for x in self.cutter.piece(target, self.hidden).given if reach else ():
            copy = self.cutter.piece(x, self.hidden).same is not None
            earlier = self._after_failures(x, found, reach - (not copy))
            if earlier or found[x].fails:
                between |= {x, *earlier}
        return between

    # The rows

    @cached_property
    def rows(self) -> dict[ModuleCall, Boundary]:
        """Each with its worst boundary."""
        groups: dict[tuple[int, bool], list[Boundary]] = defaultdict(list)
        for x in self.findings:
            groups[x.owner, x.ours.is_gradient].append(x)

        def end(group: list[Boundary]) -> int:
            return max((x.order for x in group if x not in self._outputs), default=group[0].order)

        return dict(map(self._row, sorted(groups.values(), key=end)))

    @cached_property
    def modules(self) -> Modules:
        return Modules(tuple(self.rows))

    @property
    def culprit(self) -> ModuleCall | None:
        """The first to fail, in the order of time, or else the first that is undecided."""
        failing = [row for row in self.rows if not row.ok]
        return min(
            failing,
            key=lambda row: (row.shared, row.verdict == Verdict.UNDECIDED, self.rows[row].order),
            default=None,
        )

    def _row(self, group: list[Boundary]) -> tuple[ModuleCall, Boundary]:
        findings = [self.findings[x] for x in group]

        def severity(x: Boundary) -> tuple[bool, int, bool]:
            finding = self.findings[x]
            own = finding.fails and not finding.shared
            return own, -WORST_FIRST.index(finding.verdict), finding.shared

        worst = max(group, key=severity)
        finding, call = self.findings[worst], self.outline.transcript.calls[worst.owner]
        returned = (x for x in group if not x.ours.is_inward and x.theirs.dtype.is_floating_point)
        first = next(returned, None)
        ranked = sorted(group, key=lambda x: (severity(x), self.findings[x].error), reverse=True)
        made = [x for x in ranked if self.findings[x].error] or ranked
        trials: dict[str, Callable[[], Trial]] = {}
        for x in (*[worst] * finding.fails, *made):
            trials.setdefault(self._words(x), partial(self.trial, x))
        smallest, largest = _range(self.read(first)) if first else (math.nan, math.nan)
        row = ModuleCall(
            call.path,
            call.kind,
            "backward" if worst.ours.is_gradient else "forward",
            finding.verdict,
            finding.reason and f"in {self._words(worst)}, {finding.reason}",
            max((x.error for x in findings if not math.isnan(x.error)), default=math.nan),
            max((x.max_ulp for x in findings if not math.isnan(x.max_ulp)), default=math.nan),
            dtype_name(first.theirs.dtype) if first else "",
            smallest,
            largest,
            shared=finding.shared,
            causes=partial(self._causes, worst) if finding.fails else (),
            _trials=trials,
        )
        return row, worst

    def _words(self, boundary: Boundary) -> str:
        seen = boundary.ours
        if boundary in self._outputs:
            return f"output {seen.name}".strip()
        if seen.role == "parameter":
            return f"the gradient of {seen.name}"
        what = f"{seen.role} {seen.name}".strip()
        whose = (
            f"{what} of {self.outline.transcript.calls[seen.call].path}"
            if seen.is_inward
            else f"its {what}"
        )
        return f"the gradient of {whose}" if seen.is_gradient else whose

    def _causes(self, target: Boundary) -> tuple[Cause, ...]:
        if (finding := self.findings[target]).cause:
            return (Cause(CauseName(finding.cause), finding.reason),)
        with self.settings():
            return self.trial(target).comparison[LABEL].causes


def _is_leaf_itself(program: Program, run: Run) -> bool:
    leaf = program.leaves.get(program.outputs[0])
    return leaf is not None and not program.undefined and same_bits(leaf, run.output)


def _range(x: Tensor) -> tuple[float, float]:
    sizes = (x.float() if x.itemsize == 1 else x).abs().nan_to_num_(0, 0)
    largest = float(sizes.max())
    smallest = float(sizes.masked_fill_(sizes == 0, largest).min())
    return (smallest, largest) if largest else (math.nan, math.nan)
