"""The regularised incomplete gamma functions, P(a, x) and Q(a, x) = 1 − P(a, x)."""

from __future__ import annotations

from math import nan
from typing import Any

import torch
from flint import acb, arb, ctx

from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.numbers import UNKNOWN, Number, working_precision
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.special import CEILING_FOR_SERIES
from accuracy.oracle.rules.table import aten, pointwise
from accuracy.oracle.rules.values import Value

# Past this shape Arb's series can run for hours when x is near a, and cannot be interrupted.
_LARGE = 2000
_CEILING_FOR_INTEGRALS = 1024


def _tail(a: arb, x: arb, side: int) -> arb:
    """The gamma density's integral from x away from its mode: upwards for a `side` of 1."""
    bits, power = ctx.prec, a - 1
    # The logarithm of the density is a difference of terms of this many whole bits.
    with working_precision(bits + int((a + x).log().upper().ceil().unique_fmpz() or 0) * 2):

        def relative_density(s: Any) -> Any:
            u = s / x
            # log(1 + u) − u, in a form that stays narrow on the wide balls that integration tries
            bend = -u * u / 2 * (-u).hypgeom_2f1(1, 2, 3) if abs(u) < 0.05 else u.log1p() - u
            return (power * bend + (power / x - 1) * s).exp()

        scale = (1 / (abs(power / x - 1) + power.sqrt() / x)).mid()
        for doubling in range(64):
            reach = side * scale * 2**doubling
            if not x + reach > 0:
                return UNKNOWN
            if relative_density(reach) < arb((1, -bits)):
                break
        # The density is log-concave, so past `reach` it lies under its tangent exponential.
        rest = relative_density(reach) / abs(power / (x + reach) - 1)

        def integrand(t: acb, analytic: bool) -> acb:
            s = t * reach
            return relative_density(s) if (x + s).real > 0 else acb("nan")

        tolerance = arb((1, -bits))
        part = acb.integral(integrand, 0, 1, tolerance, tolerance, eval_limit=40 * bits).real
        return (part * abs(reach) + arb(0, rest.abs_upper())) * (
            power * x.log() - x - a.lgamma()
        ).exp()


def _regularised(a: arb, x: arb, upper: bool) -> Number:
    if not (a > 0 and x > 0) or ctx.prec > CEILING_FOR_SERIES:
        return UNKNOWN
    if a < _LARGE:
        return (x.gamma_upper if upper else x.gamma_lower)(a, regularized=1)
    if ctx.prec > _CEILING_FOR_INTEGRALS or not a + x < arb((1, 2048)):
        return UNKNOWN
    above = x.mid() >= a.mid()
    tail = _tail(a, x, 1 if above else -1)
    return tail if above == upper else 1 - tail


def _define(op: Any, float64: Any, upper: bool) -> None:
    function = Function(float64.__name__, float64, lambda a, x: _regularised(a, x, upper), cost=30)

    @pointwise(op)
    def regularised(math: Math, a: Value, x: Value) -> Value:
        empty, whole = math.equal(x, 0) | math.isinf(a), math.equal(a, 0) | math.isinf(x)
        inner = math.where(whole, float(not upper), math.apply(function, a, x))
        corner = math.equal(a, x) & empty
        return math.where(
            (a >= 0) & (x >= 0) & ~corner, math.where(empty, float(upper), inner), nan
        )


_define(aten.igamma, torch.igamma, upper=False)
_define(aten.igammac, torch.igammac, upper=True)
