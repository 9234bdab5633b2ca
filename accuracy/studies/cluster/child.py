"""The far side of a sandbox: a keeper process, and the runners that it forks.

The keeper imports the heavy libraries once, so replacing a dead runner takes milliseconds. It runs
none of the work, so it is free to end a hung runner when the sandbox's owner is killed.
"""

from __future__ import annotations

import gc
import os
import pickle
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from accuracy.errors import AccuracyError, describe

#: How the keeper reports a runner's process id, and later its exit status.
NUMBER = struct.Struct("i")


def keep(descriptor: int) -> None:
    """Fork a runner for each connection that arrives, until the owner hangs up."""
    import resource  # Windows lacks it, and imports this module too

    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(os.dup(descriptor)) as greeting:
        pickle.loads(greeting.recv_bytes())()
        greeting.send_bytes(b"")
    gc.freeze()  # a runner's collections would walk, and so copy, all that was imported
    while received := socket.recv_fds(control, 1, 1)[1]:
        if (runner := os.fork()) == 0:
            try:
                control.close()
                os.setpgid(0, 0)
                os.set_inheritable(received[0], False)
                _serve(Connection(received[0]))
            finally:
                os._exit(0)
        os.close(received[0])
        try:
            control.sendall(NUMBER.pack(runner))
            status = _outlive(runner, control)
        finally:
            with suppress(OSError):
                os.killpg(runner, signal.SIGKILL)
        control.sendall(NUMBER.pack(status))
    os._exit(0)  # torch takes a second to shut down, and nothing here needs it


def _outlive(runner: int, control: socket.socket) -> int:
    """The runner's exit status. The owner says nothing meanwhile, unless by hanging up."""
    while not (ended := os.waitpid(runner, os.WNOHANG))[0]:
        if select.select([control], [], [], 0.05)[0]:
            sys.exit()
    return os.waitstatus_to_exitcode(ended[1])


def _serve(connection: Connection) -> None:
    """Answer calls. A request holds a pickled function, unless it is that of the last one."""
    function: Callable[..., Any] | None = None
    while True:
        packed, argument = connection.recv()
        try:
            if packed is not None:
                function = None
                function = _unpack(packed)
            assert function is not None
            reply = ("returned", cloudpickle.dumps(function(_unpack(argument))))
        except Exception as error:
            reply = ("raised", _portable(error))
        connection.send(reply)


def _unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise AccuracyError(
            f"a worker cannot load what it was sent ({describe(error)}); define custom operators "
            "and kernels in a module that the workers can import"
        ) from error


def _portable(error: Exception) -> bytes:
    if not isinstance(error, AccuracyError):
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
    try:
        packed = cloudpickle.dumps(error)
        pickle.loads(packed)
    except Exception:
        packed = pickle.dumps(AccuracyError(describe(error)))
    return packed
