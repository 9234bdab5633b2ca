"""True values, each with the error that a sound kernel may have made on the way to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format

#: Stands for a part of an error that is absent, so that no work is spent on it.
NONE = torch.zeros((), dtype=torch.float64, device="cpu")
#: The root mean square of an error spread evenly over a gap of 1.
UNIFORM = 1 / math.sqrt(12)
#: A decision may flip if its operands lie within this many deviations of the boundary.
REACH = 5.0


@dataclass(frozen=True, eq=False)
class Error:
    """A first-order error. Each part broadcasts to the values that it belongs to.

    The signed parts are contained in `deviation`. They say how much of it adds up in step, and
    so neither averages out in a sum nor in a test for bias.
    """

    deviation: Tensor = NONE
    #: What an element has in common with others of its row, such as the error of the row's mean.
    shared: Tensor = NONE
    #: What it has in common with the whole tensor, such as the error of a polynomial.
    common: Tensor = NONE

    def __bool__(self) -> bool:
        return self.deviation is not NONE

    def __add__(self, other: Error) -> Error:
        """The two errors together, taken as independent of each other."""
        if not (self and other):
            return self or other
        return Error(
            torch.hypot(self.deviation, other.deviation),
            _joined(self.shared, other.shared),
            _joined(self.common, other.common),
        )

    def __neg__(self) -> Error:
        return Error(self.deviation, *(x if x is NONE else -x for x in (self.shared, self.common)))

    def map(self, change: Callable[[Tensor], Tensor]) -> Error:
        parts = (self.deviation, self.shared, self.common)
        return Error(*(part if part is NONE else change(part) for part in parts))

    def scaled(self, slope: Tensor) -> Error:
        """A zero on either side wins over an infinity on the other."""
        if not self:
            return self
        deviation = (self.deviation * slope).abs_().nan_to_num_(0, math.inf)
        signed = (self.shared, self.common)
        return Error(deviation, *(x if x is NONE else finite(x * slope) for x in signed))

    @staticmethod
    def systematic(size: Tensor, share: float = 1.0) -> Error:
        """An error of signed `size`, of which `share` is the same in every element."""
        part = finite(size * share)
        return Error(size.abs(), part, part)


def _joined(a: Tensor, b: Tensor) -> Tensor:
    if a is NONE or b is NONE:
        return b if a is NONE else a
    return torch.hypot(a, b).copysign_(a + b)


def finite(x: Tensor) -> Tensor:
    """With zeros in place of NaNs and infinities."""
    return x.nan_to_num(0, 0, 0)


def real_parts(x: Tensor) -> Tensor:
    """float64 on the CPU, with a last dimension for the real components."""
    x = (x if x.layout == torch.strided else x.to_dense()).cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(x.to(torch.complex128)) if x.is_complex() else x.double()[..., None]


@dataclass(frozen=True, eq=False)
class Noisy:
    value: Tensor
    #: What an implementation that rounds at every step gets. Unlike `error`, it shows roundings
    #: that lean one way: those of equal values, of underflow, and of a small term that is absorbed.
    twin: Tensor
    error: Error = Error()
    #: A format that a kernel's values already fit, so that storing them in it changes nothing.
    grid: Format | None = None
    #: These are maxima of rows. A kernel subtracts one to no effect but to stay in range.
    pivot: bool = False
    #: For a matrix product, the length of its sums. They may start from what is added to it next.
    terms: int = 0

    @classmethod
    def exact(cls, value: Tensor, grid: Format | None = None) -> Noisy:
        return cls(value, value, grid=grid)

    @property
    def deviation(self) -> Tensor:
        return self.error.deviation.expand(self.value.shape)

    def plus(self, error: Error) -> Noisy:
        return replace(self, error=self.error + error)

    def broadcast(self) -> Noisy:
        """About to be repeated, so that its copies share the whole of each error."""
        if not self.error:
            return self
        deviation, count = finite(self.deviation), max(self.value.numel(), 1)
        common = self.error.common.abs().maximum(deviation / math.sqrt(count))
        sign = self.value
        return replace(
            self, error=Error(self.error.deviation, deviation.copysign(sign), common.copysign(sign))
        )


def each(function: Callable[..., Tensor], *operands: Noisy) -> Noisy:
    """A function of the values and of their twins, with no error yet."""
    value = function(*(x.value for x in operands))
    if all(x.twin is x.value for x in operands):
        return Noisy.exact(value)
    return Noisy(value, function(*(x.twin for x in operands)))


def rounding(value: Tensor, fmt: Format) -> Tensor:
    """The deviation of one rounding. Underflow loses no more than the value itself."""
    size = finite(value).abs_()
    underflow = size.clamp(max=max(fmt.smallest_subnormal * UNIFORM, 5e-324))
    return size.mul_(fmt.epsilon * UNIFORM).maximum(underflow)


def fits(value: Tensor, fmt: Format) -> Tensor:
    return nearest(value, fmt) == value


def nearest(value: Tensor, fmt: Format) -> Tensor:
    """Rounded to the format. A cast that rounds twice is as sound a twin, and is faster."""
    return value.to(fmt.dtype).double() if fmt.has_infinity else round_to_format(value, fmt)


def holds(outer: Format, inner: Format | None) -> bool:
    """Whether every value of `inner` is one of `outer`."""
    return inner is not None and (
        inner.precision <= outer.precision and inner.min_exponent >= outer.min_exponent
    )


def stored(x: Noisy, fmt: Format) -> Noisy:
    """After one rounding to `fmt`."""
    if holds(fmt, x.grid):
        return x
    twin = x.value if fmt.bits == 64 else nearest(x.twin, fmt)
    size = rounding(x.value, fmt)
    unchanged = (x.deviation == 0) & (twin == x.value)
    if unchanged.all():
        return Noisy.exact(x.value, fmt)
    return with_twin(x.plus(Error(size.masked_fill_(unchanged, 0))), twin, fmt)


def with_twin(x: Noisy, twin: Tensor, grid: Format | None) -> Noisy:
    """With a new twin, and an error wide enough for it. Overflow is never budgeted."""
    if twin is x.value:
        return replace(x, twin=twin, grid=grid)
    drift = twin - x.value
    if not drift.sum().isfinite():
        twin, drift = twin.where(drift.isfinite(), x.value), finite(drift)
    strays = drift.abs() > 3 * x.deviation
    error = x.error + Error.systematic(drift * strays / 2) if strays.any() else x.error
    return replace(x, twin=twin, error=error, grid=grid)
