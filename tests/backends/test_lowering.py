"""The lowering to nvFuser, as far as it can be checked without a GPU."""

import pytest
import torch

from accuracy.backends.builtin.nvfuser.lowering import FusionValue, lower
from accuracy.backends.prepared import Skipped
from accuracy.oracle.recording.recorder import record
from tests.backends.fusible import FUSIBLE, inputs_of


@pytest.mark.parametrize("name", FUSIBLE)
def test_each_kind_of_operator_is_lowered(name):
    program = record(FUSIBLE[name], inputs_of(torch.bfloat16))
    assert len(lower(program)[0].outputs) == len(program.outputs)


def test_half_inputs_are_widened_and_the_result_narrowed():
    fusion, _ = lower(record(torch.exp, [torch.ones(3, dtype=torch.float16)]))
    names = [call.name for call in fusion.calls]
    before = fusion.calls[names.index("exp") - 1]
    assert (before.name, before.args, before.kwargs) == (
        "cast",
        (FusionValue(0),),
        {"dtype": torch.float32},
    )
    assert fusion.calls[-2].kwargs == {"dtype": torch.float16}


def test_captured_tensors_become_arguments():
    weight = torch.tensor([1.0, 2.0])
    assert [x.tolist() for x in lower(record(lambda x: x * weight, [torch.ones(2)]))[1]] == [[1, 2]]


def test_an_operator_without_a_lowering_is_named():
    with pytest.raises(Skipped, match=r"aten\.sort"):
        lower(record(lambda x: x.sort().values, [torch.ones(3)]))
