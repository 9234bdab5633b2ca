"""Tiles change nothing but the memory that is used."""

import itertools
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.budget import Budget
from accuracy.inputs import opinfo
from accuracy.oracle import limits
from accuracy.oracle.evaluation.intervals import Intervals
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.rules import stages
from accuracy.oracle.tiles.tiling import Tiling
from accuracy.oracle.truth.api import settle
from benchmarks.full_size import causal, cross_entropy_gradient, rms_norm, with_gradients


def normal(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(x.stop, [x.start], generator=generator)
        if isinstance(x, range)
        else torch.randn(x, generator=generator).to(dtype)
        for x in shapes
    ]


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def written_out(q, k, v):
    hidden = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v


def rotary(x):
    angles = torch.outer(torch.arange(x.shape[-2]).float(), 0.7 ** torch.arange(8).float()).to(
        x.device
    )
    cos, sin = (torch.cat([f(angles)] * 2, -1).to(x.dtype) for f in (torch.cos, torch.sin))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def add_and_norm(x, residual, weight):
    residual += x
    return rms_norm(residual, weight)


ROWS, HEADS = (96, 80), (2, 2, 64, 16)
PROGRAMS = {
    "product": (torch.mm, [(96, 40), (40, 80)]),
    "linear and its gradients": (
        with_gradients(F.linear, result=True),
        [ROWS, (72, 80), (72,), (96, 72)],
    ),
    "two layers": (lambda x, a, b: F.gelu(x @ a) @ b, [(96, 32), (32, 80), (80, 32)]),
    "softmax": (partial(torch.softmax, dim=-1), [ROWS]),
    "softmax of columns": (partial(torch.log_softmax, dim=0), [ROWS]),
    "layer norm and its gradients": (
        with_gradients(layer_norm, result=True),
        [ROWS, (80,), (80,), ROWS],
    ),
    "rms norm's gradients": (with_gradients(rms_norm), [ROWS, (80,), ROWS]),
    "group norm": (lambda x: F.group_norm(x, 4), [(8, 8, 12, 12)]),
    "add and norm in place": (add_and_norm, [ROWS, ROWS, (80,)]),
    "cross entropy": (F.cross_entropy, [ROWS, range(96, 80)]),
    "cross entropy's gradient": (cross_entropy_gradient, [ROWS, range(96, 80)]),
    "attention": (causal, [HEADS] * 3),
    "attention's gradients": (with_gradients(causal), [HEADS] * 4),
    "attention written out": (written_out, [HEADS, (2, 1, 64, 16), (2, 1, 64, 16)]),
    "rotary": (rotary, [(2, 4, 64, 16)]),
    "convolution": (partial(F.conv2d, padding=1), [(8, 4, 10, 10), (8, 4, 3, 3)]),
    "convolution's gradients": (
        with_gradients(partial(F.conv2d, padding=1)),
        [(8, 4, 8, 8), (4, 4, 3, 3), (8, 4, 8, 8)],
    ),
    "convolution of one image": (
        partial(F.conv2d, stride=2, padding=(3, 1), dilation=2),
        [(1, 2, 61, 20), (3, 2, 3, 3)],
    ),
    "outer sum": (lambda x, y: (x + y).tanh(), [(96, 1), (1, 80)]),
    "largest of rows": (lambda x: (x * 3).topk(4), [ROWS]),
}


each_program = pytest.mark.parametrize("name", PROGRAMS)
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@contextmanager
def tiles_of(size, device="cpu"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(limits._TILE, device, size)
        yield


def assert_agree(first, second):
    for a, b in zip(first, second, strict=True):
        assert (a.status, a.shape) == (b.status, b.shape), (a.reason, b.reason)
        x, y = a.value.cpu(), b.value.cpu()
        same = (x == y) | (x.isnan() & y.isnan())
        if x.is_floating_point() or x.is_complex():
            apart = (x - y + (a.residual.cpu() - b.residual.cpu())).abs()
            same |= apart <= a.radius.cpu() + b.radius.cpu()
        assert same.all() or (a.tied and b.tied)


def assert_alike(whole, tiled, count):
    # A convolution by FFT is granted the size of a channel, which a few lines only estimate.
    rtol = 0.3 if whole.program.steps[-1].name == "aten.convolution" else 0.02
    for place in range(count):
        for name in ("deviation", "common"):
            a, b = (getattr(x.allowance(place), name).cpu() for x in (whole, tiled))
            least = 0.02 * float(whole.allowance(place).deviation.nan_to_num(0, 0).mean())
            torch.testing.assert_close(b, a, rtol=rtol, atol=least, equal_nan=True)


@each_program
@each_dtype
def test_true_values_and_budgets_are_those_of_the_whole(name, dtype):
    fn, shapes = PROGRAMS[name]
    program = record(fn, normal(*shapes, dtype=dtype), None)
    truth, budget = settle(program), Budget(program)
    with tiles_of(1024):
        tiling = Tiling(program)
        assert len(tiling.tiles) + sum(map(len, tiling.kept.values())) >= 4
        assert_agree(truth, settle(program))
        assert_alike(budget, Budget(tiling), len(program.outputs))


@each_program
@each_dtype
def test_verdicts_are_those_of_the_whole(name, dtype):
    fn, shapes = PROGRAMS[name]
    inputs = normal(*shapes, dtype=dtype)
    first, *rest = record(fn, inputs, None).replay()
    spoiled = first.clone(memory_format=torch.contiguous_format)
    spoiled.view(-1)[first.numel() // 3] += 8
    faults = {"one element": spoiled, "a factor": first * (1 + 64 * torch.finfo(dtype).eps)}
    backends = {
        label: [x, *rest][: len(tensors_of(fn(*normal(*shapes))))] for label, x in faults.items()
    }

    def judged():
        result = accuracy.compare(fn, *inputs, backends=backends)
        return {
            label: (
                x.verdict,
                x.count,
                x.worst_index and x.parts[0].worst_index,
                pytest.approx(x.rmse, rel=1e-3),
            )
            for label, x in result.items()
        }

    whole = judged()
    with tiles_of(1024):
        assert judged() == whole
    assert whole["one element"][0] in ("inaccurate", "wrong")


def opinfo_programs(name, device="cpu", count=3):
    for sample in itertools.islice(opinfo.samples(name, torch.float32, device), 0, 3 * count, 3):
        try:
            program = record(sample.fn, sample.inputs, sample.kwargs)
        except accuracy.AccuracyError:
            continue
        if not program.undefined and sum(x.shape.numel() for x in program.leaves) < 20_000:
            yield program


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", opinfo.select())
def test_every_operator_can_be_cut_as_its_rule_says(name):
    for program in opinfo_programs(name) if opinfo.supports(name, "float32") else ():
        truth = settle(program)
        with tiles_of(max(program.outputs[0].shape.numel() // 4, 1) if program.outputs else 1):
            assert_agree(truth, settle(program))
            Budget(program).allowance(0) if program.outputs else None


@each_program
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_fused_intervals_hold_the_values_of_their_plain_twins(name, scale, monkeypatch):
    fn, shapes = PROGRAMS[name]
    inputs = [x * scale if x.is_floating_point() else x for x in normal(*shapes)]
    program = record(lambda x, *rest: fn(x / 3, *rest), inputs, None)
    with accuracy.limits(effort=0):
        fused = settle(program)
        monkeypatch.setattr(Intervals, "fused", {})
        plain = settle(program)
    for a, b in zip(fused, plain, strict=True):
        known = a.known & b.known
        assert known.double().mean() > 0.5
        assert ((a.value.double() - b.value.double()).abs() <= a.radius + b.radius)[known].all()


LONG = {
    "sum": lambda x, y: x.sum(),
    "mean of a vector": lambda x, y: x.flatten().mean(0, keepdim=True, dtype=torch.float32),
    "norm": lambda x, y: torch.linalg.vector_norm(x, 3, (0, 2)),
    "largest": lambda x, y: x.abs().max(),
    "logsumexp": lambda x, y: x.logsumexp((0, 1, 2)),
    "mean squared error": F.mse_loss,
    "summed loss": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="sum"),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_reduction_is_taken_in_groups(name, monkeypatch):
    fn, inputs = LONG[name], normal((60, 2, 70), (60, 2, 70))
    truth = accuracy.precise(fn, *inputs)
    monkeypatch.setattr(stages, "_LONGEST", 256)
    with accuracy.limits(memory=2**19):
        assert_agree([truth], [accuracy.precise(fn, *inputs)])
        result = accuracy.compare(fn, *inputs, backends={"off": fn(*inputs) * 1.001})
    assert [x.ok for x in result.values()] == [True, False]
