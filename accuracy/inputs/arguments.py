"""A function's parameters, and random inputs for them."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import format_of, parse_dtype, round_to
from accuracy.inputs.binding import POSITIONAL

MOST_ELEMENTS = 2**26
# What CUDA's elementwise kernels take.
_MOST_DIMENSIONS = 25


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        return {}


def named_parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """torch keeps a stand-in with a signature for each of its built-in functions."""
    if inspect.isbuiltin(fn):
        fn = torch.overrides.get_testing_overrides().get(fn, fn)
    return _parameters(fn)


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


def check_dimensions(what: str, count: int) -> None:
    if count > _MOST_DIMENSIONS:
        raise AccuracyError(f"{what} has {count} dimensions; use at most {_MOST_DIMENSIONS}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = [part for part in re.split(r"[\s,x×]+", text.strip("()[] ").lower()) if part]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise AccuracyError(f"{text!r} is not a shape; write one such as 1024 or 64x128")
    check_dimensions("the shape", len(sizes))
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
        if parameter.kind in POSITIONAL and parameter.default is parameter.empty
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
