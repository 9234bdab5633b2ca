"""A gate for a kernel: a search for an input on which it is wrong."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from accuracy.analysis.assertion import one_backend
from accuracy.backends.choosing import resolve
from accuracy.backends.running import Backend
from accuracy.errors import AccuracyError
from accuracy.oracle.recording.arrays import takes_arrays
from accuracy.oracle.recording.isolation import copy_inputs
from accuracy.oracle.recording.recorder import keywords_of
from accuracy.oracle.truth.api import check_options
from accuracy.processwide import gradual_underflow
from accuracy.studies.check.answer import answer, failure_of
from accuracy.studies.check.bench import Bench
from accuracy.studies.check.result import Check, CheckFailure, CheckRow
from accuracy.studies.check.search import Search
from accuracy.studies.check.stand import Elsewhere

__all__ = ["Check", "CheckFailure", "CheckRow", "Elsewhere", "check"]


@gradual_underflow()
@takes_arrays
def check(
    fn: Callable[..., Any],
    *inputs: Any,
    backend: Any = "eager",
    seconds: float = 30,
    seed: int = 0,
    grad: bool | None = None,
    pin: Mapping[Any, Any] | None = None,
    bounds: Mapping[Any, Any] | None = None,
    extreme: bool = False,
    deterministic: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Check:
    """Search values, sizes, layouts and conduct for an input on which `backend` is not `fn`.

    The kernel is held only to inputs on which eager is ok, and may refuse any but the given one.
    Gradients are checked if an input or parameter requires them, or as `grad` says.

    - `pin`: `{0: -1}` keeps the last size of the first input, and `{"w": "all"}` every size of `w`.
    - `bounds`: `{0: (0, 1)}` keeps an input's values in a range, and `{0: "given"}` as they are.
    - `extreme`: NaN, infinite and near-overflow inputs fail it, where they are only reported.
    - `deterministic`: so do bits that change between runs, or with the other rows of a batch.

    >>> import torch
    >>> result = check(torch.relu, torch.rand(64), backend=torch.clone)
    >>> result.ok, result.failures[0].case, result.failures[0].inputs[0].shape
    (False, 'normal values', torch.Size([1]))
    """
    check_options(oracle, casts)
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise AccuracyError(f"seconds must be a positive number, not {seconds!r}")
    if not (isinstance(seed, int) and 0 <= seed < 2**31):
        raise AccuracyError(f"seed must be a whole number from 0 to 2**31 - 1, not {seed!r}")
    one = (
        Backend("the backend", given=backend)
        if isinstance(backend, Elsewhere)
        else one_backend(backend)
    )
    if not (one.can_rerun or isinstance(backend, Elsewhere)):
        raise AccuracyError("a finished output cannot be run on other inputs; pass a callable")
    bench = Bench(fn, resolve({one.label: one}, numerics)[one.label], oracle, casts, bool(grad))
    options = {"grad": grad, "extreme": extreme, "deterministic": deterministic}
    options |= {"pin": pin or {}, "bounds": bounds or {}}
    search = Search(bench, copy_inputs((inputs, keywords_of(kwargs))), seconds, seed, **options)
    with warnings.catch_warnings(action="ignore"):  # they would be of cases that nobody wrote
        warnings.filterwarnings("error", ".*degrees of freedom")  # which torch prints on a replay
        search.run()
        failures = (answer(search, search.failure),) if search.failure else ()
        extremes = tuple(failure_of(search, found) for found in search.extremes)
    name = getattr(fn, "__name__", type(fn).__name__)
    notes, obstacles = tuple(dict.fromkeys(search.notes)), tuple(search.objections)
    return Check(tuple(search.rows), failures, extremes, notes, obstacles, name)
