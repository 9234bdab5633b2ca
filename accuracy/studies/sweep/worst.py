"""The worst case of a sweep: searching for it between samples, and confirming it with Arb."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import Format
from accuracy.metrics import ulp_error
from accuracy.metrics.doubts import SETTLED_SHARE, SETTLED_ULP
from accuracy.oracle.limits import current_limits, limits
from accuracy.studies.sweep.inputs import ordinals_of, values_of
from accuracy.studies.sweep.ledger import SweepLedger
from accuracy.studies.sweep.result import Input
from accuracy.studies.sweep.stream import Sweeper, Totals
from accuracy.words import Status

# Each round tries this many neighbours of the worst inputs of as many binades, and then looks
# this many times closer. Error that grows towards a root or a pole leads the way.
_LEADS, _NEIGHBOURS, _CLOSER = 6, 48, 8
_CONFIRMING_BITS = 4096


def search(sweeper: Sweeper, totals: Totals, seed: int) -> None:
    """Look for worse inputs near the worst samples. It changes the maxima, and no mean or count."""
    job, random = sweeper.job, np.random.default_rng(seed)
    axis, arity = job.grid.axis, job.grid.arity
    reach = min(int(axis.size / job.grid.total ** (1 / arity)) + 1, axis.size // 2, 2**62)
    while reach and (leads := _leads(totals, arity)).size:
        centres = ordinals_of(leads, axis.format).repeat(_NEIGHBOURS, axis=0)
        # Clipped before the step is taken, since ordinals use all of int64.
        lowest = np.maximum(centres, axis.first + reach) - reach
        highest = np.minimum(centres, axis.last - reach) + reach
        nearby = np.unique(random.integers(lowest, highest, endpoint=True), axis=0)
        found = Totals.empty(job)
        for label, ledger in totals.ledgers.items():
            found.ledgers[label].status = ledger.status
        for start in range(0, len(nearby), sweeper.length):
            ordinals = nearby[start : start + sweeper.length].T
            block = sweeper.results(list(values_of(ordinals, axis.format, job.device)), found)
            sweeper.settle(block, found)
        for label, ledger in totals.ledgers.items():
            ledger.take_maxima(found.ledgers[label])
        reach //= _CLOSER


def _leads(totals: Totals, arity: int) -> np.ndarray:
    leads = [np.empty((0, arity))]
    for ledger in totals.ledgers.values():
        errors = ledger.errors(finite=True)
        best = np.argsort(-errors, kind="stable")[:_LEADS]
        if ledger.status == "ran":
            leads.append(ledger.cases(finite=True)[0][best[errors[best] > 0], :arity])
    return np.unique(np.concatenate(leads), axis=0)


@dataclass(frozen=True)
class Worst:
    """A worst case. Its `error` is Arb's where that agrees with the sweep's, which is `found`."""

    input: Input = None
    output: float | complex | None = None
    precise: float | complex | None = None
    found: float = math.nan
    error: float = math.nan
    confirmed: bool = False

    def corrected(self, errors: Tensor) -> Tensor:
        """Errors with Arb's figure for this case, and for any too near it to tell apart."""
        if self.error == self.found or not math.isfinite(self.error):
            return errors
        level = (errors.abs() >= min(self.found, self.error)) & errors.isfinite()
        return torch.where(level, errors.sign() * self.error, errors)


def confirm(sweeper: Sweeper, ledger: SweepLedger, *, finite: bool) -> Worst:
    """A backend's worst case, or its worst finite one, computed again in Arb."""
    errors, (arguments, outputs) = ledger.errors(finite), ledger.cases(finite)
    binade, job, truth = int(errors.argmax()), sweeper.job, sweeper.truth
    if errors[binade] < 0:
        return Worst()
    point, found = arguments[binade, : job.grid.arity].tolist(), float(errors[binade])
    inputs = [_argument(x, job.grid.axis.format).to(job.device) for x in point]
    output = outputs[binade].item() if truth.dtype.is_complex else outputs[binade].real.item()
    where = point[0] if len(point) == 1 else tuple(point)
    worst = Worst(where, output, found=found, error=found)
    if not callable(truth.oracle):
        with limits(precision=min(current_limits().precision, _CONFIRMING_BITS)):
            exact = replace(truth, oracle="auto").at(inputs, escalate=True)
        error = ulp_error(np.array([output]), exact, dtype=ledger.dtype).item()
        tolerance = 2 * max(SETTLED_ULP, SETTLED_SHARE * error) if error < math.inf else 0
        agrees = exact.status == Status.BOUNDED and (
            error == found or abs(error - found) <= tolerance
        )
        worst = replace(worst, confirmed=agrees)
        if agrees and truth.oracle == "auto":
            return replace(worst, precise=exact.value.item(), error=error)
        if agrees and error == math.inf:  # an unchecked reference may be wrong in another way
            return replace(worst, precise=exact.value.item())
    return replace(worst, precise=truth.at(inputs).value.item())


def _argument(value: float, fmt: Format) -> Tensor:
    if math.isnan(value):  # a cast may drop its sign, which signbit and copysign read
        last = max(2 ** (fmt.bits - 1) - 1, fmt.last_code + 1)
        return values_of(np.array([last if math.copysign(1, value) > 0 else -1 - last]), fmt)
    return torch.tensor([value], dtype=torch.float64).to(fmt.storage)
