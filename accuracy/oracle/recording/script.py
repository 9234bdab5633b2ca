"""Recording a script, such as a test: code that makes its own inputs and has no one result.

Nothing is put back afterwards, so it is for a process that can be thrown away. Random and loaded
tensors are exact. What foreign code computes is `opaque`, and the tensors that it was handed keep
their steps.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy import internals
from accuracy.oracle.enclosures.constants import is_round
from accuracy.oracle.program import Ref, Step, collect
from accuracy.oracle.recording import functional
from accuracy.oracle.recording.calls import MOST_NUMBERS, Calls, is_inexact
from accuracy.oracle.recording.isolation import as_bytes, uncompiled
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.operators import Operators
from accuracy.oracle.recording.provenance import Provenance
from accuracy.oracle.recording.trace import RANDOM, Trace
from accuracy.oracle.rules import all_rules, find_rule

#: Sees each call of a torch function: its name, arguments and keywords, and a way to make it.
Around = Callable[[str, Any, Any, Callable[[], Any]], Any]

_FROM_NUMPY, BY_POINTER = "it came from NumPy or Python", "a kernel wrote it through a pointer"


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as it was at one moment."""

    ref: Ref
    value: Tensor


class Script(Trace):
    def __init__(self, top: FrameType) -> None:
        super().__init__(ExitStack(), Provenance(top), ())
        #: For each leaf that foreign code computed, what that code was handed, as far as is known.
        self.opaque: dict[Ref, tuple[Ref, ...]] = {}
        self.random: set[Ref] = set()
        #: The steps that ran under autocast.
        self.autocast: set[Step] = set()
        self.casting = False
        #: The floats that `item()` gave, by their identity.
        self.items: dict[int, tuple[float, Operand]] = {}
        self._numbers: set[float] = set()
        self._old = {storage_key(x) for x in gc.get_objects() if internals.is_ordinary(x)}
        #: The memory that foreign code can write to, and the bytes that it had.
        self._lent: dict[Any, Tensor] = {}
        #: What has been handed out since the last opaque result, and what led to that one.
        self._handed: list[Ref] = []
        self._sources: tuple[Ref, ...] = ()
        self._arrays: list[tuple[int, Operand]] = []
        #: The storages that foreign code filled, with why and from what.
        self._foreign: dict[Any, tuple[str, tuple[Ref, ...]]] = {}

    def operand(self, given: Any) -> Operand | None:
        """Of a tensor, an array, or a float from `item()`, if it holds plain numbers."""
        if isinstance(given, float) and id(given) in self.items:
            return self.items[id(given)][1]
        with self.paused():
            if isinstance(given, np.ndarray | np.generic) and given.dtype.kind in "biufc":
                address = given.__array_interface__["data"][0]
                given = torch.from_numpy(np.array(given, order="C"))
                self.from_python(given, address)
            tensor = internals.unwrap(given) if isinstance(given, Tensor) else None
            if tensor is None or not internals.has_plain_memory(tensor):
                return None
            return Operand(self.read(tensor), _copy(tensor))

    def take_back(self, *operands: Operand) -> None:
        """These were handed to an assertion, and so led to no later result."""
        refs = {x.ref for x in operands}
        self._handed = [ref for ref in self._handed if ref not in refs]

    def lend(self, tensor: Tensor, *, as_array: bool) -> None:
        self._handed.append(ref := self.read(tensor))
        if storage_key(tensor) not in self._lent:
            self._lent[storage_key(tensor)] = as_bytes(tensor).clone()
        if as_array:
            self._arrays.append((tensor.data_ptr(), Operand(ref, _copy(tensor))))

    def note_item(self, tensor: Tensor, number: Any) -> None:
        if isinstance(number, float) and (operand := self.operand(tensor)):
            self.items[id(number)] = number, operand
            self._numbers.add(number)

    def from_python(self, tensor: Tensor, address: int) -> None:
        """An array is a tensor that was lent, an input, or else a result of foreign code."""
        for _, lent in sorted(self._arrays[::-1][:MOST_NUMBERS], key=lambda x: x[0] != address):
            old = lent.value
            alike = old.is_cpu and (old.dtype, old.shape) == (tensor.dtype, tensor.shape)
            if alike and bool(((old == tensor) | (old.isnan() & tensor.isnan())).all()):
                self.memory.write(tensor, lent.ref)
                return
        self.adopt(tensor, _FROM_NUMPY if self._handed or self._sources else "")

    def adopt(self, tensor: Tensor, reason: str = "", sources: Any = None) -> None:
        """Take a tensor's memory as it is now: as an input, or for some `reason` as opaque."""
        key, base = storage_key(tensor), internals.base_of(tensor)
        if reason and sources is None:
            sources = self._sources = tuple(self._handed) or self._sources
            self._handed = []
        if reason:
            self._foreign[key] = reason, sources
        self._old.add(key)
        self.memory.forget(tensor)
        self.memory.contents(tensor)
        whole = base.dtype == tensor.dtype and internals.has_plain_memory(base)
        base = base if whole and storage_key(base) == key else tensor
        self.memory.write(base, self.leaf(base.detach()))

    def leaf(self, tensor: Tensor, reason: str = "") -> Ref:
        if not internals.has_plain_memory(tensor):
            return super().leaf(tensor, reason)
        foreign = self._foreign.get(storage_key(tensor))
        is_random = reason.endswith(RANDOM)
        ref = super().leaf(tensor, foreign[0] if foreign else "" if is_random else reason)
        if foreign:
            self.opaque[ref] = foreign[1]
        if is_random:
            self.random.add(ref)
        if not reason:  # the script may go on to write to it
            self.leaves[ref] = _copy(tensor)
        return ref

    def read(self, tensor: Tensor) -> Ref:
        if internals.has_plain_memory(tensor) and not internals.is_symbolic_zero(tensor):
            key = storage_key(tensor)
            if key in self._lent and not torch.equal(self._lent[key], as_bytes(tensor)):
                self._lent[key] = as_bytes(tensor).clone()
                self.adopt(tensor, BY_POINTER)
            elif not self.memory.knows(tensor):
                known = key in self._old or not tensor.numel()
                self.adopt(tensor, "" if known else "it was made out of torch's sight")
            return self.memory.read(tensor)
        return super().read(tensor)

    def loaded(self, storage: torch.UntypedStorage) -> None:
        self._old.add(internals.StorageWeakRef(storage))

    def protect(self, tensor: Tensor) -> None:
        if internals.has_plain_memory(tensor):
            self.read(tensor)
            self._lent.pop(storage_key(tensor), None)

    def add_step(self, *args: Any, **kwargs: Any) -> None:
        super().add_step(*args, **kwargs)
        if self.casting:
            self.autocast.add(self.steps[-1])

    def is_tainted(self, numbers: list[Any]) -> bool:
        """Python's numbers are constants, but for the very ones that a tensor gave."""
        return any(isinstance(x, float) and x in self._numbers and not is_round(x) for x in numbers)

    def after_escape(self) -> str:
        return "a float left torch through item() and came back"

    def see(self, wrapped: Tensor, kind: Any = "value") -> None:
        """The branches that the script took are part of what it states."""


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _Calls(Calls):
    def __init__(self, script: Script, around: Around) -> None:
        super().__init__(script)
        self.script, self.around = script, around

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        script, name, usual = self.script, getattr(func, "__name__", ""), super().__torch_function__
        script.casting = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        result = self.around(name, args, kwargs or {}, lambda: usual(func, types, args, kwargs))
        script.escape = ""
        if name in ("item", "__float__"):
            script.note_item(args[0], result)
        if name == "tolist":
            self._share(args[0], name)
        return result

    def _share(self, wrapped: Tensor, name: str) -> None:
        tensor = internals.unwrap(wrapped)
        if tensor is not None and internals.has_plain_memory(tensor):
            with self.script.paused():
                self.script.lend(tensor, as_array=name in ("numpy", "__array__"))


class _Operators(Operators):
    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.script = script

    def _record(self, op: internals.OpOverload, args: Any, kwargs: Any) -> Any:
        script = self.script
        for storage in collect(args, torch.UntypedStorage):
            script.loaded(storage)
        if (
            op.namespace in ("aten", "prims")
            or find_rule(op)
            or op in internals.decomposition_table
        ):
            return super()._record(op, args, kwargs)
        sources = tuple(map(script.read, collect((args, kwargs), Tensor)))
        result = op(*args, **kwargs)
        for x in (*functional.written_tensors(op, args, kwargs), *collect(result, Tensor)):
            if internals.has_plain_memory(x):
                script.adopt(x, f"no rule gives the meaning of {op.overloadpacket}", sources)
        return result

    def _item(self, tensor: Tensor, number: Any) -> Any:
        return number

    def _from_python(self, tensor: Tensor) -> None:
        script = self.script
        if not internals.has_plain_memory(tensor) or script.memory.knows(tensor):
            return
        is_array = not tensor.untyped_storage().resizable()
        if is_array or (tensor.numel() > MOST_NUMBERS and is_inexact(tensor)):
            script.from_python(tensor, tensor.data_ptr())
        else:
            script.loaded(tensor.untyped_storage())
            super()._from_python(tensor)


def new_script() -> Script:
    all_rules()  # loaded outside the modes
    return Script(sys._getframe(1))


@contextmanager
def recording(script: Script, around: Around) -> Iterator[None]:
    with uncompiled(), _Calls(script, around), _Operators(script):
        yield
