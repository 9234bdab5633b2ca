"""Red tests as users write them. The first word after `test_` says who is at fault.

pytest collects this file only when it is named.
"""

import copy
import ctypes
import math
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.common_utils import TestCase

library = {}
exec(compile("f = lambda x: x * (1 + x.tanh()) / 2", "/installed/library.py", "exec"), library)


def in_numpy(function):
    """An opaque kernel that works in float64 and rounds once."""

    def kernel(*tensors):
        result = function(*(x.detach().double().numpy() for x in tensors))
        return torch.from_numpy(np.asarray(result)).to(tensors[0].dtype)

    return kernel


def by_pointer(function, *tensors):
    """As a Triton kernel is launched: it sees addresses, and fills an empty tensor."""

    def array(x):
        return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))

    out = torch.empty_like(tensors[0])
    array(out)[:] = function(*map(array, tensors))
    return out


@torch.library.custom_op("red::silu", mutates_args=())
def custom_silu(x: torch.Tensor, slope: float) -> torch.Tensor:
    return (x.double() * torch.sigmoid(slope * x.double())).to(x.dtype)


def np_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def naive_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def running_sum(x):
    total = torch.zeros_like(x[..., 0])
    for column in x.unbind(-1):
        total += column
    return total


# In the style of PyTorch's tests


def test_actual_tanh_gelu():
    x = torch.randn(64, 32)
    assert_close(F.gelu(x, approximate="tanh"), F.gelu(x))


def test_actual_leak_with_a_message():
    def kernel(x):
        return torch.exp(x.half()).float()

    x = torch.rand(500)
    assert_close(kernel(x), torch.exp(x), msg="exp is off")


def test_actual_unstable_variance():
    x = torch.randn(32, 256) + 1000
    assert_close(naive_variance(x), x.var(-1, correction=0))


def test_actual_half_accumulator():
    x = torch.randn(48, 300).half()
    assert torch.allclose(running_sum(x), x.float().sum(-1).half(), atol=1e-3, rtol=1e-3)


def test_actual_overflow():
    x = torch.linspace(-5, 20, 200, dtype=torch.float16)
    assert_close(torch.log(1 + torch.exp(x)), F.softplus(x))


def test_expected_overflow():
    x = torch.linspace(-5, 20, 200, dtype=torch.float16)
    assert_close(F.softplus(x), torch.log(1 + torch.exp(x)))


def test_expected_overflow_in_a_step_that_both_take():
    x = (torch.randn(400) * 8).half()
    assert_close(torch.where(x > 10, x, torch.log1p(torch.exp(x))), torch.log(1 + torch.exp(x)))


def test_expected_unstable_variance():
    x = torch.randn(32, 256) + 1000
    assert_close(in_numpy(lambda x: x.var(-1))(x), naive_variance(x))


def test_expected_naive_softmax():
    x = torch.randn(8, 64) * 60
    assert torch.allclose(torch.softmax(x, -1), x.exp() / x.exp().sum(-1, keepdim=True))


def test_expected_loses_small_values():
    x = torch.logspace(-9, 0, 300)
    assert_close(torch.log1p(x), torch.log(1 + x), atol=0, rtol=1e-5)


def test_expected_half_accumulator():
    x = torch.rand(32, 600).bfloat16()
    assert_close(x.sum(-1), running_sum(x))


def test_expected_kernel_comes_second():
    x = torch.randn(16, 40)
    assert_close(x.var(-1), in_numpy(lambda x: x.var(-1))(x))


def test_both_scaled_and_overflowing():
    x = torch.linspace(-3, 20, 200, dtype=torch.float16)
    assert_close(F.softplus(x) * 1.02, torch.log(1 + torch.exp(x)))


def test_both_wrong_within_an_unstable_budget():
    x = torch.linspace(1e-4, 1e-3, 200)
    assert_close(2.1 * (x / 2).sin() ** 2 / x**2, (1 - x.cos()) / x**2)


def test_actual_against_a_reference_filled_in_a_loop():
    x, expected = torch.randn(6, 10), torch.empty(6)
    for row in range(6):
        expected[row] = x[row].sum()
    assert_close(x[:, 1:].sum(-1), expected)


def test_both_overflow_alike():
    x = (torch.randn(8, 32) * 10).half()
    assert_close(x.exp() * x.exp().sum(-1, True).reciprocal(), x.exp() / x.exp().sum(-1, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_neither_product_in_two_halves(dtype):
    a, b = torch.randn(24, 512, dtype=dtype), torch.randn(512, 24, dtype=dtype)
    out = a[:, :256].float() @ b[:256].float() + a[:, 256:].float() @ b[256:].float()
    assert_close(out.to(dtype).double(), a.double() @ b.double(), atol=1e-9, rtol=1e-9)


def test_neither_reference_rounds_at_every_step():
    x, y = torch.randn(2, 64, 64).bfloat16()
    fused = in_numpy(lambda x, y: x / (1 + np.exp(-x)) * y + y)
    assert_close(fused(x, y), x * torch.sigmoid(x) * y + y, atol=1e-5, rtol=1e-5)


def test_neither_half_kernel_against_single_inputs():
    x, w = torch.randn(16, 128), torch.randn(32, 128)
    assert_close(F.linear(x.half(), w.half()).float(), F.linear(x, w), atol=1e-3, rtol=1e-3)


def test_neither_autocast():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(16, 32)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = model(x)
    assert_close(out.float(), model(x))


def test_undecided_factors_without_a_true_value():
    a = torch.randn(12, 12)
    q, r = torch.linalg.qr(a)
    assert_close(q @ r, a, atol=1e-9, rtol=1e-9)


def test_neither_round_trip():
    x = torch.randn(8, 64)
    assert_close(torch.fft.irfft(torch.fft.rfft(x)), x, atol=1e-9, rtol=1e-9)


def test_neither_rows_sum_to_one():
    x = torch.randn(64, 300)
    assert torch.equal(torch.softmax(x, -1).sum(-1), torch.ones(64))


def test_actual_only_the_last_size():
    def whole_blocks(x):
        return x[:, : x.shape[1] // 8 * 8].sum(-1)

    for n in (8, 16, 32, 35):
        x = torch.randn(20, n)
        assert_close(in_numpy(whole_blocks)(x), x.sum(-1))
        assert_close(x.mean(-1), x.sum(-1) / n)


def test_actual_custom_operator():
    x = torch.randn(300)
    assert_close(custom_silu(x, 1.01), F.silu(x))


def test_actual_kernel_in_a_thread():
    x = (torch.randn(300) * 2).half()
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(lambda: torch.sigmoid(1.702 * x) * x).result()
    assert_close(out, F.gelu(x))


def test_actual_kernel_in_place():
    x = torch.randn(200)
    before = x.clone()
    values = x.numpy()
    values[:-3] = np.tanh(values[:-3])
    assert_close(x, before.tanh())


def test_actual_one_of_a_dict():
    x = torch.randn(8, 50)
    assert_close(
        {"mean": x.mean(-1), "std": x.std(-1)}, {"mean": x.mean(-1), "std": x.std(-1, False)}
    )


def test_actual_numbers():
    x, y = torch.randn(40, 10), torch.randint(10, (40,))
    smooth = F.cross_entropy(x, y, label_smoothing=0.1)
    assert_close(smooth.item(), F.cross_entropy(x, y).item())


def test_actual_numpy_assertion():
    x = torch.from_numpy(np.random.randn(16, 64).astype("float32"))
    expected = F.layer_norm(x, (64,)).numpy()
    actual = (x.numpy() - x.numpy().mean(-1, keepdims=True)) / x.numpy().std(-1, ddof=1)[:, None]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_expected_numpy_assertion():
    x = torch.linspace(1e-4, 1e-2, 100)
    stable, naive = 2 * torch.sin(x / 2) ** 2, 1 - torch.cos(x)
    np.testing.assert_allclose(stable.numpy(), naive.numpy(), rtol=1e-4)


def test_undecided_two_kernels():
    x = torch.randn(8, 30)
    assert_close(in_numpy(np_softmax)(x), in_numpy(lambda x: np_softmax(1.1 * x))(x))


def test_undecided_a_librarys_code_against_numpy():
    x = torch.rand(50) + 0.1
    assert_close(library["f"](x), in_numpy(lambda x: x * np_softmax(np.c_[x, 0 * x])[:, 0])(x))


def test_undecided_stored_values():
    assert_close(torch.tensor([1.0, 2.0]).exp(), torch.tensor([2.7183, 7.5]))


class TestOps(TestCase):
    def setUp(self):
        super().setUp()
        self.x = torch.randn(16, 96)

    def test_actual_epsilon_outside_the_root(self):
        x = self.x * 0.01
        self.assertEqual(
            x / (x.pow(2).mean(-1, True).sqrt() + 1e-5), F.rms_norm(x, (96,), eps=1e-5)
        )

    def test_neither_logsumexp(self):
        kernel = in_numpy(lambda x: np.log(np.exp(x).sum(0)))
        self.assertEqual(kernel(self.x), torch.logsumexp(self.x, 0), atol=0, rtol=0)


class TestPlain(unittest.TestCase):
    def test_actual_assert_true(self):
        x = torch.rand(100) + 1
        self.assertTrue(torch.allclose(by_pointer(lambda x: np.log(x) * 1.001, x), x.log()))


# In the style of Liger's tests


def assert_all_close(first, second, rtol, atol):
    wrong = torch.logical_or((first - second).abs() > atol + rtol * second.abs(), first.isnan())
    if (count := wrong.sum().item()) > 0:
        index = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{count} differ, as {first[index]} from {second[index]}")


class Norm(nn.Module):
    def __init__(self, size, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.1 * torch.randn(size)), eps

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + self.eps)).to(x.dtype)


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, pull):
        ctx.save_for_backward(x, weight)
        ctx.pull = pull
        return in_numpy(lambda x, w: x / np.sqrt((x * x).mean(-1)[:, None] + 1e-6) * w)(x, weight)

    @staticmethod
    def backward(ctx, grad):
        def of_input(x, w, g):
            r = 1 / np.sqrt((x * x).mean(-1)[:, None] + 1e-6)
            return r * (g * w - ctx.pull * x * r * r * (g * w * x).mean(-1)[:, None])

        def of_weight(x, g):
            return (g * x / np.sqrt((x * x).mean(-1)[:, None] + 1e-6)).sum(0)

        x, weight = ctx.saved_tensors
        return in_numpy(of_input)(x, weight, grad), in_numpy(of_weight)(x, grad), None


def check_norm(dtype, pull, forward_atol, backward_atol):
    data, upstream = torch.randn(2, 24, 64).to(dtype)
    x1, x2 = data.clone().requires_grad_(), data.clone().requires_grad_()
    reference = Norm(64).to(dtype)
    weight = reference.weight.detach().clone().requires_grad_()
    expected, actual = reference(x1), FusedNorm.apply(x2, weight, pull)
    expected.backward(upstream)
    actual.backward(upstream)
    assert_all_close(actual, expected, 0, forward_atol)
    assert_all_close(weight.grad, reference.weight.grad, 0.05, 0.5)
    assert_all_close(x2.grad, x1.grad, 0, backward_atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_actual_norm_backward(dtype):
    check_norm(dtype, 0.0, 0.1, 0.05)


@pytest.mark.parametrize(("forward", "backward"), [(1e-4, 1), (1, 1e-4)])
def test_neither_norm(forward, backward):
    check_norm(torch.bfloat16, 1.0, forward, backward)


@pytest.fixture
def twins():
    torch.manual_seed(3)
    first = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 4))
    second = copy.deepcopy(first)
    second[1] = nn.GELU()
    return first, second


def test_actual_gradient_of_a_parameter(twins):
    x = torch.randn(10, 16)
    for model in twins:
        model(x).square().mean().backward()
    for theirs, mine in zip(*(model.parameters() for model in twins), strict=True):
        assert_close(mine.grad, theirs.grad)


@pytest.fixture(scope="module")
def case():
    x = torch.randn(12, 80)
    return x, F.log_softmax(x, -1)


def test_actual_against_a_fixture(case):
    x, expected = case
    assert_close(torch.log(torch.softmax(x, -1) + 1e-4), expected)


# In the style of FlashAttention's tests


def attention_ref(q, k, v, upcast=True):
    dtype, n = q.dtype, q.shape[1]
    if upcast:
        q, k, v = q.float(), k.float(), v.float()
    scores = torch.einsum("bthd,bshd->bhts", q / math.sqrt(q.shape[-1]), k)
    scores.masked_fill_(torch.ones(n, n, dtype=torch.bool).triu(1), float("-inf"))
    return torch.einsum("bhts,bshd->bthd", torch.softmax(scores, -1), v).to(dtype)


def flash(q, k, v, diagonal):
    def attend(q, k, v):
        scores = np.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])
        seen = np.tri(q.shape[1], k=diagonal, dtype=bool)
        return np.einsum("bhts,bshd->bthd", np_softmax(np.where(seen, scores, -np.inf)), v)

    return in_numpy(attend)(q, k, v)


def test_actual_mask_off_by_one():
    q, k, v = torch.randn(2, 24, 3, 2, 16, dtype=torch.float16).unbind(2)
    out, out_ref = flash(q, k, v, 1), attention_ref(q, k, v)
    out_pt = attention_ref(q, k, v, upcast=False)
    print(f"max diff: {(out_pt - out_ref).abs().max().item()}")
    assert (out - out_ref).abs().max().item() <= 2 * (out_pt - out_ref).abs().max().item()


def test_actual_errors_in_variables():
    q, k, v = torch.randn(3, 1, 24, 2, 16, dtype=torch.bfloat16)
    out_ref = attention_ref(q, k, v)
    error = (flash(q, k * 1.2, v, 0) - out_ref).abs().max().item()
    usual = (attention_ref(q, k, v, upcast=False) - out_ref).abs().max().item()
    assert error <= 2 * usual


def test_neither_attention():
    q, k, v = torch.randn(3, 2, 32, 2, 16, dtype=torch.bfloat16)
    out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    assert (out.transpose(1, 2) - attention_ref(q, k, v)).abs().max() < 1e-5


def test_neither_attention_against_a_half_reference():
    q, k, v = torch.randn(3, 2, 32, 2, 16, dtype=torch.bfloat16)
    assert_close(flash(q, k, v, 0), attention_ref(q, k, v, upcast=False))


def test_neither_attention_gradient():
    q, k, v = (torch.randn(1, 32, 2, 16, dtype=torch.float16, requires_grad=True) for _ in "qkv")
    out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    g = torch.randn_like(q)
    dq, _, _ = torch.autograd.grad(out.transpose(1, 2), (q, k, v), g)
    dq_ref, _, _ = torch.autograd.grad(attention_ref(q, k, v), (q, k, v), g)
    assert_close(dq, dq_ref, atol=1e-6, rtol=1e-6)


def test_actual_compiled_wrongly():
    def miscompile(graph, examples):
        return lambda *inputs: [x * 1.01 for x in graph(*inputs)]

    def fn(x):
        return x.sin() * x

    x = torch.randn(100)
    assert_close(torch.compile(fn, backend=miscompile)(x), fn(x))
