import math
import os
import random
from dataclasses import replace

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy import AccuracyError, metrics, sweep
from accuracy.floats import all_values, from_ordinal, to_ordinal
from accuracy.studies.sweep import stream as sweep_stream

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COUNTS = ("count", "unknown", "special_mismatches", "wrong_sign_zeros", "histogram", "finite")


@pytest.fixture
def streaming(monkeypatch):
    """Small blocks, so that a short sweep takes every path of a long one."""
    small = sweep_stream.Sizes(run=64, block=15_000, settled=3000, batch=45_000)
    monkeypatch.setattr("accuracy.studies.sweep.run.MOST_KEPT", 0)
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(sweep_stream.SIZES, device, small)


def assert_same_errors(found, expected):
    assert [getattr(found, name) for name in COUNTS] == [getattr(expected, name) for name in COUNTS]
    for name in ("max_finite_ulp", "mean_finite_ulp", "bias_ulp", "correctly_rounded"):
        assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=1e-5, abs=1e-7)


def test_errors_match_an_mpmath_loop():
    x = all_values(torch.float16)
    x = x[(x >= -6) & (x <= -2)]
    with mpmath.workprec(100):
        true = [v * mpmath.ncdf(v) for v in map(mpmath.mpf, x.tolist())]
        gaps = [2.0 ** (max(mpmath.frexp(t)[1] - 1, -14) - 10) for t in true]
        errors = [
            float((a - t) / g) for a, t, g in zip(F.gelu(x).tolist(), true, gaps, strict=True)
        ]
    result = sweep(F.gelu, torch.float16, low=-6, high=-2)
    eager, worst = result["eager"], np.abs(errors).argmax()
    assert torch.equal(result.inputs, x)
    assert eager.errors.tolist() == pytest.approx(errors, abs=1e-8)
    assert eager.max_ulp == pytest.approx(abs(errors[worst]), rel=1e-12)
    assert (eager.worst_input, eager.worst_index) == (x[worst].item(), (worst,))
    assert (eager.worst_output, eager.worst_precise) == (
        F.gelu(x)[worst].item(),
        float(true[worst]),
    )
    assert eager.confirmed
    assert [(b.low, b.count) for b in eager.binades] == [(-7.99609375, 513), (-3.998046875, 1024)]


@pytest.mark.parametrize(
    ("dtype", "limits", "count"),
    [
        ("bfloat16", {}, 65_536),
        ("bfloat16", {"low": -3.39e38, "high": 3.39e38}, 65_280),
        ("float16", {"low": 0}, 31 * 1024 + 2),
        ("float16", {"low": 0, "high": 0}, 2),
        ("float16", {"low": 1e-10, "high": 6e-8}, 1),
        ("float16", {"low": 1.0001, "high": 1.9999}, 1023),
        ("float8_e4m3fn", {"high": math.inf}, 254),
        ("float64", {"low": -1 - 2**-50, "high": -1}, 5),
        ("float16", {"low": 1, "high": 2, "samples": 10**6}, 1025),
    ],
)
def test_the_inputs_are_all_the_values_between_the_limits(dtype, limits, count):
    result = sweep(lambda x: x.clone(), dtype, **limits)
    assert (result["eager"].count, result["eager"].max_ulp, result.exhaustive) == (count, 0, True)
    assert len(to_ordinal(result.inputs).unique()) == count


def test_near_ties_are_decided_so_correct_rounding_scores_as_such():
    def rounded(x):
        return accuracy.precise(F.gelu, x).rounded()

    def halved(x):
        return (x.double() / 2).bfloat16()

    result = sweep(F.gelu, torch.bfloat16, [rounded, halved], low=-1e-36, high=1e-36)
    assert (result["rounded"].correctly_rounded, result["rounded"].close_calls) == (1, 0)
    # A cast breaks each tie of x/2 to even, which x/2 + 0.4x² does for half of them.
    assert round((1 - result["halved"].correctly_rounded) * result.total) == 128


def test_close_calls_that_are_too_many_to_decide_are_counted():
    eager = sweep(F.gelu, torch.float32, low=2.0**-149, high=2.0**-132)["eager"]
    assert (eager.count, eager.close_calls) == (2**17, pytest.approx(2**16, abs=200))
    assert eager.max_ulp == pytest.approx(0.5)
    assert eager.correctly_rounded == 0.75


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (torch.exp, "bfloat16"),
        (torch.log, "float16"),
        (F.silu, "bfloat16"),
        (F.softplus, "float16"),
        (F.logsigmoid, "bfloat16"),
        (lambda x: 3 * torch.erfc(x) + torch.exp(-x), "bfloat16"),
        (lambda x: torch.sinc(x) * 3, "bfloat16"),
        (torch.signbit, "float16"),
        (lambda x, y: (x.float() / y.float() + 1).to(x.dtype), "float8_e5m2"),
        (lambda x, y: torch.pow(x.float(), y.float()).half(), "float8_e4m3fn"),
    ],
)
def test_streaming_agrees_with_settling_every_element(fn, dtype, device, request):
    def skewed(*inputs):
        result = fn(*inputs)
        return (result.float() * 1.01 + 0.0).to(result.dtype)

    whole = sweep(fn, dtype, [skewed], device=device)
    request.getfixturevalue("streaming")
    streamed = sweep(fn, dtype, [skewed], device=device)
    assert streamed.inputs is None
    assert_same_errors(streamed["eager"], whole["eager"])
    assert [b.count for b in streamed["eager"].binades] == [b.count for b in whole["eager"].binades]
    found, expected = streamed["skewed"], whole["skewed"]
    assert (found.count, found.wrong_sign_zeros) == (expected.count, expected.wrong_sign_zeros)
    assert found.mean_finite_ulp == pytest.approx(expected.mean_finite_ulp, rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_one_bad_float32_input_among_millions_is_found(device):
    needle = float.fromhex("0x1.2345aap+0")

    def faulty(x):
        return torch.where(x == needle, torch.exp(x) * (1 + 2**-18), torch.exp(x))

    result = sweep(torch.exp, "float32", [faulty], 1, 1.5, device=device)
    x = from_ordinal(torch.arange(0x3F800000, 0x3FC00001), "float32").to(device)
    assert_same_errors(result["eager"], metrics.summarize(x.exp(), x.double().exp()))
    assert (result["faulty"].worst_input, result["faulty"].confirmed) == (needle, True)
    assert sum(result["faulty"].histogram[4:]) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_every_pair_is_tried_once(device):
    def faulty(x, y):
        return torch.where((x == 3.25) & (y == 0.75), 0, x * y)

    result = sweep(torch.mul, "bfloat16", [faulty], low=0.25, high=40, device=device)
    assert result.total == result["eager"].count == (7 * 128 + 33) ** 2
    assert result["eager"].correctly_rounded == 1
    assert result["faulty"].worst_input == (3.25, 0.75)


def test_samples_cover_every_binade_and_repeat_with_the_seed():
    first, again, other = (sweep(torch.neg, "float32", samples=2000, seed=s) for s in (0, 0, 1))
    assert (first["eager"].count, len(first["eager"].binades)) == (2000, 510)
    assert not first.exhaustive
    assert torch.equal(first.inputs, again.inputs)
    assert not torch.equal(first.inputs, other.inputs)
    assert first.inputs[-1] == -first.inputs[0] == torch.finfo(torch.float32).max


def test_many_samples_stream_into_the_same_binades(request):
    whole = sweep(torch.atan2, "float32", samples=50_000, search=False)["eager"]
    request.getfixturevalue("streaming")
    streamed = sweep(torch.atan2, "float32", samples=50_000, search=False)["eager"]
    assert [b.count for b in streamed.binades] == [b.count for b in whole.binades]
    assert streamed.max_ulp == pytest.approx(whole.max_ulp, rel=1e-6)


def test_the_search_climbs_to_a_float64_root_that_samples_miss():
    options = {"dtype": "float64", "low": 1, "high": 2, "samples": 200}
    sampled = sweep(lambda x: x * x - 2, **options, search=False)["eager"]
    searched = sweep(lambda x: x * x - 2, **options)["eager"]
    assert sampled.max_ulp < 1e4 < 1e12 < searched.max_ulp
    assert searched.worst_input == pytest.approx(math.sqrt(2), rel=1e-12)
    assert (searched.count, searched.mean_ulp) == (200, sampled.mean_ulp)
    assert searched.confirmed


def test_ctrl_c_keeps_what_was_measured(streaming):
    calls = []

    def interrupted(x):
        calls.append(x)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return torch.sin(x)

    result = sweep(torch.sin, "float16", [interrupted])
    assert result.partial
    assert "PARTIAL" in repr(result)
    assert 29_000 < result["eager"].count <= 30_000
    assert result["eager"].confirmed


def test_workers_give_the_result_of_one_process():
    options = {"low": 1, "high": 1.3, "backends": {"mine": lambda x: x.exp().half().float()}}
    alone, shared = (sweep(torch.exp, "float32", **options, workers=n) for n in (None, 1))
    for label in alone:
        assert_same_errors(shared[label], alone[label])
        assert shared[label].worst_input == alone[label].worst_input


def test_a_backend_that_ends_its_worker_costs_only_its_own_row():
    result = sweep(torch.neg, "float32", {"k": lambda x: os._exit(0)}, 1, 1.125, workers=1)
    assert (result["k"].status, result["k"].reason) == ("error", "the process exited with status 0")
    assert (result["eager"].count, result.partial, result.ok) == (2**20 + 1, False, False)


def test_a_backend_that_fails_costs_only_its_own_row():
    backends = {"raises": lambda x: 1 / 0, "short": lambda x: x[:1], "absent": "eager:mtia"}
    result = sweep(torch.exp, "float16", backends, low=1, high=2)
    assert [result[label].status for label in result] == ["ran", "error", "error", "skipped"]
    assert math.isnan(result["raises"].max_ulp)
    assert "ZeroDivisionError" in repr(result)


def test_a_function_outside_torch_needs_a_formula():
    def kernel(x):
        return torch.from_numpy(np.exp(x.numpy()))

    options = {"dtype": "float16", "low": 1, "high": 1.1}
    unknown = sweep(kernel, **options)
    assert (unknown.status, unknown["eager"].count, unknown["eager"].unknown) == ("unknown", 0, 103)
    known = sweep(kernel, **options, oracle=mpmath.exp)
    assert (known.status, known["eager"].confirmed) == ("estimated", False)
    assert 0.4 < known["eager"].max_ulp < 1


def test_arb_does_not_confirm_a_wrong_float64_reference():
    result = sweep(lambda x: (x + 1) - 1, "bfloat16", low=1e-30, high=2e-30, oracle="float64")
    assert (result.status, result["eager"].max_ulp) == ("unchecked", 0)
    assert not result["eager"].confirmed


def test_a_python_branch_is_followed_in_each_block(streaming):
    def branching(x):
        return x.abs() if (x < 0).any() else x

    assert sweep(branching, "float16", low=-100)["eager"].max_ulp == 0


def test_modules_keywords_and_in_place_functions_leave_no_trace():
    module, state, python_state = torch.nn.PReLU().half(), torch.get_rng_state(), random.getstate()
    assert sweep(module, "float16", low=-1, high=1)["eager"].correctly_rounded == 1
    options = {"dtype": "float16", "low": -2, "high": -1}
    in_place = sweep(F.elu, **options, kwargs={"alpha": 2.0, "inplace": True})
    plain = sweep(lambda x: F.elu(x, 2.0), **options)
    assert torch.equal(in_place["eager"].errors, plain["eager"].errors)
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == python_state


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x.data.mul_(2)])
def test_writing_to_the_argument_does_not_change_the_inputs(write, streaming):
    eager = sweep(lambda x: write(x).sqrt(), "float16", low=1, high=2**14)["eager"]
    assert (eager.count, eager.correctly_rounded) == (14 * 1024 + 1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_constant_stretch_is_counted_in_full_and_its_one_fault_found(device):
    def faulty(x):
        return torch.where(x == 1500.25, 0.5, 3 * torch.tanh(x))

    backends = [faulty, lambda x: x * 0 + (3 + 2**-21)]
    result = sweep(lambda x: 3 * torch.tanh(x), "float32", backends, 1024, 1536, device=device)
    count = 2**22 + 1
    assert (result["eager"].count, result["eager"].max_ulp) == (count, pytest.approx(0, abs=1e-6))
    assert (result["faulty"].worst_input, result["faulty"].histogram[0]) == (1500.25, count - 1)
    assert result["lambda"].distance == pytest.approx(count * 2**-21)


def test_a_sweep_is_stored_and_tabulated(tmp_path):
    result = sweep(torch.log, "bfloat16", ["refs"], low=-1e-38, high=1e-38)
    accuracy.save(result, tmp_path / "log.parquet")
    loaded = accuracy.load(tmp_path / "log.parquet")
    for by, rows in (("backend", 2), ("binade", 4), ("input", 2 * result.total)):
        assert len(result.to_frame(by=by)) == rows
        assert loaded.to_frame(by=by).equals(result.to_frame(by=by))
    assert "&lt;b&gt;" in replace(result, name="<b>")._repr_html_()


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (lambda x: x.softmax(0), {}, "not elementwise"),
        (lambda x: x - x.mean(), {"low": 1, "high": 2}, "not elementwise"),
        (torch.sum, {}, "not elementwise"),
        (
            lambda x: x.exp() if x.max() < 1.05 else x.sin(),
            {"low": 1, "high": 1.2},
            "not elementwise",
        ),
        (torch.frexp, {}, "returns 2 tensors"),
        (lambda x, y, z: x, {}, "one tensor or two"),
        (torch.exp, {"dtype": "int32"}, "not a known float format"),
        (torch.exp, {"dtype": "float8_e5m2"}, "few kernels take float8"),
        (torch.exp, {"low": 2, "high": 1}, "swap low and high"),
        (torch.exp, {"low": 1.0001, "high": 1.0002}, "widen the range"),
        (torch.exp, {"low": math.nan}, "low must be a number"),
        (torch.exp, {"samples": 0}, "samples must be a whole number"),
        (torch.exp, {"device": "gpu"}, "not a device"),
        (torch.exp, {"backends": {"done": torch.ones(3)}}, "finished output"),
        (torch.lgamma, {"dtype": "float32"}, "need Arb"),
        (torch.exp, {"dtype": "float32", "oracle": "mpmath"}, "need mpmath"),
        (torch.rand_like, {"dtype": "float32"}, "no precise value"),
    ],
)
def test_what_cannot_be_swept_is_refused_with_a_remedy(fn, options, words):
    with pytest.raises(AccuracyError, match=words):
        sweep(fn, **{"dtype": "float16"} | options)


@pytest.mark.gpu
def test_cuda_exp_and_erfc_peak_where_others_measured():
    exp, erfc = (sweep(fn, "float32", device="cuda")["eager"] for fn in (torch.exp, torch.erfc))
    assert (exp.count, exp.worst_input) == (2**32, float.fromhex("-0x1.bcc73p+3"))
    assert (round(exp.max_ulp, 4), round(erfc.max_ulp, 4)) == (1.9310, 4.4867)


@pytest.mark.gpu
def test_all_pairs_of_float16_divide_with_correct_rounding_on_cuda():
    eager = sweep(torch.div, "float16", device="cuda")["eager"]
    assert (eager.count, eager.max_ulp, eager.correctly_rounded) == (2**32, 0.5, 1)


def test_a_result_in_a_narrower_format_is_not_scored_in_it():
    kernels = {"narrow": lambda x: x.exp().half(), "wide": lambda x: x.double().exp()}
    result = sweep(torch.exp, "float32", kernels, low=1, high=1.001)
    assert "returned torch.float16 where fn returns torch.float32" in result["narrow"].reason
    assert result["wide"].max_ulp < 0.5
