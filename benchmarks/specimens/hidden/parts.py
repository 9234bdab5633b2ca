"""What a specimen is, and the pieces that several are built from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.floats import dtype_name
from benchmarks.specimens.parts import F32, Function

Example = Callable[[], Tensor]


@dataclass(frozen=True)
class Specimen:
    name: str
    #: The kind of input that shows its fault. None for a sound kernel.
    fault: str | None
    #: Each is a function, or a class whose instance is the function.
    fn: Function
    kernel: Function
    example: tuple[Example, ...]
    dtype: torch.dtype
    #: Whether the example's floats require gradients.
    grad: bool

    def build(self, seed: int) -> tuple[Function, Function, tuple[Tensor, ...]]:
        """A new reference, kernel and example. Two modules start from the same seed."""
        return self._new(self.fn, seed), self._new(self.kernel, seed), self.inputs(seed)

    def inputs(self, seed: int) -> tuple[Tensor, ...]:
        torch.manual_seed(seed + 1000)
        drawn = [draw() for draw in self.example]
        return tuple(
            x.to(self.dtype).requires_grad_(self.grad) if x.is_floating_point() else x
            for x in drawn
        )

    def _new(self, made: Any, seed: int) -> Function:
        if not isinstance(made, type):
            return made
        torch.manual_seed(seed)
        if issubclass(made, torch.autograd.Function):
            return made.apply
        instance = made()
        if isinstance(instance, nn.Module):
            instance.to(self.dtype).eval().requires_grad_(self.grad)
        return instance


class Shelf:
    """Collects specimens."""

    def __init__(self) -> None:
        self.specimens: list[Specimen] = []

    def faulty(
        self,
        fault: str | None,
        name: str,
        fn: Function,
        kernel: Function,
        *example: Example,
        dtype: torch.dtype = F32,
        grad: bool = False,
    ) -> None:
        name = f"{name} [{dtype_name(dtype)}]"
        self.specimens.append(Specimen(name, fault, fn, kernel, example, dtype, grad))

    def sound(
        self, name: str, fn: Function, kernel: Function, *example: Example, **how: Any
    ) -> None:
        self.faulty(None, name, fn, kernel, *example, **how)


def rand(*shape: int) -> Example:
    return lambda: torch.rand(shape)


def randn(*shape: int) -> Example:
    return lambda: torch.randn(shape)


def ones(*shape: int) -> Example:
    return lambda: torch.ones(shape)


def randint(high: int, *shape: int) -> Example:
    return lambda: torch.randint(high, shape)


def padded(x: Tensor, block: int, value: float = 0.0) -> Tensor:
    """The last dimension as a masked load gives it: filled up to whole blocks with `value`."""
    return nn.functional.pad(x, (0, -x.shape[-1] % block), value=value)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def row_sum(x: Tensor) -> Tensor:
    return x.sum(-1)


def layer_norm(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)
