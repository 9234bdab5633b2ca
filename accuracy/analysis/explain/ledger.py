"""What each step inherits and adds, given the values that the backend was seen to hold."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from accuracy.analysis.explain import parts
from accuracy.analysis.explain.gaps import gap, magnitude, worst
from accuracy.analysis.explain.parts import Values
from accuracy.analysis.explain.subject import Inquiry
from accuracy.oracle.program import Ref, Step
from accuracy.oracle.truth.result import Precise

_ROUNDS = 4


@dataclass(frozen=True)
class Account:
    inherited: float = 0.0
    added: float = 0.0
    total: float = 0.0


@dataclass(frozen=True, eq=False)
class Ledger:
    seen: Values
    #: Each result as an exact step would give it, from the nearest values that were seen.
    local: dict[Ref, Precise]
    entries: dict[Step, Account]

    def addition(self, ref: Ref) -> Tensor:
        """The error that a tensor gained in its own step, element by element."""
        return gap(self.seen[ref], self.local[ref]).difference


def ledger_of(subject: Inquiry, seen: Values) -> Ledger:
    """The ledger, without the values that later steps evidently did not use.

    A fused kernel rounds what it is made to return, but carries on from the unrounded value. Its
    next step then seems to take back the error that it inherited.
    """
    ledger = _ledger(subject, seen)
    for _ in range(0 if subject.is_eager else _ROUNDS):
        unused = {
            ref
            for step, entry in ledger.entries.items()
            if entry.total < entry.inherited / 2 and entry.added > 0
            for earlier in parts.steps_behind(subject.program, step, ledger.seen)
            for ref in earlier.operands
            if ref in ledger.seen and ref not in subject.program.outputs and not ref.is_discrete
        }
        if not unused:
            break
        ledger = _ledger(subject, {ref: x for ref, x in ledger.seen.items() if ref not in unused})
    return ledger


def _ledger(subject: Inquiry, seen: Values) -> Ledger:
    local = subject.exact([ref for refs in subject.live.values() for ref in refs], seen)

    def entry(step: Step, ref: Ref) -> Account:
        true = subject.truth[ref]
        scale = magnitude(true) or magnitude(local[ref])
        inherited = gap(local[ref], true, scale=scale).size
        if ref in seen:
            added, total = (gap(seen[ref], x, scale=scale).size for x in (local[ref], true))
            return Account(inherited, added, total)
        if parts.is_exact(step):
            return Account(inherited, 0.0, inherited)
        return Account(inherited, math.nan, math.nan)

    entries = dict.fromkeys(subject.program.steps, Account())
    for step, refs in subject.live.items():
        found = [entry(step, ref) for ref in refs]
        entries[step] = Account(
            worst(x.inherited for x in found),
            worst(x.added for x in found),
            worst(x.total for x in found),
        )
    return Ledger(seen, local, entries)
