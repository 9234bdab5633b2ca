"""PyTorch as it runs by default."""

from collections.abc import Callable
from typing import Any


def prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    return fn
