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
from accuracy.causes.emulation import Change
from accuracy.causes.tracing import record_kernel
from accuracy.internals import is_wrapper, tree_flatten, tree_leaves, tree_unflatten
from accuracy.oracle.program import Program, Ref
from accuracy.oracle.tiles.tiling import Tile, at_home, with_float64
from accuracy.verdict.matching import Mismatch, matched_outputs

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Rerun = Callable[[Sequence[Any], Mapping[str, Any]], Run]


@dataclass(frozen=True, eq=False)
class Window:
    """One tile of one output of a large program, which is all that a search looks at."""

    whole: Program
    place: int
    tile: Tile
    #: The elements of the whole output that fail one by one, if any do.
    failing: Tensor | None
    #: Whether the tile's program starts from the inputs, and not from values made of them.
    from_inputs: bool


@dataclass(frozen=True, eq=False)
class Suspect:
    """A backend under investigation. What is None is not available."""

    program: Program
    budget: Budget
    #: What `fn` returned, to which the backend's outputs are matched.
    result: Any
    arguments: Arguments | None = None
    rerun: Rerun | None = None
    eager: Rerun | None = None
    #: The backend itself, where it is the user's own callable.
    kernel: Callable[..., Any] | None = None
    #: If `program` is one tile of what the backend computes.
    window: Window | None = None

    @property
    def whole(self) -> Program:
        return self.window.whole if self.window else self.program

    @cached_property
    def given(self) -> list[Any]:
        """The arguments, flat. Their tensors are the whole program's inputs, in order."""
        return tree_leaves(self.arguments) if self.arguments else []

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        return {place: x for place, x in enumerate(self.given) if isinstance(x, Tensor)}

    @cached_property
    def kernel_program(self) -> Program | None:
        if self.kernel is None or self.arguments is None or self.window:
            return None
        if any(ref.device != with_float64(ref.device) for ref in self.program.outputs):
            return None  # its steps could not run in float64
        return record_kernel(self.kernel, *self.arguments, self.result)

    def altered(self, place: int, change: Change) -> tuple[Tensor, dict[Ref, Tensor]]:
        """A float argument, changed as far as the program reads it, and the leaves from it."""
        x, own = self.tensors[place], self.whole.inputs[list(self.tensors).index(place)]
        parts = {ref: ref.index for ref in self.program.inputs if ref.whole is own}
        changed = with_values(x, x)
        for index in parts.values():
            changed.detach()[index].copy_(change(at_home(x.detach()[index]).double()).to(x.dtype))
        return changed, {ref: at_home(changed.detach()[index]) for ref, index in parts.items()}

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
            outputs = matched_outputs(run.output, self.result)
        except Mismatch:
            return None
        return outputs[self.window.place if self.window else place]

    def probe(
        self, place: int, changes: Mapping[int, Any], *, eager: bool = False
    ) -> Tensor | None:
        """The same, as `seen`."""
        return self.seen(place, self.output(place, changes, eager=eager))

    def seen(self, place: int, output: Tensor | None) -> Tensor | None:
        """The program's part of an output, flat, if that has the shape that it should have."""
        ref = self.whole.outputs[self.window.place if self.window else place]
        if output is None or (output.shape, output.is_complex()) != (
            ref.shape,
            ref.dtype.is_complex,
        ):
            return None
        return flat_real(self.window.tile.of(output) if self.window else output)


def can_be_probed(arguments: Arguments | None) -> bool:
    """A probe reads and changes values, which it cannot where they are quantized or packed."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
    return not any(is_wrapper(x) or x.dtype == torch.float4_e2m1fn_x2 for x in tensors)


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Other values in the dtype, and where possible the layout, of `tensor`."""
    changed = torch.empty_like(tensor).copy_(values.detach().to(tensor.dtype))
    return changed.requires_grad_(tensor.requires_grad)
