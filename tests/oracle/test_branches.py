"""Whatever Python saw of a tensor is checked against its true value."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import dlpack

import accuracy

#: float32 loses the second element in a sum with the first, and keeps it in the second tensor.
LOST, KEPT = torch.tensor([1.0, 1e-10]), torch.tensor([1.0, 0.5])


def pair(x):
    """Its second element is truly the larger."""
    return torch.stack([x[0] + 0, x[0] + x[1]])


BRANCHES = {
    "if": lambda x: x * 2 if x[0] + x[1] > x[0] else x * 1,
    "a float's truth": lambda x: x * 2 if x[0] + x[1] - x[0] else x * 1,
    "a choice of finished tensors": lambda x: [x * 1, x * 2][x[0] + x[1] > x[0]],
    "equal": lambda x: x * 1 if torch.equal(*pair(x)) else x * 2,
    "allclose": lambda x: x * 1 if torch.allclose(*pair(x), rtol=0, atol=1e-20) else x * 2,
    "in": lambda x: x * 1 if x[0] in pair(x)[1:] else x * 2,
    "an integer": lambda x: x * (pair(x).argmax().item() + 1),
    "a list of integers": lambda x: x * (pair(x).argmax(0, True).tolist()[0] + 1),
    "an array of integers": lambda x: x * (int(pair(x).argmax().numpy()) + 1),
    "an index": lambda x: torch.stack([x, x * 2])[pair(x).argmax()],
    "a list of indices": lambda x: torch.stack([x, x * 2])[[[pair(x).argmax()]], :][0, 0],
    "a float": lambda x: x * 2 if (x[0] + x[1]).item() > 1 else x * 3,
    "a function of a float": lambda x: x * 2 if math.log(float(x.sum())) > 0 else x * 3,
    "two floats": lambda x: x * 2 if pair(x)[1].item() > pair(x)[0].item() else x * 3,
    "an array of floats": lambda x: x * 2 if pair(x).numpy()[1] > 1 else x * 3,
    "a count": lambda x: x * (len(x[pair(x) > 1]) + 1),
    "a count of places": lambda x: x * (len((pair(x) > 1).nonzero()) + 1),
    "a count of values": lambda x: x * len(pair(x).unique()),
    "cond": lambda x: torch.cond(x[0] + x[1] > x[0], lambda x: x * 2, lambda x: x * 1, (x,)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fn", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_is_proved_only_if_the_true_values_take_it(fn):
    kept, lost = accuracy.precise(fn, KEPT), accuracy.precise(fn, LOST)
    assert (kept.status, kept.value.tolist()) == ("bounded", [2, 1])
    assert lost.status == "unknown"
    assert "test_branches.py" in lost.reason


def test_a_flipped_branch_leaves_the_verdict_undecided():
    assert accuracy.compare(BRANCHES["if"], LOST)["eager"].verdict == "undecided"


def test_an_output_that_both_paths_compute_keeps_its_value():
    both, one = accuracy.precise(lambda x: (x / 3, BRANCHES["if"](x)), LOST)
    assert (both.status, one.status) == ("bounded", "unknown")


def test_logging_and_assertions_cost_no_true_value():
    def fn(x):
        y = x / 3
        assert y.sum() * 3 <= 1
        assert (x.sqrt() ** 2 >= x - x).all()
        log.append((f"{y.sum():.3f}", repr(y), y.mean().item()))
        return y * 0.1

    log = []
    assert accuracy.precise(fn, LOST).status == "bounded"


def test_a_random_branch_has_no_true_value():
    found = accuracy.precise(lambda x: x * 2 if torch.rand(()) < 0.5 else x * 3, KEPT)
    assert (found.status, "is random" in found.reason) == ("unknown", True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * (x.sum().item() + 1) + 2,
        lambda x: x * math.exp(x[1].item() ** 2) + 1.0,
        lambda x: x * -math.exp(x[1].item() ** 2) + 1,
        lambda x: x * math.ceil(x.sum().item()) + 1,
        lambda x: x * float(repr(x[0] / 3)[7:-1]),
        lambda x: x * bytes((x / 3).untyped_storage())[0],
    ],
)
def test_a_derived_number_does_not_pass_for_a_literal(fn):
    assert accuracy.precise(fn, LOST).status == "unknown"


def on_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(x.exp).result()


@pytest.mark.parametrize(
    "make",
    [
        on_a_thread,
        lambda x: torch.nn.Parameter(on_a_thread(x)),
        lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x / 3)),
        lambda x: pickle.loads(pickle.dumps(x / 3)),
    ],
)
def test_a_tensor_made_out_of_sight_is_no_constant_though_it_is_kept(make):
    def fn(x):
        kept.append(make(x))
        garbage = [[] for _ in range(5000)]  # so that the collector runs
        return kept[-1] + x + len(garbage)

    kept = []
    assert accuracy.precise(fn, KEPT).status == "unknown"


def test_a_captured_tensor_that_is_filled_out_of_sight_is_no_constant():
    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.exp, x, out=buffer).result()
        return buffer + x

    buffer = torch.zeros(2)
    assert accuracy.precise(fn, KEPT).status == "unknown"


def test_a_constant_is_one_however_it_is_reached():
    class Holder:
        table = torch.tensor([3.0, 4.0], requires_grad=True)

    Holder.table.square().sum().backward()
    found = accuracy.precise(lambda x: x * Holder.table.data + Holder.table.grad, KEPT)
    assert found.value.tolist() == [9, 10]
