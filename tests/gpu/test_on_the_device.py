"""The truth, the budget and the verdict are the same on a GPU as on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import accuracy
from accuracy.budget import Budget
from accuracy.inputs import opinfo
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.tiles import tiling
from accuracy.oracle.truth.api import settle
from benchmarks.full_size import rms_norm
from tests.oracle.test_tiles import (
    PROGRAMS,
    assert_agree,
    assert_alike,
    normal,
    opinfo_programs,
    tiles_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", opinfo.select())
def test_every_rule_runs_on_the_device(name, monkeypatch):
    if not opinfo.supports(name, "float32", "cuda"):
        pytest.skip("it takes no float32 there")
    for program in opinfo_programs(name, "cuda", 2):
        monkeypatch.setattr(tiling, "_LEAST_FOR_A_GPU", 2**60)
        on_the_cpu = settle(program)
        monkeypatch.setattr(tiling, "_LEAST_FOR_A_GPU", 0)
        assert_agree(on_the_cpu, settle(program))
        budget = Budget(program)
        for place, ref in enumerate(program.outputs):
            assert budget.allowance(place).deviation.shape[:-1] == ref.shape


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiles_on_the_device_agree_with_the_whole_on_the_cpu(name, dtype, monkeypatch):
    fn, shapes = PROGRAMS[name]
    inputs = [x.cuda() for x in normal(*shapes, dtype=dtype)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        program = record(fn, inputs, None)
        truth, budget = settle(program), Budget(program)
        verdict = accuracy.compare(fn, *inputs, backends=[])["eager"].verdict
        monkeypatch.setattr(tiling, "_LEAST_FOR_A_GPU", 0)
        with tiles_of(1024, "cuda"):
            assert Budget(program).device.type == "cuda"
            assert_agree(truth, settle(program))
            assert_alike(budget, Budget(program), len(program.outputs))
            assert accuracy.compare(fn, *inputs, backends=[])["eager"].verdict == verdict


def test_the_other_calls_take_a_large_result():
    a, b = (x.cuda() for x in normal((4096, 4096), (4096, 4096), dtype=torch.bfloat16))

    def kernel(a, b):
        c = a @ b
        c[1024:1088, 2048:2112] = 0
        return c

    result = accuracy.compare(torch.mm, a, b, backends={"kernel": kernel})
    assert "[1024:1088, 2048:2112]" in result["kernel"].reason
    assert result["kernel"].versus_eager == "farther"
    assert "kernel" in repr(result)
    assert not any(result["kernel"].rules.values())
    assert accuracy.plot(result, "position").axes
    limits = accuracy.tolerance(torch.mm, a, b)
    true = accuracy.precise(torch.mm, a, b).value
    torch.testing.assert_close((a @ b).double(), true, atol=limits.atol, rtol=limits.rtol)
    assert "the last term of each sum dropped" in limits.rejects
    small = accuracy.shrink(torch.mm, a, b, backend=kernel)
    assert sum(x.numel() for x in small.inputs) < a.numel() / 100


class WithoutFloat64(TorchDispatchMode):
    """Makes CUDA refuse float64, as Apple's mps does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(x.is_cuda and x.dtype == torch.float64 for x in tensors_of(result)):
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("rows", [16, 1100])
@pytest.mark.parametrize("oracle", ["auto", "float64"])
def test_a_device_without_float64_is_judged_on_the_cpu(rows, oracle, monkeypatch):
    monkeypatch.setattr(tiling, "_WITH_FLOAT64", set())
    x, weight = (x.cuda() for x in normal((rows, 1024), (1024,)))
    kernels = {
        "epsilon": lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
        "noise": lambda x, w: rms_norm(x, w) + (x * 1e6).sin(),
    }
    with WithoutFloat64():
        accuracy.assert_accurate(rms_norm, x, weight, oracle=oracle)
        accuracy.assert_accurate(torch.exp, x, oracle=oracle)
        result = accuracy.compare(rms_norm, x, weight, backends=kernels, oracle=oracle)
        assert result.to_frame()["ok"].tolist() == [True, False, False]
        with pytest.raises(AssertionError, match="cause: logic"):
            accuracy.assert_accurate(rms_norm, x, weight, backend=kernels["epsilon"], oracle=oracle)
        assert accuracy.tolerance(rms_norm, x, weight, oracle=oracle).rtol < 1e-5
