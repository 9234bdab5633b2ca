"""Pairing the tensors of two recordings that compute the same thing in nearly the same way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from accuracy.oracle.program import Program, Ref, Step, needed_steps

#: Of the largest value: far above float32's noise, and far below the gap between int8's codes.
_SAME = 1e-4


def pair_tensors(program: Program, other: Program) -> dict[Ref, Ref]:
    """For as many of the program's results as can be placed, the other's tensor in that role."""
    steps = list(_common_steps(program.steps, other.steps))
    pairs = {a: b for ours, theirs in steps for a, b in _alike(ours.outputs, theirs.outputs)}
    makers = program.makers | other.makers
    # What the next step reads takes in anything that the other program does in between.
    read: dict[Ref, set[Ref]] = {}
    taken = set(pairs.values())

    def stands_for(a: Ref, b: Ref) -> bool:
        """Not where the step is merely given another operand, as when two are swapped."""
        if a not in pairs:
            return b not in taken
        return b is pairs[a] or makers[pairs[a]] in needed_steps(other.steps, [b])

    for ours, theirs in steps:
        for a, b in _alike(ours.operands, theirs.operands):
            in_next_layer = (
                a in pairs
                and b in makers
                and makers[b].module == theirs.module != makers[pairs[a]].module
            )
            if a in makers and stands_for(a, b):
                read.setdefault(a, set()).add(pairs[a] if in_next_layer else b)
    pairs.update({ref: found.pop() for ref, found in read.items() if len(found) == 1})
    return pairs | dict(_alike(program.outputs, other.outputs))


def pair_by_value(
    eager: Mapping[Ref, Tensor], pairs: Sequence[tuple[Tensor, Tensor]]
) -> dict[Ref, Tensor]:
    """For each ref, the second tensor of the last pair whose first has the ref's eager values."""
    found = {}
    for ref, value in eager.items():
        if ref.is_discrete or not value.numel():
            continue
        flat = value.detach().cpu().flatten()
        slack = _SAME * float(flat.abs().max())
        for known, held in reversed(pairs):
            fits = known.numel() == held.numel() == len(flat) and known.dtype == flat.dtype
            if fits and torch.allclose(known.flatten(), flat, rtol=0, atol=slack):
                found[ref] = held.reshape(ref.shape)
                break
    return found


def _alike(ours: Sequence[Ref], theirs: Sequence[Ref]) -> list[tuple[Ref, Ref]]:
    if len(ours) != len(theirs):
        return []
    pairs = zip(ours, theirs, strict=True)
    return [(a, b) for a, b in pairs if (a.shape, a.is_discrete) == (b.shape, b.is_discrete)]


def _common_steps(ours: list[Step], theirs: list[Step]) -> Iterator[tuple[Step, Step]]:
    """The heaviest common subsequence, where steps from the same place in the code weigh more.

    `difflib` takes the longest run first, which slips by whole blocks in a repetitive model.
    """
    codes: dict[object, int] = {}

    def keys(steps: list[Step]) -> np.ndarray:
        rows = [
            ((step.name, step.outputs[0].shape), step.source, ("module", step.module))
            for step in steps
        ]
        numbers = [[codes.setdefault(key, len(codes)) for key in row] for row in rows]
        return np.array(numbers, dtype=np.int32).reshape(-1, 3)

    columns = keys(theirs)
    best = np.zeros((len(ours) + 1, len(theirs) + 1), dtype=np.int32)
    for row, key in enumerate(keys(ours)):
        same = columns == key
        taken = best[row, :-1] + same[:, 0] * same.sum(1)
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], taken))
    row, column = len(ours), len(theirs)
    while row and column:
        if best[row, column] == best[row, column - 1]:
            column -= 1
        elif best[row, column] == best[row - 1, column]:
            row -= 1
        else:
            row, column = row - 1, column - 1
            yield ours[row], theirs[column]
