"""One summed error against another: who is farther from the truth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.lines import Line2D

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.palette import FAINT, INK, backend_looks
from accuracy.display.plots.scales import LogScale

if TYPE_CHECKING:
    from accuracy.logs import Failures
    from accuracy.studies.replay import Replays
    from accuracy.studies.survey.result import Survey
    from accuracy.verdict.results import Comparison

#: For each series, its points: x, y and a name.
Points = Mapping[str, Sequence[tuple[float, float, str]]]

_AXES = (
    "torch_distance: eager's Σ |actual − true|",
    "ref_distance: the backend's Σ |actual − true|",
)
_TITLE = "Above the line, a backend is farther from the truth than eager"


def comparison_distances(canvas: Canvas, result: Any) -> None:
    """A point for each backend of a comparison, or of each in a list or mapping."""
    _scatter(canvas, _points(result), _TITLE, _AXES, "No backend ran beside eager.")


def replay_distances(canvas: Canvas, result: Replays) -> None:
    """The distances measured in each replay, beside those that the log gave."""
    logged = _logged([each.failure for each in result.replays], "in the log")
    points = _points(result.replays) | logged
    _scatter(canvas, points, _TITLE, _AXES, "No failure could be replayed.")


def survey_distances(canvas: Canvas, result: Survey) -> None:
    """A point for each case and backend."""
    frame = result.to_frame()
    measured = frame[frame["count"].fillna(0) > 0]
    keys = ["op", "case", "dtype", "device"]
    eager = measured[measured.backend == "eager"][keys]
    others = measured[measured.backend != "eager"].merge(eager, on=keys)
    points = {
        str(label): list(zip(rows.torch_distance, rows.distance, rows.op, strict=True))
        for label, rows in others.groupby("backend", sort=False)
    }
    _scatter(canvas, points, _TITLE, _AXES, "No backend ran beside eager.")


def logged_distances(canvas: Canvas, result: Failures) -> None:
    """The two distances of each failure that gives both."""
    _scatter(canvas, _logged(result, "in the log"), _TITLE, _AXES, "The log gives no distances.")


def logged_differences(canvas: Canvas, result: Failures) -> None:
    """Each failure's greatest difference against the tolerance that it broke."""
    points = defaultdict(list)
    for each in result:
        if each.max_abs is not None and each.atol is not None:
            points[each.dtype or "dtype not given"].append((each.atol, each.max_abs, each.op or ""))
    axes = ("atol", "greatest absolute difference")
    title = "How far each failure is above its absolute tolerance"
    _scatter(canvas, points, title, axes, "The log gives no difference with its tolerance.")


def _points(result: Any) -> dict[str, list[tuple[float, float, str]]]:
    named: list[tuple[Any, Comparison]]
    if isinstance(result, Mapping):
        named = list(result.items())
    else:
        named = [
            (each.name, each) for each in (result if isinstance(result, Sequence) else [result])
        ]
    points = defaultdict(list)
    for name, comparison in named:
        for label, each in comparison.items():
            if label != "eager" and each.count and comparison["eager"].count:
                points[label].append((comparison["eager"].distance, each.distance, str(name)))
    return points


def _logged(failures: Sequence[Any], label: str) -> dict[str, list[tuple[float, float, str]]]:
    both = [f for f in failures if f.ref_distance is not None and f.torch_distance is not None]
    return {label: [(f.torch_distance, f.ref_distance, f.op or "") for f in both]} if both else {}


def _scatter(canvas: Canvas, points: Points, title: str, axes: tuple[str, str], empty: str) -> None:
    if not points:
        canvas.message("Nothing to set against each other", empty)
        return
    ax = canvas.axes(title, height=5.4, width=7.4)
    everything = [point for series in points.values() for point in series]
    scale = LogScale(value for x, y, _ in everything for value in (x, y))
    scale.apply(ax, "x")
    scale.apply(ax, "y")
    ax.set_xlabel(axes[0], color=INK)
    ax.set_ylabel(axes[1], color=INK)
    equal = ax.plot(ax.get_xlim(), ax.get_xlim(), color=FAINT, lw=0.8, dashes=(4, 3), label="equal")
    handles, size = [], 7 if len(everything) < 200 else 3.5
    for label, look in backend_looks(points).items():
        x, y, _ = zip(*points[label], strict=True)
        style: dict[str, Any] = {"color": look.colour, "marker": look.marker, "linestyle": ""}
        ax.plot(scale.place(x), scale.place(y), ms=size, alpha=0.75, mew=0, **style)
        handles.append(Line2D([], [], label=f"{plain(label, 40)} ({len(x):,})", **style))
    _name_outliers(ax, scale, everything)
    canvas.legend([*handles, *equal])


def _name_outliers(ax: Any, scale: LogScale, points: Sequence[tuple[float, float, str]]) -> None:
    """Name the points farthest from the line, as many as can be read."""
    xs, ys, names = zip(*points, strict=True)
    x, y = scale.place(xs), scale.place(ys)
    shares = (ax.transScale + ax.transLimits).transform(list(zip(x, y, strict=True)))
    taken: list[tuple[float, float, float]] = []
    for index in (-abs(shares[:, 0] - shares[:, 1])).argsort()[:200]:
        across, up = shares[index]
        if len(taken) == 8 or (abs(up - across) < 0.03 and len(points) > 8):
            break
        text = plain(names[index], 36)
        width = 0.011 * len(text) + 0.02
        free = [
            start
            for start in (across - width, across)[:: 1 if up >= across else -1]
            if 0 <= start <= 1 - width
            and not any(abs(up - v) < 0.04 and start < b and a < start + width for a, b, v in taken)
        ]
        if not free:
            continue
        start, leftwards = free[0], free[0] < across
        taken.append((start, start + width, up))
        offset, side = ((-6, 0), "right") if leftwards else ((6, 0), "left")
        style = {"textcoords": "offset points", "ha": side, "va": "center", "size": 8}
        ax.annotate(text, (x[index], y[index]), offset, color=INK, **style)
