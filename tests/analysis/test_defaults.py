"""What the default call must get right, on references and kernels as people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accuracy import assert_accurate, compare, precise
from benchmarks.specimens.parts import (
    BF16,
    F16,
    F32,
    HALVES,
    NARROW,
    computed_in,
    fused,
    sequential,
    stepwise_product,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(2)


def assert_rejected(fn, *inputs, backend):
    with pytest.raises(AssertionError, match=r"^the backend is (inaccurate|wrong)"):
        assert_accurate(fn, *inputs, backend=backend)


# Eager's weaknesses


def test_beating_an_unfused_eager_buys_no_room_for_a_lost_block():
    def gated(a, b):
        return a * a.sigmoid() * b

    a, b = torch.randn(2, 256, 512).bfloat16()
    output = fused(gated)(a, b)
    output[40:44, 100:104] = 0
    measured = compare(gated, a, b, backends={"it": output})["it"]
    assert (measured.rules["python_ref"], measured.rules["assert_close"]) == (True, False)
    assert_rejected(gated, a, b, backend=output)


SPAN = torch.linspace(-7, 4, 50_000)


def test_a_tail_is_excused_if_it_is_as_weak_as_eagers():
    with pytest.warns(UserWarning, match="same weakness"):
        assert_accurate(F.gelu, SPAN, backend=lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2)


@pytest.mark.parametrize(
    ("place", "error"),
    [(45_000, 1e-4), (100, 1e-4), (slice(30_000, None), 1e-6)],
    ids=["elsewhere", "there but far larger", "a slight shift"],
)
def test_eagers_weak_tail_excuses_nothing_more(place, error):
    output = F.gelu(SPAN)
    output[place] += error
    assert_rejected(F.gelu, SPAN, backend=output)


# Upcasts


def upcast(fn, dtype):
    return computed_in(dtype, fn)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("fn", [F.linear, F.cosine_similarity, lambda a, b: (a * b).sum(1)])
def test_eager_passes_against_its_own_float64_reference(fn, dtype):
    assert_accurate(upcast(fn, torch.float64), *torch.randn(2, 24, 1500).to(dtype), backend=fn)


@pytest.mark.parametrize("wide", [F32, torch.float64])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_wide_reference_lets_products_take_half_operands_but_keep_no_half_total(dtype, wide):
    def attention(q, k, v, product=torch.matmul):
        return product((q @ k.mT / 6).softmax(-1), v)

    def kernel(product):
        return fused(lambda *qkv: attention(*qkv, lambda p, v: product(p.to(dtype), v.to(dtype))))

    inputs = [torch.randn(rows, 32).to(dtype) for rows in (48, 1024, 1024)]
    assert_accurate(upcast(attention, wide), *inputs, backend=kernel(torch.matmul))
    assert_rejected(upcast(attention, wide), *inputs, backend=kernel(stepwise_product))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_float64_reference_excuses_the_weakness_that_it_hides(dtype):
    fn, x = upcast(F.gelu, torch.float64), SPAN.to(dtype)
    with pytest.warns(UserWarning, match="same weakness"):
        assert_accurate(fn, x, backend=F.gelu)
    assert_rejected(fn, x, backend=F.gelu(x) - 1e-4 * (x < -6))


def test_an_upcast_to_float32_asks_for_float32():
    def fn(x):
        return 1 - x.sigmoid()

    assert_rejected(upcast(fn, F32), 3 * torch.randn(500).half(), backend=fn)


def rotated(x, angles_in):
    rates = 1e4 ** -torch.linspace(0, 1, x.shape[1], dtype=angles_in)
    angles = torch.arange(len(x), dtype=angles_in)[:, None] * rates
    return x * angles.cos().to(x.dtype) + x.flip(1) * angles.sin().to(x.dtype)


@pytest.mark.parametrize("wide", [F32, torch.float64])
@pytest.mark.parametrize("dtype", NARROW)
def test_angles_may_be_float32_and_no_narrower(dtype, wide):
    fn, x = upcast(lambda x: rotated(x, wide), wide), torch.randn(600, 16).to(dtype)
    assert_accurate(fn, x, backend=fused(lambda x: rotated(x, F32)))
    assert_rejected(fn, x, backend=fused(lambda x: rotated(x, F16)))


def test_a_reference_that_stays_wide_is_told_so():
    with pytest.raises(AssertionError, match="cast its result back"):
        assert_accurate(lambda x: x.double().exp(), torch.randn(4), backend=torch.exp)


# Orders of addition


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    ("fn", "kernel"),
    [
        (lambda a, b, c, d: a + b - c + d, lambda a, b, c, d: (d - c) + (a + b * 1)),
        (lambda *terms: sum(terms), lambda *terms: sum(reversed(terms))),
        (lambda a, b, c, d: -(a + b) + c, lambda a, b, c, d: c - a - b),
        (lambda a, b, c, d: (a + b).T + c, lambda a, b, c, d: a.T + (b.T + c)),
        (lambda a, b, c, d: a * d + b + 0.75, lambda a, b, c, d: a * d + (b + 0.75)),
    ],
)
def test_terms_may_be_added_in_any_order(fn, kernel, dtype):
    terms = torch.randn(4, 64, 64).to(dtype)
    assert_accurate(fn, *terms, backend=kernel)
    assert_rejected(fn, *terms, backend=kernel(*terms) * (1 + 8 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.ConvTranspose1d(24, 8, 11, stride=2), (2, 24, 50)),
        (lambda: nn.ConvTranspose2d(12, 12, 7, bias=False), (1, 12, 14, 14)),
        (lambda: nn.ConvTranspose3d(12, 4, (5, 3, 5), bias=False), (1, 12, 8, 8, 8)),
    ],
)
def test_eager_transposes_a_convolution_soundly(make, shape, dtype):
    assert_accurate(make().to(dtype), torch.rand(shape).to(dtype))


def test_a_transposed_convolution_may_not_sum_its_channels_in_half_precision():
    def by_channel(x, weight):
        parts = [F.conv_transpose1d(x[:, [c]], weight[[c]]) for c in range(len(weight))]
        return sequential(torch.stack(parts, -1))

    x, weight = torch.randn(2, 128, 40).half(), torch.randn(128, 8, 3).half()
    assert_rejected(F.conv_transpose1d, x, weight, backend=by_channel)


def test_the_gradient_of_a_half_lstm_may_read_its_rounded_gates():
    layer, (x, upstream) = nn.LSTM(16, 16).bfloat16(), torch.randn(2, 10, 2, 16).bfloat16()
    assert_accurate(lambda x: torch.autograd.grad(layer(x)[0], layer.weight_hh_l0, upstream), x)


# Reasons


def test_a_long_run_of_scans_is_no_deep_model():
    def fn(x):
        for _ in range(10):
            x = (x * 0.9).cummin(0).values
        return x

    assert precise(fn, torch.randn(25_000)).status == "bounded"


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_attention_with_relative_positions_stays_inside_torch(dtype):
    table = nn.Embedding(23, 2).to(dtype)

    def fn(q, k, v):
        offsets = torch.arange(12) - torch.arange(12)[:, None] + 11
        return F.scaled_dot_product_attention(q, k, v, table(offsets).permute(2, 0, 1)[None])

    assert_accurate(fn, *torch.randn(3, 1, 2, 12, 8).to(dtype))


def test_a_float8_quantizer_is_held_to_its_own_codes():
    def quantized(x, largest=448, divide=torch.div):
        scale = x.abs().amax(1, keepdim=True) / largest
        return divide(x, scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    x = torch.randn(32, 128)
    outputs = {"inverts": quantized(x, divide=lambda a, b: a * (1 / b)), "240": quantized(x, 240)}
    result = compare(quantized, x, backends=outputs, casts="keep")
    assert (result["inverts"].ok, result["240"].verdict) == (True, "inaccurate")
