"""Choose or type a function, and sweep it as the controls change."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from accuracy.display.explore.panel import BackendBoxes, labelled, line
from accuracy.display.explore.sweeps import SweepExplorer
from accuracy.errors import AccuracyError
from accuracy.floats import FORMATS
from accuracy.inputs.expressions import parse_function
from accuracy.studies.sweep.result import Sweep
from accuracy.studies.sweep.run import sweep

_FUNCTIONS = (
    *("gelu", "silu", "mish", "softplus", "logsigmoid", "sigmoid", "tanh", "tanhshrink"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "sinc"),
    *("erf", "erfc", "erfinv", "ndtr", "lgamma", "digamma"),
    *("(1 - cos(x)) / x**2", "log(1 + exp(x))", "hypot(x, y)", "logaddexp(x, y)"),
)
_TYPED, _GIVEN = "typed →", "your function"
_MOST_INPUTS = 2**16  # all of a 16-bit format, and the most whose single errors a sweep keeps
_MOST_IN_FLOAT64 = 2**13  # each of these needs Arb


class FunctionExplorer(SweepExplorer):
    """Every value in range is tried if there are few enough, so zooming in adds detail."""

    def __init__(self, fn: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self._given = fn
        self._swept: tuple[object, ...] = ()
        choices = [*[_GIVEN] * (fn is not None), *_FUNCTIONS, _TYPED]
        self.function = labelled(widgets.Dropdown, "Function", 220, options=choices)
        self.expression = labelled(widgets.Text, "or type", 300, continuous_update=False)
        self.expression.placeholder = "x * sigmoid(1.702 * x), then Enter"
        names = [fmt.name for fmt in FORMATS]
        self.dtype = labelled(widgets.Dropdown, "dtype", 170, options=names, value="float16")
        self.backends = BackendBoxes()
        self.arrange(
            line(self.function, self.expression, self.dtype),
            self.backends,
            line(self.range, self.kind),
            self.status,
            self.body,
        )
        self.on_change([self.function, self.dtype, *self.backends.boxes], self.refresh, "Sweeping…")
        self.on_change([self.expression], self._use_typed, "Sweeping…")
        self.on_enter(self.expression, self._use_again, "Sweeping…")
        self.action(self.refresh)()

    def _use_typed(self) -> None:
        if self.expression.value.strip():
            self.function.value, self._swept = _TYPED, ()
            self.refresh()

    def _use_again(self) -> None:
        """Unless it is in view, and reads no file or name that may have changed."""
        words = set(re.findall(r"\w+|:", self.expression.value)) - {"x", "y", "z"}
        in_view = self.function.value == _TYPED and self.sweep is not None
        if not in_view or words & {":", *_notebook_names()}:
            self._use_typed()

    def sweep_between(self, low: float | None, high: float | None) -> Sweep:
        text = self.expression.value if self.function.value == _TYPED else self.function.value
        asked = (text, self.dtype.value, self.backends.chosen)
        if asked == self._swept and self._covers(low, high):
            return super().sweep_between(low, high)
        self._swept = ()
        own = _notebook_names() if self.function.value == _TYPED else {}
        self.fn = self._given if self.function.value == _GIVEN else parse_function(text, own)
        assert self.fn is not None
        try:
            self._whole = sweep(
                self.fn,
                self.dtype.value,
                backends=self.backends.chosen,
                low=low,
                high=high,
                samples=_MOST_IN_FLOAT64 if self.dtype.value == "float64" else _MOST_INPUTS,
            )
        except AccuracyError as error:
            if "^" in text and re.search(r"xor|\^:", str(error)):
                power = text.replace("^", "**")
                raise AccuracyError(f"in Python ^ is not a power; write {power}") from error
            raise
        self._swept = asked
        return self._whole

    def _covers(self, low: float | None, high: float | None) -> bool:
        """Whether the last sweep already holds every input in this range."""
        last = self._whole
        if last is None or not last.exhaustive or last.partial or last.arity > 1:
            return False
        return (last.low is None or (low is not None and low >= last.low)) and (
            last.high is None or (high is not None and high <= last.high)
        )


def _notebook_names() -> dict[str, Any]:
    shell = get_ipython()
    return shell.user_ns if shell else {}
