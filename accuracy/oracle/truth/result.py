"""`Precise`: the true value of one tensor, with a bound on its error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import mpmath
import torch
from flint import ctx
from torch import Tensor

from accuracy.errors import AccuracyError, UnknownValueError
from accuracy.floats import Format, dtype_name, format_of, round_to_format
from accuracy.floats.names import storage_of
from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.interval import EPSILON, Interval
from accuracy.oracle.enclosures.scalars import to_mpf
from accuracy.processwide import gradual_underflow
from accuracy.tables import format_cell, html_table, printable
from accuracy.words import Status

if TYPE_CHECKING:
    import pandas as pd

#: From a flat position and its number to an answer, or to None to ask for more precision.
Judge = Callable[[int, numbers.Number], Any]

# A true zero that arises by cancellation, such as sin(π), can never be proved. The sign of a
# result that underflows is sought up to this precision, and is then taken to be plus.
_PRECISION_FOR_SIGNS = 2048
# `to_mpmath` gives 0 for a number that the limits leave within 2 to this power of zero.
_EXPONENT_OF_ZERO = -4000
_SHOWN = 6


class Source(Protocol):
    """Computes elements of one output again. `part` is 0 for real parts and 1 for imaginary."""

    def enclose(self, part: int, places: Tensor) -> Interval: ...

    def refine(self, part: int, places: Tensor, judge: Judge) -> list[Any]: ...

    def accepts(self, actual: Tensor) -> Tensor | None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Precise:
    """The true value of a tensor lies within `radius` of `value + residual`.

    `status` is that of the weakest element: "bounded" (proved), "estimated", "unchecked" (a
    float64 rerun, whose radius of 0 is no claim) or "unknown". An unknown element has a NaN value
    and an infinite radius, and `reason` says why. A true value beyond float64's range reads as an
    infinity; `to_mpmath` has it in full.
    """

    value: Tensor
    residual: Tensor
    radius: Tensor
    status: Status
    reason: str
    #: The dtype that `fn` returns.
    dtype: torch.dtype
    #: A tie was broken on the way, so other answers may be as right as this one.
    tied: bool = False
    _source: Source | None = field(default=None, metadata={"stored": False})

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def known(self) -> Tensor:
        """A mask of the elements that have a precise value."""
        return self.radius != math.inf

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], Precise]]:
        """Parts that make up the whole, each with its index. A large result is computed a part
        at a time, so that it need not fit in memory."""
        yield tuple(slice(0, size) for size in self.shape), self

    def accepts(self, actual: Tensor) -> Tensor:
        """A mask of the integers in `actual` that are right, any way that ties are broken."""
        actual = actual.to(self.value.device)
        others = self._source.accepts(actual) if self.tied and self._source else None
        return actual == self.value if others is None else others.to(actual.device)

    @gradual_underflow()
    def rounded(self, dtype: Format | torch.dtype | str | None = None) -> Tensor:
        """The correctly rounded tensor, by default in `fn`'s dtype. Any element format will do.

        >>> import accuracy
        >>> x = torch.tensor([1e-3], dtype=torch.float16)
        >>> accuracy.precise(lambda x: (1 - torch.cos(x)) / x**2, x).rounded()
        tensor([0.5000], dtype=torch.float16)
        """
        dtype, carried = (self.dtype, None) if dtype is None else storage_of(dtype)
        self._require_known()
        if self._is_discrete and not (dtype.is_floating_point or dtype.is_complex):
            return self.value.to(dtype, copy=True)
        if self.value.is_complex() and not dtype.is_complex:
            raise AccuracyError(f"a complex result cannot be rounded to {dtype_name(dtype)}")
        fmt = carried or format_of(dtype)
        parts = [self._rounded_part(*part, fmt) for part in self._parts()]
        whole = torch.complex(*parts) if len(parts) == 2 else parts[0]
        return whole.reshape(self.shape).to(self.value.device, dtype)

    @gradual_underflow()
    def to_mpmath(self, digits: int = 30) -> list[Any]:
        """A flat list of `mpf` or `mpc` numbers, good to that many digits.

        A number that the limits cannot tell from zero, within 2⁻⁴⁰⁰⁰ at the least, is given as 0.

        >>> import accuracy
        >>> p = accuracy.precise(torch.exp, torch.tensor(1000.0))
        >>> mpmath.nstr(p.to_mpmath(25)[0], 25)
        '1.970071114017046993888879e+434'
        """
        if not isinstance(digits, int) or digits < 1:
            raise AccuracyError(f"digits must be a whole number, 1 or more, not {digits!r}")
        self._require_known()
        bits = math.ceil(digits * math.log2(10)) + 4
        parts = [self._digits_of_part(*part, bits) for part in self._parts()]
        if len(parts) == 1:
            return parts[0]
        return [mpmath.mp.make_mpc((x._mpf_, y._mpf_)) for x, y in zip(*parts, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each element, in row-major order."""
        import pandas as pd

        names = ("value", "residual", "radius")
        return pd.DataFrame({name: getattr(self, name).flatten().cpu().numpy() for name in names})

    @property
    def _is_discrete(self) -> bool:
        return not (self.value.is_floating_point() or self.value.is_complex())

    def _require_known(self) -> None:
        if self.status == Status.UNKNOWN:
            count = int((~self.known).sum())
            raise UnknownValueError(
                f"{count} of {self.value.numel()} elements have no precise value: {self.reason}"
            )

    def _parts(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each real component, flat, as its number, value, residual and radius."""
        value, residual, radius = (
            x.cpu().flatten() for x in (self.value, self.residual, self.radius)
        )
        if value.is_complex():
            yield 0, value.real, residual.real, radius
            yield 1, value.imag, residual.imag, radius
        elif value.dtype == torch.int64:
            yield 0, *_two_sum((value & -(2**32)).double(), (value & (2**32 - 1)).double()), radius
        else:
            yield 0, value.double(), residual.double(), radius

    def _rounded_part(
        self, part: int, value: Tensor, residual: Tensor, radius: Tensor, fmt: Format
    ) -> Tensor:
        result = round_to_format(value, fmt, residual).clone()
        reach = radius * (1 + 2 * EPSILON) + residual.abs() * EPSILON
        ends = (_two_sum(value, residual + side * reach) for side in (-1, 1))
        low, high = (round_to_format(end, fmt, rest) for end, rest in ends)
        places = ((radius > 0) & value.isfinite() & ~_identical(low, high)).nonzero()[:, 0]
        if len(places) and self._source:
            interval = self._source.enclose(part, places)
            first, last = (round_to_format(end, fmt) for end in (interval.low, interval.high))
            clear = _identical(first, last) & ~interval.lost()
            result[places[clear]], places = first[clear], places[~clear]
            answers = self._source.refine(part, places, lambda _, x: _rounding_of(x, fmt))
            found = torch.tensor([x is not None for x in answers], dtype=torch.bool)
            result[places[found]] = torch.tensor(
                [x for x in answers if x is not None], dtype=torch.float64
            )
            places = places[~found]
        doubts = int((low[places] != high[places]).sum())
        if doubts and self.status == Status.BOUNDED:
            raise UnknownValueError(
                f"{doubts} elements lie too near a tie in {fmt.name} to be rounded; {self._remedy}"
            )
        return result

    def _digits_of_part(
        self, part: int, value: Tensor, residual: Tensor, radius: Tensor, bits: int
    ) -> list[mpmath.mpf]:
        results = [
            mpmath.fadd(x, y, exact=True)
            for x, y in zip(value.tolist(), residual.tolist(), strict=True)
        ]
        short = value.isfinite() & (radius > value.abs() * 2.0**-bits)
        if self._source and not self._is_discrete:
            short |= value.isinf()
        places = short.nonzero()[:, 0]
        near_zero = set()

        def judge(place: int, x: numbers.Number) -> mpmath.mpf | None:
            if type(x) is float:
                return mpmath.mpf(x)
            ball = numbers.to_ball(x)
            if not ball.is_finite():
                return None
            if ball.contains(0) and mpmath.mag(to_mpf(ball.rad())) < _EXPONENT_OF_ZERO:
                near_zero.add(place)
            else:
                near_zero.discard(place)
            return to_mpf(ball) if ball.is_exact() or ball.rel_accuracy_bits() >= bits else None

        source = self._source if len(places) else None
        answers = source.refine(part, places, judge) if source else [None] * len(places)
        for place, answer in zip(places.tolist(), answers, strict=True):
            if answer is None and place not in near_zero:
                raise UnknownValueError(
                    f"element {place} is not known to that many digits; ask for fewer, "
                    f"or {self._remedy}"
                )
            results[place] = mpmath.mpf(0) if answer is None else answer
        return results

    @property
    def _remedy(self) -> str:
        return "raise accuracy.limits" if self._source else "compute it again with higher limits"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def _title(self) -> str:
        return f"{self.status}, {dtype_name(self.dtype)}, shape {tuple(self.shape)}"

    def _first_rows(self) -> list[tuple[str, float]]:
        values, radii = (x.flatten()[:_SHOWN].tolist() for x in (self.value, self.radius))
        return [
            ("unknown" if radius == math.inf else repr(value), radius)
            for value, radius in zip(values, radii, strict=True)
        ]

    def __repr__(self) -> str:
        shown = [
            f"{value} ± {radius:.2g}" if 0 < radius < math.inf else value
            for value, radius in self._first_rows()
        ]
        more = ", ..." if self.value.numel() > _SHOWN else ""
        reason = f"; {printable(self.reason)}" if self.reason else ""
        return f"Precise([{', '.join(shown)}{more}], {self._title()}{reason})"

    def _repr_html_(self) -> str:
        rows = [(place, x, format_cell(r)) for place, (x, r) in enumerate(self._first_rows())]
        more = [("...", "", "")] if self.value.numel() > _SHOWN else []
        caption = f"Precise: {self._title()}. {self.reason}"
        return html_table(("element", "value", "radius"), [*rows, *more], caption)


def _two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _identical(a: Tensor, b: Tensor) -> Tensor:
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())


def _rounding_of(x: numbers.Number, fmt: Format) -> float | None:
    if not numbers.is_known(x):
        return None
    low, high = numbers.round_ends(x, fmt)
    if repr(low) == repr(high) and not (math.isnan(low) and numbers.to_ball(x).contains(0)):
        return low
    return 0.0 if low == high and ctx.prec >= _PRECISION_FOR_SIGNS else None
