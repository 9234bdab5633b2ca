"""What changed between two runs, with noise left out."""

from __future__ import annotations

import os
from numbers import Real
from typing import Any

from accuracy.errors import AccuracyError
from accuracy.gate import Outcome, unjudged
from accuracy.studies.atomic import StrPath
from accuracy.studies.diff.classify import classify, growth
from accuracy.studies.diff.compatibility import is_complete, require_comparable
from accuracy.studies.diff.pairs import RowPair, binade_pairs, paired, rows_of
from accuracy.studies.diff.result import BLOCKING, CHANGES, Change, Diff
from accuracy.studies.environment import differences
from accuracy.studies.known import Known, excuse, read_known, unused
from accuracy.studies.store import kind_of, load_with_environment
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import Row
from accuracy.studies.sweep.result import Sweep

__all__ = ["Change", "Diff", "diff"]


def diff(
    before: Any, after: Any, *, known: StrPath | None = None, max_growth: float | None = None
) -> Diff:
    """What got worse, got better or went missing between two results of one kind, or their files.

    Each output is compared, and each binade of a sweep. An error that grew severalfold and is
    still ok is listed; one that grew more than `max_growth` times is a regression. `known` is a
    TOML file of failures to let pass.

    >>> import accuracy, torch
    >>> x = torch.linspace(1, 2, 100)
    >>> old = accuracy.compare(torch.exp, x, backends={"mine": torch.exp})
    >>> new = accuracy.compare(torch.exp, x, backends={"mine": lambda x: x.half().exp().float()})
    >>> [(change.change, change.backend) for change in diff(old, new)]
    [('regression', 'mine')]
    """
    if max_growth is not None and not (isinstance(max_growth, Real) and max_growth >= 1):
        raise AccuracyError(f"max_growth must be a factor of 1 or more, not {max_growth!r}")
    entries = read_known(known)
    (old, old_environment), (new, new_environment) = _opened(before), _opened(after)
    notes = require_comparable(old, new)
    if old_environment and new_environment:
        notes += differences(old_environment, new_environment)
    earlier, later = rows_of(old), rows_of(new)
    if not earlier.keys() & later.keys():
        raise AccuracyError(
            f"the two {kind_of(old)} results have no case in common; give two runs of the same "
            "operators and dtypes"
        )
    found: list[tuple[str | None, RowPair]] = []
    for pair in paired(earlier, later):
        parts = binade_pairs(old, new, pair, max_growth) if isinstance(old, Sweep) else []
        found += parts or [(classify(*pair, max_growth), pair)]
    changes = [_change(name, pair, entries) for name, pair in found if name]
    changes.sort(key=lambda change: CHANGES.index(change.change))
    suspects = (_subject(pair) for name, pair in found if name or not _subject(pair).get("ok"))
    notes += unused(entries, list(suspects))
    gaps = unjudged(map(_outcome, later.values()), getattr(new, "optional", ()))
    unchanged = len(found) - len(changes)
    return Diff(tuple(changes), unchanged, tuple(notes), is_complete(new), tuple(gaps))


def _opened(result: Any) -> tuple[Any, dict[str, Any] | None]:
    if isinstance(result, str | os.PathLike):
        return load_with_environment(result)
    return result, result.environment if isinstance(result, Survey) else None


def _subject(pair: RowPair) -> Row:
    """The row that a known entry has to cover."""
    return pair.now or {**(pair.was or {}), "verdict": "vanished", "cause": None, "reason": None}


def _change(name: str, pair: RowPair, entries: list[Known]) -> Change:
    (was, now), row = pair, _subject(pair)
    return Change(
        name,
        **{column: row[column] for column in ("op", "case", "dtype", "backend")},
        before=was["verdict"] if was else None,
        after=now["verdict"] if now else None,
        max_ulp_before=was.get("max_ulp") if was else None,
        max_ulp_after=now.get("max_ulp") if now else None,
        cause=row.get("cause"),
        reason=row.get("reason"),
        known=excuse(entries, row) if name in BLOCKING else None,
        growth=growth(was, now) if was and now else None,
    )


def _outcome(row: Row) -> Outcome:
    verdict = "within_budget" if row["verdict"] == "ran" else row["verdict"]
    return Outcome(row["backend"], verdict, row.get("reason"), row.get("count"))
