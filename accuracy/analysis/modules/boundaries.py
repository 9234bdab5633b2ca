"""Pairing the tensors of a backend's transcript with the refs of `fn`'s outline.

What cannot be paired beyond doubt is left out, and so is judged as a part of what surrounds it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from accuracy.analysis.modules.outline import Outline, Steer
from accuracy.analysis.modules.paths import Paths
from accuracy.oracle.program import Ref
from accuracy.taps.transcript import Sighting, Transcript

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Boundary:
    """A ref of `fn` for which the backend's own tensor is known."""

    ref: Ref
    #: The steps recorded before it, and its place among all that `fn`'s modules were seen to pass.
    time: int
    order: int
    ours: Sighting
    theirs: Sighting
    #: The call of `fn` whose own code makes it.
    owner: int


def boundaries_of(outline: Outline, theirs: Transcript[Any], paths: Paths) -> list[Boundary]:
    """In the order of time. The model's own operands are given, and so are none of them."""
    ours, found = outline.transcript, {}
    mine, others = _by_call(ours), _by_call(theirs)
    for call, other in _paired_calls(ours, theirs, paths):
        pairs = [
            pair
            for role in ("operand", "result")
            for pair in paired(*(_forward(x, role) for x in (mine[call], others[other])))
        ]
        live = [(a, b) for a, b in pairs if ours.read(a.key).ref in outline.readers]
        if not call or any(a.role == "result" for a, _ in live):
            found[call] = dict(live) | dict(_gradients(pairs, mine[call], others[other]))
    for a, b in _parameters(ours, theirs, paths):
        found[next(x for x in ours.around(a.call) if x in found)][a] = b
    boundaries = []
    calls = {a: call for call, pairs in found.items() for a in pairs}
    for order, a in enumerate(ours.sightings):
        mark = ours.read(a.key)
        if a in calls and mark.ref in outline.readers:
            owners = [x for x in ours.around(calls[a])[a.is_inward :] if x in found]
            if owners:
                b = found[calls[a]][a]
                boundaries.append(Boundary(mark.ref, mark.time, order, a, b, owners[0]))
    return boundaries


def paired(ours: Sequence[Sighting], theirs: Sequence[Sighting]) -> list[tuple[Sighting, Sighting]]:
    """Among the tensors of one shape and kind: by name if the names agree, and else in order.

    Where one side has more of them, as a norm that also takes the residual does, none is paired.
    """
    pairs: list[tuple[Sighting, Sighting]] = []
    for mine, others in _groups(ours, theirs, *[lambda x: (x.shape, _kind(x.dtype))] * 2):
        if {x.name for x in mine} == {x.name for x in others}:
            mine, others = (sorted(side, key=lambda x: x.name) for side in (mine, others))
        pairs += zip(mine, others, strict=True)
    return pairs


def steering(theirs: Transcript[Tensor], paths: Paths) -> Steer:
    """The backend's result of the same call, for each result of a module in `fn`."""
    results: dict[tuple[str, str], dict[int, Sighting]] = defaultdict(dict)
    for x in theirs.sightings:
        if x.call and x.role == "result" and not x.is_gradient:
            results[theirs.calls[x.call].path, x.name][_turn(theirs, x.call)] = x

    def steer(ours: Transcript[Any], seen: Sighting) -> Tensor | None:
        if seen.role != "result" or seen.is_gradient:
            return None
        found = results[paths(ours.calls[seen.call].path), seen.name].get(_turn(ours, seen.call))
        return theirs.read(found.key) if found and found.shape == seen.shape else None

    return steer


def _turn(transcript: Transcript[Any], call: int) -> int:
    """How often the module had been called before."""
    path = transcript.calls[call].path
    return sum(x.path == path for x in transcript.calls[:call])


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool


def _groups(
    ours: Iterable[T],
    theirs: Iterable[T],
    our_key: Callable[[T], Hashable],
    their_key: Callable[[T], Hashable],
) -> Iterator[tuple[list[T], list[T]]]:
    """The items with one key, where both sides have as many."""
    groups: dict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for side, (items, key) in enumerate(((ours, our_key), (theirs, their_key))):
        for item in items:
            groups[key(item)][side].append(item)
    return (group for group in groups.values() if len(group[0]) == len(group[1]))


def _paired_calls(
    ours: Transcript[Any], theirs: Transcript[Any], paths: Paths
) -> Iterator[tuple[int, int]]:
    if not ours.calls or not theirs.calls:
        return
    yield 0, 0
    shifted = _shifted(ours, theirs, paths)
    for mine, others in _groups(
        range(1, len(ours.calls)),
        range(1, len(theirs.calls)),
        lambda call: paths(ours.calls[call].path),
        lambda call: theirs.calls[call].path,
    ):
        for call, other in zip(mine, others, strict=True):
            if shifted.isdisjoint(ours.calls[x].path for x in ours.around(call)):
                yield call, other


def _shifted(ours: Transcript[Any], theirs: Transcript[Any], paths: Paths) -> set[str]:
    """The paths of `fn` whose number may mean another layer in the backend: in a list of another
    length, those from the first that differs in kind."""
    lists: list[dict[str, dict[int, str]]] = [defaultdict(dict), defaultdict(dict)]
    for side, transcript in zip(lists, (ours, theirs), strict=True):
        for call in transcript.calls:
            holder, _, name = call.path.rpartition(".")
            if name.isdecimal():
                side[holder][int(name)] = call.kind
    found = set()
    for holder, kinds in lists[0].items():
        others = lists[1][paths(holder)]
        named = {place: f"{holder}.{place}".lstrip(".") for place in kinds}
        differing = [place for place in kinds if kinds[place] != others.get(place, kinds[place])]
        if differing and max(kinds) != max(others):
            later = (named[place] for place in kinds if place >= min(differing))
            found |= {path for path in later if path not in paths.renamed}
    return found


def _by_call(transcript: Transcript[Any]) -> dict[int, list[Sighting]]:
    found = defaultdict(list)
    for sighting in transcript.sightings:
        found[sighting.call].append(sighting)
    return found


def _forward(sightings: list[Sighting], role: str) -> list[Sighting]:
    return [x for x in sightings if x.role == role and not x.is_gradient]


def _gradients(
    pairs: list[tuple[Sighting, Sighting]], ours: list[Sighting], theirs: list[Sighting]
) -> Iterator[tuple[Sighting, Sighting]]:
    """The gradients of paired tensors. Of several backward passes, the first counts."""
    mine, others = (
        {(x.role, x.name): x for x in reversed(side) if x.is_gradient} for side in (ours, theirs)
    )
    for a, b in pairs:
        if (a.role, a.name) in mine and (b.role, b.name) in others:
            yield mine[a.role, a.name], others[b.role, b.name]


def _parameters(
    ours: Transcript[Any], theirs: Transcript[Any], paths: Paths
) -> Iterator[tuple[Sighting, Sighting]]:
    others = {x.name: x for x in reversed(theirs.sightings) if x.role == "parameter"}
    for a in ours.sightings:
        if a.role == "parameter" and (b := others.get(paths(a.name))) and a.shape == b.shape:
            yield a, b
