"""A child process answers, or says how it ended, and leaves nothing running."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from accuracy.child import Child, Ended

SERVER = """
import os, signal, subprocess, sys, time
from accuracy.child import requests

def sleeper(**options):
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], **options).pid

def main(pipe):
    for source in requests(pipe):
        pipe.send(eval(source))
"""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    (tmp_path / "child_server.py").write_text(SERVER)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def child():
    with closing(Child("child_server:main", "the helper")) as started:
        yield started


def have_ended(pids):
    """An orphan stays a zombie in a container that has no init process."""

    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, pids))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sys.exit('no device')", "exited with status 1; it last wrote: no device"),
        ("os._exit(0)", "exited with status 0"),
        ("signal.raise_signal(signal.SIGKILL)", "was killed, perhaps for lack of memory"),
        ("signal.raise_signal(signal.SIGUSR1)", "crashed with SIGUSR1"),
        ("os._exit(3) if os.fork() else time.sleep(600)", "exited with status 3"),
    ],
)
def test_it_says_how_it_ended(child, source, message):
    assert child.ask("print('of an earlier request', flush=True) or 6 * 7") == 42
    with pytest.raises(Ended) as caught:
        child.ask(source)
    assert str(caught.value) == f"the helper {message}"
    assert not child.is_usable()


def test_a_timeout_ends_it_with_all_that_it_started(child):
    started = child.ask("[os.getpid(), sleeper(), sleeper(start_new_session=True)]")
    with pytest.raises(Ended, match=r"timed out after 0\.2 s"):
        child.ask("time.sleep(600)", timeout=0.2)
    assert have_ended(started)


def test_what_it_started_ends_after_a_crash_and_without_psutil(child, monkeypatch):
    started = [child.ask("sleeper()")]
    with pytest.raises(Ended):
        child.ask("os._exit(1)")
    with monkeypatch.context() as patch, closing(Child("child_server:main")) as other:
        patch.setitem(sys.modules, "psutil", None)
        started += other.ask("[os.getpid(), sleeper()]")
    assert have_ended(started)


def test_a_busy_child_does_not_outlive_a_parent_that_is_killed():
    code = (
        "from accuracy.child import Child; child = Child('child_server:main');"
        "started = child.ask('[os.getpid(), sleeper()]'); child.send('time.sleep(600)');"
        "print(*started, flush=True); child.receive()"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, env=environment) as parent:
        started = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert len(started) == 2
    assert have_ended(started)


def test_a_daemonic_process_may_have_one_as_a_dask_worker_does(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(AssertionError, match="daemonic"):
        multiprocessing.Process().start()
    with closing(Child("child_server:main")) as child:
        assert child.ask("os.getppid()") == os.getpid()
