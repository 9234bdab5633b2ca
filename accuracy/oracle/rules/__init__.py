"""What each operator means. Every module in this package adds its family to the table."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch

from accuracy.floats import format_of
from accuracy.internals import OpOverload
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules.table import RULES, Rule
from accuracy.oracle.rules.traits import Trait

__all__ = ["Trait", "all_rules", "depths", "find_rule", "has_trait", "is_decision"]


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


def has_trait(step: Step, traits: Trait) -> bool:
    """Whether its operator has any of these."""
    found = find_rule(step.op)
    if found is None:
        return False
    return bool((found.inherits(step) if found.inherits else found.traits) & traits)


def depths(steps: Iterable[Step], traits: Trait = Trait.PRODUCT) -> dict[Ref, int]:
    """For each computed value, the most steps with any of these traits on a path to it."""
    found: dict[Ref, int] = {}
    for step in steps:
        depth = max((found.get(ref, 0) for ref in step.operands), default=0)
        found.update(dict.fromkeys(step.outputs, depth + has_trait(step, traits)))
    return found


def is_decision(step: Step) -> bool:
    """Whether it rounds floats to integers or to a format, as a part of the mathematics."""
    if has_trait(step, Trait.CAST) and not step.operands[0].is_discrete:
        source, result = step.operands[0], step.outputs[0]
        if result.is_discrete:
            return result.dtype != torch.bool
        return step.casts == "keep" and not format_of(result.dtype).holds(format_of(source.dtype))
    is_coded = step.casts == "keep" and step.dtype.itemsize == 1
    return has_trait(step, Trait.DECIDES) or (is_coded and has_trait(step, Trait.PRODUCT))
