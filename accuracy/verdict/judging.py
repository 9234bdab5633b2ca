"""The verdicts on several results, from one pass over the tiles of their truth and budget."""

from __future__ import annotations

from collections.abc import Sequence

from accuracy.oracle.tiles.tiling import Tile
from accuracy.oracle.truth.tiled import Truth
from accuracy.verdict.hearing import Hearing


def hear(truth: Truth, results: Sequence[Sequence[Hearing]]) -> None:
    """Show every tile to the hearings, of which each result has one for each output.

    A budget is computed only for errors that are not plainly small. The tiles that went by before
    that was known are shown again.
    """
    for tile in truth.tiling.in_turn("judging"):
        _show(truth, results, tile, first=True)
    for tile in truth.tiling.in_turn("budgeting"):
        if any(result[i].lacks(tile) for result in results for i in tile.places):
            _show(truth, results, tile, first=False)
    truth.release()
    for budget in {hearing.budget for result in results for hearing in result}:
        budget.release()


def _show(truth: Truth, results: Sequence[Sequence[Hearing]], tile: Tile, *, first: bool) -> None:
    precise, budgets = truth.of(tile), {}
    for result in results:
        for number, place in enumerate(tile.places):
            hearing = result[place]
            if first:
                hearing.look(tile, precise[number])
            if hearing.lacks(tile, so_far=first):
                if hearing.budget not in budgets:
                    budgets[hearing.budget] = hearing.budget.of(tile)
                hearing.weigh(tile, precise[number], budgets[hearing.budget], number)
