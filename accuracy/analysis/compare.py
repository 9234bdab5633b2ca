"""Every backend's result measured against the precise one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from accuracy.analysis.seeking import is_small
from accuracy.analysis.trial import Access, Trial
from accuracy.backends.devices import device_of
from accuracy.backends.registry import DEFAULT_BACKENDS, optional_among
from accuracy.backends.running import Ready, Run, prepare_backend, resolve
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.oracle.program import Program, tensors_of
from accuracy.oracle.recording.isolation import copy_inputs
from accuracy.oracle.recording.recorder import record, same_values
from accuracy.oracle.tiles.tiling import Tiling
from accuracy.oracle.truth.api import check_options
from accuracy.processwide import gradual_underflow
from accuracy.verdict.results import Comparison, Measurement


def compare(
    fn: Callable[..., Any],
    *inputs: Any,
    backends: Any = DEFAULT_BACKENDS,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Comparison:
    """Run `fn` on each backend, and measure every result against the true value.

    `backends` holds names such as "inductor" and "eager:cuda", or maps labels to names, callables
    and finished outputs. Eager always runs. A backend that fails gets a verdict and a reason;
    only a mistake in the call raises. `numerics` declares what the backends are allowed: a
    `Numerics`, a name such as "tf32", or a mapping from labels to either.

    >>> import torch
    >>> x = torch.tensor([1001.2, 1e20], dtype=torch.float64)
    >>> result = compare(torch.abs, x, backends={"leaky": lambda x: x.float().abs().double()})
    >>> result.torch_distance, result["leaky"].max_abs, result["leaky"].verdict
    (0.0, 2004087734272.0, 'inaccurate')
    >>> print(result["leaky"].causes[0])
    precision_leak: all 2 outputs equal the precise result rounded to float32
    """
    comparison = run_trial(fn, inputs, kwargs, backends, oracle, casts, numerics).comparison
    return replace(comparison, optional=optional_among(backends))


@gradual_underflow()
def run_trial(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    backends: Any,
    oracle: Any,
    casts: str,
    numerics: Any = None,
    **limits: Any,
) -> Trial:
    """Record `fn` and run the backends. `limits` are the `atol` and `max_ulp` of a `Hearing`."""
    check_options(oracle, casts)
    chosen = resolve(backends, numerics)
    program = record(fn, inputs, kwargs, casts)
    if len(chosen) > 1:
        Tiling(program)  # so that a refusal comes before a compiler has run
    arguments = (inputs, dict(kwargs or {}))
    readies, runs = {}, {}
    for label, backend in chosen.items():
        ready = readies[label] = prepare_backend(backend, fn, *arguments, program)
        eager = label == "eager"
        runs[label] = _run_eager(ready, arguments, program) if eager else ready.run(*arguments)
    access = {
        label: Access(ready.run, ready.backend.given)
        for label, ready in readies.items()
        if ready.backend.can_rerun
    }
    # Causes are found later, by when the caller may have changed its own tensors.
    kept = copy_inputs(arguments) if is_small(program) else program.arguments(with_gradients=True)
    return Trial(program, runs, oracle, kept, access, limits)


@gradual_underflow()
def measure(
    program: Program,
    runs: Mapping[str, Run],
    *,
    oracle: Any = "auto",
    arguments: Arguments | None = None,
) -> dict[str, Measurement]:
    """Measure finished runs, "eager" among them. With `arguments`, causes may probe a backend."""
    access = {label: Access(partial(_rerun, run)) for label, run in runs.items() if run.rerun}
    probed: Arguments | None = None
    if arguments is not None and not tensors_of(arguments[1]):
        probed = arguments[0], {}
    return dict(Trial(program, runs, oracle, probed, access, {}).comparison.items())


def _rerun(run: Run, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Run:
    assert run.rerun is not None
    try:
        return Run("ran", run.rerun(*inputs))
    except Exception:  # a probe that a backend refuses is no evidence
        return Run("error")


def _run_eager(ready: Ready, arguments: Arguments, program: Program) -> Run:
    """Recording turns off some of PyTorch's fast paths, so eager also runs unobserved."""
    device = device_of(arguments, ready.fn).type
    recorded = Run("ran", program.result, numerics=ready.backend.numerics, device=device)
    if program.is_elementwise:
        return recorded
    run = ready.run(*arguments)
    if run.status == "ran" and _same_outputs(run.output, program.result):
        return replace(run, output=program.result)  # one copy is enough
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
