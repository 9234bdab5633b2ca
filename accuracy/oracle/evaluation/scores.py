"""Attention's scores in float64, a block at a time, for the arithmetics that fuse it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.oracle.limits import current_limits


@dataclass(frozen=True)
class QueryBlock:
    """Some queries of some heads, and the keys that they can see."""

    heads: slice
    rows: slice
    keys: int

    def queries(self, x: Tensor) -> Tensor:
        return x[self.heads, self.rows]

    def seen(self, x: Tensor) -> Tensor:
        return x[self.heads, : self.keys]


class AttentionScores:
    """Batches and heads are flattened into one dimension. Query i sees keys up to i + `diagonal`.

    `mask` is added to the scores or, if it is boolean, says which count.
    """

    def __init__(self, *operands: Tensor, mask: Tensor | None, diagonal: int | None) -> None:
        shapes = [x.shape[:-2] for x in (*operands, mask) if x is not None]
        self.batch, self.device = torch.broadcast_shapes(*shapes), operands[0].device
        self.queries, self.keys = (x.shape[-2] for x in operands[:2])
        self.mask, self.diagonal = mask, diagonal

    def flat(self, x: Tensor) -> Tensor:
        return x.expand(*self.batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:])

    def unflat(self, x: Tensor) -> Tensor:
        return x.reshape(*self.batch, *x.shape[1:])

    def __iter__(self) -> Iterator[QueryBlock]:
        """Queries that see no key are in no block."""
        size = current_limits().tile(self.device) * (2 if self.device.type == "cuda" else 1)
        height = min(max(size // self.keys, 1), self.queries)
        if self.diagonal is not None:  # short blocks skip more of what is hidden
            height = min(height, max(self.queries // 8, 64))
        count = max(size // (height * self.keys), 1)
        for head in range(0, self.batch.numel(), count):
            for row in range(0, self.queries, height):
                stop = min(row + height, self.queries)
                keys = self.keys if self.diagonal is None else min(stop + self.diagonal, self.keys)
                if keys > 0:
                    yield QueryBlock(slice(head, head + count), slice(row, stop), keys)

    def part(self, block: QueryBlock, x: Tensor) -> Tensor:
        """A block of a tensor that broadcasts to the scores."""
        x = x.expand(*self.batch, self.queries, self.keys)[..., block.rows, : block.keys]
        heads = torch.arange(self.batch.numel(), device=x.device)[block.heads]
        return x[torch.unravel_index(heads, self.batch)] if self.batch else x[None]

    def weights(self, block: QueryBlock, scores: Tensor) -> tuple[Tensor, Tensor]:
        """In place: exp(score − peak), masked, and each row's peak (0 if all are hidden)."""
        if self.mask is not None:
            mask = self.part(block, self.mask)
            scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
        if self.diagonal is not None:
            first = block.rows.start + self.diagonal
            edge = scores[..., max(first, 0) :]
            hidden = torch.ones(edge.shape[1:], dtype=torch.bool, device=self.device)
            edge.masked_fill_(hidden.triu_(min(first, 0) + 1), -math.inf)
        peak = scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0.0)
        return scores.sub_(peak).exp_(), peak
