import csv
import io
import json
import math
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa
import pytest
import torch

import accuracy
from accuracy.cli import main
from accuracy.errors import AccuracyError
from accuracy.studies.export import Check, csv_text, json_text, junit_text
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import SCHEMA, Place, rows_of


def survey_of(*results, planned=None, torch_version="2.13"):
    """A survey of exp on eager, from (verdict, max_ulp) or (verdict, max_ulp, arguments)."""
    rows = []
    for index, (verdict, max_ulp, *arguments) in enumerate(results):
        place = Place("exp", "float16", "sample", index, arguments="".join(arguments))
        rows += rows_of(place, {"eager": {"verdict": verdict, "max_ulp": max_ulp}}, {})
    selection = {"device": "cpu", "max_samples": None, "oracle": "auto", "casts": "ignore"}
    table, environment = pa.Table.from_pylist(rows, SCHEMA), {"versions": {"torch": torch_version}}
    return Survey(table, environment, selection, planned or len(rows))


@pytest.mark.parametrize(
    ("before", "after", "change", "passes"),
    [
        (("accurate", 0.5), ("within_budget", 40.0), None, True),
        (("inaccurate", 100.0), ("inaccurate", 130.0), None, True),
        (("wrong", math.inf), ("wrong", math.inf), None, True),
        (("error", None), ("error", None), None, True),
        (("undecided", None), ("undecided", None), None, True),
        (("accurate", 0.5), ("inaccurate", 0.9), "regression", False),
        (("accurate", 0.5), ("error", None), "regression", False),
        (("inaccurate", 100.0), ("inaccurate", 900.0), "regression", False),
        (("inaccurate", 100.0), ("wrong", math.inf), "regression", False),
        (("inaccurate", 100.0), ("error", None), "regression", False),
        (("wrong", math.inf), ("inaccurate", 9.0), "improved", True),
        (("inaccurate", 900.0), ("inaccurate", 100.0), "improved", True),
        (("wrong", math.inf), ("accurate", 0.5), "fix", True),
        (("wrong", math.inf), ("skipped", None), "skipped", False),
        (("accurate", 0.5), ("skipped", None), "skipped", False),
        (("accurate", 0.5), ("undecided", None), "undecided", False),
        (("accurate", 0.5), None, "vanished", False),
        (("skipped", None), None, None, True),
        (("skipped", None), ("wrong", 1e9), "new_failure", False),
        (None, ("wrong", 1e9), "new_failure", False),
        (None, ("accurate", 0.5), "new", True),
    ],
)
def test_each_pair_of_results_is_named_and_gated(before, after, change, passes):
    found = accuracy.diff(*(survey_of(*filter(None, [run])) for run in (before, after)))
    assert list(found.to_frame().change) == ([change] if change else [])
    assert found.ok == passes


def test_a_sample_is_followed_when_its_index_drifts():
    before = survey_of(("accurate", 0.5, "[3]"), ("wrong", 1e9, "[4]"))
    after = survey_of(
        ("accurate", 0.5, "[9]"), ("accurate", 0.5, "[3]"), ("wrong", 1e9, "[4]"), torch_version="3"
    )
    found = accuracy.diff(before, after)
    assert [(change.change, change.case) for change in found] == [("new", "sample 0")]
    assert found.notes == ("versions.torch was '2.13' and is '3'",)


def test_an_unfinished_run_never_passes():
    unfinished = survey_of(("accurate", 0.5), planned=2)
    assert not accuracy.diff(unfinished, unfinished).ok


def scaled(*factors, pack=tuple):
    """exp and sin on a kernel that multiplies each by its factor, or raises without factors."""

    def kernel(x):
        return pack([x.exp() * factors[0], x.sin() * factors[1]])

    x = torch.linspace(0.5, 2, 40)
    return accuracy.compare(lambda x: pack([x.exp(), x.sin()]), x, backends={"k": kernel})


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        ((1.01, 1), (1.01, 1), []),
        ((1.01, 1), (1.01, 1.005), [("regression", "output [1]")]),
        ((1.01, 1.0001), (1.01, 1.001), [("regression", "output [1]")]),
        ((1.01, 1), (1, 1.001), [("regression", "output [1]"), ("fix", "output [0]")]),
        ((1.01, 1), (), [("regression", "comparison")]),
        ((), (1, 1), [("fix", "comparison")]),
    ],
)
def test_a_failing_output_hides_no_change_in_another(tmp_path, before, after, changes):
    runs, paths = (scaled(*before), scaled(*after)), (tmp_path / "old", tmp_path / "new")
    for run, path in zip(runs, paths, strict=True):
        accuracy.save(run, path)
    for found in (accuracy.diff(*runs), accuracy.diff(*paths)):
        assert [(change.change, change.case) for change in found] == changes
        assert found.ok == all(name == "fix" for name, _ in changes)


def test_a_known_failure_can_name_one_output(tmp_path):
    def named(outputs):
        return dict(zip(("exp", "sin"), outputs, strict=True))

    (known := tmp_path / "known.toml").write_text("""[[known]]\ncase = "output ['exp']"\n""")
    good, one, both = (scaled(*each, pack=named) for each in ((1, 1), (1.01, 1), (1.01, 1.005)))
    assert accuracy.diff(good, one, known=known).ok
    assert not accuracy.diff(good, both, known=known).ok


def test_sweeps_are_diffed_by_their_figures():
    def swept(kernel, high=2.0):
        return accuracy.sweep(torch.exp, torch.float16, {"mine": kernel}, low=1.0, high=high)

    good, coarse = swept(torch.exp), swept(lambda x: x.bfloat16().exp().half())
    assert [change.backend for change in accuracy.diff(good, coarse).regressions] == ["mine"]
    assert not accuracy.diff(good, swept(lambda x: x.double().exp().half())).changes
    chopped = swept(lambda x: (x.float().exp().view(torch.int32) & -(2**13)).view(torch.float32))
    assert chopped["mine"].max_ulp < 1
    assert accuracy.diff(good, chopped).regressions
    with pytest.raises(AccuracyError, match="other inputs"):
        accuracy.diff(good, swept(torch.exp, high=3.0))
    with pytest.raises(AccuracyError, match="two of one kind"):
        accuracy.diff(good, survey_of())


@pytest.mark.parametrize(
    ("entry", "passes"),
    [
        ('op = "ex*"\ndtype = ["fp16", "bf16"]\nreason = "tail"', True),
        ('op = "exp"\nmax_ulp = 50', True),
        ('op = "exp"\nmax_ulp = 5', False),
        ('op = "exp"\nverdict = "error"', False),
        ('op = "log"', False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_known_failure_passes_only_as_far_as_it_is_described(tmp_path, entry, passes, encoding):
    (tmp_path / "known.toml").write_text(f"[[known]]\n{entry}\n", encoding, newline="\r\n")
    runs = survey_of(("accurate", 0.5)), survey_of(("inaccurate", 20.0))
    found = accuracy.diff(*runs, known=tmp_path / "known.toml")
    assert (found.ok, len(found.regressions)) == (passes, 1)
    assert any("no failure fits" in note for note in found.notes) != passes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[known]]\nopp = "exp"', "entry 1: 'opp' is not a key; did you mean 'op'"),
        ('[[known]]\nreason = "all"', "every failure"),
        ('[[known]]\nop = "exp"\nverdict = "bad"', "not a verdict"),
        ('[[known]]\nop = "exp"\nmax_ulp = "5"', "must be a number"),
        ('[[failure]]\nop = "exp"', "stray 'failure'"),
        ("[[known]]\nop = exp", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_in_the_known_failures_is_named(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(AccuracyError, match=message):
        accuracy.diff(survey_of(), survey_of(), known=tmp_path / "known.toml")


def test_the_command_gates_and_exports(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accuracy.save(survey_of(("accurate", 0.5)), "old")
    accuracy.save(survey_of(("wrong", math.inf)), "new")
    assert main(["diff", "old", "new", "--json", "--csv", "d.csv", "--junit", "d.xml"]) == 0
    assert json.loads(capsys.readouterr().out)["changes"][0]["max_ulp_after"] == "inf"
    assert list(pd.read_csv("d.csv").change) == ["regression"]
    assert ElementTree.parse("d.xml").getroot()[0].get("failures") == "1"
    assert main(["diff", "old", "new", "--check"]) == 1
    assert main(["diff", "new", "old", "--check"]) == 0
    assert main(["diff", "old", "missing"]) == 2
    assert main(["diff", "old", "new", "--csv", "new"]) == 2
    assert len(accuracy.load("new")) == 1


def test_formulas_stay_text_and_numbers_stay_numbers():
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    frame = pd.DataFrame({"=name": [*texts, 'a,"b"\nc'], "bias": -0.5})
    header, *rows = csv.reader(io.StringIO(csv_text(frame), newline=""))
    assert header == ["'=name", "bias"]
    assert rows == [[text, "-0.5"] for text in (*(f"'{t}" for t in texts), 'a,"b"\nc')]


def test_json_and_xml_stay_valid_whatever_they_hold():
    rows = json.loads(json_text(pd.DataFrame({"ulp": [math.inf, math.nan, 0.5]})))
    assert rows == [{"ulp": "inf"}, {"ulp": None}, {"ulp": 0.5}]
    text = junit_text("suite", [Check("<a>", '"&', "error", "\x1b[31m\x00")])
    case = ElementTree.fromstring(text).find(".//testcase")
    assert (case.get("classname"), case[0].get("message")) == ("<a>", r"\x1b[31m\x00")
