"""Functions of whole matrices, handed to the arithmetic as functions of one row each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import nan, prod
from typing import Any

import torch
from flint import acb, acb_mat, arb_mat
from torch import Tensor

from accuracy.oracle.enclosures.arithmetic import RowFunction
from accuracy.oracle.enclosures.interval import EPSILON, TINY, Interval, above, below, or_unknown
from accuracy.oracle.rules.ranking import certain
from accuracy.oracle.rules.values import Complex, Value

_NOT_FINITE = "is not defined for an input that holds a NaN or an infinity"


@dataclass(frozen=True, eq=False)
class MatrixFunction:
    """A function of one real or complex matrix. A problem with several packs them side by side."""

    name: str
    #: On a batch of finite matrices.
    float64: Callable[[Tensor], Tensor]
    #: From an `arb_mat` or `acb_mat` to the result's entries.
    arb: Callable[[Any], Sequence[Any]]
    #: The result's shape for a matrix of m rows and n columns.
    shape: Callable[[int, int], tuple[int, ...]]
    #: The time of `arb` for a real matrix of m rows and n columns, in multiplications.
    cost: Callable[[int, int], float]
    #: A proof in float64, from a batch of midpoints and radii to those of the results. A radius
    #: bounds a complex error's modulus, and is inf or NaN where the proof fails.
    enclose: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    real_result: bool = False
    #: `RowFunction.roughness` for a matrix whose shorter side is n, from LAPACK's measured errors.
    roughness: Callable[[int], float] = lambda n: 1.0

    def __call__(self, a: Value) -> Value:
        math, (*batch, height, width) = a.math, a.shape
        shape, is_complex = (*batch, *self.shape(height, width)), isinstance(a, Complex)
        if a.shape.numel() == 0 or prod(shape) == 0:
            return math.full(shape, 0.0)
        rows = (math.stack([a.real, a.imag], -1) if is_complex else a).reshape(prod(batch), -1)
        result = math.rows(_as_rows(self, height, width, is_complex), rows)
        undefined = certain(~math.isfinite(rows)).any(-1, keepdim=True)
        if undefined.any():
            result = math.forget(result, undefined, f"{self.name} {_NOT_FINITE}")
        if is_complex and not self.real_result:
            return Complex(result[:, 0::2].reshape(*shape), result[:, 1::2].reshape(*shape))
        return result.reshape(*shape)


@functools.lru_cache(maxsize=256)
def _as_rows(function: MatrixFunction, height: int, width: int, is_complex: bool) -> RowFunction:
    parts = 2 if is_complex and not function.real_result else 1
    count = prod(function.shape(height, width)) * parts

    def unpack(rows: Tensor) -> Tensor:
        if is_complex:
            rows = torch.complex(rows[..., 0::2], rows[..., 1::2])
        return rows.reshape(-1, height, width)

    def pack(result: Tensor, rows: Tensor) -> Tensor:
        if parts == 2:
            result = torch.view_as_real(result.to(torch.complex128).resolve_conj())
        return result.reshape(*rows.shape[:-1], count)

    def float64(rows: Tensor) -> Tensor:
        finite = rows.isfinite().all(-1, keepdim=True)
        return pack(function.float64(unpack(rows.where(finite, 0))), rows).where(finite, nan)

    def on_balls(row: list[Any]) -> Sequence[Any]:
        if not is_complex:
            return function.arb(arb_mat(height, width, row))
        entries = function.arb(acb_mat(height, width, list(map(acb, row[0::2], row[1::2]))))
        return [part for x in entries for part in (x.real, x.imag)] if parts == 2 else entries

    def enclose(x: Interval) -> Interval:
        assert function.enclose is not None
        middle, radius = x.ball()
        finite = radius.isfinite().all(-1, keepdim=True)
        if not finite.any():
            return Interval.unknown((*middle.shape[:-1], count), middle.device)
        radii = unpack(radius.where(finite, 0))
        radii = (radii.real + radii.imag) * (1 + EPSILON) if is_complex else radii
        value, error = function.enclose(unpack(middle.where(finite, 0)), radii)
        error = error.expand(value.shape) + TINY
        value, error = (
            pack(value, middle),
            pack(torch.complex(error, error) if parts == 2 else error, middle),
        )
        low, high = below(value - error), above(value + error)
        lost = ~(finite & (high - low).isfinite())
        return or_unknown(low, high, lost) if lost.any() else Interval(low, high, tame=True)

    cost = function.cost(height, width) * (4 if is_complex else 1)
    return RowFunction(
        function.name,
        float64,
        on_balls,
        lambda _: count,
        lambda n: n + count + cost,
        enclose=function.enclose and enclose,
        roughness=function.roughness(min(height, width)),
    )
