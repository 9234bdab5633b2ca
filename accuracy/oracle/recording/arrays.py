"""NumPy arrays, wherever a call takes or a kernel returns tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.errors import AccuracyError

F = TypeVar("F", bound=Callable[..., Any])
#: What code raises when it is handed the other library's kind of array.
_OTHER_KIND = (TypeError, AttributeError)


def _is_exotic(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bfloat16", "float8"))  # from ml_dtypes


def as_tensor(array: np.ndarray | np.generic) -> Tensor:
    """A copy."""
    if _is_exotic(array.dtype):
        return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="K"))


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and (x.dtype.kind in "biufc" or _is_exotic(x.dtype))


def _converted(array: np.ndarray) -> Tensor:
    if np.ma.is_masked(array):
        raise AccuracyError("an input has masked elements; pass a plain array")
    try:
        return as_tensor(array)
    except (TypeError, AttributeError):
        raise AccuracyError(
            f"an input holds {array.dtype} values; torch has no such type"
        ) from None


def takes_arrays(entrance: F) -> F:
    """For a call of the form `(fn, *inputs, kwargs=, backend=)`.

    `fn` gets tensors, and a kernel gets the arrays. Either gets the other kind if it refuses that.
    """

    @functools.wraps(entrance)
    def enter(*args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        keywords = options.get("kwargs") if isinstance(options.get("kwargs"), Mapping) else None
        leaves, spec = internals.tree_flatten((args[1:], dict(keywords or {})))
        dtypes = [x.dtype if _is_numeric(x) else None for x in leaves]
        if all(dtype is None for dtype in dtypes):
            return entrance(*args, **options)
        tensors = {id(x): _converted(x) for x in leaves if _is_numeric(x)}
        inputs, named = internals.tree_unflatten([tensors.get(id(x), x) for x in leaves], spec)
        changed: dict[str, Any] = {
            k: _on_arrays(options[k], dtypes) for k in ("backend", "backends") if k in options
        }
        changed |= {"kwargs": named} if keywords else {}
        try:
            return entrance(args[0], *inputs, **options | changed)
        except AccuracyError as error:
            if not isinstance(error.__cause__, _OTHER_KIND):
                raise
        return entrance(*args, **options)

    return cast(F, enter)


def _on_arrays(given: Any, dtypes: list[Any]) -> Any:
    """The backends, with each callable handed arrays where the caller passed them."""
    if type(given) is dict:
        return {label: _on_arrays(x, dtypes) for label, x in given.items()}
    if type(given) in (list, tuple):
        return type(given)(_on_arrays(x, dtypes) for x in given)
    if not callable(given) or isinstance(given, nn.Module):
        return given

    def array(x: Any, dtype: Any) -> Any:
        if dtype is None or not isinstance(x, Tensor) or x.requires_grad:
            return x
        if x.dtype.is_floating_point and _is_exotic(dtype):
            return x.double().numpy().astype(dtype)
        return x.numpy()

    @functools.wraps(given, updated=())
    def kernel(*args: Any, **kwargs: Any) -> Any:
        leaves, spec = internals.tree_flatten((args, kwargs))
        try:
            arrays = [array(*pair) for pair in zip(leaves, dtypes, strict=True)]
            positional, named = internals.tree_unflatten(arrays, spec)
            return given(*positional, **named)
        except _OTHER_KIND as error:
            refusal = error
        try:
            return given(*args, **kwargs)
        except _OTHER_KIND:
            raise refusal from None

    return kernel
