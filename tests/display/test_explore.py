"""The explorers, driven through their controls. test_lab.py drives them in a browser."""

import gzip
import html
import re
import types
from datetime import UTC, datetime

import mpmath
import pytest
import torch

import accuracy
from accuracy import AccuracyError
from accuracy.display.explore import functions
from accuracy.display.explore.logs import LogExplorer
from accuracy.display.explore.point import bit_fields
from accuracy.display.notebook import sample
from accuracy.logs import Failure, Failures


@pytest.fixture
def explorer():
    return accuracy.explore(torch.exp)


def press(widget, text):
    """Click the first button with this text; return whether there was one."""
    if getattr(widget, "description", None) == text and hasattr(widget, "click"):
        widget.click()
        return True
    return any(press(child, text) for child in getattr(widget, "children", ()))


def point(explorer):
    rows = re.findall(r"<tr>(.*?)</tr>", explorer.point.value)
    cells = [[re.sub("<.*?>", "", c) for c in re.findall(r"<t[hd].*?</t[hd]>", r)] for r in rows]
    return {html.unescape(name): rest for name, *rest in cells}


def enter(box):
    """What the browser sends for the Enter key."""
    box._handle_custom_msg({"event": "submit"}, [])


def upload(explorer, content):
    file = {"name": "ci.gz", "type": "", "size": len(content), "content": memoryview(content)}
    explorer.upload.value = (file | {"last_modified": datetime(2024, 1, 1, tzinfo=UTC)},)


def is_shown(widget):
    return widget.layout.display != "none"


@pytest.mark.parametrize(
    ("dtype", "value", "fields"),
    [
        (torch.float32, 0.15625, ("0", "01111100", "01" + "0" * 21)),
        (torch.bfloat16, -0.0, ("1", "0" * 8, "0" * 7)),
        (torch.float64, -torch.inf, ("1", "1" * 11, "0" * 52)),
        (torch.float8_e4m3fn, 448.0, ("0", "1111", "110")),
    ],
)
def test_bits_are_split_into_their_fields(dtype, value, fields):
    assert bit_fields(torch.tensor(value).to(dtype)) == fields


def test_a_point_shows_its_bits_the_truth_the_neighbours_and_the_result(explorer):
    explorer.low.value, explorer.high.value = "1", "1"
    shown = point(explorer)
    assert shown["input x"][:2] == ["1.0", "0011110000000000"]
    with mpmath.workdps(40):
        assert shown["true value"] == [mpmath.nstr(mpmath.e, 24)]
    # e lies between 1391/512 and 1392/512, nearer to the second.
    floats = [float(shown[name][0]) for name in ("float below", "nearest float", "float above")]
    assert floats == [1391 / 512, 1392 / 512, 1393 / 512]
    assert float(shown["eager"][0]) == 1392 / 512
    assert shown["eager"][2] == "+0.2397 ULP"


def test_the_picture_follows_each_control(explorer):
    pictures = [bytes(explorer.screen.image.value)]
    refs = next(box for box in explorer.backends.boxes if box.description == "refs")
    for control, value in (
        (explorer.function, "tanh"),
        (explorer.dtype, "bfloat16"),
        (refs, True),
        (explorer.expression, "x * sigmoid(x)"),
        (explorer.kind, "distribution"),
        (explorer.high, "3"),
        (explorer.expression, "x / y"),
    ):
        control.value = value
        assert explorer.status.value == ""
        pictures.append(bytes(explorer.screen.image.value))
    assert len(set(pictures)) == len(pictures)
    assert {"input x", "input y", "eager", "refs"} <= set(point(explorer))


def test_zooming_keeps_the_point_and_zooming_out_returns(explorer):
    explorer.cells.click(0, 70)
    picked, sizes = point(explorer)["input x"], [len(explorer.sweep.inputs)]
    for _ in range(3):
        press(explorer, "Zoom in")
        sizes.append(len(explorer.sweep.inputs))
        assert point(explorer)["input x"] == picked
    assert sizes == sorted(set(sizes), reverse=True)
    press(explorer, "Zoom out")
    assert len(explorer.sweep.inputs) == sizes[-2]
    press(explorer, "All")
    assert len(explorer.sweep.inputs) == sizes[0]


def test_a_narrow_float32_range_is_swept_in_full(explorer):
    explorer.low.value, explorer.high.value = "1", str(1 + 100 * 2**-23)
    explorer.dtype.value = "float32"
    assert len(explorer.sweep.inputs) == 101


@pytest.mark.parametrize(
    ("control", "text", "message"),
    [
        ("expression", "gelo(x)", "did you mean gelu"),
        ("expression", "<b>x", "&lt;b&gt;x"),
        ("expression", "x.no_such_method()", "no_such_method"),
        ("low", "one", "takes a number"),
    ],
)
def test_a_mistake_shows_in_the_widget_in_place_of_the_picture(explorer, control, text, message):
    getattr(explorer, control).value = text
    assert message in explorer.status.value
    assert not is_shown(explorer.body)
    getattr(explorer, control).value = "2" if control == "low" else "sin"
    assert explorer.status.value == ""
    assert is_shown(explorer.body)


def test_a_stored_sweep_opens_at_its_worst_point(tmp_path):
    def planted(x):
        return torch.where(x == 3, 0, -x)

    swept = accuracy.sweep(torch.neg, torch.float16, backends={"<i>mine": planted})
    accuracy.save(swept, tmp_path / "neg.parquet")
    shown = point(accuracy.explore(tmp_path / "neg.parquet"))
    assert (shown["input x"][0], shown["<i>mine"][0]) == ("3.0", "0.0")


def test_a_comparison_offers_only_pictures_that_it_has():
    sections = accuracy.explore(accuracy.compare(torch.sum, torch.ones(3, 4)))
    sections.choice.value = "Table and pictures"
    explorer = sections.made["Table and pictures"]
    assert "input" not in explorer.kind.options
    for kind in explorer.kind.options:
        explorer.kind.value = kind
        assert explorer.status.value == ""
        assert is_shown(explorer.screen)


def test_a_survey_is_filtered_and_the_chosen_row_opens():
    survey = accuracy.survey(["exp", "sin"], ["float16", "float32"], max_samples=1, workers=1)
    explorer = accuracy.explore(survey)
    assert "of 8" in explorer.rows.count.value
    explorer.op.value = "SI"
    explorer.filters["dtype"].value = "float32"
    assert "of 2" in explorer.rows.count.value
    press(explorer, "Open")
    opened = explorer.opened.result
    assert torch.equal(opened["eager"].output, opened.inputs[0].sin())
    assert opened.inputs[0].dtype == torch.float32
    explorer.op.value = "("
    assert "No rows" in explorer.rows.count.value


def test_a_pasted_or_uploaded_log_is_listed_and_replayed():
    path = sample("failing-tests.log")
    explorer = LogExplorer()
    explorer.text.value = "all 12 tests passed"
    assert "no numerical failure" in explorer.notes.value.lower()
    upload(explorer, gzip.compress(path.read_bytes()))
    assert len(explorer.failures) == len(accuracy.read_log(path)) > 0
    row = next(k for k, each in enumerate(explorer.failures) if each.sample_index is not None)
    explorer.rows.buttons[row].click()
    assert explorer.status.value == ""
    assert explorer.opened.result.failure == explorer.failures[row]


@pytest.mark.parametrize("given", [3, "no-such-file.log", torch.ones(2)])
def test_what_cannot_be_explored_is_refused(given):
    with pytest.raises(AccuracyError, match="pass a"):
        accuracy.explore(given)


def test_enter_reads_an_edited_file_again(explorer, tmp_path):
    (file := tmp_path / "kern.py").write_text("def f(x):\n    return x * 2")
    explorer.low.value, explorer.high.value = "1", "1"
    explorer.expression.value = f"{file}:f"
    assert point(explorer)["eager"][0] == "2.0"
    file.write_text("def f(x):\n    return x * 3")
    enter(explorer.expression)
    assert point(explorer)["eager"][0] == "3.0"


def test_enter_returns_from_a_listed_function_to_the_typed_one(explorer):
    explorer.low.value, explorer.high.value = "4", "4"
    explorer.expression.value = "x * 3"
    explorer.function.value = "sqrt"
    assert point(explorer)["eager"][0] == "2.0"
    enter(explorer.expression)
    assert point(explorer)["eager"][0] == "12.0"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_point_stays_through_zooming_in_and_all_the_way_out(explorer, dtype):
    explorer.dtype.value = dtype
    explorer.cells.click(0, 70)
    picked = point(explorer)["input x"]
    press(explorer, "Zoom in")
    press(explorer, "Zoom out")
    assert (explorer.status.value, point(explorer)["input x"]) == ("", picked)


def test_a_click_on_a_map_picks_a_point_in_that_quadrant(explorer):
    explorer.function.value = "hypot(x, y)"
    rows, columns = explorer.cells.shape
    for down, across, signs in ((0.25, 0.8, [True, True]), (0.6, 0.25, [False, False])):
        explorer.cells.click(int(down * rows), int(across * columns))
        assert [float(point(explorer)[f"input {name}"][0]) > 0 for name in "xy"] == signs


def test_a_mistake_stays_when_the_picture_is_changed(explorer):
    explorer.expression.value = "gelo(x)"
    explorer.kind.value = "binades"
    assert "did you mean gelu" in explorer.status.value


@pytest.mark.parametrize(
    ("text", "remedy"), [("x^2", "write x**2"), ("exp(t)", "the variables are x, y and z")]
)
def test_a_habit_from_mathematics_gets_its_remedy(explorer, text, remedy):
    explorer.expression.value = text
    assert remedy in explorer.status.value


def test_ln_and_the_notebooks_own_functions_are_known(explorer, monkeypatch):
    names = {"__name__": "__main__", "log": "a CI log", "x": 5}
    exec("def mine(x): return x + 2\ndef gelu(x): return x + 3", names)
    monkeypatch.setattr(functions, "get_ipython", lambda: types.SimpleNamespace(user_ns=names))
    explorer.low.value, explorer.high.value = "1", "1"
    for text, value in (("ln(x)", 0), ("mine", 3), ("gelu", 4), ("mine(x) + log(x)", 3)):
        explorer.expression.value = text
        assert (explorer.status.value, float(point(explorer)["eager"][0])) == ("", value)
    exec("def mine(x): return x + 7", names)
    enter(explorer.expression)
    assert float(point(explorer)["eager"][0]) == 8


def test_the_same_log_can_be_uploaded_again_or_read_by_its_path():
    explorer, path = LogExplorer(), sample("failing-tests.log")
    upload(explorer, path.read_bytes())
    press(explorer, "Read")
    assert len(explorer.failures) == 8
    explorer.text.value = "all 12 tests passed"
    upload(explorer, path.read_bytes())
    assert len(explorer.failures) == 8
    explorer.path.value = str(path.with_name("missing.log"))
    assert "missing.log" in explorer.status.value
    explorer.path.value = str(path)
    assert len(explorer.failures) == 8


def test_clicks_that_waited_do_not_page_past_either_end():
    explorer = accuracy.explore(Failures(tuple(Failure(test=f"t{k}") for k in range(22))))
    for button, page in ((explorer.rows.forth, "21 to 22"), (explorer.rows.back, "1 to 10")):
        for _ in range(3):
            button.click()
        assert f">{page} of 22" in explorer.rows.count.value


def test_a_row_shows_both_distances_and_is_live_only_if_it_can_be_replayed():
    own = Failure(test="test_mine", ref_distance=0.125, torch_distance=0.375)
    explorer = accuracy.explore(Failures((own, Failure(op="exp", dtype="float32"))))
    assert [button.disabled for button in explorer.rows.buttons[:2]] == [True, False]
    assert "names no operator" in explorer.rows.buttons[0].tooltip
    assert re.search(">0.125<.*>0.375<", explorer.rows._texts[0].value)
