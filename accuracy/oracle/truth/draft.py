"""An output while it is being settled, and the test that says when an element is."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from flint import arb
from torch import Tensor

from accuracy.floats import Format, format_of, ulp
from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.interval import EPSILON, LARGEST, Interval
from accuracy.oracle.program import Ref
from accuracy.oracle.rules.values import Discrete
from accuracy.oracle.truth.result import Precise, Source
from accuracy.words import Status

#: An element is settled when its radius is under this share of an ULP,
SHARE_OF_ULP = 2.0**-7
#: or under this share of every error being measured.
SHARE_OF_ERROR = 0.01

_SMALLEST = math.ulp(0.0)
Ball = tuple[float, float, float]  # value, residual, radius


def zeros(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


class Part:
    """The real or imaginary parts of an output, or its integers, flat.

    `open` holds the positions that are not settled, in order, on the CPU.
    """

    def __init__(self, ref: Ref, count: int, device: torch.device, measured: list[Tensor]) -> None:
        self.format = None if ref.is_discrete else format_of(ref.dtype)
        self.measured = measured
        self.value = zeros([count], device, ref.dtype if ref.is_discrete else torch.float64)
        self.residual = self.radius = zeros([count], device)
        self._open: list[Tensor] = []

    @property
    def is_float64(self) -> bool:
        return self.format is not None and self.format.bits == 64

    @property
    def open(self) -> Tensor:
        self._open = [torch.cat(self._open) if self._open else torch.empty(0, dtype=torch.int64)]
        return self._open[0]

    def leave(self, places: Tensor) -> None:
        self._open.append(places.cpu())

    def take_open(self) -> Tensor:
        """The open positions, each of which the caller must offer a value for, or `leave`."""
        places, self._open = self.open, []
        return places

    def _write(self, name: str, places: Tensor | slice, values: Tensor) -> None:
        target = getattr(self, name)
        if isinstance(places, slice) and len(values) == len(target):
            setattr(self, name, values.to(target.device))
            return
        if not any(target.stride()):
            target = target.clone(memory_format=torch.contiguous_format)
            setattr(self, name, target)
        values = values.to(target.device)
        if not target.dtype.is_signed:  # torch cannot index-assign its wider unsigned types
            signed = getattr(torch, f"int{8 * target.element_size()}")
            target, values = target.view(signed), values.view(signed)
        target[places] = values

    def offer(
        self,
        places: Tensor | slice,
        found: Interval | Discrete,
        *,
        only_exact: bool = False,
        slack: float = 0.0,
    ) -> None:
        """Take flat enclosures of `places`. Any radius up to `slack` counts as settled."""

        def positions(local: Tensor) -> Tensor:
            return local + places.start if isinstance(places, slice) else places[local.cpu()]

        if isinstance(found, Discrete):
            self._write("value", places, found.tensor.clone())
            if found.unsure is not None:
                self.leave(positions(found.doubt.nonzero()[:, 0]))
            return
        if found.is_point:
            self._write("value", places, found.low.clone())
            if isinstance(places, Tensor):
                self._write("radius", places, torch.zeros_like(found.low))
            return
        assert self.format is not None
        value, radius = found.ball()
        share = 0.0 if only_exact else SHARE_OF_ULP * self.format.epsilon / 2
        margin = torch.add(radius, value.abs(), alpha=-share)
        if len(margin) and not margin.max() < 0:  # most tensors pass this cheaper, stricter test
            local = (~(margin < 0)).nonzero()[:, 0]
            doubtful = Interval(found.low[local], found.high[local])
            value[local], radius[local] = near, reach = _ball(doubtful, self.format)
            settled = reach == 0
            if not only_exact:
                settled |= reach <= self._allowance(positions(local), near).clamp(min=slack)
            self.leave(positions(local[~(settled & reach.isfinite())]))
        self._write("value", places, value)
        self._write("radius", places, radius)

    def _allowance(self, places: Tensor, value: Tensor) -> Tensor:
        assert self.format is not None
        allowance = ulp(value, self.format) * SHARE_OF_ULP
        if not self.measured:
            return allowance
        results = (x[places.to(x.device)].to(value.device, torch.float64) for x in self.measured)
        errors = torch.stack([(x - value).abs().nan_to_num(math.inf) for x in results]).amin(0)
        # An error in ULP also needs the size of the true value.
        return allowance.maximum((errors * SHARE_OF_ERROR).minimum(value.abs() * SHARE_OF_ULP))

    def judge(self, place: int, x: numbers.Number) -> Ball | None:
        """An Arb result as three floats, if it is settled."""
        assert self.format is not None
        return _settled_ball(x, self.format)

    def accept(self, places: Tensor, answers: list[Any]) -> None:
        """Take what `judge` said of `places`."""
        found = torch.tensor([answer is not None for answer in answers], dtype=torch.bool)
        self.leave(places[~found])
        if found.any():
            balls = torch.tensor([x for x in answers if x is not None], dtype=torch.float64)
            for name, column in zip(("value", "residual", "radius"), balls.unbind(1), strict=True):
                self._write(name, places[found], column)

    def within(self, slack: float) -> Tensor:
        """Which of the open positions have a radius under `slack`."""
        return (self.radius[self.open] < slack).cpu()

    def fall_back(self, places: Tensor, value: Tensor, radius: Tensor) -> None:
        """Settle for these balls, at those of the places that are still open."""
        still = torch.isin(places, self.open)
        if still.any():
            self._write("value", places[still], value[still])
            self._write("radius", places[still], radius[still])
            self._open = [self.open[~torch.isin(self.open, places)]]

    def close(self) -> None:
        """Mark what is still open as unknown."""
        if count := len(self.open):
            self._write(
                "value",
                self.open,
                torch.tensor(math.nan if self.format else 0).expand(count).to(self.value.dtype),
            )
            self._write("radius", self.open, torch.full([count], math.inf, dtype=torch.float64))


def _ball(x: Interval, fmt: Format) -> tuple[Tensor, Tensor]:
    """`Interval.ball`, for special values, underflow and overflow too."""
    value, radius = x.ball()
    around_zero = (x.low <= 0) & (x.high >= 0)
    value = torch.where(around_zero, torch.zeros_like(value).copysign(x.high), value)
    radius = torch.where(around_zero, x.high.maximum(-x.low), radius)
    exact = x.exact()
    value, radius = x.low.where(exact, value), radius.masked_fill(exact, 0)
    if fmt.bits < 64:
        edge = LARGEST * (1 - 16 * EPSILON)
        beyond = ((x.low > edge) & (x.high == math.inf)) | ((x.high < -edge) & (x.low == -math.inf))
        value, radius = (x.low + x.high).where(beyond, value), radius.masked_fill(beyond, 0)
    return value, radius


@functools.cache
def _settled_radius(exponent_of_ulp: int) -> arb:
    return arb((1, exponent_of_ulp)) * SHARE_OF_ULP


def _settled_ball(x: numbers.Number, fmt: Format) -> Ball | None:
    if type(x) is float:
        return x, 0.0, 0.0
    ball = numbers.to_ball(x)
    if not ball.is_finite():
        return None
    value = float(ball)
    if math.isinf(value):
        return (value, 0.0, 0.0) if abs(ball) > LARGEST else None
    binade = max(math.frexp(value)[1] - 1, fmt.min_exponent) if value else fmt.min_exponent
    if not ball.rad() <= _settled_radius(binade - fmt.precision + 1):
        return None
    if ball.contains(numbers.ZERO):
        return 0.0, 0.0, float(ball.abs_upper()) * (1 + EPSILON) + _SMALLEST
    rest = ball - value
    residual = float(rest)
    if rest.is_exact() and rest == residual:
        return value, residual, 0.0
    return value, residual, float(rest.rad()) + abs(residual) * EPSILON + _SMALLEST


class Draft:
    """One output: its parts, and what must be said of it."""

    def __init__(
        self, ref: Ref, shape: torch.Size, device: torch.device, measured: Sequence[Tensor] = ()
    ) -> None:
        self.ref, self.shape = ref, shape
        usable = [
            x.detach().flatten()
            for x in measured
            if isinstance(x, Tensor)
            and x.shape == shape
            and x.is_complex() == ref.dtype.is_complex
            and x.layout == torch.strided
            and not x.is_quantized
        ]
        columns = (
            [[x.real for x in usable], [x.imag for x in usable]]
            if ref.dtype.is_complex
            else [usable]
        )
        self.parts = [Part(ref, shape.numel(), device, column) for column in columns]
        #: Why open elements are unknown, and why the others are only estimated.
        self.reason = self.estimated = ""
        self.tied = False

    @property
    def is_open(self) -> bool:
        return any(len(part.open) for part in self.parts)

    def finish(self, source: Source | None, device: torch.device) -> Precise:
        status, reason = Status.ESTIMATED if self.estimated else Status.BOUNDED, self.estimated
        if self.is_open:
            status, reason = Status.UNKNOWN, self.reason
            for part in self.parts:
                part.close()
        first, last = self.parts[0], self.parts[-1]
        tensors = first.value, first.residual, first.radius
        if last is not first:
            value, residual = (
                torch.complex(first.value, last.value),
                torch.complex(first.residual, last.residual),
            )
            tensors = value, residual, (first.radius + last.radius) * (1 + EPSILON)
        value, residual, radius = (x.view(self.shape).to(device) for x in tensors)
        return Precise(value, residual, radius, status, reason, self.ref.dtype, self.tied, source)
