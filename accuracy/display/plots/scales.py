"""Axes for numbers that span hundreds of decades, and that may be zero, infinite or NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from accuracy.display.plots.palette import FAINT, INK, WASH, Marking

#: Larger magnitudes are drawn here, because matplotlib's own arithmetic must not overflow.
LARGEST = 1e300

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def number(value: float, digits: int = 3) -> str:
    """A number as it is printed in a picture.

    >>> number(-1e-8), number(0.5), number(65504.0), number(2.5e20), number(130, 2)
    ('−10⁻⁸', '0.5', '65,504', '2.5×10²⁰', '130')
    """
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if 100 <= abs(value) < 1e5 and digits <= 3:
        text = f"{value:,.0f}"
    elif value == 0 or 1e-3 <= abs(value) < 1e5:
        text = f"{value + 0:.{digits}g}" if abs(value) < 999 else f"{value:,.{max(digits, 5)}g}"
    else:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        mantissa = mantissa.rstrip("0").rstrip(".")
        lead = {"1": "", "-1": "-"}.get(mantissa, f"{mantissa}×")
        text = f"{lead}10{str(int(exponent)).translate(_SUPERSCRIPTS)}"
    return text.replace("-", "−")


def ulps(error: float) -> str:
    """An error with enough digits to show on which side of a limit it lies.

    >>> ulps(0.50002), ulps(0.5), ulps(0.5612), ulps(0.5 + 2**-30)
    ('0.50002', '0.5', '0.561', '>0.5')
    """
    for limit in (0.5, 1, 4, 16, 256):
        if error > limit:
            texts = (number(error, digits) for digits in range(3, 9))
            if number(error) == number(limit):
                return next((text for text in texts if text != number(limit)), f">{limit}")
    return number(error)


def decades(low: float, high: float, most: int) -> list[float]:
    """At most about `most` powers of ten between two positive numbers, 1 among them if it fits."""
    first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
    steps = (1, 2, 3, 4, 5, 10, 15, 20, 30, 50, 100, 150, 200, 300)
    step = next((each for each in steps if (last - first) / each <= most), 300)
    return [float(f"1e{power}") for power in range(first, last + 1) if power % step == 0]


def set_ticks(ax: Axes, which: str, values: Iterable[float], digits: int = 3) -> None:
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_locator(FixedLocator(list(values)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, digits)))


@dataclass(frozen=True)
class InputScale:
    """An axis of inputs: linear, or with equal room for each binade above `smallest`."""

    low: float
    high: float
    smallest: float | None

    @staticmethod
    def of(values: np.ndarray, *, binades: bool = False) -> InputScale:
        """Linear for a modest or narrow range, unless `binades` is asked for."""
        finite = np.clip(values[np.isfinite(values)], -LARGEST, LARGEST)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if low == high:
            return InputScale(low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2, None)
        sizes = np.abs(finite[finite != 0])
        smallest, largest = max(float(sizes.min()), 1 / LARGEST), float(sizes.max())
        modest = low <= 0 <= high and 1e-3 <= largest <= 200 and not binades
        return InputScale(low, high, None if modest or largest < 100 * smallest else smallest)

    def forward(self, values: np.ndarray) -> np.ndarray:
        if self.smallest is None:
            return np.asarray(values)
        binades = np.log2(np.abs(values) + self.smallest) - math.log2(self.smallest)
        return np.sign(values) * binades

    def inverse(self, places: np.ndarray) -> np.ndarray:
        if self.smallest is None:
            return np.asarray(places)
        powers = np.minimum(np.abs(places) + math.log2(self.smallest), 1022)
        return np.sign(places) * (np.exp2(powers) - self.smallest)

    def at(self, shares: np.ndarray | float) -> np.ndarray:
        """The inputs that lie these shares of the way from `low` to `high`."""
        start, end = self.forward(np.array([self.low, self.high]))
        return self.inverse(start + (end - start) * np.asarray(shares))

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """The inverse of `at`. Infinities and NaN lie at the ends."""
        start, end = self.forward(np.array([self.low, self.high]))
        return (self.forward(self.place(values)) - start) / (end - start)

    def place(self, values: np.ndarray | float) -> np.ndarray:
        return np.clip(np.nan_to_num(values, nan=self.high), self.low, self.high)

    def apply(self, ax: Axes, which: str = "x", *, ticks: int = 10, margin: float = 0.01) -> None:
        limits = tuple(self.at(np.array([-margin, 1 + margin])))
        if self.smallest is None:
            candidates = MaxNLocator(ticks - 2).tick_values(self.low, self.high)
            size, span = max(-self.low, self.high), self.high - self.low
            digits = max(3, 3 + math.ceil(math.log10(size / span)))
        else:
            scale = ax.set_xscale if which == "x" else ax.set_yscale
            scale("function", functions=(self.forward, self.inverse))
            two_sided = self.low < 0 < self.high
            sizes = decades(self.smallest, max(-self.low, self.high), ticks // (1 + two_sided))
            clear = [size for size in sizes if self._apart(size, 0.0, 0.55 / ticks)]
            candidates = [-size for size in clear if self.low < 0]
            candidates += [0.0] * (self.low <= 0 <= self.high) + clear * (self.high > 0)
            digits = 3
        set_ticks(ax, which, (v for v in candidates if limits[0] <= v <= limits[1]), digits)
        (ax.set_xlim if which == "x" else ax.set_ylim)(*limits)

    def _apart(self, first: float, second: float, share: float) -> bool:
        start, end, a, b = self.forward(np.array([self.low, self.high, first, second]))
        return not self.low <= second <= self.high or abs(a - b) > share * (end - start)


class ErrorAxis:
    """A vertical axis of ULP errors: linear up to 1 and logarithmic above.

    Infinite errors and unknown ones each have a strip above it, with a lane for each backend.
    """

    def __init__(self, ax: Axes, errors: Iterable[np.ndarray]) -> None:
        self._ax = ax
        series = list(errors)
        self._lanes = len(series)
        worst = max((each[np.isfinite(each)].max(initial=0) for each in series), default=0)
        worst = min(float(worst), LARGEST)
        span = math.log10(max(worst, 1))
        if worst <= 4:
            top = 0.6 if worst < 0.58 else 1.08 * max(worst, 1)
            ticks = list(MaxNLocator(6, steps=[1, 2.5, 5, 10]).tick_values(0, top))
            ax.set_ylim(-0.015 * top, top)
        else:
            ax.set_yscale("symlog", linthresh=1, linscale=0.3 * max(span, 1.5))
            top = worst * 10 ** min(0.05 * span, 7)
            ticks = [0, 0.5, *decades(1, top, 6), *([2, 5, 20, 50] if top < 70 else [])]
            ax.set_ylim(-0.06, top)
        set_ticks(ax, "y", (tick for tick in ticks if 0 <= tick <= top))
        ax.set_ylabel("error (ULP)", color=INK)
        ax.grid(axis="y", color=WASH)
        ax.axhline(0.5, color=FAINT, linewidth=0.8, linestyle=(0, (4, 3)), zorder=4)
        self._height = 0.03 + 0.018 * min(self._lanes, 6)
        self._strips: dict[str, float] = {}
        for name, test in (("∞", np.isinf), ("unknown", np.isnan)):
            if any(test(each).any() for each in series):
                self._add_strip(name)

    def _add_strip(self, name: str) -> None:
        ax, bottom = self._ax, 1.012 + len(self._strips) * (self._height + 0.012)
        self._strips[name] = bottom
        colour = "#fbe9df" if name == "∞" else WASH
        box = Rectangle((0, bottom), 1, self._height, color=colour, linewidth=0, clip_on=False)
        ax.add_artist(box).set_transform(ax.transAxes)
        label = "∞ or NaN" if name == "∞" else name
        middle = bottom + self._height / 2
        ax.text(-0.008, middle, label, transform=ax.transAxes, ha="right", va="center", size=9)

    def draw(
        self, x: np.ndarray, errors: np.ndarray, look: Marking, lane: int, size: float
    ) -> None:
        """One backend's errors as points."""
        style = {"color": look.colour, "marker": look.marker, "linestyle": "", "mew": 0}
        finite = np.isfinite(errors)
        self._ax.plot(x[finite], np.minimum(errors[finite], LARGEST), ms=size, **style)  # type: ignore[arg-type]
        for name, chosen in (("∞", np.isinf(errors)), ("unknown", np.isnan(errors))):
            if chosen.any():
                height = self._strips[name] + self._height * (1 - (lane + 0.5) / self._lanes)
                self._ax.plot(
                    x[chosen],
                    np.full(chosen.sum(), height),
                    ms=4,
                    transform=self._ax.get_xaxis_transform(),
                    clip_on=False,
                    **style,  # type: ignore[arg-type]
                )


class LogScale:
    """A logarithmic axis of magnitudes with a slot for zero, and one for infinity and NaN."""

    def __init__(self, values: Iterable[float] | np.ndarray) -> None:
        sizes = np.fromiter(values, dtype=float)
        usual = np.clip(sizes[np.isfinite(sizes) & (sizes > 0)], 1e-250, 1e250)
        low, high = np.log10([usual.min(), usual.max()]) if usual.size else (0.0, 0.0)
        low, high = math.floor(low - 0.05), math.ceil(high + 0.05)
        self._low, self._high = 10.0**low, 10.0**high
        self._gap = 10 ** (0.09 * (high - low))
        self._zero = self._low / self._gap if (sizes == 0).any() else None
        self._beyond = None if np.isfinite(sizes).all() else self._high * self._gap

    def place(self, values: Iterable[float] | np.ndarray) -> np.ndarray:
        sizes = np.fromiter(values, dtype=float)
        slots = [self._low / self._gap, self._high * self._gap]
        usual = np.clip(sizes, self._low, self._high)
        return np.select([sizes == 0, ~np.isfinite(sizes)], slots, usual)

    def apply(self, ax: Axes, which: str, *, beyond: str = "∞ or NaN") -> None:
        half = math.sqrt(self._gap)
        limits = (self._zero or self._low) / half, (self._beyond or self._high) * half
        ax.set(**{f"{which}scale": "log", f"{which}lim": limits})
        ticks = {tick: number(tick) for tick in decades(self._low, self._high, 7)}
        span = ax.axvspan if which == "x" else ax.axhspan
        for slot, name, colour in ((self._zero, "0", WASH), (self._beyond, beyond, "#fbe9df")):
            if slot:
                ticks[slot] = name.replace(" or ", " or\n") if which == "x" else name
                span(slot / half, slot * half, color=colour, linewidth=0, zorder=0)
        axis = ax.xaxis if which == "x" else ax.yaxis
        axis.set_ticks(list(ticks), list(ticks.values()))
        axis.set_minor_locator(NullLocator())
        axis.grid(color=WASH)
