"""Proofs in float64 for linear algebra and FFT, so that Arb is needed only where they fall short.

LAPACK only proposes an answer here. The bounds come from matrix products, whose error for n terms
is at most n·2⁻⁵³·Σ|term| in any order. Each function takes the midpoints and radii of a batch of
matrices, and returns those of the results.
"""

from __future__ import annotations

import functools
from math import inf, pi

import torch
from torch import Tensor

from accuracy.oracle.enclosures import interval_sums
from accuracy.oracle.enclosures.interval import EPSILON, TINY, Interval

Ball = tuple[Tensor, Tensor]

# Pays for the roundings of a bound's own few sums and products of positive terms.
_SAFE = 1 + 2.0**-20
_RADIX, _LARGEST_PRIME = 16, 1024


def _product(a: Tensor, b: Tensor) -> Ball:
    """a·b with an error of about one rounding of the result, which residuals need."""
    if a.is_complex():
        stacked = torch.cat([torch.cat([b.real, b.imag], -1), torch.cat([-b.imag, b.real], -1)], -2)
        middle, radius = _product(torch.cat([a.real, a.imag], -1), stacked)
        return torch.complex(*middle.chunk(2, -1)), torch.add(*radius.chunk(2, -1))
    a, b = a.resolve_neg(), b.resolve_neg()
    return interval_sums.matmul(
        Interval(a, a, tame=True), Interval(b, b, tame=True), tight=True
    ).ball()


def _distance(target: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A bound on |target − a·b|, from a plain product."""
    rounding = (a.abs() @ b.abs()) * ((2 * a.shape[-1] + 4) * EPSILON)
    return ((target - a @ b).abs() + rounding + a.shape[-1] * TINY) * _SAFE


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _norm(magnitudes: Tensor) -> Tensor:
    """A bound on the spectral norm that squares nothing: the larger of the 1- and ∞-norms."""
    return torch.cat([magnitudes.sum(-1), magnitudes.sum(-2)], -1).amax(-1, keepdim=True) * _SAFE


def solve(system: Tensor, radius: Tensor) -> Ball:
    """With R near A⁻¹ and C = I − RA, the error e of x satisfies e = R(b − Ax) + Ce."""
    size = system.shape[-2]
    a, b, a_radius, b_radius = (
        system[..., :size],
        system[..., size:],
        radius[..., :size],
        radius[..., size:],
    )
    inverse = torch.linalg.inv_ex(a).inverse
    x = inverse @ b
    x = x + inverse @ (b - a @ x)
    product, rounding = _product(a, x)
    residual = b - product
    correction = inverse @ residual
    vague = rounding + b_radius + a_radius @ x.abs() + residual.abs() * ((2 * size + 6) * EPSILON)
    vague = inverse.abs() @ vague + size * TINY
    shrink = (_distance(_identity(a), inverse, a) + inverse.abs() @ a_radius).sum(
        -1, keepdim=True
    ) * _SAFE
    worst = shrink.amax(-2, keepdim=True)
    largest = (correction.abs() + vague).amax(-2, keepdim=True) / (1 - worst)
    error = (vague + shrink * largest) * _SAFE + (x + correction).abs() * EPSILON
    return x + correction, error.where(worst < 0.5, inf)


def _around(values: Tensor, left: Tensor, a: Tensor, radius: Tensor, right: Tensor) -> Ball:
    """Weyl's inequality, for A ≈ left·diag(values)·rightᴴ with nearly orthonormal columns.

    Factors with ‖QᴴQ − I‖ ≤ δ change each singular value or eigenvalue by a share of at most δ.
    """
    scaled = left * values[..., None, :]
    product, rounding = _product(scaled, right.mH)
    rounding = rounding + scaled.abs() @ right.mH.abs() * EPSILON + values.shape[-1] * TINY
    defects = []
    for q in (left,) if right is left else (left, right):
        gram, error = _product(q.mH, q)
        defects.append(_norm((gram - _identity(gram)).abs() + error))
    defect = functools.reduce(torch.maximum, defects)
    error = _norm((a - product).abs() + rounding + radius) + values.abs() * defect
    return values, (error * _SAFE).where(defect < 0.5, inf)


def singular_values(a: Tensor, radius: Tensor) -> Ball:
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    return _around(values.abs().sort(descending=True).values, left, a, radius, right.mH)


def hermitian_eigenvalues(lower: Tensor, radius: Tensor) -> Ball:
    a = lower.tril(-1) + lower.tril(-1).mH + lower.real.diagonal(0, -2, -1).diag_embed()
    values, vectors = torch.linalg.eigh(a)
    return _around(values.sort().values, vectors, a, radius.tril() + radius.tril(-1).mT, vectors)


def _roots(rows: int, columns: int, order: int, device: torch.device) -> Tensor:
    """exp(−2πi·jk/order). Angles err by 10 EPSILON and sines by 4 more, so each entry by 20."""
    turns = (
        torch.outer(torch.arange(rows, device=device), torch.arange(columns, device=device)) % order
    )
    angles = turns.double() * (-2 * pi / order)
    return torch.complex(angles.cos(), angles.sin())


def _cooley_tukey(x: Tensor) -> tuple[Tensor, float]:
    """The transform of each row, and a bound on its errors as a share of Σ|x|.

    One path leads from each input to each output, so the relative errors of the stages add up.
    """
    size = x.shape[-1]
    if size == 1:
        return x, 0.0
    factors = (*range(_RADIX, 1, -1), *range(_RADIX + 1, min(size, _LARGEST_PRIME) + 1))
    radix = next((factor for factor in factors if size % factor == 0), None)
    if radix is None:
        return x, inf
    columns = _roots(radix, radix, radix, x.device) @ x.unflatten(-1, (radix, -1))
    rest, share = _cooley_tukey(columns * _roots(radix, size // radix, size, x.device))
    return rest.mT.flatten(-2), share + (2 * radix + 48) * EPSILON


def fourier_transform(x: Tensor, radius: Tensor) -> Ball:
    result, share = _cooley_tukey(x)
    return result, (x.abs() * share + radius + TINY).sum(-1, keepdim=True) * _SAFE
