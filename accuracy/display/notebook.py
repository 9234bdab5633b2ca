"""What a notebook calls to speak to its reader and to the index of a batch report."""

from __future__ import annotations

import html
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from accuracy.errors import AccuracyError
from accuracy.gate import Outcome, objections_to
from accuracy.tables import Table, printable
from accuracy.words import Verdict

if TYPE_CHECKING:
    import pandas as pd

    from accuracy.verdict.results import Comparison

__all__ = ["finding", "keep", "listing", "sample", "table", "ulps", "verdicts"]

#: The environment variable by which `accuracy report` tells a notebook where its data goes.
DATA_FOLDER = "ACCURACY_REPORT_DATA"

_KEY = "accuracy_finding"
# In the data folder, under a name that `keep` refuses.
_JOURNAL = ".findings"
_COLOURS = {"ok": "#0069a5", "not ok": "#b3440a", "note": "#626b75", "example": "#7a4fa8"}


@dataclass(frozen=True)
class Finding:
    """A conclusion. `ok` is None for one that is neither good news nor bad.

    An `example` is about something staged, so it neither passes nor fails a check.
    """

    text: str
    ok: bool | None = None
    example: bool = False

    @property
    def label(self) -> str:
        return "example" if self.example else {True: "ok", False: "not ok", None: "note"}[self.ok]

    @property
    def colour(self) -> str:
        """A ground for the label in white, which is then as legible in any theme."""
        return _COLOURS[self.label]

    def __repr__(self) -> str:
        return printable(f"{self.label}: {self.text}")

    def _repr_html_(self) -> str:
        style = (
            f"border-left:4px solid {self.colour};background:{self.colour}12;"
            "padding:7px 14px;margin:4px 0;overflow-wrap:anywhere"
        )
        badge = (
            f"background:{self.colour};color:#fff;border-radius:4px;padding:1px 7px;"
            "margin-right:6px;font-size:0.8em;white-space:nowrap"
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            f'<b style="{badge}">{self.label}</b> {inline_html(self.text)}</div>'
        )


def finding(text: str, *, ok: bool | None = None, example: bool = False) -> None:
    """Show a conclusion, and list it in the report's index. Backticks mark code.

    An `example` is about something staged. It is marked so, and `--check` leaves it out.

    >>> finding("`exp` stays within 1 ULP.", ok=True)
    ok: `exp` stays within 1 ULP.
    >>> finding("The planted fault is caught.", ok=False, example=True)
    example: The planted fault is caught.
    """
    found = Finding(str(text), None if ok is None else bool(ok), bool(example))
    if folder := os.environ.get(DATA_FOLDER):
        # A cell's output can be cleared or captured, so the index does not go by it.
        with Path(folder, _JOURNAL).open("a", encoding="utf-8") as journal:
            journal.write(json.dumps(asdict(found)) + "\n")
    display(found, metadata={_KEY: asdict(found)})


def verdicts(comparison: Comparison, *, of: str = "", examples: Collection[str] = ()) -> None:
    """A finding for each backend, with its first cause. `of` says what was compared.

    `examples` are the labels of the backends that are staged.

    >>> import accuracy, torch
    >>> verdicts(accuracy.compare(torch.neg, torch.ones(2), backends=[]), of="on ones")
    ok: `eager` is `accurate` on ones, with no error.
    """
    staged = {examples} if isinstance(examples, str) else set(examples)
    if unknown := sorted(staged - set(comparison)):
        raise AccuracyError(
            f"examples names {listing(unknown)}, but the backends are {listing(comparison)}"
        )
    for label, each in comparison.items():
        text = f"`{label}` is `{each.verdict}` {of}".rstrip()
        if not each.count:
            text += f": {each.reason.rstrip('.') or 'there are no elements'}"
        elif each.special_mismatches:
            text += f", with {each.special_mismatches:,} wrong NaN or infinite values"
        elif not each.max_ulp:
            text += ", with no error"
        else:
            text += f", with errors up to {ulps(each.max_ulp)} ULP"
            # Values near zero make the largest ULP error of a sound result look alarming.
            if each.verdict == Verdict.WITHIN_BUDGET and math.isfinite(each.snr_db):
                text += f" and an SNR of {each.snr_db:.0f} dB"
        if each.unconstrained >= 0.01:
            text += f". {_unchecked(each.unconstrained)}"
        if each.causes:
            text += f". Cause: `{each.causes[0].name}` ({each.causes[0].evidence.rstrip('.')})"
        outcome = Outcome(label, each.verdict, count=each.count)
        spared = each.verdict == Verdict.SKIPPED and label in comparison.optional
        unsure = spared or (each.ok and each.unconstrained > 0.5)
        finding(
            f"{text}.", ok=None if unsure else not objections_to([outcome]), example=label in staged
        )


def _unchecked(share: float) -> str:
    if share == 1:
        return "No value could be checked: the budget exceeds them all"
    checked = "Under 1%" if share > 0.99 else f"Only {1 - share:.0%}"
    return f"{checked} of the values could be checked: the budget exceeds the others"


def sample(name: str) -> Path:
    """The path of a file that comes with the notebooks.

    >>> sample("failing-tests.log").is_file()
    True
    """
    from accuracy.display.reports.catalog import bundled_folder

    return bundled_folder() / "samples" / name


def table(frame: pd.DataFrame, *, caption: str = "", rows: int = 20) -> None:
    """Show the first `rows` rows without the index, and say so if there are more.

    >>> import pandas as pd
    >>> table(pd.DataFrame({"op": ["exp", "log"], "max_ulp": [0.50001, 2.0]}), rows=1)
    The first 1 of 2 rows
    op   max_ulp
    exp  0.5
    """
    import pandas as pd

    if frame.empty:
        return
    if len(frame) > rows:
        part = f"first {rows:,} of {len(frame):,} rows"
        caption = f"{caption} ({part})" if caption else f"The {part}"
    cells = [
        [None if cell is pd.NA else cell for cell in row]
        for row in _with_missing_text_as_none(frame.head(rows)).itertuples(index=False)
    ]
    display(Table([str(column) for column in frame.columns], cells, caption))


def keep(result: Any, name: str) -> None:
    """Store a result or a DataFrame beside the report, which links to it.

    A DataFrame becomes `name.csv`, and anything that `accuracy.save` takes `name.parquet`.
    A name that this run has used gets a suffix: `name-2.csv`. Outside `accuracy report` nothing is
    written.

    >>> import pandas as pd
    >>> keep(pd.DataFrame({"max_ulp": [0.5]}), "errors")
    """
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise AccuracyError(f"{name!r} cannot name a file; use letters, digits, '-' and '_'")
    if not (folder := os.environ.get(DATA_FOLDER)):
        return
    import pandas as pd

    is_table = isinstance(result, pd.DataFrame)
    path = _new_file(Path(folder), name, ".csv" if is_table else ".parquet")
    try:
        if is_table:
            from accuracy.studies.export import csv_text

            path.write_text(csv_text(result), encoding="utf-8", newline="")
        else:
            from accuracy.studies.store import save

            save(result, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def listing(items: Iterable[object], *, most: int = 6) -> str:
    """The distinct items as code in a sentence.

    >>> listing(["exp", "log", "exp", "sin"]), listing("abcd", most=2)
    ('`exp`, `log` and `sin`', '`a`, `b` and 2 more')
    """
    words = [f"`{item}`" for item in dict.fromkeys(items)]
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:]))) or "none"


def ulps(error: float) -> str:
    """An error in ULP as the pictures print it.

    >>> ulps(0.50002), ulps(1.09e9)
    ('0.50002', '1.09×10⁹')
    """
    from accuracy.display.plots import scales

    return scales.ulps(error)


def inline_html(text: str) -> str:
    """The text escaped, with backticks as its only markup."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def findings_of(outputs: Iterable[Mapping[str, Any]]) -> tuple[Finding, ...]:
    """The findings that the outputs of an executed notebook still show."""
    entries = (output.get("metadata", {}).get(_KEY) for output in outputs)
    return tuple(Finding(**entry) for entry in entries if entry)


def _take_findings(folder: Path) -> tuple[Finding, ...]:
    """Every finding of a run. Their journal is removed, which leaves only data in the folder."""
    if not (journal := folder / _JOURNAL).exists():
        return ()
    lines = journal.read_text(encoding="utf-8").splitlines()
    journal.unlink()
    return tuple(Finding(**json.loads(line)) for line in lines)


def _new_file(folder: Path, name: str, ending: str) -> Path:
    """An empty file that no other call has, even in another thread or process."""
    # Case is ignored, as some file systems ignore it.
    taken = {each.name.lower() for each in folder.iterdir()}
    stems = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    while True:
        path = folder / f"{next(stems)}{ending}"
        if path.name.lower() not in taken:
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path


def _with_missing_text_as_none(frame: pd.DataFrame) -> pd.DataFrame:
    # pandas stores missing text as NaN, which in a column of figures is a result.
    from pandas.api.types import infer_dtype

    is_figure = [infer_dtype(column) in ("floating", "complex") for _, column in frame.items()]
    return frame.astype(object).where(frame.notna() | is_figure, None)
