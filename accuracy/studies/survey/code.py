"""The user's source files that a survey's rows depend on, so that a changed one stops a resume."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress


def digests(files: Iterable[str]) -> dict[str, str]:
    """Of those that can be read. A notebook's cell has a name but no file."""
    found = {}
    for name in files:
        with suppress(OSError), open(name, "rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return found


def changed_files(recorded: Mapping[str, str], now_sent: Mapping[str, str]) -> list[str]:
    """The files that differ from what an earlier run recorded, or that it did not use."""
    current = digests(recorded) | dict(now_sent)
    return sorted(name for name, digest in current.items() if recorded.get(name) != digest)


class Imports:
    """Watches a worker for the files of packages that it had not loaded for itself."""

    def __init__(self) -> None:
        self._own = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
        self._seen: set[str] = set()

    def new_files(self) -> list[str]:
        new = sys.modules.keys() - self._seen
        self._seen |= new
        modules = (sys.modules.get(name) for name in new if name.partition(".")[0] not in self._own)
        # Asking a lazy module for an attribute would import more.
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        return [file for file in files if isinstance(file, str)]
