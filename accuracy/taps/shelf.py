"""Copies of a run's tensors. Past a few megabytes they wait in a temporary file."""

from __future__ import annotations

import tempfile
import weakref
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from accuracy.errors import AccuracyError

#: The bytes that stay in memory. A GPU holds more, since it would wait long for a disk.
_HELD = {"cpu": 2**26, "cuda": 2**31}
#: The most of a GPU's free memory that they may take.
_SHARE_OF_FREE = 1 / 8


@dataclass(frozen=True)
class _Filed:
    start: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Shelf:
    def __init__(self) -> None:
        self._items: list[Tensor | _Filed] = []
        self._latest: dict[tuple[Any, ...], int] = {}
        self._room: dict[torch.device, float] = {}
        self._file: IO[bytes] | None = None

    def put(self, tensor: Tensor) -> int:
        """The key of a copy. One module's result is mostly the next one's operand, and is kept
        once. Only the bits can tell, since a kernel may write to it unseen by torch."""
        with torch.inference_mode(False):
            place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            copy.copy_(tensor.detach())
            key = self._latest.get(place)
            if key is None or not same_bits(self.read(key), copy):
                key = self._latest[place] = len(self._items)
                self._items.append(copy if self._takes(copy) else self._filed(copy))
        return key

    def read(self, key: int) -> Tensor:
        item = self._items[key]
        if isinstance(item, Tensor):
            return item
        assert self._file is not None
        data = np.empty(item.nbytes, np.uint8)
        self._file.seek(item.start)
        self._file.readinto(data)  # type: ignore[attr-defined]
        return torch.from_numpy(data).view(item.dtype).view(item.shape)

    def all_bytes(self) -> list[Tensor]:
        """Of each tensor, on the CPU. Those in the file are mapped, not read."""
        mapped = None if self._file is None else np.memmap(self._file, np.uint8, "c")
        return [
            bytes_of(x).cpu()
            if isinstance(x, Tensor)
            else torch.from_numpy(mapped[x.start : x.start + x.nbytes])  # type: ignore[index]
            for x in self._items
        ]

    def _takes(self, tensor: Tensor) -> bool:
        device = tensor.device
        if device not in self._room:
            self._room[device] = _HELD.get(device.type, _HELD["cpu"])
            if device.type == "cuda":
                free = torch.cuda.mem_get_info(device)[0]
                self._room[device] = min(self._room[device], free * _SHARE_OF_FREE)
        fits = tensor.nbytes <= self._room[device]
        self._room[device] -= tensor.nbytes * fits
        return fits

    def _filed(self, tensor: Tensor) -> _Filed:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the shelf)
                weakref.finalize(self, self._file.close)
            start = self._file.seek(0, 2)
            self._file.write(bytes_of(tensor).cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise AccuracyError(
                f"the modules' tensors could not be written to a temporary file ({error}); set "
                "TMPDIR to a folder with room, or use a shorter input"
            ) from error
        return _Filed(start, tensor.shape, tensor.dtype)


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    return torch.equal(_words(a).to(b.device), _words(b))


def _words(x: Tensor) -> Tensor:
    x = x.detach().to_dense().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(getattr(torch, f"int{8 * x.itemsize}"))
