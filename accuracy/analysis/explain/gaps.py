"""The difference between two versions of a tensor, and its size as one figure."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.floats import round_to
from accuracy.oracle.truth.result import Precise

#: With more of its elements unknown than this, a tensor's error is unknown too.
_MOST_UNKNOWN = 0.01


@dataclass(frozen=True, eq=False)
class Gap:
    """`difference` is 0 where either side is not finite, or is unknown."""

    difference: Tensor
    #: The elements with a wrong NaN, infinity or integer.
    wrong: Tensor
    #: The norm of the true values.
    scale: float
    known: bool
    discrete: bool

    @property
    def size(self) -> float:
        """RMS error over RMS value; for integers, the share that differ."""
        if self.wrong.any():
            return float(self.wrong.double().mean()) if self.discrete else math.inf
        if not self.known:
            return math.nan
        error = norm(self.difference)
        return error / (self.scale or error) if error else 0.0


def gap(
    actual: Tensor | Precise, true: Precise, *, scale: float = 0.0, returned: bool = False
) -> Gap:
    """`actual` less `true`. In a `returned` tensor, an infinity that the truth rounds to is right.

    On the way it is not: what overflows there may have been meant to shrink again.
    """
    expected, known = true.value.cpu(), true.known.cpu()
    if isinstance(actual, Precise):
        value, known = actual.value.cpu(), known & actual.known.cpu()
    else:
        value = actual.detach().cpu()
    enough = is_known(known)
    if not (expected.is_floating_point() or expected.is_complex()):
        wrong = ~true.accepts(value).cpu() & known
        return Gap(torch.zeros(wrong.shape, dtype=torch.float64), wrong, 0.0, enough, True)

    rest = true.residual.cpu() - (actual.residual.cpu() if isinstance(actual, Precise) else 0)
    dtype, value = value.dtype, value.to(expected.dtype)
    finite = value.isfinite() & expected.isfinite() & known
    difference = (value - expected).sub_(rest).masked_fill_(~finite, 0)
    wrong = ~finite & known
    if wrong.any():
        wrong &= (value != expected) & ~(value.isnan() & expected.isnan())
        if returned and dtype.is_floating_point:
            wrong &= value != round_to(expected, dtype).double()
    return Gap(difference, wrong, scale or magnitude(true), enough, False)


def is_known(known: Tensor) -> bool:
    """Whether a mask of known elements covers enough of a tensor to speak of its error."""
    return bool((~known).sum() <= _MOST_UNKNOWN * known.numel())


def magnitude(true: Precise) -> float:
    """The norm of the finite values."""
    value = true.value
    return norm(value.nan_to_num(0, 0, 0)) if value.is_floating_point() or value.is_complex() else 0


def norm(tensor: Tensor) -> float:
    """The 2-norm, without overflow or underflow in the squares."""
    peak = float(tensor.abs().max()) if tensor.numel() else 0.0
    return peak * float(torch.linalg.vector_norm(tensor / peak)) if 0 < peak < math.inf else peak


def dot(a: Tensor, b: Tensor) -> float:
    return float((a.conj() * b).real.sum())


def worst(sizes: Iterable[float]) -> float:
    """The largest; unknown if one is unknown, unless another is infinite."""
    sizes = list(sizes)
    if math.inf not in sizes and any(map(math.isnan, sizes)):
        return math.nan
    return max((size for size in sizes if not math.isnan(size)), default=0.0)


def combined(gaps: Iterable[Gap]) -> float:
    """One error for several outputs, each measured on its own scale."""
    sizes = [gap.size for gap in gaps]
    return math.hypot(*sizes) / math.sqrt(len(sizes))
