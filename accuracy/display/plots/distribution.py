"""How many elements have how large an error."""

from __future__ import annotations

from typing import Any

import numpy as np

from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.elements import backends_of, is_measured, key_entry, subject
from accuracy.display.plots.palette import INK, WASH, backend_looks
from accuracy.display.plots.scales import decades, number, set_ticks
from accuracy.metrics.summary import Summary


def error_distribution(canvas: Canvas, result: Any) -> None:
    """Each backend's histogram of ULP errors, with counts on a logarithmic axis."""
    backends = backends_of(result)
    counts = {label: _buckets(each) for label, each in backends.items() if is_measured(each)}
    edges = Summary.histogram_edges
    names = ["correctly\nrounded", "0.5, the\nwrong way"]
    names += [*(f"≤ {_short(edge)}" for edge in edges[1:-2]), "more", "∞ or NaN", "unknown"]
    used = [any(bucket) for bucket in zip(*counts.values(), strict=True)]
    last_finite = max([4, *np.flatnonzero(used[:-2])])
    shown = [0, *[1] * used[1], *range(2, last_finite + 1), len(names) - 2]
    shown += [len(names) - 1] * used[-1]
    ax = canvas.axes(f"Distribution of the errors of {subject(result)}", height=3.6)
    looks, width = backend_looks(backends), 0.82 / len(counts)
    tallest = max(max(each) for each in counts.values())
    turned = len(shown) * len(counts) * len(number(tallest)) > 90
    for place, (label, each) in enumerate(counts.items()):
        heights = [each[bucket] for bucket in shown]
        x = np.arange(len(shown)) + (place - (len(counts) - 1) / 2) * width
        bars = ax.bar(x, heights, width * 0.94, color=looks[label].colour)
        texts = [number(height) if height else "" for height in heights]
        ax.bar_label(bars, texts, size=7.5, padding=2, color=INK, rotation=90 * turned)
    ax.set_yscale("log")
    ax.set_ylim(0.5, 2 * max(tallest, 4) ** 1.2)
    set_ticks(ax, "y", decades(1, 2 * tallest, 6))
    ax.set_xticks(range(len(shown)), [names[bucket] for bucket in shown])
    searched = any(getattr(each, "searched", 0) for each in backends.values())
    note = "\n(the bars count the samples; the maxima include a search near the worst)" * searched
    ax.set_xlabel(f"error (ULP), each bucket starting where the one before ends{note}")
    ax.set_ylabel("elements")
    ax.grid(axis="y", color=WASH)
    canvas.legend([key_entry(label, each, looks[label]) for label, each in backends.items()])


def _buckets(summary: Any) -> list[int]:
    """The histogram with its first bucket divided, and then the unknown elements.

    A result that is rounded the wrong way at a tie, or a hair from one, is also 0.5 ULP off.
    """
    first, *others = summary.histogram
    correct = min(first, round(summary.correctly_rounded * summary.count)) if first else 0
    return [correct, first - correct, *others, summary.unknown]


def _short(edge: float) -> str:
    return "2³²" if edge == 2**32 else number(edge)
