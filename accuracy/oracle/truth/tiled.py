"""A program's true values tile by tile, and whole only for those who ask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import Arithmetic
from accuracy.oracle.evaluation.evaluate import Outcome, evaluate
from accuracy.oracle.limits import using
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.room import require_room
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import index_of
from accuracy.oracle.settings import plain_settings
from accuracy.oracle.tiles.slicing import count, largest_tensor
from accuracy.oracle.tiles.tiling import Tile, Tiling, with_float64
from accuracy.oracle.truth.draft import zeros
from accuracy.oracle.truth.result import Precise
from accuracy.oracle.truth.settling import by_rules, is_too_deep
from accuracy.oracle.truth.solver import Output, Solver
from accuracy.words import WEAKEST_FIRST

#: Up to this many elements, an elementwise or a deep program is quicker to settle in one go.
_AT_ONCE, _BYTES_AT_ONCE = 2**24, 64
#: Each tile gets its share of the effort, but no less than this.
_LEAST_SHARE = 0.01


class Truth:
    """`measured` holds the outputs that will be scored: where all are far off, a wider radius
    will do. Another oracle's results can be `given`, to be cut into the same tiles."""

    def __init__(
        self,
        tiling: Tiling,
        measured: Sequence[Sequence[Tensor]] = (),
        *,
        use_mpmath: bool = False,
        escalate: bool = False,
        given: list[Precise] | None = None,
    ) -> None:
        program = tiling.program
        self.tiling, self.measured, self.escalate = tiling, measured, escalate
        self.solver = Solver(program, use_mpmath, device=tiling.device)
        self.deep = not (use_mpmath or escalate) and is_too_deep(program, tiling.limits)
        products = sum(has_trait(step, Trait.PRODUCT) for step in program.steps)
        #: A lone product's cheapest bound nearly always resolves the errors that are measured.
        self.coarse = bool(measured) and products == 1
        self.coarse &= not (tiling.kept or use_mpmath or escalate)
        self._whole = given
        self._kept: dict[type, tuple[Math, dict[Ref, Outcome]]] = {}
        #: For each tile that has been settled, its results without their tensors.
        self._seen: dict[Tile, list[tuple[str, str, bool]]] = {}
        if given is None and (tiling.is_whole or self._fits_at_once()):
            with plain_settings():
                self._whole = by_rules(self.solver, measured, deep=self.deep, escalate=escalate)

    def _fits_at_once(self) -> bool:
        tiling = self.tiling
        if not (self.deep or tiling.program.is_elementwise):
            return False
        size = largest_tensor(tiling.program, streamed=False)
        fits = size * _BYTES_AT_ONCE <= tiling.limits.room(tiling.device)
        return fits and (self.deep or size <= _AT_ONCE)

    def of(self, tile: Tile) -> list[Precise]:
        if self._whole is not None:
            return [part_of(self._whole[place], tile) for place in tile.places]
        assert tile.box is not None
        program, limits = self.tiling.program, self.tiling.limits
        share = count(tile.box) / max(program.outputs[tile.places[0]].shape.numel(), 1)
        solver = replace(self.solver, program=self.tiling.program_of(tile), run=self._run)
        measured = [[tile.of(outputs[i]) for i in tile.places] for outputs in self.measured]
        with (
            plain_settings(),
            using(replace(limits, effort=limits.effort * max(share, _LEAST_SHARE))),
        ):
            found = by_rules(
                solver,
                measured,
                deep=self.deep,
                escalate=self.escalate,
                part=True,
                coarse=self.coarse,
            )
        self._seen[tile] = [(x.status, x.reason, x.tied) for x in found]
        return found

    def _run(self, program: Program, arithmetic: Arithmetic[Any]) -> list[Outcome]:
        """One `Math` serves all tiles, since the kept values belong to it."""
        if type(arithmetic) not in self._kept:
            math = Math(arithmetic)
            kept = self.tiling.evaluate_kept(lambda part, given: evaluate(part, math, given=given))
            self._kept[type(arithmetic)] = math, kept
        math, kept = self._kept[type(arithmetic)]
        math.arithmetic = arithmetic
        return evaluate(program, math, given=kept)

    def release(self) -> None:
        """Drop what the tiles share. It is computed again if it is needed."""
        self._kept.clear()

    def whole(self) -> list[Precise]:
        if self._whole is None:
            self._whole = self._assembled()
            self.release()
        return self._whole

    def postponed(self) -> list[Precise]:
        """Like `whole`, but once every tile has been seen, the tensors wait until they are read."""
        program = self.tiling.program
        unseen = any(tile not in self._seen for tile in self.tiling.tiles)
        if self._whole is not None or unseen or program.borrowed:  # those may change meanwhile
            return self.whole()
        return [_Postponed(self, place) for place in range(len(program.outputs))]

    def facts(self, place: int) -> dict[str, Any]:
        facts = (
            x[tile.places.index(place)] for tile, x in self._seen.items() if place in tile.places
        )
        statuses, reasons, ties = zip(*facts, strict=True)
        status = min(statuses, key=WEAKEST_FIRST.index)
        return {
            "status": status,
            "reason": reasons[statuses.index(status)],
            "dtype": self.tiling.program.outputs[place].dtype,
            "tied": any(ties),
            "_source": None if self.deep else Output(self.solver, place),
        }

    def _assembled(self) -> list[Precise]:
        refs = self.tiling.program.outputs
        homes = [with_float64(ref.device) for ref in refs]
        require_room(sum(16 * ref.shape.numel() for ref in refs), homes[0], "the precise result")
        tensors: list[dict[str, Any]] = [{} for _ in refs]
        for tile in self.tiling.in_turn("true values"):
            for place, found in zip(tile.places, self.of(tile), strict=True):
                for name in ("value", "residual", "radius"):
                    part = getattr(found, name)
                    blank = zeros(refs[place].shape, homes[place], part.dtype)
                    joined = tensors[place].setdefault(name, blank)
                    if name == "value" or any(part.stride()) or part.numel() == 1:
                        joined = tensors[place][name] = (
                            joined if any(joined.stride()) else joined.clone()
                        )
                        tile.of(joined).copy_(part)
        return [Precise(**found, **self.facts(place)) for place, found in enumerate(tensors)]


def part_of(whole: Precise, tile: Tile) -> Precise:
    if tile.box is None:
        return whole
    value, residual, radius = map(tile.of, (whole.value, whole.residual, whole.radius))
    return replace(whole, value=value, residual=residual, radius=radius, _source=None)


class _Postponed(Precise):
    """Computes its tensors when one is first read."""

    _truth: Truth
    _place: int

    def __init__(self, truth: Truth, place: int) -> None:
        vars(self).update(truth.facts(place), _truth=truth, _place=place)

    value = property(lambda self: self._truth.whole()[self._place].value)
    residual = property(lambda self: self._truth.whole()[self._place].residual)
    radius = property(lambda self: self._truth.whole()[self._place].radius)
    shape = property(lambda self: self._truth.tiling.program.outputs[self._place].shape)

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], Precise]]:
        for tile in self._truth.tiling.tiles:
            if tile.box is not None and self._place in tile.places:
                yield index_of(tile.box), self._truth.of(tile)[tile.places.index(self._place)]
        self._truth.release()

    def __reduce__(self) -> Any:
        return Precise, tuple(getattr(self, field.name) for field in fields(self)[:-1])
