"""What a backend hands back: something to call, or the reason why it cannot run."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.oracle.recording.result import Recording


class Skipped(Exception):
    """The backend is not installed, does not support the program, or would run none of it."""


class Failed(Exception):
    """The backend raised, crashed or timed out. The message is fit for a table as it is."""


@dataclass(frozen=True)
class Prepared:
    """A backend's version of a function, with what the budget must know about it."""

    call: Callable[..., Any]
    #: What it does by its nature, as autocast and int8 do.
    numerics: Numerics = STANDARD
    #: The type of device whose arithmetic it has, where that is not the one that it runs on.
    imitates: str = ""
    #: Takes the arguments of `call` and records it, for a backend that changes the steps' dtypes.
    record: Callable[..., Recording] | None = None
    #: For a backend that cannot return its inner tensors without changing them: each one on the
    #: example inputs, as eager computes it and as the backend holds it.
    inner_tensors: Callable[[], Sequence[tuple[Tensor, Tensor]]] | None = None

    def __call__(self, *inputs: Any) -> Any:
        return self.call(*inputs)


def require(*packages: str, install: str) -> None:
    """Skip, with the command that installs them, unless all the packages are there."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Skipped(f"{package} is not installed; {install}")


def root_cause(error: BaseException) -> BaseException:
    """The first exception of a chain made with `raise ... from`."""
    seen = [error]
    while (cause := seen[-1].__cause__) and cause not in seen:
        seen.append(cause)
    return seen[-1]
