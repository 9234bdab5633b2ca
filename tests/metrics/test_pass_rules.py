import math

import pytest
import torch
import torch.nn.functional as F

from accuracy import compare
from accuracy.metrics import unfused
from accuracy.metrics.pass_rules import pass_rules


def passed(actual, eager, float64):
    rules = pass_rules([actual], [eager], lambda: [float64])
    return {name for name, passes in rules.items() if passes}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [10, 2000])
def test_rules_that_torch_ships_agree_with_their_source(dtype, count):
    from torch._dynamo.utils import same

    generator = torch.Generator().manual_seed(0)
    true, first, second = torch.randn(3, count, dtype=torch.float64, generator=generator)
    seen = set()
    for theirs in (0, 1e-3):
        for mine in torch.logspace(-9, 0, 46).tolist():
            eager, actual = (true + theirs * first).to(dtype), (true + mine * second).to(dtype)
            try:
                torch.testing.assert_close(actual, eager)
                close = True
            except AssertionError:
                close = False
            found = passed(actual, eager, true)
            dynamo = same(eager, actual, true, log_error=lambda *_: None)
            assert ("assert_close" in found, "dynamo" in found) == (close, dynamo)
            seen |= {("close", close), ("dynamo", dynamo)}
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (1.0105, {"nvfuser", "executorch", "dynamo", "flash_attention"}),
        (0.995, {"python_ref", "executorch", "dynamo", "flash_attention"}),
        (1.025, {"executorch", "dynamo"}),
        (1.14, {"executorch"}),
        (1.16, set()),
        (math.nan, set()),
    ],
)
def test_each_rule_draws_its_own_line(actual, expected):
    assert passed(torch.tensor([actual]), torch.tensor([1.01]), torch.ones(1).double()) == expected


@pytest.mark.parametrize(
    ("dtype", "closer", "a_step_farther"),
    [(torch.float16, True, False), (torch.float32, False, True)],
)
def test_decomp_is_relative_in_half_formats_only(dtype, closer, a_step_farther):
    true = torch.full([1], 8.0, dtype=dtype)
    assert ("decomp" in passed(true, true + 1, true.double())) == closer
    assert ("decomp" in passed(true.nextafter(true + 1), true, true.double())) == a_step_farther


def test_python_ref_has_no_wider_run_for_float64():
    true = torch.ones(1, dtype=torch.float64)
    assert "python_ref" not in passed(true, true + 0.1, true)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_only_flash_attention_takes_another_dtype(dtype):
    rules = compare(torch.neg, torch.ones(2), backends={"k": -torch.ones(2, dtype=dtype)})[
        "k"
    ].rules
    assert [name for name in rules if rules[name]] == ["flash_attention"]


def written_out(q, k, v):
    scores = q @ (k / math.sqrt(q.shape[-1])).mT
    return (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def upcast(q, k, v):
    return written_out(q.float(), k.float(), v.float()).to(q.dtype)


def of_keys(attention):
    def gradient(q, k, v):
        k = k.detach().requires_grad_()
        return torch.autograd.grad(attention(q, k, v), k, v)[0]

    return gradient


@pytest.mark.parametrize("attention", [fused, upcast])
@pytest.mark.parametrize(("part", "factor"), [(lambda f: f, 2), (of_keys, 3)])
def test_flash_attentions_baseline_is_unfused_half_precision(attention, part, factor, monkeypatch):
    monkeypatch.setattr(unfused, "_MOST_SCORES", 0 if factor == 3 else 2**26)
    qkv = torch.randn(3, 1, 2, 32, 24, generator=torch.Generator().manual_seed(0)).half() * 2
    reference = part(written_out)(*qkv.double()).half()
    baseline = (part(written_out)(*qkv) - reference).abs().max()
    outputs = {str(x): reference.float() + x * factor * baseline for x in (0.95, 1.05)}
    result = compare(part(attention), *qkv, backends=outputs)
    assert [result[label].rules["flash_attention"] for label in outputs] == [True, False]
