"""Error against the input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon

from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.elements import RING, backends_of, elements_of, key_entry, subject
from accuracy.display.plots.palette import FAINT, INK, Marking, backend_looks
from accuracy.display.plots.scales import LARGEST, ErrorAxis, InputScale
from accuracy.floats import format_of

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep
    from accuracy.verdict.results import Comparison

_COLUMNS, _ROWS = 1200, 500  # finer than the eye, and all that a picture keeps
_RANGES = {
    "subnormal input": {"facecolor": "#e3e6ea", "edgecolor": "none"},
    "result underflows": {"facecolor": "none", "edgecolor": "#c4ddd3", "hatch": "///"},
    "result overflows": {"facecolor": "none", "edgecolor": "#e8c3ad", "hatch": "\\\\\\"},
}


def error_by_input(canvas: Canvas, result: Sweep | Comparison, *, binades: bool = False) -> None:
    """Each input's error, or each binade's largest where a sweep has too many to keep."""
    if hasattr(result, "backends") and result.inputs is None:
        _by_binade(canvas, result)
        return
    elements = elements_of(result, 1)
    x = elements.arguments[0]
    ax = canvas.axes(f"Error of {subject(result)}, at {len(x):,} inputs")
    scale = InputScale.of(x, binades=binades)
    scale.apply(ax)
    name = "first argument" if len(elements.arguments) > 1 else "input"
    _label(ax, name, scale, at_edges=not np.isfinite(x).all())
    ranges = {}
    if elements.dtype.is_floating_point:
        ranges["subnormal input"] = (x != 0) & (abs(x) < format_of(elements.dtype).smallest_normal)
    if elements.output_dtype.is_floating_point and len(elements.arguments) == 1:
        fmt, size = format_of(elements.output_dtype), np.abs(elements.precise)
        ranges["result underflows"] = size < fmt.smallest_normal
        ranges["result overflows"] = size > fmt.largest
    shares = scale.share(x)
    shaded = [_shade(ax, scale, shares, shares, mask, name) for name, mask in ranges.items()]
    looks = backend_looks(backends_of(result))
    draw_points(ax, scale, x, elements.errors, looks, elements.found)
    rings = [Line2D([], [], **RING)] * bool(elements.found)
    canvas.legend([*key(result, looks), *rings, *filter(None, shaded)])


def error_by_binade(canvas: Canvas, result: Sweep | Comparison) -> None:
    """The same, always with equal room for each binade."""
    error_by_input(canvas, result, binades=True)


def draw_points(
    ax: Axes,
    scale: InputScale,
    x: np.ndarray,
    errors: dict[str, np.ndarray],
    looks: dict[str, Marking],
    found: dict[str, np.ndarray] | None = None,
) -> None:
    """Errors as points. Later backends are drawn smaller, so equal ones hide nobody.

    `found` is that of `Elements`.
    """
    extra = {label: (found or {}).get(label, np.empty((2, 0))) for label in errors}
    axis = ErrorAxis(ax, (np.append(each, extra[label][-1]) for label, each in errors.items()))
    columns = np.rint(scale.share(x) * _COLUMNS).astype(np.int64)
    base = 5.0 if len(x) <= 300 else 3.0 if len(x) <= 3000 else 1.9
    for lane, (label, each) in enumerate(errors.items()):
        kept = _thin(columns, each)
        size = base * (1 + 0.75 * (len(errors) - 1 - lane) / max(len(errors) - 1, 1))
        axis.draw(scale.place(x[kept]), each[kept], looks[label], lane, size)
        if extra[label].size:
            places, worst = scale.place(extra[label][0]), extra[label][-1]
            axis.draw(places, worst, looks[label], lane, size + 2)
            finite = np.isfinite(worst)
            ax.plot(places[finite], np.minimum(worst[finite], LARGEST), **RING)


def key(result: object, looks: dict[str, Marking]) -> list[Artist]:
    """The legend of a picture with an ErrorAxis."""
    entries = [key_entry(label, each, looks[label]) for label, each in backends_of(result).items()]
    rounding = Line2D([], [], color=FAINT, linewidth=0.8, dashes=(4, 3), label="correct rounding")
    return [*entries, rounding]


def _thin(columns: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The indices of one point for each cell of the picture, and of the worst finite one."""
    finite = np.where(np.isfinite(errors), errors, 0)
    heights = np.log1p(finite)
    tallest = max(heights.max(initial=0), 0.5)
    # The part under 1 ULP keeps its share of the axis however large the rest is.
    rows = np.rint(_ROWS * (heights / tallest + np.minimum(finite, 1) / 4)).astype(np.int64)
    rows = np.select([np.isinf(errors), np.isnan(errors)], [2 * _ROWS, 2 * _ROWS + 1], rows)
    chosen = np.full((_COLUMNS + 1, 2 * _ROWS + 2), -1)
    chosen[columns, rows] = np.arange(len(errors))
    return np.union1d(chosen[chosen >= 0], [finite.argmax()])


def _label(ax: Axes, name: str, scale: InputScale, *, at_edges: bool) -> None:
    notes = ["equal room for each binade"] * (scale.smallest is not None)
    notes += ["±∞ and NaN at the edges"] * at_edges
    ax.set_xlabel(f"{name} ({'; '.join(notes)})" if notes else name, color=INK)


def _shade(
    ax: Axes, scale: InputScale, starts: np.ndarray, ends: np.ndarray, mask: np.ndarray, name: str
) -> Patch | None:
    """Shade each run of neighbouring inputs for which `mask` holds, if it is wide enough to see."""
    order = np.argsort(starts, kind="stable")
    changes = np.flatnonzero(np.diff(mask[order], prepend=False, append=False))
    lefts, rights = starts[order][changes[::2]], ends[order][changes[1::2] - 1]
    wide = rights - lefts > 0.002
    style: dict[str, Any] = {"label": name, **_RANGES[name]}
    for left, right in zip(scale.at(lefts[wide]), scale.at(rights[wide]), strict=True):
        # Not axvspan: it keeps a width, in which the smaller of two distant ends is lost.
        corners = [(left, 0), (right, 0), (right, 1), (left, 1)]
        span = Polygon(corners, transform=ax.get_xaxis_transform(), zorder=0, linewidth=0, **style)
        ax.add_artist(span)
    return Patch(linewidth=0.8, **style) if wide.any() else None


def _by_binade(canvas: Canvas, sweep: Sweep) -> None:
    ax = canvas.axes(f"Largest error of {subject(sweep)} in each binade, over {_total(sweep)}")
    ran = {label: each.binades for label, each in sweep.backends.items() if each.binades}
    fmt = sweep.format
    edges = np.array([(b.low, b.high) for binades in ran.values() for b in binades]).ravel()
    nearest = [fmt.smallest_subnormal] * bool((edges == 0).any())
    scale = InputScale.of(np.append(edges, nearest), binades=True)
    scale.apply(ax)
    _label(ax, "first argument" if sweep.arity > 1 else "input", scale, at_edges=False)
    points = {}
    for label, binades in ran.items():
        marks = [
            (b.low, b.high, error)
            for b in binades
            for error, count in (
                (b.max_finite_ulp, b.count - b.special_mismatches),
                (np.inf, b.special_mismatches),
                (np.nan, b.unknown),
            )
            if count
        ]
        points[label] = np.array(marks).reshape(-1, 3).T
    looks = backend_looks(sweep.backends)
    axis = ErrorAxis(ax, (errors for _, _, errors in points.values()))
    for lane, (label, (lows, highs, errors)) in enumerate(points.items()):
        size = 2.5 + 2 * (len(points) - 1 - lane) / max(len(points) - 1, 1)
        middles = scale.at((scale.share(lows) + scale.share(highs)) / 2)
        axis.draw(middles, errors, looks[label], lane, size)
        finite = np.isfinite(errors)
        ends = scale.place(lows[finite]), scale.place(highs[finite])
        ax.hlines(errors[finite], *ends, color=looks[label].colour, linewidth=size / 3)
    binades = next(iter(ran.values()))
    lows, highs = np.array([(b.low, b.high) for b in binades]).T
    ranges = {"subnormal input": np.maximum(-lows, highs) < fmt.smallest_normal}
    shares = scale.share(lows), scale.share(highs)
    shaded = [_shade(ax, scale, *shares, mask, name) for name, mask in ranges.items()]
    canvas.legend([*key(sweep, looks), *filter(None, shaded)])


def _total(sweep: Sweep) -> str:
    measured = max(each.count + each.unknown for each in sweep.backends.values())
    return f"{measured:,} of {sweep.total:,} inputs" if sweep.partial else f"{measured:,} inputs"
