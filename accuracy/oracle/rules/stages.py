"""Reductions that are too long for a tile, restated as steps that can be cut.

Their terms are taken in short groups, and the groups' results in any order. The budget is then
that of a sum of the groups, which is still far more than a kernel's tree of sums needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from accuracy.oracle.program import Ref, Step
from accuracy.oracle.rules.algebra import reduced_dims
from accuracy.oracle.rules.axes import arguments_of, restated
from accuracy.oracle.rules.table import aten

#: A reduction of more terms is grouped until it has this many.
_LONGEST = 2**18
NONE, MEAN = 0, 1


def _with_shape(ref: Ref, shape: Sequence[int]) -> Ref:
    return replace(ref, shape=torch.Size(shape), strides=())


def _reshape(x: Ref, result: Ref) -> Step:
    return Step(aten.reshape.default, (x, [*result.shape]), {}, (result,), moves=True)


def in_stages(op: Any) -> Callable[[Step], list[Step]]:
    """For a reduction that gives the same if it is applied to its own results on equal groups.

    `op` is its overload that takes the dimensions, after the order if it is a norm.
    """

    def split(step: Step) -> list[Step]:
        arguments, x, result = arguments_of(step), step.operands[0], step.outputs[0]
        dims = reduced_dims(len(x.shape), arguments.get("dim"))
        order = [arguments[name] for name in ("ord", "p") if name in arguments]
        count = math.prod(x.shape[dim] for dim in dims)
        if count <= _LONGEST or order in ([0], [None]):
            return [step]
        dim = max(dim for dim in dims if x.shape[dim] > 1)
        length = x.shape[dim]
        least = min(-(-count // _LONGEST), length)
        group = next((n for n in range(least, min(length, _LONGEST) + 1) if length % n == 0), 0)
        if not group:
            return [step]
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        grouped = _with_shape(x, [*before, length // group, group, *after])
        partial = _with_shape(result, [*before, length // group, *after])
        kept = {name: value for name, value in step.kwargs.items() if name == "dtype"}
        keepdim = len(result.shape) == len(x.shape)
        first = replace(
            step, op=op, args=(grouped, *order, [dim + 1]), kwargs=kept, outputs=(partial,)
        )
        rest = replace(step, op=op, args=(partial, *order, dims, keepdim), kwargs={})
        return [_reshape(x, grouped), first, *split(rest)]

    return split


def by_terms(step: Step) -> list[Step]:
    """For a loss with a `reduction`: its terms, and then their sum or mean."""
    arguments, (result,) = arguments_of(step), step.outputs
    shape = torch.broadcast_shapes(*(ref.shape for ref in step.operands))
    if arguments["reduction"] == NONE or shape.numel() <= _LONGEST:
        return [step]
    terms = _with_shape(result, shape)
    op = aten.mean.dim if arguments["reduction"] == MEAN else aten.sum.dim_IntList
    total = in_stages(op)(replace(step, op=op, args=(terms, None), kwargs={}))
    return [replace(restated(step, {"reduction": NONE}), outputs=(terms,)), *total]
