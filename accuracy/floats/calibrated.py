"""The integer grids that a quantized backend rounds to, for the budget."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedGrid:
    """One quantized tensor: its float values on the calibration inputs, and the gap between codes.

    `scale` is float64, with no dimensions or, per channel, broadcastable to `values`.
    """

    values: Tensor
    scale: Tensor

    def round(self, value: Tensor) -> Tensor:
        """The nearest point of the grid. The calibration covers the whole range, so none clips."""
        scale = self.scale.to(value.device)
        return (value.double() / scale).round() * scale


@dataclass(frozen=True, eq=False)
class Quantization:
    """Every grid of a quantized program.

    The quantizer works on an exported graph, whose nodes are not the recorded steps. The two
    compute the same tensors, so a tensor's values identify it in both.
    """

    grids: tuple[QuantizedGrid, ...]
    name = "int8_tensor"

    def __repr__(self) -> str:
        return repr(self.name)

    def grid_of(self, value: Tensor) -> QuantizedGrid | None:
        """The coarsest grid that this tensor, or a rearrangement of it, is rounded to."""
        if not value.is_floating_point() or not value.numel():
            return None
        value = value.detach().cpu().double()
        found = [grid for grid in self.grids if _same_tensor(grid, value)]
        return max(found, key=lambda grid: float(grid.scale.max()), default=None)


def _same_tensor(grid: QuantizedGrid, value: Tensor) -> bool:
    known = grid.values.double()
    if known.numel() != value.numel() or (grid.scale.ndim and known.shape != value.shape):
        return False
    if not grid.scale.ndim:
        known, value = known.flatten().sort().values, value.flatten().sort().values
    # Far above float32's noise, and far below the gap between two of 256 codes.
    return torch.allclose(known, value, rtol=0, atol=1e-4 * float(known.abs().max()))
