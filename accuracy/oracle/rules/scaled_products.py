"""Products of float8 and float4 matrices with their scales, and groups of products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accuracy.floats import finite_range, format_of, unpack
from accuracy.oracle.enclosures.functions import rounding_to
from accuracy.oracle.program import Ref, Step, collect
from accuracy.oracle.rules.algebra import Math
from accuracy.oracle.rules.axes import Box, StepPart, arguments_of, by_labels, in_blocks, uncut
from accuracy.oracle.rules.scalings import TILE, Scaling, scalings
from accuracy.oracle.rules.table import aten, exact_tensor, existing, rule
from accuracy.oracle.rules.traits import Trait
from accuracy.oracle.rules.values import Discrete, Value


@dataclass(frozen=True)
class _Factor:
    """A matrix as rows of terms, with its scales."""

    values: Value
    scales: Sequence[tuple[Value, Scaling]] = ()

    def resolved(self) -> tuple[Value, list[Value]]:
        """The values times the scales that change along a row, and the others as columns."""
        values, outer, shape = self.values, [], self.values.shape
        for scale, scaling in self.scales:
            spread = scale.move(lambda t, scaling=scaling: scaling.spread(t, *shape))
            if scaling.terms:
                values = values * spread
            else:
                outer.append(spread)
        return values, outer


def _product(a: _Factor, b: _Factor) -> Value:
    """Scales go on after the sum where they can, so that its terms are the codes' own products."""
    (left, rows), (right, columns) = a.resolved(), b.resolved()
    total = left @ right.mT
    for scale in (*rows, *(column.mT for column in columns)):
        total = total * scale
    return total


def _values(math: Math, x: Value | Discrete) -> Value:
    """Packed float4 is bytes, with two terms in each."""
    if isinstance(x, Value):
        return x
    unsure = None if x.unsure is None else x.doubt.repeat_interleave(2, -1)
    return math.forget(math.lift(unpack(x.tensor).to(torch.float8_e4m3fn)), unsure)


def _factor(math: Math, given: dict[str, Any], side: str) -> _Factor:
    matrix = given["self"] if side == "a" else given["mat2"].move(lambda t: t.mT)
    if f"scale_{side}" not in given:
        return _Factor(matrix)
    layouts = scalings(arguments_of(math.step), side, matrix.shape[-2])
    scales = zip(collect(given[f"scale_{side}"], Value | Discrete), layouts, strict=True)
    if any(ref.is_discrete for ref, _ in layouts):
        raise math.no_value("was given scales that are not floats")
    if list(given.get("contraction_dim") or ()) not in ([], [1, 0], [-1, -2]):
        raise math.no_value("has no rule for this contraction_dim")
    return _Factor(_values(math, matrix), [(x, scaling) for x, (_, scaling) in scales])


def _finished(math: Math, total: Value, given: dict[str, Any]) -> Value:
    """A float8 result is a cast like any other, which saturates."""
    total, dtype = _with_bias_and_scale(math, total, given), math.step.outputs[0].dtype
    if math.step.casts != "keep" or dtype.itemsize > 1:
        return total
    fmt = format_of(dtype)
    return math.apply(rounding_to(fmt), math.clamp(total, *finite_range(fmt)))


def _with_bias_and_scale(math: Math, total: Value, given: dict[str, Any]) -> Value:
    if (bias := given.get("bias")) is not None:
        total = (math.stored(total) if math.step.dtype.itemsize > 1 else total) + bias
    if (scale := given.get("scale_result")) is None:
        return total
    if math.step.outputs[0].device.type == "cpu":
        return total / scale.reshape()
    reason = f"what {math.step.name} does with scale_result on a GPU depends on torch's version"
    return math.forget(total, ~math.equal(scale.reshape(), 1).decided(), reason)


def _cut(step: Step, place: int, box: Box) -> StepPart:
    """By rows and columns, in whole tiles where scales are shared or swizzled among them."""
    arguments, (rows, columns) = arguments_of(step), step.outputs[0].shape
    units, named = [1, 1], {"self": [[0, None]], "mat2": [[None, 1]]}
    for axis, (side, size) in enumerate((("a", rows), ("b", columns))):
        named[f"scale_{side}"] = []
        for ref, scaling in scalings(arguments, side, size):
            labels: list[Any] = [None] * len(ref.shape)
            tiled = scaling.swizzled or scaling.rows == TILE
            if scaling.swizzled:
                dim, fits = 0, ref.shape[0] * TILE % size == 0
            elif scaling.terms or tiled:
                dim, fits = int(scaling.transposed), len(labels) == 2
            else:
                dim, fits = max(range(len(labels)), key=ref.shape.__getitem__, default=0), True
            if scaling.rows and labels:
                labels[dim] = axis
            if not fits or (tiled and size % TILE):
                units[axis] = size
            units[axis] = max(units[axis], TILE if tiled else 1)
            named[f"scale_{side}"].append(labels)
    if (bias := arguments.get("bias")) is not None:
        named["bias"] = [[1 if n == columns else None for n in bias.shape]]
    operands = [
        named[name][k] if name in named else [None] * len(ref.shape)
        for name, value in arguments.items()
        for k, ref in enumerate(collect(value, Ref))
    ]
    return by_labels(step, place, in_blocks(box, units, (rows, columns)), operands, [[0, 1]])


@rule(*existing(aten, "_scaled_mm", "_scaled_mm_v2"), traits=Trait.PRODUCT, axes=_cut)
def scaled_mm(math: Math, **given: Any) -> Value:
    total = _product(_factor(math, given, "a"), _factor(math, given, "b"))
    return _finished(math, total, given)


def _groups(factor: _Factor, spans: list[slice], along_terms: bool) -> list[_Factor]:
    """A stack's matrices, or one matrix cut at the offsets. The groups' scales lie in a row."""
    x = factor.values
    if x.ndim == 3:
        matrices = [x[k] for k in range(x.shape[0])]
    else:
        matrices = [x[:, span] if along_terms else x[span] for span in spans]
    groups: list[list[tuple[Value, Scaling]]] = [[] for _ in matrices]
    for scale, scaling in factor.scales:
        flat, start = scale.reshape(-1), 0
        if scaling.rows and scaling.terms in (0, TILE):  # float32 scales go by rows alone
            scaling = Scaling(1, 0)
        elif scaling.rows and not scaling.swizzled:
            raise x.math.no_value("has no rule for block scales that are not swizzled")
        for group, matrix in zip(groups, matrices, strict=True):
            size = scaling.size(*matrix.shape) if scaling.swizzled else matrix.shape[0]
            size = size if scaling.rows else 1
            shared = flat.shape[0] == 1
            group.append((flat if shared else flat[start : start + size], scaling))
            start += size
    return [replace(factor, values=m, scales=s) for m, s in zip(matrices, groups, strict=True)]


def _cut_groups(step: Step, place: int, box: Box) -> StepPart:
    """By columns where the right factor is a stack, as a mixture of experts has it."""
    arguments, output = arguments_of(step), step.outputs[0]
    scales = collect(arguments.get("scale_b"), Ref)
    by_column = all(ref.dtype == torch.float32 and len(ref.shape) == 2 for ref in scales)
    if len(arguments["mat2"].shape) != 3 or not by_column or arguments.get("bias") is not None:
        return uncut(step)

    def labels(ref: Ref, cut: bool) -> list[Any]:
        return [None] * (len(ref.shape) - cut) + ["n"] * cut

    operands = [
        labels(ref, name in ("mat2", "scale_b"))
        for name, value in arguments.items()
        for ref in collect(value, Ref)
    ]
    return by_labels(step, place, box, operands, [labels(output, True)])


@rule(
    *existing(aten, "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    traits=Trait.PRODUCT,
    axes=_cut_groups,
)
def grouped_mm(math: Math, **given: Any) -> Value:
    """`offs` ends each group in the factors that are no stacks: along the terms if neither is."""
    a, b = _factor(math, given, "a"), _factor(math, given, "b")
    ends = [] if given["offs"] is None else exact_tensor(math, given["offs"]).tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    if given.get("bias") is not None or any(span.stop < span.start for span in spans):
        raise math.no_value("has no rule for a bias, or for offsets that fall")
    stacked = a.values.ndim == b.values.ndim
    groups = (_groups(x, spans, stacked) for x in (a, b))
    products = [
        _product(left, right)
        if left.values.shape.numel() and right.values.shape.numel()
        else left.values @ right.values.mT
        for left, right in zip(*groups, strict=True)
    ]
    if stacked:
        return math.stack(products)
    dim, shape = int(a.values.ndim == 3), math.step.outputs[0].shape
    written: Tensor = torch.arange(shape[dim]) < ends[-1]
    rest = [n - ends[-1] * (d == dim) for d, n in enumerate(shape)]
    total = math.cat([*products, math.full(rest, 0.0)], dim)
    reason = f"{math.step.name} writes nothing after its last offset"
    return math.forget(total, ~written if dim else ~written[:, None], reason)
