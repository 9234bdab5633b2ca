"""Refusing an operator whose result would not fit in memory, before the memory runs out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.internals import OpOverload
from accuracy.oracle import room
from accuracy.oracle.program import collect, substitute
from accuracy.oracle.rules.table import aten, existing

# fn's own result, a replay's and a backend's are held at the same time.
_COPIES = 3
_WIDEST = torch.complex128.itemsize
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
# The other operators whose result can be far larger than all their operands. Working out a shape
# can load torch's compiler, which takes seconds, so the rest are checked once they have run.
_GROWING = {
    *existing(
        aten,
        *"""
        empty empty_strided zeros ones full rand randn randint eye arange linspace new_empty
        new_zeros new_ones new_full empty_like zeros_like ones_like full_like _to_copy repeat cat
        stack constant_pad_nd diag_embed block_diag addr index index_select gather embedding
        convolution im2col _cdist_forward _pdist_forward _euclidean_dist _scaled_mm _int_mm
        upsample_nearest2d upsample_nearest3d upsample_bilinear2d upsample_bicubic2d
        upsample_trilinear3d
        """.split(),
    )
}


def check_before(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    packet = op.overloadpacket
    if not (torch.Tag.pointwise in op.tags or packet in _PRODUCTS or packet in _GROWING):
        return
    tensors = collect((args, kwargs), Tensor)
    if internals.schema(op).is_mutable or not all(map(internals.has_plain_memory, tensors)):
        return
    most = _most_elements(op, args, tensors) * _WIDEST
    if most <= room.SMALL:
        return
    home = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    device = torch.device(kwargs.get("device") or home)
    if device.type != "meta" and most > room.free_memory(device):
        _require(op, _without_data(op, args, kwargs), _COPIES, device)


def check_after(op: OpOverload, made: Sequence[Tensor]) -> None:
    """`made` are the results that took new memory."""
    if made:
        _require(op, made, _COPIES - 1, made[0].device)


def _require(op: OpOverload, results: Sequence[Tensor], copies: int, device: torch.device) -> None:
    if (need := copies * sum(x.nbytes for x in results)) > room.SMALL:
        shape = tuple(max(results, key=lambda x: x.nbytes).shape)
        more = "" if copies == _COPIES else " more"
        work = f"holding {copies}{more} copies of the {shape} result of {op.overloadpacket}"
        room.require_room(need, device, work)


def _most_elements(op: OpOverload, args: Sequence[Any], tensors: list[Tensor]) -> int:
    if torch.Tag.pointwise in op.tags:
        columns = zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
        return math.prod(map(max, columns))
    if op.overloadpacket in _PRODUCTS:
        return tensors[-2].shape[:-1].numel() * tensors[-1].shape[-1:].numel()
    numbers = [abs(x) for x in collect(args, int | float) if 1 < abs(x) < math.inf]
    sizes = [max(x.numel(), 1) for x in tensors]
    if op.overloadpacket in (aten.cat, aten.stack):
        return sum(sizes)
    # An outer product, repeated by every number. One operand may also meet itself, as in `eye`.
    most = math.prod(sizes) * math.prod(map(int, numbers))
    return (
        most**2 if op.overloadpacket in (aten.eye, aten.diag_embed, aten._pdist_forward) else most
    )


def _without_data(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The results as meta tensors; none if their shapes depend on values."""
    args, kwargs = substitute(
        (args, dict(kwargs)), Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")
    )
    if any(parameter.name == "device" for parameter in internals.schema(op).arguments):
        kwargs = {**kwargs, "device": torch.device("meta")}
    try:
        return collect(op(*args, **kwargs), Tensor)
    except Exception:  # the real call will say what is wrong, if anything is
        return []
