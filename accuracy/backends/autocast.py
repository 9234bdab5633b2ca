"""Eager under `torch.autocast`, which runs some operators in a half format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accuracy.backends.devices import device_of
from accuracy.backends.prepared import Prepared, Skipped
from accuracy.floats import parse_dtype
from accuracy.floats.numerics import Numerics
from accuracy.internals import TorchDispatchMode, tree_leaves
from accuracy.oracle.recording.isolation import copy_inputs, isolated, uncompiled
from accuracy.oracle.recording.recorder import record


class _Dtypes(TorchDispatchMode):
    """Notes the dtype of every tensor that an operator returns."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[torch.dtype] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.seen += [t.dtype for t in tree_leaves(output) if isinstance(t, Tensor)]
        return output


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...], dtype: str) -> Prepared:
    device = device_of(inputs, fn).type
    working = parse_dtype(dtype)

    def call(*inputs: Any) -> Any:
        with torch.autocast(device, working):
            return fn(*inputs)

    def dtypes(run: Callable[..., Any]) -> list[torch.dtype]:
        copies, mode = copy_inputs(inputs), _Dtypes()
        with isolated(fn, inputs=inputs), uncompiled(), mode:
            run(*copies)
        return mode.seen

    if dtypes(call) == dtypes(fn):
        raise Skipped(f"autocast changes the dtype of none of these operators on {device}")
    return Prepared(
        call, Numerics(intermediates=working), record=lambda *inputs: record(call, inputs)
    )
