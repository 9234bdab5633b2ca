"""A function on extreme values, on other memory layouts, and after other calls."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from accuracy.analysis.trial import Access, Trial
from accuracy.backends.choosing import resolve
from accuracy.backends.devices import device_of
from accuracy.backends.running import Backend, Ready, Run, prepare_backend
from accuracy.backends.snapshot import Snapshot
from accuracy.causes import CauseName
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name
from accuracy.floats.calibrated import Quantization
from accuracy.inputs.layouts import can_lay_out, embedded
from accuracy.oracle.program import Ref, substitute, tensors_of
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.recording.isolation import isolated
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.truth.api import check_options
from accuracy.progress import progress
from accuracy.studies.outputs import by_output, signal_of
from accuracy.studies.stress.cases import GROUPS, Arguments, StressCase, cases_of, replace_tensors
from accuracy.studies.stress.result import Stress, StressRow
from accuracy.taps.shelf import same_bits
from accuracy.verdict.results import Cause, Measurement
from accuracy.words import Verdict

__all__ = ["Stress", "StressRow", "stress"]

_SEVERITY = {"inaccurate": 1, "wrong": 2, "error": 2}
_REPEATS = 3


@takes_arrays
def stress(
    fn: Callable[..., Any],
    *inputs: Any,
    backends: Any = ("eager",),
    cases: str | Iterable[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Stress:
    """Measure each backend on variants of the inputs, with one row per case and backend.

    `cases` selects by group ("given", "values", "layouts", "state"), by name or by a pattern
    such as "*nan*".

    >>> swallows_nan = lambda x: torch.where(x > 0, x, 0)
    >>> result = stress(torch.relu, torch.randn(8), backends={"mine": swallows_nan}, cases="values")
    >>> [(row.backend, row.case) for row in result.failures]
    [('mine', 'all nan'), ('mine', 'one nan'), ('mine', 'last nan')]
    """
    check_options(oracle, casts)
    resolved = resolve(backends, numerics)
    given = (inputs, dict(kwargs or {}))
    program = record(fn, *given, casts)
    if not tensors_of(given):
        raise AccuracyError("stress varies the input tensors, and got none; pass them after fn")
    selected = _select(list(cases_of(given)), cases)
    bench = _Bench(fn, resolved, given, program, oracle, casts)
    bar = progress(selected, total=len(selected), description="stress", unit="case")
    rows = tuple(row for case in bar for row in bench.rows(case))
    if not rows:
        raise AccuracyError(f"no case among {cases!r} applies to these inputs; choose others")
    return Stress(_without_chance_causes(rows), getattr(fn, "__name__", type(fn).__name__))


def _without_chance_causes(rows: tuple[StressRow, ...]) -> tuple[StressRow, ...]:
    """A backend that fails at random can seem to be cured, or not, by any probe."""
    racy = {
        row.backend for row in rows if row.cause == "nondeterminism" and row.verdict in _SEVERITY
    }
    return tuple(
        replace(row, cause=None, evidence="")
        if row.backend in racy and row.cause != "nondeterminism"
        else row
        for row in rows
    )


def _select(cases: list[StressCase], patterns: str | Iterable[str] | None) -> list[StressCase]:
    if patterns is None:
        return cases
    wanted = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]

    def matches(case: StressCase, pattern: Any) -> bool:
        return pattern in (case.group, case.name) or fnmatchcase(case.name, str(pattern))

    for pattern in wanted:
        if not any(matches(case, pattern) for case in cases):
            raise AccuracyError(
                f"no stress case matches {pattern!r}; give a group ({', '.join(GROUPS)}), a name "
                "such as 'transposed', or a pattern such as '*nan*'"
            )
    return [case for case in cases if any(matches(case, pattern) for pattern in wanted)]


class _Bench:
    """The backends of one stress run, each prepared as seldom as is sound."""

    def __init__(
        self,
        fn: Callable[..., Any],
        backends: dict[str, Backend],
        given: Arguments,
        program: Recording,
        oracle: Any,
        casts: str,
    ) -> None:
        self.fn, self.backends, self.given = fn, backends, given
        self.program, self.oracle, self.casts = program, oracle, casts
        self.trace = _trace(program)
        tensors = tensors_of(given)
        floats = (t for t in tensors if t.is_floating_point() or t.is_complex())
        self.dtype = dtype_name(next(floats, tensors[0]).dtype)
        # A callable cannot be prepared again, but a copy from before its first call is as good.
        self.unused = {b: Snapshot(b.given) for b in backends.values() if callable(b.given)}
        self.as_given: dict[Backend, Ready] = {}

    def rows(self, case: StressCase) -> Iterator[StressRow]:
        refusal = None
        for arguments in case.choices():
            try:
                program = record(self.fn, *arguments, self.casts)
            except AccuracyError as error:
                refusal = refusal or f"eager does not accept this case: {error}"
                continue
            yield from self._measure(case, arguments, program)
            return
        for label in self.backends if refusal else ():
            yield StressRow(
                case.group, case.name, label, self.dtype, Verdict.SKIPPED, reason=refusal or ""
            )

    def _prepare(self, backend: Backend, arguments: Arguments) -> Ready:
        return prepare_backend(backend, self.fn, *arguments, self.program)

    def _prepared_as_given(self, backend: Backend) -> Ready:
        if backend not in self.as_given:
            self.as_given[backend] = self._prepare(backend, self.given)
            # Some kernels specialise at their first call and not when they are prepared.
            self.as_given[backend].run(*self.given)
        return self.as_given[backend]

    def _ready(
        self, backend: Backend, case: StressCase, arguments: Arguments, program: Recording
    ) -> Ready:
        if not backend.can_rerun and case.group != "given":
            reason = "a finished output cannot be run on other inputs"
            return Ready(backend, self.fn, None, Run("skipped", reason=reason))
        usual = self._prepared_as_given(backend)
        if case.prepared_on is self.given:
            return usual
        if case.prepared_on:
            ready = self._prepare(backend, case.prepared_on)
            ready.run(*case.prepared_on)
            return ready
        # A trace follows one Python branch, and int8 is calibrated for one range of values.
        reusable = _trace(program) == self.trace and not isinstance(
            usual.prepared.numerics.intermediates, Quantization
        )
        same = arguments is self.given or (reusable and _layout(arguments) == _layout(self.given))
        return usual if same and case.group != "layouts" else self._prepare(backend, arguments)

    def _measure(
        self, case: StressCase, arguments: Arguments, program: Recording
    ) -> Iterator[StressRow]:
        readies = {
            label: replace(self._ready(b, case, arguments, program), program=program)
            for label, b in self.backends.items()
        }
        runs = {label: ready.run(*arguments) for label, ready in readies.items()}

        def judge(run: Run) -> Measurement:
            return Trial(program, {"eager": runs["eager"], "": run}, self.oracle).comparison[""]

        access = {label: Access(x.run) for label, x in readies.items() if x.backend.can_rerun}
        probed = None if tensors_of(arguments[1]) else arguments
        for label, found in Trial(program, runs, self.oracle, probed, access).comparison.items():
            ready, run, cause = readies[label], runs[label], None
            if case.name == "run twice" and run.status == "ran":
                found, cause = self._repeated(ready, run, found, program, judge)
            elif found.verdict in _SEVERITY and case.group in ("layouts", "state"):
                cause = _read_past_the_end(ready, run, arguments) or self._stale(
                    ready.backend, case, arguments, found, judge
                )
            cause = cause or next(iter(found.causes), None)
            kept = arguments if found.verdict in _SEVERITY else (None, None)
            yield StressRow(
                case.group,
                case.name,
                label,
                self.dtype,
                found.verdict,
                str(cause.name) if cause else None,
                found.max_ulp,
                found.distance,
                found.reason,
                cause.evidence if cause else "",
                inputs=kept[0],
                kwargs=kept[1],
                count=found.count,
                outputs=by_output(found) if len(found.parts) > 1 else None,
                signal=signal_of(found.summary),
            )

    def _stale(
        self,
        backend: Backend,
        case: StressCase,
        arguments: Arguments,
        found: Measurement,
        judge: Callable[[Run], Measurement],
    ) -> Cause | None:
        """Whether the backend does better on the same arguments when it has seen no others."""
        if backend in self.unused:
            backend = replace(backend, given=self.unused[backend].restore())
        elif not case.prepared_on:
            return None
        control = judge(self._prepare(backend, arguments).run(*arguments))
        if not control.ran or _severity(control) >= _severity(found):
            return None
        if not (control.ok or 100 * control.max_ulp < found.max_ulp):
            return None
        return Cause(
            CauseName.STALE_GUARD,
            f"it is {control.verdict} when it starts on these inputs, and fails on them after it "
            "has seen others",
        )

    def _repeated(
        self,
        ready: Ready,
        first: Run,
        found: Measurement,
        program: Recording,
        judge: Callable[[Run], Measurement],
    ) -> tuple[Measurement, Cause | None]:
        """The worse of two runs whose bits differ, if there are two."""
        with isolated(self.fn):
            for _ in range(_REPEATS):
                # Each run restores the random state, which would hide a kernel that draws from it.
                if not program.undefined:
                    _advance_generators(ready.backend.device or device_of(self.given))
                again = ready.run(*self.given)
                if not _same_bits(first, again):
                    cause = Cause(CauseName.NONDETERMINISM, "two runs on the same inputs differ")
                    return max(found, judge(again), key=_severity), cause
        return found, None


def _read_past_the_end(ready: Ready, run: Run, arguments: Arguments) -> Cause | None:
    """Whether the output depends on what follows contiguous inputs in memory."""
    tensors = [tensor for tensor in tensors_of(arguments) if can_lay_out(tensor)]
    if run.status != "ran" or not all(
        t.is_contiguous() and not t.storage_offset() for t in tensors
    ):
        return None

    padded = replace_tensors(arguments, lambda t: embedded(t, fill=0.0) if can_lay_out(t) else None)
    if padded is None or _same_bits(run, ready.run(*padded)):
        return None
    if not _same_bits(run, ready.run(*arguments)):  # it varies anyway
        return None
    return Cause(
        CauseName.TAIL, "it reads past an input's end: the output changes with what lies there"
    )


def _advance_generators(device: torch.device) -> None:
    random.random()
    np.random.random()
    torch.rand(1)
    torch.rand(1, device=device)


def _severity(measurement: Measurement) -> int:
    return _SEVERITY.get(measurement.verdict, 0)


def _same_bits(first: Run, second: Run) -> bool:
    a, b = tensors_of(first.output), tensors_of(second.output)
    return (first.status, len(a)) == (second.status, len(b)) and all(map(same_bits, a, b))


def _layout(arguments: Arguments) -> list[object]:
    return [(t.shape, t.stride()) for t in tensors_of(arguments) if t.layout == torch.strided]


def _trace(program: Recording) -> list[object]:
    """What the function did, apart from the values that it did it to."""
    places = {ref: place for place, ref in enumerate(program.inputs)}

    def place_of(ref: Ref) -> str:
        return f"#{places.setdefault(ref, len(places))}"

    steps = [(step.name, step.args, step.kwargs, step.outputs) for step in program.steps]
    return [repr(substitute(entry, Ref, place_of)) for entry in (*steps, program.outputs)]
