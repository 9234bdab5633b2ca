"""Real logs and samples of each format. They are other people's text, so they lie outside."""

import json
from pathlib import Path

import pytest

from accuracy import read_log

LOGS = Path(__file__).parents[3] / "shared" / "logs"
pytestmark = pytest.mark.skipif(not LOGS.is_dir(), reason="needs ../shared/logs")
EXPECTED = {
    str((listing.parent / name).relative_to(LOGS)): records
    for listing in sorted(LOGS.rglob("expected.json"))
    for name, records in json.loads(listing.read_text())["files"].items()
}


@pytest.mark.parametrize("name", EXPECTED)
def test_every_expected_record_is_found_and_no_other(name):
    failures = read_log(LOGS / name)
    assert len(failures) == len(EXPECTED[name])
    for failure, record in zip(failures, EXPECTED[name], strict=True):
        assert {key: str(getattr(failure, key)) for key in record} == {
            key: str(value) for key, value in record.items()
        }


def test_the_rocm_log_counts_more_failures_than_it_shows():
    failures = read_log(LOGS / "rocm-python-ref.txt")
    assert failures.reported == 39
    assert "39 failed tests" in repr(failures)
    assert {group.name for group in failures.by_pattern()} == {"garbage", "far_from_eager"}


def test_extremal_failures_are_grouped_by_operator():
    failures = read_log(LOGS / "nvfuser-extremal.txt")
    assert {group.name: len(group.failures) for group in failures.by_operator()} == {
        "nn.functional.binary_cross_entropy_with_logits": 4,
        "nn.functional.nll_loss": 4,
        "nn.functional.prelu": 3,
        "unique_consecutive": 3,
        "unique": 3,
        "nn.functional.conv_transpose3d": 2,
    }
    assert failures.notes == ()


def test_abs_in_float64_gets_the_float32_hint():
    [failure] = read_log(LOGS / "nvfuser-abs-float64.txt")
    assert failure.op == "abs"
    assert "through float32" in failure.hint
