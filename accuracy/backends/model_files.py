"""What the backends for `.onnx` and `.pte` files share: their inputs, and their checks."""

from __future__ import annotations

import inspect
import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accuracy.backends.dumps import by_name
from accuracy.backends.prepared import Failed
from accuracy.floats import dtype_name
from accuracy.floats.numerics import Numerics
from accuracy.oracle.program import tensors_of

#: A result this far from eager's, relative to the larger of the two, is unrelated to it.
_UNRELATED = 0.7
#: So many bytes of a weight identify it, and so many weights are sought.
_MARK_BYTES, _MOST_MARKS = 32, 24


@dataclass(frozen=True)
class FileInput:
    """An input that a file takes. A size of None is free."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return f"{self.name} {dtype_name(self.dtype)} ({sizes})".strip()

    def fits(self, x: Tensor) -> bool:
        if self.dtype.is_floating_point != x.is_floating_point():
            return False
        return self.shape is None or (
            len(self.shape) == x.ndim
            and all(size in (None, own) for size, own in zip(self.shape, x.shape, strict=True))
        )


def damaged(path: Path, kind: str, detail: str) -> Failed:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return Failed(f"{path} is a Git LFS pointer; fetch the model itself, with git lfs pull")
    if not start:
        return Failed(f"{path} is empty; save or copy it again")
    return Failed(f"{path} is damaged or cut short, or is no {kind} ({detail[:200]})")


def quantized(static: bool, bits: int) -> Numerics:
    """A file with static scales rounds what its steps give. Others round products' operands."""
    operands = "int8_tensor" if bits == 8 else "int4_row"
    return Numerics(operands=operands, intermediates="int8_tensor" if static else None)


def input_names(fn: Any, inputs: Sequence[Any]) -> list[str]:
    """A name for each argument: its keyword, or its parameter's."""
    keywords = list(getattr(fn, "keyword_inputs", ()))
    inner = fn.fn if hasattr(fn, "keyword_inputs") else fn
    names = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(inner, "forward", inner)).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    count = len(inputs) - len(keywords)
    return [*names, *(f"input {k}" for k in range(len(names), count))][:count] + keywords


def fed(
    path: Path, slots: Sequence[FileInput], names: list[str], inputs: Sequence[Any]
) -> list[Tensor]:
    """A tensor for each slot: the one of its name, or else the next that is left."""
    given = by_name(dict(zip(names, inputs, strict=True)))
    keys = {name.rpartition(".")[2]: name for name in given} | {name: name for name in given}
    chosen = [keys.get(slot.name) for slot in slots]
    others = [name for name in given if name not in chosen]
    if chosen.count(None) in (0, len(others)):
        remaining = iter(others)
        tensors = [given[name or next(remaining)] for name in chosen]
        if all(map(FileInput.fits, slots, tensors)):
            return [x.detach().to(slot.dtype) for slot, x in zip(slots, tensors, strict=True)]
    ours = (FileInput(name, x.dtype, tuple(x.shape)) for name, x in given.items())
    raise Failed(
        f"{path} takes [{'; '.join(map(str, slots))}], and fn is given "
        f"[{'; '.join(map(str, ours))}]; it was built for other inputs, or from another model"
    )


def require_own_weights(
    files: Iterable[Path], fn: Callable[..., Any], inputs: Sequence[Any], output: Any
) -> None:
    """Exporters fold and convert weights, so only a result that is unrelated too settles it."""
    weights = fn.parameters() if isinstance(fn, nn.Module) else ()
    starts = (x.detach().flatten()[: _MARK_BYTES // x.itemsize] for x in weights)
    marks = [x for x in starts if len(x) > 1 and len(x.unique()) > len(x) // 2]
    marks = marks[:: len(marks) // _MOST_MARKS + 1]
    paths = list(files)
    if not marks or any(_holds(path, marks) for path in paths):
        return
    with torch.no_grad():
        own = tensors_of(fn(*inputs))
    pairs = [
        (x.double(), y.double()) for x in tensors_of(output) for y in own if x.shape == y.shape
    ]
    gaps = [(x - y).norm() / x.norm().maximum(y.norm()) for x, y in pairs]
    if gaps and all(gap > _UNRELATED for gap in gaps):
        raise Failed(
            f"{paths[0]} holds none of fn's weights, and its result is unrelated to fn's; it "
            "belongs to another model"
        )


def _holds(path: Path, marks: Sequence[Tensor]) -> bool:
    forms = (x.to(dtype) for x in marks for dtype in dict.fromkeys((x.dtype, torch.float16)))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(bytes(x.clone().view(torch.uint8).tolist())) >= 0 for x in forms)
