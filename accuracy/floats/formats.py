"""Element formats as data. They need no torch dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum

import torch

from accuracy.errors import AccuracyError


class Specials(StrEnum):
    """What a format has besides finite numbers, which decides what overflow gives."""

    #: Infinities and NaN.
    IEEE = "ieee"
    #: NaN alone, as `float8_e4m3fn` has.
    NAN = "nan"
    #: NaN in the place of −0, as the `fnuz` formats have.
    UNSIGNED_ZERO = "unsigned_zero"
    #: NaN, and neither a sign nor a zero, as the scale `float8_e8m0fnu` has.
    POSITIVE = "positive"
    #: Nothing, so it saturates.
    NONE = "none"


@dataclass(frozen=True)
class Format:
    """A binary format with subnormals.

    `precision` counts the hidden bit, and `2 ** min_exponent` is the smallest normal number.

    >>> Format("e3m4", precision=5, min_exponent=-2, largest=15.5).bits
    8
    """

    name: str
    precision: int
    min_exponent: int
    largest: float
    specials: Specials = Specials.IEEE
    max_exponent: int = field(init=False, repr=False, compare=False)
    #: The fewest that give each value a code.
    bits: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if problem := _problem(self):
            raise AccuracyError(f"{self.name!r} is no format: {problem}")
        object.__setattr__(self, "specials", Specials(self.specials))
        object.__setattr__(self, "largest", float(self.largest))
        object.__setattr__(self, "max_exponent", math.frexp(self.largest)[1] - 1)
        more = {Specials.IEEE: 2, Specials.NAN: 1, Specials.POSITIVE: 1}.get(self.specials, 0)
        object.__setattr__(self, "bits", (self.last_code + more).bit_length() + self.has_sign)

    @property
    def has_infinity(self) -> bool:
        return self.specials == Specials.IEEE

    @property
    def has_sign(self) -> bool:
        return self.specials != Specials.POSITIVE

    @property
    def overflow(self) -> float:
        """What a number that is too large becomes."""
        if self.specials == Specials.NONE:
            return self.largest
        return math.inf if self.has_infinity else math.nan

    @property
    def epsilon(self) -> float:
        """The gap above a power of two in the normal range, relative to it."""
        return math.ldexp(1.0, 1 - self.precision)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(self.epsilon, self.min_exponent)

    @property
    def last_code(self) -> int:
        """The code of `largest`. Codes count the magnitudes upwards from 0."""
        steps = int(math.ldexp(self.largest, self.precision - 1 - self.max_exponent))
        below = (self.max_exponent - self.min_exponent) << (self.precision - 1)
        return below + steps - (not self.has_sign)

    @property
    def is_native(self) -> bool:
        """Whether torch has a dtype for it."""
        return self in FORMATS

    @property
    def dtype(self) -> torch.dtype:
        if not self.is_native:
            raise AccuracyError(f"torch has no dtype for {self.name}")
        return getattr(torch, self.name)

    @property
    def storage(self) -> torch.dtype:
        """Its own dtype, or else the one that carries its values: float32 if that can."""
        if self.is_native:
            return self.dtype
        return torch.float32 if FLOAT32.holds(self) else torch.float64

    def holds(self, other: Format | None) -> bool:
        """Whether every finite value of `other` is one of this format. Nothing holds None.

        >>> TF32.holds(FLOAT16), BFLOAT16.holds(FLOAT16), FLOAT16.holds(BFLOAT16)
        (True, False, False)
        """
        return (
            other is not None
            and other.precision <= self.precision
            and other.largest <= self.largest
            and other.min_exponent - other.precision >= self.min_exponent - self.precision
            and (self.has_sign or not other.has_sign)
        )


def _problem(fmt: Format) -> str | None:
    """Values are computed in float64, which must therefore hold them."""
    if fmt.specials not in list(Specials):
        return f"specials must be one of {', '.join(Specials)}, not {fmt.specials!r}"
    if not (isinstance(fmt.precision, int) and 1 <= fmt.precision <= 53):
        return f"precision must be a whole number from 1 to 53, not {fmt.precision!r}"
    if not (isinstance(fmt.min_exponent, int) and -1022 <= fmt.min_exponent <= 1023):
        return f"min_exponent must be a whole number from -1022 to 1023, not {fmt.min_exponent!r}"
    if not (isinstance(fmt.largest, int | float) and fmt.smallest_normal <= fmt.largest < math.inf):
        return f"largest must be finite and at least 2**min_exponent, not {fmt.largest!r}"
    if math.ldexp(math.frexp(fmt.largest)[0], fmt.precision) % 1:
        return f"largest={fmt.largest!r} needs more than {fmt.precision} bits of precision"
    return None


_UZ, _NONE = Specials.UNSIGNED_ZERO, Specials.NONE

FLOAT64 = Format("float64", 53, min_exponent=-1022, largest=torch.finfo(torch.float64).max)
FLOAT32 = Format("float32", 24, min_exponent=-126, largest=(2 - 2**-23) * 2.0**127)
TF32 = Format("tf32", 11, min_exponent=-126, largest=(2 - 2**-10) * 2.0**127)
BFLOAT16 = Format("bfloat16", 8, min_exponent=-126, largest=(2 - 2**-7) * 2.0**127)
FLOAT16 = Format("float16", 11, min_exponent=-14, largest=65504)
FLOAT8_E4M3FN = Format("float8_e4m3fn", 4, min_exponent=-6, largest=448, specials=Specials.NAN)
FLOAT8_E5M2 = Format("float8_e5m2", 3, min_exponent=-14, largest=57344)
FLOAT8_E4M3FNUZ = Format("float8_e4m3fnuz", 4, min_exponent=-7, largest=240, specials=_UZ)
FLOAT8_E5M2FNUZ = Format("float8_e5m2fnuz", 3, min_exponent=-15, largest=57344, specials=_UZ)
FLOAT8_E8M0FNU = Format("float8_e8m0fnu", 1, -127, largest=2.0**127, specials=Specials.POSITIVE)
FLOAT6_E2M3 = Format("float6_e2m3", 4, min_exponent=0, largest=7.5, specials=_NONE)
FLOAT6_E3M2 = Format("float6_e3m2", 3, min_exponent=-2, largest=28, specials=_NONE)
FLOAT4_E2M1 = Format("float4_e2m1", 2, min_exponent=0, largest=6, specials=_NONE)
#: The integers from −127 to 127, and from −7 to 7: formats whose gap is 1 throughout.
INT8 = Format("int8", 7, min_exponent=6, largest=127, specials=_NONE)
INT4 = Format("int4", 3, min_exponent=2, largest=7, specials=_NONE)

#: The formats that torch has a dtype for.
FORMATS = (
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT8_E4M3FNUZ,
    FLOAT8_E5M2FNUZ,
    FLOAT8_E8M0FNU,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
)
ELEMENT_FORMATS = (FLOAT4_E2M1, FLOAT6_E2M3, FLOAT6_E3M2, *FORMATS, TF32)
