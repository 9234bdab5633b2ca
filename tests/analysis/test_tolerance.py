import pytest
import torch
import torch.nn.functional as F

from accuracy import AccuracyError, tolerance
from accuracy.metrics import snr
from benchmarks.specimens import KERNELS
from benchmarks.specimens.parts import BF16, F16, F32, F64

SOUND = [
    "sequential sum [float32]",
    "sequential product [bfloat16]",
    "split-K product [float64]",
    "unfused chain, reordered [float16]",
    "online softmax [bfloat16]",
    "layer norm by Welford [float32]",
    "tiled attention [float16]",
]


def normal(*shape, dtype=F32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes_on_other_inputs_of_the_kind(name):
    (kernel,) = (kernel for kernel in KERNELS if kernel.name == name)
    limits = tolerance(kernel.fn, *kernel.inputs(0))
    for seed in (1, 2, 3):
        actual, eager = (run(*kernel.inputs(seed)) for run in (kernel.kernel, kernel.fn))
        torch.testing.assert_close(actual, eager, atol=limits.atol, rtol=limits.rtol)
        assert snr(actual, eager) >= limits.snr_db


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
def test_one_function_gets_a_few_ulp_and_no_absolute_slack(dtype):
    limits, info = tolerance(torch.exp, normal(1000, dtype=dtype)), torch.finfo(dtype)
    assert info.eps <= limits.rtol <= 6 * info.eps
    assert limits.atol < 1e-3 * info.eps or limits.atol < info.smallest_normal


@pytest.mark.parametrize("fn", [torch.exp, torch.relu])
def test_atol_is_zero_far_from_underflow(fn):
    limits = tolerance(fn, normal(1000))
    assert repr(limits).startswith("atol=0, ")
    assert all(trial.passes_allclose for trial in limits.trials if trial.sound)


def test_atol_covers_a_subnormal_step_where_results_may_underflow():
    assert tolerance(torch.exp, normal(1000) - 70).atol >= 2.0**-149
    assert tolerance(torch.exp, normal(1000, dtype=F16)).atol >= 2.0**-24


def test_a_longer_sum_needs_a_larger_atol():
    short, long = (tolerance(torch.mm, normal(16, k), normal(k, 16)) for k in (16, 4096))
    assert long.atol > 50 * short.atol
    assert long.snr_db < short.snr_db - 10


def test_every_planted_fault_is_either_rejected_or_missed():
    limits = tolerance(torch.mm, normal(32, 512, dtype=F16), normal(512, 32, dtype=F16))
    frame = limits.to_frame()
    assert sorted([*limits.rejects, *limits.misses]) == sorted(frame.name[~frame.sound])
    assert {"sums kept in float16", "the last term of each sum dropped"} <= set(limits.rejects)
    assert "a last cast that truncates" in limits.misses
    assert frame[frame.sound][["passes_allclose", "passes_snr"]].all(axis=None)


def test_an_outlier_that_60_db_hides_is_shown():
    frame = tolerance(torch.tanh, normal(100_000, dtype=BF16)).to_frame().set_index("name")
    outlier = frame.loc["one outlier that leaves an SNR of 61 dB"]
    assert (outlier.passes_snr, outlier.passes_allclose) == (True, False)
    assert outlier.max_abs > 0.1


def test_autocast_gets_the_limits_of_its_own_steps():
    inputs = normal(16, 64), normal(24, 64)
    limits = tolerance(F.linear, *inputs, backend="autocast-bfloat16")
    with torch.autocast("cpu", BF16):
        actual = F.linear(*inputs).float()
    torch.testing.assert_close(actual, F.linear(*inputs), atol=limits.atol, rtol=limits.rtol)
    assert limits.atol > 1000 * tolerance(F.linear, *inputs).atol


def test_a_fault_of_eager_is_noted():
    limits = tolerance(F.gelu, torch.linspace(-8, 2, 500))
    assert "eager is inaccurate" in repr(limits)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (torch.argmax, {}, "no finite float"),
        (torch.rand_like, {}, "needs the precise result"),
        (torch.exp, {"backend": lambda x: x[99]}, "did not run"),
    ],
)
def test_what_has_no_tolerance_is_refused(fn, options, message):
    with pytest.raises(AccuracyError, match=message):
        tolerance(fn, normal(8), **options)
