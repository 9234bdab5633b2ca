"""A result beside its precise values, checked, and cut into blocks of bounded size."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.errors import AccuracyError, describe
from accuracy.floats import FORMATS, Format, element_format, format_of
from accuracy.floats.dtypes import is_integer, is_wider
from accuracy.floats.names import storage_of
from accuracy.words import Status

_TENSORS = ("actual", "value", "residual", "unknown", "actual_residual")


@dataclass(frozen=True)
class Pairs:
    """Tensors of one shape. The truth is `value + residual`; a `format` of None means integers."""

    actual: Tensor
    value: Tensor
    format: Format | None
    residual: Tensor | None = None
    unknown: Tensor | None = None
    actual_residual: Tensor | None = None

    @property
    def is_complex(self) -> bool:
        return self.actual.is_complex() or self.value.is_complex()

    @property
    def is_in_format(self) -> bool:
        """Whether `actual` has the format's own dtype."""
        fmt = self.format
        return fmt is not None and fmt.is_native and self.actual.dtype == fmt.dtype

    def map(self, change: Any) -> Pairs:
        """The same change made to every tensor."""
        present = {name: getattr(self, name) for name in _TENSORS}
        return replace(self, **{name: change(t) for name, t in present.items() if t is not None})

    def blocks(self, size: int) -> Iterator[Pairs]:
        """Flat blocks of at most `size` elements in row-major order, on the result's device."""
        device = self.actual.device if self.actual.is_cuda else torch.device("cpu")
        tensors = [t for name in _TENSORS if (t := getattr(self, name)) is not None]
        whole = self.map(torch.flatten) if all(t.is_contiguous() for t in tensors) else self
        for index in _slices(tuple(whole.actual.shape), size):
            yield whole.map(
                lambda t, index=index: t[index].reshape(-1).resolve_conj().resolve_neg().to(device)
            )


def _slices(shape: tuple[int, ...], size: int) -> Iterator[tuple[int | slice, ...]]:
    if 0 in shape:
        return
    # Flattening a strided tensor would copy all of it, so cut along one axis instead.
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def pick(tensor: Tensor, at: Tensor | slice) -> Tensor:
    """Indexing, also for the dtypes that torch cannot index."""
    if tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor[at]
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))[at].view(tensor.dtype)


def is_precise(value: object) -> bool:
    # By its fields, so that measuring two arrays does not load the oracle.
    return hasattr(value, "residual") and hasattr(value, "radius")


def pair(actual: Any, precise: Any, dtype: Format | torch.dtype | str | None = None) -> Pairs:
    """Check the arguments of a metric and choose the format that they are scored in."""
    if is_precise(actual):
        raise AccuracyError("the first argument is a Precise; pass (actual, precise) in that order")
    result, excess = _as_tensor(actual, "actual")
    residual = unknown = declared = None
    if is_precise(precise):
        value, declared = precise.value.detach(), precise.dtype
        residual = None if _is_broadcast_zero(precise.residual) else precise.residual
        unknown = ~precise.known if precise.status == Status.UNKNOWN else None
    else:
        value, residual = _as_tensor(precise, "precise")
    if result.shape != value.shape:
        raise AccuracyError(
            f"actual has shape {tuple(result.shape)} but precise has {tuple(value.shape)}; "
            "they are compared element by element, so reshape one of them"
        )
    if declared is not None and is_integer(declared):
        residual = None
        if result.dtype == value.dtype and precise.tied:
            nearby = result.to(value.device)
            value = torch.where(precise.accepts(nearby), nearby, value)
    if dtype is None:
        dtype = _format_of_array(actual) or scoring_dtype(result.dtype, declared)
    return Pairs(result, value, _format(dtype), residual, unknown, excess)


def _format(name: Format | torch.dtype | str) -> Format | None:
    """None for integers."""
    dtype, carried = storage_of(name)
    return None if is_integer(dtype) else carried or format_of(dtype)


def _format_of_array(data: Any) -> Format | None:
    """ml_dtypes has four-bit and six-bit arrays, which torch has no dtype for."""
    narrow = isinstance(data, np.ndarray) and data.dtype.name.startswith(("float4_", "float6_"))
    return element_format(data.dtype.name) if narrow else None


def outputs(actual: Any, precise: Any) -> list[tuple[Any, Any]]:
    """The matching leaves of two nests of outputs. A list of plain numbers is one output."""
    if actual is None and precise is None:
        return []
    if not (_is_nest(actual) and _is_nest(precise)):
        return [(actual, precise)]
    keys, others = (
        list(nest) if isinstance(nest, Mapping) else list(range(len(nest)))
        for nest in (actual, precise)
    )
    if set(keys) != set(others):
        raise AccuracyError(
            f"actual has the outputs {keys} but precise has {others}; pass the same ones"
        )
    return [leaf for key in keys for leaf in outputs(actual[key], precise[key])]


def _is_nest(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(
            isinstance(item, Tensor | np.ndarray) or is_precise(item) or _is_nest(item)
            for item in value
        )
    return isinstance(value, Mapping)


def _is_broadcast_zero(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not any(tensor.stride()) and not tensor[(0,) * tensor.ndim]


def scoring_dtype(own: torch.dtype, declared: torch.dtype | None) -> torch.dtype:
    """The dtype that a result in `own` is scored in, if `fn` returns `declared`."""
    if declared is None:
        return own
    if is_integer(own) or is_integer(declared):
        return declared
    return declared if is_wider(own.to_real(), declared.to_real()) else own


def _as_tensor(data: Any, role: str) -> tuple[Tensor, Tensor | None]:
    """A dense tensor that shares memory where it can, and what float64 could not hold of it."""
    if isinstance(data, Tensor):
        if data.is_meta or data.is_nested:
            kind = "meta" if data.is_meta else "nested"
            raise AccuracyError(f"{role} is a {kind} tensor; pass an ordinary one")
        data = data.detach()
        if data.dtype == torch.float4_e2m1fn_x2:
            raise AccuracyError(f"{role} packs two values in each element; pass floats.unpack(x)")
        if data.is_quantized:
            return data.dequantize(), None
        return (data if data.layout == torch.strided else data.to_dense()), None
    if np.ma.is_masked(data):
        raise AccuracyError(f"{role} has masked elements; select the others from both arguments")
    try:
        return _from_array(np.asarray(data))
    except (TypeError, ValueError, RuntimeError) as error:
        raise AccuracyError(
            f"{role} must be a tensor or an array of numbers, and this "
            f"{type(data).__name__} is neither ({describe(error)})"
        ) from error


def _from_array(array: np.ndarray) -> tuple[Tensor, Tensor | None]:
    if _format_of_array(array):
        array = array.astype(np.float32)
    if array.dtype.type in (np.longdouble, np.clongdouble):
        with np.errstate(all="ignore"):
            head = array.astype(complex if array.dtype.kind == "c" else float)
            rest = np.where(np.isfinite(head), array - head, 0).astype(head.dtype)
        return _from_array(head)[0], torch.from_numpy(rest)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # torch does not read the bfloat16 and float8 arrays of ml_dtypes, but their bits are its own.
    fmt = next((fmt for fmt in FORMATS if fmt.name == array.dtype.name), None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if fmt is not None and fmt.bits <= 16:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(fmt.dtype), None
        return torch.from_numpy(array), None
