"""PyTorch's Python references, `torch._refs`, with no fallback to ATen."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims.context import TorchRefsMode
from torch.overrides import TorchFunctionMode

from accuracy.backends.prepared import Skipped
from accuracy.oracle.recording.isolation import uncompiled

_MISSING = "no _refs support for "

_Call = tuple[Callable[..., Any], Any, dict[str, Any]]


#: Methods that take their sizes or dimensions one by one too, as their references do not.
_VARIADIC = (Tensor.flip, Tensor.new_ones, Tensor.new_zeros, Tensor.new_empty)


class _AsFunctions(TorchFunctionMode):
    """`TorchRefsMode` hands a method's arguments unchanged to the function of that name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VARIADIC and len(args) > 1 and isinstance(args[1], int):
            args = (args[0], args[1:])
        elif func is Tensor.where:
            named = dict(zip(("input", "condition", "other"), args, strict=False)) | (kwargs or {})
            return torch.where(named["condition"], named["input"], named["other"])
        elif func is Tensor.view and isinstance(args[-1], torch.dtype):
            raise Skipped("torch._refs has no reference for a view as another dtype")
        return func(*args, **(kwargs or {}))


def _misfit(reference: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
    """What a reference lacks to take arguments that eager takes, or nothing if they fit."""
    try:
        inspect.signature(reference).bind(*args, **kwargs)
    except TypeError as error:
        return f"the reference for {reference.__name__} does not take this call: {error}"
    except ValueError:  # it has no signature
        pass
    return ""


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        latest: _Call | None = None

        def note_use(mode: Any, original: Any, reference: Any, args: Any, kwargs: Any) -> bool:
            nonlocal latest
            latest = reference, args, kwargs
            return False

        try:
            # Without strict, the mode silently runs ATen wherever a reference is missing.
            with (
                uncompiled(),
                TorchRefsMode(strict=True, should_fallback_fn=note_use),
                _AsFunctions(),
            ):
                output = fn(*inputs)
        except TypeError as error:
            if latest and (misfit := _misfit(*latest)):
                raise Skipped(misfit) from error
            raise
        except RuntimeError as error:
            if not str(error).startswith(_MISSING):
                raise
            missing = str(error).removeprefix(_MISSING)
            if missing == "None":  # torch has no public name for the function
                missing = "a function that fn calls, such as autograd's"
            raise Skipped(f"torch._refs has no reference for {missing}") from error
        if latest is None:
            raise Skipped("the function calls no operator that has a Python reference")
        return output

    return call
