"""A kernel that torch cannot see into, passed as a callable."""

from functools import partial

import pytest
import torch

import accuracy

pytestmark = pytest.mark.gpu

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture
def kernels():
    from tests.gpu import triton_kernels

    return triton_kernels


def rows(dtype, seed=0):
    return torch.randn(32, 781, generator=torch.Generator().manual_seed(seed)).to("cuda", dtype)


def softmax(x):
    return x.softmax(-1)


def softmax_gradient(x, upstream):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(softmax(x), x, upstream)[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sound_softmax_passes(kernels, dtype):
    found = accuracy.compare(softmax, rows(dtype), backends={"triton": kernels.softmax})["triton"]
    assert found.ok, found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sound_backward_passes(kernels, dtype):
    backends = {"triton": kernels.softmax_gradient}
    result = accuracy.compare(softmax_gradient, rows(dtype), rows(dtype, 1), backends=backends)
    assert result["triton"].ok, result


def test_a_softmax_that_counts_its_padding_fails(kernels):
    backends = {"triton": partial(kernels.softmax, padding=0.0)}
    found = accuracy.compare(softmax, rows(torch.float16), backends=backends)["triton"]
    assert found.verdict in ("inaccurate", "wrong")


def test_a_kernel_given_as_the_function_has_no_precise_result(kernels):
    assert accuracy.precise(kernels.softmax, rows(torch.float32)).status == "unknown"
