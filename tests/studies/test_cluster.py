import ctypes
import os
import random
import signal
import socket
import time

import psutil
import pytest

from accuracy.errors import AccuracyError
from accuracy.studies.cluster import Cluster, Lost


def misbehave(how):
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    if how == "hang":
        ctypes.PyDLL(None).sleep(1000)  # keeps the interpreter lock
    if how == "memory":
        hoard = b"x" * 2**29
        time.sleep(1000)
        return hoard
    return how


@pytest.fixture  # not shared: a running cluster draws from `random`, which one test watches
def cluster():
    with Cluster(workers=2, inherit=False, timeout=5, memory_limit="300MiB") as started:
        yield started


def test_a_crash_a_hang_and_a_memory_hog_each_cost_their_own_item(cluster):
    items = ["a", "segfault", "b", "hang", "exit", "memory", "c"]
    found = {items[index]: outcome for index, outcome in cluster.map(misbehave, items)}
    assert [found[name] for name in "abc"] == list("abc")
    assert found["segfault"] == Lost("the process crashed with SIGSEGV")
    assert found["exit"] == Lost("the process exited with status 3")
    assert found["hang"].reason == "timed out after 5 s"
    assert "out of memory" in found["memory"].reason


@pytest.mark.parametrize("victim", [os.getpid, os.getppid])
def test_a_process_killed_from_outside_costs_nothing(cluster, tmp_path, victim):
    def die_once(item):
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(victim(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    assert dict(cluster.map(die_once, "abc")) == dict(enumerate("abc"))


def test_an_exception_reaches_the_caller(cluster):
    with pytest.raises(ZeroDivisionError):
        list(cluster.map(lambda x: 1 / x, [0]))


def test_work_that_cannot_be_pickled_is_refused(cluster):
    with socket.socket() as held, pytest.raises(AccuracyError, match="cannot be sent"):
        list(cluster.map(lambda x: held, [0]))


def listening():
    sockets = psutil.Process().net_connections()
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_local_cluster_listens_on_no_port_and_leaves_nothing_behind():
    ports, state = listening(), random.getstate()
    with Cluster(workers=2, inherit=False) as cluster:
        ((_, runner),) = cluster.map(lambda _: os.getpid(), [0])
        assert listening() == ports
    assert listening() == ports
    assert not psutil.pid_exists(runner)
    assert random.getstate() == state


def test_leaving_early_ends_the_calls_in_progress():
    with Cluster(workers=2, inherit=False) as cluster:
        before = set(psutil.Process().children(recursive=True))
        assert next(cluster.map(misbehave, ["a", "hang", "hang", "hang"]))[1] == "a"
        started = set(psutil.Process().children(recursive=True)) - before
    assert started
    assert not psutil.wait_procs(started, timeout=20)[1]


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"timeout": -1}, {"memory_limit": "lots"}, {"workers": 1, "scheduler": "x"}],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(AccuracyError, match=next(iter(options))):
        Cluster(**options)
