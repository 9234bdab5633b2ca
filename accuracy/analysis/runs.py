"""Recording `fn` and running the backends, with a look at the modules of those that have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.analysis.modules import captured
from accuracy.analysis.modules.boundaries import boundaries_of, steering
from accuracy.analysis.modules.inspection import Inspection
from accuracy.analysis.modules.outline import Outline, outline_of
from accuracy.analysis.modules.paths import Paths
from accuracy.analysis.seeking import is_small
from accuracy.analysis.trial import Access, Trial
from accuracy.backends.devices import device_of
from accuracy.backends.gradients import WithGradients, with_gradients
from accuracy.backends.running import Backend, Ready, Run, prepare_backend
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.isolation import copy_inputs
from accuracy.oracle.recording.recorder import keywords_of, record, same_values
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.tiles.tiling import Tiling
from accuracy.oracle.truth.api import check_options
from accuracy.processwide import gradual_underflow
from accuracy.taps.files import Capture
from accuracy.taps.hooks import shelved, visible_modules
from accuracy.taps.shelf import Shelf
from accuracy.taps.transcript import Transcript
from accuracy.verdict.matching import Mismatch, matched_outputs, output_paths, unseen_outputs


class Runs:
    """A backend runs when it is first asked about. `limits` are the `atol` and `max_ulp` of a
    `Hearing`. Unless `by_module`, a live backend is judged by its outputs alone."""

    @gradual_underflow()
    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: tuple[Sequence[Any], Mapping[str, Any] | None],
        backends: Mapping[str, Backend],
        oracle: Any,
        casts: str,
        *,
        grad: bool = False,
        paths: Any = None,
        by_module: bool = True,
        **limits: Any,
    ) -> None:
        check_options(oracle, casts)
        self.model, self.fn, self.backends = fn, fn, dict(backends)
        self.oracle, self.casts, self.limits = oracle, casts, limits
        self.paths = Paths.of(paths, fn)
        self.by_module = by_module and not callable(oracle) and _has_children(fn)
        self.arguments: Arguments = arguments[0], keywords_of(arguments[1])
        self._captured = {
            label: captured.call_in(backend.given, fn, self.arguments, self.paths)
            for label, backend in backends.items()
            if isinstance(backend.given, Capture)
        }
        self._ports = {label: x.given for label, x in backends.items() if self._is_port(x.given)}
        if paths and not (self._ports or self._captured) and self.by_module:
            raise AccuracyError("paths is for a backend that is a module or a capture")
        #: `fn` with the derivatives of its forward, where it has a hand-written backward.
        self._derived: WithGradients | None = None
        self._differentiate(grad)
        self._runs: dict[str, Run] = {}
        self._readies: dict[str, Ready] = {}
        self._inspections: dict[str, Inspection | None] = {}
        self.program = self._outline.program if self._ports or self._captured else self._record()

    def _record(self) -> Recording:
        eager = record(self.fn, *self.arguments, self.casts)
        if self._derived is None:
            return eager
        return record(self._derived, *self.arguments, self.casts).restating(eager)

    @cached_property
    def _outline(self) -> Outline:
        assert isinstance(self.model, nn.Module)
        return outline_of(self.model, self._record, gradients=self.fn is not self.model)

    def _is_port(self, given: Any) -> bool:
        if not (self.by_module and isinstance(given, nn.Module)):
            return False
        theirs = {path for path, _ in visible_modules(given)}
        self.paths.check_against(theirs)
        own = (path for path, _ in visible_modules(self.model) if path)  # type: ignore[arg-type]
        return not theirs.isdisjoint(map(self.paths, own))

    def _differentiate(self, grad: bool) -> None:
        """Both sides then return the gradients that all the backends have."""
        backward = {
            label: x for label, x in self._captured.items() if x.of_root("result", gradients=True)
        }
        if not (grad or backward):
            return
        if lacking := self._captured.keys() - backward.keys():
            raise AccuracyError(
                f"{min(lacking)} holds no backward pass; run one inside the with block of capture"
            )
        upstream = None
        if backward:
            upstream = partial(captured.upstream_in, next(iter(backward.values())))
        whole = with_gradients(self.model, *self.arguments, upstream, self.casts)
        own = {
            label: dict(x.given.named_parameters(remove_duplicate=False))
            for label, x in self.backends.items()
            if isinstance(x.given, nn.Module)
        }
        shapes = [{name: tuple(x.shape) for name, x in weights.items()} for weights in own.values()]
        shapes += [
            {x.name: x.shape for x in found.sightings if x.role == "parameter"}
            for found in backward.values()
        ]
        weights = {
            name: x
            for name, x in whole.weights.items()
            if all(theirs.get(self.paths(name)) == x.shape for theirs in shapes)
        }
        has_inputs = all(x.of_root("operand", gradients=True) for x in backward.values())
        shared = whole.upstream, whole.inputs if has_inputs else []
        self.fn = WithGradients(self.model, *shared, weights)
        if whole.forwards:
            self._derived = WithGradients(self.model, *shared, weights, whole.forwards)
        for label, backend in self.backends.items():
            if callable(backend.given):
                theirs = {name: own[label][self.paths(name)] for name in weights if label in own}
                given = WithGradients(backend.given, *shared, theirs if label in own else weights)
                self.backends[label] = replace(backend, given=given)

    @gradual_underflow()
    def run(self, label: str) -> Run:
        if label not in self._runs:
            self._runs[label] = self._run(label)
        return self._runs[label]

    def _run(self, label: str) -> Run:
        backend = self.backends[label]
        if label in self._captured:
            theirs = self._captured[label]
            boundaries = boundaries_of(self._outline, theirs, self.paths)
            output = captured.output_of(backend.given, theirs, self.program, boundaries)
            device = min(theirs.devices - {"cpu"}, default="cpu")
            run = Run("ran", output, numerics=backend.numerics, device=device)
            self._inspections[label] = self._inspect(theirs, run, self.paths)
            return run
        ready = self._readies[label] = prepare_backend(
            backend, self.fn, *self.arguments, self.program
        )
        if label in self._ports:
            return self._tapped(label, self._ports[label], self.paths)
        if label == "eager":
            return _run_eager(ready, self.arguments, self.program)
        return ready.run(*self.arguments)

    def _tapped(self, label: str, model: nn.Module, paths: Paths) -> Run:
        """Autograd would hold every activation, so it saves none unless the run turns out to
        need them."""
        gradients = self.fn is not self.model
        tries: list[AbstractContextManager[Any]] = [_saving_nothing(), nullcontext()]
        for saving in tries[gradients:]:
            with shelved(model, Shelf(), gradients=gradients) as theirs, saving:
                run = self._readies[label].run(*self.arguments)
            if run.status == "ran":
                break
        ran = run.status == "ran" and theirs.calls
        self._inspections[label] = self._inspect(theirs.by_call()[0], run, paths) if ran else None
        return run

    def _inspect(self, theirs: Transcript[Tensor], run: Run, paths: Paths) -> Inspection | None:
        outline = self._outline
        if _branches(outline.program):
            outline = self._steered(theirs, paths) or outline
        boundaries, result = boundaries_of(outline, theirs, paths), outline.program.result
        try:
            outputs = matched_outputs(run.output, result)
        except Mismatch:
            return None
        shapes = [ref.shape for ref in outline.program.outputs]
        if [x.shape for x in outputs] != shapes or not any(x.owner for x in boundaries):
            return None
        unseen = unseen_outputs(run.output, result)
        named = enumerate(zip(output_paths(result), outputs, strict=True))
        shown = {place: pair for place, pair in named if place not in unseen}
        return Inspection(outline, boundaries, theirs, run, shown, self.oracle)

    def _steered(self, theirs: Transcript[Tensor], paths: Paths) -> Outline | None:
        """`fn` recorded again with the backend's results, as it then routes tokens to experts."""
        assert isinstance(self.model, nn.Module)
        recording = partial(record, self.fn, *self.arguments, self.casts, checked=False)
        gradients, steer = self.fn is not self.model, steering(theirs, paths)
        try:
            return outline_of(self.model, recording, gradients=gradients, steer=steer)
        except AccuracyError:  # the backend's integers may be out of range
            return None

    def inspection(self, label: str) -> Inspection | None:
        """None unless the backend is a port or a capture whose modules could be paired."""
        self.run(label)
        return self._inspections.get(label)

    @gradual_underflow()
    def inspect_eager(self) -> Inspection | None:
        """`fn`'s own modules, which takes another run."""
        if (
            "eager" not in self._inspections
            and self.by_module
            and self.run("eager").status == "ran"
        ):
            assert isinstance(self.model, nn.Module)
            self._tapped("eager", self.model, Paths({}))
        return self._inspections.get("eager")

    def mirror(self, label: str, inspection: Inspection) -> Inspection:
        """A port against a recording of itself, cut at the same tensors as in `inspection`."""
        if label not in self._ports:
            raise AccuracyError("a capture cannot be recorded")
        recording = partial(record, self.backends[label].given, *self.arguments, self.casts)
        outline = outline_of(self._ports[label], recording, gradients=self.fn is not self.model)
        known = {x.theirs for x in inspection.findings}
        found = boundaries_of(outline, inspection.theirs, Paths({}))
        same = [x for x in found if x.theirs in known]
        return Inspection(outline, same, inspection.theirs, inspection.run, {}, self.oracle)

    @cached_property
    @gradual_underflow()
    def trial(self) -> Trial:
        """Of the finished outputs."""
        program = self.program
        if self.backends.keys() - {"eager", *self._runs}:
            Tiling(program)  # so that a refusal comes before a compiler has run
        runs = {label: self.run(label) for label in self.backends}
        access = {
            label: Access(ready.run, ready.backend.given, ready)
            for label, ready in self._readies.items()
            if ready.backend.can_rerun
        }
        # Causes are found later, by when the caller may have changed its own tensors.
        small = is_small(program)
        kept = copy_inputs(self.arguments) if small else program.arguments(with_gradients=True)
        return Trial(program, runs, self.oracle, kept, access, self.limits)


def _saving_nothing() -> AbstractContextManager[Any]:
    def refuse(_: None) -> Tensor:
        raise AccuracyError("no tensor was saved for a backward pass")

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse)


def _branches(program: Recording) -> bool:
    """Whether rounding may have chosen its steps or their shapes."""
    return program.looks is not None and not program.undefined


def _has_children(fn: Any) -> bool:
    return isinstance(fn, nn.Module) and any(path for path, _ in visible_modules(fn))


def _run_eager(ready: Ready, arguments: Arguments, program: Recording) -> Run:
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
