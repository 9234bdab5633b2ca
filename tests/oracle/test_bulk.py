import math

import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.floats import from_ordinal, ulp
from accuracy.oracle.recording.recorder import record, same_values
from accuracy.oracle.truth import bulk, settling
from accuracy.oracle.truth.api import settle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "silu": F.silu,
    "gelu": F.gelu,
    "elu": F.elu,
    "logsigmoid": F.logsigmoid,
    "sinc": torch.sinc,
    "floor": torch.floor,
    "cancelling": lambda x: (1 + x) * (1 - x) - torch.tanh(x),
}


@pytest.fixture
def shares_left(monkeypatch):
    """Small tensors are settled in bulk too. Lists the share that each left to the intervals."""
    shares = []

    def watched(solver, drafts):
        left = bulk.settle_in_bulk(solver, drafts)
        shares.append(1 if left is None else len(left) / drafts[0].shape.numel())
        return left

    monkeypatch.setattr(bulk, "LEAST_ELEMENTS", 1)
    monkeypatch.setitem(bulk._CHUNK, "cpu", 400)
    monkeypatch.setattr(settling, "settle_in_bulk", watched)
    return shares


def inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    anywhere = torch.randint(-(2**31), 2**31, (150,), generator=generator)
    edges = torch.tensor([0.0, 1e-45, 0.5, 1.0, 1 - 2**-24, 1.0625, math.pi, 100, math.inf])
    usual = 3 * torch.randn(500, generator=generator)
    return torch.cat([from_ordinal(anywhere, "float32"), edges, -edges, usual]).to(dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_radius_is_settled_and_holds_arbs_value(name, dtype, device, shares_left):
    fn, x = FUNCTIONS[name], inputs(dtype)
    found = accuracy.precise(fn, x.to(device))
    assert found.status == "bounded"
    assert shares_left[0] < 0.5
    value, residual, radius = (t.cpu() for t in (found.value, found.residual, found.radius))
    [exact] = settle(record(fn, [x]), escalate=True)
    finite = exact.value.isfinite()
    assert same_values(value[~finite], exact.value[~finite])
    apart = (value - exact.value) + (residual - exact.residual)
    assert (apart.abs() <= radius + exact.radius)[finite].all()
    assert (radius <= ulp(value, dtype) * 2**-7)[finite].all()
    signed = finite & ((exact.radius == 0) | (exact.value.abs() > exact.radius))
    assert torch.equal(value.signbit()[signed], exact.value.signbit()[signed])


def test_a_large_strided_tensor_rounds_as_its_pieces_do():
    x = torch.randn(2**10, 2**9, generator=torch.Generator().manual_seed(0)).half().T[::2]
    assert x.numel() >= bulk.LEAST_ELEMENTS
    pieces = [accuracy.precise(F.silu, piece).rounded() for piece in x.chunk(2)]
    assert torch.equal(accuracy.precise(F.silu, x).rounded(), torch.cat(pieces))


def test_what_has_no_bound_over_runs_is_left_whole(shares_left):
    x = torch.tensor([0.3, 2.5])
    for fn, given in ((torch.lgamma, [x]), (torch.exp, [x.double()]), (torch.atan2, [x, x])):
        assert accuracy.precise(fn, *given).status == "bounded"
    assert shares_left == [1, 1, 1]
