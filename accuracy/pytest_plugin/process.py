"""The handle on the second process, which starts at the first question and stays for the next."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

from accuracy.errors import ending_of
from accuracy.pytest_plugin.messages import Answer, Request

#: The seconds that loading torch and collecting a file may take, beyond the time for the test.
_TO_START = 300


class SecondProcess:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._environment = config, dict(os.environ)
        self._seconds = config.getoption("accuracy_seconds")
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: Request) -> Answer:
        """Its last answer. The time limit runs from its first, which says that it has begun."""
        answer, seconds = Answer(), _TO_START
        try:
            pipe = self._pipe if self._child else self._start()
            pipe.send_bytes(pickle.dumps(request))
            deadline = time.monotonic() + seconds
            while pipe.poll(max(deadline - time.monotonic(), 0)):
                message = pickle.loads(pipe.recv_bytes())
                if message is None:
                    return answer
                if message == "begun":
                    deadline = time.monotonic() + (seconds := self._seconds)
                else:
                    answer = message
            reason = f"it is too large to judge in {seconds:g} s; --accuracy-seconds allows more"
        except (EOFError, OSError):
            reason = f"the second run {self._ending()}"
        self.close()
        if answer.words or answer.audited:
            return answer
        return Answer("undecided", reason)

    def _start(self) -> Connection:
        self._scratch = tempfile.TemporaryDirectory(prefix="accuracy-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        self._pipe, theirs = Pipe()
        given = self._config.invocation_params
        code = (
            f"import sys; sys.path[:] = {[str(x) for x in sys.path]!r}; "
            f"from accuracy.pytest_plugin.second_run import main; main({theirs.fileno()})"
        )
        with self._log.open("wb") as log, theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", code],
                cwd=given.dir,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._pipe.send(([str(x) for x in given.args], self._scratch.name))
        return self._pipe

    def _ending(self) -> str:
        if self._child is None:
            return "could not be started"
        with suppress(subprocess.TimeoutExpired):
            status = self._child.wait(5)
            said = self._log.read_text(errors="replace").strip().splitlines()[-1:]
            return ": ".join([ending_of(status), *said * (status > 0)])
        return "stopped answering"

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.wait()
            self._pipe.close()
            self._scratch.cleanup()
