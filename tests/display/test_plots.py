import copy
import io
import math
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text

import accuracy
from accuracy import AccuracyError, plot
from accuracy.display.notebook import sample
from accuracy.display.plots import kinds_of
from accuracy.display.plots.canvas import png
from accuracy.display.plots.palette import ink_on
from accuracy.display.plots.scales import number

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning:accuracy")

EXTREMES = [0, -0.0, 5e-324, 1, -3, 1e20, sys.float_info.max, math.inf, -math.inf, math.nan]


def ramp(*shape, dtype=torch.float32):
    return torch.linspace(0.5, 4, math.prod(shape)).reshape(shape).to(dtype)


def raises(x):
    raise RuntimeError("no $kernel^$")


def survey():
    return accuracy.load(Path(__file__).parents[1] / "studies/format-1/survey.parquet")


def exp_on(kernel):
    return accuracy.compare(torch.exp, ramp(9), backends={"mine": kernel})


def model():
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers).half(), ramp(3, 4, dtype=torch.half)


def extremes():
    return torch.tensor(EXTREMES, dtype=torch.float64)


def explained_port():
    nn = torch.nn
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.SiLU()) for _ in range(3))
    sound = nn.Sequential(*blocks).half()
    port = copy.deepcopy(sound)
    port[2][1] = nn.ReLU()
    return accuracy.explain(sound, model()[1], backend=port)


def watched():
    layers, x = model()
    layers[0].bias.data[0] = 4e4
    with accuracy.watch(layers) as watch:
        layers(x).sum().backward()
    return watch


RESULTS = {
    "sweep": lambda: accuracy.sweep(torch.log, "float16", backends=["eager", "refs"]),
    "float8 sweep": lambda: accuracy.sweep(lambda x: x.float().exp().to(x.dtype), "float8_e4m3fn"),
    "float64 sweep": lambda: accuracy.sweep(torch.sqrt, "float64", samples=500),
    "one-input sweep": lambda: accuracy.sweep(torch.exp, "float16", low=1, high=1),
    "pair sweep": lambda: accuracy.sweep(lambda x, y: x / y, "bfloat16", samples=4096),
    "long sweep": lambda: accuracy.sweep(torch.exp, "float32", samples=2**17),
    "sweeps": lambda: [accuracy.sweep(f, "float16", low=1, high=2) for f in (torch.exp, torch.exp)],
    "extremes": lambda: accuracy.compare(torch.add, extremes(), extremes()[:, None]),
    "failing backends": lambda: accuracy.compare(
        torch.exp, ramp(9), backends={"$a_": raises, "shape": torch.ones(2), "$nan$": ramp(9) / 0}
    ),
    "several outputs": lambda: accuracy.compare(lambda x: x.max(-1), ramp(2, 3, 4)),
    "scalar": lambda: accuracy.compare(torch.exp, torch.tensor(1.0)),
    "empty": lambda: accuracy.compare(torch.exp, torch.ones(0, 3)),
    "complex": lambda: accuracy.compare(torch.exp, ramp(5) * 1j),
    "integers": lambda: accuracy.compare(torch.neg, torch.arange(5)),
    "unknown": lambda: accuracy.compare(lambda x: x + torch.rand_like(x), ramp(5)),
    "comparisons": lambda: [accuracy.compare(f, ramp(9)) for f in (torch.var, torch.neg)],
    "measurement": lambda: accuracy.compare(torch.exp, ramp(4, 4))["eager"],
    "summary": lambda: accuracy.metrics.summarize(ramp(5).half(), ramp(5)),
    "precise": lambda: accuracy.precise(torch.exp, extremes()),
    "precise outputs": lambda: accuracy.precise(lambda x: (x.sum(), torch.rand(2)), ramp(5)),
    "stress": lambda: accuracy.stress(torch.exp, ramp(4, 4), cases=["*nan*", "transposed"]),
    "explanation": lambda: accuracy.explain(*model()),
    "port": explained_port,
    "watch": watched,
    "tolerance": lambda: accuracy.tolerance(*model()),
    "shrunk": lambda: accuracy.shrink(torch.exp, ramp(8), backend=lambda x: x.half().exp().float()),
    "survey": survey,
    "diff": lambda: accuracy.diff(exp_on(torch.exp), exp_on(torch.expm1)),
    "no diff": lambda: accuracy.diff(survey(), survey()),
    "failures": lambda: accuracy.read_log(sample("failing-tests.log")),
    "no failures": lambda: accuracy.parse_log("all passed"),
}


def texts(figure):
    png(figure, dpi=30)
    return [each.get_text() for each in figure.findobj(Text) if each.get_visible()]


def marks(figure, colour):
    """The points drawn in a colour, in data coordinates or on a strip above the axes."""
    lines = [line for line in figure.axes[0].lines if to_hex(line.get_color()) == colour]
    return [np.column_stack(line.get_data()) for line in lines]


def shaded(figure, name):
    """The two ends of each range that is drawn under a name."""
    spans = (each for each in figure.axes[0].get_children() if each.get_label() == name)
    outlines = (span.get_patch_transform().transform(span.get_path().vertices) for span in spans)
    return [[outline[:, 0].min(), outline[:, 0].max()] for outline in outlines]


@pytest.mark.parametrize("name", RESULTS)
def test_every_picture_of_every_result_is_drawn_with_a_title(name):
    result = RESULTS[name]()
    assert kinds_of(result)
    for kind in kinds_of(result):
        figure = plot(result, kind)
        assert figure.get_suptitle()
        assert len(png(figure, dpi=40)) < 100_000


def test_the_worst_point_and_a_lone_nan_survive_among_all_inputs():
    def planted(x):
        return torch.where(x == 3, torch.nan, torch.where(x == 1, x * -1.5, -x))

    figure = plot(accuracy.sweep(torch.neg, "float16", backends={"executorch": planted}))
    finite, infinite = marks(figure, "#d55e00")
    assert finite[finite[:, 1].argmax()].tolist() == [1, 512]  # 0.5 is 2⁹ ULP of 1
    assert infinite[:, 0].tolist() == [3]
    assert "∞ or NaN" in texts(figure)
    assert len(finite) < 5000


def test_subnormal_underflow_and_overflow_ranges_are_marked():
    figure = plot(accuracy.sweep(torch.exp, "float16"))
    assert {"subnormal input", "result underflows", "result overflows"} <= set(texts(figure))
    assert shaded(figure, "result overflows") == [pytest.approx([math.log(65504), 65504], rel=1e-3)]


def test_a_range_keeps_both_ends_however_far_apart_they_are():
    figure = plot(accuracy.sweep(torch.exp, "bfloat16"))
    ends = [-torch.finfo(torch.bfloat16).max, math.log(2**-126)]
    assert shaded(figure, "result underflows") == [pytest.approx(ends, rel=1e-2)]


def test_one_wrong_special_value_does_not_hide_the_largest_finite_error():
    def planted(x):
        return torch.where(x == 3, torch.nan, torch.where(x == 1, x * -1.5, -x))

    swept = accuracy.sweep(torch.neg, "float16", backends={"mine": planted}, low=1, high=4)
    assert {"512", "1 wrong"} <= set(texts(plot([swept])))


def test_the_shares_of_the_layers_add_up_and_the_culprit_is_named():
    explanation = accuracy.explain(*model())
    figure = plot(explanation, "layers")
    shares = [bar.get_height() for bar in figure.axes[1].patches]
    assert len(shares) == 3
    assert sum(shares) == pytest.approx(sum(step.share for step in explanation))
    assert f"culprit: {explanation.culprit.module}" in texts(figure)


def test_a_single_wrong_column_of_a_large_tensor_shows():
    x = ramp(4, 5000)
    wrong = -x
    wrong[:, 4321] = 0
    figure = plot(accuracy.compare(torch.neg, x, backends={"mine": wrong}), "position")
    eager, mine = (ax.images[0].get_array() for ax in figure.axes)
    assert not eager.any()
    (column,) = np.flatnonzero(mine.any(axis=0))
    assert column / mine.shape[1] == pytest.approx(4321 / 5000, abs=0.01)


def test_the_distribution_accounts_for_every_element():
    output = torch.tensor([1, 1, 1 + 2**-23, 1 + 3 * 2**-23, torch.nan, torch.inf])
    figure = plot(accuracy.metrics.summarize(output, torch.ones(6)))
    heights = [bar.get_height() for bar in figure.axes[0].patches]
    assert (sum(heights), heights[-1]) == (6, 2)


def test_a_tie_that_is_rounded_the_wrong_way_is_not_drawn_as_correct():
    true = torch.tensor([1, 1 + 2**-11, 1 + 2**-11], dtype=torch.float64)
    summary = accuracy.metrics.summarize(torch.tensor([1, 1, 1 + 2**-10]).half(), true)
    heights = [bar.get_height() for bar in plot(summary).axes[0].patches]
    assert (heights[:2], sum(heights)) == ([2, 1], 3)


def test_the_worst_point_of_a_search_is_drawn():
    swept = accuracy.sweep(lambda x: x * x - 2, "float32", low=1, high=2, samples=64)
    worst = swept["eager"]
    assert worst.max_ulp > 1000 * worst.errors.abs().max()
    points = np.concatenate(marks(plot(swept), "#0072b2"))
    assert points[points[:, 1].argmax()].tolist() == [worst.worst_input, worst.max_ulp]
    assert number(worst.max_ulp, 2) in texts(plot(swept, "special"))


def test_the_worst_point_of_a_search_is_on_the_map():
    swept = accuracy.sweep(lambda x, y: x * x - y, "float32", low=1, high=2, samples=256)
    worst, ax = swept["eager"], plot(swept).axes[0]
    assert worst.errors.abs().max() < 65536 < worst.max_ulp
    assert ax.lines[0].get_xydata().tolist() == [list(worst.worst_input)]
    mesh = ax.collections[0]
    assert to_hex(mesh.to_rgba(mesh.get_array().max())) == "#662506"  # "more"


@pytest.mark.parametrize("samples", [None, 100])
def test_every_picture_of_a_sampled_sweep_says_so(samples):
    swept = accuracy.sweep(torch.exp, "float16", low=1, high=2, samples=samples)
    for figure in (plot([swept]), *(plot(swept, kind) for kind in kinds_of(swept))):
        assert any("sampled" in text for text in texts(figure)) == bool(samples)


@pytest.mark.parametrize("most", [None, 3])
def test_a_sampled_survey_says_so(most):
    stored = survey()
    result = replace(stored, selection=stored.selection | {"max_samples": most})
    titles = [plot(result, kind).get_suptitle() for kind in ("operators", "verdicts", "rules")]
    assert {"sampled" in text for text in (repr(result), *titles)} == {bool(most)}


def test_a_fault_is_named_by_the_snr_at_which_it_is_drawn():
    limits = accuracy.tolerance(torch.tanh, ramp(1000, dtype=torch.bfloat16))
    (outlier,) = (each for each in limits.trials if "outlier" in each.name)
    assert outlier.snr_db < 58
    assert any(f"{outlier.snr_db:.0f} with rounding" in text for text in texts(plot(limits)))


@pytest.mark.parametrize(("ground", "ink"), [("#d5620b", "black"), ("#c24e00", "white")])
def test_a_label_takes_the_ink_with_more_contrast(ground, ink):
    assert ink_on(ground) == ink


def test_a_nan_distance_is_drawn():
    result = accuracy.compare(torch.exp, ramp(4), backends={"refs": torch.full([4], torch.nan)})
    figure = plot(result, "distances")
    ((point,),) = marks(figure, "#e69f00")
    assert result.torch_distance < point[1] < figure.axes[0].get_ylim()[1]
    assert "∞ or NaN" in texts(figure)


def test_a_backend_keeps_its_colour_in_any_company():
    for backends in (["refs"], {"mine": torch.exp, "decomp": "decomp", "refs": "refs"}):
        legend = plot(accuracy.compare(torch.exp, ramp(4), backends=backends)).legends[0]
        pairs = zip(legend.texts, legend.legend_handles, strict=True)
        colours = {text.get_text().split(":")[0]: line.get_color() for text, line in pairs}
        assert (colours["eager"], colours["refs"]) == ("#0072b2", "#e69f00")
        assert len(set(colours.values())) == len(colours)


@pytest.mark.parametrize("kind", ["distribution", "position"])
def test_a_picture_goes_into_the_callers_axes_and_changes_no_setting(kind):
    before = dict(mpl.rcParams.copy())
    figure = Figure(figsize=(8, 3))
    left, right = figure.subplots(1, 2)
    assert plot(accuracy.compare(torch.exp, ramp(4, 4)), kind, right) is figure
    figure.savefig(io.BytesIO(), dpi=30)
    assert right.has_data() or right.child_axes
    assert not left.has_data()
    assert figure.get_size_inches().tolist() == [8, 3]
    assert {**mpl.rcParams.copy(), "backend": 0} == {**before, "backend": 0}


def test_mistakes_name_the_remedy():
    result = accuracy.compare(torch.sum, ramp(4))
    with pytest.raises(AccuracyError, match="use distribution, position"):
        plot(result, "histogram")
    with pytest.raises(AccuracyError, match="use kind='position'"):
        plot(result, "input")
    with pytest.raises(AccuracyError, match="cannot plot a Tensor"):
        plot(ramp(4))


def test_a_faulty_module_is_marked_at_its_role_and_depth():
    ax = plot(explained_port()).axes[0]
    (mark,) = ax.lines
    role = ax.get_yticklabels()[mark.get_ydata()[0]].get_text()
    assert (role, ax.get_xticklabels()[mark.get_xdata()[0]].get_text()) == ("*.1", "2")


def test_a_range_near_the_end_of_its_format_is_marked():
    (risky,) = marks(plot(watched()), "#d55e00")
    assert risky.tolist() == [[0, 40000]]
