"""Tensors that fn returns in a dataclass or a namespace are judged like those in a dict."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import accuracy

X = torch.linspace(-2, 2, 32).view(4, 8)


@dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor
    label: str = "no tensor"


WRAPPERS = {
    "dataclass": Pair,
    "namespace": lambda a, b: SimpleNamespace(first=a, second=b),
    "beside a tensor": lambda a, b: (a, Pair(a, b)),
    "nested": lambda a, b: {"a": a, "b": SimpleNamespace(inner=[Pair(a, b)])},
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("options", [{}, {"grad": True}, {"oracle": "float64"}], ids=str)
def test_a_fault_in_any_field_is_found(wrap, options):
    def fn(x):
        return wrap(x.exp(), x.sin())

    kernels = {"same": fn, "faulty": lambda x: wrap(x.exp(), x.sin() * 1.001)}
    result = accuracy.compare(fn, X, backends=kernels, **options)
    assert [m.ok for m in result.values()] == [True, True, False]
    assert next(x.path for x in result["faulty"].parts if not x.ok).endswith("['second']")


def test_a_tracer_a_tuple_and_a_finished_output_can_stand_for_a_dataclass():
    def fn(x):
        return Pair(x.exp(), x.sin())

    others = {"traced": "export", "tuple": lambda x: (x.exp(), x.sin()), "finished": fn(X)}
    others["arrays"] = Pair(X.exp().numpy(), X.sin().numpy())
    assert accuracy.compare(fn, X, backends=others).ok
    assert accuracy.precise(fn, X)["second"].value.allclose(X.double().sin(), rtol=1e-14)


def test_a_result_says_that_it_did_not_look_into_another_object():
    class Cache:
        def __init__(self, keys):
            self.keys = [keys]

    assert "in the Cache that fn returns are not judged" in str(
        accuracy.compare(lambda x: (x.exp(), Cache(x.sin())), X)
    )
    assert "not judged" not in str(accuracy.compare(lambda x: (x.exp(), "text", None), X))
