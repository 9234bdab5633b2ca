"""The operators that take functions, spelt out so that the recording sees what those do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from accuracy import internals


def _while_loop(
    goes_on: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any], fixed: Any
) -> tuple[Any, ...]:
    carried = [x.clone() if isinstance(x, Tensor) else x for x in carried]
    while goes_on(*carried, *fixed):
        carried = internals.tree_leaves(body(*carried, *fixed))
    return tuple(carried)


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    with torch.autocast(device, enabled=False):
        return internals.unfused_flex_attention(query, key, value, *others)


SPELT_OUT: dict[str, Callable[..., Any]] = {
    "while_loop": _while_loop,
    "flex_attention": _flex_attention,
}


def doubt(name: str, args: Any) -> str:
    """Why a call has no one meaning, if so."""
    if name != "flex_attention" or _blocks_follow_mask(args[0], args[1], args[4]):
        return ""
    return (
        "the blocks of flex_attention's mask disagree with its mask_mod, and eager reads only "
        "the latter; build it with create_block_mask, for this batch size and number of heads"
    )


def _blocks_follow_mask(query: Tensor, key: Tensor, blocks: Sequence[Any]) -> bool:
    """A kernel skips the blocks that are not listed, and masks nothing in the full ones."""
    from torch.nn.attention.flex_attention import create_mask

    counts, places, full_counts, full_places = blocks[2:6]
    height, width, mask_mod = blocks[-3:]
    rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    across = max(places.shape[-1], -(-len(columns) // width))

    def listed(counts: Tensor, places: Tensor) -> Tensor:
        used = torch.arange(places.shape[-1], device=places.device) < counts[..., None]
        marks = one_hot(torch.where(used, places, across).long(), across + 1).any(-2)
        return marks[..., rows // height, :][..., columns // width]

    batch, heads = query.shape[:2]
    mask = create_mask(mask_mod, batch, heads, len(rows), len(columns), query.device)
    seen = mask & listed(counts, places)
    if full_counts is not None:
        seen = seen | listed(full_counts, full_places)
    return bool((seen == mask).all())
