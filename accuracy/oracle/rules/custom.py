"""Operators that are defined by torch functions: users' own, and torch's fused optimizers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.internals import OpOverload, OpOverloadPacket, overload_of
from accuracy.oracle.program import Ref, Step, substitute
from accuracy.oracle.rules import Trait, all_rules, find_rule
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

    inherits = functools.lru_cache(1024)(functools.partial(_inherited, definition))
    all_rules()[key] = Rule(meaning, verbatim=True, inherits=inherits)
    _DEFINITIONS[key] = definition


class _OnShapes(internals.TorchDispatchMode):
    """Runs a definition without values, and notes the traits of its operators."""

    traits = Trait.NONE

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((args, kwargs or {}), Tensor, lambda x: x.to("meta"))
        if found := find_rule(op):
            self.traits |= found.traits
        return op(*args, **kwargs)


def _inherited(definition: Callable[..., Any], step: Step) -> Trait:
    """It is a product if its definition has one. Other traits hold only of an operator alone."""
    if step.dtype.itemsize == 1:  # its definition's own casts say how it rounds to float8
        return Trait.NONE
    with internals.no_torch_function(), internals.no_dispatch_modes(), torch.inference_mode(False):
        args, kwargs = substitute(
            (step.args, step.kwargs),
            Ref,
            lambda ref: torch.empty(ref.shape, dtype=ref.dtype, device="meta"),
        )
        # One that looks at a value stops there. A mistake in it is reported when it is evaluated.
        with (mode := _OnShapes()), contextlib.suppress(Exception):
            definition(*args, **kwargs)
    return mode.traits & Trait.PRODUCT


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
