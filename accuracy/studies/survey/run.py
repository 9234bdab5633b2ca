"""Every operator's samples on every backend, spread over Dask workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accuracy.backends.choosing import resolve
from accuracy.backends.registry import DEFAULT_BACKENDS, is_built_in, optional_among
from accuracy.backends.running import Backend
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name, parse_dtype
from accuracy.inputs.opinfo import DEFAULT_SEED
from accuracy.oracle.limits import current_limits
from accuracy.oracle.rules.custom import registered_rules
from accuracy.oracle.truth.api import check_options
from accuracy.progress import progress
from accuracy.studies.atomic import StrPath
from accuracy.studies.cluster import Cluster, Lost
from accuracy.studies.cluster.packing import pack, source_files
from accuracy.studies.environment import differences
from accuracy.studies.survey.cases import Case, fingerprint, own_cases
from accuracy.studies.survey.code import digests
from accuracy.studies.survey.file import claimed, completed, earlier_run, resumed
from accuracy.studies.survey.result import Survey
from accuracy.studies.survey.rows import SCHEMA, Batch, Place, Row, rows_of, run_batch, unmeasured
from accuracy.studies.survey.worker import Worker, preload

DTYPES = ("float16", "bfloat16", "float32")

# A task is long enough to hide Dask's cost, and short enough to lose little with the driver.
_TASK_SECONDS = 1.0
_MOST_CASES = 128
# The limit on memory belongs to the machine, like the number of workers, so a resume may change it.
_SELECTING_LIMITS = ("precision", "effort")


def survey(
    ops: str | Iterable[str] | None = None,
    dtypes: Any = DTYPES,
    backends: Any = DEFAULT_BACKENDS,
    device: str | torch.device = "cpu",
    out: StrPath | None = None,
    scheduler: Any = None,
    *,
    cases: Any = None,
    reference: bool = False,
    extreme: bool = False,
    max_samples: int | None = None,
    workers: int | None = None,
    timeout: float | None = 300,
    memory_limit: int | str | None = None,
    seed: int = DEFAULT_SEED,
    oracle: Any = "auto",
    casts: str = "auto",
    numerics: Any = None,
) -> Survey:
    """Measure backends on OpInfo's samples and on your own cases, a row for each of both.

    - `ops`: names or patterns such as "log*". None is every operator, unless `cases` are given.
    - `cases`: `{name: (fn, inputs)}`, or a list of `Case`. They keep their own dtypes.
    - `reference`, `extreme`: add OpInfo's reference inputs, and samples with extreme values.
    - `max_samples`: at most this many cases of each kind, for each operator and dtype.
    - `out`: a Parquet file or a folder, written as the run goes. The same call resumes it if it
      is unfinished, and measures a finished one afresh.
    - `workers`, or `scheduler` to join a Dask cluster. A case that crashes its process, takes
      more than `timeout` seconds or needs more than `memory_limit` is an `error` row.

    >>> result = survey("dot", ["float32"], ["eager"], workers=1)
    >>> result.to_frame()[["op", "case", "dtype", "backend", "ok"]]
        op      case    dtype backend    ok
    0  dot  sample 0  float32   eager  True
    """
    check_options(oracle, casts)
    own = own_cases(cases)
    patterns = _patterns(ops if ops is not None or cases is None else (), own)
    _check_numbers(seed, max_samples)
    worker = Worker(
        resolve(_backends(backends), numerics), _device(device), seed, max_samples, oracle, casts
    )
    selection: dict[str, Any] = {
        "dtypes": _dtypes(dtypes),
        "backends": [[label, _identity(b)] for label, b in worker.backends.items()],
        "optional": list(optional_among(backends)),
        "device": worker.device,
        "sources": ["sample", *["reference"] * bool(reference), *["extreme"] * bool(extreme)],
        "max_samples": max_samples,
        "cases": [[*p.key[:2], case.digest] for p, case in own.items()],
        "oracle": oracle if isinstance(oracle, str) else fingerprint(oracle),
        "casts": casts,
        "numerics": {
            label: b.numerics.text() for label, b in worker.backends.items() if b.numerics.changes()
        },
        "limits": {name: str(getattr(current_limits(), name)) for name in _SELECTING_LIMITS},
    }
    warm = partial(preload, patterns != [], any(b.name == "refs" for b in worker.backends.values()))
    cluster = Cluster(workers, scheduler, timeout=timeout, memory_limit=memory_limit, preload=warm)
    with claimed(out) as path:
        work = worker, list(own.values()), list(registered_rules().values())
        code = digests(source_files(work)) if path else {}
        earlier = earlier_run(path, selection, code)
        with cluster:
            selection["ops"], environment = _greet(cluster, worker, patterns)
            start = Survey(SCHEMA.empty_table(), environment, selection, 0, worker, own, code)
            start = resumed(path, earlier, start)
            places = [*_list_cases(cluster, worker, selection), *own]
            measure = partial(_measure, cluster, worker, own=own, environment=environment)
            return completed(start, path, places, measure)


def _greet(
    cluster: Cluster, worker: Worker, patterns: list[str] | None
) -> tuple[list[str], dict[str, Any]]:
    """The selected operators and the environment. Asking every worker starts them all at once."""
    with cluster.patient():
        answers = [answer for _, answer in cluster.map(worker.greet, [patterns] * cluster.size)]
    for answer in answers:
        if isinstance(answer, Lost):
            raise AccuracyError(f"a worker cannot start: {answer.reason}; give it more memory")
        _require_alike(answers[0][1], answer[1])
    return answers[0]


def _require_alike(environment: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    if changes := differences(environment, other):
        raise AccuracyError(
            f"the workers' environments differ ({changes[0]}), and a survey holds only one; "
            "use workers that are alike"
        )


def _list_cases(cluster: Cluster, worker: Worker, selection: Mapping[str, Any]) -> list[Place]:
    dtypes, sources = selection["dtypes"], selection["sources"]
    tasks = [[Place(op, d, s) for d in dtypes for s in sources] for op in selection["ops"]]
    with cluster.patient():
        answers = cluster.map(worker.list_cases, tasks)
        found = dict(progress(answers, total=len(tasks), description="listing", unit="op"))
    places = []
    for index, groups in enumerate(tasks):
        if isinstance(listed := found[index], Lost):
            reason = f"while OpInfo built the cases, {listed.reason}"
            listed = [replace(group, verdict="error", reason=reason) for group in groups]
        places += listed
    return places


def _measure(
    cluster: Cluster,
    worker: Worker,
    places: Sequence[Place],
    own: Mapping[Place, Case],
    environment: Mapping[str, Any],
) -> Iterator[tuple[list[Row], Sequence[str]]]:
    """The rows and source files of a few cases at a time. The last task's time sizes the next."""
    labels, shared = list(worker.backends), {"device": worker.device, "seed": worker.seed}
    sent: list[Sequence[Place]] = []
    size = 1

    def tasks() -> Iterator[list[tuple[Place, bytes]]]:
        start = 0
        while left := len(places) - start:
            stop = start + max(1, min(size, left // (2 * cluster.size)))
            sent.append(places[start:stop])
            yield [(place, pack(own[place]) if place in own else b"") for place in sent[-1]]
            start = stop

    supervisor = partial(run_batch, worker=cluster.pack(worker.measure), labels=labels)
    for index, batch in cluster.supervise(supervisor, tasks()):
        count = len(sent[index])
        if isinstance(batch, Lost):
            batch = Batch([unmeasured(labels, "error", batch.reason)] * count, [], _TASK_SECONDS)
        for other in batch.environments:
            _require_alike(environment, other)
        size = int(min(count * _TASK_SECONDS / max(batch.seconds, 1e-3), 4 * count, _MOST_CASES))
        pairs = zip(sent[index], batch.results, strict=True)
        rows = [row for place, results in pairs for row in rows_of(place, results, shared)]
        yield rows, batch.files


def _patterns(ops: Any, own: Mapping[Place, Case]) -> list[str] | None:
    if ops is None:
        return None
    patterns = list(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise AccuracyError("ops must be names or patterns such as 'log*'; functions go in cases")
    if not patterns and not own:
        raise AccuracyError("nothing is selected; give ops or cases, or neither for every operator")
    return patterns


def _dtypes(dtypes: Any) -> list[str]:
    given = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    if names := list(dict.fromkeys(dtype_name(parse_dtype(dtype)) for dtype in given)):
        return names
    raise AccuracyError("dtypes is empty; give at least one, such as 'float32'")


def _backends(backends: Any) -> dict[str, Backend]:
    chosen = resolve(backends)
    for label, backend in chosen.items():
        if not backend.can_rerun:
            raise AccuracyError(
                f"backend {label!r} is a finished output, which fits one case only; give a name "
                "or a callable"
            )
    return chosen


def _identity(backend: Backend) -> str:
    """A name that `resolve` takes, followed by "#" and a digest where the code is the user's."""
    name = f"{backend.name or ''}{f':{backend.device}' if backend.device else ''}"
    if is_built_in(backend.name):
        return name
    return f"{name}#{fingerprint(backend.recipe.prepare if backend.recipe else backend.given)}"


def _device(device: str | torch.device) -> str:
    try:
        return str(torch.device(device))
    except (RuntimeError, TypeError):
        raise AccuracyError(f"{device!r} is not a device; try 'cpu' or 'cuda'") from None


def _check_numbers(seed: int, max_samples: int | None) -> None:
    if not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise AccuracyError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    if max_samples is not None and not (isinstance(max_samples, int) and max_samples > 0):
        raise AccuracyError(f"max_samples must be a whole number, 1 or more, not {max_samples!r}")
