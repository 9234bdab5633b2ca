"""The tensors that a call's arguments hold, by names that are the same for copies of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from accuracy import internals

_DEPTH, _LONGEST_COLLECTION = 8, 4096


def _parts(x: Any) -> list[tuple[str, Any]]:
    if isinstance(x, Tensor | type | ModuleType | FunctionType | str | int | float):
        return []
    if isinstance(x, nn.Module):
        return [(f".{name}", t) for name, t in (*x.named_parameters(), *x.named_buffers())]
    if isinstance(x, Mapping | list | tuple) and len(x) > _LONGEST_COLLECTION:
        return []
    if isinstance(x, Mapping):
        keys = (key if isinstance(key, str | int) else place for place, key in enumerate(x))
        return [(f"[{key!r}]", item) for key, item in zip(keys, x.values(), strict=True)]
    if isinstance(x, list | tuple):
        return [(f"[{place}]", item) for place, item in enumerate(x)]
    if hasattr(x, "__dict__"):
        return [(f".{name}", item) for name, item in vars(x).items()]
    if slots := getattr(type(x), "__slots__", ()):
        return [(f".{name}", getattr(x, name, None)) for name in slots]
    return [(f"[{k}]", leaf) for k, leaf in enumerate(internals.tree_leaves(x)) if leaf is not x]


def walk(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each argument and all that lies in it, with a name such as "input 1.keys" and its holder."""

    def visit(name: str, x: Any, holders: tuple[Any, ...]) -> Iterator[tuple[str, Any, Any]]:
        yield name, x, holders[-1]
        if len(holders) < _DEPTH and not any(x is holder for holder in holders):
            for suffix, part in _parts(x):
                yield from visit(name + suffix, part, (*holders, x))

    for key, argument in (*enumerate(args), *kwargs.items()):
        yield from visit(f"input {key}", argument, (None,))


def held_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x, _ in walk(args, kwargs) if isinstance(x, Tensor)}
