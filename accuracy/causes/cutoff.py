"""Where a kernel's outputs turn to zero, and how: all at once, or by losing digit after digit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from accuracy.causes.elements import Elements, share

# Zeros lie far out in a tail or close to the origin, so the way back is one of these scalings.
_EXPONENTS = (-1, -2, -4, 4, 12, 24, 48)
_BISECTIONS = 18


@dataclass(frozen=True)
class Cutoff:
    #: The true size at which an output stops being zero.
    size: float
    #: The largest relative error of the outputs just above that size.
    error: float

    @property
    def is_sudden(self) -> bool:
        return self.error < 1 / 32

    @property
    def is_gradual(self) -> bool:
        return self.error > 1 / 4


def find_cutoff(sample: Elements, scaled: Callable[[float], Elements | None]) -> Cutoff | None:
    """Bisect between the given inputs and others, on which `scaled` runs the backend."""
    zeroed = sample.bad & sample.finite & (sample.actual == 0)
    if share(zeroed[sample.bad]) < 0.5:
        return None
    index = int(sample.truth.abs().masked_fill(~zeroed, 0).argmax())
    seen: list[tuple[float, float]] = []

    def survives(exponent: float) -> bool:
        other = scaled(2.0**exponent)
        if other is None or not other.finite[index] or other.actual[index] == 0:
            return False
        got, true = float(other.actual[index]), float(other.truth[index])
        seen.append((abs(true), abs(got / true - 1) if true else math.inf))
        return True

    lost, kept = 0.0, next((float(e) for e in _EXPONENTS if survives(e)), None)
    if kept is None:
        return None
    for _ in range(_BISECTIONS):
        middle = (lost + kept) / 2
        lost, kept = (lost, middle) if survives(middle) else (middle, kept)
    size = seen[-1][0]
    if not abs(float(sample.truth[index])) <= size < 1e-2:  # the zeros are not the smallest values
        return None
    return Cutoff(size, max(error for true, error in seen if true <= 8 * size))
