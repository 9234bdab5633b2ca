"""The finished output of twelve layers in bfloat16."""

import copy

import pytest
import torch

import accuracy
from accuracy.analysis.compare import run_trial
from benchmarks.specimens.models import SOUND, build, spoilt


@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_spoilt_outputs_are_rejected_and_those_of_sound_ports_pass(family):
    model, ids = build(family)
    with torch.no_grad():
        bad = spoilt(model(ids))
        good = {port.name: port.of(model)(ids) for port in SOUND if port.family == family}
    result = accuracy.compare(model, ids, backends=bad | good)
    assert {result[name].verdict for name in bad} <= {"inaccurate", "wrong"}
    assert {result[name].verdict for name in ("eager", *good)} == {"within_budget"}


def test_the_deviation_is_a_little_over_eagers_real_error():
    model, ids = build("encoder")
    error = model(ids).double() - copy.deepcopy(model).double()(ids)
    deviation = run_trial(model, (ids,), None, [], "auto", "auto").budget("eager").deviation(0)
    assert 1 < deviation.norm() / error.norm() < 3


def test_small_probabilities_are_not_lost_in_the_noise_of_large_ones():
    model, ids = build("decoder", 4)

    def probabilities(ids):
        return model(ids).softmax(-1)

    sound = probabilities(ids).detach()
    flushed = sound.where(sound > sound.median(), 0)
    result = accuracy.compare(probabilities, ids, backends={"flushed": flushed})
    assert (result["eager"].ok, result["flushed"].ok) == (True, False)
