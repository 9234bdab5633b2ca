"""What a benchmark kernel is, and the pieces that several are built from."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import dtype_name, format_of, ulp

Function = Callable[..., Any]
Draw = Callable[[torch.Generator, torch.dtype], Tensor]

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
HALVES, WIDE, ALL = (F16, BF16), (F32, F64), (F16, BF16, F32, F64)
NARROW = (F16, BF16, F32)


@dataclass(frozen=True)
class Kernel:
    name: str
    #: The mathematics.
    fn: Function
    kernel: Function
    draws: tuple[Draw, ...]
    dtype: torch.dtype
    #: None for a sound kernel.
    cause: str | None = None
    #: The set that it is scored in: "main", "hard" or "quantized".
    kind: str = "main"
    #: What a sound kernel declares.
    numerics: str | None = None

    def inputs(self, seed: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(seed)
        return tuple(draw(generator, self.dtype) for draw in self.draws)


class Family:
    """Collects kernels, each once for every dtype that it is listed with."""

    def __init__(self, *, kind: str = "main") -> None:
        self.kernels: list[Kernel] = []
        self.kind = kind

    def sound(
        self,
        name: str,
        dtypes: Any,
        fn: Function,
        kernel: Function,
        *draws: Draw,
        numerics: str | None = None,
    ) -> None:
        self.faulty(None, name, dtypes, fn, kernel, *draws, numerics=numerics)

    def faulty(
        self,
        cause: str | None,
        name: str,
        dtypes: Any,
        fn: Function,
        kernel: Function,
        *draws: Draw,
        numerics: str | None = None,
    ) -> None:
        first = Kernel(name, fn, kernel, draws, F32, cause, self.kind, numerics)
        for dtype in dtypes if isinstance(dtypes, tuple) else (dtypes,):
            self.kernels.append(replace(first, name=f"{name} [{dtype_name(dtype)}]", dtype=dtype))


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Draw:
    return lambda g, dtype: (torch.randn(shape, generator=g, dtype=F64) * std + mean).to(dtype)


def uniform(low: float, high: float, *shape: int) -> Draw:
    return lambda g, dtype: torch.empty(shape, dtype=F64).uniform_(low, high, generator=g).to(dtype)


def log_uniform(low: float, high: float, *shape: int) -> Draw:
    exponents = uniform(np.log(low), np.log(high), *shape)
    return lambda g, dtype: exponents(g, F64).exp().to(dtype)


def labels(classes: int, *shape: int) -> Draw:
    return lambda g, _: torch.randint(classes, shape, generator=g)


def then(draw: Draw, change: Function) -> Draw:
    return lambda g, dtype: change(draw(g, dtype))


def with_entry(draw: Draw, value: float, place: int = 5) -> Draw:
    return then(draw, lambda x: x.put(torch.tensor(place), torch.tensor(value, dtype=x.dtype)))


def computed_in(
    dtype: torch.dtype | None, kernel: Function, cast: Function = Tensor.to
) -> Function:
    """Convert the operands, run `kernel`, and `cast` back. None is the working precision."""

    def run(*inputs: Tensor) -> Tensor:
        own = inputs[0].dtype
        inner = dtype or torch.promote_types(own, F32)
        return cast(kernel(*(x.to(inner) if x.is_floating_point() else x for x in inputs)), own)

    return run


def fused(kernel: Function) -> Function:
    """At the working precision, with one rounding at the end."""
    return computed_in(None, kernel)


def directed(x: Tensor, dtype: torch.dtype, rounding: Function = torch.trunc) -> Tensor:
    """A cast that truncates, or rounds in another fixed direction."""
    gap = ulp(x, dtype)
    return (rounding(x.double() / gap) * gap).to(dtype)


def truncating(kernel: Function) -> Function:
    return computed_in(None, kernel, directed)


def tf32(x: Tensor) -> Tensor:
    """Rounded to a significand of 11 bits."""
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(F32)


def flushed(x: Tensor) -> Tensor:
    return x * (x.abs() >= format_of(x.dtype).smallest_normal)


def as_if_contiguous(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def running_sums(x: Tensor) -> Tensor:
    """Left to right along the last dimension, with every sum rounded to the dtype."""
    if x.dtype != BF16:
        return torch.from_numpy(np.add.accumulate(x.numpy(), axis=-1))
    sums = [x[..., 0]]
    for term in x.unbind(-1)[1:]:
        sums.append(sums[-1] + term)
    return torch.stack(sums, -1)


def sequential(x: Tensor) -> Tensor:
    return running_sums(x)[..., -1]


def pairwise(x: Tensor) -> Tensor:
    while (half := x.shape[-1] // 2) > 0:
        x = torch.cat([x[..., :half] + x[..., half : 2 * half], x[..., 2 * half :]], -1)
    return x[..., 0]


def in_lanes(x: Tensor, lanes: int = 8) -> Tensor:
    """As a vector unit adds: one running sum for each lane."""
    return sequential(sequential(x.unflatten(-1, (-1, lanes)).mT))


def in_blocks(x: Tensor, size: int = 64) -> Tensor:
    return sequential(sequential(x.unflatten(-1, (-1, size))))


def stepwise_product(
    a: Tensor, b: Tensor, step: int = 1, keep: Function = lambda total: total
) -> Tensor:
    """A matrix product that adds `step` terms at a time, and passes its total through `keep`."""
    total = torch.zeros((), dtype=a.dtype)
    for left, right in zip(a.split(step, -1), b.split(step, -2), strict=True):
        total = keep(total + left @ right)
    return total


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Welford's mean and sum of squared deviations, along the last dimension."""
    mean, squares = torch.zeros_like(x[..., 0]), torch.zeros_like(x[..., 0])
    for count, term in enumerate(x.unbind(-1), 1):
        change = term - mean
        mean = mean + change / count
        squares = squares + change * (term - mean)
    return mean, squares


def opaque(kernel: Function) -> Function:
    """The kernel with its steps hidden, as those of Triton or CUDA are: torch does not record
    what another thread does."""

    def run(*inputs: Tensor) -> Any:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(kernel, *inputs).result()

    return run
