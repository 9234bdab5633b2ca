"""In the process that runs the tests: note the random states, and ask about what has run."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest

from accuracy.errors import AccuracyError, describe
from accuracy.pytest_plugin import failures, randomness
from accuracy.pytest_plugin.messages import START, Answer, FirstFailure, Request, key_of, names_of
from accuracy.pytest_plugin.process import SecondProcess
from accuracy.pytest_plugin.summary import write_summary

#: The most elements that two tensors alone are searched for a cause.
_MOST_DIAGNOSED = 2**22


class FirstRun:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.process = config, SecondProcess(config)
        self.audits = config.getoption("accuracy_audit")
        self._states: dict[str, randomness.States] = {}
        self._failed: tuple[pytest.Item | None, int] = None, 0
        self._green: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        before = randomness.states()
        report = yield
        self._states[str(collector.path)] = randomness.seeds() | before
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._states[START] = randomness.states()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self._states[key_of(fixturedef)] = randomness.states()
            self._states[START]["then"] = key_of(fixturedef)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo:
            earlier = self._failed[1] if self._failed[0] is item else 0
            self._failed = item, earlier + 1
            self._decide(item, report, call.excinfo.value, earlier)
        elif self.audits and report.when == "teardown" and self._green is item:
            answer = self._ask(item, None) if self._failed[0] is not item else Answer()
            report.accuracy = {"audited": answer.audited, "reason": answer.reason}
        elif self.audits and report.when == "call" and report.passed and "torch" in sys.modules:
            self._green = item
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write_summary(terminalreporter, self.audits)

    def pytest_unconfigure(self) -> None:
        self.process.close()

    def _decide(self, item: pytest.Item, report: Any, error: BaseException, earlier: int) -> None:
        compared = None
        try:
            if not failures.may_be_numerical(error):
                return
            compared = failures.compared(error)
            pairs = _pairs(compared)
            failed = FirstFailure(
                failures.lines_of(error), failures.figures_of(error), earlier, pairs
            )
            answer = self._ask(item, failed)
        except Exception as problem:  # a diagnosis must never take the place of the failure
            known = isinstance(problem, AccuracyError)
            answer = Answer("undecided", str(problem) if known else describe(problem))
        if not answer.words and compared is None:
            return
        words = answer.words or "undecided"
        reason = answer.reason if answer.words else "no values of tensors were compared"
        lines = [f"{words}: {reason}" if reason else words, *answer.details]
        if words == "undecided" and compared:
            lines += _diagnosis(*compared)
        text = "\n".join(lines)
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("accuracy", text)
        else:
            report.sections.append(("accuracy", text))
        report.accuracy = {"words": words}

    def _ask(self, item: pytest.Item, failed: FirstFailure | None) -> Answer:
        if cancel := getattr(self.config.hook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)  # pytest-timeout would charge the test for this
        seeds, path = randomness.seeds(), str(item.path)
        # A test that is the first to use CUDA draws from the seed that CUDA began with.
        start = {name: seed for name, seed in seeds.items() if name == "cuda seed"}
        states = {
            key: start | saved
            for key, saved in self._states.items()
            if key in (path, START) or key.rpartition(" ")[2] in getattr(item, "fixturenames", ())
        }
        return self.process.ask(Request(path, names_of(item), states, failed))


def _pairs(compared: tuple[Any, Any] | None) -> list[tuple[Any, Any]]:
    """As plain tensors. Raises if they are too large, or are no tensors of one shape."""
    if compared is None:
        return []
    from accuracy import internals
    from accuracy.analysis.disputes.size import check_operand
    from accuracy.metrics.pairs import outputs, pair

    found = []
    for actual, expected in outputs(*compared):
        try:
            both = pair(actual, expected)
        except AccuracyError:
            continue
        tensors = both.actual, both.value
        check_operand(both.actual)
        if all(map(internals.has_plain_memory, tensors)):
            found.append(tuple(x.cpu().clone() for x in tensors))
    return found  # type: ignore[return-value]


def _diagnosis(actual: Any, expected: Any) -> list[str]:
    from accuracy.analysis.diagnose import differences
    from accuracy.oracle.program import tensors_of

    if sum(x.numel() for x in tensors_of(actual)) > _MOST_DIAGNOSED:
        return []
    try:
        return [*differences(actual, expected), "either side may be the wrong one"]
    except Exception as error:
        return [f"no diagnosis: {describe(error)}"]
