"""The small text and HTML tables by which results show themselves, in which text stays text."""

from __future__ import annotations

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

#: Control characters but tab and newline, the invisible marks that break or reorder text, and what
#: UTF-8 or XML cannot hold.
CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\ufeff\ufffe\uffff]"
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
# These classes stop MathJax from typesetting users' text that holds dollar signs.
_AS_TYPED = "tex2jax_ignore mathjax_ignore"


def printable(text: str, *, one_line: bool = False) -> str:
    r"""The text with whatever a terminal would obey written out as an escape.

    >>> print(printable("\x1b[2Jname"))
    \x1b[2Jname
    """
    text = CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text.replace("\n", r"\n") if one_line else text


def inert(value: object) -> object:
    """The value, with an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def format_cell(value: object) -> str:
    """One cell: floats to four digits, None as nothing."""
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns aligned with spaces. No cell can steer a terminal, or start a row of its own."""
    lines = [
        [printable(format_cell(value), one_line=True) for value in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    """A table for notebooks, with every cell escaped."""

    def line(tag: str, values: Sequence[object]) -> str:
        cells = (html.escape(format_cell(value)) for value in values)
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    title = f"<caption>{html.escape(caption)}</caption>" if caption else ""
    body = "".join(line("td", row) for row in rows)
    return (
        f'<table class="{_AS_TYPED}">{title}'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


class Shown(ABC):
    """A result that shows the same lines and tables in a terminal and in a notebook."""

    @abstractmethod
    def _blocks(self) -> Iterable[str | Table]:
        """What it shows, in order. Empty lines are left out."""

    def __repr__(self) -> str:
        text, after_a_table = "", False
        for block in filter(None, self._blocks()):
            if isinstance(block, Table):
                text += "\n" * after_a_table + f"{block.caption}\n" * bool(block.caption)
                text += f"{text_table(block.header, block.rows)}\n"
            else:
                text += f"{block}\n"
            after_a_table = isinstance(block, Table)
        return printable(text.removesuffix("\n"))

    def _repr_html_(self) -> str:
        return "".join(
            html_table(block.header, block.rows, block.caption)
            if isinstance(block, Table)
            else f'<p class="{_AS_TYPED}">{html.escape(block)}</p>'
            for block in filter(None, self._blocks())
        )


@dataclass(frozen=True, repr=False)
class Table(Shown):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    def _blocks(self) -> Iterator[Table]:
        yield self
