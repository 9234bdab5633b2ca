"""Parameter values as people type them, read as the type of the notebook's own default.

PyYAML builds the lists and mappings, and leaves every scalar as text. Its own guesses would make
`1e-3` a string, `no` a boolean, `010` eight and the version `1.10` a number.
"""

from __future__ import annotations

from configparser import ConfigParser
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from accuracy.errors import AccuracyError

_WORDS = {"true": True, "false": False} | dict.fromkeys(("null", "none", "~", ""))
_MOST_BYTES = 2**20
# Aliases can make a short file expand without end.
_MOST_VALUES = 100_000


class _Quoted(str):
    """Text that was written in quotes, and so is no number unless the default is one."""


class _TextLoader(yaml.SafeLoader):
    """It knows no type but text, and no guess but the merge key `<<`."""

    yaml_constructors: ClassVar = {}
    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012

    def construct_scalar(self, node: Any) -> str:
        return _Quoted(node.value) if node.style else node.value

    def construct_document(self, node: Any) -> Any:
        nodes = [node]
        for each in nodes:
            if len(nodes) > _MOST_VALUES:
                raise AccuracyError(f"the YAML expands to over {_MOST_VALUES:,} values; use fewer")
            if isinstance(each, yaml.SequenceNode):
                nodes += each.value
            elif isinstance(each, yaml.MappingNode):
                nodes += chain(*each.value)
                first: dict[str, Any] = {}
                for key, _ in each.value:
                    key.style = None  # a key is plain text, with or without quotes
                    # PyYAML would let the last of two equal keys win.
                    if key.id == "scalar" and first.setdefault(key.value, key) is not key:
                        line = key.start_mark.line + 1
                        raise AccuracyError(f"{key.value} is given again on line {line}; keep one")
        return super().construct_document(node)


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
    if isinstance(value, _Quoted):
        return str(value)
    if (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    for number in (int, float):
        with suppress(ValueError):
            return number(word.replace(".inf", "inf").replace(".nan", "nan"))
    return value


def _parse(source: bytes | str, where: str) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        place = f" on line {mark.line + 1}" if mark else ""
        raise AccuracyError(
            f"{where} is not valid YAML{place}: {problem}; write UTF-8 with plain spaces, not tabs "
            "or no-break spaces, and no Markdown fence"
        ) from error
