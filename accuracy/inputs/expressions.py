"""Functions that are typed as text: on the command line, in the explorer, as a parameter.

The text is the user's own Python and runs as such. Never pass text from a log or a stored result.
"""

from __future__ import annotations

import ast
import builtins
import difflib
import math
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from accuracy.errors import AccuracyError, describe

_VARIABLES = ("x", "y", "z")
_REFERENCE = re.compile(r"(?P<home>[\w.]+|.+\.py):(?P<name>[A-Za-z_][\w.]*)")


def parse_function(text: str, own: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """The function that `text` names or spells out.

    It is a name in torch (`gelu`, `torch.special.ndtr`), an expression in x, y and z, a lambda,
    or a reference such as `package.module:name` or `kernels.py:name`. `own` holds more names,
    such as a notebook's. Only a function that was defined there hides one of torch's.

    >>> parse_function("1 + exp(x)")(torch.zeros(1))
    tensor([2.])
    """
    text = text.strip()
    if reference := _REFERENCE.fullmatch(text):
        return _callable(_load(reference["home"], reference["name"]), text)
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise AccuracyError(
            f"{text!r} is not a function; write a name such as gelu, an expression such as "
            "(1 - cos(x)) / x**2, or file.py:name"
        ) from error
    free, names = _free_names(tree), dict(_namespace())
    for name in free.intersection(own := own or {}):
        if name not in names or getattr(own[name], "__module__", "") == "__main__":
            names[name] = own[name]
    if not any(isinstance(x, ast.Call) and ast.unparse(x.func) == "t" for x in ast.walk(tree)):
        names = {name: x for name, x in names.items() if x is not torch.t}  # it means a variable
    for name in sorted(free - {*_VARIABLES, *names, *vars(builtins)}):
        close = difflib.get_close_matches(name, _namespace(), n=3) if len(name) > 1 else []
        if not close:
            raise AccuracyError(f"{name!r} is not known here; the variables are x, y and z")
        raise AccuracyError(f"{name!r} is not a torch function; did you mean {' or '.join(close)}?")
    variables = [name for name in _VARIABLES if name in free]
    source = f"lambda {', '.join(variables)}: ({text}\n)" if variables else text
    try:
        found = eval(compile(source, "<expression>", "eval"), names)
    except (Exception, SystemExit) as error:
        raise AccuracyError(f"cannot evaluate {text!r}: {describe(error)}") from error
    if variables or isinstance(tree, ast.Lambda):
        found.__name__ = found.__qualname__ = text
    return _callable(found, text)


def _free_names(tree: ast.expr) -> set[str]:
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - bound


@cache
def _namespace() -> dict[str, Any]:
    """torch's functions by their bare names. F comes last: torch's `layer_norm` is raw ATen."""
    names: dict[str, Any] = {}
    for module in (torch.linalg, torch.special, torch, F):
        for name, value in vars(module).items():
            is_function = callable(value) and not isinstance(value, type)
            if name[0] != "_" and (is_function or isinstance(value, torch.dtype)):
                names[name] = value
    # F's versions of these only forward to the tensor's method.
    names |= {"tanh": torch.tanh, "sigmoid": torch.sigmoid}
    constants = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
    for name in ("float", "int", "bool", "range"):  # Python's own
        names.pop(name, None)
    return names | constants | {"ln": torch.log, "torch": torch, "F": F, "math": math}


def _load(home: str, name: str) -> Any:
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise AccuracyError(f"there is no file {home}; give its path from {Path.cwd()}")
    # As `python file.py` and `python -m module` do, so that its neighbours can be imported.
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _run_file(Path(home).resolve()) if is_file else import_module(home)
        return reduce(getattr, name.split("."), module)
    except (Exception, SystemExit) as error:
        raise AccuracyError(f"cannot load {name} from {home}: {describe(error)}") from error
    finally:
        sys.path.remove(folder)


def _run_file(path: Path) -> ModuleType:
    # Dataclasses and torch.compile look a function's module up by name, so it must be registered,
    # under a name that cannot hide an installed package.
    name = f"_accuracy_file_{path.stem}".replace(".", "_")
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _callable(found: Any, text: str) -> Callable[..., Any]:
    if not callable(found):
        raise AccuracyError(f"{text!r} is not a function; write it in terms of x")
    return found
