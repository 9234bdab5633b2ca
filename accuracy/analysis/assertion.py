"""`assert_accurate`, which only decides on and formats what `compare` found."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accuracy.analysis.modules.findings import LABEL
from accuracy.analysis.modules.inspection import Inspection
from accuracy.analysis.modules.ruling import is_decisive, needs_of, with_modules
from accuracy.analysis.runs import Runs
from accuracy.analysis.trial import Trial
from accuracy.backends.choosing import resolve
from accuracy.backends.devices import device_of
from accuracy.backends.running import Backend
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name
from accuracy.metrics import absolute_error, ulp_error
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.truth.result import Precise
from accuracy.processwide import gradual_underflow
from accuracy.tables import printable
from accuracy.verdict.modules import ModuleCall
from accuracy.words import FAULTY, Verdict

_SHOWN_INPUTS, _SHOWN_MODULES = 6, 3


@takes_arrays
def assert_accurate(
    fn: Callable[..., Any],
    *inputs: Any,
    backend: Any = "eager",
    max_ulp: float | None = None,
    atol: float = 0.0,
    strict: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
    grad: bool = False,
    paths: Mapping[str, str] | None = None,
) -> None:
    """Raise AssertionError, with the explanation, unless the backend's result is ok.

    `backend` is a name, a callable or a finished output. Unless `strict`, one other than eager
    also passes, with a warning, if it only fails where eager does, and by about as much. `max_ulp`
    replaces the budget, and errors under `atol` are ignored. Without those two, a port of a model
    is judged module by module; see `compare` for that, and for `grad` and `paths`.

    >>> x = torch.tensor([1001.2, 1e20], dtype=torch.float64)
    >>> assert_accurate(torch.abs, x)
    >>> assert_accurate(torch.abs, x, backend=lambda x: x.float().abs().double())
    Traceback (most recent call last):
    AssertionError: the backend is inaccurate: ...
      cause: precision_leak: all 2 outputs equal the precise result rounded to float32
    ...
    """
    __tracebackhide__ = True
    for name, limit in (("max_ulp", 0 if max_ulp is None else max_ulp), ("atol", atol)):
        if not isinstance(limit, Real) or not float(limit) >= 0:
            raise AccuracyError(f"{name} must be a number of at least 0, not {limit!r}")
    one = one_backend(backend)
    label, chosen = one.label, resolve({one.label: one}, numerics)
    # Limits of the caller's own speak of the outputs.
    limits: dict[str, Any] = {
        "atol": atol,
        "max_ulp": max_ulp,
        "by_module": not atol and max_ulp is None,
    }
    runs = Runs(fn, (inputs, kwargs), chosen, oracle, casts, grad=grad, paths=paths, **limits)
    home = None, device_of((inputs, kwargs), fn)
    is_eager = chosen[label].name == "eager" and chosen[label].device in home
    inspection = runs.inspection(label) if limits["by_module"] else None
    if inspection and strict and (weak := _first_weakness(inspection)):
        raise AssertionError(describe_module(label, inspection, weak))
    if inspection and is_decisive(inspection):
        if inspection.culprit:
            raise AssertionError(describe_module(label, inspection, inspection.culprit))
        return
    trial = runs.trial
    if trial.passes(label):
        return
    measured = trial.comparison[label]
    if measured.verdict == Verdict.UNDECIDED and is_eager:
        inspection = runs.inspect_eager()
    if measured.verdict == Verdict.UNDECIDED and inspection:
        if inspection.culprit is None:
            return
        if is_eager or not all(row.ok or row.shared for row in inspection.modules):
            raise AssertionError(describe_module(label, inspection, inspection.culprit))
        measured = with_modules(measured, inspection)
    elif strict or is_eager or not trial.is_excused(label):
        raise AssertionError(describe_failure(trial, label))
    warnings.warn(
        f"{label} is {measured.verdict} ({measured.reason}), but passes because eager has "
        "the same weakness there; strict=True makes this a failure",
        stacklevel=3,
    )


def _first_weakness(inspection: Inspection) -> ModuleCall | None:
    """The culprit, or else a module that is ok only because eager is no better."""
    culprit = inspection.culprit
    if culprit and culprit.verdict != Verdict.UNDECIDED:
        return culprit
    return next((row for row in inspection.modules if row.shared), None)


def describe_module(label: str, inspection: Inspection, row: ModuleCall) -> str:
    """The module to blame, the worst element there, and the other modules that fail."""
    verdict = "inaccurate" if row.ok else row.verdict
    lines = [f"{label} is {verdict} in {row.place}: {row.reason}"]
    target = inspection.rows[row]
    if inspection.findings[target].cause or row.verdict == Verdict.UNDECIDED:
        lines += [f"  cause: {cause}" for cause in row.causes]
    else:
        with inspection.settings():
            details = describe_failure(inspection.trial(target), LABEL).splitlines()[1:]
        lines += [line for line in details if not line.startswith("  it is sound with")]
        if needs := needs_of(inspection):
            lines.append(f"  it is sound with {needs.spelling()}")
    others = [x.place for x in inspection.modules if not x.ok and x is not row]
    if others:
        more = f" and {len(others) - _SHOWN_MODULES} more" * (len(others) > _SHOWN_MODULES)
        lines.append(f"  also not ok: {', '.join(others[:_SHOWN_MODULES])}{more}")
    return printable("\n".join(lines))


def one_backend(backend: Any) -> Backend:
    """A name, a callable or a finished output, with a label that reads well in a sentence."""
    if isinstance(backend, Mapping) and len(backend) == 1:
        ((label, given),) = backend.items()
        if isinstance(given, str) or callable(given):  # as `compare` takes it
            return resolve(backend)[label]
    label = backend if isinstance(backend, str) else "the backend"
    if isinstance(backend, list | tuple) and any(isinstance(item, str) for item in backend):
        raise AccuracyError(f"backend takes one name, not {backend!r}; make a call for each")
    return resolve({label: backend})[label]


@gradual_underflow()
def describe_failure(trial: Trial, label: str) -> str:
    """The verdict, the causes, and the worst element beside eager's."""
    measured = trial.comparison[label]
    state = {"skipped": "was skipped", "error": "gave an error"}
    lines = [f"{label} {state.get(measured.verdict, f'is {measured.verdict}')}: {measured.reason}"]
    lines += [f"  cause: {cause}" for cause in measured.causes]
    lines += [f"  {measured.remedy}"] * bool(measured.needs)
    places = [i for i, part in enumerate(measured.parts) if part.verdict == measured.verdict]
    if measured.verdict not in FAULTY or not places:
        return "\n".join(lines)
    part = measured.parts[places[0]]
    index = trial.rulings[label][places[0]].index
    index = part.worst_index if index is None else index
    if index is None or part.summary is None:
        return "\n".join(lines)
    if not measured.causes:
        lines.append("  cause: none has evidence")
    position = f"[{', '.join(map(str, index))}]" if index else "(a scalar)"
    lines.append(f"  worst element: {position}{f' of output {part.path}' if part.path else ''}")
    lines += _input_lines(trial, part.precise.shape, index)
    true = trial.true_element(places[0], index)
    lines.append(f"    true value: {_true_value(true)}")
    lines.append(f"    result:     {_element(part.output, index, true)}")
    eager = trial.comparison["eager"].parts
    if label != "eager" and eager and eager[places[0]].summary is not None:
        lines.append(f"    eager:      {_element(eager[places[0]].output, index, true)}")
    return "\n".join(lines)


def _input_lines(trial: Trial, shape: torch.Size, index: tuple[int, ...]) -> list[str]:
    inputs, lines = trial.comparison.inputs, []
    pointwise = all(step.pointwise for step in trial.program.steps)
    for place, x in enumerate(inputs[:_SHOWN_INPUTS]):
        name = "input:" if len(inputs) == 1 else f"input {place}:"
        text = f"{dtype_name(x.dtype)} of shape {tuple(x.shape)}"
        if x.layout == torch.strided and x.numel():
            text = _input_value(x, shape, index, pointwise) or text + _contents(x)
        lines.append(f"    {name:<11} {text}")
    return lines


def _input_value(x: Tensor, shape: torch.Size, index: tuple[int, ...], pointwise: bool) -> str:
    if x.shape == shape and not pointwise:
        return f"{x[index].item()!r} at that position"
    try:
        return repr(x.expand(shape)[index].item()) if pointwise else ""
    except RuntimeError:  # an input that this output does not use
        return ""


def _contents(x: Tensor) -> str:
    if x.numel() <= 8:
        return f", {x.tolist()}"
    if x.is_complex():
        return ""
    low, high = (x.float() if x.itemsize == 1 or not x.is_signed() else x).aminmax()
    return f", from {low.item():.6g} to {high.item():.6g}"


def _true_value(precise: Precise) -> str:
    value = precise.value.item()
    if precise.dtype == torch.float64 and (rest := precise.residual.item()):
        return f"{value!r} {'+' if rest > 0 else '-'} {abs(rest):.2g}"
    return repr(value)


def _element(output: Tensor, index: tuple[int, ...], true: Precise) -> str:
    actual = output.to_dense()[index].reshape(true.shape)
    ulps, error = (measure(actual, true).item() for measure in (ulp_error, absolute_error))
    return f"{actual.item()!r} (off by {error:.3g}, {ulps:.3g} ULP)"
