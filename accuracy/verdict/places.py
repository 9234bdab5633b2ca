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
#: Values of more deviations than this are no noise, unless they are under this share of the most
#: that a cancellation leaves, as a float32 residual is.
_NOISE, _DUST = 2.0, 2.0**-10
#: A part of a row is lost if its errors reach this share of its own values.
_GONE = 3 / 4
#: Among many rows a few cancel by chance, as attention's gradient does for a query with two keys.
#: Up to this share of them are noise, if their errors are faint beside the other rows' values.
_FEW, _FAINT = 1 / 16, 1 / 32


class FailedElements:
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

    def marked(self, tile: Tile, values: Tensor) -> Tensor:
        """A tile's values, with inf at the elements that fail."""
        if self.mask is None:
            return values
        return values.masked_fill(tile.of(self.mask).to(values.device), math.inf)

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


class LooseRows:
    """The rows whose budget would accept zeros, so that it cannot vouch for any large error.

    With `heads`, a part of a row counts too, since attention's heads are laid side by side.
    """

    def __init__(self, shape: torch.Size, device: torch.device, heads: bool) -> None:
        longer = [dim for dim in range(len(shape)) if shape[dim:].numel() >= _ROW]
        self.leading = shape[: max(longer, default=0)]
        self.heads = heads and len(self.leading) == len(shape) - 1
        #: For each row, the largest of its values over their deviations, its errors, its values,
        #: and the share of a head's values that such a budget let be lost.
        self.largest = torch.zeros(4, *self.leading, dtype=torch.float64, device=device)

    def add(
        self,
        tile: Tile,
        signal: Tensor,
        measure: Callable[[], tuple[Tensor, Tensor]],
        noise: Callable[[Tensor], float],
    ) -> None:
        """`measure` gives the sizes of the true values and of the errors, and `noise` the size up
        to which the elements of a mask are their operands' noise."""
        count = len(self.leading)
        rows = Tile(tile.places, tile.box and tile.box[:count])
        signals, errors, sizes, lost = map(rows.of, self.largest)
        ratios, signal = signal, self._by_head(signal)
        signals.copy_(signals.maximum(signal.amax(-1)))
        if signal.amin() > ELEMENT_LIMIT:
            return
        size, error = measure()
        off, most = self._by_head(error), self._by_head(size)
        row_off, row_most = off.amax(-1), most.amax(-1)
        blind = (signal <= ELEMENT_LIMIT) & (off > row_most[..., None] * _CLOSE)
        gone = (off / most).nan_to_num_(0, 0).mul_(blind & (off > most * _GONE)).amax(-1)
        far = ((signal.amax(-1) <= ELEMENT_LIMIT) & blind.any(-1) | (gone > 0)) & (row_most > 0)
        if far.any():
            mask = far.reshape(far.shape + (1,) * (size.ndim - 1 - count)).expand(size.shape[:-1])
            limit = (
                noise(mask) * torch.where(self._stands_out(ratios, row_most), _DUST, 1.0).double()
            )
            counts = ~far | ((most * blind).amax(-1) > limit)
            row_off, gone = row_off * counts, gone * counts
        for total, found in ((errors, row_off), (sizes, row_most), (lost, gone)):
            total.copy_(total.maximum(found))

    def _stands_out(self, signal: Tensor, most: Tensor) -> Tensor:
        """The rows that rise above their noise. A few sums, or a row that is far smaller than
        others, may be near it by chance."""
        signal = signal.flatten(len(self.leading))
        clear = (signal > _NOISE).double().mean(-1) > 1 / 4
        return clear & (most > most.amax() / 4) & (signal.shape[-1] >= _ROW)

    def _by_head(self, x: Tensor) -> Tensor:
        """The largest value in each stretch of a row. The last takes what is left over."""
        x = x.flatten(len(self.leading))
        whole = x.shape[-1] // _ROW * _ROW
        if not self.heads or whole <= _ROW:
            return x.amax(-1, keepdim=True)
        largest = x[..., :whole].unflatten(-1, (-1, _ROW)).amax(-1)
        largest[..., -1] = x[..., whole - _ROW :].amax(-1)
        return largest

    def unjudged(self) -> str:
        """Words for the rows that are far off within such a budget, if there are any."""
        signals, errors, sizes, lost = self.largest
        blind = (signals <= ELEMENT_LIMIT) & (errors > sizes * _CLOSE) & (sizes > 0)
        far = blind | (lost > 0)
        if far.count_nonzero() <= _FEW * far.numel():
            far &= errors > sizes.max() * _FAINT
        if not far.any():
            return ""
        share = float((errors / sizes).where(blind, lost)[far].max())
        size = (
            f"errors reach {share:.0%} of the values" if share < 100 else "errors dwarf the values"
        )
        if not self.leading:
            return size
        first = ", ".join(map(str, far.nonzero()[0].tolist()))
        return f"in {int(far.sum())} of {math.prod(self.leading)} rows, first [{first}], {size}"
