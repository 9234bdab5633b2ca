"""Pairing what a backend returned with the tensors that `fn` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.internals import tensors_by_path
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.result import Written, returned_part


class Mismatch(Exception):
    """The two results do not hold the same outputs. The message says how they differ."""


def matched_outputs(given: Any, expected: Any) -> list[Tensor]:
    """The tensor of `given` for each tensor of `expected`, by key where both have keys.

    The kind of container does not matter: runtimes return a list where `fn` returns a tuple,
    a dict or a lone tensor.

    >>> matched_outputs({"b": 2, "a": 1}, {"a": torch.zeros(()), "b": torch.zeros(())})
    [tensor(1.), tensor(2.)]
    """
    if isinstance(expected, Written):
        return _with_writes(given, expected)
    given, count = returned_part(given), len(tensors_of(expected))
    if not count:
        return []
    if isinstance(expected, Tensor) and (numbers := _from_numbers(given, expected)) is not None:
        return [numbers]
    if isinstance(given, Mapping) and (names := field_names(expected)):
        expected = dict(zip(names, expected, strict=True)) if set(names) & set(given) else expected
    if isinstance(given, Mapping) and isinstance(expected, Mapping):
        keys = [key for key in expected if tensors_of(expected[key])]
        if set(keys) - set(given) or any(tensors_of(given[k]) for k in given if k not in expected):
            raise Mismatch(f"it returned the keys {list(given)} where fn returns {list(expected)}")
        return [t for key in keys for t in matched_outputs(given[key], expected[key])]
    sequences = isinstance(given, list | tuple) and isinstance(expected, list | tuple)
    if sequences and len(given) == len(expected):
        return [t for pair in zip(given, expected, strict=True) for t in matched_outputs(*pair)]
    found = tensors_of(given)
    if len(found) != count:
        what = _tensors(len(found)) if found else f"no tensor (a {type(given).__name__})"
        raise Mismatch(f"it returned {what} where fn returns {_tensors(count)}")
    return found


def _with_writes(given: Any, expected: Written) -> list[Tensor]:
    """A tensor that `fn` both writes and returns must be written, and need not be returned."""
    if not isinstance(given, Written):
        given = _finished(given, expected)
    if missing := [name for name in expected.written if name not in given.written]:
        raise Mismatch(f"it left no tensor in {missing[0]}, where fn writes one")
    written = {id(x): given.written[name] for name, x in expected.written.items()}
    wanted, found = tensors_of(expected.returned), tensors_of(given.returned)
    others = [x for x in wanted if id(x) not in written]
    if len(found) == len(others) < len(wanted):
        remaining = iter(found)
        found = [written[id(x)] if id(x) in written else next(remaining) for x in wanted]
    else:
        found = matched_outputs(given.returned, expected.returned)
    return [*found, *written.values()]


def _finished(given: Any, expected: Written) -> Written:
    """A finished output lists the writes after the result. Eager's stand in for those it lacks."""
    wanted, found = tensors_of(expected.returned), tensors_of(given)
    for names in (list(expected.written), _only_written(expected)):
        if names and len(found) == len(wanted) + len(names):
            written = dict(zip(names, found[len(wanted) :], strict=True))
            is_pair = isinstance(given, list | tuple) and len(given) == len(names) + 1
            given = given[0] if is_pair else found[: len(wanted)]
            break
    else:
        written = {}
        if not wanted:
            count = _tensors(len(expected.written))
            raise Mismatch(f"it has {_tensors(len(found))} where fn writes {count}")
    returned = dict(zip(map(id, wanted), matched_outputs(given, expected.returned), strict=True))
    others = {name: returned.get(id(x), x) for name, x in expected.written.items()}
    return Written(given, others | written)


def _only_written(result: Written) -> list[str]:
    returned = set(map(id, tensors_of(result.returned)))
    return [name for name, x in result.written.items() if id(x) not in returned]


def unseen_outputs(given: Any, expected: Any) -> dict[int, str]:
    """The places of the writes that a finished output does not show, with what to say of each."""
    if isinstance(given, Written) or not isinstance(expected, Written):
        return {}
    count, names = len(tensors_of(expected.returned)), _only_written(expected)
    reason = (
        "the finished output does not hold it; give (result, *written), or pass the kernel itself"
    )
    places = enumerate(expected.written, count)
    lacks = len(tensors_of(given)) <= count
    return {place: reason for place, name in places if lacks and name in names}


def field_names(result: Any) -> tuple[str, ...]:
    """Those of a named tuple, or of torch's own kind, such as `torch.sort` returns."""
    return getattr(result, "__match_args__", ()) if isinstance(result, tuple) else ()


def output_paths(result: Any) -> list[str]:
    """Where each tensor lies in a result: "[1]", "['loss']", or "" for a lone tensor."""
    if isinstance(result, Tensor):
        return [""]
    if isinstance(result, Written):
        returned = [path or "returned" for path in output_paths(result.returned)]
        return returned + [f"written to {name}" for name in result.written]
    return [path for path, _ in tensors_by_path(result)]


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count} tensors"


def _from_numbers(given: Any, like: Tensor) -> Tensor | None:
    """Python numbers, alone or in lists, as a tensor that holds them exactly."""
    if not isinstance(given, int | float | complex | list | tuple) or tensors_of(given):
        return None
    try:
        tensor = torch.from_numpy(np.array(given))
    except (TypeError, ValueError):
        return None
    # Python's numbers have no dtype to be wrong about.
    narrowed = tensor if tensor.is_complex() else tensor.to(like.dtype)
    return narrowed if torch.equal(narrowed.to(tensor.dtype), tensor) else tensor
