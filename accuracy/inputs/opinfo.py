"""PyTorch's OpInfo table and its sample inputs, without the side effects of using them.

OpInfo is private to PyTorch's tests, and this is the only module that imports it.
"""

from __future__ import annotations

import difflib
import fnmatch
import functools
import hashlib
import itertools
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from accuracy.errors import AccuracyError, describe
from accuracy.floats import dtype_name, parse_dtype
from accuracy.internals import opinfo_tables, with_globals

# What PyTorch seeds its samples with outside a test.
DEFAULT_SEED = 1234


@dataclass(frozen=True)
class Sample:
    """One call of an operator: `fn(*inputs, **kwargs)`."""

    op: str
    index: int
    fn: Callable[..., Any] = field(repr=False)
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@functools.cache
def _tables() -> tuple[dict[str, Any], dict[str, Any]]:
    # The import loads a profile of its own into Hypothesis.
    settings = getattr(sys.modules.get("hypothesis"), "settings", None)
    profile = settings and settings.default
    try:
        with warnings.catch_warnings(action="ignore"), seeded(DEFAULT_SEED):
            op_db, python_ref_db = opinfo_tables()
    except ImportError as error:
        raise AccuracyError(
            f"PyTorch's OpInfo samples cannot be imported ({describe(error)}); "
            "install what is missing"
        ) from error
    finally:
        if settings and settings.default is not profile:
            settings.register_profile("before OpInfo", profile)
            settings.load_profile("before OpInfo")
    return {info.full_name: info for info in op_db}, {i.full_name: i for i in python_ref_db}


def operators() -> Mapping[str, Any]:
    """The entries of `op_db` by full name: "add", "div.floor_rounding"."""
    return types.MappingProxyType(_tables()[0])


def python_refs() -> Mapping[str, Any]:
    """The entries of `python_ref_db` by full name: "_refs.add". Each has a `torch_opinfo`."""
    return types.MappingProxyType(_tables()[1])


def lookup(name: str) -> Any:
    """The entry of either table with this full name."""
    for table in _tables():
        if name in table:
            return table[name]
    raise _no_match(name)


def select(patterns: str | Iterable[str] | None = None) -> list[str]:
    """The sorted names that match any shell-style pattern; all of them for None.

    A plain name takes in its variants: "div" selects "div.floor_rounding".

    >>> select(["exp", "log1?"])
    ['exp', 'log10', 'log1p']
    """
    table = operators()
    if patterns is None:
        return sorted(table)
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        bare = pattern.strip()
        for spelling in (bare, bare.removeprefix("torch.")):
            found = {
                name
                for name, info in table.items()
                if fnmatch.fnmatchcase(name, spelling)
                or spelling == info.name
                or any(spelling == alias.name for alias in info.aliases or ())
            }
            if found:
                break
        else:
            raise _no_match(bare)
        chosen |= found
    return sorted(chosen)


def _no_match(name: str) -> AccuracyError:
    table = operators()
    close = [known for known in table if known.endswith(f".{name}")]
    close = close or difflib.get_close_matches(name, table)
    remedy = f"did you mean {' or '.join(close[:3])}?" if close else "try a pattern such as 'log*'"
    return AccuracyError(f"no OpInfo operator matches {name!r}; {remedy}")


def supports(name: str, dtype: torch.dtype | str, device: str = "cpu") -> bool:
    """Whether OpInfo lists this dtype for the operator on this kind of device."""
    info, kind = lookup(name), torch.device(device).type
    if kind != "cuda" and any(getattr(d, "__name__", "") == "onlyCUDA" for d in info.decorators):
        return False
    return parse_dtype(dtype) in info.supported_dtypes(kind)


def function(name: str) -> Callable[..., Any]:
    """What the entry calls, without the reseeding that OpInfo puts round random operators.

    That reseeding would change the global generators, and no compiler can trace it.
    """
    op = lookup(name).op
    if not isinstance(op, types.FunctionType) or "wrapper_set_seed" not in op.__code__.co_names:
        return op
    scope = op.__globals__ | {"wrapper_set_seed": _call}
    del scope["__name__"]  # Dynamo would look the globals up in the module of that name
    return with_globals(op, scope)


def _call(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def seed_of_test(template: str) -> int:
    """The seed that PyTorch uses inside a test template such as "TestCommon.test_python_ref"."""
    return int.from_bytes(hashlib.sha256(template.encode()).digest()[:4], "little")


@contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the generators of Python, NumPy, torch and the device; restore them on exit."""
    generators = [torch.default_generator]
    where = torch.device(device)
    if where.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if where.index is None else where.index
        generators.append(torch.cuda.default_generators[index])
    python, numpy = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in generators]
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def samples(
    name: str,
    dtype: torch.dtype | str,
    device: str = "cpu",
    *,
    reference: bool = False,
    requires_grad: bool = False,
    seed: int = DEFAULT_SEED,
) -> Iterator[Sample]:
    """An entry's sample inputs, or its larger set of reference inputs, built one at a time.

    The generators are seeded before each sample, as in PyTorch's tests, and left as they were.

    >>> [describe_call(s.inputs, s.kwargs) for s in samples("dot", "float16")]
    ['float16[5], float16[5]']
    """
    info, fn, kind = lookup(name), function(name), parse_dtype(dtype)
    build = (reference and info.reference_inputs_func) or info.sample_inputs_func
    source = None
    for index in itertools.count():
        with seeded(seed, device), warnings.catch_warnings(action="ignore"):
            # A builder that is no generator draws all its samples now, so it is called in here.
            source = source or iter(build(info, device, kind, requires_grad))
            sample = next(source, None)
        if sample is None:
            return
        yield Sample(name, index, fn, (sample.input, *sample.args), dict(sample.kwargs))


def describe_call(inputs: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> str:
    """Arguments in one line, with each tensor as its dtype and shape. It is the same in any run.

    >>> describe_call([torch.ones(2, 3).T, [1, 2]], {"dim": 0})
    'float32[3, 2] strides (1, 3), [1, 2], dim=0'
    """
    named = (f"{key}={_describe(value)}" for key, value in (kwargs or {}).items())
    return ", ".join([*map(_describe, inputs), *named])


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return f"{dtype_name(value.dtype)} nested"
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
        if value.layout != torch.strided:
            return f"{text} {str(value.layout).removeprefix('torch.')}"
        return text if value.is_contiguous() else f"{text} strides {value.stride()}"
    if isinstance(value, np.ndarray):
        return f"numpy {value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{describe_call(value)}]"
    if isinstance(value, Mapping):
        return f"{{{describe_call((), value)}}}"
    if isinstance(value, slice):
        return f"slice({describe_call((value.start, value.stop, value.step))})"
    text = repr(value)
    # An address differs from run to run.
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text else text
