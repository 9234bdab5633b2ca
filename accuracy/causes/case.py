"""Everything that is known about one output that failed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice

import torch
from torch import Tensor

from accuracy.causes.cutoff import Cutoff, find_cutoff
from accuracy.causes.elements import Elements, Fit, flat_real, noise_like, rms, same, share
from accuracy.causes.emulation import Census, Change, Emulator
from accuracy.causes.probes import Suspect, Window
from accuracy.causes.tracing import KernelTrace
from accuracy.floats import Format
from accuracy.oracle.program import Ref, Step, needed_steps
from accuracy.oracle.rules import Trait, has_trait
from accuracy.oracle.tiles.slicing import largest_tensor
from accuracy.oracle.tiles.tiling import at_home

#: A description that completes "the outputs equal ...", and the emulated sample.
Candidate = tuple[str, Tensor | None]


@dataclass(frozen=True)
class Reproduction:
    """Evidence from an emulated fault, which a better fit may still overturn."""

    fit: Fit
    sentence: str


_SAMPLE, _LARGE = 8192, 2**20
# The elements that one search may compute in all: about a second's worth.
_WORK = 300_000_000


@dataclass(frozen=True, eq=False)
class CaseFile:
    """`subject` is None where there are only two tensors to go by."""

    whole: Elements
    shape: torch.Size
    subject: Suspect | None = None
    place: int = 0

    @property
    def format(self) -> Format | None:
        return self.whole.format

    @property
    def is_complex(self) -> bool:
        return len(self.whole) != self.shape.numel()

    @property
    def window(self) -> Window | None:
        return self.subject.window if self.subject else None

    @property
    def at_the_corner(self) -> bool:
        """Whether the output ends where the whole one does, as a tile from its middle does not."""
        if self.window is None:
            return True
        last = self.window.tile.position(self.shape)
        return last == self.window.whole.outputs[self.window.place].shape

    @cached_property
    def picked(self) -> Tensor:
        """Where `sample` lies. Up to half of it is bad elements, however rare they are."""
        count = len(self.whole)
        if count <= _SAMPLE:
            return torch.arange(count)
        generator = torch.Generator().manual_seed(0)
        bad = self.whole.bad.nonzero()[:, 0]
        if len(bad) > _SAMPLE // 2:
            bad = bad[torch.randint(len(bad), (_SAMPLE // 2,), generator=generator)]
        return torch.cat([bad, torch.randint(count, (_SAMPLE // 2,), generator=generator)]).unique()

    @cached_property
    def sample(self) -> Elements:
        return self.whole[self.picked]

    # The program

    @cached_property
    def steps(self) -> list[Step]:
        if self.subject is None:
            return []
        program = self.subject.program
        return needed_steps(program.steps, [program.outputs[self.place]])

    @cached_property
    def leaves(self) -> dict[Ref, Tensor]:
        """The float inputs, parameters and constants that this output depends on.

        float8 comes as float32, since torch has few operators for it.
        """
        if self.subject is None:
            return {}
        program = self.subject.program
        used = {program.outputs[self.place], *(ref for step in self.steps for ref in step.operands)}
        return {
            ref: at_home(tensor.detach().float() if ref.dtype.itemsize == 1 else tensor.detach())
            for ref, tensor in program.leaves.items()
            if ref in used and not (ref.is_discrete or ref.dtype.is_complex) and ref.shape.numel()
        }

    def name_of(self, ref: Ref) -> str:
        assert self.subject is not None
        inputs, ref = self.subject.whole.inputs, ref.whole
        if ref in inputs:
            return f"input {inputs.index(ref)}" if len(inputs) > 1 else "the input"
        return f"the parameter of shape {tuple(ref.shape)}"

    @cached_property
    def is_elementwise(self) -> bool:
        if self.subject is None or not self.subject.program.is_elementwise:
            return False
        return not self.is_complex

    @cached_property
    def is_one_operator(self) -> bool:
        return sum(not has_trait(s, Trait.COPIES) for s in self.steps) <= 1

    def has(self, traits: Trait) -> bool:
        return any(has_trait(step, traits) for step in self.steps)

    @cached_property
    def arguments(self) -> list[Tensor]:
        """The inputs of an elementwise program at each element of the sample."""
        if not self.is_elementwise:
            return []
        return [
            flat_real(x)[self.picked] for ref, x in self.leaves.items() if ref.shape == self.shape
        ]

    @cached_property
    def census(self) -> Census:
        census = Census()
        self.run(census)
        return census

    @cached_property
    def can_emulate(self) -> bool:
        """Not where float64 has the error already: every emulated fault would reproduce it."""
        faultless = self.run(Emulator())
        if faultless is None:
            return False
        sample = self.sample
        off = sample.apart(sample.round(faultless), sample.rounded)
        return share((off > sample.size / 2)[sample.bad]) < 0.3

    # Emulation

    def emulate(
        self, fault: Emulator | None = None, leaves: Mapping[Ref, Tensor] | None = None
    ) -> Tensor | None:
        """The sample as the program gives it with a fault planted, or from other leaves."""
        return self.run(fault or Emulator(), leaves) if self.can_emulate else None

    def run(self, emulator: Emulator, leaves: Mapping[Ref, Tensor] | None = None) -> Tensor | None:
        """The same, even where float64 has the error already."""
        if self.subject is None:
            return None
        program, changed = self.subject.program, dict(leaves or {})
        free = self.is_elementwise and len(self.whole) > _SAMPLE
        if free:
            for ref in program.inputs:
                changed[ref] = changed.get(ref, program.leaves[ref]).cpu().flatten()[self.picked]
        emulator.device = self._device
        output = emulator.run(program, self.place, changed, free)
        if output is None:
            return None
        if free:
            return flat_real(output).expand(len(self.picked))
        return flat_real(output.expand(self.shape))[self.picked]

    @cached_property
    def _device(self) -> torch.device:
        """Small emulations are over on the CPU before a GPU has started them."""
        assert self.subject is not None
        large = largest_tensor(self.subject.program, streamed=False) > _LARGE
        return self.subject.budget.device if large else torch.device("cpu")

    def changed(self, change: Change) -> dict[Ref, Tensor]:
        """Every float leaf, changed."""
        return {ref: change(tensor.double()) for ref, tensor in self.leaves.items()}

    @property
    def runs_allowed(self) -> int:
        return max(3, _WORK // self.census.work)

    def best(
        self,
        candidates: Iterable[Candidate],
        plausible: Callable[[], bool] = lambda: True,
        most_left: float = 1.0,
        *,
        complete: bool = False,
    ) -> Reproduction | None:
        """The evidence for the candidate that reproduces the output best, if any does.

        A match that could be luck counts only if the cause is `plausible` on other grounds. A
        `complete` one leaves nothing but rounding, as one of many alike guesses must.
        """
        found: tuple[Fit, str] | None = None
        for tried, (text, values) in enumerate(islice(candidates, self.runs_allowed), 1):
            if values is None or not (fit := self.sample.fit(values)).holds or fit.left > most_left:
                continue
            if complete and not fit.complete:
                continue
            if fit.bits < 3 + math.log2(tried):  # one of many guesses may come close by luck
                continue
            # An earlier candidate is a simpler one, and yields only to a clearly better fit.
            if found is None or fit.left < found[0].left / 2:
                found = fit, text
            if fit.conclusive or not fit.left:
                break
        if found is None or not (found[0].conclusive or plausible()):
            return None
        return self.reproduction(*found)

    def reproduction(self, fit: Fit, candidate: str) -> Reproduction:
        sampled = "in a sample, " if len(self.sample) < len(self.whole) else ""
        return Reproduction(fit, sampled + fit.sentence(candidate))

    # The backend itself

    def probe(self, changes: Mapping[int, object], *, eager: bool = False) -> Tensor | None:
        """The whole output with some of the flat arguments replaced."""
        return self.subject.probe(self.place, changes, eager=eager) if self.subject else None

    def on_other_values(self, change: Change) -> Elements | None:
        """The backend's sample beside the truth, with every float input changed.

        The deviations are still those of the given inputs.
        """
        if self.subject is None or (self.window and not self.window.from_inputs):
            return None
        changed = {
            place: self.subject.altered(place, change)
            for place, x in self.subject.tensors.items()
            if x.is_floating_point() and x.layout == torch.strided and x.numel()
        }
        output = self.probe({place: x for place, (x, _) in changed.items()}) if changed else None
        if output is None:
            return None
        truth = self.emulate(leaves={k: x for _, new in changed.values() for k, x in new.items()})
        if truth is None:
            return None
        return replace(
            self.sample, actual=output[self.picked], truth=truth, residual=torch.zeros_like(truth)
        )

    def is_right(self, other: Elements | None) -> bool:
        """Whether the errors on other values are no more than a few roundings."""
        if other is None or not (other.finite | same(other.actual, other.rounded)).all():
            return False
        fmt = self.format
        limit = fmt.epsilon * (2 if fmt.bits <= 16 else 16) if fmt else 0.0
        return bool(other.finite.any() and other.relative.max() <= limit)

    @cached_property
    def on_ordinary_values(self) -> Elements | None:
        """A narrow step spoils any values. A fault that needs extreme ones does not."""
        seeds = count()
        return self.on_other_values(lambda x: (0.6 + 0.3 * noise_like(x, next(seeds))).copysign(x))

    @cached_property
    def is_right_on_smaller_values(self) -> bool:
        if not any((x.abs() > 8).any() for x in self.leaves.values()):
            return False
        return self.is_right(self.on_other_values(lambda x: x.where(x.abs() <= 1, 1.5 * x.atan())))

    @cached_property
    def cutoff(self) -> Cutoff | None:
        if self.format is None or self.runs_allowed < 30:
            return None
        return find_cutoff(self.sample, lambda scale: self.on_other_values(lambda x: x * scale))

    @cached_property
    def trace(self) -> KernelTrace | None:
        if self.subject is None or (program := self.subject.kernel_program) is None:
            return None
        if program.outputs[self.place].shape != self.shape:
            return None
        # Recording may send a compiled kernel down another path, which proves nothing.
        again = flat_real(program.eager[self.place])[self.picked]
        faithful = same(again, self.sample.actual).all() or self.sample.fit(again).holds
        rounds = self.has(Trait.DECIDES)
        return (
            KernelTrace(program, self.place, self.picked, self.sample, rounds) if faithful else None
        )

    def may_be_rounding(self) -> bool:
        return self.trace is None or not self.trace.formula_is_wrong

    def may_be_formula(self) -> bool:
        return self.trace is None or not self.trace.formula_is_right

    @cached_property
    def is_systematic(self) -> bool | None:
        """Whether nearby inputs have nearly the same error, as they do not under rounding."""
        probed = self._error_persists()
        return self.error_is_smooth if probed is None else probed

    def _error_persists(self) -> bool | None:
        if self.subject is None or self.format is None:
            return None
        # Far enough to change every rounding in the formats that could make such an error.
        distance = 2.0**-16 if float(self.sample.relative.max()) < 1e-5 else 2.0**-6
        if self.format.bits <= 16 and self.census.sums:  # the roundings of a large total too
            distance = 2.0**-3
        sample, changes, seeds = self.sample, [], count()
        for _ in range(1 if len(sample) >= 32 else 6):
            nearby = self.on_other_values(lambda x: x * (1 + distance * noise_like(x, next(seeds))))
            if nearby is None:
                return None
            change = (nearby.actual - nearby.truth - sample.error) / sample.unit
            changes.append(change[sample.finite & sample.bad & change.isfinite()])
        change, error = torch.cat(changes), (sample.error / sample.unit)[sample.finite & sample.bad]
        if not len(change):
            return None
        cap = float(error.abs().quantile(0.98)) * 3  # a few elements near zero must not decide
        return rms(change.clamp(-cap, cap)) < 0.7 * rms(error.clamp(-cap, cap))

    @cached_property
    def error_is_smooth(self) -> bool | None:
        sample = self.sample
        if self.subject is not None and len(self.arguments) != 1:
            return None
        # With no input to go by, an error that follows the true value is systematic too.
        along = (self.arguments or [sample.truth])[0][sample.finite]
        values, order = along.sort()
        order = order[1:][values[1:] != values[:-1]]
        signs = (sample.actual - sample.rounded)[sample.finite][order].sign()
        agreement = signs[1:] * signs[:-1]
        agreement = agreement[agreement != 0]
        if len(agreement) < 30:
            return None
        if self.arguments:
            return float(agreement.mean()) > 0.6
        errors = sample.error[sample.finite][order]
        return bool(errors.diff().abs().median() < errors.abs().median() / 5) or None
