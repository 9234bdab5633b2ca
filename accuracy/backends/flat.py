"""Any function as a module from tensors to tensors, which is what tracers and exporters take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from accuracy.backends.graph import as_module
from accuracy.backends.prepared import Failed, Prepared, Skipped
from accuracy.backends.watching import watch
from accuracy.internals import tree_flatten, tree_leaves, tree_unflatten
from accuracy.oracle.recording.arguments import held_tensors
from accuracy.oracle.recording.isolation import copy_inputs, isolated
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording, Written, opened

Tensors = tuple[Tensor, ...]
Compile = Callable[[nn.Module, Tensors], Callable[..., Sequence[Tensor]]]


class _Frame:
    """A nested value with its tensors taken out."""

    def __init__(self, tree: Any) -> None:
        leaves, self.spec = tree_flatten(tree)
        self.places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def take(self, tree: Any) -> Tensors:
        leaves = tree_leaves(tree)
        return tuple(leaves[place] for place in self.places)

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if len(tensors) != len(self.places):
            raise Failed(f"returned {len(tensors)} tensors, where fn returns {len(self.places)}")
        leaves = list(self.others)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        return tree_unflatten(leaves, self.spec)


class _Flat(nn.Module):
    def __init__(
        self, fn: Callable[..., Any], takes: _Frame, returns: _Frame, program: Recording
    ) -> None:
        super().__init__()
        self.fn, self.takes, self.returns = fn, takes, returns
        self.written = program.written
        # A bound method's weights must be this module's parameters too.
        owner = getattr(fn, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None
        # As buffers, the captured tensors that fn writes to are restored after each trial run.
        known = {id(buffer) for buffer in self.buffers()}
        for place, tensor in enumerate(program.mutated):
            if id(tensor) not in known and not tensor.requires_grad:
                self.register_buffer(f"state{place}", tensor)

    def forward(self, *tensors: Tensor) -> Tensors:
        inputs = self.takes.fill(tensors)
        result = opened(self.fn(*inputs))
        if self.written:  # returned too, since a runtime may work on copies of its inputs
            held = held_tensors(inputs, {})
            result = Written(result, {name: held[name].clone() for name in self.written})
        return self.returns.take(result)


def specialize(compile_: Compile, fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Prepared:
    """`compile_(module, tensors)` as a callable with fn's own arguments and result.

    A trace holds only for the shapes, dtypes and Python values that it saw, so a call with others
    compiles again. Strides are left to the backend, whose own guards are under test.
    """

    def build(inputs: tuple[Any, ...]) -> Prepared:
        takes = _Frame(inputs)
        program = record(fn, inputs)
        returns = _Frame(program.result)
        # A tensor passed twice must not become a single input of the graph.
        examples = [t.detach().requires_grad_(t.requires_grad) for t in takes.take(inputs)]
        module: nn.Module = _Flat(fn, takes, returns, program)
        if watch(fn, inputs, program.mutated).differentiates:
            # Tracers cannot follow autograd, so they get the operators that it ran.
            if program.restated:
                raise Skipped("the gradient of a custom operator cannot be traced")
            if program.undefined:
                raise Skipped(f"the gradient cannot be traced: {min(program.undefined.values())}")
            module, examples = as_module(program), [t.detach() for t in examples]
        with isolated(module, inputs=inputs):
            inner = compile_(module, copy_inputs(tuple(examples)))
        prepared = inner if isinstance(inner, Prepared) else Prepared(inner)
        return replace(prepared, call=lambda *inputs: returns.fill(inner(*takes.take(inputs))))

    def call(*inputs: Any) -> Any:
        key = _signature(inputs)
        if key not in built:
            built[key] = build(inputs)
        return built[key](*inputs)

    first = build(inputs)
    built = {_signature(inputs): first}
    return replace(first, call=call)


def _signature(inputs: tuple[Any, ...]) -> tuple[object, ...]:
    leaves, spec = tree_flatten(inputs)
    kinds = (
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else repr(leaf)
        for leaf in leaves
    )
    return (repr(spec), *kinds)
