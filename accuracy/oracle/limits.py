"""The caps on the precision, effort and memory that one result may take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from accuracy.errors import AccuracyError
from accuracy.oracle.room import free_memory

FIRST_PRECISION = 128
#: The bytes that the truth, the budget and the tests hold for each element of a tile.
BYTES_EACH = 256
#: The elements of a tile: a CPU works near its cache, and a GPU must be kept busy.
_TILE = {"cpu": 2**19, "cuda": 2**24}


@dataclass(frozen=True)
class Limits:
    precision: int = 65_536
    effort: float = 2e7
    memory: float | None = None

    def room(self, device: torch.device) -> float:
        """The bytes that may be used, beyond the inputs and outputs."""
        return free_memory(device) * 0.75 if self.memory is None else self.memory

    def tile(self, device: torch.device) -> int:
        """The elements of a tile. Half the room is left for what all tiles share."""
        usual = _TILE[device.type]
        if self.memory is None and device.type == "cpu":
            return usual
        return max(min(usual, int(self.room(device)) // (2 * BYTES_EACH)), 1)

    def precisions(self) -> Iterator[int]:
        """The precisions to try, in order."""
        bits = FIRST_PRECISION
        while bits < self.precision:
            yield bits
            bits *= 2
        yield self.precision


_CURRENT = ContextVar("accuracy_limits", default=Limits())  # noqa: B039 (it is frozen)


def current_limits() -> Limits:
    return _CURRENT.get()


@contextmanager
def limits(
    *, precision: int | None = None, effort: float | None = None, memory: float | None = None
) -> Iterator[None]:
    """Cap the work of the results computed inside a `with` block.

    `precision` is the most bits that Arb may use (65,536 by default). `effort` is the most work
    that it may do for one result, counted in 128-bit operations of about 2 µs each (2e7 by
    default). An element that needs more is `unknown`, with the reason.

    `memory` is the most bytes to use beyond the inputs and outputs, by default three quarters of
    what is free on their device. Work is cut into tiles that fit, or else refused.

    >>> import torch, accuracy
    >>> with accuracy.limits(precision=128):
    ...     accuracy.precise(lambda x: torch.sin(torch.exp(x)), torch.tensor(500.0)).status
    'unknown'
    """
    if precision is not None and not (isinstance(precision, int) and precision >= 64):
        raise AccuracyError(
            f"precision must be a whole number of bits, 64 or more, not {precision!r}"
        )
    if effort is not None and not (isinstance(effort, int | float) and effort >= 0):
        raise AccuracyError(f"effort must be a number, 0 or more, not {effort!r}")
    if memory is not None and not (isinstance(memory, int | float) and 0 < memory < math.inf):
        raise AccuracyError(f"memory must be a number of bytes, such as 4 * 2**30, not {memory!r}")
    given: dict[str, Any] = {"precision": precision, "effort": effort, "memory": memory}
    with using(replace(current_limits(), **{k: v for k, v in given.items() if v is not None})):
        yield


@contextmanager
def using(caps: Limits) -> Iterator[None]:
    token = _CURRENT.set(caps)
    try:
        yield
    finally:
        _CURRENT.reset(token)
