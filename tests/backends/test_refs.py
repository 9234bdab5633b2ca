import pydoc

import pytest
import torch

from accuracy import compare
from accuracy.backends.builtin.refs import _other_references

X = torch.linspace(-1, 1, 24).view(4, 6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.flip(0),
        lambda x: x.flip(0, 1),
        lambda x: x.flip([1]),
        lambda x: x.where(x > 0, x * 2),
        lambda x: (x > 0).where(x < 0.5, other=x < -0.5),
        lambda x: x.new_ones(6) * x,
    ],
)
def test_a_method_reaches_its_reference_as_the_function_would(fn):
    assert compare(fn, X)["refs"].verdict == "accurate"


def test_a_view_as_another_dtype_is_skipped():
    assert compare(lambda x: x.view(torch.int32), X)["refs"].verdict == "skipped"


@pytest.mark.parametrize(
    "fn",
    [
        torch.logit,
        lambda x: x.logit(0.1),
        lambda x: x.clone().arctan_(),
        torch.special.erf,
        lambda x: torch.nn.functional.mse_loss(x, x.flip(0)),
    ],
)
def test_a_reference_is_found_under_another_name(fn):
    assert compare(fn, X.abs() / 2)["refs"].ok


def test_every_function_that_pytorch_pairs_with_a_reference_has_it():
    from torch._prims.context import torch_to_refs_map
    from torch.testing._internal.common_methods_invocations import python_ref_db

    known = torch_to_refs_map() | _other_references()
    for entry in python_ref_db:
        for name in (x.name for x in (entry.torch_opinfo, *entry.torch_opinfo.aliases)):
            function = pydoc.locate(f"torch.{name.removeprefix('torch.')}")
            assert not callable(function) or known.get(function), name
