"""One verdict from those on a backend's modules and on its finished outputs."""

from __future__ import annotations

from typing import Any

from accuracy.analysis.modules.findings import LABEL
from accuracy.analysis.modules.inspection import Inspection
from accuracy.floats.numerics import Numerics
from accuracy.verdict.results import Measurement
from accuracy.words import Verdict


def is_decisive(inspection: Inspection) -> bool:
    """Whether the outputs need no verdict. They do where a module is undecided, or has a weakness
    that eager has too, since only they show whether that matters."""
    culprit = inspection.culprit
    return culprit is None or not (culprit.shared or culprit.verdict == Verdict.UNDECIDED)


def reason_of(inspection: Inspection) -> str:
    rows, culprit = inspection.modules, inspection.culprit
    if culprit is None:
        return f"each of its {len(rows)} module calls is sound on the operands that it got"
    others = sum(not row.ok for row in rows) - 1
    more = (
        f"; {others} more of its {len(rows)} module calls {'is' if others == 1 else 'are'} not ok"
    )
    return f"{culprit.place} is {culprit.verdict}: {culprit.reason}{more * bool(others)}"


def with_modules(whole: Measurement, inspection: Inspection) -> Measurement:
    """The figures stay those of the outputs."""
    culprit = inspection.culprit
    # Through `vars`, since `replace` would read every deferred field.
    fields: dict[str, Any] = {**vars(whole), "modules": inspection.modules}
    if culprit is None and not whole.ok:
        fields.update(
            verdict=Verdict.WITHIN_BUDGET, reason=reason_of(inspection), causes=(), needs=None
        )
    elif culprit and (is_decisive(inspection) or whole.verdict == Verdict.UNDECIDED):
        fields.update(verdict=culprit.verdict, reason=reason_of(inspection))
        fields.update(causes=lambda: culprit.causes, needs=lambda: needs_of(inspection))
    return Measurement(**fields)


def needs_of(inspection: Inspection) -> Numerics | None:
    """What each failing tensor needs, all together."""
    numerics = inspection.run.numerics
    if any(found.cause for found in inspection.findings.values()):
        return None
    for target in (x for x, found in inspection.findings.items() if found.fails):
        trial = inspection.trial(target, numerics)
        if not trial.passes(LABEL):
            if (needs := trial.comparison[LABEL].needs) is None:
                return None
            numerics = needs
    return None if numerics == inspection.run.numerics else numerics
