"""CPU time from a click in a kernel's explorer to its new picture, on an 8192 × 8192 product.

    python -m benchmarks.zoom [--size 8192] [--terms 64]

The baseline is a plain matplotlib image of a 128 × 128 array. The first map takes a pass over the
output, so it is set against `compare`. The exit status is 1 if a redraw misses its target.
"""

from __future__ import annotations

import argparse
import io
import sys
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure

import accuracy
from benchmarks.redraw import TARGET_SECONDS, seconds


def plain_image() -> None:
    figure = Figure(figsize=(4.7, 4.7), layout="constrained")
    figure.add_subplot().imshow(np.random.default_rng(0).random((128, 128)))
    figure.savefig(io.BytesIO(), dpi=125)


def kernel(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    c = a @ b
    c[len(c) // 3, len(c) // 5] += 1
    return c


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="of each side of the output")
    parser.add_argument("--terms", type=int, default=64, help="in each sum")
    options = parser.parse_args()
    torch.manual_seed(0)
    a, b = torch.randn(options.size, options.terms), torch.randn(options.terms, options.size)
    accuracy.explore(accuracy.compare(torch.mm, a[:300], b[:, :300]))  # loads what is compiled
    made = []
    judging = seconds(lambda: made.append(accuracy.compare(torch.mm, a, b, backends={"k": kernel})))
    mapping = seconds(lambda: made.append(accuracy.explore(made[0]).made["Map"]))
    explorer, baseline = made[1], min(seconds(plain_image) for _ in range(3))
    assert explorer.picked == (options.size // 3, options.size // 5), explorer.status.value
    print(f"compare {judging:.1f} s; the first map {mapping:.1f} s ({mapping / judging:.2f} times)")
    print(f"baseline {baseline:.2f} s")
    times = []

    def timed(name: str, work: partial[None]) -> None:
        times.append(seconds(work))
        assert not explorer.status.value, explorer.status.value
        view = " × ".join(str(len(span)) for span in explorer.view)
        print(f"{name:8} {view:12} {times[-1]:.2f} s ({times[-1] / baseline:.1f} times)")

    while not explorer.zoom_in.disabled:
        timed("click", partial(explorer.cells.click, 1, 1))
        timed("zoom in", partial(explorer.zoom_in.click))
    while not explorer.zoom_out.disabled:
        timed("zoom out", partial(explorer.zoom_out.click))
    print(f"the slowest of {len(times)}: {max(times):.2f} s; the target is {TARGET_SECONDS:g} s")
    return int(max(times) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
