"""The inputs of a stress run, made from the ones that the user gave."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from accuracy.inputs import layouts
from accuracy.inputs.values import POISONS, VALUES, Variant
from accuracy.internals import keystr, tree_leaves, tree_leaves_with_path, tree_map_only

GROUPS = ("given", "values", "layouts", "state")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class StressCase:
    """`choices()` yields arguments, of which the first that eager accepts is the case.

    It yields none where the case means nothing for these inputs, such as a transposed vector.
    """

    group: str
    name: str
    choices: Callable[[], Iterable[Arguments]]
    #: For a case of state, the arguments that the backend is prepared and first run on.
    prepared_on: Arguments | None = None


def replace_tensors(arguments: Arguments, change: Variant) -> Arguments | None:
    """The arguments with each tensor changed, or None if no tensor has such a variant."""
    changed = {id(t): change(t) for t in tree_leaves(arguments) if isinstance(t, Tensor)}
    if all(new is None for new in changed.values()):
        return None

    def pick(tensor: Tensor) -> Tensor:
        new = changed[id(tensor)]
        return tensor if new is None else new.detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, pick, arguments)


def _named_tensors(arguments: Arguments) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for (side, top, *rest), leaf in tree_leaves_with_path(arguments):
        if isinstance(leaf, Tensor):
            name = top.key if side.idx else f"input {top.idx}"  # type: ignore[attr-defined]
            found.setdefault(id(leaf), (name + keystr(tuple(rest)), leaf))
    return dict(found.values())


def _varied(given: Arguments, change: Variant, only: Tensor | None = None) -> list[Arguments]:
    made = replace_tensors(given, lambda t: change(t) if only is None or t is only else None)
    return [made] if made else []


def _resized(
    given: Arguments, ways: Callable[[layouts.Shapes], Iterable[layouts.Shapes]]
) -> Iterator[Arguments]:
    tensors = [t for t in _named_tensors(given).values() if layouts.can_lay_out(t)]
    for shapes in ways(tuple(tuple(t.shape) for t in tensors)):
        wanted = dict(zip(map(id, tensors), shapes, strict=True))
        yield from _varied(given, partial(_resize, wanted))


def _resize(shapes: Mapping[int, Sequence[int]], tensor: Tensor) -> Tensor | None:
    return layouts.resized(tensor, shapes[id(tensor)]) if id(tensor) in shapes else None


def cases_of(given: Arguments) -> Iterator[StressCase]:
    """Every case, with its tensors not made yet."""
    yield StressCase("given", "as given", lambda: [given])

    floats = {
        name: tensor
        for name, tensor in _named_tensors(given).items()
        if tensor.is_floating_point() or tensor.is_complex()
    }
    for name, change in VALUES.items():
        yield StressCase("values", name, partial(_varied, given, change))
    # With several inputs, a special value in one can hide what happens to another.
    for name, change in (POISONS | VALUES if len(floats) > 1 else POISONS).items():
        for place, tensor in floats.items():
            label = f"{name} in {place}" if len(floats) > 1 else name
            yield StressCase("values", label, partial(_varied, given, change, tensor))

    for name, change in layouts.LAYOUTS.items():
        yield StressCase("layouts", name, partial(_varied, given, change))
    for size in layouts.SIZES:
        ways = partial(layouts.with_dimension, size=size)
        yield StressCase("layouts", f"dimension of {size}", partial(_resized, given, ways))
    yield StressCase("layouts", "125 elements", partial(_resized, given, layouts.with_125_elements))

    yield StressCase("state", "run twice", lambda: [given])
    for name in ("transposed", "sliced", "channels_last", "unaligned offset"):
        choices = partial(_varied, given, layouts.LAYOUTS[name])
        yield StressCase("state", f"prepared as given, called {name}", choices, given)
    for other in _varied(given, layouts.LAYOUTS["transposed"]):
        dense = partial(_varied, given, layouts.LAYOUTS["nan past the end"])
        yield StressCase("state", "prepared transposed, called contiguous", dense, other)
