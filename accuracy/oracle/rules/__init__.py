"""What each operator means. Every module in this package adds its family to the table."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

import torch

from accuracy.internals import OpOverload
from accuracy.oracle.program import Step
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


def is_decision(step: Step) -> bool:
    """Whether it rounds floats to integers or to a format, as a part of the mathematics."""
    if step.name == "aten._to_copy" and not step.operands[0].is_discrete:
        result = step.outputs[0]
        narrows = step.casts == "keep" and result.dtype.itemsize <= step.operands[0].dtype.itemsize
        return result.dtype != torch.bool and (result.is_discrete or narrows)
    found, is_coded = find_rule(step.op), step.casts == "keep" and step.dtype.itemsize == 1
    return bool(found and (found.decides or (found.product and is_coded)))
