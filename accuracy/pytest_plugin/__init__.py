"""`pytest --accuracy` says which side of a failing comparison is wrong.

Nothing is patched in the process that runs the tests. A test is recorded and judged in a second
process (`second_run`), so a run without the flags imports no torch.
"""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accuracy")
    group.addoption(
        "--accuracy",
        action="store_true",
        help="say which side of each failing comparison of tensors is at fault",
    )
    group.addoption(
        "--accuracy-audit",
        action="store_true",
        help="as --accuracy, and list the passing comparisons that prove little or hide a fault",
    )
    group.addoption(
        "--accuracy-seconds",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="the time allowed for recording and judging one test (default: 60)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("accuracy") or config.getoption("accuracy_audit"):
        from accuracy.pytest_plugin.first_run import FirstRun

        if not 0 < config.getoption("accuracy_seconds") < float("inf"):
            raise pytest.UsageError("--accuracy-seconds must be a positive number")
        config.pluginmanager.register(FirstRun(config), "accuracy-first-run")
