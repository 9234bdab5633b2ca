"""One run of the command line, which moves to a child process if it runs the user's code.

Such code may exit with any status, crash, or print. From outside, none of that can pass for a
result, and in the child the kernel still runs beside the recorder, which the causes need.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import typer

from accuracy.errors import AccuracyError, ending_of
from accuracy.tables import printable

INTERRUPTED = 130

_BOOT = (
    "import json, sys; terms = json.loads(sys.argv[1]); sys.path[:] = terms.pop('path'); "
    "from accuracy.cli import _run, _session; _session.serve(_run, sys.argv[2:], **terms)"
)
# Ctrl-C reaches the child twice within this time: from the terminal, and from its parent.
_ECHO_SECONDS = 1.0
_POLL_SECONDS = 0.1
# These come from outside, and are no kernel's fault.
_KILLED = (-9, -15)


@dataclass(frozen=True)
class Session:
    """`write` takes "stdout" or "stderr", and a line."""

    arguments: Sequence[str]
    write: Callable[[str, str], None]
    is_child: bool = False
    #: The backends that must not run, since they end the process, each with the reason.
    fatal: Mapping[str, str] = field(default_factory=dict)
    #: The run only shows whether the process survives, so it stores nothing.
    is_probe: bool = False


_session: ContextVar[Session] = ContextVar("session")


def on_console(arguments: Sequence[str] = ()) -> Session:
    """A session that writes harmless text to the present streams, whatever their encoding."""
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}

    def write(name: str, line: str) -> None:
        encoding = streams[name].encoding or "utf-8"
        text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=streams[name], flush=True)

    return Session(arguments, write)


def take_stdout() -> int:
    """A private descriptor of standard output. What native code prints goes to standard error."""
    own = os.dup(1)
    os.dup2(2, 1)
    return own


def current() -> Session:
    return _session.get(None) or on_console()


@contextmanager
def entered(session: Session) -> Iterator[None]:
    token = _session.set(session)
    try:
        yield
    finally:
        _session.reset(token)


def continue_in_child(suspects: Sequence[str] = ()) -> None:
    """Run the whole command in a child, and exit as it does. In that child, return at once.

    If the child dies, it runs again without those of the backends `suspects` that kill it.
    """
    session = current()
    if session.is_child:
        return

    def kills(label: str) -> str | None:
        others = {other: "it was not run" for other in suspects if other != label}
        return _attempt(session, others, is_probe=True)

    ending = _attempt(session, {})
    if ending and suspects:
        endings = {label: kills(label) if len(suspects) > 1 else ending for label in suspects}
        if fatal := {label: f"the process {how}" for label, how in endings.items() if how}:
            ending = _attempt(session, fatal)
    raise AccuracyError(
        f"the process {ending} before it had a result; check the function, and the files that it "
        "loads, by running them with Python"
    )


def _attempt(session: Session, fatal: Mapping[str, str], is_probe: bool = False) -> str | None:
    """How the child died. If it did not, this exits as it did, unless it was a probe."""
    terms = {"path": list(map(os.fspath, sys.path)), "fatal": fatal, "is_probe": is_probe}
    command = [sys.executable, "-c", _BOOT, json.dumps(terms), *session.arguments]
    interrupted = False
    with tempfile.TemporaryFile() as replies:
        child = subprocess.Popen(
            command, stdout=replies, stderr=subprocess.DEVNULL if is_probe else None
        )
        while child.returncode is None:
            try:
                child.wait()
            except KeyboardInterrupt:
                interrupted = True
                if os.name == "posix":
                    child.send_signal(signal.SIGINT)
        replies.seek(0)
        # Start-up code, such as a sitecustomize, may have printed above the reply.
        reply = replies.read().partition(b"\0")[2]
    if reply.endswith(b"\n") and not is_probe:
        status, lines = json.loads(reply)
        for stream, line in lines:
            session.write(stream, line)
        raise typer.Exit(status)
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    if child.returncode in _KILLED:
        raise AccuracyError("the process was killed, perhaps for lack of memory")
    return None if reply else ending_of(child.returncode)


def serve(
    run: Callable[[Session], int], arguments: list[str], fatal: dict[str, str], is_probe: bool
) -> None:
    """The child's side. It replies only once the command is over."""
    replies = os.fdopen(take_stdout(), "wb")
    _follow_parent()
    lines: list[tuple[str, str]] = []
    sys.argv = ["accuracy", *arguments]
    try:
        status = run(Session(arguments, lambda *line: lines.append(line), True, fatal, is_probe))
    except Exception:
        traceback.print_exc()
        status = 1
    with replies:
        replies.write(b"\0" + json.dumps([status, lines]).encode() + b"\n")


def _follow_parent() -> None:
    """Stop once for each Ctrl-C, and die with the parent."""
    parent, latest = os.getppid(), -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal latest
        previous, latest = latest, time.monotonic()
        if latest - previous > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=watch, daemon=True).start()
