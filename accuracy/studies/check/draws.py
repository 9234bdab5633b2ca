"""A case as a recipe, and the tensors that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from accuracy.floats import format_of
from accuracy.inputs import layouts
from accuracy.inputs.values import POISONS, VALUES, Variant
from accuracy.oracle.recording.checking import same_values
from accuracy.studies.check.space import EVERYWHERE, Bounds, Space, TensorSlot

GIVEN, LIKE_GIVEN, NORMAL, AT_POINTS = "as given", "the given values shuffled", "normal", "switches"
#: Under these kinds of values, integers stay in the example's range.
_AS_THE_EXAMPLE = (GIVEN, LIKE_GIVEN, "positive")


def _masked_start(x: Tensor) -> Tensor | None:
    """As left padding leaves its scores. A running maximum then starts with blocks of -inf."""
    if not x.ndim or (masked := VALUES["all -inf"](x)) is None:
        return None
    masked[..., x.shape[-1] * 3 // 4 :] = x[..., x.shape[-1] * 3 // 4 :]
    return masked


EXTREMES: dict[str, Variant] = {
    "rows that start with -inf": _masked_start,
    **POISONS,
    **{x: VALUES[x] for x in ("all -inf", "largest", "largest of both signs", "subnormals")},
}


@dataclass(frozen=True)
class CaseRecipe:
    #: One for each of the space's dimensions.
    sizes: tuple[int, ...]
    kind: str = GIVEN
    scale: float = 1.0
    offset: float = 0.0
    #: The one input that gets these values or this layout, and what the others then get.
    only: str = ""
    others: str = NORMAL
    #: For `AT_POINTS`.
    points: tuple[float, ...] = field(default=(), repr=False)
    layout: str = ""
    #: A name in `EXTREMES`.
    extreme: str = ""
    #: A name in `conduct.TESTS`.
    conduct: str = ""
    varies_state: bool = False
    gradients: bool = False
    seed: int = 0

    def describe(self, space: Space, usual: Sequence[int]) -> str:
        values = self.kind if self.kind in (GIVEN, LIKE_GIVEN) else f"{self.kind} values"
        if self.kind == AT_POINTS:
            values = f"values at and beside ±{', ±'.join(f'{x:.4g}' for x in self.points[:4])}"
        values += f" times {self.scale:.3g}" * (self.scale != 1)
        values += f" around {self.offset:.3g}" * (self.offset != 0)
        where = f" in {self.only}" * bool(self.only)
        changes = zip(space.dimensions, self.sizes, usual, strict=True)
        negated = [
            slot.name
            for slot in space.inputs
            if slot.role.kind == "number"
            and range_of(slot, None, self.kind)[0] < 0 <= slot.given.min()
        ]
        parts = [
            self.conduct,
            self.extreme and self.extreme + where,
            self.layout and self.layout + where,
            *(f"{dimension.name} = {size}" for dimension, size, old in changes if size != old),
            values + where * (not self.layout and not self.extreme),
            f"negative integers in {' and '.join(negated)}" * bool(negated),
            "other parameters" * self.varies_state,
        ]
        return ", ".join(filter(None, parts))


class _Dice:
    def __init__(self, shape: Sequence[int], seed: int) -> None:
        self.shape, self.generator = tuple(shape), torch.Generator().manual_seed(seed)

    def _draw(self, kind: Callable[..., Tensor], shape: Sequence[int] | None) -> Tensor:
        shape = self.shape if shape is None else shape
        return kind(tuple(shape), generator=self.generator, dtype=torch.float64, device="cpu")

    def normal(self, shape: Sequence[int] | None = None) -> Tensor:
        return self._draw(torch.randn, shape)

    def uniform(self, shape: Sequence[int] | None = None) -> Tensor:
        return self._draw(torch.rand, shape)

    def chance(self, share: float, shape: Sequence[int] | None = None) -> Tensor:
        return self.uniform(shape) < share

    def among(self, values: Tensor) -> Tensor:
        return values[(self.uniform() * len(values)).long()]

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape of one value for each row."""
        return (*self.shape[:-1], 1) if len(self.shape) > 1 else self.shape

    def slope(self) -> Tensor:
        """From −1 to 1 through each of the last two dimensions."""
        ramps = [
            torch.linspace(-1, 1, n, dtype=torch.float64, device="cpu") for n in self.shape[-2:]
        ]
        return ramps[0][:, None] + ramps[1] if len(ramps) == 2 else sum(ramps, torch.zeros(()))


def _zeros(dice: _Dice) -> Tensor:
    return dice.normal() * dice.chance(0.5) * dice.chance(0.75, dice.rows)


KINDS: dict[str, Callable[[_Dice], Tensor]] = {
    NORMAL: lambda dice: dice.normal(),
    "negative": lambda dice: -dice.normal().abs() - 0.5,
    "positive": lambda dice: dice.uniform() + 0.5,
    "tied": lambda dice: (2 * dice.normal()).round() / 2,
    "sparse": _zeros,
    "unlike rows of": lambda dice: dice.normal() * 10 ** (4 * dice.uniform(dice.rows) - 2),
    "unlike columns of": lambda dice: dice.normal() * 10 ** (3 * dice.uniform(dice.shape[-1:]) - 2),
    "shifted rows of": lambda dice: dice.normal() + 100 * dice.normal(dice.rows),
    "outlying": lambda dice: dice.normal() * (1 + 60 * dice.chance(0.02)),
    "scattered": lambda dice: dice.normal().sign() * 10 ** (6 * dice.uniform() - 4),
    "rising": lambda dice: dice.normal() / 4 + 4 * dice.slope(),
    "falling": lambda dice: dice.normal() / 4 - 4 * dice.slope(),
    "constant rows of": lambda dice: dice.normal(dice.rows).expand(dice.shape),
}


def tensors_for(recipe: CaseRecipe, space: Space) -> list[Tensor]:
    """One for each input slot."""
    shapes = space.shapes(recipe.sizes)
    found = space.resized(shapes)
    for place, (slot, given) in enumerate(zip(space.inputs, found, strict=True)):
        chosen = recipe.only in ("", slot.name)
        is_plain = not chosen and not (recipe.layout or recipe.extreme)
        own = CaseRecipe((), recipe.others) if is_plain else recipe
        # Equal seeds give the inputs equal values, where a comparison of them has its ties.
        seed = recipe.seed * 1009 + place * (recipe.kind != "tied" or recipe.seed % 3 > 0)
        x = _drawn(own, slot, given, _Dice(given.shape, seed), space.limit_of(slot, shapes))
        found[place] = laid_out(recipe, slot, x)
        if recipe.extreme and chosen and slot.role.kind == "real":
            found[place] = x if (changed := EXTREMES[recipe.extreme](x)) is None else changed
    return found


def laid_out(recipe: CaseRecipe, slot: TensorSlot, x: Tensor) -> Tensor:
    chosen = recipe.layout and recipe.only in ("", slot.name)
    changed = layouts.LAYOUTS[recipe.layout](x) if chosen else None
    # An expanded tensor has other values, which need not be valid ones.
    is_delicate = slot.role.kind == "fixed" or slot.role.habit == "definite"
    return x if changed is None or (is_delicate and not same_values(x, changed)) else changed


def state_for(recipe: CaseRecipe, space: Space) -> dict[str, Tensor]:
    """Each parameter keeps its size. One that starts out constant is spread out."""
    found = {}
    for place, slot in enumerate(space.slots if recipe.varies_state else ()):
        if slot.key is None and slot.role.kind == "real" and not slot.given.is_complex():
            given = slot.given.detach().cpu().double()
            spread = float(given.std(correction=0)) or max(float(given.abs().max()), 1.0)
            values = given + _Dice(given.shape, recipe.seed * 1009 + place).normal() * spread
            found[slot.name] = _stored(_within(values, slot.bounds), slot.given)
    return found


def _drawn(
    recipe: CaseRecipe, slot: TensorSlot, given: Tensor, dice: _Dice, limit: int | None
) -> Tensor:
    if recipe.kind == GIVEN or slot.role.kind == "fixed":
        return given
    if slot.role.kind == "mask":
        return _mask(given, dice)
    if slot.role.kind != "real":
        return layouts.like(_integers(recipe, slot, dice, limit).to(given), given)
    if given.is_complex():
        parts = (_reals(recipe, part, dice) for part in (given.real, given.imag))
        return layouts.like(torch.complex(*parts).to(given), given)
    values = _within(_reals(recipe, given, dice), slot.bounds)
    if slot.role.habit == "repeated halves" and values.shape[-1] % 2 == 0:
        values = values.chunk(2, -1)[0].tile(2)
    elif slot.role.habit == "definite" and values.shape[-1] == values.shape[-2]:
        size = values.square().mean().sqrt() + 2**-20
        values = values @ values.mT / (size * values.shape[-1]) + size * torch.eye(values.shape[-1])
    elif slot.role.habit.endswith("probabilities"):
        values = values.clamp(-8, 8).log_softmax(-1)
        values = values if slot.role.habit.startswith("log") else values.exp()
    return _stored(values, given)


def _reals(recipe: CaseRecipe, given: Tensor, dice: _Dice) -> Tensor:
    if recipe.kind == LIKE_GIVEN:
        values = dice.among(given.detach().flatten()[: 2**20].cpu().double())
    elif recipe.kind == AT_POINTS:
        points, step = (
            torch.tensor(recipe.points, dtype=torch.float64),
            format_of(given.dtype).epsilon,
        )
        factors = torch.tensor(
            [1, 1, 1 + step, 1 - step, 1.01, 0.99, 1.2, 0.8], dtype=torch.float64
        )
        values = dice.among(points) * dice.among(factors) * dice.normal().sign()
    else:
        values = KINDS[recipe.kind](dice)
    return values * recipe.scale + recipe.offset


def _within(values: Tensor, bounds: Bounds) -> Tensor:
    """Mirrored into the range. Clamping would heap them on its ends, which are often poles."""
    low, high = bounds
    if math.isinf(high):
        return values if math.isinf(low) else low + (values - low).abs()
    if math.isinf(low) or low == high:
        return (high - (values - high).abs()).clamp(min=low)
    width = high - low
    return high - ((values - low) % (2 * width) - width).abs()


def _stored(values: Tensor, like: Tensor) -> Tensor:
    largest = format_of(like.dtype).largest
    return layouts.like(values.clamp(-largest, largest).to(like), like)


def _mask(given: Tensor, dice: _Dice) -> Tensor:
    """Scattered, or a run at one end of each row. No row is all one value."""
    if given.numel() < 2:
        return given
    if (length := given.shape[-1]) == 1:
        return _mask(given[..., 0], _Dice(given.shape[:-1], dice.generator.initial_seed()))[
            ..., None
        ]
    places = torch.arange(length, device="cpu")
    cuts = 1 + (dice.uniform((*given.shape[:-1], 1)) * (length - 1)).long()
    style = int(3 * dice.uniform(()))
    pattern = (places < cuts) ^ (style == 1)
    if style == 2:
        pattern = (dice.chance(0.5) | (places == cuts)) & (places != cuts - 1)
    values = given.detach().cpu().double()
    low, high = (values.amin(), values.amax()) if given.is_floating_point() else (0, 1)
    return layouts.like(torch.where(pattern, high, low).to(given), given)


def range_of(slot: TensorSlot, limit: int | None, kind: str = NORMAL) -> tuple[int, int]:
    """The least and the greatest of an integer input's values, other than its special ones."""
    role, (least, most) = slot.role, slot.bounds
    low, high = map(int, slot.given.long().aminmax())
    if limit is not None:
        low, high = (0, limit - 1) if role.is_index else (min(low, 1), limit)
    if role.kind == "number" and slot.bounds == EVERYWHERE and kind not in _AS_THE_EXAMPLE:
        low = max(min(low, -high), torch.iinfo(slot.given.dtype).min)
        high = -1 if kind == "negative" and low < 0 else high
    if math.isfinite(least):
        low = max(math.ceil(least), low) if role.is_index else math.ceil(least)
    if math.isfinite(most):
        high = min(math.floor(most), high) if role.is_index else math.floor(most)
    return low, high


def _integers(recipe: CaseRecipe, slot: TensorSlot, dice: _Dice, limit: int | None) -> Tensor:
    """Across their range, few and so repeated, or all different. With ends and special values."""
    role, (low, high) = slot.role, range_of(slot, limit, recipe.kind)
    specials = [x for x in role.specials if slot.bounds[0] <= x <= slot.bounds[1]]
    values = (low + dice.uniform() * float(high - low + 1)).floor().long().clamp(low, high)
    if dice.chance(0.4, ()):
        values = dice.among(values.flatten()[:3])
    values = dice.among(torch.tensor([low, high])).where(dice.chance(0.15), values)
    # If the example has no index twice in a row, it may be a store's, where a repeat is undefined.
    is_distinct = role.is_index and low <= high and slot.given.ndim > 0
    if is_distinct and slot.given.sort().values.diff().all() and dice.chance(0.6, ()):
        order = dice.uniform([high - low + 1]).argsort()
        values = low + order[torch.arange(values.numel(), device="cpu") % len(order)]
        values = values.view(dice.shape)
    if role.kind != "number" and low < 0 < high and slot.given.all():  # it may be a divisor
        values = values.where(values != 0, high)
    specials = [x for x in specials if not 0 <= x < (role.limit or 0) or x <= high]
    if specials and values.numel() > 1:
        special = dice.chance(0.3)
        special.view(-1)[0] = False  # a mean over nothing is NaN
        values = dice.among(torch.tensor(specials)).where(special, values)
    return values
