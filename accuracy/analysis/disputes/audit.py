"""What a passing comparison proves, and what it hides."""

from __future__ import annotations

import torch

from accuracy.analysis.disputes.closeness import Closeness
from accuracy.analysis.disputes.ruling import NAMES, hear_both
from accuracy.analysis.disputes.sides import Asserted, sides_of
from accuracy.errors import AccuracyError
from accuracy.floats.dtypes import as_double
from accuracy.oracle.recording.script import Script
from accuracy.words import Verdict


def weaknesses(script: Script, test: Asserted) -> tuple[bool, list[str]]:
    """Whether the operands could be judged, and what is amiss."""
    expected, closeness = test.operands[1].value, test.closeness
    assert closeness is not None
    if not (expected.is_floating_point() or expected.is_complex()):
        return True, []
    found = _lax(as_double(expected), closeness)
    try:
        dispute = hear_both(sides_of(script, test), closeness)
    except AccuracyError:
        return False, found
    if isinstance(dispute, str):
        return False, found
    for place, name in enumerate(NAMES):
        if dispute.fails(place) and dispute.can_blame(place) and not dispute.is_eagers(place):
            m = dispute.measurement(place)
            cause = f" ({m.causes[0].name})" if m.causes else ""
            differs = place != dispute.author and dispute.differ_in_meaning
            why = "it computes something else" if differs else m.reason
            found.append(f"{name} is {m.verdict}{cause}: {why}")
    return dispute.measurement(1 - dispute.author).verdict != Verdict.UNDECIDED, found


def _lax(expected: torch.Tensor, closeness: Closeness) -> list[str]:
    """A test that expects zeros is right to pass them."""
    finite = expected[expected.isfinite()]
    if not finite.any():
        return []
    wrong = {"zeros": finite * 0, "a result a tenth too large": finite * 1.1}
    passing = [name for name, x in wrong.items() if not closeness.fails(x, finite).any()]
    limits = f"atol={closeness.atol:g}, rtol={closeness.rtol:g}"
    return [f"its tolerance ({limits}) would also pass {' or '.join(passing)}"] * bool(passing)
