"""The lines worth reading, without what CI systems, terminals and Markdown put round them."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from accuracy.errors import AccuracyError
from accuracy.logs.numbering import Numbering
from accuracy.tables import CONTROLS

MAX_LINE = 128 * 2**20
_BLOCK = 2**17
# No phrase is longer than this.
_REACH = 2000

_ESCAPES = re.compile(
    r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\(B|[\]_][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))"
)
# Colour codes whose escape character was lost or written out on the way.
_SPELT_COLOURS = re.compile(
    r"(?:␛|\ufffd|\^\[|#x1B|\\x1b|\\u001b|\\033)\[[0-9;]{0,40}[mK]|\[\d\d?(?:;\d{1,3}){0,6}m"
)
_ENTITY = re.compile(r"&(?:[a-z]{2,4}|#x?[0-9A-Fa-f]{1,6});")
_MARKUP = re.compile(r"\*\*|`|\\(?=[][|*])|</?(?:code|pre|b|details|summary)>")
_LINE_BREAK = re.compile(r"<br ?/?>")
_PREFIX = re.compile(
    r"""
      (?:[^\t]{0,200}\t){0,2} \[? \d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d [.,\d]{0,12}
        (?:Z|[+-]\d\d:?\d\d)? \]? :? \ ?                            # GitHub, gh, Jenkins
        (?:\d\d[OE][\ +])?                                          # GitLab
    | (?: [A-Z][a-z]{2}\ [\ \d]\d | \d\d?/\d\d?/\d{4} ) \ \d\d?:\d\d:\d\d (?:\ [AP]M)? (?:\ |$)
    | \[ \ {0,6} \d{1,6}s \] \ ? | \ {0,3} \d{1,6}s (?:\ |$)        # distributions' builders
    | [a-z][\w.+]{0,40} - [\w.+-]{1,60} > (?:\ |$)                  # Nix
    | _bk;t=\d{13}                                                  # Buildkite
    | [IWEF]\d{4} \ [\d:.]{8,18} \ {1,8} (?P<pid>\d{1,20}) \ \S{1,300}:\d{1,6} \] \ ?  # glog
    | \[? \d\d:\d\d:\d\d [.\d]{0,10} \]? (?:\ |$)
    | \ {0,8} (?P<worker>
          \[ (?:gw|rank|default|worker|Rank|trainer) [\ _-]? \d{1,6} \] :?
        | \[ \d{1,6},\d{1,6} \] <std(?:out|err)> :                  # mpirun
        | \( [\w.\ ]{1,60} \ pid=\d{1,9} [^)]{0,60} \)              # Ray, vLLM
        | \d{1,5} : (?=\ |$)                                        # srun, ctest
        | [a-z][\w.-]{0,60} [-_] \d{1,4} \ {1,40} \|                # docker compose
      ) \ ?
    | \#\d{1,4} \ \d{1,6}\.\d{1,3} \                                # docker build
    | \#\#\[\w{1,20}\]
    | \ {0,3} (?: \| | >(?!>>\ ) | [-*+]\ (?:\[[\ xX]\]\ )? ) \ ?   # Markdown
    | (?P<raised> \ {0,8} E (?:\ {1,80}|$) )                        # pytest
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    number: int
    text: str
    indent: int
    #: The process that printed it, if the line says.
    worker: str
    #: If it is a table's row, how many cells it has up to the last that holds text.
    cells: int


def relevant_lines(
    pieces: Iterable[str | int],
    keywords: Iterable[str],
    name: str,
    mend: Callable[[list[str], list[str]], bool],
) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold a keyword. An integer among the pieces renumbers from there.

    `mend` is first given each run of lines to change, and the keywords that are in it. It says
    whether it changed any.
    """
    keywords = set(keywords)
    sought = [word for word in keywords if not any(k in word for k in keywords - {word})]
    numbering = Numbering()
    for number, block in _blocks(pieces, sought, name):
        for old, new in (("\0", ""), ("\xa0", " "), ("\\_", "_")):
            if old[0] in block:
                block = block.replace(old, new)
        if "\x1b" in block:
            block = _ESCAPES.sub("", block)
        if present := [word for word in sought if word in block]:
            lines = numbering.remove(block).split("\n")
            if mend(lines, present):
                present = sought
            hits = {i for word in present for i, line in enumerate(lines) if word in line}
            yield from ((number + i, lines[i]) for i in sorted(hits))


def clean(number: int, text: str) -> Line:
    """A line without its prefixes and markup.

    >>> clean(1, "| 2026-03-02T09:14:55.1Z [rank1]: E   AssertionError | |")
    Line(number=1, text='AssertionError', indent=0, worker='rank1', cells=1)
    """
    if "[" in text:
        text = _SPELT_COLOURS.sub("", text)
    if "&" in text:
        text = _ENTITY.sub(lambda found: html.unescape(found[0]).replace("\n", " "), text)
    if not text.isprintable():
        text = CONTROLS.sub("", text)
    worker, start, raised, cells = "", 0, False, 0
    for _ in range(12):
        if not (prefix := _PREFIX.match(text, start)):
            break
        start, raised = prefix.end(), raised or prefix["raised"] is not None
        worker += (prefix["worker"] or "").strip("[]:| ")
        worker = worker or prefix["pid"] or ""
        cells += prefix[0].strip() == "|"
    body = text[start:]
    if "<" in body or "`" in body or "*" in body or "\\" in body:
        body = _MARKUP.sub("", _LINE_BREAK.sub(" ", body))
    body = body.rstrip("| \t")
    stripped = body.lstrip()
    indent = 0 if raised else len(body) - len(stripped)
    if cells or " | " in stripped:
        cells = max(cells, 1) + stripped.count("|")
    return Line(number, stripped.replace("\t", " "), indent, worker, cells)


def _blocks(
    pieces: Iterable[str | int], keywords: list[str], name: str
) -> Iterator[tuple[int, str]]:
    """Runs of whole lines with the first one's number. A very long line comes in parts."""
    number, size, passed = 1, 0, 0
    held: list[str] = []
    for piece in pieces:
        if isinstance(piece, int):
            yield number, "".join(held)
            number, size, passed, held = piece, 0, 0, []
            continue
        held.append(piece)
        size += len(piece)
        if size < _BLOCK:
            continue
        text = "".join(held)
        first = text.find("\n")
        if passed + (first if first >= 0 else len(text)) > MAX_LINE:
            raise AccuracyError(
                f"line {number} of {name} is over {MAX_LINE:,} characters long, the limit; "
                "check that it is a text log, or break the line up"
            )
        cut = _after_short_line(text) or _quiet_place(text, keywords)
        passed = 0 if first >= 0 else passed + cut
        yield number, text[:cut]
        number += text.count("\n", 0, cut)
        held, size = [text[cut:]], 0
    yield number, "".join(held)


def _after_short_line(text: str) -> int:
    """The end of the shortest of the last whole lines, which is the least likely to be wrapped."""
    end = text.rfind("\n") + 1
    last = text[max(0, end - _REACH) : end].split("\n")[1:-1]
    while last and len(last[-1]) > min(map(len, last[-20:])):
        end -= len(last.pop()) + 1
    return end


def _quiet_place(text: str, keywords: list[str]) -> int:
    """Where to cut a line so that no phrase is split, if there is such a place near its end."""
    for cut in range(len(text) - _REACH, len(text) - 20 * _REACH, -_REACH):
        if not any(word in text[cut - _REACH : cut + _REACH] for word in keywords):
            return cut
    # The line is crowded with messages, so cut between two of them.
    last = max(text.rfind(word, len(text) // 2) for word in ("FAIL", "AssertionError"))
    return last if last > 0 else len(text) - _REACH
