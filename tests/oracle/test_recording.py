"""What the recorder follows, what it admits that it cannot, and what it leaves alone."""

import ctypes
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import flint
import mpmath
import numpy as np
import pytest
import torch
from torch.utils import dlpack

import accuracy
from accuracy import AccuracyError, UnknownValueError
from accuracy.oracle.recording.recorder import record

X = torch.tensor([[0.1, -0.7, 1.3], [2.9, 0.2, -1.1]])


def write_through_a_view(x):
    y = x.clone()
    y[0].mul_(y[1])
    y.T[2] += 1
    return y


def write_then_read_an_older_view(x):
    y = x * 3
    row = y[1]
    y.exp_()
    return row / 7


def fill_an_empty_tensor(x):
    y = torch.empty_like(x)
    y[0], y[1] = x[1] / 3, 0.3
    return y


def write_to_out(x):
    y = torch.empty(0, dtype=x.dtype)
    torch.div(x, 3, out=y)
    return y.masked_fill_(x < 0, 0.1)


def write_to_the_input(x):
    x[x > 1] /= 3
    return x.flip(0)[:, [2, 0]]


def branch(x):
    return x / 3 if x.sum() > 0 else x


@pytest.mark.parametrize(
    "fn",
    [
        write_through_a_view,
        write_then_read_an_older_view,
        fill_an_empty_tensor,
        write_to_out,
        write_to_the_input,
        branch,
    ],
)
def test_views_and_writes_are_followed(fn):
    before = X.clone()
    precise = accuracy.precise(fn, X)
    assert precise.status == "bounded"
    torch.testing.assert_close(precise.value, fn(X.double()), rtol=1e-14, atol=0)
    assert torch.equal(X, before)


def through_a_pointer(x):
    out, third = torch.zeros_like(x), x / 3
    ctypes.memmove(out.data_ptr(), third.data_ptr(), x.numel() * x.element_size())
    return out * 2


def through_shared_memory(x):
    y = x / 3
    y.numpy()[:] *= 7
    return y


@pytest.mark.parametrize(
    ("fn", "route"),
    [
        (lambda x: x * x.sum().item(), "item"),
        (lambda x: x + math.exp(float(x[0, 0] / 3)), "float|item"),
        (lambda x: torch.tensor((x / 3).tolist()), "tolist"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())) + 1, "NumPy"),
        (through_shared_memory, "NumPy"),
        (through_a_pointer, "raw pointer"),
        (lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x / 3)) + x, "DLPack"),
        (lambda x: pickle.loads(pickle.dumps(x / 3)) + x, "a file"),
    ],
)
def test_a_value_that_left_torch_is_unknown(fn, route):
    precise = accuracy.precise(fn, X)
    assert precise.status == "unknown"
    assert "pass the kernel as a backend" in precise.reason
    with pytest.raises(UnknownValueError, match=route):
        precise.rounded()


def test_random_and_uninitialised_elements_are_unknown_and_the_rest_are_not():
    noisy, blank, plain = accuracy.precise(
        lambda x: (torch.cat([x[0] / 3, torch.rand(1)]), torch.empty(2) + 1, x.exp()), X
    )
    assert (noisy.known.tolist(), noisy.reason) == (
        [True, True, True, False],
        "aten.rand is random",
    )
    assert "uninitialised" in blank.reason
    assert plain.status == "bounded"


@torch.library.custom_op("accuracy_tests::third", mutates_args=())
def third(x: torch.Tensor, shift: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / 3 + shift)


def test_a_custom_operator_is_unknown_by_name_until_it_has_a_rule():
    def fn(x):
        return third(x, 0.1) * 2

    assert "accuracy_tests.third" in accuracy.precise(fn, X).reason
    accuracy.register_rule("accuracy_tests::third", lambda x, shift: x / 3 + shift)
    expected = [float((Fraction(x) / 3 + Fraction(0.1)) * 2) for x in X.flatten().tolist()]
    assert accuracy.precise(fn, X).rounded(torch.float64).flatten().tolist() == expected
    with pytest.raises(AccuracyError, match="custom_op"):
        accuracy.register_rule(fn, fn)


@pytest.mark.parametrize(
    "x",
    [
        torch.empty(0, 3),
        torch.tensor(0.5),
        X.T,
        X[:, ::2],
        X[:1].expand(4, 3),
        torch.arange(4),
        X.clone().requires_grad_(),
    ],
    ids=["empty", "scalar", "transposed", "sliced", "expanded", "integer", "requires_grad"],
)
def test_any_kind_of_input_works(x):
    results = accuracy.precise(lambda x: {"each": x.sin(), "all": (x.sin().sum(), None)}, x)
    expected = x.detach().double().sin()
    torch.testing.assert_close(results["each"].value, expected, rtol=1e-14, atol=0)
    torch.testing.assert_close(results["all"][0].value, expected.sum(), rtol=1e-14, atol=0)
    assert results["all"][1] is None


def test_recording_does_not_change_a_kernel_that_conjugates_inside():
    z = torch.complex(X, X.flip(1))
    torch.testing.assert_close(record(torch.linalg.pinv, [z]).result, torch.linalg.pinv(z))


def test_one_tensor_may_be_passed_twice():
    assert torch.equal(accuracy.precise(torch.mul, X, X).value, X.double() ** 2)


def test_a_module_in_training_mode_keeps_its_buffers():
    module = torch.nn.BatchNorm1d(3)
    precise = accuracy.precise(module, X)
    assert (module.running_mean.tolist(), int(module.num_batches_tracked)) == ([0, 0, 0], 0)
    torch.testing.assert_close(precise.value, module.double()(X.double()).detach())


def test_a_result_does_not_follow_later_changes_to_its_inputs():
    x = torch.tensor([0.5, 2.0])
    precise, same = accuracy.precise(lambda x: (x / 3, x), x.double())
    x.zero_()
    assert precise.rounded().tolist() == [0.5 / 3, 2 / 3]
    assert same.value.tolist() == [0.5, 2.0]


@pytest.mark.parametrize("oracle", ["auto", "mpmath", "float64"])
def test_global_state_is_left_alone(oracle):
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return generators, mpmath.mp.prec, flint.ctx.prec, torch.is_grad_enabled()

    before = state()
    accuracy.precise(
        lambda x: (x.erf(), torch.rand(2) * random.random()), X.double(), oracle=oracle
    )
    assert state() == before


def test_bounds_hold_while_subnormals_are_flushed():
    x = torch.tensor([1e-300], dtype=torch.float64)
    torch.set_flush_denormal(True)
    try:
        precise = accuracy.precise(lambda x: x * 2.0**-50 * 2.0**50, x)
        still_flushing = bool(x * 2.0**-50 == 0)
    finally:
        torch.set_flush_denormal(False)
    assert precise.value.item() == 1e-300
    assert still_flushing


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x @ x, {}, "fn raised RuntimeError: mat1 and mat2"),
        (lambda x: 3, {}, "returned no tensor"),
        ("exp", {}, "must be a function"),
        (torch.exp, {"oracle": "arb"}, "oracle must be"),
        (torch.exp, {"casts": True}, "casts must be"),
        (torch.sum, {"oracle": mpmath.exp}, "not elementwise"),
        (torch.exp, {"oracle": math.exp}, "only 53 bits"),
        (torch.exp, {"oracle": lambda: 1}, "the oracle raised TypeError"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises(AccuracyError, match=message):
        accuracy.precise(fn, X, **options)


def test_a_result_without_plain_values_is_refused():
    with pytest.raises(AccuracyError, match="meta tensor"):
        accuracy.precise(lambda x: x.to("meta"), X)


def test_a_result_that_was_made_out_of_sight_is_unknown():
    with ThreadPoolExecutor(1) as pool:
        found = accuracy.precise(lambda x: pool.submit(x.exp).result().clone(), torch.ones(2))
    assert found.status == "unknown"
    assert "pass the kernel as a backend" in found.reason


def test_a_modules_own_table_is_exact_whatever_its_input():
    class Table(torch.nn.Module):
        def forward(self, x):
            return self.rows[: len(x)]

    module = Table()
    module.register_buffer("rows", torch.arange(4.0))
    assert accuracy.precise(module, torch.ones(2)).value.tolist() == [0, 1]


@pytest.mark.parametrize(
    "gather",
    [
        lambda y: torch.tensor([y[0], y[1]]),
        lambda y: torch.tensor(data=(y[0], y[1]), dtype=torch.float64, requires_grad=True),
        lambda y: torch.as_tensor(list(y)),
        lambda y: torch.asarray([y[:1], y[1:]]),
        lambda y: y.new_tensor([[y[0], 1], [y[1], 0.5]])[:, 0],
    ],
)
def test_the_tensors_in_a_list_of_numbers_keep_their_true_values(gather):
    x = torch.tensor([1e-4, 2e-4])
    precise = accuracy.precise(lambda x: gather(x.exp() - 1), x)
    assert precise.status == "bounded"
    torch.testing.assert_close(precise.value, x.double().expm1(), rtol=1e-9, atol=0)


def test_memory_that_fn_freed_is_not_restored():
    assert accuracy.precise(lambda x: x.exp().share_memory_(), X).status == "unknown"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_scalar_that_was_written_equals_itself(dtype):
    x = torch.tensor([0.1, 1.7, -2.2], dtype=dtype)
    for fn in (
        lambda x: x.masked_fill(x > 1, -1e4) == -1e4,
        lambda x: torch.full_like(x, 0.1) != 0.1,
        lambda x: x.clamp(min=0.1) >= 0.1,
        lambda x: x > 0.1,
    ):
        assert torch.equal(accuracy.precise(fn, x).value, fn(x))


@pytest.mark.parametrize("base", [1.5, 3, 7.0, 0.75])
def test_the_gradient_of_a_power_of_a_round_base_is_exact(base):
    x = torch.tensor(0.3, dtype=torch.float64)
    (found,) = accuracy.precise(torch.func.grad(lambda x: base**x), x).to_mpmath(30)
    with mpmath.workdps(40):
        assert abs(found / (mpmath.log(base) * mpmath.mpf(base) ** 0.3) - 1) < 1e-29


@pytest.mark.filterwarnings("ignore")
def test_cond_and_frozen_modules_are_followed():
    class Less(torch.nn.Module):
        def forward(self, x):
            return x.exp() - 1

    x = torch.tensor([1e-4, 2e-4])
    frozen = torch.jit.freeze(torch.jit.trace(Less().eval(), x))
    for fn in (frozen, lambda x: torch.cond(x.sum() < 0, torch.sin, lambda x: x.exp() - 1, (x,))):
        found = accuracy.precise(fn, x).value
        torch.testing.assert_close(found, x.double().expm1(), rtol=1e-9, atol=0)


def test_a_compiled_function_still_compiles_afterwards():
    graphs = []
    fn = torch.compile(
        lambda x: x.exp() - 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert accuracy.precise(fn, X).status == "bounded"
    accuracy.compare(fn, X, backends=["refs", "decomp", "autocast-bfloat16"])
    before = len(graphs)
    fn(X.double())
    assert len(graphs) == before + 1


@pytest.mark.filterwarnings("ignore")
def test_an_operator_that_takes_functions_is_unknown_by_name():
    from torch._higher_order_ops import scan

    def totals(x):
        return scan(lambda total, row: (total + row, total * row), x[0], x)[0]

    found = accuracy.precise(totals, torch.ones(3, 4))
    assert found.status == "unknown"
    assert "scan" in found.reason


def hooked(hook, x, engine):
    x = x.detach().requires_grad_()
    y = x * 1
    y.register_hook(hook)
    if engine == "grad":
        return torch.autograd.grad(y.sum(), x)[0]
    y.sum().backward()
    return x.grad


@pytest.mark.parametrize("engine", ["grad", "backward"])
def test_code_that_runs_in_a_backward_pass_is_watched_too(engine):
    def found(hook):
        return accuracy.precise(lambda x: hooked(hook, x, engine), torch.ones(1))

    assert found(lambda g: (g * math.pi).sin()).value.item() == math.sin(math.pi)
    assert found(lambda g: torch.from_numpy(np.sin(g.numpy()))).status == "unknown"
    assert found(lambda g: torch.tensor((g / 3).tolist())).status == "unknown"


@pytest.mark.parametrize("back", [torch.from_numpy, torch.tensor])
def test_an_array_is_no_literal_though_it_holds_the_same_number(back):
    def fn(x):
        return back(1 - np.cos(x.numpy())) + 0

    assert accuracy.precise(fn, torch.tensor([1e-5])).status == "unknown"


def test_a_numpy_scalar_is_exact_as_stored():
    found = accuracy.precise(lambda x: x * 0.1 - x * np.float32(0.1), torch.ones(1))
    assert found.value.item() == 0.1 - float(np.float32(0.1))


@pytest.mark.parametrize(
    "write", [lambda out, x: out.add_(x), lambda out, x: torch.mul(x, 1, out=out)]
)
def test_writing_to_a_narrower_tensor_is_a_cast(write):
    def fn(x):
        return write(torch.zeros(3, dtype=torch.bfloat16), x).float()

    x = torch.tensor([1.001, 2.7, 300.3])
    assert torch.equal(accuracy.precise(fn, x, casts="keep").value, x.bfloat16().double())
    assert torch.equal(accuracy.precise(fn, x).value, x.double())


def under_the_plain_kernel(q, k, v, bias):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias.detach())


@pytest.mark.parametrize(
    "fn", [torch.nn.functional.scaled_dot_product_attention, under_the_plain_kernel]
)
def test_attention_has_a_true_value_whichever_kernel_it_chose(fn):
    q, k, v, bias = torch.randn(4, 1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    found = accuracy.precise(fn, q, k, v, torch.nn.Parameter(bias))
    expected = (q.double() @ k.double().mT / math.sqrt(8) + bias).softmax(-1) @ v.double()
    assert found.status == "bounded"
    torch.testing.assert_close(found.value, expected, rtol=0, atol=1e-12)


def test_an_operator_whose_bits_vary_keeps_its_true_value():
    calls = []

    @torch.library.custom_op("accuracy_tests::atomic_third", mutates_args=())
    def atomic_third(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x / 3 if len(calls) > 1 else (x / 3).nextafter(x)

    accuracy.register_rule(atomic_third, lambda x: x / 3)
    assert accuracy.precise(atomic_third, X).status == "bounded"


def test_a_small_write_out_of_sight_is_not_taken_for_rounding():
    def fn(x):
        y = x / 3
        with ThreadPoolExecutor(1) as pool:
            pool.submit(y.mul_, 1.0001).result()
        return y + 1

    found = accuracy.precise(fn, X)
    assert (found.status, "outside torch" in found.reason) == ("unknown", True)
