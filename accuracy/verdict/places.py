"""Where in an output the failures lie, gathered tile by tile."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from accuracy.oracle.tiles.tiling import Tile
from accuracy.verdict.evidence import ELEMENT_LIMIT

#: A smaller output is taken in at a glance, and needs no words on where it fails.
_LARGE = 2**14
#: A row is the last dimension, or as many of the last as hold this many elements.
_ROW = 16
#: Where the budget would pass zeros, only errors under this share of a row's values pass.
_CLOSE = 1 / 16


class Failures:
    """The elements that fail one test."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape, self.count = shape, 0
        self.mask: Tensor | None = None
        #: The largest size that was seen, failing or not, and the first element that has it.
        self.worst, self.index = -1.0, (0,) * len(shape)

    def add(self, tile: Tile, size: Tensor, limit: float) -> None:
        """Elements fail whose `size` is over the limit."""
        largest = float(size.amax()) if size.numel() else -1.0
        if largest >= max(self.worst, 0):
            local = np.unravel_index(int(size.argmax()), size.shape)
            index = tile.position([int(at) for at in local])
            if largest > self.worst or index < self.index:
                self.worst, self.index = largest, index
        if largest > limit:
            if self.mask is None:
                self.mask = torch.zeros(self.shape, dtype=torch.bool, device=size.device)
            self.count += int(tile.of(self.mask).copy_(size > limit).count_nonzero())

    def where(self) -> str:
        """Words that follow the count of them, if they gather in a part of a large output."""
        if self.mask is None or self.shape.numel() < _LARGE or self.count < 2:
            return ""
        spans, share, sparse = [], 1.0, ""
        for dim, size in enumerate(self.shape):
            others = [other for other in range(len(self.shape)) if other != dim]
            hit = (self.mask.any(others) if others else self.mask).nonzero()[:, 0]
            first, stop = int(hit[0]), int(hit[-1]) + 1
            spans.append(
                ":"
                if stop - first == size
                else f"{first}:{stop}"
                if stop > first + 1
                else str(first)
            )
            share *= (stop - first) / size
            if 8 * len(hit) <= min(self.count, 4 * (stop - first)):
                sparse = f"; they lie at {len(hit)} of the {size} indices of dimension {dim}"
        return f"; they all lie in [{', '.join(spans)}]" if share <= 0.5 else sparse


class Rows:
    """The rows whose budget would accept zeros, so that it cannot vouch for any large error."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        longer = [dim for dim in range(len(shape)) if shape[dim:].numel() >= _ROW]
        self.leading = shape[: max(longer, default=0)]
        #: For each row, the largest of its values over their deviations, its errors and its values.
        self.largest = torch.zeros(3, *self.leading, dtype=torch.float64, device=device)

    def add(
        self,
        tile: Tile,
        signal: Tensor,
        size: Tensor,
        error: Callable[[], Tensor],
        cancels: Callable[[Tensor], bool],
    ) -> None:
        """`cancels` says whether the elements of a mask are only their operands' noise."""
        count = len(self.leading)
        rows = Tile(tile.places, tile.box and tile.box[:count])
        signals, errors, sizes = map(rows.of, self.largest)
        signal = signal.flatten(count).amax(-1)
        signals.copy_(signals.maximum(signal))
        if signal.amin() > ELEMENT_LIMIT:
            return
        off, most = (x.flatten(count).amax(-1) for x in (error(), size))
        far = (signal <= ELEMENT_LIMIT) & (off > most * _CLOSE) & (most > 0)
        if far.any():
            mask = far.reshape(*far.shape, *[1] * (size.ndim - 1 - count)).expand(size.shape[:-1])
            off = off * ~far if cancels(mask) else off
        errors.copy_(errors.maximum(off)), sizes.copy_(sizes.maximum(most))

    def unjudged(self) -> str:
        """Words for the rows that are far off within such a budget, if there are any."""
        signals, errors, sizes = self.largest
        far = (signals <= ELEMENT_LIMIT) & (errors > sizes * _CLOSE) & (sizes > 0)
        if not far.any():
            return ""
        share = float((errors / sizes)[far].max())
        size = (
            f"errors reach {share:.0%} of the values" if share < 100 else "errors dwarf the values"
        )
        if not self.leading:
            return size
        first = ", ".join(map(str, far.nonzero()[0].tolist()))
        return f"in {int(far.sum())} of {math.prod(self.leading)} rows, first [{first}], {size}"
