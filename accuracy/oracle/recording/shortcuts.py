"""Quicker stand-ins for eager kernels, for recordings whose eager result nobody will read.

A CPU without half-precision instructions takes 20 times longer over a bfloat16 product than over
a float64 one. The same product in float32, rounded once, may differ from eager's in the last bit,
so a recording in which Python went on to look at any value must be made again without it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy.oracle.program import collect, substitute

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_HALVES = (torch.float16, torch.bfloat16)
_LEAST_TERMS = 2**22


def applies(op: Any, args: Sequence[Any]) -> bool:
    if op not in _PRODUCTS:
        return False
    a, b = args[-2:]
    alike = all(x.dtype == a.dtype and x.layout == torch.strided for x in collect(args, Tensor))
    large = a.numel() * b.shape[-1:].numel() >= _LEAST_TERMS
    return alike and large and a.is_cpu and a.dtype in _HALVES


def call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not applies(op, args):
        return op(*args, **kwargs)
    return op(*substitute(args, Tensor, Tensor.float), **kwargs).to(args[-1].dtype)
