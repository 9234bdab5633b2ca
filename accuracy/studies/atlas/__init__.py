"""The atlas: the exhaustive errors of torch's one-argument elementwise functions.

    python -m accuracy.studies.atlas --device cpu

measures them on one device, replaces those rows of the Parquet file, and rewrites the docs' tables.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F

from accuracy.errors import AccuracyError, describe
from accuracy.oracle.limits import limits
from accuracy.studies.atlas.tables import rewrite_tables
from accuracy.studies.atomic import replacing
from accuracy.studies.environment import describe_environment
from accuracy.studies.sweep.result import Sweep
from accuracy.studies.sweep.run import TooSlow, sweep
from accuracy.words import Status

_NAMES = {
    torch: """abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc
        erfinv exp exp2 expm1 floor frac i0 isfinite isinf isnan isneginf isposinf isreal lgamma
        log log10 log1p log2 logical_not logit nan_to_num neg rad2deg reciprocal round rsqrt sgn
        sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc""",
    torch.special: """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 i1e log_ndtr
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 ndtr ndtri
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0""",
    F: """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu
        relu6 rrelu selu silu softplus softshrink softsign tanhshrink""",
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(home, name) for home, names in _NAMES.items() for name in names.split()},
    "frexp": lambda x: torch.frexp(x).mantissa,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "trigamma": lambda x: torch.polygamma(1, x),
}
DTYPES = {"cpu": ("float16", "bfloat16"), "cuda": ("float16", "bfloat16", "float32")}
KEY = ["function", "device", "dtype"]

# Where more float32 inputs than this allows would need Arb, a float64 rerun is the reference.
_FLOAT32_EFFORT = 4e5
_COUNTS = ("count", "unknown", "special_mismatches", "wrong_sign_zeros", "close_calls")
_ERRORS = ("max_ulp", "max_finite_ulp", "mean_finite_ulp", "bias_ulp", "correctly_rounded")
_WORST = ("worst_input", "worst_output", "worst_precise", "worst_finite_input")
_TYPES = dict.fromkeys(_COUNTS, "Int64") | dict.fromkeys(_ERRORS + _WORST, "float64")
_TYPES |= {"confirmed": "boolean"}


def measure(name: str, dtype: str, device: str) -> dict[str, Any]:
    """One row of the atlas. Its `status` is that of the true values, or "unsupported"."""
    machine = describe_environment(gpu=device == "cuda")
    row = {
        **dict(zip(KEY, (name, device, dtype), strict=True)),
        **{part: machine["versions"].get(part) for part in ("accuracy", "torch", "cuda")},
        "hardware": machine["gpu"] or f"{machine['cpu']} ({machine['cpu_capability']})",
    }
    try:
        FUNCTIONS[name](torch.ones(2, dtype=getattr(torch, dtype), device=device))
    except RuntimeError as error:
        return row | {"status": "unsupported", "reason": describe(error)}
    result = _sweep(FUNCTIONS[name], dtype, device)
    errors = result["eager"]
    if result.partial:
        raise KeyboardInterrupt
    if errors.status != "ran":
        raise AccuracyError(f"{name} failed in {dtype}: {errors.reason}")
    figures = {figure: getattr(errors, figure) for figure in _TYPES}
    return row | {"status": result.status, "reason": result.reason, **figures}


def _sweep(fn: Callable[..., Any], dtype: str, device: str) -> Sweep:
    if dtype != "float32":
        return sweep(fn, dtype, device=device, progress=False)
    try:
        with limits(effort=_FLOAT32_EFFORT):
            result = sweep(fn, dtype, device=device, progress=False)
        if result.status != Status.UNKNOWN:
            return result
    except TooSlow:
        pass
    return sweep(fn, dtype, device=device, oracle="float64", progress=False)


def _measure_all(tasks: Sequence[tuple[str, str, str]], workers: int) -> Iterator[dict[str, Any]]:
    if workers == 1:
        yield from (measure(*task) for task in tasks)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        futures = {pool.submit(measure, *task): task for task in tasks}
        try:
            for future in as_completed(futures):
                if error := future.exception():
                    print(*futures[future], f"failed: {describe(error)}", file=sys.stderr)
                else:
                    yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every task
    for future in futures:  # only now, so that one failure costs no other row
        future.result()


def add_rows(path: Path, rows: pd.DataFrame) -> None:
    """Put rows into the atlas, in the place of those for the same function, device and dtype."""
    parts = [pd.read_parquet(path), rows] if path.exists() else [rows]
    atlas = pd.concat(parts).drop_duplicates(KEY, keep="last").sort_values(KEY)
    with replacing(path) as temporary:
        atlas.astype({name: kind for name, kind in _TYPES.items() if name in atlas}).to_parquet(
            temporary, index=False, compression="zstd"
        )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m accuracy.studies.atlas", description=__doc__)
    parser.add_argument("functions", nargs="*", help="default: all")
    parser.add_argument("--device", choices=DTYPES, default="cpu")
    parser.add_argument("--dtype", action="append", choices=DTYPES["cuda"])
    parser.add_argument("--workers", type=int, default=1, help="processes, which may share a GPU")
    parser.add_argument("--missing", action="store_true", help="skip the rows that exist")
    parser.add_argument("--out", type=Path, default=Path("data/atlas.parquet"))
    parser.add_argument("--docs", type=Path, default=Path("docs/atlas.md"))
    options = parser.parse_args(arguments)
    if strangers := sorted(set(options.functions) - set(FUNCTIONS)):
        parser.error(f"{', '.join(strangers)}: not in the atlas, which has {', '.join(FUNCTIONS)}")
    if options.workers < 1 or (options.device == "cuda" and not torch.cuda.is_available()):
        parser.error("it needs at least one worker, and a GPU for --device cuda")
    present = set()
    if options.missing and options.out.exists():
        present = set(pd.read_parquet(options.out)[KEY].itertuples(index=False, name=None))
    tasks = [
        (name, dtype, options.device)
        for name in options.functions or FUNCTIONS
        for dtype in options.dtype or DTYPES[options.device]
        if (name, options.device, dtype) not in present
    ]
    started = time.monotonic()
    for row in _measure_all(tasks, options.workers):
        add_rows(options.out, pd.DataFrame([row]))
        cells = (row.get(name, "") for name in (*KEY, "status", "max_ulp"))
        print(f"{time.monotonic() - started:.0f} s:", *cells, file=sys.stderr)
    if options.docs.exists() and options.out.exists():
        rewrite_tables(options.docs, pd.read_parquet(options.out))
