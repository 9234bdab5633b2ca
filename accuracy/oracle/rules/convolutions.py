"""Convolutions in any number of dimensions, transposed too, as windows and a matrix product."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Arguments, Box, StepPart, arguments_of, labelled
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Value
from accuracy.oracle.rules.windows import Windows, each, sliding

_GEOMETRY = ("stride", "padding", "dilation")


@dataclass(frozen=True)
class _Convolution:
    """A linear map from a fine grid to a coarse one. A transposed convolution is its adjoint."""

    math: Math
    windows: Windows
    weight: Value
    groups: int

    @classmethod
    def between(
        cls, math: Math, fine: Any, coarse: Any, weight: Value, settings: Arguments
    ) -> _Convolution:
        geometry = (each(settings[name], weight.ndim - 2) for name in _GEOMETRY)
        axes = [
            sliding(*axis) for axis in zip(coarse[2:], weight.shape[2:], *geometry, strict=True)
        ]
        return cls(math, Windows.of(fine[2:], axes), weight, settings["groups"])

    @property
    def _kernels(self) -> Value:
        """(group, coarse channel, fine channel and position in the window)."""
        return self.weight.reshape(
            self.groups, self.weight.shape[0] // self.groups, self.weight.shape[1:].numel()
        )

    def _patches(self, fine: Value) -> Value:
        """(group, fine channel and position in the window, batch and output)."""
        batch, (outputs, taps), channels = (
            fine.shape[0],
            self.windows.table.shape,
            self.weight.shape[1],
        )
        return self.windows.gather(self.math, fine).move(
            lambda t: t.permute(1, 3, 0, 2).reshape(self.groups, channels * taps, batch * outputs)
        )

    def _columns(self, coarse: Value) -> Value:
        """(group, coarse channel, batch and output)."""
        shape = (
            self.groups,
            coarse.shape[1] // self.groups,
            coarse.shape[0] * len(self.windows.table),
        )
        return coarse.movedim(0, 1).reshape(*shape)

    def forward(self, fine: Value) -> Value:
        product = self._kernels @ self._patches(fine)
        return product.reshape(self.weight.shape[0], fine.shape[0], *self.windows.outputs).movedim(
            0, 1
        )

    def adjoint(self, coarse: Value) -> Value:
        (outputs, taps), channels = self.windows.table.shape, self.groups * self.weight.shape[1]
        terms = self.math.stored(self._kernels.mT @ self._columns(coarse))
        terms = terms.move(
            lambda t: t.reshape(channels, taps, coarse.shape[0], outputs).permute(2, 0, 3, 1)
        )
        return self.windows.scatter(self.math, terms)

    def weight_gradient(self, fine: Value, coarse: Value) -> Value:
        return (self._columns(coarse) @ self._patches(fine).mT).reshape(*self.weight.shape)


def _axes(step: Step, arguments: Arguments) -> str:
    """By batch, and without groups by channel too."""
    i, o = ("i", "o") if arguments["groups"] == 1 else ("_", "_")
    x, y = f"b {i} ...", f"b {o} ..."
    weight = f"{i} {o} ..." if arguments["transposed"] else f"{o} {i} ..."
    read = f"grad_output: {y}, input: {x}, weight: {weight}, bias: {o}"
    return f"{read} -> {x}, {weight}, {o}" if "grad_output" in arguments else f"{read} -> {y}"


def _by_lines(step: Step, place: int, box: Box) -> StepPart:
    """A convolution can also be cut along its first spatial dimension, with a margin."""
    piece, arguments = labelled(_axes)(step, place, box), arguments_of(step)
    (read, *parameters), made, lines = piece.operands, piece.outputs[0], box[2]
    if arguments["transposed"] or not (read and made) or lines == made[2]:
        return piece
    stride, padding, dilation = (arguments[name][0] for name in _GEOMETRY)
    first = lines.start * stride - padding
    stop = first + (len(lines) - 1) * stride + (arguments["weight"].shape[2] - 1) * dilation + 1
    if not (taken := range(max(first, 0), min(stop, len(read[2])))):
        return piece
    margins = [taken.start - first, *each(arguments["padding"], len(box) - 2)[1:]]
    return StepPart(
        ((*read[:2], taken, *read[3:]), *parameters),
        ((*made[:2], lines, *made[3:]),),
        {"padding": margins},
    )


def _patches_held(step: Step, shapes: Mapping[Ref, torch.Size]) -> int:
    arguments = arguments_of(step)
    result = arguments.get("grad_output") or step.outputs[0]
    coarse = shapes[arguments["input"] if arguments["transposed"] else result]
    each_window = shapes[arguments["weight"]][1:].numel() * arguments["groups"]
    return coarse[0] * coarse[2:].numel() * each_window


_convolving = functools.partial(rule, switched_by="conv", holds=_patches_held)


@_convolving(
    aten.convolution, aten._convolution, traits=Trait.PRODUCT | Trait.CONVOLUTION, axes=_by_lines
)
def convolution(
    math: Math, x: Value, weight: Value, bias: Value | None, *, transposed: bool, **settings: Any
) -> Value:
    shape = math.step.outputs[0].shape
    if transposed:
        result = _Convolution.between(math, shape, x.shape, weight, settings).adjoint(x)
    else:
        result = _Convolution.between(math, x.shape, shape, weight, settings).forward(x)
    return result if bias is None else math.stored(result) + bias.reshape(-1, *[1] * (x.ndim - 2))


@_convolving(aten.convolution_backward, traits=Trait.PRODUCT, axes=labelled(_axes))
def convolution_backward(
    math: Math, gradient: Value, x: Value, weight: Value, *, transposed: bool, **settings: Any
) -> list[Any]:
    fine, coarse = (gradient, x) if transposed else (x, gradient)
    linear = _Convolution.between(math, fine.shape, coarse.shape, weight, settings)
    gradients = (
        lambda: linear.forward(gradient) if transposed else linear.adjoint(gradient),
        lambda: linear.weight_gradient(fine, coarse),
        lambda: math.sum(gradient, [0, *range(2, x.ndim)]),
    )
    return [compute() if math.wants(slot) else 0.0 for slot, compute in enumerate(gradients)]
