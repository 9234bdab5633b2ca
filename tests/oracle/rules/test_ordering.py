import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accuracy

NAN, INF = math.nan, math.inf
ROWS = st.lists(
    st.sampled_from([-INF, -2.0, -0.5, 0.0, 0.5, 1.0, 3.0, INF, NAN]), min_size=2, max_size=9
)


def saturated(x):
    """Rises strictly, but is 1 in float64 from 38 on."""
    return torch.sigmoid(x)


def shuffled(count):
    return 50 + torch.randperm(count, generator=torch.Generator().manual_seed(1)).float()


def ascending(row):
    return sorted(
        range(len(row)), key=lambda i: (math.isnan(row[i]), 0 if math.isnan(row[i]) else row[i])
    )


@settings(max_examples=25)
@given(ROWS)
def test_a_stable_sort_of_computed_values_keeps_ties_in_order_and_puts_nan_last(row):
    _, indices = accuracy.precise(lambda x: torch.sort(x.exp(), stable=True), torch.tensor(row))
    assert indices.status == "bounded"
    assert indices.value.tolist() == ascending(row)


@pytest.mark.parametrize(
    "pick",
    [
        torch.argmax,
        torch.argmin,
        torch.argsort,
        lambda x: x.topk(3).indices,
        lambda x: x.topk(3, largest=False).indices,
        lambda x: x.kthvalue(7).indices,
        lambda x: x.median(0).indices,
        lambda x: x.cummax(0).indices,
        lambda x: x.cummin(0).indices,
    ],
)
def test_values_that_float64_cannot_tell_apart_get_their_true_order(pick):
    x = shuffled(21)
    p = accuracy.precise(lambda x: pick(saturated(x)), x)
    assert (p.status, p.tied) == ("bounded", False)
    assert torch.equal(p.value, pick(x))


def test_a_count_of_distinct_values_that_rounding_changed_is_not_followed():
    p = accuracy.precise(lambda x: saturated(x).unique(return_inverse=True)[1], shuffled(21))
    assert p.status == "unknown"
    assert "another shape than eager's" in p.reason


def test_each_row_is_ordered_on_its_own_along_any_dimension():
    x = torch.stack([shuffled(6), torch.arange(6.0), shuffled(6).flip(0)], 1)
    p = accuracy.precise(lambda x: saturated(x).argsort(0, descending=True), x)
    assert torch.equal(p.value, x.argsort(0, descending=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_tie_accepts_each_of_its_indices_and_no_other(dtype):
    p = accuracy.precise(torch.argmax, torch.tensor([1, 3, 2, 3], dtype=dtype))
    assert p.tied
    assert [p.accepts(torch.tensor(i)).item() for i in range(4)] == [False, True, False, True]


def test_a_tied_sort_accepts_either_order_but_no_index_twice():
    values, indices = accuracy.precise(torch.sort, torch.tensor([2.0, 1.0, 2.0]))
    assert not values.tied
    assert indices.accepts(torch.tensor([1, 2, 0])).all()
    assert indices.accepts(torch.tensor([1, 0, 2])).all()
    assert not indices.accepts(torch.tensor([1, 0, 0])).all()


def test_a_stable_sort_accepts_one_order_only():
    _, indices = accuracy.precise(lambda x: x.sort(stable=True), torch.tensor([2.0, 1.0, 2.0]))
    assert not indices.accepts(torch.tensor([1, 2, 0])).all()


def test_a_running_maximum_accepts_a_tied_index_only_once_it_has_been_reached():
    _, indices = accuracy.precise(lambda x: x.cummax(0), torch.tensor([2.0, 1.0, 2.0]))
    assert indices.accepts(torch.tensor([0, 0, 0])).all()
    assert not indices.accepts(torch.tensor([2, 2, 2])).all()


def test_a_tie_that_cannot_be_proved_spoils_only_its_own_indices():
    def fn(x):
        return torch.sort(torch.cat([x.sin() ** 2 + x.cos() ** 2, x]))

    with accuracy.limits(precision=256):
        values, indices = accuracy.precise(fn, torch.tensor([0.5, 2.0]))
    assert values.rounded().tolist() == [0.5, 1.0, 1.0, 2.0]
    assert indices.known.tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [(torch.max, NAN), (torch.min, NAN), (torch.median, NAN), (torch.nanmedian, 2.0)],
)
def test_nan_wins_a_selection_unless_it_is_to_be_ignored(fn, expected):
    p = accuracy.precise(fn, torch.tensor([3.0, NAN, 1.0, 2.0, 4.0]))
    assert p.status == "bounded"
    assert p.value.item() == pytest.approx(expected, nan_ok=True)


def test_results_with_several_right_values_say_so():
    x = torch.tensor([1.0, 1.0, 2.0, 2.0, 3.0])
    assert accuracy.precise(torch.mode, x)[0].tied
    assert not accuracy.precise(torch.mode, x[1:])[0].tied
    assert accuracy.precise(lambda x: x.topk(2, sorted=False), x[3:])[0].tied


def test_a_quantile_interpolates_exactly():
    p = accuracy.precise(
        lambda x: x.quantile(0.375), torch.tensor([2.0**60, 1.0, 0.0, 2.0**70, 2.0**61])
    )
    assert p.to_mpmath(30)[0] - 2**59 == 0.5


def test_a_quantile_between_infinities_is_infinite():
    q = torch.tensor([0, 0.25, 0.75])
    p = accuracy.precise(torch.nanquantile, torch.tensor([1.0, INF, NAN, INF]), q)
    assert p.value.tolist() == [1, INF, INF]


def test_a_search_compares_true_values():
    edges, x = torch.arange(50.0, 56.0), torch.tensor([49.0, 52.0, 52.5, 60.0])
    for right, expected in ((False, [0, 2, 3, 6]), (True, [0, 3, 3, 6])):
        p = accuracy.precise(
            lambda e, x, r: torch.searchsorted(saturated(e), saturated(x), right=r), edges, x, right
        )
        assert p.value.tolist() == expected


def test_a_search_rounds_a_python_scalar_as_pytorch_does():
    p = accuracy.precise(
        lambda edges: torch.bucketize(0.1, edges, right=True), torch.tensor([0.1, 0.2])
    )
    assert p.value.item() == 1


def test_a_search_in_an_unsorted_sequence_is_unknown():
    p = accuracy.precise(torch.searchsorted, torch.tensor([3.0, 1.0, 2.0]), torch.tensor([2.0]))
    assert "not sorted" in p.reason


@pytest.mark.parametrize("count", [8, 400])
def test_membership_compares_true_values(count):
    x = 50 + torch.arange(count) / 8
    p = accuracy.precise(lambda x: torch.isin(saturated(x), saturated(x[::2])), x)
    assert p.value.tolist() == [True, False] * (count // 2)


def test_a_value_that_underflows_is_not_zero():
    p = accuracy.precise(lambda x: torch.count_nonzero(x.exp()), torch.tensor([-1000.0, 0.0, -INF]))
    assert p.value.item() == 2


def test_a_histogram_puts_a_point_on_an_edge_in_the_bin_above():
    def fn(x):
        return torch.histc(x / 3, bins=3, min=0, max=1)

    p = accuracy.precise(fn, torch.tensor([-1.0, 0.0, 1.0, 2.0, 2.5, 3.0, 4.0]))
    assert p.value.tolist() == [1, 1, 3]


def test_weighted_counts_are_summed_exactly():
    index, weights = torch.tensor([0, 2, 0, 0]), torch.tensor([1e30, 5.0, 1.0, -1e30])
    assert accuracy.precise(torch.bincount, index, weights).rounded().tolist() == [1, 0, 5]


@pytest.mark.parametrize("fn", [torch.mode, torch.median, lambda x: x.cummax(-1), torch.sort])
def test_ties_that_only_rounding_makes_are_not_held_against_eager(fn):
    x = torch.randn(4, 60, generator=torch.Generator().manual_seed(0)).bfloat16()
    eager = accuracy.compare(lambda x: fn(x + 30), x, backends=("eager",))["eager"]
    # Rounding can make any element the mode, so nothing vouches for its index.
    assert [part.ok for part in eager.parts] == [True, fn is not torch.mode][: len(eager.parts)]
    assert eager.ok or eager.verdict == "undecided"
