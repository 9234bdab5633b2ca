import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
import typer

from accuracy.cli import build_app, main
from accuracy.cli._output import print_json


def test_help_lists_the_commands_and_loads_nothing_heavy():
    code = (
        "import sys; from accuracy.cli import main; main(['--help']);"
        "sys.exit(' '.join({'torch', 'pandas', 'matplotlib', 'nbformat'} & {*sys.modules}) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in ("report", "lab", "compare", "sweep", "survey", "diff", "triage", "diagnose"):
        assert f"\n  {name} " in done.stdout


def test_the_studies_start_without_what_windows_lacks(tmp_path):
    code = """
import os, sys, torch
sys.modules["resource"] = None
import accuracy, accuracy.display.reports.batch
accuracy.save, accuracy.sweep, accuracy.diff
del sys.modules["resource"]
import psutil  # IPython needs it, and its Linux half needs `resource`
sys.modules["resource"] = None
accuracy.explore
del os.fork
accuracy.save(accuracy.sweep(torch.neg, "half", low=1, high=2), "run")
assert accuracy.diff("run", accuracy.load("run")).ok
accuracy.survey("exp")
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "AccuracyError: local workers need Linux or macOS" in done.stderr


def test_the_manual_names_every_option():
    manual = "".join(
        (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
        for name in ("cli.md", "survey.md", "logs.md")
    )
    named = set(re.findall(r"--[a-z][a-z-]*", manual))
    for name, command in typer.main.get_command(build_app()).commands.items():
        for option in command.params:
            spellings = {*option.opts, *option.secondary_opts}
            assert option.param_type_name == "argument" or spellings & named, (name, spellings)


def test_bad_usage_is_status_2():
    assert main(["no-such-command"]) == 2


def test_bad_input_is_one_harmless_line_and_status_2(capsys):
    assert main(["report", "absent\x1b[2J\n.ipynb"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert error.count("\n") == 1
    assert "\x1b" not in error


def test_json_is_strict_and_keeps_special_values(capsys):
    @dataclass
    class Result:
        dtype: torch.dtype
        errors: torch.Tensor
        rows: pd.DataFrame

    rows = pd.DataFrame({"count": pd.array([1, None], dtype="Int64")})
    print_json(Result(torch.float16, torch.tensor([0.5, -torch.inf, torch.nan]), rows))
    assert json.loads(capsys.readouterr().out) == {
        "dtype": "float16",
        "errors": [0.5, "-inf", "nan"],
        "rows": [{"count": 1}, {"count": None}],
    }


def test_what_native_code_prints_stays_out_of_the_result(tmp_path):
    (tmp_path / "empty.log").touch()
    code = """
import os, sys, accuracy.logs, accuracy.cli
read = accuracy.logs.read_log
accuracy.logs.read_log = lambda *paths: os.write(1, b"noise") and read(*paths)
accuracy.cli.main()
"""
    command = [sys.executable, "-c", code, "triage", "empty.log", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (json.loads(done.stdout)["failures"], done.stderr) == ([], "noise")
