"""A dialect is the phrases of one tool's message, with groups named after Failure's fields."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Fields = dict[str, Any]

# Every repeat is bounded, which keeps matching linear. A number cut short by "..." is none.
NUMBER = r"[-+]?(?>\d{1,60}(?:\.\d{0,60})?(?:[eE][-+]?\d{1,4})?|(?i:nan|inf))(?!\w|\.\.)"
_PLACEHOLDERS = {"": NUMBER, "int": r"\d{1,18}+(?!\.\.)", "index": r"[\d, ]{0,200}"}


class Role(enum.Enum):
    #: Always starts a message.
    OPENS = enum.auto()
    #: Continues a message, or stands for one whose first line is missing.
    STATES = enum.auto()
    #: Means something only inside a message.
    ADDS = enum.auto()
    #: Like ADDS, and each repeat is another failure under the same tolerance.
    LISTS = enum.auto()


@dataclass(frozen=True, eq=False)
class Phrase:
    """A piece of a message. Only lines that hold `keyword` are searched for it."""

    role: Role
    keyword: str
    pattern: re.Pattern[str]


def phrase(role: Role, keyword: str, template: str) -> Phrase:
    """A phrase from a regular expression in which `{field}` stands for a float, `{field:int}`
    for an integer and a space for any short run of spaces.

    Keywords are shared where they can be: each distinct one costs a pass over the log.
    """
    pattern = re.sub(
        r"\{([a-z_]+):?([a-z]*)\}",
        lambda found: f"(?P<{found[1]}>{_PLACEHOLDERS[found[2]]})",
        template.replace(" ", r"\s{1,80}"),
    )
    return Phrase(role, keyword, re.compile(pattern, re.ASCII))


@dataclass(frozen=True, eq=False)
class Dialect:
    """One tool's way of reporting a mismatch."""

    name: str
    phrases: tuple[Phrase, ...]
    #: Turns the captured groups into Failure's fields, or None if they show no numerical failure.
    finish: Callable[[Fields], Fields | None] = dict
    #: Whether the message comes just before or after another dialect's figures.
    wraps: bool = False
    #: Whether passing tests print it too, so that an assertion about the same test overrules it.
    tentative: bool = False
    #: The source of an assertion whose message may be any `words` of the test's own.
    source: re.Pattern[str] | None = None
