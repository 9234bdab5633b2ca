"""`capture`, which stores a transcript as a safetensors file, and the reader of such files.

Tensor number `key` is stored under that number, as bytes. The metadata has the format's name and
version, an index in JSON, and the index's CRC-32. The index has each tensor's CRC-32.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from accuracy.errors import AccuracyError, describe
from accuracy.taps.hooks import shelved
from accuracy.taps.shelf import Shelf
from accuracy.taps.transcript import Call, Sighting, Transcript, Weight

_FORMAT, _VERSION = "accuracy-capture", 1


@dataclass(frozen=True)
class Capture:
    """A capture's file, given as a backend."""

    path: str


@contextmanager
def capture(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[None]:
    """Store the operands and results of each module of `model`, for the calls in a `with` block.

    If the block runs a backward pass, their gradients are stored too. The file is a backend for
    `compare`, `assert_accurate` and `explain`, on any machine that has the reference model.
    """
    if not isinstance(model, nn.Module):
        raise AccuracyError(f"capture takes a torch.nn.Module, not {type(model).__name__}")
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        what = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise AccuracyError(f"a capture cannot be written to {target}: {what}")
    shelf = Shelf()
    with shelved(model, shelf, gradients=True) as transcript:
        yield
    if not transcript.calls:
        raise AccuracyError(
            "nothing was captured; call the model inside the with block as model(...), not as "
            "model.forward(...), and neither compiled in place nor scripted"
        )
    _write(transcript, shelf.all_bytes(), target)


def _write(transcript: Transcript[Tensor], data: list[Tensor], target: Path) -> None:
    index = json.dumps(
        {
            "torch": torch.__version__,
            "devices": sorted(transcript.devices),
            "calls": [astuple(call) for call in transcript.calls],
            "sightings": [
                vars(x) | {"dtype": str(x.dtype).removeprefix("torch.")}
                for x in transcript.sightings
            ],
            "weights": {name: astuple(x) for name, x in transcript.weights.items()},
            "checksums": [_checksum(x) for x in data],
        }
    )
    metadata = {"format": _FORMAT, "version": str(_VERSION), "index": index}
    metadata["checksum"] = str(zlib.crc32(index.encode()))
    try:
        save_file({str(key): x for key, x in enumerate(data)}, target, metadata)
    except (OSError, SafetensorError) as error:
        raise AccuracyError(f"{target} could not be written ({describe(error)})") from error


def _checksum(data: Tensor) -> int:
    return zlib.crc32(data.numpy().data)


def is_capture(name: str) -> bool:
    """Whether a backend's name is that of a capture, or of a file that says that it is one."""
    if name.endswith(".safetensors") or not os.path.isfile(name):
        return name.endswith(".safetensors")
    try:
        with safe_open(name, "pt") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except (OSError, SafetensorError):
        return False


def read_capture(path: str | os.PathLike[str]) -> list[Transcript[Tensor]]:
    """A transcript for each call of the model. Its tensors are read when they are asked for."""
    if not Path(path).is_file():
        raise AccuracyError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        _check_format(path, metadata)
        if str(zlib.crc32(metadata["index"].encode())) != metadata["checksum"]:
            raise ValueError("its index does not match its checksum")
        whole = _parsed(Path(path).resolve(), json.loads(metadata["index"]))
        for key in {x.key for x in whole.sightings}:
            whole.read(key)
        return whole.by_call()
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Any, error: Exception) -> AccuracyError:
    return AccuracyError(
        f"{path} is damaged, or is no capture ({describe(error)}); copy or capture it again"
    )


def _check_format(path: Any, metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise AccuracyError(
            f"{path} was not written by accuracy.capture; to judge a saved output, load it and "
            "pass the tensors"
        )
    if metadata.get("version") != str(_VERSION):
        raise AccuracyError(
            f"{path} is a capture in format {metadata.get('version')}, and this release reads "
            f"format {_VERSION}; use the same release of accuracy on both machines"
        )


def _parsed(path: Path, index: dict[str, Any]) -> Transcript[Tensor]:
    dtypes = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    sightings = [
        Sighting(**x | {"shape": tuple(x["shape"]), "dtype": dtypes[f"torch.{x['dtype']}"]})
        for x in index["sightings"]
    ]
    layouts, file = {x.key: x for x in sightings}, safe_open(path, "np")

    def read(key: int) -> Tensor:
        try:
            data = torch.from_numpy(file.get_tensor(str(key)))
            if _checksum(data) != index["checksums"][key]:
                raise ValueError(f"tensor {key} does not match its checksum")
            return data.view(layouts[key].dtype).view(layouts[key].shape)
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise _damaged(path, error) from error

    weights = {name: Weight(*map(tuple, x)) for name, x in index["weights"].items()}
    calls = [Call(*x) for x in index["calls"]]
    return Transcript(read, calls, sightings, weights, set(index["devices"]))
