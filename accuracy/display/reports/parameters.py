"""Parameter values as people type them, read as the type of the notebook's own default.

PyYAML builds the lists and mappings, and leaves every scalar as text. Its own guesses would make
`1e-3` a string, `no` a boolean, `010` eight and the version `1.10` a number.
"""

from __future__ import annotations

import json
from configparser import ConfigParser
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import yaml

from accuracy.errors import AccuracyError

_WORDS = {"true": True, "false": False} | dict.fromkeys(("null", "none", "~", ""))
_MOST_BYTES = 2**20
# Aliases can make a short file expand without end.
_MOST_TOKENS = 10**6


class _Quoted(str):
    """Text that was written in quotes, and so is no number unless the default is one."""


class _TextLoader(yaml.SafeLoader):
    """Of YAML's guesses it keeps only the merge key, `<<`."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would let the last of two equal keys win."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise AccuracyError(f"the YAML gives {key.value} again on line {line}; keep one")
            seen.add(str(key.value))
        return node


_TextLoader.add_constructor(
    _TextLoader.DEFAULT_SCALAR_TAG, lambda _, node: (_Quoted if node.style else str)(node.value)
)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping, with every scalar left as text."""
    if not path.is_file():
        raise AccuracyError(f"there is no file {path}; give a YAML file of parameters")
    if path.stat().st_size > _MOST_BYTES:
        raise AccuracyError(f"{path} is over 1 MiB; pass large data as the path of a file")
    found = _parse(path.read_bytes(), str(path))
    if not found:
        raise AccuracyError(f"{path} sets nothing; write lines name: value in it, or leave it out")
    if not isinstance(found, dict):
        raise AccuracyError(f"{path} must hold lines of the form name: value")
    return found


def split_items(text: str) -> list[str]:
    """The items of "a, b" or "[a, b]". Commas within brackets belong to their item.

    >>> split_items("exp, clamp(x, 0, 1)")
    ['exp', 'clamp(x, 0, 1)']
    """
    text = text.strip()
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if len(items) == 1 and text[:1] + text[-1:] == "[]":
        return split_items(text[1:-1] + ",")  # The comma keeps an inner list one item.
    return [_unquote(item.strip()) for item in items if item.strip()]


def convert(value: Any, default: Any, name: str) -> Any:
    """`value`, which is text or a list or mapping of text, as the type of `default`.

    >>> convert("1e-3", 0.5, "atol"), convert("8", ["gelu"], "names")
    (0.001, ['8'])
    """
    if isinstance(default, list | tuple):
        items = split_items(value) if isinstance(value, str) else value
        if not isinstance(items, list):
            raise AccuracyError(f"parameter {name} takes a list, not {value!r}")
        alike = len({type(item) for item in default}) == 1
        return [convert(item, default[0] if alike else None, name) for item in items]
    if not isinstance(default, str | int | float):
        nested = isinstance(value, str) and value.lstrip()[:1] in ("[", "{")
        return _guess(_parse(value, name) if nested and type(value) is str else value)
    if not isinstance(value, str):
        raise AccuracyError(f"parameter {name} takes one value; to try several, use a grid")
    if isinstance(default, str):
        return str(value)
    if isinstance(default, bool):
        if (truth := ConfigParser.BOOLEAN_STATES.get(value.strip().lower())) is None:
            raise AccuracyError(f"parameter {name} takes true or false, not {value!r}")
        return truth
    number = _guess(str(value))
    if isinstance(number, str | bool):
        raise AccuracyError(f"parameter {name} takes a number such as {default}, not {value!r}")
    is_whole = isinstance(number, float) and number.is_integer()
    return type(default)(number) if is_whole or isinstance(number, int) else number


def _unquote(item: str) -> str:
    quoted = len(item) > 1 and item[0] == item[-1] and item[0] in "'\""
    return _Quoted(item[1:-1]) if quoted else item


def _guess(value: Any) -> Any:
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if type(value) is not str:  # it was quoted, or has a tag
        return str(value) if isinstance(value, _Quoted) else value
    if (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    for number in (int, float):
        with suppress(ValueError):
            return number(word.replace(".inf", "inf").replace(".nan", "nan"))
    return value


def _parse(source: bytes | str, where: str) -> Any:
    try:
        found = yaml.load(source, _TextLoader)
        if any(islice(json.JSONEncoder().iterencode(found), _MOST_TOKENS, None)):
            raise AccuracyError(f"{where} expands to too many values; use fewer aliases")
        return found
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, LookupError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        place = f" on line {mark.line + 1}" if mark else ""
        raise AccuracyError(
            f"{where} is not valid YAML{place}: {problem}; write UTF-8 with plain spaces, not tabs "
            "or no-break spaces, and no Markdown fence"
        ) from error
