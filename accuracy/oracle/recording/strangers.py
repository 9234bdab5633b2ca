"""Telling the tensors that `fn` captured from those that were computed out of sight as it ran."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from accuracy import internals
from accuracy.oracle.program import Ref
from accuracy.oracle.recording.memory import Memory, storage_key


class Strangers:
    """The tensors that no recorded operator made. A true constant is there before and after."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        #: The float ones that were read, other than a module's own.
        self.read: dict[Ref, weakref.ref[Tensor]] = {}
        #: For each storage that Python brought, the identity of the first tensor to show it.
        self._brought: dict[Any, int | None] = {}
        self._born: set[int] = set()
        self._versions: list[tuple[Tensor, int]] = []

    @contextmanager
    def watching(self, captured: Iterable[Tensor]) -> Iterator[None]:
        """Note which tensors are new. The garbage collector lists those, whatever made them."""
        self._versions = [(x, internals.version(x)) for x in captured]
        gc.collect(0)
        gc.callbacks.append(self._note_births)
        try:
            yield
        finally:
            self._note_births()
            gc.callbacks.remove(self._note_births)

    def _note_births(self, phase: str = "start", details: Any = None) -> None:
        if phase == "start":
            self._born.update(id(x) for x in gc.get_objects(0) if issubclass(type(x), Tensor))

    def meet(self, tensors: Iterable[Tensor], *, is_attribute: bool = False) -> None:
        """Tensors that Python holds. An attribute, such as `.grad`, is wrapped when first read."""
        with internals.no_torch_function():
            for x in tensors:
                if internals.is_ordinary(x) and not self._memory.knows(x):
                    self._brought.setdefault(storage_key(x), None if is_attribute else id(x))

    def made_unseen(self, written: Collection[Any]) -> Iterator[Ref]:
        """The leaves that are no constants. `written` are the storages written to in view."""
        yield from (ref for ref, tensor in self.read.items() if tensor() is None)
        keys = {key for key, identity in self._brought.items() if identity in self._born}
        changed = {storage_key(x) for x, count in self._versions if internals.version(x) != count}
        for key in keys | changed.difference(written):
            yield from self._memory.leaves_of(key)
