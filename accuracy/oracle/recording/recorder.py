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
from accuracy.oracle.program import Program, Ref, Slot, collect, needed_steps, tensors_of
from accuracy.oracle.recording import shortcuts
from accuracy.oracle.recording.calls import Calls
from accuracy.oracle.recording.isolation import copy_inputs, isolated, uncompiled
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.operators import Operators
from accuracy.oracle.recording.provenance import Provenance
from accuracy.oracle.recording.trace import ADVICE, Trace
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
            program = _trace(
                fn, args, keywords, cleanup, quick=quick, originals=tensors_of(originals)
            )
    except _Raised as raised:
        raise AccuracyError(f"fn raised {describe(raised.error)}") from raised.error
    except _NeedsEager:
        return record(fn, inputs, kwargs)
    if not program.outputs:
        kind = type(program.result).__name__
        raise AccuracyError(f"fn returned no tensor (it returned a {kind}); {ADVICE}")
    with torch.inference_mode(False):
        return _checked(_with_own_leaves(program, tensors_of(originals)), quick)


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
            return _trace(definition, args, kwargs, cleanup, derived=not trusted)
        except _Raised as raised:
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
) -> Program:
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
    return Program(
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


def same_values(a: Tensor, b: Tensor) -> bool:
    """Equal element by element, with NaN equal to NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided or b.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    if _is_words(a) and _is_words(b):
        words = (x.detach().view(-1).view(torch.int64) for x in (a, b))
        if torch.equal(*words):
            return True
    if a.dtype.itemsize == 1 and a.is_floating_point():
        a, b = a.float(), b.float()
    if a.dtype == torch.complex32:
        a, b = a.to(torch.complex64), b.to(torch.complex64)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _is_words(x: Tensor) -> bool:
    """Whether a tensor is large, and can be read eight bytes at a time."""
    if x.numel() < 2**16 or not (x.is_floating_point() and internals.has_plain_memory(x)):
        return False
    whole = x.nbytes % 8 == 0 and x.storage_offset() * x.itemsize % 8 == 0
    return whole and x.is_contiguous() and not x.is_neg()


def _checked(program: Program, quick: bool) -> Program:
    """Outputs that a replay does not reproduce were made by something that was not recorded."""
    expected = tensors_of(program.result)
    reason = f"a replay does not give fn's result, so it computes outside torch; {ADVICE}"

    def differing(outputs: list[Tensor], others: list[Tensor]) -> list[int]:
        pairs = enumerate(zip(program.outputs, outputs, others, strict=True))
        return [
            place
            for place, (ref, a, b) in pairs
            if ref not in program.undefined and not same_values(a, b)
        ]

    def replay() -> list[Tensor]:
        return program.replay(eager=shortcuts.call) if quick else program.replay()

    try:
        replayed = replay()
        wrong = differing(replayed, expected)
        if wrong:  # atomic additions give other bits on each run, and LAPACK at each address
            lapack = any("linalg" in step.name for step in program.steps)
            varying = wrong if lapack else differing(replayed, replay())
            wrong = [x for x in wrong if x not in varying or not _is_near(replayed[x], expected[x])]
    except Exception as error:
        wrong, reason = (
            list(range(len(expected))),
            f"the recorded operators could not be replayed ({describe(error)})",
        )
    if not wrong:
        return program
    outputs, leaves, undefined = (
        list(program.outputs),
        dict(program.leaves),
        dict(program.undefined),
    )
    for place in wrong:
        ref = outputs[place] = Ref.like(expected[place])
        leaves[ref], undefined[ref] = (
            expected[place],
            next(iter(program.undefined.values()), reason),
        )
    return replace(program, outputs=outputs, leaves=leaves, undefined=undefined)


def _is_near(a: Tensor, b: Tensor) -> bool:
    if not (a.is_floating_point() or a.is_complex()):
        return False
    return bool((a - b).abs().nan_to_num().max() <= 2**-4 * b.abs().nan_to_num().max())
