"""A decision that rounding can take either way has two outcomes, and nothing between them.

So where each output element hangs on one element of a decision, as a quantizer's hangs on its own
code and on its block's scale, the program is budgeted once for each way. A result is then held to
the way that it took. Any other doubt, such as one that goes into a sum, stays a wide error.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from accuracy.budget.noisy import REACH
from accuracy.oracle.program import Program, Ref, Step, collect, substitute
from accuracy.oracle.rules import Trait, has_trait

T = TypeVar("T")
#: Each doubles the work. A scale, a zero point and the codes are three.
_MOST_DECISIONS = 3

#: For each output that depends on a decision, the element of it that each of its own hangs on.
Owners = Mapping[Ref, Tensor]


@dataclass
class Ways:
    """The way that each doubtful decision goes in one evaluation."""

    program: Program
    device: torch.device
    #: These steps take the other outcome wherever they are in doubt.
    flipped: tuple[Step, ...] = ()
    #: Of the steps that any evaluation has found in doubt. None if outputs mix their elements.
    owners: dict[Step, Owners | None] = field(default_factory=dict)
    met: list[Step] = field(default_factory=list)
    #: Leave out every rounding to the nearest value, as a kernel does that skips a quantizer.
    skips: bool = False

    def flips(self, step: Step) -> bool | None:
        """For a step in doubt. None if it must be budgeted as a wide error."""
        if step not in self.owners:
            has_room = sum(x is not None for x in self.owners.values()) < _MOST_DECISIONS
            self.owners[step] = _owners(self.program, step, self.device) if has_room else None
        if self.owners[step] is None:
            return None
        self.met += [step] * (step not in self.met)
        return step in self.flipped

    def all(self, evaluate: Callable[[Ways], T]) -> Iterator[T]:
        """This way, and each that also flips later decisions. A flip may raise new doubts."""
        yield evaluate(self)
        for step in self.met[self.met.index(self.flipped[-1]) + 1 if self.flipped else 0 :]:
            other = Ways(self.program, self.device, (*self.flipped, step), self.owners)
            yield from other.all(evaluate)


def _owners(program: Program, decision: Step, device: torch.device) -> Owners | None:
    """Numbers the decision's elements from 1, and sends the numbers the way of its values."""
    shape, start = decision.outputs[0].shape, program.steps.index(decision) + 1
    numbers = torch.arange(1, shape.numel() + 1, device=device).reshape(shape)
    owners = dict.fromkeys(decision.outputs, numbers)
    for step in program.steps[start:]:
        if not (read := [ref for ref in step.operands if ref in owners]):
            continue
        shape = step.outputs[0].shape
        if step.pointwise or _recodes(step, read):
            first, *rest = (owners[ref].expand(shape) for ref in read)
            if not all(torch.equal(first, other) for other in rest):
                return None
            owners |= dict.fromkeys(step.outputs, first)
        elif step.moves and len(step.operands) == 1 and not collect(step.args, float):
            args, kwargs = substitute((step.args, step.kwargs), Ref, owners.__getitem__)
            moved = step.select(step.op(*substitute(args, Tensor, Tensor.contiguous), **kwargs))
            owners |= zip(step.outputs, (x.clamp(min=0) for x in moved), strict=True)
        else:
            return None
    return {ref: owners[ref] for ref in program.outputs if ref in owners}


def _recodes(step: Step, read: Sequence[Ref]) -> bool:
    """Whether it reads each value's bits, or looks each code up in a table."""
    in_place = all(ref.shape == step.outputs[0].shape for ref in read)
    looks_up = has_trait(step, Trait.LOOKS_UP) and step.operands[0] not in read
    return in_place and (looks_up or has_trait(step, Trait.READS_BITS))


@dataclass(frozen=True, eq=False)
class Variant:
    """An output when some decisions are flipped, with a last dimension for real components."""

    flipped: tuple[Step, ...]
    value: Tensor
    deviation: Tensor


def followed(
    candidates: Sequence[Variant], owners: Mapping[Step, Tensor], actual: Tensor, unit: float
) -> tuple[Tensor, Tensor]:
    """The values and deviations of the way nearest to `actual`, whose last rounding has the
    relative size `unit`. Decisions are read in order, each from all the elements that hang on it.
    """

    def cost(x: Variant) -> Tensor:
        scores = (actual - x.value) / x.deviation.maximum(x.value.abs() * unit)
        scores = scores.abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(actual == x.value, 0)
        return scores.amax(-1).clamp_(max=2 * REACH).square_()

    costs = [cost(x) for x in candidates]
    for step, owner in owners.items():
        kept, other = (
            functools.reduce(torch.minimum, itertools.compress(costs, chosen))
            for chosen in (
                [(step in x.flipped) == way for x in candidates] for way in (False, True)
            )
        )
        gain = (kept - other).nan_to_num_(0).clamp_(-(2.0**20), 2.0**20).flatten()
        flips = (torch.bincount(owner.flatten(), gain) > 0)[owner]
        for x, candidate in zip(costs, candidates, strict=True):
            x.masked_fill_(flips != (step in candidate.flipped), torch.inf)
    value, deviation, least = candidates[0].value, candidates[0].deviation, costs[0]
    for x, candidate in zip(costs[1:], candidates[1:], strict=True):
        better, least = (x < least).unsqueeze(-1), least.minimum(x)
        value = candidate.value.where(better, value)
        deviation = candidate.deviation.where(better, deviation)
    return value, deviation
