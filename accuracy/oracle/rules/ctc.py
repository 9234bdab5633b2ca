"""Connectionist temporal classification, over labels with a blank between and around them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Value


def _shifted(x: Value, by: int) -> Value:
    start = 2 - by
    return x.move(lambda t: torch.nn.functional.pad(t, (2, 2))[:, start : start + t.shape[1]])


class _Lattice:
    """The states of each sequence in a batch, and the chance that each one emits at each time."""

    def __init__(
        self, math: Math, log_p: Value, targets: Tensor, steps: Any, lengths: Any, blank: int
    ) -> None:
        self.math, self.log_p = math, log_p
        self.steps, lengths = (torch.as_tensor(x).reshape(-1) for x in (steps, lengths))
        rows = targets.split(lengths.tolist()) if targets.ndim == 1 else targets
        self.labels = torch.full((len(lengths), 2 * int(lengths.max()) + 1), blank)
        for row, given, length in zip(self.labels, rows, lengths.tolist(), strict=True):
            row[1 : 2 * length : 2] = given[:length]
        self.states = states = torch.arange(self.labels.shape[1])
        self.may_skip = (self.labels != self.labels.roll(2, 1)) & (states >= 2)
        self.final = (states == 2 * lengths[:, None]) | (states == 2 * lengths[:, None] - 1)

    def _emitted(self, mass: Value, time: int) -> Value:
        return mass * self.math.exp(self.log_p[time].gather(1, self.labels))

    def _rescaled(self, new: Value, old: Value, time: int) -> tuple[Value, Tensor]:
        """Divided by a constant near its total, which keeps float64 from underflowing."""
        math, running = self.math, time < self.steps
        scale = math.approximate(new).sum(1).log().nan_to_num(0, 0, 0).where(running, 0)
        return math.where(running[:, None], new * math.exp(-scale[:, None]), old), scale

    def forward(self) -> tuple[list[Value], Value]:
        """The mass in each state before the first step and after each, and the loss."""
        math = self.math
        masses = [math.lift((self.states == 0).expand(self.labels.shape))]
        logarithms = [math.full([len(self.steps)], 0.0)]
        for time in range(int(self.steps.max())):
            mass = masses[-1]
            arriving = mass + _shifted(mass, 1) + math.where(self.may_skip, _shifted(mass, 2), 0.0)
            mass, scale = self._rescaled(self._emitted(arriving, time), mass, time)
            masses.append(mass)
            logarithms.append(math.lift(scale))
        total = math.sum(math.where(self.final, masses[-1], 0.0), 1)
        return masses, -(math.log(total) + math.sum(math.stack(logarithms), 0))

    def backward(self) -> list[Value]:
        """For each time, the mass that leads from each state to the end."""
        masses = [self.math.lift(self.final)]
        for time in range(int(self.steps.max()) - 1, 0, -1):
            mass = self._emitted(masses[-1], time)
            skips = _shifted(self.math.where(self.may_skip, mass, 0.0), -2)
            masses.append(self._rescaled(mass + _shifted(mass, -1) + skips, masses[-1], time)[0])
        return masses[::-1]


@rule(aten._ctc_loss)
def ctc(
    math: Math,
    log_p: Value,
    targets: Tensor,
    steps: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Any:
    _, loss = _Lattice(math, log_p, targets, steps, lengths, blank).forward()
    return loss, math.no_value("returns a working table, whose contents are not documented")


@rule(aten._ctc_loss_backward)
def ctc_backward(
    math: Math,
    gradient: Value,
    log_p: Value,
    targets: Tensor,
    steps: Tensor,
    lengths: Tensor,
    *rest: Any,
) -> Value:
    """Autograd's formula adds p, which is right once it has passed through a log_softmax."""
    _, _, blank, zero_infinity = rest
    lattice = _Lattice(math, log_p, targets, steps, lengths, blank)
    (_, *before), loss = lattice.forward()
    if not before:
        return math.lift(0.0)
    through = math.stack(before) * math.stack(lattice.backward())
    emits = lattice.labels[:, :, None] == torch.arange(log_p.shape[2])
    shares = ((through / math.sum(through, 2, True)).movedim(0, 1) @ emits).movedim(1, 0)
    rest_of_time = math.full((log_p.shape[0] - len(before), *log_p.shape[1:]), 0.0)
    slopes = math.stored(math.exp(log_p)) - math.stored(math.cat([shares, rest_of_time]))
    slopes = slopes * gradient.reshape(-1, 1)
    if zero_infinity:
        slopes = math.where(math.isinf(loss.reshape(-1, 1)), 0.0, slopes)
    running = torch.arange(log_p.shape[0])[:, None] < lattice.steps
    return math.where(running[:, :, None], slopes, 0.0)
