"""Every backend's result measured against the precise one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from accuracy.analysis.modules.ruling import with_modules
from accuracy.analysis.runs import Runs
from accuracy.analysis.trial import Trial
from accuracy.backends.choosing import resolve
from accuracy.backends.registry import DEFAULT_BACKENDS, optional_among
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.verdict.results import Comparison, Measurement
from accuracy.words import Verdict


@takes_arrays
def compare(
    fn: Callable[..., Any],
    *inputs: Any,
    backends: Any = DEFAULT_BACKENDS,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
    grad: bool = False,
    paths: Mapping[str, str] | None = None,
) -> Comparison:
    """Run `fn` on each backend, and measure every result against the true value.

    `backends` holds names such as "inductor" and "eager:cuda", or maps labels to names, callables
    and finished outputs. Eager always runs. A backend that fails gets a verdict and a reason;
    only a mistake in the call raises. `numerics` declares what the backends are allowed: a
    `Numerics`, a name such as "tf32", or a mapping from labels to either.

    If `fn` is a model, a backend that is a module with the same paths, or a file from `capture`,
    is judged module by module. `paths` maps `fn`'s paths to the backend's where they differ. With
    `grad`, the gradients of the float inputs and parameters are judged too.

    >>> import torch
    >>> x = torch.tensor([1001.2, 1e20], dtype=torch.float64)
    >>> result = compare(torch.abs, x, backends={"leaky": lambda x: x.float().abs().double()})
    >>> result.torch_distance, result["leaky"].max_abs, result["leaky"].verdict
    (0.0, 2004087734272.0, 'inaccurate')
    >>> print(result["leaky"].causes[0])
    precision_leak: all 2 outputs equal the precise result rounded to float32
    """
    chosen = resolve(backends, numerics)
    runs = Runs(fn, (inputs, kwargs), chosen, oracle, casts, grad=grad, paths=paths)
    comparison = runs.trial.comparison
    measured = {label: measurement_of(runs, label) for label in comparison}
    optional = optional_among(backends)
    return replace(comparison, measurements=measured, optional=optional, _trial=runs.trial)


def measurement_of(runs: Runs, label: str) -> Measurement:
    """With the verdicts on its modules. Eager's are judged only if its outputs are undecided."""
    whole, inspection = runs.trial.comparison[label], runs.inspection(label)
    if label == "eager" and whole.verdict == Verdict.UNDECIDED:
        inspection = runs.inspect_eager()
    return with_modules(whole, inspection) if inspection else whole


def run_trial(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    backends: Any,
    oracle: Any,
    casts: str,
    numerics: Any = None,
) -> Trial:
    """Record `fn` and run the backends, for the verdicts on their finished outputs."""
    chosen = resolve(backends, numerics)
    return Runs(fn, (inputs, kwargs), chosen, oracle, casts, by_module=False).trial
