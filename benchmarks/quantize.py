"""`floats.quantize` against torchao's eager code for the same format. Its target is no slower.

On a GPU it also times the judging of a float8 product of 8192³, whose target is 1 s.

python benchmarks/quantize.py [--device cuda] [--size 4096]
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, Int8Tensor, PerBlock, PerRow, PerTensor
from torchao.quantization.quantize_.common import KernelPreference
from torchao.quantization.utils import (
    get_groupwise_affine_qparams,
    groupwise_affine_quantize_tensor_from_qparams,
)

import accuracy
from accuracy import floats
from accuracy.tables import text_table


def _nvfp4(x: Tensor) -> Any:
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().amax()))


def _int4(x: Tensor) -> Any:
    scales, zeros = get_groupwise_affine_qparams(x, 4, 128, x.dtype)
    return groupwise_affine_quantize_tensor_from_qparams(x, scales, zeros, 4, 128)


_float8 = partial(Float8Tensor.from_hp, kernel_preference=KernelPreference.TORCH)
TORCHAO: dict[str, Callable[[Tensor], Any]] = {
    "mxfp8": partial(to_mx, elem_dtype=torch.float8_e4m3fn, block_size=32),
    "mxfp6": partial(to_mx, elem_dtype="fp6_e2m3", block_size=32),
    "mxfp4": partial(to_mx, elem_dtype=torch.float4_e2m1fn_x2, block_size=32),
    "nvfp4": _nvfp4,
    "float8_tensor": partial(_float8, granularity=PerTensor()),
    "float8_row": partial(_float8, granularity=PerRow()),
    "float8_tile128": partial(_float8, granularity=PerBlock([128, 128])),
    "int8_row": partial(Int8Tensor.from_hp, granularity=PerRow()),
    "int4_group128_affine": _int4,
}


def seconds(work: Callable[[], Any], device: str, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def float8_products(size: int = 8192) -> list[list[Any]]:
    a, b = (torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn) for _ in "ab")
    product, rows = partial(torch._scaled_mm, out_dtype=torch.bfloat16), []
    shapes = {"tensor": [(), ()], "row": [(size, 1), (1, size)]}
    for name, pair in shapes.items():
        scales = [torch.rand(shape, device="cuda") + 0.5 for shape in pair]
        judge = partial(accuracy.assert_accurate, product, a, b.T, *scales)
        rows.append([f"float8 product, {name} scales", seconds(judge, "cuda", repeats=2)])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=4096)
    options, rows = parser.parse_args(), []
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.randn(options.size, options.size, device=options.device).to(dtype)
        for name, theirs in TORCHAO.items():
            calls = partial(floats.quantize, x, name), partial(theirs, x)
            ours, baseline = (1e3 * seconds(call, options.device) for call in calls)
            rows.append([name, floats.dtype_name(dtype), ours, baseline, ours / baseline])
    print(text_table(["format", "input", "quantize, ms", "torchao, ms", "ratio"], rows))
    if options.device != "cpu":
        rows += (products := float8_products())
        print(text_table(["judging", "s"], products))
    return int(any(row[-1] > 1 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
