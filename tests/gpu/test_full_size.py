"""Real kernels at real sizes: the sound ones pass, and each faulty one gets its cause."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import accuracy
from benchmarks.full_size import causal, cross_entropy_gradient, with_gradients

pytestmark = pytest.mark.gpu

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def normal(dtype, *shapes, scale=1.0, mean=0.0):
    """Inputs to come. `scale` and `mean` are those of the first."""

    def inputs():
        generator = torch.Generator("cuda").manual_seed(0)
        first, *rest = (torch.randn(x, generator=generator, device="cuda") for x in shapes)
        return [x.to(dtype) for x in (first * scale + mean, *rest)]

    return inputs


def square(dtype, size):
    return normal(dtype, (size, size), (size, size))


def rows(dtype, **options):
    return normal(dtype, (8192, 4096), (4096,), **options)


def heads(dtype, count=3, length=4096):
    return normal(dtype, *[(1, 16, length, 128)] * count)


def logits():
    return *normal(BRAIN, (1024, 128256))(), torch.arange(1024, device="cuda") * 125


def transposed():
    a, b = square(BRAIN, 4096)()
    return a, b.mT


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def layer_norm(x, weight, bias=None):
    return F.layer_norm(x, weight.shape, weight, bias)


def softmax(x):
    return x.softmax(-1)


def swiglu(a, b):
    return F.silu(a) * b


def written_out(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    scores = q.float() @ k.float().transpose(-1, -2) / q.shape[-1] ** 0.5
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def fused(backend, fn=causal):
    def kernel(*inputs):
        with sdpa_kernel(backend):
            return fn(*inputs)

    return kernel


def from_module(module, name, *rest, **options):
    """Imported when it runs, since neither Triton nor Liger comes with this project."""
    return lambda *x: getattr(importlib.import_module(module), name)(*x, *rest, **options)


triton = partial(from_module, "tests.gpu.triton_kernels")
liger = partial(from_module, "liger_kernel.transformers.functional")
conv, upstream = partial(F.conv2d, padding=1), (8192, 4096)
images = (16, 128, 56, 56), (128, 128, 3, 3)
FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION

SOUND = {
    "cublas bfloat16": (torch.mm, square(BRAIN, 8192), "eager"),
    "cublas float16 with a bias": (
        F.linear,
        normal(HALF, (4, 2048, 4096), (4096, 4096), (4096,)),
        "eager",
    ),
    "cublas float32": (torch.mm, square(SINGLE, 4096), "eager"),
    "cublas batched": (torch.bmm, normal(BRAIN, (64, 1024, 128), (64, 128, 1024)), "eager"),
    "cublas long sums": (torch.mm, normal(BRAIN, (128, 65536), (65536, 256)), "eager"),
    "cublas against float64": (
        lambda a, b: (a.double() @ b.double()).to(a.dtype),
        square(BRAIN, 4096),
        torch.mm,
    ),
    "cublas gradients": (with_gradients(F.linear), normal(BRAIN, *[(4096, 4096)] * 3), "eager"),
    "cudnn": (conv, normal(BRAIN, *images), "eager"),
    "cudnn gradients": (with_gradients(conv), normal(HALF, *images, images[0]), "eager"),
    **{x.name.lower(): (causal, heads(BRAIN), fused(x)) for x in FUSED},
    **{
        f"{x.name.lower()} gradients": (
            with_gradients(causal),
            heads(HALF, 4, 2048),
            fused(x, with_gradients(causal)),
        )
        for x in FUSED
    },
    "grouped queries": (
        partial(causal, enable_gqa=True),
        normal(BRAIN, (2, 32, 2048, 128), *[(2, 8, 2048, 128)] * 2),
        "eager",
    ),
    "attention against its formula": (written_out, heads(BRAIN, 3, 2048), causal),
    "layer norm gradients": (
        with_gradients(layer_norm),
        normal(BRAIN, upstream, (4096,), (4096,), upstream),
        "eager",
    ),
    "cross entropy": (F.cross_entropy, logits, "eager"),
    "inductor rms norm": (llama_norm, rows(BRAIN), "inductor"),
    "inductor swiglu": (swiglu, square(BRAIN, 8192), "inductor"),
    "inductor softmax": (softmax, normal(SINGLE, upstream), "inductor"),
    "liger rms norm": (llama_norm, rows(BRAIN), liger("liger_rms_norm", 1e-5)),
    "liger rms norm gradients": (
        with_gradients(llama_norm),
        normal(BRAIN, upstream, (4096,), upstream),
        with_gradients(liger("liger_rms_norm", 1e-5, in_place=False)),
    ),
    "liger layer norm": (
        layer_norm,
        normal(HALF, upstream, (4096,), (4096,)),
        liger("liger_layer_norm", 1e-5),
    ),
    "liger swiglu": (swiglu, square(BRAIN, 4096), liger("liger_swiglu")),
    "liger cross entropy gradient": (
        cross_entropy_gradient,
        logits,
        lambda x, target: torch.autograd.grad(
            liger("liger_cross_entropy")(x.requires_grad_() * 1, target), x
        )[0],
    ),
    "triton product": (torch.mm, normal(HALF, (4100, 4120), (4120, 4096)), triton("product")),
    "triton tf32x3": (torch.mm, square(SINGLE, 2048), triton("product", precision="tf32x3")),
    "triton attention": (causal, heads(BRAIN), triton("causal_attention")),
    "triton rms norm": (rms_norm, rows(HALF, scale=100), triton("norm")),
    "triton layer norm": (layer_norm, rows(SINGLE, mean=300), triton("norm", centre=True)),
    "triton softmax": (softmax, normal(HALF, (8192, 5000)), triton("softmax")),
    "triton gelu": (F.gelu, normal(SINGLE, upstream), triton("gelu")),
}
FAULTY = {
    "one tile in thousands": (
        torch.mm,
        square(BRAIN, 8192),
        triton("product", lost_tile=5000),
        "logic",
    ),
    "a dropped tail of K": (
        torch.mm,
        normal(BRAIN, (4096, 4120), (4120, 4096)),
        triton("product", whole_steps=True),
        "tail",
    ),
    "the last rows unwritten": (
        torch.mm,
        normal(BRAIN, (4100, 4096), (4096, 4096)),
        triton("product", whole_tiles=True),
        "tail",
    ),
    "a half accumulator": (
        torch.mm,
        square(HALF, 4096),
        triton("product", half_sum=True),
        "narrow_accumulator",
    ),
    "tf32 for float32": (
        torch.mm,
        square(SINGLE, 4096),
        triton("product", precision="tf32"),
        "precision_leak",
    ),
    "a truncating cast": (
        torch.mm,
        square(BRAIN, 4096),
        triton("product", truncate=True),
        "biased_rounding",
    ),
    "strides ignored": (torch.mm, transposed, triton("product", strides=False), "layout"),
    "a scale 2% off": (causal, heads(BRAIN), triton("causal_attention", scale=1.02), "logic"),
    "a mask off by one": (causal, heads(BRAIN), triton("causal_attention", ahead=1), "logic"),
    "gradients with a scale 5% off": (
        with_gradients(causal),
        heads(BRAIN, 4, 2048),
        with_gradients(partial(causal, scale=1.05 / 128**0.5)),
        "logic",
    ),
    "a scale 2% off over a long context": (
        causal,
        normal(BRAIN, *[(1, 2, 32768, 128)] * 3),
        triton("causal_attention", scale=1.02),
        "logic",
    ),
    "another epsilon": (rms_norm, rows(HALF, scale=0.01), triton("norm", eps=1e-6), "logic"),
    "squares in float16": (
        rms_norm,
        rows(HALF, scale=60),
        triton("norm", half_squares=True),
        "early_overflow",
    ),
    "a one-pass variance": (
        layer_norm,
        rows(SINGLE, mean=300),
        triton("norm", centre=True, one_pass=True),
        "cancellation",
    ),
    "tanh for erf": (F.gelu, normal(SINGLE, upstream), triton("gelu", tanh=True), "approximation"),
    "a softmax without its shift": (
        softmax,
        normal(SINGLE, upstream, scale=20),
        triton("softmax", shift=False),
        "early_overflow",
    ),
    "padding counted": (
        softmax,
        normal(HALF, (8192, 5000)),
        triton("softmax", padding=0.0),
        "tail",
    ),
}


@pytest.fixture(autouse=True)
def _freed():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(name):
    if name.startswith("liger"):
        pytest.importorskip("liger_kernel")
    fn, inputs, kernel = SOUND[name]
    accuracy.assert_accurate(fn, *inputs(), backend=kernel, strict=name != "triton gelu")


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_kernel_fails_with_its_cause(name):
    fn, inputs, kernel, cause = FAULTY[name]
    with pytest.raises(AssertionError, match=rf"is (inaccurate|wrong): .*\n  cause: {cause}:"):
        accuracy.assert_accurate(fn, *inputs(), backend=kernel)


def test_few_elements_of_flash_attention_are_unconstrained():
    kernels = {"flash": fused(SDPBackend.FLASH_ATTENTION)}
    assert (
        accuracy.compare(causal, *heads(BRAIN)(), backends=kernels)["flash"].unconstrained < 0.001
    )
