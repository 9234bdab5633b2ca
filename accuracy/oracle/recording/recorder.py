"""Recording a function as a program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.floats.packing import with_values
from accuracy.oracle.program import (
    Looks,
    Ref,
    Step,
    collect,
    map_tensors,
    needed_steps,
    substitute,
    tensors_of,
)
from accuracy.oracle.recording.calls import Calls
from accuracy.oracle.recording.casts import check_casts, with_casts
from accuracy.oracle.recording.checking import as_run, same_values, unreproduced, without_value
from accuracy.oracle.recording.definitions import Definitions
from accuracy.oracle.recording.isolation import copy_inputs, isolated, uncompiled
from accuracy.oracle.recording.looks import doubtful
from accuracy.oracle.recording.memory import storage_key
from accuracy.oracle.recording.numbers import betas_followed
from accuracy.oracle.recording.operators import Operators
from accuracy.oracle.recording.provenance import Provenance
from accuracy.oracle.recording.result import Placeholder, Recording, Written, opened
from accuracy.oracle.recording.state import captured_tensors
from accuracy.oracle.recording.trace import ADVICE, Trace
from accuracy.oracle.recording.writes import Before
from accuracy.oracle.room import NoRoom, raise_if_out_of_memory
from accuracy.oracle.rules import all_rules
from accuracy.oracle.rules.custom import definition_of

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
    casts: str = "auto",
    *,
    quick: bool = False,
    writes: bool = True,
    checked: bool = True,
) -> Recording:
    """Run `fn` in eager mode, on copies of its inputs, and return what it did.

    If `quick`, the steps are the same but `Recording.result` need not have eager's very bits.
    Without `writes`, what it writes to its inputs is an output only if it returns no tensor.
    Unless `checked`, no replay tests that the steps give the result.
    """
    if not callable(fn):
        raise AccuracyError(f"fn must be a function or a module, not {type(fn).__name__}")
    check_casts(casts)
    session = _Session(fn, (tuple(inputs), keywords_of(kwargs)), casts, writes, quick)
    try:
        program, trace = session.run()
    except _NeedsEager:
        return record(fn, inputs, kwargs, casts, writes=writes)
    if not program.outputs:
        kind = type(program.result).__name__
        raise AccuracyError(
            f"fn returned no tensor (it returned a {kind}) and wrote to no input; {ADVICE}"
        )
    if _needs_definitions(trace, program):
        definitions = Definitions(restating=True, dtypes=trace.definitions.dtypes)
        return _restated(replace(session, quick=False, definitions=definitions), program)
    return session.checked(program, trace) if checked else program


def keywords_of(kwargs: Any) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise AccuracyError(
            f"kwargs must be a dict of fn's keyword arguments, not {type(kwargs).__name__}"
        )
    return dict(kwargs or {})


def record_definition(
    definition: Callable[..., Any], args: Any, kwargs: Any, casts: str = "auto", *, trusted: bool
) -> Recording:
    """Record a function that states an operator's meaning, on tensors of its own."""
    # Each operand needs a storage to itself, or two equal examples would pass for one operand.
    args, kwargs = internals.tree_map_only(
        Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), (args, kwargs)
    )
    with torch.inference_mode(False), ExitStack() as cleanup:
        try:
            trace = _new_trace(cleanup, args, kwargs, derived=not trusted)
            return _trace(trace, definition, args, kwargs, casts if trusted else "ignore")
        except _Raised as raised:
            raise_if_out_of_memory(raised.error, "an operator's definition")
            raise AccuracyError(f"raised {describe(raised.error)}") from raised.error


class _Raised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class _NeedsEager(Exception):
    """A shortcut may have changed what `fn` did."""


@dataclass(frozen=True, eq=False)
class _Session:
    """A call of the user's, and how it is recorded."""

    fn: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    casts: str
    writes: bool
    quick: bool
    definitions: Definitions = field(default_factory=Definitions)

    def run(self, answers: Mapping[int, Tensor] | None = None) -> tuple[Recording, Trace]:
        """Python is told the `answers` in place of the values that it looks at."""
        try:
            with torch.inference_mode(False), isolated(self.fn, inputs=self.arguments) as cleanup:
                args, kwargs = copy_inputs(self.arguments)
                trace = _new_trace(cleanup, args, kwargs)
                trace.quick, trace.answers = self.quick, answers or {}
                trace.definitions = self.definitions
                if self.definitions.restating:
                    cleanup.enter_context(betas_followed())
                return _trace(trace, self.fn, args, kwargs, self.casts, self), trace
        except _Raised as raised:
            raise_if_out_of_memory(raised.error, "fn")
            raise AccuracyError(f"fn raised {describe(raised.error)}") from raised.error
        except (RuntimeError, MemoryError) as error:
            raise_if_out_of_memory(error, "recording fn")
            raise

    def again(self, answers: Mapping[int, Tensor]) -> Recording:
        return replace(self, quick=False).run(answers)[0]

    def checked(self, program: Recording, trace: Trace) -> Recording:
        """With leaves of its own, and without the values that a replay does not reproduce."""
        with torch.inference_mode(False):
            program = _with_own_leaves(program, tensors_of(self.arguments), trace.intact)
            steps = needed_steps(as_run(trace.steps, trace.parts), program.outputs)
            ran = replace(program, steps=steps, leaves=trace.leaves | program.leaves)
            wrong, reason = unreproduced(ran, self.arguments, self.quick)
        if program.looks:
            whole = program.looks.program
            whole = replace(whole, leaves=whole.leaves | program.leaves)
            program = replace(program, looks=replace(program.looks, program=whole))
        return without_value(program, wrong, reason) if wrong else program


def _needs_definitions(trace: Trace, program: Recording) -> bool:
    if trace.definitions.lost_numbers and program.undefined:
        return True
    operators = trace.definitions.operators
    if any(trace.differentiates or internals.schema(op).is_mutable for op in operators):
        return True
    calls = {step.op: step for step in program.steps if step.op in operators}
    return any(map(_branches, calls.values()))


def _branches(step: Step) -> bool:
    """Whether a registered operator's definition may look at values that it has computed."""

    def example(ref: Ref) -> Tensor:
        return torch.ones(ref.shape, dtype=ref.dtype, device=ref.device)

    definition = definition_of(step.op)
    assert definition is not None
    try:
        with isolated(definition):
            examples = substitute((step.args, step.kwargs), Ref, example)
            return record_definition(definition, *examples, trusted=True).looks is not None
    except AccuracyError:
        return True


def _restated(session: _Session, eager: Recording) -> Recording:
    """The steps of `fn` with definitions for its registered operators, beside eager's result."""
    everything = range(len(eager.outputs))
    eager = replace(eager, looks=None)
    try:
        program, trace = session.run()
    except NoRoom:
        raise
    except AccuracyError as error:
        reason = f"with definitions in place of its registered operators, {error}"
        return without_value(eager, everything, reason)
    shapes = ([(ref.shape, ref.dtype) for ref in x.outputs] for x in (program, eager))
    if next(shapes) != next(shapes) or program.written != eager.written:
        reason = "a registered operator's definition returns or writes other tensors than it does"
        return without_value(eager, everything, reason)
    if (op := session.definitions.missed) and trace.differentiates:
        reason = f"{op} is called where autograd cannot follow its definition, as in TorchScript"
        return without_value(eager, everything, reason)
    return session.checked(program, trace).restating(eager)


def _new_trace(cleanup: ExitStack, args: Any, kwargs: Any, *, derived: bool = False) -> Trace:
    all_rules()  # loaded outside the modes
    scalars = collect((args, kwargs), float)
    return Trace(cleanup, Provenance(sys._getframe(1)), scalars, derived=derived)


def _trace(
    trace: Trace,
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    casts: str,
    session: _Session | None = None,
) -> Recording:
    """`session` is None for a definition, which is no call of the user's."""
    tensors = tensors_of((args, kwargs))
    given, layout = internals.tree_flatten((args, kwargs))
    call = [Placeholder(x.requires_grad) if isinstance(x, Tensor) else x for x in given], layout
    inputs = [trace.read(tensor) for tensor in tensors]
    own = {storage_key(tensor) for tensor in tensors if internals.has_plain_memory(tensor)}
    for tensor, ref in zip(tensors, inputs, strict=True):
        if internals.has_plain_memory(tensor):
            trace.memory.hold(tensor, ref)
    before = Before(args, kwargs)
    watch = trace.strangers.watching(captured_tensors(fn)) if session else nullcontext()
    try:
        with uncompiled(), watch, Calls(trace), Operators(trace):
            result = with_values(opened(fn(*args, **kwargs))) if session else fn(*args, **kwargs)
    except Exception as error:
        raise (_NeedsEager if trace.took_shortcut else _Raised(error)) from error
    if trace.looked_after_shortcut:
        raise _NeedsEager
    if any(x.is_quantized or x.is_meta or x.is_nested for x in tensors_of(result)):
        raise AccuracyError(
            "fn returned a quantized, nested or meta tensor; return plain tensors instead, "
            "as dequantize() and unbind() give"
        )
    trace.strangers.meet(tensors_of(result))
    if session:
        changed = _changed_unseen(trace, tensors_of(session.arguments), tensors, inputs)
        if (session.writes or not tensors_of(result)) and (
            written := before.written(trace.memory, changed)
        ):
            result = Written(result, written)
    outputs = [trace.read(tensor) for tensor in tensors_of(result)]
    result = map_tensors(lambda x: _kept(trace, x), result)
    mutated = [tensor for key, tensor in trace.mutated.items() if key not in own]
    mutated += [
        x
        for x, gradient in trace.gradients.values()
        if x.grad is not gradient and storage_key(x) not in own
    ]
    _doubt_strangers(trace, inputs, outputs)
    trace.steps[:] = with_casts(trace.steps, casts)
    whole = Recording(
        trace.steps,
        inputs,
        outputs,
        trace.leaves,
        trace.undefined,
        tensors_of(result),
        function=fn,
        call=call,
        result=result,
        mutated=mutated,
    )
    program = whole.pruned()
    if seen := doubtful(trace.looks, trace.steps, trace.undefined):
        whole = whole.pruned(look.ref for look in seen.values())
        again = session.again if session else lambda answers: program
        return replace(program, looks=Looks(seen, whole, again))
    return program


def _kept(trace: Trace, tensor: Tensor) -> Tensor:
    """A result must outlive the restoring of external memory, and not alias a leaf."""
    shared = internals.has_plain_memory(tensor) and trace.memory.contents(tensor).external
    copy = shared or internals.is_symbolic_zero(tensor)
    return tensor.detach().clone() if copy else tensor.detach()


def _doubt_strangers(trace: Trace, inputs: list[Ref], outputs: list[Ref]) -> None:
    for ref in trace.strangers.made_unseen(trace.mutated):
        if ref not in inputs:
            trace.undefined.setdefault(ref, _PASSING)
    steps = needed_steps(trace.steps, outputs)
    read = {*outputs, *(ref for step in steps for ref in step.operands)}
    floats = {ref for ref in inputs if not ref.is_discrete}
    # A CUDA graph takes its inputs through captured memory, and leaves its results in more.
    handed_over = any(x.is_cuda for x in trace.mutated.values()) and any(
        step.called == "copy_" and floats & {*step.operands} for step in trace.steps
    )
    if floats and floats.isdisjoint(read) and (handed_over or all(step.moves for step in steps)):
        for ref in trace.strangers.read.keys() & read - {*inputs}:
            trace.undefined.setdefault(ref, _UNSEEN)


def _changed_unseen(
    trace: Trace, originals: list[Tensor], copies: list[Tensor], inputs: list[Ref]
) -> set[int]:
    """The identities of the inputs' copies that changed though no operator wrote to them."""
    found = set()
    for original, copy, ref in zip(originals, copies, inputs, strict=True):
        if _parted(trace, original, copy):
            raise AccuracyError(
                "fn captures a tensor that is also its input, and writes to it or takes its "
                "gradient; it runs on copies of its inputs, so leave that tensor out of them"
            )
        if ref in trace.undefined or trace.memory.was_written(trace.leaves[ref]):
            continue
        if same_values(trace.leaves[ref], original):
            trace.intact.add(ref)
        else:
            found.add(id(copy))
    return found


def _parted(trace: Trace, original: Tensor, copy: Tensor) -> bool:
    """Whether it mattered that `fn` reached an input both as its copy and as itself."""
    if not (internals.has_plain_memory(original) and trace.memory.knows(original)):
        return False
    _, gradient = trace.gradients.get(id(original), (None, None))
    accumulated = id(original) in trace.gradients and original.grad is not gradient
    written = storage_key(original) in trace.mutated or storage_key(copy) in trace.mutated
    return written or accumulated or id(copy) in trace.differentiated


def _with_own_leaves(
    program: Recording, originals: Sequence[Tensor], intact: set[Ref]
) -> Recording:
    leaves, room = dict(program.leaves), _COPIED_BYTES
    for ref, original in zip(program.inputs, originals, strict=True):
        if not (ref in intact or ref in program.undefined or same_values(leaves[ref], original)):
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
