"""The program behind each of two operands, from the tensors that they share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from accuracy.analysis.disputes.closeness import Closeness
from accuracy.analysis.disputes.size import check_operand, check_steps
from accuracy.floats import dtype_name
from accuracy.floats.dtypes import narrows
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.oracle.program import Program, Ref, Step, needed_steps, rewired, substitute
from accuracy.oracle.recording.casts import with_casts
from accuracy.oracle.recording.checking import is_near, same_values
from accuracy.oracle.recording.script import BY_POINTER, Operand, Script
from accuracy.oracle.rules import Trait, has_trait

_AFFINE = Trait.MOVES | Trait.ADDS | Trait.SCALES | Trait.NEGATES
#: A kernel's wrapper may go on for so many steps, as when it adds up partial sums.
_WRAPPER = 3


@dataclass(frozen=True, eq=False)
class Side:
    """One operand. A "program" computes it from what is shared, and a "kernel" does so out of
    sight. "data" may be a reference that is right where the other's program is not."""

    kind: Literal["program", "kernel", "data"]
    #: In the dtype that it had before the test widened it.
    value: Tensor
    device: str
    program: Program | None = None
    #: Why it has no program.
    reason: str = ""
    #: What the test itself allows it, by PyTorch's switches, autocast or casting its inputs.
    numerics: Numerics = STANDARD
    #: The shared inputs that it was given in a narrower dtype.
    narrowed: dict[Ref, torch.dtype] = field(default_factory=dict)


class Asserted(Protocol):
    """One comparison that a test makes."""

    @property
    def operands(self) -> tuple[Operand, Operand]: ...

    @property
    def closeness(self) -> Closeness | None: ...

    def is_own(self, source: str) -> bool:
        """Whether a source line is the test's, as opposed to that of a function that it calls."""

    def is_beside(self, source: str) -> bool:
        """Whether a source line is in the test's folder, as opposed to a library."""


def sides_of(script: Script, test: Asserted) -> tuple[Side, Side]:
    for operand in test.operands:
        check_operand(operand.value)
    graph = _Graph(script, test)
    return graph.side(0), graph.side(1)


def is_cast(step: Step) -> bool:
    return has_trait(step, Trait.CAST)


def is_exact(step: Step) -> bool:
    """Whether it only moves or widens."""
    if not is_cast(step):
        return step.moves
    (source,), (target,) = step.operands, step.outputs
    alike = source.dtype.is_floating_point and target.dtype.is_floating_point
    return source.dtype == target.dtype or (alike and not narrows(source.dtype, target.dtype))


def program_of(
    steps: list[Step], outputs: list[Ref], leaves: dict[Ref, Tensor], why: Any
) -> Program:
    """Its inputs are the leaves that are no lone numbers. `why` has the undefined ones."""
    used = dict.fromkeys([*(ref for step in steps for ref in step.operands), *outputs])
    own = {ref: leaves[ref] for ref in used if ref in leaves}
    undefined = {ref: why[ref] for ref in own if ref in why}
    known = [ref for ref in own if ref not in undefined]
    inputs = [ref for ref in known if ref.shape] or known
    return Program(steps, inputs, outputs, own, undefined)


class _Graph:
    def __init__(self, script: Script, test: Asserted) -> None:
        self.script, self.test, refs = script, test, [x.ref for x in test.operands]
        self._same: dict[Ref, Ref] = {}
        self.makers = {ref: step for step in script.steps for ref in step.outputs}
        self._merge(self._behind(refs))
        self.refs = [self._same.get(ref, ref) for ref in refs]
        # An operand that was made an array early was not handed to the other's kernel.
        cores = {self._core(ref) for ref in self.refs}
        skipped = {ref for ref in cores if ref in self.makers or ref in script.opaque}
        self.reach = [self._behind([ref], skipped) for ref in self.refs]
        shared = self.reach[0].keys() & self.reach[1].keys()
        self.shared = {ref for ref in shared if not self._is_passed_on(ref)}

    def _sources(self, ref: Ref) -> Iterator[Ref]:
        return (self._same.get(x, x) for x in self.script.opaque.get(ref, ()))

    def _behind(self, refs: Iterable[Ref], skipped: Collection[Ref] = ()) -> dict[Ref, None]:
        """All that they depend on, through foreign code too."""
        found: dict[Ref, None] = {}
        wanted = list(refs)
        while wanted:
            if (ref := wanted.pop()) not in found:
                found[ref] = None
                wanted += self.makers[ref].operands if ref in self.makers else ()
                wanted += (
                    x for x in self._sources(ref) if not skipped or self._core(x) not in skipped
                )
        return found

    def _merge(self, needed: Collection[Ref]) -> None:
        """Equal inputs are one, as after the same seed, and so are their equal views and casts."""
        script, same = self.script, self._same
        alike: dict[Any, list[Ref]] = {}
        for ref, value in script.leaves.items():
            if ref in needed and ref not in script.undefined:
                key = (
                    ref.shape,
                    ref.dtype,
                    ref.device,
                    repr(value[(0,) * value.ndim] if value.numel() else 0),
                )
                others = alike.setdefault(key, [])
                if twin := next((x for x in others if same_values(script.leaves[x], value)), None):
                    same[ref] = twin
                else:
                    others.append(ref)
        self.steps: list[Step] = []
        self.autocast: set[Step] = set()
        seen: dict[Any, Step] = {}
        for old in script.steps:
            if not any(ref in needed for ref in old.outputs):
                continue
            step = rewired(old, same)
            if step.moves or is_cast(step):
                call = step.op, step.slots, repr(substitute((step.args, step.kwargs), Ref, id))
                if (first := seen.setdefault(call, step)) is not step:
                    same.update(zip(step.outputs, first.outputs, strict=True))
                    continue
            self.steps.append(step)
            self.autocast.update([step] * (old in script.autocast))
        self.makers = {ref: step for step in self.steps for ref in step.outputs}

    def _is_passed_on(self, ref: Ref) -> bool:
        """Such a value is no input, lest half-precision data pass for wider data."""
        step = self.makers.get(ref)
        return step is not None and is_exact(step)

    def _tail(self, ref: Ref) -> Iterator[Step]:
        """The last steps, for as long as they only move or widen one tensor."""
        while (step := self.makers.get(ref)) and is_exact(step) and step.operands:
            floats = [x for x in step.operands if not x.is_discrete] or step.operands
            if len(floats) > 1:
                return
            yield step
            ref = floats[0]

    def _core(self, ref: Ref) -> Ref:
        for step in self._tail(ref):
            ref = next((x for x in step.operands if not x.is_discrete), step.operands[0])
        return ref

    def _prepared(self, ref: Ref, theirs: Collection[Ref]) -> bool:
        """Whether it is a scaled random tensor cast to its dtype, as a test makes its inputs."""
        step = self.makers.get(ref)
        if not (step and is_cast(step)):
            return False
        while step and len(step.operands) == 1 and has_trait(step, _AFFINE):
            step = self.makers.get(ref := step.operands[0])
        return ref in self.script.random and ref not in theirs

    def side(self, place: int) -> Side:
        value, closeness = self.test.operands[place].value, self.test.closeness
        script, ref, theirs = self.script, self.refs[place], self.reach[1 - place]
        mine = self.reach[place]
        given = self.shared | {x for x in mine if x is not ref and self._prepared(x, theirs)}
        steps = needed_steps(self.steps, [ref], given)
        read = dict.fromkeys([ref, *(x for step in steps for x in step.operands)])
        own = [s for s in self.steps if s.outputs[0] in mine and s.outputs[0] not in theirs]
        device = next((x.device.type for x in mine if x.device.type != "cpu"), "cpu")
        narrowed = {
            self._core(step.operands[0]): step.dtype
            for step in own
            if is_cast(step) and narrows(step.operands[0].dtype, step.outputs[0].dtype)
            if self._core(step.operands[0]) in self.shared
            if step in self.autocast or self.test.is_own(step.source)
        }
        native = self._native(place)
        # A test that casts wide inputs down asks for the narrow dtype's accuracy. But with a wide
        # result and a wide dtype's tolerance, the cast may as well be the fault.
        narrowest = min((x.dtype.itemsize for x in self.shared if not x.is_discrete), default=0)
        if closeness and value.itemsize >= narrowest and self.autocast.isdisjoint(own):
            narrowed = {x: dtype for x, dtype in narrowed.items() if not closeness.is_beyond(dtype)}
            if native and native.itemsize < narrowest and closeness.is_beyond(native):
                native = None
        declared = [x.numerics for step in own for x in step.declarations if x.device == device]
        declared += [Numerics(intermediates=dtype_name(x)) for x in narrowed.values()]
        side = Side(
            "data",
            value if native is None else value.to(native),
            device,
            numerics=reduce(or_, declared, STANDARD),
            narrowed=narrowed,
        )
        rounding = [step for step in steps if not (step.moves or is_cast(step))]
        if hidden := next((x for x in read if x in script.opaque and x not in given), None):
            reason = script.undefined[hidden]
            # NumPy or another library's operator may well be the reference for a library's code.
            may_be_reference = reason != BY_POINTER and self._is_a_librarys(1 - place)
            kind: Any = "data" if may_be_reference or len(rounding) > _WRAPPER else "kernel"
            return replace(side, kind=kind, reason=reason)
        leaves = [x for x in mine if x not in self.makers and x.shape]
        related = any(x in theirs or x in script.random for x in leaves)
        if not related and (not rounding or (leaves and self._is_in_view(theirs))):
            return replace(side, reason="it is not computed from the other's inputs")
        check_steps(steps, device)
        known = script.leaves | self._values([x for x in read if x in given and x in self.makers])
        why = {x: script.undefined[x] for x in read if x in script.undefined and x not in given}
        program = _without_blanks(program_of(with_casts(steps, "auto"), [ref], known, why))
        (again,) = program.replay()
        if same_values(again, value) or (is_near(again, value) and not program.undefined):
            return replace(side, kind="program", program=program)
        if not rounding:
            return replace(side, kind="kernel", reason="a kernel wrote it out of torch's sight")
        return replace(side, reason="its recorded steps give another result")

    def _is_a_librarys(self, place: int) -> bool:
        steps = needed_steps(self.steps, [self.refs[place]], self.shared)
        return any(x.source and not (x.moves or self.test.is_beside(x.source)) for x in steps)

    def _is_in_view(self, refs: Iterable[Ref]) -> bool:
        return not any(ref in self.script.undefined for ref in refs)

    def _native(self, place: int) -> torch.dtype | None:
        """The dtype that it was widened from for the comparison. A kernel that widens its own
        result has promised the wider dtype."""
        casts = [
            [s for s in self._tail(ref) if is_cast(s) and s.operands[0].dtype != s.dtype]
            for ref in self.refs
        ]
        alike = {step.operands[0].dtype for step in casts[1 - place]}
        found = None
        for step in casts[place]:
            source = step.operands[0]
            if not (self.test.is_own(step.source) or source.dtype in alike) or source.is_discrete:
                break
            found = source.dtype
        return found

    def _values(self, refs: list[Ref]) -> dict[Ref, Tensor]:
        if not refs:
            return {}
        program = program_of(needed_steps(self.steps, refs), refs, self.script.leaves, {})
        return dict(zip(refs, program.replay(), strict=True))


def _without_blanks(program: Program) -> Program:
    """An empty tensor that the steps fill entirely may as well begin as zeros."""
    blanks = [ref for ref, why in program.undefined.items() if "uninitialised" in why]
    if not blanks:
        return program

    def filled(number: int) -> dict[Ref, Tensor]:
        return program.leaves | {x: torch.full_like(program.leaves[x], number) for x in blanks}

    results = (replace(program, leaves=filled(number)).replay()[0] for number in (0, 1))
    if not same_values(*results):
        return program
    undefined = {ref: why for ref, why in program.undefined.items() if ref not in blanks}
    return program_of(program.steps, program.outputs, filled(0), undefined)
