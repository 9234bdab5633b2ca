"""The few primitives that every rule is written against, and that every arithmetic provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Relation = Literal["less", "less_equal", "equal", "ordered"]
Mover = Callable[..., Tensor]


class NoValue(Exception):
    """Raised by a rule whose result is unknown. The message is the reason that users see."""


@dataclass(frozen=True)
class Decision:
    """Integers or booleans, and the elements (if any) that the arithmetic could not decide."""

    tensor: Tensor
    unsure: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """An elementwise primitive, with what each arithmetic needs to know about it.

    A function that torch does not compute reliably needs only a name, `float64` (an
    approximation, for the budget), `arb` or `mpmath` or both, and its `points` and `domain`.
    """

    name: str
    float64: Callable[..., Tensor]
    #: On finite `arb` balls. Without it, results come from mpmath and are only `estimated`.
    arb: Callable[..., Any] | None = None
    #: On `mpf` numbers, for `oracle="mpmath"`.
    mpmath: Callable[..., Any] | None = None
    #: Exact values at poles and infinities, for a function of one argument. A key of 0.0 stands
    #: for both zeros.
    points: Mapping[float, float] = field(default_factory=dict)
    #: Outside these ends a function of one argument is NaN.
    domain: tuple[float, float] = (-math.inf, math.inf)
    #: The time of one Arb call, in multiplications.
    cost: float = 2.0

    #: The error of `float64` in ULP, checked against Arb by a test. None: do not trust it.
    ulps: float | None = None
    #: Finite arguments of larger magnitude are left to Arb.
    reach: float = math.inf
    #: 1 or −1 for each argument in which it rises or falls; empty if that depends on the signs.
    slopes: tuple[int, ...] = ()
    #: It depends on the magnitude of its argument only, and `slopes` refers to that.
    even: bool = False
    #: A bound on the second derivative, for a function that is not monotone.
    curvature: float = 0.0
    #: Given each argument's two ends, where the extremes lie at the corners of the box.
    monotone_on: Callable[..., Tensor] | None = None
    #: `arb` also takes the exact fractions, and with `total` the special values, of `numbers`.
    rational: bool = False
    total: bool = False
    #: It is constant between jumps, like `floor`.
    is_stepped: bool = False
    #: Given its arguments, where its value is a power of two or an exponent, and so exact.
    is_short: Callable[..., Tensor] | None = None


@dataclass(frozen=True, eq=False)
class RowFunction:
    """A primitive that maps each row (the last dimension) to a row of `width(n)` values."""

    name: str
    float64: Callable[[Tensor], Tensor]
    #: From a list of finite `arb` balls to a list of balls, which may be infinitely wide to
    #: ask for more precision, or `float` NaNs and infinities. May raise `NoValue`.
    arb: Callable[[list[Any]], Sequence[Any]]
    width: Callable[[int], int]
    #: The time of one row of n values, in multiplications.
    cost: Callable[[int], float] = float
    #: `arb` takes every kind of number. Otherwise a row with a NaN or an infinity is unknown.
    total: bool = False
    #: The balls that `arb` returns are estimates, not proofs.
    estimated: bool = False
    #: For the budget: a sound routine's error, relative to one with a few roundings an element.
    roughness: float = 1.0
    #: From a float64 `Interval` of rows to one of results, if that can be proved at tensor speed.
    enclose: Callable[[Any], Any] | None = None


class Arithmetic(ABC, Generic[T]):
    """A way to compute with arrays of real numbers, each held as an opaque `T`."""

    device = torch.device("cpu")
    #: Quicker forms of the `fusible` pieces of rules, by name. Each takes the arithmetic first.
    fused: Mapping[str, Callable[..., Sequence[T | None] | None]] = MappingProxyType({})

    @abstractmethod
    def exact(self, tensor: Tensor) -> T:
        """The values of a float tensor, as stored."""

    def number(self, value: float) -> T:
        return self.exact(torch.tensor(value, dtype=torch.float64, device=self.device))

    @abstractmethod
    def unknown(self, shape: Sequence[int]) -> T:
        """Values that could be anything, NaN included."""

    @abstractmethod
    def shape(self, x: T) -> torch.Size: ...

    @abstractmethod
    def approximate(self, x: T) -> Tensor:
        """Nearby float64 values, for choices such as pivots that cannot spoil a result."""

    @abstractmethod
    def apply(self, function: Function, *operands: T) -> T:
        """An elementwise function, with broadcasting."""

    @abstractmethod
    def move(self, mover: Mover, *operands: T) -> T:
        """Run a torch function that only copies elements or fills in zeros, whatever the dtype."""

    @abstractmethod
    def rows(self, function: RowFunction, x: T) -> T: ...

    @abstractmethod
    def matmul(self, a: T, b: T) -> T:
        """(..., m, k) by (..., k, n). The batch dimensions are equal, or `b` has none."""

    @abstractmethod
    def compare(self, relation: Relation, a: T, b: T) -> Decision:
        """IEEE comparison, with broadcasting. "ordered" holds when neither side is NaN."""

    @abstractmethod
    def resolve(self, x: T) -> Decision:
        """The values as a float64 tensor; unsure where they are not known to be exactly those."""

    def stored(self, x: T, dtype: torch.dtype) -> T:
        """A tensor inside a composite operator that a sound kernel may round to `dtype`."""
        return x
