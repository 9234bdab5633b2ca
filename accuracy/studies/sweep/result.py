"""What a sweep returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from accuracy.errors import AccuracyError
from accuracy.floats import Format, format_of
from accuracy.gate import Gated, Outcome, objections_to
from accuracy.metrics import Summary
from accuracy.tables import Shown, Table
from accuracy.verdict.deferred import Deferred
from accuracy.verdict.results import NoSuchBackend
from accuracy.words import Status, Verdict

if TYPE_CHECKING:
    import pandas as pd

Input = float | tuple[float, ...] | None

_COLUMNS = ("count", "max_ulp", "mean_ulp", "bias_ulp", "correctly_rounded", "special_mismatches")


@dataclass(frozen=True, kw_only=True, repr=False)
class Binade(Summary):
    """The errors where the first argument has one sign and one exponent.

    `low` and `high` are the binade's least and greatest values. Zero and the subnormals of each
    sign count as one binade, and so do an infinity and the NaNs beyond it.
    """

    low: float
    high: float
    worst_input: Input = None

    def _shown(self) -> list[tuple[str, object]]:
        return [("low", self.low), ("high", self.high), *super()._shown()]


@dataclass(frozen=True, kw_only=True, repr=False)
class SweepErrors(Summary):
    """One backend's errors over a sweep.

    - `status`: "ran", "skipped" or "error", with the `reason`.
    - `worst_input` has the error `max_ulp`. There the backend gives `worst_output` and the truth
      is `worst_precise`. `worst_finite_input` has the error `max_finite_ulp`.
    - `confirmed`: Arb computed the worst case again and agrees.
    - `close_calls`: inputs whose truth could not be told from a rounding tie or a power of two
      within the sweep's limits. They are scored on the side that Arb found for their
      neighbours, or else as if it lay exactly there.
    - `searched`: the inputs that a sampled sweep tried near its worst ones. They count towards
      the maxima and the worst inputs only.
    - `errors`, `outputs`: the signed ULP error and the result at each of `Sweep.inputs`, when
      those are kept. `worst_index` points into them.
    """

    status: str = "ran"
    reason: str = ""
    worst_input: Input = None
    worst_output: float | complex | None = None
    worst_precise: float | complex | None = None
    worst_finite_input: Input = None
    confirmed: bool = False
    close_calls: int = 0
    searched: int = 0
    binades: Deferred[tuple[Binade, ...]] = Deferred(tuple)  # noqa: RUF009
    errors: Tensor | None = field(default=None, compare=False)
    outputs: Tensor | None = field(default=None, compare=False)

    def details(self) -> dict[str, Any]:
        """The fields by name, without the binades and the tensors."""
        bulky = ("binades", "errors", "outputs")
        return {name: value for name, value in vars(self).items() if name not in bulky}

    def _shown(self) -> list[tuple[str, object]]:
        if self.status != "ran" and not self.count:
            return [("status", self.status), ("reason", self.reason)]
        exact = ("worst_input", "worst_output", "worst_precise")
        rows = [*super()._shown(), *((name, repr(getattr(self, name))) for name in exact)]
        rows.append(("confirmed", self.confirmed))
        return rows + [(n, getattr(self, n)) for n in ("close_calls", "reason") if getattr(self, n)]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep(Gated, Shown):
    """The errors of each backend over the values of a format; `sweep["eager"]` gives one's.

    - `format`: that of the inputs. If torch lacks it, it is `carried` in `dtype`.
    - `total`: the inputs planned. `exhaustive`: they are all there are between `low` and `high`.
    - `partial`: the sweep was interrupted, and its figures cover only the inputs counted.
    - `status`, `reason`: those of the weakest precise value.
    - `inputs`, `precise`: every input, in order, and its true value in float64. They are kept
      for sweeps of up to 65,536 inputs. Two arguments make two columns of `inputs`.
    """

    name: str
    dtype: torch.dtype
    output_dtype: torch.dtype
    device: str
    arity: int
    low: float | None
    high: float | None
    total: int
    exhaustive: bool
    partial: bool
    status: Status
    reason: str
    backends: dict[str, SweepErrors]
    inputs: Tensor | None = None
    precise: Tensor | None = None
    carried: Format | None = None

    @property
    def format(self) -> Format:
        return self.carried or format_of(self.dtype)

    def __getitem__(self, label: str) -> SweepErrors:
        if label not in self.backends:
            raise NoSuchBackend(f"this sweep has no backend {label!r}; it has {', '.join(self)}")
        return self.backends[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.backends)

    def __len__(self) -> int:
        return len(self.backends)

    def objections(self, max_ulp: float | None = None) -> list[str]:
        """What was not measured, and the errors beyond `max_ulp`.

        The default limit is 1 ULP, 4 in float32 and float64, and 0 for integers.
        """
        limit = self._limit(max_ulp)
        unfinished = ["the sweep was interrupted"] if self.partial else []
        return unfinished + objections_to(self._outcome(label, limit) for label in self)

    def verdict(self, max_ulp: float | None = None) -> str:
        """Whether it passes, and on which inputs, in a sentence."""
        if objections := self.objections(max_ulp):
            return f"not ok on {self._extent()}: {'; '.join(objections)}"
        return f"ok: within {self._limit(max_ulp):g} ULP on {self._extent()}"

    def _limit(self, max_ulp: float | None) -> float:
        if max_ulp is not None:
            return max_ulp
        dtype = self.output_dtype
        inexact = dtype.is_floating_point or dtype.is_complex
        return (4 if format_of(dtype).bits >= 32 else 1) if inexact else 0

    def _outcome(self, label: str, limit: float) -> Outcome:
        errors = self[label]
        if errors.status != "ran":
            return Outcome(label, errors.status, errors.reason)
        if errors.count and not errors.max_ulp <= limit:
            size = f"{errors.max_ulp:.4g} ULP at {errors.worst_input}, and the limit is {limit:g}"
            return Outcome(label, Verdict.INACCURATE, f"its error is {size}")
        if errors.unknown:
            return Outcome(
                label, Verdict.UNDECIDED, f"{errors.unknown:,} inputs have no true value"
            )
        return Outcome(label, Verdict.WITHIN_BUDGET, count=errors.count)

    def to_frame(self, *, by: str = "backend") -> pd.DataFrame:
        """A row for each backend; or, for each backend, one `by="binade"` or `by="input"`."""
        import pandas as pd

        if by == "backend":
            return pd.DataFrame([self._row(label) for label in self])
        if by == "binade":
            return pd.DataFrame(
                {"backend": label, "low": b.low, "high": b.high, "worst_input": b.worst_input}
                | b.figures()
                for label, errors in self.backends.items()
                for b in errors.binades
            )
        if by != "input":
            raise AccuracyError(f'by must be "backend", "binade" or "input", not {by!r}')
        if self.inputs is None or self.precise is None:
            raise AccuracyError(
                'this sweep did not keep each input: use by="binade", or sweep 65,536 or fewer'
            )
        arguments = self.inputs.double().reshape(-1, self.arity).T.numpy()
        columns = dict(zip(("input", "other"), arguments, strict=False))
        columns["precise"] = self.precise.numpy()
        frames = [
            pd.DataFrame({"backend": label, **columns, "signed_ulp": errors.errors.numpy()})
            for label, errors in self.backends.items()
            if errors.errors is not None
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def _row(self, label: str) -> dict[str, Any]:
        errors = self[label]
        return {"backend": label, "status": errors.status, **errors.details()} | {
            "partial": self.partial
        }

    def _extent(self) -> str:
        what = "inputs" if self.arity == 1 else "pairs"
        extent = f"all {self.total:,} {what}" if self.exhaustive else f"{self.total:,} samples"
        ends = [("from", self.low), ("to", self.high)]
        extent += "".join(f" {word} {end:g}" for word, end in ends if end is not None)
        return extent if self.exhaustive else f"{extent} (sampled: other {what} may be worse)"

    def _caption(self) -> str:
        extent = self._extent()
        if self.partial:
            done = max(errors.count + errors.unknown for errors in self.backends.values())
            extent = f"PARTIAL, interrupted after {done:,} of {extent}"
        return f"{self.name} in {self.format.name} on {self.device}: {extent}"

    def _table(self) -> tuple[list[str], list[list[object]]]:
        columns = list(_COLUMNS)
        for column, cause in (("max_finite_ulp", "special_mismatches"), ("unknown", "unknown")):
            if any(getattr(errors, cause) for errors in self.backends.values()):
                columns.append(column)
        rows: list[list[object]] = [
            [label, *(_cell(errors, name) for name in columns), repr(errors.worst_input)]
            for label, errors in self.backends.items()
            if errors.count or errors.unknown
        ]
        return ["backend", *columns, "worst_input"], rows

    def _notes(self) -> list[str]:
        notes = [
            f"{label}: {e.status}: {e.reason}" for label, e in self.backends.items() if e.reason
        ]
        if self.status != Status.BOUNDED:
            notes.append(": ".join(filter(None, (f"true values are {self.status}", self.reason))))
        return notes

    def _blocks(self) -> Iterable[str | Table]:
        return Table(*self._table(), self._caption()), *self._notes()


def _cell(errors: SweepErrors, name: str) -> object:
    value = getattr(errors, name)
    if name == "correctly_rounded" and 0.9999 < value < 1:
        return ">0.9999"  # four digits would show a share that falls short as 1
    return value
