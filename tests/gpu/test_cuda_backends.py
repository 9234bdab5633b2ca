"""The backends that run on a GPU, given tensors that lie on the CPU or already on the GPU."""

import pytest
import torch
from torch import nn

import accuracy

pytestmark = pytest.mark.gpu

BACKENDS = ["eager:cuda", "jit:cuda", "inductor:cuda"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.Tanh(), nn.Linear(128, 8)).to(
        dtype
    )


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_model_on_the_cpu_is_measured_on_the_gpu_and_stays_where_it_was(backend, dtype):
    model = mlp(dtype)
    found = accuracy.compare(model, normal(16, 64, dtype=dtype), backends=[backend])[backend]
    assert found.ok, found
    assert found.output.device.type == "cpu"
    assert all(weight.device.type == "cpu" for weight in model.parameters())


def test_the_gpu_gets_the_inputs_layout_the_captured_tensors_and_the_new_ones():
    weight, seen = normal(3), []

    def fn(x):
        seen.append((x.device.type, x.stride()))
        return x * weight + torch.arange(3)

    def spy(fn, examples):
        return lambda x: seen.append((x.device.type, x.stride())) or fn(x)

    accuracy.register_backend("spy", spy)
    assert accuracy.compare(fn, normal(4, 6)[:, ::2], backends=["spy:cuda"])["spy:cuda"].ok
    assert ("cuda", (6, 2)) in seen


def test_inputs_on_the_gpu_need_no_suffix():
    result = accuracy.compare(
        lambda x: x.softmax(-1), normal(8, 100).cuda(), backends=["refs", "decomp", "export"]
    )
    assert all(found.ok and found.output.is_cuda for found in result.values()), result


@pytest.mark.parametrize("backend", ["autocast-float16:cuda", "autocast-bfloat16:cuda"])
def test_autocast_is_within_the_budget_of_its_own_steps(backend):
    found = accuracy.compare(mlp(), normal(16, 64), backends=[backend])[backend]
    assert found.verdict == "within_budget", found


def test_the_switch_for_tf32_declares_it(tf32):
    a, b = normal(64, 256), normal(256, 64, seed=1)
    found = accuracy.compare(torch.matmul, a, b, backends=["eager:cuda"])["eager:cuda"]
    assert (found.verdict, found.numerics.operands) == ("within_budget", "tf32")
    assert "cuda.matmul.fp32_precision" in found.reason


def test_explain_finds_the_product_that_ran_in_tf32(tf32):
    def fn(a, b):
        return (a.exp() @ b).sin() + torch.arange(64)

    result = accuracy.explain(fn, normal(64, 256), normal(256, 64, seed=1), backend="eager:cuda")
    assert result.culprit.op in ("aten.mm", "matmul"), result


def test_explain_takes_a_model_that_lives_on_the_gpu():
    model, x = mlp(torch.bfloat16).cuda(), normal(16, 64, dtype=torch.bfloat16).cuda()
    result = accuracy.explain(model, x)
    assert sum(step.share for step in result) == pytest.approx(1, abs=0.05), result
    assert result.advice.error_after < result.error


def test_stress_raises_no_alarm_on_a_sound_gpu_kernel():
    result = accuracy.stress(torch.tanh, normal(2, 3, 4, 5), backends=["eager:cuda", "jit:cuda"])
    assert all(row.ok for row in result), result
