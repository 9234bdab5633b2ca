"""`Recording`: a program, with the call of `fn` that made it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from accuracy.internals import TreeSpec, register_container, tree_flatten, tree_unflatten
from accuracy.oracle.program import Program, with_tensors


@dataclass(frozen=True)
class Placeholder:
    """Where an input tensor stood among `fn`'s arguments."""

    requires_grad: bool


@dataclass(frozen=True, eq=False)
class Written:
    """The result of a call that also wrote to its arguments, with the tensors of both."""

    returned: Any
    #: By names such as "input 1". One that was also returned is the same object in both.
    written: dict[str, Any]


register_container(Written, lambda x: [x.returned, x.written])


def returned_part(result: Any) -> Any:
    return result.returned if isinstance(result, Written) else result


def opened(result: Any) -> Any:
    """With a dict for each dataclass or namespace that holds tensors, which pytree would miss."""

    def as_dict(x: Any) -> Any:
        if isinstance(x, SimpleNamespace):
            found = opened(dict(vars(x)))
        elif is_dataclass(x) and not isinstance(x, type | Tensor | nn.Module):
            found = opened({each.name: getattr(x, each.name, None) for each in fields(x)})
        else:
            return x
        return (
            found if any(isinstance(y, Tensor | np.ndarray) for y in tree_flatten(found)[0]) else x
        )

    leaves, spec = tree_flatten(result)
    parts = [as_dict(x) for x in leaves]
    return result if all(map(operator.is_, parts, leaves)) else tree_unflatten(parts, spec)


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording(Program):
    """Its outputs are the tensors that `fn` returns, and then those that it writes to its
    arguments."""

    #: `fn`, and its arguments and keywords, flat, with a placeholder for each tensor.
    function: Callable[..., Any] = field(repr=False)
    call: tuple[list[Any], TreeSpec] = field(repr=False)
    #: `eager` as `fn` returned it: a `Written`, if its writes are outputs too.
    result: Any = field(repr=False)
    #: Captured tensors that `fn` writes to, or whose `.grad` it sets.
    mutated: Sequence[Tensor] = field(default=(), repr=False)

    @property
    def written(self) -> tuple[str, ...]:
        """The names of the arguments' tensors that are outputs."""
        return tuple(self.result.written) if isinstance(self.result, Written) else ()

    def arguments(
        self, inputs: Sequence[Any] | None = None, *, with_gradients: bool = False
    ) -> Any:
        """`fn`'s `(args, kwargs)`, with the recorded tensors or `inputs` in their places."""
        leaves, spec = self.call
        values = iter(self.given if inputs is None else inputs)

        def fill(place: Placeholder) -> Any:
            value = next(values)
            return (
                value.detach().requires_grad_() if with_gradients and place.requires_grad else value
            )

        return tree_unflatten([fill(x) if isinstance(x, Placeholder) else x for x in leaves], spec)

    def restating(self, other: Recording) -> Recording:
        """These steps as the meaning of another call, which ran kernels in their place."""
        theirs = {name: getattr(other, name) for name in ("function", "result", "eager")}
        return replace(self, mutated=[*other.mutated, *self.mutated], restated=True, **theirs)


def restructure(result: Any, items: Sequence[Any], *, with_writes: bool = False) -> Any:
    """One item for each tensor of a result of `fn`, in the same structure.

    Those of its writes stand in for a result without tensors. Otherwise they are left out,
    or `with_writes` follow the rest: by name in a dict, and else in a tuple.
    """
    whole = with_tensors(result, items)
    if not isinstance(whole, Written):
        return whole
    returned, written = whole.returned, tuple(whole.written.values())
    if len(written) == len(items):
        return written if with_writes or len(written) > 1 else written[0]
    if not with_writes:
        return returned
    if isinstance(returned, Mapping):
        return {**returned, **whole.written}
    return *(returned if isinstance(returned, list | tuple) else [returned]), *written
