"""The cost of `assert_accurate` on kernels of real sizes, beside a check in float64.

    python benchmarks/full_size.py [--match TEXT]     # float32 on one CPU thread
    python benchmarks/full_size.py --device cuda      # bfloat16 on a GPU

Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import accuracy
from accuracy.oracle.program import tensors_of
from accuracy.tables import text_table

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.speed import resident_memory

GIB = 2**30
CPU_RATIO, CPU_GROWTH, CPU_MEMORY = 8, 12, 1
GPU_MEMORY, HOST_MEMORY, FIRST_CALL, CAUSE = 8, 4, 15, 5

causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)


def with_gradients(fn: Callable[..., Tensor], *, result: bool = False) -> Callable[..., Any]:
    """A function of `fn`'s inputs and then the upstream gradient."""

    def gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        output = fn(*inputs)
        return *[output.detach()] * result, *torch.autograd.grad(output, inputs, tensors[-1])

    return gradients


def cross_entropy_gradient(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(logits, target), logits)[0]


@dataclass(frozen=True)
class Work:
    name: str
    fn: Callable[..., Any]
    #: A shape for each float input, and for an integer one its length and its bound.
    shapes: Sequence[Any]
    seconds: float = 0.0
    #: The inputs that a float64 rerun cuts along their first dimension, and into how many parts.
    cut: Sequence[int] = (0,)
    parts: int = 4
    #: The dtype of its inputs, where that is not the device's usual one.
    dtype: torch.dtype | None = None

    def inputs(self, device: str, dtype: torch.dtype, times: int = 1) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        options: dict[str, Any] = {"generator": generator, "device": device}
        return [
            torch.randint(shape.stop, [shape.start], **options)
            if isinstance(shape, range)
            else torch.randn(shape[0] * (times if i in self.cut else 1), *shape[1:], **options).to(
                self.dtype or dtype
            )
            for i, shape in enumerate(self.shapes)
        ]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def float8_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float64:
        return a @ b.T
    scale = torch.full((), 0.3, device=a.device)
    return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)


def int8_rows(x: Tensor) -> Tensor:
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x.float() / scales).round() * scales).to(x.dtype)


def of_heads(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The fused kernels want a batch dimension."""
    return lambda *qkv: fn(*(x[None] for x in qkv))[0]


attention, QKV = of_heads(causal), (0, 1, 2)
ON_A_CPU = [
    Work("1024³ product", torch.mm, [(1024, 1024)] * 2),
    Work("softmax, 1024 × 4096", lambda x: x.softmax(-1), [(1024, 4096)]),
    Work(
        "layer norm, 1024 × 4096",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [(1024, 4096), (4096,), (4096,)],
    ),
    Work("causal attention, 4 × 1,024 × 64", attention, [(4, 1024, 64)] * 3, cut=QKV),
]
ON_A_GPU = [
    Work("8192³ product", torch.mm, [(8192, 8192)] * 2, 0.5),
    Work("8192³ float8 product", float8_product, [(8192, 8192)] * 2, 1, dtype=torch.float8_e4m3fn),
    Work("int8 quantizer, 8192 × 4096", int8_rows, [(8192, 4096)], 1),
    Work("causal attention, 32 × 8,192 × 128", attention, [(32, 8192, 128)] * 3, 1.5, QKV, 32),
    Work("causal attention, 8 × 32,768 × 128", attention, [(8, 32768, 128)] * 3, 4, QKV, 8),
    Work(
        "attention's gradients, 16 × 2,048 × 128",
        with_gradients(attention),
        [(16, 2048, 128)] * 4,
        1.5,
        (*QKV, 3),
    ),
    Work(
        "RMSNorm and its gradients, 8192 × 4096",
        with_gradients(rms_norm, result=True),
        [(8192, 4096), (4096,), (8192, 4096)],
        0.5,
        (0, 2),
    ),
    Work(
        "cross entropy's gradient, 1024 × 128,256",
        cross_entropy_gradient,
        [(1024, 128256), range(1024, 128256)],
        1,
        (0, 1),
    ),
    Work(
        "convolution, 16 × 128 × 56 × 56",
        functools.partial(F.conv2d, padding=1),
        [(16, 128, 56, 56), (128, 128, 3, 3)],
        0.5,
    ),
]


def timed(
    call: Callable[[], Any], repeats: int = 1, clock: Callable[[], float] = time.perf_counter
) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(clock() - start)
    return min(times)


def risen(samples: list[int]) -> float:
    return (max(samples) - samples[0]) / GIB


def widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in inputs]


def on_a_cpu(work: Work) -> tuple[list[Any], bool]:
    def by_hand(inputs: list[Tensor]) -> None:
        torch.testing.assert_close(
            work.fn(*inputs), work.fn(*widened(inputs)).float(), atol=1e-3, rtol=1e-3
        )

    def ours(inputs: list[Tensor]) -> None:
        accuracy.assert_accurate(work.fn, *inputs)

    small, large = (work.inputs("cpu", torch.float32, times) for times in (1, 10))
    hand, cost = (timed(functools.partial(x, small), 5, time.thread_time) for x in (by_hand, ours))
    with resident_memory(0.01) as samples:
        growth = timed(functools.partial(ours, large), 3, time.thread_time) / cost
    met = cost / hand <= CPU_RATIO and growth <= CPU_GROWTH and risen(samples) < CPU_MEMORY
    return [work.name, hand, cost, cost / hand, growth, risen(samples)], met


def on_a_gpu(work: Work) -> tuple[list[Any], bool]:
    inputs = work.inputs("cuda", torch.bfloat16)
    outputs = tensors_of(work.fn(*inputs))

    def in_float64() -> None:
        for part in range(work.parts):
            work.fn(
                *widened(
                    [
                        x.chunk(work.parts)[part] if i in work.cut else x
                        for i, x in enumerate(inputs)
                    ]
                )
            )

    def ours() -> None:
        accuracy.assert_accurate(work.fn, *inputs)

    def with_a_fault() -> None:
        with suppress(AssertionError):
            accuracy.assert_accurate(work.fn, *inputs, backend=[x * 1.25 for x in outputs])
            raise SystemExit(f"{work.name}: a result a quarter too large passed")

    kernel = timed(lambda: work.fn(*inputs), 2)
    with resident_memory(0.01) as samples:
        first = timed(ours)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        cost = timed(ours) - kernel
    used = (torch.cuda.max_memory_allocated() - before) / GIB
    cause = timed(with_a_fault) - cost
    met = cost <= work.seconds and first - cost <= FIRST_CALL and cause <= CAUSE
    row = [work.name, timed(in_float64, 2), cost, work.seconds, first, cause, used, risen(samples)]
    return row, met and used <= GPU_MEMORY and risen(samples) <= HOST_MEMORY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--match", default="", help="only the work with this in its name")
    options = parser.parse_args()
    if options.device == "cuda":
        print(torch.cuda.get_device_name())
        works, measure = ON_A_GPU, on_a_gpu
        header = ["float64 s", "ours s", "at most", "first s", "cause s", "GPU GiB", "host GiB"]
    else:
        torch.set_num_threads(1)
        works, measure = ON_A_CPU, on_a_cpu
        header = ["by hand s", "ours s", "ratio", "cost of 10×", "GiB at 10×"]
    results = [measure(work) for work in works if options.match in work.name]
    rows = [[*row, "met" if met else "MISSED"] for row, met in results]
    print(text_table(["work", *header, "targets"], rows))
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
