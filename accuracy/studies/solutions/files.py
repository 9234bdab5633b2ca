"""KernelBench's two files: a problem with its `Model`, and a solution with its `ModelNew`."""

from __future__ import annotations

import ast
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import util
from operator import setitem
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.program import tensors_of
from accuracy.oracle.room import NoRoom, require_room

#: The inputs, their copies for each side, and the results.
_COPIES = 6


def parsed(file: Path) -> ast.Module:
    """A file's syntax, for which none of it runs."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise AccuracyError(f"cannot read {file}: {error.strerror}; check its path") from error
    if b"\0" in data:
        raise AccuracyError(f"{file} is binary or UTF-16; give Python source, saved as UTF-8")
    try:
        return ast.parse(util.decode_source(data), str(file))
    except UnicodeError as error:
        raise AccuracyError(f"{file} is not UTF-8 ({error}); save it as that") from error
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f" on line {number}" if (number := getattr(error, "lineno", None)) else ""
        fence = ", without Markdown's ``` lines" * (b"```" in data)
        raise AccuracyError(
            f"{file} is not Python ({getattr(error, 'msg', None) or describe(error)}{line}); "
            f"give the code alone{fence}"
        ) from error


def mentions_a_solution(file: Path) -> bool:
    """Whatever its encoding, and even if it is no valid Python."""
    with suppress(OSError):
        return b"ModelNew" in file.read_bytes().replace(b"\0", b"")
    return True  # so that it gets a row, which says that it cannot be read


def require_solution(file: Path) -> None:
    parsed(file)
    if not mentions_a_solution(file):
        raise AccuracyError(
            f"{file} defines no ModelNew; give the problem first, and then its solution"
        )


def constants(tree: ast.Module) -> Iterator[tuple[str, ast.expr, Callable[[ast.expr], None]]]:
    """Each name that the top level assigns, its value, and how to put another in its place."""

    def within(target: ast.expr, value: ast.expr, put: Callable[[ast.expr], None]) -> Any:
        if isinstance(target, ast.Name):
            yield target.id, value, put
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for k, pair in enumerate(zip(target.elts, value.elts, strict=False)):
                yield from within(*pair, partial(setitem, value.elts, k))

    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from within(target, node.value, partial(setattr, node, "value"))


def _run(file: Path, tree: ast.Module, name: str) -> ModuleType:
    # Triton reads a kernel's source through its module, which must therefore be registered.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module


@dataclass(frozen=True)
class Building:
    """How both models are built, so that they start with the same weights."""

    seed: int = 0
    device: str = "cpu"
    #: What floats are converted to. None leaves them as they are.
    dtype: torch.dtype | None = None
    grad: bool = False
    #: KernelBench leaves the models in training mode, where dropout has no true value.
    is_eval: bool = False

    def reseed(self) -> None:
        torch.manual_seed(self.seed)
        random.seed(self.seed)
        np.random.seed(self.seed)

    def placed(self, values: Any) -> Any:
        def place(x: Tensor) -> Tensor:
            return x.detach().to(self.device, self.dtype if x.is_floating_point() else None)

        return internals.tree_map_only(Tensor, place, values)

    def model(self, made_by: Callable[..., Any], arguments: list[Any]) -> nn.Module:
        self.reseed()
        with torch.no_grad():
            model = made_by(*arguments)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it is a {type(model).__name__}, where an nn.Module is needed")
        model.to(self.device, self.dtype)
        if self.is_eval:
            model.eval()
        return model if self.grad else model.requires_grad_(False)


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    inputs: list[Any]
    #: Of `Model`, and so of `ModelNew`.
    arguments: list[Any]


@contextmanager
def loaded_problem(file: Path, building: Building, values: Mapping[str, Any]) -> Iterator[Problem]:
    """`values` replace those of the file's constants, before any other is derived from them."""
    tree = parsed(file)
    for name, old, put in list(constants(tree)):
        if name in values:
            put(ast.copy_location(ast.parse(repr(values[name]), mode="eval").body, old))

    @contextmanager
    def step(what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise AccuracyError(f"{file}: {what} failed with {describe(error)}") from error

    def listed(name: str) -> list[Any]:
        building.reseed()
        with step(f"{name}()"):
            found = getattr(module, name)()
            if not isinstance(found, list | tuple):
                raise TypeError(f"it returns a {type(found).__name__}, where a list is needed")
            return building.placed(list(found))

    with _beside(file):
        with step("running it"):
            module = _run(file, tree, "_accuracy_problem")
        needed = "Model", "get_inputs", "get_init_inputs"
        if missing := [name for name in needed if not callable(getattr(module, name, None))]:
            raise AccuracyError(
                f"{file} defines no {missing[0]}; a problem has Model, get_inputs() and "
                "get_init_inputs(), and comes before its solution"
            )
        _require_room(file, module, building)
        arguments = listed("get_init_inputs")
        with step("building Model"):
            model = building.model(module.Model, listed("get_init_inputs"))
        yield Problem(model, listed("get_inputs"), arguments)


@contextmanager
def _beside(file: Path) -> Iterator[None]:
    """The file's neighbours can be imported, and are forgotten again: others have those names."""
    folder, before = file.resolve().parent, set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            home = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(home, str) and Path(home).parent == folder:
                del sys.modules[name]


def _require_room(file: Path, module: ModuleType, building: Building) -> None:
    """Many of KernelBench's inputs take gigabytes, so their size is learnt before they exist."""
    try:
        with torch.device("meta"):
            size = sum(x.nbytes for x in tensors_of(module.get_inputs()))
    except (Exception, SystemExit):  # it needs real values, or will fail again with them
        return
    try:
        require_room(_COPIES * size, torch.device(building.device), f"checking {file}")
    except NoRoom as error:
        sizes = [f"{k} = {x}" for k, x in vars(module).items() if type(x) is int and x > 1]
        advice = f". --set NAME=VALUE changes its sizes: {', '.join(sizes)}" * bool(sizes)
        raise NoRoom(f"{error}{advice}") from None


@dataclass(frozen=True)
class Solution:
    """Calling it runs the solution's code, which is for a child process to do."""

    file: Path
    arguments: list[Any]
    building: Building
    #: For its extensions. Solutions give theirs the same names, and would load each other's.
    build_folder: str

    def __call__(self) -> nn.Module:
        os.environ["TORCH_EXTENSIONS_DIR"] = self.build_folder
        sys.path.insert(0, str(self.file.parent))
        module = _run(self.file, parsed(self.file), "_accuracy_solution")
        return self.building.model(module.ModelNew, self.arguments)

    def source(self, value: Callable[[Any], str]) -> str:
        """The same in a script, as the definition of `kernel`. `value` writes a value as source."""
        how = self.building
        return "\n".join(
            [
                "import random, runpy, sys",
                "import numpy",
                "",
                f"sys.path.insert(0, {str(self.file.parent)!r})",
                f'ModelNew = runpy.run_path({str(self.file)!r})["ModelNew"]',
                "for seed in (torch.manual_seed, random.seed, numpy.random.seed):",
                f"    seed({how.seed})",
                "with torch.no_grad():",
                f"    kernel = ModelNew(*{value(self.arguments)}).to({how.device!r}, {how.dtype})",
                *["kernel.eval()"] * how.is_eval,
                *["kernel.requires_grad_(False)"] * (not how.grad),
            ]
        )
