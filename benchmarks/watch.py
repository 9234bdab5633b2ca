"""What `watch` adds to a training step that it watches, and to the steps between.

    python benchmarks/watch.py [--device cuda] [--rounds 40]

Rounds of plain, watched and passed-over steps alternate, and the median of their ratios is shown.
The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import accuracy
from accuracy.tables import text_table

WATCHED, BETWEEN = 2.0, 1.02
STEPS = 10


def models(scale: int) -> Iterator[tuple[str, nn.Module, Tensor]]:
    width = 128 * scale
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4)
    yield f"encoder, 4 layers, {width} wide", encoder, torch.randn(8, 32 * scale, width)
    for size, rows in ((2 * width, 128 * scale), (32, 16)):
        layers = (x for _ in range(4) for x in (nn.Linear(size, size), nn.GELU()))
        yield f"perceptron, 4 layers, {size} wide", nn.Sequential(*layers), torch.randn(rows, size)
    block = (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
    yield "convolution and batch norm", nn.Sequential(*block), torch.randn(8 * scale**2, 32, 32, 32)


def ratios(model: nn.Module, x: Tensor, rounds: int) -> tuple[float, float, float]:
    optimizer = torch.optim.AdamW(model.parameters())
    clock: Callable[[], float] = time.perf_counter if x.is_cuda else time.process_time

    def steps() -> float:
        times = []
        for _ in range(STEPS):
            started = clock()
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            if x.is_cuda:
                torch.cuda.synchronize()
            times.append(clock() - started)
        return statistics.median(times[1:])

    def under_watch(every: int) -> float:
        with accuracy.watch(model, optimizer, every):
            return steps()

    under_watch(1)
    rows = [(under_watch(1), steps(), under_watch(1000), steps()) for _ in range(rounds)]
    return (
        statistics.median(row[1] for row in rows),
        statistics.median(watched / plain for watched, plain, _, _ in rows),
        statistics.median(2 * between / (a + b) for _, a, between, b in rows),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    torch.manual_seed(0)
    rows, missed = [], False
    for name, model, x in models(1 if options.device == "cpu" else 8):
        plain, watched, between = ratios(
            model.to(options.device), x.to(options.device), options.rounds
        )
        met = watched <= WATCHED and between < BETWEEN
        missed |= not met
        cells = f"{1000 * plain:.3g} ms", f"{watched:.2f}×", f"{between:.3f}×"
        rows.append([name, *cells, "yes" if met else "no"])
    print(text_table(("model", "plain step", "watched", "between", "met"), rows))
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
