"""What `compare` returns: a Comparison, with a Measurement for each backend."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from accuracy.errors import AccuracyError
from accuracy.floats.numerics import STANDARD, Numerics
from accuracy.gate import Gated, Outcome, objections_to
from accuracy.internals import tree_leaves
from accuracy.metrics.logits import kl_divergence, top_agreement
from accuracy.oracle.recording.arguments import held_tensors
from accuracy.oracle.truth.result import Precise
from accuracy.tables import Shown, Table, printable
from accuracy.verdict.deferred import Deferred
from accuracy.words import OK, Verdict

if TYPE_CHECKING:
    import pandas as pd

    from accuracy.metrics.summary import Summary

_FIGURES = (
    "count",
    "max_ulp",
    "mean_ulp",
    "bias_ulp",
    "correctly_rounded",
    "max_abs",
    "max_rel",
    "rmse",
    "snr_db",
    "distance",
    "special_mismatches",
    "wrong_sign_zeros",
    "unknown",
)
_SHOWN = ("verdict", "cause", "max_ulp", "mean_ulp", "max_abs", "distance", "versus_eager")


class NoSuchBackend(AccuracyError, KeyError):
    __str__ = AccuracyError.__str__  # KeyError would put the message in quotes


@dataclass(frozen=True)
class Cause:
    """A named reason for an error, and the evidence for it in a sentence."""

    #: A member of `accuracy.CauseName`.
    name: str
    evidence: str

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.evidence}")


def _figure(name: str) -> Any:
    return property(lambda self: None if self.summary is None else getattr(self.summary, name))


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Shown):
    """One backend's errors, verdict and causes, over all its outputs or for one of them.

    The fields of `summary` can be read directly. They are None when there was nothing to
    measure: the backend did not run, or its output has another shape.
    """

    backend: str
    verdict: Verdict
    reason: str = ""
    summary: Summary | None = None
    output: Any = None
    #: A Measurement for each returned tensor, in fn's structure; a lone tensor has index 0.
    outputs: Any = ()
    #: Where this tensor lies in fn's result, such as "[1]" or "['loss']"; empty for the whole.
    path: str = ""
    #: The share of elements whose budget exceeds their value.
    unconstrained: float = 0.0
    #: Why it fails, best first. They are sought when this is first read.
    causes: Deferred[tuple[Cause, ...]] = Deferred(tuple)  # noqa: RUF009
    #: Whether it is "closer" to the truth than eager, "farther" or the "same".
    versus_eager: Deferred[str | None] = Deferred(lambda: None)  # noqa: RUF009
    #: Whether each other project's test would pass it, by the rule's name.
    rules: Deferred[dict[str, bool]] = Deferred(dict)  # noqa: RUF009
    #: What it was judged under.
    numerics: Numerics = STANDARD
    #: If it is not ok, the least numerics under which it would be, if a usual one does that.
    needs: Deferred[Numerics | None] = Deferred(lambda: None)  # noqa: RUF009
    #: What `output` was measured against, in the same structure.
    precise: Any = None
    #: A row for each module call, if it was judged module by module. It is not stored.
    modules: Any = field(default=(), metadata={"stored": False})
    #: For one output, a mask of the elements that fail one by one, if any do. It is not stored.
    failing: Any = field(default=None, metadata={"stored": False})

    count = _figure("count")
    max_ulp = _figure("max_ulp")
    mean_ulp = _figure("mean_ulp")
    bias_ulp = _figure("bias_ulp")
    correctly_rounded = _figure("correctly_rounded")
    max_abs = _figure("max_abs")
    max_rel = _figure("max_rel")
    rmse = _figure("rmse")
    snr_db = _figure("snr_db")
    distance = _figure("distance")
    special_mismatches = _figure("special_mismatches")
    wrong_sign_zeros = _figure("wrong_sign_zeros")
    unknown = _figure("unknown")
    worst_index = _figure("worst_index")
    histogram = _figure("histogram")

    @property
    def ok(self) -> bool:
        """Whether the verdict is `accurate` or `within_budget`."""
        return self.verdict in OK

    @property
    def ran(self) -> bool:
        return self.verdict not in (Verdict.SKIPPED, Verdict.ERROR)

    @property
    def parts(self) -> tuple[Measurement, ...]:
        """`outputs` as a flat sequence."""
        return tuple(part for part in tree_leaves(self.outputs) if isinstance(part, Measurement))

    def to_dict(self) -> dict[str, Any]:
        """The verdict, the first cause, the figures and the pass rules as one row."""
        first = self.causes[0] if self.causes else None
        return {
            "backend": self.backend,
            "verdict": str(self.verdict),
            "ok": self.ok,
            "cause": str(first.name) if first else None,
            **{name: getattr(self, name) for name in _FIGURES},
            "unconstrained": self.unconstrained,
            "versus_eager": self.versus_eager,
            **{f"rule_{name}": passed for name, passed in self.rules.items()},
            "numerics": self.numerics.text(),
            "needs": self.needs.text() if self.needs else None,
            "reason": self.reason,
            "evidence": first.evidence if first else None,
        }

    def to_frame(self) -> pd.DataFrame:
        """A row for each returned tensor."""
        import pandas as pd

        parts = self.parts or (self,)
        return pd.DataFrame([{"output": part.path, **part.to_dict()} for part in parts])

    def _cells(self) -> list[object]:
        cause = self.causes[0].name if self.causes else None
        return [self.backend, *(cause if key == "cause" else getattr(self, key) for key in _SHOWN)]

    def _notes(self) -> list[str]:
        notes = [self.reason] if self.reason and self.verdict != Verdict.ACCURATE else []
        if self.unconstrained:
            share = f"{100 * self.unconstrained:.3g}%"
            notes.append(f"{share} of the elements are unconstrained: the budget exceeds them")
        logits = (part._as_logits() for part in self.parts or (self,))
        return [*notes, *map(str, self.causes), *filter(None, [self.remedy, *logits])]

    def _as_logits(self) -> str:
        """For an output that is named so, what its error does to the model's predictions."""
        named = self.path.rstrip("']").endswith("logits")
        if not (named and self.count and self.precise is not None and self.output is not None):
            return ""
        if not self.output.is_floating_point() or self.output.shape[-1:].numel() < 2:
            return ""
        divergence, top = (f(self.output, self.precise) for f in (kl_divergence, top_agreement))
        return (
            f"output {self.path} has a KL divergence of {divergence:.3g}, and its top choice is "
            f"the true one in {top:.1%} of the rows"
        )

    @property
    def remedy(self) -> str:
        """What `needs` means, in words."""
        return f"it is sound with {self.needs.spelling()}" if self.needs else ""

    def _blocks(self) -> Iterable[str | Table]:
        return _blocks_of([self], self.path)

    def __getstate__(self) -> dict[str, Any]:
        # Reading each field resolves the deferred ones, whose functions cannot be pickled.
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Gated, Shown):
    """Every backend measured against the precise result. Index it by a backend's label."""

    measurements: Mapping[str, Measurement]
    #: A Precise for each returned tensor, in fn's structure.
    precise: Any = None
    #: The function's name, for titles.
    name: str = ""
    #: Copies of the input tensors, flat.
    inputs: tuple[Any, ...] = ()
    #: The backends that nobody asked for. A file that does not say gets the default one.
    optional: tuple[str, ...] = field(default=(), metadata={"unstated": ("refs",)})
    #: The runs, for the explorer to look at element by element.
    _trial: Any = field(default=None, kw_only=True, metadata={"stored": False})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trial": None}

    def __getitem__(self, label: str) -> Measurement:
        if label not in self.measurements:
            known = ", ".join(self.measurements)
            raise NoSuchBackend(f"this comparison has no backend {label!r}; it has {known}")
        return self.measurements[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.measurements)

    def __len__(self) -> int:
        return len(self.measurements)

    def keys(self) -> KeysView[str]:
        return self.measurements.keys()

    def values(self) -> ValuesView[Measurement]:
        return self.measurements.values()

    def items(self) -> ItemsView[str, Measurement]:
        return self.measurements.items()

    def objections(self) -> list[str]:
        """The backends that are not ok, and those that were asked for but not judged."""
        outcomes = (Outcome(label, m.verdict, m.reason, m.count) for label, m in self.items())
        return objections_to(outcomes, self.optional)

    @property
    def torch_distance(self) -> float | None:
        """Eager's summed absolute error."""
        return self["eager"].distance

    @property
    def ref_distance(self) -> float | None:
        """The summed absolute error of `refs` if it ran, else of the first other that ran."""
        ran = [label for label, m in self.items() if m.ran and label != "eager"]
        return self["refs" if "refs" in ran else ran[0]].distance if ran else None

    def to_frame(self) -> pd.DataFrame:
        """A row for each backend."""
        import pandas as pd

        return pd.DataFrame([m.to_dict() for m in self.values()])

    def _title(self) -> str:
        leaves = tree_leaves(self.precise)
        statuses = sorted({leaf.status for leaf in leaves if hasattr(leaf, "status")})
        oracle = f" against the precise result ({', '.join(statuses)})" if statuses else ""
        return f"{self.name or 'Comparison'}{oracle}"

    def _blocks(self) -> Iterable[str | Table]:
        return _blocks_of(list(self.values()), self._title())


def _blocks_of(measurements: list[Measurement], title: str) -> Iterable[str | Table]:
    yield Table(("backend", *_SHOWN), [m._cells() for m in measurements], title)
    yield from (f"{m.backend}: {note}" for m in measurements for note in m._notes())
    for leaf in tree_leaves(measurements[0].precise if measurements else ()):
        if not isinstance(leaf, Precise) and held_tensors([leaf], {}):
            yield f"the tensors in the {type(leaf).__name__} that fn returns are not judged"
