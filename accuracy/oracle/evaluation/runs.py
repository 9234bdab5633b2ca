"""Balls that share their radius along a run of neighbouring inputs.

A sweep feeds an elementwise program thousands of inputs that differ in their last bits. The rules
run once, on an interval around each run, and leave a plan in plain float64 with a bound on its
error. Each element then costs no more than a float64 rerun.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Decision,
    Function,
    Mover,
    NoValue,
    Relation,
    RowFunction,
)
from accuracy.oracle.enclosures.interval import EPSILON, TINY, Interval, above, below
from accuracy.oracle.evaluation.intervals import Intervals

# Covers the few roundings in a bound's own formula.
_UP = 1 + 2.0**-30


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute values: as an input, a constant, a function, or a choice among operands.

    `constant` and `choice` (an operand's index) have an entry for each run, or one for all.
    """

    operands: tuple[Recipe, ...] = ()
    input: int | None = None
    constant: Tensor | None = None
    function: Callable[..., Tensor] | None = None
    choice: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Ball:
    """In each run, `range` holds both the true values and those that `recipe` computes.

    A finite computed value v is within `relative · |v| + absolute` of the truth. Unless `absolute`
    is infinite, any other is the truth itself, or else an overflow, and then `relative` is not 0.
    """

    recipe: Recipe
    range: Interval
    relative: Tensor
    absolute: Tensor
    #: For exact values, a bound on their significant bits.
    bits: int | None = None

    @functools.cached_property
    def most(self) -> Tensor:
        return self.range.high.maximum(-self.range.low)

    @functools.cached_property
    def least(self) -> Tensor:
        return self.range.low.maximum(-self.range.high).clamp(min=0).abs()

    @functools.cached_property
    def width(self) -> Tensor:
        return ((self.range.high - self.range.low) * _UP).masked_fill(self.range.exact(), 0)

    @functools.cached_property
    def error(self) -> Tensor:
        """One bound for the whole run."""
        rounding = (self.relative * self.most).masked_fill(self.relative == 0, 0)
        return torch.fmin((self.absolute + rounding) * _UP, self.width)


def _inverse_root(x: Tensor) -> Tensor:
    return x.clamp(min=0).abs().rsqrt()


# For each argument, a bound on the derivative's magnitude, from the result y and the arguments.
# By the mean value theorem it carries an argument's error to the result.
_SLOPES: dict[Function, Callable[..., Sequence[Tensor | float]]] = {
    **dict.fromkeys((f.ADD, f.SUBTRACT, f.MAXIMUM, f.MINIMUM), lambda y, a, b: (1.0, 1.0)),
    **dict.fromkeys((f.NEGATE, f.ABS, f.SIN, f.COS), lambda y, x: (1.0,)),
    f.MULTIPLY: lambda y, a, b: (b.most, a.most),
    f.DIVIDE: lambda y, a, b: (1 / b.least, y.most / b.least),
    f.SQUARE: lambda y, x: (2 * x.most,),
    f.SQRT: lambda y, x: (0.5 / y.least,),
    f.POW: lambda y, a, b: (
        (b.most * y.most + TINY) / a.least,
        y.most * a.most.log().maximum(-a.least.log()),
    ),
    f.EXP: lambda y, x: (y.most,),
    f.EXPM1: lambda y, x: (x.range.high.exp(),),
    f.LOG: lambda y, x: (1 / x.least,),
    f.LOG1P: lambda y, x: (1 / (1 + x.range.low).clamp(min=0),),
    f.TAN: lambda y, x: (1 + y.most**2,),
    f.TANH: lambda y, x: ((4 * (-2 * x.least).exp()).clamp(max=1),),
    **dict.fromkeys((f.ASIN, f.ACOS), lambda y, x: (_inverse_root(1 - x.most),)),
    f.ATAN: lambda y, x: (1 / (1 + x.least**2),),
    f.ASINH: lambda y, x: (1 / x.least.clamp(min=1),),
    f.ACOSH: lambda y, x: (_inverse_root(x.least - 1) * _inverse_root(x.least + 1),),
    f.ATANH: lambda y, x: (1 / (1 - x.most).clamp(min=0),),
    **dict.fromkeys((f.ERF, f.ERFC), lambda y, x: (1.13 * (-(x.least**2)).exp(),)),
}


class Runs(Arithmetic[Ball]):
    """A decision that is not the same all along a run leaves that run without a useful bound."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device, self.intervals = count, device, Intervals(device)
        #: Every recipe, after its operands.
        self.recipes: list[Recipe] = []
        self._zero = torch.zeros((), dtype=torch.float64, device=device)

    def _add(self, recipe: Recipe) -> Recipe:
        self.recipes.append(recipe)
        return recipe

    def input(self, index: int, low: Tensor, high: Tensor, bits: int) -> Ball:
        """Exact inputs between two ends, which are both finite or are one infinity or NaN."""
        ends = Interval(low.double(), high.double())
        return Ball(self._add(Recipe(input=index)), ends, self._zero, self._zero, bits)

    def _constant(self, x: Interval) -> Ball:
        if x.low.ndim > 1 or x.low.numel() not in (1, self.count):
            raise NoValue("")
        recipe = self._add(Recipe(constant=x.middle()))
        if x.is_point:
            return Ball(recipe, x, self._zero, self._zero, x.bits)
        return Ball(recipe, x, self._zero, self._zero + inf)

    def exact(self, tensor: Tensor) -> Ball:
        return self._constant(self.intervals.exact(tensor))

    def number(self, value: float) -> Ball:
        return self._constant(self.intervals.number(value))

    def unknown(self, shape: Sequence[int]) -> Ball:
        return self._constant(self.intervals.unknown(shape))

    def shape(self, x: Ball) -> torch.Size:
        return x.range.low.shape

    def approximate(self, x: Ball) -> Tensor:
        return x.range.middle()

    def apply(self, function: Function, *operands: Ball) -> Ball:
        ends = self.intervals.apply(function, *(x.range for x in operands))
        if function.ulps is None or function is f.HULL or ends.is_point:
            return self._constant(ends)
        recipe = self._add(Recipe(tuple(x.recipe for x in operands), function=function.float64))
        if bits := _exact_bits(function, operands, ends):
            return Ball(recipe, ends, self._zero, self._zero, bits)
        if function.ulps > 0.5:  # unless correctly rounded, it may not be monotone as computed
            low, high = below(ends.low, function.ulps), above(ends.high, function.ulps)
            kept = ends.exact()
            ends = Interval(
                ends.low.where(kept | (ends.low == 0), low),
                ends.high.where(kept | (ends.high == 0), high),
            )
        relative = self._zero + function.ulps * EPSILON * _UP
        result = Ball(recipe, ends, relative, self._zero + (TINY if function.ulps else 0))
        return Ball(recipe, ends, relative, result.absolute + _carried(function, result, operands))

    def move(self, mover: Mover, *operands: Ball) -> Ball:
        ends = self.intervals.move(mover, *(x.range for x in operands))
        if ends.is_point or ends.low.shape != (self.count,):
            if not all(x.recipe.constant is not None for x in operands):
                raise NoValue("")
            return self._constant(ends)

        def moved(part: Callable[[int, Ball], Tensor]) -> Tensor:
            return mover(*(part(k, x).expand(self.shape(x)) for k, x in enumerate(operands)))

        choices = (self.number(0.0).recipe, *(x.recipe for x in operands))
        choice = moved(lambda k, _: self._zero + (k + 1)).long()
        relative, absolute = moved(lambda _, x: x.relative), moved(lambda _, x: x.absolute)
        exact = [x.bits for x in operands if x.bits]
        bits = max(exact) if len(exact) == len(operands) else None
        return Ball(self._add(Recipe(choices, choice=choice.cpu())), ends, relative, absolute, bits)

    def rows(self, function: RowFunction, x: Ball) -> Ball:
        raise NoValue("")

    def matmul(self, a: Ball, b: Ball) -> Ball:
        raise NoValue("")

    def compare(self, relation: Relation, a: Ball, b: Ball) -> Decision:
        return self.intervals.compare(relation, a.range, b.range)

    def resolve(self, x: Ball) -> Decision:
        return self.intervals.resolve(x.range)


def _exact_bits(function: Function, operands: Sequence[Ball], ends: Interval) -> int:
    """The bits of a result that float64 computes exactly in every run, or 0."""
    first, last = operands[0].bits, operands[-1].bits
    if not (first and last):
        return 0
    if function.ulps == 0:
        return max(first, last)
    if function not in (f.MULTIPLY, f.SQUARE) or first + last > 53:
        return 0
    # Short numbers can still be huge or tiny, but not if they came from a narrower format.
    return first + last if all(_is_moderate(x) for x in operands) else 0


def _is_moderate(x: Ball) -> bool:
    """Whether no nonzero finite value is so large or small that a product could leave float64."""
    if x.recipe.input is not None:
        return x.bits is not None and x.bits <= 24
    special = x.range.special()
    return bool((special | ((x.least > 2.0**-400) & (x.most < 2.0**400))).all())


def _carried(function: Function, result: Ball, operands: Sequence[Ball]) -> Tensor | float:
    """The error that the operands' errors cause, or inf where nothing can be said."""
    total: Tensor | float = 0.0
    if not all(x.bits for x in operands):
        formula = _SLOPES.get(function, lambda *balls: [inf] * len(operands))
        for x, slope in zip(operands, formula(result, *operands), strict=True):
            if not x.bits:
                term = ((slope + TINY) * x.error * _UP + TINY).nan_to_num(inf, inf)
                total = total + term.where(result.most < inf, inf).masked_fill(x.error == 0, 0)
    if function.reach < inf:
        trusted = operands[0].range.special() | (operands[0].most <= function.reach)
        total = total + torch.where(trusted, 0.0, inf)
    return total
