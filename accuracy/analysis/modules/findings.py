"""The trial of one boundary, and what is kept of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy.analysis.modules.padding import undefined_elements
from accuracy.analysis.trial import Trial
from accuracy.backends.running import Run
from accuracy.floats import dtype_name, format_of
from accuracy.floats.dtypes import is_narrow
from accuracy.floats.numerics import STANDARD
from accuracy.metrics import Summary
from accuracy.oracle.program import Program
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.axes import arguments_of
from accuracy.oracle.truth.api import Oracle
from accuracy.taps.shelf import same_bits
from accuracy.words import FAULTY, OK, Verdict

LABEL = "the module"
#: A weakness that eager shares does no harm if it costs the whole tensor at most so many ε. The
#: left tail of `gelu` is far off, and is nothing beside the other values.
_HARMLESS = 2.0
#: A score that has this added to it has no weight left, so any lower number masks as well.
_MASKS = -1e4
#: One rounding gets this share right at least, of so many elements or more.
_ONCE, _ENOUGH = 0.95, 256


@dataclass(frozen=True)
class BoundaryFinding:
    verdict: Verdict
    reason: str = ""
    error: float = 0.0
    max_ulp: float = 0.0
    shared: bool = False
    #: The cause that its reason is evidence of, if the trial alone would have passed it.
    cause: str = ""
    #: It is `fn`'s additive mask with another number for what is masked.
    is_mask: bool = False

    @property
    def fails(self) -> bool:
        return self.verdict in FAULTY


def trial_of(program: Program, run: Run, oracle: Oracle, *, with_eager: bool) -> Trial:
    runs = {LABEL: run}
    if with_eager:
        try:
            program = replace(program, eager=program.replay())
            runs = {"eager": replace(run, output=program.eager[0]), **runs}
        except (RuntimeError, IndexError) as error:  # the backend's integers may be out of range
            raise_if_out_of_memory(error, "a module of fn")
    return Trial(program, runs, oracle, (program.given, {}))


def finding_of(program: Program, run: Run, oracle: Oracle, *, is_gradient: bool) -> BoundaryFinding:
    """Eager runs only where the result is not ok, to see whether it does any better."""
    trial = trial_of(program, run, oracle, with_eager=False)
    finding = _plain_finding(trial)
    (ruling,), (summary,) = trial.rulings[LABEL], trial.summaries[LABEL]
    if ruling.ok and summary and (leak := _rounds_too_often(program, run, oracle, summary)):
        return replace(finding, verdict=Verdict.INACCURATE, reason=leak, cause="precision_leak")
    if ruling.ok or ruling.test in ("shape", "dtype") or program.undefined:
        return finding
    trial = trial_of(program, run, oracle, with_eager=True)
    if "eager" not in trial.outputs:
        return finding
    output, (eager,) = run.output, trial.outputs["eager"]
    if _mask_alike(output, eager):
        return BoundaryFinding(Verdict.ACCURATE, is_mask=True)
    if not is_gradient and (free := undefined_elements(program)) is not None:
        run = replace(run, output=output.where(~(free & output.isfinite()), eager.to(output)))
        trial = trial_of(program, run, oracle, with_eager=True)
        finding = _plain_finding(trial)
        if finding.verdict in OK:
            reason = "only queries that may attend to nothing differ, and they have no one result"
            return replace(finding, verdict=Verdict.WITHIN_BUDGET, reason=reason)
    if not finding.fails:
        if trial.truth.whole()[0].tied and same_bits(output, eager):
            return replace(
                finding, verdict=Verdict.WITHIN_BUDGET, reason="it breaks ties as eager does"
            )
        return finding
    if not trial.is_excused(LABEL):
        return finding
    if (
        finding.verdict == Verdict.INACCURATE
        and finding.error <= _HARMLESS * format_of(eager.dtype).epsilon
    ):
        reason = f"it has only a weakness that eager has too, and a slight one ({finding.reason})"
        return replace(finding, verdict=Verdict.WITHIN_BUDGET, reason=reason, shared=True)
    return replace(finding, shared=True)


def _plain_finding(trial: Trial) -> BoundaryFinding:
    trial.judge([LABEL])
    (ruling,), (summary,) = trial.rulings[LABEL], trial.summaries[LABEL]
    if summary is None:
        return BoundaryFinding(ruling.verdict, ruling.reason, math.nan, math.nan)
    if trial.program.outputs[0].is_discrete:
        return BoundaryFinding(
            ruling.verdict, ruling.reason, 1 - summary.correctly_rounded, summary.max_ulp
        )
    return BoundaryFinding(ruling.verdict, ruling.reason, relative_error(summary), summary.max_ulp)


def relative_error(summary: Summary) -> float:
    """The RMS error over the RMS of the true values."""
    return math.inf if summary.special_mismatches else 10 ** (-max(summary.snr_db, -6000) / 20)


def _rounds_too_often(program: Program, run: Run, oracle: Oracle, summary: Summary) -> str:
    """Where `fn` spells out that a result is rounded once, nearly all of it is correctly rounded.

    A second rounding, or a rounded scale, stays within the budget's margin. But it has a share
    of the elements wrong that float32's errors cannot explain.
    """
    if summary.correctly_rounded > _ONCE or summary.count < _ENOUGH or run.numerics != STANDARD:
        return ""
    if run.output.dtype != _dtype(program) or not _rounds_once(program):
        return ""
    trial = trial_of(program, run, oracle, with_eager=True)
    trial.judge(trial.runs)
    eager = trial.summaries.get("eager", [None])[0]
    if eager is None or 1 - eager.correctly_rounded > (1 - _ONCE) / 5:
        return ""
    return (
        f"fn rounds to {dtype_name(_dtype(program))} once, at the end, but only "
        f"{summary.correctly_rounded:.0%} of the elements are the true value rounded once; a value "
        "or a constant was rounded on the way"
    )


def _rounds_once(program: Program) -> bool:
    """Several steps in float32 and a cast back, or one product with a Python number."""
    if _dtype(program) not in (torch.float16, torch.bfloat16):
        return False
    steps = [step for step in program.steps if not step.moves and not step.outputs[0].is_discrete]
    if any(has_trait(step, Trait.PRODUCT) for step in steps):
        return False
    halves = [step for step in steps if is_narrow(step.dtype)]
    wide = [step for step in steps if step not in halves and not has_trait(step, Trait.CAST)]
    if len(halves) != 1 or any(step.dtype != torch.float32 for step in wide):
        return False
    scales = has_trait(halves[0], Trait.SCALES) and isinstance(
        arguments_of(halves[0])["other"], float
    )
    return scales or (has_trait(halves[0], Trait.CAST) and len(wide) > 1)


def overflow_of(
    program: Program, run: Run, oracle: Oracle, *, masks: bool
) -> BoundaryFinding | None:
    """An infinity may be a correctly rounded result, but what goes on from it is lost.

    With `masks`, negative ones do not count: a mask of the lowest number overflows to those.
    """
    output = run.output
    true = trial_of(program, run, oracle, with_eager=False).truth.whole()[0].value
    lost = output.isinf() & true.isfinite().to(output.device)
    if not lost.any() or (masks and bool((output[lost] < 0).all())):
        return None
    largest = float(true[lost.to(true.device)].abs().max())
    reason = (
        f"{int(lost.sum())} of {lost.numel()} elements overflow {dtype_name(output.dtype)} on the "
        f"way to the result, with true values up to {largest:.3g}"
    )
    return BoundaryFinding(Verdict.WRONG, reason, math.inf, math.inf, cause="early_overflow")


def _dtype(program: Program) -> torch.dtype:
    return program.outputs[0].dtype


def _mask_alike(a: Tensor, b: Tensor) -> bool:
    if not a.is_floating_point() or a.itemsize == 1 or a.shape != b.shape:
        return False
    floor = _MASKS * (1 - 2**-7)  # as bfloat16 holds it
    return bool((((a <= floor) & (b <= floor)) | ((a == 0) & (b == 0))).all())
