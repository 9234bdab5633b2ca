"""The float64 proofs must hold for every matrix in the ball, whatever LAPACK proposes."""

import pytest
import torch
from flint import acb, acb_mat, arb_mat
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy.oracle.enclosures.numbers import working_precision
from accuracy.oracle.rules import arb_matrices, arb_spectra, verification
from tests.oracle.rules.in_mpmath import draw

PROOFS = {
    "solve": (verification.solve, arb_matrices.solve, (5, 7)),
    "singular values": (verification.singular_values, arb_spectra.singular_values, (4, 6)),
    "eigenvalues": (verification.hermitian_eigenvalues, arb_spectra.hermitian_eigenvalues, (5, 5)),
    "fft": (
        verification.fourier_transform,
        lambda row: acb.dft(row.entries()),
        (1, 2 * 3 * 16 * 17),
    ),
}


def misses(name, a, radius, moved):
    """How many true values, for the matrix `moved`, lie outside the bounds for the ball."""
    prove, in_arb, _ = PROOFS[name]
    middle, error = prove(a[None], radius[None])
    with working_precision(512):
        true = in_arb((acb_mat if a.is_complex() else arb_mat)(moved.tolist()))
        columns = (x.flatten().tolist() for x in (middle, error.expand(middle.shape)))
        return sum(
            bool(abs(acb(x) - near) > reach) for x, near, reach in zip(true, *columns, strict=True)
        )


@pytest.mark.parametrize("name", PROOFS)
@settings(max_examples=12)
@given(
    st.integers(0, 1000),
    st.booleans(),
    st.sampled_from([0, 3, 12]),
    st.sampled_from([0, 1e-12, 1e-4]),
)
def test_a_proof_encloses_the_true_result(name, seed, is_complex, spread, width):
    shape, dtype = (
        PROOFS[name][2],
        torch.complex128 if is_complex or name == "fft" else torch.float64,
    )
    a = draw(*shape, dtype=dtype, seed=seed) * 10 ** (
        spread * draw(*shape, seed=seed + 1).clamp(-1, 1)
    )
    moved = a * (1 + width * draw(*shape, seed=seed + 2).sign())
    assert misses(name, a, (moved - a).abs() * (1 + 1e-15), moved) == 0


@pytest.mark.parametrize("name", PROOFS)
def test_a_matrix_outside_the_ball_is_not_enclosed(name):
    a = draw(*PROOFS[name][2], dtype=torch.complex128)
    assert misses(name, a, torch.zeros_like(a.real), a + 1e-8) > 0


def test_a_wrong_decomposition_from_lapack_only_widens_the_bound(monkeypatch):
    a = draw(4, 6)
    left, values, right = torch.linalg.svd(a[None], full_matrices=False)
    monkeypatch.setattr(torch.linalg, "svd", lambda *_, **__: (left * 1.01, values / 1.01, right))
    assert misses("singular values", a, torch.zeros_like(a), a) == 0
