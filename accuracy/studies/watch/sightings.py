"""The tensors that pass from one module's call to another, each reduced to a few numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accuracy import internals

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SAMPLE = 256


@dataclass(eq=False, slots=True)
class WatchedCall:
    """One call of a module. One without a module stands for the code around the model."""

    path: str = ""
    module: nn.Module | None = None
    has_children: bool = False
    #: What it was handed: operands and its children's results, or else gradients.
    values: list[Handover] = field(default_factory=list)
    gradients: list[Handover] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Extent:
    """The ends of a tensor's values. A GPU keeps them until `read`, so that nothing waits."""

    dtype: torch.dtype
    shape: torch.Size
    pending: tuple[Tensor, ...]
    low: float = 0.0
    high: float = 0.0
    smallest: float = math.inf

    @property
    def largest(self) -> float:
        return math.inf if math.isnan(self.high) else max(self.high, -self.low)


@dataclass(eq=False, slots=True)
class Handover:
    """A tensor that one call handed to another."""

    extent: Extent
    maker: WatchedCall
    #: "result", "operand", "input", "loss" or "gradient".
    role: str
    #: For a gradient, the parameter that it belongs to, if any.
    parameter: str = ""
    #: For a result that is all zeros, its largest magnitude when computed in float64.
    flushed: float = 0.0
    #: The hazards whose signs it bears, whether or not they began with its maker.
    signs: tuple[str, ...] = ()


def is_watchable(x: Any) -> bool:
    if not (isinstance(x, Tensor) and x.dtype in DTYPES):
        return False
    return internals.has_plain_memory(x) and internals.unwrap(x) is x and x.numel() > 0


def sample(x: Tensor) -> Tensor:
    """The same elements of any tensor of this size. A small one repeats its own, in a cycle."""
    return x.detach().take(_places(x.numel(), x.device))


@functools.lru_cache(maxsize=1024)
def _places(count: int, device: torch.device) -> Tensor:
    # A stride near the golden section spreads over rows and columns alike.
    stride = round(0.618 * count)
    while math.gcd(stride, count) != 1:
        stride += 1
    with torch.inference_mode(False):
        return torch.arange(SAMPLE, device=device) * stride % count


def extent_of(x: Tensor, with_smallest: bool) -> Extent:
    x = x.detach()
    if not x.is_contiguous():  # or the reduction would copy it
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    ends: tuple[Tensor, ...] = x.aminmax()
    if with_smallest:
        sizes = sample(x).abs_()
        ends = (*ends, sizes.where(sizes > 0, math.inf).min())
    if x.is_cpu:
        return Extent(x.dtype, x.shape, (), *map(Tensor.item, ends))
    return Extent(x.dtype, x.shape, ends)


def read(extents: Iterable[Extent]) -> None:
    """Fetch the numbers, with one wait for each device and dtype."""
    groups: dict[Any, list[Extent]] = {}
    for extent in dict.fromkeys(x for x in extents if x.pending):
        groups.setdefault((extent.pending[0].device, extent.dtype), []).append(extent)
    for group in groups.values():
        with torch.autocast(group[0].pending[0].device.type, enabled=False):
            numbers = iter(torch.stack([x for each in group for x in each.pending]).tolist())
        for extent in group:
            for name, _ in zip(("low", "high", "smallest"), extent.pending, strict=False):
                setattr(extent, name, next(numbers))
            extent.pending = ()
