"""Following the numbers that torch's optimizers take out of tensors and compute with in Python."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from accuracy import internals
from accuracy.oracle.program import collect, substitute
from accuracy.oracle.recording.foreach import for_each
from accuracy.oracle.rules.optimizers import as_number

#: The functions that scale their last tensor by a number, and the keyword of that number.
_SCALING = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Number(float):
    """A float with the tensor that it came from. Arithmetic on it is done on the tensor."""

    tensor: Tensor
    __array_ufunc__ = None  # or a NumPy scalar would take it for a plain float
    __hash__ = float.__hash__

    def __new__(cls, tensor: Tensor) -> Number:
        with internals.no_torch_function(), internals.no_dispatch_modes():
            self = super().__new__(cls, tensor.item())
        self.tensor = tensor
        return self

    def __bool__(self) -> bool:
        return bool(self.tensor)


def _on_tensors(function: Callable[..., Tensor], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(x, int | float) for x in operands):
            return NotImplemented
        result = function(*as_tensors(operands[::-1] if reflected else operands))
        return Number(result) if result.is_floating_point() else bool(result)

    return method


for _name in "add sub mul truediv pow neg abs eq ne lt le gt ge".split():
    setattr(Number, f"__{_name}__", _on_tensors(getattr(operator, _name)))
for _name in "add sub mul truediv pow".split():
    setattr(Number, f"__r{_name}__", _on_tensors(getattr(operator, _name), reflected=True))


def as_tensors(tree: Any) -> Any:
    return substitute(tree, Number, lambda x: x.tensor)


def scales_by_tensor(name: str, args: Any, kwargs: Any) -> bool:
    """Whether a call has a tensor where ATen takes a number, which it would read unseen."""
    base = name.removeprefix("_foreach_").removesuffix("_")
    factors = collect([args[3:], kwargs.get(_SCALING[base])], Tensor) if base in _SCALING else []
    return any(x.is_floating_point() for x in factors)


def call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call a torch function with tensors in place of its numbers."""
    args, kwargs = as_tensors((args, kwargs))
    if name.startswith("_foreach_"):
        return for_each(name, args, kwargs, call)
    if scales_by_tensor(name, args, kwargs):
        base = name.removesuffix("_")
        factor, (x, term, *other) = as_number(kwargs.pop(_SCALING[base])), args
        term = term * factor
        if other:
            term = term * other[0] if base == "addcmul" else term / other[0]
        method = ("sub" if base == "sub" else "add") + name.removeprefix(base)
        return getattr(Tensor if name.endswith("_") else torch, method)(x, term, **kwargs)
    if name in ("tensor", "as_tensor") and isinstance(args[0], Tensor):
        return func(0.0, *args[1:], **kwargs).copy_(args[0])
    return func(*args, **kwargs)


@contextmanager
def betas_followed() -> Iterator[None]:
    """During a step of one of torch's optimizers, its decay rates are followed too."""
    thread, plain = threading.get_ident(), []

    def follow(optimizer: Optimizer, *_: Any) -> None:
        own = type(optimizer).step.__module__.startswith("torch.optim")
        for group in optimizer.param_groups if own and thread == threading.get_ident() else ():
            if "betas" in group and not group.get("fused") and not collect(group["betas"], Number):
                plain.append((group, group["betas"]))
                group["betas"] = substitute(group["betas"], float, lambda x: Number(as_number(x)))

    def restore(*_: Any) -> None:
        while plain and thread == threading.get_ident():
            group, group["betas"] = plain.pop()

    with register_optimizer_step_pre_hook(follow), register_optimizer_step_post_hook(restore):
        try:
            yield
        finally:
            restore()
