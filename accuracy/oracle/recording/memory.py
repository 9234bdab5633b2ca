"""Which ref holds the contents of a tensor, given every view and write so far."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.internals import StorageWeakRef
from accuracy.oracle.program import Ref
from accuracy.oracle.recording.isolation import as_bytes
from accuracy.oracle.recording.views import Move, View, are_apart, route

aten = torch.ops.aten
Emit = Callable[..., Ref]  # (result like, op, *args)
Leaf = Callable[..., Ref]  # (tensor, reason="")


@dataclass
class Contents:
    """What is known of one storage."""

    #: Whether it existed before the recording began.
    external: bool
    #: The refs that hold its regions. Where two overlap, the later counts.
    regions: list[tuple[View, Ref]] = field(default_factory=list)
    #: The views of it that were read as leaves.
    found: list[tuple[View, Ref]] = field(default_factory=list)
    #: Views whose ref is known since the last write.
    current: dict[View, Ref] = field(default_factory=dict)
    #: Every view that was written to.
    written: set[View] = field(default_factory=set)
    #: Why it can no longer be trusted.
    spoiled: str = ""

    def top(self, view: View) -> int | None:
        """The place of the last region that may overlap a view."""
        places = reversed(range(len(self.regions)))
        return next((k for k in places if not are_apart(self.regions[k][0], view)), None)


class Memory:
    def __init__(self, emit: Emit, leaf: Leaf) -> None:
        self._emit, self._leaf = emit, leaf
        self._storages: dict[StorageWeakRef, Contents] = {}

    def knows(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._storages

    def contents(self, tensor: Tensor, external: bool = True) -> Contents:
        return self._storages.setdefault(storage_key(tensor), Contents(external))

    def forget(self, tensor: Tensor) -> None:
        self._storages.pop(storage_key(tensor), None)

    def was_written(self, tensor: Tensor) -> bool:
        view = View.of(tensor)
        written = self.contents(tensor).written if self.knows(tensor) else ()
        return not all(are_apart(view, other) for other in written)

    def leaves_of(self, key: StorageWeakRef) -> list[Ref]:
        return [ref for _, ref in self._storages[key].found] if key in self._storages else []

    def alias(self, tensor: Tensor, ref: Ref) -> None:
        self.contents(tensor).current.setdefault(View.of(tensor), ref)

    def hold(self, tensor: Tensor, ref: Ref) -> None:
        """An input: other views of its memory are then read through `ref`."""
        regions = self.contents(tensor).regions
        regions.append((View.of(tensor), ref))
        regions.sort(key=lambda region: region[0].shape.numel())  # a whole goes over its parts

    def write(self, tensor: Tensor, ref: Ref) -> None:
        contents, view = self.contents(tensor, external=False), View.of(tensor)
        contents.written.add(view)
        contents.current = {view: ref}
        if tensor.is_contiguous() and tensor.nbytes >= tensor.untyped_storage().nbytes():
            contents.regions = [(view, ref)]
            return
        if contents.top(view) is None:
            intact = [x for x in contents.found if contents.top(x[0]) is None and route(x[0], view)]
            contents.regions += sorted(intact, key=lambda x: x[0].shape.numel())[-1:]
        if (place := contents.top(view)) is not None:
            whole, before = contents.regions[place]
            moves = route(whole, view)
            if moves is not None and all(move.op is not aten.expand.default for move in moves):
                contents.regions[place] = whole, self._put(before, moves, ref)
                return
        contents.regions.append((view, ref))

    def read(self, tensor: Tensor) -> Ref:
        contents, view = self.contents(tensor), View.of(tensor)
        if contents.spoiled:
            return self._leaf(tensor.detach().clone(), contents.spoiled)
        if view not in contents.current:
            contents.current[view] = self._derive(tensor, contents, view)
        return contents.current[view]

    def _derive(self, tensor: Tensor, contents: Contents, view: View) -> Ref:
        place = contents.top(view)
        if place is None and (contents.external or not contents.regions or not tensor.numel()):
            contents.found.append((view, self._leaf(tensor.detach())))
            return contents.found[-1][1]
        if place is not None:
            whole, ref = contents.regions[place]
            if (moves := route(whole, view)) is not None:
                return functools.reduce(self._moved, moves, ref)
        return self._gather(tensor, contents, view)

    def _moved(self, ref: Ref, move: Move) -> Ref:
        return self._emit(move.result.like(ref.device), move.op, ref, *move.args)

    def _put(self, whole: Ref, moves: list[Move], part: Ref) -> Ref:
        """`whole`, with `part` in the place that the moves lead to."""
        if not moves:
            return part
        move, *others = moves
        inner = self._put(self._moved(whole, move), others, part) if others else part
        if move.op is aten.slice.Tensor:
            return self._emit(replace(whole), aten.slice_scatter.default, whole, inner, *move.args)
        if move.op is aten.permute.default:
            back = [move.args[0].index(dim) for dim in range(len(whole.shape))]
            return self._emit(replace(whole), move.op, inner, back)
        return self._emit(replace(whole), move.op, inner, list(whole.shape))

    def _gather(self, tensor: Tensor, contents: Contents, view: View) -> Ref:
        """The last resort: rebuild the flat storage, and take the view by a table of indices."""
        device, real = tensor.device, tensor.dtype.to_real()
        if any(written.dtype.to_real() != real for written, _ in contents.regions):
            return self._leaf(
                tensor.detach().clone(), "memory was written as one dtype and read as another"
            )
        size = tensor.untyped_storage().nbytes() // real.itemsize
        everything, regions = View(torch.Size([size]), (1,), 0, real), contents.regions
        if regions[0][0] == everything:
            flat, regions = regions[0][1], regions[1:]
        else:
            flat = self._blank(tensor, contents, size)
        for written, ref in regions:
            if written.shape.numel():
                places = self._leaf(written.positions(size, device))
                flat = self._emit(
                    replace(flat),
                    aten.index_put.default,
                    flat,
                    [places],
                    self._as_stored(written, ref),
                )
        contents.regions = [(everything, flat)]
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
        for written, _ in contents.regions:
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
