"""Whether the figures of two results can be set against each other."""

from __future__ import annotations

import math
from typing import Any

from accuracy.errors import AccuracyError
from accuracy.floats.formats import dtype_name
from accuracy.metrics import Summary
from accuracy.studies.environment import differences
from accuracy.studies.store import kind_of
from accuracy.studies.survey.result import Survey
from accuracy.studies.sweep.result import Sweep
from accuracy.verdict.results import Comparison

# Two formulas for one function, or a close approximation, have true values this alike in size.
_SAME_SIGNAL_DB = 0.1


def is_complete(result: Any) -> bool:
    return getattr(result, "complete", True) and not getattr(result, "partial", False)


def require_comparable(old: Any, new: Any) -> list[str]:
    """Refuse results of different things, and give a note for each lesser doubt."""
    if kind_of(old) != kind_of(new):
        raise AccuracyError(
            f"a {kind_of(old)} cannot be diffed with a {kind_of(new)}; give two of one kind"
        )
    runs = (("earlier", old), ("later", new))
    notes = [f"the {name} run is unfinished" for name, run in runs if not is_complete(run)]
    if isinstance(old, Survey):
        names = ("device", "max_samples", "oracle", "casts")
        notes += differences(*({name: run.selection[name] for name in names} for _, run in runs))
    if isinstance(old, Sweep | Comparison):
        if unlike := differences(_inputs(old), _inputs(new)):
            raise AccuracyError(
                f"the {kind_of(old)}s cover other inputs ({unlike[0]}), so they have nothing in "
                "common; run both on the same ones"
            )
        if old.name != new.name:
            if not _same_true_values(old, new):
                raise AccuracyError(
                    f"{old.name!r} and {new.name!r} have other true values, so they have nothing "
                    "in common; run one function, with each version as a backend"
                )
            notes.append(f"the function was {old.name!r} and is {new.name!r}")
    return notes


def _inputs(result: Sweep | Comparison) -> dict[str, Any]:
    if isinstance(result, Sweep):
        return {name: getattr(result, name) for name in ("dtype", "arity", "low", "high", "total")}
    return {"inputs": [f"{dtype_name(x.dtype)}{list(x.shape)}" for x in result.inputs]}


def _same_true_values(old: Any, new: Any) -> bool:
    """Going by their sums of squares, which every result keeps."""

    def summaries(result: Any) -> dict[Any, Summary]:
        if isinstance(result, Sweep):
            return {(binade.low, binade.high): binade for binade in result["eager"].binades}
        return {part.path: part.summary for part in result["eager"].parts if part.summary}

    earlier, later = summaries(old), summaries(new)
    both = [(earlier[key], later[key]) for key in earlier.keys() & later.keys()]
    alike = [
        math.isclose(a.signal_db, b.signal_db, abs_tol=_SAME_SIGNAL_DB)
        for a, b in both
        if a.finite == b.finite > 0  # the sum leaves out what either side does not have finite
    ]
    return bool(alike) and all(alike)
