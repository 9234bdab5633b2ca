"""The per-element errors that a result holds, as arrays for drawing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.lines import Line2D

from accuracy import metrics
from accuracy.display.plots.canvas import plain
from accuracy.display.plots.palette import INK, Marking
from accuracy.display.plots.scales import ulps
from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name

if TYPE_CHECKING:
    from accuracy.studies.sweep.result import Sweep, SweepErrors
    from accuracy.verdict.results import Comparison, Measurement


#: The mark around a point that a search found.
RING: dict[str, Any] = {
    **{"marker": "o", "ms": 11, "mfc": "none", "mec": INK, "mew": 1.2, "linestyle": ""},
    **{"label": "worst found by a search near the samples", "clip_on": False, "zorder": 5},
}


@dataclass(frozen=True)
class Scatter:
    """Flat arrays of one length: each argument, the true value, and each backend's ULP error."""

    arguments: list[np.ndarray]
    dtype: torch.dtype
    output_dtype: torch.dtype
    precise: np.ndarray
    errors: dict[str, np.ndarray]
    #: For each backend, the worse inputs that a search found between the samples. The rows are
    #: the arguments and then the error.
    found: dict[str, np.ndarray] = field(default_factory=dict)

    def of(self, label: str) -> tuple[list[np.ndarray], np.ndarray]:
        """One backend's arguments and errors, with those that a search found."""
        rows = [*self.arguments, self.errors[label]]
        if label in self.found:
            rows = [np.append(*pair) for pair in zip(rows, self.found[label], strict=True)]
        return rows[:-1], rows[-1]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A float64 array; the modulus of a complex tensor."""
    tensor = tensor.detach().cpu()
    return (tensor.abs() if tensor.is_complex() else tensor).double().numpy()


def backends_of(result: Any) -> Mapping[str, Any]:
    """Each backend's summary by its label, of a Sweep, Comparison, Measurement or Summary."""
    for name in ("backends", "measurements"):
        if hasattr(result, name):
            return getattr(result, name)
    return {getattr(result, "backend", "result"): result}


def subject(result: Any) -> str:
    """What a title calls the result: "gelu in float16"."""
    name = getattr(result, "name", "") or getattr(result, "backend", "") or "the result"
    if hasattr(result, "exhaustive"):
        return f"{name} in {result.format.name}{extent(result)}"
    dtype = getattr(result, "dtype", None)
    if dtype is None:
        dtype = next((each.dtype for each in getattr(result, "inputs", ())), None)
    return f"{name} in {dtype_name(dtype)}" if dtype else name


def extent(result: Any) -> str:
    """What follows the name of a sweep or a survey that did not try all of its inputs."""
    if hasattr(result, "selection"):
        ended, sampled = result.complete, result.selection.get("max_samples")
    else:
        ended, sampled = not result.partial, not result.exhaustive
    return " (sampled)" * bool(sampled) if ended else " (unfinished)"


def is_measured(summary: Any) -> bool:
    return bool(summary.count or summary.unknown)


def state_of(summary: Any) -> str:
    """Why a backend has no errors to draw."""
    state = getattr(summary, "verdict", None) or getattr(summary, "status", "ran")
    return "no elements" if state in ("ran", "accurate") else state


def key_entry(label: str, summary: Any, look: Marking) -> Line2D:
    """A backend's line in the legend, with its worst error or the reason why it has none."""
    if not is_measured(summary):
        return Line2D([], [], linestyle="", label=f"{plain(label, 40)}: {state_of(summary)}")
    summary = getattr(summary, "summary", summary)
    figures = [f"max {ulps(summary.max_finite_ulp)} ULP"] * (
        summary.count > summary.special_mismatches
    )
    for count, words in (
        (summary.special_mismatches, "wrong ∞ or NaN"),
        (summary.unknown, "unknown"),
    ):
        if count:
            figures.append(f"{count:,} {words}")
    if summary.max_ulp == math.inf and not summary.special_mismatches:
        figures.append("a wrong ∞ or NaN between the samples")
    text = f"{plain(label, 40)}: {', '.join(figures)}"
    return Line2D([], [], color=look.colour, marker=look.marker, linestyle="", label=text)


def nothing_measured(result: Any) -> str | None:
    """The words to show if no backend has errors to draw."""
    backends = backends_of(result)
    if any(map(is_measured, backends.values())):
        return None
    return "\n".join(
        f"{label}: {state_of(each)}. {getattr(each, 'reason', '')}"
        for label, each in backends.items()
    )


def measured_parts(measurement: Measurement) -> list[Measurement]:
    """The outputs whose elements can be scored."""
    parts = measurement.parts or (measurement,)
    return [p for p in parts if is_measured(p) and p.output is not None and p.precise is not None]


def errors_of(part: Measurement) -> np.ndarray:
    """One output's ULP errors in its shape: inf for a wrong special value, NaN where unknown."""
    return as_array(metrics.ulp_error(part.output, part.precise))


class Raster:
    """An output's positions as a grid of at most `height` by `width` cells. Its leading
    dimensions make the rows."""

    def __init__(self, shape: torch.Size, height: int, width: int) -> None:
        self.shape = shape or torch.Size([1])
        self.plane = self.shape[:-1].numel(), self.shape[-1]
        self.steps = [
            -(-size // most) for size, most in zip(self.plane, (height, width), strict=True)
        ]
        self.grid = [-(-size // step) for size, step in zip(self.plane, self.steps, strict=True)]

    def worst_errors(self, part: Measurement) -> np.ndarray:
        """As `errors_of`. An unknown element outranks only the errors of up to 1 ULP."""
        unknown, output = math.nextafter(1, 2), part.output.to_dense()
        errors = (
            (index, metrics.ulp_error(output[index], precise).nan_to_num(unknown, math.inf))
            for index, precise in part.precise.pieces()
        )
        worst = np.maximum.reduce([self._pooled(*piece) for piece in errors])
        return np.where(worst == unknown, np.nan, worst)

    def any(self, mask: torch.Tensor) -> np.ndarray:
        return self._pooled([slice(0, size) for size in mask.shape], mask.byte()) > 0

    def _pooled(self, index: Sequence[slice], values: torch.Tensor) -> np.ndarray:
        """The largest of some non-negative values in each cell, found on their device."""
        *leading, columns = index or [slice(0, 1)]
        rows = torch.arange(self.plane[0]).view(self.shape[:-1])[tuple(leading)].flatten()
        places = rows, torch.arange(columns.start, columns.stop)
        values = values.reshape([len(x) for x in places])
        for dim, (at, step, size) in enumerate(zip(places, self.steps, self.grid, strict=True)):
            cells = (at // step).to(values.device).unsqueeze(1 - dim).expand(values.shape)
            pooled = values.new_zeros(*values.shape[:dim], size, *values.shape[dim + 1 :])
            values = pooled.scatter_reduce_(dim, cells, values, "amax")
        return as_array(values)


def elements_of(result: Sweep | Comparison, arity: int) -> Scatter:
    """Raises AccuracyError unless each output element belongs to one value of each argument."""
    if hasattr(result, "measurements"):
        return _compared(result, arity)  # type: ignore[arg-type]
    if result.arity < arity:
        raise AccuracyError("this sweep has one argument; use kind='input'")
    if result.inputs is None or result.precise is None:
        raise AccuracyError(
            "a sweep of more than 65,536 inputs keeps no single errors; "
            "use kind='input', or sweep with samples=2**16"
        )
    columns = as_array(result.inputs).reshape(-1, result.arity).T
    kept = {label: each.errors for label, each in result.backends.items()}
    errors = {label: np.abs(as_array(each)) for label, each in kept.items() if each is not None}
    precise = as_array(result.precise)
    found = {label: _found(result[label], each) for label, each in errors.items()}
    found = {label: points for label, points in found.items() if points.size}
    return Scatter(list(columns), result.dtype, result.output_dtype, precise, errors, found)


def _found(summary: SweepErrors, sampled: np.ndarray) -> np.ndarray:
    """The worst input and the worst finite one, where they are worse than any sample."""
    points: list[tuple[Any, float]] = []
    if summary.searched:
        if summary.max_finite_ulp > sampled[np.isfinite(sampled)].max(initial=0):
            points.append((summary.worst_finite_input, summary.max_finite_ulp))
        if summary.max_ulp == math.inf and not np.isinf(sampled).any():
            points.append((summary.worst_input, math.inf))
    return np.array([np.append(*point) for point in points]).T


def arguments_of(result: Any) -> int:
    """How many arguments the single errors of a sweep or comparison can be drawn against."""
    if hasattr(result, "measurements"):
        return len(_fitting_inputs(result))
    return 0 if result.inputs is None else result.arity


def _fitting_inputs(result: Comparison) -> list[torch.Tensor]:
    """The inputs that broadcast to the only output."""
    first = next((part for each in result.values() for part in measured_parts(each)), None)
    if first is None or any(len(each.parts) > 1 for each in result.values()):
        return []
    shape = tuple(first.precise.shape)
    return [each for each in result.inputs if _broadcasts(tuple(each.shape), shape)]


def _compared(result: Comparison, arity: int) -> Scatter:
    if len(fitting := _fitting_inputs(result)) < arity:
        raise AccuracyError(
            f"this picture needs one output and {('an input', 'two inputs')[arity - 1]} of its "
            "shape; use kind='position' or kind='distribution'"
        )
    parts = {label: found[0] for label, m in result.items() if (found := measured_parts(m))}
    first = next(iter(parts.values()))
    return Scatter(
        [np.broadcast_to(as_array(each), first.precise.shape).ravel() for each in fitting],
        fitting[0].dtype,
        first.precise.dtype,
        as_array(first.precise.value).ravel(),
        {label: errors_of(part).ravel() for label, part in parts.items()},
    )


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) > len(target):
        return False
    return all(own in (1, size) for own, size in zip(shape[::-1], target[::-1], strict=False))
