"""The messages of kernel libraries and inference runtimes, on invented failures."""

import subprocess
import sys

import pytest

from accuracy import parse_log


def figures(text, *names):
    return [tuple(getattr(failure, name) for name in names) for failure in parse_log(text)]


def test_flex_attention():
    text = """FAIL: test_alibi_cuda_bfloat16 (__main__.TestFlexCUDA)
AssertionError: False is not true : Out Compiled error 0.03 is greater than ref error 2e-03 \
by more than 1.1X."""
    assert figures(text, "dtype", "ref_distance", "torch_distance", "pattern") == [
        ("bfloat16", 0.03, 0.002, "less_accurate")
    ]


@pytest.mark.parametrize(
    "rest",
    [
        " in tensor at idx=0. Maximum difference at location [4, 9] with 1.5 vs -2.0 (diff 3.5).",
        ".\nE   Location of the maximum difference: (4, 9) with 1.5 vs -2.0 (diff 3.5).",
    ],
)
def test_transformer_engine(rest):
    text = f"""____ test_mlp[2] ____
            msg = f"Outputs not close enough in tensor at idx={{i}}. "
E   AssertionError: Outputs not close enough{rest}
FAILED test_te.py::test_mlp[2] - AssertionError: Outputs not clo..."""
    assert figures(text, "test", "max_abs", "abs_index") == [("test_mlp[2]", 3.5, (4, 9))]


def test_liger():
    text = """____ test_rope ____
E   AssertionError: [Loss]Number of mismatched elements: 2
E   Mismatch at index (1,): tensor1[(1,)] = 0.5, tensor2[(1,)] = 0.75
FAILED test_rope.py::test_rope - AssertionError: [Loss]Number of mismatched ele..."""
    assert figures(text, "test", "mismatched", "max_abs") == [("test_rope", 2, None)]


def test_expect_near_in_both_wordings():
    text = """[ RUN      ] Gemm.Tall
gemm_test.cc:9: Failure
The difference between c(i, j) and 2.0 is 0.5, which exceeds eps, where
c(i, j) evaluates to 2.5,
2.0 evaluates to 2, and
eps evaluates to 0.
[  FAILED  ] Gemm.Tall (1 ms)
[ RUN      ] Gemm.Huge
The difference between x and y is 512, where
x evaluates to 4.2e+18,
y evaluates to 4.3e+18.
The abs_error parameter tol evaluates to 1 which is smaller than the minimum distance between
[  FAILED  ] Gemm.Huge (1 ms)"""
    assert figures(text, "test", "max_abs", "atol", "expected") == [
        ("Tall", 0.5, 0, 2),
        ("Huge", 512, 1, 4.3e18),
    ]


def test_polygraphy_counts_only_the_outputs_that_failed():
    def output(name, statistic, ending):
        return f"""[I]   Comparing Output: '{name}' (dtype=float16, shape=(8,)) with '{name}'
[I]     Minimum Required Tolerance: {statistic} error | [abs=0.25] OR [rel=0.5]
[I]     Absolute Difference | Stats: mean=0.25, min=0 at (1,), max=0.75 at (2,)
[I]     Relative Difference | Stats: mean=0.5, min=0 at (1,), max=3 at (2,)
{ending} tolerance (rel=0.001, abs=0.01)
"""

    text = output("boxes", "elemwise", "[I] PASSED | Output: 'boxes' | Difference is within")
    text += output("mask", "mean", "[E] FAILED | Output: 'mask' | Difference exceeds")
    assert figures(text, "dtype", "max_abs", "max_rel", "atol", "rtol") == [
        ("float16", 0.75, 3, 0.01, 0.001)
    ]


def test_ggml_in_either_order():
    text = """  ADD(type=f32,ne=[8,1]): \x1b[1;32mOK\x1b[0m
  ROPE(type=f16,ne=[8,2]): [ROPE] NMSE = 0.000000200 > 0.000000100 \x1b[1;31mFAIL\x1b[0m
  NORM(type=f32,eps=0.0): [NORM] NaN at index 3 (CUDA0=nan CPU=0.5) FAIL
  SQR(type=f32,ne=[3,3]): not supported [CUDA0]
[MUL] ERR = 1.5 > 0.1 [ADD] ERR = 1.7 > 0.1   MUL_ADD(type=f32,n=2): FAIL
[CPY] NMSE = 0.01 > 0.0001   CPY(type=q8_0,n=32): FAIL
Failing tests:
  CPY(type=q8_0,n=32)"""
    assert figures(text, "test", "op", "nmse", "limit", "pattern") == [
        ("ROPE(type=f16,ne=[8,2])", "ROPE", 2e-7, 1e-7, "just_over"),
        ("NORM(type=f32,eps=0.0)", "NORM", None, None, "special_values"),
        ("MUL_ADD(type=f32,n=2)", "MUL", 1.5, 0.1, "mostly_noise"),
        ("CPY(type=q8_0,n=32)", "CPY", 0.01, 0.0001, "extra_noise"),
    ]


def test_an_sqnr_under_unittest():
    text = """FAIL: test_int4 (__main__.TestLinear.test_int4)
  File "test_linear.py", line 8, in test_int4
    self.assertGreater(compute_error(y, y_q), 20)
AssertionError: tensor(3.5000, device='cuda:0') not greater than 20"""
    assert figures(text, "test", "sqnr_db", "limit", "pattern") == [
        ("test_int4", 3.5, 20, "mostly_noise")
    ]


SCORES = {
    'assert sqnr > 20, f"SQNR of {sqnr} is too low"': ("sqnr", 12.5, None, 20),
    'assert sqnr > 20, f"Weight SQNR too low: {sqnr} dB"': ("sqnr", 12.5, None, 20),
    'assert sqnr > 20, f"SQNR should be > 20 dB, got {sqnr}"': ("sqnr", 12.5, None, 20),
    'assert sqnr > 20, f"Got a sqnr of {sqnr} for 4 bits"': ("sqnr", 12.5, None, 20),
    "assert sqnr >= 20": ("sqnr", 12.5, None, 20),
    "assert cos_sim > 0.99": ("cosine", None, 0.75, 0.99),
    'assert cos_sim > 0.99, f"cos_sim={cos_sim:.4f} < 0.99"': ("cosine", None, 0.75, 0.99),
    'assert_close(sqnr, cos_sim, msg="the gate is off")': ("assert_close", None, None, None),
    'assert_close(sqnr, cos_sim, msg=lambda m: f"gate\\n{m}")': ("assert_close", None, None, None),
    "assert_close([sqnr], [sqnr, sqnr])": None,
    "assert sqnr > 2\n    assert len('sums') > 5": None,
    "print(f'SQNR: {sqnr}')\n    assert not sqnr.isfinite()": None,
}


@pytest.mark.parametrize("style", ["long", "native"])
def test_assertions_in_a_tests_own_words(tmp_path, style):
    source = "import torch\nfrom torch.testing import assert_close\n"
    source += "sqnr, cos_sim = torch.tensor([12.5, 0.75])\n"
    source += "".join(f"def test_{k}():\n    {body}\n" for k, body in enumerate(SCORES))
    (tmp_path / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--tb={style}"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    expected = [(f"test_{k}", *row) for k, row in enumerate(SCORES.values()) if row]
    assert figures(log, "test", "dialect", "sqnr_db", "cosine", "limit") == expected
