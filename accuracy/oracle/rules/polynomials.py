"""The orthogonal polynomials of `torch.special`. A negative degree gives 0."""

from __future__ import annotations

from collections.abc import Callable
from math import nan

import torch
from flint import arb

from accuracy.oracle.enclosures.arithmetic import Function
from accuracy.oracle.enclosures.numbers import UNKNOWN
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.table import aten, pointwise
from accuracy.oracle.rules.values import Value

_HIGHEST_DEGREE = 10**5

_POLYNOMIALS: dict[str, Callable[[arb, int], arb]] = {
    "chebyshev_polynomial_t": arb.chebyshev_t,
    "chebyshev_polynomial_u": arb.chebyshev_u,
    "chebyshev_polynomial_v": lambda x, n: x.chebyshev_u(n) - x.chebyshev_u(n - 1),
    "chebyshev_polynomial_w": lambda x, n: x.chebyshev_u(n) + x.chebyshev_u(n - 1),
    "hermite_polynomial_h": arb.hermite_h,
    "hermite_polynomial_he": lambda x, n: (x / arb(2).sqrt()).hermite_h(n) / arb(2).sqrt() ** n,
    "laguerre_polynomial_l": arb.laguerre_l,
    "legendre_polynomial_p": arb.legendre_p,
}


def _register(name: str, shifted: bool) -> None:
    def on_balls(x: arb, n: arb) -> arb:
        if not (n.is_integer() and 0 < n <= _HIGHEST_DEGREE):
            return UNKNOWN
        return _POLYNOMIALS[name](x, int(float(n)))

    function = Function(name, getattr(torch.special, name), on_balls, cost=10)

    @pointwise(getattr(aten, f"special_{'shifted_' * shifted}{name}"))
    def polynomial(math: Math, x: Value, n: Value) -> Value:
        x, n = 2 * x - 1 if shifted else x, math.trunc(n)
        leading = (-x if name.startswith("laguerre") else x) ** n
        result = math.where(math.isinf(x), leading, math.apply(function, x, n))
        result = math.where(n > 0, result, math.equal(n, 0))
        too_high = (n > _HIGHEST_DEGREE) & math.isfinite(n)
        reason = f"{name} has no rule past degree {_HIGHEST_DEGREE:,}"
        result = math.forget(result, too_high.tensor, reason)
        return math.where(math.isfinite(n), result, nan)


for _name in _POLYNOMIALS:
    _register(_name, shifted=False)
    if _name.startswith("chebyshev"):
        _register(_name, shifted=True)
