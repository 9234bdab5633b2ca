"""JUnit XML, streamed as the text that a test runner would have printed."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from xml.parsers import expat

from accuracy.errors import AccuracyError
from accuracy.tables import CONTROLS

_MAX_TAG = 16 * 2**20
_START = re.compile(r"\s*+(?:<\?xml[^>]*>\s*+)?(?:<!.{0,2000}?>\s*+){0,3}<testsuites?[\s>/]", re.S)
_SEPARATOR = "=" * 70


def is_junit(start: str) -> bool:
    return _START.match(start[:8192]) is not None


class JUnitReader:
    """Passes on the messages and output of failed cases only."""

    def __init__(self, name: str, notes: list[str]) -> None:
        self._name, self._notes = name, notes
        self._ready: list[str | int] = []
        self._header = ""
        self._failed = self._passing_on = False
        self._count = self._declared = self._cases = self._skipped = 0
        self._parser = expat.ParserCreate("utf-8")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text
        self._parser.EntityDeclHandler = self._refuse_entities

    def read(self, pieces: Iterator[str]) -> Iterator[str | int]:
        """Text, and between lines the number of the file's line that comes next."""
        fed, data = 0, b""
        try:
            for piece in pieces:
                # XML forbids control characters, but test runners write them.
                piece = CONTROLS.sub("", piece.replace("\x1b", "#x1B"))
                data = (piece if fed else piece.lstrip()).encode()
                self._parser.Parse(data)
                fed += len(data)
                if fed - self._parser.CurrentByteIndex > _MAX_TAG:
                    raise AccuracyError(
                        f"{self._name} has a tag over {_MAX_TAG >> 20} MiB long, the limit; "
                        "give the test runner's text log"
                    )
                yield from self._ready
                self._ready.clear()
            data = b""
            self._parser.Parse(b"", True)
        except expat.ExpatError as error:
            self._notes.append(
                f"{self._name} is not whole XML ({error}); the rest was read as text."
            )
            yield from self._ready
            rest = data[max(0, self._parser.ErrorByteIndex - fed) :].decode(errors="ignore")
            for text in (part for parts in ([rest], pieces) for part in parts):
                yield html.unescape(text.replace("<testcase", f"\n{_SEPARATOR}\n"))
        failed = max(self._count, self._declared)
        ending = f"FAILED (failures={failed})" if failed else "OK"
        yield f"\nRan {max(0, self._cases - self._skipped)} tests in 0s\n{ending}\n"

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "testcase":
            test = " ".join(attributes.get("name", "").split())
            suite = re.sub(r"[^\w.]", "_", attributes.get("classname", ""))
            self._header, self._failed = f"FAIL: {test} ({suite or '_'})", False
            self._cases += attributes.get("status") not in ("notrun", "disabled")
        elif tag in ("testsuites", "testsuite"):  # a crashed suite may count what it does not show
            counts = (attributes.get(name, "") for name in ("failures", "errors"))
            declared = (int(count) for count in counts if re.fullmatch("[0-9]{1,9}", count))
            self._declared = max(self._declared, *declared, 0)
        elif tag == "skipped":
            self._skipped += 1
        elif tag in ("failure", "error"):
            self._count += not self._failed
            self._failed = self._passing_on = True
            line = self._parser.CurrentLineNumber
            message = attributes.get("message", "")
            self._ready += [f"\n{_SEPARATOR}\n{self._header}\n", line, f"{message}\n", line]
        elif tag in ("system-out", "system-err") and self._failed:
            self._passing_on = True
            self._ready += ["\n", self._parser.CurrentLineNumber]

    def _end(self, tag: str) -> None:
        self._passing_on = False
        self._failed &= tag != "testcase"

    def _text(self, text: str) -> None:
        if self._passing_on:
            self._ready.append(text)

    def _refuse_entities(self, *declaration: object) -> None:
        raise AccuracyError(f"{self._name} declares XML entities; remove its DOCTYPE")
