"""The exceptions that this package raises."""


class AccuracyError(Exception):
    """A mistake in a call or its input. The message names the cause and the remedy."""


class UnknownValueError(AccuracyError):
    """A value was needed that has no precise result, or none within the limits."""


def describe(error: BaseException) -> str:
    """Someone else's exception in one line, for quoting in a message or a table."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
