"""Outputs that were made elsewhere, which may be only some of those that `fn` returns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from accuracy import internals
from accuracy.backends.prepared import Failed
from accuracy.oracle.program import tensors_of, with_tensors
from accuracy.oracle.recording.result import Written


def by_name(tree: Any) -> dict[str, Tensor]:
    """The tensors of a result under plain names, such as "logits" and "hidden_states.3"."""
    found = internals.tensors_by_path(tree)
    return {re.sub(r"[\[\]'\"./]+", ".", path).strip("."): x for path, x in found}


def completed(given: Any, expected: Any) -> tuple[Any, tuple[int, ...]]:
    """A dump in `fn`'s structure, and the places at which eager's tensors stand in for its own.

    One that is not a part of the outputs, by name, is returned as it is.
    """
    if not isinstance(given, Mapping) or isinstance(expected, Written):
        return given, ()
    mine, wanted = by_name(given), by_name(expected)
    if not (mine and mine.keys() <= wanted.keys() and len(wanted) == len(tensors_of(expected))):
        return given, ()
    return _filled(expected, [mine.get(name) for name in wanted])


def of_file(given: Any, expected: Any, path: str) -> tuple[Any, tuple[int, ...]]:
    """The same for a model file, whose outputs pair by name if any can, and else by position."""
    if isinstance(expected, Written):
        raise Failed(f"fn writes to its inputs, which {path} cannot show; return them instead")
    mine, wanted, own = by_name(given), by_name(expected), tensors_of(expected)
    found: list[Tensor | None] = [*mine.values()]
    named = isinstance(given, Mapping) and len(wanted) == len(own)
    if named and len(mine) == len(own):  # those whose names differ fill the gaps in order
        others = (x for name, x in mine.items() if name not in wanted)
        found = [mine[name] if name in mine else next(others) for name in wanted]
    elif named and mine.keys() & wanted.keys():
        found = [mine.get(name) for name in wanted]
    elif len(found) > len(own):
        found = found[-len(own) :] if not named else found[: len(own)]
    found += [None] * (len(own) - len(found))
    if any(x is not None and x.shape != y.shape for x, y in zip(found, own, strict=True)):
        theirs, ours = ([tuple(x.shape) for x in xs] for xs in (mine.values(), own))
        raise Failed(
            f"{path} returns the shapes {theirs}, and fn {ours}; it belongs to another model"
        )
    return _filled(expected, found)


def _filled(expected: Any, found: list[Tensor | None]) -> tuple[Any, tuple[int, ...]]:
    pairs = zip(tensors_of(expected), found, strict=True)
    omitted = tuple(place for place, tensor in enumerate(found) if tensor is None)
    return with_tensors(expected, (own if x is None else x for own, x in pairs)), omitted
