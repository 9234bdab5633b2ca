"""Dataclass fields whose costly values are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from accuracy.processwide import gradual_underflow

T = TypeVar("T")


class Deferred(Generic[T]):
    """A field that takes a value, or a function that gives it when the field is first read."""

    def __init__(self, default: Callable[[], T]) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:  # dataclasses ask the class for the field's default
            return self  # type: ignore[return-value]
        stored: Any = vars(instance)[self._name]
        if callable(stored):
            with gradual_underflow():
                stored = vars(instance)[self._name] = stored()
        return stored

    def __set__(self, instance: object, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = self._default if isinstance(value, Deferred) else value

    def __repr__(self) -> str:
        return "..."  # how the default reads in a signature
