"""Whether the figures of two results can be set against each other."""

from __future__ import annotations

import math
from typing import Any

from accuracy.errors import AccuracyError
from accuracy.floats import dtype_name
from accuracy.studies.environment import differences
from accuracy.studies.outputs import signal_of
from accuracy.studies.store import kind_of
from accuracy.studies.stress.result import Stress
from accuracy.studies.survey.cases import fingerprint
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
        return notes
    if not isinstance(old, Stress) and (unlike := differences(_inputs(old), _inputs(new))):
        raise AccuracyError(
            f"the {kind_of(old)}s cover other inputs ({unlike[0]}), so they have nothing in "
            "common; run both on the same ones"
        )
    agree = _agreement(old, new)
    if old.name and new.name and old.name != new.name:
        notes.append(f"the function was {old.name!r} and is {new.name!r}")
        differ = not (agree and all(agree))
    else:  # which proves little, since every lambda has one name
        differ = bool(agree) and not any(agree) and _same_inputs(old, new)
    if differ:
        raise AccuracyError(
            f"the earlier {old.name!r} and the later {new.name!r} have other true values, so "
            "they have nothing in common; run one function, with each version as a backend"
        )
    return notes


def _inputs(result: Sweep | Comparison) -> dict[str, Any]:
    if isinstance(result, Sweep):
        names = "dtype", "carried", "arity", "low", "high", "total"
        return {name: getattr(result, name) for name in names}
    return {"inputs": [f"{dtype_name(x.dtype)}{list(x.shape)}" for x in result.inputs]}


def _same_inputs(old: Any, new: Any) -> bool:
    """As far as the results show. A stress run keeps none, and a sample depends on its seed."""
    if isinstance(old, Comparison):
        return bool(old.inputs) and fingerprint(old.inputs) == fingerprint(new.inputs)
    return isinstance(old, Sweep) and all(r.exhaustive and not r.partial for r in (old, new))


def _agreement(old: Any, new: Any) -> list[bool]:
    """Whether the true values agree, in each part of which both results keep their size."""
    earlier, later = _signals(old), _signals(new)
    both = ((earlier[key], later[key]) for key in earlier.keys() & later.keys())
    return [
        was[0] == now[0] and math.isclose(was[1], now[1], abs_tol=_SAME_SIGNAL_DB)
        for was, now in both
        if was and now and (was[0] or now[0])
    ]


def _signals(result: Any) -> dict[Any, tuple[int, float] | None]:
    if isinstance(result, Stress):
        return {row.case: row.signal for row in result if row.backend == "eager"}
    if isinstance(result, Sweep):
        return {(b.low, b.high): signal_of(b) for b in result["eager"].binades}
    return {part.path: signal_of(part.summary) for part in result["eager"].parts}
