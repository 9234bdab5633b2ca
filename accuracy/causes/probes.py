"""Running a backend again, on inputs chosen to tell causes apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from accuracy.backends.running import Run
from accuracy.budget import Budget
from accuracy.causes.elements import flat_real
from accuracy.causes.tracing import record_kernel
from accuracy.internals import tree_flatten, tree_leaves, tree_unflatten
from accuracy.oracle.program import Program
from accuracy.verdict.matching import Mismatch, matched_outputs

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Rerun = Callable[[Sequence[Any], Mapping[str, Any]], Run]


@dataclass(frozen=True, eq=False)
class Subject:
    """A backend under investigation. What is None is not available."""

    program: Program
    budget: Budget
    casts: str = "ignore"
    arguments: Arguments | None = None
    rerun: Rerun | None = None
    eager: Rerun | None = None
    #: The backend itself, where it is the user's own callable.
    kernel: Callable[..., Any] | None = None
    #: Whether the output ends where the whole one does, as a tile from its middle does not.
    corner: bool = True

    @cached_property
    def given(self) -> list[Any]:
        """The arguments, flat. Their tensors are the program's inputs, in order."""
        return tree_leaves(self.arguments) if self.arguments else []

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        return {place: x for place, x in enumerate(self.given) if isinstance(x, Tensor)}

    @cached_property
    def kernel_program(self) -> Program | None:
        if self.kernel is None or self.arguments is None:
            return None
        return record_kernel(self.kernel, *self.arguments, self.program.result)

    def output(
        self, place: int, changes: Mapping[int, Any], *, eager: bool = False
    ) -> Tensor | None:
        """Output `place` with some of the arguments replaced; None if it cannot be had."""
        rerun = self.eager if eager else self.rerun
        if rerun is None or self.arguments is None:
            return None
        leaves, spec = tree_flatten(self.arguments)
        run = rerun(*tree_unflatten([changes.get(i, x) for i, x in enumerate(leaves)], spec))
        if run.status != "ran":
            return None
        try:
            return matched_outputs(run.output, self.program.result)[place]
        except Mismatch:
            return None

    def probe(
        self, place: int, changes: Mapping[int, Any], *, eager: bool = False
    ) -> Tensor | None:
        """The same, flat, if it has the shape that it should have for the given arguments."""
        output, ref = self.output(place, changes, eager=eager), self.program.outputs[place]
        if output is None:
            return None
        alike = output.shape == ref.shape and output.is_complex() == ref.dtype.is_complex
        return flat_real(output) if alike else None


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Other values in the dtype, and where possible the layout, of `tensor`."""
    changed = torch.empty_like(tensor).copy_(values.detach())
    return changed.requires_grad_(tensor.requires_grad)
