"""`accuracy check`: on functions, on KernelBench's files, and on folders of them."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import accuracy
from accuracy.cli import main
from accuracy.errors import AccuracyError
from accuracy.studies.solutions.files import Building, loaded_problem
from accuracy.studies.solutions.one import Conditions, check_solution
from accuracy.studies.solutions.pairs import pairs_in
from accuracy.studies.survey.code import digests

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.linear(x))

rows, width = 4, 8
shape = (rows, width)

def get_inputs():
    return [torch.rand(shape)]

def get_init_inputs():
    return [width]
"""
SOLUTION = """
import os, signal, time
import torch
from torch import nn
{top}

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc, self.ln = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        {first}
        y = nn.functional.layer_norm(x @ self.fc.weight.T + self.fc.bias, x.shape[-1:])
        return {result}
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def solution(name, top="", first="pass", result="y * self.ln.weight + self.ln.bias"):
    return write(name, SOLUTION.format(top=top, first=first, result=result))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("problems/7_Norm.py", PROBLEM)


def run(capsys, *arguments, status):
    assert main(["check", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def fault_is_there(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0 or "the fault is still there" in done.stderr, done.stderr
    return done.returncode != 0


def test_a_kernel_is_searched_beyond_its_example_and_within_its_bounds(capsys):
    kernels = "-b", "copy=x.clone()", "-b", "select=where(x > 0, x, 0)"
    arguments = "relu", *kernels, "--shape", "8x8", "--low", "0", "--high", "1", "--seconds", "1"
    copy, select = run(capsys, *arguments, status=1)["checks"]
    assert (copy["ok"], select["ok"]) == (False, True)
    assert copy["failures"][0]["inputs"] == [{"dtype": "float32", "shape": [1, 1]}]
    assert run(capsys, *arguments, "--bounds", "0=0,1", "--pin", "0=all", status=0)["ok"]


def test_a_failures_script_loads_the_solution_and_sets_its_parameters(capsys):
    solution("mine.py", result="y + self.ln.bias + 0 * self.ln.weight")
    found = run(capsys, "problems/7_Norm.py", "mine.py", "--script", "again.py", status=1)
    assert "other parameters" in found["checks"][0]["failures"][0]["case"]
    assert fault_is_there("again.py")
    solution("mine.py")
    assert not fault_is_there("again.py")


def test_gradients_are_checked_on_request():
    files = Path("problems/7_Norm.py"), solution("mine.py", first="x = x.detach()")
    result = check_solution(*files, Conditions(Building(grad=True)))
    assert "['grad']['input 0']" in result.objections()[0]
    assert fault_is_there(write("again.py", result.script))


def test_a_bad_solution_costs_only_its_own_row(capsys):
    solution("all/7_Norm_1_patches.py", top="torch.ops.aten = torch.nn.LayerNorm.forward = None")
    solution("all/7_Norm_2_crashes.py", first="len(x) % 2 and os.kill(os.getpid(), signal.SIGSEGV)")
    solution("all/7_Norm_3_hangs.py", first="while True: print('<b>' * 10**4)")
    solution("all/7_Norm_4_prints.py", top="print('{' * 10**7)", first="x = x.detach()")
    write("all/7_Norm_5_fenced.py", "```python\nclass ModelNew: ...\n```")
    solution("all/8_Other.py")
    arguments = "--seconds", "0.1", "--timeout", "4", "--workers", "1", "--out", "out"
    found = run(capsys, "problems", "all", *arguments, status=1)
    patches, crashes, hangs, prints, fenced, other = found["rows"]
    assert (patches["ok"], prints["ok"]) == (True, True)
    assert "crashed with SIGSEGV" in crashes["reason"]
    assert "7_Norm_2_crashes.py" in crashes["script"]
    assert "timed out after 4 s" in hangs["reason"]
    assert "is not Python (invalid syntax on line 1)" in fenced["reason"]
    assert "fits no problem" in other["reason"]
    assert "2 of 6 pass" in Path("out/index.html").read_text()

    stored = accuracy.load("out")
    assert list(stored.to_frame().ok) == [row["ok"] for row in found["rows"]]
    assert accuracy.diff(stored, stored).ok
    code = digests(str(file.resolve()) for file in Path().glob("*/*.py"))
    accuracy.save(replace(stored, _table=stored._table[:4], _code=code), "out")
    assert run(capsys, "problems", "all", *arguments, status=1)["rows"] == found["rows"]
    accuracy.save(replace(stored, _table=stored._table[:4], _code=code), "out")
    solution("all/7_Norm_3_hangs.py")
    assert main(["check", "problems", "all", *arguments]) == 2
    assert "7_Norm_3_hangs.py has changed" in capsys.readouterr().err


def test_solutions_find_their_problems_by_name():
    for name in ("level1/1_Add", "level1/1_Add_Bias", "level2/1_Conv", "level2/10_Pool"):
        write(f"bench/{name}.py", PROBLEM)
    expected = {
        "1_Conv.py": ["1_Conv"],
        "1_Add_Bias_v2.py": ["1_Add_Bias"],
        "1_Add/first.py": ["1_Add"],
        "level_2_problem_1_sample_0_kernel.py": ["1_Conv"],
        "level_1_problem_1_sample_0_kernel.py": ["1_Add", "1_Add_Bias"],
        "1_Convolution.py": [],
    }
    for name in expected:
        solution(f"runs/{name}")
    write("runs/helpers.py", "")
    write("runs/._1_Conv.py", b"\0")
    pairs, notes = pairs_in(Path("bench"), Path("runs"))
    found = {x.solution.relative_to("runs").as_posix(): [y.stem for y in x.problems] for x in pairs}
    assert found == expected
    assert notes == ["no solution: 10_Pool.py", "not checked, as it has no ModelNew: helpers.py"]


def test_constants_are_replaced_before_others_are_derived():
    file = write("windows.py", PROBLEM.replace("\n", "\r\n").encode("utf-8-sig"))
    with loaded_problem(
        file, Building(dtype=torch.bfloat16, is_eval=True), {"width": 5}
    ) as problem:
        assert not problem.model.training
        assert problem.inputs[0].shape == (4, 5)
        assert problem.model(*problem.inputs).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROBLEM.encode("utf-16"), "is binary or UTF-16"),
        (f"{PROBLEM}# é".encode("latin-1"), "is not UTF-8"),
        (PROBLEM + "def (", "is not Python .* on line 21"),
        (PROBLEM.replace("get_inputs", "inputs"), "defines no get_inputs"),
        (PROBLEM + "import absent", "running it failed with ModuleNotFoundError"),
        (PROBLEM + "exit(0)", "running it failed with SystemExit"),
        (PROBLEM.replace("[width]", "[]"), "building Model failed with TypeError"),
        (PROBLEM.replace("[torch.rand(shape)]", "None"), "returns a NoneType"),
        (PROBLEM.replace("4, 8", "10**12, 8"), "--set NAME=VALUE changes its sizes: rows = 1000"),
    ],
    ids=range(9),
)
def test_a_malformed_problem_gets_a_clear_error(text, message):
    with pytest.raises(AccuracyError, match=message):
        check_solution(write("bad.py", text), solution("mine.py"), Conditions())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("relu", "there is nothing to check"),
        ("problems/7_Norm.py", "give a problem and its solution"),
        ("problems absent", "there is no absent"),
        ("all problems", "give the problems first"),
        ("problems all --set depth=2", "there are: rows, width, shape"),
        ("problems all --shape 4", "--shape is for a function"),
        ("problems all --seconds 0", "--seconds must be a positive"),
        ("problems all --pin 0", "'0' is not a name with a value"),
        ("problems all --numerics tf33", "tf33"),
        ("relu -b refs --out folder", "--out is for folders"),
        ("relu -b refs --script all/7_Norm.py", "would overwrite"),
    ],
)
def test_bad_usage_is_refused(capsys, arguments, message):
    solution("all/7_Norm.py")
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_compare_judges_gradients_on_request(capsys):
    assert main(["compare", "exp", "--shape", "5", "--grad", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["backends"][0]["count"] == 10
