"""What an input is to `fn`, as far as its values and the recorded steps show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.floats import FORMATS
from accuracy.inputs.layouts import can_lay_out
from accuracy.oracle.program import Program, Ref, Step, collect, tensors_of
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.rules import find_rule
from accuracy.oracle.rules.axes import arguments_of

_REALS = {fmt.dtype for fmt in FORMATS if fmt.has_sign} | {torch.complex64, torch.complex128}
_INDICES = ("index", "indices", "target", "offsets")
_SORTED = ("sorted_sequence", "boundaries")
#: An integer that reaches one of these is no plain number, and a kernel may rely on its sign. Each
#: has the names of arguments, or else of operators with the argument that counts.
_NO_NUMBERS = {
    "an index": (*_INDICES, *_SORTED, "bincount.self", "histc.self"),
    "a count": ("repeats", "exponent", "ldexp.other", "reciprocal.self"),
    "a divisor": ("div.other", "floor_divide.other", "remainder.other", "fmod.other"),
    "a position": ("angle", "sin.self", "cos.self"),
    "a shift": ("__lshift__.other", "bitwise_left_shift.other")
    + ("__rshift__.other", "bitwise_right_shift.other"),
    "bits": ("bitwise_and", "bitwise_or", "bitwise_xor"),
}


@dataclass(frozen=True)
class Role:
    #: A "signed" input has integers that `fn` only computes with, so they take both signs.
    kind: Literal["real", "mask", "integer", "signed", "fixed"]
    #: What a kernel may rely on in a real tensor, since every caller's has it.
    habit: Literal["", "probabilities", "log-probabilities", "repeated halves"] = ""
    #: An index stays under this, and a length at or under it.
    limit: int | None = None
    is_index: bool = False
    #: Values to which `fn` gives a meaning of their own, such as `ignore_index`.
    specials: tuple[int, ...] = ()
    #: It becomes an index in a way that was not followed, so no size may change.
    is_opaque: bool = False
    #: Sizes that its values speak of, as offsets do of their total.
    holds: tuple[int, ...] = ()


def role_of(x: Tensor, program: Program | None = None, ref: Ref | None = None) -> Role:
    if not can_lay_out(x) or not internals.has_plain_memory(x):
        return Role("fixed")
    x, uses = x.detach(), list(_uses(program, ref)) if program and ref else []
    if x.dtype == torch.bool:
        return Role("mask")
    if x.is_floating_point() or x.is_complex():
        ordered = x.dtype not in _REALS or any(name in _SORTED for _, name, _ in uses)
        return Role("fixed") if ordered else _of_reals(x, is_input=ref is not None)
    if not (program and ref):
        return Role("fixed")
    return Role("signed") if _is_signed(x, ref, program) else _of_integers(x, uses, program)


def _is_signed(x: Tensor, ref: Ref, program: Program) -> bool:
    if not x.dtype.is_signed or (x.amin() >= 0 and x.amax() <= 1):
        return False
    uses = list(_uses(program, ref, through_floats=True))
    for step, name, is_direct in uses:
        operator, result = step.name.removeprefix("aten."), step.outputs[0]
        names = {name, operator, f"{operator}.{name}"}
        is_length = result.dtype == torch.bool and result.shape.numel() > x.numel()
        is_label = is_direct and operator in ("eq", "ne", "isin")
        is_packed = operator == "view" and "dtype" in arguments_of(step)
        if is_length or is_label or is_packed or any(map(names.intersection, _NO_NUMBERS.values())):
            return False
    # What Python reads of it, as the end of a slice, is in no step but shows in their shapes.
    negated = [-program.leaves[k] if k is ref else program.leaves[k] for k in program.inputs]
    try:
        again = record(program.function, *program.arguments(negated), checked=False)
    except AccuracyError:
        return False
    finite = [all(map(is_finite, tensors_of(run.result))) for run in (program, again)]
    return bool(uses) and finite[0] <= finite[1] and _outline(again) == _outline(program)


def _outline(program: Program) -> list[torch.Size]:
    return [ref.shape for step in program.steps for ref in step.outputs]


def is_finite(x: Tensor) -> bool:
    x = x.detach().to_dense()
    return not x.is_floating_point() or bool((x.float() if x.itemsize == 1 else x).isfinite().all())


def _of_reals(x: Tensor, is_input: bool) -> Role:
    if x.is_complex() or not x.ndim or x.shape[-1] < 2 or not is_input:
        return Role("real")
    x, half = x.double(), x.shape[-1] // 2
    if x.amin() < x.amax() and x.numel() > 4:
        if x.amin() >= 0 and (x.sum(-1) - 1).abs().amax() < 2**-6:
            return Role("real", "probabilities")
        if x.logsumexp(-1).abs().amax() < 2**-6 and x.isfinite().all():
            return Role("real", "log-probabilities")
        if ((x == x.amin()) | (x == x.amax())).all():
            return Role("mask")
        if half > 1 and torch.equal(x[..., :half], x[..., half:]):  # as a rotary table has
            return Role("real", "repeated halves")
    return Role("real") if x.isfinite().all() else Role("fixed")


def _of_integers(x: Tensor, uses: list[tuple[Step, str, bool]], program: Program) -> Role:
    specials: list[Any] = []
    x, limits, opaque = x.long(), [], False
    for step, name, is_direct in uses:
        arguments = arguments_of(step)
        if name in _INDICES and step.operands[0].dtype != torch.bool:
            limit = _limit(step, name) if is_direct else None
            limits += [limit] if limit else []
            opaque |= limit is None and not _is_guarded(uses)
            specials += [arguments.get("ignore_index"), arguments.get("padding_idx")]
            specials = [k for k in specials if k is not None and (k != -1 or name == "target")]
        elif is_direct and step.outputs[0].dtype == torch.bool:
            specials += collect(step.args, int)
    flat = x.flatten()
    steps = flat.diff()
    if x.ndim == 1 and len(x) > 2 and (steps >= 0).all() and (steps > 1).any() and not limits:
        return Role("fixed", is_opaque=opaque, holds=(int(flat[-1]), len(x)))  # offsets
    if opaque or any(name in _SORTED for _, name, _ in uses):
        return Role("fixed", is_opaque=opaque)
    if not limits and x.amax() == 1 and x.amin() >= 0 and x.numel() > 1:
        return Role("mask")
    if not limits:  # a length is at most the size that it is compared with
        sizes = {size for ref in program.inputs for size in ref.shape if size >= x.amax() > 0}
        compared = any(step.outputs[0].dtype == torch.bool for step, _, _ in uses)
        indexed = [n for step, name, _ in uses if name in _INDICES and (n := _limit(step, name))]
        if indexed:
            return Role("integer", "", min(indexed), True, tuple(dict.fromkeys(specials)))
        return Role("integer", limit=min(sizes) if sizes and compared and x.amin() > 0 else None)
    return Role("integer", "", min(limits), True, tuple(dict.fromkeys(specials)))


def _is_guarded(uses: list[tuple[Step, str, bool]]) -> bool:
    """Whether all that is done to it is to replace or drop some values, as for `ignore_index`."""
    guards = ("aten.where", "aten.masked_fill", "aten.clamp", "aten.clamp_min", "aten.index")
    makers = (step for step, name, _ in uses if _passes_on(step, name))
    return all(step.moves or step.name in (*guards, "aten._to_copy") for step in makers)


def _passes_on(step: Step, name: str) -> bool:
    result = step.outputs[0]
    return result.is_discrete and result.dtype != torch.bool and name not in _INDICES


def _uses(program: Program, source: Ref, *, through_floats: bool = False) -> Iterator[tuple[Step, str, bool]]:
    """Each step that reads it or integers made of it, the argument's name, and if it is itself."""
    direct = {source: True}
    for step in program.steps:
        known = isinstance(step.op, internals.OpOverload) or find_rule(step.op)
        if not known or direct.keys().isdisjoint(step.operands):
            continue
        for name, argument in arguments_of(step).items():
            for ref in direct.keys() & collect(argument, Ref):
                yield step, name, direct[ref]
                relays = step.moves or step.name == "aten._to_copy"
                goes_on = relays or (through_floats and step.outputs[0].dtype != torch.bool)
                if _passes_on(step, name) or (goes_on and name not in _INDICES):
                    direct |= dict.fromkeys(step.outputs, direct[ref] and relays)


def _limit(step: Step, name: str) -> int | None:
    """The size of the dimension that an index points into."""
    arguments, shape = arguments_of(step), step.operands[0].shape
    if name == "target":
        return shape[min(1, len(shape) - 1)]
    if name == "index" and isinstance(arguments.get("dim"), int) and shape:
        return shape[arguments["dim"]]
    if name == "indices" and step.name == "aten.embedding":
        return shape[0]
    if name == "indices" and isinstance(arguments[name], list | tuple):
        places = [dim for dim, index in enumerate(arguments[name]) if index is not None]
        return shape[places[0]] if len(places) == 1 else None
    return None
