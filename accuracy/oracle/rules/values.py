"""What rules compute with: real and complex arrays in some arithmetic, and decided integers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions
from accuracy.oracle.enclosures.arithmetic import Mover, NoValue

if TYPE_CHECKING:
    from accuracy.oracle.rules.algebra import Math


class Value:
    """An array of true values. Operators broadcast, and accept numbers and exact tensors."""

    math: Math

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def real(self) -> Real:
        raise NotImplementedError

    @property
    def imag(self) -> Real:
        raise NotImplementedError

    def conj(self) -> Value:
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def move(self, mover: Mover) -> Value:
        """Rearrange with a torch function that only copies elements or fills in zeros."""
        return self.math.move(mover, self)

    def reshape(self, *shape: int) -> Value:
        return self.move(lambda t: t.reshape(shape))

    def expand(self, *shape: int) -> Value:
        return self.move(lambda t: t.expand(shape))

    def movedim(self, source: Any, destination: Any) -> Value:
        return self.move(lambda t: t.movedim(source, destination))

    def unsqueeze(self, dim: int) -> Value:
        return self.move(lambda t: t.unsqueeze(dim))

    def squeeze(self, dim: int) -> Value:
        return self.move(lambda t: t.squeeze(dim))

    def gather(self, dim: int, index: Tensor) -> Value:
        return self.move(lambda t: t.gather(dim, index))

    @property
    def mT(self) -> Value:
        return self.move(lambda t: t.mT)

    def __getitem__(self, index: Any) -> Value:
        return self.move(lambda t: t[index])

    def __add__(self, other: Operand) -> Value:
        return self.math.apply(functions.ADD, self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.math.apply(functions.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.math.apply(functions.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.math.apply(functions.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Value:
        if other is self:
            return self.math.apply(functions.SQUARE, self)
        return self.math.apply(functions.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.math.apply(functions.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.math.apply(functions.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.math.apply(functions.DIVIDE, other, self)

    def __pow__(self, other: Operand) -> Value:
        return self.math.pow(self, other)

    def __rpow__(self, other: Operand) -> Value:
        return self.math.pow(other, self)

    def __matmul__(self, other: Operand) -> Value:
        return self.math.matmul(self, other)

    def __neg__(self) -> Value:
        return self.math.apply(functions.NEGATE, self)

    def __abs__(self) -> Value:
        return self.math.apply(functions.ABS, self)

    def __lt__(self, other: Operand) -> Discrete:
        return self.math.compare("less", self, other)

    def __le__(self, other: Operand) -> Discrete:
        return self.math.compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Discrete:
        return self.math.compare("less", other, self)

    def __ge__(self, other: Operand) -> Discrete:
        return self.math.compare("less_equal", other, self)

    def __eq__(self, other: object) -> bool:
        raise TypeError("use math.equal to compare values")

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth; use math.where")


class Real(Value):
    def __init__(self, math: Math, data: Any) -> None:
        self.math, self.data = math, data

    @property
    def shape(self) -> torch.Size:
        return self.math.arithmetic.shape(self.data)

    @property
    def real(self) -> Real:
        return self

    @property
    def imag(self) -> Real:
        return self.math.full(self.shape, 0.0).real


class Complex(Value):
    def __init__(self, real: Value, imag: Value) -> None:
        self.math = real.math
        shape = torch.broadcast_shapes(real.shape, imag.shape)
        self._parts = [(x if x.shape == shape else x.expand(*shape)).real for x in (real, imag)]

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    @property
    def real(self) -> Real:
        return self._parts[0]

    @property
    def imag(self) -> Real:
        return self._parts[1]

    def conj(self) -> Value:
        return Complex(self.real, -self.imag)


@dataclass(frozen=True, eq=False)
class Choice:
    """Says that indices point along `dim` into `scores`, and that equal scores are as good.

    The indices, reshaped to `shape`, suit `scores.gather(dim, ...)`.
    """

    scores: Value
    dim: int
    shape: torch.Size
    #: Each index points at or before its own position, and they may repeat, as in `cummax`.
    running: bool = False


@dataclass(frozen=True, eq=False)
class Discrete:
    """Integers or booleans. `unsure` marks those that the arithmetic could not decide."""

    tensor: Tensor
    unsure: Tensor | None = None
    choice: Choice | None = None

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def doubt(self) -> Tensor:
        """`unsure` as a mask of the full shape."""
        if self.unsure is None:
            return torch.zeros_like(self.tensor, dtype=torch.bool)
        return self.unsure.expand(self.shape)

    def decided(self) -> Tensor:
        """The tensor, for uses such as indexing in which one doubt spoils the whole result."""
        if self.unsure is not None and self.unsure.any():
            raise NoValue("")  # more precision may help, so there is no lasting reason
        return self.tensor

    def move(self, mover: Callable[[Tensor], Tensor]) -> Discrete:
        return Discrete(mover(self.tensor), None if self.unsure is None else mover(self.doubt))

    def __invert__(self) -> Discrete:
        return Discrete(~self.tensor, self.unsure)

    def __and__(self, other: Discrete) -> Discrete:
        both = self.tensor & other.tensor
        if self.unsure is None and other.unsure is None:
            return Discrete(both)
        possible = (self.tensor | self.doubt) & (other.tensor | other.doubt)
        return Discrete(both, possible & (self.doubt | other.doubt))

    def __or__(self, other: Discrete) -> Discrete:
        return ~(~self & ~other)

    def __xor__(self, other: Discrete) -> Discrete:
        return (self & ~other) | (~self & other)

    def any(self, dim: Any, keepdim: bool = False) -> Discrete:
        certain = (self.tensor & ~self.doubt).any(dim, keepdim)
        if self.unsure is None:
            return Discrete(certain)
        return Discrete(self.tensor.any(dim, keepdim), self.doubt.any(dim, keepdim) & ~certain)

    def all(self, dim: Any, keepdim: bool = False) -> Discrete:
        return ~(~self).any(dim, keepdim)

    def __bool__(self) -> bool:
        raise TypeError("a decision has no truth; use math.where or .decided()")


Operand: TypeAlias = Value | Discrete | Tensor | complex
