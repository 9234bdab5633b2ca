"""Proved eigenvalues, singular values and pseudoinverses of Arb's ball matrices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from flint import acb, acb_mat, arb, ctx

from accuracy.oracle.enclosures.numbers import UNKNOWN, ZERO
from accuracy.oracle.rules.arb_matrices import (
    Entry,
    Matrix,
    Table,
    adjoint_of,
    ball_around_zero,
    conjugate,
    frobenius,
    hermitian_from,
    identity_like,
    in_fractions,
    nullity,
    take_columns,
)

# Diagonal entries closer than this many times the off-diagonal part are rotated together.
_CLUSTER = 2**16


@dataclass(frozen=True)
class _Spectrum:
    """A unitary U within `defect` of `vectors` makes UᴴAU lie within `error` of diag(`values`).

    Both are spectral norms. By Weyl's inequality the k-th smallest eigenvalue is then within
    `error` of the k-th smallest value, however the eigenvalues cluster.
    """

    values: list[arb]
    error: arb
    vectors: Matrix
    defect: arb

    def eigenvalues(self, source: Matrix) -> list[arb]:
        """Ascending, and exactly zero where the rank of `source` proves it."""
        balls = [arb(x, self.error) for x in sorted(self.values)]
        small = sum(x.contains(0) for x in balls)
        return (
            [ZERO if x.contains(0) else x for x in balls]
            if small and small == nullity(source)
            else balls
        )


def _diagonalise(a: Matrix) -> _Spectrum:
    size = frobenius(a.entries())
    vectors, defect, previous = identity_like(a, a.nrows()), ZERO, arb(inf)
    while True:
        rest = (adjoint_of(vectors) * a * vectors).tolist()
        values = [row[i].real.mid() for i, row in enumerate(rest)]
        for i, value in enumerate(values):
            rest[i][i] -= value
        off = frobenius(itertools.chain(*rest))
        if off <= size * arb((1, -3 * ctx.prec // 4)) or not 4 * off < previous:
            # U is the polar factor of Q, so ‖U − Q‖ ≤ ‖QᴴQ − I‖ = δ, and UᴴAU is within
            # (2δ + δ²)·‖A‖ of QᴴAQ.
            return _Spectrum(values, (off + defect * (2 + defect) * size).upper(), vectors, defect)
        vectors, defect = _orthonormalised((vectors * _rotation(rest, values, off, a)).mid())
        previous = off


def _rotation(rest: Table, values: list[arb], off: arb, like: Matrix) -> Matrix:
    """Roughly the eigenvectors of diag(values) + rest: by first-order perturbation between
    clusters, and in float64 within each, after a shift that makes its details visible."""
    order = sorted(range(len(values)), key=values.__getitem__)
    clusters = [[order[0]]]
    for before, i in itertools.pairwise(order):
        if values[i] - values[before] > off * _CLUSTER:
            clusters.append([])
        clusters[-1].append(i)
    between, within = identity_like(like, len(values)), identity_like(like, len(values))
    number = complex if type(like) is acb_mat else float
    for cluster in clusters:
        for i, j in itertools.product(cluster, set(order) - set(cluster)):
            between[i, j] = rest[i][j] / (values[j] - values[i])
        if len(cluster) > 1:
            block = np.array([[number(rest[i][j] / off) for j in cluster] for i in cluster])
            block += np.diag([float((values[i] - values[cluster[0]]) / off) for i in cluster])
            entries = np.linalg.eigh(block).eigenvectors.ravel().tolist()
            for place, entry in zip(itertools.product(cluster, cluster), entries, strict=True):
                within[place] = entry
    return between * within


def _orthonormalised(q: Matrix) -> tuple[Matrix, arb]:
    """Newton and Schulz's iteration, and a bound on ‖QᴴQ − I‖."""
    identity, previous = identity_like(q, q.nrows()), arb(inf)
    while True:
        shortfall = identity - adjoint_of(q) * q
        defect = frobenius(shortfall.entries())
        if defect < arb((1, -7 * ctx.prec // 8)) or not 4 * defect < previous:
            return q, defect
        q, previous = (q + q * shortfall / 2).mid(), defect


def hermitian_eigenvalues(a: Matrix) -> list[arb]:
    a = hermitian_from(a)
    return _diagonalise(a).eigenvalues(a)


def hermitian_eigenvectors(a: Matrix) -> list[Entry]:
    """Unit columns in ascending order of eigenvalue, each with a positive sum under `weights`."""
    spectrum = _diagonalise(hermitian_from(a))
    values, vectors, columns = spectrum.values, spectrum.vectors.transpose().tolist(), []
    order = sorted(range(len(values)), key=values.__getitem__)
    for place, j in enumerate(order):
        gaps = [
            abs(values[j] - values[k]) - spectrum.error
            for k in order[max(place - 1, 0) : place + 2]
            if k != j
        ]
        # By Davis and Kahan's theorem, sin θ ≤ error / gap.
        radius = spectrum.defect + sum(
            2 * spectrum.error / gap.lower() if gap > 0 else 2 for gap in gaps
        )
        column = [x + ball_around_zero(a, radius) for x in vectors[j]]
        total: Entry = sum(x * w for x, w in zip(column, weights(len(column)), strict=True))
        phase = conjugate(total.sgn())
        columns.append([x * phase for x in column])
    return type(a)(columns).transpose().entries()


def weights(size: int) -> list[float]:
    """A direction without pattern, so that no eigenvector is likely to be orthogonal to it."""
    return [(k * k * 0.7548776662466927 + k * 0.5698402909980532) % 1 + 0.25 for k in range(size)]


def singular_values(a: Matrix) -> list[arb]:
    gram = adjoint_of(a) * a if a.nrows() >= a.ncols() else a * adjoint_of(a)
    return [x.nonnegative_part().sqrt() for x in reversed(_diagonalise(gram).eigenvalues(a))]


def pseudoinverse(rank: int, a: Matrix) -> list[Entry]:
    """Of a matrix that is not wide, from its `rank` largest singular values."""
    size, adjoint = a.ncols(), adjoint_of(a)
    gram = adjoint * a
    if rank == size:
        return gram.solve(adjoint).entries()
    spectrum = _diagonalise(gram)
    order = sorted(range(size), key=spectrum.values.__getitem__, reverse=True)
    gap = spectrum.values[order[rank - 1]] - spectrum.values[order[rank]] - 2 * spectrum.error
    if not gap > 0:
        return [UNKNOWN] * (size * a.nrows())
    # Davis and Kahan's sin θ theorem bounds the error of the projector on the kept directions.
    slack = ball_around_zero(a, spectrum.error / gap + spectrum.defect * (2 + spectrum.defect))
    kept = type(a)([[row[i] for i in order[:rank]] for row in spectrum.vectors.tolist()])
    projector = kept * adjoint_of(kept) + type(a)(size, size, [slack] * size**2)
    lifted = gram + (identity_like(a, size) - projector) * spectrum.values[order[0]]
    return lifted.solve(projector * adjoint).entries()


def nearest(found: Sequence[complex], guides: Sequence[complex]) -> list[int]:
    """For each guide in turn, the place of the nearest number that is not yet taken."""
    distances, places = np.abs(np.subtract.outer(guides, found)), list[int]()
    for row in np.nan_to_num(distances):
        row[places] = inf
        places.append(int(row.argmin()))
    return places


def _general_eigenvalues(a: acb_mat) -> list[acb]:
    found = a.eig(multiple=True, nonstop=True)
    if not all(x.imag.is_zero() for x in a.entries()):
        return found
    if not all(x.is_finite() for x in found):  # a defective matrix, or too little precision
        exact = in_fractions(a.real.tolist())
        roots: Any = [] if exact is None else exact.charpoly().numer().complex_roots()
        return [root for root, times in roots for _ in range(times)] or found
    # A real matrix has the conjugate of each eigenvalue too. One that is its own is real.
    partners = [[y for y in found if y.overlaps(x.conjugate())] for x in found]
    return [
        acb(x.real) if len(p) == 1 and p[0] is x else x
        for x, p in zip(found, partners, strict=True)
    ]


def eigenvalues(guided: acb_mat) -> list[acb]:
    """Those of A, from [A | g], in the order of the approximations g."""
    a, rows = take_columns(guided, slice(-1)), guided.tolist()
    triangles = (
        [x for i, row in enumerate(half.tolist()) for x in row[:i]] for half in (a, a.transpose())
    )
    if any(all(x.is_zero() for x in triangle) for triangle in triangles):
        found = [row[i] for i, row in enumerate(rows)]
    elif (a - adjoint_of(a)) == acb_mat(a.nrows(), a.ncols()):
        found = [acb(x) for x in hermitian_eigenvalues(a)]
    else:
        found = _general_eigenvalues(a)
    return [
        found[i] for i in nearest([complex(x) for x in found], [complex(row[-1]) for row in rows])
    ]
