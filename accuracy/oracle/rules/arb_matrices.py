"""Arb's real and complex ball matrices: their basics, linear systems and triangular factors."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf, nan
from typing import Any

from flint import acb, acb_mat, arb, fmpq_mat

from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.numbers import UNKNOWN, ZERO

Matrix = Any  # an `arb_mat` or an `acb_mat`
Entry = Any  # an `arb` or an `acb`
Table = list[list[Entry]]

# Larger matrices are split, so that Arb's own products do most of the work.
_LARGEST_UNBLOCKED = 24


def conjugate(x: Entry) -> Entry:
    return x.conjugate() if type(x) is acb else x


def adjoint_of(a: Matrix) -> Matrix:
    return a.transpose().conjugate() if type(a) is acb_mat else a.transpose()


def identity_like(like: Matrix, size: int) -> Matrix:
    return type(like)(size, size, [int(i == j) for i in range(size) for j in range(size)])


def frobenius(entries: Iterable[Entry]) -> arb:
    """An upper bound on the Frobenius norm, and so on the spectral norm."""
    return sum((x.abs_upper() ** 2 for x in entries), ZERO).upper().sqrt().upper()


def ball_around_zero(like: Matrix, radius: arb) -> Entry:
    """A ball around zero that holds every entry of modulus up to `radius`."""
    ball = arb(0, radius.upper())
    return acb(ball, ball) if type(like) is acb_mat else ball


def take_columns(a: Matrix, columns: slice) -> Matrix:
    return type(a)([row[columns] for row in a.tolist()])


def hermitian_from(a: Matrix) -> Matrix:
    """The Hermitian matrix that has the lower triangle of `a`."""
    rows = a.tolist()
    return type(a)(
        [
            [*row[:i], row[i].real, *(conjugate(x[i]) for x in rows[i + 1 :])]
            for i, row in enumerate(rows)
        ]
    )


def in_fractions(rows: Table) -> fmpq_mat | None:
    fractions: Table = [[numbers.to_fraction(x) for x in row] for row in rows]
    return None if any(x is None for row in fractions for x in row) else fmpq_mat(fractions)


def nullity(a: Matrix) -> int:
    """How far an exact matrix falls short of full rank; 0 for one that is not exact."""
    rows, copies = a.tolist(), 1
    if type(a) is acb_mat:
        real, imag = a.real.tolist(), a.imag.tolist()
        rows = [p + [numbers.negate(x) for x in q] for p, q in zip(real, imag, strict=True)]
        rows, copies = rows + [q + p for p, q in zip(real, imag, strict=True)], 2
    exact = in_fractions(rows)
    return 0 if exact is None else min(a.nrows(), a.ncols()) - exact.rref()[1] // copies


def solve(system: Matrix) -> list[Entry]:
    """X of AX = B, from [A | B]."""
    size = system.nrows()
    return (
        take_columns(system, slice(size)).solve(take_columns(system, slice(size, None))).entries()
    )


def determinant(a: Matrix) -> list[Entry]:
    result = a.det()
    return [type(result)(0) if result.contains(0) and nullity(a) else result]


def sign_and_log_determinant(a: Matrix) -> list[Entry]:
    (result,) = determinant(a)
    if result.is_zero():
        return [0.0, -inf]
    return [result.sgn(), abs(result).log()]


def _eliminate(rows: Table, kind: type) -> Table:
    """L below the diagonal and U from it upwards, without exchanging rows."""
    size = min(len(rows), len(rows[0]))
    if size > _LARGEST_UNBLOCKED:
        return _eliminate_in_blocks(rows, kind, size // 2)
    for k, pivot_row in enumerate(rows[:size]):
        for row in rows[k + 1 :]:
            if not row[k].is_zero():
                row[k] = factor = row[k] / pivot_row[k]
                row[k + 1 :] = [
                    x - factor * y for x, y in zip(row[k + 1 :], pivot_row[k + 1 :], strict=True)
                ]
    return rows


def _eliminate_in_blocks(rows: Table, kind: type, half: int) -> Table:
    top, bottom = rows[:half], rows[half:]
    corner = _eliminate([row[:half] for row in top], kind)
    lower = kind([[*row[:i], 1, *[0] * (half - i - 1)] for i, row in enumerate(corner)])
    upper = kind([[*[0] * i, *row[i:]] for i, row in enumerate(corner)])
    right = lower.solve(kind([row[half:] for row in top]))
    below = upper.transpose().solve(kind([row[:half] for row in bottom]).transpose()).transpose()
    rest = _eliminate((kind([row[half:] for row in bottom]) - below * right).tolist(), kind)
    return [p + q for p, q in zip(corner + below.tolist(), right.tolist() + rest, strict=True)]


def lu(a: Matrix) -> list[Entry]:
    return [x for row in _eliminate(a.tolist(), type(a)) for x in row]


def cholesky(a: Matrix) -> list[Entry]:
    """The adjoint of the lower factor, with NaN from the first pivot that is not positive."""
    size, entries = a.nrows(), list[Entry]()
    for i, row in enumerate(_eliminate(hermitian_from(a).tolist(), type(a))):
        pivot = row[i].real
        if not pivot > 0:
            return entries + [nan if pivot <= 0 else UNKNOWN] * (size * (size - i))
        root = pivot.sqrt()
        entries += [*[ZERO] * i, root, *(x / root for x in row[i + 1 :])]
    return entries
