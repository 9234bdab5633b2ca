import math

import pytest
import torch
import torch.nn.functional as F

from accuracy import AccuracyError, assert_accurate

X = torch.tensor([1.0, 2.0, 0.1], dtype=torch.float64)
LEFT_TAIL = torch.linspace(-12, -9, 8)


def off_by(ulps):
    return lambda x: (x.view(torch.int64) + ulps * (x == 2)).view(torch.float64)


def test_the_message_gives_verdict_cause_and_the_worst_element():
    with pytest.raises(AssertionError) as raised:
        assert_accurate(torch.neg, X, backend=lambda x: -x.float().double())
    lines = [" ".join(line.split()) for line in str(raised.value).splitlines()]
    assert lines[0].startswith("the backend is inaccurate: ")
    assert lines[1].startswith("cause: precision_leak: ")
    assert lines[2] == 'it is sound with numerics=accuracy.Numerics(intermediates="float32")'
    assert lines[3:6] == ["worst element: [2]", "input: 0.1", "true value: -0.1"]
    assert lines[6].startswith("result: -0.10000000149011612 (off by 1.49e-09, ")
    assert lines[7] == "eager: -0.1 (off by 0, 0 ULP)"


def test_a_backend_may_have_a_label_as_in_compare():
    with pytest.raises(AssertionError, match=r"^mine is inaccurate"):
        assert_accurate(torch.clone, X, backend={"mine": off_by(100)})


def test_eager_is_judged_like_any_backend():
    for name in ("eager", "eager:cpu"):
        with pytest.raises(AssertionError, match=f"^{name} is "):
            assert_accurate(torch.special.ndtr, LEFT_TAIL, backend=name)


def test_a_backend_that_is_as_bad_as_eager_passes_with_a_warning_unless_strict():
    ndtr = torch.special.ndtr
    with pytest.warns(UserWarning, match="eager has the same weakness"):
        assert_accurate(ndtr, LEFT_TAIL, backend=ndtr)
    with pytest.raises(AssertionError):
        assert_accurate(ndtr, LEFT_TAIL, backend=ndtr, strict=True)
    with pytest.raises(AssertionError):
        assert_accurate(ndtr, LEFT_TAIL, backend=lambda x: ndtr(x) - 1e-20)


def test_a_nan_that_eager_lacks_is_not_excused_by_a_smaller_sum():
    with pytest.raises(AssertionError, match="wrong"):
        assert_accurate(torch.special.ndtr, LEFT_TAIL, backend=LEFT_TAIL * math.nan)


def test_max_ulp_replaces_the_budget_and_atol_ignores_small_errors():
    assert_accurate(torch.clone, X, backend=off_by(100), max_ulp=100)
    assert_accurate(torch.clone, X, backend=off_by(100), atol=1e-13)
    assert_accurate(torch.special.ndtr, LEFT_TAIL, atol=1e-15)
    for options in ({"max_ulp": 99}, {"atol": 1e-14}):
        with pytest.raises(AssertionError):
            assert_accurate(torch.clone, X, backend=off_by(100), **options)
    with pytest.raises(AssertionError, match="more than 1 ULP"):
        assert_accurate(torch.clone, X, backend=off_by(2), max_ulp=1)


@pytest.mark.parametrize(
    ("fn", "backend", "message"),
    [
        (F.dropout, F.dropout, "undecided.*random"),
        (lambda x: x[None] @ x[:, None], "refs", "refs was skipped"),
        (torch.exp, lambda x: x[9], "gave an error: IndexError"),
        (torch.exp, lambda x: x[:2], "its shape is"),
    ],
)
def test_what_was_not_measured_never_passes(fn, backend, message):
    with pytest.raises(AssertionError, match=message):
        assert_accurate(fn, X, backend=backend, atol=1e9)


@pytest.mark.parametrize(
    "options", [{"atol": -1}, {"atol": math.nan}, {"max_ulp": "2"}, {"backend": ["jit", "refs"]}]
)
def test_a_bad_option_is_a_mistake_and_not_a_failure(options):
    with pytest.raises(AccuracyError, match=next(iter(options))):
        assert_accurate(torch.exp, X, **options)
