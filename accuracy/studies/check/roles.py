"""What an input is to `fn`, as far as its values and the recorded steps show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError
from accuracy.floats import FORMATS
from accuracy.floats.dtypes import is_finite
from accuracy.inputs.layouts import can_lay_out
from accuracy.oracle.program import Program, Ref, Step, collect
from accuracy.oracle.recording.recorder import record
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.rules import Trait, find_rule, has_trait
from accuracy.oracle.rules.axes import arguments_of

_REALS = {fmt.dtype for fmt in FORMATS if fmt.has_sign} | {torch.complex64, torch.complex128}
_INDICES = ("index", "indices", "target", "offsets")
_SORTED = ("sorted_sequence", "boundaries")
#: An integer that reaches one of these is no plain number, and a kernel may rely on its range.
#: Each is the name of an argument, of an operator, or of both.
_NO_NUMBERS = {
    *(*_INDICES, *_SORTED, "bincount.self", "histc.self"),  # indices
    *("repeats", "exponent", "ldexp.other"),  # counts
    *("div.other", "floor_divide.other", "remainder.other", "fmod.other", "reciprocal"),  # divisors
    *("sin", "cos", "angle"),  # positions
    *("__lshift__.other", "__rshift__.other"),
    *("bitwise_left_shift.other", "bitwise_right_shift.other"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "view.dtype"),  # packed codes
}
#: For a comparison with k, what to add to k for a value on its other side.
_ACROSS = {"ge": -1, "lt": -1, "gt": 1, "le": 1}


@dataclass(frozen=True)
class TensorRole:
    #: A "number" is an integer that `fn` only computes with, so it takes both signs.
    kind: Literal["real", "mask", "integer", "number", "fixed"]
    #: What a kernel may rely on in a real tensor, since every caller's has it.
    habit: Literal["", "probabilities", "log-probabilities", "repeated halves", "definite"] = ""
    #: An index stays under this, and a length at or under it.
    limit: int | None = None
    is_index: bool = False
    #: Values to which `fn` gives a meaning of their own, such as `ignore_index`.
    specials: tuple[int, ...] = ()
    #: It becomes an index in a way that was not followed, so no size may change.
    is_opaque: bool = False
    #: Sizes that its values speak of, as offsets do of their total.
    holds: tuple[int, ...] = ()


class _Use(NamedTuple):
    """A step that reads an input, or what is made of it."""

    step: Step
    #: The argument's name, and the tensor that it holds.
    name: str
    ref: Ref
    #: Whether that has the input's very values.
    is_direct: bool

    @property
    def operator(self) -> str:
        return self.step.name.removeprefix("aten.")

    @property
    def compares(self) -> bool:
        return self.step.outputs[0].dtype == torch.bool and self.name not in _INDICES

    def compares_with_more(self, x: Tensor) -> bool:
        """As a length is compared with each position, and a label with each class."""
        return self.compares and self.step.outputs[0].shape.numel() > x.numel()


def role_of(x: Tensor, program: Recording | None = None, ref: Ref | None = None) -> TensorRole:
    if not can_lay_out(x) or not internals.has_plain_memory(x):
        return TensorRole("fixed")
    x, uses = x.detach(), list(_uses(program, ref)) if program and ref else []
    if x.dtype == torch.bool:
        return TensorRole("mask")
    if x.is_floating_point() or x.is_complex():
        if x.dtype not in _REALS or any(use.name in _SORTED for use in uses):
            return TensorRole("fixed")
        if any("linalg" in use.operator for use in uses) and _is_definite(x):
            return TensorRole("real", "definite")
        return _of_reals(x, is_input=ref is not None)
    if not (program and ref):
        return TensorRole("fixed")
    is_number = _is_number(x, ref, program)
    limits = torch.iinfo(x.dtype)
    specials = (k for use in uses for k in _specials(use, is_number) if k is not None)
    role = TensorRole("number") if is_number else _of_integers(x.long(), uses, program)
    return replace(role, specials=tuple({k: 0 for k in specials if limits.min <= k <= limits.max}))


def _is_definite(x: Tensor) -> bool:
    if x.is_complex() or x.ndim < 2 or x.shape[-1] != x.shape[-2] or not torch.allclose(x, x.mT):
        return False
    return not torch.linalg.cholesky_ex(x.double()).info.any()


def _specials(use: _Use, is_number: bool) -> list[int | None]:
    arguments = arguments_of(use.step)
    if use.name in _INDICES:
        padding = arguments.get("padding_idx")
        return [arguments.get("ignore_index"), None if padding == -1 else padding]
    if use.is_direct and use.compares and use.ref.dtype != torch.bool:
        found = collect(arguments.get("other"), int)
        return [k + step for k in found for step in (0, _ACROSS.get(use.operator, 0))]
    saturates = is_number and use.ref.is_discrete
    return collect([arguments.get("min"), arguments.get("max")], int) if saturates else []


def _is_number(x: Tensor, ref: Ref, program: Recording) -> bool:
    if _is_mask(x.long()):
        return False
    uses = list(_uses(program, ref, through_floats=True))
    for use in uses:
        names = {use.name, use.operator, f"{use.operator}.{use.name}"}
        names.add(str(use.step.op).removeprefix("aten."))
        is_label = use.is_direct and use.operator in ("eq", "ne", "isin")
        if names & _NO_NUMBERS or is_label or use.compares_with_more(x):
            return False
    # What Python reads of it, as the end of a slice, is in no step but shows in their shapes.
    others = list(program.given)
    others[program.inputs.index(ref)] = (-x.long()).to(x.dtype)
    try:
        again = record(program.function, *program.arguments(others), checked=False)
    except AccuracyError:
        return False
    finite = [all(map(is_finite, run.eager)) for run in (program, again)]
    return bool(uses) and finite[0] <= finite[1] and _outline(again) == _outline(program)


def _is_mask(x: Tensor) -> bool:
    return x.numel() > 1 and bool(((x == 0) | (x == 1)).all())


def _outline(program: Program) -> list[torch.Size]:
    return [ref.shape for step in program.steps for ref in step.outputs]


def _of_reals(x: Tensor, is_input: bool) -> TensorRole:
    if x.is_complex() or not x.ndim or x.shape[-1] < 2 or not is_input:
        return TensorRole("real")
    x, half = x.double(), x.shape[-1] // 2
    if x.amin() < x.amax() and x.numel() > 4:
        if x.amin() >= 0 and (x.sum(-1) - 1).abs().amax() < 2**-6:
            return TensorRole("real", "probabilities")
        if x.logsumexp(-1).abs().amax() < 2**-6 and x.isfinite().all():
            return TensorRole("real", "log-probabilities")
        if ((x == x.amin()) | (x == x.amax())).all():
            return TensorRole("mask")
        if half > 1 and torch.equal(x[..., :half], x[..., half:]):  # as a rotary table has
            return TensorRole("real", "repeated halves")
    return TensorRole("real") if x.isfinite().all() else TensorRole("fixed")


def _of_integers(x: Tensor, uses: list[_Use], program: Program) -> TensorRole:
    indices = [u for u in uses if u.name in _INDICES and u.step.operands[0].dtype != torch.bool]
    limits = [limit for use in indices if (limit := _limit(use))]
    direct = [use for use in indices if use.is_direct and _limit(use)]
    opaque = len(direct) < len(indices) and not _is_guarded(uses)
    steps = x.flatten().diff()
    if x.ndim == 1 and len(x) > 2 and (steps >= 0).all() and (steps > 1).any() and not direct:
        return TensorRole("fixed", is_opaque=opaque, holds=(int(x[-1]), len(x)))  # offsets
    # On a CPU, `fn` refuses an index that leaves its range, and no harm is done.
    if opaque and x.is_cpu and _maps_each_alone(uses):
        return TensorRole("integer", holds=tuple(limits))
    if opaque or any(use.name in _SORTED for use in uses):
        return TensorRole("fixed", is_opaque=opaque)
    if _is_mask(x) and not direct:
        return TensorRole("mask")
    if limits:
        return TensorRole("integer", limit=min(limits), is_index=True)
    # A length is at most the size that it is compared with, and a label is under it.
    compared = {use.operator for use in uses if use.compares_with_more(x)}
    is_label = bool(compared) and compared <= {"eq", "ne"}
    sizes = {size for ref in program.inputs for size in ref.shape if size >= x.amax() + is_label}
    if compared and sizes and x.amin() >= 0:
        return TensorRole("integer", limit=min(sizes), is_index=is_label)
    return TensorRole("integer")


def _is_guarded(uses: list[_Use]) -> bool:
    """Whether all that is done to it is to replace or drop some values, as for `ignore_index`."""
    makers = (use.step for use in uses if _passes_on(use.step, use.name))
    return all(has_trait(step, Trait.COPIES | Trait.SELECTS) for step in makers)


def _maps_each_alone(uses: list[_Use]) -> bool:
    """Whether each value becomes an index whatever the others are, as in `table[codes & 15]`."""
    own = {use.ref for use in uses}
    makers = (use.step for use in uses if _passes_on(use.step, use.name))
    return all(
        (step.pointwise or has_trait(step, Trait.COPIES)) and own.issuperset(step.operands)
        for step in makers
    )


def _passes_on(step: Step, name: str) -> bool:
    result = step.outputs[0]
    return result.is_discrete and result.dtype != torch.bool and name not in _INDICES


def _uses(program: Program, source: Ref, *, through_floats: bool = False) -> Iterator[_Use]:
    """Each step that reads it, or integers made of it. Masks made of it are not followed."""
    direct = {source: True}
    for step in program.steps:
        known = isinstance(step.op, internals.OpOverload) or find_rule(step.op)
        if not known or direct.keys().isdisjoint(step.operands):
            continue
        for name, argument in arguments_of(step).items():
            for ref in direct.keys() & collect(argument, Ref):
                yield _Use(step, name, ref, direct[ref])
                relays = has_trait(step, Trait.COPIES)
                goes_on = relays or (through_floats and step.outputs[0].dtype != torch.bool)
                if _passes_on(step, name) or (goes_on and name not in _INDICES):
                    direct |= dict.fromkeys(step.outputs, direct[ref] and relays)


def _limit(use: _Use) -> int | None:
    """The size of the dimension that an index points into."""
    step, name = use.step, use.name
    arguments, shape = arguments_of(step), step.operands[0].shape
    if name == "target":
        return shape[min(1, len(shape) - 1)]
    if name == "index" and isinstance(arguments.get("dim"), int) and shape:
        return shape[arguments["dim"]]
    if name == "indices" and has_trait(step, Trait.LOOKS_UP) and "weight" in arguments:
        return shape[0]
    if name == "indices" and isinstance(arguments[name], list | tuple):
        place = arguments[name].index(use.ref)
        masks = [k for k in collect(arguments[name][:place], Ref) if k.dtype == torch.bool]
        return shape[place + sum(len(mask.shape) - 1 for mask in masks)]
    return None
