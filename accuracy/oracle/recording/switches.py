"""What PyTorch's own switches and arguments declare of one operator call."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from accuracy.floats.numerics import NAMED, Numerics
from accuracy.internals import OpOverload
from accuracy.oracle.program import Declaration
from accuracy.oracle.recording.functional import named_arguments

_OPERANDS = {"tf32": NAMED["tf32"], "bf16": Numerics(operands="bfloat16")}
_HALF_SUMS = Numerics(accumulator="float16")


@dataclass(frozen=True)
class _Switch:
    device: str
    #: Under `torch.backends`.
    path: str
    dtype: torch.dtype
    meanings: dict[Any, Numerics]


_SWITCHES = {
    "matmul": (
        _Switch("cuda", "cuda.matmul.fp32_precision", torch.float32, _OPERANDS),
        _Switch("cuda", "cuda.matmul.allow_fp16_accumulation", torch.float16, {True: _HALF_SUMS}),
        _Switch("cpu", "mkldnn.matmul.fp32_precision", torch.float32, _OPERANDS),
    ),
    **{
        family: (
            _Switch("cuda", f"cudnn.{family}.fp32_precision", torch.float32, _OPERANDS),
            _Switch("cpu", f"mkldnn.{family}.fp32_precision", torch.float32, _OPERANDS),
        )
        for family in ("conv", "rnn")
    },
}


def declarations(
    family: str, dtype: torch.dtype, op: Any, args: Any, kwargs: Any
) -> tuple[Declaration, ...]:
    """For a product that works in `dtype`, as the switches of its family stand now."""
    found = []
    for switch in _SWITCHES[family]:
        value = functools.reduce(getattr, switch.path.split("."), torch.backends)
        if dtype.to_real() == switch.dtype and value in switch.meanings:
            source = f"torch.backends.{switch.path} = {value!r}"
            found.append(Declaration(switch.device, switch.meanings[value], source))
    if isinstance(op, OpOverload) and named_arguments(op, args, kwargs).get("use_fast_accum"):
        found.append(Declaration("cuda", NAMED["fp8-fast-accum"], "use_fast_accum=True"))
    return tuple(found)
