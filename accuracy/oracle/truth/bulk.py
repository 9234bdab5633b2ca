"""Settling a large tensor under a function of one argument at the cost of a float64 rerun.

The rules run once, over runs of float32 values that share their leading bits. Each element then
takes its value from the plan that they leave, and its radius from its run.

That radius is a proof. A `Ball` bounds the plan's error at every input between the ends of a run,
from the same trusted primitives as the intervals, and an input's bits put it between the ends of
its own. Runs whose bound is too wide are left to the intervals, element by element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from accuracy.floats import ulp
from accuracy.oracle.evaluation.runs import Runs
from accuracy.oracle.truth.draft import SHARE_OF_ULP, Draft
from accuracy.oracle.truth.elementwise import ball_of, follow, plan
from accuracy.oracle.truth.solver import Solver

#: For fewer elements, bounding every run costs more than bounding every element.
LEAST_ELEMENTS = 2**18
# A run is a sixteenth of a binade: the sign, the exponent and four more bits are its number.
_SHIFT = 19
_RUNS = 2 ** (32 - _SHIFT)
_CHUNK = {"cpu": 2**16, "cuda": 2**24}


def settle_in_bulk(solver: Solver, drafts: Sequence[Draft]) -> Tensor | None:
    """Fill in an elementwise program's output, and return the places that still need a bound.

    None means all of them: the program is not of this kind, or no run has a tight enough bound.
    """
    if not (solver.inputs and len(solver.inputs) == len(drafts) == 1):
        return None
    x, (part, *imaginary) = solver.inputs[0], drafts[0].parts
    if len(x) < LEAST_ELEMENTS or x.device != part.value.device or imaginary:
        return None
    if not (x.is_floating_point() and x.itemsize <= 4 and part.format and part.format.bits <= 32):
        return None
    low, high, regular = _runs(x.device)
    if not (found := ball_of(solver.program, Runs(_RUNS, x.device), [low], [high])):
        return None
    ball, recipes = found
    # The second limit keeps the sign of a result that underflows out of doubt.
    allowed = (ulp(ball.least, part.format) * SHARE_OF_ULP).minimum(ball.least)
    good = regular & ((ball.error == 0) | ((ball.error < allowed) & (ball.most < math.inf)))
    if not good.any():
        return None
    radii, steps = torch.where(good, ball.error, math.inf), plan(recipes, good.cpu())

    @functools.cache
    def entries(table: Tensor) -> Tensor:
        """A table's one entry, if the runs that count agree on it."""
        used = table.to(x.device).reshape(-1).expand(_RUNS)[good]
        bits = used.view(torch.int64)
        return used[0] if bool((bits == bits[0]).all()) else table.to(x.device)

    value, radius = _empty(x), _empty(x)
    size = _CHUNK[x.device.type] * (torch.get_num_threads() if x.is_cpu else 1)
    left = [torch.empty(0, dtype=torch.int64, device="cpu")]
    for start in range(0, len(x), size):
        inputs, values, bounds = (t[start : start + size].resolve_neg() for t in (x, value, radius))
        runs = (inputs.float().view(torch.int32) >> _SHIFT).bitwise_and_(_RUNS - 1)
        torch.index_select(radii, 0, runs, out=bounds)
        if bounds.sum().item() == math.inf:
            left.append((bounds == math.inf).nonzero()[:, 0].cpu() + start)
        follow(steps, [inputs], functools.partial(_look_up, entries, runs), values)
    part.value, part.radius = value, radius
    return torch.cat(left)


def _look_up(entries: Callable[[Tensor], Tensor], runs: Tensor, table: Tensor) -> Tensor:
    found = entries(table)
    return found.index_select(0, runs) if found.ndim else found


def _runs(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The ends of each run. Those with a zero, an infinity or a NaN are not regular, and read 1."""
    first = np.arange(_RUNS, dtype=np.uint32) << _SHIFT
    inner, outer = (torch.from_numpy(x.view(np.float32)) for x in (first, first + (2**_SHIFT - 1)))
    regular = (inner != 0) & inner.isfinite()
    low, high = (end(inner, outer).where(regular, 1) for end in (torch.minimum, torch.maximum))
    return low.to(device), high.to(device), regular.to(device)


def _empty(like: Tensor) -> Tensor:
    if like.is_cpu:  # NumPy asks for huge pages, which spares most of the page faults
        return torch.from_numpy(np.empty(len(like)))
    return torch.empty_like(like, dtype=torch.float64)
