"""CPU time from a change in the explorer to its new picture, for each function that it offers.

    python -m benchmarks.redraw

The baseline is a plain matplotlib scatter of 65,536 points, with no sweep.
"""

from __future__ import annotations

import io
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from accuracy.display.explore.functions import FunctionExplorer

TARGET_SECONDS = 1.0


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def plain_scatter() -> None:
    figure = Figure(figsize=(9.2, 4.2), layout="constrained")
    figure.add_subplot().plot(*np.random.default_rng(0).random((2, 2**16)), ".")
    figure.savefig(io.BytesIO(), dpi=125)


def main() -> None:
    explorer = FunctionExplorer()
    baseline = min(seconds(plain_scatter) for _ in range(3))
    first, *others, _ = explorer.function.options
    times = {}
    for dtype in ("float16", "bfloat16"):
        explorer.dtype.value = dtype
        for name in (*others, first):
            times[name, dtype] = seconds(partial(setattr, explorer.function, "value", name))
            assert not explorer.status.value, explorer.status.value
    median, click = statistics.median(times.values()), seconds(partial(explorer.cells.click, 0, 30))
    slow = {key: each for key, each in times.items() if each > TARGET_SECONDS}
    print(f"baseline {baseline:.2f} s; median {median:.2f} s ({median / baseline:.1f} times)")
    print(f"a click {click:.2f} s")
    print(f"{len(times) - len(slow)} of {len(times)} within {TARGET_SECONDS:g} s")
    for (name, dtype), each in slow.items():
        print(f"    {name} in {dtype}: {each:.2f} s ({each / baseline:.0f} times)")


if __name__ == "__main__":
    main()
