"""When each hazard of a watched run was seen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from accuracy.display.plots.canvas import Canvas, plain
from accuracy.display.plots.palette import BLUE, GREEN, ORANGE, RED, WASH, Marking

if TYPE_CHECKING:
    from accuracy.studies.watch.result import Hazard, Watch

#: The verdict whose colour each hazard takes in a tree, the gravest first.
SEVERITY = {
    "nonfinite": "wrong",
    **dict.fromkeys(("near_overflow", "underflow", "lost_update"), "inaccurate"),
}
_LOOKS = {
    "nonfinite": Marking(RED, "X"),
    "near_overflow": Marking(ORANGE, "^"),
    "underflow": Marking(BLUE, "v"),
    "lost_update": Marking(GREEN, "s"),
}
_MOST_OF_A_KIND = 8


def drawn_hazards(watch: Watch) -> list[Hazard]:
    """The first few of each kind, so that many of one do not hide another."""
    every = watch.hazards
    kinds = ([x for x in every if x.name == name][:_MOST_OF_A_KIND] for name in _LOOKS)
    drawn = {hazard for kind in kinds for hazard in kind}
    return [hazard for hazard in every if hazard in drawn]


def hazards_by_step(canvas: Canvas, watch: Watch) -> None:
    """A row for each hazard, from the first step that showed it to the last."""
    title, drawn = "Hazards along the training steps", drawn_hazards(watch)
    if not drawn:
        canvas.message(title, watch.headline())
        return
    if len(drawn) < len(watch.hazards):
        title += f": {len(drawn)} of {len(watch.hazards):,}, the first of each kind"
    ax = canvas.axes(title, height=1.5 + 0.24 * len(drawn), width=7.2)
    for row, hazard in enumerate(drawn):
        look, ends = _LOOKS[hazard.name], (hazard.step, watch.last_step(hazard))
        ax.plot(ends, (row, row), color=look.colour, lw=2, marker="|")
        ax.plot(hazard.step, row, look.marker, color=look.colour, ms=7)
    last = max(watch.steps - 1, *map(watch.last_step, drawn), 1)
    ax.set(xlim=(-0.02 * last, 1.02 * last), ylim=(len(drawn) - 0.5, -0.5))
    ax.set_xlabel("step; a line runs from the first sighting to the last")
    ax.set_yticks(range(len(drawn)), [plain(x.where or "(the model)", 36) for x in drawn])
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:z,.0f}"))
    ax.grid(color=WASH)
    seen = {name: look for name, look in _LOOKS.items() if any(x.name == name for x in drawn)}
    canvas.legend(
        [Line2D([], [], color=x.colour, marker=x.marker, ls="", label=k) for k, x in seen.items()]
    )
