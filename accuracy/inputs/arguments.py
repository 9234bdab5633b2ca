"""A function's inputs for the command line: read from files, or generated."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import format_of, parse_dtype, round_to
from accuracy.inputs.files import Unordered, order_is_unknown, read_tensors
from accuracy.internals import tree_map_only

MOST_ELEMENTS = 2**26

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        return {}


def _named_parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """torch keeps a stand-in with a signature for each of its built-in functions."""
    if inspect.isbuiltin(fn):
        fn = torch.overrides.get_testing_overrides().get(fn, fn)
    return _parameters(fn)


def inputs_from_files(
    fn: Callable[..., Any], paths: Sequence[Path], dtype: str | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The positional inputs, each under a name for people, and the keyword ones.

    Tensors named after parameters of `fn` go to those. Others are taken in their file's order.
    """
    found: dict[str, Any] = {}
    doubt = None
    for path in paths:
        contents = read_tensors(path)
        if isinstance(contents, Unordered):
            doubt = order_is_unknown(path, contents)
        if isinstance(contents, list):
            lone = len(contents) == 1
            contents = {path.name + ("" if lone else f"[{i}]"): x for i, x in enumerate(contents)}
        for name, value in contents.items():
            found[name if name not in found else f"{name} (input {len(found)})"] = value
    if dtype is not None:
        fmt = format_of(dtype)
        found = tree_map_only(
            Tensor, lambda x: round_to(x, fmt) if x.is_floating_point() else x, found
        )
    parameters = _named_parameters(fn)
    if not set(found) <= set(parameters) or next(iter(parameters)) not in found:
        if doubt:
            raise doubt
        return found, {}
    positional = {}
    for name, parameter in parameters.items():
        if name not in found or parameter.kind not in _POSITIONAL:
            break
        positional[name] = found.pop(name)
    return positional, found


def generated_inputs(
    fn: Callable[..., Any],
    kwargs: Mapping[str, Any],
    shapes: Sequence[str],
    dtype: str | None = None,
    low: float | None = None,
    high: float | None = None,
    seed: int = 0,
) -> dict[str, Tensor]:
    """As many random tensors as `fn` takes: normal, or uniform between `low` and `high`.

    >>> [tuple(x.shape) for x in generated_inputs(torch.add, {}, ["2x3"]).values()]
    [(2, 3), (2, 3)]
    """
    wanted, sizes = parse_dtype(dtype or "float32"), [_shape(text) for text in shapes] or [(1024,)]
    fmt = format_of(wanted)
    if (low is None) != (high is None):
        raise AccuracyError("a range has two ends; give both --low and --high")
    if low is not None and high is not None and not -fmt.largest <= low <= high <= fmt.largest:
        raise AccuracyError(
            f"{low:g} to {high:g} is no range of {fmt.name}; give --low at most --high, "
            f"and both within ±{fmt.largest:g}"
        )
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> Tensor:
        parts = (*shape, 2) if wanted.is_complex else shape
        if low is None or high is None:
            values = torch.randn(parts, dtype=torch.float64, generator=generator)
        else:
            weight = torch.rand(parts, dtype=torch.float64, generator=generator)
            values = low * (1 - weight) + high * weight
        rounded = round_to(values, fmt)
        return torch.view_as_complex(rounded) if wanted.is_complex else rounded

    if len(sizes) == 1:
        sizes *= _arity(fn, kwargs, torch.ones(sizes[0], dtype=wanted))
    return {f"input {place}": draw(shape) for place, shape in enumerate(sizes)}


def _shape(text: str) -> tuple[int, ...]:
    sizes = [part for part in re.split(r"[\s,x×]+", text.strip("()[] ").lower()) if part]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise AccuracyError(f"{text!r} is not a shape; write one such as 1024 or 64x128")
    shape = tuple(map(int, sizes))
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise AccuracyError(
            f"the shape {text} has over {MOST_ELEMENTS:,} elements; use a smaller one"
        )
    return shape


def _arity(fn: Callable[..., Any], kwargs: Mapping[str, Any], example: Tensor) -> int:
    required = [
        name
        for name, parameter in _parameters(fn).items()
        if parameter.kind in _POSITIONAL and parameter.default is parameter.empty
    ]
    if required:
        return len(set(required) - set(kwargs))
    for count in (1, 2, 3):
        try:
            fn(*(example.clone() for _ in range(count)), **kwargs)
        except TypeError:
            continue
        except Exception:  # the count is right, and the comparison will report the rest
            return count
        return count
    return 1
