"""How the primitives of one step round."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from accuracy.floats import FORMATS, Format, format_of
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.oracle.enclosures.arithmetic import Function

GRIDS = {fmt.dtype: fmt for fmt in FORMATS}


@dataclass
class Setting:
    #: The format of the step's tensors.
    storage: Format = GRIDS[torch.float64]
    numerics: Numerics = STANDARD
    #: As in `Run`.
    device: str = "cpu"
    #: Whether functions may be approximate, as far as `numerics` and the device allow.
    approximates: bool = True
    #: It is a product of float8 data.
    coded: bool = False
    #: The step is not elementwise, so a kernel is free to arrange its inner work.
    composite: bool = False
    #: Whether the primitives add roundings of their own.
    rounds: bool = True
    #: Whether errors can flip decisions.
    flips: bool = True
    #: For a decision in doubt: whether it goes the other way, or None for a wide error.
    way: Callable[[], bool | None] = lambda: None
    #: A rounding to the nearest value is left out.
    skips: bool = False
    #: The program makes decisions, so it is worth finding each element that stays exact.
    exacting: bool = False
    #: Whether the tensors that a rule marks are rounded to `storage`.
    stores: bool = True
    #: Whether running sums are too: a transposed convolution adds its taps up in its result.
    stores_totals: bool = False
    #: The number of elements from which a tensor is no row statistic.
    full_size: int = 0
    #: The user's Python numbers, which a kernel may round to `storage`.
    scalars: frozenset[float] = frozenset()
    #: Whether a divisor that serves many elements may be inverted, and kept in `storage`.
    inverts: bool = False
    #: A half format to which each term of a product may as well be rounded.
    terms: Format | None = None
    #: In a tile: the whole count of a tensor with an operand's shape, and else how many times
    #: larger the whole step is.
    counts: Mapping[torch.Size, int] = field(default_factory=dict)
    scale: float = 1.0

    # What the primitives have done so far
    inexact: list[Function] = field(default_factory=list)
    longest_sum: int = 1
    multiplied: bool = False
    #: It took a difference, or a function that has a zero, and so may have cancelled.
    subtracts: bool = False

    @property
    def working(self) -> Format:
        return GRIDS[torch.float64 if self.storage.bits == 64 else torch.float32]

    @property
    def accumulator(self) -> Format:
        declared = self.numerics.accumulator
        usual = declared == STANDARD.accumulator or self.numerics.on_tensor_cores
        return self.working if usual else format_of(declared)

    @property
    def has_tensor_cores(self) -> bool:
        return self.working.bits == 32 and (self.device != "cpu" or self.numerics.on_tensor_cores)

    def count(self, x: Tensor) -> int:
        """The elements that a tensor would have if the program were not cut into tiles."""
        return self.counts.get(x.shape) or (round(x.numel() * self.scale) if x.ndim else 1)

    def rows(self, x: Tensor) -> int:
        return max(round(x.shape[:-1].numel() * self.scale), 1)
