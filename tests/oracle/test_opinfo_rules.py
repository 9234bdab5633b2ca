"""A seeded part of benchmarks/coverage.py: every rule's meaning against eager in float64."""

import pytest
import torch

import accuracy
from benchmarks import coverage, exactness

pytestmark = pytest.mark.filterwarnings("ignore")
# Their samples have millions of elements.
LARGE = ("grid_sampler_3d",)


def entries(dtype, step, **options):
    names = coverage.names(None, dtype, options.get("gradients", False))[::step]
    return [coverage.check(name, dtype, limit=2, **options) for name in names if name not in LARGE]


def unexplained(entries):
    return {x.name: x.disagreement for x in entries if x.disagreement and not x.explanation}


def test_nearly_all_of_opinfo_is_bounded_and_agrees_with_eager():
    found = [entry for entry in entries("float32", 1) if entry.status != "excluded"]
    assert not unexplained(found)
    assert sum(entry.status == "bounded" for entry in found) >= 0.96 * len(found)
    assert not [entry for entry in found if "the rule for" in entry.reason]


@pytest.mark.parametrize(("dtype", "gradients"), [("complex64", False), ("float32", True)])
def test_complex_rules_and_gradients_agree_with_eager(dtype, gradients):
    assert not unexplained(entries(dtype, 4, gradients=gradients))


def test_the_check_catches_a_wrong_meaning():
    x = torch.tensor([1.0, 2.0, 4.0])
    eager = accuracy.precise(torch.var, x, oracle="float64")
    assert coverage.disagreement(accuracy.precise(lambda x: x.var(correction=0), x), eager)


@pytest.mark.parametrize(
    "name",
    ["special.ndtr", "erf", "sinc", "var", "log2", "nn.functional.gelu", "signal.windows.hamming"],
)
def test_no_rounded_constant_hides_in_a_value_or_gradient(name):
    checked, failures = exactness.check(name, limit=2)
    assert checked
    assert not failures
