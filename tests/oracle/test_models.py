import copy
import math

import pytest
import torch
from torch import nn

import accuracy


class Narrowing(nn.Module):
    """A normalisation that works in float32 whatever it is given, as in Llama."""

    def forward(self, x):
        return (x.float() * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


def transformer(blocks, width):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True)
            for _ in range(blocks)
        ]
        return nn.Sequential(*layers), torch.randn(1, 6, width)


@pytest.fixture(scope="module")
def deep():
    model, x = transformer(6, 8)
    return model, x, accuracy.precise(model, x)


def test_a_small_deep_model_gets_a_proved_bound(deep):
    model, x, precise = deep
    assert precise.status == "bounded"
    error = (precise.value - copy.deepcopy(model).double()(x.double())).abs()
    assert (error <= precise.radius + 1e-13).all()


def test_an_estimate_holds_the_proved_value_and_is_narrow_beside_float32s_error(deep):
    model, x, proved = deep
    with accuracy.limits(effort=1000):
        estimate = accuracy.precise(model, x)
    assert estimate.status == "estimated"
    assert ((estimate.value - proved.rounded(torch.float64)).abs() <= estimate.radius).all()
    assert estimate.radius.max() < 0.01 * (model(x) - proved.value).abs().mean()


def test_casts_inside_a_model_do_not_limit_the_result():
    x = torch.randn(3, 8, dtype=torch.float64)
    expected = x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
    torch.testing.assert_close(accuracy.precise(Narrowing(), x).value, expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, 2, bidirectional=True),
        lambda: nn.GRU(4, 3),
        lambda: nn.Sequential(nn.Conv1d(5, 2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.MaxPool1d(2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    ],
    ids=["lstm", "gru", "convnet", "weight_norm"],
)
def test_common_modules_agree_with_float64(make):
    model, x = make(), torch.randn(2, 5, 4)
    precise, expected = accuracy.precise(model, x), copy.deepcopy(model).double()(x.double())
    if isinstance(precise, tuple):
        precise, expected = precise[0], expected[0]
    assert precise.status == "bounded"
    assert ((precise.value - expected).abs() <= precise.radius + 1e-12).all()


def test_parameter_gradients_are_precise_and_left_unset():
    model, x = transformer(1, 4)

    def gradient(x):
        model(x).square().mul(x).sum().backward()
        return model[0].self_attn.in_proj_weight.grad

    precise = accuracy.precise(gradient, x)
    assert all(parameter.grad is None for parameter in model.parameters())
    model.double()
    assert ((precise.value - gradient(x.double())).abs() <= precise.radius + 1e-12).all()


@pytest.mark.parametrize("options", [{"num_layers": 2, "bidirectional": True}, {"bias": False}])
def test_an_lstms_gradients_agree_with_float64(options):
    model, x = nn.LSTM(6, 5, batch_first=True, **options).eval(), torch.randn(3, 7, 6)

    def gradients(x):
        outputs, (hidden, cell) = model(x.requires_grad_())
        loss = outputs.square().sum() + hidden.sum() + cell.square().sum()
        return torch.autograd.grad(loss, [x, *model.parameters()])

    found = accuracy.precise(gradients, x)
    model.double()
    for precise, expected in zip(found, gradients(x.double()), strict=True):
        assert precise.status == "bounded"
        assert ((precise.value - expected).abs() <= precise.radius + 1e-12).all()


def test_a_deep_model_may_put_positions_into_logarithmic_buckets():
    model, _ = transformer(6, 8)
    x, table = torch.randn(2, 24, 8, generator=torch.Generator().manual_seed(0))

    def fn(x):  # as in T5: 0 has no logarithm, and 16 lies on the edge of a bucket
        far = torch.arange(24)
        buckets = 8 + (torch.log(far.float() / 8) / math.log(16) * 8).long()
        return model(x + table[torch.where(far < 8, far, buckets)])

    with accuracy.limits(effort=1e5):
        result = accuracy.compare(fn, x[None], backends={"doubled": lambda x: 2 * fn(x)})
    assert result.precise.status == "estimated"
    assert [each.ok for each in result.values()] == [True, False]
