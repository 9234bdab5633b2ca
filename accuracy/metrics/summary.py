"""The errors of many elements in a few figures."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from accuracy.metrics import tally
from accuracy.tables import Shown, Table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary(Shown):
    """The errors of a result. Unknown elements are left out of every figure but `unknown`.

    - `count`: the elements scored. `finite`: those where both sides are finite.
    - `max_ulp`, `mean_ulp`: inf if there are `special_mismatches`, the NaNs and infinities on
      either side that correct rounding does not give. `max_finite_ulp` and `mean_finite_ulp`
      leave those out.
    - `bias_ulp`: the mean of `actual − true` beyond that of correct rounding, in ULP.
      `outward_bias_ulp` counts away from zero as positive, so it shows truncation in data of
      both signs.
    - `correctly_rounded`: a share. A zero of the wrong sign is in it, and in `wrong_sign_zeros`.
    - `max_abs`, `max_rel`, `rmse`, `snr_db` and both biases use the finite pairs. `signal_db` and
      `noise_db` are the summed squares of their true values and errors.
    - `distance`: `Σ |actual − true|` as PyTorch's tests compute it, so it can be inf or NaN.
    - `worst_index`: the first element with the error `max_ulp`.
    - `histogram`: how many ULP errors fall at or under each of `histogram_edges`, and above the
      edge before it.
    """

    histogram_edges: ClassVar[tuple[float, ...]] = (*tally.EDGES, math.inf)

    count: int = 0
    max_ulp: float = 0.0
    mean_ulp: float = 0.0
    bias_ulp: float = 0.0
    correctly_rounded: float = 1.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    rmse: float = 0.0
    snr_db: float = math.inf
    distance: float = 0.0
    special_mismatches: int = 0
    worst_index: tuple[int, ...] | None = None
    histogram: tuple[int, ...] = (0,) * len(histogram_edges)
    unknown: int = 0
    wrong_sign_zeros: int = 0
    max_finite_ulp: float = 0.0
    mean_finite_ulp: float = 0.0
    outward_bias_ulp: float = 0.0
    finite: int = 0
    signal_db: float = -math.inf
    noise_db: float = -math.inf

    @staticmethod
    def unmeasured(unknown: int = 0) -> Summary:
        """NaN for every figure, since a 0 would read as a perfect result."""
        figures: dict[str, Any] = {f.name: math.nan for f in fields(Summary) if f.type == "float"}
        return Summary(unknown=unknown, **figures)

    def figures(self) -> dict[str, Any]:
        """The fields of `Summary` by name, without those of a subclass."""
        return {name: getattr(self, name) for name in _FIELDS}

    def to_frame(self) -> pd.DataFrame:
        """The figures as one row."""
        import pandas as pd

        return pd.DataFrame([self.figures()])

    def _shown(self) -> list[tuple[str, object]]:
        rare = [name for name in ("unknown", "wrong_sign_zeros") if getattr(self, name)]
        if self.special_mismatches:
            rare.append("max_finite_ulp")
        return [(name, getattr(self, name)) for name in (*_FIELDS[:12], *rare)]

    def _blocks(self) -> Iterable[str | Table]:
        yield Table((type(self).__name__, ""), self._shown())


_FIELDS = tuple(field.name for field in fields(Summary))


def read_row(row: Sequence[float], worst_index: tuple[int, ...] | None) -> dict[str, Any]:
    """The fields of a `Summary`, from a row of totals."""
    count, finite = int(row[tally.COUNT]), int(row[tally.FINITE])
    unknown, mismatches = int(row[tally.UNKNOWN]), int(row[tally.MISMATCHES])
    if not count:
        return (Summary.unmeasured(unknown) if unknown else Summary()).figures()
    noise, noise_shift = _sum_of_squares(*row[tally.NOISE : tally.NOISE + 3])
    signal, signal_shift = _sum_of_squares(*row[tally.SIGNAL : tally.SIGNAL + 3])
    signal_db, noise_db = _decibels(signal, signal_shift), _decibels(noise, noise_shift)
    above = [count, *map(int, row[tally.ABOVE : tally.MAX_ABS]), 0]
    matched = count - mismatches
    return {
        "count": count,
        "max_ulp": row[tally.MAX_ULP],
        "mean_ulp": math.inf if mismatches else row[tally.ULP] / count,
        "bias_ulp": row[tally.BIAS] / max(finite, 1),
        "correctly_rounded": row[tally.CORRECT] / count,
        "max_abs": row[tally.MAX_ABS],
        "max_rel": row[tally.MAX_REL],
        "rmse": math.sqrt(noise) / math.sqrt(max(finite, 1)) * 2.0**noise_shift,
        "snr_db": _snr(signal_db, noise_db, finite, mismatches),
        "distance": row[tally.DISTANCE],
        "special_mismatches": mismatches,
        "worst_index": worst_index,
        "histogram": tuple(above[k] - above[k + 1] for k in range(len(above) - 1)),
        "unknown": unknown,
        "wrong_sign_zeros": int(row[tally.WRONG_ZEROS]),
        "max_finite_ulp": row[tally.MAX_FINITE_ULP] if matched else math.nan,
        "mean_finite_ulp": row[tally.ULP] / matched if matched else math.nan,
        "outward_bias_ulp": row[tally.OUTWARD] / max(finite, 1),
        "finite": finite,
        "signal_db": signal_db,
        "noise_db": noise_db,
    }


def merge(summaries: Iterable[Summary]) -> Summary:
    """The summary of several results taken together. `worst_index` is that of the worst one.

    >>> import torch
    >>> from accuracy.metrics import summarize
    >>> ones = torch.ones(2)
    >>> merge([summarize(ones, ones), summarize(ones + 2**-23, ones)]).mean_ulp
    0.5
    """
    everything = list(summaries)
    unknown = sum(part.unknown for part in everything)
    parts = [part for part in everything if part.count]
    if not parts:
        unmeasured = any(math.isnan(part.max_ulp) for part in everything)
        return Summary.unmeasured(unknown) if unmeasured else Summary()
    if len(parts) == 1:
        return replace(Summary(**parts[0].figures()), unknown=unknown)

    def mean(name: str, weights: list[int], otherwise: float = 0.0) -> float:
        total = sum(weights)
        terms = [getattr(p, name) * w for p, w in zip(parts, weights, strict=True) if w]
        return sum(terms) / total if total else otherwise

    counts, finites = [p.count for p in parts], [p.finite for p in parts]
    matched = [p.count - p.special_mismatches for p in parts]
    finite, mismatches = sum(finites), sum(p.special_mismatches for p in parts)
    signal_db = _add_decibels([p.signal_db for p in parts])
    noise_db = _add_decibels([p.noise_db for p in parts])
    worst = max(parts, key=lambda part: part.max_ulp)
    return Summary(
        count=sum(counts),
        max_ulp=worst.max_ulp,
        mean_ulp=mean("mean_ulp", counts),
        bias_ulp=mean("bias_ulp", finites),
        correctly_rounded=mean("correctly_rounded", counts),
        max_abs=max(p.max_abs for p in parts),
        max_rel=max(p.max_rel for p in parts),
        rmse=math.hypot(*(p.rmse * math.sqrt(p.finite / finite) for p in parts if p.finite)),
        snr_db=_snr(signal_db, noise_db, finite, mismatches),
        distance=sum(p.distance for p in parts),
        special_mismatches=mismatches,
        worst_index=worst.worst_index,
        histogram=tuple(map(sum, zip(*(p.histogram for p in parts), strict=True))),
        unknown=unknown,
        wrong_sign_zeros=sum(p.wrong_sign_zeros for p in parts),
        max_finite_ulp=max(
            (p.max_finite_ulp for p in parts if p.count > p.special_mismatches), default=math.nan
        ),
        mean_finite_ulp=mean("mean_finite_ulp", matched, math.nan),
        outward_bias_ulp=mean("outward_bias_ulp", finites),
        finite=finite,
        signal_db=signal_db,
        noise_db=noise_db,
    )


def _sum_of_squares(small: float, middling: float, large: float) -> tuple[float, int]:
    """A sum and a shift, which stand for `sum · 4^shift`."""
    if large:
        return large + middling * tally.DOWN * tally.DOWN, tally.SHIFT
    if middling:
        return middling + small * tally.DOWN * tally.DOWN, 0
    return small, -tally.SHIFT


def _decibels(total: float, shift: int) -> float:
    return 10 * math.log10(total) + 20 * math.log10(2) * shift if total else -math.inf


def _add_decibels(levels: list[float]) -> float:
    nepers = math.log(10) / 10
    return float(np.logaddexp.reduce(np.array(levels) * nepers)) / nepers


def _snr(signal_db: float, noise_db: float, finite: int, mismatches: int) -> float:
    if mismatches and not finite:
        return math.nan  # inf would call a result perfect that holds nothing but wrong NaNs
    return math.inf if noise_db == -math.inf else signal_db - noise_db
