import csv
import io
import json
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.cli import main
from accuracy.errors import AccuracyError
from accuracy.studies.export import JUnitCase, csv_text, json_text, junit_text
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
        (("accurate", 0.01), ("within_budget", 1.2), None, True),
        (("accurate", 0.5), ("within_budget", 40.0), "grew", True),
        (None, ("undecided", None), "undecided", False),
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
    steady = ("accurate", 0.5, "[1]")
    found = accuracy.diff(*(survey_of(steady, *filter(None, [run])) for run in (before, after)))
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
    assert [(c.backend, c.case) for c in accuracy.diff(good, coarse)] == [
        ("mine", "inputs 1 to 3.99805")
    ]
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
        pytest.param("[[known]]\nop = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        pytest.param("[[known]]\nop" + ".a" * 2000 + " = 1", "entry 1", id="dotted"),
        pytest.param("[[known]]\nmax_ulp = " + "1" * 5000, "not valid TOML", id="long"),
    ],
)
def test_a_mistake_in_the_known_failures_is_named(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(AccuracyError, match=message):
        accuracy.diff(survey_of(), survey_of(), known=tmp_path / "known.toml")


@pytest.mark.parametrize("verdict", ["error", "undecided", "skipped", "vanished"])
def test_a_known_entry_covers_only_numerical_failures_unless_it_says_more(tmp_path, verdict):
    steady, known = ("accurate", 0.5, "[1]"), tmp_path / "known.toml"
    later = [] if verdict == "vanished" else [(verdict, None)]
    runs = survey_of(steady, ("inaccurate", 9.0)), survey_of(steady, *later)
    known.write_text('[[known]]\nop = "exp"')
    assert not accuracy.diff(*runs, known=known).ok
    assert bool(runs[1].objections(known)) == (verdict in ("error", "undecided"))
    known.write_text(f'[[known]]\nop = "exp"\nverdict = "{verdict}"')
    assert accuracy.diff(*runs, known=known).ok
    assert runs[1].objections(known) == []


def test_a_binade_that_broke_is_found_behind_a_worse_one(tmp_path):
    def zeroed(x):
        return torch.where((x >= 1) & (x < 2), 0, F.gelu(x))

    old, new = (accuracy.sweep(F.gelu, "bfloat16", {"mine": k}) for k in (F.gelu, zeroed))
    assert old["mine"].max_finite_ulp > 250  # its left tail is zero already
    accuracy.save(old, tmp_path / "old")
    found = accuracy.diff(tmp_path / "old", new)
    assert [(c.change, c.backend, c.case) for c in found] == [
        ("regression", "mine", "inputs 1 to 1.99219")
    ]
    assert not found.ok
    assert accuracy.diff(new, old).ok


@pytest.mark.parametrize("study", ["survey", "stress"])
def test_a_pooled_row_hides_no_second_output_that_starts_to_fail(tmp_path, study):
    def fn(x):
        return x.exp(), x.sin()

    x = torch.linspace(0.5, 2, 40)
    for name, factor in (("old", 1), ("new", 1.001)):
        backends = {"k": lambda x, factor=factor: (x.exp() * 1.01, x.sin() * factor)}
        if study == "survey":
            run = accuracy.survey(cases={"as given": (fn, [x])}, backends=backends, workers=1)
        else:
            run = accuracy.stress(fn, x, backends=backends, cases="given")
        accuracy.save(run, tmp_path / name)
    found = accuracy.diff(tmp_path / "old", tmp_path / "new")
    assert [(c.change, c.case, c.before) for c in found] == [
        ("regression", "as given, output [1]", "accurate")
    ]


def test_growth_within_the_budget_is_listed_and_max_growth_gates_it():
    x = torch.rand(200, 1000, generator=torch.Generator().manual_seed(0))
    kernels = (lambda x: x.double().sum(-1).float(), lambda x: sum(x.unbind(-1)))
    old, new = (accuracy.compare(lambda x: x.sum(-1), x, backends={"k": k}) for k in kernels)
    true = x.double().sum(-1)
    before, after = ((kernel(x) - true).norm().item() for kernel in kernels)
    [change] = found = accuracy.diff(old, new)
    assert (new.ok, found.ok, change.change) == (True, True, "grew")
    assert after / before <= change.growth * 1.05 < 3 * after / before
    assert not accuracy.diff(old, new, max_growth=2).ok
    assert accuracy.diff(old, new, max_growth=100).ok
    assert not accuracy.diff(new, old, max_growth=1).changes
    with pytest.raises(AccuracyError, match="max_growth"):
        accuracy.diff(old, new, max_growth=math.nan)


def test_results_with_nothing_in_common_are_refused():
    x = torch.linspace(1, 2, 9)
    compared, swept = (
        accuracy.compare(torch.exp, x),
        accuracy.sweep(torch.exp, "half", low=0, high=1),
    )
    for pair in (
        (survey_of(("accurate", 0.5, "[3]")), survey_of(("accurate", 0.5, "[4]"))),
        (survey_of(), survey_of(("accurate", 0.5))),
        (compared, accuracy.compare(torch.sin, x)),
        (compared, accuracy.compare(torch.exp, x.half())),
        [accuracy.compare(f, x - 1.5) for f in (lambda x: x.exp(), lambda x: x.log())],
        [accuracy.stress(f, x, cases="given") for f in (torch.exp, torch.sin)],
        (swept, accuracy.sweep(torch.cos, "half", low=0, high=1)),
        [accuracy.stress(torch.exp, each, cases="given") for each in (x, x.half())],
    ):
        with pytest.raises(AccuracyError, match="in common"):
            accuracy.diff(*pair)
    assert accuracy.diff(compared, accuracy.compare(lambda x: x.exp(), x)).ok
    assert accuracy.diff(compared, accuracy.compare(torch.exp, x + 1)).ok  # a new draw of inputs


@pytest.mark.parametrize("kind", ["comparison", "stress", "survey", "sweep"])
def test_a_file_of_the_first_format_diffs(kind):
    path = Path(__file__).parent / "format-1" / f"{kind}.parquet"
    found = accuracy.diff(path, path)
    assert (found.ok, found.unchanged) == (True, len(pd.read_parquet(path)))


def test_an_old_row_without_outputs_is_diffed_whole():
    def fn(x):
        return x.abs(), x.neg()

    x = torch.ones(3)
    kernels = fn, lambda x: (x.abs(), x)
    old, new = (accuracy.stress(fn, x, backends={"k": k}, cases="given") for k in kernels)
    old = replace(old, rows=tuple(replace(row, outputs=None, count=None) for row in old))
    assert [(c.change, c.case) for c in accuracy.diff(old, new)] == [("regression", "as given")]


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
    text = junit_text("suite", [JUnitCase("<a>", '"&', "error", "\x1b[31m\x00")])
    case = ElementTree.fromstring(text).find(".//testcase")
    assert (case.get("classname"), case[0].get("message")) == ("<a>", r"\x1b[31m\x00")
