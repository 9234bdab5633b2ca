"""Every backend's result measured against the precise one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from accuracy.backends.registry import DEFAULT_BACKENDS, optional_among
from accuracy.backends.running import Ready, Run, prepare_backend, resolve
from accuracy.budget import Budget, budget_for
from accuracy.causes import find_causes
from accuracy.causes.probes import Arguments, Rerun, Subject
from accuracy.errors import AccuracyError
from accuracy.metrics import Summary, summarize
from accuracy.metrics.pass_rules import RULES, pass_rules
from accuracy.metrics.summary import merge
from accuracy.oracle.program import Program, tensors_of
from accuracy.oracle.recording.isolation import copy_inputs
from accuracy.oracle.recording.recorder import record, same_values
from accuracy.oracle.truth.api import check_options, settle
from accuracy.oracle.truth.result import Precise
from accuracy.verdict.judging import Verdict, judge, overall
from accuracy.verdict.matching import Mismatch, matched_outputs, output_paths
from accuracy.verdict.results import Cause, Comparison, Measurement
from accuracy.verdict.versus import versus_eager


def compare(
    fn: Callable[..., Any],
    *inputs: Any,
    backends: Any = DEFAULT_BACKENDS,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "ignore",
) -> Comparison:
    """Run `fn` on each backend, and measure every result against the true value.

    `backends` holds names such as "inductor" and "eager:cuda", or maps labels to names, callables
    and finished outputs. Eager always runs. A backend that fails gets a verdict and a reason;
    only a mistake in the call raises.

    >>> import torch
    >>> x = torch.tensor([1001.2, 1e20], dtype=torch.float64)
    >>> result = compare(torch.abs, x, backends={"leaky": lambda x: x.float().abs().double()})
    >>> result.torch_distance, result["leaky"].max_abs, result["leaky"].verdict
    (0.0, 2004087734272.0, 'inaccurate')
    >>> print(result["leaky"].causes[0])
    precision_leak: all 2 outputs equal the precise result rounded to float32
    """
    return run_trial(fn, inputs, kwargs, backends, oracle, casts).comparison


@dataclass(frozen=True, eq=False)
class Trial:
    """A comparison, with what it was made from."""

    comparison: Comparison
    program: Program
    runs: Mapping[str, Run]
    verdicts: Mapping[str, list[Verdict]]


def run_trial(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    backends: Any,
    oracle: Any,
    casts: str,
    **limits: Any,
) -> Trial:
    """The work of `compare`. `limits` are the `atol` and `max_ulp` of `judge`."""
    check_options(oracle, casts)
    chosen = resolve(backends)
    program = record(fn, inputs, kwargs)
    arguments = (inputs, dict(kwargs or {}))
    readies, runs = {}, {}
    for label, backend in chosen.items():
        ready = readies[label] = prepare_backend(backend, fn, *arguments, program.mutated)
        eager = label == "eager"
        runs[label] = _run_eager(ready, arguments, program) if eager else ready.run(*arguments)
    # Causes are found later, by when the caller may have changed its own tensors.
    arguments = copy_inputs(arguments)
    access = {
        label: _Access(ready.run, ready.backend.given)
        for label, ready in readies.items()
        if ready.backend.can_rerun
    }
    bench = _Bench(program, runs, oracle, casts, arguments, access, limits)
    comparison = Comparison(
        {label: bench.measure(label) for label in runs},
        program.restructure(bench.precise),
        getattr(fn, "__name__", type(fn).__name__),
        tuple(tensor.detach() for tensor in tensors_of(arguments)),
        optional_among(backends),
    )
    return Trial(comparison, program, runs, bench.verdicts)


def measure(
    program: Program,
    runs: Mapping[str, Run],
    *,
    oracle: Any = "auto",
    casts: str = "ignore",
    arguments: Arguments | None = None,
) -> dict[str, Measurement]:
    """Measure finished runs, "eager" among them. With `arguments`, causes may probe a backend."""
    access = {label: _Access(partial(_rerun, run)) for label, run in runs.items() if run.rerun}
    probed: Arguments | None = None
    if arguments is not None and not tensors_of(arguments[1]):
        probed = arguments[0], {}
    bench = _Bench(program, runs, oracle, casts, probed, access, {})
    return {label: bench.measure(label) for label in runs}


def _rerun(run: Run, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Run:
    assert run.rerun is not None
    try:
        return Run("ran", run.rerun(*inputs))
    except Exception:  # a probe that a backend refuses is no evidence
        return Run("error")


def _run_eager(ready: Ready, arguments: Arguments, program: Program) -> Run:
    """Recording turns off some of PyTorch's fast paths, so eager also runs unobserved."""
    recorded = Run("ran", program.result)
    if program.is_elementwise:
        return recorded
    run = ready.run(*arguments)
    if run.status == "ran" and _same_outputs(run.output, program.result):
        return run
    try:
        repeats = _same_outputs(record(ready.fn, *arguments).result, program.result)
    except AccuracyError:
        repeats = False
    # A function that keeps state between calls has a precise result for its first call only.
    return run if repeats else recorded


def _same_outputs(first: Any, second: Any) -> bool:
    a, b = tensors_of(first), tensors_of(second)
    try:
        return len(a) == len(b) and all(map(same_values, a, b))
    except RuntimeError:  # sparse and nested tensors cannot be compared
        return False


@dataclass(frozen=True)
class _Access:
    """How to run a backend again, and the user's own callable if it is one."""

    rerun: Rerun | None = None
    kernel: Callable[..., Any] | None = None


class _Bench:
    """What the measurements of one program share."""

    def __init__(
        self,
        program: Program,
        runs: Mapping[str, Run],
        oracle: Any,
        casts: str,
        arguments: Arguments | None,
        access: Mapping[str, _Access],
        limits: Mapping[str, Any],
    ) -> None:
        self.program, self.runs, self.casts = program, runs, casts
        self.arguments, self.access, self.limits = arguments, access, limits
        self.paths = output_paths(program.result)
        self.outputs: dict[str, list[Tensor]] = {}
        self.mismatches: dict[str, str] = {}
        self.verdicts: dict[str, list[Verdict]] = {}
        for label, run in runs.items():
            if run.status == "ran":
                try:
                    self.outputs[label] = matched_outputs(run.output, program.result)
                except Mismatch as mismatch:
                    self.mismatches[label] = str(mismatch)
        measured = [outputs for label, outputs in self.outputs.items() if self._has_shapes(label)]
        self.precise: list[Precise] = settle(program, oracle, casts, measured=measured)
        self.budget = Budget(program, casts)

    def _budget(self, run: Run) -> Budget:
        """Autocast and int8 are budgeted in their own steps."""
        if run.working_dtype is None and run.quantization is None:
            return self.budget
        return budget_for(run, self.program, self.casts)

    @cached_property
    def float64(self) -> list[Tensor]:
        """What the other projects' rules take for the truth."""
        try:
            return [p.value for p in settle(self.program, "float64", self.casts)]
        except AccuracyError:  # fn does not run in float64
            return [p.value for p in self.precise]

    def _has_shapes(self, label: str) -> bool:
        shapes = [ref.shape for ref in self.program.outputs]
        return [t.shape for t in self.outputs.get(label, ())] == shapes

    def measure(self, label: str) -> Measurement:
        run, program = self.runs[label], self.program
        precise = program.restructure(self.precise)
        if label not in self.outputs:
            verdict = "wrong" if run.status == "ran" else run.status
            reason = self.mismatches.get(label, run.reason)
            return Measurement(label, verdict, reason, output=run.output, precise=precise)
        outputs = self.outputs[label]
        summaries = [_summary(*pair) for pair in zip(outputs, self.precise, strict=True)]
        budget = self._budget(run)
        verdicts = judge(budget, outputs, self.precise, summaries=summaries, **self.limits)
        self.verdicts[label] = verdicts
        mine, eager = (self.access.get(name, _Access()) for name in (label, "eager"))
        subject = Subject(
            program, budget, self.casts, self.arguments, mine.rerun, eager.rerun, mine.kernel
        )
        parts = [
            Measurement(
                label,
                verdict.name,
                verdict.reason,
                summaries[place],
                outputs[place],
                path=path,
                unconstrained=verdict.unconstrained,
                causes=partial(
                    find_causes, subject, place, outputs[place], self.precise[place], verdict
                ),
                versus_eager=partial(self._versus_eager, label, [place]),
                rules=partial(self._rules, label, [place]),
                precise=self.precise[place],
            )
            for place, (path, verdict) in enumerate(zip(self.paths, verdicts, strict=True))
        ]
        whole, places = overall(verdicts), list(range(len(parts)))
        culprit = next(
            (p for p in parts if (p.verdict, p.reason) == (whole.name, whole.reason)), None
        )
        where = f"output {culprit.path}: " if culprit and len(parts) > 1 and whole.reason else ""
        measured = [summary for summary in summaries if summary is not None]
        return Measurement(
            label,
            whole.name,
            where + whole.reason,
            merge(measured) if len(measured) == len(parts) else None,
            program.restructure(outputs),
            tuple(parts) if isinstance(program.result, Tensor) else program.restructure(parts),
            unconstrained=whole.unconstrained,
            causes=partial(_all_causes, parts),
            versus_eager=partial(self._versus_eager, label, places),
            rules=partial(self._rules, label, places),
            precise=precise,
        )

    def _comparable(self, label: str, places: list[int]) -> bool:
        return "eager" in self.verdicts and all(
            self.verdicts[name][place].test not in ("shape", "dtype")
            for name in (label, "eager")
            for place in places
        )

    def _versus_eager(self, label: str, places: list[int]) -> str | None:
        if not self._comparable(label, places):
            return None
        mine, eager = ([self.outputs[name][i] for i in places] for name in (label, "eager"))
        ok, eager_ok = (all(self.verdicts[name][i].ok for i in places) for name in (label, "eager"))
        return versus_eager(mine, eager, [self.precise[i] for i in places], ok - eager_ok)

    def _rules(self, label: str, places: list[int]) -> dict[str, bool]:
        if not self._comparable(label, places):
            return dict.fromkeys(RULES, False) if "eager" in self.verdicts else {}
        mine, eager = ([self.outputs[name][i] for i in places] for name in (label, "eager"))
        return pass_rules(mine, eager, lambda: [self.float64[i] for i in places])


def _summary(output: Tensor, precise: Precise) -> Summary | None:
    if output.shape != precise.shape:
        return None
    try:
        return summarize(output, precise)
    except AccuracyError:  # a dtype that is no known format, which the verdict reports
        return None


def _all_causes(parts: Sequence[Measurement]) -> tuple[Cause, ...]:
    """The causes of the outputs that failed, then of the others, each name once."""
    found: dict[str, Cause] = {}
    for part in sorted(parts, key=lambda part: part.ok):
        for cause in part.causes:
            where = f"in output {part.path}, " if len(parts) > 1 else ""
            found.setdefault(cause.name, replace(cause, evidence=where + cause.evidence))
    return tuple(found.values())
