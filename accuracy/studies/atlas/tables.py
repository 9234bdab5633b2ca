"""The atlas as the Markdown tables of its docs page."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from accuracy.studies.atomic import replacing
from accuracy.words import Status

#: The largest errors that the CUDA C++ Programming Guide states for its float32 functions, in
#: whole steps from the correctly rounded result. Its `normcdf` and `normcdfinv` are `ndtr(i)`.
CUDA_BOUNDS = {
    name: steps
    for steps, names in {
        0: "reciprocal sqrt",
        1: "expm1 log log1p log2",
        2: "acos asin atan cos cosh erf erfinv exp exp2 log10 rsqrt sin tanh",
        3: "asinh atanh sinh",
        4: "acosh erfc erfcx tan",
        5: "ndtr ndtri",
        6: "i0 i1 lgamma",
    }.items()
    for name in names.split()
}


def whole_steps(ulp_error: float) -> int:
    """The steps from the correctly rounded value, which itself is up to half a ULP from the truth.

    >>> whole_steps(0.5), whole_steps(1.93), whole_steps(4.49)
    (0, 2, 4)
    """
    return math.ceil(ulp_error - 0.5)


def tables(atlas: pd.DataFrame) -> dict[str, str]:
    """Each table by the name of its place in the page."""
    machines = atlas[["device", "dtype", "hardware", "torch", "cuda"]].drop_duplicates()
    columns = sorted({(row.device, row.dtype) for row in atlas.itertuples()}, key=_column_order)
    cells = {(row.function, row.device, row.dtype): _cell(row) for row in atlas.itertuples()}
    return {
        "machines": _markdown(
            ["device", "dtype", "hardware", "torch", "CUDA"],
            sorted(machines.astype(object).fillna("").itertuples(index=False)),
        ),
        "errors": _markdown(
            ["function", *(f"{dtype}, {device}" for device, dtype in columns)],
            (
                [f"`{name}`", *(cells.get((name, *column), "") for column in columns)]
                for name in sorted(set(atlas.function))
            ),
        ),
        "bounds": _markdown(
            ["function", "documented", "measured", "at", "beyond the bound"], _bounds(atlas)
        ),
    }


def rewrite_tables(page: Path, atlas: pd.DataFrame) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    text = with_tables(page.read_text(encoding="utf-8"), atlas)
    with replacing(page) as temporary:
        temporary.write_text(text, encoding="utf-8")


def with_tables(text: str, atlas: pd.DataFrame) -> str:
    made = tables(atlas)
    pattern = rf"<!-- ({'|'.join(made)}) -->.*?<!-- end -->"
    return re.sub(
        pattern, lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", text, flags=re.DOTALL
    )


def _column_order(column: tuple[str, str]) -> tuple[str, bool, bool]:
    return column[0], column[1] == "float32", column[1] == "bfloat16"


def _cell(row: Any) -> str:
    if row.status == "unsupported":
        return "–"
    error = row.max_finite_ulp
    text = "0" if error == 0 else f"{error:.3f}" if error < 100 else f"{error:.3g}"
    text += _mark(row)
    text += f" ({int(row.special_mismatches):,} special)" if row.special_mismatches else ""
    return text + (f" ({int(row.unknown):,} unknown)" if row.unknown else "")


def _mark(row: Any) -> str:
    return "" if row.status != Status.UNCHECKED else "†" if row.confirmed else "‡"


def _bounds(atlas: pd.DataFrame) -> Iterable[list[object]]:
    rows: Any = atlas[(atlas.device == "cuda") & (atlas["dtype"] == "float32")].itertuples()
    for row in sorted(rows, key=lambda row: row.function):
        if row.function in CUDA_BOUNDS:
            bound, steps = CUDA_BOUNDS[row.function], whole_steps(row.max_finite_ulp)
            excesses = ["**yes**"] * (steps > bound)
            excesses += [f"**{int(row.special_mismatches):,} special**"] * bool(
                row.special_mismatches
            )
            place = re.sub(r"\.?0*p", "p", float(row.worst_finite_input).hex())
            measured = f"{steps:,}" if steps < 10**9 else f"{steps:.3g}"
            measured += _mark(row)
            yield [f"`{row.function}`", bound, measured, f"`{place}`", ", ".join(excesses)]


def _markdown(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
