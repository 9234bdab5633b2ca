import json

import pandas as pd
import pytest

from accuracy.cli import main

CASES = """
import torch, accuracy

print("loading")

def prepare(fn, example_inputs):
    print("compiling")
    return lambda x: fn(x) + 1

accuracy.register_backend("off-by-one", prepare)
CASES = {"abs": (torch.abs, [torch.ones(3)])}
"""


def test_the_command_surveys_a_files_cases_and_gates_on_what_is_not_known(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CASES)
    (tmp_path / "known.toml").write_text('[[known]]\nbackend = "off-by-one"')
    command = "survey --cases mine.py --out run --workers 1 --check".split()

    assert main([*command, "--json", "--summary", "summary.csv"]) == 1
    rows = json.loads(capfd.readouterr().out)["rows"]
    assert [(row["backend"], row["distance"]) for row in rows] == [
        ("eager", 0),
        ("refs", 0),
        ("off-by-one", 3),
    ]
    assert list(pd.read_csv("summary.csv").accurate) == [1, 1, 0]
    assert main([*command, "--known", "known.toml", "--junit", "run.xml"]) == 0
    assert 'failures="0" errors="0" skipped="1"' in (tmp_path / "run.xml").read_text()
    # A finished survey is measured afresh, and here that gives rows which the entry leaves.
    (tmp_path / "mine.py").write_text(CASES.replace("fn(x) + 1", "1 / 0"))
    assert main([*command, "--known", "known.toml"]) == 1
    assert "no failure fits the known entry with backend off-by-one" in capfd.readouterr().out
    assert list(pd.read_parquet("run").verdict) == ["accurate", "accurate", "error"]
    assert main([*command, "--dtype", "float64"]) == 2
    assert "another selection" in capfd.readouterr().err


OPERATORS = """
import torch, accuracy

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)

accuracy.register_rule(twice, lambda x: x + x)
library = torch.library.Library("mine", "FRAGMENT")
library.define("thrice(Tensor x) -> Tensor")
library.impl("thrice", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")
accuracy.register_rule("mine::thrice", lambda x: 3 * x)

x, mine = [torch.ones(3)], torch.ops.mine
CASES = {
    "itself": (twice, x),
    "called": (lambda x: twice(x) + 1, x),
    "by name": (torch.ops.mine.twice, x),
    "in its namespace": (lambda x: mine.twice(x) * torch.backends.mkldnn.enabled, x),
    "faulty": (lambda x: torch.ops.mine.thrice(x), x),
}
"""


def test_cases_may_hold_custom_operators(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OPERATORS)
    options = ["--backend", "eager", "--workers", "1", "--json"]
    assert main(["survey", "--cases", str(tmp_path / "mine.py"), *options]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["op"]: (row["ok"], row["distance"]) for row in rows} == {
        "itself": (True, 0),
        "called": (True, 0),
        "by name": (True, 0),
        "in its namespace": (True, 0),
        "faulty": (False, 3),
    }


@pytest.mark.parametrize("text", ["", "cases = {'abs': (abs, [1.0])}"])
def test_a_file_that_is_empty_or_misnames_its_cases_is_refused(tmp_path, capsys, text):
    (tmp_path / "mine.py").write_text(text)
    assert main(["survey", "--cases", str(tmp_path / "mine.py")]) == 2
    assert "defines no CASES" in capsys.readouterr().err
