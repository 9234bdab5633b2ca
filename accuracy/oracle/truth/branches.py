"""Checking what Python saw of `fn`'s tensors against their true values.

Where the two differ, `fn` is recorded again and is told the truth. An output keeps its value only
if the same steps then compute it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.oracle.program import Look, Looks, Program, Ref, substitute
from accuracy.oracle.recording.checking import same_values, without_value
from accuracy.oracle.room import NoRoom
from accuracy.oracle.truth.result import Precise
from accuracy.words import Status

Settle = Callable[..., Sequence[Precise]]
Answers = Mapping[int, Tensor]

#: Each value that cannot be decided costs a run of `fn` or two.
_MOST_UNDECIDED = 8
_REMEDY = "state the choice with tensors, as torch.where and torch.gather do"


def with_true_branches(program: Program, settle: Settle) -> Program:
    """The program, with each output unknown that Python would compute otherwise from true values.

    `settle` gives the true value of each output of a program.
    """
    looks, program = program.looks, replace(program, looks=None)
    if looks is None or program.undefined.keys() >= set(program.outputs):
        return program
    if not looks.findings:
        truths = settle(looks.values())
        found = dict(zip(looks.seen, truths, strict=True))
        estimated = any(true.status == Status.ESTIMATED for true in truths)
        looks.findings.extend((*_unaffected(looks, found), estimated))
    kept, reason, estimated = looks.findings
    if reason:
        lost = (ref not in kept and ref not in program.undefined for ref in program.outputs)
        program = without_value(program, [k for k, x in enumerate(lost) if x], reason)
    why = "fn branches on a value that is only estimated"
    return replace(program, estimated=why) if estimated else program


def _unaffected(looks: Looks, truths: Mapping[int, Precise]) -> tuple[set[Ref], str]:
    """The outputs that stay as they were recorded, and why any other does not."""
    told: dict[int, Tensor] = {}
    ends: dict[int, tuple[Tensor, Tensor]] = {}
    undecided: list[int] = []
    for index, look in looks.seen.items():
        true = truths[index]
        if look.kind == "shape":
            if true.status == Status.UNKNOWN and not true.known.any():
                return set(), _no_value(look, true)
        elif true.status == Status.UNKNOWN:
            undecided.append(index)
            if len(undecided) > _MOST_UNDECIDED or not _other_answers(look):
                return set(), _no_value(look, true)
        elif not look.ref.is_discrete:
            if (pair := _ends(true, look.value)) is not None:
                if look.kind == "unseen":
                    return set(), _flipped(look)
                ends[index] = pair
        elif not true.accepts(look.value).all():
            if look.kind == "count":
                where = f"the true selection{_at(look)} has another shape than eager's"
                return set(), f"{where}; {_REMEDY}"
            if look.kind == "unseen":
                return set(), _flipped(look)
            told[index] = true.value
    kept, reason = set(looks.program.outputs), ""
    trials: list[tuple[Answers, int | None]] = [(answers, None) for answers in _corners(told, ends)]
    trials += [(told | {k: x}, k) for k in undecided for x in _other_answers(looks.seen[k])]
    for answers, doubted in trials:
        same = _same_outputs(looks, answers, may_raise=doubted is not None)
        if kept - same and not reason:
            look = looks.seen[min(told or ends) if doubted is None else doubted]
            reason = _flipped(look) if doubted is None else _no_value(look, truths[doubted])
        kept &= same
        if not kept:
            break
    return kept, reason


def _ends(true: Precise, seen: Tensor) -> tuple[Tensor, Tensor] | None:
    """Python floats on either side of a true value; None if it is the one that Python saw."""
    value, spread = true.value, true.radius + true.residual.abs()
    if not spread.any() and same_values(value, seen.to(value.device, value.dtype)):
        return None
    if value.is_complex():
        return value - spread * (1 + 1j), value + spread * (1 + 1j)
    low, high = (
        (value + side * spread).nextafter(torch.full_like(value, side * math.inf))
        for side in (-1, 1)
    )
    return low.where(spread > 0, value), high.where(spread > 0, value)


def _corners(told: Answers, ends: Mapping[int, tuple[Tensor, Tensor]]) -> Iterator[Answers]:
    """All low and all high, for thresholds; then by turns, for floats compared with each other."""
    if told and not ends:
        yield told
    for pattern in ((0, 0), (1, 1), (0, 1), (1, 0))[: 2 * min(len(ends), 2)]:
        yield {**told, **{key: ends[key][pattern[k % 2]] for k, key in enumerate(ends)}}


def _other_answers(look: Look) -> list[Tensor]:
    """What else a value that cannot be decided may be, if that can be tried."""
    if look.value.numel() != 1 or look.kind not in ("value", "check"):
        return []
    if look.ref.dtype == torch.bool:
        return [~look.value]
    return [look.value - 1, look.value + 1] if look.kind == "check" and look.ref.is_discrete else []


def _same_outputs(looks: Looks, answers: Answers, *, may_raise: bool) -> set[Ref]:
    old = looks.program
    try:
        new = looks.record_again(answers)
    except NoRoom:
        raise
    except AccuracyError as error:  # a check that only stops fn chooses no other value
        is_check = may_raise or isinstance(error.__cause__, AssertionError)
        return set(old.outputs) if is_check else set()
    others = new.looks.seen if new.looks else {}
    pairing = _Pairing(old, new.looks.program if new.looks else new)
    if len(old.outputs) != len(new.outputs) or min(answers) not in others:
        return set()
    for index, look in others.items():  # a new one would itself be unchecked
        if index not in looks.seen or not pairing.same(looks.seen[index].ref, look.ref):
            return set()
    return {a for a, b in zip(old.outputs, new.outputs, strict=True) if pairing.same(a, b)}


class _Pairing:
    """Which refs of two recordings are computed alike."""

    def __init__(self, old: Program, new: Program) -> None:
        self.old, self.new = old, new
        self.makers = old.makers | new.makers
        self.alike = set(zip(old.inputs, new.inputs, strict=True))

    def same(self, first: Ref, second: Ref) -> bool:
        waiting, met = [(first, second)], set()
        while waiting:
            a, b = pair = waiting.pop()
            if pair in self.alike or pair in met:
                continue
            met.add(pair)
            if a in self.makers and b in self.makers:
                if self._call(a) != self._call(b):
                    return False
                waiting += zip(self.makers[a].operands, self.makers[b].operands, strict=True)
            elif not self._same_leaf(a, b):
                return False
        self.alike |= met
        return True

    def _call(self, ref: Ref) -> tuple[Any, ...]:
        step = self.makers[ref]
        arguments = repr(substitute((step.args, step.kwargs), Ref, lambda _: Ref))
        return step.op, arguments, step.outputs.index(ref), ref.shape, ref.dtype

    def _same_leaf(self, a: Ref, b: Ref) -> bool:
        if a in self.old.undefined:
            return a.shape == b.shape  # nothing is claimed of it
        if a in self.makers or b in self.makers or b in self.new.undefined:
            return False
        constants = a not in self.old.inputs and b not in self.new.inputs
        return constants and same_values(self.old.leaves[a], self.new.leaves[b])


def _at(look: Look) -> str:
    return f" at {look.source}" if look.source else ""


def _flipped(look: Look) -> str:
    return (
        f"rounding changed what Python saw of a tensor{_at(look)}, and with the true value fn "
        f"computes something else; {_REMEDY}"
    )


def _no_value(look: Look, true: Precise) -> str:
    return f"Python looks at a tensor{_at(look)} that has no true value: {true.reason}"
