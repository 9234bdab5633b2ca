"""Running a registered operator's definition in its place.

One step with a rule is enough for a plain call. A write, a gradient or a branch needs the
definition's own operators in the recording.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.internals import OpOverload, OpOverloadPacket
from accuracy.oracle.program import collect, substitute
from accuracy.oracle.recording.functional import named_arguments, written_tensors
from accuracy.oracle.rules.custom import definition_of, is_built_in


@dataclass
class Definitions:
    """What a recording has learnt of the registered operators that `fn` calls."""

    #: Whether definitions run in place of their operators.
    restating: bool = False
    #: Whether a number was taken out of a tensor where such a run would follow it.
    lost_numbers: bool = False
    #: The dtypes that each operator returned, by those of its operands.
    dtypes: dict[tuple[Any, ...], list[torch.dtype]] = field(default_factory=dict)
    #: An operator whose own backward could not be kept out.
    missed: OpOverload | None = None
    _open: set[OpOverload] = field(default_factory=set)

    @property
    def operators(self) -> set[OpOverload]:
        return {key[0] for key in self.dtypes}

    def note(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        if definition_of(op):
            self.dtypes[_signature(op, args, kwargs)] = [x.dtype for x in collect(result, Tensor)]

    def find(self, func: Any, args: Any, kwargs: Any) -> OpOverload | None:
        """The operator that is called, if its definition is to run in its place."""
        if not self.restating:
            return None
        if isinstance(func, OpOverloadPacket):
            func = internals.chosen_overload(func, args, kwargs)
        defined = isinstance(func, OpOverload) and definition_of(func) and func not in self._open
        return func if defined else None

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        definition, schema = definition_of(op), internals.schema(op)
        assert definition is not None
        args, kwargs = _in_order(op, definition, named_arguments(op, args, kwargs))
        written = written_tensors(op, args, kwargs)
        versions = list(map(internals.version, written))
        self._open.add(op)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not written):
                result = definition(*args, **kwargs)
                untouched = written and versions == list(map(internals.version, written))
                if untouched and not schema.returns and (values := collect(result, Tensor)):
                    for target, value in zip(written, values, strict=True):
                        target.copy_(value)
                # The schema says that all are written, as a fused step's gradients seldom are.
                for target in written if is_built_in(op) else ():
                    target.copy_(target.clone())
        finally:
            self._open.remove(op)
        if not schema.returns:
            return None
        dtypes = self.dtypes.get(_signature(op, args, kwargs))
        if dtypes is None:
            return result
        if len(dtypes) != len(collect(result, Tensor)):
            raise AccuracyError(f"the definition of {op} returns other tensors than the operator")
        remaining = iter(dtypes)
        return substitute(result, Tensor, lambda x: x.to(next(remaining)))


def _signature(op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, ...]:
    given = collect((args, kwargs), Tensor | torch.dtype)
    return op, *(x.dtype if isinstance(x, Tensor) else x for x in given)


def _in_order(
    op: OpOverload, definition: Callable[..., Any], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by position, with the operator's defaults if the definition takes them."""
    parameters = internals.schema(op).arguments
    args = [named.get(p.name, p.default_value) for p in parameters if not p.kwarg_only]
    kwargs = {p.name: named.get(p.name, p.default_value) for p in parameters if p.kwarg_only}
    try:
        inspect.signature(definition).bind(*args, **kwargs)
    except (TypeError, ValueError):
        while args and parameters[len(args) - 1].name not in named:
            args.pop()
        kwargs = {name: value for name, value in kwargs.items() if name in named}
    return tuple(args), kwargs
