"""Which layers of a half-precision model to keep in float32, checked by running it so."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn

from accuracy.analysis.explain.gaps import combined
from accuracy.analysis.explain.keeping import with_float32
from accuracy.analysis.explain.result import Advice
from accuracy.analysis.explain.subject import Inquiry
from accuracy.backends.running import run_backend
from accuracy.errors import AccuracyError
from accuracy.floats.dtypes import at_least_float32, is_narrow
from accuracy.oracle.program import Program, Ref, Step, cast_step, rewired, substitute, tensors_of
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.rules import Trait, has_trait
from accuracy.processwide import gradual_underflow

#: Unless told otherwise the advice aims to halve the error, and is not given for less than a tenth.
_AIM, _WORTHWHILE = 0.5, 0.9
#: The shares of the squared error that are left in each round, over the share aimed at. The first
#: is a little under 1, as roundings will fall anew.
_ROUNDS = (0.8, 0.4, 0.1)
#: The most runs of eager, and of a backend that has to compile each.
_MOST_RUNS, _MOST_COMPILED = 24, 6
#: A module that holds other layers and this share of the steps is the model, not a layer of it.
_NEARLY_ALL = 0.9

Layers = tuple[str, ...]


def advise(subject: Inquiry, culprit: Step, shares: Mapping[Step, float]) -> Advice | None:
    """Few layers that halve the error or make it finite, or else the best of those tried."""
    if not any(step.module and is_narrow(step.dtype) for step in subject.program.steps):
        return None
    search = _Search(subject, culprit, shares)
    advice = search.within(None)
    return advice if any(x is not None for x in search.errors.values()) else None


class _Search:
    def __init__(self, subject: Inquiry, culprit: Step, shares: Mapping[Step, float]) -> None:
        self.subject, self.culprit, self.shares = subject, culprit, shares
        self.program = subject.program
        self.narrow = [x for x in self.program.steps if x.module and is_narrow(x.dtype)]
        self.wrappers = _wrappers(self.narrow)
        #: As measured for each choice; None if it could not be run.
        self.errors: dict[Layers, float | None] = {}
        self._runs_left = 0

    @gradual_underflow()
    def within(self, target: float | None) -> Advice:
        before = self.subject.error
        aim = target or (_AIM if before == math.inf else _AIM * before)
        self._runs_left = _MOST_RUNS if self.subject.is_eager else _MOST_COMPILED
        best: Layers = ()
        for layers in self._choices(aim, target is not None) if before >= aim else ():
            if self._error(layers) < _WORTHWHILE * self._error(best) or self._error(layers) < aim:
                best = layers
            if (after := self._error(best)) < aim:
                # Once a NaN is gone, fewer layers must not cost much more error.
                bound = min(aim, 2 * after) if before == math.inf and not target else aim
                best = self._pruned(best, bound) if self.subject.is_eager else best
                break
        return Advice(best, before, self._error(best), target, self._unrounded, self.within)

    def _choices(self, aim: float, insists: bool) -> Iterator[Layers]:
        program, culprit, before = self.program, self.culprit, self.subject.error
        if culprit.module and self.shares[culprit] >= 1 - _ROUNDS[0] * _AIM**2:
            yield (culprit.module,)
        if before == math.inf:
            yield from (_outermost(program, paths) for paths in self._overflowing())
            yield _outermost(program, {x.module for x in self.narrow if x.op == culprit.op})
        else:
            for left in _ROUNDS if insists else _ROUNDS[:1]:
                yield _by_gain(program, self.shares, self.wrappers, 1 - left * (aim / before) ** 2)
        yield from islice(_around(program, culprit), None if before == math.inf else 4)
        if insists or before == math.inf:
            paths = {path for step in self.narrow for path in _with_parents(step.module)}
            yield _outermost(program, paths - self.wrappers)

    @cached_property
    def _beyond(self) -> set[Ref]:
        """If they spoil the result, the tensors whose true values their format cannot hold."""
        truths = self.subject.truth.items() if self.subject.error == math.inf else ()
        return {
            ref
            for ref, true in truths
            if is_narrow(ref.dtype)
            and (true.value.nan_to_num(0, 0, 0).abs() > torch.finfo(ref.dtype).max).any()
        }

    def _overflowing(self) -> Iterator[set[str]]:
        """The modules that make or read those. A residual sum takes float32 without being kept."""
        steps = [x for x in self.program.steps if self._beyond & {*x.operands, *x.outputs}]
        yield {step.module for step in steps if not has_trait(step, Trait.ADDS)}
        yield {step.module for step in steps}

    @cached_property
    def _unrounded(self) -> frozenset[str]:
        """The modules that hand on only float32 of their own making, or what would overflow."""
        program = self.program
        makers = {ref: step.module for step in program.steps for ref in step.outputs}
        reads = {(ref, step.module) for step in program.steps for ref in step.operands}
        wide, narrow, large = set[str](), set[str](), set[str]()
        for ref, reader in reads | {(ref, "") for ref in program.outputs}:
            if ref in makers and ref.dtype.is_floating_point:
                kind = large if ref in self._beyond else narrow if is_narrow(ref.dtype) else wide
                kind |= {*_with_parents(makers[ref])} - {*_with_parents(reader)}
        return frozenset(large | (wide - narrow))

    def _pruned(self, layers: Layers, aim: float) -> Layers:
        """Without the parts that it can spare, first by halves."""
        size = len(layers) // 2
        while size:
            for part in [layers[k : k + size] for k in range(0, len(layers), size)]:
                if self._error(fewer := tuple(x for x in layers if x not in part)) < aim:
                    layers = fewer
            size //= 2
        return layers

    def _error(self, layers: Layers) -> float:
        """It is inf for a choice that is not allowed, fails, or is past the most runs."""
        if not layers:
            return self.subject.error
        if layers not in self.errors and self._runs_left and self.wrappers.isdisjoint(layers):
            self._runs_left -= 1
            self.errors[layers] = self._measured(layers)
        error = self.errors.get(layers)
        return math.inf if error is None or math.isnan(error) else error

    def _measured(self, layers: Layers) -> float | None:
        """On the very model that `Advice.apply` gives, if `fn` is one."""
        subject, program = self.subject, self.program
        if subject.model is not None and subject.can_run_others:
            outputs = self._run_model(subject.model, layers)
        else:
            outputs = subject.run_program(in_float32(program, layers))
        if outputs is None:
            return None
        return combined(subject.gaps(dict(zip(program.outputs, outputs, strict=True))))

    def _run_model(self, model: nn.Module, layers: Layers) -> list[Tensor] | None:
        program = self.program
        assert isinstance(program, Recording)  # of the model
        try:
            kept = with_float32(model, layers, self._unrounded, share=True)
        except (AccuracyError, RuntimeError, TypeError):  # it cannot be copied
            return self.subject.run_program(in_float32(program, layers))
        inputs, kwargs = self.subject.arguments
        run = run_backend(self.subject.backend, kept, inputs, kwargs, program)
        outputs = tensors_of(run.output)
        return outputs if [x.shape for x in outputs] == [x.shape for x in program.outputs] else None


def _within(module: str, layers: Collection[str]) -> bool:
    return any(module == layer or module.startswith(f"{layer}.") for layer in layers)


def _with_parents(module: str) -> list[str]:
    """The module's path, then those of the modules around it, short of the whole model."""
    names = module.split(".") if module else []
    return [".".join(names[:depth]) for depth in range(len(names), 0, -1)]


def _wrappers(steps: list[Step]) -> set[str]:
    sizes = Counter(path for step in steps for path in _with_parents(step.module))
    parents = {path.rpartition(".")[0] for path in sizes}
    return {path for path in parents if sizes[path] >= _NEARLY_ALL * len(steps)}


def _outermost(program: Program, layers: Collection[str]) -> Layers:
    """Those that lie in no other, in the order they run."""
    paths = (path for step in program.steps for path in reversed(_with_parents(step.module)))
    chosen = (path for path in dict.fromkeys(paths) if path in layers)
    return tuple(path for path in chosen if not _within(path.rpartition(".")[0], layers))


def _by_gain(
    program: Program, shares: Mapping[Step, float], wrappers: set[str], enough: float
) -> Layers:
    """The layers that remove the most error for their number of steps, until `enough` is gone.

    A rounding goes only if its result stays in float32, so its readers must be kept too.
    """
    readers: dict[Ref, set[Step]] = {}
    for step in reversed(program.steps):
        onward = {x for ref in step.outputs for x in readers.get(ref, ())} if step.moves else ()
        for ref in step.operands:
            readers.setdefault(ref, set()).update({step, *onward})
    needs = {
        step: {step, *(reader for ref in step.outputs for reader in readers.get(ref, ()))}
        for step, share in shares.items()
        if share and is_narrow(step.dtype)
    }
    members: dict[str, set[Step]] = {}
    for step in program.steps:
        for path in _with_parents(step.module):
            members.setdefault(path, set()).add(step)
    groups: list[Layers] = [(path,) for path in members]
    groups += [tuple(sorted({step.module for step in steps})) for steps in needs.values()]
    groups = [group for group in groups if all(group) and wrappers.isdisjoint(group)]
    options = {group: set().union(*(members[path] for path in group)) for group in groups}

    waiting: dict[Step, list[Step]] = {}
    for step, steps in needs.items():
        for needed in steps:
            waiting.setdefault(needed, []).append(step)
    chosen: set[str] = set()
    kept: set[Step] = set()

    def gain(new: set[Step]) -> float:
        freed = dict.fromkeys(step for needed in new for step in waiting.get(needed, ()))
        return math.fsum(shares[x] for x in freed if needs[x] - new <= kept)

    gained = 0.0
    while gained < enough:
        rates = {g: gain(new) / len(new) for g, steps in options.items() if (new := steps - kept)}
        best = max(rates, key=rates.__getitem__, default=None)
        if best is None or rates[best] <= 0:
            break
        gained += gain(options[best] - kept)
        chosen.update(best)
        kept |= options[best]
    return _outermost(program, chosen)


def _around(program: Program, culprit: Step) -> Iterator[Layers]:
    """The culprit's layer with more and more of what surrounds or follows it, smallest first."""
    later = program.steps[program.steps.index(culprit) :]
    following = list(dict.fromkeys(step.module for step in later if step.module))
    counts = (2**power for power in range(math.ceil(math.log2(len(following) or 1)) + 1))
    choices: list[Layers] = [(path,) for path in _with_parents(culprit.module)]
    choices += [_outermost(program, following[:count]) for count in counts]
    yield from sorted(choices, key=lambda x: sum(_within(s.module, x) for s in program.steps))


def in_float32(program: Program, layers: Collection[str]) -> Program:
    """The program with these layers in float32. Other steps round what they read from them."""
    steps: list[Step] = []
    current: dict[Ref, Ref] = {}
    casts: dict[tuple[Ref, torch.dtype], Ref] = {}

    def read(recorded: Ref, dtype: torch.dtype) -> Ref:
        ref = current.get(recorded, recorded)
        if ref.dtype != dtype and (ref, dtype) not in casts:
            steps.append(cast_step(ref, dtype))
            casts[ref, dtype] = steps[-1].outputs[0]
        return casts.get((ref, dtype), ref)

    for step in program.steps:
        kept = _within(step.module, layers)
        operands = {
            ref: read(ref, at_least_float32(ref.dtype) if kept else ref.dtype)
            for ref in step.operands
        }
        step = rewired(step, operands)
        if kept:
            current.update(
                {ref: replace(ref, dtype=at_least_float32(ref.dtype)) for ref in step.outputs}
            )
            args, kwargs = substitute((step.args, step.kwargs), torch.dtype, at_least_float32)
            outputs = tuple(current[ref] for ref in step.outputs)
            step = replace(step, args=args, kwargs=kwargs, outputs=outputs)
        steps.append(step)
    returned = [read(ref, ref.dtype) for ref in program.outputs]
    return program.part(returned, steps=steps)
