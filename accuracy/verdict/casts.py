"""What is asked of a program's own roundings: a cast has one right answer, and must be made."""

from __future__ import annotations

import torch
from torch import Tensor

from accuracy.floats.dtypes import is_wider, narrows
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.rules import Trait, has_trait
from accuracy.verdict.evidence import FailedTest

#: A result skips a quantizer if it is this many times nearer, over so many inexact elements.
_NEARER, _ENOUGH = 2.0, 64


def is_pure_cast(program: Program, ref: Ref) -> bool:
    """Whether it is given floats, moved about and rounded once. Not from float64, which even
    PyTorch takes through float32."""
    roundings, given = 0, ref
    while (step := program.makers.get(given)) and len(step.operands) == 1:
        (given,), result = step.operands, step.outputs[0]
        if not (given.dtype.is_floating_point and has_trait(step, Trait.COPIES)):
            return False
        roundings += narrows(given.dtype, result.dtype)
        if roundings and result.dtype != ref.dtype and is_wider(given.dtype, result.dtype):
            return False
    return step is None and roundings == 1 and given.dtype.itemsize <= 4


def before_its_cast(program: Program, ref: Ref) -> Tensor | None:
    """Eager's values of what a kept cast turns into this output, if one does."""
    step = program.makers.get(ref)
    if not (step and has_trait(step, Trait.CAST) and step.casts == "keep"):
        return None
    return program.part(step.operands).replay()[0]


class Skipping:
    """In half arithmetic so many codes may flip that the budget of a product covers the whole
    error of quantizing. But no sound result lies far nearer to the unquantized one."""

    def __init__(self) -> None:
        #: The squared distances from the truth and from the unquantized result, and their count.
        self._sums = torch.zeros(3, dtype=torch.float64)

    def add(self, actual: Tensor, true: Tensor, unquantized: Tensor) -> None:
        actual, true = (x.to(unquantized.device, torch.float64) for x in (actual, true))
        sizes = (true.abs() + true.abs().nanmean(-1, keepdim=True)).clamp_(min=2.0**-1000)
        off = [((actual - x) / sizes).nan_to_num_(0, 0, 0) for x in (true, unquantized)]
        counts = [*(x.square().sum() for x in off), off[0].count_nonzero()]
        self._sums += torch.stack(counts).cpu()

    def finding(self) -> FailedTest | None:
        from_truth, from_unquantized, count = self._sums.tolist()
        if count < _ENOUGH or not from_unquantized * _NEARER**2 < from_truth:
            return None
        return FailedTest(
            "spread", "it is far nearer to the result without fn's quantizing than to the true one"
        )
