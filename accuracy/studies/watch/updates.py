"""What an optimizer's step did to the parameters, from a sample of each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accuracy.floats import dtype_name, ulp
from accuracy.studies.watch.sightings import distinct, is_watchable, sample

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


class Step:
    """Made just before the optimizer's step, and read just after it."""

    def __init__(self, optimizer: Optimizer, names: Mapping[int, str]) -> None:
        self._state, self._names = optimizer.state, names
        self._rates: dict[Tensor, Any] = {}
        groups: dict[Any, list[Tensor]] = {}
        for g, group in enumerate(optimizer.param_groups):
            for k, x in enumerate(group["params"]):
                if is_watchable(x) and x.requires_grad:
                    self._rates[x] = group.get("lr"), f"param_groups[{g}]['params'][{k}]"
                    groups.setdefault((x.device, x.dtype), []).append(x)
        self._groups = list(groups.values())
        self._before = [_samples(xs) for xs in self._groups]

    def updates(self) -> Iterator[Update]:
        """Those of the parameters whose gradients were finite, and not negligible."""
        rows = [row for place in range(len(self._groups)) for row in self._figures(place)]
        greatest = max((row[2] for row in rows if row[2] < torch.inf), default=0.0)
        for x, before, size, moving, stuck, finite in rows:
            rate, place = self._rates[x]
            where = self._names.get(id(x), place)
            if not size < torch.inf:
                continue
            if not finite:
                yield Update(where, x.dtype, is_finite=False)
            elif rate != 0 and size > _NEGLIGIBLE * greatest and moving >= min(_FEWEST, x.numel()):
                share = _LOST_IN_HALF if x.itemsize < 4 else _LOST_IN_FULL
                lost = stuck > share * moving and not self._carries(x)
                evidence = _evidence(before, stuck / moving, rate) if lost else ""
                yield Update(where, x.dtype, True, evidence)

    def _figures(self, place: int) -> Iterator[tuple[Any, ...]]:
        xs, before = self._groups[place], self._before[place]
        after, nothing = _samples(xs), before.new_zeros(1)
        gradients = _samples([x.grad if is_watchable(x.grad) else nothing for x in xs])
        counts = torch.tensor([distinct(x.numel()) for x in xs], device=after.device)
        moving = (gradients != 0) & (torch.arange(after.shape[1]).to(counts) < counts[:, None])
        broke = before.isfinite().all(1) & ~after.isfinite().all(1)
        if after.dtype == torch.float16:  # where a few second moments may underflow to 0
            broke |= torch.stack([x.detach().sum(dtype=torch.float32) for x in xs]).isfinite() == 0
        columns = (gradients.abs().amax(1), moving.sum(1), (moving & (before == after)).sum(1))
        return zip(xs, before, *(x.tolist() for x in (*columns, ~broke)), strict=True)

    def _carries(self, x: Tensor) -> bool:
        state = self._state.get(x, {})
        return any(value is not None and _CARRIES.search(str(key)) for key, value in state.items())


def _samples(tensors: list[Any]) -> Tensor:
    with torch.autocast(tensors[0].device.type, enabled=False):
        return torch.stack([sample(x) for x in tensors])


def _evidence(values: Tensor, share: float, rate: Any) -> str:
    typical = values.abs().median().double()
    spacing = float(ulp(typical, values.dtype))
    gap = f"{dtype_name(values.dtype)} values near {float(typical):.3g} lie {spacing:.3g}"
    at = "" if rate is None else f", and the learning rate is {float(rate):.3g}"
    return f"the step left {share:.0%} of its elements with a gradient unchanged: {gap} apart{at}"
