"""The exceptions that this package raises."""

import signal
from contextlib import suppress


class AccuracyError(Exception):
    """A mistake in a call or its input. The message names the cause and the remedy."""


class UnknownValueError(AccuracyError):
    """A value was needed that has no precise result, or none within the limits."""


def describe(error: BaseException) -> str:
    """Someone else's exception in one line, for quoting in a message or a table."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def ending_of(status: int) -> str:
    """How a process ended, from its return code.

    >>> ending_of(0), ending_of(-signal.SIGSEGV)
    ('exited with status 0', 'crashed with SIGSEGV')
    """
    with suppress(ValueError):
        return f"crashed with {signal.Signals(-status).name}"
    return f"exited with status {status}"
