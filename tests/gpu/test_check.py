"""`check` on published Triton kernels, forward and backward.

Triton compiles for each new size, so run these with many workers: `pytest -n 12`.
"""

import importlib
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import accuracy
from accuracy.cli import main

pytestmark = pytest.mark.gpu

BRAIN, HALF, SINGLE = torch.bfloat16, torch.float16, torch.float32
SECONDS = 20
ROWS, WIDTH, HEADS = (32, 256), (256,), (2, 64, 2, 32)


def liger(name, *rest, **options):
    return kernel_in("liger_kernel.transformers.functional", f"liger_{name}", *rest, **options)


def fla(module, name, *rest, **options):
    return kernel_in(f"fla.{module}", name, *rest, **options)


def kernel_in(module, name, *rest, **options):
    """Imported when it runs, since neither library comes with this project."""
    return lambda *x: getattr(importlib.import_module(module), name)(*x, *rest, **options)


def in_float32(fn):
    return lambda *x: fn(*(t.float() if t.is_floating_point() else t for t in x)).to(x[0].dtype)


def normalised(x):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)


def llama_norm(x, weight):
    return weight * normalised(x).to(x.dtype)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def swiglu(a, b):
    return F.silu(a) * b


def group_norm(x, weight, bias):
    return liger("group_norm", x.shape[1], 2, 1e-5)(x, weight, bias)


def causal_attention(q, k, v):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def labels():
    return torch.randint(256, (32,), device="cuda")


@dataclass
class Kernel:
    fn: object
    kernel: object
    #: The shapes of the inputs, or functions that make them.
    inputs: tuple
    dtype: torch.dtype = BRAIN
    options: dict = field(default_factory=dict)

    def check(self, seconds=SECONDS, **options):
        torch.manual_seed(0)
        inputs = [
            x() if callable(x) else torch.randn(x, device="cuda", dtype=self.dtype)
            for x in self.inputs
        ]
        options = {"grad": True, "numerics": "fast-math"} | self.options | options
        return accuracy.check(self.fn, *inputs, backend=self.kernel, seconds=seconds, **options)


KERNELS = {
    "liger rms_norm": Kernel(llama_norm, liger("rms_norm", 1e-6, in_place=False), (ROWS, WIDTH)),
    "liger rms_norm for gemma": Kernel(
        lambda x, w: (normalised(x) * (1 + w.float())).to(x.dtype),
        liger("rms_norm", 1e-6, 1.0, "gemma", False),
        (ROWS, WIDTH),
        HALF,
    ),
    "liger layer_norm": Kernel(layer_norm, liger("layer_norm", 1e-5), (ROWS, WIDTH, WIDTH), SINGLE),
    "liger group_norm": Kernel(
        lambda x, w, b: F.group_norm(x, 2, w, b), group_norm, ((4, 8, 64), (8,), (8,)), SINGLE
    ),
    "liger softmax": Kernel(lambda x: x.softmax(-1), liger("softmax"), (ROWS,), SINGLE),
    "liger swiglu": Kernel(swiglu, liger("swiglu"), (ROWS, ROWS)),
    "liger geglu": Kernel(
        lambda a, b: F.gelu(a, approximate="tanh") * b, liger("geglu"), (ROWS, ROWS)
    ),
    "liger relu_squared": Kernel(lambda x: x.relu().square(), liger("relu_squared"), (ROWS,), HALF),
    "liger dyt": Kernel(
        in_float32(lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta),
        liger("dyt"),
        (ROWS, (1,), WIDTH, WIDTH),
        options={"pin": {1: "all"}},
    ),
    "liger cross_entropy": Kernel(F.cross_entropy, liger("cross_entropy"), (ROWS, labels), SINGLE),
    "liger fused_linear_cross_entropy": Kernel(
        lambda x, w, y: F.cross_entropy(x @ w.T, y),
        liger("fused_linear_cross_entropy"),
        ((32, 64), (256, 64), labels),
        SINGLE,
    ),
    "fla rms_norm": Kernel(
        in_float32(lambda x, w: normalised(x) * w),
        fla("modules.norm.layernorm", "rms_norm", None, eps=1e-6),
        (ROWS, WIDTH),
    ),
    "fla layer_norm": Kernel(
        layer_norm, fla("modules.norm.layernorm", "layer_norm"), (ROWS, WIDTH, WIDTH), HALF
    ),
    "fla rms_norm_gated": Kernel(
        in_float32(lambda x, g, w: normalised(x) * w * F.silu(g)),
        fla("modules.norm.fused_norm_gate", "rms_norm_gated", None),
        (ROWS, ROWS, WIDTH),
    ),
    "fla l2norm": Kernel(
        lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6),
        fla("modules.norm.l2norm", "l2norm"),
        (ROWS,),
        SINGLE,
    ),
    "fla sigmoid": Kernel(torch.sigmoid, fla("modules.activations", "sigmoid"), (ROWS,), HALF),
    "fla logsigmoid": Kernel(F.logsigmoid, fla("modules.activations", "logsigmoid"), (ROWS,)),
    "fla swish": Kernel(F.silu, fla("modules.activations", "swish"), (ROWS,), SINGLE),
    "fla swiglu": Kernel(in_float32(swiglu), fla("modules.activations", "swiglu"), (ROWS, ROWS)),
    "fla cross_entropy": Kernel(
        lambda x, y: F.cross_entropy(x.float(), y, reduction="none"),
        lambda x, y: fla("modules.fused_cross_entropy.ops", "cross_entropy_loss")(x, y)[0],
        (ROWS, labels),
    ),
    "fla token_shift": Kernel(
        lambda x: F.pad(x, (0, 0, 1, -1)) - x,
        fla("modules.token_shift", "token_shift"),
        ((2, 32, 64),),
        SINGLE,
    ),
    "fla parallel_attn": Kernel(
        causal_attention, fla("ops.attn", "parallel_attn"), (HEADS, HEADS, HEADS)
    ),
}


@pytest.fixture(autouse=True)
def _one_configuration(monkeypatch):
    """Autotuning would compile some thirty kernels for each size."""
    tuner = pytest.importorskip("triton.runtime.autotuner").Autotuner
    usual = tuner.__init__

    def with_the_first(self, *args, **kwargs):
        usual(self, *args, **kwargs)
        self.configs = self.configs[:1]

    monkeypatch.setattr(tuner, "__init__", with_the_first)


#: The cause of each defect that docs/findings.md describes.
DEFECTS = {"liger group_norm": "cancellation", "liger cross_entropy": "layout"}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_passes_unless_it_has_a_known_defect(name):
    pytest.importorskip("liger_kernel.transformers" if name.startswith("liger") else "fla.modules")
    result = KERNELS[name].check()
    if name in DEFECTS:
        assert result.failures[0].measurement.causes[0].name == DEFECTS[name]
    else:
        assert result


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)

def get_inputs():
    return [torch.rand(256, 4096)]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton
import triton.language as tl

@triton.jit
def rows(x, out, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * n + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    row = tl.load(x + places{stray}, mask=inside, other={padding})
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, weights / tl.sum(weights, 0), mask=inside)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        assert x.shape[1] <= 8192
        x = x.contiguous()
        out = torch.empty_like(x)
        rows[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return out
"""


@pytest.mark.parametrize(
    ("padding", "stray", "objection"),
    [
        ('-float("inf")', "", ""),
        ("0.0", "", "beyond the budget"),
        ('-float("inf")', " + (n % 2).to(tl.int64) * 2**40", "illegal memory access"),
    ],
    ids=["sound", "padded with zeros", "stray access"],
)
def test_a_solution_in_triton(tmp_path, capsys, padding, stray, objection):
    problem, solution, script = (tmp_path / f"{x}.py" for x in ("problem", "solution", "script"))
    problem.write_text(PROBLEM)
    solution.write_text(SOLUTION.format(padding=padding, stray=stray))
    arguments = [problem, solution, "--seconds", "5", "--script", script]
    assert main(["check", *map(str, arguments)]) == bool(objection)
    assert objection in capsys.readouterr().err
    if objection:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert ("illegal memory" if stray else "the fault is still there") in done.stderr
