"""A tolerance against the sound implementations and the faults that it was tried on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.lines import Line2D

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.palette import BLUE, INK, RED, WASH
from accuracy.display.plots.scales import LogScale, number

if TYPE_CHECKING:
    from accuracy.analysis.tolerance import Tolerance

_LOOKS: dict[str, dict[str, Any]] = {
    "sound": {"color": BLUE, "marker": "o"},
    "fault, rejected": {"color": RED, "marker": "X"},
    "fault, missed": {"color": RED, "marker": "o", "markerfacecolor": "white"},
}


def tolerance_margins(canvas: Canvas, result: Tolerance) -> None:
    """Each trial against the limit of allclose, and against the SNR floor."""
    title = "What the tolerance lets through: all that lies left of the line"
    trials = sorted(
        result.trials, key=lambda each: (not each.sound, np.nan_to_num(each.ratio, nan=np.inf))
    )
    if not trials:
        canvas.message(title, "It was tried on nothing.")
        return
    close, noisy = canvas.panels(title, 2, height=1.9 + 0.24 * len(trials))
    ratios = [each.ratio for each in trials]
    scale = LogScale([1.0, *ratios])
    scale.apply(close, "x")
    close.axvline(1, color=INK, linewidth=1)
    close.set_title(f"atol {number(result.atol)}, rtol {number(result.rtol)}", size=10)
    close.set_xlabel("largest error ÷ (atol + rtol·|true|)")

    levels = np.array([*(each.snr_db for each in trials), result.snr_db])
    finite = levels[np.isfinite(levels)] if np.isfinite(levels).any() else np.zeros(1)
    gap = max(0.12 * np.ptp(finite), 3)
    best, worst = finite.max() + gap, finite.min() - gap
    places = np.nan_to_num(levels, nan=worst, posinf=best, neginf=worst)
    noisy.set_xlim(best + gap / 2, worst - gap / 2)
    for slot, name in ((best, "exact"), (worst, "none")):
        if (places == slot).any():
            noisy.axvspan(slot - gap / 2, slot + gap / 2, color=WASH, linewidth=0, zorder=0)
            noisy.text(slot, -0.6, name, ha="center", va="bottom", size=8)
    noisy.axvline(places[-1], color=INK, linewidth=1)
    noisy.set_title(f"SNR of at least {number(result.snr_db)} dB", size=10)
    noisy.set_xlabel("signal-to-noise ratio (dB)")

    for ax, x, rule in (
        (close, scale.place(ratios), "passes_allclose"),
        (noisy, places, "passes_snr"),
    ):
        for y, each in enumerate(trials):
            fate = "fault, missed" if getattr(each, rule) else "fault, rejected"
            ax.plot(x[y], y, ms=7, **_LOOKS["sound" if each.sound else fate])
        ax.set_yticks(range(len(trials)), [plain(each.label, 48) for each in trials])
        ax.set_ylim(len(trials) - 0.4, -0.6)
        ax.grid(color=WASH)
    noisy.tick_params(labelleft=False)
    canvas.legend([Line2D([], [], linestyle="", label=name, **_LOOKS[name]) for name in _LOOKS])
