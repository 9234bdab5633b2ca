"""Two results as pairs of rows, as fine as both allow: a pooled figure hides what broke."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from accuracy.floats import dtype_name
from accuracy.internals import tree_leaves
from accuracy.metrics.summary import Summary, merge
from accuracy.studies.diff.classify import classify
from accuracy.studies.diff.result import BLOCKING
from accuracy.studies.export import records
from accuracy.studies.outputs import by_output
from accuracy.studies.store import kind_of
from accuracy.studies.stress.result import Stress
from accuracy.studies.survey.rows import Row
from accuracy.studies.sweep.result import Binade, Sweep
from accuracy.verdict.results import Comparison
from accuracy.words import OK

Rows = dict[tuple[Any, ...], Row]

# Either neighbour of the true value is a sound result. Among one binade's few inputs, a move
# from one neighbour to the other would pass for a trend, which the totals tell better.
_FAITHFUL_ULP = 1.0


class RowPair(NamedTuple):
    """A case's row in each run, or None where it is absent."""

    was: Row | None
    now: Row | None


def rows_of(result: Any) -> Rows:
    """Each row by what identifies its case in any run."""
    rows = list(records(result.to_frame()))
    if isinstance(result, Sweep | Comparison):
        tensors = [result] if isinstance(result, Sweep) else tree_leaves(result.precise)
        dtype = next((dtype_name(t.dtype) for t in tensors if hasattr(t, "dtype")), "")
        for row in rows:
            row |= {"op": result.name, "case": kind_of(result), "dtype": dtype}
            if isinstance(result, Sweep):
                row["verdict"] = _status(row)
            else:
                measured = result[row["backend"]]
                row["outputs"] = by_output(measured)
                row["max_finite_ulp"] = measured.summary and measured.summary.max_finite_ulp
        return {(row["backend"],): row for row in rows}
    seen: Counter[tuple[Any, ...]] = Counter()
    found = {}
    for place, row in enumerate(rows):
        if isinstance(result, Stress):
            own = result.rows[place]
            row |= {"op": own.group, "count": own.count, "outputs": own.outputs}
        else:
            row["outputs"] = json.loads(row["outputs"] or "{}")
        # OpInfo's indices drift between versions of torch, so a sample goes by its arguments.
        indexed = row.get("sample_index") is not None
        case = (row["source"], row["variant"], row["arguments"]) if indexed else row["case"]
        key = (row["op"], row["dtype"], row["backend"], case)
        seen[key] += 1
        found[*key, seen[key]] = row
    return found


def _status(row: Row) -> str:
    """A sweep gives figures and no verdict."""
    status = row.get("status", "ran")
    return "undecided" if status == "ran" and not row["count"] else status


def paired(earlier: Rows, later: Rows) -> Iterator[RowPair]:
    """A pair for each output. A backend that gave none in one run changes as a whole."""
    for key in {**later, **earlier}:
        was, now = earlier.get(key), later.get(key)
        old, new = ((row or {}).get("outputs") or {} for row in (was, now))
        if not (was and now and old and new and max(len(old), len(new)) > 1):
            yield RowPair(was, now)
            continue
        for path in {**new, **old}:
            yield RowPair(_output_row(was, path), _output_row(now, path))


def _output_row(whole: Row, path: str) -> Row | None:
    if (figures := whole["outputs"].get(path)) is None:
        return None
    within = "" if whole["case"] == "comparison" else f"{whole['case']}, "
    row = _part_of(whole, f"{within}output {path}".strip()) | figures
    return row | {"ok": row["verdict"] in OK}


def _part_of(whole: Row, case: str) -> Row:
    place = {name: whole[name] for name in ("op", "dtype", "backend")}
    return place | {"case": case, "whole": whole["case"]}


def binade_pairs(
    old: Sweep, new: Sweep, pair: RowPair, max_growth: float | None
) -> list[tuple[str | None, RowPair]]:
    """The changes in one backend's binades, and in the total of those that did not change.

    Neighbours that changed alike make one pair. There are none if no binade changed.
    """
    was, now = pair
    if not (was and now and was["verdict"] == now["verdict"] == "ran"):
        return []
    earlier = {(b.low, b.high): b for b in old[now["backend"]].binades}
    shared = [
        (earlier[b.low, b.high], b)
        for b in new[now["backend"]].binades
        if (b.low, b.high) in earlier
    ]

    def rows(case: str, summaries: Iterable[Summary]) -> RowPair:
        figures = (summary.figures() for summary in summaries)
        return RowPair(*(_part_of(now, case) | f | {"verdict": _status(f)} for f in figures))

    def change(both: tuple[Binade, Binade]) -> str | None:
        name = classify(*rows("", both), max_growth)
        faithful = all(binade.max_ulp <= _FAITHFUL_ULP for binade in both)
        return None if faithful and name != "undecided" else name

    found: list[tuple[str | None, RowPair]] = []
    steady: list[tuple[Binade, Binade]] = []
    for name, group in itertools.groupby(shared, change):
        run = list(group)
        if name:
            worst = max(run, key=lambda both: both[name in BLOCKING].max_ulp)
            found.append((name, rows(f"inputs {run[0][1].low:g} to {run[-1][1].high:g}", worst)))
        else:
            steady += run
    if found and steady:
        rest = rows("other inputs", map(merge, zip(*steady, strict=True)))
        found.append((classify(*rest, max_growth), rest))
    return found
