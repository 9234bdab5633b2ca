"""Recording a function as a program, and checking that nothing was missed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.program import Program, Slot, collect, needed_steps, tensors_of
from accuracy.oracle.recording.calls import Calls
from accuracy.oracle.recording.checking import as_run, same_values, unreproduced, without_value
from accuracy.oracle.recording.isolation import copy_inputs, isolated, uncompiled
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.operators import Operators
from accuracy.oracle.recording.provenance import Provenance
from accuracy.oracle.recording.trace import ADVICE, Trace
from accuracy.oracle.room import raise_if_out_of_memory
from accuracy.oracle.rules import all_rules

# Captured tensors are copied, smallest first, up to this many bytes in all. A large model's
# weights are only referred to, and checked for changes when they are needed later.
_COPIED_BYTES = 2**28
_UNSEEN = f"fn's result was not made by an operator in view, as a CUDA graph's is not; {ADVICE}"
_PASSING = (
    "a tensor reached fn from outside the recording, as by DLPack, a file or another thread; "
    f"pass it as an input if it is a constant, or else {ADVICE}"
)


def record(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    quick: bool = False,
) -> Program:
    """Run `fn` once in eager mode, on copies of its inputs, and return what it did.

    If `quick`, the steps are the same but `Program.result` need not have eager's very bits.
    """
    if not callable(fn):
        raise AccuracyError(f"fn must be a function or a module, not {type(fn).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise AccuracyError(
            f"kwargs must be a dict of fn's keyword arguments, not {type(kwargs).__name__}"
        )
    originals = (tuple(inputs), dict(kwargs or {}))
    try:
        with torch.inference_mode(False), isolated(fn, inputs=originals) as cleanup:
            args, keywords = copy_inputs(originals)
            program, ran = _trace(
                fn, args, keywords, cleanup, quick=quick, originals=tensors_of(originals)
            )
    except _Raised as raised:
        raise_if_out_of_memory(raised.error, "fn")
        raise AccuracyError(f"fn raised {describe(raised.error)}") from raised.error
    except _NeedsEager:
        return record(fn, inputs, kwargs)
    except (RuntimeError, MemoryError) as error:
        raise_if_out_of_memory(error, "recording fn")
        raise
    if not program.outputs:
        kind = type(program.result).__name__
        raise AccuracyError(f"fn returned no tensor (it returned a {kind}); {ADVICE}")
    with torch.inference_mode(False):
        program = _with_own_leaves(program, tensors_of(originals))
        wrong, reason = unreproduced(replace(ran, leaves=ran.leaves | program.leaves), quick)
    return without_value(program, wrong, reason) if wrong else program


def record_definition(
    definition: Callable[..., Any], args: Any, kwargs: Any, *, trusted: bool
) -> Program:
    """Record a function that states an operator's meaning, on tensors of its own."""
    # Each operand needs a storage to itself, or two equal examples would pass for one operand.
    args, kwargs = internals.tree_map_only(
        Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), (args, kwargs)
    )
    with torch.inference_mode(False), ExitStack() as cleanup:
        try:
            return _trace(definition, args, kwargs, cleanup, derived=not trusted)[0]
        except _Raised as raised:
            raise_if_out_of_memory(raised.error, "an operator's definition")
            raise AccuracyError(f"raised {describe(raised.error)}") from raised.error


class _Raised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class _NeedsEager(Exception):
    """A shortcut may have changed what `fn` did."""


def _trace(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    cleanup: ExitStack,
    *,
    derived: bool = False,
    quick: bool = False,
    originals: Sequence[Tensor] = (),
) -> tuple[Program, Program]:
    """The program, and the same by the operators that eager ran, none recorded whole."""
    all_rules()  # loaded outside the modes
    scalars = collect((args, kwargs), float)
    trace = Trace(cleanup, Provenance(sys._getframe()), scalars, derived=derived)
    trace.quick = quick
    tensors = tensors_of((args, kwargs))
    given, layout = internals.tree_flatten((args, kwargs))
    call = [Slot(x.requires_grad) if isinstance(x, Tensor) else x for x in given], layout
    inputs = [trace.read(tensor) for tensor in tensors]
    own = {storage_key(tensor) for tensor in tensors if internals.has_plain_memory(tensor)}
    for tensor, ref in zip(tensors, inputs, strict=True):
        if internals.has_plain_memory(tensor):
            trace.memory.hold(tensor, ref)
    try:
        with uncompiled(), Calls(trace), Operators(trace):
            result = fn(*args, **kwargs)
    except Exception as error:
        raise (_NeedsEager if trace.took_shortcut else _Raised(error)) from error
    if trace.looked_after_shortcut:
        raise _NeedsEager
    if any(_parted(trace, *pair) for pair in zip(originals, tensors, strict=False)):
        raise AccuracyError(
            "fn captures a tensor that is also its input, and writes to it or takes its gradient; "
            "it runs on copies of its inputs, so leave that tensor out of them"
        )
    if any(x.is_quantized or x.is_meta or x.is_nested for x in tensors_of(result)):
        raise AccuracyError(
            "fn returned a quantized, nested or meta tensor; return plain tensors instead, "
            "as dequantize() and unbind() give"
        )
    leaves, spec = internals.tree_flatten(result)
    outputs = [trace.read(tensor) for tensor in tensors_of(result)]

    def keep(tensor: Tensor) -> Tensor:
        """A result must outlive the restoring of external memory, and not alias a leaf."""
        shared = internals.has_plain_memory(tensor) and trace.memory.contents(tensor).external
        return (
            tensor.detach().clone()
            if shared or internals.is_symbolic_zero(tensor)
            else tensor.detach()
        )

    leaves = [keep(x) if isinstance(x, Tensor) else x for x in leaves]
    steps = needed_steps(trace.steps, outputs)
    read = {*outputs, *(ref for step in steps for ref in step.operands)}
    floats, used = {ref for ref in inputs if not ref.is_discrete}, {*inputs, *read}
    if floats and floats.isdisjoint(read) and all(step.moves for step in steps):
        trace.undefined.update(dict.fromkeys(trace.strangers.keys() & read - {*inputs}, _UNSEEN))
    # A captured tensor outlives the call. One that does not was made during it, out of sight.
    gone = (ref for ref, tensor in trace.strangers.items() if tensor() is None)
    trace.undefined.update({ref: trace.undefined.get(ref, _PASSING) for ref in gone})
    mutated = [tensor for key, tensor in trace.mutated.items() if key not in own]
    mutated += [
        x
        for x, before in trace.gradients.values()
        if x.grad is not before and storage_key(x) not in own
    ]
    program = Program(
        steps,
        inputs,
        outputs,
        {ref: tensor for ref, tensor in trace.leaves.items() if ref in used},
        {ref: reason for ref, reason in trace.undefined.items() if ref in used},
        internals.tree_unflatten(leaves, spec),
        (leaves, spec),
        fn,
        call,
        mutated,
    )
    ran = needed_steps(as_run(trace.steps, trace.parts), outputs)
    return program, replace(program, steps=ran, leaves=trace.leaves)


def _parted(trace: Trace, original: Tensor, copy: Tensor) -> bool:
    """Whether it mattered that `fn` reached an input both as its copy and as itself."""
    if not (internals.has_plain_memory(original) and trace.memory.knows(original)):
        return False
    _, gradient = trace.gradients.get(id(original), (None, None))
    accumulated = id(original) in trace.gradients and original.grad is not gradient
    written = storage_key(original) in trace.mutated or storage_key(copy) in trace.mutated
    return written or accumulated or id(copy) in trace.differentiated


def _with_own_leaves(program: Program, originals: Sequence[Tensor]) -> Program:
    leaves, room = dict(program.leaves), _COPIED_BYTES
    for ref, original in zip(program.inputs, originals, strict=True):
        if ref not in program.undefined and not same_values(leaves[ref], original):
            leaves[ref] = copy_inputs(original).detach()  # something wrote to it unseen
    captured = [ref for ref in leaves if ref not in program.inputs and ref not in program.undefined]
    sizes = {ref: ref.shape.numel() * ref.dtype.itemsize for ref in captured}
    room = room if sum(sizes.values()) <= room else room // 16
    borrowed = []
    for ref in sorted(captured, key=sizes.__getitem__):
        room -= sizes[ref]
        if room >= 0:
            leaves[ref] = copy_inputs(leaves[ref])
        else:
            borrowed.append((leaves[ref], internals.version(leaves[ref])))
    return replace(program, leaves=leaves, borrowed=borrowed)
