"""Verdicts and statuses are enums that a program written for strings cannot tell from strings."""

import json

import torch

import accuracy
from accuracy import Status, Verdict

X = torch.linspace(1, 2, 8)


def test_they_equal_their_strings_and_show_as_them():
    measured = accuracy.compare(torch.exp, X, backends={"off": torch.expm1})["off"]
    assert measured.verdict is Verdict.INACCURATE
    assert measured.precise.status is Status.BOUNDED
    both = [measured.verdict, measured.precise.status]
    assert both == ["inaccurate", "bounded"]
    assert repr(both) == "['inaccurate', 'bounded']"
    assert json.dumps(both) == '["inaccurate", "bounded"]'
    assert f"{measured.verdict:>12}" == "  inaccurate"


def test_they_come_back_from_a_file_as_enums(tmp_path):
    accuracy.save(accuracy.compare(torch.neg, X, backends=[]), tmp_path / "run.parquet")
    loaded = accuracy.load(tmp_path / "run.parquet")
    assert loaded["eager"].verdict is Verdict.ACCURATE
    assert loaded.precise.status is Status.BOUNDED


def test_tables_hold_plain_text_that_any_library_can_write():
    results = accuracy.compare(torch.neg, X), accuracy.stress(torch.neg, X)
    assert {type(x) for result in results for x in result.to_frame().verdict} == {str}
