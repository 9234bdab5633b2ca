"""A log passes only if it shows tests that ran to their end, and none that failed."""

import subprocess
import sys

import pytest

from accuracy.logs import parse_log, read_log

START = "===== test session starts =====\ncollected 2 items\n\n"
PYTEST = f"{START}test_a.py ..   [100%]\n\n===== 2 passed, 1 warning in 61.01s (0:01:01) =====\n"
UNITTEST = "test_a (m.T.test_a) ... ok\n\n-----\nRan 2 tests in 0.1s\n\nOK (skipped=1)\n"
GTEST = (
    "[==========] Running 1 test from 1 test suite.\n[ RUN      ] A.b\n[       OK ] A.b (0 ms)\n"
    "[==========] 1 test from 1 test suite ran. (0 ms total)\n[  PASSED  ] 1 test.\n"
)
JUNIT = '<testsuites><testsuite><testcase name="test_a">{}</testcase></testsuite></testsuites>'
GOOD = [PYTEST, UNITTEST, GTEST, "..  [100%]\n2 passed in 0.01s\n"]


@pytest.mark.parametrize("prefix", ["", "2026-03-02T09:14:55.1234567Z ", "\x1b[32m", "[rank0]: "])
@pytest.mark.parametrize("log", GOOD)
def test_a_whole_run_passes_and_no_part_of_it_does(log, prefix):
    lines = [prefix + line for line in log.splitlines(keepends=True)]
    assert parse_log("".join(lines)).objections() == []
    assert parse_log("".join(lines * 2)).ok
    for end in range(1, len(lines)):
        assert not parse_log("".join(lines[:end])).ok
        assert not parse_log("".join(lines + lines[:end])).ok


@pytest.mark.parametrize(
    "log",
    [
        "",
        "Building wheels ... ok\nOK\n",
        f"{START}===== no tests ran in 0.01s =====",
        f"{START}===== 2 skipped in 0.01s =====",
        f"{START}===== 1 passed, 1 error in 0.01s =====",
        f"{START}!!!!! KeyboardInterrupt !!!!!\n===== 1 passed in 0.01s =====",
        f"{START}Fatal Python error: Segmentation fault\n{PYTEST}",
        f"{PYTEST}{START}===== 1 failed in 0.01s =====\n{PYTEST}",
        f"..  [ 40%]\nKilled\n{PYTEST}",
        f".F  [100%]\n{GOOD[-1]}",
        f"FAILED test_b.py::test_b - ValueError\n{PYTEST}",
        f"ERROR test_b.py - ImportError\n{PYTEST}",
        f"test_b (m.T.test_b) ... FAIL\n{UNITTEST}",
        f"{UNITTEST}ERROR: test_b (m.T.test_b)\n",
        "Ran 0 tests in 0.0s\n\nOK",
        "Ran 2 tests in 0.0s\n\nOK (skipped=2)",
        "Ran 2 tests in 0.0s\n\nFAILED (unexpected successes=1)",
        f"{GTEST}[  FAILED  ] 1 test, listed below:",
        "<testsuites></testsuites>",
        JUNIT.format("<skipped/>"),
        JUNIT.format('<error message="ImportError"/>'),
        JUNIT.format("")[:-9],
        JUNIT.format("").replace("<testsuite>", '<testsuite errors="1">'),
    ],
)
def test_a_log_without_a_numerical_failure_can_still_fail(log):
    failures = parse_log(log)
    assert (len(failures), failures.ok) == (0, False)


def test_other_tools_around_a_run_do_not_spoil_it():
    noise = "[ 50%] Building CXX object a.o\nERROR: pip's resolver (old) is slow\n"
    assert parse_log(f"{noise}+ pytest test_a.py::test_a\n{PYTEST}{noise}").objections() == []


@pytest.mark.parametrize("options", [["-q"], ["-v", "-rA", "--color=yes"]])
def test_pytests_own_output_passes_beside_files_that_are_no_logs(tmp_path, options):
    (tmp_path / "test_a.py").write_text("def test_a():\n    assert 1 + 1 == 2\n")
    (logs := tmp_path / "logs").mkdir()
    command = [sys.executable, "-m", "pytest", "--junitxml=logs/run.xml", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    (logs / "run.log").write_bytes(done.stdout)
    (logs / "setup.txt").write_text("Installing collected packages")
    for path in (logs, logs / "run.log", logs / "run.xml"):
        assert read_log(path).objections() == []
