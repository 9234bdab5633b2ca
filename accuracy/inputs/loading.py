"""A function's inputs and outputs, from files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name, format_of, parse_dtype, round_to
from accuracy.inputs.arguments import check_dimensions, named_parameters
from accuracy.inputs.binding import bind, counting_order
from accuracy.inputs.files import Entry, TensorFile, key, listing, read_tensors
from accuracy.internals import tree_leaves, tree_map_only

_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


@dataclass(frozen=True)
class LoadedCall:
    """The positional inputs, each with a name for people; the keyword ones; what was left out."""

    inputs: list[tuple[str, Any]]
    keywords: dict[str, Any]
    unused: list[str]


def inputs_from_files(
    fn: Callable[..., Any],
    paths: Sequence[Path],
    dtype: str | None = None,
    given: Collection[str] = (),
) -> LoadedCall:
    """`dtype` rounds the floats, or says what raw bits mean. `given` are other keywords."""
    bound = bind([read_tensors(path) for path in paths], named_parameters(fn), given)
    entries = [*bound.positional, *bound.keywords.values()]
    wanted = parse_dtype(dtype) if dtype else None
    values = [_usable(entry, wanted) for entry in entries]
    if wanted:
        values = _in_dtype(values, wanted)
    count = len(bound.positional)
    return LoadedCall(
        [(entry.label, value) for entry, value in zip(entries[:count], values, strict=False)],
        dict(zip(bound.keywords, values[count:], strict=True)),
        [entry.label for entry in bound.unused],
    )


def _usable(entry: Entry, wanted: torch.dtype | None) -> Any:
    value = entry.value
    if isinstance(value, AccuracyError):
        raise value
    for leaf in tree_leaves(value):
        check_dimensions(entry.label, getattr(leaf, "ndim", 0))
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind != "V" or value.dtype.names:
        raise AccuracyError(f"{entry.label} holds {value.dtype} values; torch has no such type")
    if wanted is None or wanted.itemsize != value.itemsize:
        raise AccuracyError(
            f"{entry.label} holds raw {value.itemsize}-byte values, as NumPy saves bfloat16 and "
            "float8, which does not say their type; name it with --dtype"
        )
    return torch.frombuffer(bytearray(value.tobytes()), dtype=wanted).view(value.shape)


def _in_dtype(values: list[Any], wanted: torch.dtype) -> list[Any]:
    """NumPy has no bfloat16 or float8, so people save their bits as integers of that width."""
    fmt, name = format_of(wanted), dtype_name(wanted)
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    bits = [x for x in tensors if _could_be_bits(x, wanted)]
    has_floats = any(x.is_floating_point() and x.ndim for x in tensors)
    if bits and has_floats:
        raise AccuracyError(
            f"beside floats, {dtype_name(bits[0].dtype)} values could be integers or the bits of "
            f"{name}; save every tensor in its own type, as .pt or .safetensors, and drop --dtype"
        )
    if not bits and not any(x.is_floating_point() or x.dtype == wanted for x in tensors):
        raise AccuracyError(f"the files hold no floats and no {name} bits; drop or change --dtype")

    def convert(x: Tensor) -> Tensor:
        if _could_be_bits(x, wanted):
            return x.view(wanted)
        return round_to(x, fmt) if x.is_floating_point() else x

    return tree_map_only(Tensor, convert, values)


def _could_be_bits(x: Tensor, wanted: torch.dtype | None) -> bool:
    return wanted is not None and x.dtype in _INTEGERS and x.dtype.itemsize == wanted.itemsize


def named_tensors(file: TensorFile, dtype: str | None = None) -> dict[str, Tensor]:
    """All that a file holds. `dtype` rounds the floats, or says what raw bits mean."""
    wanted = parse_dtype(dtype) if dtype else None
    found: dict[str, Tensor] = {}
    for place, entry in enumerate(file.entries):
        tensors = [x for x in tree_leaves(_usable(entry, wanted)) if isinstance(x, Tensor)]
        for number, x in enumerate(tensors):
            converts = wanted and (x.is_floating_point() or _could_be_bits(x, wanted))
            name = key(entry, place) + f"[{number}]" * (len(tensors) > 1)
            found[name] = _in_dtype([x], wanted)[0] if wanted and converts else x
    if not found:
        raise AccuracyError(f"{file.path} holds no tensor")
    return found


def outputs_like(expected: Any, file: TensorFile, dtype: str | None = None) -> Any:
    """A file's values as a backend's output. `expected` is what the function itself returns."""
    wanted = parse_dtype(dtype) if dtype else None
    own = [leaf for leaf in tree_leaves(expected) if isinstance(leaf, Tensor)]
    fields = getattr(expected, "__match_args__", ())
    names = list(map(str, expected)) if isinstance(expected, Mapping) else list(fields)
    entries = [e for e in file.entries if not e.is_setting or e.name in names]
    if len(entries) < len(own) and not names:  # some of the numbers are outputs
        entries = [e for e in file.entries if not e.is_setting or isinstance(e.value, Tensor)]
    by_name = bool(entries) and all(entry.name in names for entry in entries)
    if not (by_name or file.is_listed) and len(entries) > 1:
        counted = counting_order(entries)
        if not (counted or file.keeps_order):
            raise AccuracyError(
                f"{file.path} does not keep the order of {listing(e.label for e in entries)}; "
                f"list them in the order of the outputs, as {file.path}:FIRST,SECOND"
            )
        entries = entries if file.keeps_order else counted or entries
    values = [_usable(entry, wanted) for entry in entries]
    if not any(_could_be_bits(x, wanted) for x in own):
        values = tree_map_only(
            Tensor, lambda x: x.view(wanted) if _could_be_bits(x, wanted) else x, values
        )
    labels = [entry.label for entry in entries]
    keyed = set(labels) & set(names) and len(set(labels)) == len(labels)
    return dict(zip(labels, values, strict=True)) if keyed else values
