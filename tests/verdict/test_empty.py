"""A budget that would accept zeros has judged nothing, so nothing far off passes under it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accuracy import compare, precise
from benchmarks.specimens.parts import BF16, F16, F32, F64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def spoiled(fn, *inputs, where=...):
    """The results with one part of the correctly rounded output zeroed, and negated."""
    exact = precise(fn, *inputs).rounded()
    outputs = {"exact": exact, "zeroed": exact.clone(), "negated": exact.clone()}
    outputs["zeroed"][where] = 0
    outputs["negated"][where] *= -1
    result = compare(fn, *inputs, backends=outputs)
    assert result["exact"].ok
    return result


def passing(result):
    return [label for label in ("zeroed", "negated") if result[label].ok]


def decoder(spread):
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True)
    model = nn.Sequential(
        nn.Embedding(50, 64),
        nn.TransformerEncoder(layer, 12, nn.LayerNorm(64), enable_nested_tensor=False),
        nn.Linear(64, 50, bias=False),
    )
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=spread)
    return model.eval().bfloat16()


@pytest.mark.parametrize("where", [..., (0, 5)], ids=["all logits", "one token's"])
@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_twelve_half_precision_layers_hide_no_lost_logits(spread, where):
    result = spoiled(decoder(spread), torch.randint(50, (1, 8)), where=where)
    assert passing(result) == []
    assert result["eager"].verdict == "within_budget"


def written_out(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def with_shifted_scores(q, k, v):
    scores = q @ k.mT / 8
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, written_out, with_shifted_scores]
)
@pytest.mark.parametrize("offset", [0, 500], ids=["ordinary scores", "huge scores"])
@pytest.mark.parametrize("merged", [False, True])
def test_a_lost_head_never_passes(attend, offset, merged):
    def fn(*qkv):
        return attend(*qkv).transpose(0, 1).flatten(1) if merged else attend(*qkv)

    q, k, v = torch.randn(4, 3, 64), torch.randn(4, 40, 64), torch.randn(4, 40, 64)
    q[2, :, 0], k[2, :, 0] = offset, -offset
    head = (slice(None), slice(128, 192)) if merged else 2
    assert passing(spoiled(fn, q.bfloat16(), k.bfloat16(), v.bfloat16(), where=head)) == []


HILBERT = 1 / (torch.arange(1.0, 13)[:, None] + torch.arange(12))


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: (1 - x.cos()) / x**2, torch.linspace(0.01, 0.04, 32).bfloat16()),
        (lambda x: (x.exp() - 1) / x, torch.linspace(1e-9, 1e-8, 32)),
        (torch.linalg.inv, HILBERT),
        (lambda x: F.layer_norm(x * 1.1 + 500, (32,)), torch.linspace(-1, 1, 32).bfloat16()),
        (lambda x: F.normalize(x + 500 - 500, dim=0), torch.linspace(-1, 1, 32).bfloat16()),
    ],
)
def test_ordinary_numbers_that_rounding_could_wipe_out_are_undecided(fn, x):
    result = spoiled(fn, x)
    assert result["zeroed"].verdict == result["negated"].verdict == "undecided"
    assert "zeros would pass" in result["zeroed"].reason


def key_bias_gradient(x):
    """Softmax ignores what is added to all of a row's scores."""
    bias = torch.zeros_like(x[0], requires_grad=True)
    return torch.autograd.grad(written_out(x, x + bias, x), bias, x)[0]


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x - x.mean(-1, keepdim=True)).sum(-1),
        lambda x: x.softmax(-1).sum(-1) - 1,
        lambda x: x.sin() ** 2 + x.cos() ** 2 - 1,
        lambda x: F.layer_norm(x, (24,)).mean(-1),
        key_bias_gradient,
    ],
)
def test_a_value_that_cancels_to_nothing_is_judged_by_its_operands(fn, dtype):
    x = torch.randn(20, 24).to(dtype)
    result = compare(fn, x, backends={"offset": fn(x) + 64})
    assert (result["eager"].ok, result["offset"].ok) == (True, False)


@pytest.mark.parametrize(("dtype", "size"), [(F32, 1e-25), (BF16, 1e-25), (F16, 1e-4)])
@pytest.mark.parametrize(
    "fn", [lambda x: x.norm(dim=1), lambda x: x.std(1), lambda x: x[0].hypot(x[1]), F.pdist]
)
def test_squares_that_underflow_inside_an_operator_excuse_no_zero(fn, dtype, size):
    if fn is F.pdist:
        dtype, size = F32, 1e-25  # it has no half kernel
    assert spoiled(fn, (torch.rand(6, 40) * size).to(dtype))["zeroed"].verdict in (
        "inaccurate",
        "wrong",
    )


def test_the_sine_of_an_angle_that_rounding_has_lost_is_undecided():
    angles = (3000 * torch.randn(16, 64)).bfloat16()
    assert compare(lambda x: (1.3 * x).sin(), angles)["eager"].verdict == "undecided"


def test_a_lone_sum_that_is_near_zero_by_chance_is_still_judged():
    a, b = torch.randn(2, 4096).bfloat16()
    for left in (0.01, 0.3, 1.0):
        a[0], b[0] = left - (a[1:].double() * b[1:]).sum(), 1
        a[1] += (left - (a.double() * b).sum()) / b[1]
        assert compare(lambda a, b: (a * b).sum(), a, b)["eager"].ok


def test_a_spread_of_several_roundings_is_no_noise():
    x, weight = (torch.randn(16, 64) + 8).bfloat16(), (torch.randn(64, 64) / 8 + 4).bfloat16()
    assert passing(spoiled(lambda x, weight: (x @ weight).std(1), x, weight)) == []
