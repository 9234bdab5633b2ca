"""One run of the command line, which moves to a child process if it runs the user's code.

Such code may exit with any status, crash, or print. From outside, none of that can pass for a
result, and in the child the kernel still runs beside the recorder, which the causes need.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import typer

from accuracy.child import Child, Ended, requests
from accuracy.errors import AccuracyError
from accuracy.tables import printable

INTERRUPTED = 130

# Ctrl-C reaches the child twice within this time: from the terminal, and from its parent.
_ECHO_SECONDS = 1.0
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
        if fatal := {label: how for label, how in endings.items() if how}:
            ending = _attempt(session, fatal)
    raise AccuracyError(
        f"{ending} before it had a result; check the function, and the files that it "
        "loads, by running them with Python"
    )


def _attempt(session: Session, fatal: Mapping[str, str], is_probe: bool = False) -> str | None:
    """How the child died. If it did not, this exits as it did, unless it was a probe."""
    reply: tuple[int, list[tuple[str, str]]] | None = None
    interrupted = False
    # It leaves by itself, so that whatever the user's code does at exit is done.
    with closing(Child("accuracy.cli:_serve", patience=math.inf, attached=not is_probe)) as child:
        child.send((session.arguments, fatal, is_probe))
        while reply is None:
            try:
                reply = child.receive()
            except KeyboardInterrupt:
                interrupted = True
                if os.name == "posix" and child.is_usable():
                    os.kill(child.pid, signal.SIGINT)
            except Ended as ended:
                if interrupted:
                    raise typer.Exit(INTERRUPTED) from None
                if ended.status in _KILLED:
                    raise AccuracyError(
                        "the process was killed, perhaps for lack of memory"
                    ) from None
                return ended.reason
    if not is_probe:
        status, lines = reply
        for stream, line in lines:
            session.write(stream, line)
        raise typer.Exit(status)
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    return None


def serve(run: Callable[[Session], int], pipe: Connection) -> None:
    """The child's side. It replies only once the command is over."""
    _stop_once_for_each_ctrl_c()
    arguments, fatal, is_probe = next(requests(pipe))
    lines: list[tuple[str, str]] = []
    sys.argv = ["accuracy", *arguments]
    try:
        status = run(Session(arguments, lambda *line: lines.append(line), True, fatal, is_probe))
    except Exception:
        traceback.print_exc()
        status = 1
    pipe.send((status, lines))


def _stop_once_for_each_ctrl_c() -> None:
    latest = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal latest
        previous, latest = latest, time.monotonic()
        if latest - previous > _ECHO_SECONDS:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
