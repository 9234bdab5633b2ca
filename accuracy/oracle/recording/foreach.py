"""The operators that optimizers apply to lists of tensors, as one call for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accuracy.internals import OpOverload

_PREFIX = "_foreach_"
#: Those whose single form has another name.
_SINGLES = {
    "norm": "linalg_vector_norm",
    "powsum": "linalg__powsum",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}
#: The last argument of these is a keyword of the single form.
_KEYWORDS = {
    "addcmul": (3, "value"),
    "addcdiv": (3, "value"),
    "norm": (2, "dtype"),
    "powsum": (2, "dtype"),
}


def _single(name: str) -> str:
    base = name.removeprefix(_PREFIX).removesuffix("_")
    return _SINGLES.get(base, base) + "_" * name.endswith("_")


def is_foreach(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    listed = op.namespace == "aten" and name.startswith(_PREFIX)
    return listed and hasattr(torch.ops.aten, _single(name))


def _plainly(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    if isinstance(kwargs.get("value"), Tensor):
        kwargs = kwargs | {"value": kwargs["value"].item()}
    return op(*args, **kwargs)


def for_each(
    name: str, args: Any, kwargs: dict[str, Any], call: Callable[..., Tensor] = _plainly
) -> list[Tensor] | None:
    """Do what the operator of this name does, through a `call` of its single form for each."""
    single = _single(name)
    place, keyword = _KEYWORDS.get(name.removeprefix(_PREFIX).removesuffix("_"), (len(args), ""))
    if len(args) > place:
        args, last = args[:place], args[place]
        kwargs = kwargs | {
            keyword: last.unbind() if isinstance(last, Tensor) and last.ndim else last
        }
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    op, results = getattr(torch.ops.aten, single), []
    for k in range(count):
        named = {key: _entry(x, k) for key, x in kwargs.items()}
        results.append(call(op, single, [_entry(x, k) for x in args], named))
    return None if name.endswith("_") else results


def _entry(argument: Any, place: int) -> Any:
    return argument[place] if isinstance(argument, list | tuple) else argument
