"""Results as JSON and raw tensor bytes. Reading builds only the classes listed here."""

from __future__ import annotations

import dataclasses
import math
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.causes import CauseName
from accuracy.errors import AccuracyError
from accuracy.floats import BlockFormat, Format, dtype_name, parse_dtype
from accuracy.floats.calibrated import Quantization
from accuracy.floats.numerics import Numerics
from accuracy.metrics.summary import Summary
from accuracy.oracle.truth.result import Precise
from accuracy.studies.stress.result import Stress, StressRow
from accuracy.studies.sweep.result import Binade, Sweep, SweepErrors
from accuracy.verdict.results import Cause, Comparison, Measurement
from accuracy.words import Status, Verdict

# The names are part of the format, and so are the names of each class's fields.
_CLASSES: dict[str, Any] = {
    "binade": Binade,
    "block_format": BlockFormat,
    "cause": Cause,
    "comparison": Comparison,
    "format": Format,
    "measurement": Measurement,
    "numerics": Numerics,
    "precise": Precise,
    "stress": Stress,
    "stress_row": StressRow,
    "summary": Summary,
    "sweep": Sweep,
    "sweep_errors": SweepErrors,
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}
# Stored as plain text, and known by the annotation of their field.
_WORDS: dict[Any, Any] = {"Verdict": Verdict, "Status": Status}
# A Parquet page holds under 2 GiB.
_MOST_BYTES = 2**30


def _stored_fields(cls: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.init and f.metadata.get("stored", True)]


def _unstated_fields(cls: Any) -> dict[str, Any]:
    """What a file that lacks a field means by that, where it is not the field's default."""
    fields = dataclasses.fields(cls)
    return {f.name: f.metadata["unstated"] for f in fields if "unstated" in f.metadata}


class Encoder:
    """Turns a result into JSON values, and gathers the bytes of its tensors in `data`."""

    def __init__(self) -> None:
        self.data = bytearray()
        # Each tensor is held, so that no later one can take its id.
        self._seen: dict[int, tuple[Tensor, dict[str, Any]]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, complex):
            return {"complex": self.encode([value.real, value.imag])}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, Quantization):
            return value.name
        if isinstance(value, Tensor):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._tensor(value)
            return self._seen[id(value)][1]
        if cls := next((cls for cls in type(value).__mro__ if cls in _NAMES), None):
            fields = {name: self.encode(getattr(value, name)) for name in _stored_fields(cls)}
            return {"record": _NAMES[cls], "fields": fields}
        return self._container(value)

    def _container(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {"dict": [self.encode(list(pair)) for pair in value.items()]}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            # Named tuples and torch's return types, such as that of `sort`, both have this.
            names = getattr(value, "__match_args__", ())
            named = {"names": list(names)} if names and len(names) == len(value) else {}
            return {"tuple": self.encode(list(value)), **named}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._container(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return self.encode(torch.tensor(value.copy()))
        return repr(value)

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor.is_nested:
            return self.encode(list(tensor.unbind()))
        tensor = (tensor.dequantize() if tensor.is_quantized else tensor.detach()).to_dense()
        entry = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        if tensor.numel() > 1 and not any(tensor.stride()):
            tensor = tensor[(0,) * tensor.ndim]
        if len(self.data) + tensor.nbytes > _MOST_BYTES:
            raise AccuracyError(
                "the result holds over 1 GiB of tensors, too much to store; keep its figures "
                "with result.to_frame().to_parquet(path)"
            )
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        start = len(self.data)
        self.data += flat.view(torch.uint8).numpy().tobytes()
        return {"tensor": entry | {"start": start, "stop": len(self.data)}}


class Decoder:
    """The inverse of `Encoder`. Fields that a later release added are passed over."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._tensors: dict[str, Tensor] = {}

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"float": text}:
                return float(text)
            case {"complex": parts}:
                return complex(*self.decode(parts))
            case {"dtype": name}:
                return parse_dtype(name)
            case {"tensor": entry}:
                if str(entry) not in self._tensors:
                    self._tensors[str(entry)] = self._tensor(**entry)
                return self._tensors[str(entry)]
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"tuple": items, "names": names}:
                return namedtuple("Outputs", names, rename=True)(*self.decode(items))
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"record": name, "fields": fields}:
                cls = _CLASSES[name]
                stated = {k: self.decode(fields[k]) for k in _stored_fields(cls) if k in fields}
                for each in dataclasses.fields(cls):
                    if each.type in _WORDS and each.name in stated:
                        stated[each.name] = _WORDS[each.type](stated[each.name])
                if cls is Cause and stated["name"] in list(CauseName):  # a later one stays text
                    stated["name"] = CauseName(stated["name"])
                return cls(**_unstated_fields(cls) | stated)
            case dict():
                raise ValueError(f"an entry of no known kind, with the keys {list(value)}")
        return value

    def _tensor(self, dtype: str, shape: list[int], start: int, stop: int, **_: Any) -> Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=parse_dtype(dtype))
        content = bytearray(memoryview(self._data)[start:stop])
        flat = torch.frombuffer(content, dtype=torch.uint8).view(parse_dtype(dtype))
        return flat[0].expand(shape) if len(flat) == 1 else flat.reshape(shape)
