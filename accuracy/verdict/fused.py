"""`Weighing`'s plain pass over ordinary real numbers, as one loop that numba compiles.

It has no branches, so LLVM vectorises it. Only its sums may be reordered.
"""

from __future__ import annotations

import numpy as np

from accuracy.kernels import compiled
from accuracy.metrics.strips import plus
from accuracy.verdict.evidence import ELEMENT_LIMIT, WIDEST_GAP

_EXPONENT = 0x7FF << 52


@compiled
def weigh_rows(
    true: np.ndarray,
    actual: np.ndarray,
    radius: np.ndarray,
    granted: np.ndarray,
    common: np.ndarray,
    drift: np.ndarray,
    scores: np.ndarray,
    signals: np.ndarray,
    scales: np.ndarray,
    limits: tuple[float, float, float, float, float],
) -> np.ndarray:
    """Fills `scores` and `signals`. Returns the sums of `Evidence`, then the number of
    unconstrained elements, and a total that is finite if every operand is."""
    epsilon, smallest_normal, rounding, least, atol = limits
    totals = np.zeros(20)
    for i in range(len(true)):
        s0 = s1 = free = check = 0.0
        a0 = a2 = a3 = a4 = a5 = a6 = a7 = b0 = b1 = b2 = b3 = b4 = b5 = b6 = b7 = 0.0
        scale = scales[i]
        for j in range(true.shape[1]):
            value, reach, given = true[i, j], radius[i, j], granted[i, j]
            size, error = abs(value), actual[i, j] - value
            check = plus(check, error + reach + given)
            error -= min(max(error, -reach), reach)
            error = 0.0 if abs(error) <= atol else error
            inverse = 1 / max(given, max(size * rounding, least))
            binade = np.int64(np.float64(value).view(np.int64) & _EXPONENT).view(np.float64)
            score, gap = error * inverse, max(binade, smallest_normal) * epsilon * inverse
            shared, lean = min(common[i, j] * inverse, 1.0), drift[i, j] * inverse
            used = 1.0 if abs(error) + size > 0 else 0.0
            sign = 1.0 if value > 0 else -1.0 if value < 0 else 0.0
            scores[i, j], signals[i, j] = abs(score), size * inverse
            free = plus(free, 1.0 if given > max(size, scale) / ELEMENT_LIMIT else 0.0)
            s0, s1 = plus(s0, score * score), plus(s1, shared * shared * used)
            a0, a2, a3 = plus(a0, used), plus(a2, used * gap), plus(a3, used * shared)
            a4, a5 = plus(a4, sign * score), plus(a5, sign * lean)
            a6, a7 = plus(a6, score), plus(a7, used * lean)
            weight = min(gap, WIDEST_GAP) * used
            b0, b1, b2 = plus(b0, weight), plus(b1, weight * weight), plus(b2, weight * gap)
            b3, b4 = plus(b3, weight * shared), plus(b4, weight * sign * score)
            b5, b6 = plus(b5, weight * sign * lean), plus(b6, weight * score)
            b7 = plus(b7, weight * lean)
        row = s0, s1, a0, a0, a2, a3, a4, a5, a6, a7, b0, b1, b2, b3, b4, b5, b6, b7, free, check
        for k in range(20):
            totals[k] += row[k]
    return totals
