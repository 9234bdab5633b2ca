"""NumPy arrays in place of tensors."""

import ml_dtypes
import numpy as np
import pytest
import torch

import accuracy

X = np.random.default_rng(0).normal(size=(6, 40)).astype("float32")


@pytest.mark.parametrize(
    "array", [X, X.T, X[::-1], X.astype(">f8"), X.astype(ml_dtypes.bfloat16), X[0, :1].reshape(())]
)
def test_an_array_has_the_true_values_of_its_tensor(array):
    value = accuracy.precise(torch.tanh, array).value.numpy()
    np.testing.assert_allclose(value, np.tanh(array.astype(float)), rtol=1e-12)
    assert accuracy.compare(torch.tanh, array, backends=[np.tanh]).ok


def test_a_kernel_gets_the_arrays_unless_it_needs_tensors():
    kernels = {"numpy": lambda x: x.var(-1), "torch": lambda x: torch.var(x, -1)}
    result = accuracy.compare(lambda x: x.var(-1, correction=0), X, backends=kernels)
    # NumPy divides by N, and torch by N − 1.
    assert (result["numpy"].ok, result["torch"].verdict) == (True, "inaccurate")


def test_a_kernels_own_mistake_is_reported():
    result = accuracy.compare(torch.exp, X, backends={"typo": lambda x: x.astype("float").exp()})
    assert "no attribute 'exp'" in result["typo"].reason


def test_keywords_and_writes_leave_the_callers_array_alone():
    before = X.copy()
    accuracy.assert_accurate(
        lambda x, by: x.mul_(by),
        X,
        kwargs={"by": X[0]},
        backend=lambda x, by: np.multiply(x, by, x),
    )
    np.testing.assert_array_equal(X, before)


def test_a_function_that_wants_an_array_gets_it():
    assert accuracy.compare(lambda x, table: x * torch.from_numpy(table), torch.ones(40), X).ok


def test_the_other_calls_take_arrays():
    def leaky(x):
        return np.exp(x.astype("float16")).astype("float32")

    assert accuracy.tolerance(torch.exp, X).rtol < 1e-5
    assert accuracy.shrink(torch.exp, X, backend=leaky).inputs[0].numel() == 1
    assert not accuracy.check(torch.exp, X, backend=leaky, seconds=1).ok
    assert accuracy.stress(torch.neg, X[0], backends=[np.negative]).ok
    assert "exp" in repr(accuracy.explain(torch.exp, X))


def test_an_array_that_torch_cannot_hold_is_named():
    with pytest.raises(accuracy.AccuracyError, match="masked"):
        accuracy.compare(torch.exp, np.ma.masked_less(X, 0))
