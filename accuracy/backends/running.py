"""From a backend to its output, or its excuse."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.backends import devices, dumps
from accuracy.backends.prepared import Failed, Prepared, Skipped, root_cause
from accuracy.backends.registry import Preparer, is_built_in, is_model_file, recipe_of
from accuracy.errors import describe
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.floats.packing import with_values
from accuracy.oracle.program import Program, map_tensors, tensors_of
from accuracy.oracle.recording.arguments import held_tensors
from accuracy.oracle.recording.arrays import as_tensor
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording, opened
from accuracy.oracle.recording.writes import with_writes
from accuracy.processwide import shared

__all__ = ["Backend", "Ready", "Run", "Skipped", "prepare_backend", "run_backend"]

_without_warnings = shared(lambda: warnings.catch_warnings(action="ignore"))


@dataclass(frozen=True, eq=False)
class Backend:
    """One implementation to measure: a named one, a callable or a finished output.

    `device` is None where the backend runs wherever its inputs are.
    """

    label: str
    name: str | None = None
    device: torch.device | None = None
    given: Any = field(default=None, repr=False)
    # Carried along, so that a registered backend can be sent to another process.
    recipe: Preparer | None = field(default=None, repr=False)
    #: What the user has declared of it.
    numerics: Numerics = STANDARD

    @property
    def can_rerun(self) -> bool:
        return self.name is not None or callable(self.given)

    def prepare(
        self, fn: Callable[..., Any], inputs: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Prepared:
        """A callable of `(inputs, kwargs, written)`, with no copying or isolation.

        `written` names the arguments' tensors that are part of the output. Either may raise
        Skipped.
        """
        if self.name is None:
            given = self.given
            if not callable(given):
                return Prepared(lambda *_: _as_tensors(given))
            return Prepared(
                lambda inputs, kwargs, written: with_writes(
                    _as_tensors(given(*inputs, **kwargs)), inputs, kwargs, written
                )
            )

        home = devices.device_of((inputs, kwargs), fn)
        device = self.device or home
        devices.require_device(device)
        away = device.type != home.type or device.index not in (None, home.index)
        # Keyword arguments that hold tensors become inputs, so that no compiler folds them.
        names = [name for name, value in kwargs.items() if held_tensors([value], {})]
        if away:
            fn = devices.move_function(fn, device)
        if kwargs:
            fn = _WithKeywords(fn, kwargs, names)

        def arguments(inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
            positional = (*inputs, *(kwargs[name] for name in names))
            return devices.move_tensors(positional, device) if away else positional

        def call(inputs: tuple[Any, ...], kwargs: Mapping[str, Any], written: Sequence[str]) -> Any:
            positional = arguments(inputs, kwargs)
            with self._surroundings(away, may_decline=is_built_in(self.name)):
                output = _as_tensors(inner(*positional))
            keywords = dict(zip(names, positional[len(inputs) :], strict=True))
            output = with_writes(output, positional[: len(inputs)], keywords, written)
            return internals.tree_map_only(Tensor, lambda t: t.to(home), output) if away else output

        examples = arguments(inputs, kwargs)
        with self._surroundings(away):
            recipe = self.recipe or recipe_of(self.name)
            declared = {"numerics": self.numerics} if recipe.follows_numerics else {}
            inner = recipe.prepare(fn, examples, **declared)
        if not callable(inner):
            raise Failed(f"prepare returned {type(inner).__name__}, where a callable is needed")
        if not isinstance(inner, Prepared):
            return Prepared(call)
        record_inner = inner.record

        def record_own(inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Recording:
            assert record_inner
            positional = arguments(inputs, kwargs)
            with self._surroundings(away):
                return record_inner(*positional)

        return replace(inner, call=call, record=record_own if record_inner else None)

    @contextmanager
    def _surroundings(self, away: bool, may_decline: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if away and self.device is not None:
                stack.enter_context(self.device)  # for the tensors that fn creates
            if is_built_in(self.name) and self.name != "eager":
                # Compilers warn about their own internals, and a filter could make that an error.
                stack.enter_context(_without_warnings())
            try:
                yield
            except NotImplementedError as error:
                # A module that lacks `forward` has a typo, which is no refusal.
                if not may_decline or 'required "forward"' in str(error):
                    raise
                raise Skipped(f"not supported: {describe(error)}") from error
            except ModuleNotFoundError as error:
                if not may_decline:
                    raise
                package, dot, _ = (error.name or "").partition(".")
                if dot and package in sys.modules and not is_built_in(self.name):
                    raise  # the package is there, so the name is a mistake
                raise Skipped(f"{error}; install it to use {self.name}") from error


class _WithKeywords(nn.Module):
    """`fn` with its keyword arguments bound, but for those in `names`, which come last."""

    def __init__(self, fn: Callable[..., Any], kwargs: Mapping[str, Any], names: list[str]) -> None:
        super().__init__()
        self.fn = fn
        self.bound = {name: value for name, value in kwargs.items() if name not in names}
        self.keyword_inputs = names

    def forward(self, *inputs: Any) -> Any:
        split = len(inputs) - len(self.keyword_inputs)
        keywords = {name: inputs[split + place] for place, name in enumerate(self.keyword_inputs)}
        return self.fn(*inputs[:split], **self.bound, **keywords)


@dataclass(frozen=True, eq=False)
class Run:
    """What came of running a backend."""

    status: Literal["ran", "skipped", "error"]
    output: Any = None
    reason: str = ""
    numerics: Numerics = STANDARD
    #: The type of device whose arithmetic it had; empty for a result that may be from anywhere.
    device: str = "cpu"
    #: Gives the steps that it really ran, if it chose their dtypes itself, as autocast does.
    own_program: Callable[[], Recording] | None = None
    #: Runs it again under the recorder, which sees into a backend that is itself torch code.
    record_again: Callable[[], Program] | None = None
    inner_tensors: Callable[[], Sequence[tuple[Tensor, Tensor]]] | None = None
    #: For a finished output or a model file, the places of the outputs that it does not hold.
    omitted: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Ready:
    """A backend prepared once, to be run on several inputs of the same shapes."""

    backend: Backend
    fn: Callable[..., Any]
    #: The recording of `fn`, which says what it writes to.
    program: Recording | None
    prepared: Prepared | Run  # a Run where preparing failed

    def run(self, inputs: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Run:
        """Run on copies of the inputs. The backend's faults are in the result, never raised."""
        prepared = self.prepared
        if isinstance(prepared, Run):
            return prepared

        arguments, can_rerun = (tuple(inputs), dict(kwargs or {})), self.backend.can_rerun
        written = self.program.written if self.program else ()

        def call() -> Any:
            with _untouched(self.backend, self.fn, self.program, (inputs, kwargs)):
                output = prepared.call(*copy_inputs(arguments), written)
                # Two steps, so that by the second nothing of ours holds the backend's tensors.
                output = map_tensors(Tensor.detach, output)
                output = map_tensors(_kept, output)
                if (device := devices.device_of(output)).type == "cuda":
                    torch.cuda.synchronize(device)  # so that a kernel's fault is raised here
                return output

        def record_again() -> Recording:
            with _untouched(self.backend, self.fn, self.program, (inputs, kwargs)):
                return record(lambda *args, **kw: prepared.call(args, kw, ()), inputs, kwargs)

        allocations = devices.gpu_allocations()
        try:
            output, omitted = self._completed(call())
        except (Exception, SystemExit) as error:
            return _excuse(error)
        own = cache(partial(prepared.record, *copy_inputs(arguments))) if prepared.record else None
        device = self.backend.device or devices.device_of((inputs, kwargs, output), self.fn)
        place = "cuda" if devices.gpu_allocations() > allocations else device.type
        place = prepared.imitates or (place if can_rerun or place != "cpu" else "")
        numerics = prepared.numerics | self.backend.numerics
        run = Run("ran", output, "", numerics, place, own, record_again if can_rerun else None)
        return replace(run, omitted=omitted, inner_tensors=prepared.inner_tensors)

    def _completed(self, output: Any) -> tuple[Any, tuple[int, ...] | None]:
        if self.program and is_model_file(name := self.backend.name):
            return dumps.of_file(output, self.program.result, str(name))
        if self.program and not self.backend.can_rerun:
            return dumps.completed(output, self.program.result)
        return output, None


def prepare_backend(
    backend: Backend,
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    program: Recording | None = None,
) -> Ready:
    """Trace or compile on copies of the inputs.

    With `program`, the recording of `fn`, a run's output has what the backend left in the inputs
    that `fn` writes to, and the captured tensors that `fn` writes to are put back.
    """
    prepared: Prepared | Run
    try:
        if backend.name is None or (backend.name in ("eager", "refs") and not backend.device):
            # These run nothing yet, so the copies can be spared.
            prepared = backend.prepare(fn, tuple(inputs), dict(kwargs or {}))
        else:
            with _untouched(backend, fn, program, (inputs, kwargs)):
                prepared = backend.prepare(fn, *copy_inputs((tuple(inputs), dict(kwargs or {}))))
    except (Exception, SystemExit) as error:
        prepared = _excuse(error)
    return Ready(backend, fn, program, prepared)


def run_backend(
    backend: Backend,
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    program: Recording | None = None,
) -> Run:
    """Prepare and run once.

    >>> from accuracy.backends.choosing import resolve
    >>> run_backend(resolve("refs")["refs"], torch.matmul, [torch.eye(2)] * 2).reason
    'torch._refs has no reference for torch.matmul'
    """
    return prepare_backend(backend, fn, inputs, kwargs, program).run(inputs, kwargs)


@contextmanager
def _untouched(backend: Backend, fn: Any, program: Recording | None, inputs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(isolated(fn, program.mutated if program else (), inputs=inputs))
        if isinstance(backend.given, nn.Module):
            stack.enter_context(isolated(backend.given, is_kernel=True))
        yield


def _kept(tensor: Tensor) -> Tensor:
    """A kernel may return a buffer that its next call, or the isolation, overwrites."""
    if not internals.has_plain_memory(tensor) or internals.is_symbolic_zero(tensor):
        return tensor.clone()
    plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return tensor if plain and internals.is_sole_owner(tensor) else tensor.clone()


def _excuse(error: BaseException) -> Run:
    if isinstance(error, Skipped):
        return Run("skipped", reason=str(error))
    if isinstance(error, Failed):
        return Run("error", reason=str(error))
    # Compilers wrap the exception that says what went wrong in one that says where.
    cause = root_cause(error)
    detail = "" if describe(cause) in describe(error) else f" (from {describe(cause)})"
    return Run("error", reason=describe(error) + detail)


def _as_tensors(output: Any) -> Any:
    output = opened(output)
    if any(tensor.is_meta for tensor in tensors_of(output)):
        raise Failed("it returned a meta tensor, which has no values")
    return with_values(internals.tree_map_only((np.ndarray, np.generic), as_tensor, output))
