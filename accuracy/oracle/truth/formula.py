"""A user's own mpmath formula as the oracle."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mpmath
import torch
from flint import arb
from torch import Tensor

from accuracy import internals
from accuracy.errors import AccuracyError, describe
from accuracy.oracle.enclosures import numbers
from accuracy.oracle.enclosures.interval import Interval
from accuracy.oracle.enclosures.scalars import MPMATH_FAILURES, from_mpf
from accuracy.oracle.limits import FIRST_PRECISION, current_limits
from accuracy.oracle.program import tensors_of
from accuracy.oracle.recording.result import Recording
from accuracy.oracle.truth.draft import Draft
from accuracy.oracle.truth.result import Judge, Precise

# Two runs that both cancel to zero agree and prove nothing, so a zero is believed only from this
# precision on, where whatever it hides is below every float.
_PRECISION_FOR_ZERO = 2048
# Formulas cancel near zero and infinity: x − sin x loses twice the exponent of x.
_BITS_PER_BINADE = 4


def by_formula(
    program: Recording, formula: Callable[..., Any], inputs: Sequence[Tensor] | None
) -> list[Precise]:
    tensors = tensors_of(program.arguments(inputs))
    try:
        columns = torch.broadcast_tensors(*tensors)
    except RuntimeError:
        columns = []
    shapes = {ref.shape for ref in program.outputs}
    if (
        not columns
        or (inputs is None and shapes != {columns[0].shape})
        or any(ref.is_discrete for ref in program.outputs)
    ):
        raise AccuracyError(
            "an mpmath formula gives one float for each element of the inputs, but fn is not "
            'elementwise; use oracle="auto" or oracle="mpmath"'
        )
    results = []
    for index, ref in enumerate(program.outputs):
        if index >= len(program.outputs) - len(program.written):
            index = program.outputs.index(ref)  # a write that is also returned has one number
        source = _Formula(program, formula, [x.detach().flatten().tolist() for x in columns], index)
        draft, places = (
            Draft(ref, columns[0].shape, torch.device("cpu")),
            torch.arange(columns[0].numel()),
        )
        for number, part in enumerate(draft.parts):
            part.accept(places, source.refine(number, places, part.judge))
        draft.estimated = (
            "mpmath gives no error bound; the radius is the change between two precisions"
        )
        draft.reason = next(
            iter(source.failures), "the formula's value keeps changing with the precision"
        )
        results.append(draft.finish(source, columns[0].device))
    return results


@dataclass(frozen=True, eq=False)
class _Formula:
    program: Recording
    formula: Callable[..., Any]
    columns: list[list[Any]]
    index: int
    failures: list[str] = field(default_factory=list)

    def enclose(self, part: int, places: Tensor) -> Interval:
        return Interval.unknown((len(places),), places.device)

    def accepts(self, actual: Tensor) -> None:
        return None

    def refine(self, part: int, places: Tensor, judge: Judge) -> list[Any]:
        return [self._settle(part, place, judge) for place in places.tolist()]

    def _settle(self, part: int, place: int, judge: Judge) -> Any:
        row = [column[place] for column in self.columns]
        binades = max(abs(math.frexp(abs(x))[1]) for x in row)
        bits, cap = FIRST_PRECISION + _BITS_PER_BINADE * binades, current_limits().precision
        before = None
        while bits <= cap:
            try:
                now = self._call(row, part, bits)
            except MPMATH_FAILURES as error:
                if bits >= _PRECISION_FOR_ZERO:  # before that, a divisor may have cancelled
                    self.failures.append(f"the formula raised {describe(error)} at {row}")
                    return None
                now = None
            if now is not None and before is not None:
                with numbers.working_precision(bits):
                    number = _agreed(before, now, bits)
                    if number is not None and (answer := judge(place, number)) is not None:
                        return answer
            before, bits = now, 2 * bits
        return None

    def _call(self, row: list[Any], part: int, bits: int) -> mpmath.mpf:
        with numbers.mpmath_precision(bits):
            arguments = self.program.arguments([mpmath.mpmathify(x) for x in row])
            args, kwargs = internals.tree_map_only(float, mpmath.mpf, arguments)
            try:
                results = internals.tree_leaves(self.formula(*args, **kwargs))
                result = mpmath.mpmathify(results[self.index])
            except MPMATH_FAILURES:
                raise
            except Exception as error:
                raise AccuracyError(
                    f"the oracle raised {describe(error)}; it must take fn's arguments as mpmath "
                    "numbers and return a number for each output"
                ) from error
            if isinstance(results[self.index], float) and not _is_plain(results[self.index], row):
                raise AccuracyError(
                    "the oracle returned a Python float, which has only 53 bits; use mpmath"
                )
            if self.program.outputs[self.index].dtype.is_complex:
                return result.imag if part else result.real
            return mpmath.nan if result.imag else result.real


def _is_plain(value: float, row: list[Any]) -> bool:
    """Whether a float is a constant such as 0.5, and not the result of `math.exp`, say."""
    return not math.isfinite(value) or value in row or (value * 2**20).is_integer()


def _agreed(before: mpmath.mpf, now: mpmath.mpf, bits: int) -> numbers.Number | None:
    if not (now and mpmath.isfinite(now) and mpmath.isfinite(before)):
        same = now == before or (mpmath.isnan(now) and mpmath.isnan(before))
        return float(now) if same and bits >= _PRECISION_FOR_ZERO else None
    value = from_mpf(now)
    change = (value - from_mpf(before)).abs_upper()
    if change.is_zero() and bits >= _PRECISION_FOR_ZERO:
        return value
    return arb(value, (change + abs(value) * arb((1, -bits))).abs_upper())
