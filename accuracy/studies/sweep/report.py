"""From a sweep's totals to its result."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accuracy.metrics import Summary, signed_ulp_error, tally
from accuracy.metrics.summary import read_row
from accuracy.oracle.truth.result import Precise
from accuracy.studies.sweep.inputs import Axis, Samples, values_of
from accuracy.studies.sweep.ledger import SweepLedger
from accuracy.studies.sweep.result import Binade, Sweep, SweepErrors
from accuracy.studies.sweep.stream import Block, Sweeper, Totals
from accuracy.studies.sweep.worst import confirm


def report(
    sweeper: Sweeper,
    totals: Totals,
    kept: tuple[Block, Precise] | None,
    *,
    name: str,
    low: float | None,
    high: float | None,
    partial: bool,
) -> Sweep:
    """`kept` holds every input, result and true value of a small sweep."""
    grid = sweeper.job.grid
    inputs = precise = None
    if kept:
        inputs = (kept[0].inputs[0] if grid.arity == 1 else torch.stack([*kept[0].inputs], 1)).cpu()
        value = kept[1].value
        precise = (value if value.is_complex() else value.double()).where(kept[1].known, math.nan)
    return Sweep(
        name=name,
        dtype=grid.dtype,
        carried=None if grid.axis.format.is_native else grid.axis.format,
        output_dtype=sweeper.truth.dtype,
        device=str(sweeper.job.device),
        arity=grid.arity,
        low=None if low is None else float(low),
        high=None if high is None else float(high),
        total=grid.total,
        exhaustive=not isinstance(grid, Samples),
        partial=partial,
        status=totals.status,
        reason=totals.reason,
        backends={
            label: _errors(
                sweeper, ledger, *((kept[0].results.get(label), kept[1]) if kept else ())
            )
            for label, ledger in totals.ledgers.items()
        },
        inputs=inputs,
        precise=None if precise is None else precise.cpu(),
    )


def _errors(
    sweeper: Sweeper,
    ledger: SweepLedger,
    outputs: Tensor | None = None,
    precise: Precise | None = None,
) -> SweepErrors:
    if not ledger.table[:, [tally.COUNT, tally.UNKNOWN]].any():
        figures = Summary.unmeasured().figures()
        return SweepErrors(**figures, status=ledger.status, reason=ledger.reason)
    worst = finite = confirm(sweeper, ledger, finite=False)
    if worst.found == math.inf:
        finite = confirm(sweeper, ledger, finite=True)
    for column in (ledger.errors(finite=False), ledger.errors(finite=True)):
        column[column >= 0] = finite.corrected(torch.from_numpy(column[column >= 0]))
    errors, index = None, None
    if outputs is not None and precise is not None:
        outputs = outputs.cpu()
        errors = signed_ulp_error(outputs, precise)
        sizes = errors.abs().nan_to_num(-1.0, math.inf)
        if sizes.max() >= worst.found:  # and not found by the search
            index = (int(sizes.argmax()),)
        errors = finite.corrected(errors)
    total = tally.combine(ledger.table[:, : tally.WIDTH])[0]
    return SweepErrors(
        **read_row(total.tolist(), index),
        status=ledger.status,
        reason=ledger.reason,
        worst_input=worst.input,
        worst_output=worst.output,
        worst_precise=worst.precise,
        worst_finite_input=finite.input,
        confirmed=worst.confirmed,
        close_calls=ledger.close_calls,
        searched=ledger.searched,
        binades=functools.partial(_binades, sweeper.job.grid.axis, sweeper.job.grid.arity, ledger),
        errors=errors,
        outputs=outputs,
    )


def _binades(axis: Axis, arity: int, ledger: SweepLedger) -> tuple[Binade, ...]:
    fmt, shift = axis.format, axis.shift
    used = np.flatnonzero(ledger.table[:, [tally.COUNT, tally.UNKNOWN]].any(1))
    firsts = (used + ledger.first) << shift
    lows, highs = (values_of(x, fmt).double().numpy() for x in (firsts, firsts + (2**shift - 1)))
    end = math.inf if fmt.has_infinity else fmt.largest  # in the place of a NaN
    lows, highs = np.where(np.isnan(lows), -end, lows), np.where(np.isnan(highs), end, highs)
    points = ledger.cases(finite=False)[0][used].tolist()
    rows = ledger.table[used, : tally.WIDTH].tolist()
    binades = []
    for row, low, high, point in zip(rows, lows.tolist(), highs.tolist(), points, strict=True):
        figures: dict[str, Any] = read_row(row, None)
        worst = (point[0] if arity == 1 else tuple(point)) if figures["count"] else None
        binades.append(Binade(**figures, low=low, high=high, worst_input=worst))
    return tuple(binades)
