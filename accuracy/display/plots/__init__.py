"""A picture for every result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from accuracy.display.plots import (
    counts,
    curves,
    distances,
    distribution,
    grids,
    hazards,
    heat,
    margins,
    modules,
    steps,
    truth,
)
from accuracy.display.plots.canvas import Canvas
from accuracy.display.plots.elements import arguments_of, nothing_measured
from accuracy.errors import AccuracyError

Drawing = Callable[[Canvas, Any], None]

_OF_ELEMENTS: dict[str, Drawing] = {
    "input": curves.error_by_input,
    "binades": curves.error_by_binade,
    "map": heat.two_argument_map,
    "special": heat.special_values,
}
_OF_OUTPUTS: dict[str, Drawing] = {
    "distribution": distribution.error_distribution,
    "position": heat.error_by_position,
}
_OF_MODULES: dict[str, Drawing] = {
    "modules": modules.error_by_module,
    "ranges": modules.ranges_of_modules,
}
# By class name, so that drawing one result does not import every study. The first is the default.
_PICTURES: dict[str, dict[str, Drawing]] = {
    "Sweep": {**_OF_ELEMENTS, "distribution": distribution.error_distribution},
    "Sweeps": {"largest": heat.largest_errors},
    "Precise": {"values": truth.true_values},
    "Precises": {"values": truth.true_values},
    "Comparison": {**_OF_OUTPUTS, **_OF_ELEMENTS, "distances": distances.comparison_distances},
    "Comparisons": {"distances": distances.comparison_distances},
    "Measurement": {**_OF_OUTPUTS, **_OF_MODULES},
    "Shrunk": _OF_OUTPUTS,
    "Summary": {"distribution": distribution.error_distribution},
    "Explanation": {"steps": steps.error_by_step, "layers": steps.error_by_layer, **_OF_MODULES},
    "Watch": {"ranges": modules.ranges_of_watch, "hazards": hazards.hazards_by_step},
    "Tolerance": {"margins": margins.tolerance_margins},
    "Stress": {"cases": grids.stress_cases},
    "Survey": {
        "operators": grids.operators_by_backend,
        "verdicts": counts.verdict_counts,
        "rules": counts.rule_disagreements,
        "distances": distances.survey_distances,
    },
    "Diff": {"changes": counts.change_counts},
    "Failures": {
        "operators": counts.failure_counts,
        "distances": distances.logged_distances,
        "differences": distances.logged_differences,
    },
    "Replays": {"distances": distances.replay_distances},
}


def plot(
    result: Any, kind: str | None = None, ax: Axes | None = None, *, title: str | None = None
) -> Figure:
    """Draw a result, on a new Figure or in `ax`. Infinite and NaN errors are drawn too.

    The first kind of each result is its default:

    - a sweep: "input", "binades", "map" (the default for two arguments), "special",
      "distribution"
    - a list or mapping of sweeps: "largest"; a precise result: "values"
    - a comparison: "distribution", "position", "input", "binades", "map", "special", "distances"
    - a list or mapping of comparisons, or replays: "distances"
    - a measurement, or what `shrink` found: "distribution", "position"
    - a summary: "distribution"
    - a tolerance: "margins"
    - an explanation: "steps", "layers"; what `watch` saw: "ranges", "hazards"
    - an explanation or a measurement that has modules: "modules" (a port's default), "ranges"
    - a stress run: "cases"; a diff: "changes"
    - a survey: "operators", "verdicts", "rules", "distances"
    - a log's failures: "operators", "distances", "differences"

    >>> import torch, accuracy
    >>> figure = plot(accuracy.sweep(torch.exp, torch.float16, low=0, high=1))
    >>> figure.axes[0].get_ylabel()
    'error (ULP)'
    """
    if not (family := family_of(result)):
        raise AccuracyError(
            f"cannot plot a {type(result).__name__}; pass what precise, compare, sweep, stress, "
            "survey, explain, tolerance, watch, diff or read_log returned"
        )
    pictures = _PICTURES[family]
    if kind is None:
        kind = kinds_of(result)[0]
    if not isinstance(kind, str) or kind not in pictures:
        raise AccuracyError(f"this result has no picture {kind!r}; use {', '.join(pictures)}")
    if ax is not None and not isinstance(ax, Axes):
        raise AccuracyError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    canvas = Canvas(ax, title)
    if family == "Shrunk":
        family, result = "Measurement", result.measurement
    has_errors = family in ("Sweep", "Comparison", "Measurement", "Summary")
    if has_errors and (reasons := nothing_measured(result)):
        canvas.message("Nothing was measured", reasons)
    else:
        pictures[kind](canvas, result)
    return canvas.figure


def kinds_of(result: Any) -> list[str]:
    """The kinds of picture that suit a result, its default first."""
    family = family_of(result)
    kinds = list(_PICTURES[family]) if family else []
    if family in ("Sweep", "Comparison"):
        arguments = arguments_of(result)
        unfit = ["map"] * (arguments < 2) + ["special", "binades"] * (arguments < 1)
        unfit += ["input"] * (arguments < 1 and family == "Comparison")
        unfit += ["distances"] * (len(result) < 2)
        kinds = [kind for kind in kinds if kind not in unfit]
        if family == "Sweep" and "map" in kinds:
            kinds.insert(0, kinds.pop(kinds.index("map")))
    if family in ("Explanation", "Measurement") and not result.modules:
        kinds = [kind for kind in kinds if kind not in _OF_MODULES]
    elif family == "Explanation" and result.backend != "eager":
        kinds.insert(0, kinds.pop(kinds.index("modules")))
    return kinds


def family_of(result: Any) -> str | None:
    """The name under which a result's pictures are listed, if it has any."""
    for base in type(result).__mro__:
        if base.__module__.startswith("accuracy.") and base.__name__ in _PICTURES:
            return base.__name__
    if not isinstance(result, Mapping | list | tuple):
        return None
    items = result.values() if isinstance(result, Mapping) else result
    families = {f"{family_of(item)}s" for item in items}
    return families.pop() if len(families) == 1 and families <= {*_PICTURES} else None
