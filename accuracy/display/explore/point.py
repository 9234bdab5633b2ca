"""One input of a sweep, or one element of an output, in full: the true value and each result."""

from __future__ import annotations

import html
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import mpmath
import torch
from torch import Tensor

from accuracy.display.explore.panel import badge, note, wide
from accuracy.errors import UnknownValueError
from accuracy.floats import format_of, from_ordinal, round_to, to_ordinal
from accuracy.oracle.truth.api import precise
from accuracy.words import Status

if TYPE_CHECKING:
    from accuracy.analysis.closeup import Element, Reading
    from accuracy.oracle.truth.result import Precise
    from accuracy.studies.sweep.result import Sweep

_DIGITS = 24
#: Beyond this the budget is next to nothing, and a ratio says no more.
_BEYOND_MEASURE = 1e20
_FIELD_COLOURS = ("#d55e0033", "#009e7333", "#0072b22b")


def bit_fields(value: Tensor) -> tuple[str, str, str]:
    """The sign, exponent and fraction of a scalar.

    >>> bit_fields(torch.tensor(-1.5, dtype=torch.float16))
    ('1', '01111', '1000000000')
    """
    fmt, ordinal = format_of(value.dtype), int(to_ordinal(value))
    magnitude = f"{ordinal if ordinal >= 0 else ~ordinal:0{fmt.bits - fmt.has_sign}b}"
    split = len(magnitude) + 1 - fmt.precision
    return str(int(ordinal < 0)) * fmt.has_sign, magnitude[:split], magnitude[split:]


def describe_point(sweep: Sweep, index: int, fn: Callable[..., Any] | None) -> str:
    """HTML. With `fn` the true value has more digits than the float64 that the sweep kept."""
    assert sweep.inputs is not None
    arguments = sweep.inputs[index].reshape(-1)
    rows = [_row(f"input {name}", each) for name, each in zip("xy", arguments, strict=False)]
    truth, nearest = _truth(sweep, index, fn)
    rows.append(f"<tr><th>true value</th><td colspan=3><b>{html.escape(truth)}</b></td></tr>")
    if nearest is not None:
        rows += [_row(name, each) for name, each in _neighbours(nearest)]
    for label, each in sweep.backends.items():
        if each.errors is None or each.outputs is None:
            why = html.escape(": ".join(filter(None, (each.status, each.reason))))
            rows.append(f"<tr><th>{html.escape(label)}</th><td colspan=3>{why}</td></tr>")
        else:
            rows.append(_row(label, each.outputs[index], _error(float(each.errors[index]))))
    header = "<th></th><th>value</th><th>sign, exponent, fraction</th><th>error</th>"
    return wide(f'<table class="mathjax_ignore"><tr>{header}</tr>{"".join(rows)}</table>')


def _truth(sweep: Sweep, index: int, fn: Callable[..., Any] | None) -> tuple[str, Tensor | None]:
    """The true value as text, and the float nearest to it."""
    assert sweep.inputs is not None
    assert sweep.precise is not None
    value, dtype = sweep.precise[index], sweep.output_dtype
    if not dtype.is_floating_point:
        return str(value.item()), None
    if fn is None:
        errors = [each.errors[index] for each in sweep.backends.values() if each.errors is not None]
        if any(error.isnan() for error in errors):
            return f"unknown: {sweep.reason}", None
        return f"{value.item()!r} (to float64's precision)", round_to(value, dtype)
    true = precise(fn, *sweep.inputs[index].reshape(-1, 1))
    try:
        digits = mpmath.nstr(true.to_mpmath(_DIGITS)[0], _DIGITS)
        caveat = "" if true.status == Status.BOUNDED else f" ({true.status})"
        return digits + caveat, true.rounded(dtype).reshape(())
    except UnknownValueError as error:
        return f"unknown: {error}", None


def _neighbours(nearest: Tensor) -> list[tuple[str, Tensor]]:
    size = nearest.double().item()
    if math.isnan(size):
        return []
    ordinal = int(to_ordinal(nearest))
    # The two zeros are one point on the number line.
    below, above = (-2, 1) if size == 0 else (ordinal - 1, ordinal + 1)
    around = from_ordinal(torch.tensor([above, ordinal, below]), nearest.dtype)
    named = zip(("float above", "nearest float", "float below"), around, strict=True)
    return [(name, each) for name, each in named if not each.double().isnan()]


def _error(ulps: float) -> str:
    if math.isfinite(ulps):
        return f"{ulps:+.4g} ULP" if ulps else "0 ULP"
    return "unknown" if math.isnan(ulps) else "∞: NaN or an infinity on one side only"


def _bits(value: Tensor) -> str:
    if not value.is_floating_point():
        return ""
    fields = zip(_FIELD_COLOURS, bit_fields(value), strict=True)
    return "".join(f'<span style="background:{colour}">{text}</span>' for colour, text in fields)


def _shown(value: Tensor) -> str:
    return repr((value.double() if value.is_floating_point() else value).item())


def _row(name: str, value: Tensor, error: str = "") -> str:
    return (
        f'<tr><th style="white-space:nowrap">{html.escape(name)}</th><td>{_shown(value)}</td>'
        f'<td class="accuracy-bits">{_bits(value)}</td><td>{error}</td></tr>'
    )


def describe_element(element: Element, first: str) -> str:
    """HTML: the true value, and a few lines for each backend, from the `first` on."""
    truth = element.truth
    rows = [("true value", _enclosure(truth))]
    if truth.dtype.is_floating_point:
        with suppress(UnknownValueError):
            rows.append(("nearest float", _with_bits(truth.rounded().reshape(()).cpu())))
    for label in sorted(element.readings, key=lambda label: label != first):
        found = element.readings[label]
        rows.append((label, html.escape(found) if isinstance(found, str) else _reading(found)))
    body = "".join(f"<tr><th>{html.escape(name)}</th><td>{text}</td></tr>" for name, text in rows)
    return f'<table class="accuracy-element mathjax_ignore">{body}</table>'


def _enclosure(truth: Precise) -> str:
    if not truth.known.all():
        return html.escape(f"unknown: {truth.reason}")
    value, residual, radius = (x.item() for x in (truth.value, truth.residual, truth.radius))
    text = repr(value)
    if isinstance(value, float) and residual and math.isfinite(value):
        text = mpmath.nstr(mpmath.fadd(value, residual, exact=True), _DIGITS)
    caveat = "" if truth.status in ("bounded", "unknown") else f" ({truth.status})"
    return f"<b>{text}</b>" + f" ±&nbsp;{radius:.2g}" * bool(radius) + caveat


def _with_bits(value: Tensor) -> str:
    return f'{_shown(value)}<div class="accuracy-bits">{_bits(value)}</div>'


def _reading(found: Reading) -> str:
    ratio, budget = found.ratio, found.budget
    if math.isnan(ratio):
        mark = badge("undecided", "cannot be judged")
    elif math.isinf(ratio):
        mark = badge("wrong", "no rounding explains it")
    elif ratio > _BEYOND_MEASURE:
        mark = badge("inaccurate", "far beyond its budget")
    elif budget is None:
        mark = badge("within_budget", "rounding explains it" if ratio else "exact")
    else:
        share = f"{ratio:.3g}" if not 1 < ratio < 1.01 else "over 1"
        mark = badge("inaccurate" if ratio > 1 else "within_budget", f"{share} × its budget")
    figures = []
    if budget is not None and math.isfinite(found.ulps):
        figures.append(f"error {found.error:.3g} ({found.ulps:.4g} ULP)")
    if budget is not None and not math.isnan(budget):
        figures.append(f"budget {budget:.3g}")
    return _with_bits(found.value) + note("; ".join(figures)) + mark
