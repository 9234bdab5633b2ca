"""What a failure's traceback shows: where it was raised, and perhaps the two operands."""

from __future__ import annotations

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

Line = tuple[str, int]

# The module and function that raised, and its names for the actual and the expected value.
_ASSERTIONS = {
    ("torch.testing._comparison", "assert_close"): ("actual", "expected"),
    ("torch.testing._internal.common_utils", "assertEqual"): ("x", "y"),
    ("numpy.testing._private.utils", "assert_allclose"): ("actual", "desired"),
    ("numpy.testing._private.utils", "assert_array_compare"): ("x", "y"),
}
_MACHINERY = (
    "__main__",
    "_pytest",
    "xdist",
    "execnet",
    "pytest",
    "pluggy",
    "unittest",
    "contextlib",
    "accuracy",
    "torch",
    "numpy",
    "runpy",
)
#: Methods that change nothing, so an operand that is written with them can be had again.
_HARMLESS = {"float", "double", "half", "bfloat16", "to", "cpu", "detach", "numpy", "contiguous"}


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        caught = error.__context__ if isinstance(error.__context__, AssertionError) else None
        error = error.__cause__ or caught


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Of the error and those that it was raised from, the innermost last."""
    return [pair for x in _chain(error) for pair in traceback.walk_tb(x.__traceback__)]


def lines_of(error: BaseException) -> list[Line]:
    return [(x.f_code.co_filename, line) for x, line in frames_of(error) if is_users(x)]


def figures_of(error: BaseException) -> list[str]:
    """The first floats in its message, which show whether two runs failed alike."""
    return re.findall(r"\d+\.\d+(?:e[-+]\d+)?", str(error))[:2]


def statement_at(frame: FrameType, line: int) -> ast.stmt | None:
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        around = (x for x in ast.walk(tree) if isinstance(x, ast.stmt))
        return [None, *(x for x in around if x.lineno <= line <= (x.end_lineno or 0))][-1]
    return None


def may_be_numerical(error: BaseException) -> bool:
    """Whether it is a failed assertion with tensors about, which is worth a second run."""
    torch = sys.modules.get("torch")
    failed = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
    if torch is None or not failed or str(error).startswith(("Timeout", "DID NOT")):
        return False
    for frame, line in frames_of(error):
        text = linecache.getline(frame.f_code.co_filename, line)
        if is_users(frame) and re.search(r"close|equal|\babs\b", text, re.IGNORECASE):
            return True
        if any(issubclass(type(x), torch.Tensor) for x in frame.f_locals.values()):
            return True
    return "tensor(" in str(error)


def compared(error: BaseException) -> tuple[Any, Any] | None:
    """The arguments of the assertion that raised `error`, or that it was raised from."""
    frames = frames_of(error)
    for frame, _ in frames:
        names = _ASSERTIONS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        if names and set(names) <= set(frame.f_locals):
            return frame.f_locals[names[0]], frame.f_locals[names[1]]
    own = [pair for pair in frames if is_users(pair[0])]
    return _of_allclose(*own[-1]) if own else None


def _of_allclose(frame: FrameType, line: int) -> tuple[Any, Any] | None:
    statement = statement_at(frame, line)
    calls = [
        node
        for node in (ast.walk(statement) if statement else ())
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("allclose")
    ]
    if len(calls) != 1 or len(nodes := calls[0].args[:2]) != 2:
        return None
    inner = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Call))
    if not all(getattr(call.func, "attr", "") in _HARMLESS for call in inner):
        return None
    try:
        scope = frame.f_globals | dict(frame.f_locals)
        actual, expected = (eval(ast.unparse(node), scope) for node in nodes)
    except Exception:
        return None
    arrays = hasattr(actual, "shape") and hasattr(expected, "shape")
    return (actual, expected) if arrays else None
