"""From what the user asked for to backends, each under its label."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.backends.registry import is_model_file, recipe_of
from accuracy.backends.running import Backend
from accuracy.errors import AccuracyError
from accuracy.floats.numerics import numerics_of
from accuracy.internals import tree_leaves
from accuracy.oracle.recording.result import opened
from accuracy.taps.files import Capture, is_capture


def resolve(backends: Any, numerics: Any = None) -> dict[str, Backend]:
    """Backends by label, eager first, from a name, a sequence, or a mapping of labels.

    `numerics` is declared of them all, or is a mapping from some of their labels.

    >>> list(resolve({"mine": torch.exp, "gpu": "inductor:cuda"}))
    ['eager', 'mine', 'gpu']
    """
    if isinstance(backends, str | os.PathLike | Backend) or callable(backends):
        backends = [backends]
    if isinstance(backends, Mapping):
        pairs = list(backends.items())
    elif isinstance(backends, Iterable) and not isinstance(backends, Tensor | np.ndarray):
        pairs = [(_label_of(given), given) for given in backends]
    else:
        raise AccuracyError(
            f"backends cannot be a {type(backends).__name__}; give names such as "
            "['eager', 'inductor'], or {label: name, callable or finished output}"
        )
    found = {"eager": Backend("eager", "eager")}
    for label, given in pairs:
        backend = _backend(label, given)
        earlier = found.setdefault(label, backend)
        if isinstance(given, Backend):
            found[label] = backend
        same = (earlier.name, earlier.device) == (backend.name, backend.device)
        if not same or earlier.given is not backend.given:
            taken = "plain eager, which always runs" if label == "eager" else "another backend"
            raise AccuracyError(
                f"the label {label!r} belongs to {taken}; pass {{label: backend}} with another one"
            )
    declared = numerics if isinstance(numerics, Mapping) else dict.fromkeys(found, numerics)
    for label, given in declared.items():
        if label not in found:
            raise AccuracyError(
                f"numerics names {label!r}, which is no backend here; they are {', '.join(found)}"
            )
        found[label] = replace(found[label], numerics=found[label].numerics | numerics_of(given))
    return found


def _label_of(given: Any) -> str:
    if isinstance(given, Backend):
        return given.label
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if callable(given):
        return getattr(given, "__name__", type(given).__name__).strip("<>")
    raise AccuracyError(
        f"a {type(given).__name__} is not a backend's name; pass a finished output as "
        "backends={'label': output}"
    )


def _backend(label: Any, given: Any) -> Backend:
    if not isinstance(label, str):
        raise AccuracyError(f"the backend label {label!r} is not a string; use one")
    if isinstance(given, Backend):
        return replace(given, label=label)
    if is_model_file(given):
        path = os.fspath(given)
        return Backend(label, path, torch.device("cpu"), recipe=recipe_of(path))
    if isinstance(given, os.PathLike) or (isinstance(given, str) and is_capture(given)):
        return Backend(label, given=Capture(os.fspath(given)))
    if not isinstance(given, str):
        numeric = Tensor | np.ndarray | np.generic | int | float | complex
        if not callable(given) and not any(
            isinstance(leaf, numeric) for leaf in tree_leaves(opened(given))
        ):
            raise AccuracyError(
                f"backend {label!r} is a {type(given).__name__} with no tensor in it; give a "
                "backend's name, a callable, or an output made of tensors or arrays"
            )
        return Backend(label, given=given)
    name, colon, place = given.partition(":")
    recipe = recipe_of(name)
    only = recipe.device
    try:
        device = torch.device(place) if colon else torch.device(only) if only else None
    except RuntimeError:
        raise AccuracyError(f"{place!r} in {given!r} is not a device; try '{name}:cuda'") from None
    if only and device and device.type != only:
        raise AccuracyError(f"{name} runs on {only} only; ask for {name!r}")
    return Backend(label, name, device, recipe=recipe)
