"""Operators that take functions."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import accuracy

pytestmark = pytest.mark.filterwarnings("ignore")
Q, K, V = torch.randn(3, 2, 4, 24, 16, generator=torch.Generator().manual_seed(0))
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


def causal(b, h, row, column):
    return row >= column


def flex(q, k, v):
    mask = create_block_mask(causal, None, None, 24, 24, device="cpu", BLOCK_SIZE=16)

    def alibi(score, b, h, row, column):
        return score + SLOPES[h] * (column - row)

    return flex_attention(q, k, v, alibi, mask, enable_gqa=True)


def by_sdpa(q, k, v, slopes=SLOPES):
    gaps = torch.arange(24) - torch.arange(24)[:, None]
    bias = (slopes[:, None, None] * gaps).masked_fill(gaps > 0, -torch.inf).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)


def test_flex_attention_is_attention_with_its_modifications():
    inputs = Q, K[:, :2], V[:, :2]
    found = accuracy.precise(flex, *inputs)
    assert found.status == "bounded"
    expected = by_sdpa(*(x.double() for x in inputs))
    torch.testing.assert_close(found.value, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_is_judged_against_flex_attention(dtype):
    backends = {"sdpa": by_sdpa, "flat": lambda *x: by_sdpa(*x, SLOPES * 0.9)}
    result = accuracy.compare(flex, *(x.to(dtype) for x in (Q, K, V)), backends=backends)
    assert [m.ok for m in result.values()] == [True, True, False]
    assert result["flat"].verdict != "undecided"


def test_blocks_that_disagree_with_their_mask_have_no_one_meaning():
    counts, places = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    diagonal = BlockMask.from_kv_blocks(counts, places, BLOCK_SIZE=12)
    found = accuracy.precise(lambda *x: flex_attention(*x, block_mask=diagonal), Q, K, V)
    assert found.status == "unknown"
    assert "disagree with its mask_mod" in found.reason


def newton(a, tolerance=1e-3):
    return torch.while_loop(
        lambda n, x: (x * x - a).abs().max() > tolerance,
        lambda n, x: (n + 1, (x + a / x) / 2),
        (torch.tensor(0), a.clone()),
    )


def test_a_while_loop_is_its_turns():
    count, root = accuracy.precise(newton, torch.tensor([2.0]))
    assert (count.value.item(), root.status) == (3, "bounded")
    assert root.value.item() == pytest.approx(577 / 408, rel=1e-14)
    assert accuracy.compare(newton, torch.tensor([2.0, 3.0]))["eager"].ok


def test_a_loop_that_rounding_ends_has_no_true_value():
    def halve(x):
        return torch.while_loop(lambda y: y + 1 > 1 + 0 * y, lambda y: (y / 2,), (x,))[0]

    assert accuracy.precise(halve, torch.tensor(1.0)).status == "unknown"
