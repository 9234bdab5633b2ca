"""Eager, with each matrix product summed as an H100's tensor cores sum it. It needs no GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.backends.prepared import Prepared, Skipped
from accuracy.floats.numerics import FAST_TENSOR_CORES, Numerics
from accuracy.floats.tensor_cores import TensorCore, hopper_core
from accuracy.oracle.program import collect
from accuracy.oracle.recording.functional import named_arguments
from accuracy.oracle.recording.isolation import uncompiled
from accuracy.oracle.rules.scalings import scalings
from accuracy.oracle.rules.table import aten, existing

FOLLOWS_NUMERICS = True

_SCALED = set(existing(aten, "_scaled_mm", "_scaled_mm_v2"))
#: The operators that it emulates, with the names of their factors.
_FACTORS = {
    **dict.fromkeys((aten.mm, aten.bmm, *_SCALED), ("self", "mat2")),
    **dict.fromkeys((aten.addmm, aten.addmm_), ("mat1", "mat2")),
    **dict.fromkeys((aten.baddbmm, aten.baddbmm_), ("batch1", "batch2")),
}
_UNUSED = (
    "fn has no matrix product in bfloat16, float16 or float8; float32 uses tensor cores only with "
    'numerics="tf32" or torch.backends.cuda.matmul.allow_tf32 = True'
)


class _OnTensorCores(internals.TorchDispatchMode):
    def __init__(self, numerics: Numerics) -> None:
        super().__init__()
        self.numerics, self.used = numerics, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, collect((args, kwargs), Tensor)
        if any(map(internals.is_wrapper, tensors)):
            return NotImplemented  # so that the products inside it come here
        packet = op.overloadpacket
        if packet not in _FACTORS or not all(map(internals.has_plain_memory, tensors)):
            return op(*args, **kwargs)
        named = named_arguments(op, args, kwargs)
        a, b = (named[name] for name in _FACTORS[packet])
        core = hopper_core(
            a.dtype,
            tf32=self.numerics.operands == "tf32"
            or torch.backends.cuda.matmul.fp32_precision == "tf32",
            fast=self.numerics.accumulator == FAST_TENSOR_CORES
            or bool(named.get("use_fast_accum")),
        )
        if core is None:
            return op(*args, **kwargs)
        self.used = True
        total = (_scaled if packet in _SCALED else _updated)(core, a, b, named)
        dtype = named.get("out_dtype") or a.dtype
        if dtype.itemsize == 1:
            total = total.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        result = total.to(a.device, dtype)
        if internals.schema(op).is_mutable:
            return named.get("out", named["self"]).resize_(result.shape).copy_(result)
        return result


def _updated(core: TensorCore, a: Tensor, b: Tensor, named: Mapping[str, Any]) -> Tensor:
    """alpha · total + beta · x in float32, where the GPU fuses the last product with the sum."""
    total = torch.empty(*a.shape[:-1], b.shape[-1], dtype=torch.float32, device="cpu")
    for k in range(len(a)) if a.ndim == 3 else [...]:
        total[k] = core.product(a[k], b[k])
    alpha, beta = named.get("alpha", 1), named.get("beta", 1)
    if beta == 0 or named.keys().isdisjoint({"mat1", "batch1"}):
        return total * alpha
    if alpha == beta == 1 and named["self"].ndim > 1:  # only a bias is added before the rounding
        total = total.to(named["self"].dtype).float()
    return _fused(total, total.new_tensor(alpha), named["self"].cpu().float() * beta)


def _fused(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a · b + c in float32, with no rounding of the product."""
    return (a.double() * b.double() + c.double()).float()


def _scaled(core: TensorCore, a: Tensor, b: Tensor, named: Mapping[str, Any]) -> Tensor:
    """Each kind of scale goes on in the order of the kernel that torch calls for it."""
    (rows, terms), columns = a.shape, b.shape[1]
    (scale_a, left), *_ = scalings(named, "a", rows)
    (scale_b, right), *_ = scalings(named, "b", columns)
    if left.swizzled or right.swizzled:
        raise Skipped("Hopper has no product with MX or NVFP4 scales")
    by_row = left.table(scale_a.cpu(), rows, terms)
    by_column = right.table(scale_b.cpu(), columns, terms).T
    bias = named.get("bias")
    bias = by_row.new_zeros(()) if bias is None else bias.cpu().float()
    if block := left.terms or right.terms:
        total = by_row.new_zeros(())
        for k, (x, y) in enumerate(zip(a.split(block, 1), b.split(block), strict=True)):
            part, row, column = core.product(x, y), by_row[:, k, None], by_column[k]
            factors = (part * row, column) if left.rows == right.rows else (part, row * column)
            total = _fused(*factors, total)
        return total + bias
    if left.rows or right.rows:
        return core.product(a, b) * by_column * by_row + bias
    return core.product(a, b) * (by_row * by_column) + bias


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...], numerics: Numerics) -> Prepared:
    def call(*inputs: Any) -> Any:
        mode, gradients = _OnTensorCores(numerics), torch.is_grad_enabled()
        # In inference mode, composite operators such as `linear` would arrive whole.
        with torch.inference_mode(False), torch.set_grad_enabled(gradients), uncompiled(), mode:
            output = fn(*inputs)
        if not mode.used:
            raise Skipped(_UNUSED)
        return output

    return Prepared(call, imitates="cuda")
