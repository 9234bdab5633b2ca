"""Linear systems, inverses, determinants, and the triangular factorisations."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import NoValue
from accuracy.oracle.rules import arb_matrices, verification
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.matrix_rows import MatrixFunction
from accuracy.oracle.rules.ranking import certain
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.values import Complex, Discrete, Value


def _cubic(m: int, n: int) -> float:
    return m * n * (1 + min(m, n) / 25)


def _elimination(n: int) -> float:
    """Each entry is updated n times."""
    return max(1.0, n**0.5 / 2)


def _solve_float64(system: Tensor) -> Tensor:
    size = system.shape[-2]
    return torch.linalg.solve_ex(system[..., :size], system[..., size:]).result


def _lu_float64(a: Tensor) -> Tensor:
    a = a.clone()
    for k in range(min(a.shape[-2:])):
        column = a[:, k + 1 :, k : k + 1]
        column.copy_((column / a[:, k : k + 1, k : k + 1]).where(column != 0, 0))
        a[:, k + 1 :, k + 1 :] -= column * a[:, k : k + 1, k + 1 :]
    return a


def _cholesky_float64(a: Tensor) -> Tensor:
    lower, failed_at = torch.linalg.cholesky_ex(a)
    rows = torch.arange(1, a.shape[-1] + 1, device=a.device)
    failed = (failed_at[:, None] > 0) & (rows >= failed_at[:, None])
    return lower.mH.masked_fill(failed[..., None], torch.nan)


_SOLVE = MatrixFunction(
    "the solution of a linear system",
    _solve_float64,
    arb_matrices.solve,
    lambda m, n: (m, n - m),
    _cubic,
    verification.solve,
    roughness=_elimination,
)
_DETERMINANT = MatrixFunction(
    "a determinant",
    torch.linalg.det,
    arb_matrices.determinant,
    lambda m, n: (),
    _cubic,
    roughness=_elimination,
)
_LOG_DETERMINANT = MatrixFunction(
    "a determinant",
    lambda a: torch.stack(torch.linalg.slogdet(a), -1),
    arb_matrices.sign_and_log_determinant,
    lambda m, n: (2,),
    _cubic,
    roughness=_elimination,
)
_LU = MatrixFunction(
    "an LU factorisation",
    _lu_float64,
    arb_matrices.lu,
    lambda m, n: (m, n),
    _cubic,
    roughness=_elimination,
)
_CHOLESKY = MatrixFunction(
    "a Cholesky factor", _cholesky_float64, arb_matrices.cholesky, lambda m, n: (m, n), _cubic
)


def adjoint(a: Value) -> Value:
    return a.mT.conj()


def identity(math: Math, size: int) -> Value:
    return math.lift(torch.eye(size))


def triangle(a: Value, upper: bool, unit: bool = False) -> Value:
    """One triangle of `a`. With `unit`, ones stand on the diagonal."""
    part = a.move(lambda t: t.triu() if upper else t.tril())
    return a.math.where(torch.eye(*a.shape[-2:], dtype=torch.bool), 1.0, part) if unit else part


def as_columns(a: Value, b: Value) -> tuple[Value, bool]:
    """A right-hand side as a matrix, and whether PyTorch takes it for a batch of vectors."""
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return b.unsqueeze(-1) if is_vector else b, is_vector


def _solve(a: Value, b: Value, left: bool = True) -> Value:
    if not left:
        return _solve(a.mT, b.mT).mT
    math, batch = a.math, torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1) for x in (a, b))
    if b.shape.numel() == 0:
        return b
    # Elimination is blind to the scale of a column, so its bounds and budget must be too.
    system, size = math.cat([a, b], -1), a.shape[-1]
    sizes = math.approximate(system).abs().amax(-2, keepdim=True)
    scales = sizes.log2().nan_to_num(0, 0, 0).round().clamp(-126, 126).exp2().float()
    return _SOLVE(system * (1 / scales)) * (1 / scales[..., :size].mT) * scales[..., size:]


def _first(failures: Discrete) -> Discrete:
    """LAPACK's `info`: the first failure along the last dimension, counted from 1, or else 0."""
    clear = (~failures.tensor).cumprod(-1).sum(-1)
    unsure = (failures.doubt & (certain(failures).cumsum(-1) == 0)).any(-1)
    return Discrete((clear + 1) % (failures.shape[-1] + 1), unsure if unsure.any() else None)


def _regular(x: Value) -> Discrete | int:
    """The `info` of a solver. A solution is only ever enclosed where the matrix is regular."""
    if not x.math.wants(x.math.step.slots[-1]):
        return 0
    is_nan = x.math.isnan(x)
    unsure = (is_nan.tensor | is_nan.doubt).flatten(-2).any(-1).sum_to_size(
        x.math.step.outputs[-1].shape
    ) > 0
    return Discrete(torch.zeros_like(unsure, dtype=torch.int32), unsure if unsure.any() else None)


def _diagonal(a: Value) -> Value:
    return a.move(lambda t: t.diagonal(0, -2, -1))


def _row_order(pivots: Tensor, size: int) -> Tensor:
    """The row that LAPACK's exchanges bring to each place."""
    order = torch.arange(size, device=pivots.device).repeat(*pivots.shape[:-1], 1)
    for place, other in enumerate(pivots.long().unsqueeze(-2).unbind(-1)):
        displaced = order[..., place : place + 1].clone()
        order[..., place : place + 1] = order.gather(-1, other - 1)
        order.scatter_(-1, other - 1, displaced)
    return order


def _reordered(a: Value, order: Tensor) -> Value:
    shape = (*torch.broadcast_shapes(a.shape[:-2], order.shape[:-1]), *a.shape[-2:])
    return a.expand(*shape).gather(-2, order[..., None].expand(shape))


def _factor(a: Value, pivot: bool = True) -> tuple[Value, Tensor]:
    """LU with the pivots that float64 chooses."""
    pivots = torch.arange(1, min(a.shape[-2:]) + 1).expand(*a.shape[:-2], -1)
    if pivot:
        pivots = torch.linalg.lu_factor_ex(a.math.approximate(a).nan_to_num(0, 0, 0)).pivots
    return _LU(_reordered(a, _row_order(pivots, a.shape[-2]))), pivots


@functools.cache
def _factors_the_transpose(op: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Some operators save a copy by factoring Aᵀ of a contiguous A, and their gradients know it."""
    a = torch.tensor([[2, 1], [0, 2]], dtype=dtype, device=device)
    results = op(a, a) if op.overloadpacket is aten._linalg_solve_ex else op(a)
    saved = results[-3] if op.overloadpacket is aten._linalg_solve_ex else results[-2]
    return bool(saved[0, 1] == 0)


def _saved_factors(math: Math, a: Value, slot: int) -> tuple[Any, Any]:
    """The factors that an operator keeps for its gradient, for which any pivots will do."""
    if not (math.wants(slot) or math.wants(slot + 1)):
        return 0.0, 0
    ref = math.step.operands[0]
    contiguous = torch.empty_strided(ref.shape, ref.strides, device="meta").is_contiguous()
    return _factor(
        a.mT if contiguous and _factors_the_transpose(math.step.op, ref.dtype, ref.device) else a
    )


@rule(aten._linalg_solve_ex)
def solve(math: Math, a: Value, b: Value, *, left: bool, check_errors: bool) -> tuple[Any, ...]:
    b, is_vector = as_columns(a, b)
    x = _solve(a, b, left)
    return x.squeeze(-1) if is_vector else x, *_saved_factors(math, a, 1), _regular(x)


@rule(aten.linalg_inv_ex)
def inverse(math: Math, a: Value, *, check_errors: bool) -> tuple[Any, ...]:
    x = _solve(a, identity(math, a.shape[-1]))
    return x, _regular(x)


@rule(aten.linalg_solve_triangular)
def solve_triangular(
    math: Math, a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    return _solve(triangle(a, upper, unitriangular), b, left)


@rule(aten.triangular_solve)
def triangular_solve(
    math: Math, b: Value, a: Value, upper: bool, transpose: bool, unit: bool
) -> tuple[Value, Value]:
    part = triangle(a, upper, unit)
    return _solve(part.mT if transpose else part, b), a


@rule(aten.cholesky_solve)
def cholesky_solve(math: Math, b: Value, factor: Value, upper: bool) -> Value:
    lower = triangle(adjoint(factor) if upper else factor, upper=False)
    return _solve(adjoint(lower), _solve(lower, b))


@rule(aten.cholesky_inverse)
def cholesky_inverse(math: Math, factor: Value, upper: bool) -> Value:
    return cholesky_solve(math, identity(math, factor.shape[-1]), factor, upper)


@rule(aten.linalg_lu_solve)
def lu_solve(
    math: Math, lu: Value, pivots: Tensor, b: Value, *, left: bool, adjoint: bool
) -> Value:
    # XA = B is AᵀXᵀ = Bᵀ, so the four cases are two, each with or without conjugates.
    lu, b = lu.conj() if adjoint else lu, b if left else b.mT
    lower, upper = triangle(lu, upper=False, unit=True), triangle(lu, upper=True)
    order = _row_order(pivots, lu.shape[-1])
    if left != adjoint:
        x = _solve(upper, _solve(lower, _reordered(b, order)))
    else:
        x = _reordered(_solve(lower.mT, _solve(upper.mT, b)), order.argsort(-1))
    return x if left else x.mT


@rule(aten._linalg_det)
def determinant(math: Math, a: Value) -> tuple[Any, ...]:
    return _DETERMINANT(a) if a.shape[-1] else 1.0, *_saved_factors(math, a, 1)


@rule(aten._linalg_slogdet)
def log_determinant(math: Math, a: Value) -> tuple[Any, ...]:
    both = _LOG_DETERMINANT(a)
    return both[..., 0] if a.shape[-1] else 1.0, both[..., 1].real, *_saved_factors(math, a, 2)


@rule(aten.linalg_cholesky_ex)
def cholesky_ex(
    math: Math, a: Value, *, upper: bool, check_errors: bool = False
) -> tuple[Value, Discrete]:
    factor = triangle(_CHOLESKY(triangle(adjoint(a) if upper else a, upper=False)), upper=True)
    info = _first(math.isnan(_diagonal(factor).real))
    if (failed := (info.tensor > 0) & ~info.doubt).any():
        factor = math.forget(factor, failed[..., None, None], "the matrix is not positive definite")
    return factor if upper else adjoint(factor), info


@rule(aten.cholesky)
def cholesky(math: Math, a: Value, upper: bool) -> Value:
    return cholesky_ex(math, a, upper=upper)[0]


@rule(aten.linalg_lu_factor_ex)
def lu_factor(
    math: Math, a: Value, *, pivot: bool, check_errors: bool = False
) -> tuple[Value, Discrete, Discrete]:
    lu, pivots = _factor(a, pivot)
    info = _first(math.equal(_diagonal(lu), 0))
    if not pivot:
        return lu, Discrete(pivots), info
    # Each pivot was the largest of its column, by LAPACK's measure |re| + |im|.
    rows, columns = torch.tril_indices(a.shape[-2], pivots.shape[-1], -1)
    rivals, chosen = abs(lu.real[..., rows, columns]), math.lift(1.0)
    if isinstance(lu, Complex):
        entries = (lu[..., rows, columns] * lu[..., columns, columns], lu[..., columns, columns])
        rivals, chosen = (abs(x.real) + abs(x.imag) for x in entries)
    unproven = ~certain(rivals <= chosen).all(-1)
    if (~certain(rivals < chosen).all(-1) & ~unproven).any():
        math.caveats.add("ambiguous")
    if not unproven.any():
        return lu, Discrete(pivots), info
    return (
        math.forget(lu, unproven[..., None, None]),
        Discrete(pivots, unproven[..., None].expand(pivots.shape)),
        Discrete(info.tensor, info.doubt | unproven),
    )


def _unpacked(lu: Value, pivots: Discrete) -> tuple[Value, Value, Value]:
    math, size = lu.math, min(lu.shape[-2:])
    permutation = torch.eye(lu.shape[-2])[_row_order(pivots.tensor, lu.shape[-2])].mT
    unsure = None if pivots.unsure is None else pivots.doubt.any(-1)[..., None, None]
    lower, upper = (
        triangle(lu[..., :size], upper=False, unit=True),
        triangle(lu[..., :size, :], upper=True),
    )
    return math.forget(math.lift(permutation), unsure), lower, upper


@rule(aten.lu_unpack)
def lu_unpack(math: Math, lu: Value, pivots: Discrete, data: bool, permutation: bool) -> list[Any]:
    parts = _unpacked(lu, pivots if permutation else Discrete(torch.ones(0)))
    return [
        x if wanted else 0.0 for x, wanted in zip(parts, (permutation, data, data), strict=True)
    ]


@rule(aten.linalg_lu)
def lu(math: Math, a: Value, *, pivot: bool) -> tuple[Any, ...]:
    permutation, lower, upper = _unpacked(*lu_factor(math, a, pivot=pivot)[:2])
    return permutation if pivot else 0.0, lower, upper


@rule(aten.linalg_ldl_factor_ex)
def ldl_factor(math: Math, a: Value, **options: Any) -> Any:
    raise NoValue(
        "LDL factors depend on the library's choice of pivots; state fn with "
        "torch.linalg.solve and pass the LDL route as a backend"
    )


def _ldl_layout(pivots: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """From LAPACK's `sytrf` pivots: the order of rows, the row that holds each entry of L once
    the later exchanges are applied to its column, and a mask of D's lower triangle."""
    size, start = len(pivots), 0
    order, rows = torch.arange(size), torch.arange(size)[:, None].repeat(1, size)
    blocks = torch.eye(size, dtype=torch.bool)
    while start < size:
        last = start + (pivots[start] < 0)  # a negative pivot opens a block of two
        pair = [last, abs(pivots[start]) - 1]
        order[pair], rows[pair, :start] = order[pair[::-1]], rows[pair[::-1], :start]
        blocks[last, start], start = True, last + 1
    return order, rows, blocks


@rule(aten.linalg_ldl_solve)
def ldl_solve(math: Math, factors: Value, pivots: Tensor, b: Value, *, hermitian: bool) -> Value:
    if factors.shape.numel() == 0 or b.shape.numel() == 0:
        return math.lift(0.0)
    layouts = map(_ldl_layout, pivots.reshape(-1, pivots.shape[-1]).tolist())
    order, rows, blocks = (
        torch.stack(x).view(*pivots.shape[:-1], *x[0].shape) for x in zip(*layouts, strict=True)
    )
    eye, flip = (
        torch.eye(factors.shape[-1], dtype=torch.bool),
        adjoint if hermitian else lambda x: x.mT,
    )
    lower = triangle(math.where(blocks, 0.0, factors.gather(-2, rows)), upper=False, unit=True)
    beside = math.where(blocks & ~eye, factors, 0.0)
    middle = math.where(eye, factors.real if hermitian else factors, beside + flip(beside))
    x = _solve(flip(lower), _solve(middle, _solve(lower, _reordered(b, order))))
    return _reordered(x, order.argsort(-1))
