"""A logged failure run again, on the test's own inputs and without its hardware."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from accuracy.analysis.compare import compare
from accuracy.backends.choosing import resolve
from accuracy.backends.registry import Defaults
from accuracy.errors import AccuracyError, describe
from accuracy.inputs.opinfo import describe_call
from accuracy.internals import tree_leaves
from accuracy.logs import Failure
from accuracy.oracle.truth.api import check_options
from accuracy.progress import progress
from accuracy.studies.replay.evidence import (
    Agreement,
    backend_agreements,
    eager_agreements,
    has_eager_figure,
)
from accuracy.studies.replay.inputs import Match, Rebuilder, Rebuilt, best_fit
from accuracy.studies.replay.result import Replay, Replays
from accuracy.verdict.results import Comparison

__all__ = ["Replay", "Replays", "replay", "replay_all"]

# The backend that each of PyTorch's test classes is about; for the others it is "refs".
_BACKENDS = {"TestDecomp": "decomp", "TestJit": "jit-saved", "TestInductor": "inductor"}
_ORIGINS = {
    Match.EXACT: "sample {index} has the logged shapes and arguments",
    Match.MOVED: "the logged shapes and arguments are those of sample {index} in this PyTorch",
    Match.INDEX: "this is sample {index}, as logged, but indices drift between PyTorch versions",
    Match.DESCRIBED: "this PyTorch lacks the logged sample, so it was made from its description",
    Match.ANY: "the log names no sample that exists here, so sample {index} was picked",
}


def replay(
    failure: Failure,
    backends: Any = None,
    *,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Replay:
    """Rebuild the inputs of a failed OpInfo test, CUDA's and ROCm's too, and compare on them.

    `backends` is as in `compare`; by default eager and the one that the test is about. The
    result's `confirmed` says whether a logged figure shows that the inputs are the test's own.

    >>> from accuracy import parse_log
    >>> [failure] = parse_log(
    ...     "FAIL: test_python_ref_tanh_cuda_float16 (TestKernelsCUDA)\\n"
    ...     "AssertionError: Reference result was farther (0.2248862712284121) from the precise "
    ...     "computation than the torch result was (0.02799073707730769)!"
    ... )
    >>> result = replay(failure)
    >>> result.confirmed, round(result.torch_distance, 12), result.finding
    (True, 0.027990737077, 'less_accurate')
    """
    _check_failure(failure)
    backends = _default_backends(failure) if backends is None else backends
    _check_options(resolve(backends, numerics), oracle, casts)
    rebuilder = Rebuilder(failure)
    try:
        chosen, agreements, tries = _search(failure, rebuilder)
        options = {"kwargs": chosen.kwargs, "backends": backends, "oracle": oracle, "casts": casts}
        with warnings.catch_warnings(action="ignore"):  # OpInfo calls deprecated operators.
            comparison = compare(rebuilder.fn, *chosen.inputs, numerics=numerics, **options)
    except AccuracyError:
        raise
    except Exception as error:
        raise AccuracyError(
            f"{rebuilder.name} in {failure.dtype} cannot be replayed on this CPU "
            f"({describe(error)}); run compare on the test's own device"
        ) from error
    reproductions = _reproductions(failure, comparison)
    agreements += reproductions
    proof = next((each for each in agreements if each.convinces(tries)), None)
    return Replay(
        comparison.measurements,
        comparison.precise,
        rebuilder.name,
        comparison.inputs,
        comparison.optional,
        _trial=comparison._trial,
        failure=failure,
        confirmed=proof is not None,
        evidence=_evidence(failure, chosen, proof, agreements),
        reproduced_by=tuple(dict.fromkeys(each.source for each in reproductions if proof)),
        fn=rebuilder.fn,
        arguments=chosen.inputs,
        kwargs=chosen.kwargs,
    )


def replay_all(
    failures: Iterable[Failure],
    backends: Any = None,
    *,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Replays:
    """Replay each failure that can be replayed, and keep the reason for each that cannot.

    >>> from accuracy import parse_log
    >>> replay_all(parse_log("RMSE (res-fp64): 0.25000, (ref-fp64): 0.00100")).conclusion
    'No failure could be replayed.'
    """
    if not isinstance(failures, Iterable):
        raise AccuracyError("replay_all takes what read_log returns; for one failure use replay")
    failures = list(failures)
    for failure in failures:
        _check_failure(failure)
    _check_options(("eager",) if backends is None else backends, oracle, casts)
    replays, skipped = [], []
    for failure in progress(failures, total=len(failures), description="replay", unit="failure"):
        try:
            replays.append(replay(failure, backends, oracle=oracle, casts=casts, numerics=numerics))
        except AccuracyError as error:
            skipped.append((failure, str(error)))
    return Replays(tuple(replays), tuple(skipped))


def _check_failure(failure: object) -> None:
    if not isinstance(failure, Failure):
        raise AccuracyError(
            f"replay takes a Failure, not {type(failure).__name__}; give it one item of "
            "read_log(path), or give replay_all the whole"
        )


def _check_options(backends: Any, oracle: Any, casts: str) -> None:
    resolve(backends)
    check_options(oracle, casts)


def _default_backends(failure: Failure) -> Defaults:
    suite = "TestDecomp" if failure.dialect == "decomp" else failure.suite or ""
    tested = next((b for start, b in _BACKENDS.items() if suite.startswith(start)), "refs")
    return Defaults(("eager", tested))


def _search(failure: Failure, rebuilder: Rebuilder) -> tuple[Rebuilt, list[Agreement], int]:
    """The likeliest inputs, the figures that they reproduce, and how many inputs were tried."""
    checkable = has_eager_figure(failure)
    best: Rebuilt | None = None
    weak: list[Agreement] = []
    for tries, candidate in enumerate(rebuilder.candidates(every_seed=checkable), 1):
        found: list[Agreement] = []
        if checkable:
            found += eager_agreements(failure, rebuilder.fn, candidate.inputs, candidate.kwargs)
        if any(each.convinces(tries) for each in found):
            return candidate, found, tries
        if best is None or best_fit([best, candidate]) is candidate:
            best, weak = candidate, [each for each in found if not each.convinces(1)]
        if not checkable and best.match in (Match.EXACT, Match.INDEX, Match.DESCRIBED):
            break
    if best is None:
        raise AccuracyError(
            f"OpInfo has no sample of {rebuilder.name} in {failure.dtype}; "
            "pass the test's own inputs to compare"
        )
    return best, weak, 1


def _reproductions(failure: Failure, comparison: Comparison) -> list[Agreement]:
    """The figures of the failing implementation that come out again on some backend."""
    outputs = {label: [part.output for part in m.parts] for label, m in comparison.items()}
    truth = [leaf.value for leaf in tree_leaves(comparison.precise) if hasattr(leaf, "value")]
    eager = outputs.pop("eager")
    if len(eager) != len(truth):
        return []
    return [
        agreement
        for label, tensors in outputs.items()
        for agreement in backend_agreements(failure, label, tensors, eager, truth)
    ]


def _evidence(
    failure: Failure, chosen: Rebuilt, proof: Agreement | None, agreements: list[Agreement]
) -> str:
    if proof:
        call = describe_call(chosen.inputs, chosen.kwargs)
        # Samples of one test share their seed, so a sibling may give the same figure.
        sibling = " It is the first sample that does." if chosen.match is Match.ANY else ""
        return f"The inputs are confirmed: on {call}, {proof}.{sibling}"
    if agreements:
        doubt = f"{agreements[0]}, but so round a figure could agree by chance"
    elif has_eager_figure(failure):
        doubt = "no logged figure comes out again, which another device's rounding can also cause"
    else:
        doubt = "the log has no figure of eager's to check them against"
    reasons = (_ORIGINS[chosen.match].format(index=chosen.index), doubt, *chosen.caveats)
    return f"The inputs are only similar: {'; '.join(reasons)}."
