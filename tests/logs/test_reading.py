"""A log gives the same failures however it was decorated, encoded or packed."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy import AccuracyError, parse_log, read_log
from accuracy.logs import containers, lines, merging, reading

DECORATIONS = [
    "2026-03-02T09:14:55.1204480Z {}",
    "linux / test (3.11)\tRun tests\t2026-03-02T09:14:55.1204480Z {}",
    "[2026-03-02 09:14:55,120] {}",
    "09:14:55 {}",
    "\x1b[1m\x1b[31m{}\x1b[0m",
    "> {}",
    "| {} | |",
    "[rank3]: {}",
    "#12 34.5 {}",
    "{}  \r",
    "[  412s] {}",
    "Jun 14 08:01:59 {}",
    "6/14/2026 8:01:59 AM {}",
    "python3.12-kernels> {}",
    "2026-03-02T09:14:55.120448Z 01O {}",
    "\x1b_bk;t=1772442895120\x07{}",
    "E0302 09:14:55.120000 77 runner.py:12] {}",
]


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(data):
    buffer, entry = io.BytesIO(), tarfile.TarInfo("job.txt")
    entry.size = len(data)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "stray bytes": lambda text: text.encode().replace(b"\n", b"\xff\x00\n"),
    "gz": lambda text: gzip.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "tar.gz": lambda text: tarred(text.encode()),
    "GitHub's zip": lambda text: zipped({"0_job.txt": text, "job/4_Run tests.txt": text}),
    "zip in a tar": lambda text: tarred(zipped({"job/": "", "a.gz": gzip.compress(text.encode())})),
    "zip in a zip": lambda text: zipped({"a.zip": zipped({"a.txt": text}), "b.png": b"\x89PNG"}),
}


@pytest.mark.parametrize("decoration", DECORATIONS)
def test_what_is_put_round_each_line_changes_nothing(sample_log, records, decoration):
    text = "\n".join(map(decoration.format, sample_log.splitlines()))
    assert records(parse_log(text)) == records(parse_log(sample_log))


@pytest.mark.parametrize(
    "form", ["{n}: {}", "{n}:{}", "{n}-{}", "{n:6}\t{}", "> {n}: {}", "ci/job.log:{n}:{}", "12: {}"]
)
def test_line_numbers_change_nothing(sample_log, records, form):
    text = "\n".join(form.format(line, n=n) for n, line in enumerate(sample_log.splitlines(), 1))
    assert records(parse_log(text)) == records(parse_log(sample_log))


@pytest.mark.parametrize("piece", [997, 2**18])
@pytest.mark.parametrize(
    "hold",
    [
        json.dumps,
        lambda text: json.dumps({"id": 7, "log": text.replace("\n", "\r\n"), "state": "failed"}),
        lambda text: json.dumps([{"log": f"\x1b[31m{text}"}], indent=4),
    ],
)
def test_a_log_in_a_json_string_reads_like_the_log(monkeypatch, sample_log, hold, piece):
    plain = [failure.to_dict() for failure in parse_log(sample_log)]
    monkeypatch.setattr(reading, "_PIECE", piece)
    assert [failure.to_dict() for failure in parse_log(hold(sample_log))] == plain


def test_a_name_in_one_json_field_is_not_given_to_the_next_record():
    rows = [
        {"error": f"AssertionError:\nMax absolute difference: {n}", "id": f"t.py::test_{n}"}
        for n in (1, 2)
    ]
    assert [(f.test, f.max_abs) for f in parse_log(json.dumps(rows))] == [(None, 1), (None, 2)]


@pytest.mark.parametrize("form", SAVED)
def test_how_the_file_is_saved_changes_nothing(tmp_path, sample_log, records, form):
    (tmp_path / "log").write_bytes(SAVED[form](sample_log))
    failures, plain = read_log(tmp_path / "log"), parse_log(sample_log)
    assert records(failures) == records(plain)
    assert [f.line for f in failures] == [f.line for f in plain]


def test_a_folder_is_read_with_its_subfolders(tmp_path, sample_log):
    (tmp_path / "shard").mkdir()
    (tmp_path / "shard" / "a.log").write_text(sample_log)
    (tmp_path / "b.log").write_text("RMSE (res-fp64): 0.25, (ref-fp64): 0.001")
    sources = [failure.source for failure in read_log(tmp_path)]
    assert sources == [str(tmp_path / "b.log"), *[str(tmp_path / "shard" / "a.log")] * 8]


def test_standard_input_is_read_without_loading_torch(sample_log):
    code = "import accuracy, sys; print(len(accuracy.read_log('-')), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], input=SAVED["gz"](sample_log))
    assert printed.split() == [b"8", b"False"]


@pytest.mark.parametrize("form", ["PowerShell", "GitHub's zip", "tar.gz"])
def test_a_stream_in_the_place_of_standard_input_is_read(monkeypatch, sample_log, records, form):
    plain = records(parse_log(sample_log))
    for stream in (io.TextIOWrapper(io.BytesIO(SAVED[form](sample_log))), io.StringIO(sample_log)):
        monkeypatch.setattr(sys, "stdin", stream)
        assert records(read_log("-")) == plain


def test_a_download_that_broke_off_is_read_as_far_as_it_goes(tmp_path, sample_log):
    packed = gzip.compress((sample_log + "".join(map(str, range(50_000)))).encode())
    (tmp_path / "log.gz").write_bytes(packed[:-5000])
    failures = read_log(tmp_path / "log.gz")
    assert len(failures) == 8
    assert "read only in part" in failures.notes[0]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read"),
        (b"\x89PNG\r\n", "an image"),
        (b"PK\x03\x04 broken", "cannot unpack"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><testsuite>&b;</testsuite>', "declares XML entities"),
    ],
)
def test_what_is_no_log_is_refused(tmp_path, content, complaint):
    if content:
        (tmp_path / "log").write_bytes(content)
    with pytest.raises(AccuracyError, match=complaint):
        read_log(tmp_path / "log")


def test_text_and_paths_are_not_confused(tmp_path):
    with pytest.raises(AccuracyError, match="use parse_log"):
        read_log("two\nlines")
    with pytest.raises(AccuracyError, match="use read_log"):
        parse_log(tmp_path)


@pytest.mark.parametrize(
    "pack",
    [
        *(gzip.compress, bz2.compress, lzma.compress, tarred),
        lambda data: zipped({"a.txt": data}),
        lambda data: zipped({f"{n}.gz": gzip.compress(data[n::4]) for n in range(4)}),
        lambda data: zipped({f"{n}.gz": gzip.compress(data[n::4])[:-9] for n in range(4)}),
    ],
)
def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(containers, "MAX_UNPACKED", 2**20)
    (tmp_path / "log").write_bytes(pack(b"\n" * 2**21))
    with pytest.raises(AccuracyError, match="unpacks to over"):
        read_log(tmp_path / "log")


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 2**20)
    with pytest.raises(AccuracyError, match=r"line 3 .* the limit"):
        parse_log("\n\n" + "x" * 2**21)


def test_more_failures_than_the_limit_are_refused(monkeypatch, sample_log):
    monkeypatch.setattr(merging, "MAX_FAILURES", 5)
    with pytest.raises(AccuracyError, match="read a part"):
        parse_log(sample_log)


def test_a_long_line_is_streamed_and_none_of_its_messages_is_lost(tmp_path):
    figures = [f"{'0.5, ' * 20_011} RMSE (res-fp64): {n}.5, (ref-fp64): 0.1 " for n in range(120)]
    (tmp_path / "log").write_text("".join(figures))
    tracemalloc.start()
    try:
        failures = read_log(tmp_path / "log")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [failure.ref_distance for failure in failures] == [n + 0.5 for n in range(120)]
    assert peak < (tmp_path / "log").stat().st_size / 2


@settings(max_examples=40)
@given(st.lists(st.sampled_from(DECORATIONS[:5]), min_size=1, max_size=5), st.randoms())
def test_lines_decorated_at_random_give_the_same_failures(sample_log, records, choices, rng):
    text = "\n".join(rng.choice(choices).format(line) for line in sample_log.splitlines())
    assert records(parse_log(text)) == records(parse_log(sample_log))


SPLICES = st.tuples(st.integers(0, 10_000), st.integers(0, 400), st.text(max_size=12))


@settings(max_examples=150)
@given(st.lists(SPLICES, max_size=12))
def test_a_mangled_log_never_raises_and_its_report_stays_printable(sample_log, splices):
    text = sample_log
    for start, length, insertion in splices:
        text = text[:start] + insertion + text[start + length :]
    failures = parse_log(text)
    assert len(failures) >= 8 - 3 * len(splices)
    assert not any(char < " " for char in repr(failures).replace("\n", ""))


@pytest.mark.parametrize("form", ["gz", "bz2", "xz", "tar.gz", "GitHub's zip"])
@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:99] + x[120:]])
def test_a_damaged_archive_beside_a_passing_log_is_named_and_fails(
    tmp_path, sample_log, form, damage
):
    (tmp_path / "good.log").write_text("=== 3 passed in 0.1s ===\n")
    assert read_log(tmp_path).ok
    (tmp_path / "broken").write_bytes(damage(SAVED[form](sample_log)))
    failures = read_log(tmp_path)
    assert not failures.ok
    assert any("broken" in note for note in failures.notes)


@settings(max_examples=60)
@given(st.sampled_from(["BOM", "CR"]), st.integers(4, 600), st.binary(min_size=1, max_size=8))
def test_noise_before_the_failures_costs_none(tmp_path, sample_log, records, form, start, noise):
    data = SAVED[form]("collecting ...\n" * 50 + sample_log)
    (tmp_path / "log").write_bytes(data[:start] + noise + data[start:])
    assert records(read_log(tmp_path / "log")) == records(parse_log(sample_log))
