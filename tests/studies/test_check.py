"""What `check` finds, leaves alone and answers. benchmarks/check.py scores it."""

import base64
import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from accuracy import AccuracyError, assert_accurate, check, compare


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def failure(fn, kernel, *inputs, **options):
    assert_accurate(fn, *inputs, backend=kernel)
    result = check(fn, *inputs, backend=kernel, seconds=120, **options)
    assert not result, result
    (found,) = result.failures
    return found


def whole_blocks(a, b):
    whole = a.shape[1] // 16 * 16
    return a[:, :whole] @ b[:whole]


def without_ignore_index(x, target):
    return -x.log_softmax(-1).gather(1, target.clamp(min=0)[:, None]).mean()


def only_where_positive(x):
    result = torch.empty_like(x)
    result[x > 0] = x[x > 0]
    return result


def remembering():
    answers = {}
    return lambda x: answers.setdefault(x.shape, x.exp()).clone()


def with_one_buffer():
    buffers = {}
    return lambda x: torch.exp(x, out=buffers.setdefault(x.shape, torch.empty(x.shape)))


def scatter_add(x, index):
    return x.new_zeros(32, x.shape[1]).index_add(0, index, x)


LABELS = torch.arange(16) * 2
FAULTS = {
    "signs": (torch.relu, torch.clone, [rand(64)], "logic"),
    "scale": (
        lambda x: x.softmax(-1),
        lambda x: x.exp() / x.exp().sum(-1, True),
        [rand(8, 32)],
        "early_overflow",
    ),
    "a far switch": (lambda x: x.clamp(max=3e4), torch.clone, [rand(64)], "logic"),
    "tail": (torch.mm, whole_blocks, [rand(32, 32), rand(32, 32, seed=1)], "tail"),
    "flat tail": (
        torch.exp,
        lambda x: x.exp() * (torch.arange(x.numel()) < x.numel() // 2 * 2).view(x.shape),
        [rand(4, 4, 4)],
        "tail",
    ),
    "square": (torch.mm, lambda a, b: (a @ b)[:, : len(a)], [rand(8, 8), rand(8, 8)], None),
    "layout": (
        torch.exp,
        lambda x: x.as_strided(x.shape, (x.shape[1], 1)).exp(),
        [rand(8, 16)],
        "layout",
    ),
    "ignore_index": (F.cross_entropy, without_ignore_index, [rand(16, 32), LABELS], "logic"),
    "repeats": (
        scatter_add,
        lambda x, index: x.new_zeros(32, x.shape[1]).index_put((index,), x),
        [rand(16, 8), torch.arange(16)],
        "logic",
    ),
    "unwritten": (torch.relu, only_where_positive, [rand(64)], "tail"),
    "remembered": (torch.exp, remembering(), [rand(64)], "stale_guard"),
}


@pytest.mark.parametrize(("fn", "kernel", "inputs", "cause"), FAULTS.values(), ids=FAULTS)
def test_it_finds_a_fault_that_the_example_hides(fn, kernel, inputs, cause):
    found = failure(fn, kernel, *inputs)
    assert [x.name for x in found.measurement.causes[:1]] == [cause] * bool(cause)
    assert sum(x.numel() for x in found.inputs) < sum(x.numel() for x in inputs)
    if cause not in ("stale_guard", "tail"):
        assert not compare(fn, *found.inputs, backends={"it": kernel})["it"].ok


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (torch.Tensor.exp_, "changes input 0"),
        (lambda x: x.exp() if x.amin() >= 0 else x.exp_(), "changes input 0"),
        (with_one_buffer(), "overwrites the result"),
    ],
)
def test_it_finds_misconduct(kernel, words):
    x = rand(64)
    assert words in failure(torch.exp, kernel, x).measurement.reason
    assert torch.equal(x, rand(64))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.clamp(max=4).exp(), "the fault is still there"),
        (lambda x: x.exp_(), "changes input 0"),
    ],
)
def test_the_script_stands_alone_and_fails(kernel, words, tmp_path):
    script = check(torch.exp, rand(64), backend=kernel).script
    assert "import accuracy" not in script
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert words in done.stderr.decode().splitlines()[-1]


class Norm(nn.Module):
    def __init__(self, *, bias_first=False, packed=False):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(16)), nn.Parameter(torch.zeros(16))
        self.bias_first, self.copy = bias_first, torch.ones(16) if packed else None

    def forward(self, x):
        y, gain = F.layer_norm(x, (16,)), self.gain if self.copy is None else self.copy
        return (y + self.shift) * gain if self.bias_first else y * gain + self.shift


def test_parameters_vary_on_both_sides_and_are_put_back():
    fn, kernel = nn.LayerNorm(16), Norm(bias_first=True)
    before = copy.deepcopy((fn.state_dict(), kernel.state_dict()))
    found = failure(fn, kernel, rand(4, 16), grad=False)
    assert set(found.parameters) == {"weight", "bias"}
    torch.testing.assert_close((fn.state_dict(), kernel.state_dict()), before, atol=0, rtol=0)


def test_a_parameter_that_the_kernel_has_packed_stays_as_it_is():
    result = check(nn.LayerNorm(16), rand(4, 16), backend=Norm(packed=True), grad=False, seconds=2)
    assert result, result
    assert any(note.startswith("weight did not vary") for note in result.notes)


def test_a_sound_kernel_passes_the_whole_plan_and_the_seed_fixes_it():
    def blocked(x):
        if x.shape[-1] % 4:
            raise ValueError("whole blocks only")
        return x.unflatten(-1, (-1, 4)).sum(-1).sum(-1)

    first, second = (
        check(lambda x: x.sum(-1), rand(32), backend=blocked, seconds=600) for _ in "ab"
    )
    assert first, first
    assert {row.reason for row in first.unsupported} == {"ValueError: whole blocks only"}
    assert first.tried == len(first.to_frame()) > 150
    assert first.rows[:100] == second.rows[:100]
    assert {"values", "sizes", "layouts", "conduct", "extremes"} <= {x.group for x in first.rows}
    assert first.script is None


def test_extremes_are_reported_apart_and_fail_on_request():
    def swallows_nan(x):
        return torch.where(x > 0, x, 0)

    result = check(torch.relu, rand(8), backend=swallows_nan, seconds=600)
    assert result.ok
    assert "nan" in result.extremes[0].case
    assert "nan" in failure(torch.relu, swallows_nan, rand(8), extreme=True).case


def test_changing_bits_are_noted_and_fail_on_request():
    turns = iter(range(10**9))

    def in_any_order(x):
        return x.roll(next(turns), -1).sum(-1)

    result = check(lambda x: x.sum(-1), rand(16, 300), backend=in_any_order, seconds=2)
    assert result, result
    assert "its bits change from one run to the next" in result.notes
    found = failure(lambda x: x.sum(-1), in_any_order, rand(16, 300), deterministic=True)
    assert "bits change" in found.measurement.reason


def test_pins_and_bounds_keep_the_search_inside_what_the_kernel_is_for():
    def kernel(x, weight):
        assert (weight >= 0).all()
        return x[:, :16] * weight[:16].abs()

    inputs = rand(4, 16), rand(16)
    assert not check(torch.mul, *inputs, backend=kernel)
    result = check(
        torch.mul, *inputs, backend=kernel, pin={0: -1}, bounds={1: (0, None)}, seconds=600
    )
    assert (result.ok, result.unsupported) == (True, ())


def test_values_stay_where_fn_is_finite():
    result = check(torch.log, rand(32) + 1, backend=lambda x: x.abs().log(), seconds=2)
    assert result, result
    assert all(row.verdict == "ok" for row in result.rows if row.group == "values")


def test_a_kernel_that_refuses_the_example_or_cannot_be_judged_is_not_ok():
    refused = check(torch.exp, rand(8), backend=lambda x: x.view(3, 3))
    assert "refuses the given input" in refused.objections()[0]
    unknown = check(torch.rand_like, rand(8), backend=torch.clone, seconds=1)
    assert "no case judged the result" in unknown.objections()[0]
    assert not refused.failures
    assert not unknown.failures


def test_a_result_says_what_is_wrong_in_text_and_in_html():
    def kernel(x):
        if x.numel() != 64:
            raise ValueError("<b>64</b> only")
        return x.clamp(max=50)

    result = check(torch.clone, rand(64), backend=kernel)
    assert repr(result).startswith(
        f"{result.failures[0].measurement.verdict} on normal values times"
    )
    assert "&lt;b&gt;64" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seconds": 0}, "seconds"),
        ({"seed": -1}, "seed"),
        ({"pin": {1: 0}}, "no tensor of the call"),
        ({"pin": {0: 3}}, "dimension 3 of input 0"),
        ({"bounds": {0: (2, 1)}}, "low, high"),
        ({"backend": rand(8)}, "finished output"),
    ],
)
def test_a_mistake_in_the_call_is_named(options, words):
    with pytest.raises(AccuracyError, match=words):
        check(torch.exp, rand(8), **{"backend": torch.exp} | options)


def function(forward, backward):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

    return Own.apply


def signed_square(x):
    return x.detach().abs().mul_(x)


def test_a_hand_written_backward_is_judged_even_inside_fn():
    right = function(signed_square, lambda x, upstream: 2 * x.abs() * upstream)
    wrong = function(signed_square, lambda x, upstream: 2 * x * upstream)
    x = rand(64) - 0.5
    assert_accurate(lambda x: right(x).sin(), x, grad=True)
    for backend in ("eager", wrong):
        with pytest.raises(AssertionError, match="grad"):
            assert_accurate(wrong, x, backend=backend, grad=True)
    assert "apply" not in vars(torch.autograd.Function.__base__)
    assert "grad" in failure(wrong, wrong, rand(64).requires_grad_()).measurement.reason


@pytest.mark.parametrize(
    "forward", [torch.round, torch.sign, lambda x: (x > 0).float(), torch.clone]
)
def test_where_the_forward_has_no_useful_derivative_the_written_backward_stands(forward):
    x, fn = 4 * rand(64) - 2, function(forward, lambda x, upstream: -upstream * x.cos())
    assert_accurate(fn, x, grad=True)
    other = function(forward, lambda x, upstream: upstream)
    assert not compare(fn, x, backends={"it": other}, grad=True)["it"].ok


class InNumPy(torch.autograd.Function):
    """x|x|, whose backward forgets the absolute value."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x * np.abs(ctx.x))

    @staticmethod
    def backward(ctx, upstream):
        return torch.from_numpy(2 * ctx.x * upstream.numpy())


def test_the_script_of_a_wrong_gradient_is_source_that_passes_once_it_is_mended():
    weight = nn.Parameter(rand(8) + 1)
    fn, kernel = lambda x: x * weight * (x * weight).abs(), lambda x: InNumPy.apply(x * weight)
    script = check(fn, rand(4, 8), backend=kernel, grad=True).script
    assert "pickle" not in script
    assert "accuracy" not in script
    with pytest.raises(AssertionError, match="the fault is still there"):
        exec(script, {})
    exec(script.replace("2 * ctx.x", "2 * abs(ctx.x)"), {})


def test_a_pickled_kernel_brings_nothing_of_this_package():
    class Layer(nn.Linear):
        def forward(self, x):
            return InNumPy.apply(super().forward(x))

    kernel = Layer(8, 4)
    fn = lambda x: (y := F.linear(x, kernel.weight, kernel.bias)) * y.abs()  # noqa: E731
    script = check(fn, rand(4, 8), backend=kernel, grad=True).script
    pickled = script.partition("the same Python")[2].partition("))")[0]
    assert pickled
    assert b"accuracy.backends" not in base64.b64decode(pickled)
    with pytest.raises(AssertionError, match="the fault is still there"):
        exec(script, {})


def test_the_parameters_that_a_function_captures_have_gradients_too():
    layer = nn.Linear(8, 4)
    kernel = lambda x: F.linear(x, layer.weight, layer.bias.detach())  # noqa: E731
    found = compare(lambda x: layer(x), rand(3, 8), backends={"it": kernel}, grad=True)["it"]
    assert {name: x.ok for name, x in found.outputs["grad"].items()} == {
        "input 0": True,
        "weight": True,
        "bias": False,
    }
