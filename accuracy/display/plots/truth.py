"""A precise result: its values, and how tightly they are known."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.elements import as_array
from accuracy.display.plots.palette import BLUE, FAINT, RED
from accuracy.display.plots.scales import InputScale, LogScale
from accuracy.internals import tree_leaves

_COLUMNS = 600


def true_values(canvas: Canvas, result: Any) -> None:
    """Each element's value and radius. Several outputs follow one another."""
    outputs = tree_leaves(result)
    title = f"The precise result ({', '.join(sorted({each.status for each in outputs}))})"
    values, radii = (
        np.concatenate([as_array(getattr(each, name)).ravel() for each in outputs])
        for name in ("value", "radius")
    )
    if not values.size:
        canvas.message(title, "It has no elements.")
        return
    above, below = canvas.panels(title, 2, height=2.6, columns=1)
    starts = np.arange(0, len(values), math.ceil(len(values) / _COLUMNS))
    style: dict[str, Any] = {"linestyle": "", "ms": 5 if len(starts) < 100 else 2.5, "mew": 0}
    scale = InputScale.of(values)
    scale.apply(above, "y", ticks=6, margin=0.06)
    finite = np.where(np.isfinite(values), values, np.nan)
    handles = []
    for extreme in (np.fmin, np.fmax):
        pooled = extreme.reduceat(finite, starts)
        kept = ~np.isnan(pooled)
        handles = above.plot(
            starts[kept], scale.place(pooled[kept]), marker="o", color=BLUE, label="finite", **style
        )
    known = np.concatenate([as_array(each.known).ravel() for each in outputs]) != 0
    for name, mask, colour in (
        ("±∞ or NaN", known & np.isnan(finite), RED),
        ("unknown", ~known, FAINT),
    ):
        if mask.any():
            x = starts[np.logical_or.reduceat(mask, starts)]
            top: dict[str, Any] = {"transform": above.get_xaxis_transform(), "clip_on": False}
            heights = np.ones(len(x))
            handles += above.plot(x, heights, marker="^", color=colour, label=name, **top, **style)
    bounds = np.maximum.reduceat(radii, starts)
    logarithmic = LogScale(bounds)
    logarithmic.apply(below, "y", beyond="no bound")
    below.plot(starts, logarithmic.place(bounds), marker="o", color=BLUE, **style)
    is_complex = any(each.value.is_complex() for each in outputs)
    above.set_ylabel("modulus of the true value" if is_complex else "true value")
    below.set(xlabel="index in the flattened output", ylabel="radius (absolute)")
    for ax in (above, below):
        ax.set_xlim(-0.5 - 0.01 * len(values), 1.01 * len(values) - 0.5)
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    canvas.legend(handles if len(handles) > 1 else [])
