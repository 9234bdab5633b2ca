"""Follows a log line by line, giving each phrase to a message and each message to a test."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from accuracy.logs import landmarks, runs
from accuracy.logs.dialects import DIALECTS, dynamo, flash_attention
from accuracy.logs.dialects.base import Dialect, Fields, Phrase, Role
from accuracy.logs.landmarks import Kind, Landmark
from accuracy.logs.lines import Line, clean, relevant_lines
from accuracy.logs.merging import Sighting, Sightings, agree
from accuracy.logs.messages import (
    BY_KEYWORD,
    INTERRUPTION,
    NEAR,
    OWNERS,
    SPAN,
    Message,
    continues,
    convert,
)
from accuracy.logs.pairing import Pairing
from accuracy.logs.sections import Section, is_code, owner, untangled
from accuracy.logs.wrapping import Unwrapper

_MAX_HELD = 16
_MAX_WORKERS = 4096
#: The lines that the source of one call may take.
_CALL = 8

_SENTENCES = {word: [phrase.pattern for phrase in group] for word, group in BY_KEYWORD.items()}
_SENTENCES["python "] = [re.compile(r"python \S{1,300}\.py [A-Z]\w{1,200}\.test_")]

_SOURCE_CODE = re.compile(r"assertRaises|raises\(|match=|reason=|assertExpected|xfail|skip\(")
_RAISED = re.compile(r"(?:^|(?:Error|Exception|Warning|true) ?: ?)[^\"'=]*$")
_EXCEPTION = re.compile(r"(?:^| - )[\w.]{0,100}?(\w{0,60}Error): \S")
# A result on a line of its own, below what its test printed.
_PASSED = re.compile(
    r"(?:PASSED|XFAIL|SKIPPED)(?:$| {1,200}[\[(](?!.*::))|(?:ok|expected failure)$"
)
_FAILED = re.compile(r"(?:FAIL|FAILED|ERROR)(?:$| {1,200}\[(?!.*::))")


class Scanner:
    """Reads one document into `sightings`."""

    def __init__(self, source: str | None, sightings: Sightings) -> None:
        self._source, self._sightings = source, sightings
        self._pairing = Pairing(sightings)
        self._sections: dict[str, Section] = {}
        #: Each worker's last closed section, while its message may still go on.
        self._interrupted: dict[str, Section] = {}
        #: The worker that is showing the output of tests that did not fail.
        self._excused: str | None = None
        self._announced = -SPAN
        #: The last line that was not about a passing test.
        self._busy = 0
        self._prompt: Line | None = None
        self.runs = runs.RunTally()

    def read(self, pieces: Iterable[str | int]) -> None:
        keywords = (*landmarks.KEYWORDS, *_SENTENCES, "assert")
        name, mend = self._source or "the log", Unwrapper(_SENTENCES, dynamo.WHOLE_LINE).mend
        for number, text in relevant_lines(pieces, (*keywords, *runs.KEYWORDS), name, mend):
            self.runs.see(text)
            # Most of a long log is passing tests, which matter only if they end a section.
            matters = self._sections or len(text) > 400 or not landmarks.passed(text)
            if matters and any(word in text for word in keywords):
                self._read_line(clean(number, text))
        for worker in list(self._sections):
            self._close(worker)
        for worker in list(self._interrupted):
            self._abandon(worker)
        self._pairing.finish()

    def _read_line(self, line: Line) -> None:
        text = line.text
        self._sightings.report(landmarks.reported_count(text))
        if "To execute this test" in text:
            self._announced = line.number
        if text.startswith(">>> ") or "<stdin>" in text:
            self._prompt = line if text.startswith(">>> ") else None
        marks = list(landmarks.landmarks(text, 0 <= line.number - self._announced <= NEAR))
        section = self._sections.get(line.worker)
        if marks and section:
            marks = [mark for mark in marks if not is_code(mark, line, section)]
        if boundary := self._pairing.see(line, marks):
            self._close(line.worker, keep=False)
        passing = bool(marks) and marks[0].kind is Kind.PASSED
        if not passing:
            self._busy = line.number
        if marks and text.startswith("FAIL"):
            self._excused = None
        if section and section.verdict.passed and _FAILED.match(text):
            section.verdict.passed = False  # The test itself had printed that it passed.
        excused = self._excused in ("", line.worker) or passing
        phrases = [] if excused else list(self._phrases(line))
        events: list[tuple[int, Any]] = [(mark.position, mark) for mark in marks]
        events += phrases
        if "Caused by" in text:
            events += landmarks.samples(text)
        for _, event in sorted(events, key=lambda pair: pair[0]):
            if isinstance(event, Landmark):
                self._on_landmark(line, event)
            elif isinstance(event, dict):
                self._on_sample(line, event)
            else:
                self._on_phrase(line, *event)
        if not phrases and "Error: " in text and (raised := _EXCEPTION.search(text, 0, 2000)):
            self._on_other_exception(line, raised[1])
        elif not line.indent and text.startswith(("assert ", "AssertionError")) and section:
            section.raised = True
        if not excused and ("ssert" in text or "to_error(" in text):
            self._on_assertion(line, has_phrases=bool(phrases))
        if not phrases and flash_attention.measures_error(text):
            self._on_measure(line)
        if boundary and self._pairing.line_is_last:
            self._close(line.worker, keep=False)

    def _phrases(self, line: Line) -> Iterator[tuple[int, tuple[Phrase, re.Match[str]]]]:
        for keyword, phrases in BY_KEYWORD.items():
            if keyword in line.text:
                for phrase in phrases:
                    for found in phrase.pattern.finditer(line.text):
                        if not self._is_echo(line, found.start()):
                            yield found.start(), (phrase, found)

    def _is_echo(self, line: Line, position: int) -> bool:
        """Whether this is source code that a traceback shows: a comment, string or doctest."""
        before = line.text[max(0, position - 200) : position]
        if _SOURCE_CODE.search(before):
            return True
        if line.indent < 4:
            return False
        prompt = self._prompt
        if prompt and prompt.indent == line.indent and 0 <= line.number - prompt.number < 30:
            return True
        return "# " in before or bool((before.count('"') | before.count("'")) & 1)

    def _section(self, worker: str) -> Section:
        if worker not in self._sections:
            if len(self._sections) >= _MAX_WORKERS:
                self._close(next(iter(self._sections)))
            self._sections[worker] = Section()
        return self._sections[worker]

    def _on_landmark(self, line: Line, mark: Landmark) -> None:
        if mark.kind is Kind.FRAME:
            section = self._section(line.worker)
            # The outermost frame is the test; those below it are its helpers.
            if section.frame is None or not 0 <= line.number - section.frame_line <= SPAN:
                section.frame, section.frame_line = mark.test, line.number
        elif mark.kind is Kind.RERUN:
            self._on_rerun(self._section(line.worker), mark)
        elif mark.kind is Kind.PASSED:
            self._on_passed(line)
        elif mark.kind in (Kind.HEADER, Kind.SUMMARY):
            self._on_name(line, mark)
        else:
            section = self._section(line.worker)
            if mark.kind is Kind.ENDED and section.mark is None:
                self._on_rerun(section, mark)
            self._excused = line.worker if mark.kind is Kind.EXCUSED else None
            for worker in [line.worker] if line.worker else list(self._sections):
                self._close(worker)
                self._abandon(worker)

    def _on_passed(self, line: Line) -> None:
        section = self._sections.get(line.worker)
        if section is None:
            return
        printed = section.current is not None and section.current.dialect.tentative
        inside = line.number - self._busy <= INTERRUPTION and " OK ]" not in line.text
        if section.running and not section.thrown and _PASSED.match(line.text):
            section.verdict.passed, section.current = True, None
            return
        if section.mark and f"{section.mark.suite}.{section.mark.test} (" in line.text:
            section.verdict.passed = " OK ]" in line.text
        if inside and not (section.running or printed):
            # Another process reports on its own test, in the middle of this one's failure.
            if not (section.in_traceback or section.awaits_figures):
                section.mark = None
            return
        section.asserted = True
        self._close(line.worker)

    def _on_name(self, line: Line, mark: Landmark) -> None:
        before = self._sections.get(line.worker) or Section()
        above = before.current
        self._close(line.worker, keep=not (above is None or above.bare or mark.device))
        section = self._section(line.worker)
        section.mark, section.line, section.cells = mark, line.number, line.cells
        failed = "FAILED" in line.text or line.text.endswith(("... FAIL", "... ERROR"))
        section.judged = failed or mark.kind is Kind.SUMMARY
        other = before.mark is not None and before.mark.test != mark.test
        gap = line.number - before.line
        if mark.banner:
            section.overlaps = other and before.in_traceback and 0 <= gap <= SPAN
        elif other and 0 <= gap <= 1:
            # In a verbose run, a name without a result after one with a result is running now.
            verbose = ".py::" in line.text or ") ..." in line.text
            section.listed = section.judged or not (before.judged and verbose)
        elif above and line.number - above.last_line <= 2 and not section.judged:
            section.listed = line.indent > above.indent  # An item under the message above.

    def _on_rerun(self, section: Section, mark: Landmark) -> None:
        for message in self._copies(section):
            if message.context["test"] != mark.test:
                message.context["module"] = None
            message.context.update(test=mark.test, suite=mark.suite or message.context["suite"])
            if mark.sample_index is not None:
                message.context["sample_index"] = mark.sample_index
        if section.current:
            section.sample = {}
            self._release(section, len(section.held))
        if section.mark and section.mark.test != mark.test:
            section.mark = None
        section.current = None

    def _on_sample(self, line: Line, sample: Fields) -> None:
        section = self._section(line.worker)
        copies = [m for m in self._copies(section) if not m.context.get("sample_is_own")]
        for message in copies:
            message.context.update(sample, sample_is_own=True)
        # Some CI pages put the sample line above the traceback.
        if section.mark and not section.held:
            section.sample = sample

    def _on_measure(self, line: Line) -> None:
        section = self._section(line.worker)
        if not line.text.startswith(("where ", "and ")):
            section.measured = line.number
        elif section.current:  # pytest explains the assertion above.
            section.current.context["measured"] = True

    def _on_assertion(self, line: Line, has_phrases: bool) -> None:
        """A message in the test's own words is known by the source line that raised it."""
        text, section = line.text, self._sections.get(line.worker)
        if line.indent or not text.startswith(("AssertionError", "assert ")):
            found = next((x for x in DIALECTS if x.source and x.source.search(text, 0, 1000)), None)
            if found and line.indent and not _SOURCE_CODE.search(text):
                self._section(line.worker).called = found, line.number
            elif section:
                section.called = None
            return
        if section is None:
            return
        called, section.called, current = section.called, None, section.current
        if has_phrases:
            return
        if called and 0 < line.number - called[1] <= _CALL:
            self._open(section, called[0], line, True).found["words"] = text[:600]
        elif current and "words" in current.found and line.number == current.last_line + 1:
            current.found["words"] += f" {text[:600]}"  # pytest's explanation, with the limit

    def _copies(self, section: Section) -> list[Message]:
        """The current message, and its earlier copies in a chain of exceptions."""
        current = section.current
        if current is None or current.doubtful:
            return []
        same = (m for m in section.held if m.dialect is current.dialect)
        return [m for m in same if agree(m.found, current.found)]

    def _on_other_exception(self, line: Line, exception: str) -> None:
        if section := self._sections.get(line.worker):
            section.current, section.raised, section.frame_line = None, True, -SPAN
            if exception != "AssertionError":
                section.frame = None
                if section.mark and section.mark.kind is Kind.SUMMARY:
                    section.mark = None

    def _on_phrase(self, line: Line, phrase: Phrase, match: re.Match[str]) -> None:
        section, dialect = self._section(line.worker), OWNERS[phrase]
        values = {k: convert(k, text) for k, text in match.groupdict().items() if text is not None}
        message = section.current or self._resumed(line, phrase, values)
        if message is not None and abs(line.number - message.last_line) > SPAN:
            message = None
        if message is not None and phrase in message.phrases:
            message = untangled(section, message, phrase, line)
        if message is None or not continues(message, phrase, line, values):
            inside = message is not None and phrase in message.dialect.phrases
            if phrase.role is Role.ADDS or (phrase.role is Role.LISTS and not inside):
                return
            if phrase.role is Role.LISTS and message is not None:
                values = message.found | values
            before = line.text[max(0, match.start() - 200) : match.start()]
            message = self._open(section, dialect, line, _RAISED.search(before) is not None)
        elif dialect.wraps:
            message.label = dialect.name
        elif phrase not in message.dialect.phrases:
            message.label = message.label if message.dialect.wraps else dialect.name
            message.dialect = dialect
        message.found |= values
        message.phrases[phrase] = values
        message.last_line = line.number

    def _resumed(self, line: Line, phrase: Phrase, values: Fields) -> Message | None:
        """The message that this phrase goes on with, after lines from another process."""
        section = self._interrupted.get(line.worker)
        if section is None or (message := section.current) is None:
            return None
        if line.number == self._section(line.worker).line:
            return None  # The line names another test.
        near = 0 < line.number - message.last_line <= INTERRUPTION
        follows = phrase in message.dialect.phrases and not message.is_past(phrase)
        return message if near and follows and continues(message, phrase, line, values) else None

    def _open(self, section: Section, dialect: Dialect, line: Line, raised: bool) -> Message:
        self._abandon(line.worker)
        named = section
        if line.worker and owner(section, line) is None:
            named = self._sections.get("", section)  # A test that started several processes.
        mark = owner(named, line)
        context: Fields = {"test": None, "suite": None, "frame": section.frame}
        if mark:
            context |= {"test": mark.test, "suite": mark.suite, "device": mark.device}
            context |= {"module": mark.module} | section.sample
        if 0 <= line.number - section.measured <= NEAR:
            context["measured"] = True
        order = self._sightings.next_order()
        message = Message(dialect, dialect.name, order, line.number, line.number, raised, context)
        message.indent, message.verdict = line.indent, named.verdict if mark else None
        section.thrown |= "Error" in line.text or section.frame is not None
        section.held.append(message)
        section.current, section.frame, section.raised = message, None, True
        self._release(section, len(section.held) - _MAX_HELD)
        return message

    def _close(self, worker: str, keep: bool = True) -> None:
        """Ends a section. With `keep`, the rest of its last message may still follow."""
        section = self._sections.pop(worker, None)
        if section is None or not section.held:
            return
        self._abandon(worker)
        if keep and section.current and len(self._interrupted) < _MAX_WORKERS:
            self._interrupted[worker] = section
        else:
            self._release(section, len(section.held))

    def _abandon(self, worker: str) -> None:
        if section := self._interrupted.pop(worker, None):
            self._release(section, len(section.held))

    def _release(self, section: Section, count: int) -> None:
        printed = section.mark is not None and any(m.dialect.tentative for m in section.held)
        for message in itertools.islice(section.held, max(0, count)):
            if message.verdict and message.verdict.passed:
                continue
            doubtful = message.doubtful
            fields = message.dialect.finish(message.certain() if doubtful else message.found)
            if fields is None or not (fields.keys() - {"evidence"} or message.raised):
                continue
            self._sightings.tangled |= doubtful
            if section.overlaps and doubtful:
                message.context.update(test=None, suite=None, frame=None)
            if message.dialect.tentative and section.asserted:
                continue
            fields = {"dialect": message.label} | message.context | fields
            if message.dialect is flash_attention.ASSERTED:
                fields["measured"] = fields.get("measured") or printed or None
                section.asserted |= printed
            else:
                fields["measured"] = True
            fields["tentative"] = message.dialect.tentative or None
            self._pairing.add(Sighting(fields, message.order, message.first_line, self._source))
        del section.held[: max(0, count)]
