"""Tensors from the files that people save them in. Nothing in a file is ever run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.errors import AccuracyError, describe
from accuracy.inputs.pickles import load_tensors
from accuracy.internals import tree_leaves


@dataclass(frozen=True)
class Entry:
    """One value of a file. `name` is None for one that was saved by position.

    `value` is still an array if torch has no such type, and the error if it could not be read.
    """

    label: str
    name: str | None
    value: Any
    #: A named number, string or the like, which may be an argument or only a remark.
    is_setting: bool = False


@dataclass(frozen=True)
class TensorFile:
    """A file's entries, those without a name first."""

    path: Path
    entries: tuple[Entry, ...]
    #: The format keeps the order in which the entries were saved.
    keeps_order: bool = True
    #: The user listed the entries, as in `FILE:a,b`.
    is_listed: bool = False


def split_names(path: str | Path) -> tuple[Path, str | None]:
    """The file that `FILE` or `FILE:a,b` means, and the names if there are any."""
    whole = Path(path).expanduser()
    file, _, names = str(whole).rpartition(":")
    return (whole, None) if whole.exists() or not Path(file).is_file() else (Path(file), names)


def read_tensors(path: str | Path) -> TensorFile:
    """A file's values on the CPU. Its ending chooses NumPy's reader, safetensors' or torch's.

    `FILE:a,b` takes only the values with those names, in that order.
    """
    file, names = split_names(path)
    whole = _read(file)
    if names is None:
        return whole
    named = {key(entry, place): entry for place, entry in enumerate(whole.entries)}
    named |= {f"arr_{k}": entry for k, entry in list(named.items()) if entry.name is None}
    chosen = [name.strip() for name in names.split(",")]
    for name in chosen:
        if name not in named:
            held = listing(key(entry, place) for place, entry in enumerate(whole.entries))
            raise AccuracyError(f"{file} has no {name!r}; it has {held}")
    entries = tuple(replace(named[name], is_setting=False) for name in chosen)
    return TensorFile(file, entries, is_listed=True)


def key(entry: Entry, place: int) -> str:
    """What `FILE:...` calls an entry."""
    return str(place) if entry.name is None else entry.name


def listing(names: Iterable[str]) -> str:
    return ", ".join(islice(names, 20))


def _read(path: Path) -> TensorFile:
    library, reader = _READERS.get(path.suffix.lower(), ("torch.load", _torch))
    try:
        if not path.stat().st_size and path.is_file():
            raise AccuracyError(f"{path} is empty; save or copy it again")
        entries = _entries(path, *reader(path))
    except AccuracyError:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise AccuracyError(f"cannot read {path}: {error.strerror or error}") from error
        raise AccuracyError(
            f"{path} is damaged or cut short, or is not a tensor file that {library} reads "
            f"({describe(error)[:200]}); check its ending (.npy, .npz, .safetensors or .pt), "
            "unpack it, or fetch it if it is a Git LFS pointer"
        ) from error
    if not entries:
        raise AccuracyError(f"{path} holds no tensors")
    return TensorFile(path, tuple(entries), keeps_order=reader is not _safetensors)


def _entries(path: Path, unnamed: list[Any], named: dict[str, Any]) -> list[Entry]:
    lone = len(unnamed) + len(named) == 1
    entries = [
        Entry(path.name + ("" if lone else f"[{place}]"), None, _converted(value))
        for place, value in enumerate(unnamed)
    ]
    for name, value in named.items():
        entries.append(Entry(name, name, _converted(value), _is_setting(value) and not lone))
    return entries


def _is_setting(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # NumPy makes an array of any number or string
        return not value.ndim or value.dtype.kind in "SUMm"
    return not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _converted(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "U" and not value.ndim:
        return value.item()
    try:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
    except TypeError:
        return value


_Contents = tuple[list[Any], dict[str, Any]]


def _numpy(path: Path) -> _Contents:
    def unless_pickled(load: Callable[[], Any]) -> Any:
        try:
            return load()
        except ValueError as error:
            if not str(error).startswith("Object arrays"):
                raise
            return AccuracyError(
                f"{path} holds pickled Python objects, which could run code; save plain arrays"
            )

    with path.open("rb") as file:
        loaded = unless_pickled(lambda: np.load(file, allow_pickle=False))
        if not isinstance(loaded, Mapping):
            return [loaded], {}
        named = {name: unless_pickled(partial(loaded.__getitem__, name)) for name in loaded}
    unnamed: list[Any] = []
    while f"arr_{len(unnamed)}" in named:
        unnamed.append(named.pop(f"arr_{len(unnamed)}"))
    return unnamed, named


def _safetensors(path: Path) -> _Contents:
    from safetensors.torch import load_file

    return [], dict(sorted(load_file(path).items()))


def _torch(path: Path) -> _Contents:
    loaded = load_tensors(path)
    if isinstance(loaded, Mapping):
        return [], {str(name): value for name, value in loaded.items()}
    return list(loaded) if isinstance(loaded, list | tuple) else [loaded], {}


_READERS: dict[str, tuple[str, Callable[[Path], _Contents]]] = {
    ".npy": ("NumPy", _numpy),
    ".npz": ("NumPy", _numpy),
    ".safetensors": ("safetensors", _safetensors),
}
