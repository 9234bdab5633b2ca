"""The error of each element, in plain torch. This is the specification of the fused passes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from accuracy.floats import Format, Specials, round_to_format, ulp
from accuracy.floats.dtypes import is_integer
from accuracy.metrics.pairs import Pairs


@dataclass(frozen=True)
class Scores:
    """Errors of real elements, or of complex ones with both components taken together."""

    signed_ulp: Tensor  # inf where `mismatch`
    bias: Tensor  # signed_ulp beyond that of correct rounding; 0 unless `finite`
    outward_bias: Tensor
    finite: Tensor  # both sides are
    mismatch: Tensor  # a NaN or an infinity, on either side, that correct rounding does not give
    correct: Tensor
    wrong_zero: Tensor
    distance: Tensor
    # Both are 0 unless `finite`. They are in units of `scale`, which is 1 except where float64
    # would overflow.
    noise: Tensor
    signal: Tensor
    scale: Tensor

    @property
    def absolute(self) -> Tensor:
        return self.noise * self.scale

    @property
    def relative(self) -> Tensor:
        return torch.where(self.noise == 0, 0.0, self.noise / self.signal)


def score(pairs: Pairs) -> Scores:
    """Score every element, the unknown ones too."""
    if not pairs.is_complex:
        return _score_real(pairs)
    real, imaginary = (_score_real(_component(pairs, axis)) for axis in (0, 1))
    finite = real.finite & imaginary.finite
    largest = real.noise.maximum(real.signal).maximum(imaginary.noise).maximum(imaginary.signal)
    scale = torch.where(largest > 2.0**1020, 4.0, torch.ones_like(largest))

    def modulus(first: Tensor, second: Tensor) -> Tensor:
        both = torch.hypot(first * (real.scale / scale), second * (imaginary.scale / scale))
        return torch.where(finite, both, 0.0)

    actual, value = pairs.actual.to(torch.complex128), pairs.value.to(torch.complex128)
    same = (actual == value) | (actual.isnan() & value.isnan())
    noise = modulus(real.noise, imaginary.noise)
    worse = imaginary.signed_ulp.abs() > real.signed_ulp.abs()
    return Scores(
        signed_ulp=torch.where(worse, imaginary.signed_ulp, real.signed_ulp),
        bias=torch.where(finite, (real.bias + imaginary.bias) / 2, 0.0),
        outward_bias=torch.where(finite, (real.outward_bias + imaginary.outward_bias) / 2, 0.0),
        finite=finite,
        mismatch=real.mismatch | imaginary.mismatch,
        correct=real.correct & imaginary.correct,
        wrong_zero=real.wrong_zero | imaginary.wrong_zero,
        distance=torch.where(finite, noise * scale, torch.where(same, 0.0, (actual - value).abs())),
        noise=noise,
        signal=modulus(real.signal, imaginary.signal),
        scale=scale,
    )


def _component(pairs: Pairs, axis: int) -> Pairs:
    def part(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_real(tensor)[..., axis]
        return torch.zeros_like(tensor) if axis else tensor

    return pairs.map(part)


def _score_real(pairs: Pairs) -> Scores:
    fmt = pairs.format
    actual, excess = _widen(pairs.actual, pairs.actual_residual)
    value, residual = _widen(pairs.value, pairs.residual)
    finite = actual.isfinite() & value.isfinite()

    difference = actual - value
    overflowed = finite & difference.isinf()
    scale = torch.where(overflowed, 2.0, torch.ones_like(value))
    error = torch.where(overflowed, actual / 2 - value / 2, difference)
    if excess is not None:
        error = error + (excess if residual is None else excess - residual)
    elif residual is not None:
        error = error - residual
    error = torch.where(finite, error, 0.0)

    if fmt is None:
        gap, rounded = torch.ones_like(value), value.round()
        beyond = actual - rounded
        if excess is not None:
            beyond = beyond + excess
        if residual is not None:
            beyond = beyond - residual.round()
        correct = (beyond == 0) | (actual == value) & ~finite
    else:
        gap, rounded = _gap(value, residual, fmt), round_to_format(value, fmt, residual)
        beyond = actual - rounded
        own = actual if pairs.is_in_format else round_to_format(actual, fmt, excess)
        correct = own == rounded
        if not fmt.has_infinity:
            correct = correct | (finite & own.isnan() & rounded.isnan())
    matched = (actual == rounded) | (actual == value) | (actual.isnan() & rounded.isnan())
    mismatch = ~finite & ~matched
    signed = torch.where(finite, error / gap * scale, 0.0)
    # Correct rounding scores 0 where it overflows, so there the whole error is beyond it.
    bias = torch.where(finite & beyond.isfinite(), beyond / gap, signed)
    same = (actual == value) | (actual.isnan() & value.isnan())
    wrong_zero = (actual == 0) & (rounded == 0) & (_is_negative(actual) != _is_negative(value))
    one_zero = fmt is not None and fmt.specials == Specials.UNSIGNED_ZERO
    if one_zero or is_integer(pairs.actual.dtype) or is_integer(pairs.value.dtype):
        wrong_zero = torch.zeros_like(wrong_zero)
    return Scores(
        signed_ulp=torch.where(mismatch, math.inf, signed),
        bias=bias,
        outward_bias=torch.where(value < 0, -bias, torch.where(value > 0, bias, 0.0)),
        finite=finite,
        mismatch=mismatch,
        correct=torch.where(finite, correct, matched),
        wrong_zero=wrong_zero,
        distance=torch.where(finite, error * scale, torch.where(same, 0.0, difference)).abs(),
        noise=error.abs(),
        signal=torch.where(finite, value.abs() / scale, 0.0),
        scale=scale,
    )


def _is_negative(value: Tensor) -> Tensor:
    return value.view(torch.int64) < 0


def _gap(value: Tensor, residual: Tensor | None, fmt: Format) -> Tensor:
    if residual is None:
        return ulp(value, fmt)
    # A truth just short of a power of two lies in the binade below that of its float64 value.
    inward = ((value > 0) & (residual < 0)) | ((value < 0) & (residual > 0))
    return ulp((value.view(torch.int64) - inward.long()).view(torch.float64), fmt)


def _widen(tensor: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """float64, with the bits of 64-bit integers that it cannot hold as the residual."""
    if tensor.dtype not in (torch.int64, torch.uint64):
        return tensor.double(), residual
    bits = tensor.view(torch.int64)
    upper = bits >> 32 if tensor.dtype == torch.int64 else (bits >> 32) & 0xFFFFFFFF
    high, low = upper.double() * 2.0**32, (bits & 0xFFFFFFFF).double()
    head = high + low
    return head, (high - head) + low
