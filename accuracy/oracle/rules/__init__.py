"""What each operator means. Every module in this package adds its family to the table."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

from accuracy.internals import OpOverload
from accuracy.oracle.rules.table import RULES, Rule


@functools.cache
def all_rules() -> dict[Any, Rule]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return RULES


def find_rule(op: Any) -> Rule | None:
    rules = all_rules()
    if isinstance(op, OpOverload) and op not in rules:
        return rules.get(op.overloadpacket)
    return rules.get(op)
