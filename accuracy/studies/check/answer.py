"""A failure made as plain and as small as it can be, with its cause and its script."""

from __future__ import annotations

import inspect
import time
from dataclasses import replace
from typing import Any

from torch import Tensor

from accuracy import internals
from accuracy.analysis.scripts import Calling, write_script
from accuracy.analysis.shrink import Shrinking
from accuracy.backends.gradients import WithGradients
from accuracy.causes.probes import Arguments
from accuracy.errors import AccuracyError
from accuracy.inputs import layouts
from accuracy.oracle.program import tensors_of
from accuracy.studies.check import conduct
from accuracy.studies.check.bench import CaseRun
from accuracy.studies.check.draws import laid_out, state_for
from accuracy.studies.check.rebuilt import Differentiated, Reloaded
from accuracy.studies.check.result import CheckFailure
from accuracy.studies.check.search import Found, Search
from accuracy.studies.check.stand import Elsewhere, Manner, Source, Stand
from accuracy.verdict.results import Cause, Measurement
from accuracy.words import Verdict

_MOST_TRIALS, _SECONDS = 80, 3.0
#: A smaller case must fail by this much, or by as much as the first did.
_CLEARLY = 2.0


def answer(search: Search, found: Found) -> CheckFailure:
    if not found.attempt.is_fatal:
        found = _by_its_conduct(search, _plainest(search, found))
    state = state_for(found.recipe, search.space)
    if found.attempt.is_fatal:
        failure, can_load = failure_of(search, found), _source_of(search)
        script = _script(search, found, failure.measurement) if can_load else ""
        script += "torch.cuda.synchronize()\n" * (bool(script) and search.device == "cuda")
        return replace(failure, parameters=state, script=script)
    with search.bench.holding(state):
        small = _smallest(search, found)
        failure = failure_of(search, small)
        measurement = replace(failure.measurement, causes=_causes(search, found, small))
        measurement.__getstate__()  # which settles all that is deferred, with these parameters
        script = _script(search, small, measurement)
    cut = small is not found
    return replace(failure, measurement=measurement, parameters=state, script=script, is_cut=cut)


def _causes(search: Search, first: Found, small: Found) -> tuple[Cause, ...]:
    """A few elements are poor evidence, so the first case decides where the two differ."""
    if first.recipe.conduct in conduct.MEANINGS:
        return (Cause(*conduct.MEANINGS[first.recipe.conduct]),)
    before, after = (failure_of(search, x).measurement.causes for x in (first, small))
    if not before or [x.name for x in before] == [x.name for x in after]:
        return after
    return tuple(Cause(x.name, f"before the inputs were cut down, {x.evidence}") for x in before)


def failure_of(search: Search, found: Found) -> CheckFailure:
    attempt, label = found.attempt, search.bench.label
    if attempt.trial is None:
        measurement = Measurement(
            label, Verdict.ERROR if attempt.is_fatal else Verdict.WRONG, attempt.reason
        )
    else:
        measurement = attempt.trial.comparison[label]
    inputs, kwargs, trial = *found.arguments, attempt.trial
    if trial and trial.program.borrowed and found.recipe.varies_state:
        trial = None  # it would read the parameters after they are put back
    return CheckFailure(found.case, tuple(inputs), measurement, dict(kwargs), _trial=trial)


def _still_fails(attempt: CaseRun, first: CaseRun) -> bool:
    alike = (attempt.trial is None, attempt.is_extreme) == (first.trial is None, first.is_extreme)
    clear = attempt.status == "failed" and attempt.excess >= min(first.excess, _CLEARLY)
    return alike and clear and not attempt.is_fatal


def _plainest(search: Search, found: Found) -> Found:
    """Without each change that the failure does not need."""
    usual = search.sizes if _is_small(search) else found.recipe.sizes
    plain: dict[str, Any] = {
        "gradients": False,
        "varies_state": False,
        "layout": "",
        "sizes": usual,
    }
    for name, value in plain.items():
        if getattr(found.recipe, name) != value and not (name == "layout" and found.recipe.only):
            simpler = search.measure(replace(found.recipe, **{name: value}))
            found = simpler if _still_fails(simpler.attempt, found.attempt) else found
    return found


def _is_small(search: Search) -> bool:
    return all(x.numel() <= 2**18 for x in tensors_of(search.arguments))


def _smallest(search: Search, found: Found) -> Found:
    space, deadline, best = search.space, time.monotonic() + _SECONDS, found

    def fails(arguments: Arguments) -> tuple[int, ...] | None:
        nonlocal best
        tensors = space.tensors_in(arguments)
        shapes = [list(x.shape) for x in tensors]
        if time.monotonic() > deadline or space.sizes_of(tensors) is None:
            raise AccuracyError("no such case")
        tensors = [  # a cut would bring a layout of its own
            laid_out(found.recipe, slot, layouts.like(x, slot.given))
            if layouts.can_lay_out(x)
            else x
            for slot, x in zip(space.inputs, tensors, strict=True)
        ]
        for slot, x in zip(space.inputs, tensors, strict=True):
            if slot.role.limit and not _is_under(x, slot, space.limit_of(slot, shapes)):
                raise AccuracyError("an index is out of range")
        arguments = space.call_with(tensors)
        attempt = search.attempt(found.recipe, arguments)
        if not _still_fails(attempt, found.attempt):
            return None
        best = replace(found, attempt=attempt, arguments=arguments)
        return _worst_index(search, attempt)

    tensors = tensors_of(found.arguments)
    if len(set(map(id, tensors))) == len(tensors):
        start = _worst_index(search, found.attempt)
        Shrinking(fails, found.arguments, start, False, _MOST_TRIALS).run()
    return best


def _is_under(x: Tensor, slot: Any, limit: int | None) -> bool:
    allowed = x.long() <= (limit or 0) - slot.role.is_index
    return bool((allowed | (x.long() > slot.role.limit)).all())  # the rest are special values


def _worst_index(search: Search, attempt: CaseRun) -> tuple[int, ...]:
    if attempt.trial is None or attempt.place is None:
        return ()
    return attempt.trial.rulings[search.bench.label][attempt.place].index or ()


def _by_its_conduct(search: Search, found: Found) -> Found:
    """A wrong result keeps or gains a test of conduct only if that is what shows it."""
    recipe, attempt = found.recipe, found.attempt
    if attempt.trial is None or search.bench.backend.name or recipe.gradients:
        return found
    plain, poisoned = (search.measure(replace(recipe, conduct=x)) for x in ("", conduct.UNWRITTEN))
    if recipe.conduct == conduct.ANEW:
        others = search.others(recipe, found.arguments)
        bits = search.bench.bits(found.arguments) or []
        is_stale = search.bench.bits(others) == bits and any(map(any, bits))  # and not just zeros
        if is_stale or plain.attempt.status == "ok":
            return found
    if _nans(search, poisoned) > _nans(search, plain):
        return poisoned
    return plain if plain.attempt.status == "failed" else found


def _nans(search: Search, found: Found) -> int:
    trial = found.attempt.trial if found.attempt.status == "failed" else None
    summaries = trial.summaries.get(search.bench.label, ()) if trial else ()
    return sum(x.special_mismatches for x in summaries if x)


def _source_of(search: Search) -> Source | None:
    kernel = search.bench.backend.given
    return kernel.source if isinstance(kernel, Elsewhere) else None


def _script(search: Search, found: Found, measurement: Measurement) -> str:
    attempt, recipe, stand, calling = found.attempt, found.recipe, search.bench.stand, None
    backend = attempt.backend
    if backend is None:  # the kernel ended its process before the case was run
        return ""
    if recipe.conduct:
        test = conduct.TESTS[recipe.conduct]
        sources = [_without_annotations(x) for x in (*conduct.SHARED, test)]
        others = internals.tree_map_only(
            Tensor, Tensor.detach, search.others(recipe, found.arguments)
        )
        calling = Calling(sources, test.__name__, (others, list(attempt.written)))
        backend = (
            replace(backend, given=stand.called(Manner())) if isinstance(stand, Stand) else backend
        )
    if source := _source_of(search):
        manner, state = backend.given.args[1], state_for(recipe, search.space)
        names = stand("own_names") if state or manner.gradients else {}
        backend = replace(backend, given=Reloaded(source, manner, found.arguments, state, names))
    elif isinstance(backend.given, WithGradients):
        backend = replace(backend, given=Differentiated(backend.given, found.arguments))
    recording = attempt.trial.recording if attempt.trial else None
    fn = recording.function if recording else search.bench.fn
    try:
        return write_script(
            fn, *found.arguments, backend, attempt.trial, measurement, attempt.place, calling
        )
    except AccuracyError as error:
        return f"# There is no script: {error}.\n"


def _without_annotations(definition: Any) -> str:
    return inspect.getsource(definition).replace(": Any", "").replace(" -> Any", "").strip()
