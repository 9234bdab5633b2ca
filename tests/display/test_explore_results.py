"""The explorers of kernels and of models, driven through their controls."""

import base64
import copy
import html
import math
import pickle
import re

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

import accuracy
from accuracy.analysis.closeup import CloseUp
from accuracy.display.explore.results import ResultExplorer


def words(widget):
    """All the text that is in view."""
    if widget.layout.display == "none":
        return ""
    own = widget.value if type(widget).__name__ == "HTML" else ""
    inner = " ".join(map(words, getattr(widget, "children", ())))
    return " ".join(f"{html.unescape(re.sub('<[^>]*>', ' ', own))} {inner}".split())


def press(widget, text):
    if getattr(widget, "description", None) == text and hasattr(widget, "on_click"):
        widget.click()
        return True
    return any(press(child, text) for child in getattr(widget, "children", ()))


def section(sections, title):
    sections.choice.value = title
    assert sections.status.value == ""
    return sections.made[title]


def map_of(fn, *inputs, **backends):
    return section(accuracy.explore(accuracy.compare(fn, *inputs, backends=backends)), "Map")


def downloaded(explorer):
    press(explorer, "Reproducer")
    return base64.b64decode(re.search('base64,([^"]*)', explorer.link.value)[1]).decode()


def spoiling(fn, *changes):
    def kernel(*inputs):
        result = fn(*inputs)
        for index, value in changes:
            result[index] = value
        return result

    return kernel


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_map_opens_at_the_fault_and_zooms_to_that_one_element():
    kernel = spoiling(torch.exp, ((2, 31, 150), 2.5), ((0, 0, 1), 2.71875))
    explorer = map_of(torch.exp, torch.ones(3, 40, 200), mine=kernel)
    assert (explorer.backend.value, explorer.index.value) == ("mine", "2, 31, 150")
    shown = words(explorer)
    assert "Beyond the budget in all: 2." in shown
    with mpmath.workdps(30):
        assert f"true value {mpmath.nstr(mpmath.e, 20)[:14]}" in shown
    assert "mine 2.5 0 10000000 01000000000000000000000" in shown
    budget, ratio = map(float, re.search(r"; budget (\S+) (\S+) ×", shown).groups())
    assert "error 0.218 (" in shown
    assert budget * ratio == pytest.approx(math.e - 2.5, rel=0.01)

    explorer.cells.click(0, 0)
    assert explorer.index.value == "0, 0, 1"
    press(explorer, "Worst in view")
    views = []
    for _ in range(5):
        press(explorer, "Zoom in")
        views.append(tuple(map(len, explorer.view)))
    assert views == [(25, 25), (4, 4), (1, 1), (1, 1), (1, 1)]
    assert explorer.view == (range(111, 112), range(150, 151))
    explorer.backend.value = "eager"
    assert (explorer.index.value, explorer.depth) == ("2, 31, 150", 3)
    assert "Beyond the budget in all: 0." in words(explorer)
    explorer.index.value = "[0, -1, 5]"
    assert explorer.view == (range(39, 40), range(5, 6))
    explorer.index.value = "3, 0, 0"
    assert "the last is [2, 39, 199]" in explorer.status.value


def test_the_budget_that_is_shown_is_the_one_that_compare_holds_to():
    a, b = normal(8, 64), normal(64, 8)
    close_up = map_of(torch.mm, a, b).close_up
    budget, true = close_up.element((3, 4)).readings["eager"].budget, a.double() @ b.double()
    for share in (0.9, 1.1):
        kernel = spoiling(torch.mm, ((3, 4), true[3, 4] + share * budget))
        assert accuracy.compare(torch.mm, a, b, backends={"it": kernel})["it"].ok == (share < 1)


def test_a_tiled_map_marks_just_the_spoilt_elements():
    kernel = spoiling(torch.mm, ((slice(300, 310), slice(40, 60)), 1e3))
    with accuracy.limits(memory=2**24):
        result = accuracy.compare(
            torch.mm, normal(512, 16), normal(16, 256), backends={"k": kernel}
        )
    assert len(result._trial.truth.tiling.tiles) > 1
    close_up = CloseUp(result._trial, "k", 0)
    expected = np.zeros((512, 256), bool)
    expected[300:310, 40:60] = True
    assert ((close_up.ratios.pooled(range(513), range(257)) > 1) == expected).all()
    coarse = close_up.ratios.pooled([0, 300, 301, 512], [30, 40, 41]) > 1
    assert coarse.tolist() == [[False, False], [False, True], [False, True]]
    element = close_up.element((305, 41))
    true = normal(512, 16).double()[305] @ normal(16, 256).double()[:, 41]
    assert element.truth.value.item() == pytest.approx(true.item())
    assert element.readings["k"].ratio > 1 > element.readings["eager"].ratio


@pytest.mark.parametrize(
    ("fn", "change", "text"),
    [
        (torch.exp, ((1, 2), math.nan), "no rounding explains it"),
        (lambda x: x.argmax(-1), (2, 77), "no rounding explains it"),
        (lambda x: x.to(torch.float8_e4m3fn), ((1, 2), 64), "no rounding explains it"),
        (torch.sum, ((), 99), "× its budget"),
        (torch.fft.fft, ((1, 2), 99j), "× its budget"),
    ],
)
def test_every_kind_of_output_has_a_map(fn, change, text):
    explorer = map_of(fn, normal(4, 8), mine=spoiling(fn, change))
    assert explorer.status.value == ""
    assert explorer.index.value == ", ".join(map(str, np.ravel(change[0])))
    assert text in words(explorer.point)
    assert "Beyond the budget in all: 1." in words(explorer)


def test_what_is_not_known_is_not_drawn_as_passing_or_failing():
    explorer = map_of(lambda x: x + torch.rand_like(x), normal(6), mine=torch.neg)
    assert "Beyond the budget in all: 0. Unknown: 6." in words(explorer)
    assert "cannot be judged" in words(explorer.point)


def test_a_backend_without_a_map_says_why_and_each_output_has_its_own():
    def pair(x):
        return {"low": x.sin(), "high": x.exp()}

    def refuses(x):
        raise ValueError("<b>no")

    def mine(x):
        return {"low": x.sin(), "high": x.exp()[:2]}

    explorer = map_of(pair, normal(5), refuses=refuses, mine=mine)
    assert "high" in explorer.output.label
    assert "its shape is (2,)" in words(explorer)
    assert "In view" not in words(explorer)
    explorer.output.index = 0
    assert "refuses error: ValueError: <b>no" in words(explorer.point)
    explorer.backend.value = "refuses"
    assert (explorer.status.value, "In view" in words(explorer)) == ("", False)


def test_the_numerics_change_the_verdict_and_the_map_but_not_the_result():
    def on_tensor_cores(a, b):
        a, b = (accuracy.floats.round(x, "tf32").float() for x in (a, b))
        return a @ b

    inputs = normal(16, 64), normal(64, 16)
    result = accuracy.compare(torch.mm, *inputs, backends={"it": on_tensor_cores})
    explorer = section(accuracy.explore(result), "Map")
    assert 'sound with numerics="tf32"' in words(explorer)
    explorer.numerics.value = "tf32"
    assert "within_budget" in words(explorer.verdict)
    assert "Beyond the budget in all: 0." in words(explorer)
    explorer.numerics.index = 0
    assert explorer.close_up.ratios.beyond == int(result["it"].failing.sum()) > 0


def truncated(x):
    return x.half().float().exp()


def test_the_reproducer_fails_by_itself():
    with pytest.raises(AssertionError, match="the fault is still there"):
        exec(downloaded(map_of(torch.exp, normal(20), mine=truncated)), {})
    explorer = map_of(torch.exp, normal(20), saved=truncated(normal(20)))
    press(explorer, "Reproducer")
    assert "cannot be run again" in explorer.status.value


def test_a_check_opens_its_failure_and_gives_its_script():
    result = accuracy.check(torch.relu, normal(8).abs(), backend=torch.abs, seconds=1)
    (explorer,) = accuracy.explore(result).opened.children
    assert "true value 0.0" in words(explorer.point)
    assert downloaded(explorer) == result.script
    assert "no map" in words(accuracy.explore(copy.deepcopy(result)))


def test_a_stored_or_pickled_comparison_keeps_its_table_and_pictures(tmp_path):
    result = accuracy.compare(lambda x: x.exp(), normal(5), backends=[])
    accuracy.save(result, tmp_path / "exp.parquet")
    for stored in (tmp_path / "exp.parquet", pickle.loads(pickle.dumps(result))):
        assert isinstance(accuracy.explore(stored), ResultExplorer)


@pytest.fixture(scope="module")
def ported():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.SiLU()) for _ in range(16)))
    port = copy.deepcopy(model)
    port[9][1].forward = lambda x: x * torch.sigmoid(1.05 * x)
    return model, port, normal(4, 8)


def test_the_tree_opens_at_the_culprit_and_any_module_opens_as_a_kernel(ported):
    model, port, x = ported
    result = accuracy.explain(model, x, backend=port)
    explorer = section(accuracy.explore(result), "Modules")
    tree = explorer.tree
    assert tree.path.value == "9.1"
    assert "7 more: 0 to 6" in words(tree)
    (kernel,) = explorer.opened.children
    got = kernel.close_up.measurement.output
    assert torch.equal(got, port[:10](x))
    assert "inaccurate" in words(kernel.verdict)
    tree.cells.click(tree.lines.index("8"), 0)
    assert "9 Sequential 1 inaccurate inside" in words(tree)
    tree.cells.click(tree.lines.index("8.0"), 0)
    assert (explorer.status.value, kernel.comm) == ("", None)
    assert "Beyond the budget in all: 0." in words(explorer.opened)
    stored = accuracy.explore(pickle.loads(pickle.dumps(result.modules)))
    assert "Its tensors were not kept" in words(stored)


def test_a_capture_shows_its_tensors_and_with_its_model_its_verdicts(ported, tmp_path):
    model, port, x = ported
    with accuracy.capture(port, path := tmp_path / "run.safetensors"):
        result = port(x).detach()
    alone = accuracy.explore(path)
    assert "no verdicts" in words(alone)
    assert f"float32 [4, 8] {result.abs().min():.4g} {result.abs().max():.4g} 0" in words(alone)
    judged = accuracy.explore(accuracy.compare(model, x, backends={"it": str(path)}))
    assert section(judged, "Modules of it").tree.path.value == "9.1"


class Shifted(nn.Module):
    def forward(self, x):
        return torch.tanh((x + 100) - 100)


def test_the_advice_comes_with_its_measured_effect():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), Shifted(), nn.Linear(32, 4)).bfloat16()
    result = accuracy.explain(model, normal(8, 16).bfloat16())
    explorer, advice = section(accuracy.explore(result), "Advice"), result.advice
    assert f"nothing {advice.error_before:.4g} 1 {advice.error_after:.4g}" in words(explorer)
    explorer.target.value = "1e-9"
    assert "No choice that was tried reaches 1e-09" in words(explorer)
    explorer.target.value = "small"
    assert "such as 0.01" in explorer.status.value


def test_a_watched_run_shows_each_hazard_at_its_steps_and_module():
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1, bias=False)).half()
    nn.init.constant_(model[1].weight, 1000)
    with accuracy.watch(model) as watch:
        explorer = section(accuracy.explore(watch), "Hazards")
        assert "Nothing was seen" in words(explorer)
        for size in (1, 1, 20, 1, 20, 100):
            model(torch.full((1, 1), size).half())
    press(explorer, "Refresh")
    assert explorer.tree.path.value == "1"
    assert "near_overflow In 2 watched steps from 2 to 4." in words(explorer.detail)
    assert "nonfinite At step 5," in words(explorer.detail)
    explorer.tree.path.value = "0"
    explorer.cells.click(1, 0)
    assert explorer.tree.path.value == "1"
    spans = [tuple(x.get_xdata()) for x in accuracy.plot(watch, "hazards").axes[0].lines[::2]]
    assert spans == [(2, 4), (5, 5)]
