"""The small text and HTML tables by which results show themselves."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

# Control characters but tab and newline, the marks that reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with whatever a terminal would obey written out as an escape.

    >>> print(printable("\x1b[2Jname"))
    \x1b[2Jname
    """
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def format_cell(value: object) -> str:
    """One cell: floats to four digits, None as nothing."""
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns aligned with spaces. No cell can steer a terminal, or start a row of its own."""
    lines = [
        [printable(format_cell(value)).replace("\n", r"\n") for value in row]
        for row in (header, *rows)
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
    # The classes stop MathJax from typesetting users' text that holds dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{title}'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )
