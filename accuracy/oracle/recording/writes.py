"""What a function leaves in its arguments, which is as much its result as what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from accuracy import internals
from accuracy.oracle.recording.arguments import held_tensors, walk
from accuracy.oracle.recording.memory import Memory, storage_key
from accuracy.oracle.recording.result import Written


def with_writes(
    returned: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> Any:
    """A call's result, with the named tensors as its arguments now hold them.

    A runtime that works on copies of the arguments has put those in its result already.
    """
    if isinstance(returned, Written):
        returned, written = returned.returned, returned.written.values()
        return Written(returned, dict(zip(names, written, strict=False))) if names else returned
    if not names:
        return returned
    held = held_tensors(args, kwargs)
    return Written(returned, {name: held[name] for name in names if name in held})


class Before:
    """The arguments' tensors as a call found them."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        held = held_tensors(args, kwargs).items()
        self.storages = {name: storage_key(x) for name, x in held if internals.is_ordinary(x)}

    def written(self, memory: Memory, changed: set[int]) -> dict[str, Tensor]:
        """Those written to or replaced since, each once. `changed` has others, by identity."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, x, holder in walk(self.args, self.kwargs):
            if not internals.is_ordinary(x):
                continue
            # A module makes and casts its own tensors as it sees fit.
            replaced = name not in self.storages or self.storages[name] != storage_key(x)
            if (replaced and not isinstance(holder, nn.Module)) or (
                not replaced and (memory.was_written(x) or id(x) in changed)
            ):
                found.setdefault(id(x), (name, x))
        return dict(found.values())
