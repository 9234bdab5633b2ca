"""An operator is treated by the traits on its rule, whatever it is called."""

import pytest
import torch

import accuracy
from accuracy.oracle.rules import Trait, all_rules
from accuracy.oracle.rules.table import Rule
from benchmarks.specimens.parts import tf32

A, B = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))


@torch.library.custom_op("accuracy_tests::contract", mutates_args=())
def contract(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def with_rule(monkeypatch, traits):
    rule = Rule(lambda math, a, b: a @ b, traits=traits)
    monkeypatch.setitem(all_rules(), torch.ops.accuracy_tests.contract.default, rule)
    return contract


@torch.library.custom_op("accuracy_tests::project", mutates_args=())
def project(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


accuracy.register_rule(project, lambda a, b: torch.einsum("ik,kj->ij", a, b))


@pytest.fixture(params=["built in", "a new rule", "a user's definition"])
def product(request, monkeypatch):
    if request.param == "a new rule":
        return with_rule(monkeypatch, Trait.PRODUCT)
    return torch.mm if request.param == "built in" else project


def verdict_on_half_weights(combine):
    """The kernel rounds a softmax to the data's bfloat16, as one may for a product's operand."""

    def fn(x, w):
        return combine(x.float().softmax(-1), w.float())

    def kernel(x, w):
        return combine(x.float().softmax(-1).bfloat16().float(), w.float())

    result = accuracy.compare(fn, A.bfloat16(), B.bfloat16(), backends={"it": kernel})
    return result["it"].verdict


def test_the_budget_lets_a_product_round_its_operands(product):
    assert verdict_on_half_weights(product) == "within_budget"


def test_it_does_not_without_the_trait(monkeypatch):
    assert verdict_on_half_weights(with_rule(monkeypatch, Trait.NONE)) == "inaccurate"


def test_a_running_maximum_is_no_product():
    assert verdict_on_half_weights(lambda x, w: x.cummax(-1).values + 0 * w) == "inaccurate"


def test_a_product_in_tf32_is_told_what_to_declare(product):
    it = accuracy.compare(product, A, B, backends={"it": tf32(A) @ tf32(B)})["it"]
    assert it.needs == accuracy.Numerics(operands="tf32")


@pytest.mark.parametrize("traits", [Trait.PRODUCT, Trait.NONE])
def test_rounded_partial_products_are_a_narrow_accumulator(monkeypatch, traits):
    part = with_rule(monkeypatch, traits)

    def split_k(a, b):
        pairs = zip(a.split([200, 312], 1), b.split([200, 312]), strict=True)
        return torch.stack([part(x, y) for x, y in pairs]).sum(0)

    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(size, generator=generator).half() for size in ((32, 512), (512, 32)))
    b[200:] *= -200 / 312
    (cause,) = accuracy.compare(torch.mm, a, b, backends={"it": split_k})["it"].causes
    assert ("contract" in cause.evidence and cause.name == "narrow_accumulator") == bool(traits)
