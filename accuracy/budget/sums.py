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

from accuracy.budget.noisy import NONE, UNIFORM, Error, Noisy, each, finite
from accuracy.floats import Format, ulp

Linear = Callable[[Tensor], Tensor]

#: A product's partial sums are looked at in this many places.
_CHECKPOINTS = 4
#: The drift of a product is measured on this many of its elements.
_SAMPLES = 32
#: Tensor cores truncate their float32 accumulator. This is the deviation that is granted for each
#: term, in units of ε times the partial sum; ten of them cover a truncation at every addition.
_TRUNCATION = 1 / 24
#: A drift is computed, not guessed, so it counts as this many deviations.
_KNOWN = 3


def _scale(x: Tensor, dim: int) -> Tensor:
    """What brings rows near 1, so that their squares stay inside float64."""
    return x.abs().amax(dim, keepdim=True).clamp(min=2.0**-1000)


def _norm(x: Tensor, add: Linear) -> Tensor:
    """The root of the sums of squares."""
    scale = _scale(finite(x), -1)
    return add((x / scale).square_()).sqrt_() * scale


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _running(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def _gathered(independent: Tensor, error: Error, add: Linear) -> Error:
    """The terms' errors, summed. What they share counts once it stands out from chance."""
    shared, common = (x if x is NONE else finite(add(x)) for x in (error.shared, error.common))
    if shared is NONE:
        return Error(independent)
    excess = (shared.abs() - 2 * independent).clamp(min=0)
    return Error(independent + excess, shared, common)


def _drift(terms: Tensor, gap: Tensor, add: Linear, count: Tensor | int) -> Tensor:
    """What the terms lose, beyond chance, by being rounded to the grid of the running sum.

    Equal terms all round the same way, and terms under half the gap vanish. Several such values
    may cancel on one grid and not on the next, so the finer grids of shorter sums are tried too.
    The result is in units of `gap`.
    """
    chance, largest = 3 * UNIFORM * count**0.5, NONE
    for fineness in (1, 2, 4):
        steps = terms / gap * fineness
        loss = add(steps.round().sub_(steps)).abs_()
        largest = largest.maximum(finite(loss - chance) / fineness)
    return largest


def drift_of_shares(x: Tensor, fmt: Format) -> Error:
    """What means along the last dimension lose if each term is divided before it is added."""
    shares = finite(x) / x.shape[-1]
    gap = ulp(_scale(shares.cumsum(-1), -1), fmt)
    return Error.systematic(_drift(shares, gap, _total, x.shape[-1]) * gap / _KNOWN)


def summed(x: Noisy, fmt: Format, *, running: bool) -> Noisy:
    """Sums or running sums along the last dimension."""
    add = _running if running else _total
    result, terms = each(add, x), finite(x.value)
    partial, count = terms.cumsum(-1), add((terms != 0).double())
    total, size = partial if running else partial[..., -1:], _norm(terms, add)
    # In a random order, the squares of n partial sums come to n·(S²/3 + Q/6).
    shuffled = torch.hypot(total / math.sqrt(3), size / math.sqrt(6)) * count.sqrt()
    in_order = _norm(partial * (terms != 0), add)
    deviation = torch.hypot(shuffled.maximum(in_order), size) * (fmt.epsilon * UNIFORM)
    peak = _scale(partial, -1)
    gap = ulp(peak, fmt)
    drift = _drift(terms, gap, add, count) * gap
    if running:  # an early sum lies on a finer grid than the last
        drift = drift.minimum(count * ulp(partial.abs().cummax(-1).values, fmt) / 2)
    own = Noisy(result.value, result.value, Error(deviation))
    # Each running sum inherits the errors of the one before, so a row counts as one sample.
    rows = x.value.shape[:-1].numel()
    inherited = Error(deviation, deviation, deviation / math.sqrt(rows)) if running else own.error
    error = inherited + Error.systematic(drift / _KNOWN)
    if x.error:
        whole = x.error.map(lambda part: part.expand(x.value.shape))
        carried = _gathered(_norm(whole.deviation, add), whole, add)
        if running:
            common = carried.common.abs().maximum(finite(carried.deviation) / math.sqrt(rows))
            carried = Error(carried.deviation, finite(carried.deviation), common)
        error += carried
    return replace(result, error=error)


def product(a: Noisy, b: Noisy, fmt: Format) -> Noisy:
    """A matrix product."""
    result = each(torch.matmul, a, b)
    left, right = (x if x.sum().isfinite() else finite(x) for x in (a.value, b.value))
    count, wide = left.shape[-1], fmt.bits == 64
    left_squares, right_squares = _Squares(left, -1, wide), _Squares(right, -2, wide)
    size, total = left_squares @ right_squares, finite(result.value)
    partial = torch.hypot(total / math.sqrt(3), size / math.sqrt(6))
    partial = partial.maximum(_typical_partial_sum(left, right))
    error = Error(torch.hypot(partial * math.sqrt(count), size) * (fmt.epsilon * UNIFORM))
    if drift := _sampled_drift(left, right, fmt):
        error += Error.systematic(ulp(partial.maximum(total.abs()), fmt) * (drift / _KNOWN))
    if not wide and all(x.grid and x.grid.bits <= 16 for x in (a, b)):
        error += Error.systematic((partial * (count * fmt.epsilon * _TRUNCATION)).copysign(total))
    if a.error:
        spread = a.error.map(lambda part: part.expand(left.shape))
        independent = _Squares(spread.deviation, -1, wide) @ right_squares
        error += _gathered(independent, spread, lambda part: part @ right)
    if b.error:
        spread = b.error.map(lambda part: part.expand(right.shape))
        independent = left_squares @ _Squares(spread.deviation, -2, wide)
        error += _gathered(independent, spread, lambda part: left @ part)
    return replace(result, error=error, terms=count)


class _Squares:
    """One factor of a product of squares. Only float64 programs need it scaled into range."""

    def __init__(self, x: Tensor, dim: int, scaled: bool) -> None:
        self.unbounded = None if x.sum().isfinite() else x.isinf()
        x = x if self.unbounded is None else finite(x)
        self.scale = _scale(x, dim) if scaled else 1.0
        self.squares = (x / self.scale).square_() if scaled else x.square()

    def __matmul__(self, other: _Squares) -> Tensor:
        """The root of the sum of the squared terms."""
        root = (self.squares @ other.squares).sqrt_() * self.scale * other.scale
        if self.unbounded is not None:
            root = root.masked_fill(self.unbounded.double() @ other.squares > 0, math.inf)
        if other.unbounded is not None:
            root = root.masked_fill(self.squares @ other.unbounded.double() > 0, math.inf)
        return root.nan_to_num_(math.inf, math.inf)


def _typical_partial_sum(left: Tensor, right: Tensor) -> Tensor:
    """Terms that come sorted by sign climb far higher than they would in a random order."""
    count = left.shape[-1]
    if count < 16 * _CHECKPOINTS:
        return NONE
    step, partial, norm = count // _CHECKPOINTS, NONE, NONE
    for start in range(0, step * (_CHECKPOINTS - 1), step):
        partial = partial + left[..., start : start + step] @ right[..., start : start + step, :]
        norm = torch.hypot(norm, partial)
    return finite(norm) / math.sqrt(_CHECKPOINTS)


def _sampled_drift(left: Tensor, right: Tensor, fmt: Format) -> float:
    """The largest drift among some of a product's sums, in gaps of their own grids."""
    generator = torch.Generator().manual_seed(0)
    batch = left.shape[:-2]

    def draw(size: int) -> Tensor:
        return torch.randint(size, (_SAMPLES,), generator=generator, device="cpu")

    index = [draw(size) for size in batch]
    rows = left[(*index, draw(left.shape[-2]))]
    columns = right.mT[(*index[: right.ndim - 2], draw(right.shape[-1]))]
    terms = rows * columns
    gap = ulp(_scale(terms.cumsum(-1), -1), fmt)
    return float(_drift(terms, gap, _total, terms.shape[-1]).max())
