"""What every backend must do: run the program itself, or say why it did not."""

import importlib.util
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accuracy
from accuracy.backends.choosing import resolve
from accuracy.backends.running import prepare_backend, run_backend

IN_PROCESS = ["decomp", "jit", "jit-saved", "export", "inductor"]
EDGE = ["executorch", "xnnpack", "onnxruntime"]
PACKAGES = {"executorch": "executorch", "xnnpack": "executorch", "onnxruntime": "onnxruntime"}


def backend(name):
    package = PACKAGES.get(name.removesuffix("-int8"))
    if package and not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    return resolve(name)[name]


def run(name, fn, *inputs, **kwargs):
    return run_backend(backend(name), fn, inputs, kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("name", IN_PROCESS + EDGE)
def test_a_model_runs_soundly_and_nothing_is_changed(name, capfd):
    model, x = mlp(), torch.randn(3, 8)
    before = [t.clone() for t in (x, *model.parameters(), torch.get_rng_state())]
    python_state = random.getstate()
    found = accuracy.compare(model, x, backends=[backend(name)])[name]
    assert found.ok, found
    assert all(map(torch.equal, before, (x, *model.parameters(), torch.get_rng_state())))
    assert random.getstate() == python_state
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", ["jit-saved", "export", "inductor", "executorch", "onnxruntime"])
def test_nested_inputs_keywords_and_writes_to_inputs_survive_compilation(name):
    def fn(pair, factor, *, shift, dim):
        return {"scaled": pair["x"].mul_(factor) + shift, "count": 3, "sums": (pair["x"].sum(dim),)}

    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    output = run(name, fn, {"x": x}, 2.0, shift=torch.ones(2), dim=1).output
    assert output["scaled"].tolist() == [[3, 5], [7, 9]]
    assert (output["count"], output["sums"][0].tolist()) == (3, [6, 14])
    assert x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("name", ["jit", "export", "inductor", "executorch", "onnxruntime"])
def test_a_gradient_is_compiled_and_follows_new_inputs(name):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x * x * x).sum(), x)[0]

    ready = prepare_backend(backend(name), gradient, [torch.ones(3)])
    assert ready.run([torch.tensor([1.0, 2.0, 3.0])]).output.tolist() == [3, 12, 27]


def test_inductor_compiles_a_backward_pass_that_dynamo_cannot_follow():
    def gradient(x):
        x = x.detach().requires_grad_()
        torch.compiler.disable(torch.Tensor.backward)((x * x * x).sum())
        return x.grad

    ready = prepare_backend(backend("inductor"), gradient, [torch.ones(3)])
    assert ready.run([torch.ones(3)]).status == "ran"
    assert ready.run([torch.tensor([1.0, 2.0, 3.0])]).output.tolist() == [3, 12, 27]


def test_a_trace_is_made_again_for_another_shape_or_scalar():
    ready = prepare_backend(backend("jit"), lambda x, n: x * n + len(x), [torch.ones(2), 2])
    assert ready.run([torch.ones(3), 5]).output.tolist() == [8, 8, 8]


def branching(x):
    return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize(
    ("name", "fn", "words"),
    [
        ("refs", lambda x: x @ x, "no reference for"),
        ("refs", lambda x: F.mse_loss(x, x, weight=x), "argument 'weight'"),
        ("refs", lambda x: x.sum(axis=0), "argument 'axis'"),
        ("decomp", torch.unique, "no decomposition for aten._unique2"),
        ("jit", lambda x: torch.tensor(x.tolist()).exp(), "reads no input"),
        ("export", branching, "cannot be captured"),
        ("inductor", branching, "cannot be captured"),
        ("executorch", torch.special.i0e, "no portable kernel for aten::special_i0e"),
        ("executorch", lambda x: x.gather(0, x.int()), "Expected dtype int64"),
        ("xnnpack", lambda x: x.cumsum(0), "delegated nothing of aten.cumsum"),
        ("xnnpack-int8", torch.exp, "quantized nothing of aten.exp"),
        ("onnxruntime", torch.special.i0e, "no translation for"),
        ("onnxruntime", lambda x: x.bfloat16() @ x.bfloat16(), "no kernel"),
        ("autocast-bfloat16", torch.exp, "none of these operators"),
    ],
)
def test_a_backend_that_would_not_run_the_program_is_skipped_with_the_reason(name, fn, words):
    result = run(name, fn, torch.ones(2, 2))
    assert result.status == "skipped", result
    assert words in result.reason


def test_a_layout_that_an_executorch_kernel_refuses_is_skipped():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = run("executorch", lambda x: x.softmax(1), x)
    assert (result.status, "memory layout" in result.reason) == ("skipped", True)


@pytest.mark.parametrize(("name", "extra"), [("xnnpack", "executorch"), ("onnxruntime", "onnx")])
def test_a_missing_package_is_skipped_with_the_command_that_installs_it(name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, PACKAGES[name], None)
    result = accuracy.compare(torch.exp, torch.ones(2), backends=[name])
    assert result[name].verdict == "skipped"
    assert f"pip install 'torch-accuracy[{extra}]'" in result[name].reason
    assert result.objections() == [f"nothing of {name} was judged: {result[name].reason}"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("name", ["eager:cuda", "inductor:cuda", "nvfuser"])
def test_a_missing_gpu_is_skipped(name):
    assert run(name, torch.exp, torch.ones(2)).reason == "no CUDA device is available"


def test_inductor_is_skipped_while_compilation_is_turned_off():
    with torch.compiler.set_stance("force_eager"):
        assert run("inductor", torch.exp, torch.ones(2)).status == "skipped"


def test_inductor_does_not_fall_back_to_eager_after_many_recompilations():
    def marked(x):
        return x.view(-1) if torch.compiler.is_compiling() else x.view(-1) + 1

    ready = prepare_backend(backend("inductor"), marked, [torch.zeros(1, 1)])
    assert all(not ready.run([torch.zeros(1, size)]).output.any() for size in range(1, 12))


def test_an_exception_is_an_error_and_the_other_backends_still_run():
    def broken(x):
        raise ValueError("no such tile size")

    result = accuracy.compare(torch.exp, torch.ones(2), backends={"mine": broken, "jit": "jit"})
    assert (result["mine"].verdict, result["jit"].ok) == ("error", True)
    assert "no such tile size" in result["mine"].reason


def test_a_callable_may_return_arrays():
    kernel = {"numpy": lambda x: np.sqrt(x.numpy())}
    assert accuracy.compare(torch.sqrt, torch.rand(9), backends=kernel)["numpy"].ok


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_is_judged_in_its_own_steps(dtype):
    name = f"autocast-{str(dtype).removeprefix('torch.')}"
    found = accuracy.compare(mlp(), torch.randn(32, 8), backends=[name])[name]
    assert (found.output.dtype, found.verdict) == (dtype, "within_budget")


def test_autocast_shows_the_steps_that_it_ran():
    def attend(x, weight):
        q = F.linear(x, weight)
        return F.scaled_dot_product_attention(q, x, x)

    result = run("autocast-bfloat16", attend, torch.randn(1, 1, 4, 8), torch.randn(8, 8))
    program = result.own_program()
    assert not program.undefined
    assert torch.equal(program.replay()[0], result.output)


def test_int8_is_judged_by_its_own_grids():
    model, x = mlp(), torch.randn(32, 8)
    result = accuracy.compare(model, x, backends=[backend("xnnpack-int8")])
    assert result["xnnpack-int8"].verdict == "within_budget", result
    # The same numbers, from something that is not known to be quantized, have no such excuse.
    as_float = {"float": result["xnnpack-int8"].output}
    assert not accuracy.compare(model, x, backends=as_float)["float"].ok


def test_a_grid_spreads_256_codes_over_the_range_of_its_tensor():
    x = torch.linspace(-1, 3, 32).view(4, 8)
    quantization = run("xnnpack-int8", nn.Linear(8, 2), x).numerics.intermediates
    assert quantization.grid_of(x).scale.item() == pytest.approx(4 / 255)
    assert quantization.grid_of(x + 1) is None


def test_a_mistake_in_a_backend_is_an_error_of_its_own_row():
    accuracy.register_backend("no-forward", lambda fn, _: nn.Module())
    accuracy.register_backend(
        "misspelt", lambda fn, _: importlib.import_module("torch.nn.functionl")
    )
    backends = {"a": "no-forward", "b": "misspelt", "c": lambda x: x.to("meta")}
    result = accuracy.compare(torch.exp, torch.ones(3), backends=backends)
    assert [result[label].verdict for label in backends] == ["error"] * 3


def test_decompositions_run_in_inference_mode():
    with torch.inference_mode():
        assert accuracy.compare(nn.Linear(8, 8), torch.ones(2, 8), backends=["decomp"])["decomp"].ok
