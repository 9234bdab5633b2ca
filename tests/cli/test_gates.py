"""No command passes `--check` on what it did not judge, and none destroys a file."""

import gzip
import os
import subprocess
import sys
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
import torch

import accuracy
from accuracy.cli import main

FORMAT_1 = Path(__file__).parents[1] / "studies/format-1"
PASSED = "=== test session starts ===\ntest_a.py::test_a PASSED [ 50%]\n"
TEXTS = {
    "k.py": "import os\ndef vanishes(x):\n    os._exit(0)\ndef leaves(x):\n    exit(0)\n",
    "leaves.py": "raise SystemExit(0)",
    "vanishes.py": "import os; os._exit(0)",
    "declines.py": (
        "import torch, accuracy\n"
        "def prepare(fn, inputs):\n    raise NotImplementedError('no')\n"
        "accuracy.register_backend('chip', prepare)\n"
        "CASES = {'abs': (torch.abs, [torch.ones(2)])}"
    ),
    "all.toml": '[[known]]\nverdict = "*"',
    "none.yaml": "reports: []",
    "empty.log": "",
    "good.log": f"{PASSED}=== 2 passed in 0.1s ===\n",
    "cut.log": PASSED,
    "unread.log": f"{PASSED}E   assert close(a, b)\n=== 1 failed, 1 passed in 0.1s ===\n",
}
VERDICTS = """
import accuracy, torch
from accuracy.display.notebook import verdicts
verdicts(accuracy.compare({}))
"""
NOTEBOOKS = {
    "silent": "pass",
    "undecided": VERDICTS.format("torch.rand_like, torch.ones(3)"),
    "skipped": VERDICTS.format("torch.abs, torch.ones(3), backends=['nvfuser']"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    for name, source in NOTEBOOKS.items():
        node = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
        nbformat.write(node, folder / f"{name}.ipynb")
    (folder / "cut.log.gz").write_bytes(gzip.compress(TEXTS["good.log"].encode() * 99)[:-4])
    np.save(folder / "x.npy", np.ones(3, np.float32))
    survey, x = accuracy.load(FORMAT_1 / "survey.parquet"), torch.ones(3)
    sound = replace(survey, _table=survey._table.filter(survey._table["ok"]))
    results = {
        "unfinished": sound,
        "skipped": accuracy.compare(torch.abs, x, backends=["nvfuser"]),
        "undecided": accuracy.compare(torch.rand_like, x),
        "empty": accuracy.compare(torch.abs, x[:0]),
        "sin": accuracy.compare(torch.sin, x),
        "exp": accuracy.compare(torch.exp, x),
        "sweep": accuracy.sweep(torch.neg, "half", low=1, high=2),
    }
    results["partial"] = replace(results["sweep"], partial=True)
    for name, result in results.items():
        accuracy.save(result, folder / f"{name}.parquet")
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


SURVEY = "survey --workers 1 --max-samples 1"
NOTHING_JUDGED = [
    ("compare mm --shape 2x2 -b refs", 1, "nothing of refs was judged: torch._refs has no"),
    ("compare exp -b autocast-float16", 1, "nothing of autocast-float16 was judged"),
    ("compare exp -b=", 2, "empty name"),
    ("compare exp -b eager,", 2, "empty name"),
    ("compare exp -b mine=x*0 --shape 0", 1, "nothing of mine was judged: the result has no"),
    ("compare exp --shape 3x0", 1, "no elements"),
    ("compare rand_like", 1, "eager is undecided"),
    ("compare exp -b refs=x*0 -b refs", 2, "label of its own"),
    ("compare exp -b refs -b refs=x*0", 2, "label of its own"),
    (
        "compare exp -b mine=k.py:vanishes",
        1,
        "mine gave an error: the process exited with status 0",
    ),
    ("compare exp -b mine=leaves.py:f", 2, "SystemExit"),
    ("compare k.py:leaves", 2, "exit(0)"),
    ("compare k.py:vanishes", 2, "exited with status 0"),
    ("sweep exp --low 1 --high 2 -b autocast-float16", 1, "nothing of autocast-float16"),
    ("sweep exp -b ,", 2, "empty name"),
    ("sweep exp --low 2 --high 1", 2, "low"),
    ("sweep exp --low 1 --high 2 -b mine=k.py:vanishes", 1, "mine gave an error"),
    ("sweep rand_like --low 1 --high 2", 1, "1,025 inputs have no true value"),
    (f"{SURVEY} exp --dtype float32 --backend nvfuser", 1, "nothing of nvfuser was judged"),
    (f"{SURVEY} linalg.det --dtype float16", 1, "nothing of eager was judged: OpInfo does not"),
    (f"{SURVEY} bernoulli --dtype float32 --known all.toml", 1, "nothing of eager was judged"),
    (f"{SURVEY} --cases declines.py", 1, "nothing of chip was judged"),
    (f"{SURVEY} --cases leaves.py", 2, "SystemExit"),
    (f"{SURVEY} --cases vanishes.py", 2, "exited with status 0"),
    (f"{SURVEY} exp --backend ,", 2, "empty name"),
    ("diff skipped.parquet skipped.parquet", 1, "nothing of nvfuser was judged"),
    ("diff undecided.parquet undecided.parquet", 1, "nothing of eager was judged"),
    ("diff empty.parquet empty.parquet", 1, "no elements"),
    ("diff unfinished.parquet unfinished.parquet", 1, "unfinished"),
    ("diff sweep.parquet partial.parquet", 1, "unfinished"),
    ("diff sin.parquet exp.parquet", 2, "nothing in common"),
    ("report survey -p stored=unfinished.parquet", 1, "the survey is unfinished"),
    ("report triage -p log=empty.log", 1, "no finished run"),
    ("report silent.ipynb", 1, "nothing was judged"),
    ("report undecided.ipynb", 1, "`eager` is `undecided`"),
    ("report skipped.ipynb", 1, "`nvfuser` is `skipped`"),
    ("report none.yaml", 2, "is empty"),
    ("report --list", 2, "nothing to judge"),
    ("triage empty.log", 1, "no finished run"),
    ("triage good.log empty.log", 1, "empty.log shows no finished run"),
    ("triage cut.log", 1, "cut short"),
    ("triage cut.log.gz", 1, "damaged"),
    ("triage unread.log", 1, "counts 1 failed test"),
]


@pytest.mark.parametrize(("command", "status", "reason"), NOTHING_JUDGED, ids=lambda x: str(x)[:60])
def test_no_command_passes_on_what_it_did_not_judge(capsys, command, status, reason):
    if "nvfuser" in command and torch.cuda.is_available():
        pytest.skip("nvFuser may run here")
    words = [part for word in command.split() for part in (["-b", ""] if word == "-b=" else [word])]
    assert main([*words, "--check"]) == status
    assert reason in capsys.readouterr().err


def test_inductor_without_a_compiler_fails_the_gate(tmp_path):
    command = [sys.executable, "-m", "accuracy", "compare", "exp", "-b", "inductor", "--check"]
    variables = os.environ | {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "nothing of inductor was judged: Inductor needs a C++ compiler" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "compare mm --shape 2x2",
        f"{SURVEY} cummax linalg.det --dtype float16",
        "diff exp.parquet exp.parquet",
        "triage good.log",
        "report triage -p log=good.log",
    ],
)
def test_a_default_backend_or_one_operator_may_be_skipped(capsys, command):
    assert main([*command.split(), "--check"]) == 0
    assert "check failed" not in capsys.readouterr().err


def test_ok_follows_the_same_rule_and_survives_a_file(tmp_path):
    x = torch.ones(2, 2)
    for result, ok in (
        (accuracy.compare(torch.mm, x, x), True),
        (accuracy.compare(torch.mm, x, x, backends=("eager", "refs")), False),
        (accuracy.stress(torch.mm, x, x, cases="given"), True),
        (accuracy.stress(torch.mm, x, x, cases="given", backends=["refs"]), False),
        (accuracy.stress(torch.abs, x[:0], cases="given"), False),
        (accuracy.sweep(torch.neg, "half", low=1, high=2), True),
        (accuracy.sweep(torch.neg, "half", ["autocast-float16"], low=1, high=2), False),
    ):
        path = tmp_path / type(result).__name__
        accuracy.save(result, path)
        assert (result.ok, accuracy.load(path).ok) == (ok, ok), result


@pytest.mark.parametrize(
    ("command", "victims"),
    [
        ("compare exp --out", "k.py x.npy unfinished.parquet sweep.parquet"),
        ("sweep exp --out", "k.py x.npy unfinished.parquet exp.parquet"),
        ("survey exp --out", "k.py x.npy exp.parquet"),
        ("survey exp --csv", "k.py x.npy unfinished.parquet"),
        ("survey exp --summary", "k.py"),
        ("survey exp --junit", "k.py"),
        ("diff exp.parquet exp.parquet --csv", "k.py sin.parquet"),
        ("diff exp.parquet exp.parquet --junit", "k.py"),
    ],
)
def test_no_output_replaces_a_file_of_another_kind(capsys, command, victims):
    for victim in map(Path, victims.split()):
        content = victim.read_bytes()
        assert main([*command.split(), str(victim)]) == 2
        assert "would overwrite" in capsys.readouterr().err
        assert victim.read_bytes() == content


def test_an_output_replaces_its_own_kind_and_save_is_as_careful(tmp_path):
    out, exports = str(tmp_path / "run"), [f"--csv={tmp_path}/a", f"--junit={tmp_path}/b"]
    for name in ("sin", "cos"):
        assert main(["compare", name, "--out", out]) == 0
        assert accuracy.load(out).name == name
        assert main(["diff", out, out, *exports]) == 0
    with pytest.raises(accuracy.AccuracyError, match="holds a comparison"):
        accuracy.save(accuracy.load("sweep.parquet"), out)


@pytest.mark.parametrize(
    "command", ["survey exp --max-samples 1", "report silent.ipynb undecided.ipynb -o watched"]
)
def test_a_default_run_listens_on_no_port(command):
    listening, watched = set(), set()
    with subprocess.Popen([sys.executable, "-m", "accuracy", *command.split()]) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(run.pid)
                for process in (root, *root.children(recursive=True)):
                    sockets = process.net_connections()
                    listening |= {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}
                    watched.add(process.pid)
            time.sleep(0.05)
    assert (run.returncode, listening) == (0, set())
    assert len(watched) > 1


def test_a_printed_result_cannot_steer_the_terminal():
    def kernel(x):
        raise ValueError("\x1b[2J")

    kernel.__name__ = "\x1b]0;title\x07"
    x, backends = torch.ones(2), {"\x1b[31m": kernel}
    fn = lambda x: x.abs()  # noqa: E731
    fn.__name__ = kernel.__name__
    compared = accuracy.compare(fn, x, backends=backends)
    for result in (
        compared,
        compared["\x1b[31m"],
        accuracy.sweep(fn, "half", backends, low=1, high=2),
        accuracy.stress(fn, x, backends=backends, cases="given"),
        accuracy.diff(accuracy.compare(fn, x), compared),
    ):
        assert "\x1b" not in str(result)
        assert r"\x1b[31m" in str(result)
    model = torch.nn.Sequential(OrderedDict({"\x1b(0": torch.nn.Linear(2, 2)})).half()
    explained = str(accuracy.explain(model, x.half()))
    assert "\x1b" not in explained
    assert r"\x1b(0" in explained
