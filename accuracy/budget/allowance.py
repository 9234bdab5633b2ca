"""A program's budget, output by output."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy import internals
from accuracy.budget.amplifier import UNSTABLE, Amplifier, AmplifierSearch, roundings_lost, typical
from accuracy.budget.arithmetic import BudgetMath, components
from accuracy.budget.candidates import Owners, Variant, Ways, followed
from accuracy.budget.elementwise import ELEMENTARY
from accuracy.budget.noisy import REACH, Error, Noisy, real_parts, rounding, stored
from accuracy.budget.setting import Setting
from accuracy.budget.steps import Steps, Watcher
from accuracy.budget.widths import Widths
from accuracy.floats import Format, format_of
from accuracy.floats.calibrated import Quantization
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.limits import using
from accuracy.oracle.program import Program, Ref, Step, needed_steps
from accuracy.oracle.rules import is_decision
from accuracy.oracle.rules.axes import whole
from accuracy.oracle.rules.values import Choice, Discrete, Real, Value
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.tiles.tiling import Tile, Tiling, with_float64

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

    def of(self, tile: Tile) -> Allowance:
        return Allowance(
            tile.of(self.deviation), tile.of(self.common), tile.of(self.drift), self.gap
        )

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
    """Computes nothing until it is asked, and then once for all outputs, or tile by tile.

    `runs_on` is the type of device that the kernel has, or empty if that is not known. If the
    program is `spelt_out`, as autocast's is, its steps' own dtypes say which intermediates round.
    """

    def __init__(
        self,
        program: Program | Tiling,
        numerics: Numerics = STANDARD,
        runs_on: str = "cpu",
        *,
        spelt_out: bool = False,
    ) -> None:
        narrow = numerics.intermediates
        self.is_calibrated = isinstance(narrow, Quantization)
        fmt = format_of(narrow) if narrow and not self.is_calibrated else None
        #: A narrower format than `fn`'s in which it may hold values, and so return them.
        self.narrow = fmt if isinstance(fmt, Format) else None
        # A calibrated tensor is recognised by all its values.
        self.tiling = (
            program if isinstance(program, Tiling) else Tiling(program, cut=not self.is_calibrated)
        )
        self.program, self.device, self.runs_on = self.tiling.program, self.tiling.device, runs_on
        self.numerics = replace(numerics, intermediates=None) if spelt_out else numerics
        self._math = BudgetMath(self.device)
        #: For a tile's budget, that of the whole program.
        self._parent: Budget | None = None

    def of(self, tile: Tile) -> Budget:
        """The budget of a tile's outputs alone."""
        if tile.box is None:
            return self
        part = copy.copy(self)
        for cached in ("_outcomes", "_allowances", "_kept", "_candidates", "_skipped"):
            vars(part).pop(cached, None)
        part.program, part._parent = self.tiling.program_of(tile), self
        if self.is_calibrated:
            part._allowances = [self.allowance(place).of(tile) for place in tile.places]
        return part

    def widths(self, part: Program) -> Widths:
        declared = self.narrow if self.numerics.intermediates else None
        return Widths(part, self.tiling.program, declared)

    def allowance(self, place: int) -> Allowance:
        return self._allowances[place]

    def following(self, place: int, actual: Tensor, true: Tensor) -> tuple[Tensor, Allowance]:
        """The true values and their allowance, if doubtful decisions go as in `actual`."""
        ref, whole = self.program.outputs[place], self._parent or self.tiling.is_whole
        if self.is_calibrated or not (whole and any(map(is_decision, self.program.steps))):
            return true, self.allowance(place)
        allowances, candidates, decisions = self._candidates
        owners = {step: found[ref] for step, found in decisions.items() if found and ref in found}
        if not owners or ref.dtype.is_complex:
            return true, self.allowance(place) if owners else allowances[place]
        ways, unit = candidates[place], 0.0 if ref.is_discrete else format_of(ref.dtype).epsilon / 4
        value, deviation = followed(ways, owners, real_parts(actual, self.device), unit)
        doubtful = functools.reduce(torch.logical_or, (x.value != ways[0].value for x in ways))
        doubtful, value = (x[..., 0].to(true.device) for x in (doubtful & value.isfinite(), value))
        return value.to(true.dtype).where(doubtful, true), replace(
            allowances[place], deviation=deviation
        )

    def unquantized(self, place: int) -> Tensor | None:
        """A float output without `fn`'s quantizers, if their doubts make its budget wide."""
        if "_candidates" not in vars(self) or all(
            x is not None for x in self._candidates[2].values()
        ):
            return None
        outcome = self._skipped[place]
        return (
            None
            if outcome.void or not isinstance(outcome.value, Real)
            else outcome.value.data.value
        )

    @functools.cached_property
    def _skipped(self) -> list[Outcome]:
        ways = Ways(self.program, self.device, skips=True)
        return self._evaluate(self.program, self._given, ways=ways)[0]

    @functools.cached_property
    def _candidates(
        self,
    ) -> tuple[list[Allowance], list[list[Variant]], dict[Step, Owners | None]]:
        """Each output's allowance with no flip, its candidates, and the decisions in order."""
        unflipped: list[Allowance] = []

        def evaluated(ways: Ways) -> Iterator[Variant]:
            outcomes, steps = self._evaluate(self.program, self._given, ways=ways)
            for outcome, ref in zip(outcomes, self.program.outputs, strict=True):
                allowance, x = _allowance(outcome, ref, steps.shadows.get(ref)), outcome.value
                unflipped.extend([] if ways.flipped else [allowance])
                value = x.tensor.double() if isinstance(x, Discrete) else x.real.data.value
                yield Variant(ways.flipped, value.expand(ref.shape)[..., None], allowance.deviation)

        ways = Ways(self.program, self.device)
        found = [*map(list, zip(*ways.all(lambda way: [*evaluated(way)]), strict=True))]
        return unflipped, found, {x: ways.owners[x] for x in self.program.steps if x in ways.owners}

    def deviation(self, place: int) -> Tensor | None:
        """A sound kernel's root mean square error in each element; None for integers."""
        ref = self.program.outputs[place]
        if ref.is_discrete:
            return None
        parts = self.allowance(place).deviation.nan_to_num(torch.inf, torch.inf).unbind(-1)
        return (torch.complex(*parts) if len(parts) == 2 else parts[0]).to(with_float64(ref.device))

    def amplifier(self, place: int, mask: Tensor | None = None) -> Amplifier | None:
        """The step that magnifies roundings most, if they end up large in `mask` of an output."""
        if not (self._parent or self.tiling.is_whole):
            ref = self.program.outputs[place]
            return self.of(Tile((place,), whole(ref.shape))).amplifier(0, mask)
        ref, value = self.program.outputs[place], self._outcomes[0][place].value
        if not isinstance(value, Value) or typical(roundings_lost(value, ref), mask) <= UNSTABLE:
            return None
        search = AmplifierSearch(mask)
        self._evaluate(replace(self.program, outputs=[ref]), self._given, search)
        return search.found

    def standing_alone(self) -> Program:
        """A tile's program, with the values that it shares with others as leaves."""
        program = self.program
        steps = needed_steps(program.steps, program.outputs, self._given)
        read = {*program.outputs, *(ref for step in steps for ref in step.operands)}
        kept = {
            ref: x.value.tensor
            if isinstance(x.value, Discrete)
            else self._math.approximate(x.value)
            for ref, x in self._given.items()
        }
        leaves = {ref: x for ref, x in (program.leaves | kept).items() if ref in read}
        return replace(
            program, steps=steps, leaves=leaves, inputs=[x for x in program.inputs if x in read]
        )

    def release(self) -> None:
        """Drop what the tiles share. It is computed again if it is needed."""
        vars(self).pop("_kept", None)

    @functools.cached_property
    def _kept(self) -> dict[Ref, Outcome]:
        return self.tiling.evaluate_kept(lambda part, given: self._evaluate(part, given)[0])

    @property
    def _given(self) -> dict[Ref, Outcome]:
        return self._parent._kept if self._parent else {}

    @functools.cached_property
    def _outcomes(self) -> tuple[list[Outcome], Steps]:
        return self._evaluate(self.program, self._given)

    @functools.cached_property
    def _allowances(self) -> list[Allowance]:
        if not self._parent and not self.tiling.is_whole:
            return self._joined()
        outcomes, steps = self._outcomes
        pairs = zip(outcomes, self.program.outputs, strict=True)
        return [_allowance(outcome, ref, steps.shadows.get(ref)) for outcome, ref in pairs]

    def _joined(self) -> list[Allowance]:
        joined: dict[int, Allowance] = {}
        for tile in self.tiling.tiles:
            for place, part in zip(tile.places, self.of(tile)._allowances, strict=True):
                if place not in joined:
                    shape = (*self.program.outputs[place].shape, part.deviation.shape[-1])
                    joined[place] = Allowance(*part.deviation.new_empty(3, *shape))
                for name in ("deviation", "common", "drift"):
                    tile.of(getattr(joined[place], name)).copy_(getattr(part, name))
                joined[place] = replace(joined[place], gap=joined[place].gap or part.gap)
        return [joined[place] for place in sorted(joined)]

    def _evaluate(
        self,
        program: Program,
        given: Mapping[Ref, Outcome],
        watcher: Watcher | None = None,
        ways: Ways | None = None,
    ) -> tuple[list[Outcome], Steps]:
        math, widths = self._math, self.widths(program)
        steps = Steps(program, widths, math, self.numerics, self.runs_on, watcher, ways)
        with plain_settings(), using(self.tiling.limits):
            outside = {
                ref: _from_outside(math, program.leaves[ref])
                for ref in program.undefined
                if ref in program.leaves and internals.has_plain_memory(program.leaves[ref])
            }
            return evaluate(program, math, given={**given, **outside}, around=steps), steps


def one_step(value: Tensor, dtype: torch.dtype) -> Noisy:
    """The result of a single elementary function."""
    fmt = format_of(dtype)
    size = rounding(value, Setting(fmt).working) * ELEMENTARY
    return stored(Noisy.exact(value).plus(Error.systematic(size.copysign(value))), fmt)


def _from_outside(math: BudgetMath, tensor: Tensor) -> Outcome:
    """What `fn` computed where it could not be recorded is taken as one step."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Outcome(Discrete(tensor.to(math.arithmetic.device)), caveats=frozenset({_OUTSIDE}))
    parts = [one_step(x.value, tensor.dtype) for x in components(math.lift(tensor))]
    return Outcome(math.assemble(parts), caveats=frozenset({_OUTSIDE}))


def _modelled(x: Noisy) -> Tensor:
    """Without a float64 value there is no deviation, unless a doubt has left it unbounded."""
    if x.value.sum().isfinite():
        return x.deviation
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
        full = [tensor.to(x.math.arithmetic.device).expand(ref.shape) for tensor in tensors]
        return torch.stack(full, -1) if len(full) > 1 else full[0].unsqueeze(-1)

    parts = components(x)
    return Allowance(
        stacked([_modelled(p) for p in parts]),
        stacked([p.error.common.abs() for p in parts]),
        stacked([(p.twin - p.value).nan_to_num_(0, 0, 0) for p in parts]),
        gap,
    )
