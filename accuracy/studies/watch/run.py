"""`watch`: counting a loop's steps, and hooking those that are to be watched."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from accuracy.errors import AccuracyError
from accuracy.studies.watch import scalers, updates
from accuracy.studies.watch.findings import Findings
from accuracy.studies.watch.passes import Passes
from accuracy.studies.watch.result import Watch

#: The small end of each range is sampled in one of so many watched steps.
_THOROUGH = 16


@contextmanager
def watch(model: nn.Module, optimizer: Optimizer | None = None, every: int = 1) -> Iterator[Watch]:
    """Report where a training loop's numbers outgrow their formats, without changing them.

    A step ends with the `optimizer`'s, even one that a gradient scaler skips. With no optimizer,
    each call of the model begins a step, and lost updates are not seen. Steps 0, `every`,
    2 × `every` and so on are watched.

    >>> model = nn.LayerNorm(4, bias=False).bfloat16()
    >>> optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    >>> with watch(model, optimizer) as w:
    ...     model(torch.arange(4).bfloat16()).sum().backward()
    ...     optimizer.step()
    >>> [(hazard.name, hazard.where, hazard.step) for hazard in w.hazards]
    [('lost_update', 'weight', 0)]
    """
    if not isinstance(model, nn.Module):
        raise AccuracyError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise AccuracyError(f"optimizer must be a torch.optim.Optimizer or None, not {kind}")
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
        raise AccuracyError(f"every must be a whole number of steps, 1 or more, not {every!r}")
    # Accelerate and Lightning wrap the optimizer in a subclass that has no hooks of its own.
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    loop = _Loop(model, optimizer, int(every))
    with loop.observed():
        yield loop.watch


class _Loop:
    def __init__(self, model: nn.Module, optimizer: Optimizer | None, every: int) -> None:
        self.watch = Watch()
        self._model, self._optimizer, self._every = model, optimizer, every
        self._passes = Passes(model, self._begun, self._judge)
        self._findings = Findings(model, self.watch)
        self._hooks = ExitStack()
        #: The step under way, and the last one of which anything was seen.
        self._step, self._counted = 0, -1
        self._update: updates.OptimizerStep | None = None
        self._scaler: GradScaler | None = None
        #: Whether a scaler is deciding on the step, and has not called the optimizer.
        self._withheld = False

    @contextmanager
    def observed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(scalers.listening(self._on_scaler))
            if self._optimizer:
                stack.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
                stack.enter_context(self._optimizer.register_step_post_hook(self._after_step))
            elif self._every > 1:
                self._passes.announced = self._model
                stack.enter_context(self._model.register_forward_pre_hook(_Tell(self._called)))
            stack.enter_context(self._hooks)
            self._hooks.enter_context(self._passes.hooked())
            try:
                yield
            finally:
                self._end_step()

    def _count(self) -> None:
        if self._counted < self._step:
            self._counted = self._step
            self.watch.steps = self._step + 1
            self.watch.watched += self._passes.active

    def _begun(self, module: nn.Module) -> None:
        """An outermost call, in a watched step."""
        self._judge()
        if not (self._optimizer or self._passes.announced) and module is self._model:
            self._next_call()
        self._count()

    def _called(self, module: nn.Module, args: Any) -> None:
        """The one hook that stays between watched steps, if no optimizer counts them."""
        if module is self._model:
            self._next_call()
            if self._passes.active:
                self._passes.enter(module, args)

    def _next_call(self) -> None:
        if self._counted == self._step:
            self._advance()
        self._count()

    def _advance(self) -> None:
        was_watched = self._passes.active
        if was_watched:
            self._end_step()
        self._step = self._findings.step = self._step + 1
        if self._step % self._every == 0:
            self._passes.thorough = self._step // self._every % _THOROUGH == 0
            if not was_watched:
                self._hooks.enter_context(self._passes.hooked())
        elif was_watched:
            self._hooks.close()

    def _judge(self) -> None:
        passes = self._passes
        if passes.gradients:
            gradients, passes.gradients = passes.gradients, []
            scale = self._scaler.get_scale() if self._scaler else 1.0
            self._findings.of_gradients(gradients, scale)
        if passes.values:
            values, passes.values = passes.values, []
            self._findings.of_values(values)

    def _end_step(self) -> None:
        if self._passes.active:
            self._judge()
            self._findings.end_step()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._count()
        self._withheld = False
        if self._passes.active:
            self._end_step()
            self._update = updates.OptimizerStep(optimizer, self._passes.parameters)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        update, self._update = self._update, None
        # A fused optimizer is called on an overflow too, and told to do nothing.
        if update and not getattr(optimizer, "found_inf", None):
            self._judge()
            self._findings.of_updates(update.updates())
        self._advance()

    def _on_scaler(self, method: str, scaler: GradScaler, argument: Any) -> None:
        if method == "scale" and self._passes.active and self._counted == self._step:
            self._scaler = scaler
            self._passes.see_loss(argument)
            self._judge()
        elif method == "step" and argument is self._optimizer:
            self._count()
            self._withheld = True
        elif method == "update":
            self._judge()
            self._scaler = None
            if self._withheld:
                self._withheld = False
                self._advance()


class _Tell:
    """A module's hook that its copies and pickles do not carry on with."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = weakref.WeakMethod(method) if method else lambda: None

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and (method := self._method()):
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tell, ()
