import subprocess
import sys

import pytest
import torch

import accuracy
from accuracy import AccuracyError
from accuracy.backends.choosing import resolve


def verdict_of(name):
    return accuracy.compare(torch.exp, torch.ones(3), backends=[name])[name]


def test_a_registered_backend_is_prepared_with_the_function_and_its_inputs():
    seen = []
    accuracy.register_backend("noting", lambda fn, inputs: seen.append((fn, inputs)) or fn)
    assert verdict_of("noting").ok
    assert (seen[0][0], seen[0][1][0].tolist()) == (torch.exp, [1, 1, 1])


@pytest.mark.parametrize("isolate", [False, True])
def test_a_backend_that_declines_is_skipped(isolate):
    def prepare(fn, inputs):
        raise NotImplementedError("no exp on this chip")

    accuracy.register_backend("declining", prepare, isolate=isolate)
    found = verdict_of("declining")
    assert (found.verdict, "no exp on this chip" in found.reason) == ("skipped", True)


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("fault", [NotImplementedError, ModuleNotFoundError])
def test_what_a_backend_raises_as_it_runs_is_an_error(fault, isolate):
    def kernel(x):
        raise fault("half way")

    accuracy.register_backend("stumbling", lambda fn, inputs: kernel, isolate=isolate)
    found = verdict_of("stumbling")
    assert (found.verdict, found.reason) == ("error", f"{fault.__name__}: half way")


def test_a_prepare_that_returns_nothing_is_an_error():
    accuracy.register_backend("forgetful", lambda fn, inputs: None)
    assert verdict_of("forgetful").verdict == "error"


def test_an_installed_package_can_advertise_backends(tmp_path, monkeypatch):
    (tmp_path / "chip_plugin.py").write_text("def prepare(fn, inputs):\n    return fn\n")
    (tmp_path / "dying_plugin.py").write_text(
        "import os, accuracy\n"
        "def prepare(fn, inputs):\n    return lambda x: os._exit(3)\n"
        "accuracy.register_backend('dying-chip', prepare, isolate=True)\n"
    )
    info = tmp_path / "chip_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: chip-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[accuracy.backends]\nchip = chip_plugin:prepare\nbroken-chip = chip_plugin:absent\n"
        "dying-chip = dying_plugin:prepare\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert verdict_of("chip").ok
    assert verdict_of("broken-chip").verdict == "error"
    assert verdict_of("dying-chip").verdict == "error"


@pytest.mark.parametrize(
    ("backends", "words"),
    [
        ("inductr", "did you mean 'inductor'"),
        ("jit:gpu", "not a device"),
        ("executorch:cuda", "runs on cpu only"),
        ({"eager": torch.exp}, "always runs"),
        ([torch.ones(1)], "finished output"),
        ({"mine": None}, "no tensor in it"),
        (3, "cannot be a int"),
    ],
)
def test_a_bad_choice_of_backends_is_refused_with_the_remedy(backends, words):
    with pytest.raises(AccuracyError, match=words):
        resolve(backends)


@pytest.mark.parametrize(
    ("name", "prepare", "options", "words"),
    [
        ("jit", print, {}, "built-in"),
        ("a:b", print, {}, "cannot name"),
        ("mine", None, {}, "must be a function"),
        ("mine", print, {"timeout": 1}, "isolate=True"),
    ],
)
def test_a_bad_registration_is_refused(name, prepare, options, words):
    with pytest.raises(AccuracyError, match=words):
        accuracy.register_backend(name, prepare, **options)


def test_a_module_among_the_built_in_ones_is_a_backend(tmp_path):
    (tmp_path / "cpu_only.py").write_text(
        'DEVICE = "cpu"\n\ndef prepare(fn, inputs):\n    return lambda x: fn(x) * 1.01\n'
    )
    script = f"""
from accuracy.backends import builtin
builtin.__path__.append({str(tmp_path)!r})
import accuracy, pytest, torch
found = accuracy.compare(torch.exp, torch.ones(3), backends=["cpu-only"])["cpu-only"]
assert found.verdict == "inaccurate", found
with pytest.raises(accuracy.AccuracyError, match="runs on cpu only"):
    accuracy.compare(torch.exp, torch.ones(3), backends=["cpu-only:cuda"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
