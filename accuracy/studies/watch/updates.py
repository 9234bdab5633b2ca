"""What an optimizer's step did to the parameters, from a sample of each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from accuracy.floats import dtype_name, ulp
from accuracy.studies.watch.sightings import SAMPLE, is_watchable, sample

#: The share of the elements with a gradient that must stay as they were. Healthy float32 runs
#: lose some updates too, so there nearly all must be lost.
_LOST_IN_HALF, _LOST_IN_FULL = 0.5, 0.9
#: A gradient this far under the greatest of the step may be mere noise, whose loss is none.
_NEGLIGIBLE = 1e-3
#: A sample with fewer gradients than this says too little, unless it is the whole parameter.
_FEWEST = 8
#: Optimizers that carry what rounding drops into later steps name that state so.
_CARRIES = re.compile("kahan|compensat|master|remainder", re.IGNORECASE)


@dataclass(frozen=True)
class Update:
    """`lost` is the evidence that rounding swallowed it, and is empty if it did not."""

    where: str
    dtype: torch.dtype
    is_finite: bool
    lost: str = ""


class OptimizerStep:
    """Made just before the optimizer's step, and read just after it."""

    def __init__(self, optimizer: Optimizer, names: Mapping[int, str]) -> None:
        self._state = optimizer.state
        self._rates: dict[int, tuple[Any, str]] = {}
        groups: dict[Any, list[Tensor]] = {}
        for g, group in enumerate(optimizer.param_groups):
            for k, x in enumerate(group["params"]):
                if is_watchable(x) and x.requires_grad:
                    name = names.get(id(x)) or f"param_groups[{g}]['params'][{k}]"
                    self._rates[id(x)] = group.get("lr"), name
                    groups.setdefault((x.device, x.dtype), []).append(x)
        self._groups = list(groups.values())
        self._before = [list(map(sample, xs)) for xs in self._groups]

    def updates(self) -> Iterator[Update]:
        """Those of the parameters whose gradients were finite, and not negligible."""
        rows = [row for place in range(len(self._groups)) for row in self._figures(place)]
        greatest = max((row[2] for row in rows if row[2] < torch.inf), default=0.0)
        for x, before, size, moving, stuck, finite in rows:
            rate, where = self._rates[id(x)]
            if not size < torch.inf:
                continue
            if not finite:
                yield Update(where, x.dtype, is_finite=False)
            elif rate != 0 and size > _NEGLIGIBLE * greatest and moving >= min(_FEWEST, x.numel()):
                share = _LOST_IN_HALF if x.itemsize < 4 else _LOST_IN_FULL
                lost = stuck > share * moving and not self._carries(x)
                evidence = _evidence(before, x.dtype, stuck / moving, rate) if lost else ""
                yield Update(where, x.dtype, True, evidence)

    def _figures(self, place: int) -> Iterator[tuple[Any, ...]]:
        xs, count = self._groups[place], len(self._groups[place])
        grads: list[Any] = [x.grad if is_watchable(x.grad) else x.new_zeros(1) for x in xs]
        with torch.autocast("cpu", enabled=False):  # whose `stack` refuses the other half format
            samples = torch.stack([*self._before[place], *map(sample, (*xs, *grads))])
        before, after, gradients = samples.cpu().double().numpy().reshape(3, count, SAMPLE)
        moving = (gradients != 0) & (np.arange(SAMPLE) < [[x.numel()] for x in xs])
        finite = np.isfinite(after).all(1) | ~np.isfinite(before).all(1)
        if samples.dtype == torch.float16:  # where a few second moments may underflow to 0
            sums = torch.stack([x.detach().sum(dtype=torch.float32) for x in xs])
            finite &= sums.isfinite().cpu().numpy()
        columns = abs(gradients).max(1), moving.sum(1), (moving & (before == after)).sum(1), finite
        return zip(xs, before, *(x.tolist() for x in columns), strict=True)

    def _carries(self, x: Tensor) -> bool:
        state = self._state.get(x, {})
        return any(value is not None and _CARRIES.search(str(key)) for key, value in state.items())


def _evidence(values: np.ndarray, dtype: torch.dtype, share: float, rate: Any) -> str:
    typical = float(np.median(abs(values)))
    spacing = float(ulp(torch.tensor(typical), dtype))
    gap = f"{dtype_name(dtype)} values near {typical:.3g} lie {spacing:.3g}"
    at = "" if rate is None else f", and the learning rate is {float(rate):.3g}"
    return f"the step left {share:.0%} of its elements with a gradient unchanged: {gap} apart{at}"
