import json

import pytest

import accuracy
from accuracy.cli import main

RANGE = ["--low", "0x1p-5", "--high", "0.125"]


def test_json_holds_each_backends_figures_and_out_stores_them(capsys, tmp_path):
    own = ["--backend", "naive=exp(x) - 1", "--out", str(tmp_path / "sweep.parquet")]
    assert main(["sweep", "expm1", "--dtype", "bf16", *RANGE, *own, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    eager, naive = printed["backends"]["eager"], printed["backends"]["naive"]
    assert (printed["dtype"], eager["count"], printed["ok"]) == ("bfloat16", 257, False)
    assert eager["max_ulp"] <= 0.5 < 1 < naive["max_ulp"]
    assert accuracy.load(tmp_path / "sweep.parquet")["naive"].max_ulp == naive["max_ulp"]


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--max-ulp", "0.1"], 1)])
def test_check_fails_beyond_the_limit(options, status, capsys):
    assert main(["sweep", "x / y", "--low", "1", "--high", "1.1", "--check", *options]) == status
    assert "all 10,609 pairs" in capsys.readouterr().out


def test_a_sampled_sweep_says_so_in_its_verdict(capsys):
    assert main(["sweep", "neg", "--dtype", "float64", "--samples", "100", "--check"]) == 0
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict == "ok: within 4 ULP on 100 samples (sampled: other inputs may be worse)"


def test_ctrl_c_prints_the_partial_result_and_exits_as_interrupted(capsys, tmp_path):
    (tmp_path / "kernel.py").write_text("def stop(x):\n    raise KeyboardInterrupt\n")
    assert main(["sweep", "exp", *RANGE, "-b", f"stop={tmp_path}/kernel.py:stop"]) == 130
    assert "PARTIAL" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [["--low", "one"], ["--dtype", "float12"], ["--out", "."], ["--max-ulp", "-1"]]
)
def test_bad_input_gets_one_line(options, capsys):
    assert main(["sweep", "exp", *options]) == 2
    assert capsys.readouterr().err.count("\n") == 1
