"""What a linear layer means when torchao quantizes its input to an MX format on the way in.

torchao's other tensors mean the operators that they run. This one reads the bits of rounded
floats, which true values do not have, so the specification of the format stands in for it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accuracy.floats import format_of, quantize

_ELEMENTS = {"fp6_e2m3": "float6_e2m3", "fp6_e3m2": "float6_e3m2"}


def applies(func: Any, args: Any) -> bool:
    if func is not F.linear or len(args) < 2 or type(args[1]).__name__ != "MXTensor":
        return False
    return type(args[0]).__name__ != "MXTensor" and bool(getattr(args[1], "act_quant_kwargs", None))


def linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    options = weight.act_quant_kwargs
    packed = options.elem_dtype == torch.float4_e2m1fn_x2
    element = "float4_e2m1" if packed else _ELEMENTS.get(options.elem_dtype, options.elem_dtype)
    fmt = replace(format_of("mxfp8"), element=format_of(element), block=(options.block_size,))
    rounded = quantize(x, fmt, scale_rounding=options.scaling_mode.name.lower()).dequantize()
    return F.linear(rounded, weight.dequantize(x.dtype), bias)
