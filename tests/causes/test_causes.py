import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy import CauseName, compare, diagnose
from benchmarks.specimens import by_cause
from benchmarks.specimens.parts import opaque

BUGS = json.loads((Path(__file__).parents[2] / "data" / "bugs.json").read_text())["cases"]
# Each kernel once, in its first dtype. benchmarks/faults.py runs them all.
FAULTS = list({k.name.partition(" [")[0]: k for k in reversed(by_cause.KERNELS)}.values())


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def measured(fn, *inputs, backend, **options):
    return compare(fn, *inputs, backends={"it": backend}, **options)["it"]


def test_each_cause_has_a_kernel():
    assert {kernel.cause for kernel in FAULTS} == set(CauseName)


@pytest.mark.filterwarnings("error:the search for a cause")
@pytest.mark.parametrize("kernel", FAULTS, ids=lambda kernel: kernel.name)
def test_a_planted_fault_is_named(kernel):
    it = measured(kernel.fn, *kernel.inputs(0), backend=kernel.kernel)
    assert [cause.name for cause in it.causes[:1]] == [kernel.cause]


@pytest.mark.parametrize(
    ("fn", "kernel", "evidence"),
    [
        (lambda x: x.var(1), lambda x: x.var(1, False), "0 in place of 1 in aten.var"),
        (lambda x: x.sum(1), lambda x: x[:, :96].sum(1), "without the last 4 of 100 terms"),
        (F.gelu, lambda x: F.gelu(x, approximate="tanh"), "the tanh approximation of GELU"),
        (torch.exp, lambda x: x.bfloat16().float().exp(), "inputs rounded to bfloat16"),
        (
            lambda x: F.layer_norm(x / 10, (100,)),
            lambda x: F.layer_norm(x / 10, (100,), eps=1e-3),
            "0.001 in place of 1e-05",
        ),
    ],
)
def test_the_evidence_gives_the_fault_even_for_a_finished_output(fn, kernel, evidence):
    x = normal(30, 100)
    assert evidence in measured(fn, x, backend=kernel(x)).causes[0].evidence


def test_a_kernels_own_line_is_named():
    def kernel(x):
        shifted = x.exp()
        return shifted - 1

    (cause,) = measured(torch.expm1, normal(200) / 1000, backend=kernel).causes
    assert f"aten.sub at {__file__}:{kernel.__code__.co_firstlineno + 2} " in cause.evidence


def test_an_unstable_formula_is_within_budget_and_its_subtraction_is_blamed():
    x = torch.linspace(0.001, 0.1, 1000)
    eager = compare(lambda x: (1 - torch.cos(x)) / x**2, x)["eager"]
    assert (eager.verdict, eager.causes[0].name) == ("within_budget", "cancellation")
    assert "sub at " in eager.causes[0].evidence


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fn", [F.linear, lambda x, w: F.layer_norm(x, (64,)) * w])
def test_a_stable_formula_has_no_cause(fn, dtype):
    eager = compare(fn, normal(64, 64, dtype=dtype), normal(64, 64, dtype=dtype, seed=1))["eager"]
    assert (eager.ok, eager.causes) == (True, ())


@pytest.mark.parametrize("size", [1e-4, 1e-2, 10])
@pytest.mark.parametrize("fn", [torch.tanh, lambda x: x.sum(1), lambda x: x.softmax(1)])
def test_noise_from_nowhere_gets_no_cause(fn, size):
    x = normal(64, 64)
    noisy = fn(x) + size * normal(*fn(x).shape, seed=1)
    it = measured(fn, x, backend=noisy)
    assert (it.ok, it.causes, diagnose(noisy, fn(x))) == (False, (), ())


def test_a_cache_that_lags_one_call_behind_is_a_stale_guard():
    weights = [normal(8, 8, seed=5)]

    def kernel(x, w):
        weights.append(w)
        return x @ weights[-2]

    it = measured(torch.mm, normal(4, 8), normal(8, 8, seed=1), backend=kernel)
    assert it.causes[0].name == "stale_guard"
    assert "right when the call is repeated" in it.causes[0].evidence


def test_an_old_copy_of_a_parameter_is_a_stale_guard():
    weight = normal(8, 8, seed=1)
    old = weight + normal(8, 8, seed=2) / 100
    it = measured(lambda x: x @ weight, normal(4, 8), backend=lambda x: x @ old)
    assert it.causes[0].name == "stale_guard"


def test_a_layout_that_only_selects_a_leaky_kernel_comes_second():
    def kernel(x, w):
        return F.conv2d(x, w) if x.is_contiguous() else F.conv2d(x.half().float(), w.half().float())

    x = normal(1, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    it = measured(F.conv2d, x, normal(4, 4, 3, 3, seed=1), backend=kernel)
    assert [cause.name for cause in it.causes] == ["precision_leak", "layout"]


def test_strides_ignored_in_both_input_and_output_are_a_layout_fault():
    x = normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    flipped = x.as_strided(x.shape, (60, 20, 5, 1)).flip(1)
    it = measured(lambda x: x.flip(1), x, backend=flipped.as_strided(x.shape, x.stride()))
    assert "and of the output ignored" in it.causes[0].evidence


def test_a_product_that_overflows_is_no_narrow_accumulator():
    a, b = normal(8, 64) * 1e19, normal(64, 8, seed=1) * 1e19
    eager = compare(lambda a, b: a @ b / 1e30, a, b, backends=["eager"])["eager"]
    assert eager.causes[0].name == "early_overflow"


def test_the_end_of_a_sorted_range_is_no_tail():
    x = torch.linspace(0, 95, 1003)
    it = measured(F.softplus, x, backend=x.exp().log1p())
    assert [cause.name for cause in it.causes] == ["early_overflow"]


def test_integers_through_float32_are_a_precision_leak():
    x = torch.arange(2**24, 2**24 + 100)
    it = measured(torch.abs, x, backend=lambda x: x.float().abs().long())
    assert (it.verdict, it.causes[0].name) == ("wrong", "precision_leak")


def test_a_large_result_is_explained_from_a_sample():
    x = normal(2**17, dtype=torch.float64)
    (cause,) = measured(torch.sin, x, backend=lambda x: x.float().double().sin()).causes
    assert cause.evidence.startswith("in a sample")
    assert cause.evidence.endswith("inputs rounded to float32")


@pytest.mark.parametrize("case", BUGS, ids=lambda case: case["id"])
def test_a_reported_bug_gets_its_expected_outcome(case):
    """Each observed output is passed as it was recorded, so this holds on any machine."""
    scope = {"torch": torch, "F": F, "math": math}
    fn, inputs = eval(case["fn"], scope), [eval(text, scope) for text in case["inputs"]]
    like = fn(*inputs)
    numbers = [complex(*map(float, text.split(","))) for text in case["observed"]]
    observed = torch.tensor(numbers, dtype=torch.complex128).view(like.shape)
    observed = (observed if like.is_complex() else observed.real).to(like.dtype)
    it = measured(fn, *inputs, backend=observed)
    failed = it.verdict in ("inaccurate", "wrong")
    outcomes = {"ok": it.ok, "not_ok": failed, "cause": failed or bool(it.causes), "any": it.ran}
    assert outcomes[case["expect"]], it


@pytest.mark.parametrize(
    ("fn", "values", "name"),
    [
        (torch.special.ndtr, [-9.0, -10.0, -12.0], "cancellation"),
        (lambda x: F.binary_cross_entropy_with_logits(x, x * 0), [-40.0], "cancellation"),
        (F.silu, [-89.0, -90.0, -91.0], "early_overflow"),
        (torch.func.grad(lambda x: x.asinh().sum()), [1e30, 2e30], "early_overflow"),
        (torch.nanmean, [3e38, 3e38, math.nan], "early_overflow"),
    ],
)
def test_eagers_own_zeros_and_infinities_are_told_apart_from_a_few_values(fn, values, name):
    eager = compare(fn, torch.tensor(values), backends=["eager"])["eager"]
    assert [cause.name for cause in eager.causes] == [name]


def test_a_fault_that_float64_shares_is_reproduced_by_no_emulation():
    x = torch.tensor([6.5, 7.0, 10.0], dtype=torch.float64)
    eager = compare(torch.special.bessel_j0, x, backends=["eager"])["eager"]
    assert (eager.verdict, eager.causes) == ("inaccurate", ())


def hidden(kernel):
    """The kernel with its steps out of sight, as a compiled one's are."""
    return lambda *inputs: kernel(*(torch.from_numpy(x.numpy()) for x in inputs)).numpy()


def total(x):
    return x.sum(-1)


def covariance(a, b):
    return ((a - a.mean(-1, True)) * (b - b.mean(-1, True))).mean(-1)


def last_vector_overlaps(x):
    return sum(x[:, min(i, x.shape[1] - 8) :][:, :8].sum(-1) for i in range(0, x.shape[1], 8))


@pytest.mark.parametrize(
    ("name", "fn", "kernel", "inputs"),
    [
        ("tail", total, last_vector_overlaps, [normal(16, 100)]),
        (
            "tail",
            lambda x: x.softmax(-1),
            lambda x: F.pad(x, (0, -x.shape[1] % 32)).softmax(-1)[:, : x.shape[1]],
            [normal(8, 125)],
        ),
        (
            "cancellation",
            covariance,
            lambda a, b: (a * b).mean(-1) - a.mean(-1) * b.mean(-1),
            [normal(16, 128) + 300, normal(16, 128, seed=1) + 300],
        ),
        (
            "special_values",
            lambda x: x.argmax(-1),
            lambda x: x.nan_to_num(-9).argmax(-1),
            [normal(4, 64).index_fill(1, torch.tensor([5]), math.nan)],
        ),
        ("flush_to_zero", torch.erfc, lambda x: x.erfc() * (x < 4), [torch.tensor([5.0, 6.0])]),
        ("cancellation", torch.erfc, lambda x: 1 - x.erf(), [torch.tensor([5.0, 6.0])]),
        ("logic", torch.mul, lambda a, b: a * 0, normal(2, 64) / 1e5),
        ("layout", F.linear, torch.mm, [normal(8, 16), normal(16, 16, seed=1)]),
        (None, torch.floor_divide, lambda a, b: (a / b).floor(), torch.tensor([[1.0], [0.1]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_probes_name_the_fault_of_a_kernel_whose_steps_are_hidden(name, fn, kernel, inputs):
    it = measured(fn, *inputs, backend=hidden(kernel))
    assert not it.ok
    assert [cause.name for cause in it.causes] == ([name] if name else [])


def test_autocasts_half_roundings_are_no_unstable_formula():
    def fn(x, w):
        return F.layer_norm(x + x @ w, (32,))

    it = measured(fn, normal(20, 32), normal(32, 32, seed=1), backend="autocast-bfloat16")
    assert (it.verdict, it.causes) == ("within_budget", ())


def truncated(x):
    return (x.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


WIDE, SMALL = normal(1003, dtype=torch.float64), normal(1003) / 1000
TINY = torch.logspace(-44, -30, 100)
POISONED = WIDE.index_fill(0, torch.tensor([7]), math.nan)


@pytest.mark.parametrize(
    ("name", "actual", "expected"),
    [
        ("precision_leak", WIDE.float().double(), WIDE),
        ("precision_leak", WIDE.float().exp().double().numpy(), np.exp(WIDE.numpy())),
        ("biased_rounding", truncated(WIDE.float()), WIDE),
        ("biased_rounding", truncated(WIDE.float()), WIDE.bfloat16()),
        ("flush_to_zero", TINY * (TINY >= 2**-126), TINY),
        ("tail", torch.cat([WIDE[:1000], WIDE[:3] * 0]), WIDE),
        ("layout", WIDE[:600].view(20, 30).t().reshape(20, 30), WIDE[:600].view(20, 30)),
        ("logic", WIDE * 63 / 64, WIDE),
        ("special_values", POISONED.nan_to_num(), POISONED),
        ("cancellation", SMALL.exp() - 1, SMALL.expm1()),
        ("approximation", F.gelu(WIDE.abs(), approximate="tanh"), F.gelu(WIDE.abs())),
        ("early_overflow", (WIDE.float() * 50).exp().log1p(), F.softplus(WIDE.float() * 50)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_tensors_alone_show_some_causes(name, actual, expected):
    assert diagnose(actual, expected)[0].name == name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_two_sound_results_show_no_cause(dtype):
    a, b = normal(40, 300, dtype=dtype), normal(300, 40, dtype=dtype, seed=1)
    assert diagnose(a.flip(1) @ b.flip(0), a @ b) == ()
    assert diagnose(a @ b, a.double() @ b.double()) == ()
    assert diagnose([a.exp() / a.exp().sum(1, True)], [a.softmax(1)]) == ()


def raw_variance(x):
    return ((x * x).sum(1) - x.sum(1) ** 2 / x.shape[1]) / (x.shape[1] - 1)


@pytest.mark.parametrize(
    "kernel",
    [opaque(raw_variance), lambda x: opaque(raw_variance)(x) + 0 * x[:, 0]],
    ids=["all of it", "part of it"],
)
def test_work_that_the_recording_cannot_see_is_not_taken_for_a_formula(kernel):
    it = measured(lambda x: x.var(1), normal(32, 256) + 100, backend=kernel)
    assert [cause.name for cause in it.causes] == ["cancellation"]


def test_distances_by_a_matrix_product_cancel():
    x = normal(30, 4) + 100
    eager = compare(torch.cdist, x, x, backends=["eager"])["eager"]
    assert [cause.name for cause in eager.causes] == ["cancellation"]


def test_one_output_that_is_roughly_matched_by_luck_is_no_dropped_tail():
    target = (torch.arange(40) % 10).index_fill(0, torch.tensor([3, 7]), -100)

    def counts_the_ignored(x, target):
        return F.cross_entropy(x, target, reduction="sum") / len(target)

    for seed in range(4):
        x = normal(40, 10, seed=seed)
        it = measured(F.cross_entropy, x, target, backend=opaque(counts_the_ignored))
        assert not it.ok
        assert {cause.name for cause in it.causes} <= {"logic"}


def test_an_overflow_of_float64_itself_is_no_leak():
    x = normal(8, 50, dtype=torch.float64) * 1e154
    it = measured(lambda x: x.norm(dim=1), x, backend=opaque(lambda x: (x * x).sum(1).sqrt()))
    assert [cause.name for cause in it.causes] == ["early_overflow"]


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x: x.half().float(), [0.1, 0.7, 1.3]),
        (lambda x: torch.div(1, x, rounding_mode="trunc"), [0.1]),
        (lambda x: (x * x).sqrt(), [1e-21, 2e-21]),
    ],
    ids=["a cast", "a decision", "an underflow"],
)
def test_a_large_budget_is_not_always_a_cancellation(fn, values):
    eager = compare(fn, torch.tensor(values), backends=["eager"])["eager"]
    assert (eager.verdict, eager.causes) == ("within_budget", ())


def test_a_factor_inside_a_formula_is_no_approximation():
    x, y = normal(500), normal(500, seed=1)
    it = measured(lambda x, y: (x + y).erf(), x, y, backend=((x + y) * 1.04).erf())
    assert it.causes[0].name == "logic"
    assert "a factor of 1.04 after aten.add" in it.causes[0].evidence


def test_nan_from_terms_that_overflow_is_no_mishandled_special_value():
    a, b = normal(8, 16) * 1e20, normal(16, 8, seed=1) * 1e20
    it = measured(torch.mm, a, b, backend=(a[:, :, None] * b).sum(1))
    assert (it.verdict, it.causes[0].name) == ("wrong", "early_overflow")
    assert "both signs" in it.causes[0].evidence


def test_a_result_of_nans_is_no_approximation():
    it = measured(torch.exp, normal(100), backend=lambda x: torch.full_like(x, math.nan))
    assert it.verdict == "wrong"
    assert "approximation" not in [cause.name for cause in it.causes]


def test_a_count_off_by_one_is_no_biased_rounding():
    x = normal(32, 200, dtype=torch.bfloat16) + 30
    it = measured(lambda x: x.var(1), x, backend=x.float().var(1, correction=0).bfloat16())
    assert it.causes[0].name == "logic"


def test_a_forgotten_mask_is_no_float8():
    def fn(x, y):
        return (x + torch.where(y > 0, 0, -1e4).half()).softmax(1)

    x, y = (normal(32, 256, dtype=torch.float16, seed=seed) for seed in (0, 1))
    assert measured(fn, x, y, backend=x.softmax(1)).causes[0].name == "logic"


def test_one_wrong_element_in_the_middle_is_no_tail():
    expected = torch.linspace(1, 2, 6)
    found = diagnose(expected.index_fill(0, torch.tensor(3), 0), expected)
    assert "tail" not in [cause.name for cause in found]


def with_a_nan(y):
    return y.put(torch.tensor(70), torch.tensor(math.nan))


@pytest.mark.parametrize("wrap", [opaque, lambda kernel: kernel], ids=["hidden", "in view"])
def test_small_errors_beside_a_nan_have_their_own_cause(wrap):
    kernel = wrap(lambda x: with_a_nan(x.half().float().exp()))
    cause = measured(torch.exp, normal(1024), backend=kernel).causes[-1]
    assert cause.name == "precision_leak"
    assert cause.evidence.startswith("apart from its NaNs and infinities, ")


def test_a_nan_is_not_given_the_size_of_other_errors():
    x = normal(1024)
    (alone,) = measured(torch.exp, x, backend=lambda x: with_a_nan(x.exp())).causes
    assert "NaN or infinity in 1 of 1,024 outputs, and stays" in alone.evidence
    (both,) = measured(torch.exp, x, backend=lambda x: with_a_nan(x.exp() * 1.0001)).causes
    assert "in 1 of 1,024 outputs and is off in 1,023 of 1,024 outputs" in both.evidence


def test_a_lost_nan_is_not_called_the_only_error_beside_a_leak():
    def kernel(x):
        return x.nan_to_num().half().float().exp()

    lost, leak = measured(torch.exp, with_a_nan(normal(1024)), backend=kernel).causes
    assert (lost.name, leak.name) == ("special_values", "precision_leak")
    assert "only" not in lost.evidence


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("chopped attention", "at both ends of a binade alike"),
        ("last vector counted twice", "right when the inputs are cut from 200 positions to 192"),
        ("weights packed before an update", "the kernel's own, different copy"),
    ],
)
def test_a_fault_that_one_detector_alone_sees_has_its_evidence(name, evidence):
    (kernel,) = (k for k in FAULTS if k.name.startswith(name))
    it = measured(kernel.fn, *kernel.inputs(0), backend=kernel.kernel)
    assert evidence in it.causes[0].evidence


def test_a_name_is_an_enum_that_is_stored_and_tabulated_as_text(tmp_path):
    result = compare(torch.exp, normal(64), backends={"it": lambda x: x.half().float().exp()})
    accuracy.save(result, tmp_path / "result.parquet")
    for each in (result, accuracy.load(tmp_path / "result.parquet")):
        name = each["it"].causes[0].name
        assert name is accuracy.CauseName.PRECISION_LEAK
        assert (f"{name}", repr(name)) == ("precision_leak", "'precision_leak'")
        assert type(each["it"].to_dict()["cause"]) is str
        assert type(each.to_frame()["cause"].iloc[-1]) is str
