"""The course of a check: the given input, the plan, the near misses, and what counts as failing."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from accuracy.causes.probes import Arguments
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.tiles.slicing import largest_tensor
from accuracy.studies.check import conduct
from accuracy.studies.check.bench import Bench, CaseRun
from accuracy.studies.check.draws import (
    GIVEN,
    LIKE_GIVEN,
    NORMAL,
    CaseRecipe,
    range_of,
    state_for,
    tensors_for,
)
from accuracy.studies.check.plan import LARGE_SIZES, CasePlan, elements, fitted, switches_of
from accuracy.studies.check.result import CheckRow
from accuracy.studies.check.space import Space
from accuracy.verdict.matching import output_paths

#: A search works on inputs of this many elements, and grows them to so many times that.
_WORKING, _GROWTH = {"cpu": 2**13, "cuda": 2**18}, 16
#: No length is tried that may make a larger tensor, inside `fn` either, or take more seconds.
_LARGEST, _SLOWEST = {"cpu": 2**23, "cuda": 2**28}, 3.0
#: A CPU kernel that needs so many seconds at such a length may be building its square. The next
#: one could take all the memory, and far more time than any forecast, so no longer one is tried.
_LONG, _SQUARE_SECONDS = 10**4, 0.1
#: Hundreds of cases are tried, so a failure counts at once only if it is this far over the limit.
_CLEARLY = 3.0
#: Otherwise it must recur on so many fresh draws, which go this far over the limit on average.
_REDRAWS, _ON_AVERAGE = 3, 1.25
#: Errors over this share of the limit are followed, from so many cases, for so many steps.
_NEAR, _STARTS, _STEPS = 0.4, 3, 5
_MIXED = 120
#: However slow they are, so many cases are tried. Fewer would not reach other values and sizes.
_FEWEST = 16
#: That holds for cases whose work grows by no more than this, as it does for a size one larger.
_SLIGHTLY = 2.0
_OUT_OF_TIME = "the time ran out before the search was over"
#: A kernel may take only some values, or only some sizes. But to pass, each output must have been
#: judged in this share of the cases of one of these groups.
_ENOUGH, _TELLING = 1 / 4, ("values", "sizes")


@dataclass(frozen=True)
class Found:
    recipe: CaseRecipe
    attempt: CaseRun
    arguments: Arguments
    case: str


class Stop(Exception):
    """The time is up, or the kernel has failed."""


class Search:
    def __init__(
        self, bench: Bench, arguments: Arguments, seconds: float, seed: int, **options: Any
    ) -> None:
        self.bench, self.arguments, self.seed, self.options = bench, arguments, seed, options
        self.seconds, self.deadline = seconds, math.inf
        self.rows: list[CheckRow] = []
        self.notes: list[str] = []
        self.objections: list[str] = []
        self.failure: Found | None = None
        self.extremes: list[Found] = []
        self.sizes: tuple[int, ...] = ()
        self._near: list[tuple[float, CaseRecipe]] = []
        #: For each output of the given case, by its path: the cases of each group that judged it.
        self._judged: dict[str, Counter[str]] = {}
        #: The times of the cases, by their longest size and their number of elements.
        self._times: dict[tuple[int, int], list[float]] = defaultdict(list)
        self._longest = math.inf
        self._seen: set[CaseRecipe] = set()

    def run(self) -> None:
        bench, program = self.bench, record(self.bench.fn, *self.arguments, self.bench.casts)
        state = {name: bench.state[name] for name in bench.stand("followed")[0]}
        pin, bounds = self.options["pin"], self.options["bounds"]
        self.space = Space(bench.fn, self.arguments, program, state, bench.holding, pin, bounds)
        self.sizes = tuple(dimension.size for dimension in self.space.dimensions)
        self.device = "cuda" if any(ref.device.type == "cuda" for ref in program.leaves) else "cpu"
        try:
            self._search(self._given())
        except Stop:
            if self.failure is None and not self.objections:
                self.notes.append(_OUT_OF_TIME)
        if self.failure is None:
            self.objections += itertools.islice(self._gaps(), 1)
        self.notes += self._ranges()

    def _gaps(self) -> Iterator[str]:
        """Each output of which too little was judged for a pass to mean anything."""
        tried = Counter(row.group for row in self.rows)
        reasons = Counter(x.reason for x in self.rows if x.verdict in ("unsupported", "unjudged"))
        why = max(reasons, key=reasons.__getitem__, default="it has no elements")
        for path, judged in self._judged.items():
            what = f"output {path}" if path else "the result"
            if not judged:
                yield f"no case judged {what}: {why}"
            elif all(judged[x] < max(_ENOUGH * tried[x], 1) for x in _TELLING):
                counts = (f"{judged[x]} of {tried[x]} other {x}" for x in _TELLING if tried[x])
                yield (
                    f"too little was judged: {what}, on {' and '.join(counts)}. Say with `bounds` "
                    f"and `pin` what the kernel is for. The others mostly gave: {why}"
                )

    def _ranges(self) -> Iterator[str]:
        """What was inferred about inputs that the example alone does not explain."""
        for slot in self.space.inputs:
            if slot.role.kind == "fixed":
                yield f"{slot.name} kept its values"
            elif slot.role.kind in ("integer", "number") and slot.role.limit is None:
                low, high = range_of(slot, None)
                advice = "; `bounds` sets another range" * (slot.name not in self.space.limited)
                yield f"{slot.name} had integers from {low} to {high}{advice}"

    # One case

    def build(self, recipe: CaseRecipe) -> Arguments:
        return self.space.call_with(tensors_for(recipe, self.space))

    def attempt(self, recipe: CaseRecipe, arguments: Arguments, is_given: bool = False) -> CaseRun:
        """The caller holds the parameters."""
        return self.bench.attempt(recipe, arguments, self.others(recipe, arguments), is_given)

    def others(self, recipe: CaseRecipe, arguments: Arguments) -> Arguments | None:
        """The second arguments of a test of conduct."""
        if not recipe.conduct:
            return None
        tensors = self.space.tensors_in(arguments)
        sizes = self.space.sizes_of(tensors) or ()
        if recipe.conduct != conduct.ALONE:
            others = self.build(CaseRecipe(sizes))
            if recipe.conduct == conduct.ANEW:
                return self.space.call_with(
                    [*map(_with_ends, self.space.tensors_in(others), tensors)]
                )
            return others
        batch = self._batch()
        return self.space.call_with(
            [x[:1].clone() if (k, 0) in batch else x for k, x in enumerate(tensors)]
        )

    def _batch(self) -> tuple[tuple[int, int], ...]:
        axes = next((d.axes for d in self.space.dimensions if (0, 0) in d.axes), ())
        return axes if all(dim == 0 for _, dim in axes) else ()

    def measure(self, recipe: CaseRecipe, is_given: bool = False) -> Found:
        arguments = self.build(recipe)
        with self.bench.holding(state_for(recipe, self.space)):
            attempt = self.attempt(recipe, arguments, is_given)
        return Found(recipe, attempt, arguments, recipe.describe(self.space, self.sizes))

    def _try(self, group: str, recipe: CaseRecipe) -> CaseRun:
        left, (seconds, growth) = self.deadline - time.monotonic(), self._forecast(recipe)
        if left < 0 and len(self.rows) >= _FEWEST:
            raise Stop
        if seconds > left and (len(self.rows) >= _FEWEST or growth > _SLIGHTLY):
            self.notes.append(_OUT_OF_TIME)
            return CaseRun("unjudged")
        found = self.measure(recipe, group == "given")
        attempt, verdict = found.attempt, str(found.attempt.status)
        is_apart = (attempt.is_extreme or recipe.extreme) and not self.options["extreme"]
        if verdict == "failed" and not attempt.is_fatal:
            if recipe.conduct in conduct.OF_DETERMINISM and not self.options["deterministic"]:
                self.notes += [attempt.reason] * (attempt.trial is None)
                verdict = "noted"
            elif is_apart:
                self.extremes += [found] * (not recipe.varies_state)
                verdict = "noted"
            elif group != "given" and not self._recurs(found):
                verdict = "unconfirmed"
        group = "extremes" if attempt.is_extreme else group
        self.rows.append(CheckRow(group, found.case, verdict, attempt.excess, attempt.reason))
        if verdict == "failed":
            self.failure = found
            raise Stop
        if attempt.trial and group != "given":  # whose time has that of compiling in it
            self._times[self._extent(recipe)].append(attempt.seconds)
        if attempt.trial and not is_apart:
            paths = output_paths(attempt.trial.result)
            for path in self._judged.keys() & {paths[k] for k in attempt.passed}:
                self._judged[path][group] += 1
            if attempt.excess > _NEAR and recipe.kind != GIVEN and not recipe.conduct:
                self._near.append((attempt.excess, recipe))
        return attempt

    def _extent(self, recipe: CaseRecipe) -> tuple[int, int]:
        return max(recipe.sizes, default=1), max(elements(self.space, recipe.sizes), 1)

    def _forecast(self, recipe: CaseRecipe) -> tuple[float, float]:
        """A case's seconds, from those of the nearest cases so far, and its growth over them.

        The kernel is unknown, so its work is taken to grow with the square of the longest size."""
        length, count = self._extent(recipe)
        growths = {(n, k): length / n * max(length / n, count / k) for n, k in self._times}
        if not growths:
            return 0.0, 1.0
        nearest = min(growths, key=lambda extent: abs(math.log(growths[extent])))
        return fmean(self._times[nearest]) * max(growths[nearest], 1), growths[nearest]

    def _recurs(self, found: Found) -> bool:
        if found.attempt.excess >= _CLEARLY:
            return True
        excesses = []
        for turn in range(1, _REDRAWS + 1):
            again = self.measure(replace(found.recipe, seed=found.recipe.seed + turn * 10**6))
            if again.attempt.status != "failed" or again.attempt.is_extreme:
                return False
            excesses.append(min(again.attempt.excess, _CLEARLY))
        return sum(excesses) / len(excesses) >= _ON_AVERAGE

    # The course

    def _given(self) -> CaseRecipe:
        """Judged as `assert_accurate` would, whatever the time. Gives the recipe to go on from."""
        recipe, asked = CaseRecipe(self.sizes, seed=self.seed * 10**4), self.options["grad"]
        self._hold_to(self._try("given", recipe))
        by_input = any(x.requires_grad for x in tensors_of(self.arguments))
        by_weight = bool(self.bench.stand("followed")[1])
        if asked or (asked is None and torch.is_grad_enabled() and (by_input or by_weight)):
            recipe = self._given_with_gradients(recipe, needed=bool(asked or by_input))
        self.deadline = time.monotonic() + self.seconds
        return recipe

    def _given_with_gradients(self, recipe: CaseRecipe, needed: bool) -> CaseRecipe:
        """A module's parameters ask for gradients even where its kernel is for inference."""
        both = replace(recipe, gradients=True)
        if not needed and not self._depends_on_weights():
            return recipe
        attempt = self._try("given", both)
        if attempt.status == "unsupported" and not needed:
            return recipe
        self._judged.clear()
        self._hold_to(attempt)
        return both

    def _depends_on_weights(self) -> bool:
        results = self.space.result([slot.given for slot in self.space.inputs])
        return any(x.requires_grad for x in results or ())

    def _hold_to(self, attempt: CaseRun) -> None:
        if attempt.trial is None:
            self.objections.append(f"it refuses the given input: {attempt.reason}")
            raise Stop
        if attempt.status == "unjudged" and attempt.place is not None:
            self.objections.append(f"it is undecided on the given input: {attempt.reason}")
        paths = output_paths(attempt.trial.result)
        sizes = (ref.shape.numel() for ref in attempt.trial.program.outputs)
        self._judged = {
            path: Counter(["given"] * (place in attempt.passed))
            for place, (path, size) in enumerate(zip(paths, sizes, strict=True))
            if size or len(paths) == 1
        }

    def _search(self, given: CaseRecipe) -> None:
        small = replace(given, sizes=fitted(self.space, self.sizes, _WORKING[self.device]))
        if small != given and self._try("sizes", small).status == "unsupported":
            small = given
        self._of_conduct(replace(small, kind=LIKE_GIVEN, gradients=False))
        usual, attempt = self._usual(replace(small, varies_state=self._can_vary_state(small)))
        most = max(
            _WORKING[self.device] * _GROWTH,
            max(map(math.prod, self.space.shapes(small.sizes)), default=0),
        )
        switches = switches_of(attempt.trial.program) if attempt.trial else {}
        plan = CasePlan(self.space, usual, switches, most, self.seed)
        cases = plan.likeliest()
        self._try_all(itertools.islice(cases, 40))
        if not self.bench.backend.name:
            self._try_all(zip(itertools.repeat("conduct"), plan.of_conduct()))
        for place in reversed(range(len(usual.sizes))):
            self._climb_ladder(plan, place, attempt)
        self._try_all(itertools.islice(cases, 80))
        self._try_all(zip(itertools.repeat("extremes"), plan.extremes()))
        self._follow_near_misses(plan)
        self._try_all(cases)
        self._try_all(zip(itertools.repeat("mixed", _MIXED), plan.mixed(), strict=False))
        self._follow_near_misses(plan)

    def _try_all(self, cases: Iterator[tuple[str, CaseRecipe]]) -> None:
        for group, recipe in cases:
            if (key := replace(recipe, seed=0)) not in self._seen or group == "mixed":
                self._seen.add(key)
                self._try(group, recipe)

    def _usual(self, start: CaseRecipe) -> tuple[CaseRecipe, CaseRun]:
        """The most telling values on which every output is judged, to go with other changes."""
        for kind, scale in ((NORMAL, 1.0), (NORMAL, 0.25), (LIKE_GIVEN, 1.0), ("positive", 1.0)):
            recipe = replace(start, kind=kind, scale=scale, others=kind)
            attempt = self._try("values", recipe)
            if attempt.status == "ok" and not attempt.is_extreme:
                return recipe, attempt
        return replace(start, kind=LIKE_GIVEN, others=LIKE_GIVEN), attempt

    def _can_vary_state(self, recipe: CaseRecipe) -> bool:
        """A kernel that holds other floats may have packed its weights, and then cannot follow."""
        names, _, has_others = self.bench.stand("followed")
        held = [name for name in self.bench.state if name not in names]
        if has_others and not self.bench.backend.name:
            held += [name for name in names if not self._responds_to(name, recipe)]
            self.space.keep(held)
        if floats := [name for name in held if self.bench.state[name].is_floating_point()]:
            more = " and others" * (len(floats) > 3)
            self.notes.append(
                f"{', '.join(floats[:3])}{more} did not vary: the kernel has no live copy"
            )
        return any(slot.key is None and slot.role.kind == "real" for slot in self.space.slots)

    def _responds_to(self, name: str, recipe: CaseRecipe) -> bool:
        values = state_for(replace(recipe, varies_state=True), self.space)
        if name not in values:
            return True
        arguments, results = self.build(replace(recipe, kind=LIKE_GIVEN)), []
        for state in ({}, {name: values[name]}):
            with self.bench.holding(state):
                results.append(self.bench.bits(arguments))
        return results[0] != results[1]

    def _of_conduct(self, recipe: CaseRecipe) -> None:
        """Before any other values, so that a remembered answer is known for what it is."""
        for test in conduct.TESTS if not self.bench.backend.name else ():
            if test != conduct.BACKWARD and (
                test != conduct.ALONE or self._has_separate_rows(recipe)
            ):
                self._try("conduct", replace(recipe, conduct=test))

    def _has_separate_rows(self, recipe: CaseRecipe) -> bool:
        if not self._batch():
            return False
        arguments = self.build(recipe)
        calls = arguments, self.others(replace(recipe, conduct=conduct.ALONE), arguments)
        whole, alone = (self.space.result(self.space.tensors_in(x)) for x in calls if x)
        if not whole or not alone or not all(x.ndim and len(x) > 1 for x in whole):
            return False
        pairs = [
            (x[:1].detach().double(), y.detach().double())
            for x, y in zip(whole, alone, strict=True)
        ]
        return all(x.shape == y.shape and (x - y).norm() <= x.norm() / 32 for x, y in pairs)

    def _climb_ladder(self, plan: CasePlan, place: int, attempt: CaseRun) -> None:
        """For as long as the next case should fit, even if its work grows with the square."""
        size = plan.usual.sizes[place]
        for recipe in plan.ladder(place):
            growth, trial = recipe.sizes[place] / size, attempt.trial
            largest = largest_tensor(trial.program, streamed=False) if trial else 0
            too_slow = self._forecast(recipe)[0] > _SLOWEST and recipe.sizes[place] > LARGE_SIZES[0]
            too_long = recipe.sizes[place] > self._longest
            if largest * growth**2 > 4 * _LARGEST[self.device] or too_slow or too_long:
                return
            if (found := self._try("sizes", recipe)).trial:
                size, attempt = recipe.sizes[place], found
                if self.device == "cpu" and size > _LONG and found.kernel_seconds > _SQUARE_SECONDS:
                    self._longest = size

    def _follow_near_misses(self, plan: CasePlan) -> None:
        starts = sorted(self._near, key=lambda near: -near[0])[:_STARTS]
        for excess, recipe in starts:
            for _ in range(_STEPS):
                tried = ((self._try("near misses", x), x) for x in plan.neighbours(recipe))
                scores = [(x.excess, y) for x, y in tried if x.trial and not x.is_extreme]
                best = max(scores, key=lambda score: score[0], default=(0.0, recipe))
                if best[0] < 1.1 * excess:
                    break
                excess, recipe = best
        self._near.clear()


def _with_ends(x: Tensor, own: Tensor) -> Tensor:
    """With the first and last elements of `own`, which a cache may take for its key."""
    if not x.is_floating_point() or x.itemsize == 1 or x.layout != torch.strided:
        return x
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    ends = min(x.numel() // 4, 16)
    return torch.where((places < ends) | (places >= x.numel() - ends), own, x)
