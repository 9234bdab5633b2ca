"""Hints, groups, and log text staying text."""

import math

import pytest

from accuracy import Failure, parse_log
from accuracy.logs.hints import pattern_of
from accuracy.logs.samples import Name, TensorSpec, parse_sample


@pytest.mark.parametrize(
    ("figures", "pattern"),
    [
        ({"dtype": "float64", "max_abs": 1e9, "max_rel": 0.9 * 2**-24}, "float32_pass"),
        ({"dtype": "float64", "max_abs": 1e9, "max_rel": 2**-20}, None),
        ({"dtype": "float32", "max_abs": 1e-7, "max_rel": 2**-24, "rtol": 0}, "one_ulp"),
        ({"dtype": "float16", "max_abs": 0.002, "max_rel": 0.0019, "rtol": 0.001}, "one_ulp"),
        ({"dtype": "float16", "max_abs": 0.02, "max_rel": 0.019, "rtol": 0.001}, None),
        ({"ref_distance": 2e4, "torch_distance": 1e-3}, "garbage"),
        ({"ref_distance": math.nan, "torch_distance": 1e-3}, "garbage"),
        ({"ref_distance": math.nan, "torch_distance": math.nan}, "eager_not_finite"),
        ({"ref_distance": 1.1e-3, "torch_distance": 1e-3}, "comparable"),
        ({"max_abs": math.inf}, "special_values"),
        ({}, None),
    ],
)
def test_figures_suggest_a_pattern_or_none(figures, pattern):
    assert pattern_of(Failure(**figures)) == pattern


def test_failures_that_share_a_pattern_form_a_group_with_its_hint(sample_log):
    largest = parse_log(sample_log).by_pattern()[0]
    assert [failure.op for failure in largest.failures] == ["addcmul", "cumsum", "tanh"]
    assert "fits extra roundings" in largest.hint


def test_the_frame_has_a_row_for_each_failure_and_columns_even_with_none(sample_log):
    frame = parse_log(sample_log).to_frame()
    assert frame.mismatched.dropna().tolist() == [5, 65, 42, 96919]
    assert list(parse_log("").to_frame().columns) == list(frame.columns)


def test_log_text_stays_text():
    name = "=cmd|' /C calc'!A0 <script>alert(1)</script>\x1b]0;title\x07\x1b[2J"
    failures = parse_log(f"FAIL: {name} (suite)\nAssertionError: Scalars are not close!")
    assert "&lt;script&gt;" in failures._repr_html_()
    assert "<script>" not in failures._repr_html_() + failures[0]._repr_html_()
    assert failures.to_frame().test[0].startswith("'=cmd")
    assert "\x1b" not in repr(failures)


def test_a_sample_line_is_read_as_literals():
    call = parse_sample(
        'SampleInput(input=TensorList[Tensor[size=(2, 3), device="cuda:0", dtype=torch.int8, '
        "contiguous=False]], args=('fro',(-2,-1),(1+2j),-inf), "
        """kwargs={'mode': "'mean'", 'dtype': 'torch.float64', 'eps': '1e-05'}, """
        "broadcasts_input=False, name='')"
    )
    assert call.inputs == ((TensorSpec((2, 3), "int8", False),), "fro", (-2, -1), 1 + 2j, -math.inf)
    assert call.kwargs == {"mode": "mean", "dtype": Name("torch.float64"), "eps": 1e-5}


@pytest.mark.parametrize("arguments", ["(" * 500 + ")" * 500, "(1, 2", "('a)"])
def test_a_malformed_sample_line_is_not_read(arguments):
    assert parse_sample(f"SampleInput(input=1, args={arguments}, kwargs={{}})") is None


def test_code_in_a_sample_line_stays_text():
    call = parse_sample("SampleInput(input=1, args=(__import__('os').getcwd()), kwargs={})")
    assert call.inputs == (1, Name("__import__('os')"), Name(".getcwd()"))
