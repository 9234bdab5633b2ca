import math

import mpmath
import pytest
import torch

import accuracy
from accuracy import AccuracyError
from accuracy.metrics import kl_divergence, top_agreement

TRUE = torch.randn(3, 2, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 4


def in_mpmath(actual, true):
    p, q = ([mpmath.exp(x) for x in row.tolist()] for row in (true, actual))
    return mpmath.fsum(
        a / sum(p) * mpmath.log(a / sum(p) * sum(q) / b) for a, b in zip(p, q, strict=True)
    )


@pytest.mark.parametrize("actual", [TRUE.float(), TRUE.bfloat16(), -TRUE])
def test_the_divergence_is_the_mean_over_rows_even_when_tiny(actual):
    with mpmath.workprec(200):
        expected = sum(map(in_mpmath, actual.flatten(0, 1), TRUE.flatten(0, 1))) / 6
    assert kl_divergence(actual, TRUE) == pytest.approx(float(expected), rel=1e-6, abs=0)


def test_masks_nans_and_unknown_rows():
    inf, nan = math.inf, math.nan
    assert kl_divergence([0.0, 1.0, -inf], [5.0, 6.0, -inf]) < 1e-30
    assert kl_divergence([0.0, 0.0], [0.0, -inf]) == pytest.approx(math.log(2))
    assert kl_divergence([0.0, -inf], [0.0, 0.0]) == kl_divergence([nan, 0.0], [0.0, 0.0]) == inf
    assert top_agreement([[nan, 0.0], [1.0, 0.0], [0.0, 1.0]], [[1, 0], [1, 0], [nan, 0]]) == 0.5
    random = accuracy.precise(torch.rand_like, TRUE)
    assert math.isnan(kl_divergence(TRUE, random))
    assert math.isnan(top_agreement(TRUE[:0], TRUE[:0]))


def test_agreement_is_the_overlap_of_the_largest():
    actual = TRUE + TRUE.flip(-1) / 2
    for k in (1, 5):
        pairs = zip(
            *(x.flatten(0, 1).topk(k).indices.tolist() for x in (actual, TRUE)), strict=True
        )
        expected = sum(len({*a} & {*b}) for a, b in pairs) / (6 * k)
        assert 0 < top_agreement(actual, TRUE, k=k) == pytest.approx(expected)
    assert top_agreement([0.0, 0.0], [0.0, 1.0]) == 0
    assert top_agreement([0.0, 1.0], [1.0, 1.0]) == 1


def test_bad_arguments_are_named():
    with pytest.raises(AccuracyError, match="only 50 classes"):
        top_agreement(TRUE, TRUE, k=51)
    with pytest.raises(AccuracyError, match="k must be"):
        top_agreement(TRUE, TRUE, k=0)
    with pytest.raises(AccuracyError, match="last dimension"):
        kl_divergence(1.0, 1.0)


def test_a_comparison_shows_both_for_an_output_named_logits():
    def fn(x):
        return {"logits": x * 3, "hidden": x * 2}

    shown = repr(accuracy.compare(fn, TRUE.half(), backends={"negated": fn(-TRUE.half())}))
    assert shown.count("KL divergence") == 2
    assert "true one in 100.0% of the rows" in shown
    assert "true one in 0.0% of the rows" in shown
