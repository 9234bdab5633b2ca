"""Kernels whose steps cannot be seen: each gets its own cause or none, and not a neighbour's."""

import math

import pytest
import torch
import torch.nn.functional as F

from accuracy import compare
from benchmarks.specimens import KERNELS
from benchmarks.specimens.parts import directed, opaque, stepwise_product

pytestmark = pytest.mark.filterwarnings("error:the search for a cause")
attention = F.scaled_dot_product_attention
TILES = list({k.name.partition(" [")[0]: k for k in KERNELS if k.name.startswith("tile:")}.values())


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def heads(*shape, dtype=torch.float32):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(3)]


@pytest.fixture(params=["callable", "finished output"])
def causes(request):
    def of(fn, kernel, *inputs):
        backend = opaque(kernel) if request.param == "callable" else kernel(*inputs)
        it = compare(fn, *inputs, backends={"it": backend})["it"]
        assert it.verdict in ("inaccurate", "wrong")
        return {cause.name: cause.evidence for cause in it.causes}

    return of


def changed(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def softmax(x):
    return x.softmax(-1)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize("kernel", TILES, ids=lambda kernel: kernel.name)
def test_a_finished_tile_of_a_long_sum_gets_its_cause(kernel):
    inputs = kernel.inputs(2)
    it = compare(kernel.fn, *inputs, backends={"it": kernel.kernel(*inputs)})["it"]
    names = [cause.name for cause in it.causes]
    assert names == ([] if "added twice" in kernel.name else [kernel.cause])


def test_an_output_of_zeros_is_called_that(causes):
    found = causes(lambda x: softmax(x / 3) @ x, torch.zeros_like, normal(24, 24))
    assert list(found) == ["logic"]
    assert found["logic"].startswith("the output is all zeros")


def test_a_constant_that_only_resembles_the_fault_is_not_named(causes):
    def kernel(x):
        return (x - x.mean(-1, True)) / (x.std(-1, False, True) + 1e-3)

    assert "in place of" not in str(causes(layer_norm, kernel, normal(16, 64) / 10))


def test_constants_that_fit_alike_are_both_given(causes):
    found = causes(lambda x: (x * 3).sin() * 5 / 7, lambda x: (x * 3).sin(), normal(200))
    assert "5 to 7" in found["logic"]
    assert "7 to 5" in found["logic"]


def test_a_wrong_window_near_the_end_is_no_tail(causes):
    def windowed(width):
        def run(q, k, v):
            ones = torch.ones(q.shape[-2], k.shape[-2])
            return attention(q, k, v, attn_mask=ones.tril().triu(1 - width) > 0)

        return run

    assert set(causes(windowed(16), windowed(17), *heads(1, 2, 21, 16))) <= {"logic"}


@pytest.mark.parametrize("count", [3, 8])
def test_a_zeroed_last_head_is_no_tail(causes, count):
    def kernel(*inputs):
        return changed(attention(*inputs), (0, -1), 0)

    assert set(causes(attention, kernel, *heads(1, count, 16, 16))) <= {"logic"}


def test_a_block_lost_from_the_middle_of_k_is_no_narrow_accumulator(causes):
    def kernel(a, b):
        return (a.float() @ b.float() - a[:, 64:68].float() @ b[64:68].float()).bfloat16()

    a, b = normal(32, 2048, dtype=torch.bfloat16), normal(2048, 32, dtype=torch.bfloat16, seed=1)
    assert set(causes(torch.mm, kernel, a, b)) <= {"logic"}


def test_a_half_total_in_blocks_of_any_size_is_a_narrow_accumulator(causes):
    a, b = normal(32, 2048, dtype=torch.float16), normal(2048, 32, dtype=torch.float16, seed=1)
    found = causes(torch.mm, lambda a, b: stepwise_product(a, b, 23), a, b)
    assert "grow with the partial sums" in found["narrow_accumulator"]


def test_padding_that_enters_a_softmax_is_a_tail(causes):
    found = causes(softmax, lambda x: softmax(F.pad(x, (0, 28)))[:, :100], normal(8, 100))
    assert "28 zeros counted after the 100 terms" in found["tail"]


def test_nan_from_a_one_pass_variance_is_no_overflow(causes):
    def kernel(x):
        rows = x.view(8, -1)
        variance = rows.square().mean(1, True) - rows.mean(1, True).square()
        return ((rows - rows.mean(1, True)) * (variance + 1e-5).rsqrt()).view(x.shape)

    x = normal(2, 8, 32) + 2e4
    assert kernel(x).isnan().any()
    assert list(causes(lambda x: F.group_norm(x, 4), kernel, x)) == ["cancellation"]


def test_nan_that_no_large_value_reaches_is_no_overflow(causes):
    x = changed(normal(16, 64, dtype=torch.float16), (0, 0), 30)
    assert not causes(softmax, lambda x: changed(softmax(x), 5, math.nan), x)


def test_an_overflow_in_a_branch_that_is_not_taken_is_no_cause():
    def kernel(x):
        return torch.where(x > 20, x, -x.exp().log1p())

    it = compare(F.softplus, normal(200) * 50, backends={"it": kernel})["it"]
    assert [cause.name for cause in it.causes] == ["logic"]


def test_float8_inputs_do_not_stop_the_search(causes):
    def fn(a, b):
        return a.float() @ b.float()

    a, b = (normal(*shape, dtype=torch.float8_e4m3fn) for shape in ((16, 72), (72, 16)))
    assert list(causes(fn, lambda a, b: fn(a[:, :64], b[:64]), a, b)) == ["tail"]
    assert set(causes(fn, lambda a, b: fn(a, b).flip(0), a, b)) <= {"logic"}


def test_tf32_is_called_tf32(causes):
    def kernel(a, b):
        return directed(a, torch.float16).float() @ directed(b, torch.float16).float()

    a, b = normal(16, 64).abs() + 1, normal(64, 16, seed=1).abs() + 1
    assert "truncated to TF32" in causes(torch.mm, kernel, a, b)["precision_leak"]


def test_a_truncated_decay_is_a_leak_in_what_is_derived_from_it_too(causes):
    def average(decay):
        return lambda old, new: (decay * old + (1 - decay) * new) / (1 - decay**3)

    found = causes(average(0.99), average(253 / 256), normal(200), normal(200, seed=1))
    assert "its constants" in found["precision_leak"]


def quantized(x, rounding=torch.round, least=0.0):
    scale = (x.abs().amax(-1, True) / 7).clamp(min=least)
    return rounding(x / scale) * scale


def test_a_quantizer_that_truncates_is_biased(causes):
    def codes(rounding):
        return lambda x: rounding(x * 20).to(torch.int8)

    found = causes(codes(torch.round), codes(torch.trunc), normal(16, 32))
    assert "toward zero" in found["biased_rounding"]


def test_the_grid_of_a_quantizer_is_no_cancellation(causes):
    x = normal(32, 32, dtype=torch.bfloat16) / 100
    found = causes(
        lambda x: quantized(x.float()).bfloat16(),
        lambda x: quantized(x.float(), least=2**-7).bfloat16(),
        x,
    )
    assert set(found) <= {"logic"}


def test_exact_gelu_for_the_tanh_form_is_named(causes):
    found = causes(lambda x: F.gelu(x, approximate="tanh"), F.gelu, normal(200))
    assert "erf form" in found["approximation"]


def test_a_truncating_cast_shows_through_rounded_probabilities(causes):
    def kernel(q, k, v):
        scores = q.float() @ k.float().mT / 8
        weights = (scores - scores.amax(-1, True)).exp()
        total = weights.bfloat16().float() @ v.float()
        return directed(total / weights.sum(-1, True), torch.bfloat16)

    assert list(causes(attention, kernel, *heads(1, 2, 64, 64, dtype=torch.bfloat16))) == [
        "biased_rounding"
    ]


def test_an_epsilon_outside_the_root_is_no_float8_leak(causes):
    def fn(x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()).half()

    def kernel(x):
        return (x / (x.float().square().mean(-1, keepdim=True).sqrt() + 1e-5)).half()

    assert set(causes(fn, kernel, (0.003 * normal(16, 128)).half())) <= {"logic"}


def test_a_scale_from_the_padded_head_size_is_no_tail(causes):
    def kernel(*qkv):
        return F.scaled_dot_product_attention(*qkv, scale=64**-0.5)

    assert set(causes(F.scaled_dot_product_attention, kernel, *heads(2, 32, 48))) <= {"logic"}


def test_a_rounded_mean_is_no_one_pass_variance(causes):
    def kernel(x):
        return ((x.float() - x.mean(-1, keepdim=True)) / x.float().std(-1, False, True)).bfloat16()

    assert "cancellation" not in causes(layer_norm, kernel, (normal(32, 256) + 20).bfloat16())


def test_a_forgotten_weight_decay_is_no_rounded_constant(causes):
    def step(weight, gradient, decay=0.9999):
        return weight * decay - 1e-3 * gradient

    assert set(causes(step, lambda *x: step(*x, 1.0), *normal(2, 2000))) <= {"logic"}


def test_rows_that_an_overflow_spoils_from_some_point_on_are_no_tail(causes):
    def decays(rates):
        return (rates.cumsum(0)[:, None] - rates.cumsum(0)).tril().exp().tril()

    def as_a_ratio(rates):
        return (rates.cumsum(0).exp()[:, None] * (-rates.cumsum(0)).exp()).tril()

    assert set(causes(decays, as_a_ratio, torch.full((64,), -1.9))) <= {"early_overflow"}


def test_the_grid_that_a_cancellation_leaves_is_no_half_format(causes):
    def distances(a, b):
        return (a[:, None] - b).square().sum(-1)

    def multiplied_out(a, b):
        return a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T

    assert set(causes(distances, multiplied_out, *(normal(2, 24, 16) + 100))) <= {"cancellation"}
