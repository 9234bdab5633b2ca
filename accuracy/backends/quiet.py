"""Keeping exporters' chatter, and their changes to logging, away from the caller."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

from accuracy.processwide import shared


class _Muffled(io.TextIOBase):
    """Discards text for a while. A log handler made meanwhile keeps it, so later it passes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.muffled = stream, True

    def write(self, text: str) -> int:
        return len(text) if self.muffled else self.stream.write(text)


@shared
@contextmanager
def quiet() -> Iterator[None]:
    """Exporters print whole graphs on failure, and ExecuTorch configures the root logger."""
    root = logging.getLogger()
    handlers, level, disabled = list(root.handlers), root.level, root.manager.disable
    out, err = _Muffled(sys.stdout), _Muffled(sys.stderr)
    logging.disable(logging.ERROR)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.muffled = err.muffled = False
        logging.disable(disabled)
        root.handlers[:] = handlers
        root.setLevel(level)
