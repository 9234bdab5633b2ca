"""A program's rules in plain float64, where a subclass can plant a fault."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accuracy.floats import FORMATS, TF32, Format, Specials, round_to_format, ulp
from accuracy.oracle.enclosures import functions
from accuracy.oracle.enclosures.arithmetic import (
    Arithmetic,
    Decision,
    Function,
    Mover,
    Relation,
    RowFunction,
)
from accuracy.oracle.evaluation.evaluate import evaluate, run_step
from accuracy.oracle.program import Program, Ref, Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.values import Complex, Discrete, Real

Change = Callable[[Tensor], Tensor]

_RELATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "ordered": lambda a, b: ~(a.isnan() | b.isnan()),
}
# Functions that a kernel may build from one another count as one.
_FAMILIES = {"expm1": "exp", "tanh": "exp", "log1p": "log", "erfc": "erf", "cos": "sin"}
# The time of one call from Python, in elements.
_CALL = 5_000


def narrower_formats(fmt: Format) -> list[Format]:
    """The formats of less precision that a kernel might pass through, widest first."""
    usual = (f for f in (*FORMATS, TF32) if f.specials in (Specials.IEEE, Specials.NAN))
    plausible = (f for f in usual if f.bits > 8 or fmt.bits <= 16)
    found = [f for f in plausible if f.precision < fmt.precision]
    return sorted(found, key=lambda f: (-f.precision, f.bits))


def nearest(fmt: Format) -> Change:
    return lambda x: round_to_format(x, fmt)


def directed(fmt: Format, direction: Change = torch.trunc) -> Change:
    """Rounding to `fmt` by `direction`, such as `torch.floor`, which takes a count of ULP."""

    def round_(x: Tensor) -> Tensor:
        gap = ulp(x, fmt)
        return torch.where(x.isfinite(), direction(x / gap) * gap, x)

    return round_


#: The ways to round to a whole number, other than to the nearest even one.
DIRECTIONS: dict[str, Change] = {
    "toward zero": torch.trunc,
    "down": torch.floor,
    "up": torch.ceil,
    "away from zero": lambda x: x.abs().ceil().copysign(x),
    "with ties away from zero": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "with ties up": lambda x: (x + 0.5).floor(),
    "with ties toward zero": lambda x: (x.abs() - 0.5).ceil().copysign(x),
}


@dataclass(frozen=True)
class Decisive:
    """A rounding that is part of the mathematics."""

    function: Function
    size: int
    #: Its results come from the maxima of blocks alone, as scales and zero points do.
    shared: bool

    @staticmethod
    def counts(function: Function) -> bool:
        return function.is_stepped and function is not functions.SIGN


def describe_step(step: Step) -> str:
    return f"{step.name} at {step.source}" if step.source else step.name


class Emulator(Arithmetic[Tensor]):
    """Faultless, as it stands. An instance serves one run, and numbers its sums and constants."""

    step: Step

    def __init__(self) -> None:
        self.sums_done = self.numbers_done = 0

    def exact(self, tensor: Tensor) -> Tensor:
        return tensor.double()

    def number(self, value: float) -> Tensor:
        self.numbers_done += 1
        return torch.tensor(self.constant(self.numbers_done - 1, value), dtype=torch.float64)

    def unknown(self, shape: Sequence[int]) -> Tensor:
        return torch.full(tuple(shape), torch.nan, dtype=torch.float64)

    def shape(self, x: Tensor) -> torch.Size:
        return x.shape

    def approximate(self, x: Tensor) -> Tensor:
        return x

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        return self.computed(function.float64(*operands))

    def move(self, mover: Mover, *operands: Tensor) -> Tensor:
        return mover(*operands)

    def rows(self, function: RowFunction, x: Tensor) -> Tensor:
        if function not in (functions.SUM, functions.CUMSUM):
            return function.float64(x)
        self.sums_done += 1
        return self.computed(self.total(self.sums_done - 1, x, function is functions.CUMSUM))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        self.sums_done += 1
        return self.computed(self.product(self.sums_done - 1, a, b))

    def compare(self, relation: Relation, a: Tensor, b: Tensor) -> Decision:
        return Decision(_RELATIONS[relation](a, b))

    def resolve(self, x: Tensor) -> Decision:
        return Decision(x)

    # The places where a fault can be planted

    def constant(self, place: int, value: float) -> float:
        return value

    def keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those of a recorded step."""
        return kwargs

    def computed(self, x: Tensor) -> Tensor:
        """The result of any primitive."""
        return x

    def finished(self, x: Tensor) -> Tensor:
        """The result of a recorded step."""
        return x

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        return terms.cumsum(-1) if running else terms.sum(-1, keepdim=True)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def run(
        self, program: Program, place: int, leaves: Mapping[Ref, Tensor], free: bool
    ) -> Tensor | None:
        """Output `place`, from other `leaves`; None if it has no value.

        An elementwise program is `free` to take inputs of any common shape.
        """

        def around(math: Math, step: Step, args: Any, kwargs: Any) -> list[Any]:
            self.step = step
            results = run_step(math, step, args, self.keywords(kwargs))
            return [
                Real(math, self.finished(x.data)) if isinstance(x, Real) and not step.moves else x
                for x in results
            ]

        changed = replace(program, leaves=program.leaves | dict(leaves))
        inputs = [changed.leaves[ref] for ref in program.inputs] if free else None
        math, targets = Math(self), [program.outputs[place]]
        with torch.no_grad():
            (outcome,) = evaluate(changed, math, inputs, targets=targets, around=around)
        if outcome.void:
            return None
        if isinstance(outcome.value, Discrete):
            return outcome.value.tensor
        assert isinstance(outcome.value, Real | Complex)
        return math.approximate(outcome.value)


class Census(Emulator):
    """Notes what a program is made of."""

    def __init__(self) -> None:
        super().__init__()
        #: The length and the step of each sum, in order.
        self.sums: list[tuple[int, Step]] = []
        #: The places of the sums that are matrix products, and of those that only count.
        self.products: list[int] = []
        self.counts: set[int] = set()
        self.constants: list[tuple[float, Step]] = []
        #: The elementary functions that it applies to its data, by family.
        self.functions: set[str] = set()
        self.divides = False
        self.decisions: list[Decisive] = []
        #: The lengths of the rows whose maxima it takes, and the size of the last tensor of blocks.
        self.maxima: set[int] = set()
        self._searched = inf
        #: The most by which the square of a difference is smaller than those of its operands, and
        #: its step. Multiplying such a square out, as E[x²] − E[x]² does, loses that factor.
        self.offset: tuple[float, Step | None] = (0.0, None)
        self._differences: WeakIdKeyDictionary = WeakIdKeyDictionary()
        #: The largest finite intermediate value, and its step.
        self.peak: tuple[float, Step | None] = (0.0, None)
        self.work = _CALL
        #: How many terms its sums add, for all of their results.
        self.terms = 0

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if any(x.ndim for x in operands) and not function.rational:
            self.functions.add(_FAMILIES.get(function.name, function.name))
        self.divides |= function is functions.DIVIDE and operands[1].ndim > 0
        if Decisive.counts(function):
            size = operands[0].numel()
            self.decisions.append(Decisive(function, size, 4 * size <= self._searched < inf))
        result = super().apply(function, *operands)
        offsets = [self._differences.get(x, 0.0) for x in operands]
        if function is functions.SUBTRACT and result.numel() > 1:
            ratios = (operands[1] / result).square().nan_to_num(0.0, 0.0)
            self._differences[result] = float(ratios.median()) / 2  # a median square is half a mean
        elif function in (functions.SQUARE, functions.MULTIPLY):
            self.offset = max(self.offset, (min(offsets), self.step), key=lambda offset: offset[0])
        return result

    def rows(self, function: RowFunction, x: Tensor) -> Tensor:
        if function is functions.MAX:
            self.maxima.add(x.shape[-1])
            self._searched = (
                x.numel() if x.shape[-1] < x.numel() or self._searched == inf else self._searched
            )
        return super().rows(function, x)

    @property
    def quantizes(self) -> bool:
        """Whether it rounds to a grid on purpose."""
        return bool(self.decisions)

    def constant(self, place: int, value: float) -> float:
        self.constants.append((value, self.step))
        return value

    def computed(self, x: Tensor) -> Tensor:
        self.work += x.numel() + _CALL
        largest = float(x.abs().nan_to_num(0.0, 0.0).max()) if x.numel() else 0.0
        self.peak = max(self.peak, (largest, self.step), key=lambda peak: peak[0])
        return x

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        self.sums.append((terms.shape[-1], self.step))
        self.work += terms.numel()
        self.terms += terms.numel()
        if ((terms == 0) | (terms == 1)).all():
            self.counts.add(place)
        return super().total(place, terms, running)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        self.sums.append((a.shape[-1], self.step))
        self.products.append(place)
        self.terms += a.numel() * b.shape[-1]
        self.work += a.numel() * b.shape[-1] // 32
        return a @ b

    @property
    def longest_sum(self) -> int:
        return max((length for length, _ in self.sums), default=0)


class EachStep(Emulator):
    """Changes the result of every recorded step, or of one."""

    def __init__(self, change: Change, only: Step | None = None) -> None:
        super().__init__()
        self.change, self.only = change, only

    def finished(self, x: Tensor) -> Tensor:
        return self.change(x) if self.only in (None, self.step) else x


class EachPrimitive(Emulator):
    """Changes every intermediate value, those inside an operator too."""

    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change

    def computed(self, x: Tensor) -> Tensor:
        return self.change(x)


class Lanes(Emulator):
    """Keeps a running sum in each of `width` lanes, and adds those up exactly."""

    def __init__(self, rounding: Change, width: int) -> None:
        super().__init__()
        self.each, self.width = RunningSum(rounding), width

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        if running:
            return super().total(place, terms, running)
        terms = torch.nn.functional.pad(terms, (0, -terms.shape[-1] % self.width))
        return self.each.total(place, terms.unflatten(-1, (-1, self.width)).mT, False).sum(-2)


class RunningSum(Emulator):
    """Adds exact blocks of terms from left to right, and rounds after each. `only` picks a sum."""

    def __init__(
        self, rounding: Change, block: int = 1, only: int | None = None, *, terms: bool = True
    ) -> None:
        super().__init__()
        self.rounding, self.block, self.only = rounding, block, only
        self.term: Change = rounding if terms else lambda x: x

    def total(self, place: int, terms: Tensor, running: bool) -> Tensor:
        if self.only not in (None, place):
            return super().total(place, terms, running)
        if self.block > 1 and not running:
            terms = torch.nn.functional.pad(terms, (0, -terms.shape[-1] % self.block))
            terms = terms.unflatten(-1, (-1, self.block)).sum(-1)
        total, totals = torch.zeros_like(terms[..., 0]), []
        for term in self.term(terms).unbind(-1):
            total = self.rounding(total + term)
            if running:
                totals.append(total)
        return torch.stack(totals or [total], -1)

    def product(self, place: int, a: Tensor, b: Tensor) -> Tensor:
        if self.only not in (None, place):
            return a @ b
        total = a.new_zeros(())
        for left, right in zip(a.split(self.block, -1), b.split(self.block, -2), strict=True):
            total = self.rounding(total + self.term(left @ right))
        return total
