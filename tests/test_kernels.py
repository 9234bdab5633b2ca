import threading

import pytest

from accuracy import kernels
from accuracy.internals import threads


@pytest.fixture(params=["torch's threads", "a forked child's"], autouse=True)
def either_kind(request, monkeypatch):
    if "fork" in request.param:
        monkeypatch.setattr(threads, "_PROCESS", -1)


def test_each_task_runs_once_and_beside_the_others():
    meeting, met = threading.Barrier(3, timeout=60), []
    kernels.run_together([lambda: met.append(meeting.wait())] * 3)
    assert sorted(met) == [0, 1, 2]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_what_a_task_raises_reaches_the_caller(kind):
    def fail():
        raise kind

    with pytest.raises(kind):
        kernels.run_together([int, fail])
