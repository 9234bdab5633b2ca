"""OpInfo's description of a sample, parsed as literals and never evaluated."""

from __future__ import annotations

import ast
import re
import warnings
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"""\s*+(?:
      Tensor\[size=\((?P<shape>[\d,\ ]*+)\)(?P<details>[^\]]*+)\]
    | (?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    | (?P<complex>\([-+\d.einfa]{1,60}j\))
    | (?P<opens>TensorList\[|SampleInput\(|[(\[{]) | (?P<closes>[)\]}]) | (?P<mark>[,=:])
    | (?P<atom><[^>]*+>|[-+\w.]++(?:\([^()]*+\))?)
    | (?P<other>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"None": None, "True": True, "False": False}


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of which only the form is known."""

    shape: tuple[int, ...]
    dtype: str | None
    contiguous: bool


@dataclass(frozen=True)
class Name:
    """Whatever is no literal, as it was written: `torch.float32`, `slice(0, 2, None)`."""

    text: str


class LoggedCall(NamedTuple):
    """A sample's arguments, with tuples for all sequences."""

    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]

    def same_as(self, other: LoggedCall) -> bool:
        """Equality in which NaN is NaN, and 1, 1.0 and True differ."""
        first, second = ((c.inputs, sorted(c.kwargs.items())) for c in (self, other))
        return repr(first) == repr(second)


def parse_sample(text: str) -> LoggedCall | None:
    """The arguments in a `SampleInput(...)` line, or None if it is cut off or garbled.

    >>> parse_sample("SampleInput(input=2.5, args=('fro'), kwargs={'dim': '(0,1)'})")
    LoggedCall(inputs=(2.5, 'fro'), kwargs={'dim': (0, 1)})
    """
    try:
        head, cut, _ = text.partition(", broadcasts_input=")
        sample = _parse(f"{head})" if cut else head, 0)
        inputs, kwargs = (sample["input"], *sample["args"]), sample["kwargs"]
    except (ValueError, SyntaxError, LookupError, TypeError):
        return None
    return LoggedCall(inputs, kwargs) if isinstance(kwargs, dict) else None


def _parse(text: str, depth: int) -> Any:
    tokens = deque(_TOKEN.finditer(text.strip()))
    value = _value(tokens, depth)
    if tokens:
        raise ValueError("text follows the value")
    return value


def _value(tokens: deque[re.Match[str]], depth: int) -> Any:
    token = tokens.popleft()
    if token["opens"] and depth < _MAX_DEPTH:
        return _collection(token["opens"], tokens, depth + 1)
    if token["shape"] is not None:
        dtype = re.search(r"dtype=torch\.(\w+)", token["details"])
        shape = tuple(map(int, re.findall(r"\d+", token["shape"])))
        return TensorSpec(shape, dtype and dtype[1], "contiguous=False" not in token["details"])
    if token["string"]:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape warns.
            return ast.literal_eval(token["string"])
    if atom := token["atom"] or token["complex"]:
        return _atom(atom)
    raise ValueError("no value starts here")


def _collection(opening: str, tokens: deque[re.Match[str]], depth: int) -> Any:
    items, named = [], {}
    while not tokens[0]["closes"]:
        item = _value(tokens, depth)
        if tokens[0]["mark"] in ("=", ":"):
            tokens.popleft()
            value = _value(tokens, depth)
            # A dictionary's values are described first, and those descriptions are quoted.
            quoted = opening == "{" and isinstance(value, str)
            key = item.text if isinstance(item, Name) else str(item)
            named[key] = _parse(value, depth) if quoted else value
        else:
            items.append(item)
        if tokens[0]["mark"] == ",":
            tokens.popleft()
    tokens.popleft()
    return named if opening in ("{", "SampleInput(") else tuple(items)


def _atom(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for kind in (int, float, complex) if text != "j" else ():
        try:
            return kind(text)
        except ValueError:
            continue
    return Name(text)
