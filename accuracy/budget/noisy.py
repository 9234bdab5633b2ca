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
#: Inside one operator, a rounding that a kernel could avoid is granted up to this share of a value.
HARMLESS = 1 / 32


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
        shared = _joined(self.shared, other.shared)
        alike = self.shared is self.common and other.shared is other.common
        common = shared if alike else _joined(self.common, other.common)
        return Error(torch.hypot(self.deviation, other.deviation), shared, common)

    def __neg__(self) -> Error:
        return self._signed(self.deviation, torch.neg)

    def map(self, change: Callable[[Tensor], Tensor]) -> Error:
        return self._signed(
            self.deviation if self.deviation is NONE else change(self.deviation), change
        )

    def _signed(self, deviation: Tensor, change: Callable[[Tensor], Tensor]) -> Error:
        shared = self.shared if self.shared is NONE else change(self.shared)
        if self.common is self.shared:
            return Error(deviation, shared, shared)
        return Error(deviation, shared, self.common if self.common is NONE else change(self.common))

    def scaled(self, slope: Tensor) -> Error:
        """A zero on either side wins over an infinity on the other."""
        if not self:
            return self
        deviation = (self.deviation * slope).abs_().nan_to_num_(0, math.inf)
        return self._signed(deviation, lambda part: (part * slope).nan_to_num_(0, 0, 0))

    def times(self, factor: Tensor) -> Error:
        """`scaled`, where both sides are known to be finite."""
        scaled = self.map(lambda part: part * factor)
        return replace(scaled, deviation=scaled.deviation.abs_()) if self else self

    @staticmethod
    def systematic(size: Tensor, share: float = 1.0) -> Error:
        """An error of signed `size`, of which `share` is the same in every element."""
        part = finite(size if share == 1 else size * share)
        return Error(size.abs(), part, part)


def _joined(a: Tensor, b: Tensor) -> Tensor:
    if a is NONE or b is NONE:
        return b if a is NONE else a
    return torch.hypot(a, b).copysign_(a + b)


def finite(x: Tensor) -> Tensor:
    """With zeros in place of NaNs and infinities."""
    return x.nan_to_num(0, 0, 0)


def real_parts(x: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """float64, with a last dimension for the real components."""
    x = (x if x.layout == torch.strided else x.to_dense()).to(device).resolve_conj().resolve_neg()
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
    #: Within a chain of additions, the root of the summed squares of its terms so far.
    addends: Tensor | None = None

    @classmethod
    def exact(cls, value: Tensor, grid: Format | None = None) -> Noisy:
        return cls(value, value, grid=grid)

    @property
    def deviation(self) -> Tensor:
        return self.error.deviation.to(self.value.device).expand(self.value.shape)

    def plus(self, error: Error) -> Noisy:
        return replace(self, error=self.error + error)

    def broadcast(self, count: int) -> Noisy:
        """`count` values about to be repeated, so that their copies share each error whole."""
        if not self.error:
            return self
        deviation = finite(self.deviation)
        common = self.error.common.abs().maximum(deviation / math.sqrt(max(count, 1)))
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


def rounding(value: Tensor, fmt: Format, *, inner: bool = False) -> Tensor:
    """The deviation of one rounding. Underflow loses no more than the value itself, and in an
    operator's `inner` work only a harmless part of it."""
    size = value.abs().nan_to_num_(0, 0)
    floor = max(fmt.smallest_subnormal * UNIFORM, 5e-324)
    underflow = size.mul(HARMLESS).clamp_(max=floor) if inner else size.clamp(max=floor)
    return torch.maximum(size.mul_(fmt.epsilon * UNIFORM), underflow, out=size)


def fits(value: Tensor, fmt: Format) -> Tensor:
    return nearest(value, fmt) == value


def nearest(value: Tensor, fmt: Format) -> Tensor:
    """Rounded to the format. A cast that rounds twice is as sound a twin, and is faster."""
    cast = fmt.has_infinity and fmt.is_native
    return value.to(fmt.dtype).double() if cast else round_to_format(value, fmt)


def stored(x: Noisy, fmt: Format, *, inner: bool = False) -> Noisy:
    """After one rounding to `fmt`."""
    if fmt.holds(x.grid):
        return x
    twin = x.value if fmt.bits == 64 else nearest(x.twin, fmt)
    if (
        inner
        and x.twin.numel()
        and x.twin.abs().amin() < (least := fmt.smallest_subnormal / HARMLESS)
    ):
        twin = twin.where(x.twin.abs() >= least, x.twin)
    size = rounding(x.value, fmt, inner=inner)
    if not (x.error and x.value.numel() and x.error.deviation.amin() > 0):
        unchanged = (x.deviation == 0) & fits(x.value, fmt)
        if unchanged.all():
            return replace(Noisy.exact(x.value, fmt), addends=x.addends)
        size.masked_fill_(unchanged, 0)
    return with_twin(x.plus(Error(size)), twin, fmt)


def with_twin(x: Noisy, twin: Tensor, grid: Format | None) -> Noisy:
    """With a new twin, and an error wide enough for it. Overflow is never budgeted."""
    if twin is x.value:
        return replace(x, twin=twin, grid=grid)
    drift = twin - x.value
    if not drift.numel() or torch.add(drift.abs(), x.deviation, alpha=-3).amax() <= 0:
        return replace(x, twin=twin, grid=grid)
    twin, drift = twin.where(drift.isfinite(), x.value), finite(drift)
    strays = drift.abs() > 3 * x.deviation
    error = x.error + Error.systematic(drift * strays / 2) if strays.any() else x.error
    return replace(x, twin=twin, error=error, grid=grid)
