"""Python source for values and functions, for a script that runs without this package."""

from __future__ import annotations

import ast
import base64
import builtins
import inspect
import linecache
import math
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from accuracy.internals import OpOverload
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.recording.state import names_in

#: How the script makes a tensor. `memory` holds the bytes of the elements in hexadecimal.
TENSOR = """def tensor(memory, dtype, shape, strides, offset=0, device="cpu"):
    data = torch.tensor(list(bytes.fromhex(memory)), dtype=torch.uint8, device=device)
    return data.view(dtype).as_strided(shape, strides, offset)"""

_NAMESPACES = ("torch", "torch.nn.functional", "torch.special", "torch.linalg", "torch.fft")


class NoSource(Exception):
    """The value cannot be written as source."""


class Sourced(ABC):
    """A value that knows its own source."""

    @abstractmethod
    def source(self, writer: Writer) -> str:
        """An expression for it. What that needs goes into the writer's blocks."""

    def pickled(self, writer: Writer) -> str:
        """The same where that raises `NoSource`, with as little as possible in the pickle."""
        return writer.pickled(self)


def tensor_source(x: Tensor, device: torch.device | None = None) -> str:
    """A tensor with the same bits and strides, and the same memory between its elements."""
    if x.layout != torch.strided or x.is_quantized:
        raise NoSource
    device, suffix = device or x.device, ".requires_grad_()" * x.requires_grad
    x = x.detach()
    if not x.numel():
        return f"torch.empty({tuple(x.shape)}, dtype={x.dtype}, device={str(device)!r})"
    if x.is_conj():
        return f"{tensor_source(x.conj(), device)}.conj(){suffix}"
    x = x.resolve_neg()
    # An offset may be what the failure needs, and a kernel that ignores it reads what lies before.
    offset = min(int(x.storage_offset()), max(x.numel(), 16))
    span = offset + 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    memory = x.as_strided((span,), (1,), int(x.storage_offset()) - offset).cpu().contiguous()
    lines = textwrap.wrap(memory.view(torch.uint8).numpy().tobytes().hex(), 88)
    digits = repr(lines[0]) if len(lines) == 1 else "".join(f"\n    {line!r}" for line in lines)
    where = f", device={str(device)!r}" if device.type != "cpu" else ""
    return f"tensor({digits}, {x.dtype}, {tuple(x.shape)}, {x.stride()}, {offset}{where}){suffix}"


class Writer:
    """Collects the imports and definitions that the expressions which it returns need."""

    def __init__(self, reserved: set[str], device: torch.device | None = None) -> None:
        self.device = device
        self.imports = {"import torch"}
        self.blocks: list[str] = []
        self.names: dict[str, Any] = dict.fromkeys(reserved, self) | {"torch": torch}
        #: By id, the names of tensors that must be one object wherever they are used.
        self.shared: dict[int, str] = {}

    def value(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self.shared.get(id(value)) or tensor_source(value, self.device)
        if isinstance(value, Sourced):
            return value.source(self)
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, complex):
            return f"complex({self.value(value.real)}, {self.value(value.imag)})"
        if isinstance(value, torch.device):
            return f"torch.device({str(self.device or value)!r})"
        plain = int | str | bytes | torch.dtype | torch.layout | torch.memory_format | slice | range
        if value is None or value is ... or isinstance(value, plain):
            return repr(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if type(value) in (tuple, torch.Size):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.value(k)}: {self.value(v)}' for k, v in value.items())}}}"
        if isinstance(value, OpOverload):
            return f"torch.ops.{value}"
        if inspect.ismethod(value) and isinstance(value.__self__, FunctionMeta):
            return f"{self.value(value.__self__)}.{value.__name__}"
        define = self._autograd_class if isinstance(value, FunctionMeta) else self._function
        return self._imported(value) or define(value)

    def callable(
        self, name: str, fn: Callable[..., Any], program: Callable[[], Program | None]
    ) -> None:
        """Define `name`: by source if there is any, else by its recorded steps, else pickled."""
        for write in (lambda: self.value(fn), lambda: self._program(name, program())):
            state = set(self.imports), list(self.blocks), dict(self.names), dict(self.shared)
            try:
                self.blocks.append(f"{name} = {write()}")
                return
            except NoSource:
                self.imports, self.blocks, self.names, self.shared = state
        source = fn.pickled(self) if isinstance(fn, Sourced) else self.pickled(fn)
        self.blocks.append(f"{name} = {source}")

    def pickled(self, value: Any) -> str:
        try:
            text = base64.b64encode(cloudpickle.dumps(value)).decode()
        except Exception as error:  # an object's own __reduce__ may raise anything
            raise NoSource from error
        self.imports |= {"import base64", "import pickle"}
        lines = "".join(f"\n    {line!r}" for line in textwrap.wrap(text, 88))
        return f"pickle.loads(base64.b64decode(  # needs cloudpickle and the same Python{lines}\n))"

    def _imported(self, value: Any) -> str | None:
        """The name of something that an installed library holds."""
        if isinstance(value, ModuleType):
            self.imports.add(f"import {value.__name__}")
            return value.__name__
        name = str(getattr(value, "__name__", ""))
        short = name.removeprefix("special_").removeprefix("linalg_").removeprefix("fft_")
        for home in (*_NAMESPACES, getattr(value, "__module__", None) or ""):
            module = sys.modules.get(home)
            file = getattr(module, "__file__", None) or ""
            installed = home.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
            for attribute in (name, short, short.replace("_", "")):
                if (installed or home in _NAMESPACES) and vars(module or sys).get(
                    attribute
                ) is value:
                    self.imports.add("import torch" if home in _NAMESPACES else f"import {home}")
                    return f"{home}.{attribute}"
        return f"torch.Tensor.{name}" if getattr(Tensor, name, self) is value else None

    def _function(self, fn: Any) -> str:
        if not isinstance(fn, FunctionType):
            raise NoSource
        node = _node_of(fn.__code__)
        cells = (cell.cell_contents for cell in fn.__closure__ or ())
        scope = fn.__globals__ | dict(zip(fn.__code__.co_freevars, cells, strict=True))
        # Defaults were evaluated long ago, and annotations would need imports of their own.
        node.args.defaults = [_parse(self.value(x)) for x in fn.__defaults__ or ()]
        keywords = fn.__kwdefaults__ or {}
        node.args.kw_defaults = [
            _parse(self.value(keywords[x.arg])) if x.arg in keywords else None
            for x in node.args.kwonlyargs
        ]
        for part in ast.walk(node):
            if isinstance(part, ast.Nonlocal):
                raise NoSource
            if isinstance(part, ast.arg):
                part.annotation = None
            elif isinstance(part, ast.FunctionDef):
                part.returns = None
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node.name = fn.__name__ if self.names.get(fn.__name__, fn) is fn else f"{fn.__name__}_"
            self._claim(node.name, fn)
        used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        for name in sorted(used & _outer_names(fn.__code__)):
            if name in scope:
                self._bind(name, scope[name])
            elif not hasattr(builtins, name):
                raise NoSource
        if isinstance(node, ast.Lambda):
            return ast.unparse(node)
        self.blocks.append(ast.unparse(node))
        return node.name

    def _autograd_class(self, kind: Any) -> str:
        self._claim(name := kind.__name__, kind)
        lines = [f"class {name}({self.value(kind.__base__)}):"]
        for key, member in vars(kind).items():
            if isinstance(member, staticmethod):
                lines.append(f"{key} = staticmethod({self.value(member.__func__)})")
            elif not key.startswith("_"):
                lines.append(f"{key} = {self.value(member)}")
        self.blocks.append("\n    ".join(lines))
        return name

    def _claim(self, name: str, value: Any) -> None:
        if self.names.setdefault(name, value) is not value:
            raise NoSource  # two things of one name

    def _bind(self, name: str, value: Any) -> None:
        if self.names.get(name, self) is value:
            return
        self._claim(name, value)
        if (source := self.value(value)) != name:
            self.blocks.append(f"{name} = {source}")

    def _program(self, name: str, program: Program | None) -> str:
        """A function that makes the recorded operator calls, and returns a flat list."""
        if program is None or any("uninitialised" not in x for x in program.undefined.values()):
            raise NoSource
        names = {ref: f"x{place}" for place, ref in enumerate(program.inputs)}
        lines = [f"def {name}_steps(*args, **kwargs):"]
        lines += [f"[{', '.join(names.values())}] = flatten((args, kwargs))"]
        for ref, leaf in program.leaves.items():
            if ref not in names:
                names[ref] = f"{name}_constant{len(names)}"
                self.blocks.append(f"{names[ref]} = {self.value(leaf.detach())}")

        def argument(x: Any) -> str:
            if isinstance(x, list | tuple):
                return f"[{', '.join(map(argument, x))}]"
            return names[x] if isinstance(x, Ref) else self.value(x)

        for step in program.steps:
            keywords = (f"{key}={argument(x)}" for key, x in step.kwargs.items())
            call = f"{self.value(step.op)}({', '.join((*map(argument, step.args), *keywords))})"
            names |= {ref: f"x{len(names) + i}" for i, ref in enumerate(step.outputs)}
            lines += [f"[{', '.join(names[ref] for ref in step.outputs)}] = flatten({call})"]
        lines += [f"return {argument(program.outputs)}"]
        self.blocks.append("\n    ".join(lines))
        return f"{name}_steps"


def _parse(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _outer_names(code: CodeType) -> set[str]:
    """The names that a function may look up outside itself."""
    return ({*names_in(code)} - {*code.co_varnames, *code.co_cellvars}) | set(code.co_freevars)


def _node_of(code: CodeType) -> ast.FunctionDef | ast.Lambda:
    """The innermost function whose body holds every instruction of `code`."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError) as error:
        raise NoSource from error
    spans = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            found += [node] if first == code.co_firstlineno else []
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            inside = all(start <= (s[0], s[2]) and (s[1], s[3]) <= end for s in spans)
            found += [node] if spans and inside and node.lineno == code.co_firstlineno else []  # type: ignore[list-item]
    if not found or code.co_flags & inspect.CO_GENERATOR:
        raise NoSource
    return found[-1]
