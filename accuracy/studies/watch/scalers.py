"""A gradient scaler has no hooks, so its methods are wrapped to learn of its calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.amp import GradScaler

from accuracy.processwide import shared

#: Is given the method's name, the scaler and the method's first argument, before it runs.
Listener = Callable[[str, GradScaler, Any], None]

_listeners: list[Listener] = []


def _telling(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        for listener in tuple(_listeners) if scaler.is_enabled() else ():
            listener(name, scaler, next(iter((*args, *kwargs.values())), None))
        return method(scaler, *args, **kwargs)

    return wrapper


@shared
@contextmanager
def _wrapped() -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("scale", "step", "update"):
            method = getattr(GradScaler, name)
            stack.callback(setattr, GradScaler, name, method)
            setattr(GradScaler, name, _telling(name, method))
        yield


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _wrapped():
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners.remove(listener)
