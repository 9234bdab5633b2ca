"""Custom operators for other processes. One lives in torch's dispatcher, which no pickle holds."""

from __future__ import annotations

import runpy
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class UserFile:
    """A user's file that has been run. If it defined operators, unpickling it runs it again."""

    path: str
    #: Held, since an operator lasts only as long as its definition.
    names: dict[str, Any]
    defines_operators: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_once, (self.path,)


_scripts: dict[str, UserFile] = {}


def run_script(path: str | Path) -> UserFile:
    """Run a file, which can import its neighbours."""
    from accuracy.internals import operator_names

    file, before = Path(path).resolve(), operator_names()
    sys.path.append(str(file.parent))
    names = runpy.run_path(str(file))
    script = _scripts[str(file)] = UserFile(str(file), names, operator_names() != before)
    return script


def scripts() -> list[UserFile]:
    return list(_scripts.values())


def _run_once(path: str) -> UserFile:
    return _scripts.get(path) or run_script(path)


def by_name(part: Any) -> tuple[Any, ...] | None:
    """How to pickle `part` if it is one of torch's operators, or a namespace like `torch.ops`."""
    if not type(part).__module__.startswith("torch."):
        return None
    if isinstance(part, ModuleType):
        return resolve_name, (part.__name__,)
    from accuracy.internals import OpOverload, OpOverloadPacket, defining_module, overload_of

    op = overload_of(part)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        return None
    home = defining_module(op)
    return _operator, (str(op), home if home in sys.modules and home != "__main__" else None)


def _operator(name: str, home: str | None) -> Any:
    if home:
        import_module(home)
    return resolve_name(f"torch:ops.{name}")
