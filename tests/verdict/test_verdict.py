import math

import pytest
import torch
import torch.nn.functional as F

from accuracy import compare
from accuracy.analysis.trial import Trial
from accuracy.backends.running import Run
from accuracy.floats.calibrated import Quantization, QuantizedGrid
from accuracy.floats.numerics import Numerics
from accuracy.oracle.recording.recorder import record
from benchmarks.specimens.parts import ALL, BF16, F16, F32, F64, HALVES, truncating


def normal(*shape, dtype=F32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=F64).to(dtype)


def measured(fn, *inputs, backend=None):
    return compare(fn, *inputs, backends={"it": fn if backend is None else backend})["it"]


def nudged(x, steps):
    return (x.view(torch.int32) + steps).view(F32)


@pytest.mark.parametrize(
    ("change", "verdict", "reason"),
    [
        (lambda y: y, "accurate", ""),
        (lambda y: nudged(y, 3 * (torch.arange(500) == 7).int()), "accurate", ""),
        (lambda y: nudged(y, 5 * (torch.arange(500) == 7).int()), "within_budget", "rounding"),
        (lambda y: nudged(y, 40 * (torch.arange(500) == 7).int()), "inaccurate", "1 of 500"),
        (lambda y: y.flip(0), "wrong", "unrelated"),
        (lambda y: y.masked_fill(torch.arange(500) == 7, math.nan), "wrong", "NaN or infinity"),
        (lambda y: y[1:], "wrong", "shape"),
        (lambda y: y.half(), "inaccurate", "float16"),
        (lambda y: y.int(), "wrong", "dtype"),
    ],
)
def test_each_verdict_and_its_reason(change, verdict, reason):
    x = normal(500)
    it = measured(torch.exp, x, backend=change(x.double().exp().float()))
    assert it.verdict == verdict
    assert reason in it.reason
    assert it.ok == (verdict in ("accurate", "within_budget"))


def test_errors_that_pass_one_by_one_fail_by_their_spread():
    x = normal(4000, dtype=F16)
    noise = 1 + 2**-10 * normal(4000, seed=1).sign()
    it = measured(torch.exp, x, backend=(x.float().exp() * noise).half())
    assert it.verdict == "inaccurate"
    assert "root mean square" in it.reason


@pytest.mark.parametrize("dtype", HALVES)
def test_errors_under_one_ulp_fail_by_their_bias(dtype):
    it = measured(torch.exp, normal(1000, dtype=dtype), backend=truncating(torch.exp))
    assert it.max_ulp < 1.01
    assert it.verdict == "inaccurate"
    assert "toward zero" in it.reason


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x @ x.T).relu().tril(),
        lambda x: F.leaky_relu(x).tril(),
        lambda x: x.exp().clamp(max=0.7),
    ],
    ids=["zeros", "copies of the input", "a repeated value"],
)
def test_exact_and_equal_elements_do_not_hide_a_truncation(fn, dtype):
    x = normal(32, 32, dtype=dtype)
    it = measured(fn, x, backend=truncating(fn)(x))
    assert (it.verdict, it.causes[0].name) == ("inaccurate", "biased_rounding")
    assert measured(fn, x, backend=fn(x.float()).to(dtype)).verdict == "accurate"


def test_values_of_both_signs_may_not_all_be_a_step_too_high():
    x = normal(1000)
    it = measured(torch.sin, x, backend=x.sin().nextafter(torch.tensor(2.0)))
    assert (it.verdict, "a step above" in it.reason) == ("inaccurate", True)
    assert measured(lambda x: x - 0.1, 0.1 + x / 100).ok  # the constant's rounding shifts them all


def test_many_copies_of_one_rounding_are_no_bias():
    x = torch.full((5000,), 0.7, dtype=BF16)
    assert measured(lambda x: (x * x + x).exp() * x, x).ok


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("divisor", [3, 7, 12, 255])
def test_a_rounded_reciprocal_is_no_truncation(dtype, divisor):
    reciprocal = torch.tensor(1 / divisor, dtype=dtype)
    x = normal(3000, dtype=dtype)
    assert measured(lambda x: x / divisor, x, backend=x * reciprocal).ok


def test_a_truncated_quotient_is_no_rounded_reciprocal():
    x = normal(3000, dtype=BF16)
    assert not measured(lambda x: x / 7, x, backend=truncating(lambda x: x / 7)).ok


@pytest.mark.parametrize(
    "fn",
    [torch.igamma, lambda x, n: torch.special.shifted_chebyshev_polynomial_t(x / 8, n.ceil())],
)
def test_a_function_with_a_parameter_is_held_to_backward_stability(fn):
    x, y = (8 * normal(400, seed=seed).sigmoid() for seed in (0, 1))
    it = measured(fn, x, y)
    assert it.max_ulp > 10
    assert it.verdict == "within_budget"
    assert not measured(fn, x, y, backend=it.output * (1 + 1e-5)).ok


def test_overflow_on_the_way_is_wrong_even_if_the_formula_is_to_blame():
    x = torch.tensor([300.0], dtype=F16)
    assert measured(lambda x: x * x / x, x).verdict == "wrong"
    assert measured(lambda x: x * x, x).verdict == "accurate"


def test_underflow_between_steps_is_budgeted_until_nothing_is_left():
    it = measured(lambda x: x * x / x, torch.tensor([1.3e-3], dtype=F16))
    assert (it.max_ulp > 5, it.verdict) == (True, "within_budget")
    it = measured(lambda x: x * x / x, torch.tensor([1e-4], dtype=F16))
    assert (it.output.item(), it.verdict, it.unconstrained) == (0, "undecided", 1)


def test_a_rank_that_rounding_can_change_leaves_the_pseudoinverse_unconstrained():
    a, b = normal(3, 1), normal(3, 1, seed=1)
    exact = torch.linalg.pinv(a.double() @ b.double().T).float()
    it = measured(lambda a, b: torch.linalg.pinv(a @ b.T), a, b, backend=nudged(exact, 30))
    assert (it.verdict, it.unconstrained) == ("within_budget", 1)


def test_a_step_whose_rule_overflows_float64_still_has_a_budget():
    x = torch.linspace(1e3, 1e4, 200)  # erfcx is exp(x²)·erfc(x)
    exact = (torch.special.erfcx(x.double()) * 3).float()
    verdicts = [
        measured(lambda x: torch.special.erfcx(x) * 3, x, backend=nudged(exact, steps)).verdict
        for steps in (6 * (x == x[7]).int(), 100)
    ]
    assert verdicts == ["within_budget", "inaccurate"]


def test_truncated_division_may_round_its_quotient_first_but_floor_division_may_not():
    a, b = (torch.tensor([x], dtype=F16) for x in (8.4765625, 0.061004638671875))  # 138.949
    rounded_up = torch.tensor([139], dtype=F16)
    assert measured(lambda a, b: a.div(b, rounding_mode="trunc"), a, b, backend=rounded_up).ok
    assert not measured(torch.floor_divide, a, b, backend=rounded_up).ok


def test_a_sample_at_the_border_may_fall_on_the_padding_or_not():
    def sample(x, grid):
        return F.grid_sample(x, grid, "nearest", align_corners=True)

    x = torch.ones(1, 1, 5, 5, dtype=BF16)
    for position, ok in ((1.2578125, True), (2.0, False)):  # the border is at 1.25
        grid = torch.tensor([[[[position, 0]]]], dtype=BF16)
        assert measured(sample, x, grid, backend=x[..., :1, :1]).ok == ok


def test_a_result_without_a_true_value_is_undecided():
    assert measured(lambda x: x + torch.rand(4), normal(4)).verdict == "undecided"


X, W = normal(400, 32, dtype=BF16), normal(32, 160, dtype=BF16, seed=1)


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: y.argmax(-1),
        lambda y: y.topk(3).indices,
        lambda y: y[:8].argsort(),
        lambda y: y.cummax(-1).indices,
        lambda y: y.round(),
        lambda y: y.floor().sum(-1),
        lambda y: y.long(),
        lambda y: y > 3,
        lambda y: W[0, y.argmax(-1)],
        lambda y: torch.where(y > 3, y, -y),
    ],
)
def test_a_decision_that_rounding_flips_is_not_blamed(decide):
    it = measured(lambda x, w: decide(x @ w), X, W)
    assert it.max_ulp >= 1
    assert it.verdict == "within_budget"


@pytest.mark.parametrize(
    ("decide", "mistake"),
    [
        (lambda y: y.argmax(-1), lambda y: y[:, :-8].argmax(-1)),
        (lambda y: y.topk(2).indices, lambda y: y.argmax(-1, True).expand(-1, 2)),
        (lambda y: y.round(), lambda y: y.floor()),
        (lambda y: y.long(), lambda y: y.round().long()),
        (lambda y: y > 3, lambda y: y > 3.25),
    ],
)
def test_a_decision_out_of_roundings_reach_is_blamed(decide, mistake):
    it = measured(lambda x, w: decide(x @ w), X, W, backend=mistake(X @ W))
    assert it.verdict in ("inaccurate", "wrong")


def test_a_decision_on_exact_inputs_has_no_play():
    x = torch.tensor([1.0, 1.0078125], dtype=BF16)
    assert measured(torch.argmax, x, backend=torch.tensor(0)).verdict == "wrong"


def test_a_running_maximum_may_not_look_ahead():
    x = torch.tensor([5.0, 5.03125, 1.0], dtype=BF16)  # tanh rounds the first two to 1

    def leaders(x):
        return x.tanh().cummax(0).indices

    assert measured(leaders, x, backend=torch.tensor([0, 0, 0])).ok
    assert measured(leaders, x, backend=torch.tensor([1, 1, 1])).verdict == "wrong"


def test_int8_is_held_to_its_own_grids():
    x, weight = normal(32, 64), normal(16, 64, seed=1)
    tensors = x, weight, F.linear(x, weight)

    def grids(codes):
        return [QuantizedGrid(t, t.abs().max().double() / codes) for t in tensors]

    def verdict(codes, quantization):
        first, second, last = grids(codes)
        output = last.round(F.linear(first.round(x), second.round(weight))).float()
        runs = {"eager": Run("ran", output, numerics=Numerics(intermediates=quantization))}
        return Trial(program, runs).comparison["eager"].verdict

    program, int8 = record(F.linear, [x, weight], None), Quantization(tuple(grids(127)))
    assert verdict(127, int8) == "within_budget"
    assert verdict(31, int8) == "inaccurate"
    assert verdict(127, None) == "inaccurate"


def test_float8_without_infinities_may_saturate_or_give_nan():
    x, e4m3 = torch.tensor([100.0, 510, -1e4, math.inf]), torch.float8_e4m3fn
    assert compare(lambda x: x.to(e4m3).float(), x, casts="keep")["eager"].verdict == "accurate"
    results = {
        "saturated": [96, 448, -448, 448],
        "nan": [96, math.nan, math.nan, math.nan],
        "wrong sign": [96, 448, 448, 448],
        "too soon": [448, 448, -448, 448],
    }
    outputs = {name: torch.tensor(values).to(e4m3) for name, values in results.items()}
    found = compare(lambda x: x.to(e4m3), x, backends=outputs)
    assert [label for label, it in found.items() if it.ok] == ["eager", "saturated", "nan"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.tensor([0.1]).half(), torch.tensor(0.1)),
        (torch.tensor([259]), torch.tensor([260.0]).bfloat16()),
    ],
)
def test_a_comparison_may_round_its_operands_to_their_common_dtype(a, b):
    result = compare(torch.ge, a, b, backends={"always": torch.tensor([True])})
    assert (result.precise.value.item(), result["eager"].verdict) == (False, "within_budget")
    assert not measured(torch.ge, a, b * 2, backend=torch.tensor([True])).ok
