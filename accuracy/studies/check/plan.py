"""The cases to try, the likeliest to show a fault first."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.causes.emulation import Emulator
from accuracy.errors import AccuracyError
from accuracy.floats import format_of
from accuracy.inputs.layouts import LAYOUTS
from accuracy.oracle.enclosures import functions as f
from accuracy.oracle.enclosures.arithmetic import Decision, Function, Relation
from accuracy.oracle.program import Program
from accuracy.studies.check import conduct
from accuracy.studies.check.draws import AT_POINTS, EXTREMES, NORMAL, CaseRecipe
from accuracy.studies.check.space import Space

#: Either side of the usual block sizes, primes, and multiples for a kernel that takes no others.
SMALL_SIZES = (1, 7, 33, 2, 129, 63, 48, 17, 3, 96, 127, 65, 16, 192)
LARGE_SIZES = (257, 768, 1025, 2048, 4099, 12288, 33001, 70001)
#: Beyond this, a magnitude is near overflow whatever the format.
_LARGEST = 1e6
_MOST_POINTS = 8


class _Switches(Emulator):
    """Notes each number that a tensor is compared with, and how large that tensor is."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[float, float] = {}

    def _note(self, a: Tensor, b: Tensor) -> None:
        for number, tensor in ((a, b), (b, a)):
            if not number.ndim and tensor.numel() > 1 and 0 < number.abs() < _LARGEST:
                size = float(tensor.nan_to_num(0, 0, 0).square().mean().sqrt())
                self.found.setdefault(abs(float(number)), size)

    def apply(self, function: Function, *operands: Tensor) -> Tensor:
        if function in (f.MAXIMUM, f.MINIMUM):
            self._note(*operands)
        return super().apply(function, *operands)

    def compare(self, relation: Relation, a: Tensor, b: Tensor) -> Decision:
        self._note(a, b)
        return super().compare(relation, a, b)


def switches_of(program: Program) -> dict[float, float]:
    """Where `fn`'s steps switch or saturate, each with the size of what it is compared with."""
    emulator = _Switches()
    try:
        for place in range(min(len(program.outputs), 2)):
            emulator.run(program, place, {}, False)
    except (AccuracyError, RuntimeError):  # a hint that cannot be had is no loss
        pass
    return dict(itertools.islice(emulator.found.items(), _MOST_POINTS))


class CasePlan:
    """`usual` is a case that the kernel and eager pass. `most` caps the inputs' elements."""

    def __init__(
        self, space: Space, usual: CaseRecipe, switches: dict[float, float], most: int, seed: int
    ) -> None:
        self.space, self.usual, self.most = space, usual, most
        self.dice, self.seeds = random.Random(seed), itertools.count(usual.seed + 1)
        self.reals = [slot for slot in space.inputs if slot.role.kind == "real"]
        formats = [format_of(slot.given.dtype) for slot in self.reals] or [format_of(torch.float32)]
        self.largest = min(_LARGEST, min(fmt.largest for fmt in formats) / 32)
        self.precision = min(fmt.precision for fmt in formats)
        self.smallest = max(fmt.smallest_normal for fmt in formats) * 16
        self.values = [x for x in self._values(switches) if self.is_in_range(x)]

    def is_in_range(self, recipe: CaseRecipe) -> bool:
        spread = {"unlike rows of": 100, "shifted rows of": 100, "outlying": 50, "scattered": 25}
        size = 4 * recipe.scale * spread.get(recipe.kind, 1) + abs(recipe.offset)
        return self.smallest <= recipe.scale and size <= self.largest

    def _values(self, switches: dict[float, float]) -> Iterator[CaseRecipe]:
        def of(kind: str = NORMAL, scale: float = 1.0, offset: float = 0.0) -> CaseRecipe:
            return replace(self.usual, kind=kind, scale=scale, offset=offset)

        # Half the bits survive the larger offset, and none would survive its square.
        offset = 2.0 ** min(self.precision // 2 + 1, self.precision - 4)
        yield from (of(), of(scale=8), of("negative"), of(scale=100), of(scale=1e-3), of("tied"))
        yield of(offset=offset)
        if switches:
            yield replace(of(AT_POINTS), points=tuple(switches))
        for point, size in switches.items():
            if size and not 1 / 2 < point / size < 2:
                yield from (of(scale=point / size), of(scale=math.sqrt(point / size)))
        yield from (of("sparse"), of("positive"), of("unlike rows of"), of("negative", 100))
        yield from (of(scale=3), of(scale=0.05), of("outlying"), of("rising"), of(scale=30))
        yield from (of("shifted rows of"), of("constant rows of"), of("scattered"), of(scale=400))
        yield from (of(offset=-offset), of(scale=1e-6), of("unlike columns of"), of("tied", 4))
        yield from (of("rising", 25), of("falling", 25), of("positive", 100), of(offset=-8))
        yield from (of(scale=1e4), of("negative", 1e5), of(offset=100), of(scale=1e-10))
        yield from (of(scale=0.01), of(scale=0.3), of("positive", 1e-4), of("positive", 4))

    def _fresh(self, recipes: Iterable[CaseRecipe]) -> Iterator[CaseRecipe]:
        return (replace(recipe, seed=next(self.seeds)) for recipe in recipes)

    def with_size(self, recipe: CaseRecipe, place: int, size: int) -> CaseRecipe:
        """Other dimensions are halved if need be, which keeps the divisors that a kernel wants."""
        sizes = [size if k == place else n for k, n in enumerate(recipe.sizes)]
        return replace(recipe, sizes=fitted(self.space, sizes, self.most, place))

    def _small_sizes(self) -> Iterator[CaseRecipe]:
        places = range(len(self.usual.sizes))[::-1]
        wanted = [(n + 1, n - 1, 2 * n + 3, 3 * n, *SMALL_SIZES) for n in self.usual.sizes]
        negative = replace(self.usual, kind="negative", scale=1.0)
        for turn in range(4 + len(SMALL_SIZES)):
            if turn == 1:  # a kernel over flat memory may have no tail while any size is even
                yield replace(self.usual, sizes=tuple(n | 1 for n in self.usual.sizes))
            for place in places:
                if (size := wanted[place][turn]) not in (0, self.usual.sizes[place]):
                    # Zeros that pad a block pass unseen, unless they would be its largest values.
                    for recipe in [self.usual, negative][: 1 + (turn < 2)]:
                        yield self.with_size(recipe, place, size)

    def _layouts(self) -> Iterator[CaseRecipe]:
        names = [slot.name for slot in self.space.inputs]
        for only in ["", *names * (len(names) > 1)]:
            for layout in list(LAYOUTS)[: 3 if only else None]:
                recipe = replace(self.usual, layout=layout, only=only)
                if layout.endswith("past the end") and self.usual.sizes:  # which a block overruns
                    recipe = self.with_size(recipe, len(recipe.sizes) - 1, recipe.sizes[-1] + 1)
                yield replace(recipe, gradients=False)
                yield from [recipe] * (recipe.gradients and layout == "transposed")

    def _one_input_at_a_time(self) -> Iterator[CaseRecipe]:
        for recipe, slot in itertools.product(
            self.values[1:16], self.reals * (len(self.reals) > 1)
        ):
            yield replace(recipe, only=slot.name)

    def likeliest(self) -> Iterator[tuple[str, CaseRecipe]]:
        groups = {
            "values": itertools.chain(self.values, self._one_input_at_a_time()),
            "sizes": self._small_sizes(),
            "layouts": self._layouts(),
        }
        queues = [zip(itertools.repeat(name), self._fresh(x)) for name, x in groups.items()]
        for cases in itertools.zip_longest(queues[0], queues[1], queues[0], queues[1], queues[2]):
            yield from filter(None, cases)

    def of_conduct(self) -> Iterator[CaseRecipe]:
        """On values that a clamp in place would change, and on a size with a tail to leave out."""
        plain = replace(self.usual, gradients=False)
        yield replace(plain, conduct=conduct.WATCHED, kind=NORMAL, scale=min(100, self.largest / 4))
        yield replace(plain, conduct=conduct.WATCHED)
        if self.usual.gradients:
            yield replace(plain, conduct=conduct.BACKWARD)
        if plain.sizes:
            plain = self.with_size(plain, len(plain.sizes) - 1, plain.sizes[-1] + 1)
        yield replace(plain, conduct=conduct.UNWRITTEN)

    def ladder(self, place: int) -> Iterator[CaseRecipe]:
        """Ever longer. Terms of one sign are what makes a narrow running sum stall."""
        for size in (size for size in LARGE_SIZES if size > self.usual.sizes[place]):
            recipes = self.usual, replace(self.usual, kind="positive", scale=1.0)
            yield from self._fresh(self.with_size(recipe, place, size) for recipe in recipes)

    def extremes(self) -> Iterator[CaseRecipe]:
        plain = replace(self.usual, gradients=False, varies_state=False)
        free = [slot for slot in self.reals if slot.name not in self.space.limited]
        for extreme, slot in itertools.product(EXTREMES, free[:2]):
            only = slot.name * (len(self.reals) > 1)
            yield from self._fresh([replace(plain, extreme=extreme, only=only)])

    def mixed(self) -> Iterator[CaseRecipe]:
        """Values, sizes and layouts together, without end."""
        dice = self.dice
        while True:
            recipe = dice.choice(self.values)
            if dice.random() < 1 / 3 and len(self.reals) > 1:
                recipe = replace(recipe, only=dice.choice(self.reals).name)
            elif dice.random() < 1 / 6:
                recipe = replace(recipe, layout=dice.choice(list(LAYOUTS)))
            for place in range(len(recipe.sizes)):
                if dice.random() < 1 / 2:
                    recipe = self.with_size(recipe, place, dice.choice(SMALL_SIZES))
            yield from self._fresh([recipe])

    def neighbours(self, recipe: CaseRecipe) -> Iterator[CaseRecipe]:
        """Small steps, each of which may raise an error."""
        steps = [replace(recipe, scale=recipe.scale * factor) for factor in (2, 1 / 2)]
        offsets = [2 * recipe.offset] if recipe.offset else [k * recipe.scale for k in (2, -2)]
        steps += [replace(recipe, offset=offset) for offset in offsets]
        steps += [
            self.with_size(recipe, place, size * 2)
            for place, size in enumerate(recipe.sizes)
            if size <= 256
        ]
        return filter(self.is_in_range, steps)


def elements(space: Space, sizes: Sequence[int]) -> int:
    return max(map(math.prod, space.shapes(sizes)), default=0)


def fitted(space: Space, sizes: Sequence[int], most: int, kept: int = -1) -> tuple[int, ...]:
    """The largest sizes but one are halved, until no input has more than `most` elements."""
    sizes = list(sizes)
    while elements(space, sizes) > most:
        free = [k for k, size in enumerate(sizes) if k != kept and size > 3]
        if not free:
            break
        place = max(free, key=sizes.__getitem__)
        sizes[place] -= sizes[place] // 2
    return tuple(sizes)
