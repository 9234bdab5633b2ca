"""What a sound kernel may do in one step of a program, beyond what its rule spells out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.budget import fallbacks, grants
from accuracy.budget.arithmetic import BudgetMath, components
from accuracy.budget.candidates import Ways
from accuracy.budget.elementwise import ELEMENTARY, NUDGE, is_special
from accuracy.budget.noisy import (
    UNIFORM,
    Error,
    Noisy,
    finite,
    rounding,
    stored,
)
from accuracy.budget.probes import root_mean_square
from accuracy.budget.setting import Setting
from accuracy.budget.widths import Widths
from accuracy.floats import format_of
from accuracy.floats.numerics import Numerics
from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.evaluation.evaluate import run_step
from accuracy.oracle.program import Program, Ref, Step, collect, substitute
from accuracy.oracle.rules import Trait, find_rule, has_trait, is_decision
from accuracy.oracle.rules.axes import arguments_of
from accuracy.oracle.rules.values import Discrete, Real, Value

Operands = Mapping[Ref, Any]
#: Sees each step with its operands, its results, and what its primitives did.
Watcher = Callable[[Step, Operands, list[Any], Setting], None]


class Steps:
    """Stands in for `run_step` while a budget is evaluated."""

    def __init__(
        self,
        program: Program,
        widths: Widths,
        math: BudgetMath,
        numerics: Numerics,
        device: str,
        watcher: Watcher | None = None,
        ways: Ways | None = None,
    ) -> None:
        self.program, self.widths, self.math = program, widths, math
        #: The values that are terms of an addition, perhaps after a view or a change of sign.
        self.chained: set[Ref] = set()
        for step in reversed(program.steps):
            if has_trait(step, Trait.ADDS) or (_relays(step) and step.outputs[0] in self.chained):
                self.chained.update(step.operands)
        self.numerics, self.device, self.watcher = numerics, device, watcher
        self.ways = ways
        #: Integers in doubt as real values, whose errors say how far the doubt can go.
        self.shadows: dict[Ref, Value] = {}

    def __call__(self, _: Any, step: Step, args: Any, kwargs: Any) -> list[Any]:
        given = zip(step.operands, collect((args, kwargs), Value | Discrete), strict=True)
        operands = {ref: self._operand(step, ref, x) for ref, x in given}
        self.math.truncated = None
        try:
            results = self._results(step, operands)
        except NoValue as error:
            results = self._fallback(step, operands, error)
        setting = self.math.arithmetic.setting
        if has_trait(step, Trait.CONVOLUTION) and isinstance(results[0], Value):
            signal, weight = (self.math.approximate(operands[ref]) for ref in step.operands[:2])
            epsilon = setting.working.epsilon
            results = [
                self._each_part(
                    results[0], lambda x: _transformed(x, step, signal, weight, epsilon)
                )
            ]
        if has_trait(step, Trait.ADDS) and isinstance(results[0], Real):
            results = [Real(self.math, self._in_any_order(step, operands, results[0].data))]
        elif _relays(step) and step.outputs[0] in self.chained:
            results = [self._with_addends(step, operands[step.operands[0]], results[0])]
        self._follow_doubts(step, operands, results)
        results = [self._output(step, ref, x) for ref, x in zip(step.outputs, results, strict=True)]
        if self.watcher:
            self.watcher(step, operands, results, setting)
        return results

    def _run(self, step: Step, operands: Operands, **options: Any) -> list[Any]:
        self._prepare(step, **options)
        return run_step(self.math, step, *_arguments(step, operands))

    def _prepare(self, step: Step, **options: Any) -> None:
        scalars, refs = (
            collect((step.args, step.kwargs), float | complex),
            (*step.outputs, *step.operands),
        )
        counts = sorted(
            ((ref.whole_shape.numel(), ref.shape) for ref in refs if ref.within), reverse=True
        )
        first = step.outputs[0]
        declared = (x.numerics for x in step.declarations if x.device == self.device)
        defaults: dict[str, Any] = {
            "numerics": functools.reduce(operator.or_, declared, self.numerics),
            "device": self.device,
            "coded": self.widths.multiplies_codes(step),
            "exacting": self.widths.decides,
            "composite": not step.pointwise,
            "stores_totals": has_trait(step, Trait.CONVOLUTION)
            and arguments_of(step)["transposed"],
            "inverts": has_trait(step, Trait.DIVIDES),
            "scalars": frozenset(abs(part) for x in scalars for part in (x.real, x.imag)),
            "terms": self.widths.of_terms(step),
            "full_size": max((ref.whole_shape.numel() for ref in step.operands), default=0),
            "counts": {shape: count for count, shape in counts}
            | {x.shape: x.shape.numel() for x in refs if not x.within},
            "scale": first.whole_shape.numel() / first.shape.numel() if first.shape.numel() else 1,
        }
        if self.ways and is_decision(step):
            defaults["way"] = functools.partial(self.ways.flips, step)
            defaults["skips"] = self.ways.skips
        self.math.arithmetic.setting = Setting(self.widths.storage(step), **defaults | options)

    def _in_any_order(self, step: Step, operands: Operands, total: Noisy) -> Noisy:
        """Another order of a chain's terms rounds partial sums that are as large as they are."""
        terms = [x.data for x in map(operands.get, step.operands) if isinstance(x, Real)]
        continued = any(x.addends is not None for x in terms)
        if not (continued or step.outputs[0] in self.chained):
            return total
        sizes = [finite(x.value).abs() if x.addends is None else x.addends for x in terms]
        numbers = collect([arguments_of(step)[name] for name in ("self", "other")], int | float)
        sizes += [total.value.new_tensor(x) for x in numbers]
        size = functools.reduce(torch.hypot, sizes).abs()
        if continued:
            excess = (size - total.value.abs()).clamp_(min=0)
            fmt = self.widths.of(step.outputs[0])
            if self.widths.decides:  # small whole numbers, such as exponents, add in any order
                whole = (total.deviation == 0) & (total.value % 1 == 0) & (size * fmt.epsilon < 1)
                excess = excess.masked_fill(whole, 0)
            total = total.plus(Error(rounding(excess, fmt)))
        return replace(total, addends=size if step.outputs[0] in self.chained else None)

    def _with_addends(self, step: Step, total: Any, moved: Any) -> Any:
        if not (isinstance(total, Real) and isinstance(moved, Real)) or total.data.addends is None:
            return moved
        sizes = self.math.lift(total.data.addends.expand(total.shape))
        (sizes,) = self._run(step, {step.operands[0]: sizes})
        return Real(self.math, replace(moved.data, addends=self.math.approximate(sizes).abs()))

    def _each_part(self, x: Any, change: Callable[[Noisy], Noisy]) -> Any:
        if not isinstance(x, Value):
            return x
        return self.math.assemble([change(part) for part in components(x)])

    def _operand(self, step: Step, ref: Ref, x: Any) -> Any:
        if (common := _compared_in(step)) and ref.dtype != common:
            x = self._each_part(self.math.lift(x), lambda part: stored(part, format_of(common)))
        if not isinstance(x, Value):
            return x
        if ref in self.program.leaves:
            x = self._each_part(x, lambda part: self._as_declared(part, ref))
        result, is_product = step.outputs[0], has_trait(step, Trait.PRODUCT)
        narrower = is_product and self.widths.half(ref)
        if not result.is_discrete and not self.widths.of(result).holds(self.widths.of(ref)):
            own = self.widths.of(result)  # but a product's scales are kept in float32
            narrower = own if own.bits >= (32 if is_product else 16) else narrower
            if is_decision(step):  # nothing comes before it but the working precision
                narrower = format_of(torch.float32)
        if narrower:
            x = self._each_part(x, lambda part: stored(part, narrower))
        # A tile may be too thin to show that an operand is repeated.
        count = ref.whole_shape.numel()
        if result.within and step.pointwise and count < result.whole_shape.numel():
            x = self._each_part(x, lambda part: part.broadcast(count))
        return x

    def _output(self, step: Step, ref: Ref, x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        fmt = self.widths.of(ref)
        x = self._each_part(x, lambda part: stored(part, fmt))
        if step.moves and len(step.operands) == 1:
            return x
        return self._each_part(x, lambda part: self._as_declared(part, ref))

    def _as_declared(self, x: Noisy, ref: Ref) -> Noisy:
        if self.numerics.intermediates:
            x = grants.coarsened(x, self.numerics.intermediates)
        fmt = self.widths.of(ref)
        return grants.flushed(x, fmt) if self.numerics.subnormals == "flush" and fmt.bits > 8 else x

    def _results(self, step: Step, operands: Operands) -> list[Any]:
        if not step.outputs[0].is_discrete:
            operands = self._with_shadows(step, operands)
        if not step.pointwise or is_decision(step):
            return self._run(step, operands)
        # The inner roundings of an elementwise formula are its own affair: they flip no decision,
        # and earn no more than a stable formula's would.
        results = self._run(step, operands, rounds=False)
        inexact, truncated = self.math.arithmetic.setting.inexact, self.math.truncated
        if (
            not inexact
            or has_trait(step, Trait.ROUNDS_ONCE)
            or not all(isinstance(x, Value) for x in results)
        ):
            return results
        plain = {ref: self._each_part(x, _exact) for ref, x in operands.items()}
        exact = fallbacks.without_doubts(plain)
        own = [components(x) for x in self._run(step, exact, **_ALONE)]
        if len(inexact) > 1 and not any(map(is_special, inexact)):
            own = self._stabilised(step, exact, own)
        self.math.truncated = truncated
        results = [
            self.math.assemble([a.plus(b.error) for a, b in zip(components(x), parts, strict=True)])
            for x, parts in zip(results, own, strict=True)
        ]
        return fallbacks.beyond_range(self.math, step, operands, results)

    def _stabilised(self, step: Step, exact: Operands, own: list[list[Noisy]]) -> list[list[Noisy]]:
        """At least a function's few ULP, and at most what rounding its operands would add."""
        working = self.math.arithmetic.setting.working
        floors = [[rounding(x.value, working) * ELEMENTARY for x in parts] for parts in own]
        pairs = [pair for row in zip(own, floors, strict=True) for pair in zip(*row, strict=True)]
        # The components of a complex function come from one modulus and one angle.
        limits = [2 * torch.stack(row).amax(0) * len(row) for row in floors for _ in row]
        if any((x.deviation > limit).any() for (x, _), limit in zip(pairs, limits, strict=True)):
            unit = ELEMENTARY * working.epsilon * UNIFORM / NUDGE
            for nudged in self._nudged(exact):
                results = self._run(step, nudged, **_ALONE, rounds=False)
                moved = [part.value for x in results for part in components(x)]
                changes = (finite(new - x.value) for new, (x, _) in zip(moved, pairs, strict=True))
                limits = [a.hypot(b * unit) for a, b in zip(limits, changes, strict=True)]
        remaining = iter(zip(pairs, limits, strict=True))

        def clamped() -> Noisy:
            (x, floor), limit = next(remaining)
            size = x.deviation.minimum(limit).maximum(floor)
            size = size.where(x.deviation != 0, 0) if self.widths.decides else size
            return replace(x, error=Error.systematic(size.copysign(x.value)))

        return [[clamped() for _ in parts] for parts in own]

    def _nudged(self, operands: Operands) -> list[Operands]:
        """The operands with one real component at a time a little smaller."""
        variants: list[Operands] = []
        for ref, x in operands.items():
            parts = components(x) if isinstance(x, Value) else []
            for place, part in enumerate(parts):
                moved = [
                    *parts[:place],
                    Noisy.exact(part.value * (1 - NUDGE)),
                    *parts[place + 1 :],
                ]
                variants.append({**operands, ref: self.math.assemble(moved)})
        return variants

    def _fallback(self, step: Step, operands: Operands, error: NoValue) -> list[Any]:
        self.math.step, self.math.depth = step, 0
        if str(error):
            self._prepare(step)
            return fallbacks.by_running(self.math, step, operands)

        def run(decided: Operands) -> list[Any]:
            return self._run(step, decided, flips=False)

        return fallbacks.despite_doubts(self.math, step, operands, run)

    def _with_shadows(self, step: Step, operands: Operands) -> Operands:
        rule = find_rule(step.op)
        of_integers = rule and rule.integers and Trait.PRODUCT in rule.traits
        if not (step.pointwise or len(operands) == 1 or of_integers):
            return operands
        return {ref: self.shadows.get(ref, x) for ref, x in operands.items()}

    def _follow_doubts(self, step: Step, operands: Operands, results: list[Any]) -> None:
        ref, result, rule = step.outputs[0], results[0], find_rule(step.op)
        if len(results) > 1 or not isinstance(result, Discrete) or ref.dtype == torch.bool:
            return
        if result.unsure is None or not result.unsure.any():
            return
        shadow: Any = self.math.truncated
        if rule and all(x.is_discrete for x in step.operands):
            self._prepare(step, rounds=False)
            try:
                shadow = rule.run(
                    self.math, step.op, *_arguments(step, self._with_shadows(step, operands))
                )
            except (NoValue, RuntimeError, TypeError, ValueError, AttributeError):
                return  # the rule is written for real operands, and the doubt stays unbounded
        if isinstance(shadow, Value) and _same(shadow.real.data.value, result.tensor):
            self.shadows[ref] = shadow


_ALONE: dict[str, Any] = dict.fromkeys(("flips", "stores", "inverts", "approximates"), False)
_ALONE["scalars"] = frozenset()


def _compared_in(step: Step) -> torch.dtype | None:
    """The float dtype to which a comparison rounds an integer, or a wider scalar tensor."""
    dtypes = {ref.dtype for ref in step.operands}
    if not step.pointwise or step.outputs[0].dtype != torch.bool or len(dtypes) != 2:
        return None
    if (
        len(step.operands) != 2
        or torch.bool in dtypes
        or any(x.itemsize == 1 and x.is_floating_point for x in dtypes)
    ):
        return None
    common = torch.result_type(
        *(torch.empty(ref.shape[:1], dtype=ref.dtype, device="meta") for ref in step.operands)
    )
    return common if common.is_floating_point else None


def _arguments(step: Step, operands: Operands) -> Any:
    return substitute((step.args, step.kwargs), Ref, operands.__getitem__)


def _exact(x: Noisy) -> Noisy:
    return Noisy.exact(x.value, x.grid)


def _relays(step: Step) -> bool:
    single = len(step.operands) == len(step.outputs) == 1
    return single and has_trait(step, Trait.COPIES | Trait.NEGATES)


def _same(values: Tensor, integers: Tensor) -> bool:
    return values.shape == integers.shape and bool((values == integers).all())


def _transformed(x: Noisy, step: Step, signal: Tensor, weight: Tensor, epsilon: float) -> Noisy:
    """Convolution by FFT or Winograd's method spreads its roundings over a whole channel."""
    spatial = tuple(range(2, x.value.ndim))
    if not spatial:
        return x
    size, arguments = root_mean_square(x.value, spatial), arguments_of(step)
    if not arguments["transposed"] and arguments["groups"] == 1 and weight.numel():
        # Even what the result does not show.
        filters = root_mean_square(weight, (1, *spatial)) * weight[0].numel() ** 0.5
        size = size.maximum(root_mean_square(signal, (1, *spatial)) * filters.transpose(0, 1))
    return x.plus(Error.systematic((size * epsilon).copysign(x.value), 1 / 4))
