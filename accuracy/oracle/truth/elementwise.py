"""True values of an elementwise program at the rate that a sweep needs them."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import format_of
from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.interval import EPSILON, TINY
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.evaluation.runs import Ball, Recipe, Runs
from accuracy.oracle.program import Program
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.values import Real
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.truth.result import Precise

# One number stands for a run whose true values agree to this share, or all lie under the next.
_FLAT, _VANISHING = 2.0**-44, 2.0**-800
# Values that overflowed float64 on the way, and are still above this, are taken as infinite.
_OVERFLOWING = 2.0**512
_SMALLEST = math.ulp(0.0)
# A step whose results agree to this share is as good as constant: its own roundings are as wide.
_STILL = 64 * EPSILON
# The elements that a thread takes through a plan together. Longer temporaries leave the cache,
# and the allocator returns them to the system, so that each costs its page faults anew.
_PIECE = 2**16

#: In order: each recipe, the operands that it uses by their index, and those that it uses last.
Plan = list[tuple[Recipe, dict[int, Recipe], set[Recipe]]]


@dataclass(frozen=True, eq=False)
class RunBalls:
    """The truth is within `relative · |value| + absolute` of `values`, with an entry a run."""

    relative: Tensor
    absolute: Tensor
    #: The runs that `constant` stands for, on the CPU.
    flat: Tensor
    constant: Tensor
    recipes: Sequence[Recipe]

    def values(
        self, inputs: Sequence[Tensor], runs: slice, lengths: np.ndarray, room: Tensor | None = None
    ) -> Tensor:
        """The midpoints at flat `inputs`, of which each of `runs` has as many as `lengths` says.

        Given `room` on the CPU, they may be computed there, a piece at a time.
        """
        shape, device = inputs[0].shape, inputs[0].device

        @functools.cache
        def spread(tensor: Tensor) -> Tensor:
            part = (tensor[runs] if tensor.numel() > 1 else tensor.reshape(1)).to(device)
            bits = part.view(torch.int64) if part.is_floating_point() else part
            if len(part) == 1 or bool((bits == bits[0]).all()):
                return part[0]
            if lengths.min() == lengths.max():
                return part[:, None].expand(-1, lengths[0]).reshape(-1)
            if part.is_cpu:  # several times as fast as torch's
                return torch.from_numpy(part.numpy().repeat(lengths))
            return part.repeat_interleave(torch.from_numpy(lengths).to(device))

        flat = self.flat[runs]
        if flat.all():
            return spread(self.constant).expand(shape)

        def spread_over(piece: slice, tensor: Tensor) -> Tensor:
            return whole[piece] if (whole := spread(tensor)).ndim else whole

        steps, size = plan(self.recipes, runs), _PIECE * torch.get_num_threads()
        with plain_settings():
            if room is None:
                values = follow(steps, inputs, spread)
            else:
                values = room[: shape[0]]
                for piece in (slice(k, k + size) for k in range(0, len(values), size)):
                    parts = [x[piece] for x in inputs]
                    follow(steps, parts, functools.partial(spread_over, piece), values[piece])
        if flat.any():
            values = torch.where(spread(self.flat), spread(self.constant), values)
        return values.expand(shape)


class _SkippingRuns(Runs):
    """Takes a costly step as a constant in the runs where it hardly moves, as in erfc's tails."""

    def apply(self, function: Function, *operands: Ball) -> Ball:
        ball = super().apply(function, *operands)
        if ball.recipe.function is None or (function.ulps or 0) <= 1 or not self.shape(ball):
            return ball
        still = (ball.width <= _STILL * ball.least) & (ball.most < math.inf)
        still |= (ball.most <= 2 * TINY) & (ball.range.low.signbit() == ball.range.high.signbit())
        if len(still) != self.count or not still.any():
            return ball
        # The constant and the truth both lie in the range, so its width bounds the error.
        constant = self._add(Recipe(constant=ball.range.middle()))
        either = self._add(Recipe((ball.recipe, constant), choice=still.long().cpu()))
        absolute = torch.where(still, ball.width, ball.absolute)
        return Ball(either, ball.range, ball.relative.where(~still, 0), absolute)


def plan(recipes: Sequence[Recipe], runs: slice | Tensor) -> Plan:
    """What these runs need of the recipes to compute the last one."""
    wanted, steps = {recipes[-1]}, []
    for recipe in reversed(recipes):
        if recipe in wanted:
            operands = dict(enumerate(recipe.operands))
            if recipe.choice is not None:
                chosen = np.flatnonzero(np.bincount(recipe.choice[runs].numpy()))
                operands = {k: operands[k] for k in chosen.tolist()}
            steps.append((recipe, operands, set(operands.values()) - wanted))
            wanted.update(operands.values())
    return steps[::-1]


def follow(
    steps: Plan,
    inputs: Sequence[Tensor],
    spread: Callable[[Tensor], Tensor],
    out: Tensor | None = None,
) -> Tensor:
    """A plan's float64 values. `spread` turns an entry for each run into one for each input."""
    found: dict[Recipe, Tensor] = {}
    # The last step that computes anything may write its results where they are wanted.
    last = next(x for x, operands, _ in reversed(steps) if x.choice is None or len(operands) > 1)
    for recipe, operands, dying in steps:
        direct = out is not None and recipe is last
        if recipe.input is not None:
            values = inputs[recipe.input] if direct else inputs[recipe.input].double()
        elif recipe.constant is not None:
            values = spread(recipe.constant)
        elif recipe.function is not None:
            arguments = [found[x] for x in operands.values()]
            direct = (
                direct and inspect.isbuiltin(recipe.function) and any(x.ndim for x in arguments)
            )
            values = recipe.function(*arguments, **({"out": out} if direct else {}))
        elif recipe.choice is not None:
            (_, first), *others = operands.items()
            values = found[first]
            for index, other in others:
                values = torch.where(spread(recipe.choice) == index, found[other], values)
        found[recipe] = values
        for operand in dying:
            del found[operand]
    return values if out is None or values is out else out.copy_(values)


def ball_of(
    program: Program, runs: Runs, lows: Sequence[Tensor], highs: Sequence[Tensor]
) -> tuple[Ball, Sequence[Recipe]] | None:
    """The ball of a program's one real output over runs, and the recipes that end in its own."""
    rules = Math(runs)
    given = {
        ref: Outcome(Real(rules, runs.input(k, lows[k], highs[k], format_of(ref.dtype).precision)))
        for k, ref in enumerate(program.inputs)
    }
    outcome = evaluate(program, rules, lows, given=given)[0]
    if outcome.void or outcome.caveats or not isinstance(outcome.value, Real):
        return None
    ball: Ball = outcome.value.data
    return ball, runs.recipes[: runs.recipes.index(ball.recipe) + 1]


def bound_runs(
    program: Program, lows: Sequence[Tensor], highs: Sequence[Tensor]
) -> RunBalls | None:
    """Balls for the one real output of an elementwise program, or None if it has no such bounds.

    Each input of run k lies from `lows[k]` to `highs[k]`: finite numbers of one sign, or one zero,
    infinity or NaN. The output's format must be narrower than float64.
    """
    with plain_settings():
        runs = _SkippingRuns(len(lows[0]), lows[0].device)
        if not (found := ball_of(program, runs, lows, highs)):
            return None
        ball, recipes = found
        low, high = ball.range.low, ball.range.high
        beyond = (ball.least > _OVERFLOWING) & (ball.most == math.inf)
        vanishing = (ball.most < _VANISHING) & (low.signbit() == high.signbit())
        narrow = (ball.width <= _FLAT * ball.least) & (low.signbit() == high.signbit())
        flat = beyond | vanishing | narrow | low.isnan()
        constant = torch.where(beyond, low + high, ball.range.middle())
        # What vanishes in every narrower format needs only its sign, and that is certain.
        spread = ball.width.masked_fill(beyond | vanishing, 0)
        absolute = torch.where(flat, spread, torch.fmin(ball.absolute, ball.width))
        parts = (ball.relative.where(~flat, 0), absolute, flat.cpu(), constant)
    relative, absolute, flat, constant = (x.expand(len(lows[0])) for x in parts)
    return RunBalls(relative, absolute, flat, constant, recipes)


def sharpen(precise: Precise, places: Tensor) -> tuple[Precise, Tensor]:
    """Refine some flat real elements until each is on a known side of every float64 number.

    Rounding ties and powers of two are such numbers. Also returns the places so decided.
    """
    if precise._source is None or not len(places):
        return precise, places[:0]
    answers = precise._source.refine(0, places.cpu(), lambda _, x: _sided(x))
    device = precise.value.device
    decided = places.to(device)[torch.tensor([x is not None for x in answers], device=device)]
    balls = torch.tensor([x for x in answers if x is not None], dtype=torch.float64).view(-1, 3)
    changes = {}
    for name, column in zip(("value", "residual", "radius"), balls.T, strict=True):
        changes[name] = getattr(precise, name).clone(memory_format=torch.contiguous_format)
        changes[name][decided] = column.to(device)
    return replace(precise, **changes), decided


def _sided(x: numbers.Number) -> tuple[float, float, float] | None:
    if type(x) is float:
        return x, 0.0, 0.0
    ball = numbers.to_ball(x)
    if not ball.is_finite() or (ball.rel_accuracy_bits() < 64 and not ball.is_exact()):
        return None
    value = float(ball)
    rest = ball - value
    if rest.is_zero() or math.isinf(value):
        return value, 0.0, 0.0
    if rest.contains(0):
        return None
    sign = 1.0 if rest > 0 else -1.0
    if value == 0:
        return sign * 0.0, 0.0, 0.0
    residual = sign * max(abs(float(rest)), _SMALLEST)
    return value, residual, float(rest.rad()) + abs(residual) * EPSILON
