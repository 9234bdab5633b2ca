"""The tables at the end of a run. They are made from the reports, which xdist passes on."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pytest

from accuracy.tables import printable, text_table


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.audits = config.getoption("accuracy_audit")
        self.rulings: list[tuple[str, str]] = []
        self.audited: list[tuple[str, dict[str, Any]]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        found = getattr(report, "accuracy", {})
        if "words" in found and report.failed:
            self.rulings.append((report.nodeid, found["words"]))
        elif "audited" in found:
            self.audited.append((report.nodeid, found))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.rulings:
            terminalreporter.write_sep("=", "accuracy: who is at fault")
            terminalreporter.write_line(text_table(("test", "finding"), self.rulings))
        if self.audits:
            terminalreporter.write_sep("=", "accuracy audit")
            terminalreporter.write_line(printable("\n".join(self._audit())))

    def _audit(self) -> list[str]:
        lines, counts = [], Counter[str]()
        for test, found in self.audited:
            for place, judged, problems in found["audited"]:
                counts.update(["all", *["weak"] * bool(problems), *["unjudged"] * (not judged)])
                lines += [f"{test} ({place}): {problem}" for problem in problems]
        lines = list(dict.fromkeys(lines))
        lines.append(f"{counts['weak']} of {counts['all']} passing comparisons are weak")
        if counts["unjudged"]:
            lines.append(f"in {counts['unjudged']}, only the tolerance could be judged")
        for reason, count in Counter(x["reason"] for _, x in self.audited if x["reason"]).items():
            lines.append(f"{count} test{'s' * (count > 1)} not audited in full: {reason}")
        return lines
