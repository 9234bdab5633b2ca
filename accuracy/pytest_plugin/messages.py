"""What the two processes tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pytest

from accuracy.pytest_plugin.failures import Line
from accuracy.pytest_plugin.randomness import States

START = "start"


@dataclass(frozen=True)
class FirstFailure:
    """How a test failed in its first run."""

    lines: list[Line]
    figures: list[str]
    #: How many of its subtests had failed before.
    earlier: int
    #: The pairs of tensors that were compared, if the traceback shows them.
    pairs: list[tuple[Any, Any]]


@dataclass(frozen=True)
class Request:
    """Run a test again. Judge its failure, or without one its passing comparisons."""

    path: str
    names: list[str]
    #: The random states before its file, before each fixture of a wide scope, and at its `START`.
    #: That one's "then" is the last such fixture that the test itself set up.
    states: dict[str, States]
    failed: FirstFailure | None


@dataclass(frozen=True)
class Answer:
    """A later one replaces an earlier one, which stands if time runs out."""

    #: Empty if no comparison of tensors lay behind the failure.
    words: str = ""
    reason: str = ""
    details: list[str] = field(default_factory=list)
    #: Of an audit: where each comparison is, whether its operands were judged, and what is amiss.
    audited: list[tuple[str, bool, list[str]]] = field(default_factory=list)


def names_of(item: pytest.Item) -> list[str]:
    """Within its file. xdist may add to a node's id, but not to these."""
    nodes = item.listchain()
    return [x.name for x in nodes if x.path == item.path and not isinstance(x, pytest.File)]


def key_of(fixture: Any) -> str:
    return f"{getattr(fixture.func, '__module__', '')} {fixture.argname}"
