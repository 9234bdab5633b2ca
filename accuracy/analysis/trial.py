"""Finished runs of one program, judged when they are asked about."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from accuracy.analysis.needs import least_numerics
from accuracy.analysis.seeking import causes_of
from accuracy.backends.running import Ready, Run
from accuracy.budget import Budget
from accuracy.budget.emulated import budget_of
from accuracy.causes.probes import Arguments, Rerun, Suspect, can_be_probed
from accuracy.errors import AccuracyError
from accuracy.floats.calibrated import Quantization
from accuracy.floats.numerics import Numerics
from accuracy.metrics import Summary
from accuracy.metrics.pass_rules import pass_rules
from accuracy.metrics.summary import merge
from accuracy.metrics.unfused import are_gradients, unfused_outputs
from accuracy.oracle.program import Declaration, Program, tensors_of
from accuracy.oracle.recording.result import Recording, restructure, returned_part
from accuracy.oracle.tiles.tiling import Tile, Tiling, at_home
from accuracy.oracle.truth.api import settle, truth_of
from accuracy.oracle.truth.result import Precise
from accuracy.processwide import gradual_underflow
from accuracy.taps.shelf import same_bits
from accuracy.verdict.deciding import decide
from accuracy.verdict.excuses import eager_without_upcasts
from accuracy.verdict.hearing import Hearing
from accuracy.verdict.judging import hear
from accuracy.verdict.matching import Mismatch, matched_outputs, output_paths, unseen_outputs
from accuracy.verdict.results import Cause, Comparison, Measurement
from accuracy.verdict.ruling import Ruling, overall
from accuracy.verdict.versus import versus_eager
from accuracy.words import FAULTY, Status, Verdict


@dataclass(frozen=True)
class Access:
    """How to run a backend again, and the user's own callable if it is one."""

    rerun: Rerun | None = None
    kernel: Callable[..., Any] | None = None
    #: For a script that runs it.
    ready: Ready | None = None


class Trial:
    """A `program` that is no recording has one output, and its runs return that tensor."""

    @gradual_underflow()
    def __init__(
        self,
        program: Program,
        runs: Mapping[str, Run],
        oracle: Any = "auto",
        arguments: Arguments | None = None,
        access: Mapping[str, Access] = {},
        limits: Mapping[str, Any] = {},
    ) -> None:
        self.program, self.runs = program, runs
        self.recording = program if isinstance(program, Recording) else None
        #: The form in which the runs' outputs are expected, and results are given.
        self.result = self.recording.result if self.recording else program.outputs[0].blank()
        self.arguments, self.access, self.limits = arguments, access, limits
        self.outputs: dict[str, list[Tensor]] = {}
        self.mismatches: dict[str, str] = {}
        #: Of the backends that have been judged, for each output.
        self.rulings: dict[str, list[Ruling]] = {}
        self.summaries: dict[str, list[Summary | None]] = {}
        for label, run in runs.items():
            if run.status == "ran":
                try:
                    self.outputs[label] = [*map(at_home, matched_outputs(run.output, self.result))]
                except Mismatch as mismatch:
                    self.mismatches[label] = str(mismatch)
        shapes = [ref.shape for ref in program.outputs]
        measured = [xs for xs in self.outputs.values() if [x.shape for x in xs] == shapes]
        self.truth = truth_of(program, oracle, [[x.to_dense() for x in xs] for xs in measured])
        self._budgets: dict[tuple[Any, ...], Budget] = {}

    def budget(self, label: str, numerics: Numerics | None = None) -> Budget:
        """Backends that are allowed the same share one. Autocast is budgeted in its own steps."""
        run = self.runs[label]
        numerics = numerics or run.numerics
        key = numerics, run.device, run.own_program
        if key not in self._budgets:
            program: Program | Tiling = self.truth.tiling
            if run.own_program or isinstance(numerics.intermediates, Quantization):
                program = run.own_program() if run.own_program else self.program
            spelt_out = run.own_program is not None
            self._budgets[key] = budget_of(program, numerics, run.device, spelt_out=spelt_out)
        return self._budgets[key]

    def under(self, label: str, numerics: Numerics) -> Trial:
        """The same runs and true values, with another declaration for one backend."""
        if numerics == self.runs[label].numerics:
            return self
        other = copy.copy(self)
        vars(other).pop("comparison", None)
        other.runs = {**self.runs, label: replace(self.runs[label], numerics=numerics)}
        other.rulings = {name: x for name, x in self.rulings.items() if name != label}
        other.summaries = dict(self.summaries)
        return other

    def _hearings(
        self,
        label: str,
        outputs: Sequence[Tensor],
        excuses: Sequence[Tensor | None] = (),
        numerics: Numerics | None = None,
    ) -> list[Hearing]:
        refs, budget = self.program.outputs, self.budget(label, numerics)
        parts = zip(refs, outputs, excuses or [None] * len(refs), strict=True)
        return [Hearing(budget, *part[:2], eager=part[2], **self.limits) for part in parts]

    def _needs(self, label: str, parts: Sequence[Measurement]) -> Numerics | None:
        rulings, outputs = self.rulings[label], self.outputs[label]
        failed = {x.test for x in rulings if x.verdict in FAULTY}
        if not failed or failed & {"shape", "special", "max_ulp"}:
            return None

        def passes(numerics: Numerics) -> bool:
            hearings = self._hearings(label, outputs, numerics=numerics)
            hear(self.truth, [hearings])
            return all(decide(hearings[place]).ok for place in self._held(label))

        causes = [cause.name for part in parts if not part.ok for cause in part.causes]
        return least_numerics(self.program, outputs, self.runs[label].numerics, causes, passes)

    def _declarations(self, label: str) -> list[Declaration]:
        """Those of PyTorch's switches that bear on this backend."""
        found = (x for step in self.program.steps for x in step.declarations)
        return [x for x in dict.fromkeys(found) if x.device == self.runs[label].device]

    def _numerics(self, label: str) -> Numerics:
        declared = (x.numerics for x in self._declarations(label))
        return reduce(or_, declared, self.runs[label].numerics)

    @gradual_underflow()
    def judge(self, labels: Iterable[str]) -> None:
        """Those that ran, in one pass over the tiles. Equal results share a verdict."""
        new = [x for x in labels if x in self.outputs and x not in self.rulings]
        twins = {x: next(y for y in (*self.rulings, *new) if self._alike(x, y)) for x in new}
        hearings = {
            label: self._hearings(label, self.outputs[label])
            for label in new
            if twins[label] == label
        }
        if hearings:
            hear(self.truth, list(hearings.values()))
        for label, heard in hearings.items():
            rulings = self.rulings[label] = [decide(hearing) for hearing in heard]
            summaries = self.summaries[label] = [hearing.summary for hearing in heard]
            for place, reason in self._unseen(label).items():
                rulings[place], summaries[place] = (
                    Ruling(Verdict.UNDECIDED, reason, "unknown"),
                    None,
                )
            for place in self.runs[label].omitted or ():
                rulings[place], summaries[place] = Ruling(Verdict.ACCURATE), None  # no objection
            self._allow_narrower(label)
        for label, twin in twins.items():
            self.rulings[label], self.summaries[label] = self.rulings[twin], self.summaries[twin]

    def _allow_narrower(self, label: str) -> None:
        """A dump in a narrower dtype is not `wrong` if its values are sound for that dtype."""
        rulings = self.rulings[label]
        narrower = [place for place, x in enumerate(rulings) if x.test == "dtype"]
        if narrower and self.runs[label].omitted is not None and (needs := self._needs(label, ())):
            for place in narrower:
                reason = f"{rulings[place].reason.partition(';')[0]}; it needs {needs.spelling()}"
                rulings[place] = replace(rulings[place], verdict=Verdict.INACCURATE, reason=reason)

    def _held(self, label: str) -> list[int]:
        omitted = self.runs[label].omitted or ()
        return [place for place in range(len(self.program.outputs)) if place not in omitted]

    def _unseen(self, label: str) -> dict[int, str]:
        return unseen_outputs(self.runs[label].output, self.result)

    def _alike(self, label: str, other: str) -> bool:
        if label == other:
            return True
        if self.budget(label) is not self.budget(other) or self._unseen(label) != self._unseen(
            other
        ):
            return False
        same = all(map(same_bits, self.outputs[label], self.outputs[other]))
        return same and self._held(label) == self._held(other)

    def passes(self, label: str) -> bool:
        """Whether it is ok, for which no other backend needs a verdict."""
        self.judge([label])
        return label in self.rulings and overall(self.rulings[label]).ok

    @gradual_underflow()
    def is_excused(self, label: str) -> bool:
        """Whether it is ok but for weaknesses that eager has too."""
        self.judge([label, "eager"])
        places = range(len(self.program.outputs))
        if label not in self.rulings or not self._comparable(label, places):
            return False
        if self.program.restated:  # then eager ran the user's own kernel, which excuses nothing
            return False
        if self._shares(label, self.outputs["eager"], self.rulings["eager"]):
            return True
        plain = eager_without_upcasts(self.program)
        if plain is None:
            return False
        hearings = self._hearings("eager", plain)
        hear(self.truth, [hearings])
        return self._shares(label, plain, [decide(hearing) for hearing in hearings])

    def _shares(self, label: str, eager: Sequence[Tensor], theirs: Sequence[Ruling]) -> bool:
        mine, weak = self.rulings[label], [x.verdict in FAULTY for x in theirs]
        if not all(
            x.ok or (x.verdict != Verdict.UNDECIDED and shared)
            for x, shared in zip(mine, weak, strict=True)
        ):
            return False
        excuses = [x.to_dense() if shared else None for x, shared in zip(eager, weak, strict=True)]
        hearings = self._hearings(label, self.outputs[label], excuses)
        hear(self.truth, [hearings])
        return all(x.ok or decide(hearing).ok for x, hearing in zip(mine, hearings, strict=True))

    def true_element(self, place: int, index: Sequence[int]) -> Precise:
        (precise,) = self.truth.of(Tile((place,), tuple(range(at, at + 1) for at in index)))
        self.truth.release()
        return precise

    @cached_property
    def comparison(self) -> Comparison:
        self.judge(self.runs)
        fn = self.recording.function if self.recording else self.program
        return Comparison(
            {label: self._measure(label) for label in self.runs},
            restructure(self.result, self._precise),
            getattr(fn, "__name__", type(fn).__name__),
            tuple(tensor.detach() for tensor in tensors_of(self.arguments)),
        )

    @cached_property
    def _precise(self) -> list[Precise]:
        return self.truth.postponed()

    def _measure(self, label: str) -> Measurement:
        run = self.runs[label]
        precise = restructure(self.result, self._precise)
        if label not in self.outputs:
            verdict = Verdict.WRONG if run.status == "ran" else Verdict(run.status)
            reason = self.mismatches.get(label, run.reason)
            output = returned_part(run.output)
            return Measurement(label, verdict, reason, output=output, precise=precise)
        mine, eager = (self.access.get(name, Access()) for name in (label, "eager"))
        subject = Suspect(
            self.program,
            self.budget(label),
            self.result,
            self.arguments if can_be_probed(self.arguments) else None,
            mine.rerun,
            eager.rerun,
            mine.kernel,
        )
        parts = [
            self._part(label, place, path, subject)
            for place, path in enumerate(output_paths(self.result))
        ]
        whole, places = overall(self.rulings[label]), self._held(label)
        culprit = next(
            (p for p in parts if (p.verdict, p.reason) == (whole.verdict, whole.reason)), None
        )
        where = f"output {culprit.path}: " if culprit and len(parts) > 1 and whole.reason else ""
        measured = [summary for summary in self.summaries[label] if summary is not None]
        declared, reason = self._declarations(label), where + whole.reason
        if declared and whole.verdict != Verdict.ACCURATE:
            allowed = (f"{x.source} declares {x.numerics.spelling()}" for x in declared)
            reason = "; ".join([reason, *allowed])
        if run.omitted:
            held = f"it holds {len(places)} of fn's {len(parts)} outputs, and only those are judged"
            reason = "; ".join(filter(None, [reason, held]))
        return Measurement(
            label,
            whole.verdict,
            reason,
            merge(measured) if len(measured) == len(places) - len(self._unseen(label)) else None,
            restructure(self.result, [part.output for part in parts]),
            tuple(parts)
            if isinstance(self.result, Tensor)
            else restructure(self.result, parts, with_writes=True),
            unconstrained=whole.unconstrained,
            causes=partial(_all_causes, parts),
            versus_eager=partial(self._versus_eager, label, places),
            rules=partial(self._rules, label, places),
            numerics=self._numerics(label),
            needs=partial(self._needs, label, parts),
            precise=precise,
            failing=parts[0].failing if len(parts) == 1 else None,
        )

    def _part(self, label: str, place: int, path: str, subject: Suspect) -> Measurement:
        if place not in self._held(label):
            return Measurement(label, Verdict.SKIPPED, "it does not hold this output", path=path)
        output, ruling = self.outputs[label][place], self.rulings[label][place]
        summary = self.summaries[label][place]
        worst = summary.worst_index if summary else None
        return Measurement(
            label,
            ruling.verdict,
            ruling.reason,
            summary,
            output,
            path=path,
            unconstrained=ruling.unconstrained,
            causes=partial(causes_of, subject, self.truth, place, output, ruling, worst),
            versus_eager=partial(self._versus_eager, label, [place]),
            rules=partial(self._rules, label, [place]),
            numerics=self._numerics(label),
            precise=self._precise[place],
            failing=ruling.beyond,
        )

    def _comparable(self, label: str, places: Iterable[int]) -> bool:
        return "eager" in self.rulings and all(
            self.rulings[name][place].test not in ("shape", "dtype")
            for place in places
            for name in (label, "eager")
        )

    def _versus_eager(self, label: str, places: list[int]) -> str | None:
        if not self._comparable(label, places):
            return None
        mine, eager = self.outputs[label], self.outputs["eager"]
        if all(
            self._precise[i].status != Status.UNKNOWN and same_bits(mine[i], eager[i])
            for i in places
        ):
            return "same"

        def parts() -> Iterator[tuple[Tensor, Tensor, Precise]]:
            for tile in self.truth.tiling.tiles:
                wanted = set(places).intersection(tile.places)
                for i, precise in zip(
                    tile.places, self.truth.of(tile) if wanted else (), strict=False
                ):
                    if i in wanted:
                        yield tile.of(mine[i].to_dense()), tile.of(eager[i].to_dense()), precise
            self.truth.release()

        both = [self.summaries[name][i] for name in (label, "eager") for i in places]
        unit = max((x.max_abs for x in both if x and 0 < x.max_abs < torch.inf), default=1.0)
        ok, eager_ok = (all(self.rulings[name][i].ok for i in places) for name in (label, "eager"))
        return versus_eager(parts(), unit, ok - eager_ok)

    @cached_property
    def _float64(self) -> list[Tensor]:
        """What the other projects' rules take for the truth. A large program's would not fit."""
        try:
            if self.truth.tiling.is_whole:
                return [p.value for p in settle(self.program, "float64")]
        except AccuracyError:  # fn does not run in float64
            pass
        return [p.value for p in self._precise]

    @cached_property
    def _unfused(self) -> list[Tensor]:
        return unfused_outputs(self.program)

    def _rules(self, label: str, places: list[int]) -> dict[str, bool]:
        if "eager" not in self.rulings:
            return {}
        mine, eager = ([self.outputs[name][i] for i in places] for name in (label, "eager"))
        gradients = are_gradients(self.program)
        return pass_rules(
            mine,
            eager,
            lambda: [self._float64[i] for i in places],
            lambda: [self._unfused[i] for i in places],
            [gradients[i] for i in places],
        )


def _all_causes(parts: Sequence[Measurement]) -> tuple[Cause, ...]:
    """The causes of the outputs that failed, then of the others, each name once."""
    found: dict[str, Cause] = {}
    for part in sorted(parts, key=lambda part: part.ok):
        for cause in part.causes:
            where = f"in output {part.path}, " if len(parts) > 1 else ""
            found.setdefault(cause.name, replace(cause, evidence=where + cause.evidence))
    return tuple(found.values())
