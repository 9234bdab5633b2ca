"""Pickling work for another process, with the settings that it depends on."""

from __future__ import annotations

import io
import os
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cloudpickle

from accuracy.errors import AccuracyError, describe
from accuracy.studies.cluster.scripts import by_name, scripts

_NOT_THE_USERS = {"accuracy", "torch", "cloudpickle", *sys.stdlib_module_names}


def pack(value: Any, visit: Callable[[Any], object] = lambda part: None) -> bytes:
    """Pickle a value. Code that no import would find, such as a test module's, goes along.

    `visit` is shown each part of the value, but for plain data.
    """
    stream = io.BytesIO()
    seen = set(cloudpickle.list_registry_pickle_by_value())

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            visit(part)
            if isinstance(part, types.FunctionType | type) and part.__module__ not in seen:
                seen.add(part.__module__)
                module = sys.modules.get(part.__module__)
                if module and module.__name__ in sys.modules and not _importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            return by_name(part) or super().reducer_override(part)

    with ExitStack() as undo:
        try:
            Packer(stream).dump(value)
        except Exception as error:  # an object's own __reduce__ may raise anything
            raise AccuracyError(
                f"the work cannot be sent to a worker ({describe(error)}); open files, locks and "
                "compiled kernels inside the function that uses them"
            ) from error
    return stream.getvalue()


def source_files(value: Any) -> set[str]:
    """The files of the user's functions, classes and modules in a value, and of their scripts."""
    files = {script.path for script in scripts()}

    def note(part: Any) -> None:
        if isinstance(part, types.FunctionType):
            home, file = part.__globals__.get("__name__"), part.__code__.co_filename
        elif isinstance(part, type | types.ModuleType):
            home = part.__module__ if isinstance(part, type) else part.__name__
            file = getattr(sys.modules.get(home), "__file__", "")
        else:
            return
        if file and str(home).partition(".")[0] not in _NOT_THE_USERS:
            files.add(os.path.abspath(file))

    pack(value, note)
    return files


def _importable(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" or not str(file).endswith(".py"):
        return True  # cloudpickle knows what to do
    top = module.__name__.partition(".")[0]
    for finder in sys.meta_path:
        if spec := finder.find_spec(top, None):
            places = spec.submodule_search_locations or [spec.origin or ""]
            return spec.origin == "frozen" or any(map(Path(str(file)).is_relative_to, places))
    return False


class Inheriting:
    """A function that runs under the flags, limits and rules of the process that wrapped it."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        from accuracy.oracle.limits import current_limits
        from accuracy.oracle.rules.custom import registered_rules
        from accuracy.studies.environment import read_flags

        # These come first, so that their operators exist when the rest is unpickled.
        self.scripts = [script for script in scripts() if script.defines_operators]
        self.function = function
        self.flags, self.limits = read_flags(), asdict(current_limits())
        self.rules = {str(op): definition for op, definition in registered_rules().items()}
        self.applied = False

    def __call__(self, argument: Any) -> Any:
        from accuracy.oracle.limits import limits

        if not self.applied:
            self._apply()
        with limits(**self.limits):
            return self.function(argument)

    def _apply(self) -> None:
        import torch

        from accuracy.oracle.rules.custom import register_rule
        from accuracy.studies.environment import write_flags

        write_flags(self.flags)
        for name, definition in self.rules.items():
            op: Any = torch.ops
            for part in name.split("."):
                op = getattr(op, part, None)
            if op is not None:  # else this process lacks the operator, so the work cannot use it
                register_rule(op, definition)
        self.applied = True
