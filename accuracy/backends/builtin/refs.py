"""PyTorch's Python references, `torch._refs`, with no fallback to ATen."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accuracy.backends.prepared import Skipped
from accuracy.internals import TorchRefsMode, references
from accuracy.oracle.recording.isolation import uncompiled
from accuracy.oracle.room import NoRoom, require_room

_MISSING = "no _refs support for "
#: A reference holds a few temporaries of a step, widened.
_BYTES_EACH = 16

_Call = tuple[Callable[..., Any], Any, dict[str, Any]]


#: Methods that take their sizes or dimensions one by one too, as their references do not.
_VARIADIC = (Tensor.flip, Tensor.new_ones, Tensor.new_zeros, Tensor.new_empty)

#: Functions and methods that PyTorch's tests pair with a reference which has another name, or which
#: `TorchRefsMode` does not list: each name under `torch`, and its reference under `torch._refs`.
_PAIRS = """
    absolute:abs arccos:acos arccosh:acosh arcsin:asin arcsinh:asinh arctan:atan arctan2:atan2
    arctanh:atanh concat:cat concatenate:cat clip:clamp divide:div fix:trunc frexp:frexp greater:gt
    greater_equal:ge less:lt less_equal:le moveaxis:movedim multiply:mul negative:neg not_equal:ne
    row_stack:vstack select_scatter:select_scatter subtract:sub swapaxes:transpose
    swapdims:transpose logit:special.logit special.psi:digamma special.digamma:digamma
    special.erf:erf special.erfc:erfc special.erfinv:erfinv special.exp2:exp2 special.expm1:expm1
    special.gammainc:igamma special.gammaincc:igammac special.gammaln:lgamma special.i0:i0
    special.log1p:log1p special.logsumexp:logsumexp special.round:round special.sinc:sinc
    special.xlogy:xlogy group_norm:nn.functional.group_norm layer_norm:nn.functional.layer_norm
    nn.functional.hardsigmoid:nn.functional.hardsigmoid nn.functional.sigmoid:sigmoid
    nn.functional.tanh:tanh pixel_shuffle:nn.functional.pixel_shuffle
    pixel_unshuffle:nn.functional.pixel_unshuffle
"""


@functools.cache
def _other_references() -> dict[Any, Callable[..., Any]]:
    found = {}
    for name, reference in (pair.split(":") for pair in _PAIRS.split()):
        for owner, suffix in itertools.product((torch, Tensor), ("", "_")):
            with suppress(AttributeError):  # it is no method, or has no in-place form
                function = attrgetter(name + suffix)(owner)
                found[function] = attrgetter(reference + suffix)(references)
    return found


class _AsFunctions(TorchFunctionMode):
    """`TorchRefsMode` hands a method's arguments unchanged to the function of that name."""

    def __init__(self, note_use: Callable[..., object]) -> None:
        super().__init__()
        self.note_use = note_use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reference = _other_references().get(func)
        if func is F.mse_loss and (kwargs or {}).get("weight", 0) is None:
            # It always passes on its weight, for which its reference has no place.
            kwargs = {name: x for name, x in kwargs.items() if name != "weight"}
            reference = attrgetter("_refs.nn.functional.mse_loss")(torch)
        if reference:
            self.note_use(self, func, reference, args, kwargs or {})
            return reference(*args, **(kwargs or {}))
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


def _require_room(args: Any) -> None:
    """A reference may broadcast to far more than eager holds, as `cumsum` does to n² elements."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    try:
        count = math.prod(np.broadcast_shapes(*(x.shape for x in tensors)))
    except ValueError:  # these operands are not broadcast
        return
    if tensors and count > max(x.numel() for x in tensors):
        try:
            require_room(count * _BYTES_EACH, tensors[0].device, "the Python reference")
        except NoRoom as error:
            raise Skipped(str(error)) from None


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        latest: _Call | None = None

        def note_use(mode: Any, original: Any, reference: Any, args: Any, kwargs: Any) -> bool:
            nonlocal latest
            latest = reference, args, kwargs
            _require_room(args)
            return False

        try:
            # Without strict, the mode silently runs ATen wherever a reference is missing.
            with (
                uncompiled(),
                TorchRefsMode(strict=True, should_fallback_fn=note_use),
                _AsFunctions(note_use),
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
