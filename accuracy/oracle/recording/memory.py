"""Which ref holds the contents of a tensor, given every view and write so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.internals import StorageWeakRef
from accuracy.oracle.program import Ref
from accuracy.oracle.recording.isolation import as_bytes

aten = torch.ops.aten
Emit = Callable[..., Ref]  # (result like, op, *args)
Leaf = Callable[..., Ref]  # (tensor, reason="")


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie in its storage, and how they are read."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, x: Tensor) -> View:
        return cls(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())

    def like(self, device: torch.device, **changes: Any) -> Ref:
        return replace(Ref(self.shape, self.dtype, device, self.strides), **changes)

    def positions(self, size: int, device: torch.device) -> Tensor:
        """The storage index of each element, or of both parts of a complex one."""
        if not self.dtype.is_complex:
            return torch.arange(size, device=device).as_strided(
                self.shape, self.strides, self.offset
            )
        strides = (*(2 * stride for stride in self.strides), 1)
        return torch.arange(size, device=device).as_strided(
            (*self.shape, 2), strides, 2 * self.offset
        )


@dataclass
class Contents:
    """What is known of one storage."""

    #: Whether it existed before the recording began.
    external: bool
    writes: list[tuple[View, Ref]] = field(default_factory=list)
    #: Views whose ref is known since the last write.
    current: dict[View, Ref] = field(default_factory=dict)
    #: The whole storage as one flat ref, and how many of the writes it includes.
    flat: tuple[Ref, int] | None = None
    #: Why it can no longer be trusted.
    spoiled: str = ""


class Memory:
    def __init__(self, emit: Emit, leaf: Leaf) -> None:
        self._emit, self._leaf = emit, leaf
        self._storages: dict[StorageWeakRef, Contents] = {}

    def knows(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._storages

    def contents(self, tensor: Tensor, external: bool = True) -> Contents:
        return self._storages.setdefault(storage_key(tensor), Contents(external))

    def alias(self, tensor: Tensor, ref: Ref) -> None:
        self.contents(tensor).current.setdefault(View.of(tensor), ref)

    def hold(self, tensor: Tensor, ref: Ref) -> None:
        """An input: other views of its memory are then read through `ref`."""
        self.contents(tensor).writes.append((View.of(tensor), ref))

    def write(self, tensor: Tensor, ref: Ref) -> None:
        contents, view = self.contents(tensor, external=False), View.of(tensor)
        covers = tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()
        if covers and tensor.is_contiguous():
            contents.writes, contents.flat = [], None
        contents.writes.append((view, ref))
        contents.current = {view: ref}

    def read(self, tensor: Tensor) -> Ref:
        contents, view = self.contents(tensor), View.of(tensor)
        if contents.spoiled:
            return self._leaf(tensor.detach().clone(), contents.spoiled)
        if view not in contents.current:
            fresh = not contents.writes or tensor.numel() == 0
            contents.current[view] = (
                self._leaf(tensor.detach()) if fresh else self._derive(tensor, contents)
            )
        return contents.current[view]

    def _derive(self, tensor: Tensor, contents: Contents) -> Ref:
        """Gather a view from the flat storage, rebuilt from the writes."""
        view, device, real = View.of(tensor), tensor.device, tensor.dtype.to_real()
        if any(written.dtype.to_real() != real for written, _ in contents.writes):
            return self._leaf(
                tensor.detach().clone(), "memory was written as one dtype and read as another"
            )
        last, ref = contents.writes[-1]
        if replace(last, shape=view.shape, strides=view.strides) == view and _same_order(
            last, view
        ):
            return self._emit(Ref.like(tensor), aten.reshape.default, ref, list(view.shape))
        size = tensor.untyped_storage().nbytes() // real.itemsize
        flat, done = (
            contents.flat
            if contents.flat and contents.flat[0].shape[0] == size
            else (self._blank(tensor, contents, size), 0)
        )
        for written, ref in contents.writes[done:]:
            if written.shape.numel():
                places = self._leaf(written.positions(size, device))
                flat = self._emit(
                    replace(flat),
                    aten.index_put.default,
                    flat,
                    [places],
                    self._as_stored(written, ref),
                )
        contents.flat = flat, len(contents.writes)
        positions = view.positions(size, device)
        ref = self._emit(
            _contiguous(positions.shape, real, device),
            aten.take.default,
            flat,
            self._leaf(positions),
        )
        if view.dtype.is_complex:
            ref = self._emit(view.like(device), aten.view_as_complex.default, ref)
        return self._emit(view.like(device), aten.clone.default, self._flipped(view, ref))

    def _blank(self, tensor: Tensor, contents: Contents, size: int) -> Ref:
        """The storage before any write. External memory is restored before leaves are read."""
        real = tensor.dtype.to_real()
        if contents.external:
            return self._leaf(as_bytes(tensor)[: size * real.itemsize].view(real))
        untouched = torch.ones(size, dtype=torch.bool, device=tensor.device)
        for written, _ in contents.writes:
            if written.shape.numel():
                untouched[written.positions(size, tensor.device)] = False
        zeros = torch.zeros(size, dtype=real, device=tensor.device)
        return self._leaf(zeros, "it reads uninitialised memory" if untouched.any() else "")

    def _flipped(self, view: View, ref: Ref) -> Ref:
        """Between what a lazily conjugated or negated view shows and what its memory holds."""
        if view.conjugated:
            ref = self._emit(replace(ref), aten.conj_physical.default, ref)
        return self._emit(replace(ref), aten.neg.default, ref) if view.negated else ref

    def _as_stored(self, view: View, ref: Ref) -> Ref:
        ref = self._flipped(view, ref)
        if not view.dtype.is_complex:
            return ref
        parts = _contiguous((*view.shape, 2), view.dtype.to_real(), ref.device)
        return self._emit(parts, aten.view_as_real.default, ref)


def storage_key(tensor: Tensor) -> StorageWeakRef:
    """Holding this keeps the storage's address from being reused, but not its data alive."""
    return StorageWeakRef(tensor.untyped_storage())


def _contiguous(shape: Any, dtype: torch.dtype, device: torch.device) -> Ref:
    return replace(Ref.like(torch.empty(shape, dtype=dtype, device="meta")), device=device)


def _same_order(a: View, b: View) -> bool:
    """Whether two views differ only in dimensions of size one."""

    def walk(view: View) -> list[tuple[int, int]]:
        return [pair for pair in zip(view.shape, view.strides, strict=True) if pair[0] != 1]

    return walk(a) == walk(b)
