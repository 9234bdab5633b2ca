"""Colours, from the Okabe–Ito and Paul Tol palettes for colour-blind readers.

Colour never stands alone: backends differ in marker, and verdicts carry a sign.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib.colors import to_rgb

from accuracy.words import Verdict

INK, FAINT, LINE, WASH = "#1f2328", "#626b75", "#b9c0c7", "#eceff2"
BLUE, SKY, GREEN, ORANGE, RED = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00"


def ink_on(ground: str) -> str:
    """Black or white, whichever has more contrast with a colour. That is at least 4.5 to 1."""
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in to_rgb(ground)]
    luminance = 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]
    return "black" if (luminance + 0.05) / 0.05 > 1.05 / (luminance + 0.05) else "white"


@dataclass(frozen=True)
class Marking:
    """How a backend or a verdict is drawn."""

    colour: str
    marker: str


_BACKENDS = {
    "eager": Marking(BLUE, "o"),
    "refs": Marking(ORANGE, "s"),
    "inductor": Marking(GREEN, "D"),
    "xnnpack": Marking("#cc79a7", "v"),
    "onnxruntime": Marking(SKY, "P"),
    "executorch": Marking(RED, "^"),
    "decomp": Marking("#332288", "X"),
    "jit": Marking("#999933", "<"),
    "xnnpack-int8": Marking("#882255", ">"),
    "nvfuser": Marking("#117733", "p"),
    "export": Marking("#44aa99", "h"),
    "jit-saved": Marking("#661100", "d"),
    "autocast-float16": Marking("#aa4499", "*"),
    "autocast-bfloat16": Marking("#222222", "H"),
}

VERDICTS: dict[str, Marking] = {
    Verdict.ACCURATE: Marking("#d6e9f5", "✓"),
    Verdict.WITHIN_BUDGET: Marking("#92c5e4", "≈"),
    Verdict.INACCURATE: Marking("#f3bd4e", "!"),
    Verdict.WRONG: Marking("#c24e00", "✗"),
    Verdict.UNDECIDED: Marking("#c9c3dc", "?"),
    Verdict.SKIPPED: Marking("#f1f2f4", "–"),
    Verdict.ERROR: Marking("#33302e", "E"),
}


def backend_looks(labels: Iterable[str]) -> dict[str, Marking]:
    """A built-in backend always has the same look. Others take, in order, those not in use."""
    labels = list(dict.fromkeys(labels))
    others = list(_BACKENDS.items())[2:]
    spare = itertools.cycle([look for name, look in others if name not in labels] or [_OTHER])
    return {label: _BACKENDS.get(label) or next(spare) for label in labels}


_OTHER = Marking(FAINT, "8")
