"""float64 with perturbed roundings, for programs too deep for intervals and too large for Arb.

Beside the plain float64 value run two copies in which every rounding is replaced by a random
error about a thousand times as large. How far they drift shows how the program amplifies errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format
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
from accuracy.oracle.enclosures.interval import Interval, all_finite, or_unknown
from accuracy.oracle.evaluation.intervals import Intervals

_NOISE = 2.0**-43
# The radius is this many times the larger drift. Both drifts fall that far below their usual
# size, and so hide a true error, for about one element in 10⁸.
_SAFETY = 8
_POOL = 2**16 + 1
#: Holds the values and the midpoints of float32 and of every narrower format.
_JUMPS = Format("jumps", 25, min_exponent=-1022, largest=2.0**1023)


@dataclass(frozen=True, eq=False)
class Estimate:
    """The plain value, then the perturbed ones unless it is exact."""

    runs: tuple[Tensor, ...]

    def run(self, index: int) -> Tensor:
        return self.runs[index % len(self.runs)]

    def interval(self) -> Interval:
        value = self.runs[0]
        if len(self.runs) == 1:
            return Interval(value, value)
        drifts = [(run - value).abs().masked_fill(run == value, 0) for run in self.runs[1:]]
        radius = torch.maximum(*drifts) * _SAFETY
        # A NaN may be the program's, or only float64's.
        return or_unknown(value - radius, value + radius, ~radius.isfinite())


def _on_jumps(x: Estimate) -> Estimate:
    if len(x.runs) == 1:
        return x
    bounds, short = x.interval(), round_to_format(x.runs[0], _JUMPS)
    near = (bounds.low <= short) & (short <= bounds.high)
    near &= bounds.high - bounds.low < short.abs() * _JUMPS.epsilon / 16
    return Estimate(tuple(short.where(near, run) for run in x.runs))


class Estimates(Arithmetic[Estimate]):
    """With `ties`, a value that the runs cannot tell from a jump is taken to lie on it."""

    def __init__(self, device: torch.device | str = "cpu", *, ties: bool = False) -> None:
        self.ties = ties
        self.device, self.intervals = torch.device(device), Intervals(device)
        self.generator = torch.Generator().manual_seed(0)
        uniform = torch.rand(_POOL, dtype=torch.float64, generator=self.generator) - 0.5
        self.pool = ((uniform + uniform.sign() / 2) * _NOISE).to(device)  # never near zero

    def _noise(self, like: Tensor) -> Tensor:
        count = like.numel()
        if len(self.pool) < count + _POOL:
            self.pool = self.pool[:_POOL].repeat(count // _POOL + 2)
        start = int(torch.randint(_POOL, (), generator=self.generator, device="cpu"))
        return self.pool[start : start + count].view(like.shape)

    def _perturbed(self, runs: list[Tensor], scale: Tensor | None = None) -> Estimate:
        value = runs[0]
        others = runs[1:] or [value, value]
        size = value if scale is None else scale
        if not all_finite(size):
            size = size.nan_to_num(0, 0, 0)
        return Estimate((value, *(run.addcmul(size, self._noise(run)) for run in others)))

    def _each(self, function: Mover, operands: Sequence[Estimate]) -> list[Tensor]:
        count = max(len(x.runs) for x in operands)
        return [function(*(x.run(index) for x in operands)) for index in range(count)]

    def exact(self, tensor: Tensor) -> Estimate:
        return Estimate((tensor.resolve_neg().double(),))

    def unknown(self, shape: Sequence[int]) -> Estimate:
        return Estimate(
            (torch.tensor(nan, dtype=torch.float64, device=self.device).expand(shape),) * 3
        )

    def shape(self, x: Estimate) -> torch.Size:
        return x.runs[0].shape

    def approximate(self, x: Estimate) -> Tensor:
        return x.runs[0]

    def apply(self, function: Function, *operands: Estimate) -> Estimate:
        if function.ulps is None:
            raise NoValue(f"{function.name} needs Arb, and the program is too large for it")
        if function.is_stepped and self.ties:
            operands = (_on_jumps(operands[0]),)
        runs = self._each(function.float64, operands)
        if function is f.HULL:
            return Estimate(
                (
                    operands[0].run(0) + 0 * runs[0],
                    *torch.broadcast_tensors(operands[0].run(1), operands[1].run(2)),
                )
            )
        if function.ulps == 0:
            return Estimate(tuple(runs))
        result = self._perturbed(runs)
        if len(runs) == 1:  # an exact step stays exact, so that decisions on it can be made
            exact = self.intervals.apply(function, *(x.interval() for x in operands)).exact()
            if exact.all():
                return Estimate(tuple(runs))
            result = Estimate(tuple(runs[0].where(exact, run) for run in result.runs))
        return self._past_the_range(function, result, operands)

    def _past_the_range(
        self, function: Function, result: Estimate, operands: Sequence[Estimate]
    ) -> Estimate:
        """Make the perturbed runs disagree with a result that overflowed or underflowed."""
        value = result.runs[0]
        if function in (f.ADD, f.SUBTRACT) and all_finite(value):
            return result
        if value.numel() == 0 or (all_finite(value) and value.abs().min() > 0):
            return result
        outside = (value == 0) | value.isinf()
        for x in operands:
            outside = outside & x.runs[0].isfinite() & (x.runs[0] != 0)
        if function in (f.ADD, f.SUBTRACT):
            outside = outside & value.isinf()
        stand_in = torch.where(
            value == 0, 1e-290, torch.tensor(1e290, dtype=torch.float64)
        ).copysign(value)
        return Estimate((value, *(torch.where(outside, stand_in, run) for run in result.runs[1:])))

    def move(self, mover: Mover, *operands: Estimate) -> Estimate:
        return Estimate(tuple(self._each(mover, operands)))

    def rows(self, function: RowFunction, x: Estimate) -> Estimate:
        if function in (f.MAX, f.SORT):
            return self.move(function.float64, x)
        if function in (f.SUM, f.CUMSUM):
            return self._perturbed(
                self._each(function.float64, [x]), function.float64(x.runs[0].abs())
            )
        # A backward-stable routine is exact for inputs that are off by a rounding of the largest.
        noisy = self._perturbed(list(x.runs), x.runs[0].abs().amax(-1, keepdim=True))
        return self._perturbed(self._each(function.float64, [noisy]))

    def matmul(self, a: Estimate, b: Estimate) -> Estimate:
        if len(b.runs) == 1:  # one pass over the weights serves every run
            runs = list((torch.stack(a.runs) @ b.runs[0]).unbind())
        else:
            runs = self._each(torch.matmul, [a, b])
        rows, columns = (
            torch.linalg.vector_norm(x.runs[0], dim=dim, keepdim=True)
            for x, dim in ((a, -1), (b, -2))
        )
        # Roundings of partial sums add up to about ε·‖row‖·‖column‖, a thousandth of this noise.
        return self._perturbed(runs, rows * columns / 8)

    def compare(self, relation: Relation, a: Estimate, b: Estimate) -> Decision:
        decision = self.intervals.compare(relation, a.interval(), b.interval())
        if decision.unsure is None or relation == "ordered":
            return decision
        same = (a.run(0) == b.run(0)) & (a.run(1) == b.run(1)) & (a.run(2) == b.run(2))  # copies
        return Decision(
            decision.tensor.masked_fill(same, relation != "less"), decision.unsure & ~same
        )

    def resolve(self, x: Estimate) -> Decision:
        return self.intervals.resolve(x.interval())
