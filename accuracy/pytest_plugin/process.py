"""The handle on the second process, which starts at the first question and stays for the next."""

from __future__ import annotations

import os
import tempfile
import time

import pytest

from accuracy.child import Child, Ended
from accuracy.pytest_plugin.messages import Answer, Request

#: The seconds that loading torch and collecting a file may take, beyond the time for the test.
_TO_START = 300


class SecondProcess:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._environment = config, dict(os.environ)
        self._seconds = config.getoption("accuracy_seconds")
        self._child: Child | None = None

    def ask(self, request: Request) -> Answer:
        """Its last answer. The time limit runs from its first, which says that it has begun."""
        child = self._child = self._child or self._start()
        child.send(request)
        answer, seconds = Answer(), _TO_START
        deadline = time.monotonic() + seconds
        try:
            while (message := child.receive(deadline - time.monotonic())) is not None:
                if message == "begun":
                    deadline = time.monotonic() + (seconds := self._seconds)
                else:
                    answer = message
        except Ended as ended:
            self.close()
            slow = f"it is too large to judge in {seconds:g} s; --accuracy-seconds allows more"
            if not (answer.words or answer.audited):
                return Answer("undecided", slow if ended.timed_out else str(ended))
        return answer

    def _start(self) -> Child:
        self._scratch = tempfile.TemporaryDirectory(prefix="accuracy-", ignore_cleanup_errors=True)
        given = self._config.invocation_params
        main = "accuracy.pytest_plugin.second_run:main"
        child = Child(main, "the second run", cwd=given.dir, env=self._environment)
        child.send(([str(x) for x in given.args], self._scratch.name))
        return child

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.close()
            self._scratch.cleanup()
