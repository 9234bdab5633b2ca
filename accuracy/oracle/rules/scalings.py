"""How the scales of `torch._scaled_mm` and its relatives are laid out.

Each factor is taken as rows of terms, so the right one is transposed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: The side of a tile of scales, and the rows that are swizzled together.
TILE = 128
#: For each of torch's `ScalingType`s, the rows and the terms that share a scale. 0 is all.
_RECIPES = {0: (0, 0), 1: (1, 0), 2: (1, 16), 3: (1, 32), 4: (1, TILE), 5: (TILE, TILE)}
_TERMS_BY_DTYPE = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}


@dataclass(frozen=True)
class Scaling:
    """The rows and the terms that share each entry of a tensor of scales. 0 is all of them."""

    rows: int
    terms: int
    #: Its first dimension runs along the terms.
    transposed: bool = False
    #: It is padded to tiles of 128 rows by 4 blocks, and each tile is stored as 32 × 4 × 4.
    swizzled: bool = False

    def table(self, scales: Tensor, rows: int, terms: int) -> Tensor:
        """A row for each row (or one for all), and a column for each block of terms."""
        blocks = math.ceil(terms / self.terms) if self.terms else 1
        if self.swizzled:
            tiles = scales.reshape(-1, math.ceil(blocks / 4), 32, 4, 4)
            return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :blocks]
        if self.rows <= 1 and not (self.terms and self.transposed):
            return scales.reshape(-1, blocks)
        table = (scales.T if self.transposed else scales)[:, :blocks]
        return table.repeat_interleave(self.rows, 0)[:rows]

    def spread(self, scales: Tensor, rows: int, terms: int) -> Tensor:
        """Scales that broadcast to the factor."""
        table = self.table(scales, rows, terms)
        return table.repeat_interleave(self.terms, 1)[:, :terms] if self.terms else table

    def size(self, rows: int, terms: int) -> int:
        """The entries of a tensor of swizzled scales."""
        return math.ceil(rows / TILE) * TILE * math.ceil(terms / self.terms / 4) * 4


def scalings(arguments: Any, side: str, rows: int) -> list[tuple[Any, Scaling]]:
    """The scales of side "a" or "b", from a call's arguments by name, each with its layout."""
    scales = arguments[f"scale_{side}"]
    if f"recipe_{side}" not in arguments:
        return [(scales, _by_shape(scales, rows, transposed=side == "b"))]
    swizzles = [*arguments[f"swizzle_{side}"], *[0] * len(scales)]
    found = []
    for scale, recipe, swizzle in zip(scales, arguments[f"recipe_{side}"], swizzles, strict=False):
        shared, terms = _RECIPES[recipe]
        found.append((scale, Scaling(shared, terms, shared == TILE, bool(swizzle and terms))))
    return found


def _by_shape(scales: Any, rows: int, transposed: bool) -> Scaling:
    """The first version of the operator names no recipe."""
    if terms := _TERMS_BY_DTYPE.get(scales.dtype):
        return Scaling(1, terms, swizzled=not torch.version.hip)
    if scales.shape.numel() == 1:
        return Scaling(0, 0)
    if len(scales.shape) != 2:
        return Scaling(1, 0)
    own, blocks = scales.shape[::-1] if transposed else scales.shape
    return Scaling(1 if own == rows else TILE, TILE if blocks > 1 else 0, transposed)
