"""What `torch.save` wrote, in any pickle protocol, without running any of it."""

from __future__ import annotations

import codecs
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from accuracy.errors import AccuracyError
from accuracy.internals import tensor_rebuilders


def load_tensors(path: Path) -> Any:
    """Tensors, plain Python data and NumPy's scalars, which come back as Python's."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch's own safe reader knows protocol 2 only, and no NumPy scalar. By now it has
            # refused the containers that are not simply unpickled, such as TorchScript's.
            file.seek(0)
        reader = SimpleNamespace(
            __name__=__name__, Unpickler=_Unpickler, load=lambda f, **kw: _Unpickler(f, **kw).load()
        )
        try:
            return torch.load(file, map_location="cpu", pickle_module=reader, weights_only=False)
        except _Forbidden as error:
            raise AccuracyError(
                f"{path} holds objects other than tensors ({error}), which could run code; "
                "save tensors (not arrays or modules), or lists or dicts of them, with torch.save"
            ) from None


class _Forbidden(Exception):
    pass


class _Dtype:
    """Stands for a NumPy dtype, whose own state would let a file forge pointers."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(dtype.code).newbyteorder(dtype.order)).item()


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
    **{f"{m}.{f.__name__}": f for m in ("builtins", "__builtin__") for f in (complex, set)},
    **tensor_rebuilders(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)  # torch only asks it for its dtype
        if (module, name) == ("torch.torch_version", "TorchVersion"):
            return str
        if function := _FUNCTIONS.get(f"{module}.{name}"):
            # A pickle can set attributes of what it is given, so it gets a function of its own.
            return lambda *arguments: function(*arguments)
        raise _Forbidden(f"{module}.{name}")
