"""Work that cannot fit is refused, and the work that can takes few copies."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import accuracy
from accuracy.backends.choosing import resolve
from accuracy.backends.running import run_backend
from accuracy.oracle import room
from accuracy.oracle.program import Program

COLUMN, ROW = torch.ones(10**6, 1), torch.ones(1, 10**6)


@pytest.mark.parametrize(
    "fn",
    [
        torch.mul,
        torch.mm,
        lambda x, y: x.repeat(1, 10**6),
        lambda x, y: torch.zeros(10**6, 10**6),
        lambda x, y: x.expand(-1, 10**6).contiguous(),
    ],
)
def test_a_result_of_terabytes_is_refused_with_its_need(fn):
    with pytest.raises(accuracy.AccuracyError, match=r"needs 1.12e\+04 GiB .* smaller inputs"):
        accuracy.compare(fn, COLUMN, ROW)


def test_a_view_takes_no_room():
    found = accuracy.precise(lambda x: x.expand(-1, 10**6)[:2, :2] * 3, COLUMN)
    assert found.value.tolist() == [[3, 3], [3, 3]]


def test_a_result_that_fits_only_once_is_refused(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda device: 2**25)
    with pytest.raises(room.NoRoom, match=r"2 more copies of the .* aten\.cumsum"):
        accuracy.precise(lambda x: x.expand(-1, 5).cumsum(1), COLUMN)


def test_running_out_of_memory_is_an_error_and_no_unknown_value(monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(room.NoRoom, match="fn ran out of memory"):
        accuracy.precise(exhausted, ROW)
    monkeypatch.setattr(Program, "replay", exhausted)
    with pytest.raises(room.NoRoom, match="replaying fn ran out of memory"):
        accuracy.precise(torch.exp, ROW)


@pytest.mark.parametrize("controller", ["", "memory"])
def test_a_containers_limit_counts(controller, tmp_path, monkeypatch):
    limit, use, cache = room._ACCOUNTS[controller]
    (tmp_path / "cgroup").write_text(f"0:{controller}:/job/task\n")
    for folder, most in (("job", "9000"), ("job/task", "max")):
        (group := tmp_path / controller / folder).mkdir(parents=True)
        (group / limit).write_text(most)
        (group / use).write_text("5000")
        (group / "memory.stat").write_text(f"anon 4000\n{cache} 1000\n")
    monkeypatch.setattr(room, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(room, "_GROUPS", tmp_path)
    assert room.free_memory("cpu") == 5000


def test_an_output_is_copied_only_if_the_kernel_still_holds_it():
    made, buffer = [], torch.zeros(3)

    def kernel(x):
        made.append(StorageWeakRef((fresh := x * 2).untyped_storage()))
        return fresh, buffer.copy_(x)

    fresh, reused = run_backend(resolve(kernel)["kernel"], kernel, [torch.ones(3)]).output
    buffer.zero_()
    assert StorageWeakRef(fresh.untyped_storage()) == made[0]
    assert reused.tolist() == [1, 1, 1]
