import mpmath
import pytest
import torch

from accuracy.oracle.program import Program
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.tiles.slicing import cut
from accuracy.oracle.truth.api import settle

X = torch.tensor([0.1, 0.7, 1.3, 2.9], dtype=torch.float16)


def recorded():
    return record(lambda x, *, shift: {"y": (x * x).exp() + shift}, [X], {"shift": 1.0})


@pytest.mark.parametrize("oracle", ["auto", "float64"])
def test_a_part_has_its_own_values_and_not_those_of_the_call(oracle):
    whole = recorded()
    part = whole.part(whole.steps[1].outputs)
    assert (type(part), len(part.steps)) == (Program, 2)
    (found,) = settle(part, oracle)
    expected = [float(mpmath.exp(x * x)) for x in X.tolist()]
    assert found.value.tolist() == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("oracle", ["auto", "float64"])
def test_a_slice_is_an_ordinary_program(oracle):
    whole = recorded()
    part = cut(whole, whole.outputs, (range(1, 3),))
    assert torch.equal(part.eager[0], whole.result["y"][1:3])
    (found,) = settle(part, oracle)
    expected = [float(mpmath.exp(x * x) + 1) for x in X[1:3].tolist()]
    assert found.value.tolist() == pytest.approx(expected, rel=1e-13)


def test_a_step_has_the_line_of_the_user_that_made_it():
    assert {step.source.rpartition(":")[0] for step in recorded().steps} == {__file__}
