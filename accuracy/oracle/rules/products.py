"""Products of vectors and matrices. `matmul`, `linear` and `einsum` arrive as these."""

from __future__ import annotations

from typing import Any

from accuracy.oracle.rules.activations import gelu
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.algebraic import scaled
from accuracy.oracle.rules.axes import labelled
from accuracy.oracle.rules.table import aten, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Operand, Value


def _product(*ops: Any, axes: str, traits: Trait = Trait.NONE) -> Any:
    return rule(*ops, traits=Trait.PRODUCT | traits, axes=labelled(axes))


_UPDATE = "self: ... m n, mat1: m _, mat2: _ n, batch1: ... m _, batch2: ... _ n -> ... m n"


@_product(aten.mm, aten.bmm, axes="self: ... m _, mat2: ... _ n -> ... m n")
def matmul(math: Math, a: Value, b: Value) -> Value:
    return a @ b


@_product(aten.mv, axes="self: m _, vec: _ -> m")
def mv(math: Math, a: Value, x: Value) -> Value:
    return (a @ x.unsqueeze(-1)).squeeze(-1)


@rule(aten.dot, traits=Trait.REDUCTION)
def dot(math: Math, a: Value, b: Value) -> Value:
    return math.sum(a * b)


@rule(aten.vdot, traits=Trait.REDUCTION)
def vdot(math: Math, a: Value, b: Value) -> Value:
    return math.sum(a.conj() * b)


def _update(math: Math, x: Value, product: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    """beta·x + alpha·product. As in BLAS, a beta of zero ignores `x`, NaNs and all."""
    product = scaled(math, math.stored(product), alpha)
    if isinstance(beta, int | float | complex) and beta == 0:
        return product
    term = scaled(math, x, beta)
    return product + (term if term is x else math.stored(term))


@_product(aten.addmm, aten.baddbmm, axes=_UPDATE, traits=Trait.UPDATES)
def addmm(math: Math, x: Value, a: Value, b: Value, **factors: Any) -> Value:
    return _update(math, x, a @ b, **factors)


@_product(aten._addmm_activation, axes=_UPDATE)
def addmm_activation(
    math: Math, x: Value, a: Value, b: Value, use_gelu: bool, **factors: Any
) -> Value:
    result = math.stored(addmm(math, x, a, b, **factors))
    form = "tanh" if math.step.outputs[0].device.type == "cuda" else "none"
    return gelu(math, result, form) if use_gelu else math.maximum(result, 0.0)


@_product(aten.addbmm, axes="self: m n, batch1: m _, batch2: _ n -> m n", traits=Trait.UPDATES)
def addbmm(math: Math, x: Value, a: Value, b: Value, **factors: Any) -> Value:
    return _update(math, x, math.sum(math.stored(a @ b), 0), **factors)


@_product(aten.addmv, axes="self: m, mat: m _, vec: _ -> m", traits=Trait.UPDATES)
def addmv(math: Math, x: Value, a: Value, vector: Value, **factors: Any) -> Value:
    return _update(math, x, mv(math, a, vector), **factors)


@rule(aten.addr, axes=labelled("self: m n, vec1: m, vec2: n -> m n"))
def addr(math: Math, x: Value, a: Value, b: Value, **factors: Any) -> Value:
    return _update(math, x, a.unsqueeze(-1) * b, **factors)


@rule(aten.linalg_cross)
def cross(math: Math, a: Value, b: Value, dim: int) -> Value:
    def turned(x: Value, steps: int) -> Value:
        return x.move(lambda t: t.roll(-steps, dim))

    return math.stored(turned(a, 1) * turned(b, 2)) - math.stored(turned(a, 2) * turned(b, 1))


@rule(aten._trilinear)
def trilinear(math: Math, a: Value, b: Value, c: Value, *dims: Any) -> Value:
    """Three tensors, given new dimensions, multiplied and summed: `bilinear` and its gradients."""
    *expansions, summed, _ = dims
    factors = []
    for x, new in zip((a, b, c), expansions, strict=True):
        for dim in sorted(new):
            x = x.unsqueeze(dim)
        factors.append(x)
    early = [dim for dim in summed if dim in expansions[2]]
    first = factors[0] * factors[1]
    first = math.sum(first, early, True) if early else first
    return math.sum(math.stored(first) * factors[2], summed)
