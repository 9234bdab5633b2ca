"""An output beside its true values, and how well an emulated fault reproduces it."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from accuracy.floats import Format, round_to_format, ulp

# Errors are capped at this many deviations, so that their squares stay finite.
_FARTHEST = 1e30
#: An error of more units than this is no rounding.
PLAIN = 12


def flat_real(tensor: Tensor) -> Tensor:
    """Row-major float64 on the CPU, with a complex number's components side by side."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def rms(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    return largest * float((values / largest).square().mean().sqrt())


def share(mask: Tensor) -> float:
    return float(mask.double().mean()) if mask.numel() else 0.0


def correlation(a: Tensor, b: Tensor) -> float:
    """Pearson's, and 0 where either is constant."""
    a, b = a - a.mean(), b - b.mean()
    return float((a / rms(a) * (b / rms(b))).mean().nan_to_num(0.0))


def counted(count: int, total: int, noun: str = "outputs") -> str:
    """ "all 10 outputs", "3 of 10 outputs" or "the output"."""
    if total == 1:
        return "the " + noun.removesuffix("s")
    return f"all {total:,} {noun}" if count == total else f"{count:,} of {total:,} {noun}"


@dataclass(frozen=True)
class Fit:
    """How well a candidate reproduces the actual values."""

    #: The share of the squared error that the candidate leaves.
    left: float
    #: How unlikely so good a match is by chance, in bits.
    bits: float
    #: Whether it accounts for the error in nearly every element, and not only the largest.
    throughout: bool
    equal: int
    count: int
    #: Whether all that it leaves is rounding.
    complete: bool

    @property
    def holds(self) -> bool:
        telling = self.bits >= (4 if self.complete or self.count >= 4 else 12)
        return self.throughout and telling and self.left <= (0.4 if self.certain else 0.1)

    @property
    def certain(self) -> bool:
        return self.bits >= 40

    @property
    def exact(self) -> bool:
        return self.holds and self.left <= 1e-3

    @property
    def conclusive(self) -> bool:
        return self.certain and self.exact

    def sentence(self, candidate: str) -> str:
        if self.equal >= 0.9 * self.count:
            verb = "equals" if self.count == 1 else "equal"
            return f"{counted(self.equal, self.count)} {verb} {candidate}"
        explained = math.floor(1000 * (1 - self.left)) / 10
        return f"{explained:g}% of the squared error is reproduced by {candidate}"


@dataclass(frozen=True, eq=False)
class Elements:
    """Flat float64 tensors of one length. A `format` of None means integers."""

    actual: Tensor
    truth: Tensor
    #: What float64 could not hold of the truth.
    residual: Tensor
    #: The root mean square error of a sound kernel; inf where an element says nothing.
    deviation: Tensor
    #: The elements that the verdict rests on.
    bad: Tensor
    format: Format | None

    def __len__(self) -> int:
        return len(self.actual)

    def __getitem__(self, index: Tensor) -> Elements:
        names = (field.name for field in fields(self) if field.name != "format")
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def round(self, values: Tensor) -> Tensor:
        return values if self.format is None else round_to_format(values, self.format)

    @cached_property
    def rounded(self) -> Tensor:
        """The correctly rounded truth."""
        if self.format is None:
            return self.truth
        return round_to_format(self.truth, self.format, self.residual)

    @cached_property
    def gap(self) -> Tensor:
        """The truth's ULP."""
        finite = self.truth.nan_to_num(1.0, 1.0, -1.0)
        return torch.ones_like(finite) if self.format is None else ulp(finite, self.format)

    @cached_property
    def unit(self) -> Tensor:
        """The size of an innocent error."""
        # A third of the smallest float64 number would be zero.
        return self.deviation.nan_to_num(0.0, math.inf).maximum(self.gap / 3).clamp(min=5e-324)

    @cached_property
    def finite(self) -> Tensor:
        return self.actual.isfinite() & self.rounded.isfinite()

    @cached_property
    def mismatch(self) -> Tensor:
        """A NaN or an infinity, on either side, that correct rounding does not give."""
        return self.bad & ~self.finite

    @cached_property
    def unweighed(self) -> Tensor:
        """Plain errors that the verdict passed over, since a misplaced NaN had decided it."""
        return self.finite & ~self.bad & (self.size > PLAIN) & self.mismatch.any()

    @cached_property
    def error(self) -> Tensor:
        """`actual − truth` for the finite pairs, and 0 for the others."""
        return torch.where(self.finite, self.actual - self.truth - self.residual, 0.0)

    @cached_property
    def size(self) -> Tensor:
        """Each error in units."""
        return self.apart(self.actual, self.rounded)

    @cached_property
    def relative(self) -> Tensor:
        """Each error as a share of its true value, or of a typical one if that is larger."""
        typical = rms(self.truth[self.finite])
        return (self.error.abs() / self.truth.abs().clamp(min=typical)).nan_to_num(0.0)

    @cached_property
    def blank(self) -> Tensor:
        """Zeros that should not be there."""
        return (self.actual == 0) & (self.rounded != 0)

    @property
    def usual_error(self) -> float:
        """The root mean square of `relative` without its worst tenth, such as roots of zero."""
        return rms(self.relative.sort().values[: len(self) - len(self) // 10])

    @cached_property
    def distinct(self) -> Tensor:
        """One index for each different true value: repeats are no further evidence."""
        values, order = self.truth.nan_to_num().sort()
        return order[torch.cat([torch.ones(1, dtype=torch.bool), values[1:] != values[:-1]])]

    def apart(self, a: Tensor, b: Tensor) -> Tensor:
        """`|a − b|` in units. A NaN or an infinity counts as far as the truth is from zero."""
        whole = (self.truth.nan_to_num(1.0, 1.0, -1.0).abs() / self.unit).clamp(min=1e3)
        distance = torch.where(a.isfinite() & b.isfinite(), (a - b).abs() / self.unit, whole)
        mute = same(a, b) | (self.unit.isinf() & ~self.bad)
        return distance.nan_to_num(_FARTHEST).clamp(max=_FARTHEST).masked_fill(mute, 0.0)

    def fit(self, candidate: Tensor) -> Fit:
        """How well `candidate`, rounded to the format, reproduces the actual values."""
        candidate = self.round(candidate)
        before, after = self.size, self.apart(self.actual, candidate)
        step = (self.gap / self.unit / 2).clamp(min=1e-3)
        bits = (before.maximum(step) / after.maximum(step)).log2()
        left = (rms(after) / rms(before)) ** 2 if before.any() else math.inf
        typical = float(before[self.bad].median()) if self.bad.any() else 0.0
        missed = (after > 5) & (after > before / 2) & (after > typical / 4)
        missed |= (after > 20) & (after > 8 * before)  # it predicts errors that are not there
        concerned = (before > 5) | missed
        return Fit(
            left,
            float(bits[self.distinct].sum()) if len(self.distinct) < 16 else float(bits.sum()),
            int(missed.sum()) <= 0.15 * int(concerned.sum()) + len(self) // 500,
            int(same(self.actual, candidate).sum()),
            len(self),
            self._is_innocent(after, candidate),
        )

    def _is_innocent(self, distance: Tensor, candidate: Tensor) -> bool:
        """Whether a sound kernel may lie this many units from `candidate`."""
        if self.format is not None:  # the units are the truth's, and it may be far smaller
            steps = (self.actual - candidate).abs() / ulp(candidate, self.format)
            last_digits = steps <= (1 if self.format.bits <= 16 else 4)
            distance = distance.where(~last_digits, distance.clamp(max=1.0))
        return rms(distance.clamp(max=10.0)) <= 2 and share(distance > 5) <= 0.01

    def reach(self, other: Tensor, base: Tensor | None = None) -> float:
        """How far `other` lies from the truth (or `base`), as a multiple of the actual error."""
        moved = self.apart(other, self.truth if base is None else base)
        # Ratios of quantiles, because a few elements near zero would decide a mean.
        telling = self.bad & (self.size > 0)
        if not telling.any():
            return 0.0
        return float(moved[telling].quantile(0.6) / self.size[telling].quantile(0.6))


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """Float64 values between −1 and 1, from a generator of their own."""
    # Inputs are often drawn from a small seed, and the same stream would correlate with them.
    generator = torch.Generator().manual_seed(0x5EED_0000 + seed)
    noise = torch.rand(tensor.shape, dtype=torch.float64, generator=generator, device="cpu")
    return (2 * noise - 1).to(tensor.device)
