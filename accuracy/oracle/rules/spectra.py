"""Singular values, eigenvalues, least squares, the matrix exponential and Householder products."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.rules import arb_spectra, verification
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.linear_systems import adjoint, as_columns, triangle
from accuracy.oracle.rules.matrix_rows import MatrixFunction
from accuracy.oracle.rules.ranking import certain
from accuracy.oracle.rules.reductions import squared_size
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Complex, Discrete, Value

_HIDE_THEIR_VECTORS = {
    "linalg_svdvals",
    "linalg_eigvalsh",
    "linalg_matrix_norm",
    "linalg_norm",
    "linalg_cond",
    "norm",
    "nuclear_norm",
}


def _not_unique(what: str, instead: str) -> NoValue:
    return NoValue(
        f"{what} are not unique (signs, phases and bases of repeated values are free); "
        f"compare {instead}, or let fn return the matrix and pass "
        "the product of the factors as a backend"
    )


def _iterated(m: int, n: int) -> float:
    """Several rounds of matrix products, each with a pass over the entries in Python."""
    return m * n * (15 + min(m, n) / 5)


def _sweeps(n: int) -> float:
    """An iteration passes over the whole matrix many times."""
    return 1 + n**0.5 / 2


def _eigenvectors_float64(a: Tensor) -> Tensor:
    vectors = torch.linalg.eigh(a).eigenvectors
    return vectors * (a.new_tensor([arb_spectra.weights(a.shape[-1])]) @ vectors).sgn().conj()


def _eigenvalues_float64(guided: Tensor) -> Tensor:
    found, guides = torch.linalg.eigvals(guided[..., :-1]), guided[..., -1]
    places = list(map(arb_spectra.nearest, found.tolist(), guides.tolist()))
    return found.gather(-1, torch.tensor(places, device=found.device))


_SINGULAR_VALUES = MatrixFunction(
    "a singular value",
    torch.linalg.svdvals,
    arb_spectra.singular_values,
    lambda m, n: (min(m, n),),
    _iterated,
    verification.singular_values,
    real_result=True,
    roughness=_sweeps,
)
_HERMITIAN_EIGENVALUES = MatrixFunction(
    "an eigenvalue",
    torch.linalg.eigvalsh,
    arb_spectra.hermitian_eigenvalues,
    lambda m, n: (m,),
    _iterated,
    verification.hermitian_eigenvalues,
    real_result=True,
    roughness=_sweeps,
)
_EIGENVECTORS = MatrixFunction(
    "an eigenvector",
    _eigenvectors_float64,
    arb_spectra.hermitian_eigenvectors,
    lambda m, n: (m, m),
    _iterated,
    roughness=_sweeps,
)
_EIGENVALUES = MatrixFunction(
    "an eigenvalue",
    _eigenvalues_float64,
    arb_spectra.eigenvalues,
    lambda m, n: (m,),
    lambda m, n: 2 * m**3,
    roughness=lambda n: 2 * _sweeps(n),
)
_EXPONENTIAL = MatrixFunction(
    "the matrix exponential",
    torch.linalg.matrix_exp,
    lambda a: a.exp().entries(),
    lambda m, n: (m, n),
    _iterated,
    roughness=lambda n: 1.5 * _sweeps(n),
)


@functools.cache
def _pseudoinverse_of_rank(rank: int) -> MatrixFunction:
    def float64(a: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
        return (right[:, :rank].mH / values[:, None, :rank]) @ left[..., :rank].mH

    exact = functools.partial(arb_spectra.pseudoinverse, rank)
    return MatrixFunction(
        "a pseudoinverse", float64, exact, lambda m, n: (n, m), _iterated, roughness=_sweeps
    )


def _only_for_gradients(math: Math) -> bool:
    """Whether the vectors can reach nothing but a gradient of the values, in which signs cancel."""
    return math.step.called in _HIDE_THEIR_VECTORS


def _singular_vectors(math: Math, a: Value, values: Value) -> tuple[Value, Value]:
    if a.shape[-2] < a.shape[-1]:
        return _singular_vectors(math, adjoint(a), values)[::-1]
    right = _EIGENVECTORS(adjoint(a) @ a).move(lambda t: t.flip(-1))
    values = values.unsqueeze(-2)
    # The left vector of a singular value of zero may be any unit vector.
    positive, anything = certain(values > 0), math.hull(-1.0, 1.0)
    anything = Complex(anything, anything) if isinstance(a, Complex) else anything
    return math.where(positive, a @ right / values, anything), right


@rule(aten._linalg_svd)
def svd(
    math: Math, a: Value, full_matrices: bool, compute_uv: bool, *, driver: str | None
) -> tuple[Any, ...]:
    values = math.maximum(_SINGULAR_VALUES(a), 0)
    if compute_uv and not full_matrices and _only_for_gradients(math):
        left, right = _singular_vectors(math, a, values)
        return left, values, adjoint(right)
    vectors = _not_unique("singular vectors", "torch.linalg.svdvals") if compute_uv else 0.0
    return vectors, values, vectors


@rule(aten._linalg_eigh)
def eigh(math: Math, a: Value, half: str, compute_v: bool) -> tuple[Any, ...]:
    lower = triangle(adjoint(a) if half.upper() == "U" else a, upper=False)
    values = _HERMITIAN_EIGENVALUES(lower)
    if compute_v and _only_for_gradients(math):
        return values, _EIGENVECTORS(lower)
    return values, _not_unique("eigenvectors", "torch.linalg.eigvalsh") if compute_v else 0.0


@rule(aten._linalg_eigvals)
def eigenvalues(math: Math, a: Value) -> Value:
    """They come in no stated order, so they are given in the one that eager finds."""
    if a.shape[-1] > 1:
        math.caveats.add("ambiguous")
    rounded = math.approximate(a).to(math.step.operands[0].dtype).nan_to_num(0, 0, 0)
    guides = torch.linalg.eigvals(rounded.to(math.step.operands[0].device)).nan_to_num(0, 0, 0)
    return _EIGENVALUES(math.cat([a, guides.unsqueeze(-1)], -1))


@rule(aten.linalg_eig)
def eig(math: Math, a: Value) -> tuple[Any, ...]:
    return eigenvalues(math, a), _not_unique("eigenvectors", "torch.linalg.eigvals")


@rule(aten.linalg_qr, aten.geqrf)
def qr(math: Math, a: Value, mode: str = "") -> Any:
    raise _not_unique("the factors of a QR decomposition", "torch.linalg.lstsq")


@rule(aten.linalg_matrix_exp)
def matrix_exp(math: Math, a: Value) -> Value:
    return _EXPONENTIAL(a)


def _pseudoinverse(a: Value, ranks: Tensor) -> Value:
    if a.shape[-2] < a.shape[-1]:
        return _pseudoinverse(a.mT, ranks).mT
    result = a.math.full(a.mT.shape, 0.0)
    for rank in ranks[ranks > 0].unique().tolist():
        result = a.math.where(
            (ranks == rank)[..., None, None], _pseudoinverse_of_rank(rank)(a), result
        )
    return result


def _truncated(math: Math, a: Value, atol: Value, rtol: Value) -> tuple[Value, Any, Value]:
    """The pseudoinverse and rank that the tolerances leave, and all the singular values."""
    values = math.maximum(_SINGULAR_VALUES(a), 0)
    kept = values > math.maximum(atol.unsqueeze(-1), rtol.unsqueeze(-1) * values[..., :1])
    ranks, unsure = (kept.tensor | kept.doubt).sum(-1), kept.doubt.any(-1)
    inverse = _pseudoinverse(a, ranks)
    if not unsure.any():
        return inverse, ranks, values
    return math.forget(inverse, unsure[..., None, None]), Discrete(ranks, unsure), values


def _default_rtol(math: Math, a: Value) -> Value:
    return math.lift(torch.finfo(math.step.dtype).eps * max(a.shape[-2:]))


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(math: Math, a: Value, *, atol: Value | None, rtol: Value | None, hermitian: bool) -> Value:
    atol = math.lift(0.0) if atol is None else atol
    if rtol is None:
        rtol = math.where(atol > 0, 0.0, _default_rtol(math, a))
    if hermitian:
        eye = torch.eye(a.shape[-1], dtype=torch.bool)
        a = math.where(eye, a.real, math.where(torch.ones_like(eye).tril(), a, adjoint(a)))
    return _truncated(math, a, atol, rtol)[0]


@rule(aten.linalg_lstsq)
def lstsq(math: Math, a: Value, b: Value, rcond: float | None, *, driver: str | None) -> list[Any]:
    """Of all least-squares solutions, the shortest."""
    b, is_vector = as_columns(a, b)
    if driver == "gels" or (driver is None and math.step.operands[0].device.type != "cpu"):
        ranks = torch.full(a.shape[:-2], min(a.shape[-2:]))  # this driver assumes full rank
        inverse, values = _pseudoinverse(a, ranks), None
    else:
        rtol = _default_rtol(math, a) if rcond is None else math.lift(rcond)
        if rcond is not None and rcond < 0 and driver in ("gelsd", "gelss"):  # LAPACK's default
            rtol = math.lift(torch.finfo(math.step.dtype).eps)
        inverse, ranks, values = _truncated(math, a, math.lift(0.0), rtol)
    x = inverse @ b
    misfit = a @ x - b
    results = (
        x.squeeze(-1) if is_vector else x,
        math.sum(squared_size(math, misfit), -2),
        ranks,
        values,
    )
    # What a driver does not compute is empty.
    return [
        x if ref.shape.numel() else 0 for x, ref in zip(results, math.step.outputs, strict=True)
    ]


def _reflected(reflectors: Value, scales: Value, x: Value, order: range) -> Value:
    """`x` after each I − τvvᴴ in turn, from the left."""
    vectors = triangle(reflectors, upper=False, unit=True)
    for i in order:
        v = vectors[..., i : i + 1]
        x = x - v * (scales[..., i, None, None] * (adjoint(v) @ x))
    return x


@rule(aten.linalg_householder_product)
def householder_product(math: Math, reflectors: Value, scales: Value) -> Value:
    start = math.lift(torch.eye(*reflectors.shape[-2:])).expand(*reflectors.shape)
    return _reflected(reflectors, scales, start, range(scales.shape[-1])[::-1])


@rule(aten.ormqr)
def ormqr(
    math: Math, reflectors: Value, scales: Value, x: Value, left: bool, transpose: bool
) -> Value:
    if not left:
        return adjoint(ormqr(math, reflectors, scales, adjoint(x), True, not transpose))
    order = range(scales.shape[-1])
    return _reflected(
        reflectors, scales.conj() if transpose else scales, x, order if transpose else order[::-1]
    )
