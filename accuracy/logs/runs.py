"""Whether a log shows tests that ran to their end and passed. Finding no failure does not."""

from __future__ import annotations

import re

from accuracy.logs.lines import clean

#: Words of the lines that matter here, beyond those that the scanner looks for.
KEYWORDS = ("OK", "%]", "!!!", "ERROR", "skipped", "deselected")

_OPENS = re.compile(r"=== test session starts =|\[={10}\] Running \d")
_PROGRESS = re.compile(r"\.py::\S|\) \.\.\. |\[ RUN ")
# pytest's letter for each test. With -q, no other line shows that a run has begun.
_DOTS = re.compile(r"(?<!\S)(?P<letters>[.FEsxXR]{1,400}) {1,400}\[ {0,2}\d{1,3}%\]$")
_FAILURE = re.compile(
    r"\b(?:FAILED|ERROR) \S{1,300}\.py(?:::| - |$)|\.py::\S{1,1000} (?:FAILED|ERROR)\b"
    r"|\.\.\. (?:FAIL|ERROR)$|\b(?:FAIL|ERROR): \w{1,300} \([\w.]{1,600}\)|\[  FAILED  \] \w"
)
_WORTH_CLEANING = re.compile(r" in \d|OK|FAILED \(|  \] \d|tests passed|!!!|INTERNALERROR")
_PYTEST = re.compile(
    r"(?:^|= )(?P<counts>no tests ran|\d{1,9} [a-z ]{4,20}(?:, \d{1,9} [a-z ]{4,20}){0,12})"
    r" in \d[\d.]{0,12}(?:s| seconds)\b"
)
_COUNT = re.compile(r"(\d{1,9}) (?:subtests? )?(passed|failed|error|skipped|deselected|x[pf])")
_RAN = re.compile(r"(?:^|: |\] )Ran (\d{1,9}) tests? in ")
_UNITTEST = re.compile(r"(?:^|: |\] )(?P<word>OK|FAILED)(?: \((?P<counts>[a-z =,\d]{1,200})\))?$")
_GTEST = re.compile(r"\[  (PASSED|FAILED)  \] (\d{1,9}) tests?[.,]")
_CTEST = re.compile(r"% tests passed, (\d{1,9}) tests? failed out of (\d{1,9})")
_STOPPED = re.compile(r"!!! .{0,200}(?:Interrupt|Exit|stopping after)|^INTERNALERROR>")


class RunTally:
    """The test runs in one document, by the lines with which runners open and close them."""

    def __init__(self) -> None:
        self.passed = self.failed = 0
        #: Whether a test's own line says that it failed, whatever the closing lines count.
        self.shows_failure = False
        self._opened = self._closed = 0
        self._running = self._stopped = False
        #: unittest's counts of tests whose result is still to come.
        self._ran: list[int] = []

    @property
    def unfinished(self) -> bool:
        return self._running or self._stopped or bool(self._ran) or self._opened > self._closed

    def see(self, text: str) -> None:
        if not self._running and _PROGRESS.search(text):
            self._running = True
        if "FAIL" in text or "ERROR" in text:
            self.shows_failure |= _FAILURE.search(clean(0, text).text) is not None
        elif "%]" in text and ".py::" not in text and (dots := _DOTS.search(clean(0, text).text)):
            self._opened = max(self._opened, self._closed + 1)
            self.shows_failure |= not set(dots["letters"]).isdisjoint("FE")
        if "===" in text and _OPENS.search(text):
            self._opened, self._running = self._opened + 1, True
        elif _WORTH_CLEANING.search(text):
            self._see_ending(clean(0, text).text)

    def _see_ending(self, text: str) -> None:
        if (found := _PYTEST.search(text)) and (
            (counts := _COUNT.findall(found["counts"])) or "no tests" in text or "warn" in text
        ):
            self._close(
                sum(int(count) for count, word in counts if word == "passed"),
                sum(int(count) for count, word in counts if word in ("failed", "error")),
            )
            self._closed += self._opened > self._closed
        elif found := _RAN.search(text):
            self._ran += [int(found[1])] if int(found[1]) else []
        elif (found := _UNITTEST.search(text)) and (self._ran or found["counts"]):
            ran = self._ran.pop(0) if self._ran else 0
            counts = re.findall(r"([a-z][a-z ]*)=(\d{1,9})", found["counts"] or "")
            idle = sum(int(n) for word, n in counts if word in ("skipped", "expected failures"))
            failed = max(1, sum(int(n) for _, n in counts) - idle) * (found["word"] == "FAILED")
            self._close(max(0, ran - idle - failed), failed)
        elif found := _GTEST.search(text):
            self._close(*((int(found[2]), 0) if found[1] == "PASSED" else (0, int(found[2]))))
            self._closed += found[1] == "PASSED" and self._opened > self._closed
        elif found := _CTEST.search(text):
            self._close(int(found[2]) - int(found[1]), int(found[1]))
        elif _STOPPED.search(text):
            self._stopped = True

    def _close(self, passed: int, failed: int) -> None:
        self.passed += passed
        self.failed = max(self.failed, failed)
        self._running = False
