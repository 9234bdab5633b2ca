"""The operators that optimizers apply to lists of tensors, as one call for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accuracy.internals import OpOverload

aten = torch.ops.aten

_PREFIX = "_foreach_"
#: Those whose single form has another name.
_SINGLES = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


@functools.cache
def one_by_one(op: OpOverload) -> Callable[..., list[Tensor] | None] | None:
    """A function that does what `op` does, if that is such an operator."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.startswith(_PREFIX):
        return None
    base, in_place = name.removeprefix(_PREFIX).removesuffix("_"), name.endswith("_")
    single = getattr(aten, _SINGLES.get(base, base) + "_" * in_place, None)
    if single is None:
        return None

    def run(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        if base in ("addcmul", "addcdiv") and len(args) > 3:
            args, value = args[:3], args[3]
            kwargs["value"] = value.tolist() if isinstance(value, Tensor) else value
        elif base == "norm" and len(args) > 2:
            args, kwargs["dtype"] = args[:2], args[2]
        count = next(len(x) for x in args if isinstance(x, list | tuple))
        results = [
            single(*(_entry(x, k) for x in args), **{n: _entry(x, k) for n, x in kwargs.items()})
            for k in range(count)
        ]
        return None if in_place else results

    return run


def _entry(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument
