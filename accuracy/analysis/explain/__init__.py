"""The module and the step at which a function's error enters."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache, partial
from typing import Any

from torch import nn

from accuracy.analysis.explain.ports import explain_port
from accuracy.analysis.explain.result import Advice, Explanation, StepError
from accuracy.analysis.explain.steps import explain_steps
from accuracy.analysis.explain.subject import Inquiry
from accuracy.analysis.runs import Runs
from accuracy.backends.choosing import resolve
from accuracy.backends.devices import device_of
from accuracy.backends.running import Backend, Run
from accuracy.errors import AccuracyError
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.truth.api import Oracle
from accuracy.processwide import gradual_underflow
from accuracy.taps.files import Capture

__all__ = ["Advice", "Explanation", "StepError", "explain"]


@gradual_underflow()
@takes_arrays
def explain(
    fn: Callable[..., Any],
    *inputs: Any,
    backend: Any = "eager",
    kwargs: Mapping[str, Any] | None = None,
    oracle: Oracle = "auto",
    casts: str = "auto",
    numerics: Any = None,
    grad: bool = False,
    paths: Mapping[str, str] | None = None,
) -> Explanation:
    """The error that each step of `fn` inherits and adds on a backend, and the step to blame.

    `backend` is a name, a callable, or a file from `capture`. A port of a model is judged module
    by module, as in `compare`, and `.modules` has the verdicts. For a model that works in half
    precision, `.advice` names the layers to keep in float32.

    >>> import torch
    >>> x = torch.linspace(0.01, 0.1, 50, dtype=torch.float16)
    >>> result = explain(lambda x: (1 - torch.cos(x)) / x, x)
    >>> result.culprit.op, result.amplifier.op
    ('aten.cos', 'aten.rsub')
    """
    if callable(oracle):
        raise AccuracyError(
            'explain needs the value of every step, which a formula cannot give; use oracle="auto"'
        )
    backends = _one_backend(backend, numerics)
    label = list(backends)[-1]
    runs = Runs(fn, (inputs, kwargs), backends, oracle, casts, grad=grad, paths=paths)
    if label != "eager" and (inspection := runs.inspection(label)):
        return explain_port(runs, label, inspection, partial(_by_steps, runs, "eager"))
    if label != "eager" or not (own := runs.inspect_eager()):
        return _by_steps(runs, label)

    @cache
    def by_steps() -> Explanation:
        with own.settings():
            return _by_steps(runs, label)

    # A large model's steps take far longer than its modules, so each waits until it is read.
    names = (entry.name for entry in fields(Explanation)[1:])
    later: dict[str, Any] = {name: lambda name=name: getattr(by_steps(), name) for name in names}
    later["modules"] = lambda: own.modules
    return Explanation(label, **later)


def _by_steps(runs: Runs, label: str) -> Explanation:
    program, backend = runs.program, runs.backends[label]
    if backend.name == "eager" and backend.device is None:
        device = device_of(runs.arguments, runs.fn).type
        run = Run("ran", program.result, numerics=backend.numerics, device=device)
    else:
        run = runs.run(label)
    if run.status != "ran":
        return Explanation(label, f"{run.status}: {run.reason}")
    if run.own_program:
        program = run.own_program()
    shapes = [tuple(x.shape) for x in tensors_of(run.output)]
    if shapes != (expected := [tuple(ref.shape) for ref in program.outputs]):
        return Explanation(label, f"it returns the shapes {shapes}, and fn {expected}")
    model = runs.fn if runs.fn is runs.model and isinstance(runs.fn, nn.Module) else None
    return explain_steps(Inquiry(program, backend, run, runs.oracle, model, runs.arguments))


def _one_backend(given: Any, numerics: Any) -> dict[str, Backend]:
    """Eager, and then the backend if it is another."""
    several = isinstance(given, Mapping | list | tuple) and len(given) != 1
    named = isinstance(given, str | os.PathLike | Mapping | list | tuple)
    if several or not (named or callable(given)):
        raise AccuracyError("explain looks inside one backend; give its name or a callable")
    backends = resolve(given, numerics)
    backend = list(backends.values())[-1]
    if not (backend.can_rerun or isinstance(backend.given, Capture)):
        raise AccuracyError("a finished output has no steps; give a backend's name or a callable")
    return backends
