"""The plugin, in real runs of pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

WORDS = {
    **{side: f"{side} is at fault" for side in ("actual", "expected", "neither")},
    **{"both": "both are at fault", "undecided": "undecided"},
}
SEEDED = "import numpy, torch\ntorch.manual_seed(0)\nnumpy.random.seed(0)\n"


def run_pytest(folder, source, *options):
    """The output, and the section of each test that failed."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--junitxml=out.xml"]
    environment = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
    done = subprocess.run(
        [*command, *options], cwd=folder, env=environment, capture_output=True, text=True
    )
    sections = {
        case.get("name"): "".join(re.split(r"-+ accuracy -+\n", failure.text)[1:])
        for case in ElementTree.parse(folder / "out.xml").iter("testcase")
        for failure in case.iter("failure")
    }
    return done.stdout, sections


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    folder = tmp_path_factory.mktemp("red")
    (folder / "conftest.py").write_text(SEEDED)
    return run_pytest(folder, Path(__file__).with_name("red_suite.py").read_text(), "--accuracy")


def test_each_red_test_gets_its_words(red):
    output, sections = red
    found = {name: re.match(r"[a-z ]*", text)[0] for name, text in sections.items()}
    assert "passed" not in output.splitlines()[-1]
    assert f"{len(found)} failed" in output.splitlines()[-1]
    assert found == {name: WORDS[name.split("_")[1]] for name in found}
    assert re.search(r"test_it.py::test_actual_tanh_gelu +actual is at fault", output)


def test_a_section_gives_distances_causes_and_remedies(red):
    sections = red[1]
    assert re.search(r"actual: .* ULP.*\nexpected: .* ULP", sections["test_actual_tanh_gelu"])
    assert "cause in actual: approximation" in sections["test_actual_tanh_gelu"]
    assert re.search(r"early_overflow.*test_it.py:\d+", sections["test_expected_overflow"])
    assert 'Numerics(accumulator="float16")' in sections["test_actual_half_accumulator"]
    assert "against the expected values: up to" in sections["test_undecided_two_kernels"]
    for name, text in sections.items():
        assert ("a tolerance that holds: atol=" in text) == ("neither" in name), name
        assert ("second run" in text) == ("compiled" in name), name


EFFECTS = """
import os, pathlib, subprocess, sys, time
import pytest, torch
from torch.testing import assert_close

HERE, CALLS, X = pathlib.Path(__file__).parent, [], torch.randn(50)
IS_FIRST = not (HERE / "log").exists()

@pytest.fixture(scope="module")
def model():
    (HERE / "alive").write_text("yes")
    yield torch.nn.Linear(50, 4)
    (HERE / "alive").unlink()

def test_effects(model, tmp_path, monkeypatch):
    CALLS.append(1)
    monkeypatch.setenv("SEEN", os.environ.get("SEEN", "") + "x")
    (tmp_path / "once").mkdir()
    with open(HERE / "log", "a") as log:
        log.write("ran")
    print("printed once")
    model(X).sum().backward()
    model.bias.data.add_(1)
    torch.manual_seed(5)
    assert_close(model(X) * 1.01, model(X))

def test_all_is_as_after_one_run(model):
    assert CALLS == [1] and (HERE / "log").read_text() == "ran" and (HERE / "alive").exists()
    assert torch.equal(model.bias.grad, torch.ones(4))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))

def test_again_with_that_fixture(model):
    x = torch.randn(50)
    assert_close(x @ model.weight.T * 1.01, x @ model.weight.T)

def test_program():
    subprocess.run([sys.executable, "-c", "open('started', 'a').write('x')"], check=True)
    assert_close(X.exp(), X.exp2())

def test_other_inputs():
    x = X * (1 + int.from_bytes(os.urandom(4)) / 2**32)
    assert_close(x.exp(), x.exp2())

def test_depends_on_an_earlier_test():
    assert_close((X + len(CALLS) * IS_FIRST).exp(), (X - len(CALLS) * IS_FIRST).exp())

def test_crash():
    if not IS_FIRST:
        os._exit(3)
    assert_close(X.exp(), X.exp2())

def test_slow():
    time.sleep(600 * (not IS_FIRST))
    assert_close(X.exp(), X.exp2())

def test_large():
    ones = torch.ones(2**23 + 1, dtype=torch.int8)
    assert_close(ones, -ones)

def test_shapes():
    assert_close(X, X[1:])

def test_something_else():
    x = X
    assert x.ndim == 2

def test_expected_failure():
    with pytest.raises(AssertionError):
        assert_close(X, X + 1)

@pytest.mark.xfail
def test_known():
    assert_close(X, X + 1)
"""


def test_a_second_run_leaves_no_trace_and_says_what_it_could_not_do(tmp_path):
    output, sections = run_pytest(tmp_path, EFFECTS, "--accuracy", "--accuracy-seconds=15")
    assert "10 failed, 2 passed, 1 xfailed" in output
    assert output.count("\nprinted once") == 1
    assert (tmp_path / "started").read_text() == "x"
    assert sections["test_effects"].startswith("actual is at fault")
    assert sections["test_again_with_that_fixture"].startswith("actual is at fault")
    assert "second run" not in sections["test_effects"] + sections["test_again_with_that_fixture"]
    assert sections["test_other_inputs"].startswith("actual is at fault")
    assert "the second run gave other operands" in sections["test_other_inputs"]
    assert sections["test_program"].startswith("undecided: the test starts a program")
    assert sections["test_crash"].startswith("undecided: the second run exited with status 3")
    assert sections["test_slow"].startswith("undecided: it is too large to judge in 15 s")
    assert sections["test_large"].startswith("undecided: it is too large to judge: the operands")
    assert "gave other operands, and passed" in sections["test_depends_on_an_earlier_test"]
    assert "actual has shape (50,)" in sections["test_shapes"]
    assert sections["test_something_else"] == ""


GREEN = """
import torch, torch.nn.functional as F
from torch.testing import assert_close

X = torch.linspace(-3, 3, 200)

def test_sound():
    assert_close(X * torch.sigmoid(X), F.silu(X))

def test_zeros_are_expected():
    assert_close(X - X, torch.zeros(200), atol=0.1, rtol=0.1)

def test_tiny_values():
    assert torch.allclose(X.softmax(0), X.exp() / X.exp().sum(), atol=0.1)

def test_loose():
    assert_close(X.exp(), X.double().exp().float(), atol=0, rtol=0.2)

def test_hidden_fault():
    assert_close(F.gelu(X, approximate="tanh"), F.gelu(X), atol=1e-3, rtol=1e-3)

def test_red():
    assert_close(X.sin(), X.cos())
"""


def test_an_audit_lists_weak_passes_also_under_xdist(tmp_path):
    pytest.importorskip("xdist")
    output, sections = run_pytest(tmp_path, GREEN, "--accuracy-audit", "--numprocesses=1")
    assert "1 failed, 5 passed" in output
    assert sections["test_red"].startswith("actual is at fault")
    assert re.search(r"test_red +actual is at fault", output)
    listed = dict(re.findall(r"::(\w+) \(test_it.py:\d+\): (.*)", output))
    assert listed.keys() == {"test_tiny_values", "test_loose", "test_hidden_fault"}
    assert listed["test_tiny_values"].endswith("pass zeros or a result a tenth too large")
    assert listed["test_loose"].endswith("would also pass a result a tenth too large")
    assert listed["test_hidden_fault"].startswith("actual is inaccurate (approximation)")
    assert "3 of 5 passing comparisons are weak" in output


@pytest.mark.parametrize("options", [(), ("--accuracy",)])
def test_passing_tests_load_no_torch(tmp_path, options):
    source = (
        "import sys\n"
        "def test_it():\n"
        "    assert 'accuracy.pytest_plugin' in sys.modules and 'torch' not in sys.modules\n"
    )
    assert "1 passed" in run_pytest(tmp_path, source, *options)[0]
