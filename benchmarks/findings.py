"""Draw findings of the whole survey at random, and show each one so that it can be judged.

    python benchmarks/findings.py [--seed 0] [--count 40] [SUMMARY.csv]

A finding is an operator, dtype and backend whose worst case is `inaccurate` or `wrong`. That case
runs again, and is printed with its worst element and the section of docs/findings.md that explains
it. A finding with no section is a false alarm or a new defect. The exit status is 1 if more than
one in twenty has none.
"""

from __future__ import annotations

import argparse
import random
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

import accuracy
from accuracy.inputs.opinfo import DEFAULT_SEED, describe_call
from accuracy.internals import tree_flatten
from accuracy.studies.export import records
from accuracy.studies.known import excuse, read_known
from accuracy.studies.survey.cases import Builder
from accuracy.studies.survey.rows import Place

DATA = Path(__file__).parents[1] / "data"


def evidence(row: dict[str, Any]) -> list[str]:
    place = Place(row["op"], row["dtype"], "sample", int(row["case"].removeprefix("sample ")))
    case, backend = Builder("cpu", DEFAULT_SEED).build(place), row["backend"]
    with warnings.catch_warnings(action="ignore"):
        whole = accuracy.compare(case.fn, *case.inputs, kwargs=case.kwargs, backends=[backend])
    found = whole[backend]
    lines = [describe_call(case.inputs, case.kwargs), f"{found.verdict}: {found.reason}"]
    for part in tree_flatten(found.outputs)[0]:
        if getattr(part, "summary", None) and not part.ok:
            index = part.worst_index
            got, true = part.output[index].item(), part.precise.value[index].item()
            lines.append(f"at {list(index)} it gives {got:.9g} for {true:.9g}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("summary", nargs="?", type=Path, default=DATA / "survey.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    options = parser.parse_args()
    summary, known = pd.read_csv(options.summary), read_known(DATA / "survey-known.toml")
    findings = list(records(summary[summary.verdict.isin(["inaccurate", "wrong"])]))
    count = min(options.count, len(findings))
    unexplained = 0
    for place in sorted(random.Random(options.seed).sample(range(len(findings)), count)):
        row = findings[place]
        section = excuse(known, row)
        unexplained += section is None
        title = ", ".join(row[name] for name in ("op", "dtype", "backend", "case"))
        print(title, *evidence(row), section or "UNEXPLAINED", sep="\n    ")
    print(f"\n{unexplained} of {count} are unexplained; they were drawn from {len(findings)}")
    return int(20 * unexplained > count)


if __name__ == "__main__":
    raise SystemExit(main())
