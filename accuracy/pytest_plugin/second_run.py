"""The second process: it collects a test anew, records it with fresh fixtures, and judges it."""

from __future__ import annotations

import gc
import os
import re
import sys
import warnings
from collections.abc import Generator, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import pytest
import torch
from _pytest.runner import runtestprotocol

from accuracy.analysis.disputes.audit import weaknesses
from accuracy.analysis.disputes.ruling import UNDECIDED, rule
from accuracy.analysis.disputes.sides import sides_of
from accuracy.analysis.disputes.size import TooLarge
from accuracy.child import requests
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.recording.script import Operand, Script, new_script, recording
from accuracy.processwide import gradual_underflow
from accuracy.pytest_plugin import failures, randomness
from accuracy.pytest_plugin.comparisons import Compared, Watcher
from accuracy.pytest_plugin.effects import Shield
from accuracy.pytest_plugin.messages import START, Answer, Request, key_of, names_of

#: Options of pytest and its usual plugins that would repeat a report, or run something else.
_OFF = {
    **dict.fromkeys(("accuracy", "accuracy_audit", "usepdb", "trace", "distload"), False),
    **dict.fromkeys(("lf", "failedfirst", "stepwise", "cacheclear", "looponfail"), False),
    **dict.fromkeys(("numprocesses", "maxfail", "timeout", "reruns"), 0),
    **dict.fromkeys(("xmlpath", "log_file", "htmlpath", "report_log", "debug"), None),
    "no_cov": True,
}
#: A recording stops at this many steps. In an audit, so many comparisons of a line are judged.
_MOST_STEPS, _EACH_LINE = 200_000, 3
_REFERENCE = re.compile(r"(?<![a-z])(ref|expect|gold|baseline|true|target)", re.IGNORECASE)


def main(pipe: Connection) -> None:
    args, scratch = next(requests(pipe))
    shield = Shield(scratch)
    shield.install()
    plugin = SecondRun(pipe, shield, os.path.join(scratch, "tests"))
    gc.freeze()  # which makes the search for tensors quick
    sys.exit(pytest.main(args, [plugin]))


class SecondRun:
    def __init__(self, pipe: Connection, shield: Shield, folder: str) -> None:
        self.pipe, self.shield, self.folder, self.watcher = pipe, shield, folder, Watcher()
        self._collected: dict[str, list[Any]] = {}
        self._states: dict[str, randomness.States] = {}
        self._script: Script | None = None
        #: Each error of the run, with the comparison behind it.
        self._errors: list[tuple[BaseException, Compared | None]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update({k: x for k, x in _OFF.items() if k in config.option})
        config.option.basetemp = self.folder
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """It never returns, so no plugin reports or stores anything."""
        for request in requests(self.pipe):
            try:
                for answer in self._answers(session, request):
                    self.pipe.send(answer)
            except Exception as error:
                self.pipe.send(Answer(UNDECIDED, _excuse(error)))
            self.watcher.begin(None)
            self._script, self._errors = None, []
            gc.collect()
            torch.cuda.empty_cache()
            self.pipe.send(None)
        os._exit(0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._restore(self._states.get(START, {}))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        """One that an earlier test had set up must not move this test's draws."""
        if fixturedef.scope == "function" or self._script is None:
            return (yield)
        with self._script.paused():
            before = randomness.states()
        self._restore(self._states.get(key_of(fixturedef), {}))
        result = yield
        if self._states.get(START, {}).get("then") != key_of(fixturedef):
            self._restore(before)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        assert self._script is not None
        with self._script.paused():
            report = yield
            if report.failed and call.excinfo:
                error = call.excinfo.value
                self._errors.append((error, self.watcher.behind(error)))
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Before any plugin can deselect it."""
        self._collected.setdefault(str(item.path), []).append(item)

    def _restore(self, saved: randomness.States) -> None:
        assert self._script is not None
        with self._script.paused():
            randomness.restore(saved)

    def _item(self, session: pytest.Session, request: Request) -> pytest.Item:
        if request.path not in self._collected:
            randomness.restore(request.states.get(request.path, {}))
            session.config.option.pyargs = False
            # So that its assertions are rewritten, whatever it is called.
            session.config.getini("python_files").append(os.path.basename(request.path))
            self._collected[request.path] = []
            session.perform_collect([request.path])
        for item in self._collected[request.path]:
            if names_of(item) == request.names:
                return item
        raise AccuracyError(self._refusal() or "a second collection does not find the test")

    def _refusal(self) -> str:
        refused = self.shield.refused
        return f"the test {refused[0]}, which a second run must not repeat" if refused else ""

    def _answers(self, session: pytest.Session, request: Request) -> Iterator[Any]:
        self.shield.begin()
        item = self._item(session, request)
        yield "begun"
        self._states, script = request.states, new_script()
        self._script = script
        self.watcher.begin(script, 2**10 if request.failed else _EACH_LINE)

        def around(*call: Any) -> Any:
            if len(script.steps) > _MOST_STEPS:
                raise TooLarge(f"the test takes over {_MOST_STEPS:,} steps")
            return self.watcher.around(*call)

        with recording(script, around):
            # With the session next in line, all fixtures but the session's own are made anew.
            runtestprotocol(item, log=False, nextitem=session)  # type: ignore[arg-type]
        self.watcher.script = None
        with warnings.catch_warnings(action="ignore"), gradual_underflow(), torch.no_grad():
            yield from self._decide(script, request) if request.failed else self._audit(script)

    def _decide(self, script: Script, request: Request) -> Iterator[Answer]:
        found, notes = self._disputed(request)
        if found is None:
            return
        sides = sides_of(script, found)
        ruling = rule(sides, found.closeness)
        if found.closeness is None:
            notes.insert(0, "actual and expected are the two sides of the test's own difference")
            if ruling.words == "actual is at fault" and self._may_be_swapped(found, request):
                assert ruling.dispute is not None
                if ruling.dispute.differ_in_meaning is not False:
                    reason = "the two sides differ, and the first is named like the reference"
                    ruling = replace(ruling, words=UNDECIDED, reason=reason)
        lines: list[str] = []
        yield Answer(ruling.words, ruling.reason, notes)
        try:
            for line in ruling.details():
                lines.append(line)
                yield Answer(ruling.words, ruling.reason, lines + notes)
        except Exception as error:  # the words stand
            yield Answer(ruling.words, ruling.reason, [*lines, _excuse(error), *notes])

    def _may_be_swapped(self, found: Compared, request: Request) -> bool:
        """A hand-made measure has no order of operands, but their names may show one."""
        assert request.failed is not None
        error = self._errors[request.failed.earlier][0]
        return bool(self.watcher.named(error, found.actual, _REFERENCE)) and not self.watcher.named(
            error, found.expected, _REFERENCE
        )

    def _disputed(self, request: Request) -> tuple[Compared | None, list[str]]:
        """The comparison to judge, and what to say of how it differs from the first run's."""
        failed = request.failed
        assert failed is not None
        similar = list(self.watcher.like(failed))
        if same := next((x for x, _, count in similar if count == 2 and not x.passed), None):
            return same, []
        error, found = [*self._errors[failed.earlier :], (None, None)][0]
        if error and failures.lines_of(error) == failed.lines:
            alike = not failed.pairs and failures.figures_of(error) == failed.figures
            note = "the second run gave other operands, and these are the ones judged"
            return found, [] if alike else [note]
        for comparison, pair, count in similar:
            assert comparison.closeness is not None
            if count == 1 and comparison.closeness.fails(*pair).any():
                mine = comparison.actual, comparison.expected
                first = [Operand(x.ref, y.to(x.value)) for x, y in zip(mine, pair, strict=True)]
                note = (
                    "the second run gave other operands, as compiled code does when it is "
                    "recorded; those of the first run are judged"
                )
                return replace(comparison, actual=first[0], expected=first[1]), [note]
        if isinstance(error, TooLarge):
            raise error
        if not (failed.pairs or self.watcher.assertions or self.shield.refused or error):
            return None, []
        outcome = f"failed elsewhere, with {describe(error)}" if error else "passed"
        raise AccuracyError(self._refusal() or f"the second run gave other operands, and {outcome}")

    def _audit(self, script: Script) -> Iterator[Answer]:
        audited: list[tuple[str, bool, list[str]]] = []
        for found in self.watcher.assertions:
            if not (found.passed and found.closeness and found.lines):
                continue
            judged, problems = weaknesses(script, found)
            path, line = found.lines[-1]
            audited.append((f"{os.path.basename(path)}:{line}", judged, problems))
            yield Answer(audited=list(audited))
        if self._errors:
            reason = self._refusal() or f"the second run failed with {describe(self._errors[0][0])}"
            yield Answer(reason=reason, audited=audited)


def _excuse(error: Exception) -> str:
    return str(error) if isinstance(error, AccuracyError) else describe(error)
