"""One case of a check through the one flow, and what it says of the kernel."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from accuracy.analysis.trial import Access, Trial
from accuracy.backends.devices import device_of
from accuracy.backends.gradients import WithGradients, drawn, with_gradients
from accuracy.backends.running import Backend, Run, prepare_backend
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.floats import format_of
from accuracy.floats.dtypes import is_finite
from accuracy.inputs import layouts
from accuracy.oracle.program import Program, tensors_of
from accuracy.oracle.recording.arguments import held_tensors
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.state import named_state
from accuracy.studies.check import conduct
from accuracy.studies.check.draws import CaseRecipe
from accuracy.studies.check.stand import Manner, Stand, stand_for
from accuracy.verdict.ruling import Ruling
from accuracy.words import FAULTY, Verdict

#: In a search, errors under this are no fault: so near underflow, sound kernels differ.
_DUST = {32: 2.0**-100, 64: 2.0**-900}
#: A result within this factor of its format's largest value is near overflow.
_HEADROOM = 16
#: On made-up data, such as nearly equal values, a sound kernel's roundings may lean this many
#: times as far as the test for bias allows.
_LEANING = 4.0
_MISCONDUCT, _FATAL = "Misconduct: ", ("timed out", "the worker process")


@dataclass(frozen=True, eq=False)
class CaseRun:
    """`unjudged` where eager is not ok either, or `fn` does not take the case."""

    status: Literal["ok", "failed", "unsupported", "unjudged"]
    reason: str = ""
    #: The errors over what is allowed.
    excess: float = 0.0
    #: `fn`'s result has a NaN, an infinity or a value near overflow, as the given one has not.
    is_extreme: bool = False
    #: The process that ran the kernel cannot go on.
    is_fatal: bool = False
    #: The output that fails, if it is one.
    place: int | None = None
    #: The places of the outputs that passed.
    passed: frozenset[int] = frozenset()
    trial: Trial | None = field(default=None, repr=False)
    #: The kernel as it was called.
    backend: Backend | None = None
    #: The places of the arguments' tensors that `fn` writes to.
    written: Sequence[int] = ()
    seconds: float = 0.0
    #: The kernel's own part of those.
    kernel_seconds: float = 0.0


class Bench:
    def __init__(
        self, fn: Callable[..., Any], backend: Backend, oracle: Any, casts: str, every_grad: bool
    ) -> None:
        self.fn, self.oracle, self.casts, self.every_grad = fn, oracle, casts, every_grad
        self.is_eager = backend.name == "eager" and backend.device is None
        self.label = "fn's own code" if backend.label == "eager" else backend.label
        if self.is_eager:
            backend = Backend(self.label, given=fn, numerics=backend.numerics)
        self.backend, self.state = replace(backend, label=self.label), named_state(fn)
        self.stand = stand_for(fn if backend.name else backend.given, self.state)
        self._given_is_ordinary: bool | None = None

    @contextmanager
    def holding(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """With these values in `fn`'s parameters and buffers, and in the kernel's."""
        before = {name: self.state[name].detach().clone() for name in values}
        try:
            self._hold(values)
            yield
        finally:
            if not _gpu_fault():
                self._hold(before)

    def _hold(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.state[name].data.copy_(value)
        if values:
            self.stand("hold", dict(values))

    def attempt(
        self, recipe: CaseRecipe, arguments: Arguments, others: Any, is_given: bool
    ) -> CaseRun:
        """`others` are the second arguments of a test of conduct."""
        started = time.monotonic()
        try:
            found = self._attempt(recipe, arguments, others, is_given)
        except AccuracyError as error:
            if is_given:
                raise
            found = _gpu_fault() or CaseRun("unjudged", str(error))
        except RuntimeError:
            if (fault := _gpu_fault()) is None:
                raise
            found = fault
        return replace(found, seconds=time.monotonic() - started)

    def bits(self, arguments: Any) -> list[bytes] | None:
        """Of the kernel's result, unjudged."""
        run = prepare_backend(self._backend(Manner()), self.fn, *arguments).run(*arguments)
        found = (conduct.bits(x).cpu().numpy().tobytes() for x in tensors_of(run.output))
        return [*found] if run.status == "ran" else None

    def _attempt(
        self, recipe: CaseRecipe, arguments: Arguments, others: Any, is_given: bool
    ) -> CaseRun:
        mathematics, plain, manner, is_derived = self.fn, self.fn, Manner(), False
        if recipe.gradients:
            mathematics = self._differentiated(recipe, arguments)
            shared = mathematics.upstream, mathematics.inputs
            plain = WithGradients(self.fn, *shared, mathematics.weights)
            manner, is_derived = (
                Manner((*shared, [*mathematics.weights])),
                bool(mathematics.forwards),
            )
        program = record(mathematics, *arguments, self.casts)
        held = held_tensors(*arguments)
        changed = {id(held[name]) for name in program.written if name in held}
        written = [k for k, x in enumerate(tensors_of(arguments)) if id(x) in changed]
        manner = replace(
            manner, conduct=recipe.conduct, others=others, written=written, names=program.written
        )
        backend = self._backend(manner)
        ready = prepare_backend(backend, plain, *arguments, program)
        started = time.monotonic()
        run = ready.run(*arguments)
        spent = time.monotonic() - started
        if run.status != "ran":
            return replace(_refusal(run.reason), backend=backend, written=written)
        device = device_of(arguments, self.fn).type
        eager = Run("ran", program.result, numerics=backend.numerics, device=device)
        limits = {} if is_given else {"atol": _dust(program)}
        access = {self.label: Access(ready.run, backend.given)}
        runs = {"eager": eager, self.label: run}
        trial = Trial(program, runs, self.oracle, arguments, access, limits)
        is_ordinary = all(map(_is_ordinary, tensors_of(program.result)))
        if self._given_is_ordinary is None:
            self._given_is_ordinary = is_ordinary
        is_extreme = self._given_is_ordinary and not (is_ordinary or is_given)
        found = replace(self._judged(trial, is_given, is_derived), kernel_seconds=spent)
        return replace(found, is_extreme=is_extreme, trial=trial, backend=backend, written=written)

    def _differentiated(self, recipe: CaseRecipe, arguments: Arguments) -> WithGradients:
        def upstream(results: Any) -> dict[str, Tensor]:
            pulls = drawn(results, recipe.seed)
            if recipe.layout != "transposed":
                return pulls
            tensors, change = dict(results), layouts.LAYOUTS["transposed"]
            pulls = {name: x.to(tensors[name]) for name, x in pulls.items()}
            return {name: x if (new := change(x)) is None else new for name, x in pulls.items()}

        only_required = not self.every_grad
        whole = with_gradients(
            self.fn, *arguments, upstream, self.casts, only_required=only_required
        )
        followed = self.stand("followed")[1]
        whole.weights = {name: x for name, x in whole.weights.items() if name in followed}
        return whole

    def _backend(self, manner: Manner) -> Backend:
        if self.backend.name:
            return self.backend
        if isinstance(self.stand, Stand):
            return replace(self.backend, given=self.stand.called(manner))
        return replace(self.backend, given=partial(_perform, self.stand, manner))

    def _judged(self, trial: Trial, is_given: bool, is_derived: bool) -> CaseRun:
        """Each output is held to the budget where eager keeps to it."""
        if self.label in trial.mismatches:
            return CaseRun("failed", trial.mismatches[self.label], math.inf)
        trial.judge([self.label])
        mine = [x if is_given else _in_a_search(x) for x in trial.rulings[self.label]]
        passed = frozenset(k for k, x in enumerate(mine) if x.ok and x.count)
        if all(x.ok for x in mine):
            return CaseRun("ok", "", max(x.excess for x in mine), passed=passed)
        trial.judge(["eager"])
        theirs, is_yardstick = trial.rulings["eager"], self.is_eager and not is_derived
        held = [k for k, x in enumerate(mine) if not x.ok and (theirs[k].ok or is_yardstick)]
        failed = [k for k in held if mine[k].verdict != Verdict.UNDECIDED]
        if is_given and not failed and not trial.is_excused(self.label):
            failed = [k for k, x in enumerate(mine) if x.verdict in FAULTY]
        if failed:
            place = max(failed, key=lambda k: mine[k].excess)
            return CaseRun("failed", mine[place].reason, mine[place].excess, place=place)
        worst = next(mine[k] for k in [*held, *(k for k, x in enumerate(mine) if not x.ok)])
        reason = worst.reason if held else f"eager is not ok either: {worst.reason}"
        return CaseRun("unjudged", reason, place=held[0] if held else None, passed=passed)


def _in_a_search(ruling: Ruling) -> Ruling:
    if ruling.test != "bias":
        return ruling
    excess = ruling.excess / _LEANING
    return replace(
        ruling, excess=excess, verdict=ruling.verdict if excess > 1 else Verdict.WITHIN_BUDGET
    )


def _perform(remote: Callable[..., Any], manner: Manner, /, *args: Any, **kwargs: Any) -> Any:
    return remote("perform", manner, args, kwargs)


def _refusal(reason: str) -> CaseRun:
    if reason.startswith(_MISCONDUCT):
        return CaseRun("failed", reason.removeprefix(_MISCONDUCT), math.inf)
    if reason.startswith(_FATAL):
        return CaseRun("failed", reason, math.inf, is_fatal=True)
    return _gpu_fault() or CaseRun("unsupported", reason)


def _gpu_fault() -> CaseRun | None:
    """After a stray access, every later call on the GPU fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return CaseRun("failed", str(error).splitlines()[0], math.inf, is_fatal=True)
    return None


def _dust(program: Program) -> float:
    wide = any(not ref.is_discrete and ref.dtype.to_real().itemsize == 8 for ref in program.outputs)
    return _DUST[64 if wide else 32]


def _is_ordinary(x: Tensor) -> bool:
    if not (x.is_floating_point() and x.numel()) or x.itemsize == 1:
        return is_finite(x)
    return bool(x.detach().to_dense().abs().amax() < format_of(x.dtype).largest / _HEADROOM)
