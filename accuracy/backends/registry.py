"""Backends by name: the built-in ones, registered ones, and those of installed packages."""

from __future__ import annotations

import difflib
import os
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from accuracy.backends import builtin
from accuracy.errors import AccuracyError

Prepare = Callable[[Callable[..., Any], tuple[Any, ...]], Callable[..., Any]]

ENTRY_POINT_GROUP = "accuracy.backends"


@dataclass(frozen=True)
class Preparer:
    """How to prepare a backend. `device` is the only kind of device it runs on, if it has one."""

    prepare: Callable[..., Callable[..., Any]]
    device: str | None = None
    #: `prepare` also takes the declared `numerics`, and does what they allow.
    follows_numerics: bool = False


_BUILT_IN = {x.name.replace("_", "-"): x.name for x in pkgutil.iter_modules(builtin.__path__)}
_FILES = {".onnx": "onnx_file", ".pte": "pte_file"}
_registered: dict[str, Preparer] = {}


class Defaults(tuple[str, ...]):
    """Names of backends that stand in where the caller chose none."""


DEFAULT_BACKENDS = Defaults(("eager", "refs"))


def optional_among(backends: object) -> tuple[str, ...]:
    """The built-in backends that nobody asked for, which a gate allows to be skipped."""
    names = backends if isinstance(backends, Defaults) else ()
    return tuple(name for name in names if is_built_in(name) and name != "eager")


def register_backend(
    name: str, prepare: Prepare, *, isolate: bool = False, timeout: float | None = None
) -> None:
    """Make `name` usable wherever a backend is named. Registering it again replaces it.

    `prepare(fn, example_inputs)` returns a callable that takes such inputs. For a program that the
    backend does not support it raises NotImplementedError, which makes that `skipped`. Whatever
    the callable raises is an `error`. With `isolate`, both run in a worker process, where a crash
    or a call that takes more than `timeout` seconds is an `error` too.

    >>> import accuracy, torch
    >>> def prepare(fn, example_inputs):
    ...     return lambda x: fn(x.double()).to(x.dtype)
    >>> accuracy.register_backend("widened", prepare)
    >>> accuracy.compare(torch.exp, torch.ones(3), backends=["widened"])["widened"].verdict
    'accurate'
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\s:,]+", name):
        raise AccuracyError(f"{name!r} cannot name a backend; use text without spaces, ':' or ','")
    if name in _BUILT_IN:
        raise AccuracyError(f"{name!r} is a built-in backend; choose another name")
    if not callable(prepare):
        raise AccuracyError("prepare must be a function (fn, example_inputs) returning a callable")
    if timeout is not None and not (isolate and isinstance(timeout, int | float) and timeout > 0):
        raise AccuracyError("timeout must be a positive number of seconds, and needs isolate=True")
    if isolate:
        from accuracy.backends.worker import Remote

        prepare = partial(Remote, prepare, timeout=timeout)
    _registered[name] = Preparer(prepare)


def backend_names() -> tuple[str, ...]:
    """Every name that can be asked for, whether or not its runtime is installed."""
    return tuple(dict.fromkeys([*DEFAULT_BACKENDS, *_BUILT_IN, *_registered, *_advertised()]))


def registered_backends() -> dict[str, Preparer]:
    return dict(_registered)


def is_advertised(name: str) -> bool:
    """Whether the name is that of an installed package's backend."""
    return not is_built_in(name) and name in _advertised()


def is_built_in(name: str | None) -> bool:
    return name in _BUILT_IN


def is_model_file(name: object) -> bool:
    """Whether it is the path of a model that was built elsewhere, and so can run no other."""
    is_path = isinstance(name, str | os.PathLike) and name not in _registered
    return is_path and Path(name).suffix.lower() in _FILES  # type: ignore[arg-type]


def recipe_of(name: str) -> Preparer:
    """The backend of that name, or an error that lists the names."""
    if name in _BUILT_IN:
        own = vars(import_module(f"{builtin.__name__}.{_BUILT_IN[name]}"))
        return Preparer(own["prepare"], own.get("DEVICE"), own.get("FOLLOWS_NUMERICS", False))
    if name in _registered:
        return _registered[name]
    if is_model_file(name):
        if not (path := Path(name).expanduser()).is_file():
            raise AccuracyError(f"there is no model file {name}")
        reader = import_module(f"accuracy.backends.{_FILES[path.suffix.lower()]}")
        return Preparer(partial(reader.prepare, path=path), "cpu")
    if entry := _advertised().get(name):
        return Preparer(partial(_prepare_advertised, entry))
    names = backend_names()
    close = difflib.get_close_matches(name, names, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    raise AccuracyError(
        f"unknown backend {name!r}{guess}; use one of {', '.join(names)}, a .onnx or .pte file, "
        "or register_backend"
    )


def _prepare_advertised(
    entry: metadata.EntryPoint, fn: Callable[..., Any], inputs: tuple[Any, ...]
) -> Callable[..., Any]:
    """Loading is left until the run, so that a broken package costs one row."""
    loaded = Preparer(entry.load())  # which may register the name, to be isolated
    return _registered.get(entry.name, loaded).prepare(fn, inputs)


def _advertised() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
