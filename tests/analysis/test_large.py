"""Programs of several tiles: where failures lie, their causes, tolerances, pictures and limits."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.analysis import seeking
from accuracy.analysis.compare import run_trial
from accuracy.floats import format_of
from accuracy.oracle.rules import normalisations
from accuracy.oracle.tiles.tiling import Tile
from accuracy.verdict import weighing
from benchmarks.full_size import causal, rms_norm, with_gradients
from tests.oracle.test_tiles import normal


def product(dtype=torch.float32, rows=1088, terms=256):
    return normal((rows, terms), (terms, 1024), dtype=dtype)


def zeroed(index):
    def kernel(a, b):
        c = a @ b
        c[index] = 0
        return c

    return kernel


def half_sums(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for x, y in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        total = (total + x @ y).to(a.dtype)
    return total


def racy(a, b):
    return a @ b + 0.01 * torch.randn(len(a), 1)


def one_pass(x, weight):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).rsqrt() * weight


def ahead(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(1024, 1024).tril(1).bool())


def rows(scale=1.0, mean=0.0, dtype=torch.float32):
    x, weight = normal((1100, 1024), (1024,))
    return (x * scale + mean).to(dtype), weight.to(dtype)


def heads():
    return normal(*[(1, 2, 1024, 32)] * 3, dtype=torch.bfloat16)


FAULTY = {
    "one tile": (torch.mm, product, zeroed((slice(128, 192), slice(640, 704))), "logic"),
    "last rows": (torch.mm, lambda: product(rows=1092), zeroed(slice(1088, None)), "tail"),
    "tail of K": (torch.mm, lambda: product(terms=280), lambda a, b: a[:, :256] @ b[:256], "tail"),
    "half sums": (
        lambda a, b: (a.float() @ b.float()).half(),
        lambda: product(torch.float16, terms=2048),
        half_sums,
        "narrow_accumulator",
    ),
    "half operands": (
        torch.mm,
        product,
        lambda a, b: a.half().float() @ b.half().float(),
        "precision_leak",
    ),
    "a race": (torch.mm, product, racy, "nondeterminism"),
    "strides": (
        torch.mm,
        lambda: (product()[0], product()[1].mT.contiguous().mT),
        lambda a, b: a @ b.as_strided(b.shape, (1024, 1)),
        "layout",
    ),
    "a scale": (causal, heads, lambda *x: causal(*x, scale=1.02 / 32**0.5), "logic"),
    "a mask": (causal, heads, ahead, "logic"),
    "an epsilon": (
        rms_norm,
        lambda: rows(0.01),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
        "logic",
    ),
    "one pass": (
        lambda x, w: F.layer_norm(x, w.shape, w),
        lambda: rows(mean=300),
        one_pass,
        "cancellation",
    ),
    "half squares": (
        rms_norm,
        lambda: rows(60, dtype=torch.float16),
        lambda x, w: (x * (x * x).float().mean(-1, keepdim=True).rsqrt() * w).half(),
        "early_overflow",
    ),
    "tanh": (F.gelu, lambda: rows()[:1], lambda x: F.gelu(x, approximate="tanh"), "approximation"),
    "no shift": (
        lambda x: x.softmax(-1),
        lambda: rows(20)[:1],
        lambda x: x.exp() / x.exp().sum(-1, True),
        "early_overflow",
    ),
    "padding": (
        lambda x: x.softmax(-1),
        lambda: normal((1100, 1000), dtype=torch.float16),
        lambda x: F.pad(x, (0, 24)).softmax(-1)[:, :1000],
        "tail",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_cause_is_found_in_a_tile(name):
    fn, inputs, kernel, cause = FAULTY[name]
    with pytest.raises(
        AssertionError, match=rf"is (inaccurate|wrong): .*\n  cause: {cause}: in \["
    ):
        accuracy.assert_accurate(fn, *inputs(), backend=kernel)


@pytest.fixture(scope="module")
def one_tile():
    return accuracy.compare(torch.mm, *product(), backends={"it": FAULTY["one tile"][2]})


def test_the_reason_and_the_mask_say_where_the_failures_lie(one_tile):
    it = one_tile["it"]
    assert "they all lie in [128:192, 640:704]" in it.reason
    assert it.failing[128:192, 640:704].sum() == it.failing.sum() > 4000


def test_the_picture_outlines_them_and_holds_no_whole_truth(one_tile):
    eager, it = accuracy.plot(one_tile, "position").axes[:2]
    ends = torch.cat([torch.tensor(x) for lines in it.collections for x in lines.get_segments()])
    assert ends.amin(0).tolist() == pytest.approx([640, 128], abs=7)
    assert ends.amax(0).tolist() == pytest.approx([704, 192], abs=7)
    assert not eager.collections
    assert max(it.images[0].get_array().shape) <= 160
    assert one_tile.precise._truth._whole is None


def test_the_true_values_are_there_when_they_are_read():
    a, b = product()
    result = pickle.loads(pickle.dumps(accuracy.compare(torch.mm, a, b, backends=[])))
    torch.testing.assert_close(result.precise.value, a.double() @ b.double(), atol=1e-12, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tolerance_from_tiles_is_that_of_all_elements(dtype, monkeypatch):
    inputs = product(dtype, terms=64)
    tiled = accuracy.tolerance(torch.mm, *inputs)
    monkeypatch.setattr(seeking, "_SMALL", 2**22)
    whole = accuracy.tolerance(torch.mm, *inputs)
    assert tiled.snr_db == pytest.approx(whole.snr_db, abs=1)
    assert (tiled.atol, tiled.rtol) == pytest.approx((whole.atol, whole.rtol), rel=0.3)
    assert len(set(tiled.rejects) ^ set(whole.rejects)) <= 1
    true = inputs[0].double() @ inputs[1].double()
    torch.testing.assert_close(torch.mm(*inputs).double(), true, atol=tiled.atol, rtol=tiled.rtol)


def test_a_large_failure_shrinks():
    small = accuracy.shrink(torch.mm, *product(terms=280), backend=FAULTY["tail of K"][2])
    assert [x.shape for x in small.inputs] == [(1, 280), (280, 1)]


def test_a_memory_limit_makes_smaller_tiles_and_the_same_verdict(one_tile):
    with accuracy.limits(memory=2**24):
        result = accuracy.compare(torch.mm, *product(), backends={"it": one_tile["it"].output})
    assert len(list(result.precise.pieces())) > 4 * len(list(one_tile.precise.pieces()))
    assert [x.reason for x in result.values()] == [x.reason for x in one_tile.values()]


def test_work_that_cannot_be_cut_to_fit_is_refused():
    calls = []
    refusal = r"needs about .* GiB on cpu, most for aten.cumsum.*limits\(memory"
    with accuracy.limits(memory=2**24), pytest.raises(accuracy.AccuracyError, match=refusal):
        accuracy.compare(lambda x: x.cumsum(0), torch.ones(2**20), backends={"it": calls.append})
    assert not calls


def test_a_python_reference_that_cannot_fit_is_skipped():
    result = accuracy.compare(lambda x: x.cumsum(0), torch.ones(2**20))
    assert result.ok
    assert result["refs"].verdict == "skipped"
    assert "the Python reference needs" in result["refs"].reason


@pytest.mark.parametrize(
    ("error", "words"),
    [(RuntimeError("a slip"), "the rule for .* failed"), (MemoryError(), "ran out of memory")],
)
def test_a_rule_that_breaks_is_an_error_and_no_unknown_value(error, words, monkeypatch):
    def broken(*_):
        raise error

    monkeypatch.setattr(normalisations, "normalised_rows", broken)
    with pytest.raises(accuracy.AccuracyError, match=words):
        accuracy.precise(lambda x: F.layer_norm(x, (4,)), torch.arange(4.0))


def test_an_interrupt_stops_the_work(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(normalisations, "normalised_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        accuracy.compare(lambda x: F.layer_norm(x, (1024,)), rows()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fn", [torch.mm, lambda a, b: (a * a).relu().softmax(-1).tril()])
@pytest.mark.parametrize("atol", [0, 1e-6])
def test_the_compiled_weighing_equals_its_plain_twin(fn, dtype, atol, monkeypatch):
    inputs = normal((300, 256), (256, 256), dtype=dtype)

    def weighed():
        trial = run_trial(fn, inputs, None, [], "auto", "ignore")
        (truth,), budget = trial.truth.whole(), trial.budget("eager")
        found = weighing.Weighing(budget, trial.program.outputs[0], format_of(dtype), atol, False)
        actual = trial.outputs["eager"][0].index_fill(0, torch.tensor([7]), 3.0)
        found.add(Tile((0,)), actual, truth, budget.allowance(0), None, lambda _: 0.0)
        parts = found.evidence._sums, *found.evidence._samples, found.rows.largest
        return parts, (found.free, found.beyond.count, found.beyond.index)

    with monkeypatch.context() as patch:
        patch.delattr(weighing.Weighing, "_plain")
        fused = weighed()
    monkeypatch.setattr(weighing, "_LEAST_TO_FUSE", 2**30)
    torch.testing.assert_close(fused, weighed(), rtol=1e-6, atol=1e-6)


def test_float64_beyond_the_effort_is_judged_as_far_as_its_bounds_allow():
    a, b = product(torch.float64, rows=600)
    narrow = {"float32": lambda a, b: (a.float() @ b.float()).double()}
    with accuracy.limits(effort=1e6):
        products = accuracy.compare(torch.mm, a, b, backends=narrow)
        softmax = accuracy.compare(lambda x: x.softmax(-1), a @ b / 16, backends=[])["eager"]
    assert [x.verdict for x in products.values()] == ["within_budget", "inaccurate"]
    assert softmax.verdict == "undecided"
    assert "limits(effort" in softmax.reason


def test_a_few_rows_of_attention_gradients_that_cancel_are_no_alarm():
    def flash(*tensors):
        q, k, v, upstream = (x.float() for x in tensors)
        weights = (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1)
        result = (weights.bfloat16().float() @ v).bfloat16()
        pull = weights * (upstream @ v.mT - (upstream * result).sum(-1, True))
        pull, weights = (x.bfloat16().float() for x in (pull, weights))
        return [x.bfloat16() for x in (pull @ k / 8, pull.mT @ q / 8, weights.mT @ upstream)]

    def written_out(q, k, v):
        scores = (q.float() @ k.float().mT / 8).masked_fill(hidden, -torch.inf)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    hidden = torch.ones(8, 8, dtype=torch.bool).triu(1)
    inputs = normal(*[(32, 16, 8, 64)] * 4, dtype=torch.bfloat16)
    for fn in (causal, written_out):
        accuracy.assert_accurate(with_gradients(fn), *inputs, backend=flash, strict=True)


def test_the_layout_of_a_tile_is_not_taken_for_that_of_an_input():
    x, scales = normal((2, 1024, 1024), (2, 1, 1))
    swapped = (x * scales.flip(0)).softmax(-1)
    found = accuracy.compare(lambda x, s: (x * s).softmax(-1), x, scales, backends={"it": swapped})
    assert not found["it"].ok
    assert "layout" not in [cause.name for cause in found["it"].causes]


@pytest.mark.parametrize("fault", ["strides of input 1 ignored", "input 1 read transposed"])
def test_a_misread_input_is_found_from_a_tile_of_a_finished_output(fault):
    a, b = product(terms=1024)
    given = b.mT.contiguous().mT if fault.startswith("strides") else b
    (cause,) = accuracy.compare(torch.mm, a, given, backends={"it": a @ b.mT})["it"].causes
    assert cause.name == "layout"
    assert fault in cause.evidence
