"""Counts a failure once, however often and however fully it is printed."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from accuracy.errors import AccuracyError
from accuracy.logs.dialects import flash_attention
from accuracy.logs.failure import Failure
from accuracy.logs.hints import HINTS, pattern_of
from accuracy.logs.names import describe_test

MAX_FAILURES = 50_000
_SCORES = ("nmse", "sqnr_db", "cosine")
FIGURES = ("ref_distance", "max_abs", "mismatched", "max_rel", "torch_distance", *_SCORES)
# Looking at only so many of a test's records keeps merging linear.
_CANDIDATES = 32
_FIELDS = tuple(field.name for field in dataclasses.fields(Failure))
_KEPT = (*_FIELDS, "frame", "evidence", "output", "tentative", "module", "measured")
# "jit" only labels another dialect's figures, and a sample's text may be cut short.
_FREE = ("dialect", "sample", "frame", "evidence", "place", "tentative", "module", "measured")


class Sighting(NamedTuple):
    """One printing of a failure. Beside Failure's fields it may have "frame", its test function
    from a traceback; "module", its file; and "measured", if its figures are known to be errors.
    """

    fields: dict[str, Any]
    order: int
    line: int
    source: str | None


class Sightings:
    """Everything that the documents of one call have shown."""

    def __init__(self) -> None:
        self.reported = 0
        #: How many tests the failures belong to, once they have been asked for.
        self.tests = 0
        #: Whether the lines of different messages were mixed.
        self.tangled = False
        self._seen: dict[tuple[Any, ...], tuple[int, int, str | None]] = {}
        self._order = itertools.count()

    def next_order(self) -> int:
        return next(self._order)

    def report(self, count: int) -> None:
        # Reruns and GitHub's archives repeat the closing line, so a sum would overstate it.
        self.reported = max(self.reported, count)

    def add(self, sighting: Sighting) -> None:
        values = map(sighting.fields.get, _KEPT)
        key = tuple(sys.intern(value) if isinstance(value, str) else value for value in values)
        place = (sighting.order, sighting.line, sighting.source)
        self._seen[key] = min(place, self._seen.get(key, place))
        if len(self._seen) > MAX_FAILURES:
            raise AccuracyError(
                f"the log holds over {MAX_FAILURES:,} different failure messages, the limit; "
                "read a part of it"
            )

    def failures(self) -> tuple[Failure, ...]:
        """The distinct failures in order of first appearance."""
        kept: list[dict[str, Any]] = []
        index: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
        # Named and fuller records go first, so that the others can join them.
        for key in sorted(self._seen, key=lambda key: (key[0] is None, key.count(None))):
            fields = {k: value for k, value in zip(_KEPT, key, strict=True) if value is not None}
            place = self._seen.pop(key)
            candidates = index.get(next(_keys(fields)), ())
            homes = list(itertools.islice((o for o in candidates if _same(fields, o)), 2))
            # What fits several records adds to none, unless it is the same failure by name.
            if len(homes) == 1 or (homes and "test" in fields):
                home = homes[0]
                tentative = fields.get("tentative") and home.get("tentative")
                home.update(fields | home, place=min(place, home["place"]), tentative=tentative)
            if homes:
                continue
            fields["place"] = place
            kept.append(fields)
            for name in _keys(fields):
                if len(listed := index.setdefault(name, [])) < _CANDIDATES:
                    listed.append(fields)
        kept.sort(key=lambda fields: fields["place"])
        kept = [f for f in kept if "measured" in f or flash_attention.is_plausible(f)]
        kept = _name_from_summary(_without_overruled(kept))
        self.tests = _count_tests(kept)
        return tuple(map(_failure, kept))


def agree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether no field that both state differs."""
    shared = (first.keys() & second.keys()).difference(_FREE)
    return all(first[name] is second[name] or first[name] == second[name] for name in shared)


def _count_tests(records: list[dict[str, Any]]) -> int:
    modules: dict[tuple[Any, ...], set[str | None]] = {}
    for index, fields in enumerate(records):
        test = fields.get("test") or fields.get("frame") or index
        modules.setdefault((fields.get("suite"), test), set()).add(fields.get("module"))
    return sum(len(found - {None}) or 1 for found in modules.values())


def _without_overruled(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drops printed figures where the log has the assertion that really failed."""
    asserted = {
        (fields["dialect"], test)
        for fields in records
        if not fields.get("tentative")
        for test in (fields.get("test"), None)
    }
    return [
        fields
        for fields in records
        if not fields.get("tentative") or (fields["dialect"], fields.get("test")) not in asserted
    ]


def _name_from_summary(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Pairs messages that lack a name with later names that lack figures, if as many of each.

    A paste often starts below the header, and `--tb=line` prints none; the summary follows.
    """
    sides: dict[tuple[Any, ...], tuple[list[Any], list[Any]]] = {}
    for fields in records:
        named, has_figures = "test" in fields, any(name in fields for name in FIGURES)
        if named != has_figures:
            sides.setdefault((fields["place"][2], fields["dialect"]), ([], []))[named].append(
                fields
            )
    joined = set()
    for messages, names in sides.values():
        if len(messages) == len(names) and messages[-1]["place"] < names[0]["place"]:
            pairs = list(zip(messages, names, strict=True))
            if all(_same(message, name) for message, name in pairs):
                for message, name in pairs:
                    message.update(name | message)
                    joined.add(id(name))
    return [fields for fields in records if id(fields) not in joined]


def _keys(fields: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Where a record is filed, the most telling place first."""
    figures = [fields[name] for name in (*FIGURES[:3], *_SCORES) if name in fields][:2]
    for test in dict.fromkeys((fields.get("test"), None)):
        for figure in figures:
            yield test, figure
        yield (test,)


def _same(fields: Mapping[str, Any], fuller: Mapping[str, Any]) -> bool:
    dialects = {fields["dialect"], fuller["dialect"]}
    if len(dialects - {"jit"}) > 1 and not any(k in fields and k in fuller for k in FIGURES):
        return False
    # A path depends on the folder that it is given from.
    shorter, longer = sorted((fields.get("module", ""), fuller.get("module", "")), key=len)
    if not longer.endswith(shorter):
        return False
    evidence = {fields.get("evidence"), fuller.get("evidence")}
    if evidence == {"close", "equal"}:
        return False
    # NumPy reports misplaced NaNs and infinities instead of figures, never beside them.
    if any(word and word.endswith(" mismatch") for word in evidence) and (
        "max_abs" in fields or "max_abs" in fuller
    ):
        return False
    if "test" not in fields and "frame" in fields:
        name = fuller.get("test") or fuller.get("frame")
        if name is not None and not name.startswith(fields["frame"]):
            return False
    return agree(fields, fuller)


def _failure(fields: dict[str, Any]) -> Failure:
    _, fields["line"], fields["source"] = fields["place"]
    fields.setdefault("test", fields.get("frame"))
    named = describe_test(fields["test"], fields.get("sample"), "sample_index" in fields)
    fields["op"] = named.op or fields.get("op")
    fields.setdefault("dtype", named.dtype)
    fields.setdefault("device", named.device)
    failure = Failure(**{name: fields.get(name) for name in _FIELDS})
    pattern = pattern_of(failure, fields.get("evidence", ""))
    return dataclasses.replace(failure, pattern=pattern, hint=HINTS.get(pattern or ""))
