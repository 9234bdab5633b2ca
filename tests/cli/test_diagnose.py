import json
import math
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import accuracy
from accuracy.cli import main

X = torch.linspace(1, 2, 125) / 3


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.numpy())
    np.save("bits.npy", X.bfloat16().view(torch.int16).numpy())
    torch.save(X.half().float(), "leak.pt")
    np.savez("both.npz", b=2 * X.numpy(), a=X.numpy())
    save_file({"a": X, "b": 2.04 * X}, "both.safetensors")


def test_two_files_of_different_kinds(capsys):
    assert main(["diagnose", "leak.pt", "x.npy"]) == 0
    assert "equal the expected result rounded to float16" in capsys.readouterr().out
    assert main(["diagnose", "leak.pt", "x.npy", "--check"]) == 1
    assert main(["diagnose", "both.npz:a", "x.npy", "--check"]) == 0
    assert main(["diagnose", "bits.npy", "x.npy", "--dtype", "bfloat16", "--check"]) == 0


def test_tensors_are_paired_by_name(capsys):
    main(["diagnose", "both.safetensors", "both.npz", "--json"])
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["tensors"]}
    assert (rows["a"]["max_abs"], rows["a"]["causes"]) == (0, [])
    assert rows["b"]["max_rel"] == pytest.approx(0.02, rel=1e-4)
    assert "51/50" in rows["b"]["causes"][0]["evidence"]


def test_files_that_do_not_match_are_refused(capsys):
    np.save("short.npy", X[1:].numpy())
    assert main(["diagnose", "both.npz", "x.npy"]) == main(["diagnose", "short.npy", "x.npy"]) == 2
    errors = capsys.readouterr().err
    assert "holds b, a" in errors
    assert "(124,)" in errors


WIDE = torch.logspace(-7, 4, 400).half()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (WIDE, WIDE.where(WIDE < 100, math.inf)),
        (WIDE.where(WIDE < 100, math.inf), WIDE),
        (WIDE.where(WIDE > 1e-3, 0), WIDE),
        (WIDE.where(WIDE > 6.1e-5, 0), WIDE),
        (X.where(torch.arange(125) % 7 > 0, 0), X),
    ],
)
def test_neither_side_is_called_true(actual, expected):
    causes = accuracy.diagnose(actual, expected)
    assert causes
    assert not re.search(r"true|truth|precise", " ".join(map(str, causes)))
