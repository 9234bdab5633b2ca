"""Speed and memory beside what people write by hand: `python benchmarks/speed.py [PART ...]`.

It prints a Markdown table, and exits with status 1 if a target is missed. Each baseline runs in the
same process with the same threads, and every figure is taken after a warm-up.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import mpmath
import psutil
import torch
import torch.nn.functional as F

import accuracy
from accuracy.floats import all_values, quantize
from accuracy.metrics import summarize
from accuracy.studies.environment import describe_environment

MIB = 2**20
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "exp": (torch.exp, mpmath.exp),
    "log": (torch.log, lambda x: mpmath.log(x) if x >= 0 else mpmath.nan),
    "sin": (torch.sin, mpmath.sin),
    "cos": (torch.cos, mpmath.cos),
    "tanh": (torch.tanh, mpmath.tanh),
    "erf": (torch.erf, mpmath.erf),
    "sqrt": (torch.sqrt, lambda x: mpmath.sqrt(x) if x >= 0 else mpmath.nan),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    "silu": (F.silu, lambda x: x / (1 + mpmath.exp(-x))),
    "gelu": (F.gelu, lambda x: x * mpmath.erfc(-x / mpmath.sqrt(2)) / 2),
}
clock = time.perf_counter


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        *cells, met = vars(self).values()
        return f"| {' | '.join([*cells, {True: 'yes', False: '**no**', None: ''}[met]])} |"


def once(work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    work()
    return statistics.median(once(work) for _ in range(repeats))


def in_turns(ours: Callable[[], object], baseline: Callable[[], object]) -> tuple[float, float]:
    """Two medians, from turns taken alternately so that both meet the same machine."""
    first, second = zip(*[(once(ours), once(baseline)) for _ in range(10)][1:], strict=True)
    return statistics.median(first), statistics.median(second)


def duration(value: float) -> str:
    scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (0, "ns")) if value >= pair[0])
    return f"{value / (scale or 1e-9):.3g} {unit}"


def faster(work: str, ours: float, baseline: float, target: float | None = None) -> Row:
    ratio = baseline / ours
    goal = ("", None) if target is None else (f"{target:g}×", ratio >= target)
    return Row(work, duration(ours), duration(baseline), f"{ratio:.1f}×", *goal)


@contextlib.contextmanager
def resident_memory(period: float) -> Iterator[list[int]]:
    """This process's resident bytes, from before the block to its end."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(period):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def by_hand(fn: Callable[..., Any], x: torch.Tensor) -> None:
    """Eager, a float64 rerun and `assert_close`."""
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(fn(x), fn(x.double()).float(), equal_nan=True)


def normal(count: int) -> torch.Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def metrics() -> Iterator[Row]:
    x = normal(2**24)
    actual, true = x.exp(), x.double().exp()
    summarize(actual[: 2**14], true[: 2**14])
    with resident_memory(0.001) as samples:
        summarize(actual, true)
    extra = (max(samples) - samples[0]) / MIB
    baseline = partial(torch.testing.assert_close, actual, true.float())
    times = in_turns(partial(summarize, actual, true), baseline)
    yield faster("`summarize`, 2²⁴ float32 values; `assert_close`", *times, 8)
    yield Row("its extra memory", f"{extra:.1f} MiB", target="64 MiB", met=extra < 64)


def compare() -> Iterator[Row]:
    x = normal(2**22)
    for name in ("exp", "silu"):
        fn = FUNCTIONS[name][0]
        comparison = partial(accuracy.compare, fn, x, backends=["eager"])
        work = f"`compare`, `{name}` of 2²² float32 values; by hand"
        yield faster(work, *in_turns(comparison, partial(by_hand, fn, x)), 1)
    for name in ("exp", "gelu"):
        ours = seconds(partial(accuracy.compare, FUNCTIONS[name][0], normal(100)), 21)
        work = f"`compare`, `{name}` of 100 values, eager and refs"
        yield Row(work, duration(ours), target="20 ms", met=ours <= 0.02)


def threads() -> Iterator[Row]:
    """The call into OpenMP is worth keeping while it is a fifth faster than its fallback."""

    def on_a_pool(work: Callable[[], object]) -> None:
        with mock.patch("accuracy.kernels.on_torch_threads", return_value=False):
            work()

    x = normal(2**24)
    works = {
        "`summarize`, 2²⁴ values": partial(summarize, x.exp(), x.double().exp()),
        "`compare`, `exp` of 2²²": partial(accuracy.compare, torch.exp, x[: 2**22], backends=[]),
        "`sweep`, `exp` of 2²⁶": partial(accuracy.sweep, torch.exp, "float32", low=2**-4, high=16),
        "`quantize` to mxfp8, 2²⁴": partial(quantize, x.view(4096, 4096).bfloat16(), "mxfp8"),
    }
    for name, work in works.items():
        times = in_turns(work, partial(on_a_pool, work))
        yield faster(f"{name}, on torch's threads; on a pool", *times)


def half() -> Iterator[Row]:
    def loop(fn: Callable[..., Any], formula: Callable[..., Any], x: torch.Tensor) -> None:
        with mpmath.workprec(128):
            pairs = zip(x.tolist(), fn(x).tolist(), strict=True)
            max(abs(formula(mpmath.mpf(value)) - result) for value, result in pairs)

    for dtype in ("float16", "bfloat16"):
        ours, baseline = [], []
        for fn, formula in FUNCTIONS.values():
            ours.append(seconds(partial(accuracy.sweep, fn, dtype), 3))
            baseline.append(once(partial(loop, fn, formula, all_values(dtype))))
        means = map(statistics.geometric_mean, (ours, baseline))
        yield faster(f"{dtype} `sweep`, geometric mean of ten; an mpmath loop", *means, 20)


def float32(names: tuple[str, ...] = ("exp", "sin", "erf", "gelu", "silu")) -> Iterator[Row]:
    """The baseline's time an element is taken from evenly spread chunks."""

    def chunked(fn: Callable[..., Any], size: int, count: int) -> float:
        def chunk(start: int) -> None:
            by_hand(fn, torch.arange(start, start + size, dtype=torch.int32).view(torch.float32))

        starts = [-(2**31) + k * (2**32 - size - 1) // (count - 1) for k in range(count)]
        return sum(once(partial(chunk, start)) for start in starts) / (size * count)

    peak = 0
    for name in names:
        fn = FUNCTIONS[name][0]
        accuracy.sweep(fn, "float32", low=1, high=2)
        with resident_memory(0.05) as samples:
            ours = once(partial(accuracy.sweep, fn, "float32")) / 2**32
        peak = max(peak, *samples)
        for power, count in ((22, 64), (18, 512)):
            work = f"float32 `sweep` of `{name}`, an element; by hand in chunks of 2^{power}"
            yield faster(work, ours, chunked(fn, 2**power, count), 3)
    yield Row("its process's memory", f"{peak / MIB:.0f} MiB", target="1 GiB", met=peak < 2**30)


def cuda() -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    times = {
        name: seconds(partial(accuracy.sweep, fn, "float32", device="cuda"), 1)
        for name, (fn, _) in FUNCTIONS.items()
    }
    for name, taken in times.items():
        yield Row(f"float32 `sweep` of `{name}` on CUDA", duration(taken))
    median = statistics.median(times.values())
    yield Row("the median of those ten", duration(median), target="1 s", met=median <= 1)


def growth() -> Iterator[Row]:
    def summary(count: int) -> Callable[[], object]:
        true = normal(count).double().exp()
        return partial(summarize, true.float(), true)

    def comparison(count: int) -> Callable[[], object]:
        return partial(accuracy.compare, torch.exp, normal(count), backends=["eager"])

    def sweep(count: int) -> Callable[[], object]:
        binades, rest = divmod(count - 1, 2**23)
        high = math.ldexp(1 + rest / 2**23, binades - 12)
        return partial(accuracy.sweep, torch.exp, "float32", low=2**-12, high=high)

    for name, make, count in (
        ("summarize", summary, 2**21),
        ("compare", comparison, 2**19),
        ("sweep", sweep, 2**23),
    ):
        small, large = (seconds(make(size), 3) for size in (count, 10 * count))
        work = f"`{name}` of ten times {count:,} values; of {count:,}"
        cells = duration(large), duration(small), f"{large / small:.1f}× the time"
        yield Row(work, *cells, "12×", large / small <= 12)


def startup() -> Iterator[Row]:
    command = [sys.executable, "-X", "importtime", "-m", "accuracy", "--help"]
    start = time.perf_counter()
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    taken = duration(time.perf_counter() - start)
    loads_torch = any(line.split("|")[-1].strip() == "torch" for line in imports.splitlines())
    yield Row("`accuracy --help`", taken, target="no torch", met=not loads_torch)


# The exhaustive sweep goes first, so that the memory which it reports is its own.
PARTS = {f.__name__: f for f in (float32, metrics, compare, threads, half, growth, startup, cuda)}


def main() -> int:
    global clock
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--cpu-time", action="store_true", help="one thread, for a busy machine")
    options = parser.parse_args()
    if strangers := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(strangers)}")
    if options.cpu_time:
        clock = time.process_time
        torch.set_num_threads(1)
    machine = describe_environment(gpu=True)
    hardware = ", ".join(filter(None, (machine["cpu"], machine["cpu_capability"], machine["gpu"])))
    timing = "CPU time" if options.cpu_time else "wall time"
    print(f"{hardware}; threads: {torch.get_num_threads()}; torch {torch.__version__}; {timing}.\n")
    print("| work; baseline | ours | baseline | ratio | target | met |\n" + "| --- " * 6 + "|")
    missed = False
    for part in options.parts or PARTS:
        for row in PARTS[part]():
            print(row, flush=True)
            missed = missed or row.met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
