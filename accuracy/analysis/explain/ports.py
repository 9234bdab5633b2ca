"""Explaining a backend that was judged module by module: the module, and then the step in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.result import Explanation, StepError
from accuracy.analysis.explain.steps import explain_steps
from accuracy.analysis.explain.subject import Inquiry
from accuracy.analysis.modules.boundaries import Boundary
from accuracy.analysis.modules.findings import relative_error
from accuracy.analysis.modules.inspection import Inspection
from accuracy.analysis.modules.ruling import reason_of
from accuracy.analysis.runs import Runs
from accuracy.analysis.seeking import is_small
from accuracy.backends.running import Backend
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name
from accuracy.oracle.program import Program
from accuracy.verdict.modules import ModuleCall
from accuracy.words import Verdict


def explain_port(
    runs: Runs, label: str, inspection: Inspection, of_eager: Callable[[], Explanation]
) -> Explanation:
    """The outputs' error and the advice take the whole model, and so wait until they are read."""

    def error() -> float:
        with inspection.settings():
            outputs = runs.trial.comparison[label].parts
        errors = [relative_error(x.summary) for x in outputs if x.summary]
        return math.hypot(*errors) / math.sqrt(len(errors)) if errors else math.nan

    def advice() -> object:
        with inspection.settings():
            return of_eager().advice

    row, reason = inspection.culprit, reason_of(inspection)
    later: dict[str, Any] = {"error": error, "advice": advice, "modules": inspection.modules}
    if row is None or row.verdict == Verdict.UNDECIDED:
        return Explanation(label, reason, **later)
    steps, culprit, detail = _inside(runs, label, inspection, row)
    reason += f". Cause: {row.causes[0]}" if row.causes else ""
    return Explanation(label, f"{reason}.{detail}", steps=steps, culprit=culprit, **later)


def _inside(
    runs: Runs, label: str, inspection: Inspection, row: ModuleCall
) -> tuple[tuple[StepError, ...], StepError, str]:
    """The steps that lead to the failing tensor, the one to blame, and words on that."""
    target = inspection.rows[row]
    program, run = inspection.case(target)
    working = [step for step in program.steps if not parts.is_exact(step)]
    figures = dtype_name(target.ref.dtype), 0.0, row.error, row.error, 1.0
    whole = StepError(0, "", row.path, "", *figures)
    if len(working) == 1:
        whole = replace(whole, op=working[0].name, source=working[0].source)
        return (whole,), whole, f" Its one step, {whole.op}, errs as no sound kernel would."
    if not working or not is_small(program):
        return (whole,), whole, ""
    own = cache(lambda: _own_piece(runs, label, inspection, target))
    subject = Inquiry(
        program, Backend(label, given=own), replace(run, record_again=own), runs.oracle
    )
    try:
        found = explain_steps(subject)
    except AccuracyError:
        return (whole,), whole, ""
    if found.culprit is None:
        return (whole,), whole, ""
    # A step of a child that the backend has fused away counts as this module's.
    culprit = replace(found.culprit, module=row.path)
    steps = tuple(culprit if step is found.culprit else step for step in found.steps)
    return steps, culprit, f" There {found.reason}"


def _own_piece(runs: Runs, label: str, inspection: Inspection, target: Boundary) -> Program:
    """The backend's own steps to that tensor, from a recording of it."""
    mirror = runs.mirror(label, inspection)
    twin = next((x for x in mirror.boundaries if x.theirs == target.theirs), None)
    if twin is None:
        raise AccuracyError("the backend's steps cannot be seen")
    return mirror.case(twin)[0]
