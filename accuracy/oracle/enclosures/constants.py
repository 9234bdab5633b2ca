"""Constants that PyTorch rounded to float64 inside an operator or a gradient, made exact again."""

from __future__ import annotations

import math as floats
from collections.abc import Callable, Collection, Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np

Formula = Callable[[Any], Any]  # from a Math to a Value


class Constant(float):
    """A float that stands for `formula(math)`, or with none for some number within a few ULP."""

    formula: Formula | None

    def __new__(cls, value: float, formula: Formula | None = None) -> Constant:
        self = super().__new__(cls, value)
        self.formula = formula
        return self


SELU_ALPHA = Fraction("1.6732632423543772848170429916717")
SELU_SCALE = Fraction("1.0507009873554804934193349852946")

_NAMED: tuple[tuple[float, Formula], ...] = (
    (floats.pi, lambda m: m.pi),
    (floats.sqrt(floats.pi), lambda m: m.sqrt(m.pi)),
    (floats.sqrt(2 * floats.pi), lambda m: m.sqrt(2 * m.pi)),
    (floats.pi**2, lambda m: m.pi * m.pi),
    (floats.pi / 180, lambda m: m.pi / 180),
    (floats.log(2), lambda m: m.log(2)),
    (floats.log(10), lambda m: m.log(10)),
    (floats.log(floats.pi), lambda m: m.log(m.pi)),
    (floats.log(2 * floats.pi), lambda m: m.log(2 * m.pi)),
    (floats.log(4 * floats.pi), lambda m: m.log(4 * m.pi)),
    (1 + floats.log(2 * floats.pi), lambda m: 1 + m.log(2 * m.pi)),
    (floats.sqrt(2), lambda m: m.sqrt(2)),
    (float(SELU_ALPHA), lambda m: m.lift(SELU_ALPHA)),
    (float(SELU_SCALE), lambda m: m.lift(SELU_SCALE)),
    (float(SELU_ALPHA * SELU_SCALE), lambda m: m.lift(SELU_ALPHA * SELU_SCALE)),
)
_COUNTED: tuple[tuple[float, Formula], ...] = (
    (floats.pi, lambda m: m.pi),
    (floats.log(2 * floats.pi), lambda m: m.log(2 * m.pi)),
    (1 + floats.log(2 * floats.pi), lambda m: 1 + m.log(2 * m.pi)),
)
_EXTREMES = {floats.nextafter(floats.inf, 0)}
#: Added to a divisor by a forward-mode formula, only so that an underflow cannot give 0 / 0.
_GUARDS = {("logcumsumexp", 1e-13)}


def significant_bits(value: float) -> int:
    if value == 0 or not floats.isfinite(value):
        return 1
    numerator = abs(value.as_integer_ratio()[0])
    return (numerator // (numerator & -numerator)).bit_length()


def is_round(value: float) -> bool:
    """Whether it has too few bits to be the result of a rounding to float64."""
    return significant_bits(float(value)) <= 32


def _near(a: float, b: float) -> bool:
    return abs(a - b) <= 2 * floats.ulp(b)


def _multiples(value: float, base: float, formula: Formula) -> Iterator[Formula]:
    """Formulas for `value` as ±2^k times `base` or its reciprocal."""
    for power, ratio in ((1, value / base), (-1, value * base)):
        if ratio == 0 or not floats.isfinite(ratio):
            continue
        exponent = round(floats.log2(abs(ratio)))
        if abs(exponent) <= 4 and _near(abs(ratio), 2.0**exponent):
            scale = floats.copysign(2.0**exponent, ratio)
            yield lambda m, scale=scale, power=power: scale * m.pow(formula(m), power)  # type: ignore[misc]


def _derivations(scalar: float) -> Iterator[tuple[float, Formula]]:
    """What gradient formulas and composite operators make of a user's scalar."""
    yield scalar, lambda m: m.lift(scalar)
    if 1e-38 < abs(scalar) < 1e38:  # celu's gradient divides by its alpha rounded to float32
        yield float(np.float32(scalar)), lambda m: m.lift(scalar)
    yield scalar - 1, lambda m: m.lift(scalar) - 1
    yield scalar - 2, lambda m: m.lift(scalar) - 2
    yield scalar * scalar, lambda m: m.lift(scalar) * scalar
    if scalar > 0:
        yield floats.log(scalar), lambda m: m.log(scalar)
        yield floats.sqrt(scalar), lambda m: m.sqrt(scalar)
        yield 1 / scalar - 1, lambda m: 1 / m.lift(scalar) - 1


def _named(value: float) -> Iterator[Formula]:
    for base, formula in _NAMED:
        yield from _multiples(value, base, formula)


def _decimals(value: float) -> Iterator[Formula]:
    if float(decimal := f"{value:.7g}") == value:
        yield lambda m: m.lift(Fraction(decimal))


def _of_scalars(value: float, scalars: Collection[float]) -> Iterator[Formula]:
    for scalar in scalars:
        for base, formula in _derivations(scalar):
            if base:
                yield from _multiples(value, base, formula)
        count = 2 / value + scalar  # a variance's gradient has 2 / (n − correction)
        if abs(count) < 2**32 and (n := round(count)) != scalar and _near(value, 2 / (n - scalar)):
            yield lambda m, n=n, scalar=scalar: 2 / (n - m.lift(scalar))  # type: ignore[misc]


def _of_sizes(value: float) -> Iterator[Formula]:
    """Fractions such as 2 / (n − 1), and scales such as 1 / √d."""
    if 2.0**-40 < abs(value) < 2.0**20:
        sign = floats.copysign(1.0, value)
        fraction = Fraction(value).limit_denominator(max(1000, int(1000 / abs(value))))
        if float(fraction) == value:
            yield lambda m: m.lift(fraction)
        for power in (2, -2, -4):
            size = round(abs(value) ** power)
            if 1 < size < 2**32 and _near(abs(value), size ** (1 / power)):
                yield lambda m, size=size, power=power: sign * m.pow(size, 1 / power)  # type: ignore[misc]


def _logarithms(value: float) -> Iterator[Formula]:
    """The gradient of a power holds the logarithm of its base, which may be a round number."""
    if 2.0**-20 < abs(value) < 64:
        base = float(np.float32(floats.exp(value)))
        if floats.log(base) == value:
            yield lambda m: m.log(base)


def _counted(value: float) -> Iterator[Formula]:
    """A share of a turn that ends a window, or the constant of a normal law in n dimensions."""
    if 2.0**-20 < abs(value) < 2.0**20:
        for base, formula in _COUNTED:
            share = Fraction(value / base).limit_denominator(2**16 if abs(value) < 7 else 2)
            if share and _near(value, float(share) * base):
                yield lambda m, share=share, formula=formula: m.lift(share) * formula(m)  # type: ignore[misc]


def in_library(value: float, *, decimals: bool) -> float:
    """What a float stands for in torch's Python code, where it may also be the user's own."""
    if is_round(value):
        return value
    found = chain(_named(value), _counted(value), _decimals(value) if decimals else ())
    return next((Constant(value, formula) for formula in found), value)


class Scalars:
    """The floats that were handed to torch, by which those that it makes of them are known."""

    def __init__(self, given: Iterable[float]) -> None:
        #: ATen hands a `Constant` on as a plain float, which finds its formula again here.
        self._meanings = {value: value for value in given}
        #: The scalars by their roundings to float32, as `rms_norm` makes of its eps.
        self._narrowed: dict[float, float] = {}
        for value in list(self._meanings):
            self.add(value)

    def add(self, value: float) -> None:
        if is_round(value):
            self._narrowed.pop(value, None)
            return
        self._meanings[value] = value
        # A rounding with few bits, such as that of 1 + 1e-9, could be any constant of PyTorch's.
        if 1e-38 < abs(value) < 1e38 and significant_bits(narrow := float(np.float32(value))) > 12:
            self._narrowed[narrow] = value

    def recognise(self, value: float, function: str | None) -> float:
        """What a float that reached an operator inside `function` stands for."""
        if (function, value) in _GUARDS:
            return Constant(value, lambda m: m.lift(0.0))
        if (scalar := self._narrowed.get(value)) is not None:
            return Constant(value, lambda m: m.lift(scalar))
        if (meaning := self._meanings.get(value)) is not None:
            return meaning if isinstance(meaning, Constant) else value
        if is_round(value) or abs(value) in _EXTREMES:
            return value
        scalars = self._meanings.values()
        found = chain(
            _named(value),
            _of_scalars(value, scalars),
            _decimals(value),
            _of_sizes(value),
            _logarithms(value),
        )
        return Constant(value, next(found, None))
