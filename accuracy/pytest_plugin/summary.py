"""The tables at the end of a run. They are made from the reports, which xdist passes on."""

from __future__ import annotations

from collections import Counter
from typing import Any

from accuracy.tables import printable, text_table


def write_summary(terminal: Any, audits: bool) -> None:
    reports = [x for group in terminal.stats.values() for x in group if hasattr(x, "accuracy")]
    rulings = [(x.nodeid, x.accuracy["words"]) for x in reports if "words" in x.accuracy]
    if rulings:
        terminal.write_sep("=", "accuracy: who is at fault")
        terminal.write_line(text_table(("test", "finding"), rulings))
    if audits:
        audited = [(x.nodeid, x.accuracy) for x in reports if "audited" in x.accuracy]
        terminal.write_sep("=", "accuracy audit")
        terminal.write_line(printable("\n".join(_audit(audited))))


def _audit(audited: list[tuple[str, dict[str, Any]]]) -> list[str]:
    lines, counts = [], Counter[str]()
    for test, found in audited:
        for place, judged, problems in found["audited"]:
            counts.update(["all", *["weak"] * bool(problems), *["unjudged"] * (not judged)])
            lines += [f"{test} ({place}): {problem}" for problem in problems]
    lines = list(dict.fromkeys(lines))
    lines.append(f"{counts['weak']} of {counts['all']} passing comparisons are weak")
    if counts["unjudged"]:
        lines.append(f"in {counts['unjudged']}, only the tolerance could be judged")
    for reason, count in Counter(x["reason"] for _, x in audited if x["reason"]).items():
        lines.append(f"{count} test{'s' * (count > 1)} not audited in full: {reason}")
    return lines
