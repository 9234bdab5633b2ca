"""One test's stretch of a log, and which of the messages in it are that test's."""

from __future__ import annotations

from dataclasses import dataclass, field

from accuracy.logs.dialects.base import Dialect, Fields, Phrase, Role
from accuracy.logs.landmarks import Kind, Landmark
from accuracy.logs.lines import Line
from accuracy.logs.messages import INTERRUPTION, NEAR, SPAN, Ending, Message


@dataclass
class Section:
    """What one worker has printed since its last test began."""

    mark: Landmark | None = None
    line: int = 0
    #: How many cells the name's line has, if it is a table's row.
    cells: int = 0
    verdict: Ending = field(default_factory=Ending)
    #: Whether the name is one of a list, so that a message below the list may be anyone's.
    listed: bool = False
    #: Whether the report above had shown no exception yet, so that it may go on below.
    overlaps: bool = False
    #: Whether a message or any exception has been shown, and whether a message came as one.
    raised: bool = False
    thrown: bool = False
    #: Whether a result stood beside the name.
    judged: bool = False
    frame: str | None = None
    frame_line: int = 0
    sample: Fields = field(default_factory=dict)
    held: list[Message] = field(default_factory=list)
    #: The message that further phrases, a sample line or a rerun command would belong to.
    current: Message | None = None
    asserted: bool = False
    #: The last line of source code that measured an error.
    measured: int = -SPAN
    #: The last assertion shown as source code, if a dialect knows it, and its line.
    called: tuple[Dialect, int] | None = None

    @property
    def in_traceback(self) -> bool:
        mark = self.mark  # Only a benchmark's banner names a device, and it shows no traceback.
        return mark is not None and mark.banner and not (mark.device or self.raised)

    @property
    def running(self) -> bool:
        """Whether the name was printed as the test began, so that its result is still to come."""
        return self.mark is not None and not (self.mark.banner or self.judged or self.listed)

    @property
    def awaits_figures(self) -> bool:
        return bool(self.held) and all(message.bare for message in self.held)


def is_code(mark: Landmark, line: Line, section: Section) -> bool:
    """Whether what looks like a landmark is a part of the traceback that is being shown."""
    test = section.mark.test if section.mark and not section.raised else None
    if test and test.startswith((f"{line.text}_", f"{line.text}[")):
        return line.number - section.line > 1  # The end of a frame that was wrapped.
    if not section.in_traceback:
        return False
    if mark.kind is Kind.PASSED:
        return line.indent >= 4 and "::" not in line.text
    if mark.kind not in (Kind.HEADER, Kind.SUMMARY) or mark.banner:
        return False
    if "FAILED" in line.text or "rror" in line.text:
        return False
    return line.indent >= 4 or line.text.startswith((f"{mark.test}: ", "# "))


def untangled(section: Section, message: Message, phrase: Phrase, line: Line) -> Message:
    """Who takes a phrase that `message` has already: an unfinished one above it, if any.

    That happens when processes print at once without tags.
    """
    if phrase.role in (Role.OPENS, Role.LISTS) or line.number == message.last_line:
        return message
    if not message.tangle:
        group = [message]
        for other in reversed(section.held[:-1]):
            near = 0 < group[0].first_line - other.last_line <= INTERRUPTION
            if not near or phrase in other.phrases or other.is_past(phrase) or not other.raised:
                break
            if other.dialect is not message.dialect or (other.bare and message.is_past(phrase)):
                break
            group.insert(0, other)
        for member in group if len(group) > 1 else ():
            member.tangle = group
    return next((other for other in message.tangle if phrase not in other.phrases), message)


def owner(section: Section, line: Line) -> Landmark | None:
    """The test that a message starting on this line belongs to."""
    mark, gap = section.mark, abs(line.number - section.line)
    if mark is None or section.verdict.passed:
        return None
    fewer, more = sorted((section.cells, line.cells))
    if gap and fewer and more > 1 and not mark.banner:
        return None  # Another row of a table.
    if mark.kind is Kind.HEADER:
        return None if section.listed and gap else mark
    if gap <= 1:
        return mark
    # A report may put the summary line first and the whole traceback below it.
    awaited = section.awaits_figures
    framed = section.frame is not None and (mark.test or "").startswith(section.frame)
    return mark if not section.listed and (gap <= NEAR or awaited or framed) else None
