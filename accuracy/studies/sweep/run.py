"""`sweep`: an elementwise function's error at every value of a format."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from accuracy.backends import devices
from accuracy.backends.choosing import resolve
from accuracy.backends.prepared import Skipped
from accuracy.errors import AccuracyError
from accuracy.floats import Format, dtype_name, format_of
from accuracy.floats.names import storage_of
from accuracy.oracle.limits import current_limits, limits
from accuracy.oracle.truth.api import Oracle, check_options
from accuracy.progress import progress as progress_bar
from accuracy.studies.cluster import Cluster, Lost
from accuracy.studies.sweep.inputs import MOST_INPUTS, Samples, make_grid, spread_out
from accuracy.studies.sweep.report import report
from accuracy.studies.sweep.result import Sweep
from accuracy.studies.sweep.stream import MOST_KEPT, SIZES, Sweeper, SweepJob, Totals
from accuracy.studies.sweep.worst import search as search_worst

# A sweep may send one input to Arb for every two units of the effort limit: minutes, by default.
_EFFORT_AN_INPUT = 2

# A worker's task: the positions of some inputs, and the labels of some backends.
_Part = tuple[tuple[int, int], tuple[str, ...]]


class TooSlow(AccuracyError):
    """A sweep would need Arb or mpmath for more inputs than the effort limit allows."""


def sweep(
    fn: Callable[..., Any],
    dtype: Format | torch.dtype | str,
    backends: Any = ("eager",),
    low: float | None = None,
    high: float | None = None,
    samples: int | None = None,
    device: torch.device | str = "cpu",
    *,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Oracle = "auto",
    casts: str = "auto",
    arity: int | None = None,
    seed: int = 0,
    search: bool = True,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool | None = None,
) -> Sweep:
    """The errors of an elementwise function of one or two arguments over a whole format.

    `dtype` is any element format. One that torch has no dtype for arrives in float32, and results
    are scored in the dtype that `fn` returns.

    The inputs are all values with `low <= x <= high`; with neither limit, every bit pattern.
    `samples` takes that many finite ones instead, spread over all binades. So does a sweep of
    more than 2³² inputs, with 65,536. A sampled sweep then searches near its worst inputs, unless
    `search=False`. `arity` is needed only where `fn` takes either one argument or two.
    `workers` or a Dask `scheduler` share a long sweep among processes. Ctrl-C returns what has
    been measured so far, marked as `partial`.

    >>> result = sweep(torch.sqrt, torch.float16, low=1, high=4)["eager"]
    >>> result.count, result.correctly_rounded, result.confirmed
    (2049, 1.0, True)
    """
    check_options(oracle, casts)
    fmt, device, chosen = _format(dtype), _device(device), resolve(backends)
    for label, backend in chosen.items():
        if not backend.can_rerun:
            raise AccuracyError(
                f"backend {label!r} is a finished output, but a sweep chooses the inputs; "
                "give a backend's name or a callable"
            )
    samples = None if samples is None else _whole("samples", samples, 1, MOST_INPUTS)
    seed = _whole("seed", seed, 0, 2**30 - 1)
    name, arities = _name_of(fn), [_whole("arity", arity, 1, 2)] if arity is not None else None
    on_device = fn if device.type == "cpu" else devices.move_function(fn, device)

    def plan(arity: int) -> SweepJob:
        grid = make_grid(fmt, arity, low, high, samples, seed=seed, longest=SIZES[device.type].run)
        return SweepJob(on_device, kwargs, chosen, grid, device, oracle, casts)

    with torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext():
        sweeper = _first_that_records([plan(k) for k in arities or _arities(fn, kwargs)])
        grid, totals = sweeper.job.grid, Totals.empty(sweeper.job)
        kept, partial = None, False
        try:
            if grid.total <= MOST_KEPT:
                block = sweeper.results(grid.span(0, grid.total, device), totals)
                kept = block, sweeper.settle(block, totals, thorough=True)
            else:
                _refuse_if_too_slow(sweeper)
                with progress_bar(total=grid.total, description=name, show=progress) as bar:
                    if workers is None and scheduler is None:
                        sweeper.stream(0, grid.total, totals, bar.update)
                    else:
                        _share(sweeper.job, Cluster(workers, scheduler), totals, bar)
            if search and isinstance(grid, Samples):
                search_worst(sweeper, totals, seed)
        except KeyboardInterrupt:
            partial = True
        return report(sweeper, totals, kept, name=name, low=low, high=high, partial=partial)


def _format(dtype: Format | torch.dtype | str) -> Format:
    parsed, carried = storage_of(dtype)
    if parsed.is_complex:
        raise AccuracyError(
            f"a sweep takes real inputs, not {dtype_name(parsed)}; sweep the two parts, as in "
            "lambda x, y: fn(torch.complex(x, y))"
        )
    return carried or format_of(parsed)


def _device(given: torch.device | str) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise AccuracyError(f"{given!r} is not a device; use 'cpu' or 'cuda'") from None
    if device.type not in SIZES:
        raise AccuracyError(
            f"true values need float64, so a sweep runs on 'cpu' or 'cuda'; to measure {device}, "
            f"pass backends=['eager:{device}']"
        )
    try:
        devices.require_device(device)
    except Skipped as missing:
        raise AccuracyError(f"{missing}; use device='cpu'") from None
    return device


def _whole(name: str, given: Any, least: int, most: int) -> int:
    try:
        number = int(given) if isinstance(given, float) and given.is_integer() else given
        if not isinstance(given, bool) and least <= operator.index(number) <= most:
            return operator.index(number)
    except TypeError:
        pass
    raise AccuracyError(f"{name} must be a whole number from {least} to {most:,}, not {given!r}")


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__).removeprefix("special_").strip("<>")


def _arities(fn: Any, kwargs: Any) -> list[int]:
    """The numbers of tensors that `fn` may take, by its signature. torch's own have none."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except (TypeError, ValueError):
        return [1, 2]
    fitting, keywords = [], kwargs if isinstance(kwargs, Mapping) else {}
    for arity in (1, 2):
        try:
            signature.bind(*[None] * arity, **keywords)
        except TypeError as error:
            problem = error
        else:
            fitting.append(arity)
    if not fitting:
        raise AccuracyError(
            f"a sweep calls fn with one tensor or two, but fn{signature} takes neither "
            f"({problem}); give its other arguments in kwargs, or wrap it in a lambda"
        )
    return fitting


def _first_that_records(jobs: list[SweepJob]) -> Sweeper:
    """The first job in which `fn` accepts its arguments."""
    try:
        return Sweeper(jobs[0])
    except AccuracyError as error:
        cause = error.__cause__
        if isinstance(cause, NotImplementedError) and jobs[0].grid.dtype.itemsize == 1:
            advice = "few kernels take float8, so try lambda x: fn(x.float()).to(x.dtype)"
            raise AccuracyError(f"{error}; {advice}") from cause
        if len(jobs) == 1 or not isinstance(cause, TypeError):
            raise
        try:
            return _first_that_records(jobs[1:])
        except AccuracyError as second:
            raise (error if isinstance(second.__cause__, TypeError) else second) from None


def _refuse_if_too_slow(sweeper: Sweeper) -> None:
    """Judge from a sample how many inputs float64 cannot settle."""
    truth, grid = sweeper.truth, sweeper.job.grid
    total, allowed = grid.total, max(current_limits().effort / _EFFORT_AN_INPUT, MOST_KEPT)
    if total <= allowed or truth.oracle == "float64":
        return
    share, why = 1.0, "mpmath"
    if truth.oracle == "auto":
        inputs = spread_out(grid, MOST_KEPT, sweeper.job.device)
        results = sweeper.results(inputs, Totals.empty(sweeper.job)).results
        with limits(effort=0):
            unsettled = ~truth.at(inputs, list(results.values())).known.cpu()
        if unsettled.any() and (balls := truth.bound(inputs, inputs)):
            unsettled &= ~balls.flat
        share, why = unsettled.double().mean().item(), "Arb"
        if share == 1 and not (some := truth.at([x[::4096] for x in inputs])).known.any():
            raise TooSlow(f"fn has no precise value, so there is nothing to sweep: {some.reason}")
    if share * total > allowed:
        raise TooSlow(
            f"about {share * total:.1g} of these {total:,} inputs need {why}, at some 20 µs each, "
            f"and the limit is {allowed:g}; pass samples= or a narrower low and high, accept an "
            'unchecked reference with oracle="float64", or raise accuracy.limits(effort=...)'
        )


def _share(job: SweepJob, cluster: Cluster, totals: Totals, bar: Any) -> None:
    """Sweep spans of the inputs on the workers. If one dies, its backends run apart."""
    total, block = job.grid.total, job.sizes.block
    with cluster:
        size = min(max(total // (4 * cluster.size) // block, 1) * block, job.sizes.batch)
        spans = [(start, min(start + size, total)) for start in range(0, total, size)]
        task = functools.partial(_sweep_span, replace(job, grid=replace(job.grid)))
        done: dict[_Part, Totals] = {}
        apart: list[_Part] = []
        try:
            for parts in ([(span, tuple(job.backends)) for span in spans], apart):
                for index, outcome in cluster.map(task, parts):
                    span, labels = parts[index]
                    if isinstance(outcome, Lost) and len(labels) > 1:
                        apart += [(span, (label,)) for label in labels]
                        continue
                    if isinstance(outcome, Lost):
                        reason, outcome = outcome.reason, Totals.empty(job)
                        ledger = outcome.ledgers[labels[0]]
                        ledger.status, ledger.reason = "error", reason
                    done[span, labels] = outcome
                    bar.update((span[1] - span[0]) * ("eager" in labels))
        finally:
            for part in sorted(done):  # in order, so that every run gives the same sums
                totals.merge(done[part])


def _sweep_span(job: SweepJob, part: _Part) -> Totals:
    span, labels = part
    job = replace(job, backends={label: job.backends[label] for label in labels})
    totals = Totals.empty(job)
    Sweeper(job).stream(*span, totals, lambda count: None)
    return totals
