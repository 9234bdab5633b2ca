import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from accuracy.errors import AccuracyError
from accuracy.inputs import opinfo


def test_using_opinfo_leaves_flags_and_generators_alone():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    for _ in opinfo.samples("nn.functional.dropout", "float32"):
        assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()
    assert not torch.backends.flags_frozen()
    assert torch.jit.trace(torch.neg, torch.ones(1))(torch.ones(1)) == -1


@pytest.mark.parametrize("name", ["add", "softmax", "linalg.det"])
def test_samples_are_those_that_pytorch_builds(name):
    with opinfo.seeded(0):
        theirs = list(opinfo.lookup(name).sample_inputs("cpu", torch.float32))
    ours = list(opinfo.samples(name, "float32"))
    assert len(ours) == len(theirs) > 0
    for mine, other in zip(ours, theirs, strict=True):
        assert torch.equal(mine.inputs[0], other.input)


def test_a_random_operator_is_not_reseeded():
    x = torch.ones(100)
    dropout = opinfo.function("nn.functional.dropout")
    with opinfo.seeded(0):
        assert not torch.equal(dropout(x), dropout(x))


def test_a_name_selects_its_variants_and_aliases():
    assert "div.floor_rounding" in opinfo.select("torch.div")
    assert opinfo.select("arccos") == ["acos"]


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(AccuracyError, match=r"did you mean nn\.functional\.gelu"):
        opinfo.select(["exp", "gelu"])


def test_an_operator_that_is_not_reseeded_keeps_its_globals():
    sample = next(opinfo.samples("svd_lowrank", "float32"))
    with opinfo.seeded(0):
        assert len(sample.fn(*sample.inputs, **sample.kwargs)) == 3


def test_an_operator_for_gpus_only_is_not_supported_on_the_cpu():
    assert not opinfo.supports("jiterator_unary", "float32")
    assert opinfo.supports("exp", "float32")


def test_using_opinfo_leaves_the_settings_of_hypothesis_alone():
    program = (
        "from hypothesis import settings; from accuracy.inputs import opinfo;"
        "settings.register_profile('mine', max_examples=7); settings.load_profile('mine');"
        "opinfo.select(); assert settings.default.max_examples == 7"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
