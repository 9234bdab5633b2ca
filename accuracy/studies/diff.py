"""What changed between two runs, with noise left out."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

import pandas as pd
from torch.utils._pytree import tree_leaves

from accuracy.errors import AccuracyError
from accuracy.floats.formats import dtype_name
from accuracy.studies.atomic import StrPath
from accuracy.studies.environment import differences
from accuracy.studies.export import Check, Exportable, records
from accuracy.studies.known import excuse, read_known, unused
from accuracy.studies.store import kind_of, load_with_environment
from accuracy.studies.survey.result import FAILED, Survey
from accuracy.studies.survey.rows import Row
from accuracy.studies.sweep.result import Sweep
from accuracy.tables import html_table, text_table
from accuracy.verdict.results import Comparison, Measurement

#: In the order shown. The first five fail a gate: a case that is not measured can hide anything.
CHANGES = (
    "regression",
    "new_failure",
    "vanished",
    "skipped",
    "undecided",
    "fix",
    "improved",
    "new",
)

# Where no verdict tells, an error has changed if it has doubled and moved by half a ULP.
_FACTOR, _ULP, _BIAS_ULP = 2.0, 0.5, 0.25
_MOST_SHOWN = 30
_SHOWN = (
    "change",
    "op",
    "case",
    "dtype",
    "backend",
    "before",
    "after",
    "max_ulp_before",
    "max_ulp_after",
    "known",
)


@dataclass(frozen=True)
class Change:
    """One case on one backend. `before` and `after` are its verdicts, None where it is absent.

    `known` is the reason that the file of known failures gives for it.
    """

    change: str
    op: str
    case: str
    dtype: str
    backend: str
    before: str | None
    after: str | None
    max_ulp_before: float | None
    max_ulp_after: float | None
    cause: str | None
    reason: str | None
    known: str | None

    @property
    def blocks(self) -> bool:
        """Whether it fails a gate."""
        return self.change in CHANGES[:5] and self.known is None


@dataclass(frozen=True, repr=False)
class Diff(Exportable):
    """The `changes`, the worst kind first. `notes` say how the runs differ otherwise."""

    changes: tuple[Change, ...]
    unchanged: int
    notes: tuple[str, ...] = ()
    #: False if the later run is an unfinished survey or an interrupted sweep.
    complete: bool = True

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)

    def __len__(self) -> int:
        return len(self.changes)

    @property
    def ok(self) -> bool:
        """Whether the later run is complete, and nothing got worse but what is known."""
        return self.complete and not any(change.blocks for change in self)

    @property
    def regressions(self) -> tuple[Change, ...]:
        return tuple(change for change in self if change.change == "regression")

    @property
    def fixes(self) -> tuple[Change, ...]:
        return tuple(change for change in self if change.change == "fix")

    def to_frame(self) -> pd.DataFrame:
        """A row for each change."""
        frame = pd.DataFrame(map(asdict, self), columns=[field.name for field in fields(Change)])
        return frame.astype({"max_ulp_before": float, "max_ulp_after": float})

    def _checks(self) -> Iterator[Check]:
        yield Check("diff", "the later run is complete", "passed" if self.complete else "error")
        for c in self:
            story = f"{c.change}: {c.before or 'absent'} to {c.after or 'absent'}"
            message = "; ".join(filter(None, (story, c.cause, c.reason, c.known)))
            outcome: Any = "failure" if c.blocks else "skipped" if c.known else "passed"
            yield Check(f"{c.backend}.{c.op}", f"{c.case} [{c.dtype}]", outcome, message)

    def _title(self) -> str:
        counts = Counter(change.change for change in self)
        counts["of them known"] = sum(change.known is not None for change in self)
        parts = [f"{count:,} {name}" for name, count in counts.items() if count]
        return f"{', '.join(parts) or 'No changes'}; {self.unchanged:,} unchanged"

    def _shown(self) -> tuple[list[list[Any]], list[str]]:
        first = sorted(self, key=lambda change: not change.blocks)[:_MOST_SHOWN]
        more = [f"{len(self) - len(first):,} more are in the frame and the exports"]
        cells = [[getattr(change, name) for name in _SHOWN] for change in first]
        return cells, [*(more if len(self) > len(first) else ()), *self.notes]

    def __repr__(self) -> str:
        cells, notes = self._shown()
        return "\n".join([self._title(), *([text_table(_SHOWN, cells)] if cells else ()), *notes])

    def _repr_html_(self) -> str:
        cells, notes = self._shown()
        table = html_table(_SHOWN, cells, self._title())
        return table + (html_table(["notes"], [[note] for note in notes]) if notes else "")


def diff(before: Any, after: Any, *, known: StrPath | None = None) -> Diff:
    """What got worse, got better or went missing between two results of one kind, or their files.

    A change between two ok verdicts is noise. `known` is a TOML file of failures to let pass.

    >>> import accuracy, torch
    >>> x = torch.linspace(1, 2, 100)
    >>> old = accuracy.compare(torch.exp, x, backends={"mine": torch.exp})
    >>> new = accuracy.compare(torch.exp, x, backends={"mine": lambda x: x.half().exp().float()})
    >>> [(change.change, change.backend) for change in diff(old, new)]
    [('regression', 'mine')]
    """
    entries = read_known(known)
    (old, old_environment), (new, new_environment) = _opened(before), _opened(after)
    notes = _compatibility(old, new)
    if old_environment and new_environment:
        notes += differences(old_environment, new_environment)
    earlier, later = _rows(old), _rows(new)
    for label in _told_apart(old, new):
        earlier |= _output_rows(earlier.pop((label,)), old[label])
        later |= _output_rows(later.pop((label,)), new[label])
    changes, unchanged = [], 0
    for key in {**later, **earlier}:
        was, now = earlier.get(key), later.get(key)
        if not (name := _classify(was, now)):
            unchanged += 1
            continue
        row = now or earlier[key] | {"verdict": "vanished", "cause": None, "reason": None}
        changes.append(
            Change(
                name,
                **{column: row[column] for column in ("op", "case", "dtype", "backend")},
                before=was["verdict"] if was else None,
                after=now["verdict"] if now else None,
                max_ulp_before=was["max_ulp"] if was else None,
                max_ulp_after=now["max_ulp"] if now else None,
                cause=row.get("cause"),
                reason=row.get("reason"),
                known=excuse(entries, row) if name in CHANGES[:5] else None,
            )
        )
    changes.sort(key=lambda change: CHANGES.index(change.change))
    suspects = [row for row in later.values() if not row.get("ok")]
    suspects += [earlier[key] | {"verdict": "vanished"} for key in earlier.keys() - later.keys()]
    notes += unused(entries, suspects)
    return Diff(tuple(changes), unchanged, tuple(notes), _is_complete(new))


def _opened(result: Any) -> tuple[Any, dict[str, Any] | None]:
    if isinstance(result, str | os.PathLike):
        return load_with_environment(result)
    return result, result.environment if isinstance(result, Survey) else None


def _is_complete(result: Any) -> bool:
    return getattr(result, "complete", True) and not getattr(result, "partial", False)


def _compatibility(old: Any, new: Any) -> list[str]:
    """Refuse results whose figures cannot be set against each other, and note lesser doubts."""
    if kind_of(old) != kind_of(new):
        raise AccuracyError(
            f"a {kind_of(old)} cannot be diffed with a {kind_of(new)}; give two of one kind"
        )
    runs = (("earlier", old), ("later", new))
    notes = [f"the {name} run is unfinished" for name, run in runs if not _is_complete(run)]
    if isinstance(old, Sweep):
        names: tuple[str, ...] = ("dtype", "arity", "low", "high", "total")
        if unlike := differences(
            *({name: getattr(run, name) for name in names} for _, run in runs)
        ):
            raise AccuracyError(f"the sweeps cover other inputs ({unlike[0]}); sweep the same ones")
    if isinstance(old, Survey):
        names = ("device", "max_samples", "oracle", "casts")
        notes += differences(*({name: run.selection[name] for name in names} for _, run in runs))
    if isinstance(old, Sweep | Comparison) and old.name != new.name:
        notes.append(f"the function was {old.name!r} and is {new.name!r}")
    return notes


def _rows(result: Any) -> dict[tuple[Any, ...], Row]:
    """Each row by what identifies its case in any run."""
    rows = list(records(result.to_frame()))
    if isinstance(result, Sweep | Comparison):
        tensors = [result] if isinstance(result, Sweep) else tree_leaves(result.precise)
        dtype = next((dtype_name(t.dtype) for t in tensors if hasattr(t, "dtype")), "")
        shared = {"op": result.name, "case": kind_of(result), "dtype": dtype}
        for row in rows:
            row |= shared | _finite_errors(result[row["backend"]])
            row.setdefault("verdict", _status(row))
        return {(row["backend"],): row for row in rows}
    seen: Counter[tuple[Any, ...]] = Counter()
    found = {}
    for row in rows:
        row.setdefault("op", row.get("group"))
        # OpInfo's indices drift between versions of torch, so a sample goes by its arguments.
        indexed = row.get("sample_index") is not None
        case = (row["source"], row["variant"], row["arguments"]) if indexed else row["case"]
        key = (row["op"], row["dtype"], row["backend"], case)
        seen[key] += 1
        found[*key, seen[key]] = row
    return found


def _told_apart(old: Any, new: Any) -> list[str]:
    """The backends to diff output by output, since the worst output would hide the others."""
    if not isinstance(old, Comparison):
        return []
    shared = (label for label in new if label in old)
    counts = {label: (len(old[label].parts), len(new[label].parts)) for label in shared}
    # A backend that raised has no outputs, and changes as a whole.
    return [label for label, both in counts.items() if all(both) and max(both) > 1]


def _output_rows(whole: Row, measured: Measurement) -> dict[tuple[Any, ...], Row]:
    found: dict[tuple[Any, ...], Row] = {}
    for part, row in zip(measured.parts, records(measured.to_frame()), strict=True):
        place = {"op": whole["op"], "case": f"output {part.path}".strip(), "dtype": whole["dtype"]}
        found[whole["backend"], part.path] = row | place | _finite_errors(part)
    return found


def _finite_errors(measured: Any) -> Row:
    summary = getattr(measured, "summary", measured)
    return {"max_finite_ulp": summary.max_finite_ulp} if summary else {}


def _status(row: Row) -> str:
    """A sweep gives figures and no verdict."""
    return "undecided" if row.get("status") == "ran" and not row["count"] else row.get("status", "")


def _classify(was: Row | None, now: Row | None) -> str | None:
    old, new = (row["verdict"] if row else None for row in (was, now))
    if was is None or now is None:
        if new in FAILED:
            return "new_failure"
        return None if "skipped" in (old, new) else "new" if now else "vanished"
    if new in ("skipped", "undecided"):
        return None if old in (new, "skipped") else new
    if old in ("skipped", "undecided"):
        return "new_failure" if new in FAILED else "new"
    if (old in FAILED) != (new in FAILED):
        return "regression" if new in FAILED else "fix"
    if old != new and new in FAILED:
        # A crash that turns into a wrong answer is no better, nor is the reverse.
        return "improved" if new == "inaccurate" else "regression"
    if now.get("ok") or new == "error":
        return None
    return "regression" if _worse(was, now) else "improved" if _worse(now, was) else None


def _worse(was: Row, now: Row) -> bool:
    """Whether the figures have grown by more than a change of kernel or of order would explain."""
    if (now.get("special_mismatches") or 0) > (was.get("special_mismatches") or 0):
        return True
    steps = dict.fromkeys(("max_ulp", "max_finite_ulp", "mean_ulp"), _ULP)
    if now["verdict"] == "ran":  # a sweep, where nothing else would show a turn to truncation
        steps |= dict.fromkeys(("bias_ulp", "outward_bias_ulp"), _BIAS_ULP)
    figures = ((was.get(name), now.get(name), step) for name, step in steps.items())
    return any(
        abs(new) > max(_FACTOR * abs(old), abs(old) + step)
        for old, new, step in figures
        if old is not None and new is not None
    )
