"""A survey's table, and how a case becomes its rows even if a process dies.

Dask workers import this module, so it imports no torch.
"""

from __future__ import annotations

import pickle
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from accuracy.studies.cluster.sandbox import Lost, Sandbox, call_twice
from accuracy.words import OK

Row = dict[str, Any]

RULES = (
    "assert_close",
    "python_ref",
    "decomp",
    "dynamo",
    "executorch",
    "nvfuser",
    "flash_attention",
)
COUNTS = ("count", "special_mismatches", "wrong_sign_zeros", "unknown")
ERRORS = (
    "max_ulp",
    "mean_ulp",
    "max_finite_ulp",
    "bias_ulp",
    "correctly_rounded",
    "max_abs",
    "max_rel",
    "rmse",
    "snr_db",
    "distance",
)

# The stored format: a column may be added, but none renamed, retyped or removed.
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("op", "case", "dtype", "device", "backend", "verdict")),
        ("ok", pa.bool_()),
        ("cause", pa.string()),
        *((name, pa.float64()) for name in (*ERRORS, "ref_distance", "torch_distance")),
        *((name, pa.int64()) for name in COUNTS),
        ("unconstrained", pa.float64()),
        ("versus_eager", pa.string()),
        *((f"rule_{name}", pa.bool_()) for name in RULES),
        *((name, pa.string()) for name in ("oracle", "reason", "evidence", "arguments", "source")),
        ("sample_index", pa.int64()),
        ("variant", pa.string()),
        ("seed", pa.int64()),
        ("outputs", pa.string()),
        *((name, pa.int64()) for name in ("tried", "unsupported")),
        ("script", pa.string()),
    ]
)

# Addresses and the names of temporary files would make two runs differ.
_PASSING = re.compile(r"(?<=0x)[0-9a-f]{8,}|(?<=/tmp)[a-z0-9_]{8}\b")
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Place:
    """Which case some rows are about. With a `verdict`, it is one that cannot be run."""

    op: str
    dtype: str
    #: "sample", "reference", "extreme", "custom", or "solution", whose file is the `variant`.
    source: str
    sample_index: int | None = None
    variant: str = ""
    arguments: str = ""
    verdict: str = ""
    reason: str = ""

    @property
    def case(self) -> str:
        if self.source == "custom":
            return self.op
        if self.source == "solution":
            return self.variant
        if self.sample_index is None:
            return "all samples" if self.source == "sample" else f"all {self.source} inputs"
        if self.source == "extreme":
            return f"sample {self.sample_index} with {self.variant}"
        return f"{self.source} {self.sample_index}"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.dtype, self.case


def conform(table: pa.Table) -> pa.Table:
    """A stored table with this release's columns: later ones dropped, missing ones empty."""
    for field in SCHEMA:
        if field.name not in table.column_names:
            table = table.append_column(field, pa.nulls(len(table), field.type))
    return table.select(SCHEMA.names).cast(SCHEMA)


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def steady(text: str) -> str:
    """Text as a row holds it."""
    return storable(_PASSING.sub("...", text)[:_LONGEST_TEXT])


def unmeasured(labels: Sequence[str], verdict: str, reason: str) -> dict[str, Row]:
    """The results of a case that eager did not finish. One failure is one `error`."""
    others = f"eager has no result: {reason}" if verdict == "error" else reason
    return {"eager": {"verdict": verdict, "reason": reason}} | {
        label: {"verdict": "skipped", "reason": others} for label in labels if label != "eager"
    }


def rows_of(place: Place, results: dict[str, Row], shared: Row) -> list[Row]:
    """A row for each backend, from what was measured and the columns that all rows share."""
    ran = [
        k for k, r in results.items() if k != "eager" and r["verdict"] not in ("skipped", "error")
    ]
    tested = results["refs" if "refs" in ran else ran[0]] if ran else {}
    rows = []
    for label, result in results.items():
        row = vars(place) | shared | result | {"case": place.case, "backend": label}
        row["ok"] = result["verdict"] in OK
        row["torch_distance"] = results.get("eager", {}).get("distance")
        row["ref_distance"] = (tested if label == "eager" else result).get("distance")
        for name in ("reason", "evidence", "arguments"):
            if row.get(name):
                row[name] = steady(row[name])
        rows.append(row)
    return rows


@dataclass(frozen=True)
class Batch:
    """What a worker made of several cases, in which environments, and with which source files."""

    results: list[dict[str, Row]]
    environments: list[dict[str, Any]]
    seconds: float
    files: Sequence[str] = ()


def run_batch(
    sandbox: Sandbox, cases: list[tuple[Place, bytes]], worker: bytes, labels: Sequence[str]
) -> Batch:
    """Measure each case. If a process dies, run the backends apart to learn whose fault it is."""
    environments = []
    files: list[str] = []

    def attempt(place: Place, packed: bytes, chosen: Sequence[str], again: bool) -> Any:
        request = pickle.dumps((place, packed, chosen))
        outcome = call_twice(sandbox, request, worker) if again else sandbox.call(worker, request)
        if isinstance(outcome, Lost):
            return outcome
        results, environment, imported = pickle.loads(outcome)
        files.extend(imported)
        if environment not in environments:
            environments.append(environment)
        return results

    def measure(place: Place, packed: bytes) -> dict[str, Row]:
        if place.verdict:
            return unmeasured(labels, place.verdict, place.reason)
        results = attempt(place, packed, labels, again=True)
        if not isinstance(results, Lost):
            return results
        if len(labels) > 1:
            results = attempt(place, packed, ["eager"], again=False)
        if isinstance(results, Lost):
            return unmeasured(labels, "error", results.reason)
        for label in labels[1:]:
            pair = attempt(place, packed, ["eager", label], again=False)
            lost = isinstance(pair, Lost)
            results[label] = {"verdict": "error", "reason": pair.reason} if lost else pair[label]
        return results

    started = time.monotonic()
    results = [measure(*case) for case in cases]
    return Batch(results, environments, time.monotonic() - started, files)
