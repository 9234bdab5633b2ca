"""Quantizing is a decision: which casts count, which ties are proved, and what may go two ways."""

from fractions import Fraction

import pytest
import torch
from torch.nn import functional as F

import accuracy
from accuracy import compare, floats, precise
from benchmarks.specimens import quantizers as q

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


X = normal(32, 256)


def judged(fn, output, *inputs, **options):
    return compare(fn, *inputs, backends={"it": output}, **options)["it"]


@pytest.mark.parametrize(
    ("fn", "kept"),
    [
        (lambda x: x.to(E4M3).float(), True),
        (lambda x: torch.empty_like(x, dtype=E4M3).copy_(x).float(), True),
        (lambda x: x - x.bfloat16().float(), True),
        (lambda x: x + (x.half().float() - x).detach(), True),
        (lambda x: (x * 4).half().float() / 4 - x, True),
        (lambda x: x.half().float(), False),
        (lambda x: (x * 4).half().float() / 8 - x, False),
    ],
)
def test_by_default_a_cast_is_mathematics_if_it_is_no_accident(fn, kept):
    auto, keep, ignore = (precise(fn, X, casts=x).value for x in ("auto", "keep", "ignore"))
    assert not torch.equal(keep, ignore)
    assert torch.equal(precise(fn, X).value, auto)
    assert torch.equal(auto, keep if kept else ignore)


def test_a_rounding_error_that_fn_computes_is_not_zero():
    def fn(x):
        return x - x.bfloat16().float()

    assert judged(fn, fn(X), X).verdict == "accurate"
    assert judged(fn, torch.zeros_like(X), X).verdict == "wrong"


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_ties_are_proved_without_arb(dtype):
    def fn(x):
        low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
        scale = ((high - low) / 15).clamp(min=1e-12)
        return (x * (1 / scale) + (-low / scale).round()).round()

    x = (normal(64, 16) * 2).round().mul(0.375).to(dtype)
    with accuracy.limits(effort=0):
        found = precise(fn, x)
    wanted, ties = [], 0
    for row in ([Fraction(value) for value in row] for row in x.tolist()):
        scale = (max(row) - min(row)) / 15
        shifted = [value / scale + round(-min(row) / scale) for value in row]
        wanted.append([round(value) for value in shifted])
        ties += sum(value.denominator == 2 for value in shifted)
    assert ties > 50
    assert (found.status, found.value.tolist()) == ("bounded", wanted)


def test_a_value_next_to_a_tie_is_not_taken_for_one():
    x = torch.tensor([2.5, 3.5], dtype=torch.float64)
    third = torch.tensor(1 / 3, dtype=torch.float64)  # a little less than a third
    assert precise(lambda x, t: (x * 3 * t).round(), x, third).value.tolist() == [2, 3]
    assert precise(lambda x, t: (x / 3 / t).round(), x, third).value.tolist() == [3, 4]


def test_a_quantizer_after_a_norm_is_judged_though_its_ties_have_no_proof():
    def fn(x, divide=torch.div, mode="nearest"):
        y = F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)
        return floats.round(divide(y, q.top(y) / 448), E4M3, mode).to(E4M3)

    x = X.to(BF16)
    assert judged(fn, fn(x, q.by_reciprocal), x).ok
    assert judged(fn, fn(x, mode="toward_zero"), x).verdict == "inaccurate"


def on_a_tie():
    """Each row's scale is 1.0625 but for a rounding, midway between two float8 values."""
    x = normal(4, 32).clamp(-3, 3)
    x[:, 0] = 6 * 1.0625
    return x


def with_scale(x, scale):
    return q.e2m1(x / scale) * scale


def two_way(x):
    return with_scale(x, q.e4m3(q.top(x) / 6))


def test_a_scale_that_may_go_two_ways_gives_its_block_two_candidates():
    x = on_a_tie()
    down, up = with_scale(x, 1.0), with_scale(x, 1.125)
    assert judged(two_way, down, x).ok
    assert judged(two_way, up, x).ok
    assert judged(two_way, torch.cat([down[:2], up[2:]]), x).ok
    for wrong in (
        with_scale(x, 1.0625),
        with_scale(x, 1.25),
        torch.cat([down[:, :16], up[:, 16:]], 1),
    ):
        assert judged(two_way, wrong, x).verdict == "inaccurate"


def test_a_doubtful_code_may_go_to_its_other_neighbour_and_no_farther():
    def fn(x):
        return (x / (q.top(x) / 127)).round().to(torch.int8)

    x = torch.tensor([3.0, 1.5, 1.0, -0.7])
    verdicts = [judged(fn, torch.tensor([127, c, 42, -30]).char(), x).ok for c in range(62, 66)]
    assert verdicts == [False, True, True, False]


@pytest.mark.parametrize(
    "exponent",
    [
        lambda top: top.log2().floor() - 2,
        lambda top: torch.frexp(top.clamp(min=1e-30)).exponent.float() - 1 - 2,
        lambda top: (top.view(torch.int32) >> 23).float() - 127 - 2,
    ],
)
def test_under_a_power_of_two_scale_a_tie_has_one_right_code(exponent):
    def fn(x):
        return q.scaled(x, scale=lambda top: 2 ** exponent(top))

    x = X.to(BF16)
    assert judged(fn, q.from_bits(x), x).verdict == "accurate"
    assert judged(fn, q.ties_away(x), x).verdict == "inaccurate"


def test_a_pure_cast_must_round_correctly():
    x = X.half().float()
    ties_away = ((x.view(torch.int32) + 0x8000) >> 16).short().view(BF16)
    it = judged(lambda x: x.T.to(BF16), ties_away.T, x)
    assert (it.verdict, it.max_ulp, it.causes[0].name) == ("inaccurate", 0.5, "biased_rounding")
    assert judged(lambda x: x.half().float(), x, X.half().float()).ok


def test_overflow_may_give_nan_only_where_fn_does_not_clamp():
    x = torch.tensor([1.0, 450, 1000])
    nan = torch.tensor([1, 448, torch.nan]).to(E4M3)
    assert judged(lambda x: x.to(E4M3), nan, x).ok
    assert judged(lambda x: x.clamp(-448, 448).to(E4M3), nan, x).verdict == "wrong"


def test_codes_are_judged_as_bytes_too():
    def fn(x, **options):
        return q.codes_and_scales(x, **options)[0].view(torch.uint8)

    x = X.to(BF16)
    assert judged(fn, fn(x, divide=q.by_reciprocal), x).ok
    assert not judged(fn, fn(X, step=torch.Tensor.half), X).ok


def test_skipping_a_quantizer_fails_even_where_half_arithmetic_flips_many_codes():
    def fake(x):
        scale = x.abs().max() / 448
        return (x / scale).clamp(-448, 448).to(E4M3).to(x.dtype) * scale

    def fn(x, w):
        return F.linear(fake(x), fake(w))

    x, w = X.to(BF16), normal(48, 256, seed=1).to(BF16)
    result = compare(
        fn, x, w, backends={"wide": fn(x.float(), w.float()).to(BF16), "skips": F.linear}
    )
    assert [m.ok for m in result.values()] == [True, True, False]


@pytest.mark.parametrize(
    ("fn", "sound", "faulty"),
    [
        (q.affine, lambda x: q.affine(x, q.by_reciprocal), lambda x: q.affine(x, size=64)),
        (q.int8, lambda x: q.int8(x, q.by_reciprocal), lambda x: q.int8(x, reach=127.5)),
    ],
)
def test_tiles_give_the_verdicts_of_the_whole(fn, sound, faulty):
    x = normal(256, 256).to(BF16)
    whole = compare(fn, x, backends={"sound": sound, "faulty": faulty})
    with accuracy.limits(memory=2**23):
        cut = compare(fn, x, backends={"sound": sound, "faulty": faulty})
    assert [m.ok for m in whole.values()] == [True, True, False]
    assert [m.reason for m in cut.values()] == [m.reason for m in whole.values()]


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1.004), (E4M3, 1.01)], ids=str)
def test_a_scaled_product_must_use_its_float32_scales(dtype, factor):
    def fn(a, b, scale, factor=1.0):
        return torch._scaled_mm(a, b.T, scale * factor, scale, out_dtype=dtype)

    inputs = X.to(E4M3), normal(48, 256, seed=1).to(E4M3), torch.tensor(0.31)
    sound = (inputs[0].float() @ inputs[1].float().T * inputs[2] * inputs[2]).to(dtype)
    result = compare(fn, *inputs, backends={"sound": sound, "off": fn(*inputs, factor)})
    assert (result["sound"].ok, result["off"].ok) == (True, False)
