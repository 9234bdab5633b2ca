"""Operators that are defined by torch functions: users' own, and torch's fused optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from accuracy.errors import AccuracyError
from accuracy.internals import OpOverload, OpOverloadPacket, overload_of
from accuracy.oracle.rules import all_rules
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import Definition, F, Rule

_DEFINITIONS: dict[Any, Callable[..., Any]] = {}
_BUILT_IN: dict[Any, Callable[..., Any]] = {}


def register_rule(op: Any, definition: Callable[..., Any]) -> None:
    """Give a custom operator its meaning, as a torch function with the same arguments.

    `op` is what `torch.library.custom_op` returns, an entry of `torch.ops`, or a name such as
    "mylib::cube". Registering it again replaces the definition. Gradients are the definition's,
    and it writes to the arguments that the operator writes to.

    >>> import accuracy
    >>> @torch.library.custom_op("example::cube", mutates_args=())
    ... def cube(x: torch.Tensor) -> torch.Tensor:
    ...     return torch.from_numpy(x.numpy() ** 3)
    >>> register_rule(cube, lambda x: x * x * x)
    >>> accuracy.precise(cube, torch.tensor([1.5])).value.item()
    3.375
    """
    key = _operator(op)
    if not callable(definition):
        raise AccuracyError(
            f"the definition of {key} must be a torch function, not {type(definition).__name__}"
        )

    def meaning(math: Math, *args: Any, **kwargs: Any) -> Any:
        return Definition(definition, args, kwargs)

    all_rules()[key] = Rule(meaning, verbatim=True)
    _DEFINITIONS[key] = definition


def registered_rules() -> dict[Any, Callable[..., Any]]:
    return dict(_DEFINITIONS)


def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    packet = op.overloadpacket
    return _DEFINITIONS.get(op) or _DEFINITIONS.get(packet) or _BUILT_IN.get(packet)


def is_built_in(op: OpOverload) -> bool:
    return op.overloadpacket in _BUILT_IN


def define(op: OpOverloadPacket) -> Callable[[F], F]:
    """Give its meaning to an operator of torch's that writes to its arguments."""

    def register(definition: F) -> F:
        _BUILT_IN[op] = definition
        return definition

    return register


def _operator(op: Any) -> Any:
    if isinstance(op, str):
        found: Any = torch.ops
        for name in op.replace("::", ".").split("."):
            found = getattr(found, name, None)
    else:
        found = overload_of(op)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        raise AccuracyError(
            f"{op!r} is not a registered torch operator; wrap the kernel with "
            "torch.library.custom_op, or pass it to compare as a backend"
        )
    return found
