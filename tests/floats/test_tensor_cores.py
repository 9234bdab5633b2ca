import math

import pytest
import torch

from accuracy.floats import round_to
from accuracy.floats.tensor_cores import HOPPER

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("spread", [0, 3, 30])
@pytest.mark.parametrize(
    ("core", "instruction", "dtypes"),
    [
        ("half", "k16.f32.bf16.bf16", (torch.bfloat16,) * 2),
        ("half", "k16.f32.f16.f16", (torch.float16,) * 2),
        ("tf32", "k8.f32.tf32.tf32", (torch.float32,) * 2),
        ("float8-fast", "k32.f32.e4m3.e4m3", (E4M3, E4M3)),
        ("float8-fast", "k32.f32.e5m2.e4m3", (E5M2, E4M3)),
        ("float8", "k32.f32.e4m3.e4m3", (E4M3, E4M3)),
    ],
)
def test_the_totals_are_those_of_mmasim(core, instruction, dtypes, spread):
    unit = pytest.importorskip("mmasim.nv_ptx.sim").WGMMA("Hopper", f"m64n72{instruction}")
    torch.manual_seed(0)
    a, b = (
        round_to(torch.randn(shape) * (-spread * torch.randn(shape).abs()).exp2(), "tf32").to(dtype)
        for shape, dtype in zip([(64, 160), (160, 72)], dtypes, strict=True)
    )
    expected, total = torch.zeros(64, 72), torch.zeros(64, 72)
    for k in range(0, 160, unit.k):
        total = unit(a[:, k : k + unit.k], b[k : k + unit.k], total)
        if core == "float8" and k + unit.k == 128:
            expected, total = total, torch.zeros(64, 72)
    assert torch.equal(HOPPER[core].product(a, b), expected + total)


def test_special_values_and_overflow_reach_only_their_own_totals():
    a = torch.tensor([[1, math.inf], [1, math.nan], [2.0**127, 2.0**127], [1, 2]]).bfloat16()
    a = torch.nn.functional.pad(a, (0, 30))
    totals = HOPPER["half"].product(a, torch.ones(32, 1).bfloat16())
    assert repr(totals.flatten().tolist()) == "[inf, nan, inf, 3.0]"
