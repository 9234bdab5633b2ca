"""A program's budget, output by output."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.backends.quantization import Quantization
from accuracy.backends.running import Run
from accuracy.budget.amplifier import UNSTABLE, Amplifier, Search, roundings_lost, typical
from accuracy.budget.arithmetic import BudgetMath, Setting, components
from accuracy.budget.elementwise import ELEMENTARY
from accuracy.budget.noisy import REACH, Error, Noisy, finite, rounding, stored
from accuracy.budget.steps import Steps, Watcher
from accuracy.floats import format_of
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.rules.values import Choice, Discrete, Value
from accuracy.oracle.settings import plain_settings

_OUTSIDE = "outside torch"


@dataclass(frozen=True, eq=False)
class Allowance:
    """One output's budget. Its tensors have a last dimension for the real components."""

    #: The root mean square error of a sound kernel; NaN where the model has none.
    deviation: Tensor
    #: The part of it that is the same in every element.
    common: Tensor
    #: The signed error of an implementation that rounds at every step.
    drift: Tensor
    #: Why some of the computation is not modelled, if it is not.
    gap: str = ""
    #: For indices, what they choose from.
    choice: Choice | None = None

    def reaches(self, actual: Tensor, true: Tensor) -> Tensor:
        """A mask of the integers that rounding can turn the true ones into."""
        within = (actual.double() - true.double()).abs() <= 2 * REACH * self.deviation[..., 0]
        if self.choice is None:
            return within & (self.deviation[..., 0] > 0)
        scores, dim = self.choice.scores.real.data, self.choice.dim
        valid = (actual >= 0) & (actual < scores.value.shape[dim])
        picks = [x.long().reshape(self.choice.shape) for x in (actual.where(valid, 0), true)]
        values, deviations = (
            [x.gather(dim, pick) for pick in picks] for x in (scores.value, scores.deviation)
        )
        near = (values[0] - values[1]).abs() <= REACH * torch.hypot(*deviations)
        picked, best = picks
        misplaced = _ahead(picked, dim) if self.choice.running else _repeated(picked, best, dim)
        return within & valid & (near & ~misplaced).reshape(actual.shape)


def _ahead(indices: Tensor, dim: int) -> Tensor:
    """Indices of a scan that point past their own position."""
    return indices >= torch.ones_like(indices).cumsum(dim)


def _repeated(actual: Tensor, true: Tensor, dim: int) -> Tensor:
    """Rows that name an element twice where the truth, like any sort, does not."""
    twice, truly = ((x.sort(dim).values.diff(dim=dim) == 0).any(dim, True) for x in (actual, true))
    return twice & ~truly


class Budget:
    """Computes nothing until it is asked, and then once for all outputs.

    `working_dtype` is the half dtype in which an autocast backend may return its results.
    """

    def __init__(
        self,
        program: Program,
        casts: str = "ignore",
        working_dtype: torch.dtype | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        self.program, self.casts = program, casts
        self.working_dtype, self.quantization = working_dtype, quantization

    def allowance(self, place: int) -> Allowance:
        return self._evaluated[place][0]

    def deviation(self, place: int) -> Tensor | None:
        """A sound kernel's root mean square error in each element; None for integers."""
        ref = self.program.outputs[place]
        if ref.is_discrete:
            return None
        parts = self.allowance(place).deviation.nan_to_num(torch.inf, torch.inf).unbind(-1)
        return (torch.complex(*parts) if len(parts) == 2 else parts[0]).to(ref.device)

    def amplifier(self, place: int, mask: Tensor | None = None) -> Amplifier | None:
        """The step that magnifies roundings most, if they end up large in `mask` of an output."""
        mask, lost = None if mask is None else mask.cpu(), self._evaluated[place][1]
        if lost is None or typical(lost, mask) <= UNSTABLE:
            return None
        search = Search(mask)
        self._evaluate([self.program.outputs[place]], search)
        return search.found

    @functools.cached_property
    def _evaluated(self) -> list[tuple[Allowance, Tensor | None]]:
        refs = self.program.outputs
        outcomes, steps = self._evaluate(refs)
        return [
            (
                _allowance(outcome, ref, steps.shadows.get(ref)),
                roundings_lost(outcome.value, ref) if isinstance(outcome.value, Value) else None,
            )
            for outcome, ref in zip(outcomes, refs, strict=True)
        ]

    def _evaluate(
        self, targets: Sequence[Ref], watcher: Watcher | None = None
    ) -> tuple[list[Outcome], Steps]:
        program, math = self.program, BudgetMath(self.casts)
        steps = Steps(program, math, self.quantization, watcher)
        with plain_settings():
            given = {
                ref: _from_outside(math, program.leaves[ref])
                for ref in program.undefined
                if ref in program.leaves and program.leaves[ref].layout == torch.strided
            }
            return evaluate(program, math, targets=targets, given=given, around=steps), steps


def budget_for(run: Run, program: Program, casts: str) -> Budget:
    """Autocast and int8 are budgeted in their own steps."""
    own = run.own_program() if run.own_program else program
    return Budget(own, casts, run.working_dtype, run.quantization)


def one_step(value: Tensor, dtype: torch.dtype) -> Noisy:
    """The result of a single elementary function."""
    fmt = format_of(dtype)
    size = rounding(value, Setting(fmt).working) * ELEMENTARY
    return stored(Noisy.exact(value).plus(Error.systematic(size.copysign(value))), fmt)


def _from_outside(math: BudgetMath, tensor: Tensor) -> Outcome:
    """What `fn` computed where it could not be recorded is taken as one step."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Outcome(Discrete(tensor.cpu()), caveats=frozenset({_OUTSIDE}))
    parts = [one_step(x.value, tensor.dtype) for x in components(math.lift(tensor))]
    return Outcome(math.assemble(parts), caveats=frozenset({_OUTSIDE}))


def _modelled(x: Noisy) -> Tensor:
    """Without a float64 value there is no deviation, unless a doubt has left it unbounded."""
    return x.deviation.where(x.value.isfinite() | x.deviation.isinf(), torch.nan)


def _allowance(outcome: Outcome, ref: Ref, shadow: Value | None) -> Allowance:
    x = outcome.value
    gap = "part of fn runs outside torch" if _OUTSIDE in outcome.caveats else outcome.reason
    if isinstance(x, Discrete):
        reach = torch.inf if shadow is None else shadow.real.data.deviation
        deviation = torch.where(x.doubt, reach, 0.0).double().unsqueeze(-1)
        zeros = torch.zeros_like(deviation)
        return Allowance(
            deviation + (torch.nan if outcome.void else 0), zeros, zeros, gap, x.choice
        )

    def stacked(tensors: list[Tensor]) -> Tensor:
        return torch.stack([tensor.expand(ref.shape) for tensor in tensors], -1)

    parts = components(x)
    return Allowance(
        stacked([_modelled(p) for p in parts]),
        stacked([p.error.common.abs() for p in parts]),
        stacked([finite(p.twin - p.value) for p in parts]),
        gap,
    )
