"""A run of a model, as its module calls and the tensors that crossed their boundaries."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from accuracy import internals

T = TypeVar("T")
Role = Literal["operand", "result", "parameter"]

_SAMPLED = 8
#: Wide enough for a weight that was cast to bfloat16.
_ALIKE = 2**-6


@dataclass(frozen=True)
class Call:
    path: str
    #: The name of the module's class.
    kind: str
    #: The place of the call that this one lies in. A call of the model itself has None.
    parent: int | None


@dataclass(frozen=True)
class Sighting:
    """One tensor of a call, or its gradient."""

    call: int
    role: Role
    #: Where it lies among the arguments or in the result; for a parameter, its path.
    name: str
    is_gradient: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: What `Transcript.read` takes. Sightings of the same values may share it.
    key: int

    @property
    def is_inward(self) -> bool:
        """Whether the call receives it, and so has no part in making it."""
        return self.role == ("result" if self.is_gradient else "operand")


@dataclass(frozen=True)
class Weight:
    """Enough of a parameter to recognise it on another machine, and in another dtype."""

    shape: tuple[int, ...]
    sample: tuple[float, ...]

    def resembles(self, other: Weight) -> bool:
        slack = _ALIKE * max(map(abs, self.sample), default=0.0)
        pairs = zip(self.sample, other.sample, strict=True)
        return self.shape == other.shape and all(abs(a - b) <= slack for a, b in pairs)


@dataclass(frozen=True, eq=False)
class Transcript(Generic[T]):
    """The calls are in the order in which they began, and the sightings in that of time."""

    read: Callable[[int], T]
    calls: list[Call] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)
    #: The types of device that its tensors were on.
    devices: set[str] = field(default_factory=set)

    def around(self, call: int | None) -> list[int]:
        """A call, and then those that it lies in."""
        found = []
        while call is not None:
            found.append(call)
            call = self.calls[call].parent
        return found

    def of_root(self, role: Role, *, gradients: bool = False) -> Sequence[Sighting]:
        """The sightings of the first call of the model itself."""
        wanted = 0, role, gradients
        return [x for x in self.sightings if (x.call, x.role, x.is_gradient) == wanted]

    def by_call(self) -> list[Transcript[T]]:
        """A transcript for each call of the model itself."""
        starts = [place for place, call in enumerate(self.calls) if call.parent is None]
        if starts[:1] != [0]:
            raise ValueError("it holds no call of a model")
        # A parameter's gradient is the sum over the calls, and so belongs to none of several.
        summed = len({bisect(starts, x.call) for x in self.sightings if x.is_gradient}) > 1

        def part(start: int, stop: int) -> Transcript[T]:
            calls = [
                call if call.parent is None else replace(call, parent=call.parent - start)
                for call in self.calls[start:stop]
            ]
            if any(not 0 <= (x.parent or 0) < place for place, x in enumerate(calls) if place):
                raise ValueError("its calls do not lie one inside another")
            sightings = [
                replace(x, call=x.call - start)
                for x in self.sightings
                if start <= x.call < stop and not (summed and x.role == "parameter")
            ]
            return replace(self, calls=calls, sightings=sightings)

        return [part(*span) for span in pairwise([*starts, len(self.calls)])]


def weights_of(model: nn.Module) -> dict[str, Weight]:
    def weight(x: Tensor) -> Weight:
        flat = x.detach().reshape(-1)
        sample = flat[:: len(flat) // _SAMPLED | 1][:_SAMPLED].cpu().double().nan_to_num(0, 0, 0)
        return Weight(tuple(x.shape), tuple(sample.tolist()))

    return {
        name: weight(x)
        for name, x in model.named_parameters(remove_duplicate=False)
        if not nn.parameter.is_lazy(x) and x.is_floating_point() and internals.has_plain_memory(x)
    }
