"""What `survey` returns: a row for each case and backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from accuracy.errors import AccuracyError
from accuracy.gate import Gated, Outcome, objections_to, unjudged
from accuracy.studies.atomic import StrPath
from accuracy.studies.export import Exportable, JUnitCase, junit_text, records, write_text
from accuracy.studies.known import Known, excuse, read_known
from accuracy.studies.survey.rows import RULES, Place, steady
from accuracy.tables import Shown, Table
from accuracy.verdict.results import Comparison
from accuracy.words import FAILED, JUDGED, WORST_FIRST, Verdict

if TYPE_CHECKING:
    from accuracy.studies.survey.cases import Case
    from accuracy.studies.survey.worker import Worker


_SHOWN = ["op", "case", "dtype", "backend", "verdict", "cause", "max_ulp"]
_MOST_SHOWN = 15
_OUTCOMES: dict[str, Any] = {"wrong": "failure", "inaccurate": "failure", "error": "error"}
_OUTCOMES |= {"undecided": "skipped", "skipped": "skipped"}


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Exportable, Gated, Shown):
    """The rows, the `environment` that they were measured in, and the `selection` of cases.

    `planned` is the number of rows that the finished survey has.
    """

    _table: pa.Table
    environment: dict[str, Any]
    selection: dict[str, Any]
    planned: int
    # The user's functions, which no file holds.
    _worker: Worker | None = None
    _own: Mapping[Place, Case] = field(default_factory=dict)
    # A digest of each source file of the user's, for resuming.
    _code: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._table)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Survey)
            and (self.environment, self.selection) == (other.environment, other.selection)
            and self.to_frame().equals(other.to_frame())
        )

    def _keys(self) -> Iterator[tuple[str, str, str]]:
        return zip(
            *(self._table[name].to_pylist() for name in ("op", "dtype", "case")), strict=True
        )

    @property
    def complete(self) -> bool:
        return len(self) == self.planned

    @property
    def optional(self) -> Sequence[str]:
        """The backends that nobody asked for. A file that does not say gets the default one."""
        return self.selection.get("optional", ["refs"])

    def objections(self, known: StrPath | None = None) -> list[str]:
        """What is unfinished, not ok or not judged. `known` is a TOML file of failures to allow."""
        unfinished = f"the survey is unfinished, with {len(self):,} of {self.planned:,} rows"
        found = objections_to(self._outcomes(read_known(known)), self.optional)
        return found if self.complete else [unfinished, *found]

    def _outcomes(self, known: Sequence[Known] = ()) -> Iterator[Outcome]:
        columns = {*_SHOWN, "reason", "count"}
        for row in self._table.select(sorted(columns)).to_pylist():
            case = ", ".join(dict.fromkeys(row[name] for name in ("op", "dtype", "case")))
            outcome = Outcome(row["backend"], row["verdict"], row["reason"], row["count"], case)
            excused = outcome.fails and excuse(known, row) is not None
            yield replace(outcome, excused=True) if excused else outcome

    def to_frame(self) -> pd.DataFrame:
        """A row for each case and backend. docs/formats.md describes the columns."""
        nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return self._table.to_pandas(types_mapper=nullable.get).astype({"ok": bool})

    def summary(self, by: str | Sequence[str] = ("backend", "dtype")) -> pd.DataFrame:
        """How many rows have each verdict, for each value of the columns `by`."""
        frame, keys = self.to_frame(), [by] if isinstance(by, str) else list(by)
        if not keys or not set(keys) <= set(frame):
            raise AccuracyError(f"by must name columns of to_frame(), not {by!r}")
        counts = frame[keys].assign(**{name: frame.verdict == name for name in map(str, Verdict)})
        return counts.groupby(keys, sort=False, dropna=False).sum().reset_index()

    def operators(self) -> pd.DataFrame:
        """For each operator, dtype and backend: its worst case, and the count of each verdict."""
        keys = ["op", "dtype", "backend"]
        worst = _worst_first(self.to_frame()).drop_duplicates(keys)
        worst = worst[[*keys, "verdict", "cause", "max_ulp", "case"]]
        return worst.merge(self.summary(keys), on=keys, how="right")

    def worst(self, count: int = 20, *, distinct: bool = True) -> pd.DataFrame:
        """The failing rows, the worst first; if `distinct`, one of each operator and backend."""
        frame = self.to_frame()
        frame = _worst_first(frame[frame.verdict.isin(FAILED)])
        return (frame.drop_duplicates(["op", "backend"]) if distinct else frame).head(count)

    def disagreements(self) -> pd.DataFrame:
        """For each pass rule and backend: the ok rows that it fails, and the others it passes."""
        frame = self.to_frame()
        judged = frame[frame.verdict.isin(JUDGED)]
        rows = []
        for rule in RULES:
            for backend, part in judged.dropna(subset=f"rule_{rule}").groupby(
                "backend", sort=False
            ):
                passed = part[f"rule_{rule}"].astype(bool)
                wrongly = int((part.ok & ~passed).sum()), int((~part.ok & passed).sum())
                rows.append((rule, backend, len(part), *wrongly))
        return pd.DataFrame(rows, columns=["rule", "backend", "judged", "false_alarms", "misses"])

    def case(self, row: Any) -> Case:
        """A row's `.fn`, `.inputs` and `.kwargs`. Give a row of `to_frame()`, or its index."""
        from accuracy.inputs.opinfo import describe_call
        from accuracy.studies.survey.cases import Builder

        found = self._row(row)
        names = ("op", "dtype", "source", "sample_index", "variant", "arguments")
        place = Place(*(found[name] for name in names))
        if place.source == "solution":
            raise AccuracyError(f"{found['case']} is a solution's file; run the row's script")
        if place.source == "custom":
            for other, case in self._own.items():
                if other.key == place.key and self._worker:
                    return self._worker.moved(case)
            raise AccuracyError(f"no file holds the code of {place.op!r}; pass it to compare")
        case = Builder(found["device"], found["seed"]).build(place)
        if steady(describe_call(case.inputs, case.kwargs)) != place.arguments:
            version = self.environment["versions"]["torch"]
            raise AccuracyError(f"{case.name} has other arguments in this torch; use {version}")
        return case

    def rerun(self, row: Any, backends: Any = None) -> Comparison:
        """Compare a row's case again, in this process, on its own backend or on `backends`."""
        from accuracy.analysis.compare import compare

        found, worker = self._row(row), self._worker
        label = found["backend"]
        if backends is None:
            name = dict(self.selection["backends"])[label].partition("#")[0]
            backends = {label: worker.backends[label] if worker else name}
            if not backends[label]:
                raise AccuracyError(f"no file holds the code of {label!r}; pass it as backends")
        case = self.case(row)
        oracle = worker.oracle if worker else self.selection["oracle"]
        options = {"kwargs": case.kwargs, "oracle": oracle, "casts": self.selection["casts"]}
        options["grad"] = case.grad
        if not worker and (declared := self.selection.get("numerics", {}).get(label)):
            options["numerics"] = declared
        return replace(compare(case.fn, *case.inputs, backends=backends, **options), name=case.name)

    def _row(self, row: Any) -> dict[str, Any]:
        if pd.api.types.is_integer(row):
            if not -len(self) <= row < len(self):
                raise AccuracyError(f"there is no row {row}; the survey has {len(self)}")
            return self._table.slice(row % len(self), 1).to_pylist()[0]
        given = row._asdict() if hasattr(row, "_asdict") else row
        try:
            wanted = [given[name] for name in ("op", "dtype", "case", "backend")]
            keys = zip(self._keys(), self._table["backend"].to_pylist(), strict=True)
            return self._row([[*key, label] for key, label in keys].index(wanted))
        except (LookupError, TypeError, ValueError):
            raise AccuracyError(
                "that is not a row of this survey; give one of to_frame(), or its index"
            ) from None

    def to_junit(self, path: StrPath | None = None, *, known: StrPath | None = None) -> str:
        """The rows as JUnit XML. The failures in the TOML file `known` count as skipped."""
        return write_text(junit_text("accuracy survey", self._checks(read_known(known))), path)

    def _checks(self, known: Sequence[Known] = ()) -> Iterator[JUnitCase]:
        for row in records(self.to_frame()):
            why = excuse(known, row) if row["verdict"] in FAILED else None
            message = ": ".join(filter(None, (why, row["verdict"], row["cause"], row["reason"])))
            names = f"{row['backend']}.{row['op']}", f"{row['case']} [{row['dtype']}]"
            outcome: Any = "skipped" if why else _OUTCOMES.get(row["verdict"], "passed")
            yield JUnitCase(*names, outcome, message)
        if not self.complete:
            yield JUnitCase("survey", "is complete", "error", self._title())
        if gaps := unjudged(self._outcomes(), self.optional):
            yield JUnitCase("survey", "judged each backend", "error", "; ".join(gaps))

    def _title(self) -> str:
        rows = f"{len(self):,} rows" if self.complete else f"{len(self):,} of {self.planned:,} rows"
        device, version = self.selection["device"], self.environment["versions"]["torch"]
        name = "Survey" if self.complete else "UNFINISHED survey"
        most = self.selection.get("max_samples")
        return f"{name}: {rows} on {device}, torch {version}" + (
            f" (sampled: at most {most} cases of each kind for an operator and dtype)" * bool(most)
        )

    def _blocks(self) -> Iterable[str | Table]:
        failing = self.worst(len(self))
        caption = "The worst case of each operator and backend that fails"
        if len(failing) > _MOST_SHOWN:
            caption += f" ({_MOST_SHOWN} of {len(failing):,})"
        frames = {self._title(): self.summary(), caption: failing[_SHOWN].head(_MOST_SHOWN)}
        for title, frame in frames.items():
            if len(frame) or title != caption:
                yield Table(list(frame), [list(row.values()) for row in records(frame)], title)


def _worst_first(frame: pd.DataFrame) -> pd.DataFrame:
    ranked = frame.assign(rank=frame.verdict.map(WORST_FIRST.index))
    order = ranked.sort_values(["rank", "max_ulp"], ascending=[True, False], kind="stable")
    return frame.loc[order.index]
