"""Discrete Fourier transforms, as one forward transform of complex rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import log2, prod

import torch
from flint import acb, acb_mat

from accuracy.oracle.rules import verification
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import along
from accuracy.oracle.rules.matrix_rows import MatrixFunction
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Complex, Value


def _dft(row: acb_mat) -> list[acb]:
    entries = row.entries()
    result = acb.dft(entries)
    if all(x.imag.is_zero() for x in entries):  # no precision would show these to be exactly real
        for k in (0, len(result) // 2) if len(result) % 2 == 0 else (0,):
            result[k] = acb(result[k].real)
    return result


_DFT = MatrixFunction(
    "a Fourier transform",
    torch.fft.fft,
    _dft,
    shape=lambda _, n: (n,),
    cost=lambda _, n: n * log2(n) / 16,
    enclose=verification.fourier_transform,
)


def _transform(x: Value, dims: Sequence[int], forward: bool) -> Value:
    for dim in reversed(dims):
        size = x.shape[dim]
        rows = Complex(x.real, x.imag).movedim(dim, -1)
        if not forward:
            rows = rows[..., -torch.arange(size) % size]
        x = (_DFT(rows.unsqueeze(-2)) if size > 1 else rows).movedim(-1, dim)
    return x


def _normalised(math: Math, x: Value, dims: Sequence[int], normalization: int) -> Value:
    """ATen's modes are none, by the root of the size, and by the size."""
    size = prod(x.shape[dim] for dim in dims)
    return x / (size if normalization == 2 else math.sqrt(size)) if normalization else x


@rule(aten._fft_c2c, axes=along)
def complex_to_complex(
    math: Math, x: Value, dims: list[int], normalization: int, forward: bool
) -> Value:
    return _normalised(math, _transform(x, dims, forward), dims, normalization)


@rule(aten._fft_r2c, axes=along)
def real_to_complex(
    math: Math, x: Value, dims: list[int], normalization: int, onesided: bool
) -> Value:
    result, last = complex_to_complex(math, x, dims, normalization, True), dims[-1]
    return result.move(lambda t: t.narrow(last, 0, t.shape[last] // 2 + 1)) if onesided else result


@rule(aten._fft_c2r, axes=along)
def complex_to_real(math: Math, x: Value, dims: list[int], normalization: int, size: int) -> Value:
    half = _transform(x, dims[:-1], False).movedim(dims[-1], -1)
    # The imaginary parts of the zero and Nyquist frequencies are ignored, even if they are NaN.
    paired = torch.arange(1, (size + 1) // 2)
    middle = half.real[..., (size + 1) // 2 : size // 2 + 1]
    whole = math.cat(
        [half.real[..., :1], half[..., paired], middle, half[..., paired.flip(0)].conj()], -1
    )
    return _normalised(
        math, _transform(whole, [-1], False).real.movedim(-1, dims[-1]), dims, normalization
    )
