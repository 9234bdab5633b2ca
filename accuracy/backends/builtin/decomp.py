"""PyTorch's decompositions, applied again and again until no operator has one."""

from collections.abc import Callable
from typing import Any

import torch

from accuracy.backends.prepared import Skipped
from accuracy.internals import TorchDispatchMode, decomposition_table
from accuracy.oracle.recording.isolation import uncompiled


class _Decompose(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.used = False
        self.native: dict[str, None] = {}
        self.open: list[Any] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view:  # computes nothing, and must keep aliasing its argument
            return func(*args, **kwargs)
        # A decomposition may end in its own operator, or decline with NotImplemented.
        if func in decomposition_table and func not in self.open:
            self.open.append(func)
            try:
                with self:
                    output = decomposition_table[func](*args, **kwargs)
            finally:
                self.open.pop()
            if output is not NotImplemented:
                self.used = True
                return output
        self.native[str(func.overloadpacket)] = None
        return func(*args, **kwargs)


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        mode = _Decompose()
        gradients = torch.is_grad_enabled()
        # In inference mode, composite operators such as `linear` would arrive whole.
        with torch.inference_mode(False), torch.set_grad_enabled(gradients), uncompiled(), mode:
            output = fn(*inputs)
        if not mode.used:
            operators = ", ".join(mode.native) or "a function that computes nothing"
            raise Skipped(f"there is no decomposition for {operators}")
        return output

    return call
