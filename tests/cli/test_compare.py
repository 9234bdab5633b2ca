import json
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

import accuracy
from accuracy.cli import main

X, Y = torch.linspace(1, 2, 40) / 3, torch.linspace(5, 9, 40)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(capsys, *arguments, status=0):
    assert main(["compare", *arguments, "--json"]) == status
    found = json.loads(capsys.readouterr().out)
    return found, {row["backend"]: row for row in found["backends"]}


def test_generated_inputs_follow_the_options(capsys):
    found, rows = report(capsys, "atan2", "--dtype", "bf16", "--shape", "4x8", "--check")
    assert [(x["dtype"], x["shape"]) for x in found["inputs"]] == [("bfloat16", [4, 8])] * 2
    assert [row["count"] for row in rows.values()] == [32, 32]
    _, rows = report(capsys, "mm", "--shape", "2,5", "--shape", "5,3")
    assert rows["eager"]["count"] == 6
    _, rows = report(capsys, "sum", "--shape", "7x3", "-k", "dim=1")
    assert rows["eager"]["count"] == 7


def test_check_decides_the_exit_status(capsys):
    arguments = ("ndtr", "--low", "-12", "--high", "-9")
    assert not report(capsys, *arguments)[0]["ok"]
    assert not report(capsys, *arguments, "--check", status=1)[0]["ok"]


def test_a_kernel_of_ones_own_gets_its_cause(capsys, tmp_path):
    (tmp_path / "kernels.py").write_text("def leaky(x):\n    return x.exp().half().float()\n")
    assert main(["compare", "exp", "-b", "mine=kernels.py:leaky"]) == 0
    assert "mine: precision_leak: " in capsys.readouterr().out


@pytest.mark.parametrize(
    "save",
    [
        lambda: torch.save((X, Y), "in"),
        lambda: torch.save({"y": Y, "x": X}, "in"),
        lambda: torch.save([X, Y], "in", _use_new_zipfile_serialization=False),
        lambda: save_file({"y": Y, "x": X}, "in.safetensors"),
        lambda: np.savez("in.npz", X.numpy(), Y.numpy()),
        lambda: np.savez_compressed("in.npz", y=Y.numpy(), x=X.numpy().astype(">f4")),
    ],
)
def test_outputs_from_elsewhere_are_measured_on_inputs_in_any_format(capsys, tmp_path, save):
    save()
    (name,) = (path.name for path in tmp_path.iterdir())
    np.save("phone.npy", (X / Y).half().float().numpy())
    _, rows = report(capsys, "x / y", name, "--outputs", "phone.npy")
    assert rows["eager"]["verdict"] == "accurate"
    assert rows["outputs"]["cause"] == "precision_leak"


def test_outputs_go_by_name_and_an_order_that_is_not_known_is_asked_for(capsys):
    save_file({"indices": torch.arange(39, -1, -1), "values": X}, "sorted.safetensors")
    torch.save(X.flip(0), "x.pt")
    assert report(capsys, "sort", "x.pt", "--outputs", "sorted.safetensors")[0]["ok"]
    save_file({"twice": X.flip(0) * 2, "minus": -X.flip(0)}, "out.safetensors")
    assert main(["compare", "x * 2, -x", "x.pt", "--outputs", "out.safetensors"]) == 2
    assert "does not keep the order of minus, twice" in capsys.readouterr().err
    assert report(capsys, "x * 2, -x", "x.pt", "--outputs", "out.safetensors:twice,minus")[0]["ok"]


def test_bits_and_remarks_in_numpys_files_give_the_clean_result(capsys):
    x = X.bfloat16()
    np.savez("in.npz", x=x.view(torch.uint16).numpy(), step=1000, device="phone")
    np.savez("out.npz", y=(x * 2).view(torch.uint16).numpy(), seconds=0.2, device="phone")
    found, rows = report(capsys, "x * 2", "in.npz", "--outputs", "out.npz", "--dtype", "bf16")
    assert (found["inputs"][0]["dtype"], found["unused"]) == ("bfloat16", ["step", "device"])
    assert (rows["outputs"]["count"], rows["outputs"]["max_ulp"]) == (40, 0)


def test_a_files_floats_are_rounded_to_the_dtype_asked_for(capsys):
    np.save("x.npy", X.numpy())
    found, _ = report(capsys, "exp", "x.npy", "--dtype", "bfloat16")
    assert found["inputs"] == [{"name": "x.npy", "dtype": "bfloat16", "shape": [40]}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["exp", "missing.pt"], "cannot read missing.pt"),
        (["exp", "text.pt"], "not a tensor file"),
        (["exp", "object.npy"], "pickled Python objects"),
        (["exp", "object.pt"], "objects other than tensors"),
        (["exp", "x.npy:y"], "has no 'y'; it has 0"),
        (["exp", "cut.npy"], "damaged or cut short"),
        (["exp", "--outputs", "x.npy"], "needs the inputs"),
        (["exp", "x.npy", "--shape", "3"], "for generated inputs"),
        (["exp", "--shape", "3x-1"], "not a shape"),
        (["exp", "--shape", "99999x99999"], "use a smaller one"),
        (["exp", "--shape", "x".join("1" * 70)], "70 dimensions"),
        (["exp", "-k", "dim={[]}"], "malformed"),
        (["x" + "+x" * 9000], "x+x"),
        (["exp", "--low", "1"], "both --low and --high"),
        (["exp", "--low", "0", "--high", "1e9", "--dtype", "half"], "no range of float16"),
        (["exp", "-k", "dim"], "dim=-1"),
        (["exp", "-b", "indutor"], "inductor"),
        (["gelo"], "gelu"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(capsys, tmp_path, arguments, message):
    np.save("x.npy", X.numpy())
    np.save("object.npy", np.array([None]))
    torch.save(np.random.default_rng(0), "object.pt")
    (tmp_path / "text.pt").write_text("1, 2, 3")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-9])
    assert main(["compare", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


KERNELS = """
import ctypes, os, sys, time

def chatty(x):
    print("from Python")
    ctypes.CDLL(None).printf(b"from C")
    return x.exp()

def leaves(x):
    sys.exit(0)

def crashes(x):
    ctypes.string_at(0)

def waits(x):
    os.mkdir(f"kernel-{os.getpid()}")
    time.sleep(600)
"""


def test_a_kernel_that_exits_or_crashes_costs_its_row_and_one_that_prints_nothing(capfd, tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    own = [f"-b{name}=k.py:{name}" for name in ("chatty", "leaves", "crashes")]
    _, rows = report(capfd, "exp", *own, "--out", "run.parquet", "--check", status=1)
    failed = {label: (r["verdict"], r["reason"]) for label, r in rows.items() if not r["ok"]}
    assert failed == {
        "leaves": ("error", "SystemExit: 0"),
        "crashes": ("error", "the process crashed with SIGSEGV"),
    }
    assert rows["chatty"]["count"] == 1024
    assert accuracy.load("run.parquet")["crashes"].verdict == "error"


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_kernel_does_not_outlive_its_command(tmp_path, sent, status):
    (tmp_path / "k.py").write_text(KERNELS)
    code = (  # A shell's background job inherits an ignored SIGINT.
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from accuracy.cli import main; sys.exit(main(['compare', 'exp', '-b', 'k=k.py:waits']))"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as command:
        while not (mark := next(tmp_path.glob("kernel-*"), None)):
            assert command.poll() is None
            time.sleep(0.1)
        kernel = psutil.Process(int(mark.name.removeprefix("kernel-")))
        command.send_signal(sent)
    assert command.returncode == status
    survivors = psutil.wait_procs([kernel], timeout=5)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in survivors)
