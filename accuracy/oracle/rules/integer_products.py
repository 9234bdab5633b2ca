"""Products with int8 and packed int4 matrices."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import Step
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Box, StepPart, in_blocks, labelled
from accuracy.oracle.rules.table import aten, existing, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Discrete, Value

#: torch's kernels interleave the nibbles of at most this many rows of a weight.
_PACKED_ROWS = 64
_INT4_AXES = labelled("self: m _, mat2: n ..., qScaleAndZeros: _ n _ -> m n")


@rule(
    aten._int_mm, traits=Trait.PRODUCT, integers=True, axes=labelled("self: m _, mat2: _ n -> m n")
)
def int_mm(math: Math, a: Any, b: Any) -> Value | Discrete:
    """Sums of int8 products are exact in float64. Those beyond int32 are left unknown."""
    if not (isinstance(a, Discrete) and isinstance(b, Discrete)):
        return math.lift(a) @ b
    total = a.tensor.double() @ b.tensor.double()
    unsure = a.doubt.any(1, keepdim=True) | b.doubt.any(0) | (total.abs() >= 2**31)
    return Discrete(total.long(), unsure if unsure.any() else None)


@rule(
    aten._weight_int8pack_mm,
    traits=Trait.PRODUCT,
    axes=labelled("self: m _, mat2: n _, scales: n -> m n"),
)
def int8_weights(math: Math, x: Value, weight: Value, scales: Value) -> Value:
    return x @ math.stored(weight * scales.unsqueeze(-1)).mT


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.contiguous().view(torch.uint8).flatten()
    return torch.stack([pairs & 15, pairs >> 4], 1).flatten()


@functools.lru_cache(maxsize=2)
def _places(shape: tuple[int, int], inner_tiles: int, device: torch.device) -> Tensor:
    """For each nibble of a packed weight, the flat place of its element.

    The layout depends on the processor, so torch's packer is given each digit of the places.
    """
    places = torch.arange(shape[0] * shape[1], dtype=torch.int32, device=device).view(shape)
    found = torch.zeros_like(places).flatten()
    for shift in range(0, (places.numel() - 1).bit_length(), 4):
        digits = places >> shift & 15
        if device.type == "cpu":
            packed = aten._convert_weight_to_int4pack_for_cpu(digits, inner_tiles)
        else:
            pairs = (digits[:, ::2] << 4 | digits[:, 1::2]).to(torch.uint8)
            packed = aten._convert_weight_to_int4pack(pairs, inner_tiles)
        found |= _nibbles(packed).int() << shift
    return found


def _cut_int4(step: Step, place: int, box: Box) -> StepPart:
    return _INT4_AXES(step, place, in_blocks(box, (1, _PACKED_ROWS), step.outputs[0].shape))


@rule(
    *existing(aten, "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
    traits=Trait.PRODUCT,
    axes=_cut_int4,
)
def int4_weights(math: Math, x: Value, packed: Tensor, group: int, parameters: Value) -> Value:
    """Each weight is (q − 8) · scale + zero, with those of its group."""
    rows, terms = parameters.shape[1], x.shape[1]
    device, nibbles = math.step.outputs[0].device, _nibbles(packed)
    if device.type not in ("cpu", "cuda") or len(nibbles) != rows * terms:
        raise math.no_value("has no rule for this layout of its weight")
    inner_tiles = 1 if device.type == "cpu" else 2 * packed.shape[-1]
    codes = torch.empty_like(nibbles)
    codes[_places((rows, terms), inner_tiles, device).to(codes.device)] = nibbles
    levels = math.lift(codes.view(rows, -1, group).bfloat16() - 8)
    scales, zeros = (parameters[..., k].mT.unsqueeze(-1) for k in (0, 1))
    return x @ math.stored(math.stored(levels * scales) + zeros).reshape(rows, terms).mT
