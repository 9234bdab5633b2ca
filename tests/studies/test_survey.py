import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from xml.etree import ElementTree

import mpmath
import pandas as pd
import psutil
import pytest
import torch

import accuracy
from accuracy.errors import AccuracyError
from accuracy.inputs import opinfo
from accuracy.oracle.limits import current_limits
from accuracy.studies.survey.cases import Builder, Case, fingerprint, list_cases
from accuracy.studies.survey.file import claimed
from accuracy.studies.survey.rows import Place

OPS = ["exp", "sum", "matmul", "bernoulli", "linalg.det"]
SELECTION = {"ops": OPS, "dtypes": ["bfloat16"], "max_samples": 3}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey") / "run"
    return accuracy.survey(**SELECTION, out=folder, workers=2), folder


def test_every_selected_case_has_a_row_for_each_backend(stored):
    frame = stored[0].to_frame()
    assert not frame.duplicated(["op", "dtype", "case", "backend"]).any()
    assert list(frame.backend) == ["eager", "refs"] * (len(frame) // 2)
    rows = frame.groupby(["op", "backend"]).verdict.agg(list)
    assert rows["exp", "eager"] == ["accurate"] * 3
    assert rows["matmul", "refs"] == ["skipped"] * 3
    assert rows["linalg.det", "eager"] == ["skipped"]  # LAPACK has no bfloat16
    assert "undecided" in rows["bernoulli", "eager"]
    assert stored[0].complete
    assert not stored[0].ok


def test_a_rows_figures_are_those_that_mpmath_gives_for_its_case(stored):
    frame = stored[0].to_frame()
    row = frame[frame.op == "exp"].sort_values("count").iloc[-1]
    (x,) = accuracy.load(stored[1]).case(row).inputs
    pairs = zip(x.flatten().tolist(), x.exp().flatten().tolist(), strict=True)
    with mpmath.workprec(100):
        expected = float(sum(abs(y - mpmath.exp(v)) for v, y in pairs))
    assert expected > 0
    assert row.torch_distance == pytest.approx(expected, rel=1e-6)
    assert row.rule_assert_close


def test_a_stored_row_runs_again(stored):
    survey = accuracy.load(stored[1])
    frame = survey.to_frame()
    for row in frame[(frame.op == "sum") & (frame.backend == "refs")].itertuples():
        again = survey.rerun(row)
        assert (again["refs"].verdict, again.ref_distance) == (row.verdict, row.ref_distance)
    with pytest.raises(AccuracyError, match="no row"):
        survey.rerun(len(survey))


def test_the_file_holds_the_rows_and_the_environment(stored):
    result, folder = stored
    assert accuracy.load(folder) == result
    assert list(pd.read_parquet(folder).verdict) == list(result.to_frame().verdict)
    assert result.environment["versions"]["torch"] == torch.__version__
    assert result.environment["cpu_capability"] == torch.backends.cpu.get_cpu_capability()


@pytest.mark.parametrize("other", [{"dtypes": ["float32"]}, {"backends": ["decomp"]}])
def test_another_selection_is_refused_and_the_file_kept(stored, other):
    file = stored[1] / "survey.parquet"
    content = file.read_bytes()
    with pytest.raises(AccuracyError, match=f"another selection .{next(iter(other))} was"):
        accuracy.survey(**SELECTION | other, out=stored[1])
    assert file.read_bytes() == content


def test_two_surveys_cannot_share_a_file(stored):
    with claimed(stored[1]), pytest.raises(AccuracyError, match="another survey is writing"):
        accuracy.survey(**SELECTION, out=stored[1])


def test_a_separate_scheduler_with_two_workers_gives_the_rows_of_local_ones(stored, tmp_path):
    from distributed import Client

    dask, file = [sys.executable, "-m", "dask"], str(tmp_path / "scheduler.json")
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    worker = [*dask, "worker", *common, "--nthreads", "1", "--no-nanny"]
    commands = [[*dask, "scheduler", *common, "--port", "0"], worker, worker]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(scheduler_file=file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            assert accuracy.survey(**SELECTION, scheduler=client.scheduler.address) == stored[0]
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            assert not any(psutil.Process(each.pid).children() for each in processes)

            # One Dask worker is killed while it holds a case.
            victim, marker = processes[1].pid, tmp_path / "killed"

            def kill(x):
                if psutil.Process().parent().ppid() == victim:
                    marker.touch()
                    os.kill(victim, signal.SIGKILL)
                    time.sleep(600)
                return x.neg()

            cases = {f"n{n}": (torch.neg, torch.ones(n)) for n in range(1, 9)}
            result = accuracy.survey(cases=cases, backends={"kill": kill}, scheduler=client)
            assert marker.exists()
            assert list(result.to_frame().verdict) == ["accurate"] * 16
    finally:
        for process in processes:
            process.kill()
            process.wait()


def faulty(x):
    if len(x) == 2:
        ctypes.string_at(0)
    if len(x) == 3:
        time.sleep(1000)
    if len(x) == 4:
        raise ValueError(f"no kernel for {object()}")
    return x.half().exp().float() if len(x) > 4 else x.exp()


def exit_on_five(x):
    return os._exit(9) if len(x) == 5 else x.exp()


@pytest.fixture(scope="module")
def troubled():
    cases = [Case(f"={n}", torch.exp, [torch.linspace(0.1, 1, n)]) for n in (2, 3, 4, 50, 1)]
    cases.append(("own crash", exit_on_five, [torch.ones(5)]))
    cases.append(("raises", torch.dot, [torch.ones(2), torch.ones(3)]))
    backends = {"faulty": faulty, "refs": "refs"}
    return accuracy.survey(cases=cases, backends=backends, workers=1, timeout=4)


def test_a_crash_a_hang_and_an_exception_each_cost_one_row(troubled):
    frame = troubled.to_frame()
    errors = frame[frame.verdict == "error"].set_index(["op", "backend"]).reason
    assert "inconsistent tensor size" in errors.pop(("raises", "eager"))
    assert errors.to_dict() == {
        ("=2", "faulty"): "the process crashed with SIGSEGV",
        ("=3", "faulty"): "timed out after 4 s",
        ("=4", "faulty"): "ValueError: no kernel for <object object at 0x...>",
        ("own crash", "eager"): "the process exited with status 9",
    }
    assert frame[frame.op.str.startswith("=") & (frame.backend != "faulty")].ok.all()


def test_the_tables_count_and_rank_the_rows(troubled):
    counts = troubled.summary("backend").set_index("backend").loc["faulty"]
    assert counts[["accurate", "inaccurate", "skipped", "error"]].tolist() == [1, 1, 2, 3]
    assert troubled.worst(1).op.tolist() == ["=50"]
    assert troubled.rerun(troubled.worst(1).index[0])["faulty"].verdict == "inaccurate"
    rules = troubled.disagreements().set_index(["rule", "backend"]).misses
    # An error of 1e-3 is within ExecuTorch's atol of 0.1, and beyond that of assert_close.
    assert (rules["executorch", "faulty"], rules["assert_close", "faulty"]) == (1, 0)
    assert len(troubled.operators()) == 21


def test_exports_hold_every_row(troubled, tmp_path):
    troubled.to_csv(tmp_path / "rows.csv")
    assert pd.read_csv(tmp_path / "rows.csv").op[0] == "'=2"
    assert [row["verdict"] for row in json.loads(troubled.to_json())] == list(
        troubled.to_frame().verdict
    )
    suite = ElementTree.fromstring(troubled.to_junit())[0]
    totals = [suite.get(key) for key in ("tests", "failures", "errors", "skipped")]
    assert totals == ["21", "1", "5", "4"]


# It has no main guard, as many scripts have none.
DRIVER = """
import os, pathlib, sys, time, torch, accuracy

def kernel(x):
    import helper
    with open("calls", "a") as calls:
        print(len(x), file=calls)
    if len(x) == 20 and os.path.exists("block"):
        pathlib.Path("pid").write_text(str(os.getpid()))
        os.rename("pid", "blocked")
        time.sleep(1000)
    time.sleep(0.03)
    return helper.exp(x)

cases = {f"n{n}": (torch.exp, [torch.linspace(0, 1, n).bfloat16()]) for n in range(1, 31)}
torch.backends.mkldnn.enabled = len(sys.argv) < 4
accuracy.survey(cases=cases, backends={"kernel": kernel}, out=sys.argv[1], workers=int(sys.argv[2]))
"""


def test_a_run_whose_worker_and_driver_are_killed_resumes_to_the_undisturbed_result(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    (tmp_path / "helper.py").write_text("from torch import exp\n")
    command, blocked = [sys.executable, "driver.py"], tmp_path / "blocked"

    def blocked_process():
        deadline = time.monotonic() + 240
        while not blocked.exists():
            assert driver.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        process = psutil.Process(int(blocked.read_text()))
        blocked.unlink()
        return process

    (tmp_path / "block").touch()
    driver = subprocess.Popen([*command, "killed.parquet", "1"], cwd=tmp_path)
    try:
        blocked_process().kill()
        blocked_process()
        family = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.kill()
        driver.wait()
    survivors = psutil.wait_procs(family, timeout=10)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in survivors)
    partial = accuracy.load(tmp_path / "killed.parquet")
    assert 0 < len(partial) < partial.planned == 60
    assert "UNFINISHED" in repr(partial)
    assert not partial.ok

    for name in ("block", "calls"):
        (tmp_path / name).unlink()
    other = subprocess.run(
        [*command, "killed.parquet", "1", "other flags"], cwd=tmp_path, capture_output=True
    )
    assert b"another environment (flags.mkldnn.enabled was True and is False)" in other.stderr
    again = [*command, "killed.parquet", "1"]
    for source in (tmp_path / "helper.py", tmp_path / "driver.py"):
        text = source.read_text()
        source.write_text(f"{text}# changed\n")
        refused = subprocess.run(again, cwd=tmp_path, capture_output=True, text=True)
        assert f"{source.name} has changed" in refused.stderr
        source.write_text(text)
    said = subprocess.run(again, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert f"which has {len(partial)} of 60 rows" in said
    called = {f"n{n}" for n in (tmp_path / "calls").read_text().split()}
    assert called.isdisjoint(partial.to_frame().op)
    subprocess.run([*command, "whole.parquet", "2"], cwd=tmp_path, check=True)
    resumed = accuracy.load(tmp_path / "killed.parquet")
    assert resumed == accuracy.load(tmp_path / "whole.parquet")
    assert resumed.ok
    assert len(resumed) == 60


def test_a_finished_survey_is_measured_afresh(tmp_path):
    def kernel(x):  # no digest of its code shows the change
        return x.abs() * float((tmp_path / "factor").read_text())

    options = {"cases": {"abs": (torch.abs, [torch.ones(3)])}, "backends": {"k": kernel}}
    for factor, distance in (("1", 0), ("0", 3)):
        (tmp_path / "factor").write_text(factor)
        result = accuracy.survey(**options, out=tmp_path / "run", workers=1)
        assert list(result.to_frame().distance) == [0, distance]
        assert accuracy.load(tmp_path / "run") == result


def test_a_limit_on_memory_reaches_the_workers_and_stops_no_resume(tmp_path, capsys):
    def kernel(x):
        return x * (current_limits().memory or 0)

    cases = {name: (torch.zeros_like, [torch.ones(1)]) for name in "ab"}
    options = {"cases": cases, "backends": {"k": kernel}, "out": tmp_path, "workers": 1}
    first = accuracy.survey(**options)
    assert set(first.selection["limits"]) == {"precision", "effort"}
    accuracy.save(replace(first, _table=first._table[:2]), tmp_path)
    with accuracy.limits(memory=2**30):
        assert list(accuracy.survey(**options).to_frame().distance) == [0, 0, 0, 2**30]
    assert "Resuming" in capsys.readouterr().err


def test_a_fingerprint_follows_the_globals_of_a_notebook():
    cell = "def inner(x):\n    return x * SCALE\ndef kernel(x):\n    return inner(x)"
    scopes = [{"SCALE": scale} for scale in (1, 1, 0)]
    for scope in scopes:
        exec(cell, scope)
    first, same, other = (fingerprint(scope["kernel"]) for scope in scopes)
    assert first == same != other


def test_cases_are_built_alike_in_any_order():
    places = list_cases(Place("add", "float32", "reference"), "cpu", 7, 6)
    samples = list(opinfo.samples("add", "float32", reference=True, seed=7))
    builder = Builder("cpu", 7)
    assert len(places) == 6
    for place in (*places, places[-1], *reversed(places)):
        built, expected = builder.build(place).inputs, samples[place.sample_index].inputs
        torch.testing.assert_close(built, expected, rtol=0, atol=0, equal_nan=True)


def test_extreme_cases_fill_a_sample_with_special_values():
    places = {p.variant: p for p in list_cases(Place("sum", "float16", "extreme"), "cpu", 0, None)}
    x = Builder("cpu", 0).build(places["largest"]).inputs[0]
    assert x.numel() > 1
    assert (x == 65504).all()


def test_a_fingerprint_follows_code_and_data():
    def scaled(factor):
        return lambda x: x * factor

    alike = [scaled(2), scaled(torch.ones(2)), torch.exp, torch.nn.Linear(2, 2)]
    others = [scaled(3), scaled(torch.zeros(2)), torch.log, torch.nn.Linear(2, 2), lambda x: x + 2]
    assert len(set(map(fingerprint, alike + others))) == 9
    assert fingerprint(scaled(torch.ones(2))) == fingerprint(alike[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": []}, "nothing is selected"),
        ({"ops": [torch.exp]}, "functions go in cases"),
        ({"dtypes": ["float17"]}, "not a dtype"),
        ({"backends": ["eagre"]}, "unknown backend"),
        ({"backends": {"done": torch.ones(1)}}, "finished output"),
        ({"device": "gpu"}, "not a device"),
        ({"max_samples": 0}, "max_samples"),
        ({"cases": [torch.exp]}, "not a case"),
        ({"cases": [("a", torch.exp, [torch.ones(1)])] * 2}, "rename one"),
        ({"scheduler": "nonsense://"}, "no Dask scheduler"),
    ],
)
def test_a_mistake_is_refused_before_any_work(options, message):
    with pytest.raises(AccuracyError, match=message):
        accuracy.survey(**options)


def test_a_case_may_ask_for_its_gradients():
    x, half_a_gradient = (torch.arange(1.0, 5.0),), {"mine": lambda x: x * x.detach()}
    cases = [accuracy.Case(str(grad), torch.square, x, grad=grad) for grad in (False, True)]
    result = accuracy.survey(cases=cases, backends=half_a_gradient, workers=1)
    assert list(result.to_frame().ok) == [True, True, True, False]
    assert not result.rerun(3)["mine"].ok
