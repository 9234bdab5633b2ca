"""The errors of sums, running sums and matrix products.

A sound kernel adds at the working precision in any usual order. Left to right is the worst of
these, and each of its additions rounds a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from accuracy.budget import drift
from accuracy.budget.noisy import NONE, UNIFORM, Error, Noisy, each, finite
from accuracy.budget.setting import Setting
from accuracy.floats import Format, ulp
from accuracy.floats.numerics import FAST_TENSOR_CORES
from accuracy.floats.tensor_cores import HOPPER

Linear = Callable[[Tensor], Tensor]

#: The partial sums of a product, and of a long sum, are looked at in this many places.
_CHECKPOINTS, _CHECKPOINTS_OF_A_SUM = 4, 32
#: Tensor cores truncate their float32 accumulator. This is the deviation that is granted for each
#: term, in units of ε times the partial sum; ten of them cover a truncation at every addition.
TRUNCATION = 1 / 24
#: A product of float8 numbers has few bits, so many lose nothing. Fitted to the `hopper` backend.
_INEXACT = 0.4


def _scale(x: Tensor, dim: int) -> Tensor:
    """What brings rows near 1, so that their squares stay inside float64."""
    return x.abs().amax(dim, keepdim=True).clamp(min=2.0**-1000)


def _norm(x: Tensor, add: Linear, wide: bool) -> Tensor:
    """The root of the sums of squares. Only float64 programs need them scaled into range."""
    if not wide and add is _total:
        return torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = _scale(finite(x), -1)
    return add((x / scale).square_()).sqrt_() * scale


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _running(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def _gathered(independent: Tensor, error: Error, add: Linear) -> Error:
    """The terms' errors, summed. What they share counts once it stands out from chance."""
    signed = replace(error, deviation=NONE).map(lambda part: finite(add(part)))
    shared, common = signed.shared, signed.common
    if shared is NONE:
        return Error(independent)
    excess = (shared.abs() - 2 * independent).clamp(min=0)
    return Error(independent + excess, shared, common)


def _partial_sums(terms: Tensor) -> Tensor:
    """Those of a long row at a few places, the last among them."""
    count = terms.shape[-1]
    if count < 8 * _CHECKPOINTS_OF_A_SUM:
        return terms.cumsum(-1)
    head, tail = terms.split(
        [count - count % _CHECKPOINTS_OF_A_SUM, count % _CHECKPOINTS_OF_A_SUM], -1
    )
    blocks = head.unflatten(-1, (_CHECKPOINTS_OF_A_SUM, -1)).sum(-1)
    blocks[..., -1] += tail.sum(-1)
    return blocks.cumsum(-1)


def drift_of_shares(x: Tensor, fmt: Format) -> Error:
    """What means along the last dimension lose if each term is divided before it is added."""
    count = x.shape[-1]
    if count & (count - 1) == 0:  # that division is exact, so the sum's own drift covers it
        return Error()
    shares = finite(x) / count
    gap = ulp(_scale(_partial_sums(shares), -1), fmt)
    return Error.systematic(
        drift.of_terms(shares, gap, _total, gap.new_tensor(count)) / drift.KNOWN
    )


def summed(x: Noisy, setting: Setting, *, running: bool = False) -> Noisy:
    """Sums or running sums along the last dimension."""
    add, fmt = _running if running else _total, setting.accumulator
    result, wide = each(add, x), setting.working.bits == 64
    terms = x.value if result.value.sum().isfinite() else finite(x.value)
    partial = terms.cumsum(-1) if running else _partial_sums(terms)
    count = add(terms.sign().abs_())
    total, size = partial if running else partial[..., -1:], _norm(terms, add, wide)
    # In a random order, the squares of n partial sums come to n·(S²/3 + Q/6).
    shuffled = torch.hypot(total / math.sqrt(3), size / math.sqrt(6)) * count.sqrt()
    if partial.shape == terms.shape:
        in_order = _norm(partial * (terms != 0), add, wide)
    else:
        in_order = _norm(partial, add, wide) * (count / partial.shape[-1]).sqrt()
    # Sums of products within one operator may be one long sum.
    growth = math.sqrt(max(x.terms, 1)) if setting.multiplied else 1.0
    deviation = torch.hypot(shuffled.maximum(in_order) * growth, size) * (fmt.epsilon * UNIFORM)
    if setting.stores_totals and not setting.storage.holds(fmt):
        deviation = deviation.hypot(shuffled * (setting.storage.epsilon * UNIFORM))
    peak = _scale(partial, -1)
    lost = drift.of_terms(terms, ulp(peak if running else peak.maximum(size), fmt), add, count)
    if running:  # an early sum lies on a finer grid than the last
        gaps = ulp(partial.abs().cummax(-1).values, fmt)
        on_the_way = finite(add(terms - (terms / gaps).round_() * gaps)).abs_() - 3 * deviation
        lost = lost.minimum(count * gaps / 2).maximum(on_the_way)
    # Each running sum inherits the errors of the one before, so a row counts as one sample.
    rows = math.sqrt(setting.rows(x.value))
    error = Error(deviation, deviation, deviation / rows) if running else Error(deviation)
    error += Error.systematic(lost / drift.KNOWN)
    if x.error:
        whole = x.error.map(lambda part: part.expand(x.value.shape))
        carried = _gathered(_norm(whole.deviation, add, wide), whole, add)
        if running:
            common = carried.common.abs().maximum(finite(carried.deviation) / rows)
            carried = Error(carried.deviation, finite(carried.deviation), common)
        error += carried
    return replace(result, error=error)


def averaged(x: Noisy, setting: Setting) -> Noisy:
    """Means along the last dimension, of finite values."""
    total, count = summed(x, setting), x.value.shape[-1]
    mean = each(lambda t: t / count, total)
    divided = Error.systematic(mean.value * setting.working.epsilon * UNIFORM)
    return mean.plus(
        total.error.times(1 / total.value.new_tensor(count))
        + divided
        + drift_of_shares(x.value, setting.working)
    )


def product(a: Noisy, b: Noisy, setting: Setting) -> Noisy:
    fmt, terms = setting.accumulator, setting.terms
    left, right = (x if x.sum().isfinite() else finite(x) for x in (a.value, b.value))
    count, wide = left.shape[-1], setting.working.bits == 64
    total, typical = _with_partial_sums(left, right)
    value = total if left is a.value and right is b.value else a.value @ b.value
    twin = value if a.twin is a.value and b.twin is b.value else a.twin @ b.twin
    left_squares, right_squares = _Squares(left, -1, wide), _Squares(right, -2, wide)
    size, total = left_squares @ right_squares, finite(value)
    partial = torch.hypot(total * math.sqrt(2), size).div_(math.sqrt(6)).maximum(typical)
    error = Error(torch.hypot(partial * math.sqrt(count), size).mul_(fmt.epsilon * UNIFORM))
    if terms:
        error += Error(size * (terms.epsilon * UNIFORM))
    if setting.has_tensor_cores and setting.coded:
        error += _of_float8_units(left, right, total, size, setting)
    narrow = all(x.grid and x.grid.precision <= 11 for x in (a, b))
    if setting.has_tensor_cores and narrow and fmt.bits == 32:  # it covers any drift too
        error += Error.systematic((partial * (count * fmt.epsilon * TRUNCATION)).copysign_(total))
    else:
        factors = drift.Factor.of(left, fmt), drift.Factor.of(right.mT, fmt)
        error += drift.of_product(*factors, count, partial.maximum(total.abs()), fmt)
    if a.error:
        spread = a.error.map(lambda part: part.expand(left.shape))
        independent = _Squares(spread.deviation, -1, wide) @ right_squares
        error += _gathered(independent, spread, lambda part: part @ right)
    if b.error:
        spread = b.error.map(lambda part: part.expand(right.shape))
        independent = left_squares @ _Squares(spread.deviation, -2, wide)
        error += _gathered(independent, spread, lambda part: left @ part)
    return Noisy(value, twin, error, terms=count)


def _of_float8_units(
    left: Tensor, right: Tensor, total: Tensor, size: Tensor, setting: Setting
) -> Error:
    """Tensor cores cut each float8 product, and the running total, to a few bits below the larger.

    A cut moves a term toward zero by half a gap on average. So it is noise where the terms have
    both signs, and a lean as far as one sign prevails.
    """
    count, fast = left.shape[-1], setting.numerics.accumulator == FAST_TENSOR_CORES
    unit = HOPPER["float8-fast" if fast else "float8"]
    share = min((unit.promotion or count) / count, 1.0)  # of the terms, in one running total
    steady = total.abs() * (share / math.sqrt(3))
    partial = torch.hypot(steady, size * math.sqrt(share / 2))
    of_total = steady.div_(partial).nan_to_num_(0).mul_(count / unit.terms)
    gap = partial.mul_(2.0**-unit.fraction_bits * _INEXACT)
    votes = (left.sign() @ right.sign()).abs_().add_(of_total)
    lean = votes.mul_(gap).div_(2 * drift.KNOWN).copysign_(total)
    return Error(gap * math.sqrt(count / 3)) + Error.systematic(-lean)


class _Squares:
    """One factor of a product of squares. Only float64 programs need it scaled into range."""

    def __init__(self, x: Tensor, dim: int, scaled: bool) -> None:
        self.unbounded = None if x.sum().isfinite() else x.isinf()
        x = x if self.unbounded is None else finite(x)
        self.scale = _scale(x, dim) if scaled else 1.0
        self.squares = (x / self.scale).square_() if scaled else x.square()

    def __matmul__(self, other: _Squares) -> Tensor:
        """The root of the sum of the squared terms."""
        root = (self.squares @ other.squares).sqrt_()
        if isinstance(self.scale, Tensor):
            root = root * self.scale * other.scale
        if self.unbounded is not None:
            root = root.masked_fill(self.unbounded.double() @ other.squares > 0, math.inf)
        if other.unbounded is not None:
            root = root.masked_fill(self.squares @ other.unbounded.double() > 0, math.inf)
        return root.nan_to_num_(math.inf, math.inf)


def _with_partial_sums(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The product, and the typical size of its partial sums. Terms that come sorted by sign climb
    far higher than they would in a random order."""
    count = left.shape[-1]
    if count < 16 * _CHECKPOINTS:
        return left @ right, NONE
    parts = zip(
        left.tensor_split(_CHECKPOINTS, -1), right.tensor_split(_CHECKPOINTS, -2), strict=True
    )
    first, *rest = parts
    partial, norm = first[0] @ first[1], NONE
    for a, b in rest:
        norm = partial.abs() if norm is NONE else norm.hypot_(partial)
        partial += a @ b
    return partial, norm.nan_to_num_(0, 0).div_(math.sqrt(_CHECKPOINTS))
