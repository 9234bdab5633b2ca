"""One message, as it is put together from its phrases."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from accuracy.logs.dialects import DIALECTS
from accuracy.logs.dialects.base import Dialect, Fields, Phrase, Role
from accuracy.logs.lines import Line
from accuracy.logs.merging import FIGURES, agree

# How many lines may lie between two phrases of a message, and between a name and its message.
SPAN = 60
NEAR = 3
# How many lines of another process may lie inside a message.
INTERRUPTION = 8
_TEXT_FIELDS = ("op", "dtype", "evidence", "output", "form", "scalar", "test", "words")

OWNERS: dict[Phrase, Dialect] = {}
BY_KEYWORD: dict[str, list[Phrase]] = {}
for _dialect in DIALECTS:
    for _phrase in _dialect.phrases:
        if OWNERS.setdefault(_phrase, _dialect) is _dialect:
            BY_KEYWORD.setdefault(_phrase.keyword, []).append(_phrase)


@dataclass
class Ending:
    """A test's result, which comes after what the test printed."""

    passed: bool = False


@dataclass(eq=False)
class Message:
    dialect: Dialect
    label: str
    order: int
    first_line: int
    last_line: int
    #: Whether it stands where an exception's text would, and so counts even without figures.
    raised: bool
    context: Fields
    found: Fields = field(default_factory=dict)
    phrases: dict[Phrase, Fields] = field(default_factory=dict)
    indent: int = 0
    #: The verdict on the test that it was printed under.
    verdict: Ending | None = None
    #: The messages whose lines are mixed with its own, itself included.
    tangle: list[Message] = field(default_factory=list)

    @property
    def bare(self) -> bool:
        return not self.found.keys() & FIGURES

    @property
    def doubtful(self) -> bool:
        """Whether its lines are mixed with lines that say something else."""
        return any(not agree(self.found, other.found) for other in self.tangle)

    def certain(self) -> Fields:
        """Its most telling line, and the lines on which the messages mixed with it agree."""
        parts = self.phrases.values()
        best = next((part for name in FIGURES for part in parts if name in part), {})
        found = dict(best)
        for phrase, part in self.phrases.items():
            if all(other.phrases.get(phrase) == part for other in self.tangle):
                found |= part
        return found

    def is_past(self, phrase: Phrase) -> bool:
        """Whether it holds a phrase that is printed after this one."""
        order = self.dialect.phrases
        return phrase in order and any(p in self.phrases for p in order[order.index(phrase) + 1 :])


def continues(message: Message, phrase: Phrase, line: Line, values: Fields) -> bool:
    """Whether the phrase is a further part of this message."""
    dialect, gap = OWNERS[phrase], abs(line.number - message.last_line)
    if dialect.wraps:
        return gap <= NEAR + 1 and message.label in ("assert_close", "numpy")
    if message.dialect.wraps:
        return gap <= NEAR and phrase.role in (Role.OPENS, Role.STATES)
    if phrase.role is Role.OPENS or phrase in message.phrases:
        return False
    if any(name in message.found for name in phrase.pattern.groupindex if name != "output"):
        return False
    if values.get("output") != message.found.get("output"):
        return False
    # A message without its first line may have begun with a phrase that two dialects share.
    return phrase in message.dialect.phrases or message.phrases.keys() <= set(dialect.phrases)


def convert(name: str, text: str) -> object:
    if name in _TEXT_FIELDS:
        return text
    if name in ("mismatched", "total", "others"):
        return int(text)
    if name.endswith("_index"):
        return tuple(int(part) for part in re.findall(r"\d+", text))
    # One NaN object, so that records which hold it compare equal.
    return math.nan if math.isnan(value := float(text)) else value
