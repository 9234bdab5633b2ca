"""One numerical failure, as a log states it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from accuracy.tables import html_table


@dataclass(frozen=True, slots=True, repr=False, kw_only=True)
class Failure:
    """What a log says about one failed comparison. A field is None where the log is silent."""

    test: str | None = None
    op: str | None = None
    dtype: str | None = None
    device: str | None = None
    mismatched: int | None = None
    total: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    atol: float | None = None
    rtol: float | None = None
    #: The error of the implementation under test, and eager's, in the dialect's own measure.
    ref_distance: float | None = None
    torch_distance: float | None = None
    #: The normalised mean squared error, the signal-to-noise ratio in decibels and the cosine
    #: similarity, and the limit that the test set for whichever it measured.
    nmse: float | None = None
    sqnr_db: float | None = None
    cosine: float | None = None
    limit: float | None = None
    sample_index: int | None = None
    #: Where the message first appears, counting from 1.
    line: int | None = None
    #: What the figures alone suggest, and a short name for it.
    hint: str | None = None
    pattern: str | None = None
    #: Whose message this is: "assert_close", "python_ref", "numpy" and so on.
    dialect: str | None = None
    #: The test's class.
    suite: str | None = None
    #: OpInfo's description of the inputs, and whether they are "sample" or "reference" inputs.
    sample: str | None = None
    sample_kind: str | None = None
    #: Where max_abs and max_rel occurred.
    abs_index: tuple[int, ...] | None = None
    rel_index: tuple[int, ...] | None = None
    #: The expected value, when scalars were compared.
    expected: float | None = None
    #: The file, and the member if it is an archive.
    source: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Every field by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _stated(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.to_dict().items() if value is not None]

    def __repr__(self) -> str:
        return f"Failure({', '.join(f'{name}={value!r}' for name, value in self._stated())})"

    def _repr_html_(self) -> str:
        return html_table(("field", "value"), self._stated())
